"""The four services, each in a separate process."""

import json
import random
import re
import time
from contextlib import ExitStack
from secrets import token_hex

import httpx
from kafka import KafkaProducer
from kafka.errors import KafkaError

from leafwise_services.runtime.settings import Settings
from support.api_client import ApiClient
from support.polling import wait_until
from support.processes import ServerProcess

SERVICE_NAMES = ("modeling", "allocation", "ingestion", "analysis")


def get_service_name(path):
    """Return the name of the service that handles the URL path `path`."""
    if re.search(r"/(decide|decide-many|preview|target|plan)$|^/ofrep/", path):
        return "allocation"
    if re.fullmatch(r"/v1/(events|track|identify|alias|batch|pixel.gif|postback)", path):
        return "ingestion"
    return "analysis" if path.endswith(("/report", "/export", "/evaluate")) else "modeling"


class ServiceCluster(ExitStack):
    """Starts and kills service replicas. `variables` are settings for every process."""

    def __init__(self, brokers, data_directory, **variables):
        super().__init__()
        self.brokers, self.data_directory = brokers, data_directory
        self.variables = {"kafka": brokers.kafka, "redis": brokers.redis} | variables
        self.variables["prefix"] = f"t{token_hex(4)}"
        self.settings = Settings(**self.variables)
        self.servers = {service: [] for service in SERVICE_NAMES}
        self._producer = None
        self._http = httpx.Client(trust_env=False, timeout=30)

    def start(self, *services, wait_for_ready=True):
        new_servers = [
            ServerProcess("serve", service, data=self.data_directory, port=0, **self.variables)
            for service in services
        ]
        for service, server in zip(services, new_servers, strict=True):
            self.servers[service].append(self.enter_context(server))
        if wait_for_ready:
            self.wait_until_ready()

    def kill(self, service, replica=-1):
        self.servers[service].pop(replica).kill()

    def get(self, service, path):
        return self._http.get(self.servers[service][0].url + path)

    def wait_until_ready(self):
        for server in [server for replicas in self.servers.values() for server in replicas]:
            wait_until(lambda s=server: self._http.get(f"{s.url}/readyz").is_success, 90)

    def get_metric(self, service, name, label=""):
        lines = self.get(service, "/metrics").text.splitlines()
        prefix = f"leafwise_{name}{{"
        [sample] = [line for line in lines if line.startswith(prefix) and label in line]
        return float(sample.rpartition(" ")[2])

    def create_api_client(self, name):
        """Return a client that routes each request to a random replica of the path's service."""

        def route_request(request):
            replicas = list(self.servers[get_service_name(request.url.path)])
            if not replicas:
                raise httpx.ConnectError("the service is down")
            request.url = request.url.copy_with(port=httpx.URL(random.choice(replicas).url).port)

        api = ApiClient("http://127.0.0.1", name=name)
        api.http.event_hooks = {"request": [route_request], "response": []}
        return api

    def produce_records(self, values, **options):
        """Produce `values` to the `tracked` topic, retrying until Kafka acknowledges them all."""
        if self._producer is None:
            self._producer = KafkaProducer(
                bootstrap_servers=self.settings.kafka,
                acks="all",
                enable_idempotence=False,
                reconnect_backoff_max_ms=500,
            )
            self.callback(self._producer.close, 1)
        topic = self.settings.get_topic_name("tracked")
        values = [json.dumps(v).encode() if isinstance(v, dict) else v for v in values]
        for _ in range(100):
            try:
                futures = [
                    self._producer.send(topic, v, key=token_hex(2).encode(), **options)
                    for v in values
                ]
                return [future.get(60) for future in futures]
            except KafkaError:
                time.sleep(0.2)
        raise AssertionError(f"Kafka did not acknowledge {len(values)} records on {topic}")
