"""The summaries of each offer: its totals, its conversion delays and its changes."""

from msgspec.structs import asdict

from leafwise.core.arrays import FloatArray
from leafwise.data.amounts import cap_amounts
from leafwise.data.auto_settings import resolve_auto_settings
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.models.delays import fit_delays
from leafwise.models.offer_values import estimate_conversion_values
from leafwise.policy import Policy
from leafwise.reporting.best_offer import OfferRanking
from leafwise.reporting.money import remove_info_value
from leafwise.reporting.schemas import ChangeSummary, DelaySummary, OfferSummary


def summarize_offers(
    experiment: Experiment, raw_counts: Counts, capped_counts: Counts
) -> list[OfferSummary]:
    """Total the trials of each offer, then of no offer. Both counts have the same rows."""
    offers = (*experiment.offers, experiment.no_offer)
    trials = raw_counts.select_trials()

    def sum_by_offer(values: FloatArray) -> list[float]:
        return list(map(float, trials.sum_by_offer(values, len(offers))))

    unit_counts = sum_by_offer(trials.units)
    conversion_counts = sum_by_offer(trials.conversions)
    exposed_counts = sum_by_offer(trials.units * trials.shown)
    impression_counts = sum_by_offer(trials.impressions)
    spends = sum_by_offer(trials.spend)
    revenues = sum_by_offer(trials.value)
    valued_counts = sum_by_offer(capped_counts.valued_conversions[capped_counts.is_trial])
    capped_revenues = sum_by_offer(capped_counts.value[capped_counts.is_trial])
    summaries = []
    for index, offer in enumerate(offers):
        unit_count = unit_counts[index]
        conversions = conversion_counts[index]
        valued_count = valued_counts[index]
        summaries.append(
            OfferSummary(
                name=offer.name,
                units=unit_count,
                conversions=int(conversions) if conversions.is_integer() else conversions,
                rate=conversions / unit_count if unit_count else None,
                reason=None if unit_count else "no unit's window has closed yet",
                shown=exposed_counts[index],
                impressions=impression_counts[index],
                spend=spends[index],
                value=revenues[index],
                mean_amount=capped_revenues[index] / valued_count if valued_count else None,
                suspended=offer.suspended,
            )
        )
    return summaries


def add_ranking(offers: list[OfferSummary], ranking: OfferRanking) -> None:
    """Set the posterior fields of `offers`, which excludes no offer."""
    for index, offer in enumerate(offers):
        offer.mean = float(ranking.means[index])
        offer.sd = float(ranking.sds[index])
        offer.probability_best = float(ranking.probability_best[index])


def summarize_delays(experiment: Experiment, trials: Counts) -> list[DelaySummary]:
    """Fit each offer's delay curve on `trials`, which include the pending ones and have delays.

    The result is empty until a delay is known. It omits an offer that has no shown trial.
    """
    experiment = remove_info_value(resolve_auto_settings(experiment, trials))
    offer_count = len(experiment.offers)
    trials = cap_amounts(experiment, trials)
    trials = trials.filter_rows(trials.shown & (trials.offer < offer_count))
    fit = fit_delays(experiment, trials)
    if fit is None:
        return []
    values = estimate_conversion_values(experiment, fit.project_amounts(trials))
    sizes, spends = (trials.sum_by_offer(row, offer_count) for row in (trials.units, trials.spend))
    return [
        DelaySummary(
            offer=name,
            projected_profit=curve.projected_rate * value - spend / size,
            **asdict(curve),
        )
        for name, curve, value, size, spend in zip(
            experiment.offer_names, fit.curves, values, sizes, spends, strict=True
        )
        if size
    ]


def summarize_changes(policy: Policy) -> list[ChangeSummary]:
    names = policy.experiment.offer_names
    return [
        ChangeSummary(**asdict(change) | {"offer": names[change.offer]})
        for change in policy.fit.changes
    ]
