"""Authorization by key and origin, and the confidentiality of secrets."""

import json
import logging
import re
import time

import pytest

from leafwise_services.runtime.api_keys import create_key
from support.api_client import ApiClient, run_embedded_services
from support.brokers import find_free_port, is_listening
from support.polling import wait_until
from support.processes import ServerProcess, run_cli

EXPERIMENT_PATH = "/v1/experiments/{name}"
SCOPES = ("decide", "track", "read", "admin")
ALLOWED_ORIGIN = "https://shop.example"
CLICK_EVENT = {"type": "conversion", "unit_id": "u", "goal": "click"}

# Listed independently of the routes' access rules. All other routes require the admin scope.
PUBLIC_ROUTES = {"GET /healthz", "GET /readyz", "GET /sign-in", "POST /sign-in"}
INGESTION_ROUTES = {
    *(f"POST /v1/{route}" for route in ("events", "track", "identify", "alias", "batch")),
    *("GET /v1/pixel.gif", "GET /v1/postback", "POST /v1/postback"),
}
ROUTES_BY_SCOPE = {
    "decide": {
        *(
            f"POST {EXPERIMENT_PATH}/{action}"
            for action in ("decide", "decide-many", "preview", "target")
        ),
        f"GET {EXPERIMENT_PATH}/plan",
        *INGESTION_ROUTES,
        *("POST /ofrep/v1/evaluate/flags", "POST /ofrep/v1/evaluate/flags/{name}"),
    },
    "track": INGESTION_ROUTES,
    "read": {
        *("GET /", "GET /experiments/{name}"),
        *(
            f"GET {EXPERIMENT_PATH}{action}"
            for action in ("", "/report", "/export", "/history", "/plan")
        ),
        *(
            f"POST {EXPERIMENT_PATH}/evaluate",
            f"POST {EXPERIMENT_PATH}/preview",
            "GET /v1/experiments",
            "GET /metrics",
        ),
    },
}


