"""Forwarding events from HTTP requests and from the tracked topic to the event log."""

from collections.abc import Iterator
from itertools import repeat
from math import inf
from secrets import token_hex
from typing import NamedTuple

from leafwise.core.errors import BadInput
from leafwise_services.contracts.ports import ConsumerLag, EventLog, PolicyStore
from leafwise_services.ingestion.alias_writer import apply_links_to_store
from leafwise_services.ingestion.payloads import split_payload
from leafwise_services.ingestion.validation import (
    EventBatchBuilder,
    ScopedItem,
    collect_experiment_names,
)
from leafwise_services.runtime.api_keys import ALL_SCOPES
from leafwise_services.runtime.clock import Clock
from leafwise_services.runtime.metrics import MetricName, MetricSample
from leafwise_services.runtime.policy_cache import PolicyCache

_EVENTS_PER_APPEND = 20_000


class TrackedRecord(NamedTuple):
    """A record of the tracked topic."""

    payload: bytes
    arrival_time: float
    location: str  # its partition and offset


class EventForwarder:
    """Each `forward_` method blocks until its events, accepted or rejected, are in the log."""

    def __init__(
        self, log: EventLog, store: PolicyStore, policies: PolicyCache, clock: Clock
    ) -> None:
        self._log = log
        self._store = store
        self._policies = policies
        self._clock = clock
        self._accepted_count = self._rejected_count = 0
        self._consumer_lag = ConsumerLag(0, inf)

    def forward_events(self, items: list[ScopedItem]) -> list[str | None]:
        """Forward the parsed events `items`. Return the rejection reason of each, or None."""
        builder = EventBatchBuilder(self._policies)
        builder.add_events(items, self._clock(), delivery_id=token_hex(8))
        self._append_batch(builder)
        reasons = {index: rejection.reason for index, rejection in builder.rejections.items()}
        return list(map(reasons.get, range(len(items))))

    def forward_records(self, records: list[TrackedRecord]) -> None:
        """Parse `records` of the tracked topic, and forward their events."""
        builder = EventBatchBuilder(self._policies)
        for record in records:
            try:
                items = split_payload(record.payload)
            except BadInput as error:
                items = [error]
            self._policies.fetch_missing_policies(collect_experiment_names(items))
            builder.add_events(
                zip(items, repeat(ALL_SCOPES)),
                record.arrival_time,
                delivery_id=record.location,
                location=record.location,
            )
            if builder.event_count >= _EVENTS_PER_APPEND:
                self._append_batch(builder)
                builder = EventBatchBuilder(self._policies)
        self._append_batch(builder)

    def measure_consumer_lag(self) -> None:
        self._consumer_lag = self._log.get_consumer_lag()

    def collect_metrics(self) -> Iterator[MetricSample]:
        now = self._clock()
        yield from self._policies.collect_metrics(now)
        yield MetricSample(MetricName.ACCEPTED_EVENTS_TOTAL, self._accepted_count)
        yield MetricSample(MetricName.REJECTED_EVENTS_TOTAL, self._rejected_count)
        yield MetricSample(MetricName.TRACKED_LAG_RECORDS, self._consumer_lag.record_count)
        yield MetricSample(
            MetricName.TRACKED_LAG_SECONDS, max(now - self._consumer_lag.oldest_timestamp, 0)
        )

    def _append_batch(self, builder: EventBatchBuilder) -> None:
        # The store is written first, so that this never overwrites what modeling derives from the
        # logged links. An unreachable store is skipped, since its timeout would delay every event.
        if builder.aliases and self._policies.is_store_reachable:
            apply_links_to_store(self._store, builder.aliases)
        self._log.append(builder.build_records())
        self._accepted_count += builder.event_count - len(builder.rejections)
        self._rejected_count += len(builder.rejections)
