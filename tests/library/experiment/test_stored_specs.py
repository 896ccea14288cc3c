"""A spec in format version 1 has `assignment_ttl: forever`."""

import json
import pickle
from pathlib import Path

import pytest

from leafwise import Experiment, Policy
from leafwise.segmentation.segments import Segmentation

# `experiment-0.1.0.pickle` is this spec, pickled by 0.1.0.
SPEC = {
    "name": "welcome",
    "goal": "order",
    "offers": ["a", "b"],
    "covariates": [{"name": "age", "levels": ["young", "old"]}],
    "batches": {"size": 100, "count": 3},
    "contrasts": [["b", "a"]],
    "stop": {"expected_loss": 0.01},
    "budget": 50,
}
VERSION_1_FIELDS = {"assignment_ttl": "forever", "open_windows": "wait", "outcome": "conversion"}
VERSION_1_EXPERIMENT = Experiment.from_dict(SPEC | VERSION_1_FIELDS)


def create_policy(experiment):
    return Policy(experiment, Segmentation.create_uniform_prior(experiment), batch=0, salt="salt")


def test_version_1_policy_keeps_assignments_forever():
    stored = json.loads(create_policy(Experiment.from_dict(SPEC)).to_json()) | {"v": 1}
    del stored["spec"]["assignment_ttl"], stored["spec"]["open_windows"]
    stored["spec"]["outcome"] = "conversion"
    policy = Policy.from_json(json.dumps(stored).encode())
    assert policy.experiment == VERSION_1_EXPERIMENT
    assert json.loads(policy.to_json())["v"] == 2
    assert Policy.from_json(policy.to_json()).experiment == VERSION_1_EXPERIMENT


def test_version_1_pickle_keeps_assignments_forever():
    experiment = pickle.loads(Path(__file__).with_name("experiment-0.1.0.pickle").read_bytes())
    assert experiment == VERSION_1_EXPERIMENT
    assert Experiment.from_dict(experiment.model_dump(exclude_unset=True)) == VERSION_1_EXPERIMENT


@pytest.mark.parametrize("fields", [{}, {"assignment_ttl": "0s"}, {"window": "9w"}])
def test_pickle_preserves_assignment_ttl(fields):
    experiment = Experiment.from_dict(SPEC | fields)
    assert pickle.loads(pickle.dumps(experiment)) == experiment
    assert pickle.loads(pickle.dumps(create_policy(experiment))).experiment == experiment
