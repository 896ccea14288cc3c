"""Splitting a request body or a Kafka record into parsed events."""

import json
from codecs import BOM_UTF8
from collections.abc import Callable
from contextlib import suppress

from msgspec import DecodeError, Raw
from msgspec.json import Decoder
from pydantic_core import from_json

from leafwise.core.errors import BadInput, ParseError
from leafwise.core.surrogates import describe_json_error, parse_json_with_surrogates
from leafwise_services.web.request_body import check_json_depth

_ARRAY_DECODER = Decoder(list[Raw])


def split_payload(
    payload: bytes, check_count: Callable[[int], None] = lambda _: None
) -> list[object]:
    """Parse a payload that contains one event, a JSON array of events, or JSON Lines.

    Args:
        payload: UTF-8 text, with an optional byte order mark.
        check_count: Called with the event count before the events are parsed one by one. It may
            raise to reject the payload.

    Returns:
        The parsed events, with a `BadInput` in place of each malformed one.

    Raises:
        BadInput: `payload` is a malformed array, or is malformed and contains no event.
    """
    text = payload.removeprefix(BOM_UTF8).strip()
    document = _parse_json(text)
    if not isinstance(document, BadInput):
        items = document if isinstance(document, list) else [document]
        check_count(len(items))
        return items
    fragments = _split_array(text)
    is_array = fragments is not None
    if fragments is None:
        # Check before allocating millions of lines. The count is halved to allow for blank lines.
        check_count(text.count(b"\n") // 2)
        fragments = [line for line in text.splitlines() if line.strip()]
    check_count(len(fragments))
    items = list(map(_parse_json, fragments))
    is_event = [isinstance(item, dict) for item in items]
    is_malformed_array = not is_array and text.startswith(b"[") and not all(is_event[1:])
    if is_malformed_array or not any(is_event):
        raise document
    return items


def _split_array(text: bytes) -> list[bytes] | None:
    """Split a JSON array in which some element is too deep or contains a lone surrogate."""
    with suppress(DecodeError, RecursionError):
        return list(map(bytes, _ARRAY_DECODER.decode(text)))
    if isinstance(elements := parse_json_with_surrogates(text), list):
        with suppress(RecursionError):
            return [json.dumps(element).encode() for element in elements]
    return None


def _parse_json(text: bytes) -> object:
    """Return the parsed value of `text`, or a `BadInput` if it is malformed."""
    try:
        check_json_depth(text)
        return from_json(text)
    except BadInput as error:
        return error
    except ValueError as error:
        return ParseError(f"not valid JSON: {describe_json_error(text, str(error))}")
