"""The queue of fallback events, which fills exactly when the service is slow or unavailable."""

import atexit
import logging
import time
from threading import Thread
from weakref import WeakSet

from leafwise.client.event_queue import EventQueue

_log = logging.getLogger("leafwise")

_MAX_FLUSH_SECONDS = 0.5

_open_queues: WeakSet[FallbackQueue] = WeakSet()


class FallbackQueue(EventQueue):
    """A best-effort queue, which delays a flush or process exit by at most `_MAX_FLUSH_SECONDS`.

    It has its own capacity and thread, so it neither displaces nor delays the caller's events.
    """

    _capacity = 10_000

    def flush(self, timeout: float) -> bool:
        return super().flush(min(timeout, _MAX_FLUSH_SECONDS))

    def close(self) -> None:
        """Stop sending. A request that is in flight still completes."""
        _open_queues.discard(self)
        super().close()

    def record_loss(self, event_count: int, cause: str) -> None:
        super().record_loss(event_count, f"fallback events: {cause}")

    def _start_sender(self) -> None:
        _open_queues.add(self)
        atexit.unregister(_flush_open_queues)
        atexit.register(_flush_open_queues)  # not at import: a forked worker clears the exit hooks
        Thread(target=self._run_sender, name="leafwise fallbacks", daemon=True).start()

    def _can_send(self) -> bool:
        return not self._is_closed and super()._can_send()

    def _log_unsent_events(self) -> None:
        _log.warning(
            "%d fallback events were never acknowledged, so their decisions may count as shown",
            len(self._queue),
        )


def _flush_open_queues() -> None:
    end_time = time.monotonic() + _MAX_FLUSH_SECONDS
    for queue in list(_open_queues):
        queue.flush(end_time - time.monotonic())
