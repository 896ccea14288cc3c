from collections import Counter
from contextlib import closing

import pytest

from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.contracts.event_records import IMPRESSIONS_TOPIC
from support.api_client import make_unit_ids, run_embedded_services
from support.event_log import read_topic_records

OFFERS_WITH_CONTROL = [{"name": "none", "control": True, "cost": 0}, {"name": "a"}, {"name": "b"}]


def assert_share(count, total, probability):
    assert abs(count / total - probability) <= 4 * (probability * (1 - probability) / total) ** 0.5


def test_decision_has_documented_fields(api):
    api.apply_spec(offers=[{"name": "a", "payload": {"html": "<b>é</b>"}}])
    assert api.decide("u1", context={"age": "old"}) == {
        "unit_id": "u1",
        "offer": "a",
        "payload": {"html": "<b>é</b>"},
        "probability": 1.0,
        "randomized": True,
        "batch": 0,
        "segment": 0,
        "expected_rate": None,
        "expected_value": None,
    }


def test_first_batch_is_randomized_by_offer_weights(api):
    api.apply_spec(offers=[{"name": "a", "weight": 3}, {"name": "b"}])
    decisions = api.decide_many(make_unit_ids(4000))
    assert [decision["unit_id"] for decision in decisions] == make_unit_ids(4000)
    assert all(decision["randomized"] for decision in decisions)
    assert {(decision["offer"], decision["probability"]) for decision in decisions} == {
        ("a", 0.75),
        ("b", 0.25),
    }
    assert_share(sum(decision["offer"] == "a" for decision in decisions), 4000, 0.75)


def test_frequencies_match_logged_probabilities_with_gamma_floor(api):
    api.apply_spec(gamma=0.3)
    api.run_batch_with_winner("c")
    decisions = api.decide_many(make_unit_ids(9000, "new"))
    logged = {decision["offer"]: decision["probability"] for decision in decisions}
    assert logged == pytest.approx({"a": 0.1, "b": 0.1, "c": 0.8})
    for offer, count in Counter(decision["offer"] for decision in decisions).items():
        assert_share(count, 9000, logged[offer])
    assert_share(sum(decision["randomized"] for decision in decisions), 9000, 0.3)


def test_assignments_survive_policy_change_and_restart(tmp_path):
    with run_embedded_services(tmp_path) as api:
        api.apply_spec()
        api.run_batch_with_winner("a", unit_count=60)
        assignments = dict(
            zip(make_unit_ids(1000, "k"), api.decide_offers(make_unit_ids(1000, "k")), strict=True)
        )
        assert Counter(assignments.values()).most_common(1)[0][0] == "a"
        api.run_batch_with_winner("b", "second", unit_count=3000)
        assert Counter(api.decide_offers(make_unit_ids(500, "fresh"))).most_common(1)[0][0] == "b"
        assert api.decide_offers(assignments) == list(assignments.values())
    with run_embedded_services(tmp_path, api.clock) as api:
        assert api.decide_offers(assignments) == list(assignments.values())


def test_repeat_returns_first_decision_despite_new_context(api):
    api.apply_spec()
    first = api.decide("u", context={"age": "young"})
    api.run_batch_with_winner("a", "other")
    assert api.decide("u", context={"age": "old"}) == first


def test_duplicate_unit_in_bulk_request_gets_one_assignment(api):
    api.apply_spec()
    first, second = api.decide_many(["u", "u"])
    assert first == second
    assert api.get_report()["units"] == 1


def test_assignments_are_independent_per_experiment(api):
    other_api = api.for_experiment("other")
    api.apply_spec()
    other_api.apply_spec(offers=["x", "y"])
    unit_ids = make_unit_ids(200)
    offers = api.decide_offers(unit_ids)
    other_offers = other_api.decide_offers(unit_ids)
    assert (set(offers), set(other_offers)) == ({"a", "b", "c"}, {"x", "y"})
    assert api.decide_offers(unit_ids) == offers
    assert other_api.decide_offers(unit_ids) == other_offers


def test_missing_unit_id_creates_new_unit_except_on_retry(api):
    api.apply_spec()
    assert api.decide()["unit_id"] != api.decide()["unit_id"]
    assert api.decide(request_id="r") == api.decide(request_id="r")
    assert api.get_report()["units"] == 3


def test_exclude_removes_offer_and_renormalizes_probabilities(api):
    api.apply_spec()
    api.run_batch_with_winner("c")
    decisions = api.decide_many(make_unit_ids(3000, "new"), exclude=["C"])
    probabilities = {decision["offer"]: decision["probability"] for decision in decisions}
    assert probabilities.keys() == {"a", "b"}
    assert sum(probabilities.values()) == pytest.approx(1)
    assert not any(decision["randomized"] for decision in decisions)


