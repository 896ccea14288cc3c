"""Compute the power of a two-sided test, sample sizes and minimum detectable effects."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil, isclose, sqrt

import numpy as np
from pydantic import BaseModel
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri
from scipy.stats import binom

from leafwise.core.errors import BadInput, format_parameter
from leafwise.experiment import Experiment
from leafwise.statistics.amount_power import (
    HistorySummary,
    Payoff,
    compute_mean_power,
    create_payoffs,
)
from leafwise.statistics.hypothesis_tests import (
    MIN_CONVERSION_COUNT,
    compute_exact_p_values,
    compute_hypergeometric_pmf,
)

_MAX_Z_SCORE = 7  # the exact sum is truncated this many standard deviations from the mean
# Above this variance of the conversion count, the normal approximation is accurate to 0.005.
_MAX_EXACT_VARIANCE = 4_000
_CURVE_POINT_COUNT = 25
_CONVERSION_PAYOFF = Payoff(amount=1.0, amount_sd=0.0)

PowerFunction = Callable[[tuple[float, float], tuple[int, int]], float]
"""Takes two offers' conversion rates and sample sizes, and returns the power of a test."""


class TreatmentPower(BaseModel):
    name: str
    rate: float
    mean: float  # of the tested outcome, per unit
    units: int | None
    power: float | None
    units_needed: int | None  # on each of the two offers
    reason: str | None


class PowerCurvePoint(BaseModel):
    rate: float
    power: float


class PowerAnalysis(BaseModel):
    baseline: str
    baseline_rate: float
    outcome: str  # what is tested: `conversion`, `revenue` or `profit`
    baseline_mean: float  # of that outcome, per unit
    amount: float | None  # the baseline's mean amount per conversion
    amount_sd: float | None
    units: int | None  # the baseline's randomized units
    alpha: float
    wanted_power: float
    rivals: list[TreatmentPower]
    smallest_rise: float | None  # the minimum detectable increase at `wanted_power`
    smallest_fall: float | None
    curve: list[PowerCurvePoint]
    reason: str | None


def compute_fisher_power(
    rates: tuple[float, float], units: tuple[int, int], alpha: float = 0.05
) -> float:
    """Return the probability of a p-value of at most `alpha`, summed over all likely tables.

    Args:
        rates: The two offers' true conversion rates, p and q.
        units: Their sample sizes, m and n.
        alpha: The significance level.

    >>> round(compute_fisher_power((0.006, 0.0045), (33_333, 33_333)), 3)
    0.75
    """
    (p, q), (m, n) = rates, units
    variance = m * p * (1 - p) + n * q * (1 - q)
    if variance > _MAX_EXACT_VARIANCE:
        pooled = (m * p + n * q) / (m + n)
        critical_difference = -ndtri(alpha / 2) * sqrt(pooled * (1 - pooled) * (1 / m + 1 / n))
        critical_difference += (1 / m + 1 / n) / 2
        standard_error = sqrt(p * (1 - p) / m + q * (1 - q) / n)
        return float(
            ndtr((p - q - critical_difference) / standard_error)
            + ndtr((q - p - critical_difference) / standard_error)
        )

    first_counts = _list_likely_counts(m * p, m * p * (1 - p), m)
    totals = _list_likely_counts(m * p + n * q, variance, m + n)
    second_counts = np.arange(totals[0] - first_counts[-1], totals[-1] - first_counts[0] + 1)
    first_pmf, second_pmf = binom.pmf(first_counts, m, p), binom.pmf(second_counts, n, q)
    power = 0.0
    for total in totals.tolist():
        min_count, null_pmf = compute_hypergeometric_pmf(m, n, total, _MAX_Z_SCORE)
        accepted_counts = min_count + np.flatnonzero(compute_exact_p_values(null_pmf) > alpha)
        is_rejected = (first_counts < accepted_counts[0]) | (first_counts > accepted_counts[-1])
        second_indexes = total - first_counts[is_rejected] - second_counts[0]
        power += first_pmf[is_rejected] @ second_pmf[second_indexes]
    return float(min(power, 1.0))


def _list_likely_counts(mean: float, variance: float, max_count: int) -> np.ndarray:
    margin = _MAX_Z_SCORE * (sqrt(variance) + 1)
    return np.arange(max(0, int(mean - margin)), min(max_count, int(mean + margin)) + 1)


