"""One decision request, from its first attempt to its response or its fallback."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import chain, islice
from typing import Any

import httpx

from leafwise.client.protocol import (
    build_experiment_path,
    parse_error_response,
    parse_json_object,
    to_json,
    validate_or_create_id,
)
from leafwise.core.backoff import iter_backoff_delays
from leafwise.core.errors import UnavailableError
from leafwise.core.identifiers import validate_id_field

_log = logging.getLogger("leafwise")

_MAX_RETRY_COUNT = 2
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.01, 0.05
_MIN_ATTEMPT_SECONDS = 0.001
_ERRORS_BEFORE_SENDING = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


@dataclass(frozen=True)
class ClientDecision:
    """The service's decision or, if `fallback` is true, the caller's fallback offer.

    Attributes:
        experiment: The experiment's name.
        request_id: The request's idempotency key.
        unit_id: The unit's id, to pass to `convert`.
        offer: The name of the offer to serve, or None to serve nothing.
        fallback: Whether no valid response arrived. If so, the fields below have their defaults.
        payload: The offer's payload from the spec.
        probability: The probability with which `offer` was assigned (its propensity).
        randomized: Whether the unit is in the uniform exploration sample.
        batch: The batch whose policy made the assignment.
        segment: The index of the unit's segment in that policy.
        expected_rate: The posterior mean rate of `offer` per impression; None until it has data.
        expected_value: `expected_rate` times the offer's value, before cost.
    """

    experiment: str
    request_id: str
    unit_id: str
    offer: str | None
    fallback: bool = False
    payload: Any = None
    probability: float | None = None
    randomized: bool = False
    batch: int | None = None
    segment: int | None = None
    expected_rate: float | None = None
    expected_value: float | None = None


_RESPONSE_FIELDS = {field.name for field in fields(ClientDecision)} - {"fallback"}


class DecisionRequest:
    """The state of one `decide` call. All attempts share their ids, so the service counts one."""

    def __init__(
        self,
        experiment: str,
        context: Mapping[str, object] | None,
        unit_id: object,
        request_id: object,
        exclude: Collection[str] | None,
        defer: bool,
        deadline: float,
    ) -> None:
        self._end_time = time.monotonic() + deadline
        self._failure_cause = f"deadline={deadline} passed before the first attempt"
        request_id = validate_or_create_id("request_id", request_id)
        unit_id = request_id if unit_id is None else validate_id_field("unit_id", unit_id)
        self.unit_id = unit_id
        self.may_be_logged = False  # whether a failed attempt can have reached the service
        ids = {"request_id": request_id, "unit_id": unit_id}
        self._request_fields: dict[str, Any] = {"experiment": experiment, **ids}
        excluded_offers = [exclude] if isinstance(exclude, str) else list(exclude or ())
        self.path = f"{build_experiment_path(experiment)}/decide"
        self.body = to_json(
            {"context": dict(context or {}), "exclude": excluded_offers, "defer": defer} | ids
        )

    @property
    def remaining_seconds(self) -> float:
        return self._end_time - time.monotonic()

    def iterate_delays(self) -> Iterator[float]:
        """Yield the delay before each attempt that can start before the deadline."""
        retry_delays = iter_backoff_delays(
            _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS, multiplier=5
        )
        for delay in chain([0.0], islice(retry_delays, _MAX_RETRY_COUNT)):
            if delay + _MIN_ATTEMPT_SECONDS < self.remaining_seconds:
                yield delay

    def parse_response(self, response: httpx.Response) -> ClientDecision:
        """Return the decision, or raise an error: `UnavailableError` if a retry may succeed."""
        if not response.is_success:
            raise parse_error_response(response)
        document = parse_json_object(response)
        if "offer" not in document or not isinstance(document["offer"], str | None):
            raise UnavailableError(f"the response from {response.url} is not a leafwise decision")
        decision = {name: value for name, value in document.items() if name in _RESPONSE_FIELDS}
        return ClientDecision(**self._request_fields | decision)

    def record_failure(self, error: Exception) -> None:
        self._failure_cause = str(error) or type(error).__name__
        self.may_be_logged |= not isinstance(error, _ERRORS_BEFORE_SENDING)

    def build_fallback(self, offer: str | None) -> ClientDecision:
        """Log the last failure, and return `offer` as a fallback decision."""
        experiment = self._request_fields["experiment"]
        _log.warning(
            "using the fallback offer for experiment %s: %s", experiment, self._failure_cause
        )
        return ClientDecision(**self._request_fields, offer=offer, fallback=True)
