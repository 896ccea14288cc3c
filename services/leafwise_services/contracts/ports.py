"""The two interfaces that services share: the event log and the policy store.

Every method may block, may be called from any thread, and raises `UnavailableError` when its back
end is unavailable. A write that raised may still have happened.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from leafwise.core.errors import UnavailableError


class WriteRejectedError(UnavailableError):
    """The back end responded with an error: it is full or read-only. Reads may still succeed."""


class RecordRejectedError(UnavailableError):
    """A working log rejected this record, and will until an operator reconfigures its topic."""


class TopicRecord(NamedTuple):
    topic: str
    value: bytes  # one JSON event, or many as JSON Lines


class Partition(NamedTuple):
    topic: str
    number: int


class ConsumedRecord(NamedTuple):
    partition: Partition
    offset: int
    value: bytes


class ConsumerLag(NamedTuple):
    """The records on the tracked topic that ingestion has not forwarded yet."""

    record_count: int
    oldest_timestamp: float  # in Unix seconds; infinite if `record_count` is 0


class LogHealth(NamedTuple):
    """The result of `EventLog.check_health`."""

    issues: Sequence[str] = ()  # each one fails readiness, and names its cause and remedy
    under_replicated_partition_count: int = 0
    unverified_topic_count: int = 0  # topics whose retention the log's principal may not read


class EventLog(Protocol):
    """The only source of truth. Order holds within a partition, and the policies topic has one."""

    def append(self, records: Sequence[TopicRecord]) -> None:
        """Return once every record is durable."""

    def get_identity(self) -> str:
        """Return an id that is unique to this log. Offsets are valid only under the same id."""

    def get_end_offsets(self, topics: Collection[str]) -> dict[Partition, int]:
        """Return the offset after the last record of each partition of `topics`; 0 if empty."""

    def read(self, starts: Mapping[Partition, int]) -> list[ConsumedRecord]:
        """Return up to a few megabytes of records from these offsets. No offset is committed."""

    def get_consumer_lag(self) -> ConsumerLag: ...

    def check_health(self) -> LogHealth:
        """Check that the log accepts records and retains them. Each process polls this."""

    def close(self) -> None: ...


class AssignmentClaim(Struct, gc=False):
    """A candidate for a unit's sticky assignment."""

    experiment: str
    unit_id: str
    batch: int
    assignment: bytes | None  # None makes the claim a read
    expires_after_batch: bool = False  # True for a no-offer assignment


class LinkedId(Struct, frozen=True, gc=False):
    """The result of a claim for an id that has an alias. Such a claim stores nothing."""

    encoded_set: bytes


class AssignmentSwap(Struct, gc=False):
    """A claim that overwrites the assignment `expected`. A claim with no assignment only checks."""

    claim: AssignmentClaim
    expected: bytes | None  # as `get_assignments` returns it


class PolicyStore(Protocol):
    """A cache of the current policies and sticky assignments, which modeling can rebuild."""

    def put_policy(self, experiment: str, sequence: int, record: bytes, summary: bytes) -> None:
        """Store `record` unless one with a higher `sequence` is stored, and notify watchers.

        `summary` is JSON for operators to read.
        """

    def get_sequences(self) -> dict[str, int]:
        """Return the sequence number of each experiment's policy."""

    def get_policy(self, experiment: str) -> bytes | None: ...

    def put_spend_snapshot(self, experiment: str, encoded_snapshot: bytes) -> None:
        """Store the snapshot. It need not be durable, since modeling rewrites it on each poll."""

    def get_spend_snapshots(self) -> dict[str, bytes]: ...

    def watch_policies(self, callback: Callable[[], None]) -> None:
        """Call `callback` after each `put_policy`. A call may be missed, so watchers also poll."""

    def claim_assignments(self, claims: Sequence[AssignmentClaim]) -> list[bytes | LinkedId | None]:
        """Store each claim unless its unit has an active assignment, in order and atomically.

        Return each unit's existing assignment, None if it had none, or `LinkedId` if it has a link.
        """

    def get_assignments(self, keys: Sequence[tuple[str, str]]) -> list[bytes | None]:
        """Return what each (experiment, unit id) in `keys` holds, whatever its batch or links."""

    def swap_assignments(self, transactions: Sequence[Sequence[AssignmentSwap]]) -> list[bool]:
        """Apply each transaction in order and atomically, if all its `expected` values are stored.

        Return whether each was applied.
        """

    def restore_assignments(self, claims: Sequence[AssignmentClaim]) -> None:
        """Store each claim, and overwrite any existing assignment."""

    def get_alias_sets(self, unit_ids: Sequence[str]) -> list[bytes | None]:
        """Return the encoded alias set of each of `unit_ids`, or None if it has no link."""

    def put_alias_sets(self, encoded_sets: Mapping[str, bytes | None]) -> None:
        """Store each id's encoded alias set, or delete it where the value is None."""

    def get_recovery_token(self) -> str | None:
        """Return a token for the latest possible data loss: a restart, a failover or a flush.

        Return None if the store is synchronized with the event log.
        """

    def mark_synchronized(self, recovery_token: str) -> None:
        """Mark the store as synchronized, unless `recovery_token` is no longer the latest."""

    def check_health(self) -> list[str]:
        """Raise unless the store accepts writes. Return the settings that could lose them."""

    def close(self) -> None: ...
