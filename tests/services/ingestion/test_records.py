"""The records that events become, read back from a real log and store."""

import json
from contextlib import closing
from datetime import UTC, datetime

import pytest

from leafwise.core.errors import UnavailableError
from leafwise_services.backends.sqlite.event_log import SqliteLog
from leafwise_services.backends.sqlite.policy_store import SqliteStore
from leafwise_services.contracts.alias_sets import decode_alias_set, list_unit_ids
from leafwise_services.ingestion.forwarder import EventForwarder, TrackedRecord
from leafwise_services.runtime.api_keys import ALL_SCOPES
from leafwise_services.runtime.policy_cache import PolicyCache
from support.api_client import run_embedded_services
from support.event_log import read_topic_records

NOW = 1_800_000_000.0
EARLIER = NOW - 90.5
TRACK_SCOPE = frozenset(["track"])
CONVERSION = {"type": "conversion", "unit_id": "u", "goal": "click"}
IMPRESSION = {"type": "impression", "unit_id": "u", "experiment": "trial"}
REFUND = {"type": "refund", "unit_id": "u", "conversion_id": "order-7"}
ALIAS = {"type": "alias", "unit_id": "user", "previous_id": "anonymous"}
FALLBACK = {"type": "fallback", "unit_id": "u", "experiment": "trial", "id": "request-1"}


