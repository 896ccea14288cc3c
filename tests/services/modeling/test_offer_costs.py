import pytest

from support.api_client import make_unit_ids, run_embedded_services


def test_cart_assigns_costly_offer_only_where_profitable(tmp_path):
    offers = [
        {"name": "holdout", "value": 10, "cost": 0, "control": True},
        {"name": "mail", "value": 10, "cost": 2},
    ]
    with run_embedded_services(tmp_path) as api:
        api.apply_spec(model="cart", offers=offers, gamma=0)
        for age, conversion_interval in ("old", 2), ("young", 20):
            unit_ids = make_unit_ids(1000, age)
            assigned = zip(unit_ids, api.decide_offers(unit_ids, context={"age": age}), strict=True)
            mailed = [unit_id for unit_id, offer in assigned if offer == "mail"]
            api.send_conversions(mailed[::conversion_interval])
        api.close_batch()
        for age, expected_offer in ("old", "mail"), ("young", "holdout"):
            unit_ids = make_unit_ids(100, f"new-{age}")
            assert set(api.decide_offers(unit_ids, context={"age": age})) == {expected_offer}


def test_cost_edit_applies_at_once_to_trials_with_several_impressions(tmp_path):
    with run_embedded_services(tmp_path) as api:
        api.apply_spec(offers=["ad"], cost=0.05, gamma=0)
        unit_ids = make_unit_ids(400)
        for _ in range(10):
            api.decide_many(unit_ids)
        api.send_conversions(unit_ids[:80])
        api.close_batch()
        assert api.get_report()["profit"] == pytest.approx(-120)
        assert set(api.decide_offers(make_unit_ids(100, "before"))) == {None}

        api.apply_spec(offers=["ad"], cost=0.01, gamma=0)
        decisions = api.decide_many(make_unit_ids(100, "after"))
        assert {decision["offer"] for decision in decisions} == {"ad"}
        assert decisions[0]["expected_value"] == pytest.approx(80 / 4000, rel=0.05)
