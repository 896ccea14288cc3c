"""Simple regret of each best-offer design, over simulated campaigns of several horizons."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import pi, sqrt
from typing import NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.design import Beliefs, Network, Record, Situation, shares
from leafwise.experiment import BatchSchedule
from leafwise.models import fit_model
from leafwise.policy.design_shares import compute_next_shares
from leafwise.segmentation.segments import Segmentation
from leafwise.simulation.amount_sampling import sample_amount_counts
from leafwise.simulation.campaign import run_campaign
from leafwise.simulation.market import Market
from leafwise.simulation.method_comparison import MeanWithInterval


class DesignSimulator(Protocol):
    """An environment in which a design can be run."""

    def simulate_regret(self, design: str, sizes: Sequence[int], rng: np.random.Generator) -> float:
        """Run one campaign, and return the best offer's mean minus the selected offer's.

        Args:
            design: A key of `DESIGNS`.
            sizes: The number of units in each batch.
            rng: The source of all randomness.
        """


@dataclass(frozen=True)
class MarketSimulator:
    """Runs a design as the services do: a uniform batch 0, and an intercept per batch."""

    market: Market

    def simulate_regret(self, design: str, sizes: Sequence[int], rng: np.random.Generator) -> float:
        market = self.market
        batches = BatchSchedule(size=tuple(sizes), count=len(sizes))
        experiment = market.experiment.model_copy(update={"design": design, "batches": batches})

        def run_batch(fit: Segmentation, batch: int, size: int) -> Counts:
            shares = compute_next_shares(experiment, fit, batch, finished=False)
            if batch > 0:
                shares += experiment.gamma * (experiment.exploration_shares - shares)
            return _sample_counts(market, rng.multinomial(size, shares / shares.sum()), batch, rng)

        def refit_model(fit: Segmentation, outcomes: list[Counts]) -> Segmentation:
            if design == "uniform" and len(outcomes) < len(sizes):
                return fit  # only the final selection depends on the fit
            return fit_model(experiment, Counts.concatenate(outcomes))

        prior = Segmentation.create_uniform_prior(experiment)
        fit, _ = run_campaign(sizes, prior, run_batch, refit_model)
        profits_by_batch = [
            market.shares @ market.compute_profit_table(batch) for batch in range(len(sizes))
        ]
        true_means = np.mean(profits_by_batch, axis=0)
        final_shares = compute_next_shares(experiment, fit, len(sizes), finished=True)
        return float(true_means.max() - true_means @ final_shares)


def _sample_counts(market: Market, units: IntArray, batch: int, rng: np.random.Generator) -> Counts:
    """Draw the outcomes of `batch`, which has `units` on each offer. Only batch 0 is randomized."""
    rates = market.get_batch_rates(batch)
    if market.amounts is not None:
        cell_units = np.zeros((2, *rates.shape), np.int64)
        cell_units[int(batch == 0)] = rng.multinomial(units, market.shares).T
        return sample_amount_counts(market, cell_units, rng.binomial(cell_units, rates), batch, rng)
    conversions, offer = rng.binomial(units, market.shares @ rates), np.flatnonzero(units)
    return Counts(
        covariates=np.full((len(offer), len(market.experiment.covariates)), np.nan),
        offer=offer,
        batch=np.full(len(offer), batch),
        randomized=np.full(len(offer), batch == 0),
        units=units[offer].astype(float),
        conversions=conversions[offer].astype(float),
    )


class DesignResult(BaseModel):
    name: str
    regret: list[MeanWithInterval]  # per unit, at each horizon in `DesignComparison.batches`
    right: list[float]  # the share of runs that selected a best offer, at each horizon


class DesignComparison(BaseModel):
    market: str
    runs: int
    batches: list[int]  # the horizons; each is a separate campaign, planned to end there
    units: list[int]  # the total at each horizon
    designs: list[DesignResult]


def list_horizons(batch_count: int) -> list[int]:
    """Return the campaign lengths to compare, in batches, up to `batch_count`.

    >>> list_horizons(10), list_horizons(4)
    ([1, 2, 5, 10], [1, 2, 4])
    """
    shorter_horizons = [horizon for horizon in (1, 2, 5, 10, 20, 50, 100) if horizon < batch_count]
    return [*shorter_horizons, batch_count]


def compare_designs(
    market_name: str,
    simulator: DesignSimulator,
    designs: Sequence[str],
    batch_sizes: Sequence[int],
    run_count: int,
    seed: int,
    after_each_run: Callable[[], object] = lambda: None,
) -> DesignComparison:
    """Measure the regret of each of `designs` at each horizon of `list_horizons`.

    Args:
        market_name: The label of the result.
        simulator: The environment.
        designs: Keys of `DESIGNS`.
        batch_sizes: The number of units in each batch of the longest campaign.
        run_count: The number of campaigns per design and horizon.
        seed: Seeds each run, together with its index, identically for every design.
        after_each_run: Called when a run of a design has completed all horizons.
    """
    horizons = list_horizons(len(batch_sizes))

    def evaluate_design(design: str) -> DesignResult:
        regrets = np.empty((len(horizons), run_count))
        for run in range(run_count):
            for index, horizon in enumerate(horizons):
                rng = np.random.default_rng([seed, run])
                regrets[index, run] = simulator.simulate_regret(design, batch_sizes[:horizon], rng)
            after_each_run()
        return DesignResult(
            name=design,
            regret=list(map(MeanWithInterval.from_samples, regrets)),
            right=(regrets == 0).mean(axis=1).tolist(),
        )

    return DesignComparison(
        market=market_name,
        runs=run_count,
        batches=horizons,
        units=[sum(batch_sizes[:horizon]) for horizon in horizons],
        designs=list(map(evaluate_design, designs)),
    )


class _GumbelState(NamedTuple):
    beliefs: Beliefs
    units: FloatArray
    reward_sums: FloatArray
    active_mask: BoolArray


class _GumbelOutcome(NamedTuple):
    units: IntArray
    reward_sums: np.ndarray
    active_mask: BoolArray


@dataclass(frozen=True)
class GumbelSimulator:
    """Che and Namkoong's benchmark, which has skewed rewards and a known prior.

    Each arm's mean is drawn from Gamma(100, 100). A reward is Gumbel with that mean and variance
    `s2`. `network` replaces the built-in network of the `policy_gradient` design.
    """

    arm_count: int
    s2: float = 1.0
    network: Network | None = None

    def simulate_regret(self, design: str, sizes: Sequence[int], rng: np.random.Generator) -> float:
        """Return the regret of one campaign. Designs with the same seed get the same noise."""
        arm_count = self.arm_count
        true_means = rng.gamma(100, 1 / 100, arm_count)
        scale = sqrt(6 * self.s2) / pi

        def run_batch(state: _GumbelState, batch: int, size: int) -> _GumbelOutcome:
            sample_means = state.reward_sums / np.maximum(state.units, 1)
            record = Record(state.units, sample_means, state.active_mask)
            situation = Situation(state.beliefs, size, sum(sizes[batch:]), 0, record, self.network)
            probabilities = shares(design, situation)
            arms = probabilities.cumsum()[:-1].searchsorted(rng.random(size), side="right")
            rewards = true_means[arms] + rng.gumbel(-np.euler_gamma * scale, scale, size)
            return _GumbelOutcome(
                units=np.bincount(arms, minlength=arm_count),
                reward_sums=np.bincount(arms, weights=rewards, minlength=arm_count),
                active_mask=probabilities > 0,
            )

        def update_state(state: _GumbelState, outcomes: list[_GumbelOutcome]) -> _GumbelState:
            units, reward_sums, active_mask = outcomes[-1]
            beliefs = state.beliefs.updated(units, reward_sums / np.maximum(units, 1))
            return _GumbelState(
                beliefs, state.units + units, state.reward_sums + reward_sums, active_mask
            )

        prior = Beliefs(np.ones(arm_count), np.full(arm_count, 0.1), np.full(arm_count, self.s2))
        initial_state = _GumbelState(
            prior, np.zeros(arm_count), np.zeros(arm_count), np.ones(arm_count, bool)
        )
        state, _ = run_campaign(sizes, initial_state, run_batch, update_state)
        return float(true_means.max() - true_means[state.beliefs.pick])
