"""Assembly of the report, for the analysis service, `leafwise analyze` and `leafwise.analyze`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from leafwise.data.amounts import cap_amounts
from leafwise.data.counts import Counts
from leafwise.policy import Policy
from leafwise.policy.guardrails import evaluate_guardrails
from leafwise.policy.summary import summarize_segments
from leafwise.reporting.batches import summarize_batches
from leafwise.reporting.checks import (
    CheckResult,
    check_conflicting_assignments,
    check_exposure_rates,
    check_stale_policy,
    check_unknown_values,
)
from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.effects import TreatmentEffect
from leafwise.reporting.incremental_profit import estimate_incremental_profit
from leafwise.reporting.lost_events import check_lost_events
from leafwise.reporting.objectives import (
    ObjectiveAnalysis,
    compute_expected_profit_loss,
    create_analysis,
)
from leafwise.reporting.offers import (
    add_ranking,
    summarize_changes,
    summarize_offers,
)
from leafwise.reporting.schemas import DelaySummary, Report, SecondaryOutcome
from leafwise.reporting.summary_text import summarize_report
from leafwise.reporting.totals import EventCounts, EventGroup, ExperimentTotals
from leafwise.reporting.value_cap import summarize_value_cap

_REPEAT_VIEWS_NOTE = (
    "These rows count impressions and not people, at {0:.3g} views a person. Tests and intervals "
    "allow for the repeat views, by taking {0:.3g} impressions as one observation."
)


@dataclass(frozen=True)
class LiveStatus:
    """The report's inputs that exist only in a running system."""

    as_of: float  # the watermark, in Unix seconds
    events: list[EventGroup]
    is_overdue: bool  # the current batch is overdue for closing


def build_report(
    dataset: AnalysisDataset,
    policy: Policy,
    totals: ExperimentTotals,
    secondary_counts: Mapping[str, Counts],
    *,
    final: bool,
    live_status: LiveStatus | None = None,
    delays: Sequence[DelaySummary] = (),
    notes: Sequence[str] = (),
) -> Report:
    """Compute the report of an experiment.

    Args:
        dataset: The mature trials and observations, with the conversions of the primary goal.
        policy: The current policy.
        totals: The totals over all units, including pending ones.
        secondary_counts: The mature trials and observations of each secondary goal, by goal.
        final: If True, significance uses fixed-horizon p-values, and otherwise anytime-valid ones.
        live_status: The state of the running system, or None for files.
        delays: The result of `summarize_delays`.
        notes: Messages to include in the report's `notes`.
    """
    experiment, observations = dataset.experiment, dataset.observations
    analysis = create_analysis(dataset, policy, final=final)
    checks = analysis.run_checks()
    if live_status:
        checks += [
            check_exposure_rates(dataset),
            check_conflicting_assignments(totals),
            check_unknown_values(totals),
        ]
        checks += _run_live_checks(live_status)
    ranking = analysis.ranking
    *offers, no_offer = summarize_offers(experiment, dataset.raw_counts, dataset.capped_counts)
    if ranking:
        add_ranking(offers, ranking)
    has_revenue = observations.value_squared.any()
    profits = dataset.compute_profits(dataset.offered_trials).total
    event_groups = live_status.events if live_status else []
    report = Report(
        experiment=experiment.name,
        summary=[],
        as_of=live_status.as_of if live_status else None,
        up_to_date=True,
        final=final,
        batch=policy.batch,
        units=totals.unit_count,
        trials=totals.trial_count,
        pending=totals.pending_count,
        no_offer=totals.no_offer_count,
        observed_per="decision" if _is_observed_per_decision(dataset) else "unit",
        randomized_units=_count_randomized_units(dataset, analysis),
        impressions=totals.impression_count,
        spend=totals.spend,
        outcome="value" if experiment.uses_amounts else "conversion",
        profit=round(float(profits.sum()), 6),
        shown_profit=round(float(profits[dataset.offered_trials.shown].sum()), 6),
        incremental_profit=estimate_incremental_profit(dataset, final=final),
        value_cap=summarize_value_cap(dataset),
        offers=offers,
        no_offer_outcomes=no_offer if no_offer.units else None,
        delays=list(delays),
        changes=summarize_changes(policy),
        batches=summarize_batches(dataset, ranking),
        effects=analysis.estimate_effects(observations, "rate"),
        profit_effects=analysis.estimate_effects(observations, "profit"),
        revenue_effects=_estimate_revenue_effects(analysis, observations),
        secondary=[
            _summarize_secondary_goal(dataset, analysis, goal, counts)
            for goal, counts in secondary_counts.items()
        ],
        guardrails=evaluate_guardrails(experiment, secondary_counts),
        segments=summarize_segments(policy, analysis.probability_best),
        segment_effects=analysis.estimate_segment_effects("rate"),
        segment_profit_effects=analysis.estimate_segment_effects("profit"),
        segment_revenue_effects=analysis.estimate_segment_effects("revenue") if has_revenue else [],
        benchmarks=analysis.compare_baselines(),
        policy_value=analysis.estimate_policy_value(),
        objective=experiment.objective,
        pick=experiment.offers[ranking.selected_offer].name if ranking else None,
        expected_loss=analysis.expected_loss,
        expected_profit_loss=compute_expected_profit_loss(dataset, analysis),
        reason="no exposed unit's window has closed yet"
        if analysis.expected_loss is None
        else None,
        unread=totals.unrecognized_values,
        checks=checks,
        notes=[*notes, *_list_notes(dataset, analysis)],
        events=EventCounts.from_groups(event_groups),
        event_groups=event_groups,
    )
    report.summary = summarize_report(experiment, report, finished=policy.finished)
    return report


