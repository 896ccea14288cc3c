"""Enumerates a tree's candidate splits, and finds the best one on a sample of the population."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray, IndexArray, IntArray
from leafwise.core.jit import compile_kernel
from leafwise.models.bayes.binning import BinnedCounts
from leafwise.models.bayes.kernels import BinCodes, partition_rows, sum_vectors_by_bin

MAX_SUBSET_LEVEL_COUNT = 7  # a factor with more levels gets only one-versus-rest candidates
_MIN_SIDE_SHARE = 1e-9  # a side with a smaller population share is empty

SplitCriterion = Callable[[FloatArray, FloatArray], FloatArray]
"""Maps each split's left and right sums to its gain. The first sum is the population share."""


@dataclass(frozen=True)
class CandidateSplits:
    """All columns' splits. A split's left side is its parent's left side plus one bin."""

    parent_index: IntArray  # an earlier split, or -1 for an empty left side
    added_bin_index: IntArray  # among the bins of all columns
    column: IntArray
    column_offsets: IntArray  # the index of each column's first split, then the split count
    left_masks: tuple[BoolArray, ...]  # per column: (splits, bins)

    @classmethod
    def from_binned_counts(cls, cells: BinnedCounts) -> Self:
        parent_indices: list[int] = []
        added_bin_indices, columns, left_masks = [], [], []
        for column, bins in enumerate(cells.bins):
            is_observed = cells.units_by_bin[column] > 0
            if bins.is_ordered:
                splits = _list_threshold_splits(is_observed)
            else:
                splits = _list_subset_splits(is_observed)
            first_index = len(parent_indices)
            # The extra last row is the empty mask that the parent -1 selects.
            masks = np.zeros((len(splits) + 1, len(bins)), bool)
            for index, (parent, added_bin) in enumerate(splits):
                masks[index] = masks[parent]
                masks[index, added_bin] = True
                parent_indices.append(-1 if parent < 0 else first_index + parent)
                added_bin_indices.append(cells.column_offsets[column] + added_bin)
                columns.append(column)
            left_masks.append(masks[:-1])
        return cls(
            parent_index=np.array(parent_indices, np.int64),
            added_bin_index=np.array(added_bin_indices, np.int64),
            column=np.array(columns, np.int64),
            column_offsets=np.cumsum([0, *map(len, left_masks)]),
            left_masks=tuple(left_masks),
        )

    def compute_left_sums(self, bin_sums: FloatArray) -> FloatArray:
        """Sum the rows of `bin_sums` over each split's left side."""
        return _accumulate_left_sums(bin_sums, self.parent_index, self.added_bin_index)


def _list_threshold_splits(is_observed: BoolArray) -> list[tuple[int, int]]:
    """Return (parent, added bin) for each threshold, with missing values on either side."""
    missing_bin = len(is_observed) - 1
    if not is_observed[missing_bin]:
        return [(index - 1, index) for index in range(missing_bin - 1)]
    missing_right = [(index - 1, index) for index in range(missing_bin)]
    missing_left = [(index, missing_bin) for index in range(missing_bin - 1)]
    return missing_right + missing_left


def _list_subset_splits(is_observed: BoolArray) -> list[tuple[int, int]]:
    """Return (parent, added bin) for each subset of the observed levels, up to complement."""
    levels = np.flatnonzero(is_observed).tolist()
    if len(levels) > MAX_SUBSET_LEVEL_COUNT:
        return [(-1, level) for level in levels]
    splits: list[tuple[int, int]] = []
    for level in levels[:-1]:
        splits += [(parent, level) for parent in range(-1, len(splits))]
    return splits


@compile_kernel
def _accumulate_left_sums(
    bin_sums: FloatArray, parent_index: IntArray, added_bin_index: IntArray
) -> FloatArray:
    left_sums = np.empty((len(parent_index), bin_sums.shape[1]))
    for split in range(len(parent_index)):
        parent = parent_index[split]
        for component in range(bin_sums.shape[1]):
            parent_sum = left_sums[parent, component] if parent >= 0 else 0.0
            left_sums[split, component] = bin_sums[added_bin_index[split], component] + parent_sum
    return left_sums


@dataclass(frozen=True)
class SplitCandidate:
    column: int
    left_mask: BoolArray  # by bin
    gain: float


