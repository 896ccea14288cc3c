import json
import time
from contextlib import closing

from kafka import KafkaProducer

from leafwise_services.app.bootstrap import start_services
from leafwise_services.ingestion.forwarder import EventForwarder
from leafwise_services.runtime.clock import SimulatedClock
from leafwise_services.runtime.settings import Settings
from support.api_client import ApiClient
from support.orders import get_order_totals
from support.polling import wait_until


def test_tracked_topic_ids_are_normalized(deployed, tmp_path):
    settings = deployed.model_copy(update={"data": tmp_path, "port": 0})
    with (
        start_services(settings, time.time) as url,
        closing(KafkaProducer(bootstrap_servers=settings.kafka)) as producer,
    ):
        api = ApiClient(url)
        wait_until(lambda: api.http.get("/readyz").is_success)
        api.apply_spec()
        api.decide_many(["7", "8"])
        for unit_id in (7.0, 8, "007", 7.5, "\ud800"):
            event = {"type": "conversion", "goal": "click", "unit_id": unit_id}
            producer.send(settings.get_topic_name("tracked"), json.dumps(event).encode()).get(30)
        wait_until(lambda: api.get_report()["events"]["received"] == 5)
        counts = api.get_report()["events"]
    assert (counts["accepted"], counts["unmatched"], counts["rejected"]) == (2, 1, 2)


def test_redelivered_purchases_aliases_and_refunds_count_once(deployed, tmp_path, monkeypatch):
    clock, deliveries = SimulatedClock(time.time()), []
    forward_records = EventForwarder.forward_records

    def record_deliveries(forwarder, records):
        forward_records(forwarder, records)
        deliveries.extend(record.location for record in records)

    monkeypatch.setattr(EventForwarder, "forward_records", record_deliveries)
    purchase = {"type": "conversion", "goal": "click", "unit_id": "user", "revenue": 10}
    events = [
        *(purchase, purchase, purchase | {"id": "order-7"}),
        {"type": "alias", "unit_id": "user", "previous_id": "anonymous"},
        {"type": "refund", "unit_id": "anonymous", "conversion_id": "order-7", "value": 3},
    ]
    settings = deployed.model_copy(update={"data": tmp_path, "port": 0})
    with (
        start_services(settings, clock) as url,
        closing(KafkaProducer(bootstrap_servers=settings.kafka)) as producer,
    ):
        api = ApiClient(url, clock)
        wait_until(lambda: api.http.get("/readyz").is_success)
        api.apply_spec()
        api.decide("anonymous")
        topic = settings.get_topic_name("tracked")
        producer.send(topic, json.dumps(events).encode(), timestamp_ms=int(clock() * 1000)).get(30)
        wait_until(lambda: len(deliveries) == 1)

        # Another consumer group reads the record again, as after a commit that was lost.
        monkeypatch.setattr(Settings, "ingestion_group", f"{settings.prefix}-second")
        replica_settings = settings.model_copy(update={"data": tmp_path / "replica"})
        with start_services(replica_settings, clock, service_names=["ingestion"]):
            wait_until(lambda: len(deliveries) == 2)
            api.advance_past_window()
            wait_until(lambda: api.get_report()["pending"] == 0)  # once the offsets are committed
            assert get_order_totals(api) == (1, 10 + 10 + 7)
        counts = api.get_report()["events"]
    assert (counts["accepted"], counts["duplicate"]) == (4, 4)
