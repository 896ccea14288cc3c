"""The counting rules of `docs/counting.md`, in SQL. No duplicate or reordering changes a result.

Each of these temporary tables is built from those above it:

    linked     the unit of each linked id. Any other id's unit is its own `code`
    siblings   the pairs of units that a public link joins, but could not merge
    repeated   the units that have several rows. Most have one, and skip the next table
    touches    one row per decision or impression, without duplicates, and with its trial
    credits    one row per order, net of refunds, with the trial that it is attributed to

`no_offer_queries` adds the trials of no-offer assignments that last one batch.

Every step is within one alias set, so it can run on any bucket of whole sets.
"""

MAX_CLOCK_SKEW_SECONDS = 60

# A randomized no-offer assignment is counted as a control offer is, but is never shown.
IS_STICKY = "(offer IS NOT NULL OR randomized IS true)"
IS_ASSIGNMENT = f"is_first AND {IS_STICKY}"
NO_OFFER_NUMBER = 4095  # its `offer_number`; those of the offers count from 1

# `compute_spend` has the same rule for arrays.
SPEND = "coalesce(paid, cost, 0)::DECIMAL(38, 9)"

# A platform's assignment loses to one that the allocator makes within this time.
_TRACKER_DELAY = f"if(by_tracker, {MAX_CLOCK_SKEW_SECONDS}, 0)"

# Orders rows that would otherwise tie.
ROW_HASH = "hash(unit_id, decided_at, context, probability, randomized, unknown, restricted, cost)"


def select_with_units(table: str, condition: str = "true") -> str:
    """Return a query for the rows of `table` that meet `condition`, each with its `unit`."""
    return f"""
        SELECT {table}.*, {table}.rowid AS row_id, coalesce(linked.unit, code) AS unit
        FROM {table} LEFT JOIN linked USING (code) WHERE {condition}
    """


ALL_ROWS = select_with_units("impressions", "experiment = $experiment AND code IS NOT NULL")

# A row of the open batch, or one that the last fit could not use.
IS_RECENT = "(open_batch = $batch OR batch = $batch OR logged_at + $window > $fitted_as_of)"

# A group that a public link attached stays a unit of its own, if at that time both it and an
# earlier part of its set had an assignment.
CREATE_LINKED = f"""
    CREATE OR REPLACE TEMP TABLE linked AS
    WITH groups AS MATERIALIZED (
        SELECT set_code, group_code, coalesce(attached_at, '-inf') AS attached_at,
            min(logged_at) FILTER ({IS_ASSIGNMENT}) AS assigned_at
        FROM impressions JOIN members USING (code) WHERE experiment = $experiment GROUP BY ALL
    ), separate AS (
        SELECT group_code FROM groups g SEMI JOIN groups other
        ON g.set_code = other.set_code AND other.assigned_at < g.attached_at
            AND (other.attached_at, other.group_code) < (g.attached_at, g.group_code)
        WHERE g.assigned_at < g.attached_at
    )
    SELECT code, if(group_code IN (FROM separate), group_code, set_code) AS unit, set_code,
        attached_at
    FROM members SEMI JOIN groups USING (set_code);

    CREATE OR REPLACE TEMP TABLE siblings AS
    SELECT DISTINCT unnest([linked.unit, set_code]) AS unit,
        unnest([set_code, linked.unit]) AS sibling, attached_at
    FROM linked WHERE linked.unit <> set_code
"""
CREATE_EMPTY_LINKED = """
    CREATE OR REPLACE TEMP TABLE linked (code UBIGINT, unit UBIGINT);
    CREATE OR REPLACE TEMP TABLE siblings (unit UBIGINT, sibling UBIGINT, attached_at DOUBLE)
"""
HAS_SIBLING = "unit IN (SELECT unit FROM siblings)"

CREATE_REPEATED = f"""
    CREATE OR REPLACE TEMP TABLE repeated AS
    SELECT unit, count(*) AS row_count FROM ({ALL_ROWS})
    GROUP BY unit HAVING count(*) > 1 OR {HAS_SIBLING}
"""
CREATE_RECENT_REPEATED = f"""
    CREATE OR REPLACE TEMP TABLE repeated AS
    SELECT unit, count(*) AS row_count FROM ({ALL_ROWS})
    WHERE unit IN (SELECT unit FROM ({ALL_ROWS}) WHERE {IS_RECENT})
    GROUP BY unit HAVING count(*) > 1
"""
REPEATED_ROW_COUNT = "SELECT coalesce(sum(row_count), 0)::BIGINT FROM repeated"

SINGLE_ROWS = f"FROM ({ALL_ROWS}) ANTI JOIN repeated USING (unit)"

