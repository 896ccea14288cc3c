"""A Beta posterior and a cost for each segment and offer."""

import numpy as np
from msgspec.structs import replace

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.models.bayes.binning import BinnedCounts
from leafwise.models.bayes.likelihood import compute_log_odds, compute_rates
from leafwise.models.bayes.response_model import ResponseFit
from leafwise.models.bayes.traffic_model import TrafficFit
from leafwise.models.costs import CostPrior, estimate_arm_costs
from leafwise.models.return_ratios import compute_offer_mix
from leafwise.segmentation.segments import Arm

# These three are Fisher information, n p (1 − p), which is roughly a number of conversions.
_PRIOR_INFORMATION = 1.0
_MAX_BORROWED_INFORMATION = 40.0  # from the same offer in other segments
_MODEL_INFORMATION = 800.0  # at which an arm's observed rate weighs as much as the model's

_MISFIT_Z_SCORE = 2.5  # beyond it, an arm's observed rate overrides the model's

# The weights of the model's estimates against the observed ones.
_MODEL_COST_WEIGHT = 10.0  # in impressions, of the cost per impression
_MODEL_TRIAL_WEIGHT = 100.0  # in trials, of the impressions per trial and the share of repeats


def build_arm_posteriors(
    cells: BinnedCounts,
    cell_segments: IntArray,
    context_weights: FloatArray,
    response: ResponseFit,
    traffic: TrafficFit,
) -> tuple[Arm, ...]:
    """Return the arms, ordered by segment and then by offer.

    An offer is evaluated at the segment's repeat trials per unit, times its own return ratio.

    Args:
        cells: The training data.
        cell_segments: Each cell's segment index.
        context_weights: By (segment, context), the context's share of the segment.
        response: The conversion rates, with `rates` corrected for downsampling.
        traffic: The costs, and the share of repeat trials.
    """
    segment_count = len(context_weights)
    shape = (cells.stratum_count, segment_count, cells.offer_count)
    cell_groups = cells.strata * segment_count + cell_segments
    trials = np.bincount(cell_groups, cells.undiscounted_trials, shape[0] * shape[1])
    trials = trials.reshape(*shape[:2], 1) + _MODEL_TRIAL_WEIGHT * (
        context_weights @ traffic.stratum_shares
    )
    pooled_shares = trials / trials.sum(axis=0)
    repeat_weights = context_weights * traffic.stratum_shares[-1, :, 0]
    repeat_weights /= repeat_weights.sum(axis=1, keepdims=True)
    return_ratios = 1 + repeat_weights @ (traffic.return_ratios.means - 1)
    stratum_shares, relative_trials = compute_offer_mix(pooled_shares, return_ratios)

    prior = CostPrior(
        extra_impressions=context_weights @ np.maximum(traffic.impressions - 1, 0),
        trial_weight=_MODEL_TRIAL_WEIGHT,
        impression_costs=context_weights @ traffic.impression_costs,
        impression_weight=_MODEL_COST_WEIGHT,
    )
    sums = cells.cost_sums.group_by(cell_groups * cells.offer_count + cells.offer, shape)
    arms = estimate_arm_costs(sums, stratum_shares, relative_trials, prior)
    stratum_rates = context_weights @ response.rates
    return_sensitivities = pooled_shares[-1] * stratum_rates[-1] / relative_trials
    alphas, betas = _compute_beta_parameters(
        cells,
        cell_segments,
        response,
        rates=(stratum_shares * stratum_rates).sum(axis=0),
        extra_variances=return_sensitivities**2
        * (repeat_weights @ traffic.return_ratios.variances),
    )
    return tuple(
        replace(arm, alpha=alpha, beta=beta)
        for arm, alpha, beta in zip(arms, alphas.tolist(), betas.tolist(), strict=True)
    )


def _compute_beta_parameters(
    cells: BinnedCounts,
    cell_segments: IntArray,
    response: ResponseFit,
    rates: FloatArray,
    extra_variances: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return each arm's alpha and beta, given the model's `rates` by (segment, offer).

    A Beta with mean p and information I has alpha + beta = I / (p (1 − p)). Unlike a unit count,
    information carries over to the latest period when the base rate has drifted. `extra_variances`
    is added to the variance of each rate.
    """
    cell_arms = cell_segments * cells.offer_count + cells.offer

    def sum_by_arm(measure: FloatArray) -> FloatArray:
        return np.bincount(cell_arms, measure, rates.size).reshape(rates.shape).astype(np.float64)

    fitted_rates = response.fitted_rates
    relevance = response.drift.relevance.ravel()[cells.table_indices]
    units, conversions = relevance * cells.units, relevance * cells.conversions
    arm_information = sum_by_arm(units * fitted_rates * (1 - fitted_rates))
    expected = sum_by_arm(units * fitted_rates)
    excess = sum_by_arm(conversions) - expected
    misfit_weight = 1 - _MISFIT_Z_SCORE**2 * arm_information / (excess**2 + 1e-12)
    residual = excess * np.maximum(
        arm_information / (arm_information**2 + _MODEL_INFORMATION**2),
        misfit_weight / (arm_information + 1),
    )
    # Scale conversions and failures separately. To first order, the log-odds shift by `residual`.
    expected_rate = expected / np.maximum(sum_by_arm(units), 1e-300)
    conversion_factor = np.maximum(1 + residual * (1 - expected_rate), 1e-9)
    failure_factor = np.maximum(1 - residual * expected_rate, 1e-9)
    shift = np.log(conversion_factor / failure_factor).clip(-1, 1)
    mean = compute_rates(compute_log_odds(rates, 1 - rates) + shift)
    available = arm_information.sum(axis=0) - arm_information
    borrowed = available * _MAX_BORROWED_INFORMATION / (available + _MAX_BORROWED_INFORMATION)
    information = _PRIOR_INFORMATION + arm_information + borrowed
    information /= 1 + information * extra_variances / (mean * (1 - mean)) ** 2
    return (information / (1 - mean)).ravel(), (information / mean).ravel()
