"""Exploitation under `objective: profit`: Thompson sampling with scaled posteriors."""

from math import sqrt

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.experiment import Experiment
from leafwise.policy.share_constraints import apply_share_constraints
from leafwise.segmentation.rewards import BetaRewards, Candidates
from leafwise.segmentation.segments import Segment, Segmentation

# The default scale falls from 1 to _MIN_DEFAULT_SCALE as `gamma` rises to _SUFFICIENT_GAMMA, where
# the uniform sample explores enough by itself.
_MIN_DEFAULT_SCALE = 0.05
_SUFFICIENT_GAMMA = 0.2
_GREEDY_SCALE = 0.01  # a smaller scale is treated as 0
_DRAW_COUNT = 4_000


class ThompsonStrategy:
    """The `ExploitStrategy` of Thompson sampling; greedy once the experiment is `finished`."""

    has_fixed_shares = False

    def __init__(
        self, experiment: Experiment, fit: Segmentation, *, finished: bool = False
    ) -> None:
        self._experiment = experiment
        self._fit = fit
        self._rewards = BetaRewards(experiment, fit)
        self._scale = 0.0 if finished else get_posterior_scale(experiment)

    def compute_exploit_probabilities(
        self, explore_probabilities: FloatArray, cost_multiplier: float = 1.0
    ) -> list[list[float]]:
        def compute_row(segment: Segment) -> list[float]:
            row: list[float] = apply_share_constraints(
                self._experiment,
                self._experiment.active_offer_indices,
                explore_probabilities,
                lambda offers: self._compute_thompson_probabilities(
                    [(segment.arms[offer], offer) for offer in offers], cost_multiplier, segment
                ),
            ).tolist()
            return row

        return [compute_row(segment) for segment in self._fit.segments]

    def compute_win_probabilities(
        self,
        candidates: Candidates,
        exploit_probabilities: list[list[float]],
        cost_multiplier: float = 1.0,
        *,
        segment: int | None = None,
    ) -> list[float]:
        # Renormalizing `exploit_probabilities` would lose the order of the offers that have 0.
        return self._compute_thompson_probabilities(
            candidates, cost_multiplier, None if segment is None else self._fit.segments[segment]
        )

    def compute_expected_loss(self) -> float:
        return self.estimate_loss_and_best_probabilities()[0]

    def estimate_loss_and_best_probabilities(self) -> tuple[float, FloatArray]:
        """Return the expected loss, and by (segment, offer) the probability of being best.

        Both are seeded Monte Carlo estimates from the unscaled posteriors.
        """
        experiment, segments = self._experiment, self._fit.segments
        rng = np.random.default_rng(0)
        no_offer_reward = 0.0 if experiment.control_index is None else -np.inf
        offers = experiment.active_offer_indices
        loss = 0.0
        probabilities = np.zeros((len(segments), len(experiment.offers)))
        for row, segment in zip(probabilities, segments, strict=True):
            candidates = [(segment.arms[offer], offer) for offer in offers]
            candidates += self._get_no_offer_candidates(segment)
            draws = self._rewards.sample_rewards(candidates, _DRAW_COUNT, rng)
            max_draws = draws.max(axis=1, initial=no_offer_reward)
            row[offers] = (draws == max_draws[:, None]).mean(axis=0)[: len(offers)]
            max_mean = draws.mean(axis=0).max(initial=no_offer_reward)
            loss += segment.share * max(max_draws.mean() - max_mean, 0.0)
        return float(loss), probabilities

    def _get_no_offer_candidates(self, segment: Segment | None) -> Candidates:
        """Return the no-offer arm of `segment`, unless it has no data and so is worth 0."""
        arm = segment.no_offer_arm if segment else None
        if arm is None or self._fit.arms[arm].rate is None:
            return []
        return [(arm, self._experiment.no_offer_index)]

    def _compute_thompson_probabilities(
        self, candidates: Candidates, cost_multiplier: float, segment: Segment | None
    ) -> list[float]:
        if not candidates:
            return [1.0]
        offer_count = len(candidates)
        candidates = [*candidates, *self._get_no_offer_candidates(segment)]
        fallback_index = self._experiment.fallback_offer_index
        allow_no_offer = all(offer != fallback_index for _, offer in candidates)
        if self._scale < _GREEDY_SCALE:
            means = self._rewards.compute_means(candidates, cost_multiplier)
            means = np.append(means, 0.0 if allow_no_offer else -np.inf)
            is_best = means == means.max()
            probabilities = is_best / is_best.sum()
        else:
            probabilities = self._rewards.compute_win_probabilities(
                candidates, cost_multiplier, self._scale, allow_no_offer=allow_no_offer
            )
        return [*probabilities[:offer_count].tolist(), float(probabilities[offer_count:].sum())]


def get_posterior_scale(experiment: Experiment) -> float:
    """Return the multiplier of each posterior's standard deviation; 1 leaves it unchanged."""
    if not experiment.supports_setting("spread"):
        return 1.0
    if experiment.spread is not None:
        return experiment.spread
    return 1 - (1 - _MIN_DEFAULT_SCALE) * sqrt(min(experiment.gamma / _SUFFICIENT_GAMMA, 1.0))
