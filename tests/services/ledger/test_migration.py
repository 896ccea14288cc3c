"""Records of format 1, which name neither a repeat decision's batch nor a renewal."""

import json
from contextlib import closing

from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.contracts.ports import TopicRecord
from support.api_client import HOUR_SECONDS, run_embedded_services


def test_repeat_trial_belongs_to_batch_that_was_open(tmp_path):
    with run_embedded_services(tmp_path) as api:
        api.apply_spec(cost=1)
        start_time = api.clock()
        api.run_batch_with_winner("a", unit_count=30)
    assignment = {"v": 1, "offer": "b", "probability": 0.5, "randomized": True, "batch": 0}
    decision = {"type": "answer", "v": 1, "experiment": "trial", "unit_id": "returning", "cost": 1}
    decision |= {"shown": True, "assignment": assignment | {"time": start_time, "context": {}}}
    lines = [
        json.dumps(decision | {"id": str(hours), "time": start_time + hours * HOUR_SECONDS})
        for hours in (0, 0.5, 2)
    ]
    with closing(SqliteLog(tmp_path / "log.sqlite")) as log:
        log.append([TopicRecord("impressions", "\n".join(lines).encode())])
    api.clock.advance(3 * HOUR_SECONDS)
    with run_embedded_services(tmp_path, api.clock) as api:
        report, status = api.get_report(), api.get_status()
    assert (report["units"], report["trials"], report["spend"]) == (31, 32, 33)
    assert [batch["units"] for batch in report["batches"]] == [31, 1]
    assert (status["progress"]["units"], status["progress"]["mature"]) == (1, 1)
