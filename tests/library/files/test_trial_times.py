"""The columns `decided_at` and `converted_at`, and `as_of`."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from leafwise.core.errors import BadInput
from leafwise.files import history_from_frame
from leafwise.files.aggregation import FileAggregate
from leafwise.files.file_series import compute_file_fingerprint, read_file_series
from support.history_files import make_experiment

EXPERIMENT = make_experiment(window="7d")
AS_OF = "2026-03-20"
BIN_TOLERANCE = 2 ** (1 / 6) - 1
LOG = pl.DataFrame(
    [
        ("plain", "2026-03-01 10:00", "2026-03-02 10:00", 10),
        ("plain", "2026-03-01 10:00", "2026-03-08 10:01", 20),  # after its window
        ("plain", "2026-03-01 10:00", "2026-02-27 10:00", 30),  # before its decision
        ("café", "2026-03-13 00:00", None, None),  # mature at exactly `AS_OF`
        ("café", "2026-03-18 00:00", "2026-03-18 12:00", 40),
        ("café", "2026-03-18 00:00", "2026-03-20 00:01", 50),  # not visible yet
        ("café", "2026-03-20 00:01", "2026-03-21 00:00", 60),  # not decided yet
    ],
    ["offer", "decided_at", "converted_at", "value"],
    orient="row",
)
FLAGGED_LOG = LOG.with_columns(converted=pl.col("converted_at").is_not_null())


@pytest.mark.parametrize("log", [LOG, FLAGGED_LOG], ids=["times", "flags"])
@pytest.mark.parametrize(
    "as_of", [AS_OF, date(2026, 3, 20), datetime(2026, 3, 20, tzinfo=UTC), "2026-03-20T01:00+01:00"]
)
def test_rows_are_as_known_at_as_of(log, as_of):
    history = history_from_frame(EXPERIMENT, log, as_of=as_of)
    assert (history.conversions.tolist(), history.value.tolist()) == ([1, 0, 0, 0], [10, 0, 0, 0])
    assert history.pending.value.tolist() == [40, 0]
    np.testing.assert_allclose(7 * history.delay, [1, *[np.nan] * 3], rtol=BIN_TOLERANCE)
    np.testing.assert_allclose(7 * history.pending.delay, [0.5, np.nan], rtol=BIN_TOLERANCE)
    np.testing.assert_allclose(7 * history.pending.age, [2, 2], rtol=BIN_TOLERANCE)
    notes = " ".join(history.notes)
    assert "(row 2), since it came over 7d" in notes
    assert "(row 3), since it came before the decision" in notes
    assert "(row 7) decided after `as_of`" in notes


def test_dates_get_mean_delay_and_age():
    converted_at = ["2026-03-01", "2026-03-03", "2026-03-08", "2026-03-09", "2026-02-28", None]
    decided_at = [*["2026-03-01"] * 5, "2026-03-19"]
    log = pl.DataFrame({"offer": "plain", "decided_at": decided_at, "converted_at": converted_at})
    history = history_from_frame(EXPERIMENT, log, as_of=AS_OF)
    expected = [1 / 3, 2, 7, np.nan, np.nan]
    np.testing.assert_allclose(7 * history.delay, expected, rtol=BIN_TOLERANCE)
    np.testing.assert_allclose(7 * history.pending.age, [0.5], rtol=BIN_TOLERANCE)


def test_default_is_current_time():
    now = datetime.now(UTC)
    times = pl.Series([now - timedelta(8), now - timedelta(1), now + timedelta(1)])
    log = pl.DataFrame({"offer": "plain", "decided_at": times, "converted_at": None})
    history = history_from_frame(EXPERIMENT, log.head(2))
    assert (len(history), len(history.pending)) == (1, 1)
    with pytest.raises(BadInput, match=r"row 3, column 'decided_at'.*future.*`as_of`"):
        history_from_frame(EXPERIMENT, log)


@pytest.mark.parametrize("role", ["decided_at", "converted_at"])
def test_single_time_column_is_ignored_without_as_of(role):
    log = pl.DataFrame({"offer": "plain", "converted": [1, 0], role: ["soon", "2999-01-01"]})
    history = history_from_frame(EXPERIMENT, log)
    assert (history.conversions.tolist(), history.age) == ([1, 0], None)


def test_converted_at_alone_is_the_outcome():
    history = history_from_frame(EXPERIMENT, LOG.drop("decided_at"))
    assert history.conversions.tolist() == [1, 1, 1, 0, 1, 1, 1]
    with pytest.raises(BadInput, match="'no' is not a date"):
        history_from_frame(EXPERIMENT, pl.DataFrame({"offer": "plain", "converted_at": ["no"]}))


def test_covariate_keeps_its_column():
    covariates = [{"name": "decided_at", "levels": ["home", "shop"]}]
    experiment = make_experiment(covariates=covariates)
    log = FLAGGED_LOG.with_columns(decided_at=pl.lit("shop"))
    assert history_from_frame(experiment, log).covariates.tolist() == [[1]] * len(log)
    with pytest.raises(BadInput, match="no column for `decided_at`"):
        history_from_frame(experiment, log, as_of=AS_OF)


@pytest.mark.parametrize(
    ("log", "as_of", "message"),
    [
        (FLAGGED_LOG.drop("decided_at"), AS_OF, "as_of needs the time of each row's decision"),
        (LOG, "03/04/2026", "as_of: '03/04/2026' may have the day or the month first"),
        (LOG, "", "as_of: '' is not a date"),
        (LOG.with_columns(decided_at=None), AS_OF, "row 1, column 'decided_at': a blank is not"),
        (
            pl.concat([LOG.head(1)] * 20).rename(
                {"decided_at": "converted_at", "converted_at": "decided_at"}
            ),
            AS_OF,
            "not swapped",
        ),
    ],
)
def test_invalid_times_name_the_cause(log, as_of, message):
    with pytest.raises(BadInput, match=message):
        history_from_frame(EXPERIMENT, log, as_of=as_of)


def test_unit_with_no_offer_takes_time_and_batch_of_its_neighbors():
    log = pl.DataFrame(
        [
            ("plain", 0, 1.0, "2026-03-01", None),
            (None, None, None, None, "2026-03-03"),
            ("plain", 1, 1.0, "2026-03-18", None),
            (None, 1, None, None, "2026-03-19"),
        ],
        ["offer", "batch", "probability", "decided_at", "converted_at"],
        orient="row",
    )
    history = history_from_frame(EXPERIMENT, log, as_of=AS_OF)
    assert (history.no_offer.batch.tolist(), history.no_offer.conversions.tolist()) == ([0], [1])
    assert history.pending.conversions.tolist() == [0, 1]


def test_pending_files_get_batches_and_repeat_trials(tmp_path):
    paths = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for path, size, day in zip(paths, (3, 2), ("2026-03-17", "2026-03-18"), strict=True):
        columns = {"unit_id": range(size), "offer": "plain", "Sent": day, "Ordered": None}
        pl.DataFrame(columns).write_csv(path)
    columns = {"decided_at": "Sent", "converted_at": "Ordered"}
    files = read_file_series(make_experiment(window="7d", columns=columns), paths, as_of=AS_OF)
    trials = files[1].timed_trials
    assert (trials.batch.tolist(), trials.is_repeat.tolist()) == ([1], [True])
    assert len(files[1].counts.units) == 0


def test_fingerprint_ignores_amounts_times_and_unlogged_units():
    log = pl.concat([FLAGGED_LOG.head(1)] * 4).with_columns(
        value=pl.Series([10, 25, 25, 70]), unit_id=pl.int_range(4)
    )
    unlogged = log.head(1).with_columns(offer=None, unit_id=pl.lit(9, pl.Int64))
    frames = (log.select("unit_id", "offer", "converted"), pl.concat([log, unlogged]))
    files = [FileAggregate.from_frame(EXPERIMENT, frame) for frame in frames]
    assert len({compute_file_fingerprint(EXPERIMENT, file) for file in files}) == 1
