"""The interaction part of the model: an average over trees, weighted by their evidence.

A split compares its two sides within each offer, so its Bayes factor does not depend on the splits
above or below it. The evidence for all trees under a node is then

    Φ = (1 − ρ) + ρ Σ_split prior × BF × Φ_left × Φ_right,

where ρ is the prior probability of a split at that depth. The sum is complete at every expanded
node. Only the most probable nodes are expanded; the others have Φ = 1, the prior mean. Φ is
computed for each hyperparameter setting, so effect scales and depth are learned from the data.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray, IndexArray, IntArray
from leafwise.models.bayes import bayes_factors, kernels
from leafwise.models.bayes.binning import BinnedCounts
from leafwise.models.bayes.kernels import BinCodes
from leafwise.models.bayes.likelihood import compute_derivatives, compute_log_likelihood
from leafwise.models.bayes.split_search import CandidateSplits
from leafwise.models.bayes.split_statistics import NodeTotals, SplitStatistics

_MAX_DEPTH = 6
_ROOT_SPLIT_PROBABILITY = 0.85
_DEPTH_PRIORS = ((0.4, 0.9), (0.7, 0.6), (0.9, 0.4), (0.9, 0.8))  # (ρ at depth 1, decay per level)
_PERIOD_SPLIT_PRIOR = 0.1  # relative to a split on a covariate
_MIN_BRANCH_WEIGHT = 0.005  # a branch with a lower posterior weight is left out of the average

_MIN_EXPANSION_PRIORITY = 0.01
_PRIORITY_EXPONENT = 0.6  # below 1, because a weak split can lead to strong splits beneath it
_LEAF_LOG_WEIGHT = -0.7  # of not splitting, when computing priorities

# The search budget.
_MAX_EXPANSION_COUNT = 24
_MIN_ROW_VISIT_BUDGET = 2_000_000
_ROW_VISITS_PER_CELL = 10
_MAX_HISTOGRAM_ENTRY_COUNT = 6_000_000  # sums by bin and offer, over all nodes


@dataclass
class EnsembleBranch:
    """The average of one column's splits at a node, and the branches under the selected split."""

    column: int
    effect_table: FloatArray  # log-odds by (bin, offer), times the branch's weight
    left_mask: BoolArray | None = None
    children: tuple[list[EnsembleBranch], ...] = ()


@dataclass(frozen=True)
class TreeEnsemble:
    branches: list[EnsembleBranch]
    fitted_log_odds: FloatArray  # per cell, for its assigned offer
    penalty: float  # the gain in log-likelihood minus the log evidence
    max_log_evidence: float  # against no effects, at the best hyperparameter setting

    def add_log_odds(self, log_odds: FloatArray, codes: BinCodes) -> None:
        """Add the effects at the contexts `codes` to `log_odds`, which is by (context, offer)."""
        all_rows = kernels.create_row_indices(len(log_odds))
        for branch, rows in _walk_branches(self.branches, codes, all_rows):
            kernels.add_all_offer_effects(rows, codes[branch.column], branch.effect_table, log_odds)

    def compute_latest_log_odds(self, cells: BinnedCounts) -> FloatArray:
        """Return `fitted_log_odds` as if each cell were in its stratum's latest period."""
        codes = cells.codes.copy()
        codes[-1] = cells.latest_periods[cells.strata]
        return _sum_assigned_effects(self.branches, codes, cells.offer)


@dataclass
class _SearchNode:
    depth: int
    rows: IndexArray
    statistics: SplitStatistics
    # {expanded column: (left mask, left child, right child)}
    children: dict[int, tuple[BoolArray, _SearchNode, _SearchNode]] = field(default_factory=dict)
    # Both are by (column, hyperparameter setting), and set by `compute_log_evidence`.
    scaled_bayes_factors: FloatArray = field(init=False)
    split_posteriors: FloatArray = field(init=False)


