"""The nested sections of a spec: offers, batch schedule, budget and model settings."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from math import inf
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from leafwise.core.fields import Cost, Label, Money, StrictModel
from leafwise.core.surrogates import describe_lone_surrogate
from leafwise.experiment.guardrails import Violation

DEFAULT_BATCH_SIZE = 10_000
_DEFAULT_PLANNED_BATCH_COUNT = 5
_DEFAULT_ASSIGNMENT_TTL = "30d"

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_DURATION_PATTERN = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])")


def parse_duration(duration: str) -> float:
    """Convert a `duration` such as `2s`, `30m` or `7d` to seconds, or raise `ValueError`."""
    match = _DURATION_PATTERN.fullmatch(duration.strip())
    if match is None or float(match[1]) == 0:
        raise ValueError(
            f"{duration!r} is not a duration; write a number above 0 and s, m, h, d or w, as in 30m"
        )
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]]


def _validate_duration(value: object) -> str:
    parse_duration(str(value))
    return str(value).strip()


def parse_assignment_ttl(ttl: str) -> float:
    """Convert a duration, `0s` or `forever` to seconds, or raise `ValueError`."""
    if ttl == "forever":
        return inf
    if (match := _DURATION_PATTERN.fullmatch(ttl)) is None:
        raise ValueError(f"{ttl!r} is not a duration such as 30d, `0s` or `forever`")
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]]


def _validate_assignment_ttl(value: object) -> str:
    ttl = str(value).strip().lower()
    ttl = "0s" if ttl == "0" else ttl
    parse_assignment_ttl(ttl)
    return ttl


def get_default_assignment_ttl(fields: dict[str, Any]) -> str:
    """Return the longer of the default and the `window` among a spec's validated `fields`."""
    window: str = fields.get("window", _DEFAULT_ASSIGNMENT_TTL)
    return max(_DEFAULT_ASSIGNMENT_TTL, window, key=parse_duration)


def _validate_value_cap(value: object) -> object:
    if isinstance(value, str) and value.strip().lower() == "none":
        return "none"
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < inf:
        raise ValueError(f"must be a number above 0, or `none`, not {value!r}")
    return value


ValueCap = Annotated[float | Literal["none"], BeforeValidator(_validate_value_cap)]
AssignmentTtl = Annotated[str, BeforeValidator(_validate_assignment_ttl)]
Duration = Annotated[str, BeforeValidator(_validate_duration)]
_Share = Annotated[float, Field(ge=0, le=1)]
_PositiveInt = Annotated[int, Field(ge=1, le=10**12)]


