"""Operations on experiments. Each change appends the successor of the current policy record."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import NamedTuple

from msgspec.structs import replace

from leafwise.core.errors import ConflictError, LeafwiseError, UnavailableError
from leafwise.experiment import PartialSpec
from leafwise.experiment.edits import describe_edit, describe_suspension, resolve_spec
from leafwise.models import fit_model
from leafwise_services.contracts.event_records import POLICIES_TOPIC, SpendSnapshot
from leafwise_services.contracts.policy_records import (
    HistoryEntry,
    PolicyRecord,
    PolicyVersion,
    filter_readable_versions,
    get_policy_version,
)
from leafwise_services.contracts.ports import RecordRejectedError
from leafwise_services.ledger import Ledger, batch_schedule
from leafwise_services.modeling import refits, transitions
from leafwise_services.modeling.batch_monitor import BatchMonitor
from leafwise_services.modeling.budget_monitor import BudgetMonitor
from leafwise_services.modeling.clock_monitor import ClockMonitor, is_clock_behind
from leafwise_services.modeling.guardrail_monitor import GuardrailMonitor, apply_guardrails
from leafwise_services.modeling.publisher import PolicyPublisher
from leafwise_services.modeling.schemas import (
    BatchStatus,
    ExperimentStatus,
    SpendTotals,
    Suspension,
)
from leafwise_services.runtime.clock import Clock
from leafwise_services.runtime.metrics import MetricName, MetricSample, collect_policy_metrics

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 30.0
_BUSY_POLL_SECONDS = 1.0  # each poll has a fixed cost, however few rows it reads


class FitError(LeafwiseError):
    """A refit failed. The cause is in the diagnostic log and in the experiment's status."""


class _FitFailure(NamedTuple):
    time: float
    message: str


