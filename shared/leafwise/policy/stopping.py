"""When an experiment is finished, and when its report is final.

An experiment is *finished* when it starts no further batch and stops exploring. It is *complete*
when it is finished and its last fit has used every unit. Its report is *final* when it completed
as planned before any outcome was seen, so that fixed-horizon tests are valid.
"""

from collections.abc import Callable
from enum import Enum, auto

import numpy as np

from leafwise.data.counts import Counts
from leafwise.data.design_effect import estimate_design_effect
from leafwise.experiment import Experiment
from leafwise.policy.share_constraints import compute_explore_probabilities
from leafwise.policy.strategy import create_strategy
from leafwise.segmentation.segments import Segmentation

_MIN_UNITS_PER_OFFER = 100
_MIN_MEAN_CONVERSIONS_PER_OFFER = 10
_MIN_DELIVERED_FRACTION = 0.9  # a platform seldom delivers exactly the planned units


class FinishReason(Enum):
    STOP_REQUEST = auto()
    BATCH_COUNT = auto()
    STOPPING_RULE = auto()


def get_finish_reason(
    experiment: Experiment,
    fit: Segmentation,
    counts: Counts,
    closed_batch_count: int,
    *,
    stop_requested: bool = False,
    fit_counts: Callable[[Counts], Segmentation] | None = None,
) -> FinishReason | None:
    """Return why the experiment is finished after `closed_batch_count` batches, or None.

    Args:
        experiment: The spec.
        fit: The fit of `counts`.
        counts: The trials, which may include pending ones and those that got no offer.
        closed_batch_count: The number of batches that have closed.
        stop_requested: True if an operator has stopped the experiment.
        fit_counts: Fits the model. The stopping rule must also hold on a fit of the mature trials
            alone, so without this it is not met while any trial is pending.
    """
    if stop_requested:
        return FinishReason.STOP_REQUEST
    if has_reached_batch_count(experiment, closed_batch_count):
        return FinishReason.BATCH_COUNT
    if not experiment.stop:
        return None
    mature = counts.select_mature()
    max_loss = experiment.stop.expected_loss
    is_met = _is_stopping_rule_met(experiment, fit, mature, max_loss)
    if is_met and experiment.learns_from_open_windows and len(mature.units) < len(counts.units):
        is_met = fit_counts is not None and _is_stopping_rule_met(
            experiment, fit_counts(mature), mature, max_loss
        )
    return FinishReason.STOPPING_RULE if is_met else None


def has_reached_batch_count(experiment: Experiment, closed_batch_count: int) -> bool:
    """Return whether `batches.count` allows no batch after `closed_batch_count` batches."""
    return experiment.batches.count is not None and closed_batch_count >= experiment.batches.count


def is_complete(*, finished: bool, pending_count: int) -> bool:
    """Return whether the experiment is `finished` and its last fit has used every unit.

    `pending_count` is the number of units whose conversion window was open at that fit.
    """
    return finished and pending_count == 0


def is_final(*, complete: bool, stopped: bool, replanned: bool) -> bool:
    """Return whether the report of an experiment with a recorded history is final.

    Args:
        complete: The result of `is_complete`.
        stopped: An operator or the stopping rule finished the experiment.
        replanned: `batches.count` or `window` changed after the first decision.
    """
    return complete and not (stopped or replanned)


def infer_final(experiment: Experiment, counts: Counts) -> bool:
    """Return whether the report of `counts` is final, where no history is recorded, as in files.

    Without `batches.count`, one batch is a completed test, and several are a monitored one.
    """
    batches = experiment.batches
    batch_count = len(np.unique(counts.batch))
    if batches.count is None:
        return batch_count == 1
    has_all_batches = has_reached_batch_count(experiment, batch_count)
    if not batches.size:
        return has_all_batches
    delivered_fraction = float(counts.units.sum() / batches.count_planned_units())
    if has_all_batches:
        return delivered_fraction >= _MIN_DELIVERED_FRACTION
    return batch_count == 1 and delivered_fraction >= 1


def has_ended(*, finished: bool, final: bool) -> bool:
    """Return whether no more data is expected. A user can declare unfinished files `final`."""
    return finished or final


def _is_stopping_rule_met(
    experiment: Experiment, fit: Segmentation, counts: Counts, max_loss: float
) -> bool:
    """Return whether the expected loss is below `max_loss`, given enough mature `counts`."""
    has_offer = counts.offer != experiment.no_offer_index
    no_offer_count = counts.units @ (~has_offer & ~np.isnan(counts.probability))
    is_exploring_no_offer = compute_explore_probabilities(experiment)[-1] > 0
    if is_exploring_no_offer and no_offer_count < _MIN_UNITS_PER_OFFER:
        return False
    counts = counts.filter_rows(has_offer)
    strategy = create_strategy(experiment, fit)
    unit_counts = counts.sum_by_offer(counts.units * counts.shown, len(experiment.offers))
    unit_counts = unit_counts[experiment.active_offer_indices]
    # Fixed shares drop poor offers permanently, so the minimum might never be reached.
    units_per_offer = unit_counts.mean() if strategy.has_fixed_shares else unit_counts.min()
    design_effect = estimate_design_effect(counts)
    if units_per_offer / design_effect < _MIN_UNITS_PER_OFFER:
        return False
    conversion_count = counts.conversions @ counts.shown
    if conversion_count / design_effect < _MIN_MEAN_CONVERSIONS_PER_OFFER * len(unit_counts):
        return False
    return strategy.compute_expected_loss() < max_loss
