"""`Policy`: the assignment probabilities of one batch, and the decisions drawn from them."""

from __future__ import annotations  # so that `inspect.signature` needs no lazy import

from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Self

import msgspec
import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.core.errors import BadInput
from leafwise.core.identifiers import normalize_id
from leafwise.core.persistence import FORMAT_VERSION, decode_versioned_json
from leafwise.experiment import Experiment
from leafwise.policy.sampling import (
    CategoricalDistribution,
    Decision,
    derive_exclusion_key,
    derive_hash_key,
    hash_to_uniform,
)
from leafwise.policy.share_constraints import (
    apply_share_constraints,
    compute_explore_probabilities,
    compute_initial_shares,
)
from leafwise.policy.strategy import create_strategy
from leafwise.segmentation.rewards import create_rewards
from leafwise.segmentation.segments import Segmentation, build_segment_router

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

    from leafwise.tabular.frames import Frame

_EXCLUSION_CACHE_SIZE = 4096


class _SerializedPolicy(msgspec.Struct):
    v: int
    spec: msgspec.Raw
    batch: int
    finished: bool
    salt: str
    fit: Segmentation
    odds: list[list[float]]  # `Policy.exploit_probabilities`; probabilities, not odds
    follows: int  # `Policy.source_batch`


class Policy:
    """The assignment rule for every unit of one batch.

    Each array of probabilities has an entry per offer, then one for no offer.

    Attributes:
        explore_probabilities: The probability that a unit is in the uniform exploration sample
            and gets each offer. That of no offer is 0 unless the spec `has_no_offer_arm`.
        gamma: The probability that a unit is in the uniform exploration sample.
        exploit_probabilities: By segment, the probabilities for a unit outside that sample.
        decision_distributions: By segment, the distribution that `decide` samples from.
    """

    def __init__(
        self,
        experiment: Experiment,
        fit: Segmentation,
        *,
        batch: int,
        salt: str,
        finished: bool = False,
        source_batch: int | None = None,
        exploit_probabilities: list[list[float]] | None = None,
    ) -> None:
        """Create the policy of one batch.

        Args:
            experiment: The spec.
            fit: The segments and their posteriors.
            batch: The index of the batch.
            salt: The text that, with `batch`, determines the hash key for unit ids.
            finished: If True, the policy does not explore.
            source_batch: After a rollback, the earlier batch whose rule is reused.
            exploit_probabilities: Stored probabilities. By default they are computed from `fit`.
        """
        self.experiment = experiment
        self.fit = fit
        self.batch = batch
        self.salt = salt
        self.finished = finished
        self.source_batch = batch if source_batch is None else source_batch
        self.is_first_batch = self.source_batch == 0 and not finished
        self.explore_probabilities = self._compute_explore_probabilities()
        self.gamma = min(round(float(self.explore_probabilities.sum()), 12), 1.0)
        self.strategy = create_strategy(experiment, fit, batch=self.source_batch, finished=finished)
        self._rewards = create_rewards(experiment, fit)
        self.exploit_probabilities = exploit_probabilities or self._compute_exploit_probabilities()
        self.decision_distributions = [
            self._build_distribution(
                segment, self.explore_probabilities, (1 - self.gamma) * np.array(probabilities)
            )
            for segment, probabilities in enumerate(self.exploit_probabilities)
        ]
        self._get_segment = build_segment_router(fit.tree, experiment.covariates)
        self._hash_key = derive_hash_key(salt, batch)
        self._get_restricted_draw = lru_cache(_EXCLUSION_CACHE_SIZE)(self._build_restricted_draw)
        self._random = Random(self._hash_key)

    def decide(
        self,
        context: Mapping[str, object],
        unit_id: object = None,
        exclude: Collection[str] = (),
    ) -> Decision:
        """Return the decision for one unit.

        Args:
            context: The unit's covariate values, by name.
            unit_id: The unit's id. The same id and context always get the same decision. Without
                an id, each call makes a new random draw.
            exclude: The names of the offers that the unit must not get. Each distinct set has an
                independent draw.

        Raises:
            BadInput: `unit_id` is invalid, or `exclude` names an unknown offer.
        """
        segment = self._get_segment(context)
        if exclude:
            distribution, key = self._get_restricted_draw(segment, self.get_offer_indices(exclude))
        else:
            distribution = self.decision_distributions[segment]
            key = self._hash_key
        if unit_id is None:
            return distribution.sample_outcome(self._random.random())
        if type(unit_id) is not str or not unit_id.isascii():  # ASCII text is already normalized
            try:
                unit_id = normalize_id(unit_id)
            except BadInput as error:
                raise BadInput(f"unit_id: {error}") from None
        return distribution.sample_outcome(hash_to_uniform(key, unit_id))

    def get_fallback_decision(self, segment: int, *, allow_control: bool) -> Decision:
        """Return the paused decision: any control offer if `allow_control`, or else no offer."""
        experiment = self.experiment
        offer = experiment.fallback_offer_index if allow_control else experiment.no_offer_index
        return self._build_decision(segment, offer, 1.0, randomized=False)

    def decide_many[SameFrame: (pl.DataFrame, pd.DataFrame)](self, frame: SameFrame) -> SameFrame:
        """Return a decision per row, in a frame of the same library as `frame`.

        Args:
            frame: A polars or pandas frame with a column per covariate. A row with a `unit_id`
                gets the decision that `decide` returns for that id.
        """
        from leafwise.policy.frames import decide_rows  # an allocator must not load polars

        seed = self._random.getrandbits(64)
        return decide_rows(
            self.experiment, self.fit.tree, self.decision_distributions, frame, self._hash_key, seed
        )

    def probabilities(self, frame: Frame) -> FloatArray:
        """Return each row's probability of each offer, including uniform exploration.

        Args:
            frame: A polars or pandas frame with a column per covariate.

        Returns:
            An array with a column per offer, then one for no offer.
        """
        from leafwise.policy.frames import assign_frame_segments

        segments = assign_frame_segments(self.experiment, self.fit.tree, frame)
        return self.compute_segment_probabilities()[segments]

    def compute_segment_probabilities(self) -> FloatArray:
        """Return the array of `probabilities`, with a row per segment."""
        return np.asarray(
            self.explore_probabilities + (1 - self.gamma) * np.array(self.exploit_probabilities)
        )

    def get_offer_indices(self, names: Collection[str]) -> frozenset[int]:
        """Return the indices of the offers in `names`, which may also be a single name."""
        return frozenset(
            map(self.experiment.get_offer_index, [names] if type(names) is str else names)
        )

    def save(self, path: str | Path) -> None:
        """Write the policy to `path` as JSON."""
        Path(path).write_bytes(self.to_json())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the policy that `save` wrote to `path`."""
        try:
            return cls.from_json(Path(path).read_bytes())
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from None

    def to_json(self) -> bytes:
        stored = _SerializedPolicy(
            v=FORMAT_VERSION,
            spec=msgspec.Raw(self.experiment.to_stored_json()),
            batch=self.batch,
            finished=self.finished,
            salt=self.salt,
            fit=self.fit,
            odds=self.exploit_probabilities,
            follows=self.source_batch,
        )
        return msgspec.json.encode(stored)

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        stored = decode_versioned_json(text, _SerializedPolicy, "policy")
        return cls(
            Experiment.from_stored_json(bytes(stored.spec), stored.v),
            stored.fit,
            batch=stored.batch,
            salt=stored.salt,
            finished=stored.finished,
            source_batch=stored.follows,
            exploit_probabilities=stored.odds,
        )

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return self.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        segments = [segment.rule for segment in self.fit.segments]
        return f"Policy({self.experiment.name!r}, batch={self.batch}, segments={segments})"

    def _compute_explore_probabilities(self) -> FloatArray:
        experiment = self.experiment
        if self.finished:
            return np.zeros(len(experiment.offers) + 1)
        if self.is_first_batch:
            shares = compute_initial_shares(experiment)
            return shares if experiment.has_no_offer_arm else np.append(shares[:-1], 0.0)
        return compute_explore_probabilities(experiment)

    def _compute_exploit_probabilities(self) -> list[list[float]]:
        if self.is_first_batch:  # a unit is outside the uniform sample only because of `max_share`
            return [[0.0] * len(self.experiment.offers) + [1.0]] * len(self.fit.segments)
        return self.strategy.compute_exploit_probabilities(self.explore_probabilities)

    def _build_distribution(
        self, segment: int, randomized_mass: FloatArray, adaptive_mass: FloatArray
    ) -> CategoricalDistribution[Decision]:
        """Build a distribution from each offer's mass with and without the `randomized` flag."""
        offers = range(self.experiment.no_offer_index + 1)
        totals = np.minimum(randomized_mass + adaptive_mass, 1.0).tolist()
        return CategoricalDistribution(
            [
                (self._build_decision(segment, offer, total, randomized=randomized), mass)
                for randomized, masses in ((True, randomized_mass), (False, adaptive_mass))
                for offer, total, mass in zip(offers, totals, masses.tolist(), strict=True)
                if mass > 0
            ]
        )

    def _build_restricted_draw(
        self, segment: int, excluded: frozenset[int]
    ) -> tuple[CategoricalDistribution[Decision], int]:
        """Return the distribution without the `excluded` offers, and the key to sample it with."""
        excluded_names = (self.experiment.offers[offer].name for offer in excluded)
        key = derive_exclusion_key(self.salt, self.batch, excluded_names)
        return self._build_restricted_distribution(segment, excluded), key

    def _build_restricted_distribution(
        self, segment: int, excluded: frozenset[int]
    ) -> CategoricalDistribution[Decision]:
        """Build the distribution without the `excluded` offers. No decision is `randomized`."""
        experiment = self.experiment
        allowed = [offer for offer in experiment.active_offer_indices if offer not in excluded]
        zero_mass = np.zeros(len(self.explore_probabilities))
        if self.is_first_batch:
            shares = compute_initial_shares(experiment, allowed)
            return self._build_distribution(segment, zero_mass, shares)
        # The allowed offers get all the exploration mass, up to their `max_share`.
        explore_mass = zero_mass.copy()
        if self.gamma and allowed:
            weights = self.explore_probabilities[allowed]
            max_shares = np.array(experiment.share_ranges)[allowed, 1]
            explore_mass[allowed] = np.minimum(self.gamma * weights / weights.sum(), max_shares)
        arms = self.fit.segments[segment].arms

        def compute_win_probabilities(offers: list[int]) -> list[float]:
            candidates = [(arms[offer], offer) for offer in offers]
            return self.strategy.compute_win_probabilities(
                candidates, self.exploit_probabilities, segment=segment
            )

        exploit_probabilities = apply_share_constraints(
            experiment, allowed, explore_mass, compute_win_probabilities
        )
        total_mass = explore_mass + (1 - explore_mass.sum()) * exploit_probabilities
        return self._build_distribution(segment, zero_mass, total_mass)

    def _build_decision(
        self, segment: int, offer: int, probability: float, *, randomized: bool
    ) -> Decision:
        if offer == self.experiment.no_offer_index:
            name = payload = expected_rate = None
            expected_value: float | None = 0.0
        else:
            name = self.experiment.offers[offer].name
            payload = self.experiment.offers[offer].payload
            arm = self.fit.segments[segment].arms[offer]
            expected_rate = self.fit.arms[arm].rate_per_impression
            expected_value = self._rewards.get_expected_revenue(arm, offer)
        return Decision(
            offer=name,
            payload=payload,
            probability=probability,
            randomized=randomized,
            batch=self.batch,
            segment=segment,
            expected_rate=expected_rate,
            expected_value=expected_value,
        )
