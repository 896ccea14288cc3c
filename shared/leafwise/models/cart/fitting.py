"""The fit of `model: cart`: one loss-matrix tree, with a Beta posterior per leaf and offer."""

import numpy as np
from msgspec.structs import replace

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import Counts, compute_population_weights
from leafwise.experiment import Experiment
from leafwise.models.cart.amounts import OfferAmounts
from leafwise.models.cart.partitions import intersect_offer_partitions
from leafwise.models.costs import CostSums, estimate_arm_costs
from leafwise.segmentation.regions import format_region_rule
from leafwise.segmentation.segments import Arm, Segment, Segmentation, assign_segments
from leafwise.tree import Tree
from leafwise.tree.fitting import fit_tree

_MAX_UNORDERED_OFFER_COUNT = 12  # with more offers, searching all their subsets is too slow
_BREAK_EVEN_FACTOR = 2.0  # an arm is near break-even if revenue is within this factor of cost

FAR_FROM_BREAK_EVEN_CAVEAT = (
    "No leaf is near break-even. `model: cart` only separates people where that changes whether "
    "an offer pays for its impression, so it may have missed audiences that respond differently."
)


def build_loss_matrix(values: FloatArray, cost: FloatArray | float) -> FloatArray:
    """Return the loss by (true class, predicted class).

    Class 0 is no conversion, and the others are the offers by ascending conversion `values`.
    `cost` is one cost per offer, or one for all. An entry is the profit of the true
    class minus that of the prediction, where a unit also converts on offers of lower value.

    >>> build_loss_matrix(np.array([5.0, 8.0]), cost=1.0)
    array([[0., 1., 1.],
           [4., 0., 5.],
           [7., 3., 0.]])
    >>> build_loss_matrix(np.array([5.0, 8.0]), cost=np.array([1.0, 2.0]))
    array([[0., 1., 2.],
           [4., 0., 6.],
           [6., 3., 0.]])
    """
    costs = np.full(len(values), cost, dtype=np.float64)
    margins = np.maximum(values - costs, 0.0)
    predicted_revenue = np.tril(np.tile(values, (len(values), 1)))
    extra_cost = costs[None, :] - costs[:, None]
    regret = values[:, None] - predicted_revenue + extra_cost

    # With `regret` alone, predicting a free offer of equal value never loses, so no split helps.
    # `minimum_loss` is the least entry at which a leaf that holds only the true offer still changes
    # its prediction at that offer's break-even rate. It is 0 unless the predicted offer costs less.
    saved_fraction = np.divide(
        -extra_cost, costs[:, None], out=np.zeros_like(extra_cost), where=extra_cost < 0
    )
    minimum_loss = margins[:, None] * saved_fraction

    loss = np.zeros((len(values) + 1, len(values) + 1))
    loss[0, 1:] = costs
    loss[1:, 0] = margins
    loss[1:, 1:] = np.maximum(regret, minimum_loss)
    return loss


def fit_cart_model(experiment: Experiment, counts: Counts) -> Segmentation:
    """Fit one tree to the exposed units in `counts`, with the offer as an extra column."""
    covariates = experiment.covariates
    exposed = counts.filter_rows(counts.shown)
    amounts = OfferAmounts.from_counts(experiment, exposed)
    stated_values = np.array(experiment.conversion_values)
    values = stated_values if amounts is None else amounts.means * experiment.margins
    # The rows of the spec's own `loss` are in the order of the stated values.
    offer_ranks = np.argsort(
        np.argsort(stated_values if experiment.loss else values, kind="stable")
    )
    names_with_missing = {
        covariate.name
        for covariate, values in zip(covariates, exposed.covariates.T, strict=True)
        if np.isnan(values).any()
    }
    tree = _fit_classification_tree(experiment, exposed, values, offer_ranks)
    root, intersections = intersect_offer_partitions(
        tree, covariates, offer_ranks.tolist(), names_with_missing
    )

    # An arm is an (offer, leaf) pair, so segments can share one.
    arm_indices: dict[tuple[int, int], int] = {}
    segment_arms = [
        [arm_indices.setdefault(key, len(arm_indices)) for key in enumerate(intersection.leaves)]
        for intersection in intersections
    ]
    row_segments = assign_segments(root, covariates, counts.covariates)
    row_arms = np.array(segment_arms)[row_segments[counts.shown], exposed.offer]
    arms = _build_arm_posteriors(exposed, row_arms, len(arm_indices))
    arm_offers = [offer for offer, _ in arm_indices]
    if amounts is not None:
        arms = tuple(map(amounts.add_to_arm, arms, arm_offers, strict=True))
    shares = _compute_population_shares(counts, row_segments, len(intersections))
    rules = [
        format_region_rule(intersection.region, covariates, names_with_missing)
        for intersection in intersections
    ]
    segments = tuple(
        Segment(rule, share, tuple(indices))
        for rule, share, indices in zip(rules, shares, segment_arms, strict=True)
    )
    has_arm_near_break_even = any(
        _is_near_break_even(arm, values[offer], experiment.impression_costs[offer])
        for arm, offer in zip(arms, arm_offers, strict=True)
    )
    caveat = FAR_FROM_BREAK_EVEN_CAVEAT if covariates and not has_arm_near_break_even else None
    return Segmentation(root, segments, arms, caveat)


