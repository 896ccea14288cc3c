"""Incremental profit, and the rest of the report where units that get no offer also convert."""

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise import BadInput, Experiment
from leafwise.data.counts import Counts
from leafwise.reporting.dataset import AnalysisDataset, BatchStartState
from leafwise.reporting.incremental_profit import estimate_incremental_profit
from leafwise.segmentation.segments import Segmentation

VALUE, COST = 20.0, 0.5
LIFTS = np.array([[0.01, 0.05, 0.0], [0.0, 0.01, 0.0]])  # by (member, arm), with the baseline last
BASE_RATES = np.array([0.02, 0.2])  # by member
DRIFT = (1.0, 2.0, 0.6)  # the multiplier of the base rates in each batch
UNIFORM = [[1 / 3] * 3] * 2
TARGETED = [[0.1, 0.8, 0.1], [0.1, 0.1, 0.8]]
NO_BASELINE = [[0.5, 0.5, 0.0]] * 2


def make_experiment(*, control=False, **fields):
    offers = [{"name": name, "value": VALUE} for name in "ab"]
    if control:
        offers.append({"name": "none", "value": VALUE, "cost": 0, "control": True})
    spec = {"name": "x", "goal": "order", "offers": offers, "cost": COST}
    covariates = [{"name": "member", "levels": ["no", "yes"]}]
    return Experiment.from_dict(spec | {"covariates": covariates} | fields)


def simulate_log(rng, policies, size):
    """Return a row per unit. `policies` has each batch's probabilities by (member, arm)."""
    batch = np.repeat(np.arange(len(policies)), size)
    member = (rng.random(len(batch)) < 0.3).astype(int)
    probabilities = np.array(policies)[batch, member]
    explore_shares = np.array(policies).min(axis=1)[batch]
    arm = (rng.random(len(batch))[:, None] > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)
    probability, explore_share = (
        p[np.arange(len(arm)), arm] for p in (probabilities, explore_shares)
    )
    rate = BASE_RATES[member] * np.array(DRIFT)[batch] + LIFTS[member, arm]
    return pl.DataFrame(
        {
            "batch": batch,
            "member": member,
            "arm": arm,
            "probability": probability,
            "randomized": rng.random(len(arm)) * probability < explore_share,
            "converted": rng.random(len(arm)) < rate,
            "gain": VALUE * LIFTS[member, arm] - COST * (arm < 2),
        }
    )


def to_history(log, baseline=None):
    return log.with_columns(
        offer=pl.Series(["a", "b", baseline]).gather(log["arm"]),
        member=pl.Series(["no", "yes"]).gather(log["member"]),
    ).drop("arm", "gain")


def estimate_from_log(experiment, log, *, final=True, clusters=None):
    """Estimate without refitting, as for a running system whose policies had one segment."""
    columns = {name: log[name].to_numpy() for name in log.columns}
    conversions, spend = columns["converted"].astype(float), COST * (columns["arm"] < 2)
    counts = Counts(
        covariates=columns["member"][:, None].astype(float),
        offer=columns["arm"],
        batch=columns["batch"],
        probability=columns["probability"],
        randomized=columns["randomized"],
        cluster=clusters,
        units=np.ones(len(log)),
        conversions=conversions,
        spend=spend,
        spend_squared=spend**2,
        converted_spend=spend * conversions,
    )
    start_state = BatchStartState({}, Segmentation.create_uniform_prior(experiment))
    dataset = AnalysisDataset(experiment, counts, lambda _: start_state)
    return estimate_incremental_profit(dataset, final=final)


@pytest.mark.parametrize("control", [False, True])
def test_estimate_is_unbiased_and_covered_under_drift_and_targeting(control):
    experiment, rng = (
        make_experiment(control=control, measure_no_offer=True),
        np.random.default_rng(0),
    )
    errors, is_covered = [], []
    for _ in range(150):
        log = simulate_log(rng, [UNIFORM, TARGETED, TARGETED], 1000)
        result, expected = estimate_from_log(experiment, log), log["gain"].sum()
        errors.append(result.estimate - expected)
        is_covered.append(result.low < expected < result.high)
    assert abs(np.mean(errors)) < 3 * np.std(errors) / len(errors) ** 0.5
    assert np.mean(is_covered) > 0.95 - 2.5 * (0.05 * 0.95 / len(errors)) ** 0.5
    assert result.high - result.low < 1.3 * 2 * 1.96 * np.std(errors)


def test_estimate_omits_batches_and_segments_without_baseline():
    only_members = [NO_BASELINE[0], [0.25, 0.25, 0.5]]
    log = simulate_log(np.random.default_rng(1), [NO_BASELINE, only_members, TARGETED], 8000)
    result = estimate_from_log(make_experiment(measure_no_offer=True), log)
    covered = log.filter(pl.col("batch") + pl.col("member") >= 2)
    assert (result.observations, result.uncovered_observations) == (
        len(covered),
        len(log) - len(covered),
    )
    assert result.low < covered["gain"].sum() < result.high


