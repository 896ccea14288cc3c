"""Markets whose conversions carry an amount, arrive late, or both. A batch is one day."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.experiment import Experiment
from markets.synthetic_market import EffectGenerator, SyntheticMarket, Term, sum_terms

WINDOW_DAYS = 7


@dataclass(frozen=True, kw_only=True)
class ShopMarket(SyntheticMarket):
    """A market in which a conversion earns its offer's margin × a lognormal amount.

    A learner may read `margins` and `has_amounts`. It may use `values`, the offers' typical
    profits per conversion, only as a scale, unless amounts are constant.
    """

    margins: FloatArray
    amount_terms: Sequence[Term] = ()  # effects on the log of the mean amount
    amount_sigma: float = 0.0
    median_delays: FloatArray | None = None  # per offer, in days
    delay_terms: Sequence[Term] = ()  # effects on the log of the median delay

    @classmethod
    def from_market(cls, market: SyntheticMarket) -> Self:
        """Return a market with the rates of `market`, constant amounts and no delays."""
        settings = {field.name: getattr(market, field.name) for field in fields(market)}
        return cls(**settings, margins=np.linspace(0.25, 0.45, len(market.values)))

    @property
    def has_amounts(self) -> bool:
        return self.amount_sigma > 0

    @cached_property
    def experiment(self) -> Experiment:
        spec = self.build_spec() | {"window": f"{WINDOW_DAYS}d"}
        spec["batches"] = {"every": "1d", "count": self.batch_count}
        if self.has_amounts:
            spec["outcome"] = "value"
            spec["offers"] = [
                {"name": f"offer_{index}", "margin": margin}
                for index, margin in enumerate(self.margins.tolist())
            ]
        return Experiment.model_validate(spec)

    def compute_conversion_values(self, contexts: FloatArray) -> FloatArray:
        return self.values * np.exp(sum_terms(self.amount_terms, contexts, len(self.values)))

    def sample_outcomes(
        self,
        contexts: FloatArray,
        offers: IntArray,
        converted: BoolArray,
        batch: int,
        rng: Generator,
    ) -> dict[str, FloatArray]:
        rows, sigma = np.arange(len(offers)), self.amount_sigma
        decided_at = batch + rng.random(len(offers))
        delays = rng.lognormal(size=len(offers))
        if self.median_delays is None:
            converted_at = decided_at
        else:
            log_factors = sum_terms(self.delay_terms, contexts, len(self.values))
            medians = (self.median_delays * np.exp(log_factors))[rows, offers]
            # Wrapping a delay into the window keeps the true rates exact.
            converted_at = decided_at + medians * delays % WINDOW_DAYS
        mean_amounts = (self.compute_conversion_values(contexts) / self.margins)[rows, offers]
        return {
            "decided_at": decided_at,
            "converted_at": np.where(converted, converted_at, np.nan),
            "value": mean_amounts * rng.lognormal(-(sigma**2) / 2, sigma, len(offers)),
        }


def add_amounts(shop: ShopMarket, rng: Generator, depth: int = 2, sigma: float = 0.8) -> ShopMarket:
    """Make the mean amount depend on the offer, the leaves of a tree of `depth`, and income."""
    generator = EffectGenerator(rng, len(shop.values))
    terms = [(leaf, generator.sample_effects(0.3, 0.25)) for leaf in generator.sample_leaves(depth)]
    terms.append((generator.make_linear_feature(1), generator.sample_effects(0.3, 0.1)))
    return replace(shop, amount_terms=terms, amount_sigma=sigma)


def add_amount_noise(shop: ShopMarket, rng: Generator) -> ShopMarket:
    """Make amounts vary around a mean that depends only on the offer."""
    return replace(shop, amount_sigma=0.8)


def add_equal_delays(shop: ShopMarket, rng: Generator) -> ShopMarket:
    """Give all conversions a median delay of 1.5 days."""
    return _set_delays(shop, np.full(len(shop.values), 1.5))


def add_segment_delays(shop: ShopMarket, rng: Generator) -> ShopMarket:
    """Make each offer's delay differ between two segments."""
    generator = EffectGenerator(rng, len(shop.values))
    terms = [(leaf, generator.sample_effects(0.5, 0.7)) for leaf in generator.sample_leaves(1)]
    return replace(add_equal_delays(shop, rng), delay_terms=terms)


def add_slow_winner(shop: ShopMarket, rng: Generator) -> ShopMarket:
    """Give the more profitable offers the longer delays."""
    profit_ranks = np.argsort(np.argsort(shop.values * expit(shop.baseline)))
    return _set_delays(shop, _list_median_delays(shop)[profit_ranks])


def add_amounts_and_delays(shop: ShopMarket, rng: Generator) -> ShopMarket:
    """Add amounts, and give the offers very different delays in random order."""
    shop = add_amounts(shop, rng)
    return _set_delays(shop, rng.permutation(_list_median_delays(shop)))


def _list_median_delays(shop: ShopMarket) -> FloatArray:
    return np.geomspace(0.1, 3.0, len(shop.values))


def _set_delays(shop: ShopMarket, median_delays: FloatArray) -> ShopMarket:
    return replace(shop, median_delays=median_delays, batch_size=10_000, batch_count=12)
