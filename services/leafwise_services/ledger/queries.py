"""The ledger's SQL that does not depend on trials. `trial_queries` has the counting rules."""

from leafwise_services.ledger.trial_queries import IS_STICKY

# By offer, in a 1/`$interval` sample: units, conversions, and contexts seen once and twice.
PILOT_SAMPLE = """
    WITH units AS (
        SELECT min(offer) FILTER (is_first) AS offer, min(context) AS context,
            unit_id IN (SELECT unit_id FROM conversions WHERE goal = $goal) AS converted
        FROM impressions WHERE experiment = $experiment AND code % $interval::UBIGINT = 0
        GROUP BY unit_id HAVING bool_or(shown) AND min(decided_at) <= $usable_before
    ), groups AS (
        SELECT offer, count(*) AS units, count(*) FILTER (converted) AS conversions
        FROM units WHERE offer IS NOT NULL GROUP BY offer, context
    )
    SELECT sum(units)::BIGINT, sum(conversions)::BIGINT,
        count(*) FILTER (units = 1), count(*) FILTER (units = 2)
    FROM groups GROUP BY offer
"""

# Every trial and observation matures one window after some row, so this is a lower bound.
NEXT_MATURITY = """
    SELECT min(logged_at) + $window FROM impressions
    WHERE experiment = $experiment AND logged_at + $window > $as_of
"""

BATCH_START_TIMES = """
    SELECT min(opened_at) FROM policies WHERE experiment = $experiment GROUP BY batch ORDER BY batch
"""

LATEST_REJECTIONS = "FROM rejected WHERE time IS NOT NULL ORDER BY ALL DESC LIMIT 8"

POLICY_HISTORY = """
    SELECT record FROM policies WHERE experiment = $experiment AND batch = coalesce($batch, batch)
    ORDER BY sequence
"""

# The imported batches whose chunks have all arrived.
_COMPLETE_IMPORTS = """
    SELECT experiment, file, piece, parts, min(source) AS source, min(batch) AS batch,
        min(time) AS time
    FROM imports WHERE position = 0 AND {condition}
    GROUP BY experiment, file, piece, parts HAVING count(DISTINCT number) = parts
    QUALIFY row_number() OVER (PARTITION BY experiment, file, piece ORDER BY parts) = 1
"""
_IMPORTED_GROUPS = f"""
    SELECT true AS mature, true AS kept, context::TEXT AS context, NULL::TEXT AS unknown,
        w.batch, w.time, NULL::INT AS fold, coalesce(value_squared, 'nan') AS value_squared,
        i.* EXCLUDE (context, batch, time, value_squared, source) REPLACE (
            coalesce(is_trial, true) AS is_trial, coalesce(is_observation, true) AS is_observation,
            coalesce(is_repeat, false) AS is_repeat,
            coalesce(repeat_conversion_pairs, 0) AS repeat_conversion_pairs,
            coalesce(valued_conversions, if(value = 0, 0, conversions)) AS valued_conversions
        )
    FROM imports i JOIN ({_COMPLETE_IMPORTS}) w USING (experiment, file, piece, parts)
    WHERE {{condition}} AND {{goal_condition}}
    QUALIFY row_number() OVER (
        PARTITION BY experiment, goal, file, piece, number, position ORDER BY i.time
    ) = 1
"""
_IS_OWN = "experiment = $experiment"

IMPORTED_SOURCES = f"""
    SELECT source, piece FROM ({_COMPLETE_IMPORTS.format(condition=_IS_OWN)}) ORDER BY ALL
"""

IMPORTED_COUNTS = f"""
    SELECT * EXCLUDE (experiment, goal)
    FROM ({_IMPORTED_GROUPS.format(condition=_IS_OWN, goal_condition="goal = $goal")})
    ORDER BY file, piece, number, position
"""

IMPORTED_PROGRESS = f"""
    SELECT coalesce(sum(units) FILTER (batch = $batch), 0)::BIGINT,
        coalesce(sum(units) FILTER (time > $fitted_as_of), 0)::BIGINT
    FROM ({IMPORTED_COUNTS}) WHERE is_trial
"""

# The trials of many experiments' open batches, and the mature ones, in one scan. It is an estimate
# for units that have aliases or overrides.
OPEN_BATCHES = f"""
    WITH batches AS (
        SELECT unnest(range(len($names::TEXT[]))) AS index, unnest($names::TEXT[]) AS experiment,
            unnest($batches::INT[]) AS batch, unnest($goals::TEXT[]) AS goal,
            unnest($windows::DOUBLE[]) AS seconds, unnest($start_times::DOUBLE[]) AS opened_at
    ), counts AS (
        SELECT index, 1 AS units, max(logged_at + seconds) <= $as_of AS mature
        FROM impressions i JOIN batches b USING (experiment)
        WHERE is_first
            AND (logged_at + seconds > opened_at OR coalesce(open_batch, i.batch) = b.batch)
        GROUP BY index, b.batch, code, offer, if(by_tracker, NULL, decided_at),
            if({IS_STICKY}, floor((logged_at - decided_at) / seconds), 0)
        HAVING min(coalesce(open_batch, i.batch)) = b.batch
        UNION ALL
        SELECT index, units, true
        FROM ({_IMPORTED_GROUPS.format(condition="true", goal_condition="true")})
        JOIN batches USING (experiment, batch, goal) WHERE is_trial
    )
    SELECT coalesce(sum(units), 0)::BIGINT, coalesce(sum(units) FILTER (mature), 0)::BIGINT
    FROM batches LEFT JOIN counts USING (index) GROUP BY index ORDER BY index
"""

DECISION_ROW_COUNT = "SELECT count(*) FROM impressions"

EXPERIMENT_ROW_COUNT = """
    SELECT (SELECT count(*) FROM impressions WHERE experiment = $experiment)
        + (SELECT count(*) FROM imports WHERE experiment = $experiment)
"""

# It changes with each conversion, refund or link of the experiment's units.
OUTCOME_VERSION = """
    WITH own AS NOT MATERIALIZED (SELECT code FROM impressions WHERE experiment = $experiment),
    own_members AS MATERIALIZED (
        FROM members WHERE set_code IN (SELECT set_code FROM members SEMI JOIN own USING (code))
    )
    SELECT count(*), (SELECT coalesce(max(revision), 0) FROM own_members) FROM (
        SELECT code FROM conversions WHERE list_contains($goals::TEXT[], goal)
        UNION ALL SELECT code FROM refunds
    ) SEMI JOIN (FROM own UNION ALL SELECT code FROM own_members) USING (code)
"""

LATEST_POLICIES = "SELECT experiment, arg_max(record, sequence) FROM policies GROUP BY 1 ORDER BY 1"

POLICY_RECORD = """
    SELECT arg_max(record, sequence) FROM policies
    WHERE experiment = $experiment AND sequence = coalesce($sequence, sequence)
"""

BATCH_START_RECORD = """
    SELECT arg_min(record, sequence) FROM policies
    WHERE experiment = $experiment AND batch = $batch
"""

HAS_ASSIGNMENTS = """
    SELECT EXISTS (FROM impressions WHERE experiment = $experiment AND offer IS NOT NULL)
        OR EXISTS (FROM imports WHERE experiment = $experiment)
"""

HAS_DECISIONS_BETWEEN = """
    SELECT EXISTS (
        FROM impressions
        WHERE experiment = $experiment AND NOT by_tracker AND logged_at BETWEEN $start AND $end
    )
"""

NEW_ROW_COUNTS = "SELECT experiment, count(*) FROM impressions WHERE rowid >= $since_row GROUP BY 1"
