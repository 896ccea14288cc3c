"""Expiry and renewal of sticky assignments, over HTTP."""

import json
from collections import Counter
from contextlib import closing
from itertools import product

import pytest

from leafwise_services.backends.sqlite import SqliteLog, SqliteStore
from leafwise_services.contracts.event_records import IMPRESSIONS_TOPIC
from support.api_client import HOUR_SECONDS, make_unit_ids, run_embedded_services
from support.event_log import read_topic_records
from support.polling import wait_until

DAY_SECONDS = 24 * HOUR_SECONDS


def read_decision_records(tmp_path):
    with closing(SqliteLog(tmp_path / "data/log.sqlite")) as log:
        records = read_topic_records(log, IMPRESSIONS_TOPIC)
    return [json.loads(line) for record in records for line in record.value.splitlines()]


def preview_decisions(api, unit_ids, **fields):
    body = {"requests": [{"unit_id": unit_id, **fields} for unit_id in unit_ids]}
    return api.request_json("POST", "/preview", json=body)["decisions"]


def list_offers(decisions):
    return [decision["offer"] for decision in decisions]


def assert_independent_and_uniform(first_offers, second_offers):
    """Each of the 9 pairs of offers must be within 4 standard errors of its expected count."""
    counts = Counter(zip(first_offers, second_offers, strict=True))
    expected = len(first_offers) / 9
    for pair in product("abc", repeat=2):
        assert abs(counts[pair] - expected) <= 4 * (expected * 8 / 9) ** 0.5, counts


def test_returning_units_move_to_winner_after_stop_once_window_has_passed(api):
    api.apply_spec()
    old_units = api.run_batch_with_winner("c", unit_count=300)
    recent_ids = make_unit_ids(300, "recent")
    recent_offers = api.decide_offers(recent_ids)
    assert set(old_units.values()) == set(recent_offers) == set("abc")
    assert api.decide_offers(old_units) == list(old_units.values())

    api.request_json("POST", "/stop")
    assert set(api.decide_offers(old_units)) == {"c"}
    api.clock.advance(HOUR_SECONDS - 1)
    assert api.decide_offers(recent_ids) == recent_offers
    api.clock.advance(1)
    assert set(api.decide_offers(recent_ids)) == {"c"}


@pytest.mark.parametrize("cost", [0, 0.2])
def test_units_assigned_after_stop_follow_repeated_last_fit(api, cost):
    """Offer b wins only with the longer window. Before that, a wins or, at a cost, no offer."""
    api.apply_spec(cost=cost)
    unit_ids = make_unit_ids(300)
    offers = dict(zip(unit_ids, api.decide_offers(unit_ids), strict=True))
    api.send_conversions([unit_id for unit_id in unit_ids if offers[unit_id] == "a"][:10])
    api.clock.advance(1.5 * HOUR_SECONDS)
    api.send_conversions([unit_id for unit_id in unit_ids if offers[unit_id] == "b"])
    api.request_json("POST", "/stop")
    api.clock.advance(60)
    returning_ids = [*unit_ids[:20], *make_unit_ids(20, "new")]
    assert set(api.decide_offers(returning_ids)) == {None if cost else "a"}

    api.clock.advance(60)
    api.apply_spec(cost=cost, window="2h")
    api.clock.advance(3 * HOUR_SECONDS)
    wait_until(lambda: list_offers(preview_decisions(api, ["unseen"])) == ["b"])
    assert set(api.decide_offers(returning_ids)) == {"b"}
    assert api.get_report()["units"] == 320


def test_assignment_under_exclude_after_stop_lasts_one_window(api, tmp_path):
    api.apply_spec()
    api.run_batch_with_winner("c", unit_count=300)
    api.decide("returning")
    api.request_json("POST", "/stop")
    api.clock.advance(HOUR_SECONDS)
    unit_ids = ["returning", "new"]
    second_best = api.decide_offers(unit_ids, exclude=["c"])
    assert set(second_best) <= set("ab")
    api.clock.advance(HOUR_SECONDS - 1)
    assert api.decide_offers(unit_ids) == second_best
    api.clock.advance(1)
    renewal_time = api.clock()
    assert api.decide_offers(unit_ids) == ["c", "c"]
    api.clock.advance(DAY_SECONDS)
    api.decide("new")
    assert read_decision_records(tmp_path)[-1]["assignment"]["time"] == renewal_time


def test_forever_keeps_offers_after_stop_until_spec_sets_ttl(api):
    api.apply_spec(assignment_ttl="forever")
    assignments = api.run_batch_with_winner("c", unit_count=300)
    api.request_json("POST", "/stop")
    api.clock.advance(400 * DAY_SECONDS)
    assert api.decide_offers(assignments) == list(assignments.values())
    api.apply_spec(assignment_ttl="30d")
    assert set(api.decide_offers(assignments)) == {"c"}


def test_renewals_within_one_batch_are_independent_and_match_preview(api, tmp_path):
    api.apply_spec(assignment_ttl="1d")
    unit_ids = make_unit_ids(900)
    decisions = api.decide_many(unit_ids)
    for _ in range(2):
        api.clock.advance(DAY_SECONDS - 1)
        assert api.decide_many(unit_ids) == decisions
        api.clock.advance(1)
        previewed = preview_decisions(api, unit_ids)
        assert_independent_and_uniform(list_offers(decisions), list_offers(previewed))
        assert api.decide_many(unit_ids * 2) == previewed * 2
        assert {(d["randomized"], d["probability"], d["batch"]) for d in previewed} == {
            (False, 1 / 3, 0)
        }
        decisions = previewed
    logged = [r["assignment"] for r in read_decision_records(tmp_path) if r["unit_id"] == "u0"]
    ages = [(api.clock() - a["time"]) / DAY_SECONDS for a in logged]
    assert ages == [2, 2, 1, 1, 1, 0, 0]
    assert [a.get("renewal", False) for a in logged] == [False] * 2 + [True] * 5


