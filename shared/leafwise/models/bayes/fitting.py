"""The steps of `model: bayes`, from counts to segments."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.data.design_effect import estimate_design_effect
from leafwise.experiment import Covariate, Experiment
from leafwise.models.bayes.amount_model import fit_amount_model
from leafwise.models.bayes.arm_posteriors import build_arm_posteriors
from leafwise.models.bayes.binning import BinnedCounts, compute_decay_weights
from leafwise.models.bayes.distillation import distill_segment_tree
from leafwise.models.bayes.kernels import BinCodes, create_row_indices
from leafwise.models.bayes.pending_trials import project_pending_trials
from leafwise.models.bayes.response_model import HETEROGENEITY_THRESHOLD, fit_response_model
from leafwise.models.bayes.split_search import CandidateSplits, PopulationSample, SegmentTreeNode
from leafwise.models.bayes.traffic_model import fit_traffic_model
from leafwise.models.costs import compute_cost_weights
from leafwise.models.delays import fit_delays
from leafwise.models.return_ratios import compute_offer_mix
from leafwise.segmentation.regions import Region, create_full_region, format_region_rule
from leafwise.segmentation.segments import Segment, Segmentation, Split

_MAX_SAMPLE_SIZE = 8192
# Between these conversion counts, the required heterogeneity rises from 0 to its threshold.
_THRESHOLD_RAMP_CONVERSIONS = (200, 700)

PRELIMINARY_SEGMENTS_CAVEAT = (
    "The segments are provisional. With so few conversions they are the best bet for the next "
    "batch, but chance alone could explain them."
)


def fit_bayes_model(
    experiment: Experiment, counts: Counts, downsampling_factor: int = 1
) -> Segmentation:
    """Fit the response model, and distill it into segments. `fit_model` has the parameters."""
    covariates = experiment.covariates
    cost_weights = compute_cost_weights(counts)
    cells = BinnedCounts.from_counts(experiment, counts, downsampling_factor, cost_weights)
    delays = fit_delays(experiment, counts, downsampling_factor)
    projection = delays if counts.has_pending else None
    if projection:
        cells = project_pending_trials(cells, counts, projection)
        counts = projection.project_amounts(counts) if experiment.uses_amounts else counts
    unweighted_cells = cells
    design_effect = _estimate_discounted_design_effect(experiment, counts, downsampling_factor)
    if design_effect > 1:
        cells = cells.divide_weights(design_effect)
    splits = CandidateSplits.from_binned_counts(cells)
    sample = PopulationSample(cells, splits, _MAX_SAMPLE_SIZE)
    min_heterogeneity = _compute_min_heterogeneity(experiment, counts, design_effect)
    amounts = fit_amount_model(experiment, counts, cells, splits, sample, min_heterogeneity)
    values = amounts.values if amounts else np.array(experiment.conversion_values)[None, None]
    mean_values = np.average(values[0], 0, sample.shares if amounts else None)
    response = fit_response_model(cells, splits, sample, mean_values, min_heterogeneity)
    # Negative downsampling multiplies all odds by one factor, so dividing the odds undoes it.
    rates = response.rates / (1 + (downsampling_factor - 1) * (1 - response.rates))
    response = dataclasses.replace(response, rates=rates)
    traffic = fit_traffic_model(experiment, counts, cells, splits, sample, downsampling_factor)

    mix, relative_trials = compute_offer_mix(traffic.stratum_shares, traffic.return_ratios.means)
    revenues = relative_trials * (mix * rates * values).sum(axis=0)
    costs = relative_trials * (mix * traffic.impressions * traffic.impression_costs).sum(axis=0)
    mean_revenue = float(sample.shares @ revenues.mean(axis=1))
    root = distill_segment_tree(
        sample, revenues - costs, mean_revenue, allow_no_offer=experiment.control_index is None
    )

    regions: list[Region] = []
    tree = _build_split_tree(root, create_full_region(covariates), covariates, cells, regions)
    cell_segments = _assign_leaves(root, cells.codes)
    is_member = _assign_leaves(root, sample.codes) == np.arange(len(regions))[:, None]
    context_weights = np.where(is_member, sample.shares, 0.0)  # (segments, contexts)
    context_weights /= context_weights.sum(axis=1, keepdims=True)
    # When every decision is resampled, a unit's own rate affects all offers alike.
    arm_cells = cells if experiment.assignment_ttl_seconds else unweighted_cells
    arms = build_arm_posteriors(arm_cells, cell_segments, context_weights, response, traffic)
    if amounts:
        arms = amounts.add_to_arms(arms, cell_segments, context_weights, mix * rates)
    if projection:
        variances = np.expm1(np.resize(projection.variances, len(arms))).tolist()
        arms = tuple(
            replace(arm, projection_variance=variance)
            for arm, variance in zip(arms, variances, strict=True)
        )

    shares: FloatArray = (
        np.bincount(cell_segments, cells.population_weights, len(regions))
        / cells.population_weights.sum()
    )
    names_with_missing = {
        covariate.name
        for covariate, bins, codes in zip(covariates, cells.bins, cells.codes, strict=False)
        if codes.max() == len(bins) - 1
    }
    arm_indices = np.arange(len(arms)).reshape(len(regions), -1).tolist()
    segments = tuple(
        Segment(format_region_rule(region, covariates, names_with_missing), share, tuple(indices))
        for region, share, indices in zip(regions, shares.tolist(), arm_indices, strict=True)
    )
    is_preliminary = (
        len(regions) > 1
        and response.heterogeneity < HETEROGENEITY_THRESHOLD
        and np.ptp(response.rates, axis=1).any()
    )
    caveat = PRELIMINARY_SEGMENTS_CAVEAT if is_preliminary else None
    curves = delays.curves if delays else ()
    return Segmentation(tree, segments, arms, caveat, delays=curves, changes=response.drift.changes)


def _estimate_discounted_design_effect(
    experiment: Experiment, counts: Counts, downsampling_factor: int
) -> float:
    """Return the design effect. Under `half_life`, a unit's discounted trials add less to it."""
    is_sticky = experiment.assignment_ttl_seconds > 0
    design_effect = estimate_design_effect(counts, downsampling_factor, is_sticky=is_sticky)
    if design_effect == 1:
        return design_effect
    weights = compute_decay_weights(counts, experiment.half_life)
    return 1 + (design_effect - 1) * float(np.average(weights, weights=counts.units))


