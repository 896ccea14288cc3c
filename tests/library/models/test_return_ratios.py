"""An offer is judged by a new unit's profit over all the trials that the offer causes."""

from dataclasses import replace

import numpy as np
import pytest

from leafwise import Policy
from leafwise.data.counts import Counts
from leafwise.models import fit_model
from leafwise.models.return_ratios import estimate_return_ratios
from leafwise.segmentation.rewards import compute_expected_profits
from support.returning_units import make_experiment, sample_cohorts

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MODEL_SETTINGS = [
    ("bayes", {}),
    ("best_offer", {}),
    ("best_offer", {"outcome": "value"}),
    ("best_offer", {"outcome": "value", "s2": 0.15}),
]
ONE_COHORT = [0.5, None]
EQUAL_RATES = [(0.1, 0.1), (0.1, 0.1)]


def fit_final_policy(experiment, counts):
    policy = Policy(experiment, fit_model(experiment, counts), batch=2, salt="", finished=True)
    return Policy.from_json(policy.to_json())


def estimate_unit_profits(experiment, counts):
    """Return the profit per unit by offer, of a fit that must have one segment."""
    [profits] = compute_expected_profits(experiment, fit_model(experiment, counts))
    return profits[:-1] * counts.units.sum() / counts.units[~counts.is_repeat].sum()


def add_covariate(counts, level):
    return replace(counts, covariates=np.full((len(counts.units), 1), float(level)))


@pytest.mark.parametrize(("model", "fields"), MODEL_SETTINGS)
@pytest.mark.parametrize("idle_share", [0, 0.1])
@pytest.mark.parametrize("lag", [0, 1])
def test_offer_that_brings_buyers_back_is_served(model, fields, idle_share, lag):
    # `b` brings back 30% of its units, who buy. `idle_share` of all units return without buying.
    rates = [(0.15, 0.05), (0, 0.3 / (0.3 + idle_share))]
    counts = sample_cohorts(ONE_COHORT, (idle_share, 0.3 + idle_share), rates, lag=lag)
    experiment = make_experiment(model, **fields)
    # The tolerances are about 3 standard errors.
    assert estimate_unit_profits(experiment, counts) == pytest.approx([0.15, 0.35], abs=0.04)
    decision = fit_final_policy(experiment, counts).decide({})
    assert decision.offer == "b"
    assert decision.expected_rate == pytest.approx(0.35 / (1.3 + idle_share), abs=0.03)


@pytest.mark.parametrize(("model", "fields"), MODEL_SETTINGS)
@pytest.mark.parametrize("later_share", [0.1, 0.9])
def test_offers_are_compared_at_equal_age(model, fields, later_share):
    rates = [(0.15, 0.05), (0, 0.75)]
    counts = sample_cohorts([0.5, 0.5, later_share], (0.1, 0.4), rates, size=30_000)
    profits = estimate_unit_profits(make_experiment(model, **fields), counts)
    # Two thirds of the units have had time to return.
    assert profits == pytest.approx([0.15, 0.05 + 0.3 * 2 / 3], abs=0.015)


@pytest.mark.parametrize("model", ["bayes", "best_offer"])
@pytest.mark.parametrize("cost", [0, 0.15])
def test_further_visits_without_conversions_lose_only_their_cost(model, cost):
    counts = sample_cohorts(ONE_COHORT, (0.2, 0.8), [(0.2, 0.2), (0.2, 0.05)], size=100_000)
    profits = estimate_unit_profits(make_experiment(model, cost=cost), counts)
    assert profits == pytest.approx([0.24 - 1.2 * cost, 0.24 - 1.8 * cost], abs=0.006)


@pytest.mark.parametrize("lag", [0, 1, 3])
@pytest.mark.parametrize("shares", [[0.5, 0.6, 0.7, 0.9, 0.9], [0.5, 0.1, 0.1, 0.1, 0.9]])
def test_changing_shares_are_not_mistaken_for_effect_on_returning(shares, lag):
    counts = sample_cohorts(shares, (0.4, 0.4), EQUAL_RATES, size=30_000, lag=lag)
    ratios = estimate_return_ratios(make_experiment("bayes"), counts)
    assert ratios.means == pytest.approx(1, abs=0.01)


def test_fresh_draws_give_no_offer_credit_for_returns():
    counts = sample_cohorts(ONE_COHORT, (0.1, 0.4), EQUAL_RATES)
    fit = fit_model(make_experiment("bayes", assignment_ttl="0s"), counts)
    assert [arm.relative_trials for arm in fit.arms] == [1, 1]


def test_targeting_frequent_visitors_is_not_mistaken_for_effect_on_returning():
    rare, frequent = (
        sample_cohorts([share, None], [probability] * 2, EQUAL_RATES, size=20_000)
        for share, probability in [(0.1, 0.1), (0.9, 0.8)]
    )
    counts = Counts.concatenate([add_covariate(rare, 0), add_covariate(frequent, 1)])
    fit = fit_model(make_experiment("bayes", 1), counts)
    assert [arm.relative_trials for arm in fit.arms] == pytest.approx([1] * len(fit.arms), abs=0.01)


def test_offer_is_served_only_to_segment_that_it_brings_back():
    rates = [(0.15, 0.05), (0.5, 0.5)]
    unaffected, affected = (
        sample_cohorts(ONE_COHORT, (0.1, probability), rates, size=10_000)
        for probability in (0.1, 0.6)
    )
    counts = Counts.concatenate([add_covariate(unaffected, 0), add_covariate(affected, 1)])
    policy = fit_final_policy(make_experiment("bayes", 1), counts)
    assert [policy.decide({"x0": level}).offer for level in ("no", "yes")] == ["a", "b"]
