"""How decisions and events are deduplicated, attributed and counted in the report."""

from datetime import UTC, datetime

import pytest

from support.api_client import HOUR_SECONDS, make_unit_ids


def count_conversions(report):
    return sum(offer["conversions"] for offer in report["offers"])


def get_event_counts(report):
    return {outcome: count for outcome, count in report["events"].items() if count}


def test_retry_counts_once_and_repeat_view_adds_only_cost(api):
    api.apply_spec(cost=0.25)
    for _ in range(3):
        api.decide("u", request_id="first")
    report = api.get_report()
    assert (report["units"], report["impressions"], report["spend"]) == (1, 1, 0.25)
    api.decide("u", request_id="second")
    report = api.get_report()
    assert (report["units"], report["impressions"], report["spend"]) == (1, 2, 0.5)


def test_replayed_event_counts_once(api):
    api.apply_spec(cost=0.25, offers=["a"])
    api.decide("u", defer=True)
    for _ in range(3):
        api.send_impressions(["u"], id="view", cost=0.1)
        api.send_conversions(["u"], id="order", value=12.5)
    api.advance_past_window()
    report = api.get_report()
    assert (report["impressions"], report["spend"], count_conversions(report)) == (1, 0.1, 1)
    assert report["offers"][0]["value"] == 12.5
    assert get_event_counts(report) == {"received": 6, "accepted": 2, "duplicate": 4}


def test_repeat_conversions_count_once_and_sum_values(api):
    api.apply_spec(offers=["a"])
    api.decide("u")
    api.send_conversions(["u"], id="1", value=10)
    api.send_conversions(["u"], id="2", value=10)
    api.advance_past_window()
    [offer] = api.get_report()["offers"]
    assert (offer["conversions"], offer["value"]) == (1, 20)


@pytest.mark.parametrize(
    ("delay", "outcome"),
    [
        (-61, "unmatched"),
        (-59, "accepted"),
        (0, "accepted"),
        (HOUR_SECONDS, "accepted"),
        (3601, "late"),
    ],
)
def test_conversion_is_attributed_by_event_time(api, delay, outcome):
    api.apply_spec()
    api.decide("u")
    time = datetime.fromtimestamp(api.clock() + delay, UTC).isoformat()
    api.clock.advance(72 * HOUR_SECONDS)
    api.send_conversions(["u"], time=time)
    report = api.get_report()
    assert get_event_counts(report) == {"received": 1, outcome: 1}
    assert count_conversions(report) == (outcome == "accepted")


def test_conversion_may_arrive_before_impression(api):
    api.apply_spec()
    api.send_conversions(["u"])
    assert get_event_counts(api.get_report()) == {"received": 1, "unmatched": 1}
    api.decide("u")
    api.advance_past_window()
    assert count_conversions(api.get_report()) == 1


def test_conversion_counts_in_every_experiment_with_its_goal(api):
    experiments = [api, api.for_experiment("same"), api.for_experiment("other")]
    for experiment, goal in zip(experiments, ["click", "Click", "purchase"], strict=True):
        experiment.apply_spec(goal=goal)
        experiment.decide("u")
    api.send_conversions(["u"])
    api.advance_past_window()
    assert [count_conversions(experiment.get_report()) for experiment in experiments] == [1, 1, 0]


def test_pending_units_are_excluded_from_fits_and_effects(api):
    api.apply_spec(open_windows="wait")
    api.decide_many(make_unit_ids(90))
    api.send_conversions(make_unit_ids(90))
    report = api.get_report()
    assert (report["units"], report["pending"], count_conversions(report)) == (90, 90, 0)
    assert all(e["difference"] is None and e["reason"] for e in report["effects"])
    assert api.send_request("POST", "/close-batch").status_code == 409


# A projection is less exact. Counting pending trials as failures would give `slow` a rate of 0.3.
@pytest.mark.parametrize(("open_windows", "tolerance"), [("wait", 0.02), ("learn", 0.05)])
def test_conversion_delay_does_not_bias_rates(api, open_windows, tolerance):
    api.apply_spec(offers=["quick", "slow"], window="1d", open_windows=open_windows)
    scheduled_conversions = []
    for hour in range(0, 40, 4):
        unit_ids = make_unit_ids(200, f"{hour}-")
        offers = api.decide_offers(unit_ids)
        for offer, delay in (("quick", 60), ("slow", 20 * HOUR_SECONDS)):
            assigned_ids = [
                unit_id for unit_id, o in zip(unit_ids, offers, strict=True) if o == offer
            ]
            scheduled_conversions.append((api.clock() + delay, assigned_ids[::2]))
        api.clock.advance(4 * HOUR_SECONDS)
        for time, converted in scheduled_conversions:
            if api.clock() - 4 * HOUR_SECONDS < time <= api.clock():
                api.send_conversions(converted, time=time)
    report = api.get_report()
    assert report["pending"] == 1000
    assert [offer["rate"] for offer in report["offers"]] == pytest.approx([0.5, 0.5], abs=0.01)
    api.request_json("POST", "/close-batch")
    [segment] = api.get_report()["segments"]
    means = [o["alpha"] / (o["alpha"] + o["beta"]) for o in segment["offers"]]
    assert means == pytest.approx([0.5, 0.5], abs=tolerance)


def test_event_outcomes_sum_to_received_count(api):
    api.apply_spec()
    api.decide_many(make_unit_ids(400))
    api.send_conversions(make_unit_ids(300), id="order")
    api.send_conversions(make_unit_ids(100), id="order")
    api.send_conversions(make_unit_ids(100, "stranger"))
    api.send_conversions(make_unit_ids(400)[300:], time=api.clock() + 2 * HOUR_SECONDS)
    assert len(api.send_impressions(make_unit_ids(100), offer="unheard-of")["rejected"]) == 100
    assert len(api.send_impressions(make_unit_ids(50), experiment="unheard-of")["rejected"]) == 50
    assert len(api.send_events(*[{"type": "conversion"}] * 50)["rejected"]) == 50
    assert api.get_report()["events"] == {
        "received": 800,
        "accepted": 300,
        "duplicate": 100,
        "late": 100,
        "unmatched": 100,
        "rejected": 200,
    }


