"""The SQL that sums the tables of `trial_queries` into outcomes and totals.

Money is summed as decimals, since a sum of floats depends on its order. A `unit` is divided by a
UBIGINT, since with a signed divisor DuckDB takes 128 bits and many times as long.
"""

from leafwise.data.counts import CLUSTER_COUNT
from leafwise_services.ledger import no_offer_queries
from leafwise_services.ledger.trial_queries import (
    ALL_ROWS,
    BUCKET_REQUESTS,
    HAS_SIBLING,
    IS_ASSIGNMENT,
    IS_STICKY,
    NO_OFFER_NUMBER,
    SINGLE_ROWS,
    SPEND,
)

CLUSTER = f"if($ttl = 0, (unit % {CLUSTER_COUNT}::UBIGINT)::INT, NULL)"

# The orders that count. The last two columns matter only to a fit; see `open_windows`.
ORDERS = """
    SELECT *, time AS visible_at, false AS is_lagged FROM credits
    WHERE goal = $goal AND (trial IS NOT NULL OR is_observed) AND NOT is_refunded
"""

_ORDER_SUMS = """
    sum(value) AS value, bool_or(has_value) AS valued, min(visible_at) AS visible_at,
    bool_and(is_lagged) AS is_lagged
"""

_MEASURES = """
    count(shown_at) > 0 AS shown, count(shown_at) AS impressions, count(paid) AS priced,
    coalesce(sum(paid::DECIMAL(38, 9)), 0) AS paid,
    sum(spend::DECIMAL(38, 9)) AS spend
"""

# With a TTL of 0, each assignment's trial is an observation. Otherwise a unit has one observation,
# with no `trial`: the window after its first assignment.
REPEATED_TRIALS = f"""
    SELECT unit, trial, arg_min(row_id, position) AS row_id, min(batch) AS batch,
        min(time) AS started_at, max(matures_at) AS matures_at, true AS is_trial,
        $ttl = 0 AND bool_or(is_start) AS is_observation, NOT bool_or(is_unit_start) AS is_repeat,
        {_MEASURES}
    FROM touches WHERE trial IS NOT NULL GROUP BY unit, trial
"""
_REPEATED_OBSERVATIONS = f"""
    SELECT unit, NULL AS trial, any_value(row_id) FILTER (is_unit_start),
        any_value(batch) FILTER (is_unit_start), first_at, first_at + $window, false, true, false,
        {_MEASURES}
    FROM (
        SELECT * REPLACE (
            if(is_observed, shown_at, NULL) AS shown_at, if(is_observed, paid, NULL) AS paid,
            if(is_observed, spend, 0) AS spend
        ) FROM (SELECT *, shown_at < first_at + $window AS is_observed FROM touches)
    ) WHERE trial IS NOT NULL AND $ttl > 0 GROUP BY unit, first_at
"""

_ASSIGNMENT_COLUMNS = "unit_id, offer, probability, context, unknown"


def select_outcomes(*, has_repeats: bool, has_observations: bool, orders: str = ORDERS) -> str:
    """Return a query for the trials and observations, with their outcomes.

    Args:
        has_repeats: Whether `repeated` has any rows. If not, a simpler query suffices.
        has_observations: Whether to return observations too. If not, no row has that role.
        orders: A query with the columns of `ORDERS`.
    """
    singles = f"""
        SELECT unit, {_ASSIGNMENT_COLUMNS}, batch, randomized, restricted, logged_at AS started_at,
            logged_at + $window AS matures_at, true AS is_trial,
            {has_observations} AS is_observation, false AS is_repeat, shown,
            shown::BIGINT AS impressions, (shown AND paid IS NOT NULL)::BIGINT AS priced,
            if(shown, coalesce(paid, 0), 0)::DECIMAL(38, 9) AS paid,
            if(shown, {SPEND}, 0) AS spend,
            value IS NOT NULL AS converted, coalesce(value, 0) AS value,
            valued IS true AS valued, visible_at, is_lagged, 0 AS pairs, {IS_STICKY} AS is_sticky
        FROM ({SINGLE_ROWS} WHERE is_first)
        LEFT JOIN (SELECT unit, {_ORDER_SUMS} FROM orders GROUP BY unit) USING (unit)
    """
    rows, observed_sums = REPEATED_TRIALS, ""
    if has_observations:
        # One visit is one row with both roles, also if its record was delivered twice.
        rows = f"""
            WITH single_visits AS MATERIALIZED (
                SELECT unit FROM touches WHERE trial IS NOT NULL GROUP BY unit
                HAVING count(*) = 1 AND max(matures_at) = max(first_at) + $window
                    AND NOT {HAS_SIBLING}
            )
            SELECT * REPLACE (is_observation OR unit IN (FROM single_visits) AS is_observation)
            FROM ({REPEATED_TRIALS})
            UNION ALL
            FROM ({_REPEATED_OBSERVATIONS}) ANTI JOIN single_visits USING (unit)
            UNION ALL {no_offer_queries.OBSERVATIONS}
        """
        observed_sums = f"""
            UNION ALL
            SELECT unit, NULL, {_ORDER_SUMS}, 0 FROM orders WHERE is_observed GROUP BY unit
            UNION ALL
            SELECT unit, trial, {_ORDER_SUMS}, 0 FROM ({no_offer_queries.OBSERVED_ORDERS})
            GROUP BY unit, trial
        """
    is_observation = "is_observation" if has_observations else "false"
    repeats = f"""
        UNION ALL
        SELECT t.unit, {_ASSIGNMENT_COLUMNS}, t.batch,
            randomized AND (t.is_observation OR NOT is_repeat), restricted, started_at, matures_at,
            is_trial, {is_observation}, is_repeat, t.shown, impressions, priced, t.paid, spend,
            value IS NOT NULL, coalesce(value, 0), valued IS true, visible_at, is_lagged,
            coalesce(pairs, 0), {IS_STICKY}
        FROM ({rows} UNION ALL {no_offer_queries.TRIALS}) t
        JOIN impressions i ON i.rowid = t.row_id AND experiment = $experiment
        LEFT JOIN (
            SELECT unit, trial, {_ORDER_SUMS},
                row_number() OVER (PARTITION BY unit, offer ORDER BY min(time), trial) - 1 AS pairs
            FROM orders WHERE trial IS NOT NULL GROUP BY unit, trial, offer {observed_sums}
        ) o ON o.unit = t.unit AND o.trial IS NOT DISTINCT FROM t.trial
    """
    return f"WITH orders AS NOT MATERIALIZED ({orders}) {singles} {repeats if has_repeats else ''}"


