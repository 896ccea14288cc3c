"""The event log's decision and event records. `docs/formats.md` describes each field."""

from collections.abc import Sequence
from typing import Self

import msgspec
from msgspec import Raw, Struct, field

from leafwise_services.contracts.ports import TopicRecord

# On Kafka each name follows a prefix, as in `leafwise.tracked`.
TRACKED_TOPIC = "tracked"
IMPRESSIONS_TOPIC = "impressions"
CONVERSIONS_TOPIC = "conversions"
REJECTED_TOPIC = "rejected"
POLICIES_TOPIC = "policies"
IMPORTS_TOPIC = "imports"
TOPICS = (
    TRACKED_TOPIC,
    IMPRESSIONS_TOPIC,
    CONVERSIONS_TOPIC,
    REJECTED_TOPIC,
    POLICIES_TOPIC,
    IMPORTS_TOPIC,
)

_RECORD_BYTES = 512 << 10  # half of a Kafka broker's default message limit
_CONTEXT_INDEX = 6  # in the array of `Assignment.to_bytes`
_ENCODER = msgspec.json.Encoder()
_to_msgpack, _from_msgpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


class Assignment(Struct, omit_defaults=True, gc=False):
    """An offer chosen for a unit. The policy store holds each unit's sticky assignment."""

    format_version: int = field(name="v")
    offer: str | None
    probability: float | None
    randomized: bool
    batch: int
    time: float
    context: Raw  # JSON, since it is written twice and never read here
    unrecognized_values: dict[str, str] | None = field(default=None, name="unknown")
    segment: int | None = None
    expected_rate: float | None = None
    expected_value: float | None = None
    restricted: bool = False  # the request excluded some offer
    is_renewal: bool = field(default=False, name="renewal")  # it replaced an expired assignment

    @property
    def is_batch_scoped(self) -> bool:
        """Whether it lasts one batch. A randomized no-offer assignment is as sticky as an offer."""
        return self.offer is None and not self.randomized

    def is_copy_of(self, other: Self) -> bool:
        """Compare without the bytes, which a recovery from the event log can encode differently."""
        return (self.time, self.batch, self.offer) == (other.time, other.batch, other.offer)

    def to_bytes(self) -> bytes:
        """Encode for the policy store, as an array to save memory. Its order is a stored format."""
        return _to_msgpack(
            (
                self.format_version,
                self.offer,
                self.probability,
                self.randomized,
                self.batch,
                self.time,
                memoryview(self.context),
                self.unrecognized_values,
                self.segment,
                self.expected_rate,
                self.expected_value,
                self.restricted,
                self.is_renewal,
            )
        )

    @classmethod
    def from_bytes(cls, encoded: bytes) -> Self:
        """Decode the result of `to_bytes`, whose order the fields must keep."""
        values = _from_msgpack(encoded)
        values[_CONTEXT_INDEX] = Raw(values[_CONTEXT_INDEX])
        return cls(*values)  # positional, for speed: this runs for each returning unit


class DecisionRecord(Struct, tag="answer", omit_defaults=True, gc=False):
    """A decision that created or repeated a unit's sticky assignment."""

    format_version: int = field(name="v")
    experiment: str
    unit_id: str
    id: str
    time: float
    is_exposed: bool = field(name="shown")
    cost: float  # the spec's, for one impression of this offer
    assignment: Assignment
    provisional: bool = False  # made without the store, so an earlier assignment may exist
    open_batch: int | None = field(default=None, name="batch")  # None: the assignment's batch


class OverrideRecord(DecisionRecord, tag="override"):
    """A decision that applies to one request only, and leaves the sticky assignment unchanged."""


class ImpressionRecord(Struct, tag="impression", omit_defaults=True, gc=False):
    """A tracker's confirmation of a decision, or its report of a platform's own assignment."""

    format_version: int = field(name="v")
    experiment: str
    unit_id: str
    id: str
    time: float
    observed_cost: float | None = field(default=None, name="paid")
    cost: float | None = None
    assignment: Assignment | None = None
    open_batch: int | None = field(default=None, name="batch")  # when the event arrived


class FallbackRecord(Struct, tag="fallback", gc=False):
    """A client's report that it did not receive the decision `id`, and so did not show it."""

    format_version: int = field(name="v")
    experiment: str
    unit_id: str
    id: str
    time: float


class ConversionRecord(Struct, tag="conversion", omit_defaults=True, gc=False):
    format_version: int = field(name="v")
    unit_id: str
    goal: str  # normalized by `normalize_name`
    id: str
    time: float
    value: float | None = None
    order_id: str | None = None  # a second id by which a refund can name it
    is_public: bool = field(default=False, name="public")  # its sender lacks the `decide` scope
    arrived_at: float | None = None  # None if it equals `time`


class RefundRecord(Struct, tag="refund", omit_defaults=True, gc=False):
    """A refund of the unit's conversion whose `id` or `order_id` is `conversion_id`."""

    format_version: int = field(name="v")
    unit_id: str
    goal: str | None  # normalized by `normalize_name`; None matches every goal
    conversion_id: str
    id: str
    time: float
    value: float | None = None  # None refunds the whole order


class AliasRecord(Struct, tag="alias", gc=False):
    """A link between two ids of one unit."""

    format_version: int = field(name="v")
    unit_id: str
    previous_id: str
    time: float  # unless `is_trusted`, the time of arrival, so that it cannot be backdated
    is_trusted: bool = field(name="trusted")  # False if it came from a public `track` key


class RejectionRecord(Struct, tag="rejected", gc=False):
    format_version: int = field(name="v")
    time: float
    reason: str
    sample: dict[str, str]


def pack_events(topic: str, events: Sequence[Struct]) -> list[TopicRecord]:
    """Encode `events` as JSON Lines, many to a record, since Kafka clients pay per record."""
    return split_lines(topic, _ENCODER.encode_lines(events))


def split_lines(topic: str, lines: bytes) -> list[TopicRecord]:
    """Split JSON Lines into records of about `_RECORD_BYTES`, at line boundaries."""
    records, start = [], 0
    while start < len(lines):
        end = lines.find(b"\n", start + _RECORD_BYTES) + 1 or len(lines)
        records.append(TopicRecord(topic, lines[start:end]))
        start = end
    return records


class SpendSnapshot(Struct, frozen=True):
    """An experiment's spend, which modeling passes to the allocators through the policy store."""

    format_version: int = field(name="v")
    total: float
    today: float
    day_start: float = field(name="day")  # in Unix seconds
    serial_number: int = field(name="serial")  # distinguishes snapshots that have equal values
