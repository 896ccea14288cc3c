"""Amounts in the ledger's groups, imports and exports."""

from io import BytesIO

import numpy as np
import polars as pl
import pytest

from leafwise import Experiment
from leafwise.core.limits import MAX_MONEY_AMOUNT
from leafwise.data.amounts import cap_amounts
from leafwise.data.counts import compute_amount_keys
from leafwise_services.contracts.event_records import ConversionRecord
from support.ledgers import make_decision, open_snapshot

SPEC = {"name": "x", "goal": "order", "offers": ["a", "b"], "window": "1h", "outcome": "value"}


def query_counts(directory, orders, **fields):
    """Return the counts of a report and of a fit, given each order's unit number and amount."""
    experiment = Experiment.from_dict(SPEC | fields)
    decisions = [make_decision(f"u{n}", "a", 0.0) for n in range(len(orders) + 10)]
    conversions = [
        ConversionRecord(2, f"u{n}", "order", str(index), 1.0, amount)
        for index, (n, amount) in enumerate(orders)
    ]
    with open_snapshot(directory, decisions, conversions) as snapshot:
        queries = snapshot.query_trials, snapshot.query_training_trials
        return experiment, [query(experiment, 1e6).to_counts() for query in queries]


def test_groups_have_amount_keys_and_cap_exactly(tmp_path):
    amounts = np.random.default_rng(0).lognormal(3, 2, 2000).round(2)
    amounts = np.append(amounts, [0, 0.07, 1200, 1201, -70.2, 123.4, 123.6])
    experiment, results = query_counts(tmp_path, list(enumerate(amounts.tolist())), value_cap=123.5)
    keys = compute_amount_keys(amounts, np.ones(len(amounts)))
    for counts in results:
        row_keys = compute_amount_keys(counts.value, counts.valued_conversions)
        assert row_keys @ counts.valued_conversions == pytest.approx(keys.sum(), rel=1e-5)
        assert counts.valued_conversions.sum() == len(amounts)
        capped = cap_amounts(experiment, counts)
        assert capped.value.sum() == pytest.approx(amounts.clip(max=123.5).sum())
        assert capped.value_squared.sum() == pytest.approx((amounts.clip(max=123.5) ** 2).sum())


def test_many_absurd_amounts_do_not_overflow(tmp_path):
    orders = [(n // 2, MAX_MONEY_AMOUNT) for n in range(2000)] + [(1000, MAX_MONEY_AMOUNT)] * 3000
    for counts in query_counts(tmp_path, orders)[1]:
        assert counts.value.sum() == pytest.approx(5000 * MAX_MONEY_AMOUNT)
        expected_squares = (1000 * 2**2 + 3000**2) * MAX_MONEY_AMOUNT**2
        assert counts.value_squared.sum() == pytest.approx(expected_squares)


def test_missing_amount_differs_from_zero_in_report_and_export(api):
    api.apply_spec(offers=["a", "b"], outcome="value")
    for unit_id, fields in {"none": {}, "zero": {"value": 0}, "ten": {"value": 10}}.items():
        api.decide(unit_id, exclude=["b"])
        api.send_conversions([unit_id], **fields)
    api.advance_past_window()
    assert api.get_report()["profit"] == 15  # the missing amount is imputed as 5
    export = pl.read_csv(BytesIO(api.send_request("GET", "/export?format=csv").content))
    assert dict(export["unit_id", "value"].rows()) == {"none": None, "zero": 0, "ten": 10}


def test_import_keeps_valued_conversions(api):
    api.apply_spec(offers=["a", "b"], outcome="value", value_cap="none")
    row = {"goal": "click", "offer": "a", "context": {}, "probability": 0.5, "value_squared": 200}
    row |= {"randomized": True, "shown": True, "restricted": False, "conversions": 4, "value": 20}
    row |= dict.fromkeys(("units", "people", "impressions"), 50)
    row |= dict.fromkeys(("spend", "spend_squared", "converted_spend", "priced", "paid"), 0)
    chunk = {"source": {"file": "f", "name": "f", "dates": None, "round": None}, "parts": 1}
    chunk |= dict.fromkeys(("piece", "batch", "number"), 0)
    response = api.send_request(
        "POST", "/imports", json=chunk | {"groups": [row | {"valued_conversions": 5}]}
    )
    assert "valued_conversions=5 must be at most conversions=4" in response.json()["detail"]
    groups = [row | {"valued_conversions": 2}, row | {"offer": "b"}]
    api.request_json("POST", "/imports", json=chunk | {"groups": groups})
    assert api.get_report()["profit"] == 40 + 20
