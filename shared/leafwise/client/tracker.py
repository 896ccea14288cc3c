"""Building the events that both clients send, and queueing them."""

import time
from collections import OrderedDict
from datetime import datetime
from typing import Any

from leafwise.client import event_queue
from leafwise.client.decision import ClientDecision
from leafwise.client.fallback_queue import FallbackQueue
from leafwise.client.protocol import validate_or_create_id
from leafwise.core.errors import BadInput
from leafwise.core.identifiers import validate_id_field

_MAX_REMEMBERED_FALLBACKS = 10_000


class EventTracker:
    """Queues events without blocking. An invalid id counts as a lost event, and does not raise."""

    def __init__(self, client_options: dict[str, Any]) -> None:
        self.events = event_queue.EventQueue(client_options)
        self._fallbacks = FallbackQueue(client_options)
        self._fallback_keys: OrderedDict[tuple[str, str, str], bool] = OrderedDict()

    def queue_conversion(
        self,
        unit_id: object,
        goal: str,
        value: float | None,
        event_id: object,
        event_time: datetime | float | None,
    ) -> None:
        if event_time is None:
            event_time = time.time()
        elif isinstance(event_time, datetime):
            event_time = event_time.timestamp()
        event = {"type": "conversion", "goal": goal, "value": value, "time": event_time}
        if ids := self._validate_ids(unit_id=unit_id, id=event_id):
            self.events.put(event | ids)

    def queue_refund(
        self,
        unit_id: object,
        goal: str | None,
        conversion_id: object,
        value: float | None,
        event_id: object,
    ) -> None:
        if ids := self._validate_ids(unit_id=unit_id, conversion_id=conversion_id, id=event_id):
            self.events.put({"type": "refund", "goal": goal, "value": value, **ids})

    def queue_alias(self, unit_id: object, previous_id: object) -> None:
        if ids := self._validate_ids(unit_id=unit_id, previous_id=previous_id):
            self.events.put({"type": "alias", "time": time.time(), **ids}, linked_ids=ids.values())

    def queue_impression(self, decision: ClientDecision, cost: float | None) -> None:
        if decision.offer is None or decision.fallback:
            return
        event = {"type": "impression", "experiment": decision.experiment, "cost": cost}
        if ids := self._validate_ids(unit_id=decision.unit_id, id=decision.request_id):
            self.events.put({**event, "time": time.time(), **ids})

    def queue_fallback(self, decision: ClientDecision) -> None:
        """Report that the caller got the fallback `decision` in place of the service's."""
        key = experiment, unit_id, request_id = _get_request_key(decision)
        self._fallbacks.put(
            {"type": "fallback", "experiment": experiment, "unit_id": unit_id, "id": request_id}
        )
        self._fallback_keys[key] = True
        if len(self._fallback_keys) > _MAX_REMEMBERED_FALLBACKS:
            self._fallback_keys.popitem(last=False)

    def retract_fallback(self, decision: ClientDecision) -> None:
        """Confirm that `decision` is shown, if an earlier call with its request id fell back."""
        if self._fallback_keys and self._fallback_keys.pop(_get_request_key(decision), False):
            self.queue_impression(decision, None)

    def flush(self, timeout: float) -> bool:
        """Return whether the events, other than fallbacks, were acknowledged within `timeout`."""
        end_time = time.monotonic() + timeout
        self._fallbacks.flush(timeout)
        return self.events.flush(end_time - time.monotonic())

    def close(self) -> None:
        self.flush(event_queue.FLUSH_TIMEOUT_SECONDS)
        self._fallbacks.close()
        self.events.close()

    def _validate_ids(self, **ids: object) -> dict[str, str] | None:
        """Return the normalized `ids`, in which `id` has a random default, or record a loss."""
        try:
            return {
                name: (validate_or_create_id if name == "id" else validate_id_field)(name, value)
                for name, value in ids.items()
            }
        except BadInput as error:
            self.events.record_loss(1, str(error))
            return None


def _get_request_key(decision: ClientDecision) -> tuple[str, str, str]:
    return decision.experiment, decision.unit_id, decision.request_id
