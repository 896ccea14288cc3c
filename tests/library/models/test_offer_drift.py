"""Drift by offer, with no `half_life`."""

import numpy as np
import polars as pl
import pytest

import leafwise

EXPERIMENT = leafwise.Experiment.from_dict({"name": "x", "goal": "click", "offers": list("abc")})
RATES = np.array([0.030, 0.022, 0.018])


def run_campaign(batch_rates, seed):
    """Return the last policy, and each batch's shares."""
    rng = np.random.default_rng(seed)
    shares, rows = [np.full(3, 1 / 3)], []
    for batch, rates in enumerate(batch_rates):
        units = rng.multinomial(10_000, shares[-1])
        rows += zip(
            "abc", [batch] * 3, units.tolist(), rng.binomial(units, rates).tolist(), strict=True
        )
        frame = pl.DataFrame(rows, ["offer", "batch", "impressions", "conversions"], orient="row")
        policy = leafwise.fit(EXPERIMENT, frame)
        shares.append(policy.compute_segment_probabilities()[0, :3])
    return policy, np.array(shares[:-1])


def test_worn_out_leader_is_replaced():
    worn_rates = np.array([0.015, *RATES[1:]])
    losses = []
    for seed in range(2):
        policy, shares = run_campaign([RATES] * 8 + [worn_rates] * 14, seed)
        losses.append(1 - (shares[8:] @ worn_rates).mean() / worn_rates.max())
        [change] = policy.fit.changes
        assert (change.offer, change.batch) == (0, 8)
        assert change.odds_ratio == pytest.approx(0.5, abs=0.1)
    assert np.mean(losses) < 0.08


@pytest.mark.parametrize("factors", [[1] * 12, [1] * 6 + [0.5] * 6], ids=["stable", "shared"])
def test_unchanged_leader_keeps_traffic(factors):
    policy, shares = run_campaign(np.outer(factors, RATES), seed=0)
    assert policy.fit.changes == ()
    assert shares[2:, 0].mean() > 0.78
