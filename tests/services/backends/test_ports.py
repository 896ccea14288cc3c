"""Contract tests of the event log and the policy store, on SQLite, Kafka and Redis."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from math import inf
from threading import Event

import pytest
import redis

from leafwise.core.errors import StorageError
from leafwise_services.backends.kafka import KafkaLog, RedisStore
from leafwise_services.backends.sqlite import SqliteLog, SqliteStore, assignment_index
from leafwise_services.backends.sqlite.database import SqliteDatabase
from leafwise_services.contracts.event_records import (
    CONVERSIONS_TOPIC,
    IMPRESSIONS_TOPIC,
    POLICIES_TOPIC,
)
from leafwise_services.contracts.ports import AssignmentClaim, AssignmentSwap, LinkedId, TopicRecord
from support.event_log import read_topic_records
from support.full_disk import mount_small_volume
from support.polling import wait_until


@pytest.fixture(params=["sqlite", "kafka"])
def open_log(request, tmp_path):
    if request.param == "sqlite":
        return lambda: closing(SqliteLog(tmp_path / "log"))
    settings = request.getfixturevalue("deployed")
    return lambda: closing(KafkaLog(settings))


@pytest.fixture
def log(open_log):
    with open_log() as log:
        yield log


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    if request.param == "sqlite":
        store = SqliteStore(tmp_path / "store")
    else:
        store = RedisStore(request.getfixturevalue("deployed"))
    with closing(store):
        yield store


def read_values(log, topic, start_offsets=None):
    return [record.value for record in read_topic_records(log, topic, start_offsets)]


def build_swap(unit_id, expected, assignment):
    return AssignmentSwap(AssignmentClaim("x", unit_id, 0, assignment), expected)


def get_user_version(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_new_log_is_empty(log):
    assert set(log.get_end_offsets([IMPRESSIONS_TOPIC, POLICIES_TOPIC]).values()) == {0}
    assert log.get_consumer_lag() == (0, inf)


def test_appended_records_survive_reopening(open_log):
    with open_log() as log:
        identity = log.get_identity()
        log.append(
            [
                TopicRecord(IMPRESSIONS_TOPIC, "é\n".encode()),
                TopicRecord(CONVERSIONS_TOPIC, b"\xff\x00"),
            ]
        )
    with open_log() as log:
        assert log.get_identity() == identity
        assert read_values(log, IMPRESSIONS_TOPIC) == ["é\n".encode()]
        assert read_values(log, CONVERSIONS_TOPIC) == [b"\xff\x00"]


def test_policies_are_ordered_and_readable_from_offset(log):
    values = [b"%d" % index for index in range(30)]
    log.append([TopicRecord(POLICIES_TOPIC, value) for value in values[:20]])
    end_offsets = log.get_end_offsets([POLICIES_TOPIC])
    for value in values[20:]:
        log.append([TopicRecord(POLICIES_TOPIC, value)])
    assert len(end_offsets) == 1
    assert read_values(log, POLICIES_TOPIC, end_offsets) == values[20:]
    assert read_values(log, POLICIES_TOPIC) == values


def test_concurrent_writers_append_large_records(log):
    values = [bytes([index]) * (3 << 20 if index < 4 else 10) for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda value: log.append([TopicRecord(IMPRESSIONS_TOPIC, value)]), values))
    assert sorted(read_values(log, IMPRESSIONS_TOPIC)) == values


def test_older_policy_does_not_replace_newer(store):
    assert store.get_policy("é") is None
    for sequence in (0, 10, 9, 10):
        store.put_policy("é", sequence, b"%d" % sequence, b"[]")
    assert (store.get_sequences(), store.get_policy("é")) == ({"é": 10}, b"10")


def test_put_policy_notifies_watchers(store):
    notified, sequences = Event(), iter(range(10_000))
    store.watch_policies(notified.set)
    assert wait_until(lambda: store.put_policy("x", next(sequences), b"", b"") or notified.is_set())


def test_first_claim_wins_within_and_across_calls(store):
    claims = [
        AssignmentClaim("x", "u", 0, b"1|a"),
        AssignmentClaim("x", "u", 0, b"b"),
        AssignmentClaim("y", "u", 0, b"c"),
    ]
    assert store.claim_assignments(claims) == [None, b"1|a", None]
    assert store.claim_assignments([AssignmentClaim("x", "u", 7, b"d")]) == [b"1|a"]
    assert store.claim_assignments([]) == []


def test_lookup_stores_nothing(store):
    assert store.claim_assignments(
        [AssignmentClaim("x", "u", 0, None), AssignmentClaim("x", "u", 0, b"a")]
    ) == [None, None]
    assert store.claim_assignments([AssignmentClaim("x", "u", 0, None)]) == [b"a"]


def test_expiring_assignment_is_valid_only_through_its_batch(store):
    store.claim_assignments([AssignmentClaim("x", "u", 9, b"none", expires_after_batch=True)])
    assert store.claim_assignments(
        [AssignmentClaim("x", "u", batch, b"a") for batch in (8, 9)]
    ) == [b"none", b"none"]
    assert store.claim_assignments(
        [AssignmentClaim("x", "u", batch, b"a") for batch in (10, 11)]
    ) == [None, b"a"]


def test_concurrent_claims_have_one_winner_per_unit(store):
    def claim_units(assignment):
        return store.claim_assignments(
            [AssignmentClaim("x", f"u{index}", 0, assignment) for index in range(2500)]
        )

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(claim_units, [b"a", b"b", b"c"]))
    for stored_assignments in zip(*results, strict=True):
        assert stored_assignments.count(None) == 1
        assert set(stored_assignments) == {None, [b"a", b"b", b"c"][stored_assignments.index(None)]}


def test_restore_overwrites_assignment(store):
    store.claim_assignments([AssignmentClaim("x", "u", 3, b"later")])
    store.restore_assignments([AssignmentClaim("x", "u", 0, b"earliest")])
    store.restore_assignments([])
    assert store.claim_assignments([AssignmentClaim("x", "u", 3, None)]) == [b"earliest"]


def test_alias_sets_are_stored_replaced_and_deleted(store):
    unit_ids = ["007", "7", 'é/"x"', "unlinked"]
    assert store.get_alias_sets(unit_ids) == [None] * 4
    store.put_alias_sets({"007": b"\x00first", "7": b"second", 'é/"x"': b"third"})
    assert store.get_alias_sets(unit_ids) == [b"\x00first", b"second", b"third", None]
    store.put_alias_sets({"007": b"replaced", "7": None, "unlinked": None})
    store.put_alias_sets({})
    assert store.get_alias_sets(unit_ids * 2) == [b"replaced", None, b"third", None] * 2
    assert store.get_alias_sets([]) == []


def test_alias_sets_are_read_and_written_in_bulk(store):
    encoded_sets = {f"u{index}": b"%d" % index for index in range(9000)}
    store.put_alias_sets(encoded_sets)
    assert store.get_alias_sets(list(encoded_sets)) == list(encoded_sets.values())


def test_claim_of_linked_id_returns_its_set_and_stores_nothing(store):
    store.claim_assignments([AssignmentClaim("x", "assigned", 0, b"old")])
    store.put_alias_sets({"assigned": b"set 1", "a/é:b": b"set 2", "unlinked": None})
    unit_ids = ["assigned", "a/é:b", "unlinked", "other"]
    for experiment in ("x", "y"):
        claims = [AssignmentClaim(experiment, unit_id, 0, b"new") for unit_id in unit_ids]
        assert store.claim_assignments(claims) == [
            LinkedId(b"set 1"),
            LinkedId(b"set 2"),
            None,
            None,
        ]
    keys = [("x", unit_id) for unit_id in unit_ids]
    assert store.get_assignments(keys) == [b"old", None, b"new", b"new"]
    store.put_alias_sets({"assigned": None})
    assert store.claim_assignments([AssignmentClaim("x", "assigned", 0, b"new")]) == [b"old"]


def test_swap_applies_each_transaction_entirely_or_not_at_all(store):
    store.claim_assignments([AssignmentClaim("x", "u", 3, b"1|a", expires_after_batch=True)])
    keys = [("x", unit_id) for unit_id in "uvw"]
    assert store.get_assignments(keys) == [b"1|a", None, None]
    assert store.swap_assignments(
        [
            [build_swap("v", None, b"lost"), build_swap("u", None, None)],
            [
                build_swap("u", b"1|a", b"b"),
                build_swap("v", None, b"b"),
                build_swap("w", None, None),
            ],
            [build_swap("w", None, b"lost"), build_swap("u", b"1|a", b"lost")],
            [build_swap("v", b"b", b"c")],
        ]
    ) == [False, True, False, True]
    assert store.get_assignments(keys) == [b"b", b"c", None]
    assert store.claim_assignments([AssignmentClaim("x", "u", 9, b"lost")]) == [b"b"]
    assert (store.swap_assignments([]), store.get_assignments([])) == ([], [])


def test_concurrent_swaps_have_one_winner_per_transaction(store):
    values, indices = [b"a", b"b", b"c"], range(500)

    def swap_pairs(value):
        return store.swap_assignments(
            [[build_swap(f"{prefix}{index}", None, value) for prefix in "uv"] for index in indices]
        )

    with ThreadPoolExecutor(3) as pool:
        results = list(zip(*pool.map(swap_pairs, values), strict=True))
    assert {sum(applied) for applied in results} == {1}
    winners = [values[applied.index(True)] for applied in results]
    for prefix in "uv":
        assert store.get_assignments([("x", f"{prefix}{index}") for index in indices]) == winners


@pytest.mark.parametrize(("stored", "expected"), [(None, b"2"), (1, b"2"), (3, b"3")])
def test_redis_format_version_is_raised_and_never_lowered(deployed, stored, expected):
    key = f"{deployed.prefix}:format"
    with (
        redis.Redis.from_url(deployed.redis.get_secret_value()) as client,
        closing(RedisStore(deployed)) as store,
    ):
        if stored:
            client.set(key, stored)
        store.check_health()
        assert client.get(key) == expected


def test_sqlite_store_of_version_1_opens_on_full_disk_and_upgrades_later(tmp_path, missing):
    original = tmp_path / "original"
    original.mkdir()
    with closing(SqliteStore(original / "store")) as store:
        store.claim_assignments([AssignmentClaim("x", "u", 0, b"a")])
    with mount_small_volume(tmp_path / "disk", 2, missing) as volume:
        # A copy of an open database has the files that a killed process leaves.
        with closing(sqlite3.connect(original / "store")) as db:
            db.execute("PRAGMA user_version = 1")
            shutil.copytree(original, volume.path, dirs_exist_ok=True)
        volume.fill_space()
        with closing(SqliteStore(volume.path / "store")) as store:
            assert store.claim_assignments([AssignmentClaim("x", "u", 0, b"b")]) == [b"a"]
            assert store.get_alias_sets(["u"]) == [None]
            assert get_user_version(volume.path / "store") == 1
            volume.free_space()
            store.put_alias_sets({"u": b"set"})
            assert get_user_version(volume.path / "store") == 2
        with closing(SqliteStore(volume.path / "store")) as store:
            assert store.get_alias_sets(["u"]) == [b"set"]


def test_new_store_has_recovery_token_until_synchronized(store):
    recovery_token = store.get_recovery_token()
    assert recovery_token
    assert store.get_recovery_token() == recovery_token
    store.mark_synchronized(recovery_token)
    assert store.get_recovery_token() is None


def test_new_backends_are_healthy(log, store):
    assert (list(log.check_health().issues), store.check_health()) == ([], [])


def test_sqlite_enables_full_fsync(tmp_path):
    with (
        closing(SqliteDatabase(tmp_path / "db", "SELECT 1")) as database,
        database.open_transaction() as db,
    ):
        pragmas = [db.execute(f"PRAGMA {name}").fetchone() for name in ("fullfsync", "synchronous")]
    assert pragmas == [(1,), (2,)]


def test_sqlite_assignments_survive_restart_at_any_flush_position(tmp_path, monkeypatch):
    monkeypatch.setattr(
        assignment_index, "MAX_UNINDEXED_COUNT", 4 * assignment_index.HASH_RANGE_COUNT
    )
    expected = {}
    for run in range(12):
        with closing(SqliteStore(tmp_path / "store.sqlite")) as store:
            unit_ids = [f"u{index}" for index in range(150 * (run + 1))]
            stored_assignments = store.claim_assignments(
                [AssignmentClaim("e", unit_id, 0, b"%d" % run) for unit_id in unit_ids]
            )
            assert stored_assignments == list(map(expected.get, unit_ids))
            expected = (
                dict.fromkeys(unit_ids, b"%d" % run) | expected | {unit_ids[run]: b"restored"}
            )
            store.restore_assignments([AssignmentClaim("e", unit_ids[run], 0, b"restored")])


def test_sqlite_log_error_names_corrupt_record(tmp_path):
    with closing(SqliteLog(tmp_path / "log")) as log:
        log.append([TopicRecord(IMPRESSIONS_TOPIC, b"valid")])
        with closing(sqlite3.connect(tmp_path / "log")) as db, db:
            [(stored,)] = db.execute("SELECT value FROM records")
            db.execute("UPDATE records SET value = ?", [stored.replace(b"valid", b"wrong")])
        with pytest.raises(StorageError, match=r"record 1 of .*log is corrupt"):
            read_values(log, IMPRESSIONS_TOPIC)


def test_sqlite_index_flushes_across_short_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(
        assignment_index, "MAX_UNINDEXED_COUNT", 10 * assignment_index.HASH_RANGE_COUNT
    )
    for run in range(6):
        with closing(SqliteStore(tmp_path / "store")) as store:
            store.claim_assignments(
                [AssignmentClaim("e", f"{run}-{index}", 0, b"a") for index in range(5)]
            )
    with closing(sqlite3.connect(tmp_path / "store")) as db:
        assert db.execute("SELECT count(*) FROM ranges").fetchone() == (3,)
