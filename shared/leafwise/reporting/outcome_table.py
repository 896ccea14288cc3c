"""An outcome summed by audience, stratum and offer, from which pairs of offers are compared."""

from dataclasses import replace
from typing import Literal

import numpy as np

from leafwise.core.arrays import IntArray
from leafwise.data.counts import Counts
from leafwise.data.moments import Moments
from leafwise.experiment import Experiment
from leafwise.reporting.money import (
    compute_monetary_profits,
    count_reported_amounts,
    get_event_noun,
)
from leafwise.statistics.clustering import ClusterJackknife
from leafwise.statistics.hypothesis_tests import (
    DifferenceEstimate,
    compute_stratum_weights,
    estimate_mean_difference,
    estimate_rate_difference,
)
from leafwise.statistics.skewness import estimate_third_cumulants

OutcomeMetric = Literal["rate", "profit", "revenue"]


class OutcomeTable:
    """Estimates stratified differences between offers, allowing for clustered observations.

    Args:
        experiment: The spec.
        counts: The observations to compare.
        outcome: The metric to compare.
        strata: The stratum index of each row of `counts`.
        audiences: The audience index of each row, and the number of audiences. By default, all
            rows are in audience 0.

    Attributes:
        sums: The outcome's moments, by (audience, stratum, offer), with no offer last.
    """

    def __init__(
        self,
        experiment: Experiment,
        counts: Counts,
        outcome: OutcomeMetric,
        strata: IntArray,
        audiences: tuple[IntArray, int] | None = None,
    ) -> None:
        match outcome:
            case "rate":
                amounts = Moments.from_conversions(counts)
            case "profit":
                amounts = compute_monetary_profits(
                    experiment, counts, include_skewness=experiment.uses_amounts
                )
            case "revenue":
                amounts = Moments.from_revenue(counts)
                cumulants = estimate_third_cumulants(amounts, counts.offer)
                sizes = count_reported_amounts(counts)
                amounts = replace(amounts, conversions=sizes, third_cumulant=cumulants)
        keys = (
            audiences or (np.zeros_like(strata), 1),
            (strata, int(strata.max(initial=0)) + 1),
            (counts.offer, experiment.no_offer_index + 1),
        )
        self.sums = amounts.group_by(*keys)
        self._jackknife = ClusterJackknife(amounts, counts.cluster, *keys)
        self._outcome = outcome
        self._event_noun = get_event_noun(outcome == "revenue" or experiment.uses_amounts)

    def estimate_difference(
        self,
        baseline: int,
        offer: int,
        planned_units: float,
        *,
        audience: int = 0,
        min_unit_count: float = 0,
        comparison_count: int = 1,
    ) -> DifferenceEstimate | None:
        """Estimate the mean of `offer` minus that of `baseline`; None if no stratum has both.

        A stratum is omitted if either offer has fewer than `min_unit_count` units in it.
        `planned_units` and `comparison_count` are as in `estimate_rate_difference`.
        """
        offers = [baseline, offer]
        pair = self.sums[audience][:, offers]
        strata = np.flatnonzero(((pair.units > 0) & (pair.units >= min_unit_count)).all(axis=1))
        if not len(strata):
            return None
        pair = pair[strata]
        coefficients = compute_stratum_weights(pair.units)[:, None] * [-1, 1]
        errors = self._jackknife.compute_errors(coefficients, (audience, strata[:, None], offers))
        design_effect = errors.compute_design_effect()
        if self._outcome == "rate":
            return estimate_rate_difference(
                pair.conversions, pair.units, planned_units, comparison_count, design_effect
            )
        return estimate_mean_difference(
            pair, planned_units, comparison_count, design_effect, event_noun=self._event_noun
        )
