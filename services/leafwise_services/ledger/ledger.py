"""Consumption of the event log into the ledger."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from threading import Lock

import polars as pl
from xxhash import xxh3_64_hexdigest

from leafwise.core.errors import StorageError, UnavailableError
from leafwise.core.persistence import check_format_version
from leafwise_services.contracts.event_records import CONVERSIONS_TOPIC, POLICIES_TOPIC
from leafwise_services.contracts.policy_records import PolicyVersion, apply_policy_record
from leafwise_services.contracts.ports import ConsumedRecord, EventLog, Partition
from leafwise_services.ledger import aliases, queries, schema
from leafwise_services.ledger.database import LedgerDatabase
from leafwise_services.ledger.snapshot import LedgerSnapshot, read_offsets
from leafwise_services.runtime.metrics import MetricName, MetricSample

_TOPICS = (POLICIES_TOPIC, *schema.INSERT_STATEMENTS)


class Ledger:
    """Appends events and the offsets that they came from in one transaction.

    Thread-safe. The file can be deleted while no process has it open, and is then rebuilt.
    """

    def __init__(self, path: Path, log: EventLog, memory_limit: str = "1GB") -> None:
        self._log = log
        self._path = path
        self.directory = path.parent
        self._lock = Lock()
        self._end_offsets: dict[Partition, int] = {}
        self._caught_up_at = time.monotonic()
        self._is_closing = False
        self.database = LedgerDatabase(path, schema.SCHEMA, memory_limit)
        self._load_state()

    def consume_log(
        self, topics: Collection[str] = _TOPICS, lock_timeout_seconds: float = -1
    ) -> None:
        """Consume `topics` up to their end offsets at the time of the call.

        If another thread holds the lock for `lock_timeout_seconds`, return without consuming.
        A timeout of -1 waits indefinitely.
        """
        if not self._lock.acquire(timeout=lock_timeout_seconds):
            return
        try:
            if self._needs_reload:
                self._load_state()
            start_time, end_offsets = time.monotonic(), self._log.get_end_offsets(topics)
            self._check_same_log(end_offsets)
            self._end_offsets = self._end_offsets | end_offsets
            while start_offsets := {
                partition: start
                for partition, end in end_offsets.items()
                if (start := self.offsets.get(partition, 0)) < end
            }:
                if self._is_closing:
                    raise UnavailableError("the service is stopping")
                consumed_records = self._log.read(start_offsets)
                if not consumed_records:
                    raise UnavailableError(
                        "the event log did not deliver its latest records in time"
                    )
                self._insert_records(consumed_records)
            if topics == _TOPICS:
                self._caught_up_at = start_time
        finally:
            self._lock.release()

    def verify_log_identity(self) -> None:
        """Raise `StorageError` if this ledger was built from another log."""
        self._check_same_log(self._log.get_end_offsets(_TOPICS))

    def sync_to_watermark(self, now: float) -> float:
        """Consume the log, and return the watermark: no earlier conversion is still in flight.

        The watermark is `now`, unless ingestion lags on the tracked topic.
        """
        as_of = min(now, self._log.get_consumer_lag().oldest_timestamp)
        self.consume_log()
        return as_of

    def collect_metrics(self) -> Iterator[MetricSample]:
        lags = (max(end - self.offsets.get(p, 0), 0) for p, end in self._end_offsets.items())
        yield MetricSample(MetricName.LEDGER_LAG_OFFSETS, sum(lags))
        yield MetricSample(MetricName.LEDGER_LAG_SECONDS, time.monotonic() - self._caught_up_at)

    def interrupt_consumption(self) -> None:
        """Make a running `consume_log` raise, so that `close` need not wait for it."""
        self._is_closing = True

    @contextmanager
    def open_snapshot(self) -> Iterator[LedgerSnapshot]:
        """Provide a view that later appends do not change."""
        with self.database.open_cursor() as cursor:
            cursor.begin()
            yield LedgerSnapshot(cursor)

    def close(self) -> None:
        with self._lock:
            self.database.close()

    def _load_state(self) -> None:
        with self.database.open_cursor() as db:
            [(version,)] = db.execute("FROM format").fetchall()
            check_format_version(version, "ledger", schema.LEDGER_FORMAT_VERSION)
            if version < schema.LEDGER_FORMAT_VERSION:
                db.execute(f"BEGIN; {schema.MIGRATION}; COMMIT")
            self.offsets = read_offsets(db)
            hashes = db.execute("SELECT topic, number, last_hash FROM offsets").fetchall()
            latest = db.execute(queries.LATEST_POLICIES).fetchall()
        self._last_hashes = {Partition(topic, number): last for topic, number, last in hashes}
        self.policy_versions = {name: PolicyVersion.from_bytes(text) for name, text in latest}
        self._needs_reload = False

    def _check_same_log(self, end_offsets: dict[Partition, int]) -> None:
        # Checked at the start, and again if the log has shrunk or has new partitions.
        if all(
            end >= self._end_offsets.get(partition, inf) for partition, end in end_offsets.items()
        ):
            return
        with self.database.open_cursor() as db:
            identity = self._log.get_identity()
            db.execute("INSERT INTO origin SELECT ? WHERE NOT EXISTS (FROM origin)", [identity])
            is_same_identity = db.execute("FROM origin").fetchall() == [(identity,)]
        if not (
            is_same_identity
            and all(self._has_last_record(p, end) for p, end in end_offsets.items())
        ):
            self._end_offsets = {}
            raise StorageError(
                f"the ledger {self._path} holds events that this log does not; "
                "restore its own log, or delete the ledger to continue without them"
            )

    def _has_last_record(self, partition: Partition, end: int) -> bool:
        """Compare by hash, since a log restored from a backup can reuse the same offsets."""
        last = self.offsets.get(partition, 0) - 1
        if not 0 <= last < end:
            return last < 0
        record = self._log.read({partition: last})[0]
        has_expired = record.offset > last or not record.value
        return has_expired or xxh3_64_hexdigest(record.value) == self._last_hashes[partition]

    def _insert_records(self, consumed_records: list[ConsumedRecord]) -> None:
        values = defaultdict(list)
        for consumed in consumed_records:
            values[consumed.partition.topic].append(consumed.value)
        last = {consumed.partition: consumed for consumed in consumed_records}
        offsets = self.offsets | {p: d.offset + 1 for p, d in last.items()}
        hashes = self._last_hashes | {p: xxh3_64_hexdigest(d.value) for p, d in last.items()}
        versions = dict(self.policy_versions)
        with self.database.open_cursor() as db:
            db.begin()
            for text in values.pop(POLICIES_TOPIC, ()):
                if record := apply_policy_record(versions, text):
                    row = [record.experiment, record.sequence, record.batch, text, record.opened_at]
                    db.execute("INSERT INTO policies VALUES (?, ?, ?, ?, ?)", row)
            for topic, records in values.items():
                # DuckDB's own repair of bad UTF-8 would drop the line break after it.
                texts = [r if r.isascii() else r.decode(errors="replace").encode() for r in records]
                # As a series DuckDB reads them in place; a parameter is copied several times.
                db.register("records", pl.DataFrame({"record": texts}).to_struct())
                db.execute(schema.INSERT_STATEMENTS[topic])
                if topic == CONVERSIONS_TOPIC:  # most records need not be parsed again
                    if any(b'"refund"' in text for text in texts):
                        db.execute(schema.INSERT_REFUNDS)
                    if any(b'"alias"' in text for text in texts):
                        aliases.add_links(db, schema.SELECT_LINKS)
            rows = ", ".join(
                f"('{p.topic}', {p.number}, {end}, '{hashes[p]}')" for p, end in offsets.items()
            )
            db.execute(f"DELETE FROM offsets; INSERT INTO offsets VALUES {rows}")
            self._needs_reload = True  # a commit can be durable, and yet raise in its checkpoint
            db.commit()
            self._needs_reload = False
        self.offsets, self._last_hashes, self.policy_versions = offsets, hashes, versions
