"""Fault injection under load. `DRILL_UNITS` sets the unit count of each phase of each fault."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import pytest
import redis

from leafwise.core.errors import UnavailableError
from leafwise_services.backends.kafka import KafkaLog
from leafwise_services.contracts.event_records import IMPRESSIONS_TOPIC
from leafwise_services.contracts.ports import TopicRecord
from support.api_client import make_unit_ids
from support.cluster import SERVICE_NAMES, ServiceCluster
from support.event_log import read_accepted_policy_records
from support.load_generator import LoadGenerator
from support.polling import wait_until

UNIT_COUNT = int(os.environ.get("DRILL_UNITS", 400))


@pytest.fixture(scope="module")
def cluster(brokers, tmp_path_factory):
    with ServiceCluster(brokers, tmp_path_factory.mktemp("data"), spool_size="20MB") as cluster:
        cluster.start(*SERVICE_NAMES)
        yield cluster


@pytest.fixture
def load(cluster, request):
    """Generate traffic during the test, then compare it with the report."""
    api = cluster.create_api_client(request.node.name.removeprefix("test_")[:60])
    with LoadGenerator(api, cluster.produce_records) as load:
        load.wait_for_units(UNIT_COUNT)
        yield load
        cluster.brokers.start()  # so that a failure does not affect the next test
        cluster.start(*(service for service in SERVICE_NAMES if not cluster.servers[service]))
        load.wait_for_units(UNIT_COUNT)
    load.assert_report_matches()
    load.assert_assignments_sticky()
    api.request_json("POST", "/stop")


def wait_for_new_batch(api):
    batch = api.get_status()["batch"]
    wait_until(lambda: api.get_status()["batch"] > batch, 90)


def wait_until_degraded(cluster, service, cause):
    wait_until(lambda: cause in cluster.get(service, "/readyz").text)
    assert cluster.get(service, "/readyz").status_code == 503
    assert cluster.get(service, "/healthz").json()["status"] == "degraded"


@pytest.mark.parametrize("service", SERVICE_NAMES)
def test_killed_service_recovers(cluster, load, service):
    cluster.kill(service)
    if service != "allocation":
        load.wait_for_units(UNIT_COUNT)
        assert load.rejected_decision_count == 0
    cluster.start(service)
    wait_for_new_batch(load.api)


def test_spool_survives_kafka_and_allocator_crash(cluster, load):
    cluster.brokers.kill("kafka")
    load.wait_for_units(UNIT_COUNT)
    wait_until_degraded(cluster, "allocation", "spool")
    assert cluster.get_metric("allocation", "spool_bytes") > 0
    response = load.api.http.post("/v1/events", json={"type": "conversion"})
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert load.rejected_decision_count == 0
    cluster.kill("allocation")
    cluster.start("allocation", wait_for_ready=False)
    load.wait_for_units(UNIT_COUNT)
    cluster.brokers.start()
    wait_until(lambda: cluster.get_metric("allocation", "spool_bytes") == 0, 60)


@pytest.mark.parametrize("broker", ["kafka", "redis"])
def test_decisions_continue_while_broker_hangs(cluster, load, broker):
    cluster.brokers.send_signal(broker, signal.SIGSTOP)
    try:
        wait_until_degraded(cluster, "allocation", broker.title())
        load.wait_for_units(UNIT_COUNT)
    finally:
        cluster.brokers.send_signal(broker, signal.SIGCONT)
    assert load.rejected_decision_count == 0
    cluster.wait_until_ready()
    wait_for_new_batch(load.api)


def test_large_write_to_hung_broker_times_out(brokers, deployed):
    large_record = TopicRecord(IMPRESSIONS_TOPIC, Random(0).randbytes(7 << 20))
    settings = deployed.model_copy(update={"kafka_partitions": 1})
    with closing(KafkaLog(settings)) as log, ThreadPoolExecutor() as pool:
        wait_until(
            lambda: not pool.submit(log.append, [TopicRecord(IMPRESSIONS_TOPIC, b"")]).exception()
        )
        brokers.send_signal("kafka", signal.SIGSTOP)
        try:
            future = pool.submit(log.append, [large_record], timeout_seconds=1)
            assert isinstance(future.exception(5), UnavailableError)
        finally:
            brokers.send_signal("kafka", signal.SIGCONT)


def test_decisions_continue_while_redis_is_down(cluster, load):
    cluster.brokers.kill("redis")
    wait_until_degraded(cluster, "allocation", "Redis")
    load.wait_for_units(UNIT_COUNT)
    assert cluster.get_metric("allocation", "provisional_decisions_total") >= UNIT_COUNT
    misspelled_event = {"type": "impression", "unit_id": "u", "experiment": "typo"}
    assert "typo" in load.api.send_events(misspelled_event)["rejected"][0]["reason"]
    assert load.rejected_decision_count == 0
    cluster.kill("allocation")
    cluster.start("allocation", wait_for_ready=False)
    load.wait_for_units(UNIT_COUNT)
    cluster.brokers.start()
    cluster.wait_until_ready()
    wait_for_new_batch(load.api)


def test_decisions_continue_after_redis_flush_without_modeling(cluster, load):
    wait_for_new_batch(load.api)
    cluster.kill("modeling")
    redis.Redis.from_url(cluster.brokers.redis).flushall()
    wait_until_degraded(cluster, "allocation", "write it back")
    unknown_api = cluster.create_api_client("unknown")
    assert unknown_api.send_request("POST", "/decide", json={}).status_code == 404
    load.wait_for_units(UNIT_COUNT)
    cluster.start("modeling")
    assert load.rejected_decision_count == 0


def test_deleted_ledgers_are_rebuilt(cluster, load):
    wait_for_new_batch(load.api)
    batch = load.api.get_status()["batch"]
    for service in ("modeling", "analysis"):
        cluster.kill(service)
        shutil.rmtree(cluster.data_directory / f"{service}-1")
    cluster.start("modeling", "analysis")
    assert load.api.get_status()["batch"] >= batch
    wait_for_new_batch(load.api)


def test_replicas_join_and_leave_under_load(cluster, load):
    cluster.start("ingestion", "allocation")
    wait_until(lambda: load.wait_for_units(UNIT_COUNT) or cluster.get_metric("ingestion", "ready"))
    for service in ("ingestion", "allocation"):
        process = cluster.servers[service].pop(0).process
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


def test_two_modelers_publish_one_policy_per_batch(cluster, load):
    cluster.start("modeling")
    segments_by_batch = {}
    first_batch = load.api.get_status()["batch"]
    while len(segments_by_batch) < 4:
        load.api.send_request("POST", "/close-batch")
        report = load.api.get_report()
        assert (
            segments_by_batch.setdefault(report["batch"], report["segments"]) == report["segments"]
        )
    cluster.kill("modeling", 0)

    with closing(KafkaLog(cluster.settings)) as log:
        policy_records = read_accepted_policy_records(log, load.api.name)
    assert len(policy_records) > first_batch + 2
    assert [(record["batch"], record["revision"]) for record in policy_records] == [
        (batch, 0) for batch in range(len(policy_records))
    ]


def test_tracked_topic_tolerates_malformed_duplicate_and_reordered_events(cluster, load):
    initial_count = load.api.get_report()["events"]["rejected"]
    malformed_values = [
        b"\xff\xfe",
        b"",
        None,
        b"[",
        b"7",
        b'{"type": "conversion"}',
        b"[" * 10_000,
    ]
    send_events = load.event_senders[1]

    def send_shuffled_duplicates(events):
        duplicates = events * 2
        Random(0).shuffle(duplicates)
        send_events(duplicates)

    load.event_senders[:] = [send_shuffled_duplicates, send_shuffled_duplicates]
    cluster.produce_records(malformed_values)
    load.wait_for_units(UNIT_COUNT)
    wait_until(
        lambda: load.api.get_report()["events"]["rejected"] == initial_count + len(malformed_values)
    )
    assert load.api.get_report()["events"]["duplicate"] > 0


def test_shorter_window_is_rejected(load):
    spec = load.api.get_status()["spec"] | {"window": "0.1s"}
    response = load.api.send_request("PUT", json=spec)
    assert (response.status_code, response.json()["detail"].split(":")[0]) == (409, "window")


def test_full_spool_rejects_decisions_and_keeps_acknowledged_ones(cluster):
    cluster.wait_until_ready()
    api = cluster.create_api_client("bounded")
    decision_count = 0
    api.apply_spec()
    api.decide("first")
    cluster.brokers.kill("kafka")
    for request_index in range(20):
        body = {
            "requests": [
                {"unit_id": unit_id} for unit_id in make_unit_ids(10_000, f"{request_index}-")
            ]
        }
        if (response := api.send_request("POST", "/decide-many", json=body)).status_code != 200:
            break
        decision_count += 10_000
    cluster.brokers.start()
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert decision_count >= 50_000
    cluster.wait_until_ready()
    wait_until(lambda: cluster.get_metric("allocation", "spool_bytes") == 0, 60)
    assert api.get_report()["units"] == 1 + decision_count
