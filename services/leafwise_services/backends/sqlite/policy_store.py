"""The policy store in a SQLite file."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, starmap
from pathlib import Path
from threading import Lock

from leafwise_services.backends.sqlite import assignment_index
from leafwise_services.backends.sqlite.alias_table import AliasTable
from leafwise_services.backends.sqlite.assignment_index import AssignmentIndex, AssignmentRow
from leafwise_services.backends.sqlite.database import SqliteDatabase
from leafwise_services.contracts.ports import AssignmentClaim, AssignmentSwap, LinkedId

# The table `whole` has a row once the store is synchronized with the event log.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS policies (
        experiment TEXT PRIMARY KEY, sequence INT, record BLOB, summary BLOB
    );
    CREATE TABLE IF NOT EXISTS whole (marked INT PRIMARY KEY)
"""
_UPSERT_POLICY = """
    INSERT INTO policies VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET sequence = excluded.sequence, record = excluded.record, summary = excluded.summary
    WHERE excluded.sequence > sequence
"""


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self._database = SqliteDatabase(path, f"{_SCHEMA}; {assignment_index.SCHEMA}")
        self._index_lock = Lock()
        with self._database.open_transaction() as db:
            self._index: AssignmentIndex | None = AssignmentIndex(db)
            self._aliases = AliasTable(db)
        self._spend_snapshots: dict[str, bytes] = {}
        self._policy_callbacks: list[Callable[[], None]] = []

    def put_policy(self, experiment: str, sequence: int, record: bytes, summary: bytes) -> None:
        with self._database.open_transaction() as db:
            db.execute(_UPSERT_POLICY, [experiment, sequence, record, summary])
        for callback in self._policy_callbacks:
            callback()

    def get_sequences(self) -> dict[str, int]:
        with self._database.open_transaction() as db:
            return dict(db.execute("SELECT experiment, sequence FROM policies"))

    def get_policy(self, experiment: str) -> bytes | None:
        with self._database.open_transaction() as db:
            query = "SELECT record FROM policies WHERE experiment = ?"
            rows = db.execute(query, [experiment]).fetchall()
        return bytes(rows[0][0]) if rows else None

    def put_spend_snapshot(self, experiment: str, encoded_snapshot: bytes) -> None:
        self._spend_snapshots = self._spend_snapshots | {experiment: encoded_snapshot}

    def get_spend_snapshots(self) -> dict[str, bytes]:
        return self._spend_snapshots

    def watch_policies(self, callback: Callable[[], None]) -> None:
        self._policy_callbacks.append(callback)

    def claim_assignments(self, claims: Sequence[AssignmentClaim]) -> list[bytes | LinkedId | None]:
        unit_keys = _build_unit_keys(claims)
        hashes = assignment_index.hash_unit_keys(unit_keys)
        stored_assignments: list[bytes | LinkedId | None] = []
        new_rows: dict[int, AssignmentRow] = {}
        with self._open_index_transaction() as (db, index):
            rows_by_key = index.find_assignments(db, hashes)
            alias_sets = self._aliases.find_sets(db, (claim.unit_id for claim in claims))
            for claim, unit_key, key_hash in zip(claims, unit_keys, hashes, strict=True):
                stored: bytes | LinkedId | None = None
                if alias_sets and claim.unit_id in alias_sets:
                    stored = LinkedId(alias_sets[claim.unit_id])
                elif row := rows_by_key.get(unit_key):
                    _, last_batch, assignment = row
                    if last_batch is None or last_batch >= claim.batch:
                        stored = assignment
                if stored is None and claim.assignment is not None:
                    rows_by_key[unit_key] = new_rows[key_hash] = _build_assignment_row(
                        unit_key, claim
                    )
                stored_assignments.append(stored)
            index.add_assignments(db, new_rows)
        return stored_assignments

    def get_assignments(self, keys: Sequence[tuple[str, str]]) -> list[bytes | None]:
        unit_keys = list(starmap(_format_unit_key, keys))
        with self._open_index_transaction() as (db, index):
            assignments = _find_assignments(db, index, unit_keys)
        return list(map(assignments.get, unit_keys))

    def swap_assignments(self, transactions: Sequence[Sequence[AssignmentSwap]]) -> list[bool]:
        key_lists = [_build_unit_keys([swap.claim for swap in swaps]) for swaps in transactions]
        results = []
        new_rows: dict[str, AssignmentRow] = {}
        with self._open_index_transaction() as (db, index):
            assignments = _find_assignments(db, index, list(chain.from_iterable(key_lists)))
            for unit_keys, swaps in zip(key_lists, transactions, strict=True):
                stored = list(map(assignments.get, unit_keys))
                is_expected = stored == [swap.expected for swap in swaps]
                results.append(is_expected)
                for unit_key, swap in zip(unit_keys, swaps, strict=True):
                    if is_expected and swap.claim.assignment is not None:
                        assignments[unit_key] = swap.claim.assignment
                        new_rows[unit_key] = _build_assignment_row(unit_key, swap.claim)
            hashes = assignment_index.hash_unit_keys(new_rows)
            index.add_assignments(db, dict(zip(hashes, new_rows.values(), strict=True)))
        return results

    def restore_assignments(self, claims: Sequence[AssignmentClaim]) -> None:
        unit_keys = _build_unit_keys(claims)
        hashes = assignment_index.hash_unit_keys(unit_keys)
        rows = map(_build_assignment_row, unit_keys, claims, strict=True)
        with self._open_index_transaction() as (db, index):
            index.add_assignments(db, dict(zip(hashes, rows, strict=True)))

    def get_alias_sets(self, unit_ids: Sequence[str]) -> list[bytes | None]:
        with self._database.open_transaction() as db:
            return list(map(self._aliases.find_sets(db, unit_ids).get, unit_ids))

    def put_alias_sets(self, encoded_sets: Mapping[str, bytes | None]) -> None:
        if encoded_sets:
            with self._database.open_transaction() as db:
                self._aliases.put_sets(db, encoded_sets)

    def get_recovery_token(self) -> str | None:
        with self._database.open_transaction() as db:
            return None if db.execute("SELECT * FROM whole").fetchall() else "new"

    def mark_synchronized(self, recovery_token: str) -> None:
        with self._database.open_transaction() as db:
            db.execute("INSERT OR IGNORE INTO whole VALUES (1)")

    def check_health(self) -> list[str]:
        self._database.check_writable()
        return []

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _open_index_transaction(self) -> Iterator[tuple[sqlite3.Connection, AssignmentIndex]]:
        """Provide a transaction and the index. Discard the in-memory index unless it commits."""
        with self._index_lock:
            index, self._index = self._index, None
            with self._database.open_transaction() as db:
                index = index or AssignmentIndex(db)
                yield db, index
            self._index = index


def _find_assignments(
    db: sqlite3.Connection, index: AssignmentIndex, unit_keys: list[str]
) -> dict[str, bytes | None]:
    rows_by_key = index.find_assignments(db, assignment_index.hash_unit_keys(unit_keys))
    return {unit_key: assignment for unit_key, _, assignment in rows_by_key.values()}


def _build_assignment_row(unit_key: str, claim: AssignmentClaim) -> AssignmentRow:
    return unit_key, claim.batch if claim.expires_after_batch else None, claim.assignment


def _build_unit_keys(claims: Sequence[AssignmentClaim]) -> list[str]:
    return [_format_unit_key(claim.experiment, claim.unit_id) for claim in claims]


def _format_unit_key(experiment: str, unit_id: str) -> str:
    # An experiment's name contains no slash, so no two units share a key.
    return f"{experiment}/{unit_id}"