class Ingestion:
    def __init__(self, log, store, versions):
        self.log, self.store = log, store
        self.policies = PolicyCache(store, log)
        self.policies.current = versions
        self.forwarder = EventForwarder(log, store, self.policies, lambda: NOW)

    def send_events(self, *events, scopes=ALL_SCOPES):
        return self.forwarder.forward_events([(event, scopes) for event in events])

    def read_records(self, topic):
        records = read_topic_records(self.log, topic)
        return [json.loads(line) for record in records for line in record.value.splitlines()]

    def read_field(self, topic, name):
        return [record.get(name) for record in self.read_records(topic)]

    def get_linked_ids(self, unit_id):
        [encoded_set] = self.store.get_alias_sets([unit_id])
        return encoded_set and sorted(list_unit_ids(decode_alias_set(encoded_set)))


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The policy of the experiment `trial`, whose batch 1 is open."""
    directory = tmp_path_factory.mktemp("data")
    with run_embedded_services(directory) as api:
        api.apply_spec()
        api.run_batch_with_winner("a", unit_count=30)
    with (
        closing(SqliteLog(directory / "log.sqlite")) as log,
        closing(SqliteStore(directory / "store.sqlite")) as store,
    ):
        return {"trial": PolicyCache(store, log).get("trial")}


@pytest.fixture
def ingestion(tmp_path, versions):
    with (
        closing(SqliteLog(tmp_path / "log")) as log,
        closing(SqliteStore(tmp_path / "store")) as store,
    ):
        yield Ingestion(log, store, versions)


def raise_unavailable(*_):
    raise UnavailableError("the back end is down")


def test_amount_synonyms_apply_only_if_value_is_absent(ingestion):
    cases = [
        ({"revenue": 12.5}, 12.5),
        ({"total": "12.5"}, 12.5),
        ({"amount": 12.5, "value": None}, 12.5),
        ({"value": 0, "revenue": 9}, 0),
        ({"revenue": 0, "total": 9}, 0),
        ({"amount": 1, "total": 2, "revenue": 3}, 3),
        ({"revenue": "$3", "total": 4}, 4),
        *(({"amount": unusable}, None) for unusable in (True, {"cents": 5}, "", 1e300, "nan")),
    ]
    reasons = ingestion.send_events(*(CONVERSION | fields for fields, _ in cases))
    assert reasons == [None] * len(cases)
    assert ingestion.read_field("conversions", "value") == [value for _, value in cases]


def test_timestamp_applies_only_if_usable_and_time_is_absent(ingestion):
    usable = [EARLIER * scale for scale in (1, 1e3, 1e6, 1e9)]
    usable += [str(int(EARLIER * 1000)), datetime.fromtimestamp(EARLIER, UTC).isoformat()]
    unusable = ["2027-01-15 07:00:00", "[timestamp]", 0, 0.73, 48151623, -1, True, [], 10**400]
    unusable += [float("nan"), "0001-01-01T00:00:00Z", 20270115075829, (NOW + 7200) * 1000]
    events = [{"timestamp": timestamp} for timestamp in usable + unusable]
    events.append({"time": EARLIER - 1, "timestamp": EARLIER})
    expected = [EARLIER] * len(usable) + [NOW] * len(unusable) + [EARLIER - 1]
    for topic, base in (("conversions", CONVERSION), ("impressions", IMPRESSION | {"offer": "a"})):
        assert not any(ingestion.send_events(*(base | fields for fields in events)))
        assert ingestion.read_field(topic, "time") == pytest.approx(expected, abs=1e-3, rel=0)


def test_conversion_with_time_keeps_released_id(ingestion):
    ingestion.send_events(CONVERSION | {"time": 1_799_999_000, "value": 10})
    assert ingestion.read_field("conversions", "id") == ["\t1799999000.0:10.0"]


@pytest.mark.parametrize(
    ("events", "expected_id_count"),
    [
        ([CONVERSION, CONVERSION], 4),
        ([REFUND, REFUND], 4),
        ([IMPRESSION | {"cost": 0.5}] * 2, 4),
        ([CONVERSION | {"order_id": order, "value": 10, "time": EARLIER} for order in "ab"], 2),
        ([CONVERSION | {"order_id": 7, "timestamp": EARLIER + offset} for offset in (0, 1)], 1),
        ([CONVERSION | {"timestamp": (NOW + 5) * 1000}] * 2, 1),
        ([CONVERSION | {"order_id": 7, "value": value} for value in (10, 10, 4)], 2),
        ([CONVERSION | {"order_id": {"unusable": 7}}], 2),
        ([REFUND | {"time": EARLIER, "conversion_id": order} for order in "aab"], 2),
        ([IMPRESSION | {"time": NOW + offset} for offset in (5, 5, 6)], 2),
    ],
)
def test_derived_ids_when_request_is_sent_twice(ingestion, events, expected_id_count):
    for _ in range(2):
        assert not any(ingestion.send_events(*events))
    topic = "impressions" if events[0]["type"] == "impression" else "conversions"
    assert len(set(ingestion.read_field(topic, "id"))) == expected_id_count


def test_redelivered_kafka_record_keeps_its_ids(ingestion):
    payload = json.dumps([CONVERSION, "invalid", CONVERSION, REFUND]).encode()
    first, second = (TrackedRecord(payload, NOW, f"partition 0, offset {n}") for n in (1, 2))
    ingestion.forwarder.forward_records([first, second])
    ingestion.forwarder.forward_records([second._replace(arrival_time=NOW + 9)])
    ids = ingestion.read_field("conversions", "id")
    assert len(set(ids[:6])) == 6
    assert ids[6:] == ids[3:6]


def test_redelivered_impressions_keep_their_ids(ingestion):
    record = TrackedRecord(json.dumps([IMPRESSION] * 2).encode(), NOW, "partition 0, offset 1")
    for _ in range(2):
        ingestion.forwarder.forward_records([record])
    ids = ingestion.read_field("impressions", "id")
    assert ids[0] != ids[1]
    assert ids[2:] == ids[:2]


def test_track_scope_marks_conversion_public_and_rejects_negative_amount(ingestion):
    events = [CONVERSION | {name: -50} for name in ("value", "revenue", "total", "amount")]
    events.append(CONVERSION | {"value": 0, "public": False})
    *reasons, last_reason = ingestion.send_events(*events, scopes=TRACK_SCOPE)
    assert all(reason.startswith("value: is -50") and "refund" in reason for reason in reasons)
    assert last_reason is None
    assert not any(ingestion.send_events(*events))
    assert ingestion.read_field("conversions", "value") == [0, -50, -50, -50, -50, 0]
    assert ingestion.read_field("conversions", "public") == [True, *[None] * 5]


def test_future_impression_is_clamped_unless_it_assigns_offer(ingestion):
    future = IMPRESSION | {"time": NOW + 86_400}
    reasons = ingestion.send_events(future, IMPRESSION | {"time": EARLIER}, future | {"offer": "a"})
    assert reasons[:2] == [None, None]
    assert "more than an hour ahead" in reasons[2]
    assert ingestion.read_field("impressions", "time") == [NOW, EARLIER]
    assert ingestion.read_field("impressions", "batch") == [1, 1]


def test_only_decide_scope_dates_and_trusts_alias(ingestion):
    forged = {"trusted": True, "is_trusted": True, "scopes": ["decide"]}
    stated_times = [{"time": EARLIER}, {"timestamp": EARLIER}, {"time": NOW + 60}, {}]
    events = [ALIAS | forged | fields for fields in stated_times]
    assert not any(ingestion.send_events(*events, ALIAS | {"time": "x"}, scopes=TRACK_SCOPE))
    ingestion.send_events(*events, scopes=frozenset(["decide"]))
    ingestion.forwarder.forward_records([TrackedRecord(json.dumps(events[0]).encode(), NOW, "0")])
    assert [(link["trusted"], link["time"]) for link in ingestion.read_records("conversions")] == [
        *[(False, NOW)] * 5,
        *((True, time) for time in (EARLIER, EARLIER, NOW, NOW, EARLIER)),
    ]


def test_alias_of_id_to_itself_is_accepted_without_record(ingestion):
    reasons = ingestion.send_events(ALIAS | {"unit_id": 7, "previous_id": "7"}, "invalid")
    assert reasons == [None, "an event must be a JSON object"]
    assert ingestion.read_records("conversions") == []


def test_links_reach_store_before_log_and_retry_is_logged(ingestion, monkeypatch):
    events = [ALIAS, ALIAS | {"previous_id": "phone"}]
    with monkeypatch.context() as patch:
        patch.setattr(ingestion.log, "append", raise_unavailable)
        with pytest.raises(UnavailableError):
            ingestion.send_events(*events, scopes=TRACK_SCOPE)
    for unit_id in ("anonymous", "phone", "user"):
        assert ingestion.get_linked_ids(unit_id) == ["anonymous", "phone", "user"]
    ingestion.send_events(*events, scopes=TRACK_SCOPE)
    assert ingestion.read_field("conversions", "previous_id") == ["anonymous", "phone"]


@pytest.mark.parametrize("method_name", ["get_alias_sets", "put_alias_sets"])
def test_store_outage_loses_no_link(ingestion, monkeypatch, method_name):
    monkeypatch.setattr(ingestion.store, method_name, raise_unavailable)
    assert ingestion.send_events(ALIAS, CONVERSION) == [None, None]
    assert ingestion.read_field("conversions", "type") == ["alias", "conversion"]


def test_refund_with_invalid_amount_is_never_a_full_refund(ingestion):
    invalid = [{"value": 0}, {"value": -5}, {"amount": "12,50"}, {"value": None, "total": -1}]
    reasons = ingestion.send_events(
        *(REFUND | fields for fields in invalid), REFUND | {"amount": 2, "goal": " Click"}
    )
    assert [reason and reason.split(":")[0] for reason in reasons] == [*["value"] * 4, None]
    [record] = ingestion.read_records("conversions")
    assert (record["value"], record["goal"], record["conversion_id"]) == (2, "click", "order-7")


def test_fallback_needs_existing_experiment_and_request_id(ingestion):
    reasons = ingestion.send_events(
        FALLBACK, FALLBACK | {"experiment": "trail"}, FALLBACK | {"id": None}
    )
    assert reasons[0] is None
    assert "did you mean 'trial'" in reasons[1]
    assert reasons[2].startswith("id:")
    assert ingestion.read_records("impressions") == [FALLBACK | {"v": 2, "time": NOW}]


def test_rejection_sample_identifies_event_without_other_fields(ingestion):
    events = [REFUND | {"goal": "click"}, FALLBACK, IMPRESSION, CONVERSION | {"value": "x"}]
    personal_data = {"email": "never@logged.example"}
    ingestion.send_events(*(event | personal_data for event in events), scopes=TRACK_SCOPE)
    assert ingestion.read_field("rejected", "sample") == events
    assert ingestion.read_field("rejected", "reason")[:3] == [
        f"{name} need a key with the scope decide"
        for name in ("refunds", "fallbacks", "impressions")
    ]
    assert ingestion.read_records("impressions") == ingestion.read_records("conversions") == []


def test_conversion_logs_arrival_only_if_it_differs_from_time(ingestion):
    ingestion.send_events(CONVERSION, CONVERSION | {"time": EARLIER})
    assert ingestion.read_field("conversions", "arrived_at") == [None, NOW]