def select_mature_outcomes(*, has_repeats: bool) -> str:
    """Return a query for each mature trial and observation, under its unit's first assigned id.

    `value` is null where no conversion has an amount.
    """
    return f"""
        WITH outcomes AS MATERIALIZED (
            {select_outcomes(has_repeats=has_repeats, has_observations=True)}
        ), first_ids AS (
            SELECT unit, arg_min(unit_id, (is_repeat, started_at, unit_id)) AS id
            FROM outcomes SEMI JOIN linked USING (unit) GROUP BY unit
        )
        SELECT * EXCLUDE (
            unit, id, started_at, matures_at, valued, visible_at, is_lagged, pairs, is_sticky
        ) REPLACE (
            coalesce(id, unit_id) AS unit_id, spend::DOUBLE AS spend,
            if(converted AND NOT valued, NULL, value::DOUBLE) AS value,
            paid::DOUBLE AS paid, priced::BIGINT AS priced, impressions::BIGINT AS impressions,
            converted::TINYINT AS converted, coalesce(restricted, false) AS restricted
        ), started_at AS decided_at, {CLUSTER} AS cluster
        FROM outcomes LEFT JOIN first_ids USING (unit) WHERE matures_at <= $as_of
        ORDER BY started_at, coalesce(id, unit_id), batch, is_repeat, offer, is_observation,
            matures_at, outcomes.spend, probability, context
    """


# Counts outside the groups: units with a pending trial of an offer, units with no first trial of
# one, and the impressions and spend of decisions that precede their unit's first assignment.
TOTALS = f"""
    WITH singles AS NOT MATERIALIZED ({SINGLE_ROWS}), offered AS NOT MATERIALIZED (
        FROM touches WHERE offer_number <> {NO_OFFER_NUMBER}
    ), outside AS (
        SELECT spend::DECIMAL(38, 9) AS spend FROM touches
        WHERE trial IS NULL AND shown_at IS NOT NULL
        UNION ALL
        SELECT {SPEND} FROM singles WHERE shown AND NOT is_first AND offer IS NOT NULL
    )
    SELECT (
        SELECT count(DISTINCT unit) FROM offered WHERE trial IS NOT NULL AND matures_at > $as_of
    ) + (
        SELECT count(*) FROM singles
        WHERE is_first AND offer IS NOT NULL AND logged_at + $window > $as_of
    ), (
        SELECT count(DISTINCT unit) FROM ({ALL_ROWS})
        ANTI JOIN (FROM offered WHERE is_unit_start OR first_at IS NULL) USING (unit)
        WHERE offer IS NULL AND NOT by_tracker
    ),
    count(*), coalesce(sum(spend), 0)::DOUBLE FROM outside
"""

# Linked ids can each have had an assignment.
CONFLICT_COUNT = f"""
    SELECT count(DISTINCT code) FROM (
        SELECT code, offer, decided_at, is_renewal, lag(offer) OVER history AS previous_offer,
            lag(decided_at) OVER history AS previous_at
        FROM (
            SELECT DISTINCT code, offer, decided_at, is_renewal
            FROM impressions SEMI JOIN repeated ON code = unit ANTI JOIN linked USING (code)
            WHERE experiment = $experiment AND {IS_ASSIGNMENT}
        ) WINDOW history AS (PARTITION BY code ORDER BY decided_at, is_renewal, offer)
    ) WHERE offer IS DISTINCT FROM previous_offer
        AND NOT is_renewal AND decided_at - previous_at < $ttl
"""

_SUM_SPEND = f"""
    SELECT coalesce(sum({SPEND}), 0), coalesce(sum({SPEND}) FILTER (shown_at >= $day), 0)
    FROM ({{}}) WHERE shown_at IS NOT NULL
"""
SINGLE_SPEND = _SUM_SPEND.format(f"SELECT *, if(shown, logged_at, NULL) AS shown_at {SINGLE_ROWS}")
BUCKET_SPEND = _SUM_SPEND.format(BUCKET_REQUESTS)
