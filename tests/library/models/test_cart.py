"""`model: cart`, through `leafwise.fit`, and its loss matrix."""

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise.data.counts import Counts
from leafwise.models import fit_model
from leafwise.models.cart.fitting import build_loss_matrix
from leafwise.planning.plan import build_plan
from leafwise.segmentation.rewards import compute_expected_profits
from leafwise.segmentation.segments import assign_segments

SPEC = {
    "name": "mail",
    "goal": "order",
    "model": "cart",
    "offers": [{"name": "cheap", "value": 10}, {"name": "premium", "value": 20}],
    "covariates": [{"name": "zone", "levels": ["a", "b", "c", "d"]}],
}
CONVERSIONS = {"a": (900, 100), "b": (50, 800), "c": (900, 100), "d": (50, 40)}  # of 5,000 each


def fit_policy(**fields):
    rows = [
        {"zone": zone, "offer": offer, "impressions": 5000, "conversions": count}
        for zone, counts in CONVERSIONS.items()
        for offer, count in zip(("cheap", "premium"), counts, strict=True)
    ]
    return leafwise.fit(leafwise.Experiment.model_validate(SPEC | fields), pl.DataFrame(rows))


def test_fit_near_break_even_finds_segments():
    policy = fit_policy(cost=1, gamma=0)
    offers = [policy.decide({"zone": zone}).offer for zone in "abcd"]
    assert offers == ["cheap", "premium", "cheap", None]
    assert "zone in [a, c]" in [segment.rule for segment in policy.fit.segments]


def test_arm_posterior_matches_counts():
    policy = fit_policy(cost=1)
    segment = policy.fit.segments[policy.decide({"zone": "a"}).segment]
    arm = policy.fit.arms[segment.arms[0]]
    assert (arm.alpha, arm.beta) == (1 + 1800, 1 + 8200)


def test_plan_ranks_best_arm_first():
    first_row = build_plan(fit_policy(cost=1), 1000).rows[0]
    assert (first_row.rule, first_row.offer, first_row.units) == ("zone in [b]", "premium", 800)


@pytest.mark.parametrize("cost", [0, 0.001])
def test_fit_far_from_break_even_adds_caveat(cost):
    policy = fit_policy(cost=cost)
    assert [segment.rule for segment in policy.fit.segments] == ["everyone"]
    assert "break-even" in policy.fit.caveat


def select_zone_offers(offers, conversions):
    """Fit a policy, and return its offer for each zone.

    `conversions` maps each zone to one count per offer, out of 5,000 impressions.
    """
    rows = [
        {"zone": zone, "offer": offer["name"], "impressions": 5000, "conversions": count}
        for zone, counts in conversions.items()
        for offer, count in zip(offers, counts, strict=True)
    ]
    experiment = leafwise.Experiment.model_validate(SPEC | {"offers": offers, "gamma": 0})
    policy = leafwise.fit(experiment, pl.DataFrame(rows))
    return [policy.decide({"zone": zone}, "u").offer for zone in conversions]


def test_equal_offer_costs_match_experiment_cost():
    offers = [offer | {"cost": 1} for offer in SPEC["offers"]]
    assert fit_policy(offers=offers).fit == fit_policy(cost=1).fit


def test_break_even_rate_is_per_offer():
    offers = [
        {"name": "postcard", "value": 20, "cost": 0.4},  # breaks even at 100 conversions
        {"name": "catalog", "value": 20, "cost": 3},  # at 750
    ]
    conversions = {"a": (300, 400), "b": (30, 1200), "c": (300, 400), "d": (30, 400)}
    expected = ["postcard", "catalog", "postcard", None]
    assert select_zone_offers(offers, conversions) == expected
    reversed_conversions = {zone: counts[::-1] for zone, counts in conversions.items()}
    assert select_zone_offers(offers[::-1], reversed_conversions) == expected


@pytest.mark.parametrize("control_value", [5, 10, 15])
@pytest.mark.parametrize("is_control_last", [False, True], ids=["control first", "control last"])
def test_free_control_does_not_hide_profitable_segments(control_value, is_control_last):
    offers = [
        {"name": "holdout", "value": control_value, "cost": 0, "control": True},
        {"name": "mail", "value": 10, "cost": 1},
    ]
    conversions = {"a": (50, 800), "b": (50, 200), "c": (50, 800), "d": (50, 200)}
    if is_control_last:
        offers.reverse()
        conversions = {zone: counts[::-1] for zone, counts in conversions.items()}
    assert select_zone_offers(offers, conversions) == ["mail", "holdout", "mail", "holdout"]


