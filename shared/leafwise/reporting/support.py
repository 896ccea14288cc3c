"""Checks that the logging policy could have taken the actions of a target policy."""

from typing import NoReturn

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray
from leafwise.core.errors import BadInput
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.reporting.dataset import AnalysisDataset

_STANDARD_ERROR_MARGIN = 5.0
_MIN_COVERED_FRACTION = 0.9
NO_PROBABILITIES_REASON = "no mature unit was logged with its probability"
NO_OFFER_UNSUPPORTED_REASON = (
    "units that get no offer also convert, and no mature batch gave no offer to a random sample"
)


def get_supported_mask(
    dataset: AnalysisDataset, counts: Counts, *, needs_no_offer: bool
) -> BoolArray:
    """Return which rows of `counts` can be used for off-policy evaluation.

    A row needs a probability and no excluded offers. A batch with a uniform exploration sample has
    full support, so if `dataset` has such batches, the others are omitted, such as those after the
    end. If some of them explored every active offer, only those are used.

    If the target policy `needs_no_offer` and that is a measured arm, a batch must support it too.
    """
    is_usable = ~np.isnan(counts.probability) & ~counts.restricted
    all_counts = dataset.observations
    is_explored = all_counts.randomized & ~np.isnan(all_counts.probability)
    batches = np.unique(all_counts.batch[is_explored]).tolist()
    if not batches:
        return np.asarray(is_usable)
    if needs_no_offer and dataset.experiment.has_no_offer_arm:
        batches = np.setdiff1d(batches, dataset.batches_without_baseline).tolist()
    active_indices = dataset.experiment.active_offer_indices
    complete_batches = [
        batch for batch in batches if dataset.get_explore_shares(batch)[active_indices].all()
    ]
    return np.asarray(is_usable & np.isin(counts.batch, complete_batches or batches))


def describe_missing_support(dataset: AnalysisDataset) -> str | None:
    """Return why no fitted policy can be evaluated on `dataset`, or None if one can."""
    counts = dataset.observations
    if counts.units @ get_supported_mask(dataset, counts, needs_no_offer=True):
        return None
    if counts.units @ get_supported_mask(dataset, counts, needs_no_offer=False):
        return NO_OFFER_UNSUPPORTED_REASON
    return NO_PROBABILITIES_REASON


def validate_support(experiment: Experiment, counts: Counts, probabilities: FloatArray) -> None:
    """Raise `BadInput` if a target policy assigns an offer where the log has no support for it.

    Args:
        experiment: The spec.
        counts: The logged rows, which must have probabilities.
        probabilities: By row, the target policy's probability of each offer, then of no offer.
    """
    names = list(map(repr, experiment.offer_names))
    if experiment.has_no_offer_arm:  # otherwise its profit is 0, and needs no support
        names.append("no offer")
    offer_count = len(names)
    offer_probabilities = probabilities[:, :offer_count]
    target_units = counts.units @ offer_probabilities
    is_logged = counts.sum_by_offer(counts.units, offer_count + 1)[:offer_count] > 0
    for offer in np.flatnonzero((target_units > 0) & ~is_logged):
        _reject_rule(names[offer], "some units, and the log has no unit with that offer")

    # Where the logged offers' probabilities sum to 1, every other offer had probability 0.
    keys = np.column_stack([counts.batch, np.nan_to_num(counts.covariates, nan=np.inf)])
    _, groups = np.unique(keys, axis=0, return_inverse=True)
    logged_probabilities = np.zeros((groups.max() + 1, offer_count + 1))
    logged_probabilities[groups, counts.offer] = counts.probability
    is_exhaustive = np.abs(logged_probabilities.sum(axis=1) - 1) < 1e-9
    is_impossible = is_exhaustive[groups, None] & (logged_probabilities[groups, :offer_count] == 0)
    for offer in np.flatnonzero((is_impossible & (offer_probabilities > 0)).any(axis=0)):
        _reject_rule(names[offer], "units for which its logged probability is 0")

    # Elsewhere, missing support makes the importance weights sum to less than `target_units`.
    padded_probabilities = np.pad(offer_probabilities, ((0, 0), (0, 1)))
    weights = padded_probabilities[np.arange(len(probabilities)), counts.offer] / counts.probability
    covered_units = counts.sum_by_offer(counts.units * weights, offer_count + 1)[:-1]
    squared_sums = counts.sum_by_offer(counts.units * weights**2, offer_count + 1)[:-1]
    # Large weights are rare and may be absent from the sample, so allow for the largest possible.
    max_weights = np.ones(offer_count + 1)
    np.maximum.at(max_weights, counts.offer, 1 / counts.probability)
    variance_bounds = target_units * max_weights[:-1] * offer_probabilities.max(axis=0)
    margins = _STANDARD_ERROR_MARGIN * np.sqrt(np.maximum(squared_sums, variance_bounds))
    for offer in np.flatnonzero(covered_units + margins < _MIN_COVERED_FRACTION * target_units):
        _reject_rule(names[offer], "units for which its logged probability is near 0")


def _reject_rule(offer_name: str, recipients: str) -> NoReturn:
    raise BadInput(f"the rule cannot be evaluated: it assigns {offer_name} to {recipients}")
