"""Transitions from an experiment's current policy record to a revision of it."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from leafwise.core.errors import ConflictError
from leafwise.core.persistence import FORMAT_VERSION
from leafwise.experiment import Experiment
from leafwise.experiment.edits import (
    copy_suspensions,
    defer_offer_changes,
    describe_edit,
    validate_edit,
)
from leafwise.policy import Policy
from leafwise.policy.stopping import has_reached_batch_count
from leafwise.segmentation.segments import Segmentation
from leafwise_services.contracts.event_records import SpendSnapshot
from leafwise_services.contracts.policy_records import (
    NEVER_EXPIRES,
    PolicyRecord,
    PolicyVersion,
    TrainingCutoff,
)

_MAX_REASON_LENGTH = 1000


def create_initial_record(experiment: Experiment, salt: str, now: float) -> PolicyRecord:
    policy = Policy(experiment, Segmentation.create_uniform_prior(experiment), batch=0, salt=salt)
    return PolicyRecord(
        format_version=FORMAT_VERSION,
        experiment=experiment.name,
        sequence=0,
        batch=0,
        revision=0,
        reason="created",
        time=now,
        opened_at=now,
        paused=False,
        stopped=False,
        training_cutoff=TrainingCutoff({}, now, unit_count=0, conversion_count=0, pending_count=0),
        policy=msgspec.Raw(policy.to_json()),
    )


def create_revision(current: PolicyVersion, reason: str, now: float) -> PolicyRecord:
    """Return a copy of the current record with the next sequence and revision numbers.

    The copy is in the current format, whichever format the record was read from.
    """
    record = current.record
    if record.format_version != FORMAT_VERSION:
        record = replace(
            record,
            format_version=FORMAT_VERSION,
            policy=msgspec.Raw(current.policy.to_json()),
            next_spec=current.latest_spec.to_stored_json() if record.next_spec else None,
        )
    return replace(
        record,
        sequence=record.sequence + 1,
        revision=record.revision + 1,
        reason=reason[:_MAX_REASON_LENGTH],
        time=now,
    )


def create_edit_record(
    current: PolicyVersion,
    experiment: Experiment,
    has_assignments: bool,
    now: float,
    apply_guardrails: Callable[[Experiment], Experiment],
) -> PolicyRecord:
    """Return a revision that applies a new spec to the current posteriors.

    Args:
        current: The version to revise.
        experiment: The new spec.
        has_assignments: Whether any unit has been assigned. If so, edits are restricted, and
            changes to the offers are deferred to the next batch.
        now: The record's time, in Unix seconds.
        apply_guardrails: Suspends the violating offers of a spec, so that an edit that relaxes a
            guardrail too little never serves the offer.
    """
    old, batch = current.policy, current.record.batch
    next_spec = None
    if has_assignments:
        validate_edit(current.experiment, experiment)
        if experiment.guardrails != current.experiment.guardrails:
            experiment = apply_guardrails(experiment)
    changes = ", ".join(describe_edit(current.latest_spec, experiment)) or "the order of the offers"
    if has_assignments:
        experiment, next_spec = _split_edit(current, experiment)
    count = experiment.batches.count
    if count != current.experiment.batches.count and (
        old.finished or has_reached_batch_count(experiment, batch)
    ):
        state = "has finished" if old.finished else f"is already in batch {batch}"
        raise ConflictError(
            f"batches.count: cannot become {count}, because {experiment.name} {state}"
        )
    fit = old.fit if has_assignments else Segmentation.create_uniform_prior(experiment)
    policy = _revise_policy(old, experiment, fit)
    replanned = has_assignments and count != current.experiment.batches.count
    cutoff = current.record.training_cutoff
    if has_assignments and experiment.window_seconds > current.experiment.window_seconds:
        replanned, cutoff = True, _reset_cutoff(cutoff)  # every trial is recounted
    elif experiment.uses_amounts and experiment.value_cap != current.experiment.value_cap:
        cutoff = _reset_cutoff(cutoff)  # the fit has the old cap
    exhausted_until = 0.0
    if experiment.budget == current.experiment.budget:
        exhausted_until = current.record.budget_exhausted_until
    return replace(
        create_revision(current, f"edited: {changes}", now),
        policy=msgspec.Raw(policy.to_json()),
        training_cutoff=cutoff,
        replanned=replanned or current.record.replanned,
        next_spec=next_spec.to_stored_json() if next_spec else None,
        budget_exhausted_until=exhausted_until,
    )


def _split_edit(current: PolicyVersion, new: Experiment) -> tuple[Experiment, Experiment | None]:
    """Return the spec to apply at once, and the one to apply at the batch boundary, if any."""
    old, is_finished = current.experiment, current.policy.finished
    if len(new.offers) > len(old.offers) and (
        is_finished or has_reached_batch_count(new, current.record.batch + 1)
    ):
        raise ConflictError("offers: no batch is left to try a new one in; start a new experiment")
    if is_finished:  # there is no boundary to wait for
        ordered_offers = [new.offers[new.get_offer_index(name)] for name in old.offer_names]
        return Experiment.from_dict(new.model_dump() | {"offers": ordered_offers}), None
    immediate = defer_offer_changes(old, new)
    deferred = None if immediate == new else new
    return immediate, deferred


def create_suspension_record(
    current: PolicyVersion, experiment: Experiment, now: float
) -> PolicyRecord:
    """Return a revision that applies `experiment`, which differs only in its suspensions."""
    changes = describe_edit(current.experiment, experiment)
    next_spec = None
    if current.record.next_spec:
        deferred = copy_suspensions(experiment, current.latest_spec)
        changes += [c for c in describe_edit(current.latest_spec, deferred) if c not in changes]
        next_spec = None if deferred == experiment else deferred.to_stored_json()
    policy = _revise_policy(current.policy, experiment, current.policy.fit)
    record = create_revision(current, "; ".join(changes), now)
    return replace(record, policy=msgspec.Raw(policy.to_json()), next_spec=next_spec)


def _revise_policy(
    old: Policy, experiment: Experiment, fit: Segmentation, source_batch: int | None = None
) -> Policy:
    """Return a policy for the batch of `old`, by default with the same `source_batch`."""
    return Policy(
        experiment,
        fit,
        batch=old.batch,
        salt=old.salt,
        finished=old.finished,
        source_batch=old.source_batch if source_batch is None else source_batch,
    )


def create_rollback_record(
    current: PolicyVersion, earlier: PolicyVersion, now: float
) -> PolicyRecord:
    """Return a revision that serves the posteriors of `earlier` under the current spec."""
    old, batch = current.policy, earlier.record.batch
    if batch and earlier.experiment.offer_names != current.experiment.offer_names:
        raise ConflictError(f"batch {batch} had other offers; roll back to a later batch, or to 0")
    if old.finished and not batch:
        raise ConflictError(
            "a finished experiment randomizes no more, and batch 0 had learned nothing"
        )
    fit = earlier.policy.fit if batch else Segmentation.create_uniform_prior(old.experiment)
    policy = _revise_policy(old, old.experiment, fit, source_batch=batch)
    record = create_revision(current, f"rolled back to batch {batch}", now)
    return replace(record, policy=msgspec.Raw(policy.to_json()))


def create_budget_record(
    current: PolicyVersion, spend: SpendSnapshot, now: float
) -> PolicyRecord | None:
    """Return a revision if `spend` exhausts or renews the budget, and otherwise None."""
    if (budget := current.experiment.budget) is None:
        return None
    exhausted_limit = budget.get_exhausted_limit(spend.total, spend.today)
    exhausted_until = {
        None: 0.0,
        "total": NEVER_EXPIRES,
        "daily": budget.get_day_bounds(spend.day_start)[1],
    }[exhausted_limit]
    if exhausted_until == current.record.budget_exhausted_until:
        return None
    reason = f"{exhausted_limit} budget spent" if exhausted_limit else "budget renewed"
    return replace(create_revision(current, reason, now), budget_exhausted_until=exhausted_until)


def correct_timestamps(current: PolicyVersion, now: float) -> PolicyRecord:
    """Return a revision of `current` with no timestamp after `now`.

    A fit whose cutoff is in the future may have used pending units. Its policy stays active, but
    the cutoff is reset.
    """
    cutoff = current.record.training_cutoff
    if cutoff.as_of > now:
        cutoff = _reset_cutoff(cutoff)
    record = create_revision(current, "clock corrected", now)
    return replace(record, opened_at=min(record.opened_at, now), training_cutoff=cutoff)


def _reset_cutoff(cutoff: TrainingCutoff) -> TrainingCutoff:
    """Mark all trials as unfitted, so that the next fit, or a repeat of the last, becomes due."""
    return TrainingCutoff(
        {},
        as_of=0.0,
        unit_count=0,
        conversion_count=0,
        pending_count=cutoff.unit_count + cutoff.pending_count,
    )