@dataclass
class SegmentTreeNode:
    split: SplitCandidate | None = None
    children: tuple[SegmentTreeNode, ...] = ()

    def route_rows(
        self, codes: BinCodes, rows: IndexArray
    ) -> Iterator[tuple[SegmentTreeNode, IndexArray]]:
        """Yield each leaf, from left to right, with the `rows` that reach it."""
        if self.split is None:
            yield self, rows
        else:
            for child, side in zip(self.children, self.partition_rows(codes, rows), strict=True):
                yield from child.route_rows(codes, side)

    def partition_rows(self, codes: BinCodes, rows: IndexArray) -> tuple[IndexArray, ...]:
        """Return the `rows` of each child."""
        if self.split is None:
            return ()
        return partition_rows(rows, codes[self.split.column], self.split.left_mask)


class PopulationSample:
    """At most `max_size` contexts that represent the population. `codes` has no period."""

    def __init__(self, cells: BinnedCounts, splits: CandidateSplits, max_size: int) -> None:
        cell_indices, self.shares = cells.sample_population(max_size)
        self.codes = cells.codes[:-1].take(cell_indices, axis=1)
        self._flat_bin_indices = np.ascontiguousarray(cells.flat_bin_indices[cell_indices, :-1])
        self._column_offsets = cells.column_offsets
        self._splits = splits
        self._is_ordered = [bins.is_ordered for bins in cells.bins]
        self._high_cardinality_columns = [
            column
            for column, bins in enumerate(cells.bins)
            if not bins.is_ordered and len(bins) > MAX_SUBSET_LEVEL_COUNT
        ]

    def __len__(self) -> int:
        return len(self.shares)

    def build_codes_in_period(self, period: int) -> BinCodes:
        """Return `codes` with a last column that holds `period`."""
        return np.vstack([self.codes, np.full(len(self), period, np.uint16)])

    def build_weighted_targets(self, *targets: FloatArray) -> FloatArray:
        """Return a row per context: its population share, then that share × its `targets`."""
        vectors: FloatArray = np.column_stack([np.ones(len(self)), *targets]) * self.shares[:, None]
        return np.ascontiguousarray(vectors)

    def find_best_split(
        self, rows: IndexArray, weighted_targets: FloatArray, criterion: SplitCriterion
    ) -> SplitCandidate | None:
        """Return the split with the highest gain; None if no split has two nonempty sides.

        Args:
            rows: The contexts in the node.
            weighted_targets: By context, in the layout of `build_weighted_targets`.
            criterion: Computes the gains from the sums of `weighted_targets` on each side.
        """
        offsets, splits = self._column_offsets, self._splits
        bin_sums = sum_vectors_by_bin(rows, self._flat_bin_indices, weighted_targets, offsets[-1])
        totals = bin_sums[: offsets[1]].sum(axis=0)

        def find_max_gain(left_sums: FloatArray) -> tuple[int, float]:
            smaller_shares = np.minimum(left_sums[:, 0], totals[0] - left_sums[:, 0])
            valid = np.flatnonzero(smaller_shares > _MIN_SIDE_SHARE)
            if not len(valid):
                return 0, -np.inf
            gains = criterion(left_sums[valid], totals - left_sums[valid])
            return int(valid[gains.argmax()]), float(gains.max())

        index, best_gain = find_max_gain(splits.compute_left_sums(bin_sums))
        if best_gain == -np.inf:
            return None
        best_column = int(splits.column[index])
        left_mask = splits.left_masks[best_column][
            index - splits.column_offsets[best_column]
        ].copy()
        for column in self._high_cardinality_columns:
            level_sums = bin_sums[offsets[column] : offsets[column + 1]]
            order = _sort_levels_by_principal_component(level_sums)
            index, gain = find_max_gain(level_sums[order].cumsum(axis=0))
            if gain > best_gain:
                best_gain, best_column = gain, column
                left_mask = np.isin(np.arange(len(level_sums)), order[: index + 1])

        # Empty bins go to the larger side, unless a threshold determines their side.
        bin_shares = bin_sums[offsets[best_column] : offsets[best_column + 1], 0]
        follows_majority = bin_shares == 0
        if self._is_ordered[best_column]:
            follows_majority[:-1] = False
        left_mask[follows_majority] = bin_shares[left_mask].sum() > totals[0] / 2
        return SplitCandidate(best_column, left_mask, best_gain)


def _sort_levels_by_principal_component(level_sums: FloatArray) -> IndexArray:
    """Return the nonempty levels, sorted by the first principal component of their mean targets."""
    levels = np.flatnonzero(level_sums[:, 0])
    shares, target_sums = level_sums[levels, :1], level_sums[levels, 1:]
    deviations = target_sums / shares - target_sums.sum(axis=0) / shares.sum()
    component = np.linalg.eigh(deviations.T @ (shares * deviations)).eigenvectors[:, -1]
    return levels[np.argsort(deviations @ component, kind="stable")].astype(np.uint32)
