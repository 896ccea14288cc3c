"""The campaign's profit per unit, minus that of three baseline policies.

The uniform baseline (`scientist`) randomizes every unit. The greedy baseline (`marketer`) selects
the best arm by the earlier batches. The oracle selects the best arm by all the data, from the
start. With audience targeting (`form: bought`), the last two select one audience and offer. With
per-request assignment (`form: answered`), they select an offer for each unit.
"""

from collections.abc import Iterator, Mapping
from math import sqrt
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel
from scipy.special import ndtr

from leafwise.core.arrays import BoolArray, FloatArray
from leafwise.data.counts import Counts
from leafwise.data.moments import Moments
from leafwise.reporting.dataset import AnalysisDataset, select_best_offers
from leafwise.reporting.off_policy import compute_doubly_robust_terms
from leafwise.reporting.support import (
    NO_PROBABILITIES_REASON,
    describe_missing_support,
    get_supported_mask,
)
from leafwise.segmentation.rewards import compute_expected_profits
from leafwise.segmentation.segments import Segmentation
from leafwise.statistics.clustering import ClusterJackknife, JackknifeErrors, combine_errors
from leafwise.statistics.confidence_sequences import (
    ALPHA,
    MIN_P_VALUE,
    compute_anytime_boundary,
    compute_anytime_p_value,
)
from leafwise.statistics.hypothesis_tests import (
    AGGREGATED_AMOUNTS_REASON,
    CRITICAL_Z,
    MIN_CONVERSION_COUNT,
)
from leafwise.statistics.skewness import SamplingError

# The anytime-valid bounds are tightest at this number of batches after the first.
_NOMINAL_BATCH_COUNT = 4
_NO_BATCH_REASON = (
    "the comparison needs a mature batch after the first, with both randomized and adaptively "
    "assigned units"
)


class BaselineComparison(BaseModel):
    """The campaign's profit per unit minus a baseline's, with its tests and intervals."""

    delta: float | None = None
    se: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    anytime_low: float | None = None
    anytime_high: float | None = None
    p_anytime: float | None = None
    significant: bool = False  # by `p_value` in a final report, and else by `p_anytime`
    reason: str | None = None
    by_batch: dict[int, float] = {}  # `delta` within each batch where it can be estimated


class OracleComparison(BaseModel):
    delta: float | None = None  # cross-fitted: the arm is selected and evaluated on separate units
    plug_in_delta: float | None = None  # on the same units, so biased in favor of the oracle
    reason: str | None = None
    by_batch: dict[int, float] = {}


class BaselineComparisons(BaseModel):
    form: Literal["bought", "answered"]
    scientist: BaselineComparison
    marketer: BaselineComparison
    oracle: OracleComparison


class _ProfitSplit(NamedTuple):
    sums: Moments  # outside (index 0) and inside (index 1) the baseline group
    errors: JackknifeErrors  # of the difference of their means


def compare_baselines(
    dataset: AnalysisDataset, fit: Segmentation, *, final: bool
) -> BaselineComparisons:
    """Compare the campaign with each baseline.

    Args:
        dataset: The campaign's units.
        fit: The fit of all the units, from which the oracle selects.
        final: If True, significance uses fixed-horizon p-values, and otherwise anytime-valid ones.
    """
    return BaselineComparisons(
        form="bought" if dataset.is_audience_targeted else "answered",
        scientist=compare_uniform_baseline(dataset, final=final),
        marketer=compare_greedy_baseline(dataset, final=final),
        oracle=_compare_oracle(dataset, fit),
    )


def compare_uniform_baseline(dataset: AnalysisDataset, *, final: bool) -> BaselineComparison:
    """Compare with each batch's uniform exploration sample, whose membership is random."""
    splits = {}
    unit_count = 0.0
    for batch, counts in _iterate_comparable_batches(dataset):
        if counts.randomized.any():
            unit_count += counts.units.sum()
            splits[batch] = _split_profit(dataset, counts, counts.randomized)
    return _compare_splits(splits, unit_count, final)


def compare_greedy_baseline(dataset: AnalysisDataset, *, final: bool) -> BaselineComparison:
    """Compare with the baseline that exploits the fit at the start of each batch."""
    if dataset.is_audience_targeted:
        return _compare_greedy_arm(dataset, final)
    return _compare_greedy_policy(dataset, final)


def _compare_greedy_arm(dataset: AnalysisDataset, final: bool) -> BaselineComparison:
    """Compare with the units of the arm that was best at the start of each batch."""
    splits = {}
    unit_count = 0.0
    for index, (batch, counts) in enumerate(_iterate_comparable_batches(dataset)):
        if not counts.randomized.any():
            continue
        unit_count += counts.units.sum()
        if index > 0:
            in_best_arm = _get_best_arm_mask(dataset, dataset.get_fit_before_batch(batch), counts)
            splits[batch] = _split_profit(dataset, counts, in_best_arm)
    return _compare_splits(splits, unit_count, final, use_pooled_floor=True)