def fit_tree_ensemble(
    cells: BinnedCounts, splits: CandidateSplits, offset: FloatArray
) -> TreeEnsemble:
    """Fit trees of `splits` to `cells`, on top of the per-cell log-odds `offset`."""
    search = _TreeSearch(cells, splits, offset)
    setting_log_evidence = search.compute_log_evidence(search.root)
    setting_posteriors, log_evidence = bayes_factors.normalize_log_weights(
        search.log_priors + setting_log_evidence
    )
    branches = search.average_branches(search.root, setting_posteriors)
    fitted = _sum_assigned_effects(branches, cells.codes, cells.offer)
    gain = compute_log_likelihood(cells, offset, fitted) - compute_log_likelihood(cells, offset)
    return TreeEnsemble(branches, fitted, gain - log_evidence, float(setting_log_evidence.max()))


def _sum_assigned_effects(
    branches: list[EnsembleBranch], codes: BinCodes, offer: IntArray
) -> FloatArray:
    effects = np.zeros(len(offer))
    for branch, rows in _walk_branches(branches, codes, kernels.create_row_indices(len(offer))):
        kernels.add_assigned_offer_effects(
            rows, codes[branch.column], offer, branch.effect_table, effects
        )
    return effects


def _walk_branches(
    branches: list[EnsembleBranch], codes: BinCodes, rows: IndexArray
) -> Iterator[tuple[EnsembleBranch, IndexArray]]:
    """Yield each branch, depth first, with the `rows` that reach it."""
    for branch in branches:
        yield branch, rows
        if branch.left_mask is not None and any(branch.children):
            sides = kernels.partition_rows(rows, codes[branch.column], branch.left_mask)
            for child_branches, side in zip(branch.children, sides, strict=True):
                yield from _walk_branches(child_branches, codes, side)