def test_fit_uses_exposed_units_and_effects_use_assigned_units(api):
    api.apply_spec(offers=["a", "b"])
    unit_ids = make_unit_ids(2000)
    offers = dict(zip(unit_ids, api.decide_offers(unit_ids, defer=True), strict=True))
    a_unit_ids, b_unit_ids = (
        [unit_id for unit_id in offers if offers[unit_id] == name] for name in "ab"
    )
    api.send_impressions(a_unit_ids + b_unit_ids[:250])
    api.send_conversions(a_unit_ids[::5] + b_unit_ids[:250:2])
    api.close_batch()
    report = api.get_report()
    [effect], [segment] = report["effects"], report["segments"]
    assert effect["difference"] == pytest.approx(
        125 / len(b_unit_ids) - len(a_unit_ids[::5]) / len(a_unit_ids)
    )
    means = [o["alpha"] / (o["alpha"] + o["beta"]) for o in segment["offers"]]
    assert means == pytest.approx([0.2, 0.5], abs=0.03)


def test_external_assignment_is_not_randomized_by_default(api):
    api.apply_spec(offers=["a", "b"])
    for offer in "ab":
        api.send_impressions(make_unit_ids(20, offer), offer=offer, context={"age": "old"})
    api.send_conversions(make_unit_ids(20, "a"))
    api.advance_past_window()
    report = api.get_report()
    assert [(o["units"], o["conversions"]) for o in report["offers"]] == [(20, 20), (20, 0)]
    assert report["effects"][0]["difference"] is None
    for offer in "ab":
        api.send_impressions(make_unit_ids(20, f"r{offer}"), offer=offer, randomized=True)
    api.advance_past_window()
    assert api.get_report()["effects"][0]["difference"] == 0


def test_conflicting_assignment_loses_to_allocator_and_fails_check(api):
    api.apply_spec(offers=["a", "b"])
    decided_offer = api.decide("u")["offer"]
    api.send_impressions(["u"], offer="b" if decided_offer == "a" else "a", time=api.clock() - 5)
    api.advance_past_window()
    report = api.get_report()
    assert [offer["units"] for offer in report["offers"]] == [1, 1]
    assert (report["units"], report["trials"], report["randomized_units"]) == (1, 2, 1)
    assert not next(c for c in report["checks"] if c["name"] == "two_answers")["ok"]


def test_report_is_repeatable_and_has_no_side_effects(api):
    api.apply_spec()
    api.run_batch_with_winner("a")
    body = {"requests": [{"unit_id": unit_id} for unit_id in make_unit_ids(200, "new")]}
    preview = api.request_json("POST", "/preview", json=body)
    assert api.get_report() == api.get_report()
    assert api.request_json("POST", "/decide-many", json=body) == preview


def test_paused_decisions_add_cost_but_no_trials(api):
    api.apply_spec(offers=["a", {"name": "usual", "control": True}], cost=1)
    api.request_json("POST", "/pause")
    api.decide_many(make_unit_ids(3))
    report = api.get_report()
    assert [report[key] for key in ("units", "no_offer", "impressions", "spend")] == [0, 0, 3, 3]


def test_extreme_values_do_not_overflow_report(api):
    api.apply_spec()
    api.decide("u")
    event = {"type": "conversion", "unit_id": "u", "goal": "click", "value": 1e12}
    for prefix in "ab":
        api.send_events(*(event | {"id": name} for name in make_unit_ids(6000, prefix)))
    api.advance_past_window()
    assert sum(offer["value"] for offer in api.get_report()["offers"]) == 12e15


@pytest.mark.parametrize("body", ["[{valid}, {nested}, {valid}]", "[oops\n{valid}\n{valid}"])
def test_malformed_event_does_not_block_valid_events(api, body):
    valid = '{"type": "conversion", "unit_id": "u", "goal": "g"}'
    nested = "[" * 40 + "]" * 40
    receipt = api.http.post("/v1/events", content=body.format(valid=valid, nested=nested)).json()
    assert (receipt["accepted"], len(receipt["rejected"])) == (2, 1)


def test_stray_events_are_a_share_of_all_experiments_with_the_goal(api):
    def has_few_lost_events():
        return next(c["ok"] for c in api.get_report()["checks"] if c["name"] == "lost_events")

    busy = api.for_experiment("busy")
    for experiment, unit_count in ((api, 5), (busy, 500)):
        experiment.apply_spec()
        unit_ids = make_unit_ids(unit_count, experiment.name)
        experiment.decide_many(unit_ids)
        experiment.send_conversions(unit_ids)
    api.send_conversions(make_unit_ids(50, "stranger"))
    assert get_event_counts(api.get_report()) == {"received": 55, "accepted": 5, "unmatched": 50}
    assert has_few_lost_events()
    api.send_conversions(make_unit_ids(100, "other-stranger"))
    assert not has_few_lost_events()


@pytest.mark.parametrize(("window", "outcome"), [("1h", "accepted"), ("1m", "late")])
def test_skew_allowance_before_return_visit_scales_with_window(api, window, outcome):
    api.apply_spec(window=window)
    api.decide("u")
    api.clock.advance(2 * HOUR_SECONDS)
    api.send_conversions(["u"])
    api.clock.advance(30)
    api.decide("u")
    assert get_event_counts(api.get_report()) == {"received": 1, outcome: 1}
