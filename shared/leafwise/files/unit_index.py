"""The unit ids of a file, stored as hashes to limit memory use, and detection of duplicates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from leafwise.core.arrays import BoolArray, IntArray
from leafwise.data.observations import Observations
from leafwise.experiment import Experiment
from leafwise.tabular.table import Column, quote_cell

UnitHashes = NDArray[np.uint64]

_BATCH_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / golden ratio


class IndexedRows(NamedTuple):
    """The indexed rows of one chunk."""

    hashes: UnitHashes
    batch: NDArray[np.int32]
    has_offer: BoolArray
    positions: NDArray[np.uint32]


def format_unit_ids(column: Column) -> pl.Series:
    """Return the cells as text. A number has its exact digits, and no zero fraction."""
    ids = column.cells.cast(pl.String)
    if column.source_cells is None:
        return ids
    if column.source_cells.dtype.is_decimal():
        ids = column.source_cells.cast(pl.String)
    return ids.str.replace(r"\.0+$", "")


class UnitIndex:
    """Each row's unit and batch. Add all chunks before any query."""

    def __init__(self) -> None:
        self.chunks: list[IndexedRows] = []
        self.is_export = False  # the file marks its own repeat trials, which are not indexed
        self.has_fresh_draws = False  # as in `Observations`
        self._id_count = 0
        self._extreme_ids: list[str] = []  # the minimum and the maximum of each chunk
        self._last_column: Column | None = None

    def add_rows(self, experiment: Experiment, rows: Observations, column: Column) -> None:
        """Record the units of `rows`, whose ids are in `column`."""
        has_offer = rows.offer != experiment.no_offer_index
        self.is_export = rows.is_repeat is not None
        self.has_fresh_draws = rows.has_fresh_draws
        # A row with no offer and no probability records an outcome, but no decision.
        is_decision = has_offer | (rows.probability is not None and ~np.isnan(rows.probability))
        if not is_decision.all():
            rows, column = rows.filter_rows(is_decision), column.filter_rows(is_decision)
            has_offer = has_offer[is_decision]
        is_first_trial = None if rows.is_repeat is None else has_offer & ~rows.is_repeat
        self.add_ids(column, rows.batch, has_offer, is_first_trial)

    def add_ids(
        self,
        column: Column,
        batch: IntArray,
        has_offer: BoolArray,
        is_indexed: BoolArray | None = None,
    ) -> None:
        """Record the non-blank ids in `column`.

        Args:
            column: The unit ids.
            batch: Each row's batch number.
            has_offer: Whether each row has an offer.
            is_indexed: The rows to index, if not all. The others count only in the signature.
        """
        has_id = ~column.get_blank_mask()
        texts = column.cells.cast(pl.String)
        self._update_signature(texts.filter(has_id))
        is_indexed = has_id if is_indexed is None else has_id & is_indexed
        ids = format_unit_ids(replace(column, cells=texts)).filter(is_indexed)
        column = column.filter_rows(is_indexed)
        self._last_column = column if column.source_cells is None else replace(column, cells=ids)
        self.chunks.append(
            IndexedRows(
                hashes=ids.hash().to_numpy(),
                batch=_compress_constant(batch[is_indexed].astype(np.int32)),
                has_offer=_compress_constant(has_offer[is_indexed]),
                positions=column.positions.astype(np.uint32),
            )
        )

    def compute_unit_set_signature(self) -> str:
        """Return the count, minimum and maximum of the ids, for use in a stored fingerprint.

        The hashes cannot be stored, since they are not stable across polars versions.
        """
        if not self._id_count:
            return ""
        return f"{self._id_count} {min(self._extreme_ids)} {max(self._extreme_ids)}"

    @cached_property
    def repeated_hashes(self) -> UnitHashes:
        """The sorted hashes of the ids that have several rows."""
        return _find_duplicates([chunk.hashes for chunk in self.chunks])

    def compute_batch_hashes(self) -> UnitHashes:
        """Return a hash of each row's unit and batch."""
        hashes = np.empty(sum(len(chunk.hashes) for chunk in self.chunks), np.uint64)
        start = 0
        for chunk in self.chunks:
            end = start + len(chunk.hashes)
            hashes[start:end] = (
                chunk.hashes + chunk.batch.astype(np.uint64) * _BATCH_HASH_MULTIPLIER
            )
            start = end
        return hashes

    def reject_duplicates(self, hint: str) -> None:
        """Raise `BadInput`, ending in `hint`, if a unit occurs twice in a batch."""
        column = self._last_column
        if column is None or not len(self.repeated_hashes):
            return
        duplicate_hashes = _find_duplicates_in_place(self.compute_batch_hashes())
        if not len(duplicate_hashes):
            return
        hashes = self.compute_batch_hashes()
        positions = np.concatenate([chunk.positions for chunk in self.chunks])
        candidate_rows = np.flatnonzero(np.isin(hashes, duplicate_hashes))
        is_repeat = ~pl.Series(hashes[candidate_rows]).is_first_distinct()
        repeat_row = candidate_rows[is_repeat.to_numpy().argmax()]
        first_row = (hashes == hashes[repeat_row]).argmax()
        # Only the last chunk's cells are available for quoting.
        cells = column.cells.filter(column.positions == positions[repeat_row])
        unit_id = quote_cell(cells[0]) if len(cells) else "this id"
        raise column.create_position_error(
            positions[repeat_row],
            f"{unit_id} is also on {column.position_unit} {positions[first_row]}{hint}",
        )

    def _update_signature(self, texts: pl.Series) -> None:
        ids = texts.str.strip_chars_start("0")  # spreadsheets drop leading zeros
        self._id_count += len(ids)
        self._extreme_ids += [str(id_) for id_ in (ids.min(), ids.max()) if id_ is not None]


def find_repeated_hashes(indexes: Sequence[UnitIndex]) -> UnitHashes:
    """Return the sorted hashes of the ids that have several rows in all of `indexes` together."""
    if len(indexes) == 1:
        return indexes[0].repeated_hashes
    return _find_duplicates([chunk.hashes for index in indexes for chunk in index.chunks])


def _find_duplicates(chunks: Sequence[UnitHashes]) -> UnitHashes:
    return _find_duplicates_in_place(np.concatenate([np.empty(0, np.uint64), *chunks]))


def _find_duplicates_in_place(hashes: UnitHashes) -> UnitHashes:
    """Sort `hashes`, and return each value that occurs more than once."""
    hashes.sort()
    equals_next = hashes[:-1] == hashes[1:]
    equals_next[1:] &= ~equals_next[:-1]
    return np.asarray(hashes[:-1][equals_next])


def _compress_constant[T: np.generic](values: NDArray[T]) -> NDArray[T]:
    """Return `values` or, if all are equal, a read-only view that stores only one."""
    if len(values) and (values == values[0]).all():
        return np.broadcast_to(values[0], values.shape)
    return values
