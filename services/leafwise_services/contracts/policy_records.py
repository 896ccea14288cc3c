"""Policy records, and the experiment state that they define."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import msgspec
import numpy as np
from pydantic import BaseModel, ValidationError

from leafwise.core.errors import (
    NotFoundError,
    ParseError,
    StorageError,
    UnavailableError,
    suggest_closest_name,
)
from leafwise.core.fields import format_validation_error
from leafwise.core.persistence import decode_versioned_json
from leafwise.data.contexts import ContextParser, create_context_parser
from leafwise.experiment import Experiment
from leafwise.policy import Policy, stopping

_log = logging.getLogger(__name__)

NEVER_EXPIRES = 1e18

ExperimentState = Literal["running", "paused", "spent", "finishing", "finished"]


class TrainingCutoff(msgspec.Struct, frozen=True):
    """The data that a policy was fitted on."""

    offsets: dict[str, int]  # by `topic:partition`
    as_of: float
    unit_count: int = msgspec.field(name="units")  # shown; a pending one counts as its age
    conversion_count: int = msgspec.field(name="conversions")
    pending_count: int = msgspec.field(name="pending")  # trials of closed batches, not yet mature


class PolicyRecord(msgspec.Struct, frozen=True, tag="policy"):
    """A record on the policies topic. Of records with equal `sequence`, the first is valid."""

    format_version: int = msgspec.field(name="v")
    experiment: str
    sequence: int  # counts the experiment's records, so that each builds on the one before
    batch: int
    revision: int
    reason: str
    time: float
    opened_at: float  # the batch's start time
    paused: bool
    stopped: bool
    training_cutoff: TrainingCutoff = msgspec.field(name="cut")
    policy: msgspec.Raw
    replanned: bool = False  # `batches.count` or `window` was changed after the first decision
    next_spec: str | None = None  # as JSON, if changes to the offers are deferred
    budget_exhausted_until: float = msgspec.field(default=0.0, name="spent_until")


@dataclass(frozen=True)
class PolicyVersion:
    """A decoded policy record, whose policy and spec load on first use."""

    encoded_record: bytes
    record: PolicyRecord

    @classmethod
    def from_bytes(cls, encoded_record: bytes) -> Self:
        return cls(
            encoded_record,
            decode_versioned_json(encoded_record, PolicyRecord, "policy record", StorageError),
        )

    @cached_property
    def policy(self) -> Policy:
        """Raises `UnavailableError` unless `is_readable`."""
        if isinstance(self._policy_or_error, str):
            raise UnavailableError(self._policy_or_error)
        return self._policy_or_error

    @property
    def is_readable(self) -> bool:
        """Loops over all experiments skip those whose policy cannot be loaded."""
        return isinstance(self._policy_or_error, Policy)

    @cached_property
    def _policy_or_error(self) -> Policy | str:
        record = self.record
        try:
            return Policy.from_json(bytes(record.policy))
        except Exception as error:
            cause = format_validation_error(error) if isinstance(error, ValidationError) else error
            message = (
                f"the policy of {record.experiment!r} with sequence={record.sequence} "
                f"cannot be loaded: {cause}"
            )
            _log.error(message)
            return message

    @cached_property
    def experiment(self) -> Experiment:
        return self.policy.experiment

    @cached_property
    def parse_context(self) -> ContextParser:
        return create_context_parser(self.experiment.covariates)

    @cached_property
    def latest_spec(self) -> Experiment:
        """The latest spec, including changes that are deferred to the next batch."""
        if not self.record.next_spec:
            return self.experiment
        return Experiment.from_stored_json(self.record.next_spec, self.record.format_version)

    @property
    def is_complete(self) -> bool:
        pending_count = self.record.training_cutoff.pending_count
        return stopping.is_complete(finished=self.policy.finished, pending_count=pending_count)

    @property
    def is_last_fit_pending(self) -> bool:
        return self.policy.finished and not self.is_complete

    @property
    def is_final(self) -> bool:
        return stopping.is_final(
            complete=self.is_complete, stopped=self.record.stopped, replanned=self.record.replanned
        )

    @property
    def state(self) -> ExperimentState:
        """The state according to this record alone."""
        return self.get_state(is_budget_exhausted=bool(self.record.budget_exhausted_until))

    def get_state(self, *, is_budget_exhausted: bool) -> ExperimentState:
        """Return the state, given a budget check that may be newer than this record."""
        if self.record.paused:
            return "paused"
        if is_budget_exhausted:
            return "spent"
        if not self.policy.finished:
            return "running"
        return "finishing" if self.is_last_fit_pending and not self.record.stopped else "finished"


def apply_policy_record(
    versions: dict[str, PolicyVersion], encoded_record: bytes
) -> PolicyRecord | None:
    """Update `versions` in place with `encoded_record`, and return the decoded record.

    Return None if the record is malformed, or does not have its experiment's next sequence number.
    """
    try:
        version = PolicyVersion.from_bytes(encoded_record)
    except ParseError as error:
        _log.warning("skipped a record on the policies topic: %s", error)
        return None
    name, sequence = version.record.experiment, version.record.sequence
    expected_sequence = versions[name].record.sequence + 1 if name in versions else 0
    if sequence != expected_sequence:
        return None
    versions[name] = version
    return version.record


def get_policy_version(versions: dict[str, PolicyVersion], name: str) -> PolicyVersion:
    if name not in versions:
        raise NotFoundError(
            f"no experiment is named {name!r}; {suggest_closest_name(name, versions)}"
        )
    return versions[name]


def filter_readable_versions(versions: dict[str, PolicyVersion]) -> dict[str, PolicyVersion]:
    return {name: version for name, version in versions.items() if version.is_readable}


class HistoryEntry(BaseModel):
    """An entry of an experiment's history."""

    time: float
    batch: int
    revision: int
    reason: str
    state: ExperimentState
    segments: int
    shares: dict[str, float]  # of new units, by offer

    @classmethod
    def from_policy_version(cls, version: PolicyVersion) -> Self:
        record, policy = version.record, version.policy
        segment_shares = np.array([segment.share for segment in policy.fit.segments])
        shares = segment_shares @ policy.compute_segment_probabilities()
        return cls(
            time=record.time,
            batch=record.batch,
            revision=record.revision,
            reason=record.reason,
            state=version.state,
            segments=len(policy.fit.segments),
            shares=dict(zip(policy.experiment.offer_names, shares.tolist(), strict=False)),
        )
