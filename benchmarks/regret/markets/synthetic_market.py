"""A synthetic market whose log-odds are a sum of terms, and a generator of random terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, ndtr

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.experiment import Experiment

Feature = Callable[[FloatArray], FloatArray]
Term = tuple[Feature, FloatArray]  # a feature, and its effect on each offer's log-odds


@dataclass(frozen=True)
class CovariateDistribution:
    """A covariate that is uniform over its levels, or else over [low, high)."""

    name: str
    levels: tuple[str, ...] = ()
    low: float = 0.0
    high: float = 1.0

    def sample(self, size: int, rng: np.random.Generator) -> FloatArray:
        if self.levels:
            return rng.integers(len(self.levels), size=size).astype(np.float64)
        return rng.uniform(self.low, self.high, size)

    def compute_quantiles(self, rank: FloatArray) -> FloatArray:
        """Return the values at the quantiles `rank`, each in [0, 1]."""
        if self.levels:
            return np.minimum(np.floor(rank * len(self.levels)), len(self.levels) - 1)
        return self.low + rank * (self.high - self.low)

    def standardize(self, column: FloatArray) -> FloatArray:
        """Scale `column` to mean 0 and variance 1. A missing value becomes 0."""
        scale = 12**0.5 / (self.high - self.low)
        return np.nan_to_num((column - (self.low + self.high) / 2) * scale)


@dataclass(frozen=True)
class SyntheticMarket:
    """A market with known conversion rates.

    A learner must not read `baseline`, `terms`, `drift` or `midpoint_shift`.
    """

    covariates: tuple[CovariateDistribution, ...]
    values: FloatArray  # per offer
    baseline: FloatArray  # log-odds per offer
    terms: Sequence[Term]
    cost: float = 0.004
    batch_size: int = 20_000
    batch_count: int = 6
    drift: tuple[float, ...] = (1.0,)  # multiplies all rates in each batch, cyclically
    midpoint_shift: FloatArray | None = None  # added to the baseline from the middle batch on
    correlation: float = 0.0  # between any two covariates, on the normal scale
    missing_rate: float = 0.0  # the probability that a value is missing

    @cached_property
    def experiment(self) -> Experiment:
        return Experiment.model_validate(self.build_spec())

    def build_spec(self) -> dict[str, object]:
        """Return the spec that a user would write for this market."""
        offers = [
            {"name": f"offer_{index}", "value": value}
            for index, value in enumerate(self.values.tolist())
        ]
        covariates = [
            {"name": covariate.name, "levels": covariate.levels}
            if covariate.levels
            else {"name": covariate.name, "type": "number"}
            for covariate in self.covariates
        ]
        return {
            "name": "simulated",
            "goal": "conversion",
            "offers": offers,
            "cost": self.cost,
            "covariates": covariates,
            "batches": {"size": self.batch_size, "count": self.batch_count},
        }

    def sample_contexts(self, size: int, rng: np.random.Generator) -> FloatArray:
        """Return `size` random contexts, one per row."""
        if self.correlation:
            shared = self.correlation**0.5 * rng.normal(size=size)
            independent = (1 - self.correlation) ** 0.5 * rng.normal(
                size=(len(self.covariates), size)
            )
            columns = [
                covariate.compute_quantiles(ranks)
                for covariate, ranks in zip(
                    self.covariates, ndtr(shared + independent), strict=True
                )
            ]
        else:
            columns = [covariate.sample(size, rng) for covariate in self.covariates]
        contexts = np.column_stack(columns) if columns else np.empty((size, 0))
        if self.missing_rate:
            contexts[rng.random(contexts.shape) < self.missing_rate] = np.nan
        return contexts

    def compute_rates(self, contexts: FloatArray, batch: int = 0) -> FloatArray:
        """Return the true conversion rates in `batch`, with shape (contexts, offers)."""
        log_odds = self.baseline + sum_terms(self.terms, contexts, len(self.values))
        if self.midpoint_shift is not None and batch >= self.batch_count // 2:
            log_odds += self.midpoint_shift
        return np.asarray(np.minimum(self.drift[batch % len(self.drift)] * expit(log_odds), 1.0))

    def compute_conversion_values(self, contexts: FloatArray) -> FloatArray:
        """Return the mean value of a conversion, by offer or by (context, offer)."""
        return self.values

    def sample_outcomes(
        self,
        contexts: FloatArray,
        offers: IntArray,
        converted: BoolArray,
        batch: int,
        rng: np.random.Generator,
    ) -> dict[str, FloatArray]:
        """Return the columns of a `TrialLog` for the conversions' amounts and times, if any."""
        return {}


