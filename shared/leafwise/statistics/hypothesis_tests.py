"""Test and estimate differences between offers.

A two-offer comparison takes arrays of shape (strata, 2), with the baseline in the first column.
"""

from functools import reduce
from math import hypot, sqrt

import numpy as np
from pydantic import BaseModel
from scipy.special import chdtrc, ndtr, ndtri, stdtr, stdtrit

from leafwise.core.arrays import FloatArray
from leafwise.data.moments import Moments
from leafwise.statistics.confidence_sequences import (
    ALPHA,
    MIN_P_VALUE,
    compute_anytime_boundary,
    compute_anytime_p_value,
)
from leafwise.statistics.skewness import SamplingError

CRITICAL_Z = float(ndtri(1 - ALPHA / 2))
MIN_CONVERSION_COUNT = 10  # for an interval that uses the normal approximation
AGGREGATED_AMOUNTS_REASON = "an interval needs each unit's own value, and these rows hold totals"

_TIE_RATIO = 1 + 1e-7  # tables whose probabilities are within this ratio are equally extreme
_UNDERFLOW_Z_SCORE = 45  # beyond this many standard deviations, probabilities underflow
# Above these standard deviations, the normal approximation replaces Fisher's exact test.
_MAX_EXACT_SD = 5_000
_MAX_EXACT_STRATIFIED_SD = 50


class DifferenceEstimate(BaseModel):
    """An offer's mean minus a baseline's. `low` and `high` are for a planned end, at 95%."""

    difference: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    anytime_low: float | None = None  # a 95% confidence sequence, which is anytime-valid
    anytime_high: float | None = None
    p_anytime: float | None = None
    reason: str | None = None  # why values are missing


def estimate_rate_difference(
    conversions: FloatArray,
    units: FloatArray,
    planned_units: float,
    comparison_count: int = 1,
    design_effect: float = 1.0,
) -> DifferenceEstimate:
    """Estimate a difference in conversion rates, with Newcombe's interval and Fisher's test.

    Args:
        conversions: The (strata, 2) conversion counts.
        units: The (strata, 2) unit counts.
        planned_units: The harmonic mean of the two offers' planned units.
        comparison_count: The number of comparisons from which this one was selected after seeing
            the data. Only the anytime-valid results are adjusted for it.
        design_effect: Multiplies each variance, to allow for clustered observations.
    """
    weights = compute_stratum_weights(units)
    rates = weights @ (conversions / units)
    difference = rates[1] - rates[0]
    sizes = 1 / (weights**2 @ (1 / units)) / design_effect
    progress = _compute_progress(units, planned_units)

    def compute_newcombe_interval(z: float) -> tuple[float, float]:
        """Add each rate's distance to its Wilson bound in quadrature."""
        center = (rates + z**2 / (2 * sizes)) / (1 + z**2 / sizes)
        margin = z * np.sqrt(np.abs(rates * (1 - rates)) / sizes + (z / (2 * sizes)) ** 2)
        margin /= 1 + z**2 / sizes
        below, above = rates - (center - margin), center + margin - rates
        return difference - hypot(below[1], above[0]), difference + hypot(above[1], below[0])

    estimate = DifferenceEstimate(difference=difference)
    estimate.low, estimate.high = compute_newcombe_interval(CRITICAL_Z)
    anytime_z = compute_anytime_boundary(progress, comparison_count)
    estimate.anytime_low, estimate.anytime_high = compute_newcombe_interval(anytime_z)
    if not conversions.any():
        estimate.reason = "neither offer has a conversion among the compared units yet"
        return estimate
    mean, variance = compute_hypergeometric_moments(
        units[:, 0], units[:, 1], conversions.sum(axis=1)
    )
    deviation = max(abs(conversions[:, 0].sum() - mean.sum()) - 0.5 * design_effect, 0.0)
    z_score = deviation / sqrt(max(variance.sum() * design_effect, 1e-12))
    estimate.p_value = compute_fisher_p_value(conversions, units)
    if design_effect > 1:
        # `z_score` is that of the counts divided by `design_effect`. The exact test would need
        # those rounded, which biases small strata.
        estimate.p_value = max(estimate.p_value, float(2 * ndtr(-z_score)))
    estimate.p_anytime = compute_anytime_p_value(z_score, progress, comparison_count)
    return estimate


def estimate_mean_difference(
    amounts: Moments,
    planned_units: float,
    comparison_count: int = 1,
    design_effect: float = 1.0,
    *,
    event_noun: str = "conversions",
) -> DifferenceEstimate:
    """Estimate a difference in mean amounts, with Welch's test and interval.

    `amounts` has shape (strata, 2). If it has a `third_cumulant`, the results allow for skewness.
    `event_noun` names what its `conversions` count. The other parameters are those of
    `estimate_rate_difference`.
    """
    weights = compute_stratum_weights(amounts.units)
    baseline_mean, treatment_mean = weights @ amounts.mean
    difference = treatment_mean - baseline_mean
    variances = weights**2 @ amounts.variance_of_mean
    standard_error = sqrt(variances.sum())
    estimate = DifferenceEstimate(difference=difference)
    if np.isnan(standard_error):
        estimate.reason = AGGREGATED_AMOUNTS_REASON
        return estimate
    if amounts.conversions.sum(axis=0).min() < MIN_CONVERSION_COUNT or standard_error == 0:
        estimate.reason = f"an interval needs {MIN_CONVERSION_COUNT} {event_noun} on each offer"
        if standard_error == 0:
            estimate.reason += ", and amounts that vary"
        return estimate
    degrees_of_freedom = standard_error**4 / (variances**2 / (amounts.units.sum(axis=0) - 1)).sum()
    progress = _compute_progress(amounts.units, planned_units)
    baseline_cumulant, treatment_cumulant = weights**3 @ amounts.third_cumulant_of_mean
    error = SamplingError(standard_error, treatment_cumulant - baseline_cumulant)
    error = error.apply_design_effect(design_effect)
    z_score = error.compute_z_score(difference)
    critical_t = stdtrit(degrees_of_freedom, 1 - ALPHA / 2)
    anytime_z = compute_anytime_boundary(progress, comparison_count)
    estimate.low, estimate.high = error.compute_interval(difference, critical_t)
    estimate.anytime_low, estimate.anytime_high = error.compute_interval(difference, anytime_z)
    estimate.p_value = max(float(2 * stdtr(degrees_of_freedom, -abs(z_score))), MIN_P_VALUE)
    estimate.p_anytime = compute_anytime_p_value(z_score, progress, comparison_count)
    return estimate


