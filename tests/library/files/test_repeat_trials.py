"""A unit's later rows in a user's own file are repeat trials, and not independent units."""

import os
from threading import Thread

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise.files import history_from_frame, read_history
from leafwise.files.aggregation import FileAggregate
from leafwise.files.file_series import (
    compute_batch_fingerprints,
    compute_file_fingerprint,
    read_file_series,
)
from leafwise.files.spec_inference import draft_spec
from leafwise.offline.workflows import analyze_files
from leafwise.tabular import formats
from support.history_files import make_experiment

EXPERIMENT = make_experiment()
UNSTICKY_EXPERIMENT = make_experiment(assignment_ttl="0s")
UNIT_COUNT, BATCH_COUNT = 2000, 4


@pytest.fixture(scope="module")
def sticky_log():
    """Each unit has the same offer and the same outcome in every batch. Offers have no effect."""
    rng = np.random.default_rng(0)
    first_rows = pl.DataFrame(
        {
            "unit_id": np.arange(UNIT_COUNT),
            "offer": rng.choice(EXPERIMENT.offer_names, UNIT_COUNT),
            "converted": rng.random(UNIT_COUNT) < 0.3,
        }
    )
    return pl.concat(first_rows.with_columns(batch=batch) for batch in range(BATCH_COUNT))


def analyze_log(log, experiment=EXPERIMENT):
    return leafwise.analyze(experiment, log, randomized=True, final=True)


def get_interval_width(report):
    return report.effects[0].high - report.effects[0].low


@pytest.mark.parametrize("has_randomized_column", [False, True])
def test_tests_use_first_rows_and_totals_use_all(sticky_log, has_randomized_column):
    log = sticky_log.with_columns(randomized=True) if has_randomized_column else sticky_log
    report = analyze_log(log.sample(fraction=1, shuffle=True, seed=0))
    first_batch = analyze_log(log.filter(batch=0))
    assert (report.units, report.trials) == (UNIT_COUNT, UNIT_COUNT * BATCH_COUNT)
    assert report.randomized_units == UNIT_COUNT
    assert report.effects == first_batch.effects
    assert report.profit == pytest.approx(BATCH_COUNT * first_batch.profit)
    assert any("6,000 rows" in note and "repeat trials" in note for note in report.notes)


