"""Share constraints, offer changes, rollbacks, budgets and the operating commands."""

from collections import Counter

import numpy as np
import pytest

from leafwise_services.modeling.budget_monitor import BudgetMonitor
from support.api_client import DEFAULT_SPEC, make_unit_ids, run_embedded_services
from support.polling import wait_until
from support.processes import run_cli
from support.rotation import assert_rotation_follows_probabilities

DAY_SECONDS = 86_400


def make_offers(**fields_by_offer):
    """Return offers a, b and c. `fields_by_offer` adds fields to them, or adds other offers."""
    return [
        {"name": name, **fields_by_offer.get(name, {})}
        for name in dict.fromkeys([*"abc", *fields_by_offer])
    ]


def sample_probabilities(api, prefix, **fields):
    """Return each offer's logged probability, and assert that its frequency agrees with it."""
    decisions = api.decide_many(make_unit_ids(4000, prefix), **fields)
    probabilities = {decision["offer"]: decision["probability"] for decision in decisions}
    offer_counts = Counter(decision["offer"] for decision in decisions)
    for offer, probability in probabilities.items():
        assert abs(offer_counts[offer] - 4000 * probability) <= 4.5 * (4000 * probability) ** 0.5
    return probabilities


def get_history_reasons(api):
    return [change["reason"] for change in api.request_json("GET", "/history")]


def get_planned_shares(api):
    shares = Counter()
    for row in api.request_json("GET", "/plan?size=100000")["rows"]:
        shares[row["offer"]] += row["share"]
    return shares


@pytest.mark.parametrize("objective", ["profit", "best_offer"])
def test_share_constraints_hold_in_every_batch(api, objective):
    constrained_offers = make_offers(a={"min_share": 0.4}, b={"max_share": 0.25})
    api.apply_spec(
        offers=constrained_offers, objective=objective, batches={"size": 10**6, "count": 2}
    )
    assert sample_probabilities(api, "first") == pytest.approx(
        {"a": 0.4 + 0.025, "b": 0.25, "c": 0.325}
    )
    for prefix in ("second", "after"):
        api.run_batch_with_winner("b", f"taught-{prefix}", 3000)
        for shares in (sample_probabilities(api, prefix), get_planned_shares(api)):
            assert shares["a"] >= 0.4 - 1e-4
            assert shares["b"] == pytest.approx(0.25, abs=1e-4)
    assert sample_probabilities(api, "without", exclude=["c"]) == pytest.approx(
        {"a": 0.75, "b": 0.25}
    )
    assert all(check["ok"] for check in api.get_report()["checks"] if check["name"] != "drift")


@pytest.mark.parametrize(
    ("fields_by_offer", "message"),
    [
        ({"a": {"max_share": 0.05}}, "below the offer's part of `gamma`, 0.06667"),
        ({"a": {"min_share": 0.6}, "b": {"min_share": 0.4}}, "exceed 1"),
        ({name: {"retired": True} for name in "abc"}, "all are retired"),
    ],
)
def test_infeasible_shares_are_rejected(api, fields_by_offer, message):
    response = api.send_request(
        "PUT", json=DEFAULT_SPEC | {"offers": make_offers(**fields_by_offer)}
    )
    assert response.status_code == 422
    assert message in response.json()["detail"]


@pytest.mark.parametrize(
    "fields", [{}, {"model": "cart"}, {"objective": "best_offer", "gamma": 0.2}]
)
def test_offer_changes_apply_at_batch_boundary(api, fields):
    fields = fields | {"batches": {"size": 10**6, "count": 9}}
    api.apply_spec(**fields)
    assignments = api.run_batch_with_winner("b", unit_count=3000)
    b_unit_id = next(unit_id for unit_id, offer in assignments.items() if offer == "b")
    status = api.apply_spec(
        offers=[{"name": "new"}, *make_offers(b={"retired": True})], cost=0.01, **fields
    )
    assert status["waiting"] == ["add 'new'", "retire 'b'"]
    assert sample_probabilities(api, "before").keys() == set("abc")

    assert api.close_batch()["waiting"] == []
    assert sample_probabilities(api, "after").keys() - {None} == {"a", "c", "new"}
    assert api.decide(b_unit_id)["offer"] != "b"
    api.run_batch_with_winner("new", "later", 3000)
    assert max(get_planned_shares(api).items(), key=lambda pair: pair[1])[0] == "new"
    report = api.get_report()
    assert [offer["name"] for offer in report["offers"]] == ["new", "a", "b", "c"]
    assert next(c for c in report["checks"] if c["name"] == "sample_ratio")["ok"]
    assert report["pick"] == ("new" if fields.get("objective") == "best_offer" else None)
    assert get_history_reasons(api)[2:4] == [
        "edited: add 'new', retire 'b', cost",
        "batch closed; add 'new'; retire 'b'",
    ]


def test_rollback_serves_earlier_policy_until_refit(api):
    api.apply_spec()
    api.run_batch_with_winner("a", unit_count=300)
    earlier_probabilities = sample_probabilities(api, "one")
    api.run_batch_with_winner("b", "many", 9000)
    assert sample_probabilities(api, "two") != earlier_probabilities
    status = api.request_json("POST", "/rollback")
    assert (status["batch"], status["revision"]) == (2, 1)
    assert sample_probabilities(api, "back") == earlier_probabilities
    api.request_json("POST", "/rollback", json={"batch": 0})
    assert all(
        d["randomized"] and d["batch"] == 2 for d in api.decide_many(make_unit_ids(50, "even"))
    )
    assert api.send_request("POST", "/rollback", json={"batch": 7}).status_code == 409
    assert api.close_batch()["revision"] == 0
    assert get_history_reasons(api)[3:5] == ["rolled back to batch 1", "rolled back to batch 0"]


