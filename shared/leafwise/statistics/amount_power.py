"""The power of the test of mean profit or revenue per unit, where conversions carry amounts."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betainc, ndtr, ndtri

from leafwise.core.errors import BadInput, format_parameter
from leafwise.data.amounts import cap_amounts
from leafwise.data.assumed_amounts import (
    expand_amount_sd,
    expand_amounts,
    resolve_outcome_for_amounts,
)
from leafwise.data.auto_settings import resolve_auto_settings
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.statistics.hypothesis_tests import MIN_CONVERSION_COUNT


class Payoff(NamedTuple):
    """A unit earns `margin` × a random amount if it converts, and always pays `cost`."""

    amount: float
    amount_sd: float
    margin: float = 1.0
    cost: float = 0.0

    def compute_mean(self, rate: float) -> float:
        return rate * self.margin * self.amount - self.cost

    def compute_variance(self, rate: float) -> float:
        return self.margin**2 * rate * (self.amount_sd**2 + (1 - rate) * self.amount**2)


class HistorySummary(NamedTuple):
    """The conversion rate and the capped amounts of past trials, over all offers."""

    rate: float
    amount: float | None  # None if the spec ignores amounts
    amount_sd: float | None  # also None if the amounts are only totals

    @classmethod
    def from_counts(cls, experiment: Experiment, counts: Counts) -> Self:
        """Summarize `counts`. Raises `BadInput` if they have too few conversions."""
        if not counts.conversions.any():
            raise BadInput(f"{format_parameter('history')}: the file has no conversion")
        rate = float(counts.conversions.sum() / counts.units.sum())
        if not resolve_auto_settings(experiment, counts).uses_amounts:
            return cls(rate, None, None)
        counts = cap_amounts(experiment, counts)
        size, total = float(counts.valued_conversions.sum()), float(counts.value.sum())
        if size < MIN_CONVERSION_COUNT or total <= 0:
            raise BadInput(
                f"{format_parameter('history')}: needs {MIN_CONVERSION_COUNT} conversions with a "
                f"positive mean amount, and has {size:g} with a total of {total:g}"
            )
        variance = (counts.value_squared.sum() - total**2 / size) / (size - 1)
        return cls(rate, total / size, None if np.isnan(variance) else sqrt(max(variance, 0)))


def create_payoffs(
    experiment: Experiment | None, amounts: Sequence[float], amount_sd: float | None, count: int
) -> tuple[str, list[Payoff]]:
    """Return the tested outcome, `profit` or `revenue`, and the first `count` offers' payoffs.

    The outcome is profit if `experiment` earns margins on amounts.
    """
    means = expand_amounts(amounts, count)
    sds = expand_amount_sd(amount_sd, means)
    payoffs = list(map(Payoff, means.tolist(), sds.tolist(), strict=True))
    if not (experiment and resolve_outcome_for_amounts(experiment).uses_amounts):
        return "revenue", payoffs
    terms = zip(payoffs, experiment.margins, experiment.impression_costs, strict=False)
    return "profit", [payoff._replace(margin=margin, cost=cost) for payoff, margin, cost in terms]


def compute_mean_power(
    payoffs: tuple[Payoff, Payoff],
    rates: tuple[float, float],
    units: tuple[int, int],
    alpha: float = 0.05,
) -> float:
    """Return the power of the two-sided test of two offers' mean payoffs, as a z-test.

    The report runs that test only if each offer has `MIN_CONVERSION_COUNT` conversions.

    >>> round(compute_mean_power((Payoff(60, 60), Payoff(72, 72)), (0.02, 0.02), (48_000,) * 2), 2)
    0.8
    """
    if min(units) < MIN_CONVERSION_COUNT or not min(rates):
        return 0.0
    first_mean, second_mean = map(Payoff.compute_mean, payoffs, rates, strict=True)
    variances = list(map(Payoff.compute_variance, payoffs, rates, strict=True))
    sizes = np.array(units, float)
    z_score = abs(second_mean - first_mean) / sqrt((variances / sizes).sum())
    power = ndtr(ndtri(alpha / 2) + z_score) + ndtr(ndtri(alpha / 2) - z_score)
    # The binomial probabilities of at least that many conversions.
    test_probabilities = betainc(MIN_CONVERSION_COUNT, sizes - MIN_CONVERSION_COUNT + 1, rates)
    return float(power * test_probabilities.prod())
