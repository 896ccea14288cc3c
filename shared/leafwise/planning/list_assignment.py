"""Assignment of offers to all rows of a mailing list, within a budget.

Costs are multiplied until the expected spend meets the budget, which concentrates the spend where
its return over the control offer or the no-offer arm is highest. If the sampled assignments still
exceed the budget, a uniformly random subset gets the fallback offer, so that every reported
probability remains correct.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.core.errors import BadInput, format_parameter
from leafwise.policy.policy import Policy
from leafwise.segmentation.rewards import get_trial_costs

_BISECTION_STEP_COUNT = 10
_MAX_COST_MULTIPLIER = 1e18


@dataclass(frozen=True)
class ListAssignments:
    """The assignments of a list. Each array has an entry per row."""

    offer: IntArray  # index in the spec, or `Experiment.no_offer_index`
    probability: FloatArray
    randomized: BoolArray
    cost: FloatArray


class _Solution(NamedTuple):
    """The exploitation probabilities for one cost multiplier, and their expected spend."""

    cost_multiplier: float
    probabilities: FloatArray
    spend: float


def assign_list(
    policy: Policy,
    segments: IntArray,
    offer_draws: FloatArray,
    budget_draws: FloatArray,
    budget: float | None,
) -> ListAssignments:
    """Assign an offer to each row of a list.

    Args:
        policy: The policy of the batch.
        segments: Each row's segment index.
        offer_draws: A uniform draw per row, which selects its offer.
        budget_draws: An independent uniform draw per row. The rows with the highest draws get the
            fallback offer if the sampled assignments exceed `budget`.
        budget: The maximum total cost, or None for no limit.

    Raises:
        BadInput: There is a `budget`, and no offer has a cost or the control offer exceeds it.
    """
    costs = get_trial_costs(policy.experiment, policy.fit)
    fallback = policy.experiment.fallback_offer_index
    gamma = policy.gamma
    explore_shares = policy.explore_probabilities / (gamma or 1)
    exploit_probabilities = np.array(policy.exploit_probabilities)
    extra_budget = np.inf  # what remains after the cost of the fallback offer for every row
    if budget is not None:
        if not costs.any():
            raise BadInput(
                f"{format_parameter('budget')}: no offer has a cost; "
                "set the spec's `cost` to the cost of one mailing"
            )
        fallback_cost = costs[segments, fallback].sum()
        extra_budget = budget - fallback_cost
        if extra_budget < 0:
            raise BadInput(
                f"{format_parameter('budget')}: the control offer alone costs "
                f"{fallback_cost:,.2f}, which exceeds {budget:,.2f}"
            )
        segment_sizes = np.bincount(segments, minlength=len(costs))
        segment_costs = segment_sizes[:, None] * (costs - costs[:, [fallback]])
        explore_cost = float((segment_costs @ explore_shares).sum())
        if gamma < 1 and not (policy.strategy.has_fixed_shares or policy.is_first_batch):
            if explore_cost > 0:
                gamma *= min(extra_budget / explore_cost, 1.0)
            exploit_budget = (extra_budget - gamma * explore_cost) / (1 - gamma)
            exploit_probabilities = _solve_for_budget(
                policy, gamma * explore_shares, segment_costs, exploit_budget
            )

    explore_mass = gamma * explore_shares
    exploit_mass = (1 - gamma) * exploit_probabilities
    masses = np.hstack([np.broadcast_to(explore_mass, exploit_mass.shape), exploit_mass])
    cumulative_probabilities = masses.cumsum(axis=1) / masses.sum(axis=1, keepdims=True)
    columns = np.empty(len(segments), np.int64)
    for index, row in enumerate(cumulative_probabilities):
        in_segment = segments == index
        columns[in_segment] = row.searchsorted(offer_draws[in_segment], side="right")
    offers = columns % len(explore_mass)
    randomized = columns < len(explore_mass)

    extra_costs = costs[segments, offers] - costs[segments, fallback]
    retained_share = _compute_retained_share(extra_costs, budget_draws, extra_budget)
    is_retained = budget_draws < retained_share
    offers = np.where(is_retained, offers, fallback)
    probabilities = retained_share * (explore_mass + exploit_mass)
    probabilities[:, fallback] += 1 - retained_share
    return ListAssignments(
        offer=offers,
        probability=np.minimum(probabilities, 1)[segments, offers],
        randomized=randomized & is_retained,
        cost=costs[segments, offers],
    )


def _solve_for_budget(
    policy: Policy, explore_probabilities: FloatArray, segment_costs: FloatArray, budget: float
) -> FloatArray:
    """Return the exploitation probabilities by segment whose expected spend meets `budget`.

    `segment_costs` is the extra cost, by (segment, offer), of assigning the offer to every row of
    the segment. The cost multiplier is bisected, and the two final solutions are interpolated.
    """

    def evaluate_multiplier(cost_multiplier: float) -> _Solution:
        probabilities = np.array(
            policy.strategy.compute_exploit_probabilities(explore_probabilities, cost_multiplier)
        )
        spend = float((probabilities * segment_costs).sum())
        return _Solution(cost_multiplier, probabilities, spend)

    low = evaluate_multiplier(1.0)
    if low.spend <= budget:
        return low.probabilities
    high = evaluate_multiplier(2.0)
    while high.spend > budget and high.cost_multiplier < _MAX_COST_MULTIPLIER:
        low = high
        high = evaluate_multiplier(high.cost_multiplier * high.cost_multiplier)
    for _ in range(_BISECTION_STEP_COUNT):
        middle = evaluate_multiplier((low.cost_multiplier * high.cost_multiplier) ** 0.5)
        if middle.spend > budget:
            low = middle
        else:
            high = middle
    fraction = np.clip((budget - high.spend) / max(low.spend - high.spend, 1e-300), 0, 1)
    return np.asarray(high.probabilities + fraction * (low.probabilities - high.probabilities))


def _compute_retained_share(
    extra_costs: FloatArray, budget_draws: FloatArray, budget: float
) -> float:
    """Return the threshold on `budget_draws` below which the `extra_costs` fit in `budget`."""
    if extra_costs.sum() <= budget:
        return 1.0
    order = np.argsort(budget_draws)
    is_over_budget = extra_costs[order].cumsum() > budget * (1 + 1e-12)
    return float(budget_draws[order[is_over_budget.argmax()]])
