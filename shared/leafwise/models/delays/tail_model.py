"""A parametric posterior of each offer's delay distribution, which extrapolates its unseen tail.

A share π of conversions is immediate. The others have lognormal(μ, σ) or exponential delays with
the log median μ, truncated at the window. The parameters θ = (π, μ, σ) come from a grid.
A *state* is a typical θ and a hypothesis on how far the offers' θ differ from it.

An offer with few conversions so far is either slow or poor. The posterior weighs the two with the
prior that offers have similar rates, or similar revenues.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, log_ndtr

from leafwise.core.arrays import FloatArray
from leafwise.data.window_fractions import AGE_BIN_ENDS, BINS_PER_OCTAVE

_IMMEDIATE_SHARE_PRIOR = {0.0: 0.45, 0.2: 0.1, 0.5: 0.08, 0.8: 0.07, 1.0: 0.3}
_LOG_MEDIANS = np.arange(-11.0, 0.5, 0.2)  # μ, of the delay as a fraction of the window
_LOG_MEDIAN_PRIOR = (-2.7, 2.0)  # mean and SD
_EXPONENTIAL = np.inf  # as a σ, selects the exponential distribution
_SIGMA_PRIOR = {0.6: 0.1, 1.0: 0.27, 1.5: 0.21, 2.3: 0.15, _EXPONENTIAL: 0.27}
# {(SD of an offer's μ, probability that it has its own π): prior probability}
_DIFFERENCE_PRIOR = {(1e-3, 0.0): 0.55, (0.5, 0.1): 0.2, (1.5, 0.3): 0.25}
_RATE_SD_PRIOR = {0.1: 0.6, 0.3: 0.28, 1.2: 0.12}  # between the offers' log rates

# Real delays are not lognormal, so fit only the latest ages, and limit the weight of the fit.
_FITTED_BIN_COUNT = 6 * BINS_PER_OCTAVE
_MAX_EVENT_COUNT = 300.0
_MIN_LOG_SHARE = -14.0
_MIN_HAZARD = 1e-4
_MAX_PLAUSIBLE_RATE = 0.5
_STATE_SAMPLE_SIZE = 24


class DelayTables(NamedTuple):
    """The data, by offer. Tables by (offer, age bin) follow `AGE_BIN_ENDS`."""

    events: FloatArray  # the conversions with a delay in the bin, whose trial is older than the bin
    at_risk: FloatArray  # the same, with a delay in or before the bin
    trials: FloatArray  # by age, with a last column for mature trials
    conversions: FloatArray  # of `trials`, whether or not their delay is known


class TailPosterior(NamedTuple):
    log_shares: FloatArray  # by (offer, age bin): the mean log share visible at the bin's end
    own_variances: FloatArray  # by offer: of its log exposure, given the state
    total_variances: FloatArray  # by offer: of its log exposure
    first_fitted_bin: int


def interpolate_visible_shares(log_shares: FloatArray) -> FloatArray:
    """Convert log shares at the bins' ends to shares at their centers, then 1 for maturity."""
    previous = np.concatenate([log_shares[..., :1], log_shares[..., :-1]], axis=-1)
    centers = (np.exp(previous) + np.exp(log_shares)) / 2
    return np.concatenate([centers, np.ones_like(centers[..., :1])], axis=-1)


def fit_tail_posterior(tables: DelayTables, conversion_values: FloatArray) -> TailPosterior:
    """Return the posterior. An offer's exposure is the sum of its trials' visible shares."""
    log_shares, hazards, priors, kernels = _build_grid()
    offer_count = len(conversion_values)
    last_bin = int(np.flatnonzero(tables.at_risk.any(axis=0)).max(initial=0))
    bins = slice(max(last_bin + 1 - _FITTED_BIN_COUNT, 1), last_bin + 1)
    events, survivors = tables.events[:, bins], (tables.at_risk - tables.events)[:, bins]
    log_likelihoods = events @ np.log(hazards[:, bins]).T
    log_likelihoods += survivors @ np.log1p(-hazards[:, bins]).T
    log_likelihoods /= 1 + events.sum(axis=1, keepdims=True) / _MAX_EVENT_COUNT
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True)) + 1e-200
    log_exposures = np.log(tables.trials @ interpolate_visible_shares(log_shares).T + 1e-9)
    # No delay is plausible under which most of an offer's trials would have to convert twice.
    log_rates = np.log(tables.conversions + 1e-9)[:, None] - log_exposures
    plausible = np.maximum(np.log(_MAX_PLAUSIBLE_RATE), log_rates.min(axis=1, keepdims=True))
    likelihoods *= np.exp(-np.minimum(4 * np.maximum(log_rates - plausible, 0) ** 2, 200))

    grid = likelihoods.reshape(offer_count, *priors.shape[1:])
    evidence = np.array(
        [np.einsum("pq,aqmk->apmk", by_share, by_median @ grid) for by_share, by_median in kernels]
    )
    log_posteriors = (np.log(priors) + np.log(evidence + 1e-300).sum(axis=1)).ravel()
    cumulative = np.exp(log_posteriors - log_posteriors.max()).cumsum()
    levels = (np.arange(_STATE_SAMPLE_SIZE) + 0.5) / _STATE_SAMPLE_SIZE
    states = np.unravel_index(cumulative.searchsorted(levels * cumulative[-1]), priors.shape)

    state_log_weights, state_weights, state_moments = [], [], []
    for hypothesis, share, median, sigma in zip(*states, strict=True):
        by_share, by_median = kernels[hypothesis]
        offer_priors = np.outer(by_share[share], by_median[median]).ravel()
        support = np.flatnonzero(offer_priors > 1e-7)
        points = support * len(_SIGMA_PRIOR) + sigma
        weights = likelihoods[:, points] * offer_priors[support]
        weights /= weights.sum(axis=1, keepdims=True)
        exposures = log_exposures[:, points]
        weights *= _compute_count_likelihoods(
            tables.conversions, exposures, weights, conversion_values
        )
        normalizers = weights.sum(axis=1)
        weights /= normalizers[:, None]
        # The offers are compared with each other, which has one degree of freedom less.
        state_log_weights.append(np.log(normalizers).sum() * (1 - 1 / offer_count))
        state_weights.append(weights @ log_shares[points])
        state_moments.append(_compute_moments(exposures, weights))
    probabilities = np.exp(np.array(state_log_weights) - max(state_log_weights))
    probabilities /= probabilities.sum()
    means, variances = np.array(state_moments).transpose(1, 2, 0)
    own_variances = variances @ probabilities
    return TailPosterior(
        log_shares=np.tensordot(probabilities, np.array(state_weights), 1),
        own_variances=own_variances,
        total_variances=own_variances + _compute_moments(means, probabilities)[1],
        first_fitted_bin=bins.start,
    )


