"""Allocators and modeling on one policy store: races, outages and backfills."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.json import encode

from leafwise.core.errors import UnavailableError
from leafwise.core.persistence import FORMAT_VERSION
from leafwise.experiment import Experiment
from leafwise_services.allocation.allocator import Allocator
from leafwise_services.allocation.policy_evaluator import PolicyEvaluator
from leafwise_services.allocation.schemas import DecisionRequest
from leafwise_services.allocation.spend_tracker import SpendTracker
from leafwise_services.backends.redis_store import RedisStore
from leafwise_services.backends.sqlite import SqliteLog, SqliteStore
from leafwise_services.contracts.alias_sets import (
    AliasGroup,
    decode_alias_set,
    encode_alias_set,
    list_unit_ids,
)
from leafwise_services.contracts.event_records import (
    CONVERSIONS_TOPIC,
    IMPRESSIONS_TOPIC,
    AliasRecord,
    pack_events,
)
from leafwise_services.contracts.policy_records import PolicyVersion
from leafwise_services.contracts.ports import WriteRejectedError
from leafwise_services.ledger import Ledger
from leafwise_services.modeling.publisher import PolicyPublisher
from leafwise_services.modeling.transitions import create_initial_record

TTL_SECONDS = 3600
OFFER_COSTS = {"a": 1, "b": 10, "c": 100}


class Replica:
    """An allocator that keeps its log in `records`."""

    def __init__(self, store, **spec_fields):
        offers = [{"name": name, "cost": cost} for name, cost in OFFER_COSTS.items()]
        spec = {"name": "x", "goal": "click", "offers": offers, "assignment_ttl": "1h"}
        record = create_initial_record(Experiment.from_dict(spec | spec_fields), "salt", 0.0)
        self.evaluator = PolicyEvaluator(PolicyVersion.from_bytes(encode(record)), SpendTracker())
        self.records = []
        self._allocator = Allocator(self._append_records, store, lambda: True)

    def decide_offers(self, unit_ids, now, only_offer=None):
        exclude = only_offer and [name for name in OFFER_COSTS if name != only_offer]
        decisions = [
            self.evaluator.evaluate_request(DecisionRequest(unit_id=unit_id, exclude=exclude), now)
            for unit_id in unit_ids
        ]
        return [response.offer for response in self._allocator.assign_offers(decisions)]

    def _append_records(self, records):
        self.records += [json.loads(line) for _, value in records for line in value.splitlines()]


class InterruptedStore:
    """Delegates to `store`, and calls `before_swap` once, just before the first swap."""

    def __init__(self, store, before_swap):
        self._store, self._callbacks = store, [before_swap]

    def __getattr__(self, name):
        return getattr(self._store, name)

    def swap_assignments(self, transactions):
        if self._callbacks:
            self._callbacks.pop()()
        return self._store.swap_assignments(transactions)


@pytest.fixture
def store(tmp_path):
    with closing(SqliteStore(tmp_path / "store")) as store:
        yield store


@pytest.fixture
def append_and_synchronize(tmp_path, store):
    """A function that appends events to the log, and then runs one of modeling's polls."""
    with (
        closing(SqliteLog(tmp_path / "log")) as log,
        closing(Ledger(tmp_path / "ledger", log)) as ledger,
    ):
        publisher = PolicyPublisher(log, store, ledger)
        publisher.publish_record(Replica(store).evaluator.policy_version.record)

        def append_and_poll(topic, events):
            log.append(pack_events(topic, events))
            ledger.consume_log()
            publisher.recover_store()

        yield append_and_poll


def put_alias_set(store, *groups):
    store.put_alias_sets(dict.fromkeys(list_unit_ids(groups), encode_alias_set(groups)))


def assert_concurrent_replicas_agree(stores):
    """Each replica prefers another offer and uses another id, for a claim and then a renewal."""
    indices = range(300)
    for index in indices:
        put_alias_set(stores[0], AliasGroup((f"a{index}",)), AliasGroup((f"b{index}",), 0.0))
    replicas = list(map(Replica, stores))

    def decide_in_groups(replica, prefix, now):
        for index in indices[::10]:
            unit_ids = [f"{kind}{n}" for n in range(index, index + 10) for kind in (prefix, "u")]
            replica.decide_offers(unit_ids, now)
        return [record["assignment"] for record in replica.records]

    for now in (1.0, TTL_SECONDS + 3.0):
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(decide_in_groups, replicas, "ab", [now, now + 1])
        assert first == second
    assert [assignment.get("renewal", False) for assignment in first] == [False] * 600 + [
        True
    ] * 600


