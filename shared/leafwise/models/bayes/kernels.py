"""Compiled loops over rows. The rest of the model works on their small results."""

import numpy as np
from numpy.typing import NDArray

from leafwise.core.arrays import BoolArray, FloatArray, IndexArray, IntArray
from leafwise.core.jit import compile_kernel

BinCodes = NDArray[np.uint16]
RowHashes = NDArray[np.uint64]

# The log-likelihood's gradient and negated Hessian, in a trailing axis of length 2.
GradientHessianArray = NDArray[np.float64]
GRADIENT = 0
HESSIAN = 1

_BLOCK_SIZE = 512


@compile_kernel
def encode_bins(values: FloatArray, thresholds: FloatArray, out: BinCodes) -> None:
    """Write to `out` the number of `thresholds` at or below each value; for NaN, the last bin."""
    # Comparing a block with every threshold vectorizes, so it is faster than a binary search.
    for start in range(0, len(values), _BLOCK_SIZE):
        block = values[start : start + _BLOCK_SIZE]
        codes = out[start : start + _BLOCK_SIZE]
        for row in range(len(block)):
            codes[row] = len(thresholds) + 1 if np.isnan(block[row]) else 0
        for threshold in thresholds:
            for row in range(len(block)):
                codes[row] += block[row] >= threshold


@compile_kernel
def hash_rows(codes: BinCodes, offer: IntArray) -> RowHashes:
    """Return a 64-bit hash of each row's `codes` and `offer`."""
    hashes = np.empty(len(offer), np.uint64)
    for row in range(len(offer)):
        hashes[row] = (offer[row] + 1) << 20
    for column in range(len(codes)):
        for row in range(len(offer)):
            mixed = (hashes[row] ^ np.uint64(codes[column, row])) * np.uint64(0x9E3779B97F4A7C15)
            hashes[row] = mixed ^ (mixed >> np.uint64(29))
    return hashes


@compile_kernel
def merge_duplicate_rows(
    order: IntArray, hashes: RowHashes, measures: FloatArray
) -> tuple[IntArray, IntArray, FloatArray]:
    """Group `order` into runs of equal `hashes`.

    Returns:
        Each run's first row, each row's run (0 outside `order`), and the runs' summed `measures`.
    """
    row_runs = np.zeros(len(hashes), np.int64)
    first_rows = np.empty(len(order), np.int64)
    sums = np.zeros((len(order), measures.shape[1]))
    run_count = 0
    for index in range(len(order)):
        row = order[index]
        if index == 0 or hashes[row] != hashes[order[index - 1]]:
            first_rows[run_count] = row
            run_count += 1
        row_runs[row] = run_count - 1
        for measure in range(measures.shape[1]):
            sums[run_count - 1, measure] += measures[row, measure]
    return first_rows[:run_count], row_runs, sums[:run_count]


@compile_kernel
def partition_rows(
    rows: IndexArray, column_codes: BinCodes, left_mask: BoolArray
) -> tuple[IndexArray, IndexArray]:
    """Return the `rows` whose bin in `column_codes` is set in `left_mask`, and the other rows."""
    left = np.empty(len(rows), np.uint32)
    right = np.empty(len(rows), np.uint32)
    left_count = 0
    for index in range(len(rows)):
        # Writing to both sides and advancing one avoids an unpredictable branch.
        left[left_count] = right[index - left_count] = rows[index]
        left_count += left_mask[column_codes[rows[index]]]
    return left[:left_count], right[: len(rows) - left_count]


