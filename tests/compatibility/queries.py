"""The requests whose results are compared after the fixtures are opened."""

import io

import polars as pl

from compatibility.comparison import assert_matches, find_differences, wait_until
from compatibility.recounting import apply_counting_changes, recount_events, sum_event_counts
from compatibility.scenario import SPECS, create_requests


def read_statuses(client):
    return {status["name"]: status for status in client.call("GET", "/v1/experiments")}


def read_results(client):
    """Return each experiment's history, report, export, plan and off-policy value."""
    results = {}
    for name in SPECS:
        report = client.call("GET", f"{name}/report?fresh=true")
        report["checks"] = {check["name"]: check for check in report["checks"]}
        export = pl.read_csv(io.StringIO(client.call("GET", f"{name}/export?format=csv")))
        results[name] = {
            "history": client.call("GET", f"{name}/history"),
            "report": report,
            "export": export.sort("unit_id", "batch", maintain_order=True).to_dict(as_series=False),
        }
    results["bayes"]["plan"] = client.call("GET", "bayes/plan?size=1000")
    results["bayes"]["value"] = client.call("POST", "bayes/evaluate", {"cases": [{"offer": "a"}]})
    return results


def request_decisions(client):
    """Request decisions for returning and new units. This appends to the event log."""
    decisions = {}
    for name in SPECS:
        # Without a context, only the stored assignment can give the original decision.
        returning = [
            {"unit_id": request["unit_id"]}
            for batch in range(3)
            for request in create_requests(name, batch, 20)
        ]
        decisions[name] = {
            "returning": client.decide_many(name, returning),
            "new": client.decide_many(name, create_requests(name, "new", 40)),
        }
    unit_ids = ("confirmed", "unconfirmed", "restricted", "unknown", "Zoë/1|2")
    decisions["special"] = client.decide_many("bayes", [{"unit_id": each} for each in unit_ids])
    return decisions


def assert_state_matches(client, expected):
    """Compare everything, once the background tasks have consumed the log."""
    released_events = recount_events(expected["results"]["bayes"])

    def is_up_to_date():
        events = client.call("GET", "bayes/report?fresh=true")["events"]
        return (
            client.get("/readyz").is_success
            and all(events[name] == released_events[name] for name in ("unmatched", "rejected"))
            and not find_differences(expected["statuses"], read_statuses(client))
        )

    wait_until(is_up_to_date)  # after a timeout, the assertions name the differences
    assert_matches(expected["statuses"], read_statuses(client))
    results = read_results(client)
    assert_matches(apply_counting_changes(expected["results"]), results)
    bayes_events = results["bayes"]["report"]["events"]
    assert_matches(sum_event_counts(results), released_events)
    assert [bayes_events[name] for name in ("unmatched", "rejected")] == [
        released_events[name] for name in ("unmatched", "rejected")
    ]
    assert wait_until(lambda: client.get("/readyz").is_success), client.get("/readyz").text
    assert_matches(expected["decisions"], request_decisions(client))
