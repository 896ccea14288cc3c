"""The parsed rows of a past experiment, and their aggregation into `Counts`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.data.counts import Counts, compute_amount_keys
from leafwise.experiment import Experiment
from leafwise.tabular.dates import DateRange
from leafwise.tabular.diagnostics import DiagnosticNote, merge_notes


def compute_spend(
    experiment: Experiment,
    offer: IntArray,
    impressions: FloatArray | float,
    observed_cost: FloatArray | None,
) -> FloatArray:
    """Return each row's `observed_cost`, or where that is NaN, the spec's cost of `impressions`.

    `offer` holds offer indices; no offer costs 0. The ledger has the same rule in SQL.
    """
    spec_cost: FloatArray = impressions * np.append(experiment.impression_costs, 0.0)[offer]
    if observed_cost is None:
        return spec_cost
    return np.where(np.isnan(observed_cost), spec_cost, observed_cost)


@dataclass(frozen=True)
class Observations:
    """An entry per retained input row, in input order. A column that the input lacks is None.

    The entries are trials, so each cost and conversion counts once. Unless a unit has several rows,
    they are also the observations that tests use; `select_observations` returns those.
    """

    covariates: FloatArray  # as in `Counts`
    offer: IntArray
    batch: IntArray
    randomized: BoolArray | None
    probability: FloatArray | None  # in (0, 1]; in an export, NaN where none was logged
    units: FloatArray  # 1 if `is_per_unit`, otherwise the row's impressions
    conversions: FloatArray  # from 0 to `units`; ad platforms report fractions
    spend: FloatArray | None  # NaN where blank
    value: FloatArray | None  # the total over the row's `valued_conversions`
    valued_conversions: FloatArray | None = None  # those with an amount; None if 0 means none
    diagnostics: tuple[DiagnosticNote, ...] = ()  # what was read, skipped or changed
    shown: BoolArray | None = None
    restricted: BoolArray | None = None
    impressions: FloatArray | None = None  # None if each shown unit had one
    is_trial: BoolArray | None = None  # this field and the next six are as in `Counts`
    is_observation: BoolArray | None = None
    is_repeat: BoolArray | None = None
    cluster: IntArray | None = None
    repeat_conversion_pairs: FloatArray | None = None
    age: FloatArray | None = None
    delay: FloatArray | None = None
    secondary: dict[str, FloatArray] = field(default_factory=dict)  # conversions by secondary goal
    secondary_values: dict[str, FloatArray] = field(default_factory=dict)  # as `value`, by goal
    no_offer: Observations | None = None  # the mature rows that have no offer
    pending: Observations | None = None  # the rows whose window is open, with or without an offer
    unit_outcomes: Observations | None = None  # an export's observations that equal no trial
    has_fresh_draws: bool = False  # each row's offer was resampled, also for a returning unit
    has_batches: bool = False  # if False, all rows are in batch 0
    is_per_unit: bool = False
    is_planned: bool = False
    view_frequency: float = 1.0  # impressions per unique user
    dates: DateRange | None = None

    def __len__(self) -> int:
        return len(self.offer)

    @property
    def notes(self) -> tuple[str, ...]:
        """The text of each of `diagnostics`, as a plain string."""
        return tuple(map(str, self.diagnostics))

    def add_notes(self, notes: Iterable[DiagnosticNote]) -> Self:
        """Return a copy with `notes` appended to `diagnostics`."""
        return replace(self, diagnostics=(*self.diagnostics, *notes))

    def filter_rows(self, mask: BoolArray) -> Self:
        """Apply `mask` to each array. Nested observations are not filtered."""
        columns: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                columns[name] = value[mask]
            elif isinstance(value, dict):
                columns[name] = {goal: array[mask] for goal, array in value.items()}
        return replace(self, **columns)

    def partition_rows(self, get_mask: Callable[[Observations], BoolArray]) -> tuple[Self, Self]:
        """Return the rows that `get_mask` selects, with the notes, and the other rows.

        `unit_outcomes` is divided likewise.
        """
        mask = get_mask(self)
        selected, others = self.filter_rows(mask), replace(self.filter_rows(~mask), diagnostics=())
        if self.unit_outcomes is None:
            return selected, others
        selected_units, other_units = self.unit_outcomes.partition_rows(get_mask)
        return (
            replace(selected, unit_outcomes=selected_units),
            replace(others, unit_outcomes=other_units),
        )

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """Join the `chunks` of one file. A column that any chunk lacks becomes None."""
        first = chunks[0]
        notes = merge_notes(note for chunk in chunks for note in chunk.diagnostics)
        if len(chunks) == 1:
            return replace(first, diagnostics=notes)
        columns: dict[str, Any] = {}
        for name, value in vars(first).items():
            parts = [getattr(chunk, name) for chunk in chunks]
            if isinstance(value, np.ndarray):
                is_complete = all(isinstance(part, np.ndarray) for part in parts)
                columns[name] = np.concatenate(parts) if is_complete else None
            elif isinstance(value, dict):
                columns[name] = {
                    goal: np.concatenate([part[goal] for part in parts]) for goal in value
                }
            elif nested_parts := [part for part in parts if isinstance(part, Observations)]:
                columns[name] = Observations.concatenate(nested_parts)
        return replace(first, **columns, diagnostics=notes)

    def iterate_mature_parts(self) -> Iterator[Observations]:
        """Yield these rows, and those of `no_offer` and of each one's `unit_outcomes`."""
        yield self
        for part in (self.no_offer, self.unit_outcomes):
            if part is not None and (len(part) or part.unit_outcomes):
                yield from part.iterate_mature_parts()

    def scale_conversions(self, factors: FloatArray) -> Self:
        """Return a copy with each row's conversions and their amounts multiplied by its factor."""
        return self.map_conversion_measures(lambda measure: measure * factors)

    def map_conversion_measures(self, transform: Callable[[FloatArray], FloatArray]) -> Self:
        """Return a copy with `transform` applied to the conversions and to their amounts."""
        names = ("conversions", "value", "valued_conversions")
        columns: dict[str, Any] = {
            name: transform(array) for name in names if (array := getattr(self, name)) is not None
        }
        return replace(self, **columns)

    def select_observations(self) -> Observations:
        """Return the rows on which offers can be compared as assigned."""
        if self.is_observation is None:
            return self
        rows = replace(self.filter_rows(self.is_observation), unit_outcomes=None)
        return Observations.concatenate([rows, self.unit_outcomes]) if self.unit_outcomes else rows

    def select_goal(self, goal: str) -> Self:
        """Return the rows with the outcomes of the secondary `goal` in place of the primary's."""
        return replace(
            self,
            conversions=self.secondary[goal],
            value=self.secondary_values.get(goal),
            valued_conversions=None,
            delay=None,
            repeat_conversion_pairs=None,
        )

    def count_impressions(self) -> FloatArray:
        """Return each row's number of impressions. A row that was not shown has none."""
        if self.impressions is not None:
            return self.impressions
        return self.units if self.shown is None else self.units * self.shown

    def compute_spend(self, experiment: Experiment) -> FloatArray:
        """Return each row's `spend` or, where it has none, the spec's cost of its impressions."""
        return compute_spend(experiment, self.offer, self.count_impressions(), self.spend)

    def counts(self, experiment: Experiment) -> Counts:
        """Sum the rows that have equal keys. The result does not depend on the row order.

        It omits the nested observations, so each mature trial with an offer counts once.
        """
        randomized = np.zeros(len(self), bool) if self.randomized is None else self.randomized
        shown = np.ones(len(self), bool) if self.shown is None else self.shown
        restricted = np.zeros(len(self), bool) if self.restricted is None else self.restricted
        probability = np.full(len(self), np.nan) if self.probability is None else self.probability
        is_costed = np.zeros(len(self), bool) if self.spend is None else ~np.isnan(self.spend)
        impressions, spend = self.count_impressions(), self.compute_spend(experiment)
        is_costed &= shown | (impressions > 0)
        # As in the live ledger, `value` holds only the values that conversions reported.
        value = np.zeros(len(self)) if self.value is None else self.value
        valued_conversions = self.valued_conversions
        if valued_conversions is None:
            valued_conversions = self.conversions * (value != 0)

        rows, starts = self.group_rows(
            np.flatnonzero((self.units > 0) | (spend > 0)),
            amount_keys=compute_amount_keys(value, valued_conversions),
        )
        first_rows = rows[starts]

        def sum_by_group(measure: FloatArray) -> FloatArray:
            return np.add.reduceat(measure[rows], starts)

        value_per_conversion = np.divide(
            value, valued_conversions, np.zeros(len(self)), where=valued_conversions > 0
        )
        # The total of several conversions does not determine their sum of squares.
        value_per_conversion[(valued_conversions > 1) & (value != 0)] = np.nan
        pairs = self.repeat_conversion_pairs
        spend_per_unit = np.divide(spend, self.units, np.zeros(len(self)), where=self.units > 0)
        return Counts(
            covariates=self.covariates[first_rows],
            offer=self.offer[first_rows],
            batch=self.batch[first_rows],
            randomized=randomized[first_rows],
            shown=shown[first_rows],
            restricted=restricted[first_rows],
            probability=probability[first_rows],
            **{name: array[first_rows] for name, array in self._get_trial_keys().items()},
            units=sum_by_group(self.units),
            unique_users=sum_by_group(self.units) / self.view_frequency,
            conversions=sum_by_group(self.conversions),
            impressions=sum_by_group(impressions),
            spend=sum_by_group(spend),
            spend_squared=sum_by_group(spend * spend_per_unit),
            converted_spend=sum_by_group(self.conversions * spend_per_unit),
            costed_impressions=sum_by_group(impressions * is_costed),
            observed_cost=sum_by_group(spend * is_costed),
            value=sum_by_group(value),
            value_squared=sum_by_group(value * value_per_conversion),
            valued_conversions=sum_by_group(valued_conversions),
            repeat_conversion_pairs=np.zeros(len(starts)) if pairs is None else sum_by_group(pairs),
        )

    def group_rows(
        self, rows: IntArray, *, by_covariates: bool = True, amount_keys: FloatArray | None = None
    ) -> tuple[IntArray, IntArray]:
        """Sort row indices so that rows with equal keys are adjacent.

        Args:
            rows: The indices of the rows to group.
            by_covariates: Whether covariates are part of the key. If False, they only break ties.
            amount_keys: A further key, from `compute_amount_keys`.

        Returns:
            The sorted `rows`, in increasing order of `units` within each group, and the offset at
            which each group starts.
        """
        key_columns = [self.batch, self.offer, self.randomized, self.probability]
        key_columns += [self.shown, self.restricted]
        # The hash orders the groups, so a constant column is omitted to keep seeded results.
        optional_keys = [*self._get_trial_keys().values(), amount_keys]
        key_columns += [key for key in optional_keys if key is not None and (key != key[:1]).any()]
        # Measures are sorted too, because a floating-point sum depends on the order of its terms.
        tiebreak_columns = [self.units, self.conversions, self.spend, self.value]
        if by_covariates:
            key_columns.extend(self.covariates.T)
        else:
            tiebreak_columns.extend(self.covariates.T)
        keys = pl.DataFrame([column for column in key_columns if column is not None], orient="col")
        sort_columns = [keys.hash_rows()[rows]]
        sort_columns += [
            pl.Series(column[rows]) for column in tiebreak_columns if column is not None
        ]
        frame = pl.DataFrame({str(index): column for index, column in enumerate(sort_columns)})
        frame = frame.with_columns(row=rows).sort(frame.columns)
        hashes = frame.to_series()
        is_group_start = hashes.ne_missing(hashes.shift())
        return frame["row"].to_numpy(), np.flatnonzero(is_group_start.to_numpy())

    def _get_trial_keys(self) -> dict[str, Any]:
        names = ("is_trial", "is_observation", "is_repeat", "cluster", "age", "delay")
        return {name: array for name in names if (array := getattr(self, name)) is not None}
