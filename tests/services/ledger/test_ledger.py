"""The ledger against duplicated, reordered, malformed and replaced event logs."""

import json
import resource
import sqlite3
from contextlib import closing, contextmanager, suppress
from random import Random

import duckdb
import pytest

from leafwise import Experiment
from leafwise.core.errors import StorageError, UnavailableError
from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.contracts.event_records import CONVERSIONS_TOPIC, IMPRESSIONS_TOPIC
from leafwise_services.contracts.ports import Partition, TopicRecord
from leafwise_services.ledger import Ledger
from support.api_client import DEFAULT_SPEC, make_unit_ids, run_embedded_services

EXPERIMENT = Experiment.model_validate(DEFAULT_SPEC | {"name": "trial"})


@pytest.fixture(scope="module")
def log_records(tmp_path_factory):
    """Records with repeat views, confirmations, overrides, conflicts and late conversions."""
    directory = tmp_path_factory.mktemp("data")
    rng = Random(0)

    def sample_unit_ids():
        return rng.sample(make_unit_ids(200), 60)

    with run_embedded_services(directory) as api:
        api.apply_spec(cost=0.1)
        for iteration in range(6):
            api.decide_many(
                sample_unit_ids(),
                defer=iteration % 2 == 0,
                context={"age": ["old", "young"][iteration % 2]},
            )
            api.decide_many(sample_unit_ids()[:9], exclude=["a"])
            api.send_impressions(sample_unit_ids(), cost=rng.random())
            api.send_impressions(sample_unit_ids()[:9], offer="b")
            api.send_conversions(sample_unit_ids(), value=rng.random())
            api.clock.advance(1000)
    with closing(SqliteLog(directory / "log.sqlite")) as log:
        deliveries = log.read(
            {Partition(IMPRESSIONS_TOPIC, 0): 0, Partition(CONVERSIONS_TOPIC, 0): 0}
        )
    return [
        TopicRecord(d.partition.topic, line) for d in deliveries for line in d.value.splitlines()
    ]


def compute_aggregates(records, directory):
    """Consume `records` into a new ledger, and return its groups, totals and covariates."""
    directory.mkdir()
    with (
        closing(SqliteLog(directory / "log")) as log,
        closing(Ledger(directory / "db", log)) as ledger,
    ):
        for chunk in (records[:500], records[500:]):
            log.append(chunk)
            ledger.consume_log()
        with ledger.open_snapshot() as snapshot:
            trials = snapshot.query_trials(EXPERIMENT, 1_800_006_000)
            return (
                trials.groups.rows(),
                snapshot.compute_totals(trials, 1_800_006_000),
                trials.covariates.tobytes(),
            )


@pytest.mark.parametrize("seed", range(3))
def test_aggregates_ignore_duplicates_and_order(log_records, tmp_path, seed):
    rng = Random(seed)
    shuffled = log_records + rng.choices(log_records, k=400)
    rng.shuffle(shuffled)
    expected = compute_aggregates(log_records, tmp_path / "clean")
    assert 0 < expected[1].pending_count < expected[1].unit_count
    assert compute_aggregates(shuffled, tmp_path / "shuffled") == expected


def test_malformed_records_are_skipped(log_records, tmp_path):
    malformed = [
        TopicRecord(topic, value)
        for topic in (IMPRESSIONS_TOPIC, CONVERSIONS_TOPIC)
        for value in (b"\xff{", b"[1]", b"{}")
    ]
    assert compute_aggregates(malformed + log_records, tmp_path / "a") == compute_aggregates(
        log_records, tmp_path / "b"
    )


def test_invalid_utf8_line_does_not_drop_next_line(log_records, tmp_path):
    damaged = [TopicRecord(r.topic, b"caf\xe9\n" + r.value) for r in log_records]
    assert compute_aggregates(damaged, tmp_path / "a") == compute_aggregates(
        log_records, tmp_path / "b"
    )


