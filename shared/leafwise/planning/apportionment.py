"""Apportionment of a batch's units to offers and to audiences of limited capacity."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.planning.audiences import Audience, Population, build_audiences
from leafwise.planning.incremental_policy import subtract_no_offer_arm
from leafwise.policy.policy import Policy
from leafwise.policy.share_constraints import compute_exploit_share_limits


class AudienceAllocation(NamedTuple):
    audience: Audience | None  # None for the units that should not be bought
    offer: int  # index in the spec, or `Experiment.no_offer_index`
    randomized: bool
    unit_count: int


def apportion_units(total: int, weights: FloatArray) -> IntArray:
    """Split `total` into integers in proportion to `weights`, by the largest remainder method.

    >>> apportion_units(10, np.array([1.0, 1.0, 2.0]))
    array([3, 2, 5])
    """
    quotas = (total * weights / (weights.sum() or 1)).round(6)
    unit_counts = quotas.astype(np.int64)
    unit_counts[np.argsort(unit_counts - quotas, kind="stable")[: total - unit_counts.sum()]] += 1
    return unit_counts


def allocate_units(
    policy: Policy, size: int, population: Population | None, min_unit_count: int
) -> list[AudienceAllocation]:
    """Allocate a batch to audiences and offers.

    Args:
        policy: The policy of the batch.
        size: The number of units in the batch.
        population: Limits the size of each audience. None means no limit.
        min_unit_count: The minimum size of a targeted allocation.

    Returns:
        The targeted allocations by descending size, any unbought units, and then the randomized
        allocations.
    """
    policy = subtract_no_offer_arm(policy)
    experiment = policy.experiment
    explore_audiences = build_audiences(experiment, None, population)
    audience_sizes = np.array([audience.size for audience in explore_audiences])
    max_explore_count = int(audience_sizes.sum()) if population else size
    explore_count = min(round(size * policy.gamma), max_explore_count)
    explore_units = _apportion_to_offers(
        apportion_units(explore_count, audience_sizes),
        policy.explore_probabilities[:-1] / (policy.gamma or 1),
    )

    targets = build_audiences(experiment, policy.fit, population)
    if population:  # the randomized ad sets use the same fraction of every audience
        available_fraction = 1 - explore_count / max(audience_sizes.sum(), 1)
        capacities = np.floor([target.size * available_fraction for target in targets])
    else:
        capacities = np.array([np.inf if target.size > 0 else 0.0 for target in targets])
    exploit_units = np.zeros((len(targets), len(experiment.offers)), np.int64)
    if policy.gamma < 1 and not policy.is_first_batch:
        allocator = _CapacityAllocator(policy, targets, capacities, size)
        exploit_units = allocator.allocate_units(size - explore_count, min_unit_count)

    allocations = _list_allocations(targets, exploit_units, randomized=False)
    allocations.sort(key=lambda allocation: -allocation.unit_count)
    unbought_count = size - explore_count - int(exploit_units.sum())
    if unbought_count > 0:
        allocations.append(
            AudienceAllocation(
                None, experiment.no_offer_index, randomized=False, unit_count=unbought_count
            )
        )
    return allocations + _list_allocations(explore_audiences, explore_units, randomized=True)


def _list_allocations(
    audiences: Sequence[Audience], unit_counts: IntArray, *, randomized: bool
) -> list[AudienceAllocation]:
    """Return an allocation per nonzero entry of `unit_counts`, indexed by (audience, offer)."""
    return [
        AudienceAllocation(audiences[index], offer, randomized, int(unit_counts[index, offer]))
        for index, offer in np.argwhere(unit_counts).tolist()
    ]


def _apportion_to_offers(audience_totals: IntArray, offer_shares: FloatArray) -> IntArray:
    """Return unit counts by (audience, offer). Remainders go to the offers below their share."""
    unit_counts = np.zeros((len(audience_totals), len(offer_shares)), np.int64)
    for row, total in zip(unit_counts, audience_totals.tolist(), strict=True):
        deficits = (unit_counts.sum() + total) * offer_shares - unit_counts.sum(axis=0)
        row[:] = apportion_units(total, np.maximum(deficits, 0))
    return unit_counts


class _CapacityAllocator:
    """Allocates units in proportion to the strategy's win probabilities.

    When an audience reaches its capacity or an offer its `max_share`, it is excluded and the
    probabilities are recomputed. Each matrix is indexed by (audience, offer).
    """

    def __init__(
        self, policy: Policy, audiences: Sequence[Audience], capacities: FloatArray, size: int
    ) -> None:
        self._policy = policy
        self._capacities = capacities
        self._arms = np.array(
            [policy.fit.segments[audience.segment or 0].arms for audience in audiences]
        )
        self._audience_sizes = np.array([[audience.size] for audience in audiences])
        min_shares, max_shares = compute_exploit_share_limits(
            policy.experiment, policy.explore_probabilities
        )
        self._min_offer_units = size * min_shares
        self._max_offer_units = size * max_shares

    def allocate_units(self, unit_count: int, min_unit_count: int) -> IntArray:
        """Allocate up to `unit_count` units, dropping the cells below `min_unit_count`."""
        is_allowed = np.outer(self._capacities > 0, self._max_offer_units > 0)
        while True:
            quotas = self._compute_quotas(is_allowed, unit_count)
            is_small = is_allowed & (quotas > 0) & (quotas < min_unit_count)
            # An offer with a `min_share` keeps its largest cell.
            is_small &= (self._min_offer_units == 0) | (quotas < quotas.max(axis=0, initial=0))
            if not is_small.any() or np.count_nonzero(quotas) == 1:
                break
            # Drop the smaller half first: its units may raise the others to `min_unit_count`.
            small_cells = np.flatnonzero(is_small)[np.argsort(quotas[is_small], kind="stable")]
            is_negligible = quotas.flat[small_cells] < min_unit_count / 20
            drop_count = max(len(small_cells) // 2, is_negligible[:-1].sum(), 1)
            is_allowed.flat[small_cells[:drop_count]] = False
        unbought_quota = max(unit_count - quotas.sum(), 0)
        totals = apportion_units(unit_count, np.append(quotas.sum(axis=1), unbought_quota))
        rows = [apportion_units(total, row) for total, row in zip(totals, quotas, strict=False)]
        return np.array(rows, np.int64).reshape(quotas.shape)

    def _compute_quotas(self, is_allowed: BoolArray, unit_count: float) -> FloatArray:
        """Return fractional unit counts: each offer's `min_share` first, then the remainder."""
        quotas = np.zeros(is_allowed.shape)
        if not self._policy.strategy.has_fixed_shares:  # fixed shares satisfy `min_share` already
            for offer in np.flatnonzero(self._min_offer_units):
                offer_mask = is_allowed & (np.arange(is_allowed.shape[1]) == offer)
                required_count = min(self._min_offer_units[offer], unit_count - quotas.sum())
                self._add_units(quotas, offer_mask, required_count, cost_multiplier=0.0)
        self._add_units(quotas, is_allowed.copy(), unit_count - quotas.sum(), cost_multiplier=1.0)
        return quotas

    def _add_units(
        self, quotas: FloatArray, is_open: BoolArray, unit_count: float, cost_multiplier: float
    ) -> None:
        """Add up to `unit_count` units to `quotas`, and clear `is_open` where a limit is met."""
        while unit_count > 1e-6 and is_open.any():
            shares = self._compute_cell_shares(is_open, cost_multiplier)
            audience_steps = _compute_max_steps(self._capacities, quotas, shares, axis=1)
            offer_steps = _compute_max_steps(self._max_offer_units, quotas, shares, axis=0)
            step = max(min(unit_count, audience_steps.min(), offer_steps.min()), 0.0)
            quotas += step * shares
            unit_count -= step
            threshold = step * (1 + 1e-9)
            is_open &= np.outer(audience_steps > threshold, offer_steps > threshold)

    def _compute_cell_shares(self, is_open: BoolArray, cost_multiplier: float) -> FloatArray:
        """Split each arm's win probability over its open audiences, in proportion to size."""
        policy, arms = self._policy, self._arms
        open_sizes = np.where(is_open, self._audience_sizes, 0.0)
        open_arms, first_indices = np.unique(arms[is_open], return_index=True)
        offers = np.nonzero(is_open)[1][first_indices].tolist()
        candidates = list(zip(open_arms.tolist(), offers, strict=True))
        win_probabilities = policy.strategy.compute_win_probabilities(
            candidates, policy.exploit_probabilities, cost_multiplier
        )
        arm_sizes = np.bincount(arms.ravel(), open_sizes.ravel())
        share_per_person = np.zeros(len(policy.fit.arms))
        share_per_person[open_arms] = win_probabilities[:-1] / arm_sizes[open_arms]
        return np.asarray(share_per_person[arms] * open_sizes)


def _compute_max_steps(
    limits: FloatArray, quotas: FloatArray, shares: FloatArray, axis: int
) -> FloatArray:
    """Return how many units, split by `shares`, raise each sum along `axis` to its limit."""
    rates = shares.sum(axis)
    max_steps = np.full(len(limits), np.inf)
    np.divide(limits - quotas.sum(axis), rates, out=max_steps, where=rates > 1e-12)
    return max_steps
