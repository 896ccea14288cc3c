"""The report on conversions that carry amounts."""

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise.files.aggregation import FileAggregate
from leafwise.reporting.builder import build_report
from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.totals import ExperimentTotals
from leafwise_services.cli.output.reports import show_report

NAMES = ["plain", "coupon", "bundle"]
RATES = np.array([0.08, 0.11, 0.08])
MEANS = np.array([50.0, 40.0, 80.0])
MARGINS = np.array([0.4, 0.2, 0.4])
COST = 0.1


def make_experiment(**fields):
    offers = [
        {"name": name, "margin": margin}
        for name, margin in zip(NAMES, MARGINS.tolist(), strict=True)
    ]
    spec = {"name": "x", "goal": "order", "offers": offers, "cost": COST}
    return leafwise.Experiment.from_dict(spec | {"batches": {"size": 6000, "count": 2}} | fields)


def simulate_orders(sigma=0.7, size=12_000):
    rng = np.random.default_rng(0)
    offer = rng.integers(3, size=size)
    converted = rng.random(size) < RATES[offer]
    amounts = (MEANS[offer] * rng.lognormal(-(sigma**2) / 2, sigma, size)).round(2)
    return pl.DataFrame(
        {
            "batch": np.arange(size) * 2 // size,
            "offer": np.array(NAMES)[offer],
            "converted": converted,
            "value": pl.Series(np.where(converted, amounts, np.nan), nan_to_null=True),
        }
    )


def replace_amount(orders, amount, batch):
    """Give `amount` to one order of the worst offer."""
    is_candidate = (pl.col("offer") == "coupon") & pl.col("converted") & (pl.col("batch") == batch)
    is_first = is_candidate & (is_candidate.cum_sum() == 1)
    return orders.with_columns(value=pl.when(is_first).then(amount).otherwise("value"))


def analyze(orders, **fields):
    return leafwise.analyze(make_experiment(**fields), orders, randomized=True)


@pytest.mark.parametrize("objective", ["profit", "best_offer"])
def test_one_extreme_amount_changes_no_finding(objective):
    orders = simulate_orders()
    expected = analyze(orders, objective=objective)
    assert expected.outcome == "value"
    assert any(effect.significant for effect in expected.profit_effects)
    for amount, batch in ((1e12, 0), (5000.0, 1)):
        report = analyze(replace_amount(orders, amount, batch), objective=objective)
        assert report.pick == expected.pick
        assert report.segments[0].offers[2].probability_best > 0.99
        assert report.offers[1].value > amount
        assert report.offers[1].mean_amount == pytest.approx(40, rel=0.1)
        assert report.profit == pytest.approx(expected.profit, rel=0.02)
        for field in ("profit_effects", "revenue_effects"):
            for effect, other in zip(getattr(report, field), getattr(expected, field), strict=True):
                assert effect.significant == other.significant
                assert other.low < effect.difference < other.high
        assert any("The cap on amounts removed" in sentence for sentence in report.summary)


def test_revenue_is_capped_under_fixed_values_and_on_secondary_goals():
    experiment = make_experiment(
        offers=[{"name": name, "value": 10} for name in NAMES], secondary_goals=["upsell"]
    )
    orders = replace_amount(simulate_orders(), 1e12, 1).with_columns(randomized=True)
    counts = FileAggregate.from_frame(experiment, orders).counts
    dataset, totals = (
        AnalysisDataset(experiment, counts),
        ExperimentTotals.from_counts(experiment, counts),
    )
    report = build_report(
        dataset, leafwise.fit(experiment, orders), totals, {"upsell": counts}, final=True
    )
    assert (report.outcome, report.value_cap.removed_profit) == ("conversion", 0)
    assert report.secondary[0].revenue_effects == report.revenue_effects
    effect = report.revenue_effects[0]
    assert effect.low < 0.11 * 40 - 0.08 * 50 < effect.high < 2


