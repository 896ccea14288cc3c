"""The cost of a shown trial: its reported costs, plus the spec's cost for each other impression.

An `Arm` stores the parts and not their sum, so that an edit of the spec's cost needs no refit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.segmentation.segments import Arm

_ROUNDING_TOLERANCE = 1e-9  # relative; fractional counts that should be equal can differ by this
_MATURE_COST_TRIALS = 100.0  # from this many on, an offer's costs come from its mature trials


@dataclass(frozen=True)
class CostSums:
    """Additive measures of shown trials. All arrays have the same shape."""

    trials: FloatArray
    extra_impressions: FloatArray  # beyond one per trial
    costed_impressions: FloatArray
    uncosted_impressions: FloatArray  # 0 for an offer with no reported cost at all
    observed_cost: FloatArray

    @classmethod
    def from_counts(cls, counts: Counts, downsampling_factor: int = 1) -> Self:
        """Return the measures of each row. The caller leaves out the rows that were not shown.

        Under downsampling, costs come from a uniform sample, which holds every unconverted trial
        of `counts` and about one in `downsampling_factor` of the converted ones. `trials` is that
        expected size, so `uncosted_impressions` is unbiased but can be negative in a row.
        """
        tolerance = _ROUNDING_TOLERANCE * counts.units
        extra = counts.impressions - counts.units
        extra = np.where(counts.shown & (extra > tolerance), extra, 0.0)
        trials = min_trials = counts.units
        if downsampling_factor > 1:
            min_trials = counts.units - counts.conversions
            trials = min_trials + counts.conversions / downsampling_factor
        costed = counts.costed_impressions
        uncosted = np.zeros(len(trials))
        if costed.any():
            has_uncosted = counts.shown & (min_trials + extra - costed > tolerance)
            is_partly_costed = (np.bincount(counts.offer, has_uncosted) > 0) & (
                np.bincount(counts.offer, costed * counts.shown) > 0
            )
            uncosted = np.where(is_partly_costed[counts.offer], trials + extra - costed, 0.0)
        return cls(trials, extra, costed, uncosted, counts.observed_cost)

    def map_arrays(self, transform: Callable[[FloatArray], FloatArray]) -> Self:
        """Apply `transform` to each measure."""
        return type(self)(*map(transform, vars(self).values()))

    def group_by(self, indices: IntArray, shape: tuple[int, ...]) -> Self:
        """Sum the rows into arrays of `shape`, given each row's flat index."""
        size = int(np.prod(shape))
        return self.map_arrays(
            lambda array: np.bincount(indices, array, size).reshape(shape).astype(np.float64)
        )


class CostPrior(NamedTuple):
    """A model's estimates by (stratum, segment, offer), and their weights against the data."""

    extra_impressions: FloatArray  # per trial
    trial_weight: float
    impression_costs: FloatArray
    impression_weight: float


def compute_cost_weights(counts: Counts) -> FloatArray | float:
    """Return each row's weight in the cost of a trial, to which a pending one may still add."""
    if counts.age is None or not (counts.impressions > counts.units).any():
        return 1.0
    mature_trials = np.bincount(counts.offer, counts.units * counts.shown * (counts.age >= 1))
    has_mature_costs = mature_trials[counts.offer] >= _MATURE_COST_TRIALS
    return np.where(has_mature_costs & (counts.age < 1), 0.0, 1.0)


def divide_or_default(
    totals: FloatArray, exposures: FloatArray, default: FloatArray | float
) -> FloatArray:
    """Return `totals` / `exposures`, and `default` where there is no exposure."""
    has_exposure = exposures > 0
    return np.where(has_exposure, totals / np.where(has_exposure, exposures, 1.0), default)


def estimate_arm_costs(
    sums: CostSums,
    stratum_shares: FloatArray | float = 1.0,
    relative_trials: FloatArray | float = 1.0,
    prior: CostPrior | None = None,
) -> list[Arm]:
    """Return an arm per segment and offer, in that order, with no `alpha` or `beta` set.

    Args:
        sums: By (stratum, segment, offer). The strata are first trials and any repeat trials.
        stratum_shares: By (stratum, segment, offer), the mix of trials at which to price an arm.
        relative_trials: By (segment, offer), the arms' field of that name.
        prior: Without one, an arm has its observed means.
    """
    by_offer = sums.map_arrays(lambda array: array.sum(axis=(0, 1)))
    by_stratum = sums.map_arrays(lambda array: array.sum(axis=(1, 2), keepdims=True))
    mean_extra = divide_or_default(by_stratum.extra_impressions, by_stratum.trials, 0.0)
    mean_costs = divide_or_default(by_offer.observed_cost, by_offer.costed_impressions, 0.0)
    mean_uncosted_shares = divide_or_default(
        by_offer.uncosted_impressions,
        by_offer.costed_impressions + by_offer.uncosted_impressions,
        0.0,
    )
    prior = prior or CostPrior(mean_extra, 0.0, mean_costs, 0.0)

    def shrink_ratio(
        totals: FloatArray, exposures: FloatArray, target: FloatArray, weight: float
    ) -> FloatArray:
        return divide_or_default(totals + weight * target, exposures + weight, target)

    extra = shrink_ratio(
        sums.extra_impressions, sums.trials, prior.extra_impressions, prior.trial_weight
    )
    uncosted_shares = shrink_ratio(
        sums.uncosted_impressions,
        sums.costed_impressions + sums.uncosted_impressions,
        mean_uncosted_shares,
        prior.impression_weight,
    ).clip(0, 1)
    costs = shrink_ratio(
        sums.observed_cost,
        sums.costed_impressions,
        # The model's cost of a partly costed offer includes the spec's cost.
        np.where(mean_uncosted_shares > 0, mean_costs, prior.impression_costs),
        prior.impression_weight,
    )

    impressions = stratum_shares * (1 + extra)
    costed = impressions * (1 - uncosted_shares)
    cost_weights = divide_or_default(costed, costed.sum(axis=0), 0.0)
    columns = (
        (cost_weights * costs).sum(axis=0),
        1 + (stratum_shares * extra).sum(axis=0),
        (impressions * uncosted_shares).sum(axis=0) / impressions.sum(axis=0),
        np.broadcast_to(by_offer.costed_impressions > 0, extra.shape[1:]),
        np.broadcast_to(relative_trials, extra.shape[1:]),
    )
    rows = zip(*(column.ravel().tolist() for column in columns), strict=True)
    return [_create_arm(*row) for row in rows]


def _create_arm(
    cost: float, impressions: float, uncosted_share: float, has_cost: bool, relative_trials: float
) -> Arm:
    # msgspec omits a default from JSON only if it is the same object, so pass no equal value.
    fields = {"cost": cost} if has_cost else {}
    if impressions != 1:
        fields["impressions"] = impressions
    if has_cost and uncosted_share:
        fields["uncosted_share"] = uncosted_share
    if relative_trials != 1:
        fields["relative_trials"] = relative_trials
    return Arm(**fields)