# `position` orders a unit's decisions: by time, with assignments first, and then arbitrarily but
# reproducibly. It is one number, since DuckDB needs many times the memory to compare structs.
_BUCKET_ROWS = f"""
    SELECT unit, id, row_id, logged_at, by_tracker, is_first, is_renewal, is_fallback, shown, cost,
        paid, batch, decided_at, offer IS NOT NULL AS has_offer,
        offer IS NULL AND randomized IS true AS is_no_offer,
        if(is_no_offer, {NO_OFFER_NUMBER}, coalesce(list_position($offers::TEXT[], offer), 0))
            ::USMALLINT AS offer_number,
        -- A record of format 1 does not say which batch was open.
        coalesce(open_batch, greatest(
            batch, len(list_filter($batch_starts::DOUBLE[], lambda s: s < logged_at)) - 1
        ))::INT AS current_batch,
        (((logged_at + {_TRACKER_DELAY}) * 1e6)::BIGINT::HUGEINT << 64) | (
            ((NOT is_first)::BIGINT << 62) | ((current_batch & 262143)::BIGINT << 44)
            | (offer_number::BIGINT << 32) | (hash(id, {ROW_HASH}) >> 32)::BIGINT
        ) AS position
    FROM ({ALL_ROWS})
    SEMI JOIN (FROM repeated WHERE unit % $bucket_count::UBIGINT = $bucket) USING (unit)
"""

# The rows of one request share an id, and its decision is the allocator's first assignment among
# them. An impression event that matches no decision becomes a copy of the unit's latest decision,
# or else of its first.
BUCKET_REQUESTS = f"""
    WITH bucket_rows AS NOT MATERIALIZED ({_BUCKET_ROWS}), substitutions AS (
        -- A tracker that names another offer than the decision's reports another impression.
        SELECT DISTINCT event.row_id FROM (FROM bucket_rows WHERE has_offer AND NOT by_tracker) d
        JOIN (FROM bucket_rows WHERE has_offer AND by_tracker) event USING (unit, id)
        WHERE event.offer_number <> d.offer_number
    ), grouped AS MATERIALIZED (
        SELECT unit, max(paid) AS paid, min(if(shown, current_batch, NULL)) AS shown_batch,
            arg_min(
                if(has_offer OR is_no_offer, row_id, NULL),
                position | ((2 * by_tracker::INT + (NOT is_first)::INT)::HUGEINT << 124)
            ) AS row_id,
            if(bool_or(is_fallback), min(if(shown AND by_tracker, logged_at, NULL)),
                min(if(shown, logged_at, NULL))) AS shown_at
        FROM bucket_rows
        GROUP BY unit, id, if(is_no_offer OR row_id IN (FROM substitutions), offer_number, 0)
    ), unmatched AS MATERIALIZED (
        FROM grouped WHERE row_id IS NULL AND shown_at IS NOT NULL
    ), candidates AS (
        SELECT unit, arg_max(row_id, position) AS row_id,
            if(logged_at = min(logged_at) OVER (PARTITION BY unit), '-inf', logged_at) AS since
        FROM bucket_rows SEMI JOIN (FROM grouped SEMI JOIN unmatched USING (unit)) USING (row_id)
        WHERE has_offer GROUP BY unit, logged_at
    ), matched AS MATERIALIZED (
        SELECT *, false AS is_copy FROM grouped WHERE row_id IS NOT NULL
        UNION ALL BY NAME
        SELECT u.* REPLACE (c.row_id AS row_id), true AS is_copy
        FROM unmatched u ASOF LEFT JOIN candidates c ON u.unit = c.unit AND u.shown_at >= c.since
    )
    SELECT m.* REPLACE (if(shown_at < logged_at, logged_at, shown_at) AS shown_at),
        logged_at AS time, is_first AND NOT is_copy AS is_assignment, is_renewal, offer_number,
        cost, batch, current_batch, decided_at, position
    FROM bucket_rows RIGHT JOIN matched m USING (row_id)
"""

