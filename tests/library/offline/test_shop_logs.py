"""Amounts, open windows and guardrails in `fit`, `plan`, `analyze` and `evaluate`."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import leafwise

START_TIME = datetime(2026, 3, 1, tzinfo=UTC)
DAY_COUNT = 10
AS_OF = START_TIME + timedelta(DAY_COUNT)
ROW_COUNT = 20_000
SPEC = {
    "name": "shop",
    "goal": "order",
    "window": "7d",
    "offers": [{"name": "coupon", "margin": 0.2}, {"name": "plain", "margin": 0.4}],
    "covariates": [{"name": "device", "levels": ["phone", "desktop"]}],
    "cost": 0.01,
}
GUARDRAILS = [{"goal": "unsubscribe", "max_increase": 0.002}]


def make_experiment(**fields):
    return leafwise.Experiment.from_dict(SPEC | fields)


@pytest.fixture(scope="module")
def log():
    """`coupon` converts 8% at once. `plain` converts 6% days later, and earns 1.5 times as much."""
    rng = np.random.default_rng(0)
    is_plain = rng.random(ROW_COUNT) < 0.5
    is_converted = rng.random(ROW_COUNT) < np.where(is_plain, 0.06, 0.08)
    days = rng.uniform(0, DAY_COUNT, ROW_COUNT)
    delays = np.where(is_plain, rng.uniform(0, 6, ROW_COUNT), rng.uniform(0, 0.1, ROW_COUNT))
    has_amount = is_converted & (rng.random(ROW_COUNT) < 0.8)
    decided_at = START_TIME.timestamp() + 86_400 * days
    return pl.DataFrame(
        {
            "device": rng.choice(["phone", "desktop"], ROW_COUNT),
            "offer": np.where(is_plain, "plain", "coupon"),
            "batch": days.astype(int),
            "probability": 0.5,
            "converted": is_converted,
            "value": np.where(has_amount, rng.gamma(4, 12.5, ROW_COUNT), np.nan),
            "unsubscribe": rng.random(ROW_COUNT) < np.where(is_plain, 0.05, 0.01),
            "decided_at": decided_at,
            "converted_at": np.where(is_converted, decided_at + 86_400 * delays, np.nan),
        }
    ).fill_nan(None)


def select_mature(log):
    return log.filter(pl.col("batch") < DAY_COUNT - 7).drop("decided_at", "converted_at")


def get_arms(policy):
    return [policy.fit.arms[arm] for arm in policy.fit.segments[0].arms]


def test_fit_learns_amounts_and_rates_from_open_windows(log):
    policy = leafwise.fit(make_experiment(), log, as_of=AS_OF)
    assert (policy.batch, policy.experiment.outcome) == (DAY_COUNT, "value")
    # The standard errors are 0.003 and 1.3. A blank amount read as 0 would give 40.
    assert [arm.rate for arm in get_arms(policy)] == pytest.approx([0.08, 0.06], abs=0.01)
    assert [arm.amount for arm in get_arms(policy)] == pytest.approx([50, 50], abs=4)
    assert all(curve.pending_trials > 6500 for curve in policy.fit.delays)
    assert policy.probabilities(log.head(1))[0, 1] > 0.8


@pytest.mark.parametrize(
    ("fields", "dropped_columns"),
    [({"open_windows": "wait"}, []), ({"model": "cart"}, []), ({}, ["converted_at"])],
)
def test_waiting_fit_equals_fit_of_mature_rows(log, fields, dropped_columns):
    experiment = make_experiment(**fields)
    policy = leafwise.fit(experiment, log.drop(dropped_columns), as_of=AS_OF)
    assert policy.fit == leafwise.fit(experiment, select_mature(log)).fit
    assert policy.batch == DAY_COUNT


def test_closed_windows_give_same_fit_as_no_times(log):
    timed, untimed = (
        leafwise.fit(make_experiment(), rows)
        for rows in (log, log.drop("decided_at", "converted_at"))
    )
    assert timed.fit.segments == untimed.fit.segments
    for field in ("alpha", "beta", "amount", "projection_variance"):
        expected = [getattr(arm, field) for arm in untimed.fit.arms]
        assert [getattr(arm, field) for arm in timed.fit.arms] == pytest.approx(expected)
    # This one is estimated from each row's mean amount, and delays divide the rows.
    expected = [arm.amount_variance for arm in untimed.fit.arms]
    assert [arm.amount_variance for arm in timed.fit.arms] == pytest.approx(expected, rel=1e-3)
    assert (len(timed.fit.delays), len(untimed.fit.delays)) == (2, 0)


def test_report_and_evaluation_use_mature_rows(log):
    experiment, mature = make_experiment(batches={"size": 2000, "count": 10}), select_mature(log)
    report = leafwise.analyze(experiment, log, as_of=AS_OF)
    expected = leafwise.analyze(experiment, mature)
    assert (report.units, report.pending) == (ROW_COUNT, ROW_COUNT - len(mature))
    assert (report.profit, report.effects) == (expected.profit, expected.effects)
    assert not report.final
    evaluation = leafwise.evaluate(experiment, log, "plain", as_of=AS_OF)
    assert evaluation == leafwise.evaluate(experiment, mature, "plain")
    assert evaluation.doubly_robust.value == pytest.approx(0.06 * 50 * 0.4, abs=0.3)


def test_budget_counts_pending_rows(log):
    with pytest.raises(leafwise.BadInput, match=r"5\.00 of the `budget` is left"):
        leafwise.plan(make_experiment(budget=205), log, size=10_000, as_of=AS_OF)


@pytest.mark.parametrize("dropped_columns", [[], ["probability", "batch"]])
def test_guardrail_suspends_most_profitable_offer(log, dropped_columns):
    experiment, rows = make_experiment(guardrails=GUARDRAILS), log.drop(dropped_columns)
    assert leafwise.fit(experiment, rows).probabilities(log.head(1))[0, 1] == 0
    plan = leafwise.plan(experiment, rows, size=10_000)
    assert "plain" not in {row.offer for row in plan.rows}
    assert any(note.startswith("Suspended 'plain': it violates") for note in plan.notes)
    report = leafwise.analyze(experiment, rows)
    assert [(result.offer, result.violated) for result in report.guardrails] == [("plain", True)]


def test_guardrail_ignores_pending_rows(log):
    experiment = make_experiment(guardrails=GUARDRAILS)
    plan = leafwise.plan(experiment, log, size=10_000, as_of=START_TIME + timedelta(6))
    assert "plain" in {row.offer for row in plan.rows}
    assert any("has no result for 'plain'" in note for note in plan.notes)


def test_guardrail_needs_its_column(log):
    experiment = make_experiment(guardrails=GUARDRAILS)
    with pytest.raises(leafwise.BadInput, match=r"no column 'unsubscribe'.*`guardrails`"):
        leafwise.fit(experiment, log.drop("unsubscribe"))
    assert leafwise.fit(experiment, pl.DataFrame(), as_of=AS_OF).batch == 0
