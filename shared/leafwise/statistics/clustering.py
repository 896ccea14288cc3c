"""Design effects of clustered observations, by the delete-one-cluster jackknife.

Each estimate in a report is a weighted sum of group means, Σ a_g m_g. Deleting cluster c, which
has n_gc of a group's n_g observations and a total of t_gc, changes the estimate by

    e_c = Σ a_g (t_gc − n_gc m_g) / (n_g − n_gc)

Σ e_c² estimates its variance, even if one cluster holds most of a group. That sum is imprecise if a
few clusters dominate it, so it is multiplied by (t / z)², the squared ratio of Student's critical
value to the normal one, at Satterthwaite's degrees of freedom. With k = (Σ e_c²)² / Σ e_c⁴, those
are 3 k − 2 for a difference. The errors of a single mean can be skewed, so it gets only k.

The design effect is that variance divided by the variance of independent observations, and is at
least 1. A test allows for clustering by multiplying its own variance by it.
"""

from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.special import ndtri, stdtrit

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import CLUSTER_COUNT
from leafwise.data.moments import Moments
from leafwise.statistics.confidence_sequences import ALPHA

_MIN_REMAINING_UNITS = 1e-6  # below this, deleting a cluster empties its group


class JackknifeErrors(NamedTuple):
    """The parts of one estimate's variance."""

    by_cluster: FloatArray  # e_c
    unclustered_variance: float  # the part that `by_cluster` does not measure
    independent_variance: float  # the whole variance, if all observations were independent

    def compute_design_effect(self, alpha: float = ALPHA, *, is_difference: bool = True) -> float:
        """Return the multiplier of `independent_variance` for a two-sided test at `alpha`.

        `is_difference` is False if the estimate is a single mean.
        """
        squares = self.by_cluster**2
        variance = self.unclustered_variance
        if fourth_power_sum := (squares**2).sum():
            k = float(squares.sum() ** 2 / fourth_power_sum)
            satterthwaite = 3 * k - 2 if is_difference else k
            degrees_of_freedom = max(min(satterthwaite, int(np.count_nonzero(squares)) - 1), 1)
            critical_ratio = stdtrit(degrees_of_freedom, alpha / 2) / ndtri(alpha / 2)
            variance += squares.sum() * critical_ratio**2
        if not variance > self.independent_variance > 0:  # also if a variance is NaN
            return 1.0
        return float(variance / self.independent_variance)


_NO_ERRORS = JackknifeErrors(np.zeros(CLUSTER_COUNT), 0.0, 0.0)


def combine_errors(parts: Iterable[JackknifeErrors], weights: Iterable[float]) -> JackknifeErrors:
    """Return the errors of a weighted sum of estimates, which may share clusters but not rows."""
    total = _NO_ERRORS
    for part, weight in zip(parts, weights, strict=True):
        total = JackknifeErrors(
            total.by_cluster + weight * part.by_cluster,
            total.unclustered_variance + weight**2 * part.unclustered_variance,
            total.independent_variance + weight**2 * part.independent_variance,
        )
    return total


class ClusterJackknife:
    """The jackknife errors of the mean amount in each group of rows.

    Args:
        amounts: The moments of each row.
        clusters: `Counts.cluster` of the rows. If it is None, every design effect is exactly 1.
        keys: The groups, as in `Moments.group_by`. With no key, all rows are one group.

    Four units with 100 observations each tell little more than four observations would:

    >>> sizes, conversions = np.full(4, 100.0), np.array([0.0, 0, 100, 100])
    >>> jackknife = ClusterJackknife(Moments(sizes, *[conversions] * 3), np.arange(4))
    >>> jackknife.compute_errors().compute_design_effect() > 100
    True
    """

    def __init__(
        self, amounts: Moments, clusters: IntArray | None, *keys: tuple[IntArray, int]
    ) -> None:
        self._shape = [size for _, size in keys]
        self._errors: csr_array | None = None  # by (flat group index, cluster)
        if clusters is None:
            return
        group_count = prod(self._shape)
        self._groups = np.arange(group_count).reshape(self._shape)
        row_groups = np.broadcast_to(self._groups[*(key for key, _ in keys)], clusters.shape)
        is_clustered = clusters >= 0
        sums = amounts.group_by((row_groups, group_count))
        self._unit_counts = sums.units
        self._independent_variances = sums.variance_of_mean
        deviations = amounts.apply_affine_transform(1.0, -sums.mean[row_groups])
        independent = deviations[~is_clustered].group_by((row_groups[~is_clustered], group_count))
        self._unclustered_variances = independent.sum_of_squares / np.maximum(
            sums.units * (sums.units - 1), 1
        )

        row_cells = (row_groups * CLUSTER_COUNT + clusters)[is_clustered]
        cells, cell_indices = np.unique(row_cells, return_inverse=True)
        cell_sums = deviations[is_clustered].group_by((cell_indices, max(len(cells), 1)))
        cell_sums = cell_sums[: len(cells)]
        cell_groups, cell_clusters = np.divmod(cells, CLUSTER_COUNT)
        remaining_units = sums.units[cell_groups] - cell_sums.units
        is_whole_group = remaining_units < _MIN_REMAINING_UNITS
        errors = cell_sums.total / np.where(is_whole_group, np.inf, remaining_units)
        self._errors = coo_array(
            (errors, (cell_groups, cell_clusters)), shape=(group_count, CLUSTER_COUNT)
        ).tocsr()
        # A group with a single cluster has no jackknife estimate, so it counts as one observation.
        single_groups = cell_groups[is_whole_group]
        self._unclustered_variances[single_groups] = (sums.units * sums.variance_of_mean)[
            single_groups
        ]

    def compute_errors(
        self, coefficients: FloatArray | float = 1.0, index: Any = ...
    ) -> JackknifeErrors:
        """Return the errors of the sum of `coefficients` times the group means at `index`."""
        if self._errors is None:
            return _NO_ERRORS
        selected = self._groups[index]
        groups, weights = selected.ravel(), np.broadcast_to(coefficients, selected.shape).ravel()
        return JackknifeErrors(
            weights @ self._errors[groups],
            float(weights**2 @ self._unclustered_variances[groups]),
            float(weights**2 @ self._independent_variances[groups]),
        )

    def compute_deviation_design_effects(self, alpha: float) -> FloatArray:
        """Return the design effect of each group's mean minus the mean over all groups.

        Dividing each group's term by it corrects a chi-squared test of homogeneity at `alpha`.
        """
        if self._errors is None:
            return np.ones(prod(self._shape))
        shares = self._unit_counts / max(self._unit_counts.sum(), 1)

        def compute_deviation_variances(variances: FloatArray) -> FloatArray:
            return np.asarray((1 - 2 * shares) * variances + shares**2 @ variances)

        deviations = map(
            JackknifeErrors,
            self._errors.toarray() - shares @ self._errors,
            compute_deviation_variances(self._unclustered_variances),
            compute_deviation_variances(self._independent_variances),
            strict=True,
        )
        return np.array([errors.compute_design_effect(alpha) for errors in deviations])