# A start is the first decision of an assignment, from which its periods are counted. An impression
# that comes a window after its decision is a touch of its own. `trial` packs the numbers of the
# start, the period and the offer, and is null before the first start.
INSERT_TOUCHES = f"""
    INSERT INTO touches
    WITH requests AS MATERIALIZED (
        FROM ({BUCKET_REQUESTS}) WHERE row_id IS NOT NULL
    ), first_starts AS MATERIALIZED (
        SELECT unit, min(position) AS first_position, arg_min(time, position) AS first_at,
            min(decided_at) < max(decided_at) OR $ttl = 0 AS is_reassigned
        FROM requests WHERE is_assignment GROUP BY unit
    ), assignments AS (
        SELECT unit, decided_at, bool_or(is_renewal) AS is_renewal, min(position) AS position,
            arg_min(time, position) AS start_at
        FROM requests SEMI JOIN (FROM first_starts WHERE is_reassigned) USING (unit)
        WHERE is_assignment GROUP BY unit, decided_at, if($ttl = 0, row_id, 0)
    ), later_starts AS MATERIALIZED (
        SELECT unit, position AS start_position, start_at,
            row_number() OVER (PARTITION BY unit ORDER BY position) AS start_number
        FROM (
            SELECT *, max(decided_at) OVER (
                PARTITION BY unit ORDER BY position
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
            ) AS previous_at FROM assignments
        ) WHERE previous_at IS NOT NULL AND ($ttl = 0 OR (
            decided_at > previous_at AND (is_renewal OR decided_at - previous_at >= $ttl)
        ))
    ), anchored AS (
        SELECT * REPLACE (
            coalesce(start_position, first_position) AS start_position,
            coalesce(start_at, first_at) AS start_at,
            coalesce(start_number, if(position >= first_position, 0, NULL)) AS start_number
        ) FROM (
            -- Only the units that were assigned again need the sort of an ASOF join.
            FROM requests ANTI JOIN later_starts USING (unit)
            UNION ALL BY NAME
            SELECT r.*, s.* EXCLUDE (unit)
            FROM (FROM requests SEMI JOIN later_starts USING (unit)) r
            ASOF LEFT JOIN later_starts s ON r.unit = s.unit AND r.position >= s.start_position
        ) LEFT JOIN first_starts USING (unit)
    ), separated AS (
        SELECT * REPLACE (
            if(is_delayed, shown_at, time) AS time,
            if(is_delayed OR shown_at < time + $window, shown_at, NULL) AS shown_at,
            if(is_delayed, shown_batch, current_batch) AS current_batch,
            is_assignment AND NOT is_delayed AS is_assignment
        ) FROM (
            SELECT *, unnest(if(shown_at >= time + $window, [false, true], [false])) AS is_delayed
            FROM anchored
        )
    )
    SELECT unit, row_id, position, time, shown_at, offer_number,
        is_assignment AND position = start_position AS is_start, first_at,
        is_start AND start_number = 0 AS is_unit_start, if(is_unit_start, batch, current_batch),
        (start_number << 40) | offer_number
            | (least(greatest(floor((time - start_at) / $window), 0), 268435455)::BIGINT << 12),
        greatest(time, shown_at, start_at) + $window,
        if(shown_at IS NULL, NULL, paid), if(shown_at IS NULL, 0, coalesce(paid, cost, 0))
    FROM separated
"""

CREATE_TOUCHES = """
    CREATE OR REPLACE TEMP TABLE touches (
        unit UBIGINT, row_id BIGINT, position HUGEINT, time DOUBLE, shown_at DOUBLE,
        offer_number USMALLINT, is_start BOOL, first_at DOUBLE, is_unit_start BOOL, batch INT,
        trial BIGINT, matures_at DOUBLE, paid DOUBLE, spend DOUBLE
    )
"""

REFUND_MATCHES_ORDER = """
    r.unit = o.owner AND r.conversion_id IN (o.id, o.order_id) AND coalesce(r.goal, o.goal) = o.goal
"""


def select_refunds(orders: str) -> str:
    """Return a query for the refunds. One that matches none of `orders` also goes to siblings."""
    return f"""
        SELECT *, unit AS sender FROM ({select_with_units("refunds")})
        UNION ALL
        SELECT r.* REPLACE (sibling AS unit), r.unit FROM ({select_with_units("refunds")}) r
        JOIN siblings s ON r.unit = s.unit ANTI JOIN {orders} o ON {REFUND_MATCHES_ORDER}
    """


def _prefer_trusted(aggregate: str) -> str:
    return f"coalesce({aggregate} FILTER (NOT is_public), {aggregate})"


# A refund that names several conversions, by their `order_id`, is divided in proportion to them.
_REFUNDED_AMOUNTS = f"""
    SELECT owner, goal, id, bool_or(is_full) AS is_full, sum(amount::DECIMAL(38, 9)) AS amount
    FROM (
        SELECT o.owner, o.goal, o.id, bool_or(r.value IS NULL) AS is_full,
            coalesce(max(r.value) * (greatest(o.value, 0) / nullif(sum(greatest(o.value, 0))
                OVER (PARTITION BY o.owner, o.goal, r.conversion_id, r.id), 0)), 0) AS amount
        FROM own_orders o JOIN ({select_refunds("own_orders")}) r ON {REFUND_MATCHES_ORDER}
        GROUP BY o.owner, o.goal, o.id, o.value, r.conversion_id, r.id
    ) GROUP BY owner, goal, id
"""