def _compare_greedy_policy(dataset: AnalysisDataset, final: bool) -> BaselineComparison:
    """Compare with the doubly robust estimate of the greedy policy's profit.

    Each batch's greedy policy and model are fixed before the batch, so its terms are unbiased.
    """
    gains = {}
    errors = []
    unit_count = 0.0
    conversion_count = 0.0
    for index, (batch, counts) in enumerate(_iterate_comparable_batches(dataset)):
        # The batch's own policy gave no offer a probability wherever its fit ranks that first.
        counts = counts.filter_rows(get_supported_mask(dataset, counts, needs_no_offer=False))
        unit_count += counts.units.sum()
        if index > 0 and counts.units.any():
            fit = dataset.get_fit_before_batch(batch)
            row_gains = _compute_gains_over_greedy(dataset, fit, counts)
            gains[batch] = row_gains.sum()
            errors.append(ClusterJackknife(row_gains, counts.cluster).compute_errors())
            conversion_count += counts.conversions.sum()
    if not gains:
        return BaselineComparison(
            reason="the comparison needs a mature batch after the first, with logged probabilities"
        )
    delta = float(sum(gain.total for gain in gains.values())) / unit_count
    variance = sum(float(gain.units**2 * gain.variance_of_mean) for gain in gains.values())
    batch_sizes = [float(gain.units) for gain in gains.values()]
    cumulant = sum(float(gain.units**3 * gain.third_cumulant_of_mean) for gain in gains.values())
    error = SamplingError(sqrt(variance) / unit_count, cumulant / unit_count**3)
    error = error.apply_design_effect(combine_errors(errors, batch_sizes).compute_design_effect())
    comparison = _test_delta(delta, error, conversion_count, len(gains), final)
    comparison.by_batch = {batch: float(gain.mean) for batch, gain in gains.items()}
    return comparison


def _compare_oracle(dataset: AnalysisDataset, fit: Segmentation) -> OracleComparison:
    if not dataset.observations.randomized.any():
        return OracleComparison(reason="no mature unit was randomized")
    sum_gains = _sum_gains_over_arm if dataset.is_audience_targeted else _sum_gains_over_policy
    plug_in_sums, *fold_sums = (
        sum_gains(dataset, selection_fit, counts.filter_rows(~counts.restricted))
        for counts, selection_fit in ((dataset.observations, fit), *dataset.cross_fit_folds)
    )
    cross_fit_sums = {
        batch: np.sum([sums[batch] for sums in fold_sums if batch in sums], axis=0)
        for batch in sorted(set().union(*fold_sums))
    }
    if not (plug_in_sums and cross_fit_sums):
        if dataset.is_audience_targeted:
            return OracleComparison(reason="the best arm has no unit")
        return OracleComparison(reason=describe_missing_support(dataset) or NO_PROBABILITIES_REASON)
    return OracleComparison(
        delta=_compute_mean_gain(cross_fit_sums),
        plug_in_delta=_compute_mean_gain(plug_in_sums),
        by_batch={batch: gain / unit_count for batch, (gain, unit_count) in cross_fit_sums.items()},
    )


def _compute_mean_gain(sums_by_batch: Mapping[int, FloatArray]) -> float:
    gain, unit_count = np.array(list(sums_by_batch.values())).sum(axis=0)
    return float(gain / unit_count)


def _sum_gains_over_arm(
    dataset: AnalysisDataset, fit: Segmentation, counts: Counts
) -> dict[int, FloatArray]:
    """Return by batch the total gain over the best arm of `fit`, and the unit count."""
    sums = {}
    for batch, batch_counts in counts.group_by_batch():
        profit = dataset.compute_profits(batch_counts)
        overall = profit.sum()
        best_arm = profit[_get_best_arm_mask(dataset, fit, batch_counts)].sum()
        if best_arm.units:
            sums[batch] = np.array([overall.total - overall.units * best_arm.mean, overall.units])
    return sums


def _sum_gains_over_policy(
    dataset: AnalysisDataset, fit: Segmentation, counts: Counts
) -> dict[int, FloatArray]:
    """Return by batch the total gain over the greedy policy of `fit`, and the unit count."""
    counts = counts.filter_rows(get_supported_mask(dataset, counts, needs_no_offer=True))
    gains = _compute_gains_over_greedy(dataset, fit, counts)
    batches, batch_indices = np.unique(counts.batch, return_inverse=True)
    sums = np.column_stack(
        [np.bincount(batch_indices, gains.total), np.bincount(batch_indices, gains.units)]
    )
    return {batch: row for batch, row in zip(batches.tolist(), sums, strict=True) if row[1]}


def _iterate_comparable_batches(dataset: AnalysisDataset) -> Iterator[tuple[int, Counts]]:
    """Yield each batch's counts, without the requests that excluded an offer.

    With per-request assignment, also omit the units that a platform assigned with no probability.
    """
    for batch, counts in dataset.observations_by_batch.items():
        is_comparable = ~counts.restricted
        if not dataset.is_audience_targeted:
            is_comparable &= counts.randomized | ~np.isnan(counts.probability)
        yield batch, counts.filter_rows(is_comparable)


