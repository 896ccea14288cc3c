"""What an edit inherits from the stored spec, and which edits logged decisions forbid."""

import pytest

from leafwise import BadInput, Experiment
from leafwise.core.errors import ConflictError
from leafwise.experiment import PartialSpec
from leafwise.experiment.edits import copy_suspensions, resolve_spec, validate_edit

SPEC = {"name": "x", "goal": "click", "offers": ["a", "b"], "batches": {"count": 3}}
BEST_OFFER = {"objective": "best_offer"}


def create_experiment(fields):
    return Experiment.from_dict(SPEC | fields)


def apply_edit(stored, fields):
    return resolve_spec(PartialSpec.from_dict(SPEC | fields), stored)


@pytest.mark.parametrize(
    ("stored_fields", "stated_fields", "inherited_fields"),
    [
        ({"gamma": 0.5, "cost": 2}, {}, {"gamma": 0.5}),
        ({"gamma": 0.5}, {"gamma": 0.2}, {}),
        (BEST_OFFER | {"gamma": 0.2}, BEST_OFFER, {"gamma": 0.2}),
        ({"gamma": 0.5}, BEST_OFFER, {"gamma": 0.5}),
        ({}, BEST_OFFER, {}),
        (BEST_OFFER | {"outcome": "value"}, {}, {"outcome": "value"}),
        (BEST_OFFER | {"outcome": "value"}, BEST_OFFER, {"outcome": "value"}),
        ({"assignment_ttl": "0s"}, {"window": "60d"}, {"assignment_ttl": "0s"}),
        ({"assignment_ttl": "2d"}, {"window": "60d"}, {"assignment_ttl": "2d"}),
        ({"assignment_ttl": "forever"}, {}, {"assignment_ttl": "forever"}),
        ({"assignment_ttl": "forever"}, {"assignment_ttl": "1h"}, {}),
        ({}, {"window": "7d"}, {"assignment_ttl": "30d"}),
        ({}, {"window": "60d"}, {"assignment_ttl": "60d"}),
        ({"window": "60d"}, {"window": "90d"}, {"assignment_ttl": "90d"}),
        ({"window": "60d"}, {}, {"assignment_ttl": "60d"}),
        # These edits are invalid with the defaults of `gamma` and `outcome`.
        ({"gamma": 0.02}, {"offers": ["a", {"name": "b", "max_share": 0.05}]}, {"gamma": 0.02}),
        (
            BEST_OFFER | {"outcome": "value"},
            BEST_OFFER | {"prior": {"mean": 12, "sd": 3}},
            {"outcome": "value"},
        ),
    ],
)
def test_edit_inherits_omitted_fields(stored_fields, stated_fields, inherited_fields):
    edited = apply_edit(create_experiment(stored_fields), stated_fields)
    assert edited == create_experiment(stated_fields | inherited_fields)
    assert apply_edit(edited, stated_fields) == edited


def test_inherited_gamma_is_validated():
    offers = ["a", {"name": "b", "max_share": 0.2}]
    with pytest.raises(BadInput, match=r"offers\[1\].max_share: 0.2 is below .* 0.4"):
        apply_edit(create_experiment({"gamma": 0.8}), {"offers": offers})


@pytest.mark.parametrize(
    ("field", "old_value", "new_value"),
    [
        ("assignment_ttl", "30d", "0s"),
        ("assignment_ttl", "0s", "forever"),
        ("assignment_ttl", "forever", "0d"),
        ("window", "1d", "23h"),
    ],
)
def test_conflicting_edit_names_field_and_values(field, old_value, new_value):
    old, new = create_experiment({field: old_value}), create_experiment({field: new_value})
    with pytest.raises(ConflictError, match=f"^{field}: .* from {old_value} to {new_value}"):
        validate_edit(old, new)


def test_null_does_not_undo_settled_fields():
    settled = create_experiment({"outcome": "value", "measure_no_offer": True})
    assert apply_edit(settled, create_experiment({}).model_dump()) == settled


def test_outcome_can_be_set_only_once():
    by_value = create_experiment({"outcome": "value"})
    validate_edit(create_experiment({}), by_value)
    with pytest.raises(ConflictError, match=r"^outcome: .* from `conversion` to `value`"):
        validate_edit(create_experiment({"outcome": "conversion"}), by_value)


GUARDRAIL = {"goal": "spam", "max_increase": 0.01}
VIOLATION = GUARDRAIL | {"baseline": "a", "difference": 0.05, "low": 0.02, "high": 0.08}
SUSPENDED_OFFER = {"name": "b", "suspended": True, "violations": [VIOLATION]}


@pytest.mark.parametrize(
    ("offer", "guardrails", "is_suspended"),
    [
        ("b", [GUARDRAIL], True),
        ({"name": "b", "suspended": False}, [GUARDRAIL], True),
        ("b", [GUARDRAIL | {"max_increase": 0.015}], True),
        ("b", [GUARDRAIL | {"max_increase": 0.03}], False),
        ("b", [], False),
        (SUSPENDED_OFFER, [], False),
        ({"name": "b", "suspended": True}, [], True),
    ],
)
def test_only_guardrail_edit_lifts_suspension(offer, guardrails, is_suspended):
    stored = create_experiment({"offers": ["a", SUSPENDED_OFFER], "guardrails": [GUARDRAIL]})
    fields = {"offers": ["a", offer], "guardrails": guardrails}
    edited = apply_edit(stored, fields)
    assert edited.offers[1].suspended == is_suspended
    assert apply_edit(edited, fields) == edited


def test_suspension_cancels_deferred_retirement_of_last_offer():
    suspended = create_experiment({"offers": ["a", SUSPENDED_OFFER]})
    deferred = create_experiment({"offers": [{"name": "a", "retired": True}, "b"]})
    assert copy_suspensions(suspended, deferred) == suspended
