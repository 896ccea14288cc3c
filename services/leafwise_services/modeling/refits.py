"""The input of a refit, and the policy record that results from it."""

from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from leafwise.core.errors import BadInput, ConflictError
from leafwise.core.fields import normalize_name
from leafwise.data.auto_settings import resolve_auto_settings
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.experiment.edits import describe_auto_settings, describe_edit
from leafwise.models import fit_model
from leafwise.policy import Policy
from leafwise.policy.stopping import FinishReason, get_finish_reason
from leafwise.segmentation.segments import Segmentation
from leafwise_services.contracts.policy_records import PolicyRecord, PolicyVersion, TrainingCutoff
from leafwise_services.ledger import LedgerSnapshot
from leafwise_services.modeling.guardrail_monitor import apply_guardrails
from leafwise_services.modeling.transitions import create_revision

_STOP_REASON_TEXTS: dict[FinishReason | None, str] = {
    FinishReason.STOP_REQUEST: "stopped",
    FinishReason.STOPPING_RULE: "stopped by its rule",
}


class TrainingInput(NamedTuple):
    experiment: Experiment  # with deferred edits, suspensions and settled settings
    changes: list[str]  # from the current spec to `experiment`
    counts: Counts
    downsampling_factor: int
    cutoff: TrainingCutoff


def load_training_input(
    snapshot: LedgerSnapshot, current: PolicyVersion, as_of: float, *, stop: bool
) -> TrainingInput:
    """Return the spec and the trials, as of `as_of`, of the fit that follows `current`.

    Raises:
        ConflictError: The fit would be the same as the previous one, and `stop` is False.
    """
    experiment = _get_next_spec(current, stop=stop)
    trials = snapshot.query_training_trials(experiment, as_of, is_last_fit=current.policy.finished)
    counts = trials.to_counts()
    unit_count, conversion_count = trials.count_exposed_units()
    cutoff = TrainingCutoff(
        offsets={f"{topic}:{number}": end for (topic, number), end in snapshot.offsets.items()},
        as_of=as_of,
        unit_count=unit_count,
        conversion_count=conversion_count,
        pending_count=trials.count_pending_before(_get_next_batch(current)),
    )
    if not (stop or current.policy.finished or current.record.next_spec):
        _check_has_new_data(current, cutoff)
    checked = apply_guardrails(snapshot, experiment, as_of)
    resolved = resolve_auto_settings(checked, counts)
    changes = describe_edit(current.experiment, checked)
    changes += describe_auto_settings(checked, resolved, has_amounts=bool(counts.value.any()))
    if current.policy.finished:  # the last fit has no projection
        counts = counts.select_mature()
    return TrainingInput(resolved, changes, counts, trials.downsampling_factor, cutoff)


def create_refit_record(
    current: PolicyVersion, training: TrainingInput, fit: Segmentation, now: float, *, stop: bool
) -> PolicyRecord:
    """Return the next batch's record or, once finished, the last fit as a revision.

    Args:
        current: The version that the record follows.
        training: The input of `fit`, on which the stopping rule is evaluated.
        fit: The fitted segments and posteriors.
        now: The record's time, in Unix seconds.
        stop: Whether an operator asked to finish the experiment.
    """
    experiment, old, batch = training.experiment, current.policy, _get_next_batch(current)
    finish_reason, event = None, "last fit"
    if not old.finished:
        finish_reason = get_finish_reason(
            experiment,
            fit,
            training.counts,
            batch,
            stop_requested=stop,
            fit_counts=lambda counts: fit_model(experiment, counts, training.downsampling_factor),
        )
        event = _STOP_REASON_TEXTS.get(finish_reason, "batch closed")
    finished = old.finished or finish_reason is not None
    policy = Policy(experiment, fit, batch=batch, salt=old.salt, finished=finished)
    record = replace(
        create_revision(current, "; ".join([event, *training.changes]), now),
        training_cutoff=training.cutoff,
        policy=msgspec.Raw(policy.to_json()),
        next_spec=None,
    )
    if old.finished:
        return record
    stopped = finish_reason in _STOP_REASON_TEXTS
    return replace(record, batch=batch, revision=0, opened_at=now, stopped=stopped)


def _get_next_spec(current: PolicyVersion, *, stop: bool) -> Experiment:
    """Return the spec for the next fit. With `stop`, it omits offers that were never served."""
    new, served_names = current.latest_spec, current.experiment.offer_index_by_name
    served_offers = [offer for offer in new.offers if normalize_name(offer.name) in served_names]
    if stop and len(served_offers) < len(new.offers):
        with suppress(BadInput):
            return Experiment.from_dict(new.model_dump() | {"offers": served_offers})
        return current.experiment
    return new


def _get_next_batch(current: PolicyVersion) -> int:
    if current.policy.finished:
        return current.record.batch
    return current.record.batch + 1


def _check_has_new_data(current: PolicyVersion, cutoff: TrainingCutoff) -> None:
    experiment, previous = current.experiment, current.record.training_cutoff
    has_same_units = cutoff.unit_count == previous.unit_count
    if not (has_same_units and cutoff.conversion_count == previous.conversion_count):
        return
    rule = f"A unit counts once it is shown and its window of {experiment.window} has passed"
    if experiment.learns_from_open_windows and cutoff.conversion_count:
        rule = "No conversion has arrived since the last fit, and the shown units have hardly aged"
    elif experiment.learns_from_open_windows:
        rule += ", or any unit has converted"
    raise ConflictError(
        f"batch {current.record.batch} stays open: there is nothing new to learn from. "
        f"{rule}; {cutoff.pending_count:,} are pending"
    )
