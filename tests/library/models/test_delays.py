"""Learning from open windows, through `leafwise.fit`."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import leafwise

START = datetime(2025, 1, 1, tzinfo=UTC)
SPEC = {"name": "x", "goal": "order", "offers": ["fast", "slow"], "window": "7d"}
BEST_OFFER = {"objective": "best_offer", "batches": {"size": 1000, "count": 3}}
IS_SLOW = pl.col("offer") == "slow"


def to_times(days):
    return pl.lit(START) + pl.duration(seconds=days * 86_400)


def sample_traffic(day_count, rate, median_delay, unit_count=30_000):
    """Delays are lognormal, in days, wrapped into the window. Times after `day_count` are kept."""
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "offer": rng.choice(SPEC["offers"], unit_count),
            "member": rng.choice(["no", "yes"], unit_count),
            "day": rng.uniform(0, day_count, unit_count),
            "draw": rng.random(unit_count),
            "noise": rng.lognormal(0, 1, unit_count),
            "amount_noise": rng.lognormal(0, 0.3, unit_count),
            "randomized": True,
        }
    ).with_columns(delay=pl.col("noise") * median_delay % 6.99)
    converted_at = pl.when(pl.col("draw") < rate).then(to_times(pl.col("day") + pl.col("delay")))
    return frame.with_columns(decided_at=to_times(pl.col("day")), converted_at=converted_at)


def fit_at_day(frame, day, **fields):
    experiment = leafwise.Experiment.from_dict(SPEC | fields)
    return leafwise.fit(experiment, frame, as_of=START + timedelta(days=day))


def get_decision(policy, offer, **context):
    return policy.decide(context, exclude=[name for name in SPEC["offers"] if name != offer])


def sample_slow_winner(day_count):
    rate, median_delay = (pl.when(IS_SLOW).then(x).otherwise(y) for x, y in ((0.3, 0.2), (2, 0.1)))
    return sample_traffic(day_count, rate, median_delay)


@pytest.mark.parametrize("fields", [{}, BEST_OFFER])
def test_slow_winner_is_projected(fields):
    policy = fit_at_day(sample_slow_winner(4), 4, **fields)
    fast, slow = policy.fit.delays
    assert slow.observed_rate < fast.observed_rate
    assert slow.projected_low < 0.3 < slow.projected_high
    assert get_decision(policy, "fast").expected_rate == pytest.approx(0.2, rel=0.05)
    assert get_decision(policy, "slow").expected_rate == pytest.approx(0.3, rel=0.15)


def test_rising_offer_stays_in_play_without_spread():
    frame = sample_traffic(1, 0.03, pl.when(IS_SLOW).then(3).otherwise(0.1), unit_count=10_000)
    policy = fit_at_day(frame, 1, spread=0.02)
    assert policy.fit.delays[1].observed_rate < policy.fit.delays[0].observed_rate / 5
    assert 0.1 < policy.exploit_probabilities[0][1] < 0.9


def test_delay_differs_by_segment():
    frame = sample_traffic(10, 0.1, pl.when(member="yes").then(2.5).otherwise(0.3), 60_000)
    is_recent = pl.col("day") > 8
    frame = frame.filter(is_recent | (pl.int_range(pl.len()) % 10 == 0))
    policy = fit_at_day(frame, 10, covariates=[{"name": "member", "levels": ["no", "yes"]}])
    for member in ("no", "yes"):
        rate = get_decision(policy, "fast", member=member).expected_rate
        assert rate == pytest.approx(0.1, rel=0.2)


def test_late_orders_are_larger():
    frame = sample_traffic(3, 0.3, 1.0).with_columns(
        value=pl.col("amount_noise") * (30 + 60 * pl.col("delay").rank() / pl.len())
    )
    true_mean = frame["value"].mean()
    visible = frame.filter(pl.col("day") + pl.col("delay") < 3)["value"].mean()
    amount = fit_at_day(frame, 3).fit.arms[0].amount
    assert abs(amount - true_mean) < abs(visible - true_mean) / 2


def test_last_fit_equals_fit_on_mature_data():
    frame = sample_slow_winner(4)
    untimed = frame.select("offer", "randomized", converted=pl.col("converted_at").is_not_null())
    expected = leafwise.fit(leafwise.Experiment.from_dict(SPEC), untimed)
    assert fit_at_day(frame, 12).fit.arms == expected.fit.arms


@pytest.mark.parametrize("fields", [{"model": "cart"}, {"open_windows": "wait"}])
def test_waiting_fit_ignores_pending_trials(fields):
    policy = fit_at_day(sample_slow_winner(4), 4, **fields)
    assert [arm.rate for arm in policy.fit.arms] == [None, None]