def _compute_harmonic_means(units: FloatArray) -> FloatArray:
    return np.asarray(2 / (1 / units).sum(axis=1))


def compute_stratum_weights(units: FloatArray) -> FloatArray:
    """Return the Mantel-Haenszel weights of the strata."""
    harmonic_means = _compute_harmonic_means(units)
    return np.asarray(harmonic_means / harmonic_means.sum())


def _compute_progress(units: FloatArray, planned_units: float) -> float:
    return float(_compute_harmonic_means(units).sum() / planned_units)


def compute_fisher_p_value(conversions: FloatArray, units: FloatArray) -> float:
    """Return the two-sided p-value of Fisher's exact test. Both arrays are (2,) or (strata, 2).

    Given each stratum's margins, the first offer's conversions are a sum of hypergeometric counts.

    >>> round(compute_fisher_p_value(np.array([3.0, 1.0]), np.array([4.0, 4.0])), 4)
    0.4857
    """
    conversions, units = np.rint(np.atleast_2d(conversions)), np.rint(np.atleast_2d(units))
    observed, totals = conversions[:, 0].sum(), conversions.sum(axis=1)
    mean, variance = compute_hypergeometric_moments(units[:, 0], units[:, 1], totals)
    max_exact_sd = _MAX_EXACT_STRATIFIED_SD if len(totals) > 1 else _MAX_EXACT_SD
    if variance.sum() > max_exact_sd**2:
        z_score = max(abs(observed - mean.sum()) - 0.5, 0) / variance.sum() ** 0.5
        return max(float(2 * ndtr(-z_score)), MIN_P_VALUE)
    distributions = [
        compute_hypergeometric_pmf(first_units, second_units, total)
        for (first_units, second_units), total in zip(units, totals, strict=True)
    ]
    pmf = reduce(np.convolve, (stratum_pmf for _, stratum_pmf in distributions))
    index = int(observed - sum(min_count for min_count, _ in distributions))
    observed_probability = pmf[index] if 0 <= index < len(pmf) else 0.0
    return float(np.clip(pmf[pmf <= observed_probability * _TIE_RATIO].sum(), MIN_P_VALUE, 1.0))


def compute_exact_p_values(pmf: FloatArray) -> FloatArray:
    """Return the two-sided p-value of each outcome of the null distribution `pmf`."""
    sorted_pmf = np.sort(pmf)
    return sorted_pmf.cumsum()[sorted_pmf.searchsorted(pmf * _TIE_RATIO, side="right") - 1]


def compute_hypergeometric_moments(
    first_units: FloatArray, second_units: FloatArray, totals: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the null mean and variance of the first offer's part of `totals` conversions."""
    units = np.maximum(first_units + second_units, 1)
    mean = totals * first_units / units
    return mean, mean * second_units / units * (units - totals) / np.maximum(units - 1, 1)


def compute_hypergeometric_pmf(
    first_units: float, second_units: float, total: float, max_z_score: float = _UNDERFLOW_Z_SCORE
) -> tuple[int, FloatArray]:
    """Compute the null distribution of the first offer's conversion count.

    Args:
        first_units: The first offer's units.
        second_units: The second offer's units.
        total: The conversions of both offers.
        max_z_score: The support is truncated about this many standard deviations from the mean.

    Returns:
        The lowest count, and the probabilities of consecutive counts from it.
    """
    moments = compute_hypergeometric_moments(*np.array([first_units, second_units, total]))
    mean, variance = map(float, moments)
    margin = max_z_score * (variance**0.5 + 2)
    min_count = int(max(0, total - second_units, mean - margin))
    k = np.arange(min_count, int(min(first_units, total, mean + margin)))
    # log(P(k + 1) / P(k))
    log_ratios = np.log(
        (first_units - k) * (total - k) / ((k + 1) * (second_units - total + k + 1))
    )
    log_weights = np.append(0.0, log_ratios.cumsum())
    weights = np.exp(log_weights - log_weights.max())
    return min_count, weights / weights.sum()


def compute_independence_p_value(table: FloatArray) -> float:
    """Return the p-value of Pearson's chi-squared test on a `table` of counts."""
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    if min(table.shape) < 2:
        return 1.0
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
    degrees_of_freedom = (table.shape[0] - 1) * (table.shape[1] - 1)
    return float(chdtrc(degrees_of_freedom, ((table - expected) ** 2 / expected).sum()))


def apply_holm_correction(p_values: FloatArray) -> FloatArray:
    """Adjust `p_values` for multiple comparisons by Holm's step-down method.

    >>> apply_holm_correction(np.array([0.04, 0.01, 0.03]))
    array([0.06, 0.03, 0.06])
    """
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1.0)
