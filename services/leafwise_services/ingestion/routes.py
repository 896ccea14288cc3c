"""The HTTP routes and the background tasks of the ingestion service."""

from asyncio import to_thread
from base64 import b64decode
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

from msgspec.json import encode
from starlette.responses import Response

from leafwise.core import limits
from leafwise.core.errors import BadInput
from leafwise_services.contracts.ports import EventLog, PolicyStore
from leafwise_services.ingestion import segment
from leafwise_services.ingestion.forwarder import EventForwarder, TrackedRecord
from leafwise_services.ingestion.payloads import split_payload
from leafwise_services.ingestion.postback import PostbackParameters, parse_postback_event
from leafwise_services.ingestion.schemas import Event
from leafwise_services.ingestion.validation import check_any_allowed, collect_experiment_names
from leafwise_services.runtime.api_keys import Scope
from leafwise_services.runtime.clock import Clock
from leafwise_services.runtime.group_commit import GroupCommitter
from leafwise_services.runtime.periodic_task import PeriodicTask
from leafwise_services.runtime.policy_cache import PolicyCache
from leafwise_services.web.request_body import BodyParser, check_item_count, check_json_size
from leafwise_services.web.routing import AccessRule, BodyRoute, RequestContext, Service

if TYPE_CHECKING:
    from leafwise_services.ingestion.faust_consumer import TrackedTopicConsumer

_EVENTS_ACCESS = AccessRule(("track", "decide"), allows_cross_origin=True)
_SEGMENT_ACCESS = _EVENTS_ACCESS._replace(key_location="body")
_POSTBACK_ACCESS = _EVENTS_ACCESS._replace(key_location="query")

_LAG_POLL_SECONDS = 1.0
_TRANSPARENT_GIF = b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
_NO_STORE_HEADERS = {"cache-control": "no-store"}
_OBJECT_PARSER = BodyParser(dict[str, Any], ())


@dataclass(slots=True)
class EventRejection:
    index: int
    reason: str


@dataclass(slots=True)
class IngestionResponse:
    accepted: int
    rejected: list[EventRejection]


@dataclass(slots=True)
class SegmentResponse(IngestionResponse):
    ignored: int  # calls that are neither an event nor a link
    success: bool = True


class _IngestionHandlers:
    def __init__(
        self, forwarder: EventForwarder, policies: PolicyCache, store: PolicyStore, clock: Clock
    ) -> None:
        self._committer = GroupCommitter(forwarder.forward_events)
        self._policies = policies
        self._store = store
        self._clock = clock

    async def handle_events(self, request_context: RequestContext) -> bytes:
        check_json_size(request_context.body)
        items = split_payload(request_context.body, check_item_count)
        check_any_allowed(items, request_context.scopes)
        if unknown_names := collect_experiment_names(items) - self._policies.current.keys():
            await to_thread(self._policies.fetch_missing_policies, unknown_names)
        reasons = await self._submit_events(items, request_context.scopes)
        rejected = [EventRejection(index, reason) for index, reason in enumerate(reasons) if reason]
        return encode(IngestionResponse(len(reasons) - len(rejected), rejected))

    async def handle_segment_call(self, call_type: str, request_context: RequestContext) -> bytes:
        message = {"type": call_type} | _OBJECT_PARSER.parse(request_context.body)
        return await self._ingest_segment_messages([message], None, request_context.scopes)

    async def handle_segment_batch(self, request_context: RequestContext) -> bytes:
        body = _OBJECT_PARSER.parse(request_context.body)
        if not isinstance(messages := body.get("batch"), list):
            raise BadInput("batch: must be a list of calls")
        check_item_count(len(messages))
        return await self._ingest_segment_messages(
            messages, body.get("sentAt"), request_context.scopes
        )

    async def handle_postback(self, request_context: RequestContext) -> Response:
        is_form = b"urlencoded" in request_context.headers.get(b"content-type", b"")
        if request_context.body and not is_form:
            raise BadInput(
                "a postback takes parameters in its URL or a form; JSON goes to /v1/events"
            )
        event = parse_postback_event(request_context.query, request_context.body)
        check_any_allowed([event], request_context.scopes)
        [reason] = await self._submit_events([event], request_context.scopes)
        if reason:
            raise BadInput(reason)
        return Response(
            encode(IngestionResponse(1, [])), 200, _NO_STORE_HEADERS, "application/json"
        )

    async def handle_pixel(self, request_context: RequestContext) -> Response:
        await self.handle_postback(request_context)
        return Response(_TRANSPARENT_GIF, 200, _NO_STORE_HEADERS, "image/gif")

    async def _ingest_segment_messages(
        self, messages: list[Any], sent_at: object, scopes: frozenset[Scope]
    ) -> bytes:
        calls = segment.convert_messages(messages, sent_at, self._clock(), self._policies.current)
        # A page's `track` key gets a 200 for a refund, so that its library does not retry the call.
        if "track" not in scopes:
            check_any_allowed(list(calls.events.values()), scopes)
        if calls.ambiguous_conversions:
            await to_thread(
                segment.resolve_unit_ids,
                calls.ambiguous_conversions,
                self._policies.current,
                self._store,
            )
        reasons = await self._submit_events([*calls.events.values(), *calls.links], scopes)
        rejected = [
            EventRejection(index, reason)
            for index, reason in zip(calls.events, reasons, strict=False)
            if reason
        ]
        accepted_count = len(messages) - calls.ignored_count - len(rejected)
        return encode(SegmentResponse(accepted_count, rejected, calls.ignored_count))

    def _submit_events(
        self, items: list[object], scopes: frozenset[Scope]
    ) -> Awaitable[list[str | None]]:
        return self._committer.submit(list(zip(items, repeat(scopes))))


