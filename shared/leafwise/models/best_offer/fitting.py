"""The fit of `objective: best_offer`: the posteriors that the designs and the report use."""

from dataclasses import replace

import msgspec
import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.amounts import impute_amounts
from leafwise.data.counts import Counts
from leafwise.data.design_effect import compute_trials_per_unit, estimate_design_effect
from leafwise.data.moments import Moments
from leafwise.design import Beliefs
from leafwise.experiment import Experiment
from leafwise.models.best_offer.outcome_model import StratifiedSums, estimate_outcomes
from leafwise.models.costs import CostSums, compute_cost_weights, estimate_arm_costs
from leafwise.models.delays import fit_delays
from leafwise.models.return_ratios import compute_offer_mix, estimate_return_ratios
from leafwise.segmentation.rewards import get_reward_coefficients
from leafwise.segmentation.segments import (
    UNSEGMENTED_RULE,
    Arm,
    OutcomePosterior,
    Segment,
    Segmentation,
)

_MISSING_VALUES_CAVEAT = (
    "No conversion has carried a `value`, so each counts as its offer's `value`. Send the "
    "amount with each conversion, or use `outcome: conversion`."
)
_AGGREGATED_AMOUNTS_CAVEAT = (
    "These rows hold totals, which do not show how amounts vary, so an amount's standard deviation "
    "is taken to equal its mean. To say otherwise, set `s2`, or give a row per unit."
)


def fit_best_offer_model(experiment: Experiment, counts: Counts) -> Segmentation:
    """Return one segment with a Gaussian posterior per offer, from the exposed units."""
    # When every decision is resampled, a unit's own rate affects all offers alike.
    design_effect = estimate_design_effect(counts) if experiment.assignment_ttl_seconds else 1.0
    counts = counts.filter_rows(counts.shown & (counts.units > 0))
    offer_count = len(experiment.offers)
    [return_ratios], [return_variances] = estimate_return_ratios(experiment, counts)
    trial_counts = np.bincount(counts.is_repeat, counts.units, 2)
    pooled_shares = trial_counts / trial_counts.sum()
    mix, relative_trials = compute_offer_mix(pooled_shares, return_ratios)
    delays = fit_delays(experiment, counts)
    projected, projection_variances = counts, np.zeros(offer_count)
    if delays and counts.has_pending:
        trials = delays.compute_effective_trials(counts, delays.get_visible_shares(counts))
        projected = replace(delays.project_amounts(counts), units=trials)
        projection_variances = delays.variances
    sums = _sum_by_stratum_and_offer(experiment, projected, mix, design_effect)
    has_full_cost = np.broadcast_to(compute_cost_weights(counts), len(counts.units)) > 0
    arms, cost_sds = _estimate_costs(counts.filter_rows(has_full_cost), mix, relative_trials)
    values, costs = get_reward_coefficients(experiment, arms)
    rates, outcomes = estimate_outcomes(experiment, sums)

    # Uncorrected beliefs locate the leading offers, and the corrections are relative to those.
    rewards = values * outcomes.means - costs
    beliefs = Beliefs(rewards, values * outcomes.compute_sds(None, 1.0), outcomes.unit_variances)
    best_probabilities = beliefs.probability_best()
    expected_max_reward = rewards.max() + beliefs.expected_loss()
    skew_correction = outcomes.compute_skew_correction((expected_max_reward + costs) / values)
    # An error in a shared intercept changes the difference between offers with different values.
    sensitivities = values * outcomes.intercept_sensitivities
    contrasts = sensitivities - sensitivities[:, [beliefs.pick]]
    intercept_sds = np.linalg.norm(contrasts, axis=0) / values
    sds = np.hypot(outcomes.compute_sds(best_probabilities, skew_correction), intercept_sds)
    repeat_trials = counts.filter_rows(counts.is_repeat)
    repeat_profits = Moments.from_profit(experiment, repeat_trials).group_by(
        (repeat_trials.offer, offer_count)
    )
    return_sds = pooled_shares[1] * repeat_profits.mean * np.sqrt(return_variances)
    sds = np.hypot(sds, np.hypot(relative_trials * cost_sds, return_sds) / values)
    sds = np.hypot(sds, outcomes.means * np.sqrt(projection_variances))

    units = counts.sum_by_offer(counts.units, offer_count)
    is_latest_adaptive = (counts.batch == counts.batch.max()) & ~counts.randomized
    adaptive_units = counts.sum_by_offer(np.where(is_latest_adaptive, counts.units, 0), offer_count)
    posterior = OutcomePosterior(
        means=outcomes.means.tolist(),
        sds=sds.tolist(),
        s2=(skew_correction**2 * outcomes.unit_variances).tolist(),
        units=units.tolist(),
        sample_means=outcomes.sample_means.tolist(),
        in_play=((adaptive_units > 0) | (units == 0) | ~adaptive_units.any()).tolist(),
    )
    # A decision reports an expected rate, so store the Beta with the rate's mean and variance.
    rate_variances = rates.compute_sds(best_probabilities) ** 2
    concentrations = np.maximum(rates.mean_derivatives / rate_variances - 1, 1)
    alphas = (concentrations * rates.means).tolist()
    betas = (concentrations * (1 - rates.means)).tolist()
    return Segmentation(
        tree=0,
        segments=(Segment(UNSEGMENTED_RULE, 1.0, tuple(range(offer_count))),),
        arms=tuple(
            msgspec.structs.replace(arm, alpha=alpha, beta=beta)
            for arm, alpha, beta in zip(arms, alphas, betas, strict=True)
        ),
        caveat=_select_caveat(experiment, counts),
        posterior=posterior,
        delays=delays.curves if delays else (),
    )


