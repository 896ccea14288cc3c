"""The selected offer under `objective: best_offer`, and its effect against each other offer.

The shares are adaptive, but they are fixed before each batch. A sum of within-batch differences is
therefore a martingale, and anytime-valid bounds apply. The selection also depends on the data, so
each bound is widened to hold for every offer that could have been selected.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.policy.design_shares import build_beliefs, get_randomized_mask
from leafwise.reporting.effects import TreatmentEffect, list_offer_pairs
from leafwise.reporting.money import remove_info_value
from leafwise.reporting.outcome_table import OutcomeMetric, OutcomeTable
from leafwise.segmentation.rewards import GaussianRewards
from leafwise.segmentation.segments import Segmentation
from leafwise.statistics.confidence_sequences import ALPHA
from leafwise.statistics.hypothesis_tests import DifferenceEstimate


@dataclass(frozen=True)
class OfferRanking:
    """Each offer's posterior of profit per unit, and the selected offer.

    `means` and `sds` are in money. The other fields use the model's values, with `info_value`.
    """

    means: FloatArray
    sds: FloatArray
    probability_best: FloatArray
    selected_offer: int
    expected_loss: float

    @classmethod
    def from_fit(cls, experiment: Experiment, fit: Segmentation) -> Self | None:
        """Return the ranking by `fit`, or None if `fit` has no data."""
        rewards = GaussianRewards.from_fit(experiment, fit)
        if rewards is None:
            return None
        beliefs = build_beliefs(experiment, rewards)
        probability_best = np.zeros(len(experiment.offers))  # stays 0 for an inactive offer
        probability_best[experiment.active_offer_indices] = beliefs.probability_best()
        profits = GaussianRewards(remove_info_value(experiment), fit, rewards.posterior)
        return cls(
            means=profits.means,
            sds=profits.sds,
            probability_best=probability_best,
            selected_offer=experiment.active_offer_indices[beliefs.pick],
            expected_loss=beliefs.expected_loss(),
        )


def estimate_selected_offer_effects(
    experiment: Experiment, counts: Counts, outcome: OutcomeMetric, ranking: OfferRanking | None
) -> list[TreatmentEffect]:
    """Compare the selected offer with each other offer, then estimate the spec's other contrasts.

    Args:
        experiment: The spec.
        counts: The observations.
        outcome: The metric to compare.
        ranking: Identifies the selected offer. If it is None, there are no effects.
    """
    if ranking is None:
        return []
    names = experiment.offer_names
    offer_count = len(names)
    counts = counts.filter_rows(get_randomized_mask(counts) & (counts.offer < offer_count))
    _, batch_indices = np.unique(counts.batch, return_inverse=True)
    table = OutcomeTable(experiment, counts, outcome, batch_indices)
    # The bounds are tightest near `planned_units` per offer: twice an even split, which is typical
    # of the top offers. The plan is scaled by the first batch's size, which no outcome affects.
    planned_total = experiment.batches.count_planned_units()
    planned_first = experiment.batches.count_planned_units(1)
    first_batch_units = table.sums.units[0, 0].sum()
    planned_units = max(2 * first_batch_units * planned_total / planned_first / offer_count, 1.0)
    comparator_count = offer_count - 1
    pair_count = offer_count * (offer_count - 1) / 2
    min_unit_count = 1 if outcome == "rate" else 2

    def estimate_effect(baseline: int, offer: int) -> TreatmentEffect:
        estimate = table.estimate_difference(
            baseline,
            offer,
            planned_units,
            min_unit_count=min_unit_count,
            comparison_count=comparator_count,
        )
        if estimate is None:
            estimate = DifferenceEstimate(reason="no batch has randomized units of both offers")
        adjusted_p_value = None
        if estimate.p_anytime is not None:
            adjusted_p_value = min(estimate.p_anytime * pair_count / comparator_count, 1.0)
        # Fixed-horizon values are invalid after selection, so anytime-valid ones replace them.
        fields = vars(estimate) | {
            "low": estimate.anytime_low,
            "high": estimate.anytime_high,
            "p_value": estimate.p_anytime,
        }
        return TreatmentEffect(
            offer=names[offer],
            baseline=names[baseline],
            **fields,
            p_holm=adjusted_p_value,
            p_anytime_holm=adjusted_p_value,
            significant=adjusted_p_value is not None and adjusted_p_value <= ALPHA,
        )

    selected = ranking.selected_offer
    pairs = [(comparator, selected) for comparator in range(offer_count) if comparator != selected]
    if experiment.contrasts:
        pairs += list_offer_pairs(experiment)
    return [estimate_effect(baseline, offer) for baseline, offer in dict.fromkeys(pairs)]
