"""The values that the templates derive from an experiment's report and policy."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from leafwise.experiment.sections import DEFAULT_BATCH_SIZE
from leafwise.experiment.spec import NO_OFFER_NAME
from leafwise.files.audience_tables import write_plan
from leafwise.planning.plan import Plan, build_plan
from leafwise.policy import Policy
from leafwise.policy.guardrails import GuardrailResult
from leafwise.policy.summary import SegmentOfferSummary, SegmentSummary
from leafwise.reporting.effects import TreatmentEffect, group_effects_by_segment
from leafwise.reporting.money import has_info_value
from leafwise.reporting.schemas import Report
from leafwise_services.analysis.dashboard.charts import (
    NO_OFFER_LABEL,
    OTHER_OFFERS_LABEL,
    Axis,
    BarSegment,
    IntervalEstimate,
    Palette,
    build_stacked_bar,
    format_number,
    format_probability,
)
from leafwise_services.analysis.dashboard.delay_view import DelayView
from leafwise_services.analysis.dashboard.posterior_intervals import (
    compute_best_offer_posteriors,
    compute_profit_posteriors,
    compute_rate_posteriors,
    get_posterior_rate,
    list_observed_arms,
)

_MAX_BARS = 24


class SegmentView(NamedTuple):
    best_offer: str | None
    probability_best: float
    rate: float | None
    amount: float | None


class ProfitCurve(NamedTuple):
    name: str
    description: str
    totals: list[float]  # from 0, after each batch

    @property
    def final(self) -> float:
        return self.totals[-1]


@dataclass(frozen=True)
class ReportViewModel:
    report: Report
    policy: Policy

    @cached_property
    def palette(self) -> Palette:
        report = self.report
        served_shares = (
            np.array([segment.share for segment in report.segments])
            @ self.policy.compute_segment_probabilities()
        )
        weights = (
            [offer.probability_best or 0 for offer in report.offers]
            if report.pick
            else served_shares
        )
        return Palette(self.policy.experiment.offer_names, weights)

    @cached_property
    def suspended_offers(self) -> list[str]:
        return [offer.name for offer in self.report.offers if offer.suspended]

    def format_offer(self, name: str | None) -> str:
        """Return the label of the offer `name`, which says whether it is suspended."""
        if name is None or name == NO_OFFER_NAME:
            return NO_OFFER_LABEL
        return f"{name} (suspended)" if name in self.suspended_offers else name

    @property
    def profit_gain(self) -> float | None:
        """The total profit gain over the uniform baseline (an A/B test), if it is estimated."""
        curves = {curve.name: curve.final for curve in self.profit_curves}
        return curves["leafwise"] - curves["Scientist"] if "Scientist" in curves else None

    @property
    def is_first_window_only(self) -> bool:
        """Whether effects and benchmarks omit trials that are after a unit's first window."""
        return self.report.has_repeat_trials and self.report.observed_per == "unit"

    @property
    def has_info_value(self) -> bool:
        return has_info_value(self.policy.experiment)

    @property
    def has_default_values(self) -> bool:
        """Whether the profit counts each conversion as 1, because no offer has a value."""
        experiment = self.policy.experiment
        return not (experiment.uses_amounts or any(offer.has_value for offer in experiment.offers))

    @cached_property
    def has_fitted_amounts(self) -> bool:
        return any(arm.amount is not None for arm in self.policy.fit.arms)

    def build_segment_view(self, index: int) -> SegmentView:
        segment = self.report.segments[index]
        best = max(segment.offers, key=lambda offer: offer.probability_best or 0)
        no_offer_probability = 1 - sum(offer.probability_best or 0 for offer in segment.offers)
        if no_offer_probability > (best.probability_best or 0):
            amount = segment.no_offer.amount if segment.no_offer else None
            rate = get_posterior_rate(segment.no_offer)
            return SegmentView(None, no_offer_probability, rate, amount)
        rate = get_posterior_rate(best)
        return SegmentView(best.name, best.probability_best or 0, rate, best.amount)

    @cached_property
    def traffic_bars(self) -> list[tuple[int, list[BarSegment]]]:
        return [
            (
                batch.batch,
                self._build_bar(
                    {name: unit_count / batch.units for name, unit_count in batch.offers.items()},
                    NO_OFFER_LABEL,
                ),
            )
            for batch in self.report.batches[-_MAX_BARS:]
            if batch.units
        ]

    @cached_property
    def probability_best_bars(self) -> list[tuple[int, list[BarSegment]]]:
        return [
            (batch.batch, self._build_bar(batch.probability_best or {}, OTHER_OFFERS_LABEL))
            for batch in self.report.batches[-_MAX_BARS:]
        ]

    def _build_bar(self, shares: dict[str, float], remainder_label: str) -> list[BarSegment]:
        segments = build_stacked_bar(shares, self.palette, remainder_label)
        return [segment._replace(name=self.format_offer(segment.name)) for segment in segments]

    @cached_property
    def profit_curves(self) -> list[ProfitCurve]:
        batches, benchmarks = self.report.batches, self.report.benchmarks
        baselines = (
            ("Scientist", "a plain A/B test throughout", benchmarks.scientist),
            ("Marketer", "always serves the best offer so far", benchmarks.marketer),
            ("Oracle", "knows the best from the start", benchmarks.oracle),
        )

        def accumulate_profits(gains: dict[int, float]) -> list[float]:
            profits = (
                batch.profit - batch.observations * gains.get(batch.batch, 0.0) for batch in batches
            )
            return list(accumulate(profits, initial=0.0))

        baseline_curves = (
            ProfitCurve(name, description, accumulate_profits(benchmark.by_batch))
            for name, description, benchmark in baselines
            if benchmark.by_batch
        )
        return [
            ProfitCurve("leafwise", "the campaign as it ran", accumulate_profits({})),
            *baseline_curves,
        ]

    def build_effect_intervals(
        self, effects: Sequence[TreatmentEffect], scale: float
    ) -> list[IntervalEstimate]:
        """Convert `effects` to intervals, multiplied by `scale`.

        With a selected offer, the smallest differences come first. Otherwise, each difference is
        oriented to be positive, and the most significant come first.
        """
        sort_key = _get_difference_key if self.report.pick else _get_significance_key
        intervals = []
        for effect in sorted(effects, key=sort_key):
            if effect.difference is None:
                continue
            low, high = effect.anytime_low, effect.anytime_high
            if self.report.final:
                low, high = effect.low, effect.high
            better, worse, factor = effect.offer, effect.baseline, scale
            if effect.difference < 0 and not self.report.pick:
                better, worse, factor = worse, better, -scale
                low, high = high, low
            intervals.append(
                IntervalEstimate(
                    label=self._format_comparison(better, worse),
                    point_estimate=factor * effect.difference,
                    low=factor * low if low else low,
                    high=factor * high if high else high,
                    colour=self.palette(better),
                    annotation="clear" if effect.significant else "unclear",
                )
            )
        return intervals

    def build_guardrail_intervals(
        self, results: Sequence[GuardrailResult]
    ) -> list[IntervalEstimate]:
        """Convert the measured `results` to intervals in points, the highest lower bound first."""
        intervals = []
        for result in results:
            if result.difference is None or result.low is None or result.high is None:
                continue
            verdict = "within limit" if result.high <= result.max_increase else "unclear"
            intervals.append(
                IntervalEstimate(
                    label=self._format_comparison(result.offer, result.baseline),
                    point_estimate=100 * result.difference,
                    low=100 * result.low,
                    high=100 * result.high,
                    colour=self.palette(result.offer),
                    annotation="violated" if result.violated else verdict,
                )
            )
        return sorted(intervals, key=lambda interval: -(interval.low or 0))

    def _format_comparison(self, offer: str, baseline: str) -> str:
        return f"{self.format_offer(offer)} over {self.format_offer(baseline)}"

    @cached_property
    def delay_view(self) -> DelayView | None:
        """The delays of the offers that have trials, or None if there are none."""
        delays = self.report.delays
        return DelayView(delays, self.policy.experiment.window) if delays else None

    @property
    def projected_intervals(self) -> list[IntervalEstimate]:
        """The projected rates in percent, by descending count of pending trials."""
        delays = self.delay_view.delays if self.delay_view else []
        return [
            IntervalEstimate(
                label=self.format_offer(delay.offer),
                point_estimate=100 * delay.projected_rate,
                low=100 * delay.projected_low,
                high=100 * delay.projected_high,
                colour=self.palette(delay.offer),
                annotation=(
                    f"projected\n{format_number(100 * delay.observed_rate)} observed\n"
                    f"{delay.pending_trials:,.0f} pending"
                ),
                observed=100 * delay.observed_rate,
            )
            for delay in sorted(delays, key=lambda delay: -delay.pending_trials)
        ]

    @property
    def intervals_by_segment(self) -> list[tuple[str, list[IntervalEstimate]]]:
        """The effects on profit under `outcome: value`, and otherwise on the rate, in points."""
        report = self.report
        segment_effects, scale = report.segment_effects, 100
        if report.outcome == "value":
            segment_effects, scale = report.segment_profit_effects, 1
        groups = group_effects_by_segment(segment_effects).items()
        intervals_by_rule = (
            (rule, self.build_effect_intervals(effects, scale)) for rule, effects in groups
        )
        return [(rule, intervals) for rule, intervals in intervals_by_rule if intervals]

    @property
    def has_unequal_rewards(self) -> bool:
        experiment = self.policy.experiment
        return (
            experiment.uses_amounts
            or experiment.has_no_offer_arm
            or len({*zip(experiment.conversion_values, experiment.impression_costs, strict=True)})
            > 1
        )

    def build_posterior_intervals(self, segment: SegmentSummary) -> list[IntervalEstimate]:
        """Return intervals of profit under `best_offer` or with amounts, or else of the rate."""
        if self.report.pick:
            posteriors = compute_best_offer_posteriors(self.report)
        elif self.has_fitted_amounts:
            posteriors = compute_profit_posteriors(self.policy, segment)
        else:
            posteriors = compute_rate_posteriors(segment)
        intervals = [
            IntervalEstimate(
                label=self.format_offer(name),
                point_estimate=mean,
                low=low,
                high=high,
                colour=self.palette(name),
                annotation=""
                if name in self.suspended_offers
                else f"{format_probability(probability_best)} best",
            )
            for name, probability_best, mean, low, high in posteriors
        ]
        return sorted(intervals, key=lambda interval: -interval.point_estimate)

    @staticmethod
    def list_arms(segment: SegmentSummary) -> list[tuple[SegmentOfferSummary, float | None]]:
        """Return each arm of `segment` that has data, with its posterior mean rate."""
        return [(arm, get_posterior_rate(arm)) for arm in list_observed_arms(segment).values()]

    @staticmethod
    def build_axis(intervals: Sequence[IntervalEstimate], limit: float | None = None) -> Axis:
        return Axis.from_values(
            value
            for interval in intervals
            for value in (interval.point_estimate, interval.low, interval.high, limit)
        )

    @cached_property
    def plan(self) -> Plan:
        policy = self.policy
        return build_plan(
            policy, policy.experiment.batches.get_batch_size(policy.batch) or DEFAULT_BATCH_SIZE
        )

    @property
    def plan_data_url(self) -> str:
        """The plan's CSV as a data URL, so that a standalone page includes the file."""
        file = BytesIO()
        write_plan(self.plan, file)
        return f"data:text/csv;base64,{b64encode(file.getvalue()).decode()}"


def _get_significance_key(effect: TreatmentEffect) -> tuple[float, float]:
    return not effect.significant, effect.p_value or 1


def _get_difference_key(effect: TreatmentEffect) -> tuple[float, float]:
    return 0, effect.difference or 0
