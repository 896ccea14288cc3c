"""Inherited fields, longer windows, and records that derive from format version 1."""

import json
from contextlib import closing

import numpy as np
import pytest

from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.contracts.event_records import POLICIES_TOPIC
from leafwise_services.contracts.ports import TopicRecord
from support.api_client import DEFAULT_SPEC, HOUR_SECONDS, make_unit_ids, run_embedded_services
from support.event_log import read_accepted_policy_records
from support.polling import wait_until
from support.processes import run_cli

DELAYED_SPEC = {"offers": ["quick", "slow"], "covariates": []}


def run_delayed_conversions(api):
    """Convert 10% on `quick` at once, and 30% on `slow`, nine tenths of them three hours later."""
    decisions = api.decide_many(make_unit_ids(1200))
    draws = np.random.default_rng(0).random(len(decisions))

    def send_conversions(offer, low, high):
        pairs = zip(decisions, draws, strict=True)
        api.send_conversions(
            [d["unit_id"] for d, u in pairs if d["offer"] == offer and low <= u < high]
        )

    send_conversions("quick", 0, 0.1)
    send_conversions("slow", 0, 0.03)
    api.clock.advance(3 * HOUR_SECONDS)
    send_conversions("slow", 0.03, 0.3)


def get_majority_offer(api, prefix):
    offers = api.decide_offers(make_unit_ids(100, prefix))
    return max(set(offers), key=offers.count)


def get_reported_winner(report):
    return max(report["offers"], key=lambda offer: offer["conversions"])["name"]


def test_edit_keeps_omitted_fields(api, tmp_path):
    fields = {"objective": "best_offer", "batches": {"count": 3}}
    kept_fields = {"assignment_ttl": "2d", "gamma": 0.3, "outcome": "value"}
    api.apply_spec(**fields, **kept_fields)
    api.decide("u")
    fields["prior"] = {"mean": 12, "sd": 3}  # invalid without `outcome: value`
    spec_path = tmp_path / "spec.json"
    spec_path.write_text(json.dumps(DEFAULT_SPEC | fields | {"name": api.name}))

    result = run_cli("apply", spec_path, "--json", url=api.url)
    assert result.returncode == 0, result.stderr
    status = json.loads(result.stdout)
    assert status["revision"] == 1
    assert status["spec"].items() >= (kept_fields | {"prior": fields["prior"]}).items()
    assert api.apply_spec(**fields) == status

    assert api.apply_spec(**fields, assignment_ttl="forever")["spec"]["assignment_ttl"] == "forever"
    response = api.send_request("PUT", json=DEFAULT_SPEC | fields | {"assignment_ttl": "0s"})
    assert response.status_code == 409
    assert response.json()["detail"].startswith("assignment_ttl: ")


def test_waiting_policy_follows_longer_window(api):
    api.apply_spec(**DELAYED_SPEC, open_windows="wait")
    run_delayed_conversions(api)
    api.request_json("POST", "/close-batch")
    assert get_reported_winner(api.get_report()) == "quick"

    api.apply_spec(**DELAYED_SPEC, window="6h")
    # No trial is mature under the longer window, so a refit would discard all that was learned.
    assert api.send_request("POST", "/close-batch").status_code == 409
    assert get_majority_offer(api, "before") == "quick"
    api.clock.advance(3 * HOUR_SECONDS + 1)
    api.request_json("POST", "/close-batch")
    assert get_reported_winner(api.get_report()) == "slow"
    assert get_majority_offer(api, "after") == "slow"


def test_timed_batch_closes_after_recount_without_new_trials(api):
    fields = DELAYED_SPEC | {"batches": {"every": "1d"}}
    api.apply_spec(**fields)
    run_delayed_conversions(api)
    api.clock.advance(24 * HOUR_SECONDS)
    wait_until(lambda: api.get_status()["batch"] == 1)
    api.apply_spec(**fields, window="6h")
    api.clock.advance(24 * HOUR_SECONDS)
    wait_until(lambda: api.get_status()["batch"] == 2)
    assert get_majority_offer(api, "after") == "slow"


@pytest.mark.parametrize(("objective", "is_stopped"), [("best_offer", False), ("profit", True)])
def test_last_fit_repeats_after_longer_windows_close(api, objective, is_stopped):
    batches = {"size": 10**6, "count": 2 if is_stopped else 1}
    fields = DELAYED_SPEC | {"objective": objective, "batches": batches}
    api.apply_spec(**fields)
    run_delayed_conversions(api)
    api.request_json("POST", "/stop" if is_stopped else "/close-batch")
    report = api.get_report()
    assert (get_reported_winner(report), report["final"]) == ("quick", not is_stopped)

    status = api.apply_spec(**fields, window="6h")
    assert status["state"] == ("finished" if is_stopped else "finishing")
    assert set(api.decide_offers(make_unit_ids(50, "before"))) == {"quick"}
    api.clock.advance(3 * HOUR_SECONDS + 1)
    wait_until(lambda: api.request_json("GET", "/history")[-1]["reason"] == "last fit")
    report = api.get_report()
    assert (get_reported_winner(report), report["final"]) == ("slow", False)
    assert report["pick"] == ("slow" if objective == "best_offer" else None)
    assert set(api.decide_offers(make_unit_ids(50, "after"))) == {"slow"}
    status = api.get_status()
    assert (status["state"], status["revision"]) == ("finished", 2)


def test_successors_of_version_1_record_keep_assignments_forever(tmp_path):
    offers = [*"abcd"]
    with run_embedded_services(tmp_path) as api:
        api.apply_spec()
        api.decide("u")
        api.apply_spec(offers=offers)
    with closing(SqliteLog(tmp_path / "log.sqlite")) as log:
        record = read_accepted_policy_records(log, api.name)[-1]
        next_spec = json.loads(record["next_spec"])
        del next_spec["assignment_ttl"], record["policy"]["spec"]["assignment_ttl"]
        record["policy"]["v"] = 1
        record |= {"v": 1, "sequence": 2, "next_spec": json.dumps(next_spec)}
        log.append([TopicRecord(POLICIES_TOPIC, json.dumps(record).encode())])

    with run_embedded_services(tmp_path, api.clock) as api:
        statuses = [
            api.apply_spec(offers=offers),
            api.request_json("POST", "/pause"),
            api.close_batch(),
        ]
    assert [status["spec"]["assignment_ttl"] for status in statuses] == ["forever"] * 3
    assert [status["waiting"] for status in statuses] == [["add 'd'"], ["add 'd'"], []]
    with closing(SqliteLog(tmp_path / "log.sqlite")) as log:
        records = read_accepted_policy_records(log, api.name)[3:]
    assert [
        (record["v"], record["policy"]["v"], record["policy"]["spec"]["assignment_ttl"])
        for record in records
    ] == [(2, 2, "forever")] * 2
