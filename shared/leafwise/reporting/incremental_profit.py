"""The money that a campaign earned over giving every unit the baseline: the control, or no offer.

Let r be a unit's profit, m an estimate of the baseline's mean profit in its batch and segment, and
w = 1 / probability if the unit got the baseline, or else 0. The estimate is the sum of

    (r − m) (1 − w)

It is unbiased for any fixed m, because E[w] = 1 wherever the baseline's probability is positive.
"""

from dataclasses import replace
from math import sqrt

import numpy as np
from pydantic import BaseModel

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.data.moments import Moments
from leafwise.experiment import Experiment
from leafwise.reporting.baseline_support import find_baseline_support
from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.money import compute_monetary_profits, get_event_noun
from leafwise.statistics.clustering import ClusterJackknife
from leafwise.statistics.confidence_sequences import compute_anytime_boundary
from leafwise.statistics.hypothesis_tests import (
    AGGREGATED_AMOUNTS_REASON,
    CRITICAL_Z,
    MIN_CONVERSION_COUNT,
)
from leafwise.statistics.skewness import SamplingError

_MIN_LOCAL_BASELINE_COUNT = 30  # expected units, for a batch and segment to have its own m


class IncrementalProfit(BaseModel):
    """The total profit of the covered observations, minus what `baseline` would have earned."""

    estimate: float | None = None
    low: float | None = None  # a 95% interval, which is anytime-valid unless the report is final
    high: float | None = None
    reason: str | None = None  # why values are missing
    baseline: str  # the name of the control offer, or of no offer
    observations: int = 0  # the mature ones that `estimate` covers
    uncovered_observations: int = 0  # those that could not have got `baseline` at random
    first_windows_only: bool = False  # there are repeat trials, which `estimate` omits


def estimate_incremental_profit(dataset: AnalysisDataset, *, final: bool) -> IncrementalProfit:
    """Estimate the total gain. If `final`, the interval is for a fixed horizon."""
    experiment = dataset.experiment
    baseline = experiment.fallback_offer_index
    name = (*experiment.offers, experiment.no_offer)[baseline].name
    counts = dataset.imputed_counts.select_observations()
    if not counts.units.any():
        return IncrementalProfit(baseline=name, reason="no unit's window has closed yet")
    if experiment.control_index is not None:
        counts = replace(counts, probability=dataset.observations.probability)
    is_covered, cells = find_baseline_support(
        experiment, counts, dataset.get_fit_before_batch, dataset.get_explore_shares
    )
    is_baseline = counts.offer == baseline
    if not counts.units @ (is_covered & is_baseline):
        treatment = "no offer" if experiment.control_index is None else repr(name)
        return IncrementalProfit(
            baseline=name,
            reason=f"too few mature units got {treatment} at random, with a logged probability",
            uncovered_observations=round(counts.units.sum()),
        )
    # Wherever a unit got the baseline for certain, its gain is exactly 0.
    uncovered_count = counts.units @ ~(is_covered | is_baseline)
    covered_count = counts.units.sum() - uncovered_count
    counts, cells = counts.filter_rows(is_covered), cells[is_covered]
    weights = np.where(counts.offer == baseline, 1 / counts.probability, 0.0)
    profits = compute_monetary_profits(experiment, counts, include_skewness=True)
    means = _estimate_baseline_means(profits, weights, cells)
    gains = profits.apply_affine_transform(1 - weights, (weights - 1) * means)
    result = IncrementalProfit(
        estimate=round(float(gains.total.sum()), 6),
        baseline=name,
        observations=round(covered_count),
        uncovered_observations=round(uncovered_count),
        first_windows_only=_omits_repeat_trials(dataset),
    )
    if profits.conversions.sum() < MIN_CONVERSION_COUNT:
        event_noun = get_event_noun(experiment.uses_amounts)
        result.reason = f"an interval needs {MIN_CONVERSION_COUNT} {event_noun}"
    elif np.isnan(gains.sum_of_squares).any():
        result.reason = AGGREGATED_AMOUNTS_REASON
    else:
        progress = counts.units.sum() / experiment.batches.count_planned_units()
        z_score = CRITICAL_Z if final else compute_anytime_boundary(progress)
        error = _estimate_error(experiment, counts, gains, weights)
        result.low, result.high = error.compute_interval(float(gains.total.sum()), z_score)
    return result


def _omits_repeat_trials(dataset: AnalysisDataset) -> bool:
    """Return whether some repeat trials are no observations, as under a sticky assignment."""
    trials, observations = dataset.raw_trials, dataset.raw_observations
    has_more_trials = trials.units @ trials.is_repeat > observations.units @ observations.is_repeat
    return bool(has_more_trials and dataset.experiment.assignment_ttl_seconds)


def _estimate_baseline_means(profits: Moments, weights: FloatArray, cells: IntArray) -> FloatArray:
    """Return m for each row: its cell's weighted mean or, in a small cell, that of all cells."""
    sizes, baseline_counts, weight_sums, totals = (
        np.bincount(cells, measure)[cells]
        for measure in (
            profits.units,
            profits.units * (weights > 0),
            profits.units * weights,
            profits.total * weights,
        )
    )
    # A threshold on the observed count would select cells by their error, so use the expected one.
    is_large = sizes * baseline_counts > _MIN_LOCAL_BASELINE_COUNT * weight_sums
    pooled_mean = profits.total @ weights / (profits.units @ weights)
    return np.where(is_large, totals / np.where(is_large, weight_sums, 1.0), pooled_mean)


def _estimate_error(
    experiment: Experiment, counts: Counts, gains: Moments, weights: FloatArray
) -> SamplingError:
    """Return the error of the sum of `gains`, given the rows' `weights` in the baseline."""
    total = gains.sum()
    # A baseline with no conversions shows no variance, so count one more, of a typical size.
    gross = Moments.from_gross_profit(experiment, counts, ignore_info_value=True).sum()
    weight = counts.units @ weights**2 / (counts.units @ weights)
    pseudo_gain = (1 - weight) * sqrt(gross.sum_of_squares / gross.conversions)
    error = SamplingError(
        sqrt(total.units**2 * total.variance_of_mean + pseudo_gain**2),
        float(total.units**3 * total.third_cumulant_of_mean + pseudo_gain**3),
    )
    design_effect = ClusterJackknife(gains, counts.cluster).compute_errors().compute_design_effect()
    return error.apply_design_effect(design_effect * counts.units.sum() / counts.unique_users.sum())
