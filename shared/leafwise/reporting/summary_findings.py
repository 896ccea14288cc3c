"""The summary's sentences on differences between offers."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain

from leafwise.core.fields import normalize_name
from leafwise.experiment import Experiment
from leafwise.experiment.spec import NO_OFFER_NAME
from leafwise.reporting.effects import SegmentEffect, TreatmentEffect, group_effects_by_segment
from leafwise.reporting.number_text import format_significant
from leafwise.reporting.outcome_table import OutcomeMetric
from leafwise.reporting.schemas import Report

_MAX_FINDING_COUNT = 3  # overall, and again within segments
_EFFECT_TEMPLATES = {
    "rate": "converts {difference} points more",
    "profit": "earns {difference} more profit per {observed_per}",
    "revenue": "brings in {difference} more revenue per {observed_per}",
}
_SECONDARY_TEMPLATE = "has a rate of {goal!r} that is {difference} points higher"


def describe_findings(
    experiment: Experiment, report: Report, late_offers: Container[str]
) -> Iterator[str]:
    def describe_largest(
        effects: list[TreatmentEffect], outcome: OutcomeMetric, count: int = 1
    ) -> Iterator[str]:
        for effect in _rank_significant_effects(effects)[:count]:
            yield _format_sentence(_describe_effect(report, late_offers, effect, outcome))

    scope = "in the planned contrasts" if experiment.contrasts else "overall"
    if experiment.uses_amounts and report.effects:  # the rate alone does not rank the offers
        if reason := get_untested_profit_reason(report):
            yield f"The offers' profits are not tested: {reason}."
        else:
            findings = list(describe_largest(report.profit_effects, "profit", _MAX_FINDING_COUNT))
            yield from findings or [f"No offer is shown to earn more than another {scope}."]
    if not report.effects:
        yield "There is one offer, so there is none to compare it with."
    elif not any(effect.significant for effect in report.effects):
        bound = _describe_max_difference(report)
        yield f"No offer is shown to convert better than another {scope}.{bound}"
    if experiment.uses_amounts:
        yield from describe_largest(report.effects, "rate")
    else:
        yield from describe_largest(report.effects, "rate", _MAX_FINDING_COUNT)
        unit_costs = {round(offer.spend / offer.units, 9) for offer in report.offers if offer.units}
        values = {offer.get_conversion_value(ignore_info_value=True) for offer in experiment.offers}
        if len(values) > 1 or len(unit_costs) > 1 or experiment.has_no_offer_arm:
            yield from describe_largest(report.profit_effects, "profit")
        yield from describe_largest(report.revenue_effects, "revenue")
    if is_unprofitable(report) and experiment.has_no_offer_arm:
        yield "By the model, giving no offer earns more than every offer, in every segment."
    elif is_unprofitable(report):
        yield "By the model, no offer pays for its impressions in any segment."
    yield from _describe_segment_findings(report, late_offers)
    uniform = report.benchmarks.scientist
    if uniform.significant and uniform.delta:
        direction = "more" if uniform.delta > 0 else "less"
        amount = format_significant(abs(uniform.delta))
        yield (
            f"Adapting earned {amount} {direction} per {report.observed_per} than a plain A/B test."
        )


def _describe_segment_findings(report: Report, late_offers: Container[str]) -> Iterator[str]:
    """Describe the largest significant effect in each of a few segments."""
    outcome: OutcomeMetric = "profit" if report.outcome == "value" else "rate"
    effects = report.segment_profit_effects if outcome == "profit" else report.segment_effects
    largest_by_rule: dict[str, SegmentEffect] = {}
    for effect in _rank_significant_effects(
        chain.from_iterable(group_effects_by_segment(effects).values())
    ):
        largest_by_rule.setdefault(effect.rule, effect)
    for rule, effect in list(largest_by_rule.items())[:_MAX_FINDING_COUNT]:
        yield f"Among people with {rule}, {_describe_effect(report, late_offers, effect, outcome)}."


def describe_secondary_goals(report: Report) -> Iterator[str]:
    """Describe each goal's largest significant difference, unless a guardrail has described it."""
    violations = {
        (normalize_name(result.goal), result.offer)
        for result in report.guardrails
        if result.violated
    }
    inconclusive_goals = []
    for outcome in report.secondary:
        effects = _rank_significant_effects(outcome.effects)
        goal = normalize_name(outcome.goal)
        if not effects and all(goal != violated_goal for violated_goal, _ in violations):
            inconclusive_goals.append(repr(outcome.goal))
        effects = [
            effect for effect in effects if (goal, _order_offers(effect)[0]) not in violations
        ]
        if effects:
            yield _format_sentence(_describe_effect(report, (), effects[0], "rate", outcome.goal))
    if inconclusive_goals:
        yield f"No difference between offers is shown in {', '.join(inconclusive_goals)}."