def update_live_fields(report: Report, policy: Policy, live_status: LiveStatus) -> Report:
    """Return a copy of `report` with another `live_status`. `policy` is the report's policy."""
    replacements = {check.name: check for check in _run_live_checks(live_status)}
    checks = [replacements.get(check.name, check) for check in report.checks]
    updated = report.model_copy(
        update={
            "as_of": live_status.as_of,
            "events": EventCounts.from_groups(live_status.events),
            "event_groups": live_status.events,
            "checks": checks,
        }
    )
    updated.summary = summarize_report(policy.experiment, updated, finished=policy.finished)
    return updated


def _run_live_checks(live_status: LiveStatus) -> list[CheckResult]:
    return [check_lost_events(live_status.events), check_stale_policy(live_status.is_overdue)]


def _is_observed_per_decision(dataset: AnalysisDataset) -> bool:
    """Return whether a unit can have several observations, as it does over a mailing's rounds."""
    counts = dataset.raw_observations
    has_repeats = counts.cluster is not None and counts.is_repeat.any()
    return bool(has_repeats or not dataset.experiment.assignment_ttl_seconds)


def _count_randomized_units(dataset: AnalysisDataset, analysis: ObjectiveAnalysis) -> int:
    counts = dataset.raw_observations
    is_arm = counts.offer != dataset.experiment.no_offer_index
    if dataset.experiment.has_no_offer_arm:
        is_arm |= ~np.isnan(counts.probability)
    return round(float(counts.units @ (is_arm & analysis.get_randomized_mask(counts))))


def _list_notes(dataset: AnalysisDataset, analysis: ObjectiveAnalysis) -> list[str]:
    counts = dataset.raw_observations
    has_offer = counts.offer != dataset.experiment.no_offer_index
    view_frequency = counts.units @ has_offer / max(counts.unique_users @ has_offer, 1e-9)
    notes = [_REPEAT_VIEWS_NOTE.format(view_frequency)] if view_frequency > 1.005 else []
    return [*notes, analysis.fit.caveat] if analysis.fit.caveat else notes


def _summarize_secondary_goal(
    dataset: AnalysisDataset, analysis: ObjectiveAnalysis, goal: str, counts: Counts
) -> SecondaryOutcome:
    capped_counts = cap_amounts(dataset.experiment, counts)
    observations = dataset.deflate_observations(capped_counts)
    return SecondaryOutcome(
        goal=goal,
        offers=summarize_offers(dataset.experiment, counts, capped_counts)[:-1],
        effects=analysis.estimate_effects(observations, "rate"),
        revenue_effects=_estimate_revenue_effects(analysis, observations),
    )


def _estimate_revenue_effects(analysis: ObjectiveAnalysis, counts: Counts) -> list[TreatmentEffect]:
    return analysis.estimate_effects(counts, "revenue") if counts.value_squared.any() else []
