"""The default model, through `leafwise.fit`."""

import subprocess
import sys
from itertools import product

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise.planning.plan import build_plan
from support.paths import ROOT, get_reference_path

YES_NO = {"levels": ["no", "yes"]}
NUMBER = {"type": "number"}
IS_OFFER_A = pl.col("offer") == "a"


def make_experiment(offers="ab", covariates=(), **fields):
    covariates = [{"name": name} | settings for name, settings in dict(covariates).items()]
    spec = {"name": "x", "goal": "y", "offers": list(offers), "covariates": covariates}
    return leafwise.Experiment.model_validate(spec | fields)


def sample_units(experiment, unit_count, rng):
    columns = {}
    for covariate in experiment.covariates:
        if covariate.levels:
            columns[covariate.name] = rng.choice(covariate.levels, unit_count)
        else:
            columns[covariate.name] = rng.uniform(0, 100, unit_count)
    columns["offer"] = rng.choice(experiment.offer_names, unit_count)
    columns["randomized"] = np.ones(unit_count, bool)
    return pl.DataFrame(columns)


def sample_conversions(frame, rate, rng):
    uniform_draws = pl.Series(rng.random(len(frame)))
    return frame.with_columns(converted=uniform_draws < rate)


def fit_simulated_policy(experiment, rate, unit_count=40_000, seed=0):
    rng = np.random.default_rng(seed)
    frame = sample_conversions(sample_units(experiment, unit_count, rng), rate, rng)
    return leafwise.fit(experiment, frame)


def make_count_frame(rows, *columns):
    names = [*columns, "offer", "impressions", "conversions"]
    return pl.DataFrame(rows, names, orient="row").with_columns(randomized=True)


def get_modal_offer(policy, **context):
    names = [covariate.name for covariate in policy.experiment.covariates]
    columns = {name: [context.get(name)] for name in names} if context else {"unit_id": ["u"]}
    probabilities = policy.probabilities(pl.DataFrame(columns))[0]
    return [*policy.experiment.offer_names, None][probabilities.argmax()]


def get_sorted_rules(policy):
    return sorted(segment.rule for segment in policy.fit.segments)


def select_value(condition, then, otherwise):
    return pl.when(condition).then(then).otherwise(otherwise)


def test_default_model_is_bayes():
    assert make_experiment().model == "bayes"


def test_fit_finds_interaction_without_main_effect():
    experiment = make_experiment(covariates={"member": YES_NO, "noise": NUMBER})
    policy = fit_simulated_policy(
        experiment, select_value((pl.col("member") == "yes") == IS_OFFER_A, 0.04, 0.03)
    )
    assert get_sorted_rules(policy) == ["member in [no]", "member in [yes]"]
    offers = [get_modal_offer(policy, member=member, noise=5) for member in ("yes", "no")]
    assert offers == ["a", "b"]


def test_fit_finds_two_covariate_interaction():
    experiment = make_experiment(covariates={"p": YES_NO, "q": YES_NO, "noise": NUMBER})
    policy = fit_simulated_policy(
        experiment, select_value((pl.col("p") == pl.col("q")) == IS_OFFER_A, 0.05, 0.03)
    )
    pairs = product(["no", "yes"], repeat=2)
    assert [get_modal_offer(policy, p=p, q=q, noise=5) for p, q in pairs] == ["a", "b", "b", "a"]


def test_offer_share_does_not_increase_with_cost():
    frame = make_count_frame([("a", 3000, 90), ("b", 3000, 95), ("c", 3000, 130)])
    shares = []
    for cost in np.linspace(0, 0.05, 11):
        policy = leafwise.fit(make_experiment(["a", "b", {"name": "c", "cost": cost}]), frame)
        shares.append(policy.compute_segment_probabilities()[0, 2])
    assert shares[0] > 0.8
    assert shares == sorted(shares, reverse=True)
    assert shares[-1] == pytest.approx(0.2 / 3)


def test_offer_ranking_is_robust_to_base_rate_drift():
    rows = [(0, "a", 20_000, 800), (0, "b", 20_000, 1000)]
    rows += [(1, "a", 10_000, 200), (1, "b", 90_000, 2250)]  # pooled, a has 3.3% and b 3.0%
    arm_a, arm_b = leafwise.fit(make_experiment(), make_count_frame(rows, "batch")).fit.arms
    assert (arm_a.rate, arm_b.rate) == pytest.approx((0.02, 0.025), rel=0.06)


@pytest.mark.parametrize(("covariate_count", "unit_count"), [(2, 3000), (2, 40_000), (8, 20_000)])
def test_homogeneous_population_rarely_gets_segments(covariate_count, unit_count):
    covariates = {f"x{index}": NUMBER if index % 2 else YES_NO for index in range(covariate_count)}
    policies = [
        fit_simulated_policy(make_experiment("abc", covariates), 0.02, unit_count, seed)
        for seed in range(40)
    ]
    assert sum(get_sorted_rules(policy) == ["everyone"] for policy in policies) >= 36


