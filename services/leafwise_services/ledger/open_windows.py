"""The ages of pending trials and the delays of conversions, allowing for reporting lag.

An upload that arrives at t has the conversions up to W(t), the latest event time that has arrived
by then. Ages are therefore measured up to a frontier, before which the conversions have arrived.
A conversion that earlier deliveries passed over counts as delayed until their frontier. With
real-time tracking, the frontier is the watermark and a delay is plain event time.

Where only some conversions lag, each trial has one of the two frontiers: that of its conversion, or
else one drawn by its unit's hash, with the probability that a conversion lags.
"""

from typing import NamedTuple

from leafwise.data.window_fractions import AGE_BIN_COUNT, BINS_PER_OCTAVE
from leafwise_services.ledger.outcome_queries import ORDERS
from leafwise_services.ledger.trial_tables import TrialTables

_MAX_DELIVERY_SECONDS = 600.0  # arrivals this close are one delivery, in any order
_MAX_DELIVERY_FRACTION = 0.01  # of `window`
_MIN_REAL_TIME_SHARE = 0.05  # of the conversions; with fewer, all count as lagged
_LAG_QUANTILE = 0.99

# Only attributed conversions count, and none is later than its arrival.
_ARRIVALS = f"""
    SELECT * EXCLUDE (visible_at, is_lagged), least(time, arrived_at) AS event_time,
        arrived_at - time > $delivery_seconds AS has_lag
    FROM ({ORDERS})
"""
_LAGGED_SHARE = f"SELECT avg(has_lag::INT) FROM ({_ARRIVALS}) WHERE arrived_at <= $as_of"
_PROMPT_ORDERS = f"SELECT *, event_time AS visible_at, false AS is_lagged FROM ({_ARRIVALS})"

# Beside real-time tracking, a public key could otherwise set the frontier with forged times.
_CLASSIFIED_ARRIVALS = f"""
    SELECT *, NOT $is_mixed OR (has_lag AND NOT is_public) AS is_lagged FROM ({_ARRIVALS})
"""
_LAGGED_ORDERS = f"""
    SELECT *, greatest(event_time, max(event_time) OVER (
        PARTITION BY is_lagged ORDER BY arrived_at
        RANGE BETWEEN UNBOUNDED PRECEDING AND $delivery_seconds PRECEDING
    )) AS visible_at FROM ({_CLASSIFIED_ARRIVALS})
"""
# The lagged conversions' frontier, and their share before it. One delivery is no evidence of a
# constant lag, so it counts as complete up to its arrival.
_LAGGED_FRONTIER = f"""
    WITH arrivals AS MATERIALIZED (FROM ({_CLASSIFIED_ARRIVALS}) WHERE arrived_at <= $as_of),
    lagged AS (
        SELECT greatest(
            if(max(arrived_at) - min(arrived_at) <= $delivery_seconds, min(arrived_at), NULL),
            max(event_time), $as_of - quantile_disc(arrived_at - event_time, {_LAG_QUANTILE})
        ) AS frontier FROM arrivals WHERE is_lagged
    )
    SELECT max(frontier), avg(is_lagged::INT) FROM arrivals, lagged WHERE event_time <= frontier
"""


class Visibility(NamedTuple):
    """Which conversions a fit can have seen."""

    orders: str  # a query with the columns of `outcome_queries.ORDERS`
    parameters: dict[str, object]  # of `orders` and `frontier`
    frontier: str = "$as_of"  # the SQL of each trial's frontier

    def build_keys(self, *, has_pending: bool = True) -> dict[str, str]:
        """Return the SQL of the group keys `mature`, `age_bin` and `delay_bin`.

        `age_bin` is null unless `has_pending`, and the trial is pending and began by its frontier.
        """
        frontier = self.frontier if has_pending else "$as_of"
        has_age = f"{has_pending} AND matures_at > {frontier} AND started_at <= {frontier}"
        return {
            "mature": f"matures_at <= {frontier}",
            "age_bin": f"if({has_age}, {_build_age_bin(frontier)}, NULL)",
            "delay_bin": f"if(converted, {_build_age_bin(f'least(visible_at, {frontier})')}, NULL)",
        }


def estimate_visibility(tables: TrialTables, as_of: float) -> Visibility:
    """Return what is visible at the watermark `as_of`. `tables` must have the goal's credits.

    A frontier is never before the latest of its conversions, so forged times cannot hide one.
    """
    seconds = min(_MAX_DELIVERY_SECONDS, _MAX_DELIVERY_FRACTION * tables.experiment.window_seconds)
    parameters: dict[str, object] = {"as_of": as_of, "delivery_seconds": seconds}
    [(lagged_share,)] = tables.query_rows(_LAGGED_SHARE, **parameters)
    if not lagged_share:
        return Visibility(_PROMPT_ORDERS, parameters)
    parameters["is_mixed"] = lagged_share <= 1 - _MIN_REAL_TIME_SHARE
    [(frontier, lagged_share)] = tables.query_rows(_LAGGED_FRONTIER, **parameters)
    if frontier is None:
        return Visibility(_LAGGED_ORDERS, parameters)
    parameters |= {"frontier": frontier, "lagged_share": lagged_share}
    # Folds and downsampling use the low bits of `unit`.
    is_lagged = "if(converted, is_lagged, (unit >> 44) < $lagged_share * (1 << 20))"
    return Visibility(_LAGGED_ORDERS, parameters, f"if({is_lagged}, $frontier, $as_of)")


def _build_age_bin(end_time: str) -> str:
    """Return SQL for `compute_age_bins` of the time from a trial's start to `end_time`."""
    fraction = f"least(greatest(({end_time} - started_at) / $window, 1e-9), 1)"
    index = f"ceil({BINS_PER_OCTAVE} * log2({fraction})) + {AGE_BIN_COUNT - 1}"
    return f"greatest({index}, 0)::TINYINT"