def test_budget_overshoot_is_below_one_impression(api):
    api.apply_spec(cost=0.3, budget={"total": 100, "daily": 40})

    def exhaust_budget(prefix, limit_name):
        decisions = api.decide_many(make_unit_ids(1000, prefix))
        assert {(d["probability"], d["randomized"]) for d in decisions if not d["offer"]} == {
            (1, False)
        }
        assert api.decide(f"{prefix}0")["offer"] is None
        status = api.get_status()
        assert status["state"] == "spent"
        assert api.send_request("GET", "/plan?size=9").status_code == 409
        wait_until(lambda: get_history_reasons(api)[-1] == f"{limit_name} budget spent")
        api.clock.advance(DAY_SECONDS)
        return status["spend"]["today"], status["spend"]["total"]

    daily_spends = [
        exhaust_budget("x", "daily"),
        exhaust_budget("y", "daily"),
        exhaust_budget("z", "total"),
    ]
    assert daily_spends == [
        pytest.approx(day) for day in ((40.2, 40.2), (40.2, 80.4), (19.8, 100.2))
    ]
    assert api.decide("later")["offer"] is None
    assert api.apply_spec(cost=0.3, budget=200)["state"] == "running"
    assert api.decide("later")["offer"]
    assert {"daily budget spent", "total budget spent", "edited: budget"} <= set(
        get_history_reasons(api)
    )


def test_status_shows_spent_without_appending_record(tmp_path, monkeypatch):
    monkeypatch.setattr(BudgetMonitor, "publish_spend_snapshots", lambda *_: None)
    with run_embedded_services(tmp_path) as api:
        api.apply_spec(cost=1, budget=5)
        api.decide_many(make_unit_ids(10))
        assert api.get_status()["state"] == "spent"
        [listed_status] = api.http.get("/v1/experiments").json()
        assert listed_status["state"] == "spent"
        assert get_history_reasons(api) == ["created"]

        api.apply_spec(cost=1, budget=4)  # an edit does record the spend before it responds
        assert get_history_reasons(api)[-1] == "total budget spent"


def test_budget_counts_observed_costs_but_not_retries(api):
    api.apply_spec(cost=1, budget=50)
    for _ in range(60):
        api.decide("one", request_id="same")
    wait_until(lambda: api.decide("two", defer=True)["offer"])
    api.send_impressions(["two"], cost=49)
    wait_until(lambda: api.decide("three", defer=True)["offer"] is None)
    assert api.get_status()["spend"]["total"] == 50


def test_operating_commands_change_state(api, tmp_path):
    spec = tmp_path / "spec.yaml"
    spec.write_text("{name: trial, goal: click, offers: [a, b], window: 1h}")
    assert "running" in run_cli("apply", spec, url=api.url).stdout
    assert "nothing new" in run_cli("close-batch", "trial", url=api.url).stderr
    api.run_batch_with_winner("a")
    for command, state in (
        ("pause", "paused"),
        ("resume", "running"),
        ("rollback", "running"),
        ("stop", "finished"),
    ):
        assert f'"state": "{state}"' in run_cli(command, spec, "--json", url=api.url).stdout
    assert "finished" in run_cli("status", url=api.url).stdout
    assert "rolled back to batch 0" in run_cli("history", "trial", url=api.url).stdout
    assert run_cli("status", "trail", url=api.url).returncode == 2


def test_budget_covers_returning_units_and_control_cost(api):
    offers = make_offers(a={"cost": 1, "value": 100}, c={"control": True})
    api.apply_spec(offers=offers, cost=0.01, budget=400)
    costly_unit_ids = [
        unit_id for unit_id, offer in api.run_batch_with_winner("b").items() if offer == "a"
    ]
    assert api.decide_offers(costly_unit_ids * 5).count("a") < len(costly_unit_ids) * 1.1
    assert set(api.decide_offers(make_unit_ids(500, "new"))) == {None}
    assert 400 <= api.get_status()["spend"]["total"] < 401


def test_share_cap_and_rollback_fail_no_checks(api):
    rates, rng = {"a": 0.4, "b": 0.05, "c": 0.05}, np.random.default_rng(0)

    def simulate_traffic(prefix):
        decisions = api.decide_many(make_unit_ids(4000, prefix))
        api.send_conversions([d["unit_id"] for d in decisions if rng.random() < rates[d["offer"]]])

    api.apply_spec(offers=make_offers(a={"max_share": 0.1}))
    simulate_traffic("zero")
    api.close_batch()
    simulate_traffic("one")
    api.request_json("POST", "/rollback")
    simulate_traffic("back")
    api.close_batch()
    simulate_traffic("two")
    api.advance_past_window()
    assert [check["message"] for check in api.get_report()["checks"] if not check["ok"]] == []


def test_rotation_by_exclude_follows_logged_probabilities(api):
    api.apply_spec(offers=[*"abcde"])

    def decide_requests(requests):
        body = [{"unit_id": unit_id, "exclude": exclude} for unit_id, exclude in requests]
        decisions = api.request_json("POST", "/decide-many", json={"requests": body})["decisions"]
        return [(decision["offer"], decision["probability"]) for decision in decisions]

    assert_rotation_follows_probabilities(decide_requests, make_unit_ids(1500), offer_count=5)
