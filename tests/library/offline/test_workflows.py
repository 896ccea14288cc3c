import inspect
import json
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest

import leafwise
from leafwise.files.customer_list import CustomerList
from leafwise.offline.mailing import assign_next_batch

SPEC = {
    "name": "mail",
    "goal": "order",
    "offers": [{"name": "plain", "value": 10}, {"name": "gift", "value": 12}],
    "cost": 1,
    "covariates": [{"name": "age", "levels": ["young", "old"]}, {"name": "n", "type": "number"}],
}
EXPERIMENT = leafwise.Experiment.model_validate(SPEC)


def make_covariate_columns(size, seed):
    rng = np.random.default_rng(seed)
    return {"age": rng.choice(["young", "old"], size).tolist(), "n": rng.random(size)}


@pytest.fixture(scope="module")
def history():
    """Randomized results in which only `gift` is profitable, and only for `age == "old"`."""
    rng = np.random.default_rng(1)
    rows = make_covariate_columns(8000, 0)
    offer = rng.choice(["plain", "gift"], 8000)
    rate = np.where((offer == "gift") & (np.array(rows["age"]) == "old"), 0.3, 0.02)
    return rows | {"offer": offer.tolist(), "converted": rng.random(8000) < rate}


@pytest.fixture(scope="module")
def policy(history):
    return leafwise.fit(EXPERIMENT, pl.DataFrame(history))


def test_fit_learns_best_offer_per_segment(policy):
    probabilities = policy.probabilities(pl.DataFrame({"age": ["old", "young"], "n": [0.5, 0.5]}))
    assert probabilities == pytest.approx(np.array([[0.1, 0.9, 0.0], [0.1, 0.1, 0.8]]), abs=1e-3)


def test_fit_matches_for_pandas_and_polars(policy, history):
    assert leafwise.fit(EXPERIMENT, pd.DataFrame(history)).to_json() == policy.to_json()


@pytest.mark.parametrize("library", [pl, pd])
def test_decide_many_matches_decide(policy, library):
    rows = make_covariate_columns(300, 2) | {"unit_id": [f"ü{index}" for index in range(300)]}
    rows["age"][:3] = [None, " OLD", "ancient"]
    frame = policy.decide_many(library.DataFrame(rows))
    assert isinstance(frame, library.DataFrame)
    decisions = [
        policy.decide({"age": age, "n": number}, unit_id)
        for age, number, unit_id in zip(*rows.values(), strict=True)
    ]
    for field in ("probability", "randomized", "segment"):
        assert list(frame[field]) == [getattr(decision, field) for decision in decisions]
    offers = [offer if isinstance(offer, str) else None for offer in frame["offer"]]
    assert offers == [decision.offer for decision in decisions]


def test_fit_on_empty_frame_returns_initial_policy():
    decision = leafwise.fit(EXPERIMENT, pl.DataFrame()).decide({}, "u")
    assert (decision.batch, decision.randomized, decision.probability) == (0, True, 0.5)


def test_policy_round_trip_preserves_decisions(policy, tmp_path):
    policy.save(tmp_path / "policy.json")
    frame = pl.DataFrame(make_covariate_columns(500, 3) | {"unit_id": range(500)})
    for copy in (
        leafwise.Policy.load(tmp_path / "policy.json"),
        pickle.loads(pickle.dumps(policy)),
    ):
        assert np.array_equal(copy.probabilities(frame), policy.probabilities(frame))
        assert copy.decide_many(frame).equals(policy.decide_many(frame))


def test_from_json_rejects_newer_format(policy):
    with pytest.raises(leafwise.BadInput, match="upgrade leafwise"):
        leafwise.Policy.from_json(json.dumps(json.loads(policy.to_json()) | {"v": 99}).encode())


def test_decide_many_rejects_missing_covariate(policy):
    with pytest.raises(leafwise.BadInput, match=r"'age'.*did you mean 'agee'"):
        policy.decide_many(pl.DataFrame({"agee": ["old"], "n": [1]}))


def test_decide_retains_no_memory_per_unit(policy):
    tracemalloc.start()
    for unit in range(20_000):
        policy.decide({"age": f"unknown {unit}", "n": unit}, f"u{unit}")
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 20_000


def test_import_loads_no_numeric_library():
    code = "import leafwise, sys; print({'numpy', 'polars', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_public_signatures_are_inspectable():
    exports = [getattr(leafwise, name) for name in leafwise.__all__ if not name.startswith("_")]
    members = [
        member
        for export in exports
        for name, member in vars(export).items()
        if not name.startswith("_")
    ]
    functions = list(filter(inspect.isfunction, exports + members))
    assert {leafwise.analyze, leafwise.Policy.probabilities} <= set(functions)
    for function in functions:
        assert inspect.signature(function).return_annotation is not inspect.Signature.empty


def test_experiments_split_a_list_independently(tmp_path):
    pl.DataFrame({"unit_id": range(4000)}).write_csv(tmp_path / "list.csv")
    offers = []
    for name in ("spring", "autumn"):
        experiment = leafwise.Experiment.from_dict(
            {"name": name, "goal": "g", "offers": ["a", "b"]}
        )
        customers = CustomerList.from_file(experiment, tmp_path / "list.csv")
        assign_next_batch(experiment, [], customers, None, tmp_path / "out.csv")
        output = pl.read_csv(tmp_path / "out.csv")
        decisions = leafwise.fit(experiment, pl.DataFrame()).decide_many(output)
        assert output["offer"].equals(decisions["offer"])
        offers.append(output["offer"])
    assert (offers[0] == offers[1]).mean() == pytest.approx(0.5, abs=4 * 0.5 / 4000**0.5)


def test_salt_replaces_name_and_seed():
    policy = leafwise.fit(EXPERIMENT, pl.DataFrame(), seed=5, salt="0")
    decisions = [policy.decide({}, unit_id).offer[0] for unit_id in range(16)]
    assert "".join(decisions) == "ggppgggpgggggggp"  # as in release 0.1.0, with `seed=0`
