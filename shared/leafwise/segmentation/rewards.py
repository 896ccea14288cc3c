"""The posterior distribution of each arm's reward: its profit per shown trial × `relative_trials`.

Within a segment, that is proportional to the profit per unit, including the unit's repeat trials.
`Segmentation` stores the parameters. Policies and reports use them through the classes here.
"""

from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.experiment import Experiment
from leafwise.segmentation.segments import Arm, OutcomePosterior, Segmentation

Candidates = Sequence[tuple[int, int]]
"""The (arm index, offer index) pairs that compete for a unit."""

_UNBOUNDED_BETA_MEAN = 0.01


class Rewards(Protocol):
    """The reward distributions of all arms of a `Segmentation`."""

    def compute_expected_profits(self, *, ignore_info_value: bool = False) -> FloatArray:
        """Return the mean reward by (segment, offer). That of no offer is 0 unless measured."""

    def get_expected_revenue(self, arm: int, offer: int) -> float | None:
        """Return the mean revenue per impression, before any cost; None if `arm` has no data."""


class BetaRewards:
    """reward = conversion value × rate − cost, where each arm's rate has a Beta posterior.

    Under `outcome: value`, the conversion value is the offer's margin × the arm's amount. The
    product of the rate and its uncertain factors is approximated by a scaled Beta with the same
    mean and variance. A candidate may be a segment's `no_offer_arm`, at `no_offer_index`.
    """

    def __init__(self, experiment: Experiment, fit: Segmentation) -> None:
        self._experiment = experiment
        self._fit = fit
        self._offers = (*experiment.offers, experiment.no_offer)
        self._default_costs = [*experiment.impression_costs, 0.0]

    def compute_expected_profits(self, *, ignore_info_value: bool = False) -> FloatArray:
        """Return the mean reward by (segment, offer); 0 for an arm without data."""

        def compute_profit(arm_index: int | None, offer: int) -> float:
            if arm_index is None or (arm := self._fit.arms[arm_index]).rate is None:
                return 0.0
            revenue = arm.rate * self._get_value(arm, offer, ignore_info_value=ignore_info_value)
            return (revenue - arm.get_cost(self._default_costs[offer])) * arm.relative_trials

        rows = ([*segment.arms, segment.no_offer_arm] for segment in self._fit.segments)
        return np.array(
            [[compute_profit(arm, offer) for offer, arm in enumerate(row)] for row in rows]
        )

    def get_expected_revenue(self, arm: int, offer: int) -> float | None:
        rate = self._fit.arms[arm].rate_per_impression
        return None if rate is None else rate * self._get_value(self._fit.arms[arm], offer)

    def compute_means(self, candidates: Candidates, cost_multiplier: float) -> FloatArray:
        """Return each candidate's mean reward, with its cost multiplied by `cost_multiplier`."""
        alpha, beta, value, cost = self._get_parameters(candidates)
        return np.asarray(value * alpha / (alpha + beta) - cost * cost_multiplier)

    def sample_rewards(
        self, candidates: Candidates, draw_count: int, rng: np.random.Generator
    ) -> FloatArray:
        """Return posterior draws, with the shape (`draw_count`, candidates)."""
        alpha, beta, value, cost = self._get_parameters(candidates)
        return np.asarray(rng.beta(alpha, beta, (draw_count, len(alpha))) * value - cost)

    def compute_win_probabilities(
        self, candidates: Candidates, cost_multiplier: float, scale: float, *, allow_no_offer: bool
    ) -> FloatArray:
        """Return the probability that each candidate draws the highest reward, then no offer's.

        Args:
            candidates: The arms that compete.
            cost_multiplier: Multiplies each cost.
            scale: Multiplies each posterior's standard deviation; in (0, 1].
            allow_no_offer: Whether no offer competes, with a reward of 0.
        """
        # Imported on first use, because serving a stored policy seldom needs SciPy.
        from leafwise.segmentation.thompson import integrate_win_probabilities

        alpha, beta, value, cost = self._get_parameters(candidates, scale)
        return integrate_win_probabilities(
            alpha, beta, value, cost * cost_multiplier, allow_no_offer=allow_no_offer
        )

    def _get_value(self, arm: Arm, offer: int, *, ignore_info_value: bool = False) -> float:
        if arm.amount is not None:
            return self._offers[offer].margin * arm.amount
        return self._offers[offer].get_conversion_value(ignore_info_value=ignore_info_value)

    def _get_parameters(self, candidates: Candidates, scale: float = 1.0) -> FloatArray:
        """Return four rows: alpha, beta, conversion value and cost, with a column per candidate."""
        rows = []
        for arm_index, offer in candidates:
            arm = self._fit.arms[arm_index]
            alpha, beta, value_factor = _approximate_revenue(arm, scale)
            value = value_factor * self._get_value(arm, offer)
            cost = arm.get_cost(self._default_costs[offer])
            rows.append((alpha, beta, arm.relative_trials * value, arm.relative_trials * cost))
        return np.array(rows).T


