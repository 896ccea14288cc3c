"""Field types that specs, requests and events share, and the wording of their errors."""

from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from leafwise.core import limits
from leafwise.core.errors import suggest_closest_name
from leafwise.core.identifiers import validate_id


def format_scalar(value: object) -> str:
    """Format a JSON scalar as text, with lowercase booleans and with `7.0` as `7`."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def normalize_name(value: object) -> str:
    """Return the key by which names are compared: case-folded, without surrounding spaces."""
    return format_scalar(value).strip().casefold().replace("\N{NO-BREAK SPACE}", " ")


def validate_label(value: object) -> str:
    """Convert a scalar to stripped text that is a valid id, or raise `ValueError`."""
    if not isinstance(value, str | int | float):
        raise ValueError("must be text; put it in quotes")
    return validate_id(format_scalar(value).strip())


Identifier = Annotated[str, BeforeValidator(validate_id)]
Label = Annotated[str, BeforeValidator(validate_label)]
Money = Annotated[
    float, Field(ge=-limits.MAX_MONEY_AMOUNT, le=limits.MAX_MONEY_AMOUNT, allow_inf_nan=False)
]
Cost = Annotated[float, Field(ge=0, le=limits.MAX_MONEY_AMOUNT, allow_inf_nan=False)]


class StrictModel(BaseModel):
    """A frozen model that rejects an unknown field, and suggests the closest valid name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_fields(cls, data: Any) -> Any:
        fields = cls.__pydantic_fields__
        if isinstance(data, dict) and not data.keys() <= fields.keys():
            unknown_names = (str(name) for name in data if name not in fields)
            raise ValueError(
                "; ".join(
                    f"unknown field {name!r}: {suggest_closest_name(name, fields)}"
                    for name in unknown_names
                )
            )
        return data


def reject_duplicates(noun: str, names: Iterable[str]) -> None:
    """Raise `ValueError` if two `names` normalize equally. The message calls each a `noun`."""
    seen_names: set[str] = set()
    for name in names:
        normalized_name = normalize_name(name)
        if normalized_name in seen_names:
            raise ValueError(f"the {noun} {name!r} is listed twice; give each a unique name")
        seen_names.add(normalized_name)


def format_validation_error(
    error: ValidationError, fields: Collection[str] = (), max_error_count: int = 10
) -> str:
    """Return one line with a message per invalid field, as in `offers[1].cost: must be ...`.

    Args:
        error: The error that pydantic raised.
        fields: The valid field names, to suggest for an unknown field.
        max_error_count: The number of messages to include. The rest are only counted.
    """
    messages = list(dict.fromkeys(_format_error_details(error.errors(include_url=False), fields)))
    omitted_count = len(messages) - max_error_count
    if omitted_count > 0:
        messages = [*messages[:max_error_count], f"and {omitted_count} more"]
    return "; ".join(messages)


def _format_error_details(details: list[ErrorDetails], fields: Collection[str]) -> Iterator[str]:
    for detail in details:
        if detail["type"] == "default_factory_not_called":  # only a consequence of another error
            continue
        path = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"]
        )
        message = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if detail["type"] == "missing":
            message = "is required; add it"
        elif detail["type"] == "extra_forbidden":
            message = f"unknown field; {suggest_closest_name(str(detail['loc'][-1]), fields)}"
        elif detail["type"] in ("tuple_type", "list_type"):
            message = "must be a list, such as [a, b]"
        elif detail["type"] in ("model_type", "dict_type"):
            message = "must be a set of named fields, such as {name: value}"
        elif detail["type"] != "value_error" and isinstance(detail["input"], str | int | float):
            message += f", not {repr(detail['input'])[:60]}"
        yield f"{path.removeprefix('.')}: {message}" if path else message
