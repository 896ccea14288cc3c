"""Seeded families of markets whose true rates are known."""

from collections.abc import Callable
from functools import partial
from math import inf
from pathlib import Path

import numpy as np

from markets import additional, real, shops, standard, wear_out
from markets.synthetic_market import SyntheticMarket

MarketBuilder = Callable[[np.random.Generator], SyntheticMarket]

# A market's position selects its random stream, so add new markets at the end.
_STANDARD: dict[str, MarketBuilder] = {
    "paper": standard.build_paper_market,
    "flat": standard.build_flat_market,
    "segments": standard.build_segments_market,
    "smooth": standard.build_smooth_market,
    "costly": standard.build_costly_market,
    "many": standard.build_many_offers_market,
    "drift": standard.build_drift_market,
}
_ADDITIONAL: dict[str, MarketBuilder] = {
    "common": additional.build_common_conversions_market,
    "rare": additional.build_rare_conversions_market,
    "weak": additional.build_weak_effects_market,
    "strong": additional.build_strong_effects_market,
    "correlated": additional.build_correlated_market,
    "gaps": additional.build_missing_values_market,
    "wide": additional.build_high_cardinality_market,
    "crossed": additional.build_interaction_market,
    "turning": additional.build_change_point_market,
    "cluttered": additional.build_noise_covariates_market,
}
_BUILDERS = _STANDARD | _ADDITIONAL

# Each of these has the rates of a standard market, and a function that adds amounts or delays.
_AMOUNTS = {
    "basket": ("segments", shops.add_amounts),
    "coupon": ("flat", partial(shops.add_amounts, depth=1)),
    "whales": ("smooth", partial(shops.add_amounts, sigma=1.5)),
    "constant": ("segments", shops.add_amount_noise),
}
_DELAYS = {
    "equal_delay": ("segments", shops.add_equal_delays),
    "slow_winner": ("flat", shops.add_slow_winner),
    "slow_segment": ("segments", shops.add_segment_delays),
    "slow_basket": ("segments", shops.add_amounts_and_delays),
}
SHOP_MARKETS = _AMOUNTS | _DELAYS
REAL_MARKETS = {
    "hillstrom": real.load_hillstrom,
    "loans": real.load_loans,
    "bonus": real.load_bonus,
}
WEAR_OUT_MARKETS = {
    name + suffix: partial(wear_out.build_wear_out_market, duration, has_covariates=bool(suffix))
    for suffix in ("", "_covariates")
    for name, duration in (("sudden", 1), ("gradual", 7), ("stationary", inf))
}
GROUPS = {
    "standard": list(_STANDARD),
    "further": list(_ADDITIONAL),
    "amounts": list(_AMOUNTS),
    "delays": list(_DELAYS),
    "real": list(REAL_MARKETS),
    "wear-out": list(WEAR_OUT_MARKETS),
}


def build_market(name: str, seed: int, data_directory: Path = Path()) -> SyntheticMarket:
    """Build the market `name` from `seed`. A real one reads its file in `data_directory`."""
    if name in REAL_MARKETS:
        return real.build_real_market(REAL_MARKETS[name], data_directory, seed)
    if name in WEAR_OUT_MARKETS:
        return WEAR_OUT_MARKETS[name]()
    if name in SHOP_MARKETS:
        rates_name, extend_shop = SHOP_MARKETS[name]
        rng = np.random.default_rng([100 + list(SHOP_MARKETS).index(name), seed])
        return extend_shop(shops.ShopMarket.from_market(build_market(rates_name, seed)), rng)
    return _BUILDERS[name](np.random.default_rng([list(_BUILDERS).index(name), seed]))


def create_generators(name: str, seed: int) -> tuple[np.random.Generator, np.random.Generator]:
    """Return the generators of the traffic and of the learner, for a run in the market `name`."""
    if name in SHOP_MARKETS:
        return np.random.default_rng([3, seed]), np.random.default_rng([4, seed])
    stream_index = list(_BUILDERS).index(name if name in _BUILDERS else "segments")
    return np.random.default_rng([1, stream_index, seed]), np.random.default_rng([2, seed])
