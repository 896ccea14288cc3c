"""Terminal output for plans, mailings, reports and evaluations."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from leafwise.reporting.number_text import format_signed, format_significant
from leafwise_services.cli.output.report_sections import (
    show_changes,
    show_delays,
    show_guardrails,
    show_profit,
)
from leafwise_services.cli.output.terminal import console, show_notes, show_segments, show_table

if TYPE_CHECKING:
    from leafwise.offline.mailing import MailingResult
    from leafwise.planning.plan import Plan, PlanRow
    from leafwise.reporting.baselines import BaselineComparison, BaselineComparisons
    from leafwise.reporting.effects import SegmentEffect, TreatmentEffect
    from leafwise.reporting.off_policy import OffPolicyEvaluation
    from leafwise.reporting.schemas import OfferSummary, Report

_MAX_ROWS = 20
_MAX_SEGMENTS = 4
_ANYTIME_HEADER = ["anytime 95%", "anytime p"]


def show_plan(plan: Plan) -> None:
    def format_row(row: PlanRow) -> list[str]:
        budget = "-" if row.budget is None else f"{row.budget:,.2f}"
        return [row.rule, row.offer or "-", f"{row.share:.1%}", f"{row.units:,}", budget]

    for title, randomized in (("targeted", False), ("randomized", True)):
        rows = [row for row in plan.rows if row.randomized == randomized]
        if rows:
            header = ["audience", "offer", "share", "units", "budget"]
            show_table(f"Batch {plan.batch}: {title} ad sets", header, map(format_row, rows), 2)
    console.print("\nAd set names, which identify the rows of the next export", style="bold")
    for row in plan.rows:
        if row.offer:
            console.print(row.ad_set_name, soft_wrap=True)
    show_notes(plan.notes)


def show_mailing(mailing: MailingResult) -> None:
    counts = [*mailing.offers.items(), ("(no offer)", mailing.no_offer)]
    rows = ([name, f"{count:,}", f"{count / max(mailing.rows, 1):.1%}"] for name, count in counts)
    show_table(f"Batch {mailing.batch}", ["offer", "units", "share"], rows)
    console.print(
        f"\n{mailing.describe_profit()} "
        f"{mailing.randomized:,} units are randomized. "
        "Once the responses are in, add a column `converted` and pass the file with --history."
    )
    show_notes(mailing.notes)


def show_report(report: Report) -> None:
    show_summary(report)
    if report.pick:
        _show_offer_ranking(report.offers, report.trial_noun)
    else:
        _show_offer_totals(report)
    if report.has_repeat_trials:
        console.print(f"\n{report.units:,} units had {report.trials:,} trials.")
    show_profit(report)
    show_guardrails(report.guardrails)
    show_delays(report.delays)
    show_changes(report.changes)
    if report.randomized_units:
        _show_estimates(report)
    if report.objective == "profit":
        show_segments(report.segments)
    failed_checks = [[check.name, check.message] for check in report.checks if not check.ok]
    if failed_checks:
        show_table("Checks that failed", ["check", "finding"], failed_checks, text_column_count=2)
    show_notes(report.notes)


def show_summary(report: Report) -> None:
    console.print("\nSummary", style="bold")
    for sentence in report.summary:
        console.print(f"- {sentence}")


def show_effects(
    title: str, effects: Sequence[TreatmentEffect], final: bool, scale: float = 1
) -> None:
    """Print a table of `effects`. If there are too many, print those with the lowest p-values.

    Args:
        title: The table's title.
        effects: The effects. Nothing is printed if there are none.
        final: Whether to print fixed-horizon statistics instead of anytime-valid ones.
        scale: The multiplier for differences and bounds, such as 100 for percentage points.
    """

    def format_row(effect: TreatmentEffect) -> list[str]:
        if final:
            low, high, p_value = effect.low, effect.high, effect.p_holm
        else:
            low, high, p_value = effect.anytime_low, effect.anytime_high, effect.p_anytime_holm
        difference = format_signed(effect.difference, scale)
        interval = (
            "-"
            if effect.low is None
            else f"{format_signed(low, scale)} to {format_signed(high, scale)}"
        )
        return [effect.offer, effect.baseline, difference, interval, _format_p_value(p_value)]

    if not effects:
        return
    if len(effects) > _MAX_ROWS:
        title += f": the {_MAX_ROWS} most significant of {len(effects):,} (--json has all)"
        effects = sorted(effects, key=lambda effect: effect.p_value or 1)[:_MAX_ROWS]
    header = ["offer", "against", "difference"]
    header += ["95% interval", "p (Holm)"] if final else _ANYTIME_HEADER
    show_table(title, header, map(format_row, effects), text_column_count=2)


def show_evaluation(
    evaluation: OffPolicyEvaluation, title: str = "The rule", observed_per: str = "unit"
) -> None:
    methods = {
        "doubly robust": evaluation.doubly_robust,
        "self-normalised": evaluation.snips,
        "inverse propensity": evaluation.ips,
    }
    rows = [
        [
            name,
            format_significant(estimate.value, 4),
            "-"
            if estimate.low is None or estimate.high is None
            else f"{format_significant(estimate.low, 4)} to {format_significant(estimate.high, 4)}",
        ]
        for name, estimate in methods.items()
        if estimate
    ]
    if rows:
        title += f", on {evaluation.units:,} {observed_per}s"
        title += f" (effectively {evaluation.effective_units:,.0f})"
        show_table(title, ["estimate", f"profit per {observed_per}", "95% interval"], rows)
    if evaluation.reason:
        console.print(f"{title}: {evaluation.reason}.")


def _show_offer_totals(report: Report) -> None:
    offers = list(report.offers)
    if report.no_offer_outcomes and report.no_offer_outcomes.conversions:
        offers.append(report.no_offer_outcomes)
    header = ["offer", f"{report.trial_noun}s", "conversions", "rate"]
    if any(offer.mean_amount is not None for offer in offers):
        header.append("mean amount")
    rows = (
        [
            _format_offer_name(offer),
            f"{offer.units:,}",
            f"{offer.conversions:,.10g}",
            f"{offer.rate:.3%}" if offer.units else "-",
            "-" if offer.mean_amount is None else f"{offer.mean_amount:,.2f}",
        ][: len(header)]
        for offer in offers
    )
    show_table("Offers (descriptive)", header, rows)


def _show_offer_ranking(offers: Sequence[OfferSummary], trial_noun: str) -> None:
    title = "Offers"
    if len(offers) > _MAX_ROWS:
        title += f": the first {_MAX_ROWS} (--json has all)"
    rows = (
        [
            _format_offer_name(offer),
            f"{offer.units:,}",
            f"{offer.conversions:,.10g}",
            f"{format_significant(offer.mean or 0, 4)} ± {format_significant(offer.sd or 0, 2)}",
            f"{offer.probability_best:.1%}",
        ]
        for offer in sorted(offers, key=lambda offer: -(offer.mean or 0))[:_MAX_ROWS]
    )
    header = ["offer", f"{trial_noun}s", "conversions", f"profit per {trial_noun}", "P(best)"]
    show_table(title, header, rows)


def _show_estimates(report: Report) -> None:
    final, observed_per = report.final, report.observed_per
    show_effects("Effects on the conversion rate, in percentage points", report.effects, final, 100)
    show_effects(f"Effects on profit per {observed_per}", report.profit_effects, final)
    show_effects(f"Effects on revenue per {observed_per}", report.revenue_effects, final)
    for outcome in report.secondary:
        show_effects(
            f"Effects on {outcome.goal}, in percentage points", outcome.effects, final, 100
        )
    _show_segment_effects(report.segment_effects, final)
    _show_baseline_comparisons(report.benchmarks, final, observed_per)
    if report.policy_value.units:
        show_evaluation(report.policy_value, "The current policy", observed_per)


def _show_segment_effects(effects: Sequence[SegmentEffect], final: bool) -> None:
    """Print the effects by segment. Of many segments, print those with a significant effect."""
    from leafwise.reporting.effects import group_effects_by_segment  # slow; only reports need it

    segments = group_effects_by_segment(effects)
    shown_rules = [
        rule
        for rule, segment_effects in segments.items()
        if len(segments) <= _MAX_SEGMENTS or any(effect.significant for effect in segment_effects)
    ]
    for rule in shown_rules:
        show_effects(f"Among people with {rule}, in points", segments[rule], final, 100)
    omitted_count = len(segments) - len(shown_rules)
    if omitted_count:
        console.print(
            f"\nIn {omitted_count} of {len(segments)} segments, no difference between the offers' "
            "rates is significant (--json has all)."
        )


def _show_baseline_comparisons(
    benchmarks: BaselineComparisons, final: bool, observed_per: str
) -> None:
    def format_row(name: str, comparison: BaselineComparison) -> list[str]:
        low, high, p_value = comparison.anytime_low, comparison.anytime_high, comparison.p_anytime
        if final:
            low, high, p_value = comparison.low, comparison.high, comparison.p_value
        interval = "-" if low is None else f"{format_signed(low)} to {format_signed(high)}"
        return [name, format_signed(comparison.delta), interval, _format_p_value(p_value)]

    rows = [
        format_row("Uniform (always at random)", benchmarks.scientist),
        format_row("Greedy (always the best so far)", benchmarks.marketer),
        ["Oracle (the best from the start)", format_signed(benchmarks.oracle.delta), "-", "-"],
    ]
    rows = [cells for cells in rows if cells[1] != "-"]
    if rows:
        header = ["95% interval", "p"] if final else _ANYTIME_HEADER
        title = f"Gain in profit per {observed_per} over baselines"
        show_table(title, ["against", "gain", *header], rows)


def _format_offer_name(offer: OfferSummary) -> str:
    return f"{offer.name} (suspended)" if offer.suspended else offer.name


def _format_p_value(p_value: float | None) -> str:
    return "-" if p_value is None else f"{p_value:.2g}"
