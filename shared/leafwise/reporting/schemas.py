"""The report and its nested models."""

from typing import Literal

from pydantic import BaseModel

from leafwise.policy.guardrails import GuardrailResult
from leafwise.policy.summary import SegmentSummary
from leafwise.reporting.baselines import BaselineComparisons
from leafwise.reporting.checks import CheckResult
from leafwise.reporting.effects import SegmentEffect, TreatmentEffect
from leafwise.reporting.incremental_profit import IncrementalProfit
from leafwise.reporting.off_policy import OffPolicyEvaluation
from leafwise.reporting.totals import EventCounts, EventGroup, UnrecognizedValues


class OfferSummary(BaseModel):
    """Descriptive totals of an offer's mature trials. To compare offers, use `effects`."""

    name: str
    units: int  # trials
    conversions: int | float
    rate: float | None
    reason: str | None
    shown: int
    impressions: int
    spend: float
    value: float  # the sum of the conversions' own `value`, before the cap
    mean_amount: float | None = None  # of the converted trials that have one, after the cap
    suspended: bool = False  # by a guardrail
    mean: float | None = None  # under `objective: best_offer`, the posterior of money per trial
    sd: float | None = None
    probability_best: float | None = None


class BatchSummary(BaseModel):
    """Totals of a batch's mature trials."""

    batch: int
    units: int  # trials, including those that got no offer
    observations: int  # what a benchmark's `by_batch` is an average over
    conversions: float  # this and `profit` are over the trials that got an offer
    profit: float
    offers: dict[str, int]  # trial counts, for the offers that have trials
    probability_best: dict[str, float] | None  # after the batch; only for `best_offer`


class ValueCapSummary(BaseModel):
    """How the amounts of the mature trials that got an offer were adjusted.

    `Report.profit + removed_profit - imputed_profit` is the profit by the amounts as reported.
    Both terms are 0 under `outcome: conversion`.
    """

    cap: float | None  # on a trial's amount in the latest batch; None if there is none
    capped_trials: int
    removed_amount: float
    removed_profit: float
    imputed_conversions: float  # those with no amount
    imputed_amount: float
    imputed_profit: float


class DelaySummary(BaseModel):
    """When an offer's conversions become visible, and its projected rate and profit."""

    offer: str
    ages: list[float]  # in seconds since a trial began, up to `window`
    visible_shares: list[float]  # of the conversions, by each age
    observed_rate: float  # over the offer's shown trials, mature and pending
    projected_rate: float  # of the same trials, when all are mature
    projected_low: float  # a 95% posterior interval
    projected_high: float
    projected_profit: float  # per shown trial, in money and after its cost
    pending_trials: float


class ChangeSummary(BaseModel):
    """An offer's conversion rate has changed, relative to those of the other offers."""

    offer: str
    batch: int  # the most probable first batch after the change
    odds_ratio: float  # of the latest batch to those before the change
    probability: float


class SecondaryOutcome(BaseModel):
    goal: str
    offers: list[OfferSummary]
    effects: list[TreatmentEffect]
    revenue_effects: list[TreatmentEffect]


class Report(BaseModel):
    experiment: str
    summary: list[str]
    as_of: float | None  # the watermark, in Unix seconds; None for files
    up_to_date: bool  # includes every event that was acknowledged before the request
    final: bool  # past the planned end, so that fixed-horizon tests are valid
    batch: int
    units: int  # distinct units that have a trial, including a pending one
    trials: int  # including pending ones
    pending: int  # units that have a pending trial
    no_offer: int  # units that never got an offer
    observed_per: Literal["unit", "decision"]  # what effects and benchmarks are averages over
    randomized_units: int  # mature observations in the uniform exploration sample
    impressions: int
    spend: float
    outcome: Literal["conversion", "value"]  # whether profit uses offers' values or amounts
    profit: float  # over mature trials that got an offer; in money, like every profit here
    shown_profit: float  # the part of `profit` from trials that were shown
    incremental_profit: IncrementalProfit
    value_cap: ValueCapSummary | None  # None if no mature trial has an amount or needs one
    offers: list[OfferSummary]
    no_offer_outcomes: OfferSummary | None  # None if no mature trial got no offer
    delays: list[DelaySummary]  # empty if conversion times are unknown
    changes: list[ChangeSummary]
    batches: list[BatchSummary]
    effects: list[TreatmentEffect]
    profit_effects: list[TreatmentEffect]
    revenue_effects: list[TreatmentEffect]  # where conversions carry a `value`
    secondary: list[SecondaryOutcome]
    guardrails: list[GuardrailResult]
    segments: list[SegmentSummary]
    segment_effects: list[SegmentEffect]
    segment_profit_effects: list[SegmentEffect]
    segment_revenue_effects: list[SegmentEffect]
    benchmarks: BaselineComparisons
    policy_value: OffPolicyEvaluation
    objective: str
    pick: str | None  # the selected offer, under `objective: best_offer`
    # Per trial, of committing now to each segment's best offer.
    expected_loss: float | None  # with `info_value`, as the stopping rule uses it
    expected_profit_loss: float | None  # in money
    reason: str | None  # why `expected_loss` is None
    unread: list[UnrecognizedValues]
    checks: list[CheckResult]
    notes: list[str]
    events: EventCounts
    event_groups: list[EventGroup]

    @property
    def has_repeat_trials(self) -> bool:
        return self.trials > self.units

    @property
    def trial_noun(self) -> str:
        """The word for a trial in text, which is "unit" while each unit has one trial."""
        return "trial" if self.has_repeat_trials else "unit"

    @property
    def mature_trial_count(self) -> int:
        return sum(offer.units for offer in self.offers)
