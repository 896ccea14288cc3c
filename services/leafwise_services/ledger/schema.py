"""The ledger's tables, and how lines of the log become their rows.

Events are only ever appended, duplicates and all; the queries give them set semantics.

A unit's `code` is a hash of its id, for sampling and quick grouping. DuckDB's own `hash` would not
do: ids that differ only in every eighth byte often collide.
"""

import json

from leafwise.core.persistence import FORMAT_VERSION
from leafwise_services.contracts.event_records import (
    CONVERSIONS_TOPIC,
    IMPORTS_TOPIC,
    IMPRESSIONS_TOPIC,
    REJECTED_TOPIC,
)
from leafwise_services.contracts.import_records import ADDED_MEASURES, COLUMN_BY_MEASURE

LEDGER_FORMAT_VERSION = 2

IMPORTED_COUNT_COLUMNS = {
    "goal": "TEXT",
    "offer": "TEXT",
    "context": "JSON",
    "probability": "DOUBLE",
    **dict.fromkeys(("randomized", "shown", "restricted"), "BOOL"),
    **{
        name: "BIGINT" if name in ("units", "impressions") else "DOUBLE"
        for name in COLUMN_BY_MEASURE.values()
    },
}

_ADDED_IMPORT_COLUMNS = {
    **dict.fromkeys(("is_trial", "is_observation", "is_repeat"), "BOOL"),
    "cluster": "INT",
    **dict.fromkeys(ADDED_MEASURES, "DOUBLE"),
}

# The tables of format 1. `MIGRATION` extends them, in a new ledger too.
SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS format AS SELECT 1 AS version;
    CREATE TABLE IF NOT EXISTS origin (identity TEXT);
    CREATE TABLE IF NOT EXISTS offsets (topic TEXT, number INT, next BIGINT, last_hash TEXT);
    CREATE TABLE IF NOT EXISTS policies (experiment TEXT, sequence INT, batch INT, record BLOB);
    CREATE TABLE IF NOT EXISTS impressions (
        experiment TEXT, unit_id TEXT, code UBIGINT, id TEXT, by_tracker BOOL, is_first BOOL,
        shown BOOL, provisional BOOL, cost DOUBLE, paid DOUBLE, logged_at DOUBLE,
        offer TEXT, probability DOUBLE, randomized BOOL, batch INT, decided_at DOUBLE,
        context TEXT, unknown TEXT, segment INT, expected_rate DOUBLE, expected_value DOUBLE,
        restricted BOOL
    );
    CREATE TABLE IF NOT EXISTS conversions (
        unit_id TEXT, goal TEXT, id TEXT, time DOUBLE, value DOUBLE
    );
    CREATE TABLE IF NOT EXISTS rejected (time DOUBLE, reason TEXT, sample TEXT);
    CREATE TABLE IF NOT EXISTS imports (
        experiment TEXT, file TEXT, source TEXT, piece INT, batch INT, number INT, parts INT,
        time DOUBLE, position INT, {", ".join(map(" ".join, IMPORTED_COUNT_COLUMNS.items()))}
    )
"""

MIGRATION = f"""
    ALTER TABLE impressions ADD is_renewal BOOL DEFAULT false;
    ALTER TABLE impressions ADD is_fallback BOOL DEFAULT false;
    ALTER TABLE impressions ADD open_batch INT;
    ALTER TABLE conversions ADD order_id TEXT;
    ALTER TABLE conversions ADD code UBIGINT;
    ALTER TABLE conversions ALTER code TYPE UBIGINT USING md5_number_lower(unit_id);
    ALTER TABLE conversions ADD is_public BOOL DEFAULT false;
    ALTER TABLE conversions ADD arrived_at DOUBLE;
    ALTER TABLE policies ADD opened_at DOUBLE;
    ALTER TABLE policies ALTER opened_at TYPE DOUBLE USING (decode(record) ->> 'opened_at')::DOUBLE;
    {"".join(f"ALTER TABLE imports ADD {n} {t};" for n, t in _ADDED_IMPORT_COLUMNS.items())}
    CREATE TABLE refunds (
        unit_id TEXT, code UBIGINT, goal TEXT, conversion_id TEXT, id TEXT,
        time DOUBLE, value DOUBLE
    );
    CREATE TABLE links (unit_id TEXT, previous_id TEXT, time DOUBLE, trusted BOOL);
    CREATE TABLE members (
        unit_id TEXT, code UBIGINT, set_code UBIGINT, group_code UBIGINT, attached_at DOUBLE,
        position INT, revision BIGINT
    );
    UPDATE format SET version = {LEDGER_FORMAT_VERSION}
