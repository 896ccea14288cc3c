"""Deterministic sampling of a decision, from a keyed hash of the unit's id.

A change to the hashing reassigns units to other offers, so the tests pin it with frozen vectors.
"""

import json
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import accumulate, repeat

import numpy as np
from pydantic import JsonValue
from xxhash import xxh3_64_intdigest

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.core.fields import normalize_name

_DISCARDED_BIT_COUNT = 11  # a float's significand holds 53 of the hash's 64 bits
_UNIFORM_SCALE = 2.0**-53


def derive_hash_key(salt: str, batch: int, purpose: str = "offer") -> int:
    """Derive a 64-bit hash key.

    Args:
        salt: The experiment's salt.
        batch: The batch index. A unit that got no offer has an independent draw in the next batch.
        purpose: A label that makes draws for different purposes independent.
    """
    return int.from_bytes(blake2b(f"{purpose}:{batch}:{salt}".encode(), digest_size=8).digest())


def derive_exclusion_key(salt: str, batch: int, excluded_names: Iterable[str]) -> int:
    """Derive a hash key that is independent for each set of `excluded_names`.

    With a shared key, a unit's draws under a growing set would fall on neighbouring offers. The key
    depends on names and not on indices, which change when an offer is added.
    """
    names = json.dumps(sorted({normalize_name(name) for name in excluded_names}))
    return derive_hash_key(salt, batch, f"exclude:{names}")


def hash_to_uniform(key: int, unit_id: str) -> float:
    """Hash `unit_id` with `key` to a number in [0, 1)."""
    return (xxh3_64_intdigest(unit_id.encode(), key) >> _DISCARDED_BIT_COUNT) * _UNIFORM_SCALE


def hash_to_uniforms(key: int, unit_ids: Sequence[bytes]) -> FloatArray:
    """Apply `hash_to_uniform` to each of the UTF-8 encoded `unit_ids`."""
    hashes = np.fromiter(map(xxh3_64_intdigest, unit_ids, repeat(key)), np.uint64, len(unit_ids))
    return np.asarray((hashes >> _DISCARDED_BIT_COUNT) * _UNIFORM_SCALE, dtype=np.float64)


@dataclass(frozen=True, slots=True)
class Decision:
    """The offer that a policy assigns to one unit."""

    offer: str | None  # None for no offer
    payload: JsonValue
    probability: float  # of this offer for this context, by exploration or exploitation
    randomized: bool  # True in the uniform exploration sample
    batch: int
    segment: int
    expected_rate: float | None  # per impression; None for no offer, and until the offer has data
    expected_value: float | None  # the rate times a conversion's value, before any cost


class CategoricalDistribution[T]:
    """A distribution that is sampled by inverse CDF. Outcomes with probability 0 are dropped."""

    __slots__ = ("_cumulative_probabilities", "outcomes")

    def __init__(self, weighted_outcomes: Sequence[tuple[T, float]]) -> None:
        support = [
            (outcome, probability) for outcome, probability in weighted_outcomes if probability > 0
        ]
        self.outcomes = [outcome for outcome, _ in support]
        self._cumulative_probabilities = list(
            accumulate(probability for _, probability in support[:-1])
        )

    def sample_outcome(self, uniform_draw: float) -> T:
        """Return the outcome for `uniform_draw`, which is in [0, 1)."""
        return self.outcomes[bisect_right(self._cumulative_probabilities, uniform_draw)]

    def sample_indices(self, uniform_draws: FloatArray) -> IntArray:
        """Return the index in `outcomes` for each of `uniform_draws`."""
        return np.searchsorted(self._cumulative_probabilities, uniform_draws, side="right")