@contextmanager
def limit_file_size(max_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize("threshold", ["1KB", "1GB"], ids=["during commit", "during maintenance"])
def test_ledger_survives_checkpoint_on_full_disk(log_records, tmp_path, monkeypatch, threshold):
    monkeypatch.setattr("leafwise_services.ledger.database._CHECKPOINT_SECONDS", 0)
    decision_records = [record for record in log_records if record.topic == IMPRESSIONS_TOPIC]
    with (
        closing(SqliteLog(tmp_path / "log")) as log,
        closing(Ledger(tmp_path / "db", log)) as ledger,
    ):
        ledger.consume_log()
        with ledger.database.open_cursor() as db:
            db.execute("SET checkpoint_threshold = ?", [threshold])
        log.append(decision_records[:100])
        with limit_file_size(200_000):
            with suppress(UnavailableError):
                ledger.consume_log()
            for _ in range(2):
                with pytest.raises(duckdb.FatalException):
                    ledger.database.run_maintenance()
        log.append(decision_records[100:])
        ledger.consume_log()
        with ledger.open_snapshot() as snapshot:
            assert snapshot.count_decision_rows() == len(decision_records)


def test_newer_record_format_is_rejected(log_records, tmp_path):
    newer_record = TopicRecord(
        log_records[0].topic, json.dumps(json.loads(log_records[0].value) | {"v": 99}).encode()
    )
    with pytest.raises(Exception, match="upgrade leafwise"):
        compute_aggregates([newer_record], tmp_path / "a")


def test_ledger_rejects_different_log(log_records, tmp_path):
    compute_aggregates(log_records[:5], tmp_path / "a")
    with closing(SqliteLog(tmp_path / "other")) as log:
        log.append(log_records)
        ledger = Ledger(tmp_path / "a/db", log)
        with closing(ledger), pytest.raises(StorageError, match="delete the ledger"):
            ledger.consume_log()


def test_ledger_rejects_truncated_and_regrown_log(log_records, tmp_path):
    compute_aggregates(log_records[:9], tmp_path / "a")
    with closing(sqlite3.connect(tmp_path / "a/log")) as db, db:
        db.execute("DELETE FROM records WHERE id > 5")
    with closing(SqliteLog(tmp_path / "a/log")) as log:
        log.append(log_records[20:40])
        ledger = Ledger(tmp_path / "a/db", log)
        with closing(ledger), pytest.raises(StorageError, match="delete the ledger"):
            ledger.consume_log()


def test_backfill_accepts_assignment_without_context(log_records, tmp_path):
    decision_record = json.loads(log_records[0].value)
    del decision_record["assignment"]["context"]
    with (
        closing(SqliteLog(tmp_path / "log")) as log,
        closing(Ledger(tmp_path / "db", log)) as ledger,
    ):
        log.append([TopicRecord(IMPRESSIONS_TOPIC, json.dumps(decision_record).encode())])
        ledger.consume_log()
        with ledger.open_snapshot() as snapshot:
            [[(_, unit_id, assignment)]] = snapshot.iter_sticky_assignments(
                0, only_provisional=False
            )
    decoded = type(assignment).from_bytes(assignment.to_bytes())
    assert (unit_id, decoded.offer) == (
        decision_record["unit_id"],
        decision_record["assignment"]["offer"],
    )


def test_reopened_ledger_resumes_from_last_offset(log_records, tmp_path, monkeypatch):
    decision_records = [record for record in log_records if record.topic == IMPRESSIONS_TOPIC][:100]
    with closing(SqliteLog(tmp_path / "log")) as log:
        log.append(decision_records[:90])
        with closing(Ledger(tmp_path / "db", log)) as ledger:
            ledger.consume_log()
        log.append(decision_records[90:])
        read = log.read
        delivered = []

        def read_and_record(start_offsets):
            deliveries = read(start_offsets)
            delivered.extend(deliveries)
            return deliveries

        monkeypatch.setattr(log, "read", read_and_record)
        with closing(Ledger(tmp_path / "db", log)) as ledger:
            ledger.consume_log()
            with ledger.open_snapshot() as snapshot:
                assert snapshot.count_decision_rows() == 100
    # The last consumed record is read again, to verify that the log was not replaced.
    assert {delivery.offset for delivery in delivered} == set(range(90, 101))