@pytest.fixture(scope="module")
def api_with_keys(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("data")
    keys = {
        scope: create_key(data_directory / "keys.json", frozenset([scope]), None)[1]
        for scope in SCOPES
    }
    with run_embedded_services(data_directory, origins=[ALLOWED_ORIGIN]) as api:
        api.with_key(keys["admin"]).apply_spec()
        yield api, keys


def test_routes_enforce_scopes(api_with_keys):
    api, keys = api_with_keys
    paths = api.http.get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    assert routes >= PUBLIC_ROUTES.union(*ROUTES_BY_SCOPE.values())
    for route in sorted(routes):
        method, path = route.replace("{name}", "absent").split()
        for scope, key in {"none": None, "wrong": keys["admin"][:-1] + "x", **keys}.items():
            headers = {"authorization": f"Bearer {key}"} if key else {}
            # Both scopes may send an alias, unlike the conversion that an empty request implies.
            alias = {"type": "alias"} if route in INGESTION_ROUTES else None
            status = api.http.request(method, path, headers=headers, params=alias).status_code
            if (
                route in PUBLIC_ROUTES
                or scope == "admin"
                or route in ROUTES_BY_SCOPE.get(scope, ())
            ):
                assert status not in (401, 403, 500), (route, scope)
            else:
                assert status == (403 if scope in keys else 401), (route, scope)


@pytest.mark.parametrize("scope", [None, *SCOPES])
@pytest.mark.parametrize(
    ("method", "path", "expected_status"),
    [
        ("POST", "/v1/event", 404),
        ("GET", "/v1/pixel.png", 404),
        ("POST", "/v1/experiments/trial/decid", 404),
        ("GET", "//", 404),
        ("GET", "/v1/events", 405),
        ("DELETE", "/v1/experiments/trial", 405),
        ("POST", "/v1/experiments/trial/report", 405),
        ("POST", "/v1/events/", 307),
    ],
)
def test_unknown_route_requires_no_key(api_with_keys, scope, method, path, expected_status):
    api, keys = api_with_keys
    response = api.with_key(keys.get(scope)).http.request(method, api.url + path)
    assert response.status_code == expected_status
    assert "scope" not in response.text
    assert response.headers.get("location") == ("/v1/events" if expected_status == 307 else None)


def test_head_requires_scope_of_get(api_with_keys):
    api, keys = api_with_keys
    assert api.http.head("/healthz").status_code == 200
    assert api.with_key(keys["read"]).send_request("HEAD").status_code == 200
    assert api.with_key(keys["track"]).send_request("HEAD").status_code == 403


def test_metrics_port_needs_no_key(tmp_path):
    create_key(tmp_path / "keys.json", frozenset(["admin"]), None)
    port = find_free_port()
    with run_embedded_services(tmp_path, metrics_port=port) as api:
        assert api.http.get("/metrics").status_code == 401
        for path in ("/metrics", "/v1/experiments"):
            text = api.http.get(f"http://127.0.0.1:{port}{path}").text
            assert 'leafwise_decisions_total{service="allocation"} 0.0' in text
    assert not is_listening(port)


def test_track_key_cannot_set_assignment_or_cost(api_with_keys):
    api, keys = api_with_keys
    tracker, admin = api.with_key(keys["track"]), api.with_key(keys["admin"])
    admin.decide("seen", defer=True)
    impression = {"type": "impression", "experiment": "trial", "unit_id": "seen", "cost": 9}
    forged = impression | {"unit_id": "new", "offer": "a", "randomized": True}
    assert tracker.http.post("/v1/events", json=[impression, forged]).status_code == 403
    receipt = tracker.send_events(impression, CLICK_EVENT, forged | {"experiment": "tria"})
    assert (receipt["accepted"], [rejection["index"] for rejection in receipt["rejected"]]) == (
        1,
        [0, 2],
    )
    assert "trial" not in json.dumps(receipt)
    query = {"unit_id": "new", "goal": "g", "type": "impression", "experiment": "trial", "cost": 9}
    assert tracker.http.get("/v1/postback", params=query).status_code == 200
    assert (admin.get_report()["units"], admin.get_report()["spend"]) == (1, 0)
    assert api.with_key(keys["decide"]).send_events(impression)["accepted"] == 1
    assert admin.get_report()["spend"] == 9


def test_url_key_must_have_only_track_scope(api_with_keys):
    api, keys = api_with_keys
    query = {"unit_id": "u", "goal": "click"}
    assert api.http.get("/v1/pixel.gif", params=query | {"key": keys["track"]}).status_code == 200
    assert api.http.get("/v1/pixel.gif", params=query | {"key": keys["admin"]}).status_code == 403
    assert api.http.get("/v1/experiments", params={"key": keys["admin"]}).status_code == 401


def test_allowed_origin_can_only_track(api_with_keys):
    api, keys = api_with_keys

    def send_preflight(path, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return api.http.options(path, headers=headers).headers.get("access-control-allow-origin")

    assert send_preflight("/v1/events", ALLOWED_ORIGIN) == ALLOWED_ORIGIN
    assert send_preflight("/v1/events", "https://shop.example.org") is None
    assert send_preflight("/v1/experiments/trial/stop", ALLOWED_ORIGIN) is None
    admin = api.with_key(keys["admin"])
    response = admin.http.post("/v1/events", json=CLICK_EVENT, headers={"origin": ALLOWED_ORIGIN})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (
        200,
        ALLOWED_ORIGIN,
    )
    assert admin.send_request("GET", headers={"origin": ALLOWED_ORIGIN}).status_code == 403


@pytest.mark.parametrize("headers", [{"host": "192.0.2.1"}, {"sec-fetch-site": "cross-site"}])
def test_keyless_server_rejects_cross_site_tracking(api, headers):
    assert api.http.get("/v1/pixel.gif?unit_id=u&goal=g", headers=headers).status_code == 403


def test_keyless_server_requires_loopback_host(tmp_path):
    result = run_cli("up", "--host", "0.0.0.0", "--port", 0, "--data", tmp_path)
    assert (result.returncode, "leafwise keys create" in result.stderr) == (2, True)


def test_key_changes_apply_without_restart(tmp_path):
    def create_read_key(name):
        return run_cli(
            "keys", "create", "--scope", "read", "--name", name, data=tmp_path
        ).stdout.strip()

    with ServerProcess("up", data=tmp_path, port=0) as server:

        def get_status_code(key):
            return ApiClient(server.url).with_key(key).http.get("/v1/experiments").status_code

        assert get_status_code("anything") == 200
        old_key = create_read_key("old")
        wait_until(lambda: get_status_code("anything") == 401)
        new_key = create_read_key("new")
        wait_until(lambda: get_status_code(new_key) == get_status_code(old_key) == 200)
        assert run_cli("keys", "revoke", "old", data=tmp_path).returncode == 0
        wait_until(lambda: get_status_code(old_key) == 401)
        assert run_cli("status", url=server.url, key=new_key).returncode == 0
        assert "LEAFWISE_KEY" in run_cli("status", url=server.url).stderr
        assert new_key[-20:] not in (tmp_path / "keys.json").read_text()

        (tmp_path / "keys.json").write_text("{")
        time.sleep(0.6)
        assert (get_status_code(new_key), get_status_code(old_key)) == (200, 401)
        (tmp_path / "keys.json").unlink()
        wait_until(lambda: get_status_code(new_key) == get_status_code("anything") == 401)


def test_responses_and_logs_omit_secrets(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "leafwise_services")
    key = create_key(tmp_path / "keys.json", frozenset(["admin"]), None)[1]
    with run_embedded_services(tmp_path, salt="pepper-of-the-draws") as anonymous_api:
        api = anonymous_api.with_key(key)
        api.apply_spec(budget=100)
        api.run_batch_with_winner("b")
        response_texts = [anonymous_api.with_key(f"{key}x").send_request("GET").text]
        for path, methods in api.http.get("/openapi.json").json()["paths"].items():
            for method in methods:
                url = path.replace("{name}", "trial") + "?size=9"
                response_texts.append(api.http.request(method, url, content=b"{}").text)
    assert "batch closed" in caplog.text
    assert not re.search(f"pepper|{key[-20:]}", caplog.text + "".join(response_texts))
