"""The queue of events, and the thread that sends them in batches."""

import logging
import os
import time
from collections import deque
from collections.abc import Collection, Mapping
from itertools import islice
from threading import Condition, Thread, main_thread
from typing import Any

import httpx

from leafwise.client.protocol import parse_error_response, parse_json_object, to_json
from leafwise.client.transport import DeadlineTransport
from leafwise.core import limits
from leafwise.core.backoff import add_jitter, iter_backoff_delays
from leafwise.core.errors import BadInput, LeafwiseError, UnavailableError

_log = logging.getLogger("leafwise")

_MAX_BATCH_SIZE = 2_000
_MAX_EVENT_BYTES = limits.MAX_BULK_BODY_BYTES // _MAX_BATCH_SIZE - 1
_LINGER_SECONDS = 0.05  # the wait for more events before a partial batch is sent
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 2.0
_MAX_URGENT_BACKOFF_SECONDS = 0.25  # during a flush or process exit
_MAX_IDLE_POLLS = 200
_SEND_TIMEOUT_SECONDS = 5.0
FLUSH_TIMEOUT_SECONDS = 10.0  # also how long an exiting process waits for an acknowledgement


class EventQueue:
    """A bounded queue that retains each event until the service accepts or rejects it."""

    _capacity = 100_000
    _is_sending: bool
    _is_closed: bool

    def __init__(self, client_options: dict[str, Any]) -> None:
        self.lost_count = 0  # events that were rejected, or dropped by a full queue
        self._client_options = client_options
        self._reset_state()

    def put(self, event: Mapping[str, object], linked_ids: Collection[str] = ()) -> None:
        """Queue `event` without its None fields, and start the sender thread if necessary.

        An event that has `linked_ids` is an alias, and is sent without waiting for a fuller batch.
        """
        line = to_json({name: value for name, value in event.items() if value is not None})
        if len(line) > _MAX_EVENT_BYTES:
            raise BadInput(
                f"the event's {len(line)} bytes exceed the limit of {_MAX_EVENT_BYTES}; "
                f"an id or a goal may have at most {limits.MAX_ID_BYTES} bytes"
            )
        if self._process_id != os.getpid():  # a fork has no thread, and its parent sends the queue
            self._reset_state()
        with self._condition:
            self._extend_exit_deadline()  # a program may continue after its main thread ends
            if len(self._queue) >= self._capacity:
                self.record_loss(1, f"the queue is full, with {self._capacity} events")
                return
            self._queue.append(line)
            if linked_ids:
                if not self._link_sequences:  # otherwise the sender is busy, or is backing off
                    self._condition.notify_all()
                self._link_sequences |= dict.fromkeys(linked_ids, self._get_last_sequence())
            if not self._is_sending:
                self._start_sender()
                self._is_sending = True

    def flush(self, timeout: float) -> bool:
        """Return whether every event queued so far was acknowledged within `timeout` seconds."""
        if self._process_id != os.getpid():
            return True
        with self._condition:
            return self._wait_for_sequence(self._get_last_sequence(), timeout)

    def has_pending_link(self, unit_id: str) -> bool:
        return unit_id in self._link_sequences and self._process_id == os.getpid()

    def flush_link(self, unit_id: str, timeout: float) -> None:
        """Wait up to `timeout` seconds for the aliases of `unit_id`. Later calls do not wait."""
        with self._condition:
            if not self._wait_for_sequence(self._link_sequences.get(unit_id, 0), timeout):
                self._link_sequences.pop(unit_id, None)

    def close(self) -> None:
        """Let the sender thread end, and close its connection, once the queue is empty."""
        if self._process_id == os.getpid():
            with self._condition:
                self._is_closed = True
                self._condition.notify_all()

    def _reset_state(self) -> None:
        self._condition = Condition()
        self._queue: deque[bytes] = deque()
        self._acknowledged_count = self._flusher_count = 0
        self._link_sequences: dict[str, int] = {}  # of each id's last unacknowledged alias
        self._is_sending = self._is_closed = False
        self._batch_size = _MAX_BATCH_SIZE
        self._extend_exit_deadline()
        self._process_id = os.getpid()

    def _get_last_sequence(self) -> int:
        """Return the sequence number of the last queued event. The first event has number 1."""
        return self._acknowledged_count + len(self._queue)

    def _wait_for_sequence(self, sequence: int, timeout: float) -> bool:
        """Wait until the event `sequence` is acknowledged. The caller holds `_condition`."""
        self._flusher_count += 1
        self._condition.notify_all()
        try:
            return self._condition.wait_for(lambda: self._acknowledged_count >= sequence, timeout)
        finally:
            self._flusher_count -= 1

    def _extend_exit_deadline(self) -> None:
        self._exit_deadline = time.monotonic() + FLUSH_TIMEOUT_SECONDS

    def _check_exiting(self) -> bool:
        """Return whether the main thread has ended, and extend the exit deadline if it has not."""
        if not main_thread().is_alive():
            return True
        self._extend_exit_deadline()
        return False

    def _start_sender(self) -> None:
        # Not a daemon, so that an exiting process, or a multiprocessing worker, joins it.
        Thread(target=self._run_sender, name="leafwise events", daemon=False).start()

    def _run_sender(self) -> None:
        transport = DeadlineTransport(self._client_options["base_url"])
        with httpx.Client(**self._client_options, transport=transport) as http:
            backoff_delays, retry_delay = None, None
            while batch := self._wait_for_batch(retry_delay):
                if not self._send_batch(http, batch):
                    if backoff_delays is None:
                        backoff_delays = iter_backoff_delays(
                            _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS
                        )
                    retry_delay = next(backoff_delays)
                    continue
                backoff_delays, retry_delay = None, None
                with self._condition:
                    for _ in batch:
                        self._queue.popleft()
                    self._acknowledged_count += len(batch)
                    self._link_sequences = {
                        unit_id: sequence
                        for unit_id, sequence in self._link_sequences.items()
                        if sequence > self._acknowledged_count
                    }
                    self._extend_exit_deadline()
                    self._condition.notify_all()

    def _wait_for_batch(self, retry_delay: float | None) -> list[bytes]:
        """Return the next batch, or [] if the sender is idle or the exit deadline has passed.

        Args:
            retry_delay: The backoff in seconds, or None if the last send did not fail.
        """
        with self._condition:
            for _ in range(_MAX_IDLE_POLLS):
                is_exiting = self._check_exiting()
                is_urgent = is_exiting or self._flusher_count > 0
                if retry_delay is not None:
                    if is_urgent:
                        retry_delay = min(retry_delay, add_jitter(_MAX_URGENT_BACKOFF_SECONDS))
                    self._condition.wait(retry_delay)
                elif len(self._queue) < (
                    1 if is_urgent or self._link_sequences else self._batch_size
                ):
                    self._condition.wait(_LINGER_SECONDS)
                is_exiting = self._check_exiting()
                if self._queue and self._can_send():
                    return list(islice(self._queue, self._batch_size))
                if is_exiting or self._is_closed:
                    break
            if self._queue:
                self._log_unsent_events()
            self._is_sending = False
            return []

    def _can_send(self) -> bool:
        return time.monotonic() < self._exit_deadline

    def _log_unsent_events(self) -> None:
        _log.error(
            "%d events were never sent: the service acknowledged nothing for "
            "%g seconds at process exit",
            len(self._queue),
            FLUSH_TIMEOUT_SECONDS,
        )

    def _send_batch(self, http: httpx.Client, batch: list[bytes]) -> bool:
        """Post `batch`, and return False if it must be retried."""
        timeout = min(_SEND_TIMEOUT_SECONDS, self._exit_deadline - time.monotonic())
        try:
            response = http.post("/v1/events", content=b"\n".join(batch), timeout=timeout)
            if not response.is_success:
                raise parse_error_response(response)
            if rejected := parse_json_object(response)["rejected"]:
                self.record_loss(len(rejected), rejected[0]["reason"])
        except httpx.TimeoutException:  # on a slow link, a full batch might never fit the timeout
            self._batch_size = max(len(batch) // 2, 1)
            return False
        except UnavailableError, httpx.HTTPError, LookupError, TypeError:
            return False
        except LeafwiseError as error:
            self.record_loss(len(batch), str(error))
        self._batch_size = min(2 * self._batch_size, _MAX_BATCH_SIZE)
        return True

    def record_loss(self, event_count: int, cause: str) -> None:
        """Add `event_count` to `lost_count`, and log `cause`."""
        # Single losses are logged only when the total is a power of two, to limit the log's size.
        if event_count > 1 or self.lost_count.bit_count() <= 1:
            _log.error("%d events were not counted: %s", event_count, cause)
        self.lost_count += event_count
