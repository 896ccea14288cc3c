"""Amounts and costs under their platforms' headers, and drafts of specs for files with amounts."""

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise.files import history_from_frame, read_history
from leafwise.files.money_columns import guess_value_header
from leafwise.files.spec_inference import draft_spec
from support.history_files import make_experiment

HEADERS = [
    *("Conv. value / cost", "Value / conv.", "All conv. value", "Conv. value (by conv. time)"),
    *("Conv. value", "Adds to cart conversion value", "Website purchases conversion value"),
    *("Purchases conversion value", "Results value"),
]
EXPORT = pl.DataFrame(
    {
        "Campaign": ["coupon", "plain"],
        "Impr.": 100_000,
        "Conversions": [600, 400],
        "Conv. value": ["12,000.00", "24,000.00"],
        "Cost": 900.0,
    }
)
SPEC = {
    "offers": [{"name": "coupon", "margin": 0.3}, {"name": "plain", "margin": 0.4}],
    "columns": {"offer": "Campaign", "impressions": "Impr."},
}


@pytest.mark.parametrize(
    ("conversions_header", "expected"),
    [
        ("Conversions", "Conv. value"),
        ("Conv.", "Conv. value"),
        ("All conv.", "All conv. value"),
        ("Conversions (by conv. time)", "Conv. value (by conv. time)"),
        ("Purchases", "Purchases conversion value"),
        ("Website purchases", "Website purchases conversion value"),
        ("Adds to cart", "Adds to cart conversion value"),
        ("Results", "Results value"),
        ("Link clicks", None),
    ],
)
def test_value_header_belongs_to_conversions_header(conversions_header, expected):
    assert guess_value_header(conversions_header, HEADERS) == expected


def test_plan_and_report_rank_offers_on_conversion_value():
    experiment = make_experiment(**SPEC)
    plan = leafwise.plan(experiment, EXPORT, size=10_000)
    assert [row.offer for row in plan.rows if not row.randomized] == ["plain"]
    report = leafwise.analyze(experiment, EXPORT)
    assert report.profit == pytest.approx(0.3 * 12_000 + 0.4 * 24_000 - 1800)


@pytest.mark.parametrize(
    ("values", "fields", "note"),
    [
        ([600, 400], {}, "the default of 1"),
        ([0, 0], {}, "have no value"),
        ([9, 9], {"outcome": "conversion"}, "set `outcome: value`"),
    ],
)
def test_unused_conversion_value_leaves_cost_unread(values, fields, note):
    export = EXPORT.with_columns(pl.Series("Conv. value", values))
    history = history_from_frame(make_experiment(**SPEC, **fields), export)
    assert (history.value, history.spend) == (None, None)
    assert note in " ".join(history.notes)


def test_invalid_conversion_value_is_rejected():
    export = EXPORT.with_columns(pl.Series("Conv. value", ["#DIV/0!", "900.50"]))
    with pytest.raises(leafwise.BadInput, match=r"row 1, column 'Conv\. value'"):
        history_from_frame(make_experiment(**SPEC), export)


def test_draft_of_ad_export_uses_value_and_cost(tmp_path):
    EXPORT.write_csv(tmp_path / "ads.csv")
    spec = draft_spec(tmp_path / "ads.csv", {}).spec
    history = read_history(spec, tmp_path / "ads.csv")
    assert (spec.outcome, history.value.sum(), history.spend.sum()) == ("value", 36_000, 1800)


@pytest.mark.parametrize("amount_header", ["value", "Order total"])
def test_draft_of_order_log_has_amounts_and_window(tmp_path, amount_header):
    rng = np.random.default_rng(0)
    is_converted = rng.random(300) < 0.3
    decided_at = 4e9 + 86_400 * rng.integers(3, size=300)  # in the future
    log = pl.DataFrame(
        {
            "variant": rng.choice(["a", "b"], 300),
            "past_revenue": rng.lognormal(5, 1, 300),
            amount_header: np.where(is_converted, rng.lognormal(4, 1, 300), np.nan),
            "decided_at": decided_at,
            "converted_at": np.where(is_converted, decided_at + rng.uniform(0, 1e6, 300), np.nan),
        }
    ).fill_nan(None)
    log.write_csv(tmp_path / "orders.csv")
    spec = draft_spec(tmp_path / "orders.csv", {}).spec
    assert (spec.outcome, spec.window) == ("value", "14d")
    assert [covariate.name for covariate in spec.covariates] == ["past_revenue"]
    history = read_history(spec, tmp_path / "orders.csv", as_of=5e9)
    assert history.value.sum() == pytest.approx(log[amount_header].sum())
