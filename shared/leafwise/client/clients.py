"""The synchronous and asynchronous clients, which request decisions and send events."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from functools import cache, partial
from typing import Self

import httpx

from leafwise.client.decision import ClientDecision, DecisionRequest
from leafwise.client.event_queue import FLUSH_TIMEOUT_SECONDS
from leafwise.client.protocol import build_client_options
from leafwise.client.resolver import run_in_daemon_thread
from leafwise.client.tracker import EventTracker
from leafwise.client.transport import AsyncDeadlineTransport, DeadlineTransport
from leafwise.core.errors import BadInput, UnavailableError


class _BaseClient[HttpClient](ABC):
    """The options, the HTTP client and the event tracker that both clients have."""

    def __init__(self, url: str, api_key: str | None = None, *, deadline: float = 1.0) -> None:
        if not deadline > 0:
            raise BadInput(f"deadline: must be a number of seconds above 0, not {deadline}")
        self._deadline = deadline
        self._client_options = build_client_options(url, api_key)
        self._tracker = EventTracker(self._client_options)
        self._get_http_client = cache(lambda process_id: self._create_http_client(url))
        self._get_http_client(os.getpid())

    @abstractmethod
    def _create_http_client(self, url: str) -> HttpClient: ...

    @property
    def _http(self) -> HttpClient:
        """This process's HTTP client. A forked process must not read its parent's sockets."""
        return self._get_http_client(os.getpid())

    @property
    def lost_events(self) -> int:
        """The number of events rejected, or dropped by a full queue. The causes are logged."""
        return self._tracker.events.lost_count

    def _accept_response(
        self, request: DecisionRequest, response: httpx.Response, *, defer: bool
    ) -> ClientDecision:
        decision = request.parse_response(response)
        if not defer:
            self._tracker.retract_fallback(decision)
        return decision

    def _fall_back(self, request: DecisionRequest, offer: str | None) -> ClientDecision:
        decision = request.build_fallback(offer)
        if request.may_be_logged:
            self._tracker.queue_fallback(decision)
        return decision

    def _flush_link(self, request: DecisionRequest) -> None:
        """Let a queued alias of the unit arrive first, so that the unit keeps its offer."""
        self._tracker.events.flush_link(request.unit_id, request.remaining_seconds / 2)


class Client(_BaseClient[httpx.Client]):
    """A client that requests decisions, and sends events from a background thread.

    Create one instance and share it between threads. It also works in a forked process. As a
    context manager, it calls `close` on exit.

    Args:
        url: The base URL of the services, such as `http://127.0.0.1:8000`.
        api_key: A key with the `decide` and `track` scopes, if the services require one.
        deadline: The total time limit of one `decide` call, in seconds, including retries.

    Raises:
        BadInput: `url` or `api_key` is malformed, or `deadline` is not positive.
    """

    def _create_http_client(self, url: str) -> httpx.Client:
        return httpx.Client(**self._client_options, transport=DeadlineTransport(url))

    def decide(
        self,
        experiment: str,
        context: Mapping[str, object] | None = None,
        unit_id: object = None,
        *,
        fallback: str | None = None,
        defer: bool = False,
        exclude: Collection[str] | None = None,
        request_id: object = None,
    ) -> ClientDecision:
        """Request an offer for one unit, with up to three attempts within the deadline.

        Args:
            experiment: The experiment's name.
            context: The unit's covariate values, by covariate name.
            unit_id: The unit's id, which keys its sticky assignment. Defaults to the request id.
            fallback: The offer to return if no valid response arrives within the deadline.
            defer: If true, the decision counts as an impression only once `impression`
                confirms it.
            exclude: The names of offers that this request must not receive.
            request_id: The idempotency key: the service counts requests that share it once.
                Defaults to a random id.

        Returns:
            The service's decision or, if the service is unavailable, a decision whose `offer` is
            the `fallback` argument and whose `fallback` field is true. If the service may have
            logged a decision, the client then reports that it was not shown.

        Raises:
            BadInput: An id is invalid, or `context` cannot be serialized as JSON.
            LeafwiseError: The service rejected the request, for example for an unknown experiment.
        """
        request = DecisionRequest(
            experiment,
            context=context,
            unit_id=unit_id,
            request_id=request_id,
            exclude=exclude,
            defer=defer,
            deadline=self._deadline,
        )
        if self._tracker.events.has_pending_link(request.unit_id):
            self._flush_link(request)
        for delay in request.iterate_delays():
            if delay:
                time.sleep(delay)
            try:
                response = self._http.post(
                    request.path, content=request.body, timeout=request.remaining_seconds
                )
                return self._accept_response(request, response, defer=defer)
            except (httpx.HTTPError, UnavailableError) as error:
                request.record_failure(error)
        return self._fall_back(request, fallback)

    def convert(
        self,
        unit_id: object,
        goal: str,
        value: float | None = None,
        *,
        id: object = None,
        time: datetime | float | None = None,
    ) -> None:
        """Queue a conversion event, and return without waiting for the service.

        An event that has an invalid id, or that the service rejects, is logged and counted in
        `lost_events`.

        Args:
            unit_id: The id of the unit that converted.
            goal: The goal's name. The conversion counts in every experiment with this goal.
            value: The revenue from the conversion, if known.
            id: The idempotency key: pass one if you might report the conversion twice. Defaults
                to a random id.
            time: When the unit converted, as a datetime or in Unix seconds. Defaults to the
                current time.

        Raises:
            BadInput: The event is too large, or cannot be serialized as JSON.
        """
        self._tracker.queue_conversion(unit_id, goal, value, id, time)

    def refund(
        self,
        unit_id: object,
        goal: str | None,
        conversion_id: object,
        value: float | None = None,
        *,
        id: object = None,
    ) -> None:
        """Queue a refund event. Invalid input is handled as in `convert`.

        Args:
            unit_id: The id of the unit that converted.
            goal: The conversion's goal, or None for every goal.
            conversion_id: The `id` that was passed to `convert`.
            value: The refunded amount, above 0. Defaults to the whole order.
            id: The idempotency key: pass one if you might report a partial refund twice. Defaults
                to a random id.
        """
        self._tracker.queue_refund(unit_id, goal, conversion_id, value, id)

    def alias(self, unit_id: object, previous_id: object) -> None:
        """Queue an alias event, which makes two ids one unit. See `convert` for invalid input.

        The next `decide` for either id waits for the event, for up to half of its deadline.

        Args:
            unit_id: The unit's new id, such as its user id after a login.
            previous_id: The id that it had before, such as an anonymous one.
        """
        self._tracker.queue_alias(unit_id, previous_id)

    def impression(self, decision: ClientDecision, cost: float | None = None) -> None:
        """Queue an impression event, which confirms a deferred decision or reports an actual cost.

        Args:
            decision: A result of `decide`. A fallback, or a decision with no offer, is ignored.
            cost: The impression's observed cost. If None, the offer's cost in the spec applies.
        """
        self._tracker.queue_impression(decision, cost)

    def flush(self, timeout: float = FLUSH_TIMEOUT_SECONDS) -> bool:
        """Wait until the service has accepted or rejected every event queued so far.

        Args:
            timeout: The maximum time to wait, in seconds.

        Returns:
            False if `timeout` expired first. The remaining events stay queued.
        """
        return self._tracker.flush(timeout)

    def close(self) -> None:
        """Flush the queued events for at most 10 seconds, then close the connections."""
        self._tracker.close()
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient[httpx.AsyncClient]):
    """The asyncio version of `Client`, with the same arguments. Every method is a coroutine."""

    def _create_http_client(self, url: str) -> httpx.AsyncClient:
        return httpx.AsyncClient(**self._client_options, transport=AsyncDeadlineTransport(url))

    async def decide(
        self,
        experiment: str,
        context: Mapping[str, object] | None = None,
        unit_id: object = None,
        *,
        fallback: str | None = None,
        defer: bool = False,
        exclude: Collection[str] | None = None,
        request_id: object = None,
    ) -> ClientDecision:
        """Request an offer for one unit. See `Client.decide`."""
        request = DecisionRequest(
            experiment,
            context=context,
            unit_id=unit_id,
            request_id=request_id,
            exclude=exclude,
            defer=defer,
            deadline=self._deadline,
        )
        if self._tracker.events.has_pending_link(request.unit_id):
            await _run_blocking(partial(self._flush_link, request))
        for delay in request.iterate_delays():
            if delay:
                await asyncio.sleep(delay)
            try:
                response = await self._http.post(
                    request.path, content=request.body, timeout=request.remaining_seconds
                )
                return self._accept_response(request, response, defer=defer)
            except (httpx.HTTPError, UnavailableError) as error:
                request.record_failure(error)
        return self._fall_back(request, fallback)

    async def convert(
        self,
        unit_id: object,
        goal: str,
        value: float | None = None,
        *,
        id: object = None,
        time: datetime | float | None = None,
    ) -> None:
        """Queue a conversion event. See `Client.convert`."""
        self._tracker.queue_conversion(unit_id, goal, value, id, time)

    async def refund(
        self,
        unit_id: object,
        goal: str | None,
        conversion_id: object,
        value: float | None = None,
        *,
        id: object = None,
    ) -> None:
        """Queue a refund event. See `Client.refund`."""
        self._tracker.queue_refund(unit_id, goal, conversion_id, value, id)

    async def alias(self, unit_id: object, previous_id: object) -> None:
        """Queue an alias event. See `Client.alias`."""
        self._tracker.queue_alias(unit_id, previous_id)

    async def impression(self, decision: ClientDecision, cost: float | None = None) -> None:
        """Queue an impression event. See `Client.impression`."""
        self._tracker.queue_impression(decision, cost)

    async def flush(self, timeout: float = FLUSH_TIMEOUT_SECONDS) -> bool:
        """Wait for the queued events to be acknowledged. See `Client.flush`."""
        return await _run_blocking(partial(self._tracker.flush, timeout))

    async def close(self) -> None:
        """Flush the queued events for at most 10 seconds, then close the connections."""
        await _run_blocking(self._tracker.close)
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _run_blocking[Result](function: Callable[[], Result]) -> Result:
    # In the loop's executor, time spent behind other work would not count towards a timeout.
    return await asyncio.wrap_future(run_in_daemon_thread(function, "leafwise flush"))