def _sum_by_stratum_and_offer(
    experiment: Experiment, counts: Counts, mix: FloatArray, design_effect: float
) -> StratifiedSums:
    """Return the moments of revenue by (stratum, offer).

    Repeat trials, and requests that exclude an offer, may come from other populations, so each
    batch has separate strata for them.
    """
    keys = 4 * counts.batch + 2 * counts.restricted + counts.is_repeat
    strata, row_strata = np.unique(keys, return_inverse=True)
    # Aggregated rows have no sum of squares. Impute one, with an amount's SD equal to its mean.
    imputed_squares = 2 * counts.value**2 / np.maximum(counts.valued_conversions, 1)
    squares = np.where(np.isnan(counts.value_squared), imputed_squares, counts.value_squared)
    counts = replace(counts, value_squared=squares)
    sizes = counts.valued_conversions
    moments, orders = (
        rows.group_by((row_strata, len(strata)), (counts.offer, mix.shape[1]))
        for rows in (
            Moments.from_revenue(impute_amounts(experiment, counts)),
            Moments(sizes, sizes, counts.value, squares),
        )
    )
    return StratifiedSums(moments, orders, strata % 2 == 1, mix, design_effect)


def _estimate_costs(
    counts: Counts, mix: FloatArray, relative_trials: FloatArray
) -> tuple[list[Arm], FloatArray]:
    """Return an arm per offer with its cost, at its `mix` of first and repeat trials.

    Also return the standard error of each cost, if trials differ in their number of impressions.
    """
    is_repeat, offer_count = counts.is_repeat.astype(np.int64), len(relative_trials)
    sums = CostSums.from_counts(counts).group_by(
        is_repeat * offer_count + counts.offer, (2, 1, offer_count)
    )
    arms = estimate_arm_costs(sums, mix[:, None], relative_trials)
    if not sums.extra_impressions.any():
        return arms, np.zeros(offer_count)
    spend = Moments(counts.units, counts.conversions, counts.spend, counts.spend_squared)
    variances = spend.group_by((is_repeat, 2), (counts.offer, offer_count)).variance_of_mean
    # In the worst case, all trials of a unit have the same number of impressions.
    return arms, np.sqrt((mix**2 * variances).sum(axis=0) * compute_trials_per_unit(counts))


def _select_caveat(experiment: Experiment, counts: Counts) -> str | None:
    if not experiment.uses_amounts:
        return None
    if counts.conversions.any() and not counts.value.any():
        return _MISSING_VALUES_CAVEAT
    if np.isnan(counts.value_squared).any() and not experiment.s2:
        return _AGGREGATED_AMOUNTS_CAVEAT
    return None
