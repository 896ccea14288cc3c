"""Building the log record of a validated event: its time, its amount and its id.

A derived id starts with a tab, which no tracker's id can contain.
"""

from functools import lru_cache

import msgspec

from leafwise.core.errors import BadInput
from leafwise.core.fields import normalize_name
from leafwise.core.persistence import FORMAT_VERSION
from leafwise.data.contexts import find_unrecognized_values
from leafwise_services.contracts.event_records import (
    AliasRecord,
    Assignment,
    ConversionRecord,
    FallbackRecord,
    ImpressionRecord,
    RefundRecord,
)
from leafwise_services.contracts.policy_records import PolicyVersion
from leafwise_services.ingestion.schemas import (
    Alias,
    Conversion,
    Fallback,
    Impression,
    Refund,
    TimedEvent,
)

_MAX_FUTURE_SECONDS = 3_600  # a later assignment would delay its experiment's last fit

_normalize_goal = lru_cache(1024)(normalize_name)


def build_conversion_record(
    event: Conversion, arrival_time: float, delivery_id: str, index: int, is_public: bool
) -> ConversionRecord:
    """Build the record of the event at `index` in the delivery `delivery_id`."""
    stated_time, time = _resolve_times(event, arrival_time)
    value = _resolve_amount(event)
    if is_public and value is not None and value < 0:
        raise BadInput(
            f"value: is {value:g}, but a negative value needs a key with the scope decide; "
            "to cancel an order, send a refund event from your server"
        )
    # Without an id, a retry is recognized by its order or else its time, together with its amount.
    if event.id is not None:
        event_id = event.id
    elif event.order_id is not None:
        event_id = f"\t{event.order_id}\t{value}"
    else:
        event_id = _derive_event_id(stated_time, value, delivery_id, index)
    goal = _normalize_goal(event.goal)
    return ConversionRecord(
        FORMAT_VERSION,
        event.unit_id,
        goal,
        event_id,
        time,
        value,
        event.order_id,
        is_public,
        None if time == arrival_time else arrival_time,
    )


def build_refund_record(
    event: Refund, arrival_time: float, delivery_id: str, index: int
) -> RefundRecord:
    """Build the record of the event at `index` in the delivery `delivery_id`."""
    stated_time, time = _resolve_times(event, arrival_time)
    event_id = event.id or _derive_event_id(
        stated_time, f"{event.value}\t{event.conversion_id}", delivery_id, index
    )
    goal = None if event.goal is None else _normalize_goal(event.goal)
    return RefundRecord(
        FORMAT_VERSION, event.unit_id, goal, event.conversion_id, event_id, time, event.value
    )


def build_alias_record(event: Alias, arrival_time: float, *, is_trusted: bool) -> AliasRecord:
    _, time = _resolve_times(event, arrival_time)
    time = min(time, arrival_time) if is_trusted else arrival_time
    return AliasRecord(FORMAT_VERSION, event.unit_id, event.previous_id, time, is_trusted)


def build_fallback_record(event: Fallback, arrival_time: float) -> FallbackRecord:
    return FallbackRecord(FORMAT_VERSION, event.experiment, event.unit_id, event.id, arrival_time)


def build_impression_record(
    event: Impression,
    policy_version: PolicyVersion,
    arrival_time: float,
    delivery_id: str,
    index: int,
) -> ImpressionRecord:
    """Build the record of the event at `index` in the delivery `delivery_id`."""
    stated_time, time = _resolve_times(event, arrival_time)
    event_id = event.id or _derive_event_id(stated_time, event.cost, delivery_id, index)
    batch = policy_version.record.batch
    record = ImpressionRecord(
        FORMAT_VERSION,
        event.experiment,
        event.unit_id,
        event_id,
        time,
        event.cost,
        open_batch=batch,
    )
    if event.offer is None:
        record.time = min(time, arrival_time)
        return record
    if time > arrival_time + _MAX_FUTURE_SECONDS:
        raise BadInput("time: is more than an hour ahead; check the tracker's clock and time zone")
    experiment = policy_version.experiment
    raw_context = event.context or {}
    offer_index = experiment.get_offer_index(event.offer)
    context = policy_version.parse_context(raw_context)
    record.cost = experiment.impression_costs[offer_index]
    record.assignment = Assignment(
        format_version=FORMAT_VERSION,
        offer=experiment.offers[offer_index].name,
        probability=event.probability,
        randomized=event.randomized,
        batch=batch,
        time=time,
        context=msgspec.Raw(msgspec.json.encode(context)),
        unrecognized_values=find_unrecognized_values(experiment.covariates, raw_context, context),
    )
    return record


def _derive_event_id(
    stated_time: float | None, content: float | str | None, delivery_id: str, index: int
) -> str:
    """Return an id that retries share if they state a time. Otherwise it is unique."""
    if stated_time is None:
        return f"\t{delivery_id}/{index}"
    return f"\t{stated_time}:{content}"


def _resolve_times(event: TimedEvent, arrival_time: float) -> tuple[float | None, float]:
    """Return the time that `event` states, or None, and the time to log."""
    if event.time is not None:
        return event.time, event.time
    if event.timestamp is not None:  # often from a browser's clock, which may be ahead
        return event.timestamp, min(event.timestamp, arrival_time)
    return None, arrival_time


def _resolve_amount(event: Conversion) -> float | None:
    """Return the first of `value`, `revenue`, `total` and `amount` that `event` has."""
    if event.value is not None:
        return event.value
    if event.revenue is not None:
        return event.revenue
    return event.amount if event.total is None else event.total