def test_weak_signal_gives_preliminary_segments_while_batches_remain():
    rows = [("yes", "a", 1000, 26), ("yes", "b", 1000, 17), ("no", "a", 1000, 17)]
    frame = make_count_frame([*rows, ("no", "b", 1000, 26)], "member")
    early, last, open_ended = (
        leafwise.fit(
            make_experiment(covariates={"member": YES_NO}, batches={"count": count}), frame
        )
        for count in (4, 1, None)
    )
    assert (len(get_sorted_rules(early)), get_sorted_rules(last), get_sorted_rules(open_ended)) == (
        2,
        ["everyone"],
        ["everyone"],
    )
    assert "provisional" in early.fit.caveat
    assert last.fit.caveat is None


@pytest.mark.parametrize("seed", range(5))
def test_plan_targets_high_rate_audience(seed):
    experiment = make_experiment(
        "abc", dict.fromkeys("pqr", YES_NO) | {"noise": NUMBER}, cost=0.001
    )
    is_high_rate = pl.all_horizontal(pl.col(name) == "yes" for name in "pqr")
    policy = fit_simulated_policy(
        experiment,
        select_value(IS_OFFER_A, 0.012, 0.008) * select_value(is_high_rate, 3, 1),
        60_000,
        seed,
    )
    adaptive_rows = [row for row in build_plan(policy, 100_000).rows if not row.randomized]
    high_rate_rule = "p in [yes] and q in [yes] and r in [yes]"
    assert (
        sum(row.units for row in adaptive_rows if row.rule.startswith(high_rate_rule))
        >= 0.8 * 80_000
    )


def test_plan_ranks_audiences_by_observed_cost():
    rows = [(member, offer, 50_000, 1000) for member in ("no", "yes") for offer in "ab"]
    frame = make_count_frame(rows, "member").with_columns(
        spend=select_value(pl.col("member") == "yes", 750, 250)
    )
    policy = leafwise.fit(make_experiment(covariates={"member": YES_NO}), frame)
    assert {row.rule for row in build_plan(policy, 1000).rows if not row.randomized} == {
        "member in [no]"
    }
    assert sorted(arm.cost for arm in policy.fit.arms) == pytest.approx(
        [0.005, 0.005, 0.015, 0.015], rel=0.01
    )


def test_fit_rounds_thresholds_and_ignores_correlated_proxy():
    experiment, rng = (
        make_experiment(covariates={"income": NUMBER, "proxy": NUMBER}),
        np.random.default_rng(0),
    )
    frame = sample_units(experiment, 60_000, rng).with_columns(
        income=1000 * pl.col("income"), proxy=pl.col("income") + pl.col("proxy")
    )
    rate = select_value((pl.col("income") < 50_000) == IS_OFFER_A, 0.3, 0.15)
    policy = leafwise.fit(experiment, sample_conversions(frame, rate, rng))
    assert get_sorted_rules(policy) == ["income < 50000", "income >= 50000"]


def test_missing_values_form_segment():
    experiment, rng = make_experiment(covariates={"age": NUMBER}), np.random.default_rng(0)
    frame = sample_units(experiment, 30_000, rng)
    frame = frame.with_columns(
        age=select_value(pl.Series(rng.random(len(frame)) < 0.3), None, "age")
    )
    rate = select_value(pl.col("age").is_null() == IS_OFFER_A, 0.08, 0.04)
    policy = leafwise.fit(experiment, sample_conversions(frame, rate, rng))
    assert get_sorted_rules(policy) == ["age is missing", "age is not missing"]


def test_high_cardinality_factor_gives_few_segments():
    levels = [f"s{index:03}" for index in range(120)]
    rate = select_value(pl.col("state").is_in(levels[::3]) == IS_OFFER_A, 0.2, 0.1)
    policy = fit_simulated_policy(
        make_experiment(covariates={"state": {"levels": levels}}), rate, 100_000
    )
    is_correct = [
        get_modal_offer(policy, state=level) == ("a" if index % 3 == 0 else "b")
        for index, level in enumerate(levels)
    ]
    assert sum(is_correct) >= 118
    assert len(get_sorted_rules(policy)) <= 6


@pytest.mark.parametrize("has_control", [False, True])
def test_unprofitable_segment_gets_control_or_no_offer(has_control):
    offers = [{"name": "a", "cost": 0.05}]
    if has_control:
        offers.append({"name": "baseline", "control": True})
    rate = select_value(IS_OFFER_A, select_value(pl.col("member") == "yes", 0.15, 0.03), 0.01)
    policy = fit_simulated_policy(make_experiment(offers, {"member": YES_NO}), rate)
    assert get_modal_offer(policy, member="yes") == "a"
    assert get_modal_offer(policy, member="no") == ("baseline" if has_control else None)


