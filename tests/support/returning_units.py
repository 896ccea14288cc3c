"""Simulated trials of units that keep their offer and return in later batches."""

from dataclasses import dataclass

import numpy as np

from leafwise import Experiment
from leafwise.data.counts import Counts


def make_experiment(model, covariate_count=0, **fields):
    """Return a spec of two offers and yes/no covariates. `model` is a name in `MODELS`."""
    spec = {
        "name": "returning",
        "goal": "order",
        "offers": ["a", "b"],
        "batches": {"size": 1000, "count": 6},
        "objective" if model == "best_offer" else "model": model,
    }
    if covariate_count:
        spec["covariates"] = [
            {"name": f"x{index}", "levels": ["no", "yes"]} for index in range(covariate_count)
        ]
    return Experiment.from_dict(spec | fields)


@dataclass
class ReturningMarket:
    """Each call of `run_batch` adds new units, and a trial of each earlier unit that returns."""

    offer_rates: tuple[float, ...]
    seed: int = 0
    covariate_count: int = 0  # none affects the outcome
    return_probability: float = 0.8  # per batch
    repeat_rate_ratio: float = 1.0
    loyal_share: float = 0.0  # of the units, which convert with `loyal_rate` on any offer
    loyal_rate: float = 0.9
    is_sticky: bool = True

    def __post_init__(self):
        self._rng = np.random.default_rng(self.seed)
        self._covariates = np.empty((0, self.covariate_count))
        self._offers = np.empty(0, np.int64)
        self._is_loyal = np.empty(0, bool)
        self._conversion_counts = np.empty((0, len(self.offer_rates)))
        self._batches = []

    def run_batch(self, new_count, shares):
        """Assign `new_count` new units by `shares`, and return the counts of all batches so far."""
        rng, old_count = self._rng, len(self._offers)
        covariates = rng.integers(2, size=(new_count, self.covariate_count))
        self._covariates = np.vstack([self._covariates, covariates])
        self._offers = np.append(self._offers, rng.choice(len(shares), new_count, p=shares))
        if not self.is_sticky:
            self._offers = rng.choice(len(shares), len(self._offers), p=shares)
        self._is_loyal = np.append(self._is_loyal, rng.random(new_count) < self.loyal_share)
        self._conversion_counts = np.pad(self._conversion_counts, ((0, new_count), (0, 0)))

        has_trial = np.append(rng.random(old_count) < self.return_probability, [True] * new_count)
        units = np.flatnonzero(has_trial)
        offers, is_repeat = self._offers[units], units < old_count
        rates = np.take(self.offer_rates, offers) * np.where(is_repeat, self.repeat_rate_ratio, 1)
        converted = rng.random(len(units)) < np.where(self._is_loyal[units], self.loyal_rate, rates)
        trials = Counts(
            covariates=self._covariates[units],
            offer=offers,
            batch=np.full(len(units), len(self._batches)),
            randomized=~is_repeat & (not self._batches),
            probability=np.where(self.is_sticky & is_repeat, np.nan, np.take(shares, offers)),
            is_repeat=is_repeat,
            units=np.ones(len(units)),
            conversions=converted.astype(float),
            repeat_conversion_pairs=converted * self._conversion_counts[units, offers],
        )
        self._conversion_counts[units, offers] += converted
        self._batches.append(trials)
        return Counts.concatenate(self._batches)


def sample_cohorts(shares, return_probabilities, rates, *, size=3000, lag=1, seed=0):
    """Return the counts of units that return at most once, `lag` batches after their first trial.

    Args:
        shares: By batch, the share of offer `b` among the `size` new units; None for no new units.
        return_probabilities: By offer.
        rates: The conversion rates by (is_repeat, offer).
    """
    rng = np.random.default_rng(seed)
    trials = np.zeros((2, len(shares), 2), np.int64)
    for batch, share in enumerate(shares):
        if share is not None:
            trials[0, batch] = rng.multinomial(size, [1 - share, share])
    trials[1, lag:] = rng.binomial(trials[0, : len(shares) - lag], return_probabilities)
    is_repeat, batch, offer = np.nonzero(trials)
    units = trials[is_repeat, batch, offer]
    conversions = rng.binomial(units, np.array(rates)[is_repeat, offer]).astype(float)
    return Counts(
        covariates=np.empty((len(units), 0)),
        offer=offer,
        batch=batch,
        randomized=is_repeat == 0,
        is_repeat=is_repeat == 1,
        units=units.astype(float),
        conversions=conversions,
        value=conversions,
        value_squared=conversions,
    )
