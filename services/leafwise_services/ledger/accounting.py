"""Event accounting: what became of each tracking event that concerns one experiment."""

from collections.abc import Collection
from math import inf

from leafwise.core.fields import normalize_name
from leafwise.experiment import Experiment
from leafwise.reporting.totals import EventCounts, EventGroup, EventType, WindowCoverage
from leafwise_services.contracts.policy_records import PolicyVersion
from leafwise_services.ledger import queries
from leafwise_services.ledger.trial_queries import (
    ALL_ROWS,
    IS_ASSIGNMENT,
    MAX_CLOCK_SKEW_SECONDS,
    REFUND_MATCHES_ORDER,
    SINGLE_ROWS,
    select_refunds,
    select_with_units,
)
from leafwise_services.ledger.trial_tables import TrialTables

# Each query returns goal, offer, status, the number of distinct events, and that of deliveries.

# An unattributed conversion is left to another experiment that decided for the unit in between.
_ORDERS = f"""
    WITH unattributed AS MATERIALIZED (
        FROM credits WHERE trial IS NULL AND deliveries > 0
    ), other_experiments AS (
        SELECT unnest($sharing_names::TEXT[]) AS experiment, unnest($shared_goals::TEXT[]) AS goal
    ), other_decisions AS (
        SELECT unit, goal, logged_at FROM ({select_with_units("impressions")})
        JOIN other_experiments USING (experiment) SEMI JOIN unattributed USING (unit)
    )
    SELECT goal, offer, status, count(*), sum(deliveries) FROM (
        SELECT goal, offer, 'accepted' AS status, deliveries FROM credits WHERE trial IS NOT NULL
        UNION ALL
        SELECT goal, offer, unnest(CASE
            WHEN previous_at IS NULL THEN ['unmatched']
            WHEN (unit, goal) IN (SELECT (unit, goal) FROM credits WHERE trial IS NOT NULL)
                THEN ['late', 'late_repeats']
            ELSE ['late']
        END), deliveries
        FROM unattributed c ANTI JOIN other_decisions d
        ON c.unit = d.unit AND c.goal = d.goal AND d.logged_at
            BETWEEN coalesce(previous_at + $window, '-inf') AND time + {MAX_CLOCK_SKEW_SECONDS}
        WHERE previous_at IS NOT NULL OR time >= $start
    ) GROUP BY ALL
"""

# The conversions that are not in `credits`. Each is unmatched, or belongs to another experiment.
_UNCREDITED_CONVERSIONS = f"""
    WITH uncredited AS MATERIALIZED (
        SELECT c.*, coalesce(set_code, code) AS set_code
        FROM ({select_with_units("conversions", "time >= $start AND time < $end")}) c
        LEFT JOIN members USING (code)
        ANTI JOIN credits o ON o.owner = c.unit AND o.goal = c.goal
        WHERE NOT list_contains($other_goals::TEXT[], goal)
    ), owners AS (
        SELECT set_code, bool_or(experiment = $experiment) AS is_own,
            bool_or(experiment <> $experiment) AS is_other
        FROM (
            SELECT experiment, coalesce(set_code, code) AS set_code
            FROM impressions LEFT JOIN members USING (code)
        ) SEMI JOIN uncredited USING (set_code) GROUP BY set_code
    )
    SELECT own_goal, NULL, status, count(DISTINCT (unit, goal, id)), count(*) FROM (
        SELECT *, if(list_contains($goals::TEXT[], goal), goal, NULL) AS own_goal,
            if(is_other AND NOT (is_own AND own_goal IS NULL), 'elsewhere', 'unmatched') AS status
        FROM uncredited LEFT JOIN owners USING (set_code)
    ) GROUP BY own_goal, status
"""
_OTHER_GOALS = """
    SELECT NULL, NULL, 'elsewhere', count(*), count(*) FROM conversions
    WHERE time >= $start AND time < $end AND list_contains($other_goals::TEXT[], goal)
    HAVING count(*) > 0
"""

_IMPRESSIONS = f"""
    WITH events AS MATERIALIZED (
        SELECT unit, id, offer FROM ({ALL_ROWS}) WHERE by_tracker AND NOT is_fallback
    ), served AS (
        SELECT DISTINCT unit FROM ({ALL_ROWS}) SEMI JOIN events USING (unit) WHERE offer IS NOT NULL
    )
    SELECT NULL, NULL, if(served.unit IS NULL, 'unmatched', 'accepted') AS status,
        count(DISTINCT (events.unit, id)), count(*)
    FROM events LEFT JOIN served ON events.unit = served.unit GROUP BY status
"""

# The refund of an order that this experiment was not credited with does not concern it.
_REFUNDS = f"""
    WITH own AS (
        SELECT sender, unit, conversion_id, id, max(goal) AS goal, min(time) AS time,
            count(*) AS deliveries
        FROM ({select_refunds("credits")}) SEMI JOIN ({ALL_ROWS}) USING (unit)
        WHERE goal IS NULL OR list_contains($goals::TEXT[], goal) GROUP BY ALL
    ), matched AS (
        SELECT coalesce(min(o.goal), min(r.goal)) AS goal, min(r.time) AS time,
            max(r.deliveries) AS deliveries, count(o.unit) > 0 AS has_order,
            count(trial) > 0 AS has_trial, min(offer) FILTER (trial IS NOT NULL) AS offer
        FROM own r LEFT JOIN credits o ON {REFUND_MATCHES_ORDER}
        GROUP BY sender, r.conversion_id, r.id
    )
    SELECT goal, offer, if(has_order, 'accepted', 'unmatched'), count(*), sum(deliveries)
    FROM matched WHERE has_trial OR (NOT has_order AND time >= $start AND time < $end)
    GROUP BY ALL
"""

