"""The clients' aliases, refunds and fallback events."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from itertools import count
from operator import itemgetter
from urllib.parse import urlsplit

import pytest

import leafwise
from leafwise.client import event_queue, fallback_queue
from leafwise_services.runtime.clock import SimulatedClock
from support.api_client import make_unit_ids, run_embedded_services
from support.brokers import find_free_port
from support.delaying_proxy import DelayingProxy
from support.orders import get_order_totals
from support.polling import wait_until
from support.slow_server import STALL_SECONDS, build_response, run_server, send_body_slowly

_experiment_numbers = count()


class BlockingAdapter:
    """Runs each coroutine of an `AsyncClient` to completion."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        attribute = getattr(self._client, name)
        if not callable(attribute):
            return attribute
        return lambda *arguments, **options: self._runner.run(attribute(*arguments, **options))


@contextmanager
def open_async_client(url, **options):
    with (
        asyncio.Runner() as runner,
        closing(BlockingAdapter(leafwise.AsyncClient(url, **options), runner)) as client,
    ):
        yield client


@pytest.fixture(params=[leafwise.Client, open_async_client], ids=["sync", "async"])
def open_client(request):
    return request.param


@pytest.fixture(scope="module")
def shared_api(tmp_path_factory):
    with run_embedded_services(tmp_path_factory.mktemp("data"), SimulatedClock(time.time())) as api:
        yield api


@pytest.fixture
def api(shared_api):
    """The client of an experiment name that no other test uses as a name, a goal or an id."""
    return shared_api.for_experiment(f"shop{next(_experiment_numbers)}")


def create_handler(events, decision_responses):
    """Append the posted events to `events`. Stall a decision once `decision_responses` is empty."""

    def handle_connection(peer):
        while True:
            documents = list(map(json.loads, peer.read_request().splitlines()))
            if "type" in documents[0]:
                events.extend(documents)
                peer.connection.sendall(build_response())
            elif decision_responses:
                peer.connection.sendall(decision_responses.pop())
            else:
                peer.stopped.wait(STALL_SECONDS)

    return handle_connection


def test_decision_right_after_alias_keeps_offer(api, open_client):
    api.apply_spec(goal=api.name)
    anonymous_ids, user_ids = (make_unit_ids(15, f"{api.name}-{kind}") for kind in "au")
    offers = api.decide_offers(anonymous_ids)
    api.clock.advance(60)
    with open_client(api.url, deadline=20) as client:
        for anonymous_id, user_id, offer in zip(anonymous_ids, user_ids, offers, strict=True):
            client.alias(user_id, previous_id=anonymous_id)
            assert client.decide(api.name, unit_id=user_id).offer == offer
    assert (api.get_report()["units"], client.lost_events) == (15, 0)


def test_refunds_are_subtracted(api, open_client):
    api.apply_spec(goal=api.name)
    unit_ids = make_unit_ids(3, api.name)
    api.decide_many(unit_ids)
    with open_client(api.url) as client:
        for unit_id in unit_ids:
            client.convert(unit_id, api.name, 40, id=7, time=api.clock())
        client.refund(unit_ids[0], api.name, conversion_id=7)
        for _ in range(2):
            client.refund(unit_ids[1], api.name, conversion_id=7.0, value=15, id="once")
            client.refund(unit_ids[2], None, conversion_id="7", value=4)
        client.refund(unit_ids[2], api.name, conversion_id=None)
        client.alias(unit_ids[2], previous_id="")
    assert (get_order_totals(api), client.lost_events) == ((2, 25 + 32), 2)


def test_model_does_not_learn_from_decision_that_arrived_late(api, open_client):
    twin = api.for_experiment(f"{api.name}-twin")
    shown_ids, unshown_ids = make_unit_ids(20, api.name), make_unit_ids(3, f"{api.name}-late")
    for experiment in (api, twin):
        experiment.apply_spec(goal=api.name, offers=["ad"], cost=0.01)
        experiment.decide_many(shown_ids)
    with (
        closing(DelayingProxy(urlsplit(api.url).port, delay=0.4)) as proxy,
        open_client(f"http://127.0.0.1:{proxy.port}", deadline=0.2) as client,
    ):
        for unit_id in unshown_ids:
            assert client.decide(api.name, unit_id=unit_id, fallback="plain").fallback
        wait_until(lambda: itemgetter("units", "impressions")(api.get_report()) == (23, 20))
    api.send_conversions(shown_ids[:2] + unshown_ids, goal=api.name)
    api.close_batch()
    twin.close_batch()
    report, twin_report = api.get_report(), twin.get_report()
    assert (report["offers"][0]["shown"], report["spend"]) == (20, pytest.approx(0.2))
    assert report["segments"] == twin_report["segments"]


def test_retry_that_succeeds_confirms_decision(open_client):
    events, responses = [], []
    with (
        run_server(create_handler(events, responses)) as server,
        open_client(server.url, deadline=0.3) as client,
    ):
        assert client.decide("x", unit_id="u", request_id="r").fallback
        wait_until(lambda: events)
        responses += [build_response()] * 2
        start_time = time.time()
        for _ in range(2):
            assert not client.decide("x", unit_id="u", request_id="r").fallback
    assert start_time <= events[1].pop("time") <= time.time()
    ids = {"experiment": "x", "unit_id": "u", "id": "r"}
    assert events == [{"type": "fallback"} | ids, {"type": "impression"} | ids]


def test_no_fallback_event_if_nothing_was_sent(open_client, monkeypatch):
    events = []
    monkeypatch.setattr(fallback_queue.FallbackQueue, "put", lambda _, event: events.append(event))
    with open_client(f"http://127.0.0.1:{find_free_port()}", deadline=0.2) as client:
        assert client.decide("x").fallback
    assert events == []


def test_fallback_events_neither_displace_conversions_nor_count_as_lost(monkeypatch):
    for queue_class in (event_queue.EventQueue, fallback_queue.FallbackQueue):
        monkeypatch.setattr(queue_class, "_capacity", 2)
    events = []

    def respond_unavailable(peer):
        peer.read_request()
        peer.connection.sendall(build_response(status=503))

    with run_server(respond_unavailable) as server, leafwise.Client(server.url) as client:
        assert all(client.decide("x").fallback for _ in range(4))
        client.convert("u", "click")
        client.convert("v", "click")
        server.handler = create_handler(events, [])
        assert (client.flush(), client.lost_events) == (True, 0)
        wait_until(lambda: len(events) == 4)
    assert sorted(event["type"] for event in events) == ["conversion"] * 2 + ["fallback"] * 2


@pytest.mark.parametrize("last_statement", ["pass", "assert client.flush(); client.close()"])
def test_fallback_event_does_not_hold_exit_on_stalled_server(last_statement):
    with run_server(send_body_slowly) as server:
        # The process would outlast `timeout` if it waited for the event as for a conversion.
        code = (
            "import leafwise; from leafwise.client import event_queue as queue;"
            "queue.FLUSH_TIMEOUT_SECONDS = queue._SEND_TIMEOUT_SECONDS = 60;"
            f"client = leafwise.Client({server.url!r}, deadline=0.2);"
            f"assert client.decide('x').fallback; {last_statement}"
        )
        subprocess.run([sys.executable, "-c", code], check=True, timeout=STALL_SECONDS / 2)
        wait_until(lambda: server.accepted_count == 2)  # the decision and its fallback event