# Between visits, a short window allows less skew, or its late conversions would all be credited.
SKEW_ALLOWANCE = f"least({MAX_CLOCK_SKEW_SECONDS}, if({{}} IS NULL, NULL, $window / 60))"

# Each order is sorted among its unit's touches, and takes the nearest that qualifies. One that
# follows a public link is also offered to its owner's siblings.
CREATE_CREDITS = f"""
    CREATE OR REPLACE TEMP TABLE credits AS
    WITH events AS MATERIALIZED (
        {select_with_units("conversions", "list_contains($goals::TEXT[], goal)")}
    ), candidates AS MATERIALIZED (
        FROM (
            SELECT unit, trial, ($offers::TEXT[])[offer_number] AS offer, position, time,
                if(offer_number = {NO_OFFER_NUMBER}, time, shown_at) AS shown_at, first_at
            FROM touches WHERE trial IS NOT NULL
            UNION ALL
            SELECT unit, 0, offer, 0, logged_at, if(shown, logged_at, NULL), logged_at
            {SINGLE_ROWS} WHERE is_first
        ) SEMI JOIN (SELECT unit FROM events UNION ALL SELECT unit FROM siblings) USING (unit)
    ), own_orders AS MATERIALIZED (
        SELECT unit AS owner, goal, id, {_prefer_trusted("max(order_id)")} AS order_id,
            {_prefer_trusted("min(time)")} AS time, count(*) AS deliveries,
            min(coalesce(arrived_at, time)) AS arrived_at, count(value) > 0 AS has_value,
            bool_and(is_public) AS is_public,
            coalesce({_prefer_trusted("max(value)")}, 0)::DECIMAL(38, 9) AS value
        FROM events SEMI JOIN (
            SELECT unit FROM candidates UNION ALL SELECT unit FROM no_offer_trials
        ) USING (unit) GROUP BY unit, goal, id
    ), refunded AS ({_REFUNDED_AMOUNTS}), orders AS (
        SELECT *, owner AS unit FROM own_orders
        UNION ALL
        SELECT o.*, sibling FROM own_orders o
        JOIN siblings s ON o.owner = s.unit AND o.time >= s.attached_at
        ANTI JOIN own_orders same ON same.owner = sibling AND same.goal = o.goal AND same.id = o.id
    ), timeline AS (
        SELECT unit, at_time AS time, position, at_time = shown_at AS is_shown,
            struct_pack(trial, offer, first_at, at_time) AS touch
        FROM (SELECT *, unnest(list_distinct([time, shown_at])) AS at_time FROM candidates)
        UNION ALL BY NAME
        FROM orders
    ), attributed AS (
        SELECT *, CASE
            WHEN time <= impression.at_time + $window THEN impression
            WHEN time <= previous.at_time + $window THEN previous
            WHEN time >= next.at_time - {SKEW_ALLOWANCE.format("previous")} THEN next
        END AS credited FROM (
            SELECT * EXCLUDE (touch),
                last_value(if(is_shown, touch, NULL) IGNORE NULLS) OVER earlier AS impression,
                last_value(touch IGNORE NULLS) OVER earlier AS previous,
                first_value(touch IGNORE NULLS) OVER later AS next
            FROM timeline
            WINDOW history AS (PARTITION BY unit ORDER BY time, position NULLS LAST),
                earlier AS (history ROWS UNBOUNDED PRECEDING),
                later AS (history ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING)
        ) WHERE deliveries IS NOT NULL
    )
    SELECT unit, owner, goal, id, order_id, time, arrived_at, deliveries, has_value, is_public,
        credited.trial AS trial, if(credited IS NULL, previous.offer, credited.offer) AS offer,
        previous.at_time AS previous_at,
        time <= credited.first_at + $window AND credited.at_time < credited.first_at + $window
            AS is_observed,
        coalesce(is_full OR (value > 0 AND amount >= value - 1e-7), false) AS is_refunded,
        if(value > 0, value - coalesce(amount, 0), value) AS value
    FROM attributed LEFT JOIN refunded USING (owner, goal, id)
"""

# An order stays in its owner's trial if it has one, so that a forged link moves none. Its other
# copies count only in observations, as a conversion sent with the same public key would.
RESOLVE_SIBLING_CREDITS = """
    CREATE OR REPLACE TEMP TABLE credits AS
    SELECT * EXCLUDE (is_counted)
        REPLACE (if(is_counted, trial, NULL) AS trial, if(is_counted, deliveries, 0) AS deliveries)
    FROM (
        SELECT *, row_number() OVER (
            PARTITION BY owner, goal, id
            ORDER BY trial IS NULL, unit <> owner, previous_at DESC NULLS LAST, unit
        ) = 1 AS is_counted FROM credits
    ) WHERE is_counted OR is_observed
"""