def test_repeats_are_found_across_files_and_chunks(sticky_log, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_BYTES", 9000)
    paths = [tmp_path / f"week-{batch}" for batch in range(BATCH_COUNT)]
    # A different number of units returns in each week, and pandas saved one week's ids as floats.
    weeks = [sticky_log.filter(batch=batch)[100 * batch :] for batch in range(BATCH_COUNT)]
    for path, week in zip(paths[1:], weeks[1:], strict=True):
        week.drop("batch").write_csv(path)
    weeks[0].drop("batch").cast({"unit_id": pl.Float64}).write_parquet(paths[0])
    report, _ = analyze_files(EXPERIMENT, read_file_series(EXPERIMENT, paths), True, True)
    expected = analyze_log(pl.concat(weeks))
    assert (report.units, report.trials) == (UNIT_COUNT, 7400)
    assert (report.effects, report.batches) == (expected.effects, expected.batches)


def test_conversion_pairs_are_counted_by_unit_and_offer(sticky_log, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_BYTES", 40_000)
    moved = pl.when(batch=3).then(pl.lit("plain")).otherwise("offer")
    log = sticky_log.with_columns(offer=moved).sample(fraction=1, shuffle=True, seed=0)
    log.write_csv(tmp_path / "log.csv")
    conversions = log.filter("converted").group_by("unit_id", "offer").len()["len"]
    trials = FileAggregate.from_file(EXPERIMENT, tmp_path / "log.csv").trials
    assert trials.repeat_conversion_pairs.sum() == (conversions * (conversions - 1)).sum() / 2


def test_first_trial_is_earliest_row_with_an_offer():
    rows = [
        ("u1", "plain", 2),
        ("u1", None, 0),
        ("u1", "café", 1),
        ("u1", None, 3),
        (None, "plain", 0),
        (None, "plain", 1),
    ]
    log = pl.DataFrame(rows, ["unit_id", "offer", "batch"], orient="row")
    history = history_from_frame(EXPERIMENT, log.with_columns(converted=0, probability=0.4))
    assert history.is_repeat.tolist() == [True, False, False, False]
    assert history.no_offer.is_repeat.tolist() == [False, True]
    assert history.counts(EXPERIMENT).units.sum() == 4


def test_zero_ttl_clusters_observations_by_unit(sticky_log):
    log = sticky_log.drop("batch")
    with pytest.raises(leafwise.BadInput, match=r"row 2001.* is also on row 1.*assignment_ttl: 0s"):
        analyze_log(log)
    report = analyze_log(log, UNSTICKY_EXPERIMENT)
    assert (report.units, report.trials) == (UNIT_COUNT, len(log))
    assert report.randomized_units == len(log)
    # Copies add no information. A standard error from 256 clusters has a relative error of 4.4%.
    expected_width = get_interval_width(analyze_log(log[:UNIT_COUNT]))
    assert get_interval_width(report) == pytest.approx(expected_width, rel=3 * 0.044)


def test_cluster_depends_only_on_unit_id():
    log = pl.DataFrame({"unit_id": ["u1", "7", None], "offer": "plain", "converted": 0})
    assert history_from_frame(UNSTICKY_EXPERIMENT, log).cluster.tolist() == [157, 6, -1]
    numeric_log = log.with_columns(unit_id=7.0)
    assert history_from_frame(UNSTICKY_EXPERIMENT, numeric_log).cluster.tolist() == [6] * 3


def test_rounds_of_a_mailing_are_clustered_observations():
    rng = np.random.default_rng(1)
    rates, row_count = rng.beta(1, 3, UNIT_COUNT), 2 * UNIT_COUNT
    results = pl.DataFrame(
        {
            "unit_id": np.tile(np.arange(UNIT_COUNT), 2),
            "offer": rng.choice(EXPERIMENT.offer_names, row_count),
            "probability": 0.5,
            "randomized": True,
            "batch": np.repeat([0, 1], UNIT_COUNT),
            "converted": rng.random(row_count) < np.tile(rates, 2),
        }
    )
    file = FileAggregate.from_frame(EXPERIMENT, results)
    counts = file.counts
    assert counts.is_observation.all()
    assert counts.randomized.all()
    assert (counts.units @ counts.is_repeat, len(set(counts.cluster))) == (UNIT_COUNT, 256)
    assert (file.trials.cluster, file.trials.units.sum()) == (None, row_count)


def test_pipe_with_repeats_is_read(sticky_log, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    Thread(target=path.write_text, args=[sticky_log.write_csv()], daemon=True).start()
    assert read_history(EXPERIMENT, path).is_repeat.sum() == UNIT_COUNT * (BATCH_COUNT - 1)


@pytest.mark.parametrize("experiment", [EXPERIMENT, UNSTICKY_EXPERIMENT])
def test_repeats_leave_stored_fingerprints_unchanged(experiment):
    log = pl.DataFrame({"unit_id": [1, 2, 1, 3], "batch": [0, 0, 1, 1], "converted": [0, 1, 1, 0]})
    file = FileAggregate.from_frame(experiment, log.with_columns(offer=pl.lit("plain")))
    # The values of release 0.1.0. With others, a file that it imported would count twice.
    assert compute_file_fingerprint(experiment, file) == "3f39a7470abd90b87e676a928666f190"
    assert compute_batch_fingerprints(experiment, file)[1] == "629e0913a2fe8ca71a7b2d73af1e6787"


def test_draft_keeps_ids_that_repeat_only_across_batches(sticky_log, tmp_path):
    log, path = sticky_log.rename({"unit_id": "customer"}), tmp_path / "log.csv"
    log.write_csv(path)
    assert draft_spec(path, {}).spec.columns == {"unit_id": "customer"}
    log.drop("batch").write_csv(path)
    assert "'customer' repeat within a batch" in draft_spec(path, {}).notes[-1]
