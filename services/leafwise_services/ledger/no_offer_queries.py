"""The trials of no-offer assignments that last one batch, in SQL.

A unit can have several such assignments, and then a sticky one. They never take a conversion from
the trials of `trial_queries`, which also covers every unit that has only one row.
"""

from leafwise_services.ledger.trial_queries import (
    ALL_ROWS,
    IS_ASSIGNMENT,
    IS_STICKY,
    ROW_HASH,
    SINGLE_ROWS,
    SKEW_ALLOWANCE,
)

_DECISIONS = f"FROM ({ALL_ROWS}) SEMI JOIN repeated USING (unit) WHERE is_first AND NOT {IS_STICKY}"

FIRST_DECISION = f"{_DECISIONS} LIMIT 1"

CREATE_TRIALS = """
    CREATE OR REPLACE TEMP TABLE no_offer_trials (
        unit UBIGINT, row_id BIGINT, trial BIGINT, batch INT, started_at DOUBLE, last_at DOUBLE,
        is_start BOOL, is_repeat BOOL
    )
"""

# An assignment that follows an expired sticky one is a repeat. One that a sticky one meets in its
# batch and window lost to it.
# `trial` is negative and even, so that `trial - 1` can identify the observation.
INSERT_TRIALS = f"""
    INSERT INTO no_offer_trials
    WITH decisions AS MATERIALIZED ({_DECISIONS}), sticky AS (
        SELECT unit, min(batch) AS sticky_batch, min(decided_at) AS sticky_at
        FROM ({ALL_ROWS}) SEMI JOIN decisions USING (unit) WHERE {IS_ASSIGNMENT} GROUP BY unit
    ), requests AS (
        SELECT unit, row_id, batch, logged_at, {ROW_HASH} AS row_hash,
            if($ttl = 0, id, NULL) AS request_id,
            $ttl = 0 OR coalesce(batch < sticky_batch OR decided_at + $window <= sticky_at, true)
                AS is_new
        FROM decisions LEFT JOIN sticky USING (unit)
        WHERE is_new OR is_renewal OR decided_at - sticky_at >= $ttl
        QUALIFY row_number() OVER (PARTITION BY unit, id ORDER BY logged_at, batch, row_hash) = 1
    ), periods AS (
        SELECT *, floor(
            (logged_at - min(logged_at) OVER (PARTITION BY unit, batch, request_id)) / $window
        ) AS period FROM requests
    )
    SELECT unit, arg_min(row_id, (logged_at, row_hash)), -2 * min(row_id) - 2, batch,
        min(logged_at), max(logged_at), period = 0, period > 0 OR NOT is_new
    FROM periods GROUP BY unit, batch, request_id, period, is_new
"""

# A trial spans less than one window, so its first and last decision determine its conversions.
UPDATE_CREDITS = f"""
    CREATE OR REPLACE TEMP TABLE credits AS
    WITH trials AS MATERIALIZED (
        FROM no_offer_trials SEMI JOIN credits USING (unit) QUALIFY row_number() OVER (
            PARTITION BY unit, started_at ORDER BY last_at DESC, batch DESC, row_id
        ) = 1
    ), neighbors AS (
        SELECT c.*, previous.trial AS previous_trial, previous.last_at,
            next.trial AS next_trial, next.started_at AS next_at,
            greatest(previous_at, previous.last_at) AS latest_at
        FROM (FROM credits WHERE trial IS NULL) c
        ASOF LEFT JOIN trials previous ON c.unit = previous.unit AND c.time >= previous.started_at
        ASOF LEFT JOIN trials next ON c.unit = next.unit AND c.time < next.started_at
    ), attributed AS (
        SELECT *, CASE
            WHEN time <= last_at + $window THEN previous_trial
            WHEN time >= next_at - {SKEW_ALLOWANCE.format("latest_at")} THEN next_trial
        END AS credited FROM neighbors
    )
    FROM credits WHERE trial IS NOT NULL
    UNION ALL BY NAME
    SELECT * EXCLUDE (previous_trial, last_at, next_trial, next_at, latest_at, credited) REPLACE (
        credited AS trial, latest_at AS previous_at,
        if(credited IS NULL AND latest_at = previous_at, offer, NULL) AS offer
    ) FROM attributed
"""

# The share of the trials whose window holds the start of another assignment.
INTERRUPTED_SHARE = f"""
    SELECT count(*) / (
        (SELECT count(*) FROM no_offer_trials)
        + (SELECT count(*) {SINGLE_ROWS} WHERE is_first AND NOT {IS_STICKY})
    ) FROM no_offer_trials t SEMI JOIN (
        SELECT unit, started_at AS time FROM no_offer_trials WHERE is_start
        UNION ALL SELECT unit, time FROM touches WHERE is_start
    ) other ON t.unit = other.unit AND time > started_at AND time < last_at + $window
"""

_MEASURES = "false, 0, 0, 0, 0"  # shown, impressions, priced, paid and spend

# These have the columns of `outcome_queries.REPEATED_TRIALS`. One visit is one row with both roles.
TRIALS = f"""
    SELECT unit, trial, row_id, batch, started_at, last_at + $window, true,
        NOT is_repeat AND last_at = started_at, is_repeat, {_MEASURES}
    FROM no_offer_trials
"""
OBSERVATIONS = f"""
    SELECT unit, trial - 1, row_id, batch, started_at, started_at + $window, false, true, false,
        {_MEASURES}
    FROM no_offer_trials WHERE NOT is_repeat AND last_at > started_at
"""
OBSERVED_ORDERS = """
    SELECT orders.* REPLACE (trial - 1 AS trial)
    FROM orders JOIN no_offer_trials USING (unit, trial) WHERE time <= started_at + $window
"""