def create_ingestion_service(
    log: EventLog,
    store: PolicyStore,
    clock: Clock,
    create_consumer: Callable[[Callable[[list[TrackedRecord]], None]], TrackedTopicConsumer]
    | None = None,
) -> Service:
    """Create the ingestion service.

    Args:
        log: Receives the events.
        store: Holds the policies, the sticky assignments and the alias sets.
        clock: Returns the current Unix time.
        create_consumer: Creates the tracked topic's consumer from a function that forwards its
            records. None if there is no Kafka.
    """
    policies = PolicyCache(store, log)
    forwarder = EventForwarder(log, store, policies, clock)
    workers: list[PeriodicTask | TrackedTopicConsumer] = []
    if create_consumer:
        lag_poller = PeriodicTask(
            "measuring lag", forwarder.measure_consumer_lag, _LAG_POLL_SECONDS
        )
        workers = [lag_poller, create_consumer(forwarder.forward_records)]

    def get_health_issues() -> list[str]:
        worker_issues = [issue for worker in workers for issue in worker.get_health_issues()]
        return policies.get_health_issues() + worker_issues

    routes = _create_routes(_IngestionHandlers(forwarder, policies, store, clock))
    background_tasks = [*policies.pollers, *workers]
    return Service(
        "ingestion", get_health_issues, forwarder.collect_metrics, background_tasks, routes
    )


def _create_routes(handlers: _IngestionHandlers) -> list[BodyRoute]:
    postback_route = BodyRoute(
        "GET",
        "/v1/postback",
        "Track a conversion, an alias or a refund from query or form parameters",
        handlers.handle_postback,
        None,
        IngestionResponse,
        query_model=PostbackParameters,
        access_rule=_POSTBACK_ACCESS,
    )
    return [
        BodyRoute(
            "POST",
            "/v1/events",
            "Track one event, an array of them, or JSON Lines",
            handlers.handle_events,
            Event | list[Event],
            IngestionResponse,
            limits.MAX_BULK_BODY_BYTES,
            access_rule=_EVENTS_ACCESS,
        ),
        *(
            BodyRoute(
                "POST",
                f"/v1/{call_type}",
                f"Segment's {call_type} call",
                partial(handlers.handle_segment_call, call_type),
                request_model,
                SegmentResponse,
                access_rule=_SEGMENT_ACCESS,
            )
            for call_type, request_model in segment.MODEL_BY_CALL_TYPE.items()
        ),
        BodyRoute(
            "POST",
            "/v1/batch",
            "Segment's batch call",
            handlers.handle_segment_batch,
            segment.SegmentBatchCall,
            SegmentResponse,
            limits.MAX_BULK_BODY_BYTES,
            access_rule=_SEGMENT_ACCESS,
        ),
        BodyRoute(
            "GET",
            "/v1/pixel.gif",
            "Track a conversion, an alias or a refund from a URL, and return an image",
            handlers.handle_pixel,
            None,
            None,
            query_model=PostbackParameters,
            access_rule=_POSTBACK_ACCESS,
        ),
        postback_route,
        replace(postback_route, method="POST"),
    ]