def test_renewal_uses_context_and_exclude_of_its_request(api, tmp_path):
    api.apply_spec()
    api.decide("u", context={"age": "young"})
    api.clock.advance(30 * DAY_SECONDS)
    assert api.decide("u", exclude=list("abc"))["offer"] is None
    renewal = api.decide("u", context={"age": "old"}, exclude=list("ab"))
    assert (renewal["offer"], renewal["probability"]) == ("c", 1)
    assert api.decide("u") == renewal
    records = read_decision_records(tmp_path)
    assert [record["type"] for record in records] == ["answer", "override", "answer", "answer"]
    assert records[-1]["assignment"]["context"] == {"age": "old"}


def test_unit_stays_outside_randomized_sample_after_no_offer_renewal(api):
    api.apply_spec(cost=0.5, gamma=0.3, assignment_ttl="1d")
    unit_ids = list(api.run_batch_with_winner("nobody", unit_count=300))
    api.clock.advance(DAY_SECONDS)
    offers = api.decide_offers(unit_ids)
    assert api.decide_offers(unit_ids) == offers
    no_offer_ids = [unit_id for unit_id, offer in zip(unit_ids, offers, strict=True) if not offer]
    api.close_batch()
    decisions = api.decide_many(no_offer_ids)
    assert {(decision["batch"], decision["randomized"]) for decision in decisions} == {(2, False)}
    assert set(list_offers(decisions)) == {None, "a", "b", "c"}


def test_pause_does_not_renew_expired_assignment(api, tmp_path):
    api.apply_spec(assignment_ttl="1d")
    api.decide("u")
    api.clock.advance(DAY_SECONDS)
    api.request_json("POST", "/pause")
    assert api.decide("u")["offer"] is None
    api.request_json("POST", "/resume")
    api.clock.advance(60)
    api.decide("u")
    _, override, renewal = read_decision_records(tmp_path)
    assert (override["type"], "renewal" in override["assignment"]) == ("override", False)
    assert (renewal["assignment"]["renewal"], renewal["assignment"]["time"]) == (True, api.clock())


def test_budget_is_charged_for_renewed_offers(api, tmp_path):
    offers = [{"name": "free", "cost": 0}, {"name": "paid", "cost": 1}]
    api.apply_spec(offers=offers, assignment_ttl="1d", budget={"daily": 40})
    unit_ids = make_unit_ids(200)
    assert set(api.decide_offers(unit_ids, exclude=["paid"])) == {"free"}
    api.clock.advance(DAY_SECONDS)
    served = api.decide_offers(unit_ids)
    assert served.count("paid") == 40
    renewed_count = served.index(None)
    types = [record["type"] for record in read_decision_records(tmp_path)[200:]]
    assert types == ["answer"] * renewed_count + ["override"] * (200 - renewed_count)


def test_record_names_open_batch_if_assignment_is_older(api, tmp_path):
    api.apply_spec()
    api.decide_many(["u", "u"])
    api.close_batch()
    api.decide_many(["u", "new"])
    batches = [(r["assignment"]["batch"], r.get("batch")) for r in read_decision_records(tmp_path)]
    assert batches == [(0, None), (0, None), (0, 1), (1, None)]


def test_zero_ttl_draws_each_request_and_stores_nothing(tmp_path):
    unit_ids = make_unit_ids(900)
    with run_embedded_services(tmp_path / "data") as api:
        api.apply_spec(assignment_ttl="0s")
        first = api.decide_many(unit_ids, request_id="first")
        previewed = preview_decisions(api, unit_ids, request_id="second")
        assert api.decide_many(unit_ids, request_id="second") == previewed
        assert_independent_and_uniform(list_offers(first), list_offers(previewed))
        assert api.decide_many(unit_ids, request_id="first") == first
        assert set(api.decide_offers(["u0"] * 100)) == set("abc")
    assert {
        (r["type"], r["assignment"]["randomized"], "renewal" in r["assignment"])
        for r in read_decision_records(tmp_path)
    } == {("answer", True, False)}
    with closing(SqliteStore(tmp_path / "data/store.sqlite")) as store:
        assert not any(store.get_assignments([("trial", unit_id) for unit_id in unit_ids]))


def test_flag_evaluation_renews_as_its_prefetch_showed(api):
    api.apply_spec(assignment_ttl="1d")
    api.decide("u")
    api.clock.advance(DAY_SECONDS)
    body = {"context": {"targetingKey": "u"}}
    [prefetched] = api.http.post("/ofrep/v1/evaluate/flags", json=body).json()["flags"]
    assert prefetched["metadata"]["randomized"] is False
    assert api.http.post("/ofrep/v1/evaluate/flags/trial", json=body).json() == prefetched
    assert api.decide("u")["offer"] == prefetched["variant"]


def test_latest_renewal_survives_loss_of_store(tmp_path):
    unit_ids = make_unit_ids(60)
    with run_embedded_services(tmp_path) as api:
        api.apply_spec(assignment_ttl="1d")
        for _ in range(3):
            api.clock.advance(DAY_SECONDS)
            decisions = api.decide_many(unit_ids)
    (tmp_path / "store.sqlite").unlink()
    with run_embedded_services(tmp_path, api.clock) as api:
        wait_until(lambda: api.http.get("/readyz").is_success)
        assert api.decide_many(unit_ids) == decisions
