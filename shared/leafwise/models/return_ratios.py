"""Estimates how each offer changes a unit's number of repeat trials, at equal ages of the units.

With N first trials, the repeat trials of offer a in stratum g and period t have the mean

    k[a] × λ[g, t] × Σ_{s ≤ t} h[t − s] × N[g, s, a]

The intensity λ and the lag weights h are common to the offers. They are fitted with k = 1 first, so
k gets only what the units' ages cannot explain. Each step is an EM update of a Poisson likelihood.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, kl_div, softmax

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.data.design_effect import compute_trials_per_unit
from leafwise.experiment import Experiment
from leafwise.models.costs import divide_or_default

# k ~ Gamma(shape, shape), as {shape: prior probability}. The first is no effect on returning.
_SHAPE_PRIOR = {1e6: 0.9, 100.0: 0.04, 10.0: 0.03, 1.0: 0.03}
_MAX_PERIOD_COUNT = 64
_MAX_STEP_COUNT = 500
_DEVIANCE_TOLERANCE = 0.005  # the change per step at which a fit has converged


class ReturnRatios(NamedTuple):
    """By (stratum, offer): the repeat trials per unit, divided by the stratum's over all offers."""

    means: FloatArray
    variances: FloatArray


def estimate_return_ratios(
    experiment: Experiment,
    counts: Counts,
    row_strata: IntArray | int = 0,
    stratum_count: int = 1,
    downsampling_factor: int = 1,
) -> ReturnRatios:
    """Return the posterior of each offer's effect on returning; 1 where `counts` cannot show it.

    Args:
        experiment: The spec. With `assignment_ttl: 0s`, a repeat trial's offer did not cause it.
        counts: The trials that got an offer.
        row_strata: Each row's covariate stratum. Offers are compared within a stratum.
        stratum_count: The number of strata, including those with no row.
        downsampling_factor: `counts` holds one in this many of the unconverted trials.
    """
    shape = (stratum_count, len(experiment.offers))
    if not (experiment.assignment_ttl_seconds and counts.is_repeat.any()):
        return ReturnRatios(np.ones(shape), np.zeros(shape))
    first, repeat = _tabulate_trials(counts, row_strata, shape, downsampling_factor)
    # This is the variance-to-mean ratio of a unit's repeat trials, if its rate has a CV² of 2.
    repeat /= downsampling_factor * (2 * compute_trials_per_unit(counts) - 1)
    has_data = repeat.any(axis=(1, 2))
    observed, expected, offer_ratios = np.zeros(shape), np.zeros(shape), np.ones(shape[1])
    offer_variances = np.zeros(shape[1])
    if has_data.any():
        observed[has_data], expected[has_data] = _fit_expected_repeats(
            first[has_data], repeat[has_data]
        )
        offer_ratios, offer_variances = _shrink_ratios(observed.sum(axis=0), expected.sum(axis=0))
    interactions, interaction_variances = _shrink_ratios(observed, expected * offer_ratios)
    means = offer_ratios * interactions
    variances = offer_variances * interactions**2 + interaction_variances * offer_ratios**2
    pooled = divide_or_default((means * expected).sum(axis=1), expected.sum(axis=1), 1.0)[:, None]
    return ReturnRatios(means / pooled, variances / pooled**2)


