"""The correction of z-tests and intervals for skewed amounts.

A sample that lacks its rare large amounts has both a low mean and a low variance, so its t
statistic is too often extreme. For an estimate with skewness g, the variance at a true value that
lies u standard errors higher is 1 + g u times the sample's. As in Wilson's interval for a rate, a
bound at the critical value z therefore solves

    u² = z² (1 + g u)

The opposite bound stays at z, because g is too imprecise to justify a shorter one.
"""

from math import copysign, sqrt
from typing import NamedTuple, Self

import numpy as np

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.moments import Moments

_POOLED_DISPERSION_WEIGHT = 30.0  # in conversions, against a group's own
_MAX_SKEWNESS = 2.0


class SamplingError(NamedTuple):
    """The standard error and the third cumulant of an estimate.

    >>> SamplingError(1.0).compute_interval(10.0, 2.0)
    (8.0, 12.0)
    >>> SamplingError(1.0, third_cumulant=0.75).compute_interval(10.0, 2.0)
    (8.0, 14.0)
    """

    standard_error: float
    third_cumulant: float = 0.0

    def apply_design_effect(self, design_effect: float) -> Self:
        """Return the error with `design_effect` times fewer independent observations."""
        standard_error = self.standard_error * sqrt(design_effect)
        return type(self)(standard_error, self.third_cumulant * design_effect**2)

    def compute_interval(self, estimate: float, critical_value: float) -> tuple[float, float]:
        def compute_bound(direction: float) -> float:
            shift = critical_value**2 * self._get_skewness(direction) / 2
            distance = shift + sqrt(shift**2 + critical_value**2)
            return float(estimate + direction * distance * self.standard_error)

        return compute_bound(-1.0), compute_bound(1.0)

    def compute_z_score(self, estimate: float) -> float:
        """Return the signed critical value at which the interval of `estimate` ends at 0."""
        t = estimate / self.standard_error
        return t / sqrt(1 + self._get_skewness(-copysign(1.0, t)) * abs(t))

    def _get_skewness(self, direction: float) -> float:
        """Return the skewness toward higher (+1) or lower (−1) values, or 0 if it is negative."""
        if not self.standard_error:
            return 0.0
        skewness = direction * self.third_cumulant / self.standard_error**3
        return min(max(skewness, 0.0), _MAX_SKEWNESS)


def estimate_third_cumulants(amounts: Moments, groups: IntArray) -> FloatArray:
    """Return each row's part of the third cumulant of its group's total amount.

    A sample's own third moment is lowest exactly when the correction is needed. This uses that of
    a lognormal amount, (mean × d)³, with the dispersion d = E[amount²] / mean². A group's d is
    shrunk toward the pooled one if that is higher.

    Args:
        amounts: By row, the moments of an amount that is 0 unless the unit converts.
        groups: The group index of each row, such as its offer.
    """
    sums = amounts.group_by((groups, int(groups.max(initial=0)) + 1))
    is_positive = (sums.total > 0) & (sums.conversions > 0)
    if not is_positive.any():
        return np.zeros(len(groups))
    sums = sums[is_positive]
    means = sums.total / sums.conversions
    dispersions = sums.sum_of_squares / (sums.total * means)
    pooled_dispersion = np.average(dispersions, weights=sums.conversions)
    pooled_weights = _POOLED_DISPERSION_WEIGHT / (_POOLED_DISPERSION_WEIGHT + sums.conversions)
    dispersions += pooled_weights * np.maximum(pooled_dispersion - dispersions, 0)
    rates = sums.conversions / sums.units
    per_conversion = np.zeros(len(is_positive))
    per_conversion[is_positive] = means**3 * (
        dispersions**3 - 3 * rates * dispersions + 2 * rates**2
    )
    return np.asarray(amounts.conversions * per_conversion[groups])
