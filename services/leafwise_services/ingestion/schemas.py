"""The events that trackers send.

Unknown fields are ignored. A tracker may use `timestamp`, `revenue`, `total`, `amount` or
`order_id` for its own purposes, so an unusable value in those fields is ignored too.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from leafwise.core import limits
from leafwise.core.fields import Cost, Identifier, Money, validate_label

_MIN_TIMESTAMP = datetime(2000, 1, 1, tzinfo=UTC).timestamp()
_UNITS_PER_SECOND = (1, 10**3, 10**6, 10**9)
_MAX_TIMESTAMP = datetime(3000, 1, 1, tzinfo=UTC).timestamp()
_NUMBER_PATTERN = re.compile(r"\d+(\.\d+)?")
_TIME_FORMAT_HINT = "use RFC 3339, as in 2027-01-05T10:00:00Z, or Unix seconds"

_validate_label_cached = lru_cache(1024)(validate_label)


def _parse_time_text(text: str) -> float:
    """Return the number in `text`, or the Unix seconds of its RFC 3339 time."""
    if _NUMBER_PATTERN.fullmatch(text):
        return float(text)
    try:
        parsed = datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError(f"is not a time; {_TIME_FORMAT_HINT}") from None
    if parsed.tzinfo is None:
        raise ValueError("has no time zone; end it with Z or an offset such as +01:00")
    return parsed.timestamp()


def _parse_timestamp(value: object) -> float:
    if type(value) is float and 0 <= value <= _MAX_TIMESTAMP:  # as the Python clients send it
        return value
    if isinstance(value, str):
        value = _parse_time_text(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"is not a time; {_TIME_FORMAT_HINT}")
    if value > _MAX_TIMESTAMP:
        raise ValueError("is past the year 3000; if it is in milliseconds, divide it by 1000")
    return value


def _parse_timestamp_or_none(value: object) -> float | None:
    """Parse a time that may be in milliseconds, microseconds or nanoseconds.

    Return None unless it is in the years 2000 to 3000: a smaller number is a counter or a nonce.
    """
    if isinstance(value, str):
        try:
            value = _parse_time_text(value)
        except ValueError:
            return None
    if isinstance(value, int | float):
        for divisor in _UNITS_PER_SECOND:
            if _MIN_TIMESTAMP * divisor <= value <= _MAX_TIMESTAMP * divisor:
                return value / divisor
    return None


def _validate_or_none(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    with suppress(ValidationError):
        return None if isinstance(value, bool) else validate(value)
    return None


def _validate_label(value: object) -> str:
    """Validate a goal, an experiment or an offer. Events repeat the same few, so text is cached."""
    is_cacheable = type(value) is str and len(value) <= limits.MAX_ID_BYTES
    return _validate_label_cached(value) if is_cacheable else validate_label(value)


def _get_first_present(fields: dict[str, Any], names: tuple[str, ...]) -> object:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


Label = Annotated[str, BeforeValidator(_validate_label)]
UnixTimestamp = Annotated[
    float, BeforeValidator(_parse_timestamp, json_schema_input_type=float | datetime)
]
LenientTimestamp = Annotated[
    float | None,
    BeforeValidator(_parse_timestamp_or_none, json_schema_input_type=float | datetime | None),
]
LenientMoney = Annotated[Money | None, WrapValidator(_validate_or_none)]
LenientIdentifier = Annotated[Identifier | None, WrapValidator(_validate_or_none)]


class TimedEvent(BaseModel):
    """An event that can state when it occurred. `timestamp` applies if `time` is absent."""

    unit_id: Identifier
    time: UnixTimestamp | None = None
    timestamp: LenientTimestamp = None


class Conversion(TimedEvent):
    """A unit reached a goal. The event counts in each experiment that has that `goal`."""

    type: Literal["conversion"]
    goal: Label
    value: Money | None = None
    revenue: LenientMoney = None
    total: LenientMoney = None
    amount: LenientMoney = None
    id: Identifier | None = None
    order_id: LenientIdentifier = None


class Refund(TimedEvent):
    """A refund of `value`, or else of all, of the unit's conversion `conversion_id`."""

    type: Literal["refund"]
    conversion_id: Identifier
    goal: Label | None = None
    value: Annotated[Money, Field(gt=0)] | None = None
    id: Identifier | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_synonyms(cls, fields: dict[str, Any]) -> dict[str, Any]:
        conversion_id = _get_first_present(fields, ("conversion_id", "order_id"))
        if conversion_id is None:
            raise ValueError(
                "conversion_id: is required; set it, or `order_id`, to the refunded order's id"
            )
        # An invalid amount is rejected under any name: ignoring it would refund the whole order.
        value = _get_first_present(fields, ("value", "revenue", "total", "amount"))
        return fields | {"conversion_id": conversion_id, "value": value}


class Alias(TimedEvent):
    """`unit_id` and `previous_id` are ids of one unit."""

    type: Literal["alias"]
    previous_id: Identifier


class Impression(TimedEvent):
    """An exposure to a deferred decision or, with `offer`, to an offer that a platform chose."""

    type: Literal["impression"]
    experiment: Label
    cost: Cost | None = None
    id: Identifier | None = None
    offer: Label | None = None
    context: dict[str, Any] | None = None
    randomized: bool = False
    probability: Annotated[float, Field(gt=0, le=1)] | None = None

    @model_validator(mode="after")
    def _check_offer_fields(self) -> Self:
        if self.offer is None and (self.randomized or self.probability is not None):
            raise ValueError("offer: is required with `randomized` or `probability`; add it")
        return self


class Fallback(BaseModel):
    """A client did not receive the decision whose `request_id` is `id`, and so did not show it."""

    type: Literal["fallback"]
    unit_id: Identifier
    experiment: Label
    id: Identifier


Event = Annotated[Conversion | Impression | Alias | Refund | Fallback, Field(discriminator="type")]
