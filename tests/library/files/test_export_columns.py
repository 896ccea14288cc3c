"""Reading of an export's trials and observations, from a file that is small enough to check."""

from io import StringIO

import numpy as np
import polars as pl
import pytest

import leafwise
from leafwise.files import history_from_frame, read_history
from leafwise.files.aggregation import FileAggregate
from leafwise.files.file_series import compute_batch_fingerprints
from leafwise.files.past_experiments import read_past_experiments
from leafwise.files.spec_inference import draft_spec
from leafwise.offline.workflows import compute_remaining_budget
from leafwise.simulation.replay import ReplaySample
from leafwise.tabular import formats
from support.history_files import make_experiment

EXPERIMENT = make_experiment(budget={"total": 10})
# u2 returns in its window and buys on another offer. u3 loses its auction. u4's trial is pending.
EXPORT = """\
unit_id,batch,offer,probability,randomized,converted,value,spend,was_shown,was_restricted,\
times_shown,is_repeat,is_pending,unit_converted,unit_value,unit_spend,unit_was_shown,unit_times_shown
u1,0,plain,0.5,true,1,4.0,0.25,true,false,1,false,false,1,4.0,0.25,true,1
u2,0,plain,0.5,true,0,0.0,0.5,true,false,2,false,false,1,9.0,1.0,true,3
u2,0,café,1.0,false,1,9.0,0.5,true,true,1,true,false,,,,,
u3,0,café,0.5,true,0,0.0,0.0,false,false,0,false,false,0,0.0,0.0,false,0
u4,0,café,0.5,true,1,7.0,1.0,true,false,2,false,true,1,7.0,1.0,true,2
u1,1,plain,0.5,false,0,0.0,0.25,true,false,1,true,false,,,,,
"""
FRAME = pl.read_csv(StringIO(EXPORT))


@pytest.fixture
def export_path(tmp_path):
    (tmp_path / "export.csv").write_text(EXPORT)
    return tmp_path / "export.csv"


def sum_measures(counts):
    measures = (counts.units, counts.conversions, counts.value, counts.spend, counts.impressions)
    return [measure.sum() for measure in measures]


@pytest.mark.parametrize("chunk_bytes", [formats.CHUNK_BYTES, 200])
def test_export_gives_trials_and_observations(export_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(formats, "CHUNK_BYTES", chunk_bytes)
    file = FileAggregate.from_file(EXPERIMENT, export_path)
    history = read_history(EXPERIMENT, export_path)
    for trials in (file.counts.select_trials(), history.counts(EXPERIMENT)):
        assert sum_measures(trials) == [5, 2, 13, 1.5, 5]
        assert trials.units @ trials.is_repeat == 2
    for units in (file.counts, history.select_observations().counts(EXPERIMENT)):
        assert sum_measures(units.select_observations()) == [4, 3, 20, 2.25, 6]
    assert compute_remaining_budget(EXPERIMENT, [file], None) == 8.5


def test_row_of_totals_is_skipped(export_path):
    export_path.write_text(EXPORT + "Total,1,,3.5,,3,20,2.5,,,7,,,3,20,2.25,,6\n")
    history = read_history(EXPERIMENT, export_path)
    assert sum_measures(history.counts(EXPERIMENT)) == [5, 2, 13, 1.5, 5]
    assert "Left out 1 row (line 8) of totals." in history.notes


def test_prior_uses_observations(export_path):
    moments = read_past_experiments(export_path, {"value": "value"}).moments
    assert (moments.units.tolist(), moments.total.tolist()) == ([2, 2], [7, 13])


def test_replay_uses_observations():
    history = history_from_frame(EXPERIMENT, FRAME)
    sample = ReplaySample.from_observations(EXPERIMENT, history, np.random.default_rng(0))
    assert sorted(sample.get_observed_costs(np.arange(len(sample)))) == [0, 0.25, 1, 1]
    assert sample.compute_uniform_profit() == pytest.approx((2 + 2 + 5 - 2.25) / 4)


def test_draft_has_no_outcome_as_covariate(tmp_path):
    FRAME.with_columns(age=pl.Series(["young", "old"] * 3)).write_csv(tmp_path / "export.csv")
    spec = draft_spec(tmp_path / "export.csv", {}).spec
    assert [covariate.name for covariate in spec.covariates] == ["age"]


def test_batch_fingerprint_ignores_later_trials():
    earlier = FRAME.filter(~pl.col("is_repeat")).with_columns(is_pending=False)
    fingerprints = [
        compute_batch_fingerprints(EXPERIMENT, FileAggregate.from_frame(EXPERIMENT, frame))[0]
        for frame in (earlier, FRAME)
    ]
    assert fingerprints[0] == fingerprints[1]


def test_blank_probability_is_unknown_in_export():
    frame = FRAME.with_columns(probability=pl.when(unit_id="u1").then(0.5))
    counts = FileAggregate.from_frame(EXPERIMENT, frame).counts.select_trials()
    assert counts.units @ np.isnan(counts.probability) == 3


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pl.concat([FRAME, FRAME[1]]), r"row 7.*'u2' is also on row 2.*keep one of the two$"),
        (FRAME.drop("unit_spend"), "no column 'unit_spend'"),
        (FRAME.drop("is_pending"), "no column 'is_pending'"),
        (FRAME.with_columns(times_shown=1.5), "'times_shown': 1.5 is not an integer"),
        (FRAME.with_columns(cluster=256), "'cluster': 256 is above 255"),
    ],
    ids=["duplicate", "no-unit-spend", "no-is-pending", "fractional-count", "large-cluster"],
)
def test_invalid_export_is_rejected(frame, message):
    with pytest.raises(leafwise.BadInput, match=message):
        history_from_frame(EXPERIMENT, frame)
