"""The contract of `Model`, checked for every registered model."""

import json
import subprocess
import sys
from dataclasses import replace
from typing import get_args

import msgspec
import numpy as np
import polars as pl
import pytest

from leafwise import Experiment, Policy
from leafwise.data.counts import Counts
from leafwise.experiment.partial_spec import ModelName
from leafwise.files.aggregation import FileAggregate
from leafwise.models import MODELS, fit_model, get_model
from leafwise.segmentation.rewards import compute_expected_profits
from leafwise.segmentation.segments import Segmentation

RATES = np.array([0.04, 0.16])
UNIT_COUNT = 20_000


@pytest.fixture(params=MODELS)
def model_name(request):
    return request.param


@pytest.fixture
def experiment(model_name):
    selector = "model" if model_name in get_args(ModelName) else "objective"
    return Experiment.from_dict(
        {
            "name": "contract",
            "goal": "click",
            "offers": ["a", "b"],
            "cost": 0.1,
            "covariates": [{"name": "device", "levels": ["phone", "desktop"]}],
            "batches": {"size": UNIT_COUNT, "count": 3},
            selector: model_name,
        }
    )


def sample_counts(experiment, rates=RATES, downsampling_factor=1):
    rng = np.random.default_rng(0)
    offer = rng.integers(2, size=UNIT_COUNT)
    converted = rng.random(UNIT_COUNT) < rates[offer]
    frame = pl.DataFrame(
        {
            "device": rng.choice(["phone", "desktop"], UNIT_COUNT),
            "offer": np.array(experiment.offer_names)[offer],
            "converted": converted,
            "randomized": True,
        }
    )
    is_kept = converted | (np.arange(UNIT_COUNT) % downsampling_factor == 0)
    return FileAggregate.from_frame(experiment, frame.filter(is_kept)).counts


def assert_recovers_rates(experiment, fit, downsampling_factor=1):
    shares = np.array([segment.share for segment in fit.segments])
    profits = shares @ compute_expected_profits(experiment, fit)
    standard_errors = np.sqrt(RATES * (1 - RATES) * downsampling_factor / (UNIT_COUNT / 2))
    assert (np.abs(profits[:-1] - (RATES - experiment.cost)) < 4 * standard_errors).all()
    assert profits[experiment.no_offer_index] == 0


def test_spec_model_names_are_registered():
    assert set(get_args(ModelName)) <= set(MODELS)


def test_spec_selects_model(experiment, model_name):
    assert get_model(experiment) is MODELS[model_name]


def test_fit_recovers_rates(experiment):
    fit = fit_model(experiment, sample_counts(experiment))
    assert sum(segment.share for segment in fit.segments) == pytest.approx(1)
    assert all(len(segment.arms) == len(RATES) for segment in fit.segments)
    assert_recovers_rates(experiment, fit)


def test_fit_is_deterministic_and_serializable(experiment):
    first, second = (fit_model(experiment, sample_counts(experiment)) for _ in range(2))
    assert msgspec.json.decode(msgspec.json.encode(first), type=Segmentation) == second


def test_fit_without_exposed_units_returns_prior(experiment):
    counts = sample_counts(experiment)
    fit = fit_model(experiment, replace(counts, shown=~counts.shown))
    assert fit == Segmentation.create_uniform_prior(experiment)


def test_fit_ignores_outcomes_of_unexposed_units(experiment):
    unexposed = sample_counts(experiment, rates=RATES[::-1])
    unexposed = replace(unexposed, shown=~unexposed.shown)
    counts = Counts.concatenate([sample_counts(experiment), unexposed])
    assert_recovers_rates(experiment, fit_model(experiment, counts))


@pytest.mark.parametrize(
    "model_name", [name for name, model in MODELS.items() if model.supports_downsampling]
)
def test_fit_corrects_for_downsampling(experiment):
    fit = fit_model(experiment, sample_counts(experiment, downsampling_factor=4), 4)
    assert_recovers_rates(experiment, fit, downsampling_factor=4)


def test_finished_policy_serves_best_offer(experiment):
    fit = fit_model(experiment, sample_counts(experiment))
    policy = Policy(experiment, fit, batch=1, salt="", finished=True)
    assert policy.decide({"device": "phone"}, "unit").offer == "b"


def test_registry_and_policy_import_no_slow_library():
    script = "import json, sys, leafwise.models, leafwise.policy; print(json.dumps([*sys.modules]))"
    modules = set(json.loads(subprocess.check_output([sys.executable, "-c", script])))
    assert not modules & {"numba", "polars", *(model.lazy_module for model in MODELS.values())}
