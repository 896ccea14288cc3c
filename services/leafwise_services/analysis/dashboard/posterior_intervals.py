"""Posterior means and 95% intervals of each offer in a segment, as conversion rate or profit."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from leafwise.policy import Policy
from leafwise.policy.summary import SegmentOfferSummary, SegmentSummary
from leafwise.reporting.schemas import Report
from leafwise.segmentation.rewards import BetaRewards
from leafwise.statistics.hypothesis_tests import CRITICAL_Z

_QUANTILES = (0.025, 0.975)
_DRAW_COUNT = 2_000


class Posterior(NamedTuple):
    name: str
    probability_best: float | None
    mean: float
    low: float
    high: float


def get_posterior_rate(arm: SegmentOfferSummary | None) -> float | None:
    """Return the posterior mean rate, or None if `arm` is None or has no data."""
    if arm is None or (arm.alpha, arm.beta) == (1, 1):
        return None
    return arm.alpha / (arm.alpha + arm.beta)


def list_observed_arms(segment: SegmentSummary) -> dict[int, SegmentOfferSummary]:
    """Return the arms that have data, by offer index. No offer is last, if it is measured."""
    arms = enumerate([*segment.offers, segment.no_offer])
    return {index: arm for index, arm in arms if arm and get_posterior_rate(arm) is not None}


def compute_rate_posteriors(segment: SegmentSummary) -> list[Posterior]:
    """Return the posteriors of the conversion rate, in percent."""
    arms = list_observed_arms(segment).values()
    shapes = np.array([[arm.alpha, arm.beta] for arm in arms]).reshape(-1, 2)
    bounds = (100 * betaincinv(shapes[:, :1], shapes[:, 1:], _QUANTILES)).tolist()
    return [
        Posterior(arm.name, arm.probability_best, 100 * (get_posterior_rate(arm) or 0), low, high)
        for arm, (low, high) in zip(arms, bounds, strict=True)
    ]


def compute_profit_posteriors(policy: Policy, segment: SegmentSummary) -> list[Posterior]:
    """Return the posteriors of the profit per trial. The bounds come from seeded draws."""
    arms, fitted_segment = list_observed_arms(segment), policy.fit.segments[segment.id]
    arm_indices = [*fitted_segment.arms, fitted_segment.no_offer_arm]
    candidates = [(arm, offer) for offer in arms if (arm := arm_indices[offer]) is not None]
    if not candidates:
        return []
    rewards = BetaRewards(policy.experiment, policy.fit)
    means = rewards.compute_means(candidates, cost_multiplier=1.0).tolist()
    draws = rewards.sample_rewards(candidates, _DRAW_COUNT, np.random.default_rng(0))
    bounds = np.quantile(draws, _QUANTILES, axis=0).T.tolist()
    return [
        Posterior(arm.name, arm.probability_best, mean, low, high)
        for arm, mean, (low, high) in zip(arms.values(), means, bounds, strict=True)
    ]


def compute_best_offer_posteriors(report: Report) -> list[Posterior]:
    """Return the posteriors of the profit per trial under `objective: best_offer`."""
    posteriors = []
    for offer in report.offers:
        mean, margin = offer.mean or 0, CRITICAL_Z * (offer.sd or 0)
        posteriors.append(
            Posterior(offer.name, offer.probability_best, mean, mean - margin, mean + margin)
        )
    return posteriors
