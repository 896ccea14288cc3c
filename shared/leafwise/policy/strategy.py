"""How a policy assigns the units outside the uniform exploration sample, for each objective."""

from typing import Protocol

from leafwise.core.arrays import FloatArray
from leafwise.experiment import Experiment
from leafwise.policy.design_shares import DesignStrategy
from leafwise.policy.thompson_strategy import ThompsonStrategy
from leafwise.segmentation.rewards import Candidates
from leafwise.segmentation.segments import Segmentation


class ExploitStrategy(Protocol):
    """Turns the posteriors of one fit into assignment probabilities.

    Attributes:
        has_fixed_shares: True if the strategy chooses the offers' shares of a whole batch. They
            ignore `cost_multiplier`, satisfy `min_share` already, and may be tiny or 0 on purpose.
    """

    has_fixed_shares: bool

    def compute_exploit_probabilities(
        self, explore_probabilities: FloatArray, cost_multiplier: float = 1.0
    ) -> list[list[float]]:
        """Return by segment the probability of each offer, then of no offer.

        Args:
            explore_probabilities: Each offer's share of all units through exploration, which
                counts toward its `min_share` and `max_share`.
            cost_multiplier: Multiplies each cost, so that a caller can meet a budget.
        """

    def compute_win_probabilities(
        self,
        candidates: Candidates,
        exploit_probabilities: list[list[float]],
        cost_multiplier: float = 1.0,
        *,
        segment: int | None = None,
    ) -> list[float]:
        """Return the probability of each of `candidates` if only they compete, then of no offer.

        Args:
            candidates: The arms that compete.
            exploit_probabilities: The policy's stored probabilities among all offers.
            cost_multiplier: Multiplies each cost.
            segment: The segment whose no-offer arm competes. If None, no offer is worth 0.
        """

    def compute_expected_loss(self) -> float:
        """Return the expected loss per unit of permanently serving each segment its best offer."""


def create_strategy(
    experiment: Experiment, fit: Segmentation, *, batch: int = 0, finished: bool = False
) -> ExploitStrategy:
    """Return the strategy of the spec's `objective`.

    Args:
        experiment: The spec.
        fit: The segments and their posteriors.
        batch: The index of the batch to allocate.
        finished: If True, the strategy is greedy.
    """
    if experiment.is_best_offer:
        return DesignStrategy(experiment, fit, batch=batch, finished=finished)
    return ThompsonStrategy(experiment, fit, finished=finished)
