"""The ages and delays that a fit gets, under each kind of reporting lag."""

import numpy as np
import pytest

from leafwise import Experiment
from leafwise.models.delays import estimate_visible_shares
from leafwise_services.contracts.event_records import ConversionRecord
from support.ledgers import make_decision, open_snapshot

DAY = 86_400.0
START_TIME = 20_000 * DAY
AS_OF = START_TIME + 3.9 * DAY
UNIT_COUNT, TRUE_RATE = 16_000, 0.25
SPEC = {"name": "x", "goal": "order", "offers": ["a", "b"], "window": "2d"}
EXPERIMENT = Experiment.from_dict(SPEC)


def get_next_midnight(times):
    return np.ceil(times / DAY) * DAY


GET_ARRIVAL_TIMES = {
    "instant": lambda times: times + 0.2,
    # An upload takes five minutes, and is not in the order of time.
    "nightly": lambda times: get_next_midnight(times) + times % 300,
    "constant": lambda times: times + 0.75 * DAY,
    "mixture": lambda times: np.where(times % 2 < 1, times, get_next_midnight(times)),
}


def simulate_traffic(tracking):
    """Return steady decisions, and the conversions that have arrived by `AS_OF`."""
    rng = np.random.default_rng(0)
    start_times = rng.uniform(START_TIME, AS_OF, UNIT_COUNT)
    decisions = [make_decision(f"u{n}", "ab"[n % 2], t) for n, t in enumerate(start_times.tolist())]
    times = start_times + np.minimum(rng.lognormal(np.log(0.2 * DAY), 1, UNIT_COUNT), 1.99 * DAY)
    arrival_times = GET_ARRIVAL_TIMES[tracking](times)
    is_visible = (rng.random(UNIT_COUNT) < TRUE_RATE) & (arrival_times <= AS_OF)
    conversions = [
        ConversionRecord(
            2, f"u{n}", "order", "c", times[n].item(), arrived_at=arrival_times[n].item()
        )
        for n in np.flatnonzero(is_visible)
    ]
    return decisions, conversions


def assert_projects_true_rate(counts):
    """Check the projected rate of the pending trials, which reporting lag would bias most."""
    exposures = counts.units * estimate_visible_shares(EXPERIMENT, counts)
    is_pending = counts.age < 1
    conversion_count, exposure = counts.conversions @ is_pending, exposures @ is_pending
    assert conversion_count > 900
    assert conversion_count / exposure == pytest.approx(TRUE_RATE, rel=3 / conversion_count**0.5)


@pytest.mark.parametrize(
    ("tracking", "lag_days"),
    [("instant", 0), ("nightly", 0.9), ("constant", 0.75), ("mixture", 0.45)],
)
def test_projection_recovers_true_rate(tmp_path, tracking, lag_days):
    decisions, conversions = simulate_traffic(tracking)
    with open_snapshot(tmp_path, decisions, conversions) as snapshot:
        counts = snapshot.query_training_trials(EXPERIMENT, AS_OF).to_counts()
    assert_projects_true_rate(counts)
    assert counts.conversions.sum() == len(conversions)
    # In the mixture, a random half of the trials has the lag of 0.9 days.
    tolerance = 3 * UNIT_COUNT**0.5 if tracking == "mixture" else 30
    frontier = AS_OF - lag_days * DAY
    started_count = sum(decision.time <= frontier for decision in decisions)
    mature_count = sum(decision.time + 2 * DAY <= frontier for decision in decisions)
    assert counts.units.sum() == pytest.approx(started_count, abs=tolerance)
    assert counts.select_mature().units.sum() == pytest.approx(mature_count, abs=tolerance)


@pytest.mark.parametrize("forged_count", [100, 70_000])
def test_forged_times_hide_no_trial(tmp_path, forged_count):
    decisions, conversions = simulate_traffic("instant")
    decisions += [make_decision(f"forger{n}", "a", START_TIME) for n in range(100)]
    conversions += [
        ConversionRecord(2, f"forger{n % 100}", "order", str(n), time, None, None, True, AS_OF)
        for n, time in enumerate([0.0, AS_OF + 1000 * DAY] + [START_TIME] * forged_count)
    ]
    with open_snapshot(tmp_path, decisions, conversions) as snapshot:
        counts = snapshot.query_training_trials(EXPERIMENT, AS_OF).to_counts()
    assert counts.units.sum() == pytest.approx(len(decisions), abs=30)
    assert_projects_true_rate(counts)


def test_last_fit_has_mature_trials_of_report_with_delays(tmp_path):
    waiting = Experiment.from_dict(SPEC | {"open_windows": "wait"})
    with open_snapshot(tmp_path, *simulate_traffic("nightly")) as snapshot:
        last = snapshot.query_training_trials(EXPERIMENT, AS_OF, is_last_fit=True).to_counts()
        others = [
            snapshot.query_trials(EXPERIMENT, AS_OF).to_counts(),
            snapshot.query_training_trials(waiting, AS_OF).to_counts(),
        ]
    assert (last.age == 1).all()
    assert np.array_equal(np.isnan(last.delay), last.conversions == 0)
    for counts in others:
        assert (counts.age, counts.delay) == (None, None)
        assert counts.units.sum() == last.units.sum()
        assert counts.conversions.sum() == last.conversions.sum()


def test_single_upload_is_complete_up_to_its_arrival(tmp_path):
    decisions = [make_decision(f"u{n}", "a", START_TIME + n) for n in range(100)]
    conversion = ConversionRecord(2, "u0", "order", "c", START_TIME + 5, arrived_at=AS_OF)
    with open_snapshot(tmp_path, decisions, [conversion]) as snapshot:
        counts = snapshot.query_training_trials(EXPERIMENT, AS_OF).to_counts()
    assert counts.select_mature().units.sum() == 100