def _compute_sample_size(
    compute_power: PowerFunction,
    rates: tuple[float, float],
    payoffs: tuple[Payoff, Payoff],
    power: float,
    alpha: float,
) -> int:
    """Return the units per offer that give `power` for `rates` at significance level `alpha`.

    Exact power is not monotonic in the sample size, so a slightly smaller size may also suffice.
    """
    first_mean, second_mean = map(Payoff.compute_mean, payoffs, rates, strict=True)
    variance = sum(map(Payoff.compute_variance, payoffs, rates, strict=True))
    estimate = (ndtri(power) - ndtri(alpha / 2)) ** 2 * variance / (first_mean - second_mean) ** 2
    low, high = 0, ceil(estimate) + 1
    while compute_power(rates, (high, high)) < power:
        low, high = high, 2 * high
    while high - low > max(1, high // 2_000):
        middle = (low + high) // 2
        if compute_power(rates, (middle, middle)) >= power:
            high = middle
        else:
            low = middle
    return high


def _compute_min_detectable_effect(
    compute_power: PowerFunction, rate: float, limit: float, units: tuple[int, int], power: float
) -> float | None:
    """Return the smallest change in `rate` that has `power`, or None if no change has.

    Args:
        compute_power: The test.
        rate: The baseline's conversion rate.
        limit: The most extreme rate to try, above or below `rate`.
        units: The sample sizes of the baseline and the treatment.
        power: The target power.
    """

    def compute_excess_power(effect: float) -> float:
        return compute_power((rate, rate + effect), units) - power

    if compute_excess_power(limit - rate) < 0:
        return None
    # The root is the effect, so that `rtol` is relative to it and not to `rate`.
    return abs(float(brentq(compute_excess_power, 0, limit - rate, xtol=1e-12, rtol=1e-6)))


def analyze_power(
    rates: dict[str, float],
    units: dict[str, int] | None,
    power: float,
    alpha: float,
    outcome: str = "conversion",
    payoffs: Sequence[Payoff] = (),
) -> PowerAnalysis:
    """Compare each of `rates` with the first, the baseline.

    The minimum detectable effects and the curve are for an offer that differs from the baseline
    only in its rate.

    Args:
        rates: The conversion rates, by offer name.
        units: The sample sizes, by offer name. None computes only the required sample sizes.
        power: The target power.
        alpha: The significance level.
        outcome: The name of what `payoffs` measure.
        payoffs: One for each of `rates`, to test their means. Empty selects Fisher's test.
    """
    (baseline, baseline_rate), *treatment_rates = rates.items()
    baseline_payoff, *treatment_payoffs = payoffs or [_CONVERSION_PAYOFF] * len(rates)
    baseline_mean = baseline_payoff.compute_mean(baseline_rate)

    def create_power_function(payoff: Payoff) -> PowerFunction:
        if payoffs:
            return partial(compute_mean_power, (baseline_payoff, payoff), alpha=alpha)
        return partial(compute_fisher_power, alpha=alpha)

    treatments = []
    for (name, rate), payoff in zip(treatment_rates, treatment_payoffs, strict=True):
        pair, mean = (baseline_rate, rate), payoff.compute_mean(rate)
        compute_power = create_power_function(payoff)
        units_needed = reason = None
        if isclose(mean, baseline_mean, rel_tol=1e-9 if payoffs else 0):
            reason = f"its {outcome if payoffs else 'rate'} is the baseline's"
        else:
            payoff_pair = baseline_payoff, payoff
            units_needed = _compute_sample_size(compute_power, pair, payoff_pair, power, alpha)
        treatments.append(
            TreatmentPower(
                name=name,
                rate=rate,
                mean=mean,
                units=units[name] if units else None,
                power=compute_power(pair, (units[baseline], units[name])) if units else None,
                units_needed=units_needed,
                reason=reason,
            )
        )
    min_increase = min_decrease = reason = None
    curve = []
    if units:
        sizes = units[baseline], min(size for name, size in units.items() if name != baseline)
        compute_power = create_power_function(baseline_payoff)
        # A test of means loses its power where an offer has too few conversions to be tested.
        min_rate = min(2 * MIN_CONVERSION_COUNT / sizes[1], baseline_rate) if payoffs else 0
        min_increase, min_decrease = (
            _compute_min_detectable_effect(compute_power, baseline_rate, limit, sizes, power)
            for limit in (1, min_rate)
        )
        effects = [abs(rate - baseline_rate) for _, rate in treatment_rates]
        radius = max([1.6 * (min_increase or 1), *(1.1 * effect for effect in effects)])
        low, high = max(baseline_rate - radius, 0), min(baseline_rate + radius, 1)
        for rate in np.linspace(low, high, _CURVE_POINT_COUNT).tolist():
            point_power = compute_power((baseline_rate, rate), sizes)
            curve.append(PowerCurvePoint(rate=rate, power=point_power))
        if not (min_increase and min_decrease):
            reason = "so few units cannot show a change in each direction"
    else:
        reason = "no size was given"
    return PowerAnalysis(
        baseline=baseline,
        baseline_rate=baseline_rate,
        outcome=outcome,
        baseline_mean=baseline_mean,
        amount=baseline_payoff.amount if payoffs else None,
        amount_sd=baseline_payoff.amount_sd if payoffs else None,
        units=units[baseline] if units else None,
        alpha=alpha,
        wanted_power=power,
        rivals=treatments,
        smallest_rise=min_increase,
        smallest_fall=min_decrease,
        curve=curve,
        reason=reason,
    )


def analyze_experiment_power(
    experiment: Experiment | None,
    rates: Sequence[float],
    units_per_offer: int | None,
    power: float,
    alpha: float,
    amounts: Sequence[float] = (),
    amount_sd: float | None = None,
    history: HistorySummary | None = None,
) -> PowerAnalysis:
    """Validate the inputs of `analyze_power`, and take its names and sample sizes from a spec.

    Args:
        experiment: Supplies the offer names and the planned randomized units, if given.
        rates: The baseline's conversion rate, then those of the other offers.
        units_per_offer: Randomized units on each offer. Overrides the sizes of `experiment`.
        power: The target power.
        alpha: The significance level.
        amounts: A conversion's mean amount, for each of `rates` or for all. With them, the test is
            of profit, or of revenue if `experiment` does not earn margins on amounts.
        amount_sd: The standard deviation of one amount. None makes it equal the mean.
        history: Supplies `rates`, `amounts` and `amount_sd`, where they are not given.
    """
    rates_name, units_name = format_parameter("rates"), format_parameter("units_per_offer")
    if history:
        rates = rates or [history.rate]
        amounts = amounts or ([history.amount] if history.amount else [])
        amount_sd = history.amount_sd if amount_sd is None else amount_sd
    if not rates:
        raise BadInput(f"{rates_name}: give the baseline's rate, or {format_parameter('history')}")
    if len(rates) == 1 < len(amounts):
        rates = [*rates] * len(amounts)
    if amount_sd is not None and not amounts:
        raise BadInput(f"{format_parameter('amount_sd')}: needs {format_parameter('amounts')}")
    if not 0 < alpha < power < 1:
        raise BadInput(
            f"{format_parameter('alpha')} must be below {format_parameter('power')}, "
            f"and both between 0 and 1; they are {alpha} and {power}"
        )
    if min(rates) < 1e-7:
        raise BadInput(f"{rates_name}: each must be at least 1e-7, not {min(rates)}")
    offer_count = max(len(rates), 2)
    names = experiment.offer_names if experiment else [f"offer {n + 1}" for n in range(offer_count)]
    if len(names) < offer_count:
        raise BadInput(f"{rates_name}: the spec needs {offer_count} offers, and has {len(names)}")

    sample_sizes = None
    if units_per_offer:
        sample_sizes = dict.fromkeys(names, units_per_offer)
    elif experiment:
        if not (experiment.batches.count and experiment.batches.get_batch_size(0)):
            raise BadInput(
                f"the spec needs `batches.size` and `batches.count`; or give {units_name}"
            )
        planned = zip(names, experiment.compute_planned_randomized_units(), strict=True)
        sample_sizes = {name: max(int(size), 1) for name, size in planned}
    elif len(rates) < 2:
        raise BadInput(f"give a second rate to find the units needed, or {units_name} or a spec")
    rates_by_offer = dict(zip(names, rates, strict=False))
    if not amounts:
        return analyze_power(rates_by_offer, sample_sizes, power, alpha)
    outcome, payoffs = create_payoffs(experiment, amounts, amount_sd, len(rates))
    return analyze_power(rates_by_offer, sample_sizes, power, alpha, outcome, payoffs)