"""

NEWER_FORMAT_MESSAGE = "the log holds a record of a later format; upgrade leafwise"


def _select_lines(columns: str, condition: str = "true", /, **fields: object) -> str:
    """Return SQL that parses each JSON line as `e`. A malformed one is a row of nulls."""
    shape = json.dumps({"v": "INT", "type": "TEXT", **fields})
    return f"""
        SELECT {columns} FROM (
            SELECT try(from_json(line, '{shape}')) AS e FROM (
                SELECT unnest(string_split(decode(record), chr(10))) AS line FROM records
            ) WHERE line <> ''
        ) WHERE CASE
            WHEN e.v > {FORMAT_VERSION} THEN error('{NEWER_FORMAT_MESSAGE}') ELSE {condition}
        END
    """


_ASSIGNMENT = {
    "offer": "TEXT",
    "probability": "DOUBLE",
    "randomized": "BOOL",
    "batch": "INT",
    "time": "DOUBLE",
    "context": "JSON",
    "unknown": "JSON",
    "segment": "INT",
    "expected_rate": "DOUBLE",
    "expected_value": "DOUBLE",
    "restricted": "BOOL",
}

_EVENT_FIELDS = {
    "unit_id": "TEXT",
    "goal": "TEXT",
    "id": "TEXT",
    "time": "DOUBLE",
    "value": "DOUBLE",
}

INSERT_STATEMENTS = {
    IMPRESSIONS_TOPIC: "INSERT INTO impressions"
    + _select_lines(
        "e.experiment, e.unit_id, md5_number_lower(e.unit_id), e.id, "
        "e.type IN ('impression', 'fallback'), "
        "e.type <> 'override' AND e.assignment.time IS NOT NULL, "
        "coalesce(e.shown, e.type <> 'fallback'), coalesce(e.provisional, false), e.cost, e.paid, "
        f"e.time, {', '.join(f'e.assignment.{name}' for name in _ASSIGNMENT)}, "
        "coalesce(e.assignment.renewal, false), e.type = 'fallback', "
        "coalesce(e.batch, if(e.v > 1, e.assignment.batch, NULL))",
        experiment="TEXT",
        unit_id="TEXT",
        id="TEXT",
        shown="BOOL",
        provisional="BOOL",
        cost="DOUBLE",
        paid="DOUBLE",
        time="DOUBLE",
        batch="INT",
        assignment=_ASSIGNMENT | {"renewal": "BOOL"},
    ),
    CONVERSIONS_TOPIC: "INSERT INTO conversions"
    + _select_lines(
        "e.unit_id, e.goal, e.id, e.time, e.value, e.order_id, md5_number_lower(e.unit_id), "
        "coalesce(e.public, false), e.arrived_at",
        "coalesce(e.type NOT IN ('refund', 'alias'), true)",
        **_EVENT_FIELDS,
        order_id="TEXT",
        public="BOOL",
        arrived_at="DOUBLE",
    ),
    IMPORTS_TOPIC: "INSERT INTO imports"
    + _select_lines(
        "e.experiment, e.source ->> 'file', e.source, e.piece, e.batch, e.number, e.parts, e.time, "
        "unnest(range(len(e.groups))), unnest(e.groups, max_depth := 2)",
        **dict.fromkeys(("piece", "batch", "number", "parts"), "INT"),
        experiment="TEXT",
        source="JSON",
        time="DOUBLE",
        groups=[IMPORTED_COUNT_COLUMNS | _ADDED_IMPORT_COLUMNS],
    ),
    REJECTED_TOPIC: "INSERT INTO rejected"
    + _select_lines("e.time, e.reason, e.sample", time="DOUBLE", reason="TEXT", sample="JSON"),
}

# Refunds and aliases are also on the conversions topic.
INSERT_REFUNDS = "INSERT INTO refunds" + _select_lines(
    "e.unit_id, md5_number_lower(e.unit_id), e.goal, e.conversion_id, e.id, e.time, e.value",
    "e.type = 'refund'",
    **_EVENT_FIELDS,
    conversion_id="TEXT",
)
SELECT_LINKS = _select_lines(
    "e.unit_id, e.previous_id, e.time, e.trusted",
    "e.type = 'alias' AND e.unit_id <> e.previous_id AND e.time IS NOT NULL",
    unit_id="TEXT",
    previous_id="TEXT",
    time="DOUBLE",
    trusted="BOOL",
)
