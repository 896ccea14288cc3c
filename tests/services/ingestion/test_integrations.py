"""The unmodified OpenFeature and Segment SDKs, against a server that requires API keys."""

import time
from datetime import UTC, datetime

import pytest
from openfeature import api as openfeature
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext
from segment.analytics import Client as Segment

from leafwise_services.runtime.api_keys import create_key
from support.api_client import make_unit_ids, run_embedded_services


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    scopes = ("decide", "track", "admin")
    keys = {
        scope: create_key(tmp_path / "keys.json", frozenset([scope]), None)[1] for scope in scopes
    }
    with run_embedded_services(tmp_path) as api:
        headers = {"Authorization": f"Bearer {keys['decide']}"}
        openfeature.set_provider(OFREPProvider(api.url, headers_factory=lambda: headers))
        yield api.with_key(keys["admin"]), openfeature.get_client(), keys
    openfeature.shutdown()


@pytest.mark.parametrize("gzip", [False, True])
def test_openfeature_decisions_match_segment_conversions(system, gzip):
    api, flag_client, keys = system
    api.apply_spec()
    errors = []
    segment = Segment(
        keys["track"], api.url, gzip=gzip, on_error=lambda error, _: errors.append(error)
    )
    now, conversion_count = datetime.fromtimestamp(api.clock(), UTC), 0
    for unit in make_unit_ids(150):
        details = flag_client.get_string_details(
            "trial", "none", EvaluationContext(unit, {"age": "old"})
        )
        assert (details.value, details.reason) == (details.variant, "SPLIT")
        assert details.flag_metadata["probability"] == pytest.approx(1 / 3)
        segment.identify(unit, {"email": "never@logged.example"})
        if details.variant == "c":
            segment.track(unit, "Click", {"revenue": "2.5", "colour": "red"}, timestamp=now)
            conversion_count += 1
    segment.shutdown()
    api.close_batch()
    report = api.get_report()
    assert (errors, report["unread"], report["events"]["received"]) == ([], [], conversion_count)
    assert (report["offers"][2]["rate"], report["offers"][2]["value"]) == (
        1,
        2.5 * conversion_count,
    )
    variants = [
        flag_client.get_string_value("trial", "none", EvaluationContext(unit))
        for unit in make_unit_ids(40, "n")
    ]
    assert variants.count("c") > 26


def test_openfeature_returns_payloads_defaults_and_error_codes(system):
    api, flag_client, _ = system
    api.apply_spec(offers=[{"name": "only", "payload": {"off": 10}}])
    unit = EvaluationContext("u")
    assert flag_client.get_object_value("trial", {}, unit) == {"off": 10}
    assert flag_client.get_object_details("trail", {}, unit).error_code == "FLAG_NOT_FOUND"
    assert flag_client.get_object_details("trial", {}).error_code == "TARGETING_KEY_MISSING"
    api.request_json("POST", "/pause")
    paused = flag_client.get_object_details("trial", {"off": 0}, unit)
    assert (paused.value, paused.reason, paused.error_code) == ({"off": 0}, "DISABLED", None)


def test_bulk_flag_evaluation_logs_no_impression(system):
    api, flag_client, _ = system
    api.apply_spec(cost=1)
    api.for_experiment("other").apply_spec()
    body = {"context": {"targetingKey": "u", "age": "old"}}
    response = api.http.post("/ofrep/v1/evaluate/flags", json=body)
    cached_response = api.http.post(
        response.url, json=body, headers={"if-none-match": response.headers["etag"]}
    )
    other, trial = response.json()["flags"]
    assert (other["key"], cached_response.status_code, api.get_report()["units"]) == (
        "other",
        304,
        0,
    )
    assert flag_client.get_string_value("trial", "", EvaluationContext("u")) == trial["variant"]
    assert (api.get_report()["units"], api.get_report()["spend"]) == (1, 1)


def test_segment_handles_anonymous_ids_clock_skew_and_batches(system):
    api, _, keys = system
    api.apply_spec()
    api.decide_many(["anonymous", "late"])
    keyless_api = api.with_key("")
    signed_in = {"userId": "new", "anonymousId": "anonymous", "event": "click", "messageId": "m"}
    skewed_timestamps = {
        "originalTimestamp": "2001-01-01T00:00:00Z",
        "sentAt": "2001-01-01T00:00:05Z",
    }
    for body in (signed_in, signed_in, {"userId": "late", "event": "click"} | skewed_timestamps):
        response = keyless_api.http.post("/v1/track", json=body | {"writeKey": keys["track"]})
        assert response.json()["success"]
    batch = {"batch": [{"type": "page"}, {"type": "track", "userId": "u"}]}
    result = keyless_api.http.post("/v1/batch", json=batch, auth=(keys["track"], "")).json()
    assert (result["ignored"], result["rejected"][0]["index"]) == (1, 1)
    events = api.get_report()["events"]
    assert (events["accepted"], events["duplicate"], events["unmatched"]) == (2, 1, 0)


def test_pixel_and_postback_are_deduplicated_only_by_id(system):
    api, _, keys = system
    api.apply_spec()
    api.decide_many(["u 1", "u2"])
    keyless_api = api.with_key("")
    query = {"goal": "click", "key": keys["track"], "id": "", "cb": time.time()}
    for _ in range(2):
        pixel = keyless_api.http.get(
            "/v1/pixel.gif", params=query | {"unit_id": "u 1", "value": "3.5"}
        )
        postback = keyless_api.http.post(
            "/v1/postback", params=query, data={"unit_id": "u2", "id": "order-7", "value": "1"}
        )
    assert (pixel.content[:6], pixel.headers["cache-control"]) == (b"GIF89a", "no-store")
    assert postback.json()["accepted"] == 1
    assert "unit_id" in keyless_api.http.get("/v1/postback", params=query).json()["detail"]
    api.advance_past_window()
    offers = api.get_report()["offers"]
    assert (
        sum(offer["conversions"] for offer in offers),
        sum(offer["value"] for offer in offers),
    ) == (2, 3.5 + 3.5 + 1)


def test_conversion_counts_under_user_id_and_anonymous_id(system):
    api, _, _ = system
    for name, unit in ("landing", "anonymous"), ("account", "user"):
        api.for_experiment(name).apply_spec()
        api.for_experiment(name).decide(unit)
    api.http.post(
        "/v1/track", json={"userId": "user", "anonymousId": "anonymous", "event": "click"}
    )
    api.advance_past_window()
    for name in ("landing", "account"):
        offers = api.for_experiment(name).get_report()["offers"]
        assert sum(offer["conversions"] for offer in offers) == 1
