"""Request encoding and response parsing for callers of the HTTP API."""

import json
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import httpx

from leafwise.core.errors import HTTP_STATUS_BY_ERROR, BadInput, LeafwiseError, UnavailableError
from leafwise.core.identifiers import validate_id_field

_ERROR_BY_HTTP_STATUS = {
    status: error_class for error_class, status in HTTP_STATUS_BY_ERROR.items()
}


def build_client_options(url: str, api_key: str | None) -> dict[str, Any]:
    """Return httpx client options. Proxy variables are ignored, so no proxy sees `api_key`."""
    try:
        is_valid_url = httpx.URL(url).scheme in ("http", "https") and bool(httpx.URL(url).host)
    except httpx.InvalidURL:
        is_valid_url = False
    if not is_valid_url:
        raise BadInput(f"{url!r} is not an HTTP or HTTPS URL; write it as http://127.0.0.1:8000")
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BadInput("the API key has non-ASCII or unprintable characters; copy it again")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return {"base_url": url, "headers": headers, "trust_env": False}


def build_experiment_path(experiment: str) -> str:
    return f"/v1/experiments/{quote(experiment, safe='')}"


def to_json(value: object) -> bytes:
    """Serialize `value` as compact JSON, or raise `BadInput`."""
    try:
        return _JSON_ENCODER.encode(value).encode()
    except (TypeError, ValueError) as error:
        raise BadInput(f"the request cannot be serialized as JSON: {error}") from None


def validate_or_create_id(field_name: str, value: object) -> str:
    """Return `value` as a validated id, or a random id if it is None or an empty string."""
    if value is None or (isinstance(value, str) and not value):
        return uuid4().hex
    return validate_id_field(field_name, value)


def parse_json_object(response: httpx.Response) -> dict[str, Any]:
    """Return the body, or an empty dict if it is not a JSON object."""
    try:
        document = response.json()
    except ValueError, RecursionError:
        return {}
    return document if isinstance(document, dict) else {}


def parse_error_response(response: httpx.Response) -> LeafwiseError:
    """Build the error for a failed response. `UnavailableError` means that a retry may succeed."""
    message = f"{response.url} returned HTTP {response.status_code}"
    if response.headers.get("content-type") == "application/problem+json":
        detail = parse_json_object(response).get("detail")
        if not isinstance(detail, str):
            return UnavailableError(f"{message} with a malformed problem document")
        message = detail
    if response.is_server_error or response.status_code in (408, 429):
        return UnavailableError(message)
    return _ERROR_BY_HTTP_STATUS.get(response.status_code, LeafwiseError)(message)


def _to_json_scalar(value: Any) -> object:
    """Convert a numpy scalar, date, decimal or UUID to a type that `json` can serialize."""
    for method in ("item", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)


_JSON_ENCODER = json.JSONEncoder(default=_to_json_scalar, separators=(",", ":"))
