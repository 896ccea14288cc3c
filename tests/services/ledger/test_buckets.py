"""Counts add up over buckets of whole units, although linked ids hash to different buckets."""

from contextlib import closing

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.ledger import Ledger, LedgerSnapshot, trial_tables
from support.histories import EXPERIMENTS, START_TIME, WINDOW, HistoryGenerator, pack_records

EXPERIMENT = EXPERIMENTS[0]
AS_OF = START_TIME + 100 * WINDOW
SET_CODE = "coalesce((SELECT set_code FROM members WHERE members.code = events.code), code)"


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ledger")
    with (
        closing(SqliteLog(directory / "log")) as log,
        closing(Ledger(directory / "db", log)) as ledger,
    ):
        log.append(pack_records(HistoryGenerator(seed=3).add_people(200).records))
        ledger.consume_log()
        yield ledger


def query_outcomes(ledger):
    with ledger.open_snapshot() as snapshot:
        return snapshot.query_mature_units(EXPERIMENT, AS_OF), snapshot.sum_spend(EXPERIMENT, 0)


def query_two_buckets(ledger, code_expression):
    """Count each half of the events alone, split by the high bit of `code_expression`."""
    frames = []
    for bucket in range(2):
        with ledger.database.open_cursor() as db:
            db.begin()
            for table in ("impressions", "conversions", "refunds"):
                db.execute(f"DELETE FROM {table} events WHERE {code_expression} >> 63 <> {bucket}")
            frames.append(LedgerSnapshot(db).query_mature_units(EXPERIMENT, AS_OF))
            db.rollback()
    assert min(map(len, frames)) > 100
    return pl.concat(frames)


def test_buckets_by_alias_set_add_up(ledger):
    expected, _ = query_outcomes(ledger)
    assert_frame_equal(query_two_buckets(ledger, SET_CODE), expected, check_row_order=False)
    assert len(query_two_buckets(ledger, "code")) > len(expected)


def test_memory_buckets_do_not_change_counts(ledger, monkeypatch):
    expected_rows, expected_spend = query_outcomes(ledger)
    monkeypatch.setattr(trial_tables, "BUCKET_ROW_COUNT", 400)
    with ledger.open_snapshot() as snapshot:
        assert snapshot.count_rows(EXPERIMENT.name) > 800
    rows, spend = query_outcomes(ledger)
    assert_frame_equal(rows, expected_rows)
    assert spend == expected_spend
