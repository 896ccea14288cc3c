"""When batches close, and which spec edits a running experiment accepts."""

import time

import pytest

from leafwise_services.modeling import experiment_manager
from support.api_client import DEFAULT_SPEC, HOUR_SECONDS, make_unit_ids
from support.polling import wait_until

# Until a unit converts, a pending trial gives no information.
each_open_windows = pytest.mark.parametrize("open_windows", ["wait", "learn"])


def is_still_at_batch(api, batch):
    time.sleep(0.7)  # modeling polls four times a second
    return api.get_status()["batch"] == batch


@each_open_windows
def test_batch_closes_when_mature_count_reaches_size(api, open_windows):
    api.apply_spec(batches={"size": 100, "count": 3}, open_windows=open_windows)
    api.decide_many(make_unit_ids(99))
    api.advance_past_window()
    api.decide("last")
    assert is_still_at_batch(api, 0)
    progress = api.get_status()["progress"]
    assert (progress["units"], progress["mature"], progress["size"]) == (100, 99, 100)
    assert progress["projected_size"] > 100
    api.advance_past_window()
    wait_until(lambda: api.decide()["batch"] == 1)


def test_experiments_close_batches_independently(api):
    full, short = api.for_experiment("full"), api.for_experiment("short")
    for experiment in (full, short):
        experiment.apply_spec(batches={"size": 30, "count": 3})
    for iteration in range(3):
        full.decide_many(make_unit_ids(10, f"{iteration}-"))
        for _ in range(4):  # 60 decisions in all, in 15 trials
            short.decide_many(make_unit_ids(5))
        api.advance_past_window()
        assert is_still_at_batch(short, 0)
    wait_until(lambda: full.get_status()["batch"] == 1)
    short.apply_spec(batches={"size": 15, "count": 3})
    wait_until(lambda: short.get_status()["batch"] == 1)


def test_batch_closes_after_polling_backoff(api):
    api.apply_spec(batches={"size": 10_000, "count": 3})
    api.decide_many(make_unit_ids(150))
    assert is_still_at_batch(api, 0)
    api.decide_many(make_unit_ids(9_850, "more"))
    api.advance_past_window()
    wait_until(lambda: api.get_status()["batch"] == 1)


@each_open_windows
def test_timed_batch_requires_new_mature_units(api, open_windows):
    api.apply_spec(batches={"every": "6h"}, open_windows=open_windows)
    api.clock.advance(7 * HOUR_SECONDS)
    assert is_still_at_batch(api, 0)
    api.decide_many(make_unit_ids(10))
    api.advance_past_window()
    wait_until(lambda: api.get_status()["batch"] == 1)
    api.decide_many(make_unit_ids(10, "more"))
    api.clock.advance(5 * HOUR_SECONDS)
    assert is_still_at_batch(api, 1)
    api.clock.advance(HOUR_SECONDS)
    wait_until(lambda: api.get_status()["batch"] == 2)


def test_open_ended_batches_close_at_most_once_per_minute(api):
    api.apply_spec(batches={"size": 10}, window="2s")
    api.decide_many(make_unit_ids(10))
    api.clock.advance(1)
    api.decide_many(make_unit_ids(10, "more"))
    api.clock.advance(1)
    wait_until(lambda: api.get_status()["batch"] == 1)
    api.clock.advance(50)
    assert is_still_at_batch(api, 1)
    api.clock.advance(10)
    wait_until(lambda: api.get_status()["batch"] == 2)


def test_manual_close_requires_new_data(api):
    api.apply_spec()
    api.decide_many(make_unit_ids(10))
    assert api.close_batch()["batch"] == 1
    assert api.decide()["batch"] == 1
    response = api.send_request("POST", "/close-batch")
    assert response.status_code == 409
    assert "nothing new" in response.json()["detail"]


def send_prompt_traffic(api, prefix, unit_count):
    """Decide for new units, a quarter of which convert within 8 seconds. It takes 10 minutes."""
    unit_ids = make_unit_ids(unit_count, prefix)
    api.decide_many(unit_ids)
    for index, seconds in enumerate((1, 2, 5)):
        api.clock.advance(seconds)
        api.send_conversions(unit_ids[index::12])
    api.clock.advance(592)


@pytest.mark.parametrize("batches", [{"size": 500, "count": 5}, {"size": 500}], ids=str)
def test_batch_closes_on_visible_share_before_any_trial_is_mature(api, batches):
    api.apply_spec(batches=batches, window="1d")
    send_prompt_traffic(api, "first", 480)
    progress = api.get_status()["progress"]
    assert (progress["units"], progress["mature"]) == (480, 0)
    assert 500 < progress["projected_size"] < 1000  # waiting for the window would take 69,000
    send_prompt_traffic(api, "second", 480)
    wait_until(lambda: api.get_status()["batch"] == 1)
    send_prompt_traffic(api, "third", 120)
    assert is_still_at_batch(api, 1)
    send_prompt_traffic(api, "fourth", 840)
    wait_until(lambda: api.get_status()["batch"] == 2)


