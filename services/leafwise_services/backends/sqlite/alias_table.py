"""The alias sets in SQLite, by unit id.

The first write creates the table. Until then a lookup needs no query, and opening a store that
lacks the table needs no disk space.
"""

import sqlite3
from collections.abc import Iterable, Mapping

from msgspec import json

_CREATE_TABLE = "CREATE TABLE IF NOT EXISTS alias_sets (unit_id TEXT PRIMARY KEY, alias_set BLOB)"
_SELECT_TABLE = "SELECT 1 FROM sqlite_schema WHERE name = 'alias_sets'"
_SELECT_SETS = (
    "SELECT unit_id, alias_set FROM json_each(?) CROSS JOIN alias_sets ON unit_id = value"
)


class AliasTable:
    """The caller must hold the database's lock."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._exists = bool(db.execute(_SELECT_TABLE).fetchall())

    def find_sets(self, db: sqlite3.Connection, unit_ids: Iterable[str]) -> dict[str, bytes]:
        """Return the encoded set of each of `unit_ids` that has a link."""
        if not self._exists:
            return {}
        return dict(db.execute(_SELECT_SETS, [json.encode(list(unit_ids)).decode()]))

    def put_sets(self, db: sqlite3.Connection, encoded_sets: Mapping[str, bytes | None]) -> None:
        if not self._exists:
            db.executescript(_CREATE_TABLE)  # this commits, so a rollback cannot drop the table
            self._exists = True
        db.executemany(
            "REPLACE INTO alias_sets VALUES (?, ?)",
            [(unit_id, value) for unit_id, value in encoded_sets.items() if value is not None],
        )
        db.executemany(
            "DELETE FROM alias_sets WHERE unit_id = ?",
            [(unit_id,) for unit_id, value in encoded_sets.items() if value is None],
        )