def _compute_min_heterogeneity(
    experiment: Experiment, counts: Counts, design_effect: float
) -> float:
    """Return the heterogeneity required for segments.

    While planned batches remain, a false positive costs nothing, so the threshold is lower. A fit
    that may be the last one gets the full threshold.
    """
    batch_count = experiment.batches.count
    if batch_count is None or counts.batch.max() + 1 >= batch_count:
        return HETEROGENEITY_THRESHOLD
    conversion_count = counts.conversions.sum() / design_effect
    return float(
        np.interp(conversion_count, _THRESHOLD_RAMP_CONVERSIONS, (0, HETEROGENEITY_THRESHOLD))
    )


def _assign_leaves(root: SegmentTreeNode, codes: BinCodes) -> IntArray:
    """Return the leaf index of each context in `codes`."""
    leaf_indices = np.empty(codes.shape[1], np.int64)
    for index, (_, rows) in enumerate(root.route_rows(codes, create_row_indices(codes.shape[1]))):
        leaf_indices[rows] = index
    return leaf_indices


def _build_split_tree(
    node: SegmentTreeNode,
    region: Region,
    covariates: Sequence[Covariate],
    cells: BinnedCounts,
    leaf_regions: list[Region],
) -> Split | int:
    """Convert `node` from bins to covariate values; append its leaves to `leaf_regions`."""
    if node.split is None:
        leaf_regions.append(region)
        return len(leaf_regions) - 1
    covariate = covariates[node.split.column]
    split = cells.bins[node.split.column].build_split(covariate, node.split.left_mask)
    branches = []
    for child, goes_left in zip(node.children, (True, False), strict=True):
        child_range = region[covariate.name].restrict_to_branch(split, goes_left)
        child_region = region | {covariate.name: child_range}
        branches.append(_build_split_tree(child, child_region, covariates, cells, leaf_regions))
    return replace(split, yes=branches[0], no=branches[1])