def _compute_moments(values: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and the variance of each row of `values`."""
    means = (weights * values).sum(axis=1)
    return means, (weights * (values - means[:, None]) ** 2).sum(axis=1)


def _compute_count_likelihoods(
    conversions: FloatArray,
    log_exposures: FloatArray,
    weights: FloatArray,
    conversion_values: FloatArray,
) -> FloatArray:
    """Return by (offer, θ) the negative binomial probability of `conversions`, given the others'.

    Args:
        conversions: By offer.
        log_exposures: By (offer, θ).
        weights: By (offer, θ), the posterior from the delays alone.
        conversion_values: By offer. Its rate may be inversely proportional to this.
    """
    means, variances = _compute_moments(log_exposures, weights)
    other_count = conversions.sum() - conversions + 0.5
    other_variances = (conversions @ variances - conversions * variances) / other_count
    count = conversions[:, None]
    likelihoods = np.full(log_exposures.shape, 1e-100)
    scales = [np.ones(len(means))] + [1 / conversion_values] * bool(np.ptp(conversion_values))
    for scale, (sd, probability) in product(scales, _RATE_SD_PRIOR.items()):
        exposures = scale * np.exp(means)
        rates = scale * other_count / np.maximum(exposures.sum() - exposures, 1e-9)
        expected = rates[:, None] * np.exp(log_exposures)
        other_variance = (sd**2 + other_variances) / max(len(means) - 1, 1) + 1 / other_count
        shape = 1 / (sd**2 + other_variance)[:, None]
        likelihoods += probability * np.exp(
            gammaln(count + shape)
            - gammaln(shape)
            - gammaln(count + 1)
            - count * np.log1p(shape / expected)
            - shape * np.log1p(expected / shape)
        )
    return likelihoods


@cache
def _build_grid() -> tuple[FloatArray, FloatArray, FloatArray, list[tuple[FloatArray, FloatArray]]]:
    """Return the log shares and reverse hazards by (θ, age bin), the priors, and the kernels.

    The priors are by (hypothesis, π, μ, σ). Each hypothesis has two kernels: the probability of an
    offer's π given the typical one, and that of its μ.
    """
    shares, medians, sigmas = (
        axis.reshape(-1, 1)
        for axis in np.meshgrid(
            list(_IMMEDIATE_SHARE_PRIOR), _LOG_MEDIANS, list(_SIGMA_PRIOR), indexing="ij"
        )
    )
    log_ages = np.log(AGE_BIN_ENDS) - medians
    exponential = np.log(-np.expm1(-np.log(2) * np.exp(log_ages)))
    log_cdf = np.where(sigmas == _EXPONENTIAL, exponential, log_ndtr(log_ages / sigmas))
    with np.errstate(divide="ignore"):
        log_shares = np.logaddexp(np.log(shares), np.log1p(-shares) + log_cdf - log_cdf[:, -1:])
    hazards = -np.expm1(-np.diff(log_shares, prepend=-np.inf))
    share_priors = np.array(list(_IMMEDIATE_SHARE_PRIOR.values()))
    mean, sd = _LOG_MEDIAN_PRIOR
    priors = np.einsum(
        "h,p,m,s->hpms",
        list(_DIFFERENCE_PRIOR.values()),
        share_priors,
        np.exp(-0.5 * ((_LOG_MEDIANS - mean) / sd) ** 2) + 0.02,
        list(_SIGMA_PRIOR.values()),
    )
    kernels = []
    for median_sd, own_probability in _DIFFERENCE_PRIOR:
        by_share = (1 - own_probability) * np.eye(
            len(share_priors)
        ) + own_probability * share_priors
        by_median = np.exp(-0.5 * ((_LOG_MEDIANS[:, None] - _LOG_MEDIANS) / median_sd) ** 2)
        kernels.append((by_share, by_median / by_median.sum(axis=1, keepdims=True)))
    return (
        np.maximum(log_shares, _MIN_LOG_SHARE),
        hazards.clip(_MIN_HAZARD, 1 - _MIN_HAZARD),
        priors,
        kernels,
    )
