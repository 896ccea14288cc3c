"""Bins the covariates and batches of count rows, and merges equal rows into cells."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np
from msgspec.structs import replace

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.data.counts import Counts, compute_population_weights
from leafwise.data.quantiles import compute_rounded_quantiles
from leafwise.experiment import Covariate, Experiment
from leafwise.models.bayes.kernels import BinCodes, encode_bins, hash_rows, merge_duplicate_rows
from leafwise.models.costs import CostSums
from leafwise.segmentation.segments import NOT_MISSING_THRESHOLD, Split

MAX_BIN_COUNT = 32
MAX_PERIOD_COUNT = 32
_MIN_DECAY_WEIGHT = 1e-6  # a batch with a lower weight is dropped
_ADAPTIVE_POPULATION_WEIGHT = 100.0  # of all adaptively assigned units together, in units


@dataclass(frozen=True)
class CovariateBins:
    """A column's bins. A value's bin is the number of `thresholds` at or below the value.

    The last bin holds missing values.
    """

    thresholds: FloatArray
    is_ordered: bool

    @classmethod
    def from_values(cls, covariate: Covariate, values: FloatArray, units: FloatArray) -> Self:
        """Bin by level, or at round numbers near the quantiles of `values` weighted by `units`."""
        if covariate.is_number or (covariate.ordered and len(covariate.levels) > MAX_BIN_COUNT):
            return cls(compute_rounded_quantiles(values, units, MAX_BIN_COUNT), is_ordered=True)
        return cls(np.arange(1.0, len(covariate.levels)), covariate.ordered)

    def __len__(self) -> int:
        return len(self.thresholds) + 2

    @property
    def centers(self) -> FloatArray:
        """A typical value of each bin but the last, given at least two `thresholds`."""
        edges = np.pad(self.thresholds, 1, "reflect", reflect_type="odd")
        return np.asarray(edges[:-1] / 2 + edges[1:] / 2)

    def build_split(self, covariate: Covariate, left_mask: BoolArray) -> Split:
        """Return the split whose `yes` branch holds the bins in `left_mask`.

        For a number, the bins in `left_mask` must start at the lowest.
        """
        split = Split(covariate.name, yes=0, no=0, missing=bool(left_mask[-1]))
        if covariate.is_number:
            threshold = np.append(self.thresholds, NOT_MISSING_THRESHOLD)[left_mask[:-1].sum() - 1]
            return replace(split, below=float(threshold))
        level_bins = self.thresholds.searchsorted(np.arange(len(covariate.levels)), side="right")
        return replace(split, among=tuple(compress(covariate.levels, left_mask[level_bins])))


@dataclass(frozen=True)
class BinnedCounts:
    """Cells: groups of trials with the same bins, offer and period.

    The period is the last column. First trials and repeat trials are two strata, each with its own
    periods. Cells are sorted by a hash of their content, so their order does not depend on the
    order of the input rows.
    """

    bins: tuple[CovariateBins, ...]  # per column
    codes: BinCodes  # (columns, cells)
    offer: IntArray
    offer_count: int
    units: FloatArray  # exposed units only
    conversions: FloatArray
    population_weights: FloatArray  # proportional to each cell's share of the population
    cost_sums: CostSums
    undiscounted_trials: FloatArray  # `units` without `half_life`
    period_counts: tuple[int, ...]  # by stratum
    period_batches: IntArray  # each period's first batch
    row_cells: IntArray  # the cell of each input row
    row_weights: FloatArray  # of each input row in `units`; 0 if it was not exposed
    unobserved_units: FloatArray | None = None  # what `units` lacks until its trials are mature

    @classmethod
    def from_counts(
        cls,
        experiment: Experiment,
        counts: Counts,
        downsampling_factor: int = 1,
        cost_weights: FloatArray | float = 1.0,
    ) -> Self:
        """Bin `counts`, which holds one in `downsampling_factor` of the unconverted units.

        `cost_weights` multiplies each row's part of `cost_sums`.
        """
        decay_weights = compute_decay_weights(counts, experiment.half_life)
        dropped_units = (downsampling_factor - 1) * (counts.units - counts.conversions)
        units = (counts.units + dropped_units) * decay_weights
        exposure_weights = np.where(counts.shown, decay_weights, 0.0)
        exposed_units = counts.units * exposure_weights
        cost_sums = CostSums.from_counts(counts, downsampling_factor)
        columns = list(np.ascontiguousarray(counts.covariates.T))
        bins = [
            CovariateBins.from_values(covariate, values, units)
            for covariate, values in zip(experiment.covariates, columns, strict=True)
        ]
        period_values, period_bins, period_batches = _build_periods(counts, exposed_units)
        period_counts = tuple(map(len, period_batches))
        columns.append(period_values)
        bins.append(period_bins)
        codes = np.empty((len(bins), len(units)), np.uint16)
        for column_bins, values, out in zip(bins, columns, codes, strict=True):
            encode_bins(np.require(values, np.float64, ["C", "W"]), column_bins.thresholds, out)

        offer = counts.offer.astype(np.int64)
        hashes = hash_rows(codes, offer)
        nonempty_rows = np.flatnonzero(units > 0)
        order = nonempty_rows[np.argsort(hashes[nonempty_rows])]
        measures = {
            "units": exposed_units,
            "conversions": counts.conversions * exposure_weights,
            "population_weights": compute_population_weights(
                units, counts.randomized, _ADAPTIVE_POPULATION_WEIGHT
            ),
        }
        # Most of these are 0 in most experiments, and are then not summed.
        measures |= {
            name: measure * exposure_weights * cost_weights
            for name, measure in vars(cost_sums).items()
            if measure.any()
            and (name != "trials" or measure is not counts.units or np.ndim(cost_weights))
        }
        if len(period_counts) > 1:
            measures["undiscounted_trials"] = (counts.units + dropped_units) * counts.shown
        first_rows, row_cells, sums = merge_duplicate_rows(
            order, hashes, np.column_stack(list(measures.values()))
        )
        # Rounding to float32 makes the totals independent of the order of summation.
        rounded_sums = sums.T.astype(np.float32, order="C").astype(np.float64)
        totals = dict(zip(measures, rounded_sums, strict=True))
        totals.setdefault("trials", totals["units"])
        zeros = np.zeros(len(first_rows))
        return cls(
            bins=tuple(bins),
            codes=codes.take(first_rows, axis=1),
            offer=offer[first_rows],
            offer_count=len(experiment.offers),
            units=totals["units"],
            conversions=totals["conversions"],
            population_weights=totals["population_weights"],
            cost_sums=CostSums(*(totals.get(name, zeros) for name in vars(cost_sums))),
            undiscounted_trials=totals.get("undiscounted_trials", totals["units"]),
            period_counts=period_counts,
            period_batches=np.concatenate(period_batches),
            row_cells=row_cells,
            row_weights=exposure_weights,
        )

    def __len__(self) -> int:
        return len(self.offer)

    @property
    def period_count(self) -> int:
        return len(self.bins[-1]) - 1

    @property
    def stratum_count(self) -> int:
        return len(self.period_counts)

    @property
    def latest_periods(self) -> IntArray:
        """Each stratum's latest period."""
        return np.cumsum(self.period_counts) - 1

    @cached_property
    def strata(self) -> IntArray:
        """Each cell's stratum."""
        return np.asarray(self.codes[-1] >= self.period_counts[0], np.int64)

    @cached_property
    def intercept_indices(self) -> IntArray:
        """Each cell's flat index in an array by (stratum, offer)."""
        if self.stratum_count == 1:
            return self.offer
        return self.strata * self.offer_count + self.offer

    @cached_property
    def table_indices(self) -> IntArray:
        """Each cell's flat index in an array by (stratum and offer, period)."""
        periods = np.minimum(self.codes[-1], self.period_count - 1)
        return np.asarray(self.intercept_indices * self.period_count + periods)

    @cached_property
    def column_offsets(self) -> IntArray:
        """Each column's offset in the concatenated bins of all columns, then the total length."""
        return np.cumsum([0, *map(len, self.bins)])

    @cached_property
    def flat_bin_indices(self) -> BinCodes:
        """By (cell, column), the index into the concatenated bins of all columns."""
        return np.add(self.codes.T, self.column_offsets[:-1].astype(np.uint16), order="C")

    @cached_property
    def units_by_bin(self) -> list[FloatArray]:
        """For each column, the exposed units in each bin."""
        return [
            np.bincount(codes, self.units, len(bins)).astype(float)
            for codes, bins in zip(self.codes, self.bins, strict=True)
        ]

    def sum_by_offer(self, measure: FloatArray) -> FloatArray:
        """Sum `measure`, which has a value per cell, by offer."""
        return np.bincount(self.offer, measure, self.offer_count).astype(np.float64)

    def sum_by_stratum_and_offer(self, measure: FloatArray) -> FloatArray:
        """Sum `measure`, which has a value per cell, by (stratum, offer)."""
        sums = np.bincount(self.intercept_indices, measure, self.stratum_count * self.offer_count)
        return sums.reshape(self.stratum_count, self.offer_count).astype(np.float64)

    def sum_by_offer_and_period(self, measure: FloatArray) -> FloatArray:
        """Sum `measure`, which has a value per cell, by (stratum and offer, period)."""
        shape = (self.stratum_count * self.offer_count, self.period_count)
        sums = np.bincount(self.table_indices, measure, shape[0] * shape[1])
        return sums.reshape(shape).astype(np.float64)

    def sum_rows(self, measure: FloatArray, rows: IntArray | slice = slice(None)) -> FloatArray:
        """Sum `measure`, which has a value for each of the input `rows`, by cell."""
        sums = np.bincount(self.row_cells[rows], measure * self.row_weights[rows], len(self))
        return sums.astype(np.float32).astype(np.float64)

    def divide_weights(self, divisor: float) -> Self:
        """Return the cells with each trial counted as 1 / `divisor` of one."""
        unobserved = self.unobserved_units
        return dataclasses.replace(
            self,
            units=self.units / divisor,
            conversions=self.conversions / divisor,
            row_weights=self.row_weights / divisor,
            unobserved_units=None if unobserved is None else unobserved / divisor,
        )

    def replace_outcomes(self, units: FloatArray, conversions: FloatArray) -> Self:
        """Return the cells with another binomial outcome, to model it like the conversions."""
        return dataclasses.replace(
            self, units=units, conversions=conversions, unobserved_units=None
        )

    def select_cells(self, indices: IntArray, units: FloatArray, conversions: FloatArray) -> Self:
        """Return `replace_outcomes` of the cells at `indices`. Their other measures are invalid."""
        return dataclasses.replace(
            self.replace_outcomes(units, conversions),
            codes=self.codes.take(indices, axis=1),
            offer=self.offer[indices],
        )

    def pool_offers_and_periods(self) -> Self:
        """Return the same cells, as if all had one offer and one period."""
        codes = self.codes.copy()
        codes[-1] = 0
        return dataclasses.replace(
            self,
            bins=(*self.bins[:-1], CovariateBins(np.empty(0), is_ordered=True)),
            codes=codes,
            offer=np.zeros_like(self.offer),
            offer_count=1,
            period_counts=(1,),
        )

    def sample_population(self, max_size: int) -> tuple[IntArray, FloatArray]:
        """Return the indices and population shares of at most `max_size` representative cells."""
        nonempty = np.flatnonzero(self.population_weights)
        if len(nonempty) <= max_size:
            return nonempty, self.population_weights[nonempty] / self.population_weights.sum()
        # Cells are in hash order, so a systematic sample is a random sample.
        cumulative = self.population_weights.cumsum()
        draws = cumulative.searchsorted((np.arange(max_size) + 0.5) * (cumulative[-1] / max_size))
        cell_indices, draw_counts = np.unique(draws, return_counts=True)
        return cell_indices, draw_counts / max_size


