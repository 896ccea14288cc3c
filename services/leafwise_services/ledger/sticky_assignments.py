"""The sticky assignments that the log implies, from which the policy store is rebuilt."""

from collections.abc import Iterator
from typing import Any

import duckdb
import msgspec

from leafwise.core.persistence import FORMAT_VERSION
from leafwise_services.contracts.event_records import Assignment
from leafwise_services.ledger.trial_queries import IS_STICKY

_NEWER_UNITS = """
    SELECT unit_id FROM impressions
    WHERE rowid >= $since_row AND (provisional OR NOT $only_provisional)
"""

# From an id's latest renewal on, its earliest sticky assignment counts, or else its latest.
_STICKY_ASSIGNMENTS = f"""
    SELECT experiment, unit_id, offer, probability, randomized, batch, decided_at, context, unknown,
        segment, expected_rate, expected_value, coalesce(restricted, false), is_renewal
    FROM (
        FROM impressions WHERE is_first AND NOT by_tracker AND unit_id IN ({_NEWER_UNITS})
        QUALIFY decided_at
            >= max(if(is_renewal, decided_at, '-inf')) OVER (PARTITION BY experiment, unit_id)
    )
    QUALIFY row_number() OVER (
        PARTITION BY experiment, unit_id
        ORDER BY if({IS_STICKY}, NULL, -batch) NULLS FIRST,
            decided_at, batch, offer, context, probability, randomized, unknown
    ) = 1
"""


def iter_pages(
    db: duckdb.DuckDBPyConnection, since_row: int, only_provisional: bool
) -> Iterator[list[tuple[str, str, Assignment]]]:
    """Yield pages of (experiment, unit id, sticky assignment).

    Args:
        db: A connection with an open transaction.
        since_row: Cover only the units that have a row with at least this row id.
        only_provisional: Cover only the units for which such a row is provisional.
    """
    parameters = {"since_row": since_row, "only_provisional": only_provisional}
    if not db.execute(f"{_NEWER_UNITS} LIMIT 1", parameters).fetchall():
        return
    db.execute(_STICKY_ASSIGNMENTS, parameters)
    while rows := db.fetchmany(10_000):
        yield [_parse_sticky_assignment(row) for row in rows]


def _parse_sticky_assignment(row: tuple[Any, ...]) -> tuple[str, str, Assignment]:
    """Return the experiment, unit id and assignment in a row of `_STICKY_ASSIGNMENTS`."""
    (
        experiment,
        unit_id,
        offer,
        probability,
        randomized,
        batch,
        decided_at,
        context,
        unknown,
        segment,
        expected_rate,
        expected_value,
        restricted,
        is_renewal,
    ) = row
    assignment = Assignment(
        format_version=FORMAT_VERSION,
        offer=offer,
        probability=probability,
        randomized=randomized,
        batch=batch,
        time=decided_at,
        context=msgspec.Raw(context or "null"),
        unrecognized_values=msgspec.json.decode(unknown) if unknown else None,
        segment=segment,
        expected_rate=expected_rate,
        expected_value=expected_value,
        restricted=restricted,
        is_renewal=is_renewal,
    )
    return experiment, unit_id, assignment
