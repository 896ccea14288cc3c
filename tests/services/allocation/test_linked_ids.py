"""Serving one assignment under linked ids, over HTTP."""

from itertools import permutations

import pytest

from leafwise_services.runtime.api_keys import create_key
from support.api_client import HOUR_SECONDS, make_unit_ids, run_embedded_services
from support.polling import wait_until

PERSON_COUNT = 40  # two independent draws agree for all of them with a probability of 3 ** -40
DAY_SECONDS = 24 * HOUR_SECONDS


class People:
    """Sends requests for many people, who each have one id per prefix. A step takes a second."""

    def __init__(self, api, keys):
        self.api = api.with_key(keys["admin"])
        self._link_clients = {True: self.api, False: api.with_key(keys["track"])}

    def get_decisions(self, prefix, **fields):
        """Return the decisions for the ids with `prefix`, without their `unit_id`."""
        self.api.clock.advance(1)
        unit_ids = make_unit_ids(PERSON_COUNT, prefix)
        decisions = self.api.decide_many(unit_ids, **fields)
        assert [decision.pop("unit_id") for decision in decisions] == unit_ids
        return decisions

    def link_ids(self, prefix, previous_prefix, *, is_trusted):
        self.api.clock.advance(1)
        events = (
            {"type": "alias", "unit_id": f"{prefix}{n}", "previous_id": f"{previous_prefix}{n}"}
            for n in range(PERSON_COUNT)
        )
        assert self._link_clients[is_trusted].send_events(*events)["accepted"] == PERSON_COUNT


@pytest.fixture
def keys(tmp_path):
    return {
        scope: create_key(tmp_path / "keys.json", frozenset([scope]), None)[1]
        for scope in ("admin", "track")
    }


@pytest.fixture
def people(tmp_path, keys):
    with run_embedded_services(tmp_path) as api:
        people = People(api, keys)
        people.api.apply_spec()
        yield people


@pytest.mark.parametrize("is_trusted", [True, False])
def test_linked_ids_share_assignment_in_any_order(people, is_trusted):
    for index, steps in enumerate(permutations(["anonymous", "user", "link"])):
        anonymous, user = f"{index}-anonymous", f"{index}-user"
        served = {}
        for step in steps:
            if step == "link":
                people.link_ids(user, anonymous, is_trusted=is_trusted)
            else:
                served[step] = people.get_decisions(f"{index}-{step}")
        earliest = next(iter(served.values()))
        if steps[-1] == "link":
            assert served["anonymous"] != served["user"]
        else:
            assert served["anonymous"] == served["user"]
        stays_separate = steps[-1] == "link" and not is_trusted
        for step, decisions in served.items():
            assert people.get_decisions(f"{index}-{step}") == (
                decisions if stays_separate else earliest
            )


def test_links_are_transitive_and_apply_to_every_experiment(people):
    people.link_ids("user", "phone", is_trusted=False)
    people.link_ids("user", "laptop", is_trusted=True)
    for name in ("trial", "other"):
        people.api = people.api.for_experiment(name)
        people.api.apply_spec()
        body = {
            "requests": [{"unit_id": unit_id} for unit_id in make_unit_ids(PERSON_COUNT, "user")]
        }
        previewed = people.api.request_json("POST", "/preview", json=body)["decisions"]
        decisions = people.get_decisions("phone")
        assert [d["offer"] for d in decisions] == [d["offer"] for d in previewed]
        assert people.get_decisions("laptop") == people.get_decisions("user") == decisions


@pytest.mark.parametrize("target", ["anonymous", "user"])
def test_forged_links_change_no_offer(people, target):
    attacker = people.get_decisions("attacker")
    people.api.clock.advance(DAY_SECONDS)
    victim = people.get_decisions("anonymous")
    people.link_ids("user", "anonymous", is_trusted=False)
    assert people.get_decisions("user") == victim != attacker
    people.link_ids("attacker", target, is_trusted=False)
    assert people.get_decisions("anonymous") == people.get_decisions("user") == victim
    assert people.get_decisions("attacker") == attacker

    people.api.clock.advance(29 * DAY_SECONDS)  # only the attacker's assignment has expired
    assert people.get_decisions("attacker") != attacker
    assert people.get_decisions("anonymous") == people.get_decisions("user") == victim


def test_assignment_made_after_ttl_of_linked_one_is_kept(people):
    people.get_decisions("user")
    people.api.clock.advance(40 * DAY_SECONDS)
    current = people.get_decisions("anonymous")
    people.link_ids("user", "anonymous", is_trusted=True)
    assert people.get_decisions("user") == people.get_decisions("anonymous") == current


def test_trusted_link_prefers_offer_to_earlier_no_offer(people):
    people.api.apply_spec(cost=0.5, gamma=0.5)
    people.api.run_batch_with_winner("nobody", unit_count=100)
    earlier, later = people.get_decisions("anonymous"), people.get_decisions("user")
    pairs = list(zip(earlier, later, strict=True))
    assert any(second["offer"] and not first["offer"] for first, second in pairs)
    people.link_ids("user", "anonymous", is_trusted=True)
    expected = [first["offer"] or second["offer"] for first, second in pairs]
    for prefix in ("anonymous", "user"):
        assert [decision["offer"] for decision in people.get_decisions(prefix)] == expected


def test_override_is_same_under_each_linked_id(people):
    people.get_decisions("anonymous", exclude=["b", "c"])
    people.link_ids("user", "anonymous", is_trusted=False)
    overrides = people.get_decisions("user", exclude=["a"])
    assert {decision["offer"] for decision in overrides} == {"b", "c"}
    assert people.get_decisions("anonymous", exclude=["a"]) == overrides
    assert {decision["offer"] for decision in people.get_decisions("user")} == {"a"}


@pytest.mark.parametrize("is_trusted", [True, False])
def test_linked_ids_renew_together_after_loss_of_store(tmp_path, keys, is_trusted):
    with run_embedded_services(tmp_path) as api:
        people = People(api, keys)
        people.api.apply_spec()
        decisions = people.get_decisions("anonymous")
        for prefix in ("user", "unseen"):
            people.link_ids(prefix, "anonymous", is_trusted=is_trusted)
        people.get_decisions("user")
    (tmp_path / "store.sqlite").unlink()
    with run_embedded_services(tmp_path, api.clock) as api:
        wait_until(lambda: api.http.get("/readyz").is_success)
        people = People(api, keys)
        assert people.get_decisions("unseen") == decisions
    # A restart ends the seconds of backfill after a recovery, which the clock would jump over.
    with run_embedded_services(tmp_path, api.clock) as api:
        people = People(api, keys)
        for prefixes in permutations(["anonymous", "user", "unseen"]):
            api.clock.advance(30 * DAY_SECONDS)
            renewals = people.get_decisions(
                prefixes[0], exclude=["a"]
            )  # no other draw can match it
            assert renewals != decisions
            assert (
                people.get_decisions(prefixes[1]) == people.get_decisions(prefixes[2]) == renewals
            )
            decisions = renewals