def test_full_batch_stays_open_while_conversions_keep_rising(api):
    api.apply_spec(batches={"size": 500, "count": 5}, window="7d")
    unit_ids = make_unit_ids(600)
    api.decide_many(unit_ids)
    for hour in range(6):
        api.clock.advance(HOUR_SECONDS)
        api.send_conversions(unit_ids[hour**2 : (hour + 1) ** 2])
    assert is_still_at_batch(api, 0)


@pytest.mark.parametrize("fields", [{"open_windows": "wait"}, {"model": "cart"}], ids=str)
def test_waiting_batch_ignores_pending_conversions(api, fields):
    api.apply_spec(batches={"size": 100, "every": "5m"}, **fields)
    send_prompt_traffic(api, "u", 480)
    assert is_still_at_batch(api, 0)


def test_timed_batch_closes_on_pending_conversions(api):
    api.apply_spec(batches={"every": "5m"}, window="1d")
    send_prompt_traffic(api, "u", 120)
    wait_until(lambda: api.get_status()["batch"] == 1)
    assert api.send_request("POST", "/close-batch").status_code == 409
    api.clock.advance(24 * HOUR_SECONDS)  # the same trials, which are mature
    wait_until(lambda: api.get_status()["batch"] == 2)
    api.clock.advance(HOUR_SECONDS)
    assert is_still_at_batch(api, 2)


@each_open_windows
def test_last_fit_waits_for_open_windows(api, open_windows):
    api.apply_spec(batches={"size": 30, "count": 1}, offers=["a", "b"], open_windows=open_windows)
    api.decide_many(make_unit_ids(30))
    api.clock.advance(HOUR_SECONDS - 1)
    unit_ids = make_unit_ids(400, "late")
    late_assignments = dict(zip(unit_ids, api.decide_offers(unit_ids), strict=True))
    api.send_conversions([unit_id for unit_id, offer in late_assignments.items() if offer == "b"])
    api.clock.advance(2)
    wait_until(lambda: api.get_status()["state"] == "finishing")
    assert not api.get_report()["final"]
    api.advance_past_window()
    wait_until(lambda: api.get_status()["state"] == "finished")
    assert api.get_report()["final"]
    assert set(api.decide_offers(make_unit_ids(200, "new"))) == {"b"}
    assert api.send_request("POST", "/close-batch").status_code == 409


def test_stop_finishes_immediately(api):
    api.apply_spec()
    api.run_batch_with_winner("c")
    assert api.request_json("POST", "/stop")["state"] == "finished"
    assert set(api.decide_offers(make_unit_ids(200, "new"))) == {"c"}


def test_failed_fit_keeps_policy_and_reports_failure(api, monkeypatch):
    api.apply_spec()
    api.decide_many(make_unit_ids(10))
    api.advance_past_window()
    with monkeypatch.context() as patch:
        patch.setattr(experiment_manager, "fit_model", lambda *_: 1 / 0)
        assert api.send_request("POST", "/close-batch").status_code == 500
    assert "division by zero" in api.get_status()["failure"]
    assert api.decide()["batch"] == 0
    assert api.request_json("POST", "/close-batch")["failure"] is None


def test_apply_spec_is_idempotent(api):
    assert api.apply_spec() == api.apply_spec()
    assert [e["spec"]["name"] for e in api.http.get("/v1/experiments").json()] == ["trial"]


@pytest.mark.parametrize(
    "edit",
    [
        {"goal": "buy"},
        {"window": "30m"},
        {"offers": ["a", "z", "c"]},
        {"covariates": []},
        {"contrasts": [["b", "a"]]},
    ],
    ids=lambda edit: next(iter(edit)),
)
def test_incompatible_edit_is_rejected_with_field_name(api, edit):
    api.apply_spec(**edit)
    api.apply_spec()
    api.decide("u")
    response = api.send_request("PUT", json=DEFAULT_SPEC | edit)
    assert response.status_code == 409
    assert response.json()["detail"].startswith(next(iter(edit)))


def test_compatible_edit_creates_revision_and_keeps_fit(api):
    api.apply_spec()
    api.run_batch_with_winner("c")
    status = api.apply_spec(gamma=0.6)
    assert (status["batch"], status["revision"]) == (1, 1)
    probabilities = {
        d["offer"]: d["probability"] for d in api.decide_many(make_unit_ids(100, "new"))
    }
    assert probabilities == pytest.approx({"a": 0.2, "b": 0.2, "c": 0.6})


def test_status_estimate_of_large_batch_equals_exact_count(api, monkeypatch):
    api.apply_spec()
    api.run_batch_with_winner("a", unit_count=30)
    for _ in range(2):
        api.decide_many(make_unit_ids(40))
    api.advance_past_window()
    api.decide_many(make_unit_ids(5))
    expected = api.get_status()["progress"]
    assert (expected["units"], expected["mature"]) == (45, 40)
    monkeypatch.setattr("leafwise_services.ledger.snapshot._MAX_EXACT_STATUS_ROWS", 0)
    assert api.get_status()["progress"] == expected
