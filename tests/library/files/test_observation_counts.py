"""Aggregation of `Observations` into `Counts`."""

import pickle

import numpy as np
import polars as pl

from leafwise.data.counts import Counts
from leafwise.files import history_from_frame
from leafwise.tabular.diagnostics import NoteCode
from support.history_files import make_experiment, read_content

REGION_COVARIATES = [{"name": "region", "levels": ["north", "south"]}]


def test_counts_merge_rows_and_use_observed_spend():
    text = """offer,converted,region,spend,value
café,1,,0.125,3.95
plain,0,north,,
café,1,Mars,,4
"""
    counts = read_content(text, covariates=REGION_COVARIATES).counts(
        make_experiment(covariates=REGION_COVARIATES)
    )
    np.testing.assert_array_equal(counts.covariates, [[0], [np.nan]])
    assert counts.units.tolist() == counts.impressions.tolist() == [1, 2]
    assert counts.conversions.tolist() == [0, 2]
    assert counts.spend.tolist() == [0.25, 0.625]
    assert (counts.costed_impressions.tolist(), counts.observed_cost.tolist()) == (
        [0, 1],
        [0, 0.125],
    )
    assert (counts.value.tolist(), counts.value_squared.tolist()) == (
        [0, 3.95 + 4],
        [0, 3.95**2 + 16],
    )


def test_absent_columns_get_defaults():
    counts = read_content("offer,impressions,conversions\ncafé,10,3\nplain,0,0\n").counts(
        make_experiment()
    )
    assert (counts.offer.tolist(), counts.spend.tolist()) == ([1], [5])
    assert (counts.value.tolist(), counts.value_squared.tolist()) == ([0], [0])
    assert (counts.randomized.tolist(), counts.shown.tolist()) == ([False], [True])
    assert np.isnan(counts.probability).tolist() == [True]
    assert counts.fold is None


def test_counts_are_independent_of_row_order():
    rng = np.random.default_rng(7)
    row_count = 2000
    keys = {
        "offer": rng.choice(["plain", "café"], row_count),
        "region": rng.choice(["north", "south", ""], row_count),
        "batch": rng.integers(2, size=row_count),
        "randomized": rng.random(row_count) < 0.5,
        "probability": rng.choice([0.25, 0.5], row_count),
    }
    measures = {name: rng.random(row_count) for name in ("conversions", "spend", "value")}
    frame = pl.DataFrame(keys | measures | {"impressions": rng.integers(500, size=row_count)})
    experiment = make_experiment(covariates=REGION_COVARIATES)
    counts, shuffled_counts = (
        history_from_frame(experiment, source).counts(experiment)
        for source in (frame, frame.sample(fraction=1, shuffle=True, seed=1))
    )
    np.testing.assert_equal(vars(counts), vars(shuffled_counts))
    counts = history_from_frame(experiment, frame.drop("value")).counts(experiment)
    sums = frame.group_by(*keys).agg(pl.sum("impressions"))["impressions"]
    assert sorted(counts.units) == sorted(sums)


def test_unexposed_unit_has_no_default_spend():
    counts = read_content("offer,converted,was_shown\nplain,0,yes\nplain,0,no\n").counts(
        make_experiment()
    )
    assert (counts.impressions.sum(), counts.spend.sum()) == (1, 0.25)


def test_note_codes_survive_pickling():
    history = read_content("offer,impressions,conversions\nplain,2,3\nTotal,2,3\n")
    notes = pickle.loads(pickle.dumps(history.diagnostics))
    assert notes == history.notes
    assert [note.code for note in notes] == [
        NoteCode.READ_SUMMARY,
        NoteCode.VIEW_FREQUENCY,
        NoteCode.ROWS_SKIPPED,
        NoteCode.CONVERSIONS_CAPPED,
    ]


def test_counts_derive_default_users_and_impressions():
    counts = Counts(
        covariates=np.empty((2, 0)),
        offer=np.array([0, 1]),
        shown=np.array([True, False]),
        units=np.array([3.0, 5.0]),
        conversions=np.zeros(2),
    )
    assert counts.unique_users.tolist() == [3, 5]
    assert counts.impressions.tolist() == [3, 0]
    assert counts.spend.tolist() == counts.batch.tolist() == [0, 0]
    assert np.isnan(counts.probability).all()