class ExperimentManager:
    """Thread-safe. Any number of modeling replicas may share one event log."""

    def __init__(
        self,
        ledger: Ledger,
        publisher: PolicyPublisher,
        budget_monitor: BudgetMonitor,
        clock: Clock,
        generate_salt: Callable[[], str],
    ) -> None:
        self._fit_failures: dict[str, _FitFailure] = {}
        self._ledger = ledger
        self._publisher = publisher
        self._budget_monitor = budget_monitor
        self._clock = clock
        self._generate_salt = generate_salt
        self._fit_locks: defaultdict[str, Lock] = defaultdict(Lock)
        self._batch_monitor = BatchMonitor()
        self._clock_monitor = ClockMonitor()
        self._guardrail_monitor = GuardrailMonitor(ledger)
        self._next_poll_at = 0.0

    def list_statuses(self) -> list[ExperimentStatus]:
        """Return the status of each experiment whose policy can be loaded, sorted by name."""
        now = self._clock()
        as_of = self._ledger.sync_to_watermark(now)
        versions = filter_readable_versions(self._ledger.policy_versions)
        self._copy_policies_to_store()
        return [self._build_status(versions[name], as_of, now) for name in sorted(versions)]

    def get_status(self, name: str) -> ExperimentStatus:
        now = self._clock()
        current = self._load_current_version(name)
        as_of = self._ledger.sync_to_watermark(now)
        self._copy_policies_to_store()
        return self._build_status(current, as_of, now)

    def apply_spec(self, stated: PartialSpec) -> ExperimentStatus:
        """Create the experiment, or edit it. Applying the same spec again changes nothing."""
        self._ledger.consume_log([POLICIES_TOPIC])
        if stated.name not in self._ledger.policy_versions:
            initial = resolve_spec(stated, None)
            self._publisher.publish_record(
                transitions.create_initial_record(initial, self._generate_salt(), self._clock())
            )

        def create_record(current: PolicyVersion) -> PolicyRecord | None:
            experiment = resolve_spec(stated, current.latest_spec)
            if current.latest_spec == experiment:
                return None
            as_of = self._ledger.sync_to_watermark(self._clock())
            with self._ledger.open_snapshot() as snapshot:
                return transitions.create_edit_record(
                    current,
                    experiment,
                    snapshot.has_assignments(experiment.name),
                    self._clock(),
                    partial(apply_guardrails, snapshot, as_of=as_of),
                )

        self._publish_successor(stated.name, create_record)
        experiment = self._load_current_version(stated.name).experiment
        # A budget that is lowered below the spend stops the allocators before the response.
        if spend := self._budget_monitor.get_spend_snapshot(experiment):
            with suppress(UnavailableError):
                self.record_spend(experiment.name, spend)
        return self.get_status(experiment.name)

    def set_paused(self, name: str, paused: bool) -> ExperimentStatus:
        def create_record(current: PolicyVersion) -> PolicyRecord | None:
            if current.record.paused == paused:
                return None
            reason = "paused" if paused else "resumed"
            record = transitions.create_revision(current, reason, self._clock())
            return replace(record, paused=paused)

        self._publish_successor(name, create_record)
        return self.get_status(name)

    def roll_back_policy(self, name: str, batch: int | None) -> ExperimentStatus:
        """Serve the policy of `batch` until the next refit. None selects the previous policy."""

        def create_record(current: PolicyVersion) -> PolicyRecord | None:
            target_batch = current.policy.source_batch - 1 if batch is None else batch
            if target_batch < 0:
                raise ConflictError(f"{name} follows its first policy, so there is no earlier one")
            if target_batch > current.record.batch:
                raise ConflictError(
                    f"{name} has no policy of batch {target_batch}; "
                    f"it is in batch {current.record.batch}"
                )
            if target_batch == current.policy.source_batch:
                return None
            with self._ledger.open_snapshot() as snapshot:
                earlier = PolicyVersion.from_bytes(
                    snapshot.get_batch_start_record(name, target_batch)
                )
            return transitions.create_rollback_record(current, earlier, self._clock())

        self._publish_successor(name, create_record)
        return self.get_status(name)

    def record_spend(self, name: str, spend: SpendSnapshot) -> None:
        """Append a record if `spend` exhausts or renews the experiment's budget."""
        self._publish_successor(
            name, lambda current: transitions.create_budget_record(current, spend, self._clock())
        )

    def get_history(self, name: str) -> list[HistoryEntry]:
        """Return every change and every policy, oldest first."""
        self._load_current_version(name)  # raises for an unknown name
        with self._ledger.open_snapshot() as snapshot:
            return list(map(HistoryEntry.from_policy_version, snapshot.iter_policy_versions(name)))

    def close_batch(self, name: str) -> ExperimentStatus:
        """Refit now. It is a conflict (409) if the training data has not changed."""
        current = self._load_current_version(name)
        if current.policy.finished:
            raise ConflictError(f"{name} has finished, so it has no batch to close")
        self._refit_policy(name, lambda latest: latest.record.batch == current.record.batch)
        return self.get_status(name)

    def stop_experiment(self, name: str) -> ExperimentStatus:
        """Finish now: new units get their segment's best offer."""
        self._refit_policy(name, lambda latest: not latest.policy.finished, stop=True)
        return self.get_status(name)

    def close_due_batches(self) -> None:
        """Correct future timestamps, recover the store, then close each batch that is due."""
        if time.monotonic() < self._next_poll_at and self._publisher.is_store_synchronized():
            return
        now = self._clock()
        as_of = self._ledger.sync_to_watermark(now)
        self._correct_timestamps()
        self._publisher.recover_store()
        versions = list(filter_readable_versions(self._ledger.policy_versions).values())
        with self._ledger.open_snapshot() as snapshot:
            candidates = self._batch_monitor.find_refit_candidates(snapshot, versions, now)
        if self._batch_monitor.should_back_off:
            self._next_poll_at = time.monotonic() + _BUSY_POLL_SECONDS
        for current in candidates:
            name = current.record.experiment
            failure = self._fit_failures.get(name)
            is_backing_off = failure is not None and abs(now - failure.time) < _RETRY_SECONDS
            if current.is_complete or is_backing_off:
                continue
            with self._ledger.open_snapshot() as snapshot:
                is_due = self._batch_monitor.is_refit_due(snapshot, current, as_of, now)
            if is_due:
                with suppress(ConflictError, FitError):
                    self._refit_policy(name, partial(_is_same_version, current))

    def enforce_guardrails(self) -> None:
        """Suspend each offer that violates a guardrail, without waiting for a batch to close."""
        versions = filter_readable_versions(self._ledger.policy_versions)
        names = [name for name, version in versions.items() if version.experiment.guardrails]
        if not names:
            return
        as_of = self._ledger.sync_to_watermark(self._clock())

        def create_record(current: PolicyVersion) -> PolicyRecord | None:
            checked = self._guardrail_monitor.check_guardrails(current.experiment, as_of)
            if checked == current.experiment:
                return None
            return transitions.create_suspension_record(current, checked, self._clock())

        for name in names:
            if self._guardrail_monitor.is_check_due(name, as_of):
                with self._fit_locks[name]:  # a revision would make a running fit start over
                    self._publish_successor(name, create_record)

    def collect_metrics(self) -> Iterator[MetricSample]:
        yield from self._ledger.collect_metrics()
        yield from collect_policy_metrics(self._ledger.policy_versions, self._clock())
        for name in self._ledger.policy_versions:
            yield MetricSample(MetricName.FIT_FAILED, name in self._fit_failures, name)

    def _correct_timestamps(self) -> None:
        versions = filter_readable_versions(self._ledger.policy_versions)
        now = self._clock()  # read last, so that no record is newer merely by a race
        self._clock_monitor.observe_time(now)
        for name, current in versions.items():
            if not self._clock_monitor.needs_correction(current, now):
                continue
            with self._ledger.open_snapshot() as snapshot:
                if is_clock_behind(snapshot, current, now):
                    continue
            with suppress(RecordRejectedError):  # the next refit reports that
                if self._publisher.publish_record(transitions.correct_timestamps(current, now)):
                    self._clock_monitor.record_correction(name, now)
                    _log.warning("%s: corrected timestamps that were after %.0f", name, now)

    def _refit_policy(
        self, name: str, is_needed: Callable[[PolicyVersion], bool], *, stop: bool = False
    ) -> None:
        """Fit the model and publish the next policy.

        Args:
            name: The experiment.
            is_needed: Tests the latest version, which another replica may have refitted already.
            stop: Finish the experiment with this fit.
        """

        def create_record(current: PolicyVersion) -> PolicyRecord | None:
            if not is_needed(current):
                return None
            now = self._clock()
            as_of = self._ledger.sync_to_watermark(now)
            previous_as_of = current.record.training_cutoff.as_of
            if previous_as_of <= now:  # the cutoff moves back only if it is in the future
                as_of = max(as_of, previous_as_of)
            with self._ledger.open_snapshot() as snapshot:
                training = refits.load_training_input(snapshot, current, as_of, stop=stop)
            fit = fit_model(training.experiment, training.counts, training.downsampling_factor)
            if not stop:
                # A unit that the store lacks keeps its offer only until the next batch's draw.
                self._publisher.recover_store()
            now = self._clock()
            self._clock_monitor.observe_time(now)
            return refits.create_refit_record(current, training, fit, now, stop=stop)

        with self._fit_locks[self._load_current_version(name).record.experiment]:
            try:
                self._publish_successor(name, create_record)
            except Exception as error:
                if not _is_fit_failure(error):
                    raise
                message = f"the fit failed, and the last policy stays active: {error}"
                _log.exception("%s: %s", name, message)
                self._fit_failures[name] = _FitFailure(self._clock(), message)
                raise FitError(message) from error
            self._fit_failures.pop(name, None)

    def _publish_successor(
        self, name: str, create_record: Callable[[PolicyVersion], PolicyRecord | None]
    ) -> None:
        """Publish the record that `create_record` derives from the current version, if any.

        If another replica publishes that sequence number first, derive the record again.
        """
        while record := create_record(self._load_current_version(name)):
            if self._publisher.publish_record(record):
                _log.info("%s: %s; batch %d is active", name, record.reason, record.batch)
                return

    def _load_current_version(self, name: str) -> PolicyVersion:
        self._ledger.consume_log([POLICIES_TOPIC])
        return get_policy_version(self._ledger.policy_versions, name)

    def _copy_policies_to_store(self) -> None:
        """Call before reporting a batch, so that allocators can already serve its policy."""
        with suppress(UnavailableError):
            self._publisher.copy_policies()

    def _build_status(self, current: PolicyVersion, as_of: float, now: float) -> ExperimentStatus:
        """Appends no record. The state reflects spend that `record_spend` has yet to record."""
        experiment, record = current.experiment, current.record
        with self._ledger.open_snapshot() as snapshot:
            progress = snapshot.estimate_batch_progress(current, as_of)
        state = current.state
        spend = self._budget_monitor.get_spend_snapshot(experiment)
        if spend and experiment.budget:
            exhausted_limit = experiment.budget.get_exhausted_limit(spend.total, spend.today)
            state = current.get_state(is_budget_exhausted=exhausted_limit is not None)
        size = None if current.policy.finished else experiment.batches.get_batch_size(record.batch)
        fit_failure = self._fit_failures.get(record.experiment)
        return ExperimentStatus(
            name=record.experiment,
            spec=current.latest_spec,
            state=state,
            batch=record.batch,
            revision=record.revision,
            progress=BatchStatus(
                units=progress.unit_count,
                mature=progress.mature_count,
                size=size,
                projected_size=batch_schedule.project_batch_size(current, progress, now),
            ),
            waiting=describe_edit(experiment, current.latest_spec),
            suspended=[
                Suspension(offer=offer.name, reason=describe_suspension(offer))
                for offer in experiment.offers
                if offer.suspended
            ],
            spend=spend and SpendTotals(total=spend.total, today=spend.today),
            failure=fit_failure.message if fit_failure else None,
        )


def _is_fit_failure(error: Exception) -> bool:
    """Return False for a conflict or an outage, which are not the experiment's own fault."""
    if isinstance(error, RecordRejectedError):
        return True
    return not isinstance(error, ConflictError | UnavailableError)


def _is_same_version(first: PolicyVersion, second: PolicyVersion) -> bool:
    return first.record.sequence == second.record.sequence
