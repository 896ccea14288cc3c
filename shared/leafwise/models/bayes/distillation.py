"""Distills the profits by (context, offer) into one small tree of segments.

The tree first separates contexts whose best action (an offer, or no offer) differs. It is grown
too large, then each split is refitted given the others, and the tree is pruned. The remaining
leaves separate contexts with the same best action but different profits, for audience targeting.
"""

import heapq
from itertools import count

import numpy as np

from leafwise.core.arrays import FloatArray, IndexArray
from leafwise.models.bayes.kernels import create_row_indices
from leafwise.models.bayes.split_search import (
    PopulationSample,
    SegmentTreeNode,
    SplitCandidate,
    SplitCriterion,
)

MAX_SEGMENT_COUNT = 32
_RESERVED_AUDIENCE_SPLIT_COUNT = 3
_MAX_AUDIENCE_SPLIT_COUNT = 7
_MAX_UNPRUNED_LEAF_COUNT = 48
_REFINEMENT_PASS_COUNT = 2

# Regrets are relative to a uniform assignment's regret, with a floor of this fraction of revenue.
_MIN_REGRET_SCALE = 0.03
_MIN_REGRET_GAIN = 0.0005  # the relative regret that a leaf must save
_MAX_COMPETITIVE_REGRET = 0.1  # an action with more in every context is ignored
_SOFTMAX_TEMPERATURE = 0.7  # in relative regret
_MIN_AUDIENCE_GAIN = 0.07**2  # the profit variance that a split must explain, over revenue²


def distill_segment_tree(
    sample: PopulationSample, profits: FloatArray, mean_revenue: float, *, allow_no_offer: bool
) -> SegmentTreeNode:
    """Return the root of a tree with at most `MAX_SEGMENT_COUNT` leaves.

    Args:
        sample: The contexts to partition.
        profits: Per unit, by (context, offer).
        mean_revenue: Per unit, over contexts and offers. It scales the minimum gains.
        allow_no_offer: Whether no offer is an action, with a profit of 0.
    """
    offer_count = profits.shape[1]
    action_profits = np.pad(profits, ((0, 0), (0, 1 if allow_no_offer else 0)))
    regrets = action_profits.max(axis=1, keepdims=True) - action_profits
    uniform_regret = sample.shares @ regrets[:, :offer_count].mean(axis=1)
    is_competitive = regrets.min(axis=0) < _MAX_COMPETITIVE_REGRET * uniform_regret + 1e-300
    regrets = regrets[:, is_competitive]
    regrets /= max(float(uniform_regret), _MIN_REGRET_SCALE * mean_revenue)

    root = SegmentTreeNode()
    if regrets.shape[1] > 1:
        _fit_action_splits(root, sample, regrets)
    leaf_count = sum(1 for _ in root.route_rows(sample.codes, create_row_indices(0)))
    targets = np.column_stack([profits / offer_count**0.5, profits.max(axis=1)]) / mean_revenue
    _grow_tree(
        root,
        sample,
        sample.build_weighted_targets(targets / 2**0.5),
        _compute_explained_variance,
        max_split_count=min(MAX_SEGMENT_COUNT - leaf_count, _MAX_AUDIENCE_SPLIT_COUNT),
        min_gain=_MIN_AUDIENCE_GAIN,
    )
    return root


def _fit_action_splits(
    root: SegmentTreeNode, sample: PopulationSample, regrets: FloatArray
) -> None:
    """Grow, refine and prune `root` to minimize `regrets`, which is by (context, action)."""
    regret_start = 1 + regrets.shape[1]  # the columns are the share, the softmax, then the regrets

    # A split often lowers regret only together with the next one. The softmax term detects that.
    def compute_gains(left: FloatArray, right: FloatArray) -> FloatArray:
        node_regret, left_regret, right_regret = (
            sums[:, regret_start:].min(axis=1) for sums in (left + right, left, right)
        )
        variance = _compute_explained_variance(left[:, :regret_start], right[:, :regret_start])
        return np.asarray(variance + node_regret - left_regret - right_regret)

    weights = np.exp(-regrets / _SOFTMAX_TEMPERATURE)
    _grow_tree(
        root,
        sample,
        sample.build_weighted_targets(weights / weights.sum(axis=1, keepdims=True), regrets),
        compute_gains,
        max_split_count=_MAX_UNPRUNED_LEAF_COUNT - 1,
        min_gain=_MIN_REGRET_GAIN / 4,
    )
    weighted_regrets = regrets * sample.shares[:, None]
    max_leaf_count = MAX_SEGMENT_COUNT - _RESERVED_AUDIENCE_SPLIT_COUNT
    for _ in range(_REFINEMENT_PASS_COUNT):
        _refine_splits(root, sample, create_row_indices(len(sample)), weighted_regrets)
        _prune_tree(root, sample, weighted_regrets, max_leaf_count)


