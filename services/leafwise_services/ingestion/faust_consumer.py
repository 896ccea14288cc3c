"""The Faust agent that forwards the tracked topic.

Faust commits an event even if its agent raised. This agent therefore acknowledges each event
explicitly, after the event is in the log, and retries instead of raising.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any, cast

import faust
from aiokafka.errors import GroupAuthorizationFailedError

from leafwise.core.backoff import add_jitter
from leafwise.core.errors import UnavailableError
from leafwise_services.backends.kafka.admin import GroupAccessDeniedError
from leafwise_services.backends.kafka.client_config import ClientConfig
from leafwise_services.contracts.event_records import TRACKED_TOPIC
from leafwise_services.contracts.ports import EventLog
from leafwise_services.ingestion.faust_driver import ReadCommittedConsumer
from leafwise_services.ingestion.forwarder import TrackedRecord
from leafwise_services.runtime.periodic_task import FailureTracker
from leafwise_services.runtime.settings import Settings

_RECORDS_PER_BATCH = 500
_BATCH_TIMEOUT_SECONDS = 0.05
_RETRY_SECONDS = 0.5
_STOP_TIMEOUT_SECONDS = 10.0


class TrackedTopicConsumer:
    """Runs a Faust app in a dedicated thread, and restarts the app whenever it stops."""

    def __init__(
        self,
        settings: Settings,
        log: EventLog,
        forward_records: Callable[[list[TrackedRecord]], None],
    ) -> None:
        self._settings = settings
        self._log = log
        self._forward_records = forward_records
        self._failure_tracker = FailureTracker("forwarding the tracked topic")
        self._stop_event = Event()
        self._thread = Thread(target=self._supervise_app, name="faust", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join(_STOP_TIMEOUT_SECONDS)  # uncommitted records are redelivered

    def get_health_issues(self) -> list[str]:
        return self._failure_tracker.get_health_issues()

    def _supervise_app(self) -> None:
        while not self._stop_event.is_set():
            with (
                self._failure_tracker.record_failures(),
                TemporaryDirectory(prefix="leafwise-") as data_directory,
            ):
                self._log.get_identity()  # creates the topic before Faust can, with other settings
                # Logs events that have expired unforwarded, before a commit moves past them.
                with suppress(UnavailableError):
                    self._log.check_health()
                asyncio.run(self._run_app(data_directory))
            self._stop_event.wait(add_jitter(_RETRY_SECONDS))

    async def _run_app(self, data_directory: str) -> None:
        app = self._create_app(data_directory)
        startup = asyncio.create_task(app.start())  # blocks until the consumer joins its group
        try:
            while not (self._stop_event.is_set() or app.should_stop or app.crashed):
                await asyncio.sleep(0.1)
                if startup.done():
                    startup.result()
                self._raise_coordinator_error(cast(ReadCommittedConsumer, app.consumer))
            if app.crash_reason:
                raise RuntimeError(f"Faust stopped: {app.crash_reason!r}")
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(app.stop(), _STOP_TIMEOUT_SECONDS)
            startup.cancel()

    def _raise_coordinator_error(self, consumer: ReadCommittedConsumer) -> None:
        error = consumer.get_coordinator_error()
        if isinstance(error, GroupAuthorizationFailedError):
            raise GroupAccessDeniedError(self._settings.ingestion_group)
        if error is not None:
            raise UnavailableError(f"cannot use the consumer group: {error}")

    async def _clear_failure(self, *_: object, **__: object) -> None:
        self._failure_tracker.clear_failure()

    def _create_app(self, data_directory: str) -> faust.App:
        settings = self._settings
        app = faust.App(
            settings.ingestion_group,
            loop=asyncio.get_running_loop(),
            broker=[f"kafka://{address}" for address in settings.kafka],
            broker_credentials=ClientConfig.from_settings(settings).to_faust_credentials(),
            broker_commit_interval=0.25,  # a fit waits for the commit
            broker_session_timeout=10,
            broker_heartbeat_interval=1,
            broker_request_timeout=15,
            broker_rebalance_timeout=15,
            consumer_auto_offset_reset="earliest",
            stream_buffer_maxsize=2 * _RECORDS_PER_BATCH,
            stream_recovery_delay=0,
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
            datadir=data_directory,
        )
        app.transport.Consumer = ReadCommittedConsumer  # type: ignore[misc]
        topic = app.topic(
            settings.get_topic_name(TRACKED_TOPIC), key_serializer="raw", value_serializer="raw"
        )
        app.agent(topic, name="forward")(self._consume_stream)
        app.on_partitions_assigned.connect(self._clear_failure)  # the consumer has joined its group
        app.finalize()
        return app

    async def _consume_stream(self, stream: Any) -> None:
        async for events in stream.noack_take(_RECORDS_PER_BATCH, within=_BATCH_TIMEOUT_SECONDS):
            records = [_to_tracked_record(event.message) for event in events]
            while not await asyncio.to_thread(self._try_forward_records, records):
                await asyncio.sleep(add_jitter(_RETRY_SECONDS))
            for event in events:
                event.ack()

    def _try_forward_records(self, records: list[TrackedRecord]) -> bool:
        with self._failure_tracker.record_failures():
            self._forward_records(records)
            return True
        return False


def _to_tracked_record(message: Any) -> TrackedRecord:
    # Event ids are derived from `location`, so it must be equal in every delivery of the record.
    location = f"partition {message.partition}, offset {message.offset}"
    arrival_time = message.timestamp if message.timestamp > 0 else time.time()
    return TrackedRecord(message.value or b"", arrival_time, location)