def compute_decay_weights(counts: Counts, half_life: float | None) -> FloatArray:
    """Return row weights: 1 in the latest exposed batch, halving every `half_life` batches back."""
    if half_life is None:
        return np.ones(len(counts.units))
    latest_batch = counts.batch[counts.shown & (counts.units > 0)].max()
    weights = 0.5 ** (np.maximum(latest_batch - counts.batch, 0) / half_life)
    return np.where(weights < _MIN_DECAY_WEIGHT, 0.0, weights)


def _build_periods(
    counts: Counts, exposed_units: FloatArray
) -> tuple[FloatArray, CovariateBins, list[IntArray]]:
    """Return the period column's values and bins, and by stratum each period's first batch."""
    values = counts.batch.astype(np.float64)
    is_exposed = exposed_units > 0
    is_exposed_repeat = is_exposed & counts.is_repeat
    if not is_exposed_repeat.any() or np.array_equal(is_exposed_repeat, is_exposed):
        starts = _select_period_starts(counts.batch[is_exposed])
        return values, CovariateBins(starts[1:].astype(np.float64), is_ordered=True), [starts]
    first = _select_period_starts(counts.batch[is_exposed & ~counts.is_repeat])
    repeat = _select_period_starts(counts.batch[is_exposed_repeat])
    repeat_offset = values.max() + 1
    thresholds = np.r_[first[1:], repeat_offset, repeat_offset + repeat[1:]]
    bins = CovariateBins(thresholds, is_ordered=True)
    return values + repeat_offset * counts.is_repeat, bins, [first, repeat]


def _select_period_starts(row_batches: IntArray) -> IntArray:
    """Return a period per batch; above `MAX_PERIOD_COUNT`, older periods span more batches."""
    batches = np.unique(row_batches)
    ages = np.arange(1, len(batches))
    if len(batches) > MAX_PERIOD_COUNT:
        steps = np.arange(MAX_PERIOD_COUNT - 1) / (MAX_PERIOD_COUNT - 1)
        ages = ages[: len(steps)] + (steps**3 * (len(batches) - MAX_PERIOD_COUNT)).astype(np.int64)
    return np.append(batches[0], batches[-ages][::-1])
