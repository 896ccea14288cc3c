"""Run one simulated campaign in process, and score it against the true conversion rates."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.counts import Counts
from leafwise.simulation.campaign import run_campaign
from markets.synthetic_market import SyntheticMarket


@dataclass(frozen=True, kw_only=True)
class TrialLog(Counts):
    """A row per unit that got an offer, oldest first. Times are in batches, if they are known."""

    decided_at: FloatArray | None = None
    converted_at: FloatArray | None = None  # NaN if the unit has not converted

    def hide_future_conversions(self, time: float) -> Self:
        """Return the log as it is known at `time`."""
        if self.converted_at is None:
            return self
        is_visible = self.converted_at <= time
        return replace(
            self,
            converted_at=np.where(is_visible, self.converted_at, np.nan),
            **{
                name: getattr(self, name) * is_visible
                for name in ("conversions", "valued_conversions", "value", "value_squared")
            },
        )


class Learner(Protocol):
    def fit(self, counts: TrialLog) -> None:
        """Train on all units so far."""

    def predict_probabilities(self, contexts: FloatArray) -> FloatArray:
        """Return each context's exploitation probability of each offer, then of no offer."""


class BatchScore(NamedTuple):
    """Sums of expected profit over a batch's units."""

    adaptive_regret: float  # on the adaptively assigned units
    uniform_regret: float  # that uniform allocation would have on those units
    total_regret: float  # on all units
    best_profit: float  # of an oracle, on all units


def compute_regret(market: SyntheticMarket, learner: Learner, rng: np.random.Generator) -> float:
    """Return the expected regret on adaptively assigned units, relative to uniform allocation."""
    totals = BatchScore(*np.sum(score_batches(market, learner, rng), axis=0))
    return float(totals.adaptive_regret / totals.uniform_regret)


def compute_lost_share(
    market: SyntheticMarket, learner: Learner, rng: np.random.Generator, batch_count: int
) -> float:
    """Return the share of the best profit that all units lose in the last `batch_count` batches."""
    totals = BatchScore(*np.sum(score_batches(market, learner, rng)[-batch_count:], axis=0))
    return float(totals.total_regret / totals.best_profit)


def score_batches(
    market: SyntheticMarket, learner: Learner, rng: np.random.Generator
) -> list[BatchScore]:
    """Run a campaign with a uniform batch 0, and return the score of each batch.

    With the same `rng` state, every learner gets the same contexts and random draws.
    """
    offer_count, scores = len(market.values), []

    def run_batch(learner: Learner, batch: int, size: int) -> TrialLog:
        contexts = market.sample_contexts(size, rng)
        gamma = market.experiment.gamma if batch else 1.0
        is_adaptive = rng.random(size) >= gamma
        offers = rng.integers(offer_count, size=size)
        offer_draws, conversion_draws = rng.random(size), rng.random(size)
        probabilities = np.zeros((size, offer_count + 1))
        if batch:
            probabilities = learner.predict_probabilities(contexts)
            bounds = probabilities.cumsum(axis=1)[:, :offer_count]
            offers = np.where(is_adaptive, (bounds <= offer_draws[:, None]).sum(axis=1), offers)
        rates = market.compute_rates(contexts, batch)
        profits = rates * market.compute_conversion_values(contexts) - market.cost
        scores.append(_score_batch(profits, probabilities, is_adaptive))

        # Units with no offer get outcomes too, so that all learners consume the same draws.
        is_served, offers = offers < offer_count, np.minimum(offers, offer_count - 1)
        converted = conversion_draws < rates[np.arange(size), offers]
        return TrialLog(
            covariates=contexts,
            offer=offers,
            batch=np.full(size, batch),
            randomized=~is_adaptive,
            probability=gamma / offer_count + (1 - gamma) * probabilities[np.arange(size), offers],
            units=np.ones(size),
            conversions=converted.astype(np.float64),
            **market.sample_outcomes(contexts, offers, converted, batch, rng),
        ).filter_rows(is_served)

    def refit(learner: Learner, logs: list[TrialLog]) -> Learner:
        log = TrialLog.concatenate(logs).hide_future_conversions(len(logs))
        learner.fit(replace(log, covariates=np.asfortranarray(log.covariates)))
        return learner

    sizes = [market.batch_size] * market.batch_count
    run_campaign(sizes, learner, run_batch, refit, max_refit_count=len(sizes) - 1)
    return scores


def _score_batch(
    offer_profits: FloatArray, probabilities: FloatArray, is_adaptive: np.ndarray
) -> BatchScore:
    profits = np.pad(offer_profits, ((0, 0), (0, 1)))
    best_profits = profits.max(axis=1, keepdims=True)
    gaps = best_profits - profits
    uniform_regrets = gaps[:, :-1].mean(axis=1)
    adaptive_regret = (gaps * probabilities)[is_adaptive].sum()
    return BatchScore(
        adaptive_regret=adaptive_regret,
        uniform_regret=uniform_regrets[is_adaptive].sum(),
        total_regret=adaptive_regret + uniform_regrets[~is_adaptive].sum(),
        best_profit=best_profits.sum(),
    )
