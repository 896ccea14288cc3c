"""The conditions under which a batch closes automatically."""

from dataclasses import replace
from math import inf

import numpy as np

from leafwise.experiment import Experiment
from leafwise.experiment.sections import parse_duration
from leafwise.segmentation.segments import DelayCurve
from leafwise_services.contracts.policy_records import PolicyVersion
from leafwise_services.ledger import BatchProgress, LedgerSnapshot, batch_progress

_MIN_BATCH_SECONDS = 60.0  # for experiments without `batches.count`


def is_refit_due(
    snapshot: LedgerSnapshot, current: PolicyVersion, as_of: float, now: float
) -> bool:
    """Return whether the open batch should close, or the last fit can be made.

    Args:
        snapshot: The ledger's rows.
        current: The experiment's latest version.
        as_of: The watermark, which determines the trials' ages.
        now: The time, which determines the batch's age.
    """
    if not current.policy.finished:
        # The upper bound is much cheaper than the exact count.
        upper_bound = snapshot.get_batch_progress(current, as_of, upper_bound=True)
        if current.experiment.learns_from_open_windows:
            return _has_enough_information(snapshot, current, upper_bound, as_of, now)
        if not _is_due(current, upper_bound, now):
            return False
    return _is_due(current, snapshot.get_batch_progress(current, as_of), now)


def is_batch_overdue(current: PolicyVersion, now: float) -> bool:
    every = current.experiment.batches.every
    return every is not None and now - current.record.opened_at >= parse_duration(every)


def _has_enough_information(
    snapshot: LedgerSnapshot,
    current: PolicyVersion,
    upper_bound: BatchProgress,
    as_of: float,
    now: float,
) -> bool:
    """Apply `_is_due` with each pending trial counted as its visible share."""
    experiment, record, cutoff = current.experiment, current.record, current.record.training_cutoff
    # A trial that is mature by the clock can be pending in a fit, because of reporting lag.
    recent_count = upper_bound.unit_count + upper_bound.earlier_pending_count
    recent_count += max(
        upper_bound.newly_mature_count - upper_bound.mature_count, cutoff.pending_count
    )
    if_all_mature = replace(
        upper_bound, mature_count=upper_bound.unit_count, newly_mature_count=recent_count
    )
    if not _is_due(current, if_all_mature, now):
        return False
    groups = snapshot.query_trial_ages(experiment, as_of)
    has_new_data = groups.count_exposed_units() != (cutoff.unit_count, cutoff.conversion_count)
    if has_new_data and is_batch_overdue(current, now):
        return True
    if not (has_new_data or record.next_spec):
        return False
    if _is_due(current, upper_bound, now) and _is_due(
        current, snapshot.get_batch_progress(current, as_of), now
    ):
        return True
    trials = groups.to_counts()
    if experiment.batches.count or record.batch == 0:
        information = batch_progress.compute_batch_information(experiment, trials, record.batch)
    else:
        earlier = snapshot.query_trial_ages(experiment, cutoff.as_of).to_counts()
        information = batch_progress.compute_information_gain(experiment, trials, earlier)
    return information >= (experiment.batches.get_batch_size(record.batch) or inf)


def _is_due(current: PolicyVersion, progress: BatchProgress, now: float) -> bool:
    if current.policy.finished:
        return current.is_last_fit_pending and not progress.earlier_pending_count
    batches, batch = current.experiment.batches, current.record.batch
    size, age = batches.get_batch_size(batch), now - current.record.opened_at
    if is_batch_overdue(current, now):
        return progress.newly_mature_count > 0
    if size is None:
        return False
    if batches.count:
        return progress.mature_count >= size
    return progress.newly_mature_count >= size and (batch == 0 or age >= _MIN_BATCH_SECONDS)


def project_batch_size(current: PolicyVersion, progress: BatchProgress, now: float) -> int | None:
    """Return the open batch's unit count when it closes, if traffic keeps its rate."""
    if current.policy.finished or progress.first_unit_at is None:
        return None
    rate = progress.unit_count / max(now - progress.first_unit_at, 1.0)
    experiment, batch = current.experiment, current.record.batch
    batches, sizes = experiment.batches, []
    if size := batches.get_batch_size(batch):
        if batches.count or batch == 0:  # the batch waits for its own units
            sizes.append(_project_unit_count(experiment, progress.delays, size, rate))
        else:
            sizes.append(max(size, rate * _MIN_BATCH_SECONDS))
    if batches.every:
        remaining_seconds = current.record.opened_at + parse_duration(batches.every) - now
        sizes.append(progress.unit_count + rate * remaining_seconds)
    return max(progress.unit_count, round(min(sizes)))


def _project_unit_count(
    experiment: Experiment, delays: tuple[DelayCurve, ...], size: int, rate: float
) -> float:
    """Return the units that arrive, at `rate` a second, until their visible shares total `size`."""
    if not (delays and experiment.learns_from_open_windows):
        return size + rate * experiment.window_seconds
    counts = rate * np.array([0.0, *delays[0].ages])
    shares = np.append(0.0, np.mean([curve.visible_shares for curve in delays], axis=0))
    sums = np.append(0.0, np.cumsum(np.diff(counts) * (shares[:-1] + shares[1:]) / 2))
    return float(np.interp(size, sums, counts) + max(size - sums[-1], 0))
