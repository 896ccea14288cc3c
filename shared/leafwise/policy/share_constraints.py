"""Enforcement of each offer's `min_share` and `max_share`."""

from collections.abc import Callable, Sequence

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.experiment import Experiment

WinProbabilityFunction = Callable[[list[int]], Sequence[float]]
"""Maps the indices of the competing offers to the probability of each, then of no offer."""

_TOLERANCE = 1e-12


def compute_initial_shares(
    experiment: Experiment, allowed_offers: list[int] | None = None
) -> FloatArray:
    """Return the shares of batch 0, by offer and then no offer.

    The `allowed_offers` get shares in proportion to their `weight`, subject to the share
    constraints. The default is all active offers, and the no-offer arm if the spec has one.
    """
    no_offer_weight = experiment.no_offer_exploration_share if allowed_offers is None else 0.0
    weights = np.array([*experiment.exploration_shares, no_offer_weight])

    def normalize_weights(offers: list[int]) -> list[float]:
        selected = weights[[*offers, -1]]
        return list(selected / selected.sum()) if offers else [1.0]

    if allowed_offers is None:
        allowed_offers = experiment.active_offer_indices
    return apply_share_constraints(
        experiment, allowed_offers, np.zeros(len(weights)), normalize_weights
    )


def compute_explore_probabilities(experiment: Experiment) -> FloatArray:
    """Return the share of all units, after batch 0, that is randomized to each offer or to none.

    The sum is `gamma`, unless a suspension or the no-offer arm would break a share constraint.
    """
    shares = np.array(experiment.exploration_shares)
    min_shares, max_shares = np.array(experiment.share_ranges).T
    gamma = experiment.gamma
    if (is_over_limit := gamma * shares > max_shares + _TOLERANCE).any():
        gamma = float((max_shares[is_over_limit] / shares[is_over_limit]).min())
    unreserved_share = max(round(1 - np.maximum(min_shares, gamma * shares).sum(), 12), 0.0)
    no_offer_share = min(gamma * experiment.no_offer_exploration_share, unreserved_share)
    return np.append(gamma * shares, no_offer_share)


def compute_exploit_share_limits(
    experiment: Experiment, explore_probabilities: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each offer's `min_share` and `max_share`, minus its `explore_probabilities`."""
    min_shares, max_shares = np.array(experiment.share_ranges).T
    explore_shares = explore_probabilities[:-1]
    return np.maximum(min_shares - explore_shares, 0), np.maximum(max_shares - explore_shares, 0)


def apply_share_constraints(
    experiment: Experiment,
    allowed_offers: list[int],
    explore_probabilities: FloatArray,
    compute_win_probabilities: WinProbabilityFunction,
) -> FloatArray:
    """Return the exploitation probabilities, by offer and then no offer, within the constraints.

    An offer below its `min_share` is raised to that share, and the others shrink in proportion. An
    offer's excess over its `max_share` is redistributed by the win probabilities without it.

    Args:
        experiment: The spec, which has the constraints.
        allowed_offers: The indices of the offers that may be assigned.
        explore_probabilities: Each offer's share of all units through uniform exploration.
        compute_win_probabilities: Returns the unconstrained probabilities among some offers.
    """
    probabilities = np.zeros(len(explore_probabilities))
    probabilities[[*allowed_offers, -1]] = compute_win_probabilities(allowed_offers)
    exploit_share = 1 - explore_probabilities.sum()
    if not experiment.has_share_constraints or exploit_share < _TOLERANCE:
        return probabilities

    min_shares, max_shares = compute_exploit_share_limits(experiment, explore_probabilities)
    lower_bounds = np.zeros(len(probabilities))
    lower_bounds[allowed_offers] = min_shares[allowed_offers] / exploit_share
    lower_bounds /= max(lower_bounds.sum(), 1)
    upper_bounds = np.ones(len(probabilities))
    upper_bounds[allowed_offers] = max_shares[allowed_offers] / exploit_share

    is_raised = np.zeros(len(probabilities), bool)
    while (is_below := (probabilities < lower_bounds - _TOLERANCE) & ~is_raised).any():
        is_raised |= is_below
        remaining_mass = 1 - lower_bounds[is_raised].sum()
        probabilities *= remaining_mass / (probabilities[~is_raised].sum() or 1)
        probabilities[is_raised] = lower_bounds[is_raised]
    offers = allowed_offers
    while (excess := np.maximum(probabilities - upper_bounds, 0)[:-1].sum()) > _TOLERANCE:
        probabilities[:-1] = np.minimum(probabilities, upper_bounds)[:-1]
        offers = [offer for offer in offers if probabilities[offer] < upper_bounds[offer]]
        probabilities[[*offers, -1]] += excess * np.array(compute_win_probabilities(offers))
    return probabilities
