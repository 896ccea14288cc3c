"""The four processes behind HAProxy, with the shipped configuration."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing

import httpx
import pytest

from leafwise_services.backends.kafka import KafkaLog
from leafwise_services.backends.sqlite import SqliteLog
from leafwise_services.contracts.event_records import (
    CONVERSIONS_TOPIC,
    IMPRESSIONS_TOPIC,
    POLICIES_TOPIC,
    REJECTED_TOPIC,
)
from leafwise_services.contracts.ports import TopicRecord
from support.api_client import ApiClient, make_unit_ids, run_embedded_services
from support.brokers import find_free_port, is_listening
from support.cluster import SERVICE_NAMES, ServiceCluster
from support.event_log import read_accepted_policy_records, read_topic_records
from support.paths import ROOT
from support.polling import wait_until
from support.processes import build_environment, run_cli


@pytest.fixture(scope="module")
def cluster(brokers, tmp_path_factory):
    with ServiceCluster(brokers, tmp_path_factory.mktemp("data")) as cluster:
        cluster.start(*SERVICE_NAMES)
        yield cluster


@pytest.fixture(scope="module")
def gateway(cluster, missing):
    haproxy = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
    if not haproxy:
        missing("the gateway", "Install HAProxy 2.6 or newer.")
    port = find_free_port()
    addresses = {
        service.upper(): cluster.servers[service][0].url.removeprefix("http://")
        for service in SERVICE_NAMES
    }
    command = [haproxy, "-db", "-f", ROOT / "deploy/gateway.cfg"]
    with subprocess.Popen(command, env=addresses | {"LISTEN": f"127.0.0.1:{port}"}) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield ApiClient(f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def test_demo_matches_embedded_policies_and_report(cluster, gateway, tmp_path):
    result = run_cli("demo", "--url", gateway.url, "--size", 10_000, "--json")
    assert result.returncode == 0, result.stderr
    demo = json.loads(result.stdout)
    name = demo["report"]["experiment"]
    assert (demo["report"]["units"], demo["report"]["pending"]) == (40_000, 0)
    assert demo["report"]["events"]["accepted"] == sum(
        batch["conversions"] for batch in demo["batches"]
    )

    with closing(KafkaLog(cluster.settings)) as kafka:
        policies = read_accepted_policy_records(kafka, name)
        events = [
            event
            for topic in (IMPRESSIONS_TOPIC, CONVERSIONS_TOPIC, REJECTED_TOPIC)
            for event in read_topic_records(kafka, topic)
        ]
    # If the last batch closed with pending trials, a last fit follows it.
    assert [record["batch"] for record in policies] in ([0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 4])

    def is_before_cutoff(cutoff, event):
        return event.offset < cutoff["offsets"].get("{}:{}".format(*event.partition), 0)

    new_records = [
        TopicRecord(POLICIES_TOPIC, json.dumps(policies[0]).encode())
    ]  # contains the salt
    for record in policies[1:]:
        cutoff = record["cut"]
        new_records += [
            TopicRecord(event.partition.topic, event.value)
            for event in events
            if is_before_cutoff(cutoff, event)
        ]
        events = [event for event in events if not is_before_cutoff(cutoff, event)]
        with closing(SqliteLog(tmp_path / "log.sqlite")) as log:
            log.append(new_records)
        new_records = []
        with run_embedded_services(tmp_path, lambda as_of=cutoff["as_of"]: as_of) as api:
            # The status is not checked, because the batch may have closed automatically.
            api.for_experiment(name).send_request("POST", "/close-batch")
            if record is policies[-1]:
                experiment = api.for_experiment(name)
                wait_until(lambda api=experiment: api.get_status()["state"] == "finished")
            report = api.for_experiment(name).get_report()
    with closing(SqliteLog(tmp_path / "log.sqlite")) as log:
        embedded_policies = read_accepted_policy_records(log, name)
    assert [record["policy"] for record in embedded_policies] == [
        record["policy"] for record in policies
    ]
    assert report | {"as_of": 0} == demo["report"] | {"as_of": 0}


def test_each_route_reaches_its_service(gateway):
    gateway.apply_spec()
    for service in SERVICE_NAMES:
        for path, methods in gateway.http.get(f"/{service}/openapi.json").json()["paths"].items():
            for method in methods:
                response = gateway.http.request(method, path.replace("{name}", "absent"))
                assert "no route takes" not in response.text, (service, method, path)
        assert f'service="{service}"' in gateway.http.get(f"/{service}/metrics").text


def test_example_tracker_and_import_reach_report(cluster, gateway, tmp_path):
    shop = gateway.for_experiment("shop")
    shop.apply_spec(goal="signup")
    shop.decide_many(["buyer-1", "buyer-2"])
    initial_count = shop.get_report()["events"]["accepted"]
    variables = build_environment(
        kafka=cluster.variables["kafka"], prefix=cluster.variables["prefix"]
    )
    orders = b"order-1,buyer-1,12.50\norder-2,buyer-2,3\n"
    command = [sys.executable, ROOT / "examples/kafka_tracker.py"]
    subprocess.run(command, input=orders, env=variables, check=True)
    wait_until(lambda: shop.get_report()["events"]["accepted"] == initial_count + 2)
    (tmp_path / "past.csv").write_text("offer,age,impressions,conversions\na,old,500,5\n")
    assert run_cli("import", "shop", tmp_path / "past.csv", url=gateway.url).returncode == 0
    assert shop.get_report()["units"] == 502


def test_allocators_share_budget_without_modeling(brokers, tmp_path):
    with ServiceCluster(brokers, tmp_path) as cluster:
        cluster.start("modeling", "allocation", "allocation")
        api = cluster.create_api_client("trial")
        replicas = [ApiClient(server.url) for server in cluster.servers["allocation"]]
        api.apply_spec(cost=1, budget=300)
        assert all(replicas[0].decide_offers(make_unit_ids(200)))
        time.sleep(2)  # the documented lag of spend snapshots
        assert sum(map(bool, replicas[1].decide_offers(make_unit_ids(200, "b")))) == 100
        wait_until(lambda: replicas[0].decide(defer=True)["offer"] is None)

        api.apply_spec(cost=1, budget=400)
        cluster.kill("modeling")
        wait_until(lambda: all(replica.decide(defer=True)["offer"] for replica in replicas))
        served_counts = [
            sum(map(bool, replica.decide_offers(make_unit_ids(300, f"c{index}-"))))
            for index, replica in enumerate(replicas)
        ]
        assert served_counts == [100, 100]  # each replica may spend the remaining budget


def test_foreign_host_header_is_rejected(gateway):
    assert gateway.http.get("/v1/experiments", headers={"host": "a.example"}).status_code == 403


def test_stopped_service_returns_503_while_others_respond(cluster, gateway):
    gateway.apply_spec()
    assert gateway.http.get("/readyz").status_code == 200
    cluster.kill("analysis")
    wait_until(lambda: gateway.http.get("/readyz").status_code == 503)
    response = gateway.send_request("GET", "/report")
    assert (response.json()["status"], response.headers["retry-after"]) == (503, "1")
    assert gateway.decide("u")["offer"]
    assert httpx.get(f"{gateway.url}/healthz", trust_env=False).status_code == 200