def _approximate_revenue(arm: Arm, scale: float) -> tuple[float, float, float]:
    """Return (alpha, beta, c), where c × Beta(alpha, beta) is the revenue over its mean value.

    `scale` multiplies the standard deviation, except for the part from `projection_variance`:
    uniform exploration does not shorten the wait for a conversion.
    """
    total = arm.alpha + arm.beta
    if not (arm.amount_variance or arm.projection_variance):
        # A Beta's variance is mean × (1 − mean) / (alpha + beta + 1).
        factor = ((total + 1) / scale**2 - 1) / total if scale < 1 else 1.0
        return arm.alpha * factor, arm.beta * factor, 1.0
    rate_variance = arm.beta / (arm.alpha * (total + 1))  # this and the next are relative
    variance = scale**2 * ((1 + rate_variance) * (1 + arm.amount_variance) - 1)
    variance = (1 + variance) * (1 + arm.projection_variance) - 1
    # An amount has no upper bound, so use a Beta whose mean is far below its own.
    mean = _UNBOUNDED_BETA_MEAN / (1 + variance)
    concentration = (1 - mean) / (mean * variance) - 1
    return concentration * mean, concentration * (1 - mean), arm.alpha / total / mean


class GaussianRewards:
    """reward = value × outcome − cost, where each offer's mean outcome has a Gaussian posterior.

    There is one segment, so each array has an entry per offer.

    Attributes:
        posterior: The posterior of the outcomes, before value and cost.
        means: The posterior means of the rewards.
        sds: Their posterior standard deviations.
        unit_variances: The variance of one unit's reward.
        sample_means: The mean rewards without the prior.
    """

    def __init__(
        self, experiment: Experiment, fit: Segmentation, posterior: OutcomePosterior
    ) -> None:
        value, cost = get_reward_coefficients(experiment, fit.arms)
        self.posterior = posterior
        self.means: FloatArray = value * np.array(posterior.means) - cost
        self.sds: FloatArray = value * posterior.sds
        self.unit_variances: FloatArray = value**2 * posterior.s2
        self.sample_means: FloatArray = value * np.array(posterior.sample_means) - cost
        self._experiment = experiment
        self._arms = fit.arms
        self._rate_rewards = BetaRewards(experiment, fit)

    @classmethod
    def from_fit(cls, experiment: Experiment, fit: Segmentation) -> Self | None:
        """Return None if `fit` has no Gaussian posterior, as before the first exposed unit."""
        return None if fit.posterior is None else cls(experiment, fit, fit.posterior)

    def compute_expected_profits(self, *, ignore_info_value: bool = False) -> FloatArray:
        value, cost = get_reward_coefficients(
            self._experiment, self._arms, ignore_info_value=ignore_info_value
        )
        return np.append(value * np.array(self.posterior.means) - cost, 0.0)[None]

    def get_expected_revenue(self, arm: int, offer: int) -> float | None:
        if self._experiment.uses_amounts:
            margin = self._experiment.offers[offer].margin
            return margin * self.posterior.means[offer] / self._arms[arm].impressions
        return self._rate_rewards.get_expected_revenue(arm, offer)


def create_rewards(experiment: Experiment, fit: Segmentation) -> Rewards:
    """Return the reward distributions that `fit` describes."""
    if fit.posterior is None:
        return BetaRewards(experiment, fit)
    return GaussianRewards(experiment, fit, fit.posterior)


def compute_expected_profits(experiment: Experiment, fit: Segmentation) -> FloatArray:
    """Return the mean reward by (segment, offer). That of no offer is 0 unless it is measured."""
    return create_rewards(experiment, fit).compute_expected_profits()


def compute_incremental_profits(experiment: Experiment, fit: Segmentation) -> FloatArray:
    """Return by (segment, offer) the money gained over the control offer, or else over no offer.

    With a control offer, a unit that gets no offer is taken to earn what the control does.
    """
    profits = create_rewards(experiment, fit).compute_expected_profits(ignore_info_value=True)
    profits[:, -1] = profits[:, experiment.fallback_offer_index]
    return profits - profits[:, -1:]


def get_reward_coefficients(
    experiment: Experiment, arms: Sequence[Arm], *, ignore_info_value: bool = False
) -> tuple[FloatArray, FloatArray]:
    """Return (value, cost) by offer, where reward = value × outcome − cost.

    `arms` has one arm per offer. Both coefficients include its `relative_trials`.
    """
    values = np.array(
        [
            offer.margin
            if experiment.uses_amounts
            else offer.get_conversion_value(ignore_info_value=ignore_info_value)
            for offer in experiment.offers
        ]
    )
    costs = np.array(list(map(Arm.get_cost, arms, experiment.impression_costs, strict=True)))
    scales = np.array([arm.relative_trials for arm in arms])
    return scales * values, scales * costs


def get_trial_costs(experiment: Experiment, fit: Segmentation) -> FloatArray:
    """Return the cost of one shown trial by (segment, offer). The column of no offer is 0."""
    pairs = (
        zip(segment.arms, experiment.impression_costs, strict=True) for segment in fit.segments
    )
    return np.array([[*(fit.arms[arm].get_cost(cost) for arm, cost in row), 0.0] for row in pairs])
