"""Treatment effects between offers, estimated on the uniform exploration sample.

All assigned units are compared, exposed or not, because winning an auction can depend on the offer.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from leafwise.core.arrays import BoolArray, IntArray
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.outcome_table import OutcomeMetric, OutcomeTable
from leafwise.segmentation.rewards import compute_expected_profits
from leafwise.segmentation.segments import Segmentation
from leafwise.statistics.confidence_sequences import ALPHA
from leafwise.statistics.hypothesis_tests import (
    DifferenceEstimate,
    apply_holm_correction,
    compute_independence_p_value,
)

_STRATIFICATION_ALPHA = 0.001  # of the test that the offers' shares differ between batches
_MAX_STRATUM_COUNT = 200
_MAX_SEGMENT_TEST_COUNT = 1_000


class TreatmentEffect(DifferenceEstimate):
    offer: str
    baseline: str
    p_holm: float | None = None
    p_anytime_holm: float | None = None
    significant: bool = False  # by `p_holm` in a final report, and else by `p_anytime_holm`


class SegmentEffect(TreatmentEffect):
    rule: str


class OfferComparison(NamedTuple):
    audience: int
    baseline: int
    offer: int


def group_effects_by_segment(effects: Sequence[SegmentEffect]) -> dict[str, list[SegmentEffect]]:
    """Group `effects` by `rule`, in order.

    The result is empty if there is only one segment, which is then the whole population.
    """
    groups: dict[str, list[SegmentEffect]] = {}
    for effect in effects:
        groups.setdefault(effect.rule, []).append(effect)
    return groups if len(groups) > 1 else {}


def list_offer_pairs(experiment: Experiment) -> list[tuple[int, int]]:
    """Return the (baseline, offer) indices of the spec's `contrasts`.

    Without `contrasts`, return every pair, with the earlier offer as the baseline.
    """
    if not experiment.contrasts:
        return list(combinations(range(len(experiment.offers)), 2))
    pairs = [
        (experiment.get_offer_index(contrast.baseline), experiment.get_offer_index(contrast.offer))
        for contrast in experiment.contrasts
    ]
    return list(dict.fromkeys(pairs))


def estimate_average_effects(
    experiment: Experiment, counts: Counts, outcome: OutcomeMetric, *, final: bool
) -> list[TreatmentEffect]:
    """Estimate the effect of each pair from `list_offer_pairs` over the whole population.

    If no offer is a measured arm with randomized units, each offer is also compared with that.

    Args:
        experiment: The spec.
        counts: The observations, of which only the randomized ones are used.
        outcome: The metric to compare.
        final: If True, significance uses fixed-horizon p-values, and otherwise anytime-valid ones.
    """
    comparisons = [OfferComparison(0, *pair) for pair in _list_arm_pairs(experiment, counts)]
    audiences = np.zeros(len(counts.units), np.int64)
    return _estimate_audience_effects(
        experiment, counts, audiences, [1.0], comparisons, outcome, final=final
    )


def estimate_segment_effects(
    dataset: AnalysisDataset, outcome: OutcomeMetric, *, final: bool
) -> list[SegmentEffect]:
    """Estimate honest effects: choose the segments on one sample, and compare offers on another.

    Args:
        dataset: Provides the observations and the fits.
        outcome: The metric to compare.
        final: If True, significance uses fixed-horizon p-values, and otherwise anytime-valid ones.
    """
    if not dataset.offered_observations.randomized.any():
        return []
    fit, counts = _get_honest_sample(dataset)
    comparisons = _list_segment_comparisons(dataset.experiment, fit, counts)
    segments = dataset.assign_segments(fit, counts)
    # The test sample is about half of the randomized units.
    shares = [segment.share / 2 for segment in fit.segments]
    effects = _estimate_audience_effects(
        dataset.experiment, counts, segments, shares, comparisons, outcome, final=final
    )
    return [
        SegmentEffect(rule=fit.segments[comparison.audience].rule, **vars(effect))
        for comparison, effect in zip(comparisons, effects, strict=True)
    ]


def _estimate_audience_effects(
    experiment: Experiment,
    counts: Counts,
    audiences: IntArray,
    audience_shares: Sequence[float],
    comparisons: Sequence[OfferComparison],
    outcome: OutcomeMetric,
    *,
    final: bool,
) -> list[TreatmentEffect]:
    """Estimate an effect per comparison, with Holm's correction over all `comparisons`.

    `audiences` is the audience index of each row of `counts`. `audience_shares` is each audience's
    share of the planned uniform exploration sample.
    """
    no_offer = experiment.no_offer_index
    names = [*experiment.offer_names, experiment.no_offer.name]

    def build_table(is_included: BoolArray) -> OutcomeTable:
        included = counts.filter_rows(is_included)
        strata = _assign_strata(included, len(names))
        return OutcomeTable(
            experiment, included, outcome, strata, (audiences[is_included], len(audience_shares))
        )

    is_included = counts.randomized & (counts.offer != no_offer)
    offer_table = no_offer_table = build_table(is_included)
    if (is_in_sample := _get_no_offer_sample(experiment, counts)).any():
        no_offer_table = build_table(is_in_sample)
    planned_by_offer = np.array(experiment.compute_planned_randomized_units())
    planned_by_offer = np.append(planned_by_offer, planned_by_offer.mean())
    if is_included.any():
        no_data_reason = "the two offers have no comparable randomized units yet"
    else:
        no_data_reason = "no mature unit was randomized"

    def estimate_effect(comparison: OfferComparison) -> TreatmentEffect:
        offers = [comparison.baseline, comparison.offer]
        share = audience_shares[comparison.audience]
        planned_units = max(share * 2 / (1 / planned_by_offer[offers]).sum(), 1.0)  # harmonic mean
        table = no_offer_table if comparison.baseline == no_offer else offer_table
        estimate = table.estimate_difference(
            comparison.baseline, comparison.offer, planned_units, audience=comparison.audience
        )
        if estimate is None:
            estimate = DifferenceEstimate(reason=no_data_reason)
        return TreatmentEffect(
            offer=names[comparison.offer], baseline=names[comparison.baseline], **vars(estimate)
        )

    effects = list(map(estimate_effect, comparisons))
    # A pair that cannot be tested yet still belongs to the family.
    p_values = np.array([effect.p_value or 1.0 for effect in effects])
    anytime_p_values = np.array([effect.p_anytime or 1.0 for effect in effects])
    for effect, p_holm, p_anytime_holm in zip(
        effects,
        apply_holm_correction(p_values).tolist(),
        apply_holm_correction(anytime_p_values).tolist(),
        strict=True,
    ):
        if effect.p_value is not None:
            effect.p_holm = p_holm
            effect.p_anytime_holm = p_anytime_holm
            effect.significant = (p_holm if final else p_anytime_holm) <= ALPHA
    return effects


def _list_arm_pairs(experiment: Experiment, counts: Counts) -> list[tuple[int, int]]:
    pairs = list_offer_pairs(experiment)
    if _get_no_offer_sample(experiment, counts).any():
        pairs += [(experiment.no_offer_index, offer) for offer in range(len(experiment.offers))]
    return pairs


def _get_no_offer_sample(experiment: Experiment, counts: Counts) -> BoolArray:
    """Return the randomized rows of the batches in which no offer was a randomized arm.

    Units that a budget left out also count, if they all had one probability below 1 and every
    offer of their batch was randomized.
    """
    if not experiment.has_no_offer_arm:
        return np.zeros(len(counts.units), bool)
    batches, batch_indices = np.unique(counts.batch, return_inverse=True)
    is_no_offer = counts.offer == experiment.no_offer_index
    is_left_out = is_no_offer & (counts.probability < 1) & ~counts.restricted
    probabilities = np.zeros(len(batches))
    probabilities[batch_indices[is_left_out]] = counts.probability[is_left_out]
    is_targeted = np.where(
        is_no_offer,
        is_left_out & (counts.probability != probabilities[batch_indices]),
        ~counts.randomized & ~counts.restricted,
    )
    is_random = counts.randomized | (
        is_left_out & ~np.isin(counts.batch, counts.batch[is_targeted])
    )
    return np.asarray(is_random & np.isin(counts.batch, counts.batch[is_random & is_no_offer]))


def _assign_strata(counts: Counts, offer_count: int) -> IntArray:
    """Return a stratum per row. Batches are pooled unless their offer shares differ."""
    batches, batch_indices = np.unique(counts.batch, return_inverse=True)
    cells = batch_indices * offer_count + counts.offer
    table = np.bincount(cells, counts.units, len(batches) * offer_count).reshape(-1, offer_count)
    if compute_independence_p_value(table.astype(np.float64)) >= _STRATIFICATION_ALPHA:
        return np.zeros_like(batch_indices)
    return np.asarray(batch_indices * min(len(batches), _MAX_STRATUM_COUNT) // len(batches))


def _get_honest_sample(dataset: AnalysisDataset) -> tuple[Segmentation, Counts]:
    """Return a fit that defines the segments, and test units that the fit did not use."""
    counts = dataset.observations
    first_batch = int(dataset.offered_observations.batch.min())
    if counts.cluster is not None:
        # A unit can be observed in many batches, so only a split by unit separates the samples.
        counts, fit = dataset.first_batch_fold
        return fit, counts
    later_counts = counts.filter_rows(counts.randomized & (counts.batch > first_batch))
    if dataset.select_offered_rows(later_counts).units.any():
        return dataset.get_fit_before_batch(first_batch + 1), later_counts
    counts, fit = dataset.cross_fit_folds[1]
    return fit, counts


def _list_segment_comparisons(
    experiment: Experiment, fit: Segmentation, counts: Counts
) -> list[OfferComparison]:
    """List every pair in every segment; if too many, only the pairs with its best offer."""
    pairs = _list_arm_pairs(experiment, counts)
    comparisons = [
        OfferComparison(segment, *pair) for segment in range(len(fit.segments)) for pair in pairs
    ]
    if len(comparisons) <= _MAX_SEGMENT_TEST_COUNT or experiment.contrasts:
        return comparisons
    best_offers = np.argmax(compute_expected_profits(experiment, fit)[:, :-1], axis=1)
    return [
        comparison
        for comparison in comparisons
        if best_offers[comparison.audience] in (comparison.baseline, comparison.offer)
    ]
