"""The report and the budget apply one rule to an impression event that carries no cost."""

from support.polling import wait_until


def assert_spend(api, expected):
    assert api.get_report()["spend"] == expected
    wait_until(lambda: api.get_status()["spend"]["total"] == expected)


def test_impression_without_trial_uses_offer_cost(api):
    api.apply_spec(offers=["a", {"name": "usual", "control": True}], cost=1, budget=100)
    api.request_json("POST", "/pause")
    api.decide("u", request_id="request")
    api.send_impressions(["u"], id="second-view")
    assert_spend(api, 2)


def test_impression_uses_cost_of_latest_decision(api):
    offers = [{"name": "cheap", "cost": 1}, {"name": "costly", "cost": 5}]
    api.apply_spec(offers=offers, budget=100)
    api.decide("u", request_id="first", exclude=["costly"])
    api.clock.advance(1)
    api.send_impressions(["u"], id="second-view")
    api.clock.advance(1)
    api.decide("u", request_id="override", exclude=["cheap"])
    api.clock.advance(1)
    api.send_impressions(["u"], id="fourth-view")
    assert_spend(api, 1 + 1 + 5 + 5)