def test_offers_are_compared_within_batches():
    rows = [(0, "old", 30_000, 1500), (0, "a", 30_000, 1800)]
    rows += [(1, "a", 30_000, 900), (1, "new", 30_000, 1080)]
    policy = leafwise.fit(
        make_experiment(["old", "a", "new", "untried"]), make_count_frame(rows, "batch")
    )
    old, continuing, new, untried = policy.fit.arms
    assert (old.rate, continuing.rate, new.rate) == pytest.approx((0.025, 0.03, 0.036), rel=0.07)
    assert untried.alpha < 2
    assert get_modal_offer(policy) == "new"


def test_half_life_discounts_old_batches():
    rows = [(batch, "a", 5000, 300 if batch < 57 else 200) for batch in range(60)]
    frame = make_count_frame(rows + [(batch, "b", 5000, 250) for batch in range(60)], "batch")
    policy = leafwise.fit(make_experiment(half_life=1), frame)
    assert get_modal_offer(policy) == "b"
    assert policy.fit.arms[1].alpha < leafwise.fit(make_experiment(), frame).fit.arms[1].alpha / 10


def test_fit_is_invariant_to_row_order_and_aggregation():
    experiment, rng = (
        make_experiment(covariates={"member": YES_NO, "age": NUMBER}),
        np.random.default_rng(0),
    )
    frame = sample_units(experiment, 20_000, rng).with_columns(pl.col("age").round())
    frame = sample_conversions(frame, select_value(IS_OFFER_A, pl.col("age") / 500, 0.1), rng)
    aggregated = frame.group_by("member", "age", "offer", "randomized").agg(
        impressions=pl.len(), conversions=pl.col("converted").sum()
    )
    first, *others = (
        leafwise.fit(experiment, data).fit for data in (frame, frame.reverse(), aggregated)
    )
    assert len(first.segments) > 1
    assert others == [first, first]


@pytest.mark.parametrize(
    ("units", "conversions"), [(1, 0), (1, 1), (500, 0), (500, 500), (10**12, 10**6)]
)
def test_extreme_counts_give_valid_probabilities(units, conversions):
    rows = [(member, offer, units, conversions) for member in ("no", "yes") for offer in "ab"]
    policy = leafwise.fit(
        make_experiment(covariates={"member": YES_NO}), make_count_frame(rows, "member")
    )
    assert policy.compute_segment_probabilities() == pytest.approx(
        np.array([[0.5, 0.5, 0]]), abs=0.01
    )


def test_spread_changes_probabilities_but_not_posterior():
    frame = make_count_frame([("a", 4000, 200), ("b", 4000, 215)])
    sharpened, unscaled, no_exploration = (
        leafwise.fit(make_experiment(**fields), frame)
        for fields in ({}, {"spread": 1}, {"gamma": 0})
    )
    assert sharpened.fit == unscaled.fit
    assert no_exploration.exploit_probabilities == unscaled.exploit_probabilities
    assert 0.5 < unscaled.exploit_probabilities[0][1] < 0.8 < sharpened.exploit_probabilities[0][1]


def test_hillstrom_fit_finds_womens_email_lift():
    frame = pl.read_csv(get_reference_path("data/hillstrom.csv.gz"), infer_schema_length=None)
    policy = leafwise.fit(leafwise.Experiment.load(ROOT / "examples/hillstrom.yaml"), frame)
    arms = policy.fit.arms
    rates = np.array([[arms[arm].rate for arm in segment.arms] for segment in policy.fit.segments])
    lift = (rates[:, 1] - rates[:, 0])[policy.decide_many(frame)["segment"]]
    bought_womens = frame["womens"].to_numpy() == 1
    assert lift[bought_womens].mean() > 0.05 > 0.025 > lift[~bought_womens].mean()


def test_segment_rates_are_unbiased_with_small_high_rate_segment():
    scores, offer = np.repeat((np.arange(1000) + 0.5) / 1000, 2), np.tile([0, 1], 1000)
    rates = np.where(scores > 0.97, 0.17 + 0.06 * offer, 0.005 - 0.002 * offer)
    frame = pl.DataFrame({"score": scores, "offer": np.array(["a", "b"])[offer]}).with_columns(
        impressions=8000,
        conversions=np.random.default_rng(0).binomial(8000, rates),
        randomized=True,
    )
    covariates = [{"name": "score", "type": "number"}]
    spec = {"name": "x", "goal": "click", "offers": ["a", "b"], "covariates": covariates}
    policy = leafwise.fit(leafwise.Experiment.from_dict(spec), frame)
    row_segments = policy.decide_many(frame)["segment"].to_numpy()
    for segment_index, segment in enumerate(policy.fit.segments):
        for offer_index, arm in enumerate(segment.arms):
            expected_rate = rates[(row_segments == segment_index) & (offer == offer_index)].mean()
            assert policy.fit.arms[arm].rate == pytest.approx(expected_rate, rel=0.08)


def test_regret_benchmark_ranks_bayes_above_logistic():
    flags = ["--markets", "segments", "--seeds", "0:3", "--learners", "bayes", "logistic_greedy"]
    table = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/regret/score.py", *flags], text=True
    )
    bayes_regret, logistic_regret = (float(line.split("|")[2]) for line in table.splitlines()[2:4])
    assert bayes_regret < logistic_regret < 1
