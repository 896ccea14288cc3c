"""Every model prices a shown trial as the report does."""

from dataclasses import replace

import numpy as np
import pytest

from leafwise import Policy
from leafwise.data.counts import Counts
from leafwise.models import MODELS, fit_model
from leafwise.planning.list_assignment import assign_list
from leafwise.planning.plan import build_plan
from leafwise.policy.summary import summarize_segments
from leafwise.segmentation.rewards import get_trial_costs
from support.returning_units import make_experiment

TRIAL_COUNT = 20_000
SPEC_COST = 0.05
REPORTED_COST = 0.01


def sample_trials(mean_impressions, costed_share=0.0, rates=(0.2, 0.2), downsampling_factor=1):
    """Return a row per trial. `mean_impressions` and `rates` are by level of the covariate."""
    rng = np.random.default_rng(0)
    level = rng.integers(2, size=TRIAL_COUNT)
    impressions = 1.0 + rng.poisson(np.take(mean_impressions, level) - 1)
    costed = rng.binomial(impressions.astype(np.int64), costed_share).astype(float)
    converted = rng.random(TRIAL_COUNT) < np.take(rates, level)
    is_sampled = np.arange(TRIAL_COUNT) % downsampling_factor == 0
    spend = costed * REPORTED_COST + (impressions - costed) * SPEC_COST
    counts = Counts(
        covariates=level[:, None].astype(float),
        offer=rng.integers(2, size=TRIAL_COUNT),
        randomized=np.ones(TRIAL_COUNT, bool),
        units=np.ones(TRIAL_COUNT),
        conversions=converted.astype(float),
        impressions=np.where(is_sampled, impressions, 1.0),
        spend=spend,
        spend_squared=spend**2,
        costed_impressions=costed * is_sampled,
        observed_cost=costed * is_sampled * REPORTED_COST,
    )
    return counts.filter_rows(is_sampled | converted)


def make_priced_experiment(model, cost=SPEC_COST):
    return make_experiment(model, 0 if model == "best_offer" else 1, cost=cost, gamma=0)


def fit_policy(model, counts):
    experiment = make_priced_experiment(model)
    return Policy(experiment, fit_model(experiment, counts), batch=1, salt="", finished=True)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("impressions", "costed_share"), [(1, 0.002), (5, 0), (5, 0.5), (5, 1)])
def test_trial_cost_follows_spec_cost_without_refit(model, impressions, costed_share):
    fit = fit_policy(model, sample_trials([impressions] * 2, costed_share)).fit
    for cost in SPEC_COST, 0.5, 0:
        expected = impressions * (costed_share * REPORTED_COST + (1 - costed_share) * cost)
        costs = get_trial_costs(make_priced_experiment(model, cost), fit)[:, :-1]
        assert costs == pytest.approx(expected, rel=0.025, abs=2e-5)  # about 4 standard errors


@pytest.mark.parametrize("model", MODELS)
def test_single_impressions_keep_exact_costs(model):
    unpriced, priced = (fit_policy(model, sample_trials([1, 1], share)).fit for share in (0, 1))
    assert {(arm.cost, arm.get_cost(0.3)) for arm in unpriced.arms} == {(None, 0.3)}
    assert all(arm.get_cost(0.3) == arm.cost == pytest.approx(REPORTED_COST) for arm in priced.arms)


@pytest.mark.parametrize(("impressions", "costed_share"), [(1, 1), (1, 0.5), (5, 0.5), (5, 0)])
def test_trial_cost_is_unbiased_under_downsampling(impressions, costed_share):
    experiment = make_priced_experiment("bayes")
    counts = sample_trials([impressions] * 2, costed_share, downsampling_factor=4)
    fit = fit_model(experiment, counts, 4)
    expected = impressions * (costed_share * REPORTED_COST + (1 - costed_share) * SPEC_COST)
    assert get_trial_costs(experiment, fit)[:, :-1] == pytest.approx(expected, rel=0.05)
    assert all(arm.uncosted_share == 0 for arm in fit.arms) == (costed_share in (0, 1))


def test_bayes_gives_heavy_visitors_no_offer():
    policy = fit_policy("bayes", sample_trials([1, 10]))
    assert policy.decide({"x0": "no"}).offer is not None
    assert policy.decide({"x0": "yes"}).offer is None
    costs = np.sort(get_trial_costs(policy.experiment, policy.fit)[:, :-1], axis=0)
    assert costs == pytest.approx(np.array([[0.05, 0.05], [0.5, 0.5]]), rel=0.02)


def test_cart_splits_at_break_even_rate_of_trial():
    policy = fit_policy("cart", sample_trials([5, 5], rates=(0.1, 0.5)))
    assert policy.decide({"x0": "no"}).offer is None
    assert policy.decide({"x0": "yes"}).offer is not None


def test_best_offer_prefers_offer_with_fewer_impressions():
    counts = sample_trials([1, 1], rates=(0.2, 0.3))
    counts = replace(counts, offer=counts.covariates[:, 0].astype(np.int64))
    assert fit_policy("best_offer", counts).decide({}).offer == "b"
    counts = replace(counts, impressions=1.0 + 4 * counts.offer)
    assert fit_policy("best_offer", counts).decide({}).offer == "a"


@pytest.mark.parametrize("model", MODELS)
def test_bids_are_per_impression_and_budgets_per_trial(model):
    fitted = fit_policy(model, sample_trials([10, 10], rates=(0.8, 0.8)))
    policy = Policy.from_json(fitted.to_json())
    decision = policy.decide({"x0": "no"})
    assert decision.expected_value == decision.expected_rate == pytest.approx(0.08, rel=0.025)
    summary = summarize_segments(policy)[0].offers[0]
    assert summary.alpha / (summary.alpha + summary.beta) == pytest.approx(0.8, rel=0.025)
    assert summary.impressions_per_trial == pytest.approx(10, rel=0.025)

    assert sum(row.budget for row in build_plan(policy, 1000).rows) == pytest.approx(500, rel=0.025)
    draws = np.random.default_rng(0).random((2, 1000))
    assignments = assign_list(policy, np.zeros(1000, np.int64), *draws, budget=100)
    assert 150 < (assignments.offer != policy.experiment.no_offer_index).sum() <= 205


def test_best_offer_posterior_includes_noise_in_impression_counts():
    counts = sample_trials([20, 20], rates=(0.001, 0.001))
    standard_error = SPEC_COST * (19 / (TRIAL_COUNT / 2)) ** 0.5  # of a mean of Poisson counts
    sds = fit_policy("best_offer", counts).fit.posterior.sds
    assert sds == pytest.approx([standard_error] * 2, rel=0.05)
