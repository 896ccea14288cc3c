"""Guardrails are valid at any time, act on real harm, and leave a spec that can be served."""

from dataclasses import replace

import numpy as np
import pytest

from leafwise import Experiment, Policy
from leafwise.data.counts import CLUSTER_COUNT, Counts
from leafwise.models import fit_model
from leafwise.policy.guardrails import evaluate_guardrails, suspend_violating_offers
from leafwise.policy.rate_bounds import compute_lower_bounds

BEST_OFFER = {"objective": "best_offer", "batches": {"size": 30_000, "count": 5}}


def create_experiment(offers=("a", "b", "c"), max_increase=0.002, **fields):
    guardrails = [{"goal": "Unsubscribe", "max_increase": max_increase}]
    spec = {"name": "x", "goal": "order", "offers": offers, "guardrails": guardrails}
    return Experiment.from_dict(spec | fields)


def create_counts(events, units=10_000, **fields):
    """Return randomized counts, from `events` and `units` by (batch, offer)."""
    events = np.atleast_2d(events).astype(float)
    batch, offer = np.indices(events.shape).reshape(2, -1)
    fields = {"randomized": True} | fields
    return Counts(
        covariates=np.empty((events.size, 0)),
        offer=offer,
        batch=batch,
        units=np.broadcast_to(units, events.shape).ravel().astype(float),
        conversions=events.ravel(),
        **{name: np.full(events.size, value) for name, value in fields.items()},
    )


def list_violating_offers(experiment, counts):
    results = evaluate_guardrails(experiment, {"unsubscribe": counts})
    return [result.offer for result in results if result.violated]


def suspend_offers(experiment, counts):
    results = evaluate_guardrails(experiment, {"unsubscribe": counts})
    return suspend_violating_offers(experiment, results)


@pytest.mark.parametrize(
    ("rates", "sizes"),
    [((0.001, 0.001), (500, 500)), ((0.001, 0.003), (2_000, 50)), ((0.3, 0.31), (50, 400))],
)
def test_bound_holds_over_all_looks(rates, sizes):
    rng = np.random.default_rng(0)
    units = np.tile(np.array(sizes, float), (100, 1))
    run_count = 300
    error_count = sum(
        compute_lower_bounds(rng.binomial(sizes, rates, units.shape), units, 0.05).max()
        > rates[1] - rates[0]
        for _ in range(run_count)
    )
    assert error_count / run_count <= 0.05


def test_offer_with_3_5_times_the_rate_is_violating():
    counts = create_counts(np.random.default_rng(1).binomial(10_000, [0.004, 0.014, 0.004]))
    harmful, harmless = evaluate_guardrails(create_experiment(), {"unsubscribe": counts})
    assert (harmful.offer, harmful.baseline, harmful.violated) == ("b", "a", True)
    assert 0.002 < harmful.low < 0.01 < harmful.high
    assert harmless.low < 0 < harmless.high
    assert not harmless.violated


def test_control_offer_is_the_baseline():
    experiment = create_experiment(["a", "b", {"name": "none", "control": True}])
    assert list_violating_offers(experiment, create_counts([200, 40, 40])) == ["a"]


def test_shift_of_shares_and_base_rate_is_no_violation():
    units = np.array([[20_000, 1_000, 1_000], [1_000, 20_000, 1_000]])
    counts = create_counts(units * [[0.002], [0.03]], units)
    assert list_violating_offers(create_experiment(), counts) == []


def test_violation_persists_when_later_batches_dilute_it():
    events = [[40, 140, 40], *[[40, 40, 40]] * 30]
    first = evaluate_guardrails(create_experiment(), {"unsubscribe": create_counts(events[:1])})
    last = evaluate_guardrails(create_experiment(), {"unsubscribe": create_counts(events)})
    assert first[0].violated
    assert last[0] == first[0]


def test_stored_violation_persists_until_guardrail_is_relaxed():
    suspended = suspend_offers(create_experiment(), create_counts([40, 140, 40]))
    diluted = create_counts([80, 180, 80], 40_000)
    assert list_violating_offers(suspended, diluted) == ["b"]
    assert suspend_offers(suspended, create_counts([40, 150, 40])) == suspended
    relaxed = create_experiment(suspended.offers, max_increase=0.02)
    assert list_violating_offers(relaxed, diluted) == []


