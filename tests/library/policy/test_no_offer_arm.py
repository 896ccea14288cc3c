"""Policies, lists and plans serve an offer for what it adds to the no-offer arm."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise import Experiment, Policy
from leafwise.data.counts import Counts
from leafwise.planning.list_assignment import assign_list
from leafwise.planning.plan import build_plan
from leafwise.policy.stopping import FinishReason, get_finish_reason
from leafwise.policy.summary import summarize_segments
from leafwise.segmentation.segments import Arm, Segment, Segmentation, Split

LEVELS = ["loyal", "persuadable", "lukewarm"]
# By segment: the rates under `coupon` and under no offer. A coupon pays from a lift of 2 points.
RATES = [(0.30, 0.30), (0.12, 0.02), (0.25, 0.20)]
COUPON = {"name": "coupon", "value": 50, "cost": 1}
SUBTREE = Split("kind", yes=1, no=2, missing=False, among=("persuadable",))
TREE = Split("kind", yes=0, no=SUBTREE, missing=False, among=("loyal",))


def create_experiment(**fields):
    spec = {"name": "x", "goal": "order", "offers": [COUPON], "measure_no_offer": True}
    return Experiment.from_dict(
        spec | {"covariates": [{"name": "kind", "levels": LEVELS}]} | fields
    )


def create_fit(rates=RATES, *, has_control=False, unit_count=20_000, amounts=(None,) * 6):
    arms = tuple(
        Arm(rate * unit_count, (1 - rate) * unit_count, amount=amount)
        for rate, amount in zip(np.ravel(rates).tolist(), amounts, strict=True)
    )
    segments = tuple(
        Segment(level, 1 / 3, (2 * i, 2 * i + 1))
        if has_control
        else Segment(level, 1 / 3, (2 * i,), no_offer_arm=2 * i + 1)
        for i, level in enumerate(LEVELS)
    )
    return Segmentation(tree=TREE, segments=segments, arms=arms)


def create_policy(experiment=None, fit=None, batch=1, **options):
    experiment = experiment or create_experiment()
    return Policy(experiment, fit or create_fit(), batch=batch, salt="salt", **options)


def test_finished_policy_gives_no_offer_to_segment_that_buys_anyway():
    policy = create_policy(finished=True)
    offers = [policy.decide({"kind": level}, "unit").offer for level in LEVELS]
    assert offers == [None, "coupon", "coupon"]


def test_no_offer_is_randomized_with_its_total_probability():
    frame = pl.DataFrame({"kind": LEVELS * 4_000})
    decisions = create_policy().decide_many(frame).filter(pl.col("offer").is_null())
    assert decisions["randomized"].sum() == pytest.approx(1_200, abs=4 * 33)
    probabilities = dict(decisions.select("segment", "probability").unique().iter_rows())
    assert probabilities == pytest.approx({0: 0.9, 1: 0.1, 2: 0.1})


@pytest.mark.parametrize(
    ("limits", "batch", "expected_explore", "expected_loyal_share"),
    [
        ({}, 0, [0.5, 0.5], 0.5),
        ({"max_share": 0.3}, 0, [0.3, 0.7], 0.3),
        ({"min_share": 0.8}, 0, [0.8, 0.2], 0.8),
        ({"min_share": 0.4}, 1, [0.1, 0.1], 0.4),
        ({"min_share": 0.95}, 1, [0.1, 0.05], 0.95),
    ],
)
def test_share_constraints_hold(limits, batch, expected_explore, expected_loyal_share):
    policy = create_policy(create_experiment(offers=[COUPON | limits]), batch=batch)
    assert policy.explore_probabilities == pytest.approx(expected_explore)
    loyal_shares = policy.compute_segment_probabilities()[0]
    assert loyal_shares == pytest.approx([expected_loyal_share, 1 - expected_loyal_share])


def test_no_offer_arm_competes_under_exclude():
    experiment = create_experiment(offers=[COUPON, COUPON | {"name": "gift"}])
    fit = create_fit()
    segments = tuple(Segment(s.rule, s.share, s.arms * 2, s.no_offer_arm) for s in fit.segments)
    policy = create_policy(experiment, Segmentation(TREE, segments, fit.arms), finished=True)
    offers = [policy.decide({"kind": level}, "unit", ["gift"]).offer for level in LEVELS]
    assert offers == [None, "coupon", "coupon"]


def test_summary_has_amounts_and_no_offer_posterior():
    experiment = create_experiment(offers=["coupon"], outcome="value")
    loyal, *_ = summarize_segments(create_policy(experiment, create_fit(amounts=[40, 50] * 3)))
    assert (loyal.offers[0].amount, loyal.no_offer.amount) == (40, 50)
    assert (loyal.no_offer.alpha, loyal.no_offer.probability) == pytest.approx((6_000, 0.9))


def test_expected_loss_includes_uncertainty_against_no_offer():
    tied_policy = create_policy(fit=create_fit([(0.32, 0.30)] * 3, unit_count=1_000))
    difference_sd = 50 * np.sqrt((0.32 * 0.68 + 0.3 * 0.7) / 1_000)
    expected_loss = difference_sd / np.sqrt(2 * np.pi)
    assert tied_policy.strategy.compute_expected_loss() == pytest.approx(expected_loss, rel=0.1)


@pytest.mark.parametrize("has_control", [False, True])
def test_list_budget_goes_to_highest_incremental_return(has_control):
    control = [{"name": "none", "value": 50, "control": True}] * has_control
    policy = create_policy(
        create_experiment(offers=[COUPON, *control]), create_fit(has_control=has_control)
    )
    segments = np.arange(30_000) % 3
    draws = np.random.default_rng(0).random((2, len(segments)))
    assignments = assign_list(policy, segments, *draws, budget=10_000)
    is_mailed = assignments.offer == 0
    assert 9_800 <= assignments.cost.sum() == is_mailed.sum() <= 10_000
    assert set(segments[is_mailed & ~assignments.randomized]) == {1}
    # Exploration gets `gamma` of the budget, and no offer gets as many rows as the coupon.
    assert (assignments.randomized & ~is_mailed).sum() == pytest.approx(2_000, abs=4 * 43)
    for segment in range(3):
        is_unmailed = ~is_mailed[segments == segment]
        [probability] = set(assignments.probability[segments == segment][is_unmailed])
        assert is_unmailed.mean() == pytest.approx(probability, abs=4 * 0.005)


def test_plan_buys_highest_lift_and_has_no_ad_set_for_no_offer():
    rows = build_plan(create_policy(), 10_000).rows
    assert [(row.audience, row.offer, row.units, row.budget) for row in rows] == [
        ({"kind": ["persuadable"]}, "coupon", 8_000, 8_000),
        ({}, "coupon", 2_000, 2_000),
    ]


def test_plan_buys_highest_revenue():
    experiment = create_experiment(offers=["coupon"], outcome="value", measure_no_offer=False)
    arms = create_fit(amounts=[10, 0, 90, 0, 10, 0]).arms
    segments = tuple(Segment(level, 1 / 3, (2 * i,)) for i, level in enumerate(LEVELS))
    plan = build_plan(create_policy(experiment, Segmentation(TREE, segments, arms)), 10_000)
    assert (plan.rows[0].audience, plan.rows[0].units) == ({"kind": ["persuadable"]}, 8_000)


def test_stopping_rule_needs_mature_evidence():
    experiment = create_experiment(stop={"expected_loss": 0.01})
    mature = Counts(
        covariates=np.zeros((2, 1)),
        offer=np.arange(2),
        probability=np.full(2, 0.5),
        units=np.full(2, 500.0),
        conversions=np.full(2, 100.0),
    )
    counts = Counts.concatenate([mature, replace(mature, age=np.full(2, 0.5))])

    def get_reason(counts, mature_fit=None):
        return get_finish_reason(
            experiment, create_fit(), counts, 1, fit_counts=lambda _: mature_fit
        )

    assert get_reason(mature) == get_reason(counts, create_fit()) == FinishReason.STOPPING_RULE
    assert get_reason(counts, create_fit(unit_count=150)) is None
    assert get_reason(mature.filter_rows(mature.offer == 0)) is None


def test_returning_units_do_not_bias_no_offer_when_every_decision_is_resampled():
    """The offer has no effect. The 4,000 units that return convert at 2%, and new ones at 20%."""
    rng = np.random.default_rng(0)
    unit_ids = np.concatenate([np.arange(4000), np.arange(8000)])
    history = pl.DataFrame(
        {
            "unit_id": unit_ids,
            "batch": np.repeat([0, 1], [4000, 8000]),
            "offer": [["letter", None][draw] for draw in rng.integers(2, size=len(unit_ids))],
            "probability": 0.5,
            "randomized": True,
            "converted": rng.random(len(unit_ids)) < np.where(unit_ids < 4000, 0.02, 0.2),
        }
    )
    spec = {"name": "x", "goal": "order", "offers": ["letter"], "assignment_ttl": "0s"}
    letter, no_offer = leafwise.fit(leafwise.Experiment.from_dict(spec), history).fit.arms
    assert letter.rate == pytest.approx(no_offer.rate, rel=0.1)
