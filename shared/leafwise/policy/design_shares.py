"""Exploitation under `objective: best_offer`: the shares that the spec's `design` chooses."""

from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING
from zlib import crc32

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.policy.share_constraints import apply_share_constraints
from leafwise.segmentation.rewards import Candidates, GaussianRewards
from leafwise.segmentation.segments import Segmentation

if TYPE_CHECKING:
    from leafwise.design import Beliefs

_LOOKAHEAD_DESIGNS = ("q_myopic", "policy_gradient")


class DesignStrategy:
    """The `ExploitStrategy` that gives all units the same shares."""

    has_fixed_shares = True

    def __init__(
        self, experiment: Experiment, fit: Segmentation, *, batch: int, finished: bool
    ) -> None:
        self._experiment = experiment
        self._fit = fit
        self._rewards = GaussianRewards.from_fit(experiment, fit)
        self._batch = batch
        self._finished = finished

    def compute_exploit_probabilities(
        self, explore_probabilities: FloatArray, cost_multiplier: float = 1.0
    ) -> list[list[float]]:
        experiment = self._experiment
        shares = compute_next_shares(experiment, self._fit, self._batch, self._finished).tolist()
        row = apply_share_constraints(
            experiment,
            experiment.active_offer_indices,
            explore_probabilities,
            lambda offers: self._renormalize_shares(shares, offers),
        )
        return [row.tolist()]

    def compute_win_probabilities(
        self,
        candidates: Candidates,
        exploit_probabilities: list[list[float]],
        cost_multiplier: float = 1.0,
        *,
        segment: int | None = None,
    ) -> list[float]:
        offers = [offer for _, offer in candidates]
        return self._renormalize_shares(exploit_probabilities[0], offers)

    def compute_expected_loss(self) -> float:
        if self._rewards is None:
            return inf
        return build_beliefs(self._experiment, self._rewards).expected_loss()

    def _renormalize_shares(self, shares: Sequence[float], offers: list[int]) -> list[float]:
        """Return the shares of `offers` scaled to a sum of 1, then the share of no offer."""
        if not offers:
            return [1.0]
        weights = np.array(shares)[offers]
        if not weights.sum() > 0:
            if self._rewards is None:
                weights[:] = 1.0
            else:
                weights[self._rewards.means[offers].argmax()] = 1.0
        return [*(weights / weights.sum()).tolist(), 0.0]


def get_randomized_mask(counts: Counts) -> BoolArray:
    """Return which rows of `counts` were assigned at random.

    Under this objective, a logged probability does not depend on the unit's covariates, so every
    unrestricted row with a probability qualifies.
    """
    return np.asarray(counts.randomized | (~np.isnan(counts.probability) & ~counts.restricted))


def build_beliefs(experiment: Experiment, rewards: GaussianRewards) -> Beliefs:
    """Return the posteriors of the rewards of the active offers."""
    from leafwise.design import Beliefs  # an allocator must not load numba

    active_indices = experiment.active_offer_indices
    return Beliefs(
        rewards.means[active_indices],
        rewards.sds[active_indices],
        rewards.unit_variances[active_indices],
    )


def compute_next_shares(
    experiment: Experiment, fit: Segmentation, batch: int, finished: bool
) -> FloatArray:
    """Return each offer's share of `batch`, before `min_share` and `max_share` are applied.

    Args:
        experiment: The spec, whose `design` chooses the shares.
        fit: The fit of the earlier batches.
        batch: The index of the batch to allocate.
        finished: If True, the offer with the highest posterior mean gets every unit.
    """
    rewards = GaussianRewards.from_fit(experiment, fit)
    if rewards is None:
        return np.array(experiment.exploration_shares)
    active_indices = experiment.active_offer_indices
    shares = np.zeros(len(experiment.offers))
    if finished or len(active_indices) == 1:
        shares[active_indices[rewards.means[active_indices].argmax()]] = 1.0
    else:
        shares[active_indices] = _run_design(experiment, rewards, batch)
    return shares


def _run_design(experiment: Experiment, rewards: GaussianRewards, batch: int) -> FloatArray:
    from leafwise.design import Record, Situation, shares

    batches, posterior = experiment.batches, rewards.posterior
    active_indices = experiment.active_offer_indices
    # Future batches are assumed to keep the ratio of actual to planned units so far.
    size_ratio = sum(posterior.units) / batches.count_planned_units(max(batch, 1))
    planned_size = batches.count_planned_units(batch + 1) - batches.count_planned_units(batch)
    remaining_unit_count = batches.count_planned_units() - batches.count_planned_units(batch)
    is_surviving = np.array(posterior.in_play)[active_indices]
    if not is_surviving.any():
        is_surviving[:] = True
    situation = Situation(
        build_beliefs(experiment, rewards),
        size=size_ratio * planned_size,
        budget=size_ratio * max(remaining_unit_count, planned_size),
        seed=crc32(f"{experiment.name}:{batch}".encode()),
        record=Record(
            np.array(posterior.units)[active_indices],
            rewards.sample_means[active_indices],
            is_surviving,
        ),
        network=experiment.network,
    )
    design_shares = shares(experiment.design, situation)
    if experiment.design in _LOOKAHEAD_DESIGNS:
        return _cap_largest_share(design_shares, shares("dts", situation), situation.beliefs.s2)
    return design_shares


def _cap_largest_share(
    shares: FloatArray, comparator_scores: FloatArray, unit_variances: FloatArray
) -> FloatArray:
    """Move the excess of the largest share to the other offer with the highest comparator score.

    An offer that is alone in a batch is confounded with a shift of the base rate. The cap is the
    offer's Neyman allocation in a two-arm test against the comparator, and at least 0.5.
    """
    largest = int(shares.argmax())
    is_largest = np.arange(len(shares)) == largest
    comparator = int(np.where(is_largest, -1, comparator_scores).argmax())
    neyman_share = 1 / (1 + np.sqrt(unit_variances[comparator] / unit_variances[largest]))
    excess = max(shares[largest] - max(neyman_share, 0.5), 0)
    capped_shares = shares.astype(np.float64)
    capped_shares[largest] -= excess
    capped_shares[comparator] += excess
    return capped_shares