# By assigned offer, in the batches that have every active offer: the fields of `WindowCoverage`.
_WINDOW_COVERAGE = f"""
    WITH units AS MATERIALIZED (
        FROM (
            SELECT unit, offer, batch, randomized {SINGLE_ROWS} WHERE {IS_ASSIGNMENT}
            UNION ALL
            SELECT unit, offer, i.batch, randomized FROM touches
            JOIN impressions i ON i.rowid = row_id AND experiment = $experiment WHERE is_unit_start
        ) WHERE randomized AND list_contains($active_names::TEXT[], offer)
    ), converters AS (
        SELECT unit, bool_or(is_observed IS true) AS is_observed FROM credits
        WHERE goal = $goal AND offer IS NOT NULL AND NOT is_refunded GROUP BY unit
    )
    SELECT offer, count(*), count(*) FILTER (is_observed), count(*) FILTER (NOT is_observed)
    FROM units LEFT JOIN converters USING (unit)
    WHERE batch >= (SELECT max(b) FROM (SELECT min(batch) AS b FROM units GROUP BY offer))
    GROUP BY offer
"""

# The last branch counts malformed lines of the log.
_REJECTIONS = """
    SELECT sample ->> 'type', sample ->> 'experiment', sample ->> 'goal',
        time >= $start AND time < $end, count(*)
    FROM rejected GROUP BY ALL
    UNION ALL
    SELECT NULL, NULL, NULL, true, (SELECT count(*) FROM conversions WHERE code IS NULL)
        + (SELECT count(*) FROM impressions WHERE code IS NULL)
"""

_HAS_EVENTS = """
    SELECT EXISTS (FROM impressions WHERE experiment = $experiment AND by_tracker),
        EXISTS (FROM refunds),
        $ttl > 0 AND EXISTS (FROM credits WHERE offer IS NOT NULL AND is_observed IS NOT true)
"""


def count_events(
    tables: TrialTables, current: PolicyVersion, experiments: Collection[Experiment]
) -> list[EventGroup]:
    """Return the event counts of the experiment of `tables`, by type, goal and offer.

    Args:
        tables: The experiment's tables, which must cover every unit.
        current: Its latest version.
        experiments: Every experiment in the log.
    """
    experiment = tables.experiment
    goals = experiment.normalized_goals
    goal_names = dict(zip(goals, (experiment.goal, *experiment.secondary_goals), strict=True))
    others = [
        (other.name, goal)
        for other in experiments
        if other.name != experiment.name
        for goal in other.normalized_goals
    ]
    other_names, other_goals = {name for name, _ in others}, {g for _, g in others} - set(goals)
    [(created_at,), *_] = tables.query_rows(queries.BATCH_START_TIMES)
    parameters = {
        "goals": goals,
        "other_goals": list(other_goals),
        "sharing_names": [name for name, goal in others if goal in goals],
        "shared_goals": [goal for _, goal in others if goal in goals],
        # Events that match nothing count only from this period.
        "start": created_at - max(experiment.window_seconds, MAX_CLOCK_SKEW_SECONDS),
        "end": current.record.opened_at if current.policy.finished else inf,
    }
    groups: dict[tuple[EventType, str | None, str | None], EventGroup] = {}

    def get_group(event_type: EventType, goal: str | None, offer: str | None) -> EventGroup:
        goal = goal_names.get(goal or "")
        group = EventGroup(type=event_type, goal=goal, offer=offer)
        return groups.setdefault((event_type, goal, offer), group)

    tables.create_credits(goals)
    [(has_impression_events, has_refunds, has_later_orders)] = tables.query_rows(_HAS_EVENTS)
    statements: list[tuple[EventType, str, bool]] = [
        ("conversion", _ORDERS, True),
        ("conversion", _UNCREDITED_CONVERSIONS, True),
        ("conversion", _OTHER_GOALS, bool(other_goals)),
        ("impression", _IMPRESSIONS, has_impression_events),
        ("refund", _REFUNDS, has_refunds),
    ]
    for event_type, query, is_needed in statements:
        rows = tables.query_rows(query, **parameters) if is_needed else []
        for goal, offer, status, distinct_count, delivery_count in rows:
            group = get_group(event_type, goal, offer)
            setattr(group, status, getattr(group, status) + distinct_count)
            if status in EventCounts.model_fields:
                group.duplicate += delivery_count - distinct_count

    active_names = [experiment.offer_names[index] for index in experiment.active_offer_indices]
    rows = (
        tables.query_rows(_WINDOW_COVERAGE, active_names=active_names) if has_later_orders else []
    )
    for offer, unit_count, in_window_count, later_count in rows:
        get_group("conversion", goals[0], offer).coverage = WindowCoverage(
            units=unit_count, converted=in_window_count, converted_later=later_count
        )

    for sent_type, name, goal, is_in_period, count in tables.query_rows(_REJECTIONS, **parameters):
        name, goal = (name or "").strip(), normalize_name(goal or "")
        could_be_own = is_in_period and name not in other_names and goal not in other_goals
        if count and (name == experiment.name or could_be_own):
            get_group(_classify_rejection(sent_type), goal, None).rejected += count
    goal_ranks = {goal: rank for rank, goal in enumerate([*goal_names.values(), None])}
    offer_ranks = {offer: rank for rank, offer in enumerate([*experiment.offer_names, None])}
    return sorted(
        groups.values(),
        key=lambda group: (group.type, goal_ranks[group.goal], offer_ranks.get(group.offer, -1)),
    )


def _classify_rejection(sent_type: str | None) -> EventType:
    if sent_type in ("impression", "fallback"):
        return "impression"
    return "refund" if sent_type == "refund" else "conversion"