def _describe_max_difference(report: Report) -> str:
    """Return a sentence on the largest rate difference within the intervals, or an empty string."""
    bounds = [
        abs(bound)
        for effect in report.effects
        for bound in _get_interval(effect, report.final)
        if bound is not None
    ]
    if not bounds:
        return ""
    return f" A difference of up to {format_significant(100 * max(bounds), 2)} points is possible."


def get_untested_profit_reason(report: Report) -> str | None:
    """Return why no pair of offers has a test of profit, or None if some pair has one."""
    effects = report.profit_effects
    is_untested = effects and all(effect.p_value is None for effect in effects)
    return effects[0].reason if is_untested else None


def is_unprofitable(report: Report) -> bool:
    """Return whether, in every segment, each offer is less probable than assigning none."""
    return all(
        segment.no_offer_probability > max(offer.probability for offer in segment.offers) + 1e-9
        for segment in report.segments
    )


def _rank_significant_effects[Effect: TreatmentEffect](effects: Iterable[Effect]) -> list[Effect]:
    """Return the significant `effects`, by descending magnitude."""
    significant_effects = [effect for effect in effects if effect.significant]
    return sorted(significant_effects, key=lambda effect: -abs(effect.difference or 0))


def _get_interval(effect: TreatmentEffect, final: bool) -> tuple[float | None, float | None]:
    return (effect.low, effect.high) if final else (effect.anytime_low, effect.anytime_high)


def _describe_effect(
    report: Report,
    late_offers: Container[str],
    effect: TreatmentEffect,
    outcome: OutcomeMetric = "rate",
    secondary_goal: str | None = None,
) -> str:
    """Describe `effect` with the offer that has the higher mean as the subject."""
    scale = 100 if outcome == "rate" else 1
    low, high = _get_interval(effect, report.final)
    if (effect.difference or 0) <= 0:
        low, high = high, low
        scale = -scale
    difference, low_text, high_text = (
        format_significant(scale * (value or 0)) for value in (effect.difference, low, high)
    )
    template = _EFFECT_TEMPLATES[outcome] if secondary_goal is None else _SECONDARY_TEMPLATE
    claim = template.format(
        difference=difference, observed_per=report.observed_per, goal=secondary_goal
    )
    higher, lower = _order_offers(effect)
    caveat = f", without the late conversions of {lower!r}" if lower in late_offers else ""
    return (
        f"{_format_offer(higher)} {claim} than {_format_offer(lower)} "
        f"(95% interval {low_text} to {high_text}){caveat}"
    )


def _order_offers(effect: TreatmentEffect) -> tuple[str, str]:
    """Return the names of the offers with the higher and the lower mean."""
    if (effect.difference or 0) > 0:
        return effect.offer, effect.baseline
    return effect.baseline, effect.offer


def _format_offer(name: str) -> str:
    return "giving no offer" if name == NO_OFFER_NAME else repr(name)


def _format_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
