"""Resolution of the table `links` into the table `members`, as links are consumed.

The result is that of applying all links in the order of their time and ids. Only the sets that new
links can change are rebuilt, so the cost does not depend on the order of arrival of other links.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import duckdb
import polars as pl

from leafwise.core.persistence import FORMAT_VERSION
from leafwise_services.contracts.alias_sets import (
    AliasGroup,
    AliasSet,
    apply_link,
    get_alias_set,
    list_unit_ids,
)
from leafwise_services.contracts.event_records import AliasRecord

_PAGE_SIZE = 5_000  # sets
_MEMBER_SCHEMA = {
    "unit_id": pl.String,
    "set_id": pl.String,
    "group_id": pl.String,
    "attached_at": pl.Float64,
    "position": pl.Int32,
}

# Sets only grow with time, so a link has no effect after an equal one.
_CREATE_NEW_LINKS = """
    CREATE OR REPLACE TEMP TABLE new_links AS
    SELECT n.* FROM (
        SELECT unit_id, previous_id, min(time) AS time, coalesce(trusted, false) AS trusted
        FROM ({}) GROUP BY ALL
    ) n ANTI JOIN links l ON n.unit_id = l.unit_id AND n.previous_id = l.previous_id
        AND n.trusted = l.trusted AND l.time <= n.time
"""
_START_SEARCH = """
    INSERT INTO links FROM new_links;
    CREATE OR REPLACE TEMP TABLE affected AS
    SELECT DISTINCT unnest([unit_id, previous_id]) AS unit_id FROM new_links
"""

# A new link can change its ids' sets, and the effect of any later link that touches those.
_EXTEND_SEARCH = """
    INSERT INTO affected
    WITH later_links AS NOT MATERIALIZED (
        FROM links WHERE time >= (SELECT min(time) FROM new_links)
    )
    SELECT DISTINCT unit_id FROM (
        SELECT unit_id FROM members
        WHERE set_code IN (SELECT set_code FROM members SEMI JOIN affected USING (unit_id))
        UNION ALL SELECT unit_id FROM later_links WHERE previous_id IN (FROM affected)
        UNION ALL SELECT previous_id FROM later_links WHERE unit_id IN (FROM affected)
    ) ANTI JOIN affected USING (unit_id)
"""
_AFFECTED_LINKS = """
    FROM links WHERE unit_id IN (FROM affected) AND previous_id IN (FROM affected)
    ORDER BY time, unit_id, previous_id, NOT trusted
"""

# An id has no tab, so no group's code equals a set's.
_INSERT_MEMBERS = """
    INSERT INTO members
    SELECT unit_id, md5_number_lower(unit_id), md5_number_lower(set_id),
        md5_number_lower(chr(9) || group_id), attached_at, position, $revision
    FROM resolved
"""
_CHANGED_SETS = """
    SELECT list((group_code, attached_at, unit_id) ORDER BY position)
    FROM members WHERE revision > $revision GROUP BY set_code
"""


def add_links(db: duckdb.DuckDBPyConnection, links_query: str) -> None:
    """Insert the rows of `links_query` into `links`, and update `members`."""
    if db.execute(_CREATE_NEW_LINKS.format(links_query)).fetchall() == [(0,)]:
        return
    db.execute(_START_SEARCH)
    while db.execute(_EXTEND_SEARCH).fetchall() != [(0,)]:
        pass
    sets_by_id: dict[str, AliasSet] = {}
    for unit_id, previous_id, time, is_trusted in db.execute(_AFFECTED_LINKS).fetchall():
        apply_link(sets_by_id, AliasRecord(FORMAT_VERSION, unit_id, previous_id, time, is_trusted))
    rows = []
    for (unit_id,) in db.execute("FROM affected").fetchall():
        alias_set = get_alias_set(sets_by_id, unit_id)
        if unit_id == alias_set[0].unit_ids[0]:
            rows += _list_member_rows(alias_set)
    db.register("resolved", pl.DataFrame(rows, _MEMBER_SCHEMA, orient="row").to_struct())
    db.execute("DELETE FROM members WHERE unit_id IN (FROM affected)")
    db.execute(_INSERT_MEMBERS, {"revision": get_revision(db)})


def _list_member_rows(alias_set: AliasSet) -> list[tuple[str, str, str, float | None, int]]:
    set_id = alias_set[0].unit_ids[0]
    members = [(unit_id, group) for group in alias_set for unit_id in group.unit_ids]
    return [
        (unit_id, set_id, group.unit_ids[0], group.attached_at, position)
        for position, (unit_id, group) in enumerate(members)
    ]


def get_revision(db: duckdb.DuckDBPyConnection) -> int:
    [(link_count,)] = db.execute("SELECT count(*) FROM links").fetchall()
    return int(link_count)


def iter_sets(db: duckdb.DuckDBPyConnection, since_revision: int) -> Iterator[dict[str, AliasSet]]:
    """Yield pages of the sets that were rebuilt after `since_revision`, by member id."""
    db.execute(_CHANGED_SETS, {"revision": since_revision})
    while rows := db.fetchmany(_PAGE_SIZE):
        sets_by_id: dict[str, AliasSet] = {}
        for (members,) in rows:
            alias_set = tuple(
                AliasGroup(tuple(unit_id for _, _, unit_id in group), attached_at)
                for (_, attached_at), group in groupby(members, itemgetter(0, 1))
            )
            sets_by_id |= dict.fromkeys(list_unit_ids(alias_set), alias_set)
        yield sets_by_id
