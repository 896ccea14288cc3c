"""Repeat trials neither bias the models nor make them overconfident."""

from dataclasses import replace

import numpy as np
import pytest

from leafwise import Policy
from leafwise.data.counts import Counts
from leafwise.data.design_effect import estimate_design_effect
from leafwise.models import fit_model
from leafwise.policy.stopping import FinishReason, get_finish_reason
from leafwise.segmentation.rewards import compute_expected_profits
from support.returning_units import ReturningMarket, make_experiment

STRATIFYING_MODELS = ["bayes", "best_offer"]
EQUAL_SHARES = (0.5, 0.5)


def make_counts(rows, covariate_count=0):
    """Each row is (batch, offer, is_repeat, trials, conversions, impressions, *covariates)."""
    table = np.array(rows, float)
    batch, offer, is_repeat, units, conversions, impressions = table.T[:6]
    return Counts(
        covariates=table[:, 6 : 6 + covariate_count],
        offer=offer.astype(np.int64),
        batch=batch.astype(np.int64),
        randomized=is_repeat == 0,
        is_repeat=is_repeat == 1,
        units=units,
        conversions=conversions,
        impressions=impressions,
    )


def estimate_profits(experiment, counts):
    """Return the profit per trial by offer, of a fit that must have one segment."""
    [profits] = compute_expected_profits(experiment, fit_model(experiment, counts))
    return profits[:-1]


def run_uniform_batches(market):
    return [market.run_batch(1000, EQUAL_SHARES) for _ in range(6)][-1]


def remove_conversion_pairs(counts):
    return replace(counts, repeat_conversion_pairs=np.zeros(len(counts.units)))


@pytest.mark.parametrize("model", STRATIFYING_MODELS)
@pytest.mark.parametrize(("rate_ratio", "later_shares"), [(1 / 3, (0.9, 0.1)), (3, (0.1, 0.9))])
def test_changing_shares_do_not_favor_worse_offer(model, rate_ratio, later_shares):
    market = ReturningMarket((0.05, 0.06), repeat_rate_ratio=rate_ratio)
    for shares in [later_shares[::-1]] * 2 + [later_shares] * 2:
        counts = market.run_batch(40_000, shares)
    experiment = make_experiment(model)
    worse, better = estimate_profits(experiment, counts)
    assert better / worse == pytest.approx(1.2, abs=0.1)  # about 3 standard errors

    unmarked = replace(counts, is_repeat=np.zeros(len(counts.units), bool))
    worse, better = estimate_profits(experiment, remove_conversion_pairs(unmarked))
    assert worse > better


@pytest.mark.parametrize("model", STRATIFYING_MODELS)
@pytest.mark.parametrize("repeat_conversions", [0, 200, 2400])
def test_batch_of_only_repeat_trials_gives_reported_profit(model, repeat_conversions):
    rows = [(0, offer, False, 4000, 800, 4000) for offer in (0, 1)]
    rows += [(1, offer, True, 4000, repeat_conversions, 36_000) for offer in (0, 1)]
    expected = (800 + repeat_conversions - 0.05 * 40_000) / 8000
    profits = estimate_profits(make_experiment(model, cost=0.05), make_counts(rows))
    assert profits == pytest.approx([expected] * 2, abs=0.003)


def test_half_life_does_not_discount_share_of_first_trials():
    rows = [(0, offer, False, 40_000, 8000, 40_000) for offer in (0, 1)]
    rows += [(3, offer, True, 40_000, 800, 40_000) for offer in (0, 1)]
    profits = estimate_profits(make_experiment("bayes", half_life=1), make_counts(rows))
    assert profits == pytest.approx([0.11, 0.11], abs=0.003)


