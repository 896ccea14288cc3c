"""Amounts in the models: the cap, missing amounts, and amounts by segment."""

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise.data.amounts import cap_amounts, impute_amounts
from leafwise.data.counts import Counts

SPEC = {"name": "x", "goal": "order", "offers": ["a", "b"]}
BEST_OFFER = {"objective": "best_offer", "batches": {"size": 1000, "count": 3}}
MEMBER = {"covariates": [{"name": "member", "levels": ["no", "yes"]}]}


def make_experiment(**fields):
    return leafwise.Experiment.from_dict(SPEC | fields)


def make_orders(amounts, batch=0, offer=0):
    amounts = np.asarray(amounts, float)
    return Counts(
        covariates=np.empty((len(amounts), 0)),
        offer=np.broadcast_to(offer, amounts.shape),
        batch=np.broadcast_to(batch, amounts.shape),
        units=np.ones(len(amounts)),
        conversions=np.ones(len(amounts)),
        value=amounts,
        value_squared=amounts**2,
    )


def sample_sales(mean_amount, sigma=0.8, rate=0.05, unit_count=30_000, seed=0):
    """`mean_amount` and `sigma` may be expressions over `offer` and `member`."""
    rng = np.random.default_rng(seed)
    frame = pl.DataFrame(
        {
            "offer": rng.choice(["a", "b"], unit_count),
            "member": rng.choice(["no", "yes"], unit_count),
            "converted": rng.random(unit_count) < rate,
            "randomized": True,
        }
    )
    noise = (pl.lit(pl.Series(rng.normal(size=unit_count))) * sigma - sigma**2 / 2).exp()
    return frame.with_columns(value=pl.col("converted") * noise * mean_amount)


def get_expected_value(policy, offer, **context):
    others = [name for name in policy.experiment.offer_names if name != offer]
    return policy.decide(context, exclude=others).expected_value


@pytest.mark.parametrize("seed", range(3))
def test_cap_keeps_heavy_tail(seed):
    orders = make_orders(
        np.random.default_rng(seed).lognormal(3, 1.5, 4000), np.arange(4000) // 800
    )
    assert cap_amounts(make_experiment(), orders).value.sum() > 0.93 * orders.value.sum()


@pytest.mark.parametrize("absurd_amount", [1e12, -1e12])
def test_cap_bounds_one_absurd_amount(absurd_amount):
    amounts = np.random.default_rng(0).lognormal(4, 0.8, 600)
    capped = cap_amounts(make_experiment(), make_orders([*amounts, absurd_amount]))
    assert capped.value.sum() == pytest.approx(amounts.sum(), rel=0.03)
    assert capped.value_squared[-1] == capped.value[-1] ** 2


def test_cap_is_frozen_by_earlier_batches():
    amounts = np.r_[np.full(100, 50.0), 5000, np.full(100, 9000.0)]
    orders = make_orders(amounts, batch=np.r_[np.zeros(100, int), 1, np.full(100, 2)])
    before = cap_amounts(make_experiment(), orders.filter_rows(orders.batch < 2))
    assert before.value[-1] < 500
    assert np.array_equal(cap_amounts(make_experiment(), orders).value[:101], before.value)


def test_cap_keeps_offer_with_few_large_orders():
    orders = make_orders([10.0] * 2000 + [5000.0] * 4, offer=np.repeat([0, 1], [2000, 4]))
    assert np.array_equal(cap_amounts(make_experiment(), orders).value, orders.value)


@pytest.mark.parametrize(("cap", "expected"), [(100, [20, 100]), ("none", [20, 1e9])])
def test_stated_cap_applies(cap, expected):
    capped = cap_amounts(make_experiment(value_cap=cap), make_orders([20, 1e9]))
    assert capped.value.tolist() == pytest.approx(expected)


def test_missing_amount_gets_offer_mean():
    orders = make_orders([10, 30, 0, 200], offer=np.array([0, 0, 0, 1]))
    assert impute_amounts(make_experiment(), orders).value.tolist() == [10, 30, 20, 200]


def test_amounts_differ_by_segment():
    is_large = (pl.col("offer") == "a") == (pl.col("member") == "yes")
    frame = sample_sales(pl.when(is_large).then(90).otherwise(50))
    offers = ["a", {"name": "b", "margin": 0.8}]
    policy = leafwise.fit(make_experiment(offers=offers, **MEMBER), frame)
    expected = {("a", "yes"): 90, ("a", "no"): 50, ("b", "yes"): 40, ("b", "no"): 72}
    for (offer, member), profit in expected.items():
        actual = get_expected_value(policy, offer, member=member)
        assert actual == pytest.approx(0.05 * profit, rel=0.15)
    probabilities = policy.probabilities(pl.DataFrame({"member": ["yes", "no"]}))
    assert probabilities.argmax(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize("fields", [{}, BEST_OFFER])
def test_higher_mean_beats_higher_median(fields):
    is_a = pl.col("offer") == "a"
    sigma = pl.when(is_a).then(1.3).otherwise(0.2)  # the medians are 32 and 49
    frame = sample_sales(pl.when(is_a).then(75).otherwise(50), sigma, rate=0.1)
    policy = leafwise.fit(make_experiment(**fields), frame)
    assert get_expected_value(policy, "a") == pytest.approx(7.5, rel=0.15)
    assert get_expected_value(policy, "b") == pytest.approx(5.0, rel=0.1)


@pytest.mark.parametrize("fields", [{}, BEST_OFFER])
def test_missing_amounts_do_not_lower_mean(fields):
    is_missing = (pl.col("offer") == "a") & (pl.col("member") == "yes")
    frame = sample_sales(60).with_columns(value=pl.when(~is_missing).then("value"))
    policy = leafwise.fit(make_experiment(**fields), frame)
    assert get_expected_value(policy, "a") == pytest.approx(3.0, rel=0.12)


def test_homogeneous_amounts_give_one_segment():
    experiment = make_experiment(**MEMBER)
    fits = [
        leafwise.fit(experiment, sample_sales(60, unit_count=5000, seed=seed)).fit
        for seed in range(30)
    ]
    assert sum(len(fit.segments) == 1 for fit in fits) >= 27