def test_profit_reconciles_with_raw_amounts(capsys):
    orders = replace_amount(simulate_orders(), 5000.0, 1)
    is_missing = (pl.int_range(pl.len()) % 5 == 0) & (pl.col("value") < 5000)
    orders = orders.with_columns(value=pl.when(~is_missing).then("value"))
    report = analyze(orders, value_cap=300)
    margin = pl.col("offer").replace_strict(NAMES, MARGINS)
    expected = orders.select((margin * pl.col("value")).sum()).item() - COST * len(orders)
    cap = report.value_cap
    assert report.profit + cap.removed_profit - cap.imputed_profit == pytest.approx(expected)
    assert (cap.cap, cap.capped_trials) == (300, (orders["value"] > 300).sum())
    assert cap.removed_amount == pytest.approx((orders["value"] - 300).clip(0).sum())
    assert cap.imputed_conversions == orders["converted"].sum() - orders["value"].count()
    for effect, (baseline, offer) in zip(
        report.profit_effects, [(0, 1), (0, 2), (1, 2)], strict=True
    ):
        profits = RATES * MEANS * MARGINS
        assert effect.low < profits[offer] - profits[baseline] < effect.high
    assert report.summary[0].startswith("'bundle' earns")
    assert any("had no usable amount" in sentence for sentence in report.summary)
    show_report(report)
    assert "capped at 300.00" in capsys.readouterr().out


def test_honest_heavy_tail_stays_nearly_whole():
    orders = simulate_orders(sigma=1.5, size=30_000)
    assert analyze(orders).value_cap.removed_amount < 0.05 * orders["value"].sum()


def test_aggregated_amounts_give_reasons_without_nan():
    rows = [(batch, name, 9000, 200, 9000.0) for batch in range(2) for name in NAMES]
    history = pl.DataFrame(
        rows, ["batch", "offer", "impressions", "conversions", "value"], orient="row"
    )
    report = analyze(history)
    assert "nan" not in repr(report).lower()
    assert "totals" in report.policy_value.reason


@pytest.mark.parametrize("amounts", [[1e12], [1e12, 50.0]])
def test_lone_outlier_among_missing_amounts_gives_no_finding(amounts):
    orders = simulate_orders(size=3000).sort("converted", descending=True, maintain_order=True)
    values = pl.Series([*amounts, *[None] * (len(orders) - len(amounts))], dtype=pl.Float64)
    offers = [{"name": "plain", "control": True}, *NAMES[1:]]
    experiment = make_experiment(outcome="value", offers=offers)
    report = leafwise.analyze(experiment, orders.with_columns(value=values), randomized=True)
    reason = "an interval needs 10 conversions with an amount"
    for result in (*report.profit_effects, *report.revenue_effects, report.incremental_profit):
        assert result.low is None
        assert result.reason.startswith(reason)
    assert f"Its error is unknown: {reason}." in " ".join(report.summary)
    assert report.value_cap.imputed_conversions == orders["converted"].sum() - len(amounts)


def test_cart_has_finite_probabilities_if_every_amount_is_negative():
    orders = simulate_orders(size=600).with_columns(-pl.col("value"))
    experiment = make_experiment(
        model="cart", cost=0, offers=[{"name": "plain", "control": True}, *NAMES[1:]]
    )
    [segment] = leafwise.analyze(experiment, orders, randomized=True).segments
    assert sum(offer.probability for offer in segment.offers) == pytest.approx(1)


def test_absurd_amount_within_a_total_does_not_change_the_pick():
    totals = pl.DataFrame(
        {
            "batch": [0, 0, 1, 1],
            "offer": ["plain", "coupon"] * 2,
            "impressions": 10_000,
            "conversions": [100, 130] * 2,
            "value": [5000.0, 2600.0, 5000.0, 1e12],
        }
    )
    experiment = make_experiment(offers=NAMES[:2], cost=0)
    report = leafwise.analyze(experiment, totals, randomized=True, final=True)
    assert report.profit == pytest.approx(2 * (5000 + 2600))
    assert [offer.mean_amount for offer in report.offers] == pytest.approx([50, 20])
    assert report.segments[0].offers[0].probability_best > 0.95
    assert report.summary[0].startswith("The offers' profits are not tested: ")
    assert report.summary[-1].endswith("or give a row per unit.")


def test_conversions_count_at_the_offers_value_if_none_has_an_amount():
    orders = simulate_orders(size=600).drop("value")
    report = leafwise.analyze(make_experiment(outcome="value"), orders, randomized=True)
    expected = f"count at their offer's `value`, for {orders['converted'].sum():.2f} of profit."
    assert expected in " ".join(report.summary)
