"""Totals of units and events that a report shows beside the mature counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from leafwise.data.counts import Counts
from leafwise.experiment import Experiment

EventType = Literal["conversion", "impression", "refund"]


class WindowCoverage(BaseModel):
    """An offer's randomized units, and how many first converted within and after their window."""

    units: int
    converted: int
    converted_later: int  # late, or credited to a repeat trial; the tests do not see them


class EventGroup(BaseModel):
    """The deliveries of an experiment's tracking events that have one type, goal and offer."""

    type: EventType
    goal: str | None  # None for impressions, and for a goal that the experiment does not have
    offer: str | None  # of a conversion's trial or, if it is late, of its unit's last decision
    accepted: int = 0
    duplicate: int = 0
    late: int = 0
    unmatched: int = 0
    rejected: int = 0
    late_repeats: int = 0  # the part of `late` from units that have an accepted conversion
    coverage: WindowCoverage | None = None  # for the primary goal, if any unit converted later
    elsewhere: int = 0  # other experiments' events with this goal or, without one, any other


class EventCounts(BaseModel):
    """The deliveries of an experiment's tracking events. `received` is the sum of the others."""

    received: int = 0
    accepted: int = 0
    duplicate: int = 0
    late: int = 0
    unmatched: int = 0
    rejected: int = 0

    @classmethod
    def from_groups(cls, groups: Sequence[EventGroup]) -> Self:
        statuses = [name for name in cls.model_fields if name != "received"]
        sums = {status: sum(getattr(group, status) for group in groups) for status in statuses}
        return cls(received=sum(sums.values()), **sums)


class UnrecognizedValues(BaseModel):
    """The units that were routed as missing on one covariate."""

    covariate: str
    missing: int
    unknown: int
    examples: list[str]  # the most frequent unknown values


@dataclass(frozen=True)
class ExperimentTotals:
    """Totals over all units, including pending ones."""

    unit_count: int  # distinct units that have a trial
    trial_count: int
    pending_count: int  # units that have a pending trial
    no_offer_count: int
    conflicting_assignment_count: int
    impression_count: int
    spend: float
    unrecognized_values: list[UnrecognizedValues]

    @classmethod
    def from_counts(cls, experiment: Experiment, counts: Counts) -> Self:
        """Total the `counts` of a file. All its units are mature; its notes list unknown values."""
        has_offer = counts.offer != experiment.no_offer_index
        is_offered_trial = counts.is_trial & has_offer
        served_units = np.where(is_offered_trial & ~counts.is_repeat, counts.units, 0.0)
        # A no-offer row that is not an observation is of a unit that already had an offer.
        is_unserved_unit = ~has_offer & counts.is_observation
        missing_counts = (served_units @ np.isnan(counts.covariates)).tolist()
        return cls(
            unit_count=round(served_units.sum()),
            trial_count=round(counts.units @ is_offered_trial),
            pending_count=0,
            no_offer_count=round(counts.units @ is_unserved_unit),
            conflicting_assignment_count=0,
            impression_count=round(counts.impressions @ is_offered_trial),
            spend=round(float(counts.spend[counts.is_trial].sum()), 9),
            unrecognized_values=[
                UnrecognizedValues(covariate=covariate.name, missing=count, unknown=0, examples=[])
                for covariate, count in zip(experiment.covariates, missing_counts, strict=True)
                if count
            ],
        )
