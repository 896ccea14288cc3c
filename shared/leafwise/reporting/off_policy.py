"""Off-policy evaluation: a target rule's profit per unit, from the logged probabilities.

Let w be the rule's probability of the logged offer divided by the logged probability, r the unit's
profit, and m a model's estimate of r. The estimators are the means of

    w r                          inverse propensity
    w r / mean(w)                self-normalised
    m(rule) + w (r − m(offer))   doubly robust, with m fitted on the other cross-fitting fold
"""

from collections.abc import Callable
from math import sqrt
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.core.errors import BadInput
from leafwise.data.counts import Counts
from leafwise.data.moments import Moments
from leafwise.policy import Policy
from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.money import remove_info_value
from leafwise.reporting.support import (
    NO_OFFER_UNSUPPORTED_REASON,
    NO_PROBABILITIES_REASON,
    describe_missing_support,
    get_supported_mask,
    validate_support,
)
from leafwise.segmentation.rewards import compute_expected_profits
from leafwise.segmentation.segments import Segmentation
from leafwise.statistics.clustering import ClusterJackknife, combine_errors
from leafwise.statistics.hypothesis_tests import (
    AGGREGATED_AMOUNTS_REASON,
    CRITICAL_Z,
    MIN_CONVERSION_COUNT,
)
from leafwise.statistics.skewness import SamplingError

ProbabilityFunction = Callable[[FloatArray], FloatArray]
"""Maps encoded contexts to the probability of each offer, then of no offer, by row."""

RowProbabilityFunction = Callable[[Counts], FloatArray]
"""Maps counts to the probability of each offer, then of no offer, by row."""

_CHUNK_ROW_COUNT = 50_000  # bounds the memory of a (row, offer) matrix


class ValueEstimate(BaseModel):
    """Profit per unit, with its standard error and 95% interval."""

    value: float
    se: float | None
    low: float | None
    high: float | None

    @classmethod
    def from_error(cls, value: float, error: SamplingError | None) -> Self:
        if error is None:
            return cls(value=value, se=None, low=None, high=None)
        low, high = error.compute_interval(value, CRITICAL_Z)
        return cls(value=value, se=error.standard_error, low=low, high=high)


class OffPolicyEvaluation(BaseModel):
    units: int = 0  # the number of units in the estimates
    ips: ValueEstimate | None = None
    snips: ValueEstimate | None = None
    doubly_robust: ValueEstimate | None = None
    effective_units: float | None = None
    mean_weight: float | None = None
    max_weight: float | None = None
    reason: str | None = None  # why values are missing


class _FoldTerms(NamedTuple):
    """One fold's profit and clusters, and the result of `compute_doubly_robust_terms`, by row."""

    profit: Moments
    clusters: IntArray | None
    weights: FloatArray
    shifts: FloatArray
    unmeasured_probabilities: FloatArray


def evaluate_rule(dataset: AnalysisDataset, rule: ProbabilityFunction) -> OffPolicyEvaluation:
    """Estimate the value of a `rule` that was chosen independently of `dataset`.

    Raises:
        BadInput: The log has no probabilities, or lacks support for the offers of `rule`.
    """
    experiment, counts = dataset.experiment, dataset.observations

    def apply_rule(chunk: Counts) -> FloatArray:
        probabilities = rule(chunk.covariates)
        if experiment.control_index is not None:  # which replaces no offer
            probabilities = probabilities.copy()
            probabilities[:, experiment.control_index] += probabilities[:, -1]
            probabilities[:, -1] = 0.0
        return probabilities

    rows = np.flatnonzero(get_supported_mask(dataset, counts, needs_no_offer=False))
    if not counts.units[rows].any():
        raise BadInput(f"the rule cannot be evaluated: {NO_PROBABILITIES_REASON}")
    counts = counts.filter_rows(rows)
    probabilities = apply_rule(counts)
    needs_no_offer = bool(probabilities[:, -1].any())
    is_supported = get_supported_mask(dataset, counts, needs_no_offer=needs_no_offer)
    if not counts.units[is_supported].any():
        raise BadInput(f"the rule cannot be evaluated: {NO_OFFER_UNSUPPORTED_REASON}")
    validate_support(experiment, counts.filter_rows(is_supported), probabilities[is_supported])
    return _estimate_value(
        dataset, lambda _fit: apply_rule, is_fitted=False, needs_no_offer=needs_no_offer
    )


def evaluate_policy(dataset: AnalysisDataset, *, finished: bool) -> OffPolicyEvaluation:
    """Estimate the value of the current policy, which is greedy if `finished`, by cross-fitting.

    The policy was fitted on `dataset`, so a direct estimate would be biased upward. Instead, a
    policy is fitted on each fold and evaluated on the other.
    """

    def build_rule(fit: Segmentation) -> RowProbabilityFunction:
        policy = Policy(dataset.experiment, fit, batch=1, salt="", finished=finished)
        probabilities = policy.compute_segment_probabilities()
        return lambda counts: probabilities[dataset.assign_segments(fit, counts)]

    if reason := describe_missing_support(dataset):
        return OffPolicyEvaluation(reason=reason)
    if not dataset.observations.randomized.any():
        return OffPolicyEvaluation(
            reason="without randomized units, the log may lack the policy's offers"
        )
    return _estimate_value(dataset, build_rule, is_fitted=True, needs_no_offer=True)


