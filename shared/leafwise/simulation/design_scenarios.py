"""Selection of the markets and designs to compare under `objective: best_offer`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from leafwise.core.errors import BadInput, format_parameter, suggest_closest_name
from leafwise.design import DESIGNS
from leafwise.experiment import Experiment
from leafwise.simulation.builtin_markets import (
    NO_AMOUNTS,
    AssumedAmounts,
    create_builtin_market,
    create_markets,
)
from leafwise.simulation.campaign import ProgressCallback, start_run_counter
from leafwise.simulation.design_comparison import (
    DesignComparison,
    DesignSimulator,
    GumbelSimulator,
    MarketSimulator,
    compare_designs,
)
from leafwise.simulation.market import DEFAULT_BATCH_COUNT, Market, resize_market
from leafwise.simulation.method_comparison import POLICY_FACTORIES

_GUMBEL_SIMULATORS = {"gumbel-10": GumbelSimulator(10), "gumbel-100": GumbelSimulator(100)}


class DesignComparisons(BaseModel):
    markets: list[DesignComparison]


class DesignScenario(NamedTuple):
    """A named environment and the batch schedule to compare designs on."""

    name: str
    simulator: DesignSimulator
    batch_sizes: list[int]
    default_run_count: int


def should_compare_designs(
    objective: str | None,
    experiment: Experiment | None,
    market_names: Sequence[str],
    method_names: Sequence[str],
) -> bool:
    """Return whether the simulation's objective is `best_offer`.

    Args:
        objective: The requested objective. None infers it from the other arguments.
        experiment: The spec to simulate, if any.
        market_names: The requested markets. A Gumbel benchmark implies `best_offer`.
        method_names: The requested methods. One that is only a design implies `best_offer`.
    """
    if experiment and experiment.is_best_offer:
        if objective == "profit":
            raise BadInput(
                f"{format_parameter('objective')}: the spec has `objective: best_offer`; "
                "omit this argument"
            )
        return True
    if objective:
        return objective == "best_offer"
    if any(name in _GUMBEL_SIMULATORS for name in market_names):
        return True
    return any(name in DESIGNS and name not in POLICY_FACTORIES for name in method_names)


def create_scenarios(
    experiment: Experiment | None,
    rates: Sequence[float] | Path | None,
    market_names: Sequence[str],
    batch_size: int | None,
    batch_count: int | None,
    amounts: AssumedAmounts = NO_AMOUNTS,
) -> list[DesignScenario]:
    """Return a scenario per market; by default, the Gumbel benchmarks.

    The arguments are those of `create_markets` and `resize_market`.
    """
    if experiment or rates or amounts != NO_AMOUNTS:
        markets = create_markets(experiment, rates, market_names, amounts, is_best_offer=True)
        return [_create_market_scenario(market, batch_size, batch_count) for market in markets]
    scenarios = []
    for name in market_names or _GUMBEL_SIMULATORS:
        if name in _GUMBEL_SIMULATORS:
            scenarios.append(_create_gumbel_scenario(name, batch_size, batch_count))
        else:
            market = create_builtin_market(name, extra_suggestions=_GUMBEL_SIMULATORS)
            scenarios.append(_create_market_scenario(market, batch_size, batch_count))
    return scenarios


def _create_gumbel_scenario(
    name: str, batch_size: int | None, batch_count: int | None
) -> DesignScenario:
    batch_size = batch_size or 100
    batch_count = batch_count or DEFAULT_BATCH_COUNT
    if batch_size > 100_000 or batch_count > 200:
        raise BadInput(
            f"{name} simulates each unit, so it takes at most 200 batches of 100,000, "
            f"not {batch_count:,} of {batch_size:,}"
        )
    sizes = [batch_size] * batch_count
    return DesignScenario(name, _GUMBEL_SIMULATORS[name], sizes, default_run_count=500)


def _create_market_scenario(
    market: Market, batch_size: int | None, batch_count: int | None
) -> DesignScenario:
    market = resize_market(market, batch_size, batch_count)
    experiment = market.experiment.to_best_offer()
    simulator = MarketSimulator(replace(market, experiment=experiment))
    sizes = experiment.batches.list_batch_sizes()
    return DesignScenario(experiment.name, simulator, sizes, default_run_count=200)


def simulate_designs(
    scenarios: Sequence[DesignScenario],
    design_names: Sequence[str],
    run_count: int | None,
    seed: int,
    on_progress: ProgressCallback,
) -> DesignComparisons:
    """Compare designs in each of `scenarios`.

    Args:
        scenarios: The result of `create_scenarios`.
        design_names: The designs to compare. Empty selects all.
        run_count: The number of runs per design. None uses each scenario's default.
        seed: Seeds each run, together with its index.
        on_progress: Called at the start and after each run.
    """
    designs = list(dict.fromkeys(design_names or DESIGNS))
    for design in designs:
        if design not in DESIGNS:
            suggestion = suggest_closest_name(design, DESIGNS)
            raise BadInput(f"`objective: best_offer` has no method {design!r}; {suggestion}")
    runs_per_design = sum(run_count or scenario.default_run_count for scenario in scenarios)
    count_run = start_run_counter(on_progress, len(designs) * runs_per_design)
    return DesignComparisons(
        markets=[
            compare_designs(
                name, simulator, designs, sizes, run_count or default_run_count, seed, count_run
            )
            for name, simulator, sizes, default_run_count in scenarios
        ]
    )