def test_offer_with_cost_above_value_is_never_selected():
    offers = [{"name": "gift", "value": 5, "cost": 8}, {"name": "mail", "value": 10, "cost": 1}]
    conversions = {"a": (2000, 900), "b": (2000, 100), "c": (2000, 900), "d": (2000, 100)}
    assert select_zone_offers(offers, conversions) == ["mail", None, "mail", None]


@pytest.mark.parametrize("cost", [0, 0.1, 0.68, 3, 100])
def test_loss_matrix_with_common_cost_matches_reference(cost):
    low, middle, high = values = np.array([0.7, 2.3, 11.9])
    expected = [
        [0, cost, cost, cost],
        [max(low - cost, 0), 0, low, low],
        [max(middle - cost, 0), middle - low, 0, middle],
        [max(high - cost, 0), high - low, high - middle, 0],
    ]
    assert build_loss_matrix(values, np.full(3, cost)).tolist() == expected
    assert build_loss_matrix(values, cost=cost).tolist() == expected


def test_loss_matrix_preserves_single_offer_risk():
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = np.sort(rng.choice([1.0, 5.0, 20.0], 4))
        costs = rng.choice([0, 0.3, 2, 8], 4)
        loss = build_loss_matrix(values, costs)
        assert (loss >= 0).all()
        for offer, rate in enumerate(rng.random(4)):
            risks = (1 - rate) * loss[0] + rate * loss[offer + 1]
            missed_profit = rate * max(values[offer] - costs[offer], 0)
            assert risks.min() == pytest.approx(min(missed_profit, (1 - rate) * costs[offer]))


SHOP_OFFERS = [{"name": "plain", "margin": 0.4}, {"name": "coupon", "margin": 0.2}]


def sample_orders(rates, mean_amounts, unit_count=40_000):
    """Return a row per unit. `rates` is by (zone, offer), and `mean_amounts` is by offer."""
    rng = np.random.default_rng(0)
    zone, offer = (rng.integers(size, size=unit_count) for size in np.shape(rates))
    conversions = (rng.random(unit_count) < np.array(rates)[zone, offer]).astype(float)
    value = conversions * np.take(mean_amounts, offer) * rng.lognormal(-0.125, 0.5, unit_count)
    return {
        "covariates": zone[:, None].astype(float),
        "offer": offer,
        "randomized": np.ones(unit_count, bool),
        "probability": np.full(unit_count, 1 / len(mean_amounts)),
        "units": np.ones(unit_count),
        "conversions": conversions,
        "value": value,
    }


def fit_orders(columns, **fields):
    """Return the fit, and the index of the most profitable offer in each of two zones."""
    spec = SPEC | {"offers": SHOP_OFFERS, "outcome": "value"} | fields
    experiment = leafwise.Experiment.from_dict(spec)
    fit = fit_model(experiment, Counts(**columns, value_squared=columns["value"] ** 2))
    segments = assign_segments(fit.tree, experiment.covariates, np.array([[0.0], [1.0]]))
    return fit, compute_expected_profits(experiment, fit)[segments].argmax(axis=1).tolist()


def test_loss_matrix_uses_margin_times_mean_amount():
    # A conversion earns 40 on plain and 12 on coupon, so only plain pays, and only in zone a.
    columns = sample_orders([(0.1, 0.12), (0.02, 0.03)], (100, 60))
    columns["value"][np.flatnonzero(columns["value"] * columns["offer"])[0]] = 1e12
    columns["value"][::3] = 0  # these conversions have no amount
    fit, best_offers = fit_orders(columns, cost=2)
    assert best_offers == [0, 2]
    plain, coupon = (fit.arms[arm] for arm in fit.segments[0].arms)
    # About 800 amounts with a coefficient of variation of 0.53 give a standard error of 1.9%.
    assert (plain.amount, coupon.amount) == pytest.approx((100, 60), rel=0.06)
    assert plain.amount_variance**0.5 == pytest.approx(0.019, rel=0.15)


def test_offer_without_amounts_gets_overall_mean():
    fit, _ = fit_orders(sample_orders([(0.1, 0.1)], (100, 0), unit_count=4000))
    plain, coupon = (fit.arms[arm] for arm in fit.segments[0].arms)
    assert coupon.amount == pytest.approx(plain.amount)
    assert coupon.amount_variance > 100 * plain.amount_variance


def test_measured_no_offer_wins_where_units_order_unprompted():
    # Plain adds 0.01 × 40 to the profit of no offer, and costs 2.
    columns = sample_orders([(0.15, 0.15, 0.14)] * 2, (100, 100, 100))
    assert fit_orders(columns, cost=2, measure_no_offer=False)[1] == [0, 0]
    fit, best_offers = fit_orders(columns, cost=2, measure_no_offer=True)
    assert best_offers == [2, 2]
    assert fit.arms[fit.segments[0].no_offer_arm].amount == pytest.approx(100, rel=0.06)