def compute_doubly_robust_terms(
    dataset: AnalysisDataset, fit: Segmentation, counts: Counts, rule: RowProbabilityFunction
) -> FloatArray:
    """Express each row's doubly robust estimate as `weight * profit + shift`.

    Args:
        dataset: Provides the spec.
        fit: The model of profit, fitted on other units than `counts`.
        counts: The rows to evaluate, which must have probabilities.
        rule: The target policy.

    Returns:
        Three arrays by row: the weights, the shifts, and the rule's probabilities of no offer
        unless that is a measured arm. Otherwise its profit is exactly 0, so it has weight 0.
    """
    experiment = dataset.experiment
    segment_profits = compute_expected_profits(remove_info_value(experiment), fit)
    terms = np.empty((3, len(counts.units)))
    for start in range(0, len(counts.units), _CHUNK_ROW_COUNT):
        rows = slice(start, start + _CHUNK_ROW_COUNT)
        chunk = counts.filter_rows(rows)
        probabilities = rule(chunk)
        profits = segment_profits[dataset.assign_segments(fit, chunk)]
        weights = probabilities[np.arange(len(profits)), chunk.offer] / chunk.probability
        if not experiment.has_no_offer_arm:
            weights[chunk.offer == experiment.no_offer_index] = 0.0
        logged_offer_profits = profits[np.arange(len(profits)), chunk.offer]
        shifts = (probabilities * profits).sum(axis=1) - weights * logged_offer_profits
        terms[:, rows] = weights, shifts, probabilities[:, -1] * (not experiment.has_no_offer_arm)
    return terms


def _estimate_value(
    dataset: AnalysisDataset,
    build_rule: Callable[[Segmentation], RowProbabilityFunction],
    *,
    is_fitted: bool,
    needs_no_offer: bool,
) -> OffPolicyEvaluation:
    """Compute all three estimates.

    `is_fitted` is True if `build_rule` depends on its fit. `needs_no_offer` is as in
    `get_supported_mask`.
    """
    folds = []
    for fold_counts, fit in dataset.cross_fit_folds:
        is_supported = get_supported_mask(dataset, fold_counts, needs_no_offer=needs_no_offer)
        counts = fold_counts.filter_rows(is_supported)
        terms = compute_doubly_robust_terms(dataset, fit, counts, build_rule(fit))
        profit = dataset.compute_profits(counts)
        folds.append(_FoldTerms(profit, counts.cluster, *terms))

    def estimate_mean(
        get_shifts: Callable[[_FoldTerms], FloatArray | float],
    ) -> tuple[float, SamplingError]:
        """Return the mean of `weight * profit + shift`, and its error."""
        fold_sums, fold_errors = [], []
        for fold in folds:
            terms = fold.profit.apply_affine_transform(fold.weights, get_shifts(fold))
            fold_sums.append(terms.sum())
            fold_errors.append(ClusterJackknife(terms, fold.clusters).compute_errors())
        total = fold_sums[0] + fold_sums[1]
        error = SamplingError(sqrt(total.variance_of_mean), float(total.third_cumulant_of_mean))
        if not is_fitted:
            errors = combine_errors(fold_errors, [float(sums.units) for sums in fold_sums])
            design_effect = errors.compute_design_effect(is_difference=False)
            return float(total.mean), error.apply_design_effect(design_effect)
        design_effects = [part.compute_design_effect(is_difference=False) for part in fold_errors]
        # Each fold determines the other's rule, so assume that their errors are fully correlated.
        error_sum = sum(
            sums.units * (sums.variance_of_mean * design_effect) ** 0.5
            for sums, design_effect in zip(fold_sums, design_effects, strict=True)
        )
        return float(total.mean), error._replace(standard_error=float(error_sum / total.units))

    unit_counts = np.concatenate([fold.profit.units for fold in folds])
    conversions = np.concatenate([fold.profit.conversions for fold in folds])
    weights = np.concatenate([fold.weights for fold in folds])
    total_weights = weights + np.concatenate([fold.unmeasured_probabilities for fold in folds])
    unit_count = round(unit_counts.sum())
    mean_weight = float(unit_counts @ total_weights / unit_counts.sum())
    if not mean_weight:
        return OffPolicyEvaluation(units=unit_count, reason="no logged unit got the rule's offer")
    # The rarest conversions have the largest weights, so the effective count must be sufficient.
    effective_conversions = (conversions @ weights) ** 2 / max(conversions @ weights**2, 1e-300)
    ips, ips_error = estimate_mean(lambda _fold: 0.0)
    snips = ips / mean_weight
    _, residual_error = estimate_mean(
        lambda fold: -snips * (fold.weights + fold.unmeasured_probabilities)
    )
    snips_error = SamplingError(
        residual_error.standard_error / mean_weight, residual_error.third_cumulant / mean_weight**3
    )
    doubly_robust, doubly_robust_error = estimate_mean(lambda fold: fold.shifts)
    reason = None
    if np.isnan(ips_error.standard_error):
        reason = AGGREGATED_AMOUNTS_REASON
    elif effective_conversions < MIN_CONVERSION_COUNT and weights.any():
        reason = f"an interval needs {MIN_CONVERSION_COUNT} effective conversions"
    return OffPolicyEvaluation(
        units=unit_count,
        ips=ValueEstimate.from_error(ips, None if reason else ips_error),
        snips=ValueEstimate.from_error(snips, None if reason else snips_error),
        doubly_robust=ValueEstimate.from_error(
            doubly_robust, None if reason else doubly_robust_error
        ),
        effective_units=(unit_counts @ total_weights) ** 2 / (unit_counts @ total_weights**2),
        mean_weight=mean_weight,
        max_weight=total_weights.max(),
        reason=reason,
    )
