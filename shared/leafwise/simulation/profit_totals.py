"""The running totals of a simulated or replayed campaign."""

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.data.observations import compute_spend
from leafwise.experiment import Experiment


class ProfitTotals:
    """Running totals. An offer is its index in the spec, or `Experiment.no_offer_index`."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self.unit_count = 0
        self.unit_counts_by_offer = np.zeros(len(experiment.offers), np.int64)
        self.spend = 0.0
        # The last entry of these two is for no offer.
        self.conversion_counts_by_offer = np.zeros(len(experiment.offers) + 1)
        self.revenue_by_offer = np.zeros(len(experiment.offers) + 1)

    def add_outcomes(
        self,
        offers: IntArray,
        converted: BoolArray,
        observed_costs: FloatArray | None = None,
        amounts: FloatArray | float = 0.0,
    ) -> None:
        """Add a group of units to the totals.

        Args:
            offers: Each unit's offer index.
            converted: Whether each unit converted.
            observed_costs: Each impression's cost. None or NaN uses the spec's cost.
            amounts: The amount that counts for each unit, if it converted.
        """
        size = len(self.revenue_by_offer)
        costs = compute_spend(self._experiment, offers, 1.0, observed_costs)
        self.unit_count += len(offers)
        self.unit_counts_by_offer += np.bincount(offers, minlength=size)[:-1]
        self.conversion_counts_by_offer += np.bincount(offers, converted, size)
        self.revenue_by_offer += np.bincount(offers, converted * amounts, size)
        self.spend += float(costs[offers != self._experiment.no_offer_index].sum())

    def compute_profit(self, *, monetary: bool = False) -> float:
        """Return the total conversion value minus spend. `monetary` sets each `info_value` to 1."""
        conversions, revenues = self.conversion_counts_by_offer, self.revenue_by_offer
        gross = compute_gross_profit(self._experiment, conversions, revenues, monetary=monetary)
        return gross - self.spend


def compute_gross_profit(
    experiment: Experiment, conversions: FloatArray, revenues: FloatArray, *, monetary: bool
) -> float:
    """Return the profit before spend. The arrays are by offer, and may end with no offer."""
    offers = (*experiment.offers, experiment.no_offer)[: len(conversions)]
    if experiment.uses_amounts:
        return float(revenues @ [offer.margin for offer in offers])
    values = [offer.get_conversion_value(ignore_info_value=monetary) for offer in offers]
    return float(conversions @ values)