@pytest.mark.parametrize(
    ("spec_fields", "count_fields", "expected_offers"),
    [
        ({}, {"randomized": False, "probability": 0.3}, []),
        ({}, {"age": 0.5}, []),
        ({}, {"is_observation": False}, []),
        ({}, {"shown": False}, ["b"]),
        (BEST_OFFER, {"randomized": False, "probability": 0.3}, ["b"]),
        (BEST_OFFER, {"randomized": False, "probability": 0.3, "restricted": True}, []),
    ],
)
def test_only_mature_randomized_observations_count(spec_fields, count_fields, expected_offers):
    counts = create_counts([40, 140, 40], **count_fields)
    assert list_violating_offers(create_experiment(**spec_fields), counts) == expected_offers


def test_repeated_events_of_one_unit_are_no_violation():
    experiment = create_experiment(["a", "b"], assignment_ttl="0s")
    events = np.zeros((CLUSTER_COUNT, 2))
    events[0, 1] = 40
    counts = create_counts(events, 40)
    independent = replace(counts, batch=np.zeros_like(counts.batch))
    assert list_violating_offers(experiment, create_counts([0, 40], 5_000)) == ["b"]
    assert list_violating_offers(experiment, replace(independent, cluster=counts.batch)) == []


def test_next_offer_replaces_retired_baseline():
    experiment = create_experiment([{"name": "a", "retired": True}, "b", "c"])
    counts = create_counts([[4, 4, 4], [0, 40, 140]], [[1_000] * 3, [0, 10_000, 10_000]])
    _, result = evaluate_guardrails(experiment, {"unsubscribe": counts})
    assert (result.offer, result.baseline, result.violated) == ("c", "b", True)


@pytest.mark.parametrize(
    ("counts_by_goal", "expected_reason"),
    [
        ({}, "does not have this goal"),
        ({"unsubscribe": create_counts(np.empty((0, 3)))}, "no batch"),
    ],
)
def test_result_without_data_has_reason(counts_by_goal, expected_reason):
    results = evaluate_guardrails(create_experiment(), counts_by_goal)
    assert [(result.low, result.violated) for result in results] == [(None, False)] * 2
    assert expected_reason in results[0].reason


def create_offers(**fields):
    return [{"name": name} | fields for name in "abc"]


@pytest.mark.parametrize(
    ("offers", "fields", "events", "expected_shares"),
    [
        (create_offers(), {}, [40, 200, 300], [1, 0, 0, 0]),
        (create_offers(), BEST_OFFER, [40, 200, 300], [1, 0, 0, 0]),
        (create_offers(max_share=0.4), BEST_OFFER, [40, 200, 40], [0.5, 0, 0.5, 0]),
        (create_offers(max_share=0.1), {"gamma": 0.3}, [40, 200, 40], [0.1, 0, 0.1, 0.8]),
        (create_offers(min_share=0.3), {}, [40, 200, 300], [1, 0, 0, 0]),
        (
            [
                {"name": "a", "control": True, "max_share": 0.2},
                "b",
                {"name": "c", "max_share": 0.1},
            ],
            {},
            [40, 200, 40],
            [0.9, 0, 0.1, 0],
        ),
        ([{"name": "a", "retired": True}, "b", "c"], {}, [40, 300, 200], [0, 0, 1, 0]),
    ],
)
def test_suspension_leaves_servable_spec(offers, fields, events, expected_shares):
    experiment = suspend_offers(create_experiment(offers, **fields), create_counts(events))
    fit = fit_model(experiment, create_counts([300, 400, 300]))
    for batch, finished in [(0, False), (1, False), (2, True)]:
        policy = Policy(experiment, fit, batch=batch, salt="salt", finished=finished)
        restored = Policy.from_json(policy.to_json())
        assert restored.experiment == experiment
        assert restored.compute_segment_probabilities()[0] == pytest.approx(expected_shares)