def sum_terms(terms: Sequence[Term], contexts: FloatArray, offer_count: int) -> FloatArray:
    """Return the total effect of `terms`, with shape (contexts, offers)."""
    total = np.zeros((len(contexts), offer_count))
    for feature, effects in terms:
        total += np.outer(feature(contexts), effects)
    return total


DEFAULT_COVARIATES = (
    CovariateDistribution("age", low=18, high=80),
    CovariateDistribution("income", low=20, high=200),
    CovariateDistribution("tenure", low=0, high=60),
    CovariateDistribution("recency", low=0, high=365),
    CovariateDistribution("member", ("no", "yes")),
    CovariateDistribution("device", ("phone", "tablet", "desktop")),
    CovariateDistribution("channel", ("search", "social", "email", "direct")),
    CovariateDistribution("region", ("north", "south", "east", "west", "central")),
)


@dataclass(frozen=True)
class EffectGenerator:
    """A generator of random features and effects.

    The first four `covariates` must be numeric for `sample_mixed_terms`.
    """

    rng: np.random.Generator
    offer_count: int
    covariates: tuple[CovariateDistribution, ...] = DEFAULT_COVARIATES
    strength: float = 1.0

    def sample_effects(self, shared_sd: float, offer_sd: float) -> FloatArray:
        """Sample one effect per offer: a shared component plus an offer-specific one."""
        return self.strength * (
            self.rng.normal(0, shared_sd) + self.rng.normal(0, offer_sd, self.offer_count)
        )

    def make_linear_feature(self, column: int) -> Feature:
        return lambda contexts: self.covariates[column].standardize(contexts[:, column])

    def sample_split(self, column: int) -> Feature:
        """Return the indicator of a random binary split on the covariate at `column`."""
        covariate = self.covariates[column]
        if covariate.levels:
            chosen = self.rng.permutation(len(covariate.levels))[: len(covariate.levels) // 2]
            return lambda contexts: np.isin(contexts[:, column], chosen).astype(np.float64)
        threshold = covariate.low + self.rng.uniform(0.3, 0.7) * (covariate.high - covariate.low)
        return lambda contexts: (contexts[:, column] < threshold).astype(np.float64)

    def sample_leaves(self, depth: int, used_columns: tuple[int, ...] = ()) -> list[Feature]:
        """Return the leaf indicators of a random complete tree of the given `depth`."""
        if depth == 0:
            return [lambda contexts: np.ones(len(contexts))]
        column = int(
            self.rng.choice(
                [index for index in range(len(self.covariates)) if index not in used_columns]
            )
        )
        split = self.sample_split(column)
        return [
            _restrict_to_branch(split, branch, leaf)
            for branch in (0, 1)
            for leaf in self.sample_leaves(depth - 1, (*used_columns, column))
        ]

    def sample_mixed_terms(self, shared_sd: float = 0.25) -> list[Term]:
        """Sample four segments, a linear term and a quadratic term.

        Neither a small tree nor a linear model fits the result exactly.
        """
        linear, quadratic_input = (
            self.make_linear_feature(int(column)) for column in self.rng.permutation(4)[:2]
        )
        terms = [(leaf, self.sample_effects(shared_sd, 0.3)) for leaf in self.sample_leaves(2)]
        terms.append((linear, self.sample_effects(shared_sd, 0.15)))
        terms.append(
            (
                lambda contexts: quadratic_input(contexts) ** 2 - 1,
                self.sample_effects(shared_sd / 2, 0.0),
            )
        )
        return terms


def _restrict_to_branch(split: Feature, branch: int, leaf: Feature) -> Feature:
    return lambda contexts: (split(contexts) == branch) * leaf(contexts)
