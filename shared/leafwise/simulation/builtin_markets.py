"""Factories for the built-in synthetic markets, and for markets with the caller's rates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib.resources import files
from math import exp
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.core.errors import BadInput, format_parameter, suggest_closest_name
from leafwise.data.assumed_amounts import expand_amounts
from leafwise.experiment import Experiment
from leafwise.files.audience_tables import read_audience_rates
from leafwise.simulation.amount_columns import read_audience_amounts
from leafwise.simulation.market import DEFAULT_BATCH_COUNT, Market


def create_dog_portraits_market() -> Market:
    """Create a market of three audiences with different best offers, at rates near 1%."""

    def get_rates(age: str, gender: str, interest: str) -> Sequence[float]:
        if interest == "charity":
            return 0.003, 0.014, 0.008
        return (0.015, 0.002, 0.005) if age == "25-34" else (0.002, 0.003, 0.014)

    spec = files(__package__).joinpath("dog-portraits.yaml").read_bytes()
    return Market.from_rate_function(Experiment.parse(spec), get_rates)


def create_direct_mail_market() -> Market:
    """Create a market with high postage, where no offer is best for long-inactive customers."""

    def compute_rates(months_away: float, orders: float, region: str) -> Sequence[float]:
        letter_rate = 0.05 * exp(-months_away / 14) * (1 + orders / 8)
        return letter_rate, letter_rate * (1.15 + 0.12 * orders)

    spec = b"""{name: direct-mail, goal: order, cost: 0.7, batches: {size: 15000, count: 6},
        offers: [{name: letter, value: 40}, {name: catalogue, value: 40, cost: 1.6}],
        covariates: [{name: months_away, type: number}, {name: orders, type: number},
                     {name: region, levels: [north, south, east, west]}]}"""
    return Market.from_rate_function(
        Experiment.parse(spec), compute_rates, months_away=range(1, 37), orders=range(1, 11)
    )


def create_headlines_market() -> Market:
    """Create a market of eight headlines whose rates do not depend on any covariate."""
    spec = b"""{name: headlines, goal: click, offers: [a, b, c, d, e, f, g, h],
        batches: {size: 10000, count: 8},
        covariates: [{name: device, levels: [phone, desktop]}, {name: hour, type: number}]}"""
    rates = (0.021, 0.030, 0.024, 0.018, 0.034, 0.027, 0.022, 0.029)
    return Market.from_rate_function(Experiment.parse(spec), lambda **_: rates, hour=range(24))


def create_seasons_market() -> Market:
    """Create a market where the best offer depends on `visits`, and demand halves and recovers."""

    def compute_rates(visits: float, device: str) -> Sequence[float]:
        device_multiplier = 1.3 if device == "desktop" else 1.0
        base_rates = (0.05, 0.03, 0.02) if visits < 4 else (0.04, 0.07, 0.04)
        return [device_multiplier * rate for rate in base_rates]

    spec = b"""{name: seasons, goal: signup, batches: {size: 5000, count: 8},
        offers: [{name: trial, value: 50}, {name: discount, value: 48}, {name: plain, value: 60}],
        covariates: [{name: visits, type: number}, {name: device, levels: [phone, desktop]}]}"""
    market = Market.from_rate_function(Experiment.parse(spec), compute_rates, visits=range(10))
    return replace(market, seasonal_multipliers=(1.3, 1.1, 0.7, 0.5, 0.6, 0.9, 1.2, 1.5))


def create_coupons_market() -> Market:
    """Create a shop where the offer with the most orders earns least, and amounts decide."""

    def compute_rates(customer: str, device: str) -> Sequence[float]:
        return (0.020, 0.026, 0.036) if customer == "new" else (0.050, 0.054, 0.066)

    spec = b"""{name: coupons, goal: order, cost: 0.02, batches: {size: 20000, count: 6},
        offers: [{name: plain, margin: 0.4}, {name: free-shipping, margin: 0.34},
                 {name: 20-off, margin: 0.2}],
        covariates: [{name: customer, levels: [new, returning]},
                     {name: device, levels: [phone, desktop]}]}"""
    market = Market.from_rate_function(Experiment.parse(spec), compute_rates)
    # Free shipping has a minimum order, which raises only the small orders of new customers.
    is_new = market.encoded_contexts[:, :1] == 0
    return market.add_amounts(np.where(is_new, (40.0, 62.0, 42.0), (90.0, 80.0, 95.0)))


BUILTIN_MARKETS: dict[str, Callable[[], Market]] = {
    "dog-portraits": create_dog_portraits_market,
    "direct-mail": create_direct_mail_market,
    "headlines": create_headlines_market,
    "seasons": create_seasons_market,
    "coupons": create_coupons_market,
}


def create_builtin_market(name: str, extra_suggestions: Iterable[str] = ()) -> Market:
    """Create the market `name`, or raise `BadInput`, which may suggest `extra_suggestions`."""
    if name not in BUILTIN_MARKETS:
        suggestion = suggest_closest_name(name, [*BUILTIN_MARKETS, *extra_suggestions])
        raise BadInput(f"there is no market {name!r}; {suggestion}")
    return BUILTIN_MARKETS[name]()


class AssumedAmounts(NamedTuple):
    """The amounts that go with the caller's rates."""

    means: Sequence[float] = ()  # one per offer, or one for all; a rates file may have its own
    sd: float | None = None  # of one amount; None makes it equal the mean


