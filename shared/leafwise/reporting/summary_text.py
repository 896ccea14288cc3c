"""The report's plain-language summary: the findings, their basis, and the next step."""

from collections.abc import Iterator
from itertools import pairwise

from leafwise.experiment import Experiment
from leafwise.policy.stopping import has_ended
from leafwise.reporting.money import remove_info_value
from leafwise.reporting.number_text import format_significant
from leafwise.reporting.schemas import DelaySummary, Report
from leafwise.reporting.summary_alerts import (
    describe_changes,
    describe_guardrails,
    describe_late_offers,
    find_late_primary_offers,
)
from leafwise.reporting.summary_findings import (
    describe_findings,
    describe_secondary_goals,
    get_untested_profit_reason,
    is_unprofitable,
)
from leafwise.reporting.summary_profit import (
    describe_adjusted_amounts,
    describe_incremental_profit,
    describe_total_profit,
)
from leafwise.statistics.hypothesis_tests import AGGREGATED_AMOUNTS_REASON

_MAX_LISTED_OFFER_COUNT = 5


def summarize_report(experiment: Experiment, report: Report, *, finished: bool) -> list[str]:
    """Return the sentences of `report.summary`. `finished` is that of the current policy."""
    is_ended = has_ended(finished=finished, final=report.final)
    if not report.trials:
        return ["No unit has had an offer yet. Send traffic, or give a file that has rows."]
    if report.pending and not (report.mature_trial_count or report.randomized_units):
        return [*describe_guardrails(report), *_describe_open_windows(experiment, report)]
    late_offers = find_late_primary_offers(experiment, report)
    if report.pick:
        *findings, next_step = _describe_selected_offer(experiment, report, is_ended)
    elif not report.randomized_units:
        *findings, next_step = _describe_observed_rates(report)
    else:
        findings = [
            *describe_findings(experiment, report, late_offers),
            _describe_basis(report, is_ended),
        ]
        next_step = _recommend_next_step(report, is_ended)
    return [
        *describe_guardrails(report),
        *describe_late_offers(experiment, late_offers),
        *describe_changes(report),
        *findings,
        *describe_secondary_goals(report),
        *_describe_observation_scope(experiment, report),
        *describe_total_profit(experiment, report),
        *describe_incremental_profit(experiment, report),
        *describe_adjusted_amounts(report),
        next_step,
    ]


def _describe_open_windows(experiment: Experiment, report: Report) -> Iterator[str]:
    """Describe a report that has no mature trial."""
    state = f"every unit's window of {experiment.window} is still open"
    if not report.delays:
        yield f"Nothing is known yet: {state}."
        return
    yield f"Nothing is tested yet: {state}."
    delays = sorted(report.delays, key=lambda delay: -delay.projected_profit)
    is_ranked_by_rate = all(a.projected_rate >= b.projected_rate for a, b in pairwise(delays))

    def describe_projection(delay: DelaySummary) -> str:
        interval = f"{delay.projected_low:.2%} to {delay.projected_high:.2%}"
        rate = f"{delay.projected_rate:.2%} ({interval})"
        if is_ranked_by_rate:
            return f"{delay.offer!r} {rate}"
        return f"{delay.offer!r} {format_significant(delay.projected_profit)} at a rate of {rate}"

    measure = "conversion rates" if is_ranked_by_rate else f"profits per {report.trial_noun}"
    projections = ", ".join(map(describe_projection, delays[:_MAX_LISTED_OFFER_COUNT]))
    yield (
        f"The highest projected {measure} are {projections}. These are the model's projections "
        "from the conversions so far, and not results."
    )


def _describe_observation_scope(experiment: Experiment, report: Report) -> Iterator[str]:
    """State what the tests compare, where that differs from the trials that the policy uses."""
    if not (report.has_repeat_trials and report.randomized_units):
        return
    if report.observed_per == "decision":
        yield "The tests compare decisions, and allow for units that have several."
    else:
        yield (
            f"The tests compare only each unit's first {experiment.window}. The model also learns "
            f"from the {report.trials - report.units:,} repeat trials, so it can disagree with "
            "the tests on which offer pays."
        )


