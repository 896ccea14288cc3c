"""A simulated market: a finite set of contexts with known conversion rates and amounts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.core.errors import BadInput, format_parameter
from leafwise.data.assumed_amounts import expand_amount_sd, resolve_outcome_for_amounts
from leafwise.data.contexts import Context, decode_contexts
from leafwise.experiment import Experiment

DEFAULT_BATCH_COUNT = 10  # for an experiment without `batches.count`
_MAX_BATCH_COUNT = 1_000


@dataclass(frozen=True)
class UnitSample:
    """Simulated units, with whether each would convert on each offer."""

    contexts: list[Context]
    context_indices: IntArray  # into `Market.encoded_contexts`
    potential_outcomes: BoolArray  # (units, offers)

    def get_conversion_mask(self, offers: IntArray) -> BoolArray:
        """Return which units convert on `offers`. None does at `Experiment.no_offer_index`."""
        outcomes = np.pad(self.potential_outcomes, ((0, 0), (0, 1)))
        return np.asarray(outcomes[np.arange(len(offers)), offers])


@dataclass(frozen=True)
class Market:
    """The ground truth of a simulation.

    Attributes:
        experiment: The spec to simulate.
        encoded_contexts: Shape (contexts, covariates), encoded as `Counts.covariates` is.
        shares: Each context's share of the population.
        rates: The conversion rates, with shape (contexts, offers).
        seasonal_multipliers: A multiplier of all rates for each batch. The sequence repeats.
        amounts: A conversion's mean amount, by (context, offer). If None, conversions have none.
        amount_sds: The standard deviations of those amounts, which are lognormal.
    """

    experiment: Experiment
    encoded_contexts: FloatArray
    shares: FloatArray
    rates: FloatArray
    seasonal_multipliers: tuple[float, ...] = (1.0,)
    amounts: FloatArray | None = None
    amount_sds: FloatArray | None = None

    @classmethod
    def from_rate_function(
        cls,
        experiment: Experiment,
        rate_function: Callable[..., Sequence[float]],
        **numeric_values: Sequence[float],
    ) -> Self:
        """Create a market with an equally likely context per combination of covariate values.

        Args:
            experiment: The spec, which lists the levels of each categorical covariate.
            rate_function: Takes a context as keyword arguments, and returns a rate per offer.
            **numeric_values: The values of each numeric covariate, by name.
        """
        axes = [
            numeric_values.get(covariate.name) or range(len(covariate.levels))
            for covariate in experiment.covariates
        ]
        encoded_contexts = np.array(list(product(*axes)), float)
        contexts = decode_contexts(experiment.covariates, encoded_contexts)
        return cls(
            experiment=experiment,
            encoded_contexts=encoded_contexts,
            shares=np.full(len(contexts), 1 / len(contexts)),
            rates=np.array([rate_function(**context) for context in contexts]),
        )

    def add_amounts(self, amounts: FloatArray, amount_sd: float | None = None) -> Self:
        """Return a market whose conversions carry amounts, with the spec's `outcome` resolved.

        Args:
            amounts: The mean amounts, by offer or by (context, offer).
            amount_sd: The standard deviation of one amount. None makes it equal the mean.

        Raises:
            BadInput: The spec would ignore the amounts.
        """
        experiment = resolve_outcome_for_amounts(self.experiment)
        if not experiment.uses_amounts:
            raise BadInput(
                "outcome: this spec prices a conversion at its offer's `value`, and ignores "
                "amounts; set `outcome: value`, or simulate without amounts"
            )
        amounts = np.broadcast_to(amounts, self.rates.shape)
        amount_sds = expand_amount_sd(amount_sd, amounts)
        return replace(self, experiment=experiment, amounts=amounts, amount_sds=amount_sds)

    def compute_amounts(
        self, context_indices: IntArray, offers: IntArray, z_scores: FloatArray
    ) -> FloatArray:
        """Return the amounts at the standard normal `z_scores`. They are 0 without `amounts`."""
        if self.amounts is None or self.amount_sds is None:
            return np.zeros(len(offers))
        means = self.amounts[context_indices, offers]
        log_variances = np.log1p((self.amount_sds[context_indices, offers] / means) ** 2)
        return np.asarray(means * np.exp(np.sqrt(log_variances) * z_scores - log_variances / 2))

    def compute_profit_table(self, batch: int, *, ignore_info_value: bool = False) -> FloatArray:
        """Return the expected profit per unit in `batch`, with shape (contexts, offers)."""
        experiment = self.experiment
        if self.amounts is None:
            values = np.array(
                [
                    offer.get_conversion_value(ignore_info_value=ignore_info_value)
                    for offer in experiment.offers
                ]
            )
        else:
            values = self.amounts * experiment.margins
        return np.asarray(self.get_batch_rates(batch) * values - experiment.impression_costs)

    def get_batch_rates(self, batch: int) -> FloatArray:
        """Return `rates` times the seasonal multiplier of `batch`, capped at 1."""
        multiplier = self.seasonal_multipliers[batch % len(self.seasonal_multipliers)]
        return np.minimum(self.rates * multiplier, 1.0)

    def sample_units(self, size: int, batch: int, rng: np.random.Generator) -> UnitSample:
        """Draw `size` units at the rates of `batch`.

        A unit uses one uniform draw for all offers (common random numbers), which reduces the
        variance of a comparison between campaigns.
        """
        context_indices = rng.choice(len(self.encoded_contexts), size, p=self.shares)
        contexts = decode_contexts(self.experiment.covariates, self.encoded_contexts)
        outcomes = rng.random((size, 1)) < self.get_batch_rates(batch)[context_indices]
        return UnitSample([contexts[index] for index in context_indices], context_indices, outcomes)


def resize_market(market: Market, batch_size: int | None, batch_count: int | None) -> Market:
    """Return `market` with a finite batch schedule. None keeps the spec's size or count."""
    batches = market.experiment.batches
    listed_count = len(batches.size) if isinstance(batches.size, tuple) else 0
    count = batch_count or batches.count or listed_count or DEFAULT_BATCH_COUNT
    batches = batches.model_copy(update={"size": batch_size or batches.size, "count": count})
    if batches.get_batch_size(0) is None:
        raise BadInput(
            f"{format_parameter('batch_size')}: the spec's batches close by time, "
            "so give the number of units in a batch"
        )
    if not 2 <= count <= _MAX_BATCH_COUNT:
        raise BadInput(
            f"{format_parameter('batch_count')}: simulate 2 to {_MAX_BATCH_COUNT:,} batches, "
            f"not {count:,}"
        )
    return replace(market, experiment=market.experiment.model_copy(update={"batches": batches}))