NO_AMOUNTS = AssumedAmounts()


def create_markets(
    experiment: Experiment | None,
    rates: Sequence[float] | Path | None,
    market_names: Sequence[str],
    amounts: AssumedAmounts = NO_AMOUNTS,
    *,
    is_best_offer: bool = False,
) -> list[Market]:
    """Return one market with `rates`, or else the built-in markets.

    Args:
        experiment: The spec that `rates` belong to. A list of rates does not need one.
        rates: A conversion rate per offer, or a file of rates per audience.
        market_names: The built-in markets to return without `rates`. Empty selects all.
        amounts: The amounts of the conversions at `rates`.
        is_best_offer: The objective of the spec that is generated if `experiment` is None.
    """
    rates_name = format_parameter("rates")
    if rates is None:
        if experiment:
            raise BadInput(
                f"{rates_name}: give the rates to assume for this spec, as a list or a file"
            )
        if amounts != NO_AMOUNTS:
            raise BadInput(f"{rates_name}: give the rates that the amounts belong to")
        return [create_builtin_market(name) for name in market_names or BUILTIN_MARKETS]
    if market_names:
        raise BadInput(f"give either {format_parameter('market_names')} or {rates_name}, not both")
    if isinstance(rates, Path):
        if experiment is None:
            raise BadInput(f"{rates_name}: a file of rates needs its spec")
        market = Market(experiment, *read_audience_rates(experiment, rates))
        return [_add_assumed_amounts(market, amounts, read_audience_amounts(experiment, rates))]
    if experiment is None:
        offers = [f"offer {index + 1}" for index in range(len(rates))]
        fields: dict[str, object] = {"name": "your rates", "goal": "conversion", "offers": offers}
        if is_best_offer:
            fields |= {"objective": "best_offer", "batches": {"count": DEFAULT_BATCH_COUNT}}
        experiment = Experiment.from_dict(fields)
    missing_context = np.full((1, len(experiment.covariates)), np.nan)
    market = Market(experiment, missing_context, np.ones(1), np.array([rates]))
    return [_add_assumed_amounts(market, amounts, None)]


def _add_assumed_amounts(
    market: Market, amounts: AssumedAmounts, file_amounts: FloatArray | None
) -> Market:
    amounts_name = format_parameter("amounts")
    if file_amounts is not None:
        if amounts.means:
            raise BadInput(f"{amounts_name}: the file of rates has amounts; omit this argument")
        return market.add_amounts(file_amounts, amounts.sd)
    if amounts.means:
        return market.add_amounts(expand_amounts(amounts.means, market.rates.shape[1]), amounts.sd)
    if market.experiment.uses_amounts or amounts.sd is not None:
        cause = "`outcome: value`" if amounts.sd is None else format_parameter("amount_sd")
        raise BadInput(
            f"{amounts_name}: {cause} needs each offer's mean amount; give them here, "
            "or in columns `OFFER amount` of a file of rates"
        )
    return market