def _fit_classification_tree(
    experiment: Experiment, counts: Counts, offer_values: FloatArray, offer_ranks: IntArray
) -> Tree:
    """Fit a tree to two weighted rows per count row: its unconverted and its converted units."""
    row_ranks = offer_ranks[counts.offer]
    # A level count of 0 marks an ordered column.
    level_counts = [
        0 if covariate.ordered else len(covariate.levels) for covariate in experiment.covariates
    ]
    offer_count = len(offer_ranks)
    level_counts.append(offer_count if offer_count <= _MAX_UNORDERED_OFFER_COUNT else 0)
    value_order = np.argsort(offer_ranks)
    values = offer_values[value_order]
    costs = np.take(_compute_loss_costs(experiment, counts), value_order)

    features = np.tile(np.column_stack([counts.covariates, row_ranks]), (2, 1))
    classes = np.concatenate([np.zeros_like(row_ranks), row_ranks + 1])
    weights = np.concatenate([counts.units - counts.conversions, counts.conversions])
    folds = None if counts.fold is None else np.tile(counts.fold, 2)
    loss = np.array(experiment.loss or build_loss_matrix(values, costs))
    settings = experiment.tree.model_dump()
    return fit_tree(
        features, level_counts, classes, weights, folds, loss, lower_cp=True, **settings
    ).tree


def _compute_loss_costs(experiment: Experiment, counts: Counts) -> list[float]:
    """Return the spec's costs or, if trials have several impressions, the costs of a trial."""
    sums, default_costs = CostSums.from_counts(counts), experiment.impression_costs
    if not sums.extra_impressions.any():
        return default_costs
    arms = estimate_arm_costs(sums.group_by(counts.offer, (1, 1, len(default_costs))))
    return list(map(Arm.get_cost, arms, default_costs, strict=True))


def _build_arm_posteriors(counts: Counts, row_arms: IntArray, arm_count: int) -> tuple[Arm, ...]:
    """Update a uniform prior per arm with the rows of `counts` that `row_arms` assigns to it."""
    arms = estimate_arm_costs(CostSums.from_counts(counts).group_by(row_arms, (1, 1, arm_count)))
    measures = (counts.units, counts.conversions)
    sums = np.column_stack([np.bincount(row_arms, measure, arm_count) for measure in measures])
    return tuple(
        replace(arm, alpha=1 + conversions, beta=1 + units - conversions)
        for arm, (units, conversions) in zip(arms, sums.tolist(), strict=True)
    )


def _compute_population_shares(
    counts: Counts, row_segments: IntArray, segment_count: int
) -> list[float]:
    weights = compute_population_weights(counts.units, counts.randomized)
    segment_weights = np.bincount(row_segments, weights, segment_count)
    shares: list[float] = (segment_weights / weights.sum()).tolist()
    return shares


def _is_near_break_even(arm: Arm, value: float, default_cost: float) -> bool:
    if arm.rate is None:
        return False
    cost = arm.get_cost(default_cost)
    return cost / _BREAK_EVEN_FACTOR <= arm.rate * value <= cost * _BREAK_EVEN_FACTOR
