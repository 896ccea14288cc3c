"""Negative downsampling: a refit omits most of the units that did not convert."""

from contextlib import closing

import numpy as np
import pytest
from msgspec import Raw

import leafwise
from leafwise.models import fit_model
from leafwise.segmentation.segments import assign_segments
from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.contracts.event_records import (
    CONVERSIONS_TOPIC,
    IMPRESSIONS_TOPIC,
    Assignment,
    ConversionRecord,
    DecisionRecord,
    pack_events,
)
from leafwise_services.ledger import Ledger, aggregates

UNIT_COUNT = 200_000
NOW = 10_000.0
SPEC = {
    "name": "x",
    "goal": "click",
    "offers": ["a", "b"],
    "covariates": [{"name": "score", "type": "number"}],
    "window": "1h",
}
EXPERIMENT = leafwise.Experiment.from_dict(SPEC)


def compute_true_rate(score, offer):
    return np.where((score > 0.5) == offer, 0.03, 0.01)


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    """A ledger snapshot in which each unit has a distinct score, and `b` is better above 0.5."""
    directory, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    score, offer = rng.random(UNIT_COUNT), rng.integers(2, size=UNIT_COUNT)
    converted = rng.random(UNIT_COUNT) < compute_true_rate(score, offer)
    decisions, conversions = [], []
    for index, (unit_score, offer_index) in enumerate(
        zip(score.tolist(), offer.tolist(), strict=True)
    ):
        assignment = Assignment(
            format_version=1,
            offer="ab"[offer_index],
            probability=0.5,
            randomized=True,
            batch=0,
            time=0.0,
            context=Raw(b'{"score":%r}' % unit_score),
        )
        decisions.append(DecisionRecord(1, "x", f"u{index}", "i", 0.0, True, 0.0, assignment))
        if converted[index]:
            conversions.append(ConversionRecord(1, f"u{index}", "click", "c", 1.0))
    with (
        closing(SqliteLog(directory / "log")) as log,
        closing(Ledger(directory / "db", log)) as ledger,
    ):
        log.append(
            pack_events(IMPRESSIONS_TOPIC, decisions) + pack_events(CONVERSIONS_TOPIC, conversions)
        )
        ledger.consume_log()
        with ledger.open_snapshot() as snapshot:
            yield snapshot


@pytest.fixture
def low_thresholds(monkeypatch):
    """Enable downsampling at the size of `snapshot`."""
    monkeypatch.setattr(aggregates, "MIN_SAMPLE_SIZE", 20_000)
    monkeypatch.setattr(aggregates, "PILOT_SAMPLING_INTERVAL", 8)


def test_downsampled_fit_keeps_rates_with_lower_precision(snapshot, low_thresholds):
    full = snapshot.query_trials(EXPERIMENT, NOW)
    downsampled = snapshot.query_training_trials(EXPERIMENT, NOW)
    assert downsampled.count_exposed_units() == full.count_exposed_units()
    assert downsampled.to_counts().conversions.sum() == full.to_counts().conversions.sum()
    assert downsampled.to_counts().units.sum() < UNIT_COUNT / 5

    scores = np.array([[0.25], [0.75]])
    alpha_totals = []
    for trials in (full, downsampled):
        fit = fit_model(EXPERIMENT, trials.to_counts(), trials.downsampling_factor)
        segments = [
            fit.segments[s] for s in assign_segments(fit.tree, EXPERIMENT.covariates, scores)
        ]
        rates = [[fit.arms[arm].rate for arm in segment.arms] for segment in segments]
        assert rates == pytest.approx(compute_true_rate(scores, np.arange(2)), rel=0.12)
        alpha_totals.append(sum(arm.alpha for arm in fit.arms))
    assert 0.8 < alpha_totals[1] / alpha_totals[0] < 0.95


@pytest.mark.parametrize(
    "overrides",
    [
        {"model": "cart"},
        {"covariates": [{"name": "score", "levels": ["low", "high"]}]},
        {"objective": "best_offer", "batches": {"count": 3, "size": 100}},
    ],
)
def test_downsampling_requires_default_model_and_many_contexts(snapshot, low_thresholds, overrides):
    experiment = leafwise.Experiment.from_dict(SPEC | overrides)
    assert snapshot.query_training_trials(experiment, NOW).downsampling_factor == 1


def test_downsampling_requires_enough_mature_units(snapshot, request):
    assert snapshot.query_training_trials(EXPERIMENT, NOW).downsampling_factor == 1
    request.getfixturevalue("low_thresholds")
    waiting = leafwise.Experiment.from_dict(SPEC | {"open_windows": "wait"})
    assert snapshot.query_training_trials(waiting, 0.0).downsampling_factor == 1


def test_downsampling_applies_to_pending_trials(snapshot, low_thresholds):
    trials = snapshot.query_training_trials(EXPERIMENT, 100.0)
    counts, factor = trials.to_counts(), trials.downsampling_factor
    assert factor > 1
    assert (counts.age < 1).all()
    conversion_count = counts.conversions.sum()
    assert conversion_count == snapshot.query_trials(EXPERIMENT, NOW).count_exposed_units()[1]
    unit_count = conversion_count + factor * (counts.units.sum() - conversion_count)
    assert unit_count == pytest.approx(UNIT_COUNT, abs=4 * (UNIT_COUNT * factor) ** 0.5)


@pytest.mark.parametrize(
    ("pilot_sample", "expected_factor"),
    [
        ([[100_000, 2_000, 90_000, 5_000], [100_000, 100, 90_000, 5_000]], 8),
        ([[100_000, 100, 100_000, 0], [1_000, 400, 1_000, 0]], 1),
        ([[200_000, 4_000, 200_000, 0], [3, 0, 3, 0]], 8),
        ([[50_000, 9, 50_000, 0]], 3),
        ([[47_000, 9, 14_500, 8_500]], 1),
    ],
)
def test_downsampling_factor_is_limited_by_rate_size_and_contexts(pilot_sample, expected_factor):
    assert aggregates.choose_downsampling_factor(np.array(pilot_sample)) == expected_factor