def test_concurrent_replicas_agree_on_sqlite(store):
    assert_concurrent_replicas_agree([store, store])


def test_concurrent_replicas_agree_on_redis(deployed):
    with closing(RedisStore(deployed)) as first, closing(RedisStore(deployed)) as second:
        assert_concurrent_replicas_agree([first, second])


def test_replica_that_loses_renewal_serves_and_is_charged_winners_offer(store):
    winner = Replica(store)
    winner.decide_offers(["u"], 0.0, "a")
    interrupted = InterruptedStore(store, lambda: winner.decide_offers(["u"], TTL_SECONDS, "c"))
    loser = Replica(interrupted, budget=100)
    assert loser.decide_offers(["u"], TTL_SECONDS + 1) == ["c"]
    assert loser.records[0]["assignment"] == winner.records[-1]["assignment"]
    assert loser.evaluator.is_budget_exhausted(TTL_SECONDS + 1)


def test_first_claim_yields_to_one_under_id_that_was_linked_meanwhile(store):
    groups = [AliasGroup(("user",)), AliasGroup(("phone",), 0.0)]
    put_alias_set(store, *groups)
    winner = Replica(store)

    def link_and_decide():
        put_alias_set(store, *groups, AliasGroup(("laptop",), 1.0))
        winner.decide_offers(["laptop"], 2.0)

    loser = Replica(InterruptedStore(store, link_and_decide))
    loser.decide_offers(["phone"], 0.5)
    assert loser.records[0]["assignment"] == winner.records[0]["assignment"]


def test_assignment_made_without_knowing_public_link_yields_to_earlier_one(store):
    replica = Replica(store)
    replica.decide_offers(["anonymous"], 0.0, "a")
    replica.decide_offers(["user"], 2.0, "b")
    put_alias_set(store, AliasGroup(("user",)), AliasGroup(("anonymous",), 1.0))
    assert replica.decide_offers(["anonymous", "user"], 3.0) == ["a", "a"]


@pytest.mark.parametrize("error_class", [WriteRejectedError, UnavailableError])
def test_failed_swap_makes_only_its_decisions_provisional(store, error_class):
    def raise_error():
        raise error_class("the store has failed")

    healthy = Replica(store)
    healthy.decide_offers(["expired"], 0.0, "a")
    healthy.decide_offers(["assigned"], 1.0, "b")
    put_alias_set(store, AliasGroup(("assigned", "linked")))
    put_alias_set(store, AliasGroup(("new", "also new")))
    failing = Replica(InterruptedStore(store, raise_error))
    unit_ids = ["expired", "linked", "new", "also new", "unlinked"]
    offers = failing.decide_offers(unit_ids, TTL_SECONDS)
    assert [record["unit_id"] for record in failing.records] == unit_ids
    provisional_ids = [record["unit_id"] for record in failing.records if "provisional" in record]
    assert provisional_ids == ["expired", "new", "also new"]
    assert failing.records[0]["assignment"]["renewal"]
    assert healthy.decide_offers(unit_ids, TTL_SECONDS) == offers


def test_backfill_overwrites_unlogged_assignment_but_not_renewal(store, append_and_synchronize):
    logged, unlogged = Replica(store), Replica(store)
    logged.decide_offers(["renewed", "replaced"], 0.0, "a")
    unlogged.decide_offers(["renewed"], TTL_SECONDS, "b")
    logged.records[1]["assignment"] |= {"offer": "c", "time": 2.0}
    append_and_synchronize(IMPRESSIONS_TOPIC, logged.records)
    assert logged.decide_offers(["renewed", "replaced"], TTL_SECONDS + 1) == ["b", "c"]


def test_modeling_rewrites_alias_sets_in_order_of_link_time(store, append_and_synchronize):
    def link_publicly(unit_id, previous_id, time):
        append_and_synchronize(
            CONVERSIONS_TOPIC, [AliasRecord(FORMAT_VERSION, unit_id, previous_id, time, False)]
        )
        encoded_sets = store.get_alias_sets(list("abcd"))
        return [
            encoded and "".join(sorted(list_unit_ids(decode_alias_set(encoded))))
            for encoded in encoded_sets
        ]

    assert link_publicly("a", "b", 1.0) == ["ab", "ab", None, None]
    assert link_publicly("b", "c", 3.0) == ["abc", "abc", "abc", None]
    # This link is earlier, and a public link cannot join two sets.
    assert link_publicly("c", "d", 2.0) == ["ab", "ab", "cd", "cd"]