def _describe_selected_offer(
    experiment: Experiment, report: Report, is_ended: bool
) -> Iterator[str]:
    selected = report.offers[experiment.get_offer_index(report.pick or "")]
    comparator = max(
        (offer for offer in report.offers if offer is not selected),
        key=lambda offer: offer.probability_best or 0,
    )
    yield (
        f"The pick{'' if is_ended else ' so far'} is {selected.name!r}. Its probability of being "
        f"best is {_format_probability(selected.probability_best)}; for {comparator.name!r} it is "
        f"{_format_probability(comparator.probability_best)}."
    )
    loss_per_thousand = format_significant(1000 * (report.expected_profit_loss or 0), 2)
    yield (
        f"By the model its profit is {format_significant(selected.mean or 0)} per "
        f"{report.trial_noun}, and committing to it is expected to lose {loss_per_thousand} "
        f"per 1,000 {report.trial_noun}s against the true best."
    )
    values = remove_info_value(experiment).conversion_values
    payoffs = set(zip(values, experiment.impression_costs, strict=True))
    is_ranked_by_rate = len(payoffs) == 1 and not experiment.uses_amounts
    effects = report.effects if is_ranked_by_rate else report.profit_effects
    win_count = sum(
        effect.offer == selected.name and effect.significant and (effect.low or 0) > 0
        for effect in effects
    )
    if not report.randomized_units:
        yield (
            "None of these units is marked as randomized. Different people may have seen each "
            "offer, so this does not show that one offer works better than another."
        )
    else:
        yield (
            f"With no model or prior, it is shown to beat {win_count} of the "
            f"{len(report.offers) - 1} others, by tests that allow for how it was chosen."
        )
    if not (is_ended and all(check.ok for check in report.checks)):
        yield _recommend_next_step(report, is_ended)
    elif (selected.mean or 0) >= 0:
        yield f"Next, serve {selected.name!r}."
    else:
        yield "Next, check the costs: no offer pays."


def _format_probability(probability: float | None) -> str:
    percent = 100 * (probability or 0)
    if percent > 99:
        return "over 99%"
    if percent < 1:
        return "under 1%"
    return f"{percent:.0f}%"


def _describe_observed_rates(report: Report) -> Iterator[str]:
    offers = [offer for offer in report.offers if offer.rate is not None]
    offers.sort(key=lambda offer: -(offer.rate or 0))
    rates = ", ".join(
        f"{offer.name} {offer.rate:.2%}" for offer in offers[:_MAX_LISTED_OFFER_COUNT]
    )
    yield f"Descriptive only: the highest conversion rates are {rates}."
    yield (
        "None of these units is marked as randomized. Different people may have seen each offer, "
        "so the rates do not show that one offer works better than another."
    )
    yield "Next, assign some units at random. If these were, say so with a `randomized` column."


def _describe_basis(report: Report, is_ended: bool) -> str:
    basis = f"This rests on {report.randomized_units:,} randomized {report.observed_per}s"
    if report.final:
        return f"{basis}, tested at the planned end and corrected for the number of comparisons."
    cause = "did not end as first planned" if is_ended else "has not ended"
    return f"{basis}. The experiment {cause}, so it is held to bounds that are valid at any time."


def _recommend_next_step(report: Report, is_ended: bool) -> str:
    if failed_checks := [check.name for check in report.checks if not check.ok]:
        return f"Next, look into the checks that failed: {', '.join(failed_checks)}."
    if not is_ended:
        return "Next, let it run. Looking early does no harm."
    if is_unprofitable(report):
        return "Next, check the offers' values and costs. As they stand, send nothing."
    if any(
        effect.significant for effect in (*report.profit_effects, *report.segment_profit_effects)
    ):
        return "Next, serve each segment its main offer."
    if get_untested_profit_reason(report) == AGGREGATED_AMOUNTS_REASON:
        return "Next, serve each segment its main offer as the best guess, or give a row per unit."
    return (
        "On profit, the comparisons are inconclusive. Next, serve each segment its main offer as "
        "the best guess, or size a larger test with `leafwise power`."
    )