def compute_offer_mix(
    pooled_shares: FloatArray, return_ratios: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each offer's shares of first and repeat trials, and its `Arm.relative_trials`.

    Args:
        pooled_shares: The shares of first and any repeat trials on axis 0, over all offers.
        return_ratios: Broadcasts against one entry of `pooled_shares`.
    """
    if len(pooled_shares) == 1:
        return pooled_shares, np.ones_like(return_ratios)
    repeat_shares = pooled_shares[1]
    relative_trials = 1 + repeat_shares * (return_ratios - 1)
    shares = [pooled_shares[0] / relative_trials, repeat_shares * return_ratios / relative_trials]
    return np.array(shares), relative_trials


def _tabulate_trials(
    counts: Counts, row_strata: IntArray | int, shape: tuple[int, int], downsampling_factor: int
) -> FloatArray:
    """Return the shown trials by (is_repeat, stratum, period, offer)."""
    batches, periods = np.unique(counts.batch, return_inverse=True)
    period_count = min(len(batches), _MAX_PERIOD_COUNT)
    periods = periods * period_count // len(batches)
    trials = counts.conversions + downsampling_factor * (counts.units - counts.conversions)
    # Under `exclude`, a repeat trial's offer may not be the one that its unit was assigned.
    trials = trials * (counts.shown & ~(counts.is_repeat & counts.restricted))
    table_shape = (2, shape[0], period_count, shape[1])
    indices = np.ravel_multi_index(
        (counts.is_repeat.astype(np.int64), row_strata, periods, counts.offer), table_shape
    )
    return np.bincount(indices, trials, np.prod(table_shape)).reshape(table_shape).astype(float)


def _fit_expected_repeats(first: FloatArray, repeat: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the observed repeat trials, and those expected at k = 1, by (stratum, offer).

    Both are divided by any overdispersion. `first` and `repeat` are by (stratum, period, offer).
    """
    periods = np.arange(first.shape[1])
    # By (period, period of the first trial). The last weight is 0, for all negative lags.
    lags = np.where(periods[:, None] < periods, len(periods), periods[:, None] - periods)
    lag_weights = np.append(np.ones(len(periods)), 0.0)
    repeat = repeat * (first.cumsum(axis=1) > 0)  # the others cannot come from their offer's units
    observed, period_totals = repeat.sum(axis=1), repeat.sum(axis=2, keepdims=True)

    def sum_by_lag(weights: FloatArray) -> FloatArray:
        pairs = (weights @ first.transpose(0, 2, 1)).sum(axis=0)
        return np.bincount(lags.ravel(), pairs.ravel(), len(lag_weights)).astype(float)

    ratios = np.ones(first.shape[2])
    for is_null_model in (True, False):
        deviance = np.inf
        for _ in range(_MAX_STEP_COUNT):
            exposures = lag_weights[lags] @ first
            intensities = divide_or_default(period_totals, exposures @ ratios[:, None], 0.0)
            lag_weights *= divide_or_default(
                sum_by_lag(divide_or_default(repeat, exposures, 0.0)),
                sum_by_lag(intensities * ratios),
                1.0,
            )
            expected = (intensities * exposures).sum(axis=1)
            previous, deviance = (
                deviance,
                2 * kl_div(repeat, intensities * exposures * ratios).sum(),
            )
            if not is_null_model:
                ratios, _ = _shrink_ratios(observed.sum(axis=0), expected.sum(axis=0))
            if abs(previous - deviance) < _DEVIANCE_TOLERANCE:
                break
    # A poor fit, as when batches differ in duration, weakens the evidence.
    fitted = intensities * exposures * divide_or_default(observed, expected, 0.0)[:, None]
    degrees_of_freedom = np.count_nonzero(repeat) - np.count_nonzero(period_totals)
    dispersion = max(2 * kl_div(repeat, fitted).sum() / max(degrees_of_freedom, 1), 1)
    return observed / dispersion, expected / dispersion


def _shrink_ratios(observed: FloatArray, expected: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the posterior means and variances of k, where `observed` ~ Poisson(k × `expected`)."""
    shapes = np.array(list(_SHAPE_PRIOR))[:, None]
    alpha, beta = shapes + observed.ravel(), shapes + expected.ravel()
    log_evidence = gammaln(alpha) - gammaln(shapes) + shapes * np.log(shapes) - alpha * np.log(beta)
    weights = softmax(np.log(list(_SHAPE_PRIOR.values())) + log_evidence.sum(axis=1))
    means = weights @ (alpha / beta)
    variances = weights @ (alpha / beta**2 + (alpha / beta - means) ** 2)
    return means.reshape(observed.shape), variances.reshape(observed.shape)
