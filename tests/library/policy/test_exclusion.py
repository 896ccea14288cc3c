"""Each distinct `exclude` set has its own independent, stable draw."""

import pytest

from leafwise import Experiment, Policy
from leafwise.segmentation.segments import Segmentation
from support.api_client import make_unit_ids
from support.rotation import assert_rotation_follows_probabilities


def create_policy(offers):
    experiment = Experiment.from_dict({"name": "x", "goal": "click", "offers": offers})
    return Policy(experiment, Segmentation.create_uniform_prior(experiment), batch=0, salt="salt")


def draw_offers(policy, exclude):
    return [policy.decide({}, unit_id, exclude).offer for unit_id in make_unit_ids(200)]


# xxh3 mixes its key differently for inputs of up to 3, 8, 16 and 128 bytes.
@pytest.mark.parametrize("prefix", ["", "visitor-", "0f8fad5b-d9cb-469f-a165-"])
def test_successive_draws_follow_their_probabilities(prefix):
    policy = create_policy([{"name": name, "weight": 2 + i} for i, name in enumerate("abcde")])

    def decide_requests(requests):
        decisions = (policy.decide({}, unit_id, exclude) for unit_id, exclude in requests)
        return [(decision.offer, decision.probability) for decision in decisions]

    assert_rotation_follows_probabilities(
        decide_requests, make_unit_ids(10_000, prefix), offer_count=5
    )


def test_draw_depends_only_on_set_of_names():
    policy = create_policy([*"abcde"])
    expected_offers = draw_offers(policy, ["b", "d"])
    assert draw_offers(policy, (" D", "B", "d")) == expected_offers
    # An added offer shifts the indices. It is retired, so the probabilities stay the same.
    extended_policy = create_policy([{"name": "new", "retired": True}, *"aBcde"])
    assert draw_offers(extended_policy, {"b", "d"}) == expected_offers
