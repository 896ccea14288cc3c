"""Publication of policy records, and synchronization of the policy store with the event log."""

import logging
import time
from contextlib import suppress
from threading import Lock

import msgspec
from pydantic_core import to_json

from leafwise.core.errors import StorageError, UnavailableError
from leafwise.policy.summary import summarize_segments
from leafwise_services.contracts.alias_sets import encode_alias_set
from leafwise_services.contracts.assignment_claims import build_claim, expires_after_batch
from leafwise_services.contracts.event_records import POLICIES_TOPIC, Assignment
from leafwise_services.contracts.policy_records import (
    PolicyRecord,
    PolicyVersion,
    filter_readable_versions,
)
from leafwise_services.contracts.ports import AssignmentSwap, EventLog, PolicyStore, TopicRecord
from leafwise_services.ledger import Ledger

_log = logging.getLogger(__name__)

# An assignment that was stored just before a data loss may reach the log this much later.
_IN_FLIGHT_SECONDS = 10.0


class PolicyPublisher:
    def __init__(self, log: EventLog, store: PolicyStore, ledger: Ledger) -> None:
        self._log = log
        self._store = store
        self._ledger = ledger
        self._recovery_lock = Lock()
        self._backfilled_row_count = 0
        self._alias_revision = 0
        self._backfilled_offsets: object = None
        self._full_backfill_until = 0.0

    def publish_record(self, record: PolicyRecord) -> bool:
        """Append `record`. Return False if another with its sequence reached the log first.

        Allocators poll the log too, so the record takes effect even if the store is unavailable.
        """
        encoded_record = msgspec.json.encode(record)
        with suppress(UnavailableError):
            self.copy_policies()  # raises `StorageError` if the store is ahead of the log
        self._log.append([TopicRecord(POLICIES_TOPIC, encoded_record)])
        self._ledger.consume_log([POLICIES_TOPIC])
        with suppress(UnavailableError):
            self.copy_policies()
        with self._ledger.open_snapshot() as snapshot:
            return snapshot.get_policy_record(record.experiment, record.sequence) == encoded_record

    def copy_policies(self) -> None:
        """Write to the store each experiment's latest record that it lacks."""
        stored_sequences = self._store.get_sequences()
        self._ledger.consume_log([POLICIES_TOPIC])
        versions = self._ledger.policy_versions
        for name, sequence in stored_sequences.items():
            if name not in versions or versions[name].record.sequence < sequence:
                raise StorageError(
                    f"the policy store holds a policy of {name!r} that the event log does not "
                    f"(sequence={sequence}); restore the log, or empty the store to continue"
                )
        for name, version in versions.items():
            if stored_sequences.get(name, -1) < version.record.sequence:
                summary = _encode_summary(version)
                self._store.put_policy(
                    name, version.record.sequence, version.encoded_record, summary
                )

    def is_store_synchronized(self) -> bool:
        return not self._store.get_recovery_token()

    def recover_store(self) -> None:
        """Backfill what the store lacks, in order: alias sets, assignments, policies, marker.

        Raises `UnavailableError` unless the store accepts writes. Call `consume_log` first.
        """
        with self._recovery_lock:
            self._store.check_health()
            if recovery_token := self._store.get_recovery_token():
                self._ledger.consume_log()  # includes what was logged before the token was read
                self._backfill_store(since_row=0, since_revision=0, only_provisional=False)
                if self._backfilled_row_count:
                    self._full_backfill_until = time.monotonic() + _IN_FLIGHT_SECONDS
            elif self._ledger.offsets != self._backfilled_offsets:
                only_provisional = time.monotonic() > self._full_backfill_until
                self._backfill_store(
                    self._backfilled_row_count, self._alias_revision, only_provisional
                )
            self.copy_policies()
            if recovery_token:
                self._store.mark_synchronized(recovery_token)
                _log.info("the policy store is synchronized with the event log")

    def _backfill_store(self, since_row: int, since_revision: int, only_provisional: bool) -> None:
        """Write the alias sets after `since_revision`, and the assignments from `since_row`."""
        versions = filter_readable_versions(self._ledger.policy_versions)
        non_sticky_names = {
            name
            for name, version in versions.items()
            if not version.experiment.assignment_ttl_seconds
        }
        with self._ledger.open_snapshot() as snapshot:
            row_count, revision = snapshot.count_decision_rows(), snapshot.get_alias_revision()
            if revision != since_revision:
                for sets_by_id in snapshot.iter_alias_sets(since_revision):
                    self._store.put_alias_sets(
                        {unit_id: encode_alias_set(value) for unit_id, value in sets_by_id.items()}
                    )
            self._alias_revision = revision
            for page in snapshot.iter_sticky_assignments(since_row, only_provisional):
                self._restore_assignments([row for row in page if row[0] not in non_sticky_names])
        self._backfilled_row_count, self._backfilled_offsets = row_count, snapshot.offsets

    def _restore_assignments(self, rows: list[tuple[str, str, Assignment]]) -> None:
        """Store each (experiment, unit id, assignment), unless the store has its successor."""
        stored_assignments = self._store.get_assignments([row[:2] for row in rows])
        claims, transactions = [], []
        for (experiment, unit_id, logged), stored in zip(rows, stored_assignments, strict=True):
            claim = build_claim(experiment, unit_id, logged)
            if stored and (stored == claim.assignment or _is_successor(stored, logged)):
                continue
            # It must not overwrite an offer or a renewal that is stored meanwhile.
            if stored or logged.offer is None:
                transactions.append([AssignmentSwap(claim, stored)])
            else:
                claims.append(claim)
        self._store.restore_assignments(claims)
        self._store.swap_assignments(transactions)


def _is_successor(encoded_stored: bytes, logged: Assignment) -> bool:
    """Return whether a decision that the ledger lacks so far has replaced `logged`."""
    stored = Assignment.from_bytes(encoded_stored)
    if expires_after_batch(logged):
        return not expires_after_batch(stored) or stored.batch >= logged.batch
    return stored.is_renewal and stored.time > logged.time


def _encode_summary(version: PolicyVersion) -> bytes:
    segments = summarize_segments(version.policy) if version.is_readable else []
    return to_json(segments, exclude={"__all__": {"offers": {"__all__": {"probability_best"}}}})