def _compute_gains_over_greedy(
    dataset: AnalysisDataset, fit: Segmentation, counts: Counts
) -> Moments:
    """Return each row's profit minus its doubly robust term for the greedy policy of `fit`."""
    experiment = dataset.experiment
    probabilities = np.eye(len(experiment.offers) + 1)[select_best_offers(experiment, fit)]
    weights, shifts, _ = compute_doubly_robust_terms(
        dataset, fit, counts, lambda chunk: probabilities[dataset.assign_segments(fit, chunk)]
    )
    return dataset.compute_profits(counts).apply_affine_transform(1 - weights, -shifts)


def _get_best_arm_mask(dataset: AnalysisDataset, fit: Segmentation, counts: Counts) -> BoolArray:
    arms = np.array([[*segment.arms, -1] for segment in fit.segments])  # -1 for no offer
    profits = compute_expected_profits(dataset.experiment, fit)
    best_arm = arms[:, :-1].flat[profits[:, :-1].argmax()]
    return np.asarray(arms[dataset.assign_segments(fit, counts), counts.offer] == best_arm)


def _split_profit(
    dataset: AnalysisDataset, counts: Counts, in_baseline: BoolArray
) -> _ProfitSplit | None:
    """Return the profit outside and inside the baseline group.

    Return None if either group has too few units to estimate a variance.
    """
    profit = dataset.compute_profits(counts)
    key = in_baseline.astype(np.int64), 2
    sums = profit.group_by(key)
    if sums.units.min() < 2:
        return None
    jackknife = ClusterJackknife(profit, counts.cluster, key)
    return _ProfitSplit(sums, jackknife.compute_errors(np.array([1.0, -1.0])))


def _compare_splits(
    splits_by_batch: Mapping[int, _ProfitSplit | None],
    unit_count: float,
    final: bool,
    *,
    use_pooled_floor: bool = False,
) -> BaselineComparison:
    """Estimate the gain per unit over treating every unit like the baseline group.

    Args:
        splits_by_batch: Each batch's result of `_split_profit`.
        unit_count: The number of units to average the gain over.
        final: If True, significance uses the fixed-horizon p-value.
        use_pooled_floor: If True, the standard error is at least the one from each batch's pooled
            variance. A small arm can have a large weight, and its own variance is unreliable.
    """
    valid_splits = {batch: split for batch, split in splits_by_batch.items() if split is not None}
    if not valid_splits:
        return BaselineComparison(reason=_NO_BATCH_REASON)
    splits = [split.sums for split in valid_splits.values()]
    weights = np.array([split.units[0] for split in splits]) / unit_count
    differences = np.array([split.mean[0] - split.mean[1] for split in splits])
    batch_errors = np.sqrt([split.variance_of_mean.sum() for split in splits])
    delta = float(weights @ differences)
    standard_error = float(np.linalg.norm(weights * batch_errors))
    if use_pooled_floor:
        pooled_variances = [
            split.sum().variance_of_mean * split.units.sum() ** 2 / split.units.prod()
            for split in splits
        ]
        standard_error = max(standard_error, sqrt(weights**2 @ np.array(pooled_variances)))
    errors = combine_errors((split.errors for split in valid_splits.values()), weights)
    cumulants = np.array([split.third_cumulant_of_mean @ [1, -1] for split in splits])
    error = SamplingError(standard_error, float(weights**3 @ cumulants))
    error = error.apply_design_effect(errors.compute_design_effect())
    conversion_count = np.sum([split.conversions for split in splits], axis=0).min()
    comparison = _test_delta(delta, error, conversion_count, len(splits), final)
    outside_shares = np.array([split.units[0] / split.units.sum() for split in splits])
    batch_deltas = (outside_shares * differences).tolist()
    comparison.by_batch = dict(zip(valid_splits, batch_deltas, strict=True))
    return comparison


def _test_delta(
    delta: float, error: SamplingError, conversion_count: float, batch_count: int, final: bool
) -> BaselineComparison:
    """Return `delta` with its fixed-horizon and anytime-valid z-tests and intervals."""
    if np.isnan(error.standard_error):
        return BaselineComparison(delta=delta, reason=AGGREGATED_AMOUNTS_REASON)
    if conversion_count < MIN_CONVERSION_COUNT or not error.standard_error:
        return BaselineComparison(
            delta=delta, reason="too few conversions to test the difference from the baseline"
        )
    progress = batch_count / _NOMINAL_BATCH_COUNT
    z_score = error.compute_z_score(delta)
    p_value = max(float(2 * ndtr(-abs(z_score))), MIN_P_VALUE)
    p_anytime = compute_anytime_p_value(z_score, progress)
    low, high = error.compute_interval(delta, CRITICAL_Z)
    anytime_low, anytime_high = error.compute_interval(delta, compute_anytime_boundary(progress))
    return BaselineComparison(
        delta=delta,
        se=error.standard_error,
        low=low,
        high=high,
        p_value=p_value,
        anytime_low=anytime_low,
        anytime_high=anytime_high,
        p_anytime=p_anytime,
        significant=(p_value if final else p_anytime) <= ALPHA,
    )
