"""A driver that runs one experiment over the HTTP API, as an ad server and a tracker would."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import httpx
import msgspec
import numpy as np
from pydantic import BaseModel

from leafwise.client.protocol import build_experiment_path
from leafwise.core import limits
from leafwise.core.arrays import IntArray
from leafwise.data.contexts import Context
from leafwise.experiment import Experiment
from leafwise.reporting.schemas import Report
from leafwise.simulation.campaign import run_campaign
from leafwise.simulation.profit_totals import ProfitTotals
from leafwise_services.app.bootstrap import start_services
from leafwise_services.campaigns.api_client import create_http_client, fetch_statuses, send_request
from leafwise_services.runtime.clock import SimulatedClock
from leafwise_services.runtime.settings import Settings

_LAST_FIT_TIMEOUT_SECONDS = 60.0


class _Decision(msgspec.Struct):
    offer: str | None


class _DecideManyResponse(msgspec.Struct):
    decisions: list[_Decision]


class BatchResult(BaseModel):
    """The unit counts and profit of one batch."""

    batch: int
    units: int
    conversions: int
    offers: dict[str, int]
    no_offer: int
    profit: float
    money: float  # the profit with `info_value` at 1

    @classmethod
    def from_profit_totals(cls, experiment: Experiment, batch: int, totals: ProfitTotals) -> Self:
        return cls(
            batch=batch,
            units=totals.unit_count,
            conversions=int(totals.conversion_counts_by_offer.sum()),
            offers=dict(
                zip(experiment.offer_names, totals.unit_counts_by_offer.tolist(), strict=True)
            ),
            no_offer=totals.unit_count - int(totals.unit_counts_by_offer.sum()),
            profit=totals.compute_profit(),
            money=totals.compute_profit(monetary=True),
        )


class CampaignDriver:
    """An HTTP client for one experiment's decisions, events and batch closes.

    An offer is represented by its index in the spec, or by `Experiment.no_offer_index`.
    """

    def __init__(
        self, experiment: Experiment, http: httpx.Client, clock: SimulatedClock | None
    ) -> None:
        """Create `experiment` on the server. `clock` is None if the services use real time."""
        self.experiment = experiment
        self._http = http
        self._clock = clock
        self._path = build_experiment_path(experiment.name)
        self._index_by_offer = {name: index for index, name in enumerate(experiment.offer_names)}
        self._last_decision_time = 0.0
        self._scheduled_events = defaultdict[float, list[object]](list)  # by simulated time
        self._send_request("PUT", self._path, experiment.model_dump(mode="json"))

    @property
    def page_url(self) -> str:
        return str(self._http.base_url.join(self._path.removeprefix("/v1")))

    def request_decisions(
        self, unit_ids: Sequence[str], contexts: Sequence[Context], route: str = "decide-many"
    ) -> IntArray:
        """Return the offer index for each unit. `route` is `decide-many` or `preview`."""
        requests = [
            {"unit_id": unit_id, "request_id": unit_id, "context": context}
            for unit_id, context in zip(unit_ids, contexts, strict=True)
        ]
        self._last_decision_time = self._clock() if self._clock else time.time()
        responses = self._post_in_chunks(f"{self._path}/{route}", requests, key="requests")
        no_offer_index = self.experiment.no_offer_index
        offers = [
            no_offer_index if decision.offer is None else self._index_by_offer[decision.offer]
            for response in responses
            for decision in msgspec.json.decode(response, type=_DecideManyResponse).decisions
        ]
        return np.array(offers, int)

    def send_conversions(
        self, unit_ids: Sequence[str], amounts: Sequence[float] = (), goal: str | None = None
    ) -> None:
        """Report conversions for units of the latest `request_decisions` call.

        The events carry the time of that call, so they fall within the conversion window even on a
        slow machine. `amounts` holds their values, or NaN. `goal` defaults to the experiment's.
        """
        self._post_in_chunks("/v1/events", self._build_conversions(unit_ids, amounts, goal))

    def schedule_conversions(
        self, unit_ids: Sequence[str], amounts: Sequence[float], delays: Sequence[float]
    ) -> None:
        """As `send_conversions`, but `close_batch` sends each after its delay, in seconds.

        Each distinct delay costs a request. Without a simulated clock, they are sent at once.
        """
        if self._clock is None:
            self.send_conversions(unit_ids, amounts)
            return
        for event, delay in zip(self._build_conversions(unit_ids, amounts), delays, strict=True):
            event_time = self._last_decision_time + delay
            self._scheduled_events[event_time].append(event | {"time": event_time})

    def send_impression_costs(self, costs: dict[str, float]) -> None:
        """Report the observed cost of each unit's impression. `costs` is keyed by unit id."""
        event = {"type": "impression", "experiment": self.experiment.name}
        events = [
            {**event, "unit_id": unit_id, "id": unit_id, "cost": cost}
            for unit_id, cost in costs.items()
        ]
        self._post_in_chunks("/v1/events", events)

    def close_batch(self) -> None:
        """Wait until all conversion windows have closed, then close the batch."""
        delay_seconds = self.experiment.window_seconds + 0.1
        if self._clock:
            end_time = self._clock() + delay_seconds
            for event_time in sorted(self._scheduled_events):
                self._clock.advance(event_time - self._clock())
                self._post_in_chunks("/v1/events", self._scheduled_events.pop(event_time))
            self._clock.advance(end_time - self._clock())
        else:
            time.sleep(delay_seconds)
        # An empty batch, or a 409, means that the batch has already closed automatically.
        if self._get_status()["progress"]["units"]:
            self._send_request("POST", f"{self._path}/close-batch", None, accepted_status=409)
        if not self._clock:
            time.sleep(1)  # every allocator loads the new policy within a second

    def run_batches(
        self,
        batch_sizes: Iterable[int],
        run_batch: Callable[[int, int], ProfitTotals | None],
        on_batch_closed: Callable[[int], object] = lambda _: None,
    ) -> list[BatchResult]:
        """Run and close each batch.

        Args:
            batch_sizes: The number of units in each batch.
            run_batch: Takes the batch index and size, sends the batch's requests and events, and
                returns its totals. Returning None ends the campaign.
            on_batch_closed: Receives the batch index after the refit.
        """

        def refit(_: None, outcomes: list[ProfitTotals]) -> None:
            self.close_batch()
            on_batch_closed(len(outcomes) - 1)

        # The services hold the model, so the loop carries none.
        _, outcomes = run_campaign(
            batch_sizes, None, lambda _, batch, size: run_batch(batch, size), refit
        )
        return [
            BatchResult.from_profit_totals(self.experiment, batch, totals)
            for batch, totals in enumerate(outcomes)
        ]

    def get_report(self) -> Report:
        """Return the report, after the last fit if the last batch closed with pending trials."""
        deadline = time.monotonic() + _LAST_FIT_TIMEOUT_SECONDS
        while self._get_status()["state"] == "finishing" and time.monotonic() < deadline:
            time.sleep(0.1)
        return Report.model_validate_json(
            self._send_request("GET", f"{self._path}/report?fresh=true", None)
        )

    def _get_status(self) -> Any:
        return msgspec.json.decode(self._send_request("GET", self._path, None))

    def _build_conversions(
        self, unit_ids: Sequence[str], amounts: Sequence[float], goal: str | None = None
    ) -> list[dict[str, object]]:
        event = {
            "type": "conversion",
            "goal": goal or self.experiment.goal,
            "time": self._last_decision_time,
        }
        pairs = zip_longest(unit_ids, amounts)  # NaN is encoded as null
        return [{**event, "unit_id": unit_id, "value": amount} for unit_id, amount in pairs]

    def _post_in_chunks(self, path: str, items: Sequence[object], key: str = "") -> list[bytes]:
        """Post `items`, halving them until each request is within the bulk limits.

        If `key` is not empty, each body is an object that holds its items under `key`.
        """
        if not items:
            return []
        body = msgspec.json.encode({key: items} if key else items)
        if len(items) <= limits.MAX_BULK_ITEMS and len(body) <= limits.MAX_BULK_BODY_BYTES:
            return [self._send_request("POST", path, msgspec.Raw(body))]
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        return [response for half in halves for response in self._post_in_chunks(path, half, key)]

    def _send_request(
        self, method: str, path: str, body: object, accepted_status: int = 200
    ) -> bytes:
        content = None if body is None else msgspec.json.encode(body)
        return send_request(self._http, method, path, content, accepted_status)


@contextmanager
def run_embedded_campaign(
    experiment: Experiment, seed: int, port: int = 0
) -> Iterator[CampaignDriver]:
    """Yield a driver for temporary embedded services that run on a simulated clock.

    `seed` fixes the assignment salt, and a `port` of 0 selects any free port.
    """
    clock = SimulatedClock()
    with TemporaryDirectory(prefix="leafwise-") as data_directory:
        settings = Settings.model_construct(
            data=Path(data_directory), port=port, ledger_memory="200MB"
        )
        with (
            start_services(settings, clock, generate_salt=lambda: str(seed)) as url,
            create_http_client(url) as http,
        ):
            yield CampaignDriver(experiment, http, clock)


@contextmanager
def run_remote_campaign(
    experiment: Experiment, url: str, key: str | None
) -> Iterator[CampaignDriver]:
    """Yield a real-time driver for the server at `url`, under an unused experiment name."""
    with create_http_client(url, key) as http:
        existing_names = {status["name"] for status in fetch_statuses(http)}
        names = (f"{experiment.name}-demo-{number}" for number in count(1))
        edits = {"name": next(name for name in names if name not in existing_names), "window": "2s"}
        yield CampaignDriver(experiment.model_copy(update=edits), http, None)
