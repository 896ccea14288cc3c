"""Converting Segment calls into conversion, refund and alias events."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from itertools import batched
from math import isfinite
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from leafwise.core.errors import UnavailableError
from leafwise.core.fields import format_scalar, normalize_name
from leafwise.core.identifiers import validate_id
from leafwise_services.contracts.event_records import Assignment
from leafwise_services.contracts.policy_records import PolicyVersion
from leafwise_services.contracts.ports import PolicyStore

_REFUND_EVENT_NAME = normalize_name("Order Refunded")
_AMOUNT_PROPERTIES = ("revenue", "total", "value")


class SegmentIdentifyCall(BaseModel):
    """A Segment call. With both ids, it links them. Other fields are ignored, and never logged."""

    model_config = ConfigDict(extra="allow")

    userId: str | None = None
    anonymousId: str | None = None
    messageId: str | None = None
    timestamp: datetime | None = None


class SegmentTrackCall(SegmentIdentifyCall):
    """A Segment track call: a conversion or, for the event `Order Refunded`, a refund."""

    event: str
    properties: dict[str, Any] | None = None


class SegmentAliasCall(SegmentIdentifyCall):
    """A Segment alias call, which links `previousId` to `userId`."""

    previousId: str


class SegmentBatchCall(BaseModel):
    batch: list[SegmentTrackCall | SegmentAliasCall | SegmentIdentifyCall]


MODEL_BY_CALL_TYPE = {
    "track": SegmentTrackCall,
    "identify": SegmentIdentifyCall,
    "alias": SegmentAliasCall,
}


class IdPair(NamedTuple):
    user_id: str
    anonymous_id: str


@dataclass
class ConvertedCalls:
    """The events of one request's Segment calls.

    Attributes:
        events: The event of each track or alias call, by the call's index.
        links: An alias event for each distinct pair of a user id and an anonymous id.
        ambiguous_conversions: Those of `events` that could belong to either id of a pair.
        ignored_count: The number of calls that have neither an event nor a link.
    """

    events: dict[int, object] = field(default_factory=dict)
    links: list[object] = field(default_factory=list)
    ambiguous_conversions: list[tuple[dict[str, Any], IdPair]] = field(default_factory=list)
    ignored_count: int = 0


def convert_messages(
    messages: list[Any], sent_at: object, now: float, versions: Mapping[str, PolicyVersion]
) -> ConvertedCalls:
    """Convert Segment calls into events.

    Args:
        messages: The parsed calls. Anything but a dict is passed on, for validation to reject.
        sent_at: The batch's `sentAt`, which applies to a call that has none.
        now: The Unix time at which the request arrived.
        versions: The current policies, which identify the goals.
    """
    calls = ConvertedCalls()
    links_by_pair: dict[IdPair, object] = {}
    is_refund_a_goal = bool(_find_experiments(_REFUND_EVENT_NAME, versions))
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            calls.events[index] = message
            continue
        call_type, id_pair = message.get("type", "track"), _get_id_pair(message)
        time = message.get("timestamp") or _correct_clock_skew(message, sent_at, now)
        if id_pair and id_pair not in links_by_pair:
            links_by_pair[id_pair] = _build_alias_event(*id_pair, time)
        if call_type == "track":
            event = calls.events[index] = _build_conversion_event(message, time)
            if not is_refund_a_goal and normalize_name(event["goal"]) == _REFUND_EVENT_NAME:
                calls.events[index] = _build_refund_event(message, event)
            elif id_pair:
                calls.ambiguous_conversions.append((event, id_pair))
        elif call_type == "alias":
            previous_id = _get_first_id(message, "previousId", "anonymousId")
            calls.events[index] = _build_alias_event(message.get("userId"), previous_id, time)
        elif not id_pair:
            calls.ignored_count += 1
    calls.links = list(links_by_pair.values())
    return calls


def resolve_unit_ids(
    conversions: list[tuple[dict[str, Any], IdPair]],
    versions: Mapping[str, PolicyVersion],
    store: PolicyStore,
) -> None:
    """Attribute each conversion to the id of its pair that has the earlier assignment.

    An experiment in which each id has its own assignment takes precedence, because a link from a
    `track` key leaves them two units there. In any other, the link makes the choice irrelevant.
    Among equal experiments, the one with the latest assignment decides.

    Args:
        conversions: Events whose `unit_id` is the user id. It is modified in place.
        versions: The current policies, which identify the experiments that have an event's goal.
        store: Holds the sticky assignments. If it is unavailable, no event is modified.
    """
    indices, lookups = [], []
    find_experiments = cache(lambda goal: _find_experiments(normalize_name(goal), versions))
    for index, (event, id_pair) in enumerate(conversions):
        for name in find_experiments(format_scalar(event["goal"])):
            indices.append(index)
            lookups += [(name, unit_id) for unit_id in id_pair]
    try:
        assignments = store.get_assignments(lookups)
    except UnavailableError:
        return
    best_ranks: dict[int, tuple[bool, float]] = {}
    for index, assignment_pair in zip(indices, batched(assignments, 2, strict=True), strict=True):
        event, id_pair = conversions[index]
        assignments_by_id = _decode_offer_assignments(id_pair, assignment_pair)
        if not assignments_by_id:
            continue
        times_by_id = {unit_id: value.time for unit_id, value in assignments_by_id.items()}
        rank = (len(times_by_id) > 1, max(times_by_id.values()))
        if index not in best_ranks or rank > best_ranks[index]:
            best_ranks[index] = rank
            # Reversed, so that the anonymous id wins a tie.
            event["unit_id"] = min(reversed(times_by_id), key=times_by_id.__getitem__)


def _decode_offer_assignments(
    id_pair: IdPair, stored_pair: tuple[bytes | None, ...]
) -> dict[str, Assignment]:
    """Return the distinct assignments that have an offer, by id. Copies go to the user id."""
    assignments: dict[str, Assignment] = {}
    for unit_id, stored in zip(id_pair, stored_pair, strict=True):
        if stored is None:
            continue
        assignment = Assignment.from_bytes(stored)
        if assignment.offer is not None and not any(
            map(assignment.is_copy_of, assignments.values())
        ):
            assignments[unit_id] = assignment
    return assignments


def _find_experiments(normalized_goal: str, versions: Mapping[str, PolicyVersion]) -> list[str]:
    return [
        name
        for name, version in versions.items()
        if normalized_goal in version.experiment.normalized_goals
    ]


def _build_conversion_event(message: dict[str, Any], time: object) -> dict[str, Any]:
    properties = _get_properties(message)
    event = {
        "type": "conversion",
        "unit_id": _get_first_id(message, "userId", "anonymousId"),
        "goal": message.get("event"),
        "id": message.get("messageId"),
        "value": next(filter(_is_finite_number, map(properties.get, _AMOUNT_PROPERTIES)), None),
        "time": time,
    }
    for name in ("amount", "order_id"):
        if name in properties:
            event[name] = properties[name]
    return event


def _build_refund_event(message: dict[str, Any], conversion: dict[str, Any]) -> dict[str, Any]:
    """Return the refund for `message`, given the `conversion` event that it would otherwise be."""
    properties = _get_properties(message)
    amounts = map(properties.get, (*_AMOUNT_PROPERTIES, "amount"))
    amount = next((amount for amount in amounts if amount is not None), None)
    return conversion | {
        "type": "refund",
        "goal": None,
        # Some shops send a refund's amount as a negative revenue.
        "value": abs(float(amount)) if amount and _is_finite_number(amount) else amount,
    }


def _build_alias_event(unit_id: object, previous_id: object, time: object) -> dict[str, object]:
    # As `timestamp`, an invalid time does not reject the link.
    return {"type": "alias", "unit_id": unit_id, "previous_id": previous_id, "timestamp": time}


def _get_properties(message: dict[str, Any]) -> dict[str, Any]:
    properties = message.get("properties")
    return properties if isinstance(properties, dict) else {}


def _get_first_id(message: dict[str, Any], key: str, fallback_key: str) -> object:
    """Return the id under `key`, or else `fallback_key`. Zero is the only falsy id."""
    value = message.get(key)
    return value if value or type(value) in (int, float) else message.get(fallback_key)


def _get_id_pair(message: dict[str, Any]) -> IdPair | None:
    """Return the normalized user id and anonymous id, if both are valid and they differ."""
    user_id, anonymous_id = message.get("userId"), message.get("anonymousId")
    if user_id is None or anonymous_id is None:
        return None
    try:
        id_pair = IdPair(validate_id(user_id), validate_id(anonymous_id))
    except ValueError:
        return None
    return id_pair if id_pair.user_id != id_pair.anonymous_id else None


def _is_finite_number(value: Any) -> bool:
    try:
        return value is not None and not isinstance(value, bool) and isfinite(float(value))
    except TypeError, ValueError, OverflowError:
        return False


def _correct_clock_skew(message: dict[str, Any], sent_at: Any, now: float) -> float | None:
    """Return `now` minus the event's delay on the device, which a clock offset does not affect."""
    with suppress(TypeError, ValueError, KeyError):
        send_time = datetime.fromisoformat(message.get("sentAt") or sent_at)
        event_time = datetime.fromisoformat(message["originalTimestamp"])
        return now - (send_time - event_time).total_seconds()
    return None