@compile_kernel
def sum_by_offer_and_bin(
    rows: IndexArray,
    flat_bin_indices: BinCodes,
    offer: IntArray,
    derivatives: GradientHessianArray,
    conversions: FloatArray,
    units: FloatArray,
    offer_count: int,
    bin_count: int,
) -> tuple[GradientHessianArray, FloatArray, FloatArray]:
    """Sum `derivatives` by (offer, bin), and `conversions` and `units` by offer.

    Args:
        rows: The rows to include.
        flat_bin_indices: By (row, column), the index among the bins of all columns.
        offer: Each row's offer index.
        derivatives: Each row's gradient and Hessian.
        conversions: Each row's conversion count.
        units: Each row's unit count.
        offer_count: The number of offers.
        bin_count: The number of bins of all columns.
    """
    derivative_sums = np.zeros((offer_count, bin_count, 2))
    conversion_sums = np.zeros(offer_count)
    unit_sums = np.zeros(offer_count)
    for row in rows:
        gradient, hessian = derivatives[row, GRADIENT], derivatives[row, HESSIAN]
        offer_index = np.uint32(offer[row])  # unsigned, so numba omits the negative-index check
        conversion_sums[offer_index] += conversions[row]
        unit_sums[offer_index] += units[row]
        for column in range(flat_bin_indices.shape[1]):
            bin_index = flat_bin_indices[row, column]
            derivative_sums[offer_index, bin_index, GRADIENT] += gradient
            derivative_sums[offer_index, bin_index, HESSIAN] += hessian
    return derivative_sums, conversion_sums, unit_sums


@compile_kernel
def sum_column_derivatives(
    column_codes: BinCodes,
    offer: IntArray,
    derivatives: GradientHessianArray,
    bin_count: int,
    offer_count: int,
) -> GradientHessianArray:
    """Sum all rows' `derivatives` by (bin in `column_codes`, `offer`)."""
    sums = np.zeros((bin_count, offer_count, 2))
    for row in range(len(column_codes)):
        bin_index, offer_index = column_codes[row], np.uint32(offer[row])
        gradient, hessian = derivatives[row, GRADIENT], derivatives[row, HESSIAN]
        sums[bin_index, offer_index, GRADIENT] += gradient
        sums[bin_index, offer_index, HESSIAN] += hessian
    return sums


@compile_kernel
def sum_vectors_by_bin(
    rows: IndexArray, flat_bin_indices: BinCodes, vectors: FloatArray, bin_count: int
) -> FloatArray:
    """Sum the `vectors` of `rows` by `flat_bin_indices`, over all columns' `bin_count` bins."""
    sums = np.zeros((bin_count, vectors.shape[1]))
    for row in rows:
        for column in range(flat_bin_indices.shape[1]):
            bin_index = flat_bin_indices[row, column]
            for component in range(vectors.shape[1]):
                sums[bin_index, component] += vectors[row, component]
    return sums


@compile_kernel
def add_assigned_offer_effects(
    rows: IndexArray, column_codes: BinCodes, offer: IntArray, effects: FloatArray, out: FloatArray
) -> None:
    """Add `effects[column_codes[row], offer[row]]` to `out[row]` for each of `rows`."""
    for row in rows:
        out[row] += effects[column_codes[row], np.uint32(offer[row])]


@compile_kernel
def add_all_offer_effects(
    rows: IndexArray, column_codes: BinCodes, effects: FloatArray, out: FloatArray
) -> None:
    """Add `effects[column_codes[row], :]` to `out[row, :]` for each of `rows`."""
    for row in rows:
        for offer_index in range(effects.shape[1]):
            out[row, offer_index] += effects[column_codes[row], offer_index]


@compile_kernel
def apply_newton_step(
    column_codes: BinCodes,
    offer: IntArray,
    step: FloatArray,
    derivatives: GradientHessianArray,
    out: FloatArray,
) -> None:
    """Add `step[column_codes, offer]` to `out`, and update `derivatives` to first order."""
    for row in range(len(column_codes)):
        change = step[column_codes[row], np.uint32(offer[row])]
        out[row] += change
        derivatives[row, GRADIENT] -= change * derivatives[row, HESSIAN]


def create_row_indices(row_count: int) -> IndexArray:
    """Return 0 to `row_count` − 1, in the index type that the kernels take."""
    return np.arange(row_count, dtype=np.uint32)