@pytest.mark.parametrize("model", STRATIFYING_MODELS)
def test_offer_with_only_first_trials_is_evaluated_at_common_mix(model):
    rows = [(batch, 0, False, 10_000, 2000, 10_000) for batch in (0, 1)]
    rows += [(1, 0, True, 30_000, 1500, 150_000), (1, 1, False, 10_000, 2000, 10_000)]
    expected = (0.2 + 0.05) / 2 - 0.01 * (1 + 5) / 2
    profits = estimate_profits(make_experiment(model, cost=0.01), make_counts(rows))
    assert profits == pytest.approx([expected] * 2, abs=0.003)


@pytest.mark.parametrize("model", STRATIFYING_MODELS)
def test_offer_that_only_converts_newcomers_gets_its_overall_rate(model):
    rows = [(0, 0, False, 10_000, 2000, 10_000), (1, 0, True, 30_000, 600, 30_000)]
    rows += [(0, 1, False, 10_000, 1000, 10_000), (1, 1, True, 30_000, 3000, 30_000)]
    profits = estimate_profits(make_experiment(model), make_counts(rows))
    assert profits == pytest.approx([0.065, 0.1], abs=0.003)


def test_each_segment_has_its_own_share_of_repeat_trials():
    rows = [(0, offer, False, 2000, 400, 2000, level) for offer in (0, 1) for level in (0, 1)]
    rows += [(1, offer, True, 18_000, 90, 18_000, 1) for offer in (0, 1)]
    experiment = make_experiment("bayes", 1, cost=0.05)
    policy = Policy(
        experiment, fit_model(experiment, make_counts(rows, 1)), batch=2, salt="", finished=True
    )
    assert policy.decide({"x0": "no"}).expected_rate == pytest.approx(0.2, abs=0.01)
    assert policy.decide({"x0": "yes"}).offer is None


@pytest.mark.parametrize("is_sticky", [True, False])
@pytest.mark.parametrize(("loyal_share", "expected"), [(0, 1), (0.05, 6)])
def test_design_effect_matches_intraclass_correlation(loyal_share, expected, is_sticky):
    # With six trials per unit, it is 1 if units are alike, and 6 if they always or never convert.
    rate = 0.05 - loyal_share
    market = ReturningMarket(
        (rate, rate),
        return_probability=1,
        loyal_share=loyal_share,
        loyal_rate=1,
        is_sticky=is_sticky,
    )
    for new_count in [20_000] + [0] * 5:
        counts = market.run_batch(new_count, EQUAL_SHARES)
    assert estimate_design_effect(counts, is_sticky=is_sticky) == pytest.approx(expected, rel=0.05)


def test_loyal_buyers_rarely_give_segments():
    experiment = make_experiment("bayes", 3)
    runs = [
        run_uniform_batches(ReturningMarket((0.02, 0.02), seed, 3, loyal_share=0.02))
        for seed in range(20)
    ]
    corrected, uncorrected = (
        sum(len(fit_model(experiment, counts).segments) > 1 for counts in inputs)
        for inputs in (runs, map(remove_conversion_pairs, runs))
    )
    assert corrected <= 3  # 5% of the runs, plus 2 standard errors
    assert uncorrected >= 2 * max(corrected, 3)


@pytest.mark.parametrize("model", STRATIFYING_MODELS)
def test_correlated_trials_delay_stopping_rule(model):
    rows = [(0, 0, False, 2000, 100, 2000), (1, 0, True, 18_000, 900, 18_000)]
    rows += [(0, 1, False, 2000, 115, 2000), (1, 1, True, 18_000, 1035, 18_000)]
    counts = make_counts(rows)
    # The buyers convert in each of their ten trials.
    loyal = replace(counts, repeat_conversion_pairs=5 * counts.conversions * counts.is_repeat)
    experiment = make_experiment(model, stop={"expected_loss": 1e-4})
    reasons = [
        get_finish_reason(experiment, fit_model(experiment, trials), trials, 2)
        for trials in (counts, loyal)
    ]
    assert reasons == [FinishReason.STOPPING_RULE, None]
