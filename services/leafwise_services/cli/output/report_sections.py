"""Terminal output for a report's profit, guardrails, delays and changes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from leafwise.reporting.number_text import format_signed, format_significant
from leafwise_services.cli.output.terminal import console, show_table

if TYPE_CHECKING:
    from leafwise.policy.guardrails import GuardrailResult
    from leafwise.reporting.schemas import ChangeSummary, DelaySummary, Report


def show_profit(report: Report) -> None:
    """Print the total profit, the adjustments to amounts, and the incremental profit."""
    if not report.mature_trial_count:
        return
    basis = "margin × amount" if report.outcome == "value" else "the offer's value"
    rows = [["Total", f"{report.profit:,.2f}"]]
    incremental, cap = report.incremental_profit, report.value_cap
    if incremental.estimate is not None:
        rows.append(
            [f"Incremental, against {incremental.baseline}", f"{incremental.estimate:+,.2f}"]
        )
    if incremental.low is not None and incremental.high is not None:
        label = "  95% interval" if report.final else "  anytime 95%"
        rows.append([label, f"{incremental.low:+,.2f} to {incremental.high:+,.2f}"])
    if cap and cap.imputed_conversions:
        label = f"Imputed for {cap.imputed_conversions:,.10g} conversions with no amount"
        rows.append([label, f"{cap.imputed_profit:,.2f}"])
    show_table(f"Profit, where a conversion earns {basis}", ["", "money"], rows)
    if incremental.reason:
        console.print(f"Incremental profit against {incremental.baseline}: {incremental.reason}.")
    if cap and cap.cap is not None:
        console.print(
            f"A trial's amount is capped at {cap.cap:,.2f}. Capped trials: {cap.capped_trials:,}. "
            f"Amount removed: {cap.removed_amount:,.2f}. Profit removed: {cap.removed_profit:,.2f}."
        )


def show_guardrails(results: Sequence[GuardrailResult]) -> None:
    def format_row(result: GuardrailResult) -> list[str]:
        difference, low, high = (
            format_signed(value, 100) for value in (result.difference, result.low, result.high)
        )
        state = "violated" if result.violated else "no data" if result.reason else "not violated"
        interval = "-" if result.low is None else f"{low} to {high}"
        limit = format_signed(result.max_increase, 100)
        return [result.goal, result.offer, result.baseline, difference, interval, limit, state]

    if results:
        header = ["goal", "offer", "against", "difference", "anytime 95%", "limit", "state"]
        show_table("Guardrails, in percentage points", header, map(format_row, results), 3)


def show_delays(delays: Sequence[DelaySummary]) -> None:
    """Print the projected rates and profits, unless no trial is pending."""
    rows = (
        [
            delay.offer,
            f"{delay.pending_trials:,.0f}",
            f"{delay.observed_rate:.3%}",
            f"{delay.projected_rate:.3%}",
            f"{delay.projected_low:.3%} to {delay.projected_high:.3%}",
            f"{delay.projected_profit:,.4g}",
        ]
        for delay in delays
    )
    if any(delay.pending_trials for delay in delays):
        header = ["offer", "pending", "rate so far", "projected rate", "95% interval", "profit"]
        show_table("Projections per trial (not tested)", header, rows)


def show_changes(changes: Sequence[ChangeSummary]) -> None:
    rows = (
        [
            change.offer,
            str(change.batch),
            format_significant(change.odds_ratio, 2),
            f"{change.probability:.0%}",
        ]
        for change in changes
    )
    if changes:
        show_table(
            "Offers that have changed", ["offer", "since batch", "odds ratio", "probability"], rows
        )
