"""The purchase plan of a batch, with a row per ad set."""

from collections.abc import Iterator, Sequence
from numbers import Integral

import numpy as np
from pydantic import BaseModel

from leafwise.core.errors import BadInput
from leafwise.planning.ad_set_names import AdSet
from leafwise.planning.apportionment import AudienceAllocation, allocate_units
from leafwise.planning.audiences import Population, build_targeting_conditions
from leafwise.policy.policy import Policy
from leafwise.segmentation.rewards import get_trial_costs

_DEFAULT_MIN_UNITS = 1_000  # per targeted ad set; at most 1% of the batch


class PlanRow(BaseModel):
    rule: str
    audience: dict[str, list[str]]  # `rule`, as the levels to target
    offer: str | None
    randomized: bool
    share: float
    units: int
    budget: float | None  # the expected cost of one trial for each of `units`
    reason: str | None  # why `budget` is None
    ad_set_name: str


class Plan(BaseModel):
    """The ad sets to buy. A row whose `offer` is None counts the units not to buy."""

    batch: int
    rows: list[PlanRow]
    notes: list[str]


def build_plan(
    policy: Policy, size: int, population: Population | None = None, min_units: int | None = None
) -> Plan:
    """Return the purchase plan of one batch.

    Args:
        policy: The policy of the batch.
        size: The number of units in the batch.
        population: Limits the size of each audience. None means no limit.
        min_units: The minimum size of a targeted ad set. The default depends on `size`.

    Raises:
        BadInput: `size` is out of range or exceeds the population.
    """
    if not isinstance(size, Integral) or not 1 <= size <= 10**12:
        raise BadInput(f"size: must be an integer from 1 to 10^12, not {size!r}")
    if population and size > population.total_size:
        raise BadInput(
            f"size: {size:,} is more than the population of {population.total_size:,.0f}; "
            "plan a smaller batch"
        )
    # Fixed shares may be small on purpose, so their minimum row size is lower.
    divisor = 100
    if policy.strategy.has_fixed_shares:
        divisor = max(divisor, 4 * len(policy.experiment.offers))
    min_units = min_units or max(min(_DEFAULT_MIN_UNITS, size // divisor), 1)
    allocations = allocate_units(policy, size, population, min_units)
    rows = list(_generate_rows(policy, allocations, size))
    return Plan(batch=policy.batch, rows=rows, notes=list(_generate_notes(policy, rows, min_units)))


def _generate_rows(
    policy: Policy, allocations: Sequence[AudienceAllocation], size: int
) -> Iterator[PlanRow]:
    experiment = policy.experiment
    costs = get_trial_costs(experiment, policy.fit)
    mean_costs = np.array([segment.share for segment in policy.fit.segments]) @ costs
    for audience, offer, randomized, unit_count in allocations:
        if audience:
            rule = audience.rule
            levels = build_targeting_conditions(audience.region, experiment.covariates)
            offer_name = experiment.offers[offer].name
            ad_set_name = AdSet(policy.batch, randomized, offer_name, levels).format_name()
            offer_costs = mean_costs if audience.segment is None else costs[audience.segment]
            unit_cost = offer_costs[offer]
        else:
            rule = "nobody"
            levels = {}
            offer_name = None
            ad_set_name = "(do not buy)"
            unit_cost = 0.0
        yield PlanRow(
            rule=rule,
            audience=levels,
            offer=offer_name,
            randomized=randomized,
            share=unit_count / size,
            units=unit_count,
            budget=round(unit_count * unit_cost, 2) if costs.any() else None,
            reason=None if costs.any() else "neither the spec's `cost` nor any spend is given",
            ad_set_name=ad_set_name,
        )


def _generate_notes(policy: Policy, rows: Sequence[PlanRow], min_units: int) -> Iterator[str]:
    if policy.finished:
        yield "The experiment has ended, so this plan buys only the best estimated offers."
    for row in rows:
        if row.offer is None:
            yield (
                f"{row.units:,} units are better left unbought: given the offers' values and share "
                "limits, no remaining audience is likely to earn the cost of an impression."
            )
    small_row_count = sum(row.randomized and row.units < min_units for row in rows)
    if small_row_count:
        yield (
            f"{small_row_count} randomized ad sets have under {min_units:,} units. The tests need "
            "them all; a larger batch or `gamma` makes them easier to buy."
        )
    if policy.fit.caveat:
        yield policy.fit.caveat
