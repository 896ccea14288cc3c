"""Every interface normalizes ids identically, so conversions match their decisions."""

import asyncio
import json
import time
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID, uuid4

import numpy as np
import pytest

import leafwise
from support.api_client import run_embedded_services


@pytest.fixture(scope="module")
def shared_api(tmp_path_factory):
    with run_embedded_services(tmp_path_factory.mktemp("ids"), time.time) as api:
        yield api


@pytest.fixture
def api(shared_api):
    """A new experiment, whose goal is its name."""
    api = shared_api.for_experiment(f"ids-{uuid4().hex}")
    api.apply_spec(goal=api.name)
    api.earlier_events = api.get_report()["events"]  # earlier tests' events that match nothing
    return api


def post_json(api, path, body):
    """`json.dumps` escapes a lone surrogate, and writes NaN, where httpx raises."""
    return api.http.post(path, content=json.dumps(body))


def get_counts(api):
    """Return the experiment's unit count, and the nonzero counts of this test's events."""
    report = api.get_report()
    counts = {"units": report["units"]}
    for name in ("accepted", "duplicate", "unmatched"):
        if count := report["events"][name] - api.earlier_events[name]:
            counts[name] = count
    return counts


def test_client_conversion_matches_decided_unit(api):
    unit_ids = [7.0, np.float32(8), np.int64(9), 0, UUID(int=1), Decimal("7.0"), b"\xff", "007"]
    unit_ids += [datetime(2027, 1, 1, tzinfo=UTC), ("shop", 7)]
    with leafwise.Client(api.url, deadline=10) as client:
        decisions = [client.decide(api.name, unit_id=unit_id) for unit_id in unit_ids]
        for unit_id in unit_ids:
            client.convert(unit_id, api.name)
    assert [decision.unit_id for decision in decisions[:4]] == ["7", "8", "9", "0"]
    assert client.lost_events == 0
    assert get_counts(api) == {"units": 10, "accepted": 10}


def test_request_and_event_ids_are_normalized(api):
    async def send_three_times():
        async with leafwise.AsyncClient(api.url, deadline=10) as client:
            for zero in (0, 0.0, "0"):
                decision = await client.decide(api.name, unit_id=7.0, request_id=zero)
                await client.impression(decision, cost=2)
                await client.convert(7, api.name, id=zero)

    asyncio.run(send_three_times())
    report = api.get_report()
    assert (report["impressions"], report["spend"]) == (1, 2)
    assert get_counts(api) == {"units": 1, "accepted": 2, "duplicate": 4}


@pytest.mark.parametrize(
    "value", [7.5, float("nan"), 2.0**53, True, " ", "a\n", "\ud800"], ids=ascii
)
def test_client_rejects_invalid_id_without_request(value, caplog):
    with leafwise.Client("http://127.0.0.1:1") as client:
        for field_name, call in (
            ("unit_id", lambda: client.decide("x", unit_id=value)),
            ("request_id", lambda: client.decide("x", request_id=value)),
        ):
            with pytest.raises(leafwise.BadInput, match=f"^{field_name}: must"):
                call()
        client.convert(value, "click")
        client.convert("u", "click", id=value)
        assert (client.flush(0), client.lost_events) == (True, 2)
        assert "not counted: unit_id: must" in caplog.text


def test_routes_normalize_integral_float_ids(api):
    assert api.decide(1.0)["unit_id"] == "1"
    assert api.decide(2.0, defer="false")["unit_id"] == "2"  # only pydantic parses this body
    assert [decision["unit_id"] for decision in api.decide_many([3.0, 0.0])] == ["3", "0"]
    flag = {"context": {"targetingKey": 4.0}}
    assert post_json(api, f"/ofrep/v1/evaluate/flags/{api.name}", flag).status_code == 200

    api.send_conversions([1.0], goal=api.name)
    api.http.get("/v1/pixel.gif", params={"unit_id": "4", "goal": api.name})
    calls = [
        {"userId": 2.0, "anonymousId": "2"},
        {"userId": "unknown", "anonymousId": 3.0},
        {"userId": 0},
    ]
    post_json(api, "/v1/batch", {"batch": [call | {"event": api.name} for call in calls]})
    assert get_counts(api) == {"units": 5, "accepted": 5}


def test_segment_resolves_anonymous_id_zero(api):
    api.decide("0")
    post_json(api, "/v1/track", {"userId": "unknown", "anonymousId": 0, "event": api.name})
    assert get_counts(api) == {"units": 1, "accepted": 1}


@pytest.mark.parametrize("value", [7.5, float("nan"), 2.0**53, True, [7], "\ud800"], ids=ascii)
def test_routes_reject_invalid_id(api, value):
    for path, body in (
        (f"/v1/experiments/{api.name}/decide", {"unit_id": value}),
        (f"/v1/experiments/{api.name}/decide-many", {"requests": [{"request_id": value}]}),
        (f"/ofrep/v1/evaluate/flags/{api.name}", {"context": {"targetingKey": value}}),
    ):
        response = post_json(api, path, body)
        assert response.status_code in (400, 422)
        assert "must be text or an integer" in response.text or "surrogate" in response.text
    events = [
        {"type": "conversion", "goal": api.name, "unit_id": unit_id} for unit_id in (value, "u")
    ]
    result = post_json(api, "/v1/events", events).json()
    assert (result["accepted"], result["rejected"][0]["index"]) == (1, 0)
