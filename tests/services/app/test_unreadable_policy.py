"""An experiment whose policy cannot be loaded or logged does not affect the others."""

import json
from contextlib import closing

from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.contracts.event_records import POLICIES_TOPIC
from leafwise_services.contracts.ports import RecordRejectedError, TopicRecord
from support.api_client import make_unit_ids, run_embedded_services
from support.event_log import read_accepted_policy_records
from support.polling import wait_until


def test_unreadable_policy_does_not_affect_other_experiments(tmp_path):
    with run_embedded_services(tmp_path) as api:
        api.for_experiment("broken").apply_spec(budget=100)
        api.apply_spec(batches={"size": 300, "count": 3}, budget=10**6)
        offers = api.decide_offers(make_unit_ids(300))
    with closing(SqliteLog(tmp_path / "log.sqlite")) as log:
        [record] = read_accepted_policy_records(log, "broken")
        record["policy"]["spec"]["offers"] = []
        log.append([TopicRecord(POLICIES_TOPIC, json.dumps(record | {"sequence": 1}).encode())])

    with run_embedded_services(tmp_path, api.clock) as api:
        wait_until(lambda: api.http.get("/readyz").is_success)
        api.advance_past_window()
        wait_until(lambda: api.decide()["batch"] == 1)
        assert api.decide_offers(make_unit_ids(300)) == offers
        assert [status["name"] for status in api.http.get("/v1/experiments").json()] == ["trial"]
        flags = api.http.post("/ofrep/v1/evaluate/flags", json={"context": {"targetingKey": "u"}})
        assert [flag["key"] for flag in flags.json()["flags"]] == ["trial"]
        impression = {"type": "impression", "unit_id": "u1", "offer": "a"}
        receipt = api.send_events(
            *(impression | {"experiment": name} for name in ("broken", "trial"))
        )
        assert (receipt["accepted"], receipt["rejected"][0]["index"]) == (1, 0)

        for method, action, body in (("GET", "", None), ("POST", "/decide", {})):
            response = api.for_experiment("broken").send_request(method, action, json=body)
            assert response.status_code == 503
            assert (
                "'broken' with sequence=1 cannot be loaded: offers: " in response.json()["detail"]
            )
        metrics = api.http.get("/metrics").text
        assert 'policy_unreadable{experiment="broken",service="allocation"} 1.0' in metrics


def test_rejected_policy_record_affects_only_its_experiment(api, monkeypatch):
    append = SqliteLog.append

    def reject_oversized(log, records):
        if records[0].topic == POLICIES_TOPIC and b'"oversized"' in records[0].value:
            raise RecordRejectedError("the record exceeds max.message.bytes")
        append(log, records)

    oversized = api.for_experiment("oversized")
    for experiment in (oversized, api):
        experiment.apply_spec(batches={"size": 10, "count": 3})
        experiment.decide_many(make_unit_ids(10))
    monkeypatch.setattr(SqliteLog, "append", reject_oversized)
    api.advance_past_window()
    wait_until(lambda: api.get_status()["batch"] == 1)
    assert "max.message.bytes" in wait_until(lambda: oversized.get_status()["failure"])


def test_unreadable_policies_topic_fails_readiness(api, monkeypatch):
    monkeypatch.setattr(SqliteLog, "get_end_offsets", lambda *_: 1 / 0)
    expected = "allocation: policies may be stale; following the policies topic failed"
    wait_until(lambda: expected in api.http.get("/readyz").text)
