"""Frozen hash vectors: a change would reassign units to other offers after an upgrade."""

import pytest

from leafwise.policy.sampling import (
    derive_exclusion_key,
    derive_hash_key,
    hash_to_uniform,
    hash_to_uniforms,
)


@pytest.mark.parametrize(
    ("salt", "batch", "unit_id", "expected_draw"),
    [
        ("salt", 0, "u1", 0.300948592041399),
        ("salt", 1, "u1", 0.7502285424322007),
        ("pepper", 0, "u1", 0.2834510051010195),
        ("salt", 0, "Zoë", 0.12954154046272925),
        ("salt", 0, "用户-7", 0.2950013795287929),
        ("sål", 3, "🐕" * 60, 0.9333063612919069),
    ],
    ids=range(6),
)
def test_hash_to_uniform_matches_frozen_vectors(salt, batch, unit_id, expected_draw):
    key = derive_hash_key(salt, batch)
    assert hash_to_uniform(key, unit_id) == expected_draw
    assert hash_to_uniforms(key, [unit_id.encode()]).tolist() == [expected_draw]


@pytest.mark.parametrize(
    ("excluded_names", "expected_draw"),
    [
        (["a"], 0.4086700656391641),
        (["a", "b"], 0.608172721799556),
        (["a,b"], 0.5140331510349082),
        (["Zoë"], 0.019626072581142018),
    ],
    ids=range(4),
)
def test_exclusion_key_matches_frozen_vectors(excluded_names, expected_draw):
    assert hash_to_uniform(derive_exclusion_key("salt", 0, excluded_names), "u1") == expected_draw
