"""The documented Python API, and the files that 0.1.0 saved through it."""

import json
import pickle

import polars as pl
import pytest

import leafwise
from compatibility import library_results
from compatibility.comparison import assert_matches, assert_names_exist
from compatibility.fixture_files import extract_archive, read_fixture
from leafwise.design import Beliefs, Record, Situation, shares
from leafwise.files import history_from_frame, read_history
from leafwise.tree.fitting import fit_tree

EXPECTED = read_fixture("expected/library.json.xz")


@pytest.fixture(scope="module")
def saved_directory(tmp_path_factory):
    return extract_archive("library.tar.xz", tmp_path_factory.mktemp("saved"))


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    return extract_archive("inputs.tar.xz", tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("model", library_results.MODELS)
def test_saved_policy_decides_the_same(model, saved_directory):
    policy = leafwise.Policy.load(saved_directory / f"{model}.json")
    assert_matches(EXPECTED[model], library_results.query_policy(policy))


@pytest.mark.parametrize("model", library_results.MODELS)
def test_saved_policy_keeps_fields_when_saved_again(model, saved_directory, tmp_path):
    source, copy = saved_directory / f"{model}.json", tmp_path / "policy.json"
    leafwise.Policy.load(source).save(copy)
    assert_matches(json.loads(source.read_bytes()) | {"v": 2}, json.loads(copy.read_bytes()))


@pytest.mark.parametrize("model", library_results.MODELS)
def test_pickled_policy_decides_the_same(model, saved_directory):
    policy = pickle.loads((saved_directory / f"{model}.pickle").read_bytes())
    assert isinstance(policy.decide({}), leafwise.Decision)
    assert_matches(EXPECTED[model], library_results.query_policy(policy))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickled_loss_tree_predicts_the_same(saved_directory):
    model = pickle.loads((saved_directory / "loss-tree.pickle").read_bytes())
    assert_matches(EXPECTED["loss_tree"], library_results.query_loss_tree(model))


def test_network_gives_the_same_shares(saved_directory):
    actual = library_results.query_network(saved_directory / "network.json")
    assert_matches(EXPECTED["network"], actual)


def test_results_keep_attributes(input_directory):
    results = library_results.compute_results(input_directory)
    actual = {name: library_results.list_attribute_paths(value) for name, value in results.items()}
    assert_names_exist(read_fixture("names/attributes.json"), actual)


def test_history_keeps_notes_and_counts(input_directory):
    experiment = leafwise.Experiment.load(input_directory / "bayes.json")
    path = input_directory / "history.csv"
    frame = pl.read_csv(path)
    for history in (read_history(experiment, path), history_from_frame(experiment, frame)):
        assert {type(note) for note in history.notes} == {str}
        assert history.counts(experiment).units.sum() == len(frame)


def test_fitted_tree_keeps_attributes():
    fitted = fit_tree([[0], [1]], [2], [0, 1], [500, 500], None, [[0, 1], [1, 0]])
    assert len(fitted.tree.left) == len(fitted.full_tree.left) == 3
    assert fitted.cp_table.nsplit.tolist() == [0, 1]
    assert fitted.cp == 1e-7


def test_designs_keep_names():
    unit_counts, means = [40, 30, 30], [0.1, 0.3, -0.2]
    beliefs = Beliefs.of([0.0, 0.0, 0.0], sigma=0.2, s2=1.0).updated(unit_counts, means)
    record = Record(*(pl.Series(each).to_numpy() for each in (unit_counts, means, [True] * 3)))
    situation = Situation(beliefs, size=100, budget=400, record=record)
    assert beliefs.pick == beliefs.mu.argmax() == 1
    names = ("q_myopic", "policy_gradient", "dts", "thompson", "top_two", "elimination", "uniform")
    assert [shares(name, situation).sum() for name in names] == pytest.approx([1] * len(names))


def test_bad_input_keeps_base_classes():
    assert issubclass(leafwise.BadInput, ValueError)
    assert issubclass(leafwise.BadInput, leafwise.LeafwiseError)
