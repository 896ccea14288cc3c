"""A durable SQLite connection that threads share under a lock."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock

from leafwise.core.errors import StorageError
from leafwise.core.persistence import FORMAT_VERSION, check_format_version
from leafwise_services.contracts.ports import WriteRejectedError

# FULL syncs each commit, so that acknowledged writes survive a power failure. On macOS, fsync
# leaves data in the drive's cache unless `fullfsync` is set; other systems ignore that pragma.
_PRAGMAS = """
    PRAGMA fullfsync = ON; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
    PRAGMA cache_size = -16000; PRAGMA wal_autocheckpoint = 4000
"""
_PROBE_BYTES = 512 << 10  # a write of one page may still fit where a record does not


class SqliteDatabase:
    def __init__(self, path: Path, schema: str) -> None:
        self._path = path
        self._lock = Lock()
        self._needs_probe = False
        try:
            self._connection = sqlite3.connect(path, check_same_thread=False, timeout=30)
            [version] = self._connection.execute("PRAGMA user_version").fetchone()
            check_format_version(version, path.name)
            self._connection.executescript(f"{_PRAGMAS}; {schema}")
            self._is_version_current = version == FORMAT_VERSION
            self._upgrade_version()
        except sqlite3.DatabaseError as error:
            raise StorageError(f"cannot open {path}: {error}") from None

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._connection:
                self._upgrade_version()
                yield self._connection
        except sqlite3.OperationalError as error:
            self._needs_probe = True
            raise WriteRejectedError(f"cannot use {self._path.name}: {error}") from error

    def check_writable(self) -> None:
        """After a failed transaction, raise `WriteRejectedError` until a probe write succeeds."""
        if self._needs_probe:
            with self.open_transaction() as db:
                db.execute(f"CREATE TABLE IF NOT EXISTS probe AS SELECT zeroblob({_PROBE_BYTES})")
                db.execute("DROP TABLE probe")
                self._needs_probe = False

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _upgrade_version(self) -> None:
        """Make older releases refuse the file. On a full disk, each transaction tries again."""
        if not self._is_version_current:
            with suppress(sqlite3.OperationalError):
                self._connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                self._is_version_current = True
