"""Marking of a unit's later rows as repeat trials, so that no test treats them as independent.

A unit's first trial is its row with an offer in the earliest batch. Finding it takes a pass over
all files, so the rows are marked in a second pass.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from leafwise.core.arrays import BoolArray, IntArray
from leafwise.data.counts import CLUSTER_COUNT
from leafwise.data.observations import Observations
from leafwise.experiment import Experiment
from leafwise.files.unit_index import UnitHashes, UnitIndex, format_unit_ids
from leafwise.policy.frames import draw_uniforms_by_id
from leafwise.tabular.diagnostics import NoteCode
from leafwise.tabular.table import Column

_CLUSTER_HASH_KEY = 0  # import records store clusters, so the hash must not change
_NO_BATCH = np.iinfo(np.int32).max  # the first batch of a unit that never has an offer
_REPEAT_NOTE = "Read {} as repeat trials, of units that had an offer in an earlier row. "
_STICKY_NOTE = (
    "Tests use only each unit's first offer. If every row's offer was resampled, set "
    "`assignment_ttl: 0s` to test all rows."
)
_FRESH_DRAW_NOTE = "Each offer was resampled, so tests use all rows, clustered by unit."


def needs_marking(experiment: Experiment, units: UnitIndex, repeated_hashes: UnitHashes) -> bool:
    """Return whether the file that `units` indexes needs the second pass.

    With `assignment_ttl: 0s` it does even if no id repeats, since a later import may repeat one.
    """
    if units.is_export or not units.chunks:
        return False
    return len(repeated_hashes) > 0 or experiment.assignment_ttl_seconds == 0


class ConversionPairCounter:
    """Counts the converted trials of each unit and offer, across chunks, at 12 bytes for each."""

    def __init__(self) -> None:
        self._sorted_keys: UnitHashes = np.empty(0, np.uint64)
        self._conversion_counts = np.empty(0, np.int32)

    def add_pairs(self, rows: Observations, column: Column) -> Observations:
        """Return `rows` with their `repeat_conversion_pairs`. `column` holds their unit ids."""
        is_counted = (rows.conversions > 0) & ~column.get_blank_mask()
        if rows.is_trial is not None:
            is_counted &= rows.is_trial
        hashes = format_unit_ids(column.filter_rows(is_counted)).hash().to_numpy()
        keys = hashes + rows.offer[is_counted].astype(np.uint64)
        chunk_keys, key_indices, chunk_counts = np.unique(
            keys, return_inverse=True, return_counts=True
        )
        new_keys = chunk_keys[~_search_sorted(self._sorted_keys, chunk_keys)[1]]
        insertion_indices = self._sorted_keys.searchsorted(new_keys)
        self._sorted_keys = np.insert(self._sorted_keys, insertion_indices, new_keys)
        self._conversion_counts = np.insert(self._conversion_counts, insertion_indices, 0)

        indices = self._sorted_keys.searchsorted(chunk_keys)
        ranks = pl.DataFrame({"key": keys}).select(pl.int_range(pl.len()).over("key"))
        pairs = np.zeros(len(rows))
        pairs[is_counted] = self._conversion_counts[indices][key_indices] + ranks.to_numpy()[:, 0]
        self._conversion_counts[indices] += chunk_counts
        return replace(rows, repeat_conversion_pairs=pairs)


class RepeatMarker:
    """Marks the rows of several files. Pass their chunks to `mark_rows` once, in order.

    Args:
        experiment: The spec.
        repeated_hashes: The sorted hashes of the ids that have several rows.
        files: Each file's index, and the offset to add to its batch numbers.
    """

    def __init__(
        self,
        experiment: Experiment,
        repeated_hashes: UnitHashes,
        files: Sequence[tuple[UnitIndex, int]],
    ) -> None:
        self._no_offer_index = experiment.no_offer_index
        self._has_zero_ttl = experiment.assignment_ttl_seconds == 0
        self._repeated_hashes = repeated_hashes
        self._has_clusters = any(index.has_fresh_draws for index, _ in files)
        self._pair_counter = ConversionPairCounter()
        self._has_first_trial = np.zeros(len(repeated_hashes), bool)
        self._first_batches = np.full(len(repeated_hashes), _NO_BATCH, np.int32)
        for index, batch_offset in files:
            for chunk in index.chunks:
                rows, units = self._find_repeated_units(chunk.hashes, chunk.has_offer)
                np.minimum.at(self._first_batches, units, chunk.batch[rows] + batch_offset)

    def mark_rows(self, rows: Observations, column: Column, batch_offset: int = 0) -> Observations:
        """Return `rows` with their repeats marked. `column` holds their unit ids."""
        has_id = ~column.get_blank_mask()
        ids = format_unit_ids(column)
        has_offer = rows.offer != self._no_offer_index
        # As in the ledger, no offer is never a repeat under `assignment_ttl: 0s`.
        is_candidate = has_id & has_offer if self._has_zero_ttl else has_id
        is_repeat = self._find_repeats(ids, rows.batch + batch_offset, has_offer, is_candidate)
        is_observation = ~is_repeat | rows.has_fresh_draws
        cluster = None
        if self._has_clusters:
            uniforms = draw_uniforms_by_id(_CLUSTER_HASH_KEY, ids, np.zeros(len(rows)))
            cluster = np.where(has_id, (uniforms * CLUSTER_COUNT).astype(np.int64), -1)
        text = _REPEAT_NOTE + (_FRESH_DRAW_NOTE if rows.has_fresh_draws else _STICKY_NOTE)
        notes = column.create_notes(NoteCode.READ_SUMMARY, is_repeat, text)
        return replace(
            self._pair_counter.add_pairs(rows, column),
            is_repeat=is_repeat,
            is_observation=is_observation,
            cluster=cluster,
            randomized=None if rows.randomized is None else rows.randomized & is_observation,
        ).add_notes(notes)

    def _find_repeats(
        self, ids: pl.Series, batch: IntArray, has_offer: BoolArray, is_candidate: BoolArray
    ) -> BoolArray:
        rows, units = self._find_repeated_units(ids.hash().to_numpy(), is_candidate)
        is_repeat = np.zeros(len(ids), bool)
        is_repeat[rows] = batch[rows] > self._first_batches[units]
        # Within a unit's first batch, the order of the rows decides.
        is_tied = has_offer[rows] & ~is_repeat[rows]
        rows, units = rows[is_tied], units[is_tied]
        is_first_in_chunk = pl.Series(units).is_first_distinct().to_numpy()
        is_repeat[rows] = self._has_first_trial[units] | ~is_first_in_chunk
        self._has_first_trial[units] = True
        return is_repeat

    def _find_repeated_units(
        self, hashes: UnitHashes, mask: BoolArray
    ) -> tuple[IntArray, IntArray]:
        """Return the rows in `mask` whose id repeats, and each one's index in `repeated_hashes`."""
        units, is_found = _search_sorted(self._repeated_hashes, hashes)
        rows = np.flatnonzero(mask & is_found)
        return rows, units[rows]


def _search_sorted(sorted_hashes: UnitHashes, hashes: UnitHashes) -> tuple[IntArray, BoolArray]:
    """Return each hash's insertion index in `sorted_hashes`, and whether it is there."""
    order = hashes.argsort()  # a search for sorted values has few cache misses
    indices = np.empty(len(hashes), np.int64)
    indices[order] = sorted_hashes.searchsorted(hashes[order])
    is_found = indices < len(sorted_hashes)
    is_found[is_found] = sorted_hashes[indices[is_found]] == hashes[is_found]
    return indices, is_found