def _compute_explained_variance(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return the targets' variance between the two sides. This is a `SplitCriterion`."""
    difference = left[:, 1:] / left[:, :1] - right[:, 1:] / right[:, :1]
    return np.asarray((difference**2).sum(axis=1) / (1 / left[:, 0] + 1 / right[:, 0]))


def _grow_tree(
    root: SegmentTreeNode,
    sample: PopulationSample,
    weighted_targets: FloatArray,
    criterion: SplitCriterion,
    *,
    max_split_count: int,
    min_gain: float,
) -> None:
    """Add up to `max_split_count` splits whose gain exceeds `min_gain`, highest gain first."""
    queue: list[tuple[float, int, SegmentTreeNode, IndexArray, SplitCandidate]] = []
    tie_breaker = count()

    def enqueue_leaves(node: SegmentTreeNode, node_rows: IndexArray) -> None:
        for leaf, rows in node.route_rows(sample.codes, node_rows):
            split = sample.find_best_split(rows, weighted_targets, criterion)
            if split is not None and split.gain > min_gain:
                heapq.heappush(queue, (-split.gain, next(tie_breaker), leaf, rows, split))

    enqueue_leaves(root, create_row_indices(len(sample)))
    for _ in range(max_split_count):
        if not queue:
            break
        _, _, leaf, rows, split = heapq.heappop(queue)
        leaf.split = split
        leaf.children = (SegmentTreeNode(), SegmentTreeNode())
        enqueue_leaves(leaf, rows)


def _refine_splits(
    node: SegmentTreeNode, sample: PopulationSample, rows: IndexArray, regrets: FloatArray
) -> None:
    """Replace each split, top down, with the best one given the actions of the leaves below it."""
    if node.split is None:
        return
    sides = node.partition_rows(sample.codes, rows)
    # By context: the regret in the right subtree minus the regret in the left subtree.
    left_advantage = np.zeros(len(sample))
    for child, side, sign in zip(node.children, sides, (-1, 1), strict=True):
        routes = zip(
            child.route_rows(sample.codes, side), child.route_rows(sample.codes, rows), strict=True
        )
        for (_, current_rows), (_, reachable_rows) in routes:
            action = regrets[current_rows].sum(axis=0).argmin()
            left_advantage[reachable_rows] += sign * regrets[reachable_rows, action]
    split = sample.find_best_split(
        rows,
        np.column_stack([sample.shares, left_advantage]),
        lambda left, right: np.abs(left[:, 1] - right[:, 1]),
    )
    current_gain = left_advantage[sides[0]].sum() - left_advantage[sides[1]].sum()
    total_advantage = left_advantage[rows].sum()
    if split is None or split.gain < abs(total_advantage) + _MIN_REGRET_GAIN / 2:
        # One subtree serves all of `rows` about equally well, so the split is redundant.
        subtree = node.children[1] if total_advantage < 0 else node.children[0]
        node.split, node.children = subtree.split, subtree.children
        _refine_splits(node, sample, rows, regrets)
        return
    has_empty_side = any(len(side) == 0 for side in sides)
    if split.gain > current_gain + _MIN_REGRET_GAIN / 10 or has_empty_side:
        node.split = split
        sides = node.partition_rows(sample.codes, rows)
        if left_advantage[sides[0]].sum() < left_advantage[sides[1]].sum():
            node.children = node.children[::-1]
    for child, side in zip(node.children, sides, strict=True):
        _refine_splits(child, sample, side, regrets)


def _prune_tree(
    root: SegmentTreeNode, sample: PopulationSample, regrets: FloatArray, max_leaf_count: int
) -> None:
    """Keep the subtree within `max_leaf_count` that minimizes regret plus a penalty per leaf."""
    leaf_sums = {
        id(leaf): regrets[rows].sum(axis=0)
        for leaf, rows in root.route_rows(sample.codes, create_row_indices(len(sample)))
    }

    def find_best_subtrees(
        node: SegmentTreeNode,
    ) -> tuple[FloatArray, list[tuple[float, SegmentTreeNode]]]:
        """Return `node`'s regret by action, and the best (regret, subtree) by split count."""
        if node.split is None:
            return leaf_sums[id(node)], [(float(leaf_sums[id(node)].min()), node)]
        left_sums, left = find_best_subtrees(node.children[0])
        right_sums, right = find_best_subtrees(node.children[1])
        node_sums = left_sums + right_sums
        subtrees = [(float(node_sums.min()), SegmentTreeNode())]
        # The two children have `size` splits together.
        for size in range(min(len(left) + len(right), max_leaf_count) - 1):
            left_sizes = range(max(0, size - len(right) + 1), min(size + 1, len(left)))
            regret, left_size = min(
                (left[index][0] + right[size - index][0], index) for index in left_sizes
            )
            children = (left[left_size][1], right[size - left_size][1])
            subtrees.append((regret, SegmentTreeNode(node.split, children)))
        return node_sums, subtrees

    _, subtrees = find_best_subtrees(root)
    costs = [regret + _MIN_REGRET_GAIN * size for size, (regret, _) in enumerate(subtrees)]
    _, best_subtree = subtrees[int(np.argmin(costs))]
    root.split, root.children = best_subtree.split, best_subtree.children
