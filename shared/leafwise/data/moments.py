"""Means and variances of an amount per unit, from count rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment


@dataclass(frozen=True)
class Moments:
    """Sums over units of an amount and its square. All arrays have the same shape."""

    units: FloatArray
    conversions: FloatArray
    total: FloatArray
    sum_of_squares: FloatArray
    third_cumulant: FloatArray | None = None  # of `total`; None if tests ignore its skewness

    @classmethod
    def from_profit(
        cls, experiment: Experiment, counts: Counts, *, ignore_info_value: bool = False
    ) -> Self:
        """Return the moments of `from_gross_profit` minus spend, for each row of `counts`."""
        gross = cls.from_gross_profit(experiment, counts, ignore_info_value=ignore_info_value)
        spend_per_conversion = counts.converted_spend / np.maximum(counts.conversions, 1e-300)
        squares = gross.sum_of_squares - 2 * gross.total * spend_per_conversion
        total = gross.total - counts.spend
        return cls(counts.units, counts.conversions, total, squares + counts.spend_squared)

    @classmethod
    def from_gross_profit(
        cls, experiment: Experiment, counts: Counts, *, ignore_info_value: bool = False
    ) -> Self:
        """Return the moments of what a unit's conversion earns, for each row of `counts`.

        That is the offer's value, or under `outcome: value` its `margin` × the amount. No offer
        has the terms of `experiment.no_offer`. `ignore_info_value` sets each `info_value` to 1.
        """
        offers = (*experiment.offers, experiment.no_offer)
        if experiment.uses_amounts:
            outcomes, factors = cls.from_revenue(counts), [offer.margin for offer in offers]
        else:
            outcomes = cls.from_conversions(counts)
            factors = [o.get_conversion_value(ignore_info_value=ignore_info_value) for o in offers]
        factor = np.array(factors)[counts.offer]
        squares = factor**2 * outcomes.sum_of_squares
        return cls(counts.units, counts.conversions, factor * outcomes.total, squares)

    @classmethod
    def from_revenue(cls, counts: Counts) -> Self:
        """Return the moments of the reported conversion values, for each row of `counts`."""
        return cls(counts.units, counts.conversions, counts.value, counts.value_squared)

    @classmethod
    def from_conversions(cls, counts: Counts) -> Self:
        """Return the moments of an amount that is 1 if the unit converts, for each row."""
        return cls(counts.units, counts.conversions, counts.conversions, counts.conversions)

    def apply_affine_transform(
        self, scale: FloatArray | float, shift: FloatArray | float = 0.0
    ) -> Self:
        """Return the moments of `scale * amount + shift`."""
        total = scale * self.total + shift * self.units
        squares = (
            scale**2 * self.sum_of_squares + 2 * scale * shift * self.total + shift**2 * self.units
        )
        cumulant = None if self.third_cumulant is None else scale**3 * self.third_cumulant
        return type(self)(self.units, self.conversions, total, squares, cumulant)

    def group_by(self, *keys: tuple[IntArray, int]) -> Self:
        """Sum the rows into an axis per key. A key is (each row's index, the axis's length)."""
        shape = [size for _, size in keys]
        cell_count = int(np.prod(shape))
        cell_indices = np.ravel_multi_index([key.astype(np.int64) for key, _ in keys], shape)
        return self._map_arrays(
            lambda array: np.bincount(cell_indices, array, cell_count).reshape(shape).astype(float)
        )

    def sum(self) -> Self:
        """Sum over the first axis."""
        return self._map_arrays(lambda array: array.sum(axis=0))

    def __add__(self, other: Self) -> Self:
        return self._map_arrays(np.add, other)

    def __getitem__(self, index: Any) -> Self:
        return self._map_arrays(lambda array: array[index])

    def _map_arrays(self, function: Callable[..., FloatArray], *others: Self) -> Self:
        """Call `function` on each field of this and of `others`, unless one of them lacks it."""
        fields = zip(*(vars(moments).values() for moments in (self, *others)), strict=True)
        present = (arrays for arrays in fields if all(array is not None for array in arrays))
        return type(self)(*(function(*arrays) for arrays in present))

    @property
    def mean(self) -> FloatArray:
        return self.total / np.maximum(self.units, 1)

    @property
    def variance_of_mean(self) -> FloatArray:
        squared_deviations = np.maximum(self.sum_of_squares - self.total * self.mean, 0.0)
        return squared_deviations / np.maximum(self.units * (self.units - 1), 1)

    @property
    def third_cumulant_of_mean(self) -> FloatArray:
        if self.third_cumulant is None:
            return np.zeros_like(self.total)
        return np.asarray(self.third_cumulant / np.maximum(self.units, 1) ** 3)