class _TreeSearch:
    """A best-first search over trees. The constructor expands nodes until the budget is spent."""

    def __init__(self, cells: BinnedCounts, splits: CandidateSplits, offset: FloatArray) -> None:
        self._cells = cells
        self._splits = splits
        self._derivatives = compute_derivatives(cells, offset)
        self._column_priors = np.append(np.ones(len(cells.bins) - 1), _PERIOD_SPLIT_PRIOR)
        priors, scale_probabilities = bayes_factors.build_scale_priors()
        self._marginal_scale_prior = priors @ scale_probabilities
        self._scale_probabilities = np.tile(scale_probabilities, (len(_DEPTH_PRIORS), 1))
        self.log_priors = np.log(np.tile(priors, len(_DEPTH_PRIORS)) / len(_DEPTH_PRIORS))
        base, decay = np.repeat(_DEPTH_PRIORS, len(priors), axis=0).T
        self._split_probabilities = base * decay ** (np.arange(_MAX_DEPTH)[:, None] - 1.0)
        self._split_probabilities[0] = _ROOT_SPLIT_PROBABILITY
        self._queue: list[tuple[float, int, _SearchNode, int]] = []
        self._tie_breaker = count()

        rows = kernels.create_row_indices(len(cells))
        self.root = self._create_node(0, rows, self._compute_totals(rows), 1.0)
        remaining_visits = max(_MIN_ROW_VISIT_BUDGET, _ROW_VISITS_PER_CELL * len(cells))
        entries_per_expansion = 2 * cells.offer_count * int(cells.column_offsets[-1])
        expansion_budget = max(_MAX_HISTOGRAM_ENTRY_COUNT // entries_per_expansion, 4)
        for _ in range(min(expansion_budget, _MAX_EXPANSION_COUNT)):
            if not self._queue or remaining_visits < 0:
                break
            negated_priority, _, node, column = heapq.heappop(self._queue)
            self._expand_node(node, column, -negated_priority)
            remaining_visits -= len(node.rows)

    def compute_log_evidence(self, node: _SearchNode) -> FloatArray:
        """Return log Φ by hyperparameter setting, and store the posteriors in `node`'s subtree."""
        statistics = node.statistics
        split_probabilities = self._split_probabilities[node.depth]
        node.scaled_bayes_factors = (
            statistics.column_evidence @ self._scale_probabilities.T + 1e-300
        )
        split_log_weights = (
            np.log(node.scaled_bayes_factors * split_probabilities) + statistics.log_scale[:, None]
        )
        for column, (_, left, right) in node.children.items():
            child_log_evidence = self.compute_log_evidence(left) + self.compute_log_evidence(right)
            split_log_weights[column] += child_log_evidence
        leaf_log_weights = np.log1p(-split_probabilities) if statistics.can_split else 0.0
        max_log_weights = np.maximum(split_log_weights.max(axis=0), leaf_log_weights)
        node.split_posteriors = np.exp(split_log_weights - max_log_weights)
        total = node.split_posteriors.sum(axis=0) + np.exp(leaf_log_weights - max_log_weights)
        node.split_posteriors /= total
        log_evidence: FloatArray = max_log_weights + np.log(total)
        return log_evidence

    def average_branches(self, node: _SearchNode, posteriors: FloatArray) -> list[EnsembleBranch]:
        """Return a weighted branch for each column that `node` probably splits on.

        `posteriors` holds P(hyperparameter setting, and the tree contains `node`).
        """
        branches = []
        column_weights = node.split_posteriors @ posteriors
        for column in np.flatnonzero(column_weights > _MIN_BRANCH_WEIGHT).tolist():
            weights = posteriors * node.split_posteriors[column]
            setting_weights = weights / node.scaled_bayes_factors[column]
            scale_weights = setting_weights @ self._scale_probabilities / weights.sum()
            branch = EnsembleBranch(
                column, weights.sum() * node.statistics.compute_effect_table(column, scale_weights)
            )
            if column in node.children:
                branch.left_mask, left, right = node.children[column]
                branch.children = (
                    self.average_branches(left, weights),
                    self.average_branches(right, weights),
                )
            branches.append(branch)
        return branches

    def _compute_totals(self, rows: IndexArray) -> NodeTotals:
        return NodeTotals.from_rows(self._cells, rows, self._derivatives)

    def _create_node(
        self, depth: int, rows: IndexArray, totals: NodeTotals, priority: float
    ) -> _SearchNode:
        """Create a node, and queue its columns for expansion at fractions of `priority`."""
        statistics = SplitStatistics(self._cells, self._splits, totals, self._column_priors)
        node = _SearchNode(depth, rows, statistics)
        if depth + 1 < _MAX_DEPTH and statistics.can_split:
            evidence = statistics.column_evidence @ self._marginal_scale_prior
            log_weights = np.log(evidence + 1e-300) + statistics.log_scale
            probabilities, _ = bayes_factors.normalize_log_weights(
                np.append(log_weights, _LEAF_LOG_WEIGHT)
            )
            priorities = probabilities[:-1] ** _PRIORITY_EXPONENT
            priorities *= priority * 0.9 / max(priorities.sum(), 1.0) ** 0.5
            for column in np.flatnonzero(priorities > _MIN_EXPANSION_PRIORITY).tolist():
                entry = (-priorities[column], next(self._tie_breaker), node, column)
                heapq.heappush(self._queue, entry)
        return node

    def _expand_node(self, node: _SearchNode, column: int, priority: float) -> None:
        left_mask = node.statistics.select_split_mask(column, self._marginal_scale_prior)
        left_rows, right_rows = kernels.partition_rows(
            node.rows, self._cells.codes[column], left_mask
        )
        # Sum only the smaller side, and get the other by subtraction.
        if len(right_rows) < len(left_rows):
            right_totals = self._compute_totals(right_rows)
            left_totals = node.statistics.totals - right_totals
        else:
            left_totals = self._compute_totals(left_rows)
            right_totals = node.statistics.totals - left_totals
        left = self._create_node(node.depth + 1, left_rows, left_totals, priority)
        right = self._create_node(node.depth + 1, right_rows, right_totals, priority)
        node.children[column] = (left_mask, left, right)
