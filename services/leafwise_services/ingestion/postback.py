"""Converting the parameters of a pixel or a postback into an event."""

from urllib.parse import parse_qsl

from pydantic import BaseModel

from leafwise.core.errors import BadInput


class PostbackParameters(BaseModel):
    """The parameters that are read. The event's own schema validates them."""

    unit_id: str
    type: str | None = None
    goal: str | None = None
    id: str | None = None
    order_id: str | None = None
    conversion_id: str | None = None
    previous_id: str | None = None
    time: str | None = None
    timestamp: str | None = None
    value: str | None = None
    revenue: str | None = None
    total: str | None = None
    amount: str | None = None


_PARAMETER_NAMES = frozenset(PostbackParameters.model_fields)


def parse_postback_event(*query_strings: bytes) -> dict[str, object]:
    """Build an event from URL-encoded `query_strings`: a URL's query and a form body.

    Blank parameters are dropped, because they are placeholders that a template left unfilled. Any
    `type` but `alias` or `refund` is the tracker's own label for a conversion, such as `sale`.
    """
    try:
        parameters = parse_qsl(
            b"&".join(query_strings).decode(), errors="strict", max_num_fields=200
        )
    except ValueError:
        raise BadInput(
            "a postback must have at most 200 parameters, in percent-encoded UTF-8"
        ) from None
    event: dict[str, object] = {
        name: value for name, value in parameters if name in _PARAMETER_NAMES
    }
    if event.get("type") not in ("alias", "refund"):
        event["type"] = "conversion"
    return event
