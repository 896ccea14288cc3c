"""The HTTP client that commands use to call a running server."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import httpx

from leafwise.client.protocol import (
    build_client_options,
    build_experiment_path,
    parse_error_response,
)
from leafwise.core.errors import BadInput, LeafwiseError, UnavailableError
from leafwise.core.persistence import write_atomically

if TYPE_CHECKING:
    from leafwise.experiment import PartialSpec


class ExperimentStatus(TypedDict):
    """The fields of a status response that commands read. Other fields pass through."""

    name: str
    state: str
    batch: int
    spec: dict[str, Any]
    progress: dict[str, int | None]
    waiting: list[str]
    suspended: list[dict[str, str]]
    spend: dict[str, float] | None
    failure: str | None


class HistoryEntry(TypedDict):
    """The fields of a history entry that commands read. Other fields pass through."""

    time: float
    batch: int
    reason: str


def create_http_client(url: str, key: str | None = None) -> httpx.Client:
    return httpx.Client(**build_client_options(url, key), timeout=httpx.Timeout(600, connect=5))


def resolve_experiment_name(argument: str) -> str:
    """Return the name in the spec if `argument` is a spec's path, or else `argument` itself."""
    if Path(argument).suffix.lower() in (".yaml", ".yml", ".json") and Path(argument).is_file():
        from leafwise.experiment import PartialSpec

        return PartialSpec.load(argument).name
    return argument


def send_request(
    http: httpx.Client,
    method: str,
    path: str,
    content: bytes | None = None,
    accepted_status: int = 200,
) -> bytes:
    """Send a request and return the response body.

    Args:
        http: The client, with the server's base URL.
        method: The HTTP method.
        path: The path and query string.
        content: The request body, if any.
        accepted_status: A status code to accept in addition to 200.

    Raises:
        UnavailableError: The server is unreachable.
        BadInput: The status is 4xx. The error carries the server's message.
        LeafwiseError: The status is any other unaccepted code.
    """
    with _stream_response(http, method, path, content, accepted_status) as response:
        return response.read()


def fetch_statuses(http: httpx.Client) -> list[ExperimentStatus]:
    statuses: list[ExperimentStatus] = json.loads(send_request(http, "GET", "/v1/experiments"))
    return statuses


def fetch_status(http: httpx.Client, name: str) -> ExperimentStatus:
    return _request_status(http, "GET", build_experiment_path(name))


def fetch_history(http: httpx.Client, name: str) -> list[HistoryEntry]:
    path = f"{build_experiment_path(name)}/history"
    entries: list[HistoryEntry] = json.loads(send_request(http, "GET", path))
    return entries


def apply_experiment(http: httpx.Client, spec: PartialSpec) -> ExperimentStatus:
    """Create or edit an experiment. Only the fields that `spec` states are sent."""
    body = spec.model_dump_json(exclude_unset=True).encode()
    return _request_status(http, "PUT", build_experiment_path(spec.name), body)


def send_control(http: httpx.Client, name: str, action: str) -> ExperimentStatus:
    """Apply `action` (`close-batch`, `pause`, `resume` or `stop`) to the experiment `name`."""
    return _request_status(http, "POST", f"{build_experiment_path(name)}/{action}")


def send_rollback(http: httpx.Client, name: str, batch: int | None) -> ExperimentStatus:
    """Activate the policy of `batch`. None selects the preceding batch."""
    body = json.dumps({"batch": batch}).encode()
    return _request_status(http, "POST", f"{build_experiment_path(name)}/rollback", body)


def download_export(http: httpx.Client, name: str, file_format: str, output_path: Path) -> None:
    """Write the per-unit export of the experiment `name`, as `csv` or `parquet`."""
    path = f"{build_experiment_path(name)}/export?format={file_format}"
    with (
        write_atomically(output_path) as temporary_path,
        temporary_path.open("wb") as file,
        _stream_response(http, "GET", path) as response,
    ):
        file.writelines(response.iter_bytes())


def _request_status(
    http: httpx.Client, method: str, path: str, body: bytes | None = None
) -> ExperimentStatus:
    status: ExperimentStatus = json.loads(send_request(http, method, path, body))
    return status


@contextmanager
def _stream_response(
    http: httpx.Client,
    method: str,
    path: str,
    content: bytes | None = None,
    accepted_status: int = 200,
) -> Iterator[httpx.Response]:
    try:
        with http.stream(method, path, content=content) as response:
            if response.status_code in (200, accepted_status):
                yield response
                return
            response.read()
    except httpx.TransportError as error:
        raise UnavailableError(
            f"cannot reach {http.base_url}: {error}; is leafwise running at that URL?"
        ) from None
    message = str(parse_error_response(response))
    if response.status_code == 401:
        message += "; give the key as LEAFWISE_KEY"
    if response.is_client_error:
        raise BadInput(message)
    raise LeafwiseError(message)