class Offer(StrictModel):
    """An arm of the bandit, with the value of a conversion and the cost of an impression.

    Attributes:
        name: Matched regardless of case and surrounding spaces.
        value: The value of one conversion. Defaults to 1.
        gross_profit: Instead of `value`, a conversion's value can be given as
            `gross_profit + lifetime_value * info_value`.
        lifetime_value: The future profit from a customer who converts.
        info_value: A multiplier of `lifetime_value` that rewards the information gained.
        margin: Under `outcome: value`, the share of a conversion's amount that is profit.
        cost: The cost of one impression. Defaults to the experiment's `cost`.
        weight: The relative share of the uniform exploration sample.
        control: Whether this offer represents no treatment, and so replaces no offer.
        payload: Arbitrary JSON that is returned with each decision.
        min_share: The lower bound on the share of new units.
        max_share: The upper bound on the share of new units.
        retired: Whether the offer is no longer served.
        suspended: Whether it is not served, with immediate effect. A guardrail sets this.
        violations: The evidence on which guardrails suspended the offer.
    """

    name: Label
    value: Money | None = None
    gross_profit: Money | None = None
    lifetime_value: Money | None = None
    info_value: Cost | None = None
    margin: float = 1.0
    cost: Cost | None = None
    weight: Annotated[float, Field(gt=0, le=1e6)] = 1.0
    control: bool = False
    payload: JsonValue = None
    min_share: _Share = 0.0
    max_share: _Share = 1.0
    retired: bool = False
    suspended: bool = False
    violations: tuple[Violation, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _expand_name_shorthand(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @field_validator("margin", mode="wrap")
    @classmethod
    def _validate_margin(cls, margin: object, validate: ValidatorFunctionWrapHandler) -> object:
        with suppress(ValidationError):
            if 0 < (share := validate(margin)) <= 1:
                return share
        raise ValueError(
            f"must be a share above 0 and at most 1, not {margin!r:.60}; write 0.3 for 30%"
        )

    @field_validator("payload")
    @classmethod
    def _reject_lone_surrogates(cls, payload: JsonValue) -> JsonValue:
        if problem := describe_lone_surrogate(payload):
            raise ValueError(problem)
        return payload

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.value is not None and (self.gross_profit, self.lifetime_value) != (None, None):
            raise ValueError("give `value`, or `gross_profit` and `lifetime_value`, but not both")
        if self.info_value is not None and self.lifetime_value is None:
            raise ValueError("`info_value` multiplies `lifetime_value`; add that, or remove it")
        if self.min_share > self.max_share:
            raise ValueError(
                f"`min_share` must be at most `max_share`, but {self.min_share:g} exceeds "
                f"{self.max_share:g}"
            )
        if self.control and not self.is_active:
            raise ValueError(
                "the `control` is the fallback offer, so it cannot be retired or suspended"
            )
        if self.get_conversion_value() <= 0:
            raise ValueError(
                f"a conversion on {self.name!r} is worth {self.get_conversion_value():g}; "
                "its value, or gross_profit + lifetime_value × info_value, must be above 0"
            )
        return self

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Unpickle. A field that format version 1 lacks takes its default."""
        for name in Offer.model_fields.keys() - state["__dict__"].keys():
            state["__dict__"][name] = Offer.model_fields[name].default
        super().__setstate__(state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Offer) and not self.list_changed_fields(other)

    def list_changed_fields(self, other: Offer) -> list[str]:
        """Return the names of the fields that differ from `other`, in declaration order."""
        changed = {
            name for name in Offer.model_fields if getattr(self, name) != getattr(other, name)
        }
        # Payloads are also compared as JSON, because `1 == True` in Python.
        if json.dumps(self.payload, sort_keys=True) != json.dumps(other.payload, sort_keys=True):
            changed.add("payload")
        return [name for name in Offer.model_fields if name in changed]

    @property
    def is_active(self) -> bool:
        """Whether the offer may be served."""
        return not (self.retired or self.suspended)

    @property
    def share_range(self) -> tuple[float, float]:
        """The minimum and maximum share of new units. Both are 0 unless `is_active`."""
        return (self.min_share, self.max_share) if self.is_active else (0.0, 0.0)

    @property
    def has_value(self) -> bool:
        """Whether the spec gives a monetary conversion value, instead of the default of 1."""
        return (self.value, self.gross_profit, self.lifetime_value) != (None, None, None)

    def get_conversion_value(self, *, ignore_info_value: bool = False) -> float:
        """Return the value of one conversion. `ignore_info_value` sets `info_value` to 1."""
        if self.gross_profit is None and self.lifetime_value is None:
            return 1.0 if self.value is None else self.value
        info_value = 1.0 if ignore_info_value or self.info_value is None else self.info_value
        return (self.gross_profit or 0.0) + (self.lifetime_value or 0.0) * info_value


class BatchSchedule(StrictModel):
    """When the model is refitted, and when the experiment ends.

    Attributes:
        size: The number of mature units (those whose conversion window has closed) at which a
            batch closes, or a list with one size per batch, whose last entry repeats.
        every: The duration after which a batch closes.
        count: The number of batches, including batch 0. None runs indefinitely.
    """

    size: _PositiveInt | Annotated[tuple[_PositiveInt, ...], Field(min_length=1)] | None = None
    every: Duration | None = None
    count: _PositiveInt | None = None

    @field_validator("size", mode="wrap")
    @classmethod
    def _validate_size(cls, size: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(size)
        except ValidationError:
            raise ValueError("must be an integer above 0, or a list of them") from None

    @model_validator(mode="after")
    def _validate_count(self) -> Self:
        if isinstance(self.size, tuple) and self.count and len(self.size) > self.count:
            raise ValueError(
                f"`size` lists {len(self.size)} batches and `count` is {self.count}; "
                "raise `count` to match"
            )
        return self

    def get_batch_size(self, batch: int) -> int | None:
        """Return the unit count at which `batch` closes, or None if it closes only by time."""
        if isinstance(self.size, tuple):
            return self.size[min(batch, len(self.size) - 1)]
        if self.size is None and self.every is None:
            return DEFAULT_BATCH_SIZE
        return self.size

    def count_planned_units(self, batch_count: int | None = None) -> int:
        """Return the planned number of units in the first `batch_count` batches, or in all.

        A default is assumed where the schedule has no `size` or no `count`.
        """
        if batch_count is None:
            batch_count = self.count or _DEFAULT_PLANNED_BATCH_COUNT
        listed_count = min(batch_count, len(self.size) if isinstance(self.size, tuple) else 1)
        sizes = [self.get_batch_size(batch) or DEFAULT_BATCH_SIZE for batch in range(listed_count)]
        last_size = sizes[-1] if sizes else 0
        return sum(sizes) + (batch_count - listed_count) * last_size

    def list_batch_sizes(self) -> list[int]:
        """Return the size of every batch. The schedule must have both `size` and `count`."""
        return [self.get_batch_size(batch) or 0 for batch in range(self.count or 0)]


class TreeSettings(StrictModel):
    """The hyperparameters of `model: cart`. See `LossTree` for their meaning."""

    cp: Annotated[float, Field(ge=0, le=1)] = 1e-7
    min_leaf: _PositiveInt = 100
    min_split: _PositiveInt | None = None
    max_depth: Annotated[int, Field(ge=0, le=30)] = 30
    folds: Annotated[int, Field(ge=2, le=100)] = 10
    prune: bool = True


class Contrast(StrictModel):
    """A prespecified comparison of `offer` with `baseline`."""

    offer: Label
    baseline: Label

    @model_validator(mode="before")
    @classmethod
    def _expand_pair_shorthand(cls, data: Any) -> Any:
        if isinstance(data, list | tuple) and len(data) == 2:
            return {"offer": data[0], "baseline": data[1]}
        return data


class StoppingRule(StrictModel):
    """Ends the experiment once the expected loss per unit is below `expected_loss`.

    The loss is that of committing to each segment's current best offer.
    """

    expected_loss: Annotated[float, Field(gt=0)]


class Prior(StrictModel):
    """The prior on an offer's outcome per unit: its `mean`, and the `sd` between offers."""

    mean: Money
    sd: Annotated[float, Field(ge=1e-12, le=1e12)]


class Budget(StrictModel):
    """Limits on impression spend: over the whole experiment (`total`), and per day (`daily`)."""

    total: Cost | None = None
    daily: Cost | None = None
    timezone: str = "UTC"  # `daily` resets at midnight in this time zone

    @model_validator(mode="before")
    @classmethod
    def _expand_total_shorthand(cls, data: Any) -> Any:
        return {"total": data} if type(data) in (int, float) else data

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if self.total is None and self.daily is None:
            raise ValueError("give `total`, `daily` or both")
        try:
            self.get_day_bounds(0)
        except ValueError, LookupError, OSError:
            raise ValueError(
                f"`timezone` must be a name such as Europe/Berlin, not {self.timezone!r}"
            ) from None
        return self

    def get_day_bounds(self, timestamp: float) -> tuple[float, float]:
        """Return the start and end of the day that contains `timestamp`, in Unix seconds."""
        zone = UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)
        midnight = datetime.fromtimestamp(timestamp, zone).replace(
            hour=0, minute=0, second=0, microsecond=0, fold=0
        )
        return midnight.timestamp(), (midnight + timedelta(days=1)).timestamp()

    def get_exhausted_limit(
        self, total_spend: float, daily_spend: float
    ) -> Literal["total", "daily"] | None:
        """Return the limit that `total_spend` or `daily_spend` has reached, within rounding."""
        if self.total is not None and total_spend >= self.total * (1 - 1e-9):
            return "total"
        if self.daily is not None and daily_spend >= self.daily * (1 - 1e-9):
            return "daily"
        return None
