"""With default settings, the served policy follows amounts, lift and late conversions."""

from collections import Counter

import numpy as np
import pytest

from leafwise_services.runtime.api_keys import create_key
from support.api_client import DEFAULT_SPEC, HOUR_SECONDS, make_unit_ids, run_embedded_services
from support.polling import wait_until


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def api_and_tracker(tmp_path):
    """Clients with an `admin` key and with a public `track` key."""
    keys = [
        create_key(tmp_path / "keys.json", frozenset([scope]), None)[1]
        for scope in ("admin", "track")
    ]
    with run_embedded_services(tmp_path) as api:
        yield [api.with_key(key) for key in keys]


def draw_buyers(api, rng, rates, unit_count, prefix="u", **fields):
    """Assign new units, and return the decisions of those that will convert."""
    decisions = api.decide_many(make_unit_ids(unit_count, prefix), **fields)
    return [decision for decision in decisions if rng.random() < rates[decision["offer"]]]


def send_orders(api, rng, buyers, mean_amounts):
    """Send a conversion per buyer, with a lognormal amount whose mean depends on the offer."""
    event = {"type": "conversion", "goal": "click"}
    factors = rng.lognormal(-0.18, 0.6, len(buyers))
    api.send_events(
        *(
            event | {"unit_id": buyer["unit_id"], "value": mean_amounts[buyer["offer"]] * factor}
            for buyer, factor in zip(buyers, factors.tolist(), strict=True)
        )
    )


def count_exploit_offers(api, prefix="probe", **fields):
    decisions = api.decide_many(make_unit_ids(200, prefix), **fields)
    return Counter(decision["offer"] for decision in decisions if not decision["randomized"])


def get_exploit_share(api, offer, prefix="probe", **fields):
    counts = count_exploit_offers(api, prefix, **fields)
    return counts[offer] / counts.total()


def get_last_reason(api):
    return api.request_json("GET", "/history")[-1]["reason"]


def test_discount_with_most_orders_and_least_profit_is_not_served(api, rng):
    spec = {"offers": ["full price", "10% off", "20% off"], "covariates": []}
    rates = {"full price": 0.08, "10% off": 0.15, "20% off": 0.2}
    margins = {"full price": 30, "10% off": 22, "20% off": 8}  # per unit: 2.4, 3.3 and 1.6
    api.apply_spec(**spec)
    send_orders(api, rng, draw_buyers(api, rng, rates, 4_500), margins)
    api.close_batch()
    assert get_last_reason(api) == (
        "batch closed; set outcome to `value`, because most conversions carry amounts"
    )
    assert get_exploit_share(api, "10% off") > 0.95

    assert api.apply_spec(**spec)["revision"] == 0
    response = api.send_request("PUT", json=DEFAULT_SPEC | spec | {"outcome": "conversion"})
    assert response.status_code == 409
    offers = ["full price", {"name": "10% off", "margin": 0.3}, "20% off"]
    assert api.apply_spec(**spec | {"offers": offers})["spec"]["outcome"] == "value"
    assert get_exploit_share(api, "full price", "edited") > 0.95


def test_absurd_amount_does_not_change_best_offer_unless_uncapped(api_and_tracker, rng):
    api, tracker = api_and_tracker
    spec = {"objective": "best_offer", "batches": {"size": 10**6, "count": 1}, "covariates": []}
    api.apply_spec(**spec)
    buyers = draw_buyers(api, rng, {"a": 0.05, "b": 0.15, "c": 0.08}, 3_000)
    send_orders(api, rng, buyers, dict.fromkeys("abc", 40))
    forged_id = next(buyer["unit_id"] for buyer in buyers if buyer["offer"] == "a")
    tracker.send_conversions([forged_id], value=1e12)
    api.close_batch()
    assert count_exploit_offers(api).keys() == {"b"}
    assert api.get_report()["pick"] == "b"

    api.apply_spec(**spec, value_cap="none")
    wait_until(lambda: get_last_reason(api) == "last fit")
    assert count_exploit_offers(api, "uncapped").keys() == {"a"}


def test_offer_is_withheld_from_segment_that_buys_anyway(api, rng):
    spec = {"offers": [{"name": "coupon", "value": 20, "cost": 1, "max_share": 0.9}], "gamma": 0.5}
    rates = {"old": {"coupon": 0.3, None: 0.3}, "young": {"coupon": 0.3, None: 0.03}}
    api.apply_spec(**spec)
    for batch in range(2):
        for age, age_rates in rates.items():
            buyers = draw_buyers(api, rng, age_rates, 2_000, f"{age}{batch}-", context={"age": age})
            api.send_conversions([buyer["unit_id"] for buyer in buyers])
        assert api.close_batch()["spec"]["measure_no_offer"] is True
    history = api.request_json("GET", "/history")
    assert history[1]["reason"].startswith("batch closed; measure no offer as an arm")
    assert get_exploit_share(api, None, "old", context={"age": "old"}) > 0.95
    assert get_exploit_share(api, "coupon", "young", context={"age": "young"}) > 0.95
    assert api.apply_spec(**spec)["revision"] == 0


def test_policy_learns_before_any_window_closes(api, rng):
    api.apply_spec(offers=["a", "b"], covariates=[], window="7d", stop={"expected_loss": 1})
    buyers = draw_buyers(api, rng, {"a": 0.05, "b": 0.2}, 3_000)
    delay_hours = np.ceil(rng.exponential(12, len(buyers)) / 4) * 4
    assert "nothing new" in api.send_request("POST", "/close-batch").json()["detail"]
    for hour in range(4, 49, 4):
        api.clock.advance(4 * HOUR_SECONDS)
        unit_ids = [buyers[index]["unit_id"] for index in np.flatnonzero(delay_hours == hour)]
        if unit_ids:
            api.send_conversions(unit_ids)
    status = api.request_json("POST", "/close-batch")
    assert (status["batch"], status["state"]) == (1, "running")
    assert api.send_request("POST", "/close-batch").status_code == 409
    assert get_exploit_share(api, "b") > 0.8
