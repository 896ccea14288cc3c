"""The summary's sentences that call for attention: harm, late conversions and changes."""

from collections.abc import Iterator

from leafwise.core.fields import normalize_name
from leafwise.experiment import Experiment
from leafwise.reporting.lost_events import find_late_offers, format_late_offers
from leafwise.reporting.number_text import format_significant
from leafwise.reporting.schemas import Report

_MAX_ALERT_COUNT = 3  # of each kind


def describe_guardrails(report: Report) -> Iterator[str]:
    """Describe each violation, and name every other offer that is suspended or in violation."""
    suspended = [offer.name for offer in report.offers if offer.suspended]
    violations = [result for result in report.guardrails if result.violated]
    described = violations[:_MAX_ALERT_COUNT]
    for result in described:
        difference, low, limit = (
            format_significant(100 * (value or 0))
            for value in (result.difference, result.low, result.max_increase)
        )
        state = "is suspended" if result.offer in suspended else "violates a guardrail"
        yield (
            f"{result.offer!r} {state}: its rate of {result.goal!r} is {difference} points above "
            f"that of {result.baseline!r} (at least {low}), and the guardrail allows {limit}."
        )
    described_names = {result.offer for result in described}
    unsuspended = [result.offer for result in violations if result.offer not in suspended]
    for state, names in (("Suspended", suspended), ("In violation of a guardrail", unsuspended)):
        if remaining := [
            repr(name) for name in dict.fromkeys(names) if name not in described_names
        ]:
            yield f"{state}: {', '.join(remaining)}."


def describe_changes(report: Report) -> Iterator[str]:
    changes = sorted(report.changes, key=lambda change: -change.probability)
    for change in changes[:_MAX_ALERT_COUNT]:
        yield (
            f"{change.offer!r} has changed: since about batch {change.batch}, its odds of "
            f"converting have {'risen' if change.odds_ratio > 1 else 'fallen'} to "
            f"{format_significant(change.odds_ratio, 2)} times what they were, relative to the "
            "other offers. The tests average over all batches."
        )


def find_late_primary_offers(experiment: Experiment, report: Report) -> dict[str, float]:
    """Return the late share of each offer that fails `lost_events` on the primary goal."""
    goal = normalize_name(experiment.goal)
    return find_late_offers(
        [
            group
            for group in report.event_groups
            if group.type == "conversion" and normalize_name(group.goal or "") == goal
        ]
    )


def describe_late_offers(experiment: Experiment, late_offers: dict[str, float]) -> Iterator[str]:
    if late_offers:
        yield (
            f"Many conversions are late: {format_late_offers(late_offers)}. They came after the "
            f"window of {experiment.window} and are not counted, so the results below may favor "
            "the wrong offer. Lengthen `window` before you choose one."
        )