def test_interval_widens_before_the_end_and_for_repeated_units():
    experiment = make_experiment(measure_no_offer=True, batches={"size": 3000, "count": 1})
    log = simulate_log(np.random.default_rng(2), [UNIFORM], 3000)
    repeated = pl.concat([log] * 4)
    final, interim, clustered = (
        result.high - result.low
        for result in (
            estimate_from_log(experiment, log),
            estimate_from_log(experiment, log, final=False),
            estimate_from_log(experiment, repeated, clusters=np.tile(np.arange(3000) % 256, 4)),
        )
    )
    assert interim / final == pytest.approx(3.04 / 1.96, rel=0.05)
    assert clustered / final == pytest.approx(4, rel=0.15)  # 2 for independent decisions


def test_baseline_without_conversions_has_uncertainty():
    log = simulate_log(np.random.default_rng(3), [[[0.495, 0.495, 0.01]] * 2], 2000)
    log = log.with_columns(converted=pl.col("converted") & (pl.col("arm") < 2))
    result = estimate_from_log(make_experiment(), log)
    assert result.estimate == pytest.approx(
        VALUE * log["converted"].sum() - COST * (log["arm"] < 2).sum()
    )
    # About 20 units with no conversion cannot exclude a base rate of 10%.
    assert result.low < result.estimate - 0.1 * VALUE * len(log)


@pytest.fixture(scope="module")
def late_arm_log():
    """Return a log whose no-offer arm starts in batch 1, when the base rates double."""
    return simulate_log(np.random.default_rng(4), [NO_BASELINE, TARGETED, TARGETED], 20_000)


def test_report_measures_no_offer_as_an_arm(late_arm_log):
    history = to_history(late_arm_log)
    report = leafwise.analyze(make_experiment(), history, final=True)
    later = late_arm_log.filter(pl.col("batch") > 0)
    incremental = report.incremental_profit
    standard_error = (incremental.high - incremental.low) / 3.92
    assert incremental.estimate == pytest.approx(later["gain"].sum(), abs=3 * standard_error)
    assert incremental.high < report.profit / 3
    assert "Against giving everyone no offer, the incremental profit is +" in " ".join(
        report.summary
    )
    assert "covers 40,000 of 60,000 units" in " ".join(report.summary)
    mailed, unmailed = (history.filter(pl.col("offer").is_null() == flag) for flag in (False, True))
    assert report.no_offer_outcomes.conversions == unmailed["converted"].sum()
    assert report.profit == pytest.approx(VALUE * mailed["converted"].sum() - COST * len(mailed))
    assert sum(batch.profit for batch in report.batches) == pytest.approx(report.profit)
    assert report.randomized_units == history["randomized"].sum()
    assert [check.name for check in report.checks if not check.ok] == ["drift"]

    lifts = [0.7, 0.3] @ LIFTS
    for effect, lift in zip(report.effects[1:], lifts[:2], strict=True):
        assert effect.baseline == "(no offer)"
        assert effect.low < lift < effect.high
    uniform = report.benchmarks.scientist
    gain = (later["gain"].sum() - len(later) * (VALUE * lifts.mean() - COST * 2 / 3)) / 60_000
    assert uniform.delta == pytest.approx(gain, abs=3 * uniform.se)
    base_profit = VALUE * np.mean(DRIFT[1:]) * ([0.7, 0.3] @ BASE_RATES)
    value = report.policy_value.doubly_robust
    assert value.low < base_profit + 0.8 * 0.7 * 0.5 < value.high


def test_rule_that_gives_no_offer_earns_the_base_rate(late_arm_log):
    expected = VALUE * np.mean(DRIFT[1:]) * ([0.7, 0.3] @ BASE_RATES)
    later = late_arm_log.filter(pl.col("batch") > 0)
    for result in (
        leafwise.evaluate(make_experiment(), to_history(late_arm_log), None),
        leafwise.evaluate(make_experiment(control=True), to_history(later, "none"), None),
    ):
        assert result.units == 40_000
        for value in (result.ips, result.snips, result.doubly_robust):
            assert value.value == pytest.approx(expected, abs=3 * value.se)


def test_units_left_out_by_a_budget_are_a_baseline():
    log = simulate_log(np.random.default_rng(5), [[[0.2, 0.2, 0.6]] * 2], 20_000)
    history = to_history(log.with_columns(randomized=pl.col("arm") < 2))
    report = leafwise.analyze(make_experiment(), history, final=True)
    assert report.incremental_profit.low < log["gain"].sum() < report.incremental_profit.high
    assert [effect.significant for effect in report.effects[1:]] == [False, True]
    assert all(check.ok for check in report.checks)


def test_hand_picked_units_are_no_baseline():
    log = simulate_log(np.random.default_rng(6), [[NO_BASELINE[0], [0.0, 0.0, 1.0]]], 4000)
    history = to_history(log.with_columns(randomized=pl.col("arm") < 2))
    report = leafwise.analyze(make_experiment(), history)
    assert (report.incremental_profit.estimate, report.incremental_profit.low) == (None, None)
    assert "at random, with a logged probability" in report.incremental_profit.reason
    assert "the incremental profit is unknown" in " ".join(report.summary)
    assert len(report.effects) == 1
    with pytest.raises(BadInput, match="no offer"):
        leafwise.evaluate(make_experiment(), history, None)


def test_covariate_dependent_no_offer_fails_balance_check():
    log = simulate_log(np.random.default_rng(7), [[[0.4, 0.4, 0.2], [0.2, 0.2, 0.6]]], 3000)
    report = leafwise.analyze(make_experiment(), to_history(log.with_columns(randomized=True)))
    assert "balance" in [check.name for check in report.checks if not check.ok]
