"""Running the scenario, and describing what the services wrote and responded."""

import json
import re
import sqlite3
from collections import defaultdict
from contextlib import closing

import msgspec
import zstandard
from redis import Redis

from compatibility import broker_data
from compatibility.comparison import wait_until
from compatibility.introspection import list_json_paths, list_metric_names
from compatibility.scenario import START_TIME, ApiClient, Clock, create_context, run_scenario


def write_embedded(run_services, data_directory):
    """Run the scenario in `data_directory`, and return the names that it produced, by kind."""
    clock = Clock(START_TIME)
    with run_services(data_directory, clock) as url, ApiClient(url) as client:
        run_scenario(client, clock)
    with closing(sqlite3.connect(data_directory / "log.sqlite")) as database:
        rows = database.execute("SELECT topic, value FROM records").fetchall()
    records = [(topic, zstandard.decompress(value)) for topic, value in rows]
    return {"responses": client.response_paths, "records": list_record_fields(records)}


def write_deployed(run_services, data_directory, address):
    """Run the scenario on the brokers, and return the names that it produced, by kind."""
    clock = Clock(START_TIME)
    with run_services(data_directory, clock, address) as url, ApiClient(url) as client:
        assert wait_until(lambda: client.get("/readyz").is_success)
        assert wait_until(lambda: broker_data.is_redis_synchronized(address))
        run_scenario(client, clock)
        broker_data.produce_tracked_conversion(address, "bayes-2-1", clock.now)
        assert wait_until(lambda: broker_data.dump_kafka(address)["committed_offsets"][0] == 1)
        metrics = list_metric_names(client.get("/metrics").text)
        _request_provisional_decision(client, address)
    records = [
        (topic, value.encode("latin-1"))
        for topic, partitions in broker_data.dump_kafka(address)["topics"].items()
        for values in partitions
        for value in values
        if topic != "tracked"
    ]
    return {
        "metrics": metrics,
        "records": list_record_fields(records),
        "redis": list_redis_fields(broker_data.dump_redis(address)),
    }


def _request_provisional_decision(client, address):
    with Redis.from_url(address.redis) as redis:
        redis.client_pause(10_000, all=False)
        try:
            client.decide_many("cart", [{"unit_id": "provisional", "context": create_context(0)}])
        finally:
            redis.client_unpause()


def _list_stored_paths(value):
    """Omit a partition's index, which is random, and the depth of a node in a policy's tree."""
    return {re.sub(r"(?<=:)\d+$|\.(yes|no)(?=\.)", "", path) for path in list_json_paths(value)}


def list_record_fields(records):
    """Map each topic and record type to its field paths. `records` has (topic, value).

    The keys end in `v1`, since a record of any version must have the fields of version 1.
    """
    fields = defaultdict(set)
    for topic, value in records:
        for record in map(json.loads, value.splitlines()):
            fields[f"{topic} {record['type']} v1"] |= _list_stored_paths(record)
    return fields


def list_redis_fields(dump):
    """Map each key other than the assignments to the field paths of its JSON value."""
    fields = {"marker": set(), "format": set(), "policies": set(dump["policies"])}
    fields["format"].update(map(str, range(1, int(dump["format"]) + 1)))
    fields["marker"].add(dump["marker"].split()[0])
    fields["spending"] = list_json_paths({k: json.loads(v) for k, v in dump["spending"].items()})
    for key, value in dump.items():
        if key.startswith(("policy:", "posteriors:")):
            fields[key] = _list_stored_paths(json.loads(value.encode("latin-1")))
    return fields


def decode_assignments(dump):
    """Map each assignment's key to the text before its bar and to its values, by position."""
    assignments = {}
    for key, value in dump.items():
        if key.startswith("answer:") and not key.endswith("/provisional"):
            batch, _, packed = value.encode("latin-1").partition(b"|")
            values = [
                {"json": json.loads(item)} if isinstance(item, bytes) else item
                for item in msgspec.msgpack.decode(packed)
            ]
            assignments[key] = {"expires_after_batch": batch.decode()} | dict(enumerate(values))
    return assignments
