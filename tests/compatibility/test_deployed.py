"""Kafka records, Redis values and a spool that 0.1.0 wrote, on real brokers."""

import pytest

from compatibility import broker_data
from compatibility.comparison import assert_matches, assert_names_exist, wait_until
from compatibility.fixture_files import extract_archive, read_fixture
from compatibility.queries import assert_state_matches, request_decisions
from compatibility.scenario import REOPEN_TIME, ApiClient, Clock
from compatibility.written_data import decode_assignments, write_deployed

EXPECTED = read_fixture("expected/deployed.json.xz")
REDIS_VALUES = read_fixture("redis.json.xz")


@pytest.mark.parametrize("has_redis_values", [True, False], ids=["complete", "empty_redis"])
def test_brokers_give_the_same_results(has_redis_values, run_services, broker_address, tmp_path):
    broker_data.load_kafka(broker_address, read_fixture("kafka.json.xz"))
    if has_redis_values:
        broker_data.load_redis(broker_address, REDIS_VALUES)
    extract_archive("spool.tar.xz", tmp_path)
    with (
        run_services(tmp_path, Clock(REOPEN_TIME), broker_address) as url,
        ApiClient(url) as client,
    ):
        assert wait_until(lambda: broker_data.is_redis_synchronized(broker_address))
        assert_state_matches(client, EXPECTED)


def test_redis_alone_gives_the_same_decisions(run_services, broker_address, tmp_path):
    """The topics are empty, so policies and assignments can only come from Redis."""
    broker_data.load_redis(broker_address, REDIS_VALUES)
    with (
        run_services(tmp_path, Clock(REOPEN_TIME), broker_address, ["allocation"]) as url,
        ApiClient(url) as client,
    ):
        assert wait_until(lambda: client.get("/readyz").is_success)
        assert_matches(EXPECTED["decisions"], request_decisions(client))


def test_new_records_values_and_metrics_keep_fields(run_services, broker_address, tmp_path):
    actual = write_deployed(run_services, tmp_path, broker_address)
    for kind, expected in read_fixture("names/deployed.json").items():
        assert_names_exist(expected, actual[kind])
    # The scenario does not request the units that the generator spooled.
    expected = {k: v for k, v in decode_assignments(REDIS_VALUES).items() if "spooled" not in k}
    # The format version is 2, and `recounting.py` says why the fits of `bayes` differ.
    expected = {
        key: values | {0: 2}
        for key, values in expected.items()
        if not key.startswith(("answer:bayes/bayes-1-", "answer:bayes/bayes-2-"))
    }
    assert_matches(expected, decode_assignments(broker_data.dump_redis(broker_address)))
