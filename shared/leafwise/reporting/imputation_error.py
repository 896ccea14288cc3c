"""The sampling error that imputed amounts add to a total."""

from dataclasses import replace

import numpy as np

from leafwise.data.counts import Counts
from leafwise.data.moments import Moments


def add_imputation_variance(capped: Counts, imputed: Counts) -> Counts:
    """Increase the squares of imputed amounts, which all share the error of one estimated mean.

    If k of an offer's n amounts are known, the variance of their total is n² / k times that of one.
    """
    if imputed is capped:
        return capped
    amounts = replace(Moments.from_revenue(imputed), units=imputed.conversions)
    sums = amounts[imputed.is_trial].group_by(
        (imputed.offer[imputed.is_trial], int(imputed.offer.max()) + 1)
    )
    known_counts = capped.sum_by_offer(capped.valued_conversions * capped.is_trial, 0)
    extra_squares = sums.units**2 * sums.variance_of_mean / np.maximum(known_counts, 1)
    missing = imputed.valued_conversions - capped.valued_conversions
    added = np.where(missing > 0, missing * extra_squares[imputed.offer], 0.0)
    return replace(imputed, value_squared=imputed.value_squared + added)
