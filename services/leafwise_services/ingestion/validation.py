"""Authorizing and validating trackers' events. An invalid event does not affect the others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, ValidationError

from leafwise.core.errors import BadInput, ForbiddenError, NotFoundError
from leafwise.core.fields import format_scalar, format_validation_error
from leafwise.core.persistence import FORMAT_VERSION
from leafwise_services.contracts import event_records
from leafwise_services.contracts.event_records import (
    AliasRecord,
    ConversionRecord,
    FallbackRecord,
    ImpressionRecord,
    RefundRecord,
    RejectionRecord,
)
from leafwise_services.contracts.policy_records import get_policy_version
from leafwise_services.contracts.ports import TopicRecord
from leafwise_services.ingestion import record_builders
from leafwise_services.ingestion.schemas import Alias, Conversion, Fallback, Impression, Refund
from leafwise_services.runtime.api_keys import Scope
from leafwise_services.runtime.policy_cache import PolicyCache

type ScopedItem = tuple[object, frozenset[Scope]]
"""A parsed event, or the `BadInput` that parsing it raised, with its sender's scopes."""

_MODEL_BY_EVENT_TYPE: dict[str, type[BaseModel]] = {
    "conversion": Conversion,
    "impression": Impression,
    "alias": Alias,
    "refund": Refund,
    "fallback": Fallback,
}
# An alias is accepted from any key that can reach a route, and is trusted only with `decide`.
_SCOPE_BY_EVENT_TYPE: dict[str, Scope] = {
    "conversion": "track",
    "impression": "decide",
    "refund": "decide",
    "fallback": "decide",
}
_SAMPLED_FIELDS = (
    *("type", "unit_id", "experiment", "goal", "offer"),
    *("id", "conversion_id", "time", "value", "cost"),
)


def collect_experiment_names(items: Iterable[object]) -> set[str]:
    """Return the experiment names in the impression and fallback events among `items`."""
    return {
        format_scalar(item["experiment"]).strip()
        for item in items
        if isinstance(item, dict)
        and "experiment" in item
        and item.get("type") in ("impression", "fallback")
    }


def check_any_allowed(items: Sequence[object], scopes: frozenset[Scope]) -> None:
    """Raise `ForbiddenError` if every one of `items` needs a scope that is not in `scopes`."""
    event_types = (item.get("type") if isinstance(item, dict) else None for item in items)
    error = None
    for event_type in event_types:
        if not (isinstance(event_type, str) and (error := _find_scope_error(event_type, scopes))):
            return
    if error:
        raise error


@dataclass
class EventBatchBuilder:
    """Accumulates the records for one append to the event log."""

    policies: PolicyCache  # must already have fetched the experiments that the events name
    conversions: list[ConversionRecord | RefundRecord] = field(default_factory=list)
    aliases: list[AliasRecord] = field(default_factory=list)
    impressions: list[ImpressionRecord | FallbackRecord] = field(default_factory=list)
    rejections: dict[int, RejectionRecord] = field(default_factory=dict)  # by event index
    event_count: int = 0

    def add_events(
        self,
        items: Iterable[ScopedItem],
        arrival_time: float,
        delivery_id: str,
        location: str | None = None,
    ) -> None:
        """Validate `items`, and add a record or a rejection for each.

        Args:
            items: The events, each with its sender's scopes.
            arrival_time: The Unix time of receipt, and the default for an event's `time`.
            delivery_id: Unique to `items`, and equal if leafwise delivers them again. With its
                index, it identifies an event that has no id of its own.
            location: The partition and offset in the tracked topic, to include in rejections.
        """
        index = -1
        for index, (item, scopes) in enumerate(items):
            try:
                event = _validate_event(item, scopes)
                if type(event) is Conversion:
                    self.conversions.append(
                        record_builders.build_conversion_record(
                            event, arrival_time, delivery_id, index, "decide" not in scopes
                        )
                    )
                elif type(event) is Impression:
                    version = get_policy_version(self.policies.current, event.experiment)
                    self.impressions.append(
                        record_builders.build_impression_record(
                            event, version, arrival_time, delivery_id, index
                        )
                    )
                elif type(event) is Refund:
                    self.conversions.append(
                        record_builders.build_refund_record(event, arrival_time, delivery_id, index)
                    )
                elif type(event) is Fallback:
                    get_policy_version(self.policies.current, event.experiment)  # it must exist
                    self.impressions.append(
                        record_builders.build_fallback_record(event, arrival_time)
                    )
                elif type(event) is Alias and event.unit_id != event.previous_id:
                    self.aliases.append(
                        record_builders.build_alias_record(
                            event, arrival_time, is_trusted="decide" in scopes
                        )
                    )
            except (BadInput, ForbiddenError, NotFoundError) as error:
                sample = _extract_sample_fields(item)
                if location:
                    sample["record"] = location
                rejection = RejectionRecord(FORMAT_VERSION, arrival_time, str(error)[:1000], sample)
                self.rejections[self.event_count + index] = rejection
        self.event_count += index + 1

    def build_records(self) -> list[TopicRecord]:
        return [
            *event_records.pack_events(event_records.IMPRESSIONS_TOPIC, self.impressions),
            *event_records.pack_events(
                event_records.CONVERSIONS_TOPIC, [*self.aliases, *self.conversions]
            ),
            *event_records.pack_events(
                event_records.REJECTED_TOPIC, list(self.rejections.values())
            ),
        ]


def _find_scope_error(event_type: str, scopes: frozenset[Scope]) -> ForbiddenError | None:
    scope = _SCOPE_BY_EVENT_TYPE.get(event_type)
    if scope is None or scope in scopes:
        return None
    return ForbiddenError(f"{event_type}s need a key with the scope {scope}")


def _validate_event(item: object, scopes: frozenset[Scope]) -> object:
    """Return the instance of the schema that the `type` of `item` names."""
    if not isinstance(item, dict):
        raise item if isinstance(item, BadInput) else BadInput("an event must be a JSON object")
    event_type = item.get("type")
    if not isinstance(event_type, str) or event_type not in _MODEL_BY_EVENT_TYPE:
        raise BadInput(f"type: must be one of {', '.join(_MODEL_BY_EVENT_TYPE)}")
    if scope_error := _find_scope_error(event_type, scopes):
        raise scope_error
    if event_type == "alias" and "decide" not in scopes:
        item = item | {"time": None}  # it is not used, so it cannot be invalid
    try:
        # `model_validate` would add a Python call with six keyword arguments to every event.
        return _MODEL_BY_EVENT_TYPE[event_type].__pydantic_validator__.validate_python(item)
    except ValidationError as error:
        raise BadInput(format_validation_error(error)) from None


def _extract_sample_fields(item: object) -> dict[str, str]:
    """Return the fields that identify `item`. Others may be personal data, and are not logged."""
    fields = item if isinstance(item, dict) else {}
    sampled = ((name, fields.get(name)) for name in _SAMPLED_FIELDS)
    return {
        name: format_scalar(value)[:256]
        for name, value in sampled
        if isinstance(value, str | int | float)
    }