def test_exclude_overrides_sticky_assignment_for_one_request(api):
    api.apply_spec()
    first = api.decide("u")
    override = api.decide("u", exclude=[first["offer"]])
    assert override["offer"] not in (first["offer"], None)
    assert api.decide("u") == first
    api.advance_past_window()
    report = api.get_report()
    trial_counts = {offer["name"]: offer["units"] for offer in report["offers"] if offer["units"]}
    assert trial_counts == {first["offer"]: 1, override["offer"]: 1}
    assert (report["units"], report["impressions"]) == (1, 3)
    assert all(check["ok"] for check in report["checks"])


def test_excluding_all_offers_is_not_sticky(api):
    api.apply_spec()
    assert api.decide("u", exclude=["a", "b", "c"])["offer"] is None
    assert api.decide("u")["offer"] is not None


def test_no_offer_is_sticky_for_one_batch_and_not_a_trial(api):
    api.apply_spec(cost=0.5, gamma=0.3)
    api.run_batch_with_winner("nobody")
    new_unit_ids = make_unit_ids(1000, "new")
    offers = api.decide_offers(new_unit_ids)
    no_offer_unit_ids = [
        unit_id for unit_id, offer in zip(new_unit_ids, offers, strict=True) if offer is None
    ]
    assert_share(len(no_offer_unit_ids), 1000, 0.7)
    assert api.decide_offers(new_unit_ids) == offers
    report = api.get_report()
    assert (report["no_offer"], report["units"]) == (
        len(no_offer_unit_ids),
        1600 - len(no_offer_unit_ids),
    )
    api.close_batch()
    assert_share(
        sum(offer is not None for offer in api.decide_offers(no_offer_unit_ids)),
        len(no_offer_unit_ids),
        0.3,
    )


def test_control_offer_replaces_no_offer_and_ignores_defer(api):
    api.apply_spec(offers=OFFERS_WITH_CONTROL, cost=0.5)
    offers = api.decide_offers(make_unit_ids(300), defer=True)
    assert api.get_report()["impressions"] == offers.count("none")
    api.send_impressions(make_unit_ids(300))
    api.close_batch()
    offer_counts = Counter(api.decide_offers(make_unit_ids(1000, "new")))
    assert None not in offer_counts
    assert offer_counts.most_common(1)[0][0] == "none"


@pytest.mark.parametrize(
    ("offers", "fallback"), [(["a", "b"], None), (OFFERS_WITH_CONTROL, "none")]
)
def test_pause_overrides_assignments_without_adding_trials(api, offers, fallback):
    api.apply_spec(offers=offers)
    initial_offers = api.decide_offers(make_unit_ids(50))
    assert api.request_json("POST", "/pause")["state"] == "paused"
    assert set(api.decide_offers(make_unit_ids(80))) == {fallback}
    assert api.get_report()["units"] == 50
    assert api.request_json("POST", "/resume")["state"] == "running"
    assert api.decide_offers(make_unit_ids(50)) == initial_offers


def test_context_is_normalized_and_unknown_values_are_counted(api, tmp_path):
    api.apply_spec()
    contexts = [{"age": " OLD "}, {"age": "ancient"}, {"age": ["secret"]}, {"email": "secret"}]
    for context in contexts:
        api.decide(context=context)
    report = api.get_report()
    assert report["unread"] == [
        {"covariate": "age", "missing": 1, "unknown": 2, "examples": ["(nested)", "ancient"]}
    ]
    assert not next(check for check in report["checks"] if check["name"] == "unknown_values")["ok"]
    stored = b"".join(path.read_bytes() for path in (tmp_path / "data").glob("*.sqlite*"))
    with closing(SqliteLog(tmp_path / "data/log.sqlite")) as log:  # whose records are compressed
        logged = b"".join(record.value for record in read_topic_records(log, IMPRESSIONS_TOPIC))
    for text in (stored, logged):
        assert b"ancient" in text
        assert b"secret" not in text


def test_preview_matches_decisions_without_logging(api):
    api.apply_spec()
    body = {"requests": [{"unit_id": unit_id} for unit_id in make_unit_ids(50)]}
    previewed = api.request_json("POST", "/preview", json=body)["decisions"]
    assert api.get_report()["units"] == 0
    assert api.decide_many(make_unit_ids(50)) == previewed


def test_plan_sums_to_size_and_matches_targets(api):
    api.apply_spec()
    api.run_batch_with_winner("b")
    plan = api.request_json("GET", "/plan", params={"size": 1001})
    assert sum(row["units"] for row in plan["rows"]) == 1001
    assert (plan["rows"][0]["offer"], plan["rows"][0]["units"]) == ("b", 801)
    targets = [api.request_json("POST", "/target") for _ in range(60)]
    assert {target["offer"] for target in targets if not target["randomized"]} == {"b"}
    assert {(target["rule"], target["batch"]) for target in targets} == {("everyone", 1)}


def test_ids_differing_in_every_eighth_byte_are_counted_separately(api):
    """DuckDB's built-in hash function collides on most of these ids."""
    api.apply_spec()
    api.decide_many(
        [f"store-{store:02}till-{till:03}" for store in range(60) for till in range(60)]
    )
    assert api.get_status()["progress"]["units"] == 3600
