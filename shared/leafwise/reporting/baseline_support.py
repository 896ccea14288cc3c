"""The units that could have got the baseline at random: the control offer, or else no offer."""

from collections.abc import Callable

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.segmentation.segments import Segmentation, assign_segments

_STANDARD_ERROR_MARGIN = 5.0
_MIN_BASELINE_COUNT = 5  # expected units, in a group for which the log must show the support
_PROBABILITY_TOLERANCE = 0.02  # relative, because a file's probabilities may be rounded


def find_baseline_support(
    experiment: Experiment,
    counts: Counts,
    get_fit_before_batch: Callable[[int], Segmentation],
    get_explore_shares: Callable[[int], FloatArray],
) -> tuple[BoolArray, IntArray]:
    """Find the observations in `counts` that could have got the control, or else no offer.

    A whole batch qualifies if its exploration sample includes that baseline. In another batch, a
    segment or a context qualifies if the weights of its baseline units add up to its size. The two
    functions are those of `AnalysisDataset`.

    Returns:
        By row, whether it qualifies, and the index of its batch and segment or context.
    """
    baseline = experiment.fallback_offer_index
    is_supported = np.zeros(len(counts.units), bool)
    cells = np.zeros(len(counts.units), np.int64)
    rows = np.flatnonzero((counts.probability > 0) & (counts.probability < 1) & ~counts.restricted)
    if not (counts.offer[rows] == baseline).any():
        return is_supported, cells
    rows = rows[np.argsort(counts.batch[rows], kind="stable")]
    batches, starts = np.unique(counts.batch[rows], return_index=True)
    cell_count = 0
    for batch, batch_rows in zip(batches.tolist(), np.split(rows, starts[1:]), strict=True):
        part = counts.filter_rows(batch_rows)
        tree = get_fit_before_batch(batch).tree
        segments = assign_segments(tree, experiment.covariates, part.covariates)
        is_supported[batch_rows], groups = _find_batch_support(
            part, baseline, segments, get_explore_shares(batch)[baseline]
        )
        cells[batch_rows] = cell_count + groups
        cell_count += int(groups.max()) + 1
    return is_supported, cells


def _find_batch_support(
    counts: Counts, baseline: int, segments: IntArray, explore_share: float
) -> tuple[BoolArray, IntArray]:
    weights = np.where(counts.offer == baseline, 1 / counts.probability, 0.0)
    groups = segments.copy()
    size = counts.units.sum()
    explored_count = counts.units @ counts.randomized * explore_share
    if explored_count and _matches_size(counts.units @ weights, size, size / explored_count):
        return np.ones(len(groups), bool), groups

    def test_groups(groups: IntArray) -> BoolArray:
        sizes, weight_sums, square_sums = (
            np.bincount(groups, counts.units * weights**power) for power in range(3)
        )
        typical_weights = square_sums / np.maximum(weight_sums, 1e-300)
        is_large = (weight_sums > 0) & (sizes >= _MIN_BASELINE_COUNT * typical_weights)
        return np.asarray(is_large & _matches_size(weight_sums, sizes, typical_weights))[groups]

    is_supported = test_groups(groups)
    if weights[~is_supported].any():
        # The log may come from a policy with other segments.
        contexts = np.nan_to_num(counts.covariates[~is_supported], nan=np.inf)
        context_indices = np.unique(contexts, axis=0, return_inverse=True)[1]
        groups[~is_supported] = groups.max() + 1 + context_indices
        is_supported = test_groups(groups)
    return is_supported, groups


def _matches_size(
    weight_sums: FloatArray | float, sizes: FloatArray | float, typical_weights: FloatArray | float
) -> BoolArray:
    """Return whether each sum of inverse probabilities is within its sampling error of `sizes`."""
    standard_errors = np.sqrt(sizes * np.maximum(typical_weights - 1, 0))
    margins = _STANDARD_ERROR_MARGIN * standard_errors + _PROBABILITY_TOLERANCE * sizes
    return np.asarray(np.abs(weight_sums - sizes) <= margins)
