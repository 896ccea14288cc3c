"""`Counts`, the sufficient statistics that models and hypothesis tests take as input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray, IntArray

ADDITIVE_FIELDS = (
    "units",
    "unique_users",
    "conversions",
    "impressions",
    "spend",
    "spend_squared",
    "converted_spend",
    "costed_impressions",
    "observed_cost",
    "value",
    "value_squared",
    "valued_conversions",
    "repeat_conversion_pairs",
)

CLUSTER_COUNT = 256
"""The number of random groups of units between which a clustered variance is estimated."""

# The key fields that may be None, and the value that None stands for.
_OPTIONAL_KEY_DEFAULTS = {"cluster": -1, "age": 1.0, "delay": np.nan}

_OMITTED: Any = object()  # `Counts.__post_init__` replaces it with an array of the row count


@dataclass(frozen=True, kw_only=True)
class Counts:
    """A row per group of trials that agree on every key field (those above `units`).

    Models and totals use trials, and tests use observations: each unit's outcome within one window
    of its first assignment. A unit with one visit is both, in one row. A unit with several has
    separate rows, so call `select_trials` or `select_observations` before summing.

    Trials also share a row only if their amounts have the same `compute_amount_keys`, so that a
    cap can be applied to the sums. Only the input of a fit has pending trials, with an `age`.

    Rows are additive: the concatenated counts of two disjoint sets of units are those of the union.

    By default, units have one visit, are in batch 0, shown once to one user each, not randomized,
    unrestricted and without a logged probability; every other measure is 0.
    """

    covariates: FloatArray  # (rows, covariates): a level's index, a number, or NaN if missing
    offer: IntArray  # index in the spec, or `Experiment.no_offer_index`, which no model accepts
    batch: IntArray = _OMITTED
    randomized: BoolArray = _OMITTED
    shown: BoolArray = _OMITTED
    restricted: BoolArray = _OMITTED  # the request excluded some offer
    probability: FloatArray = _OMITTED  # NaN where none was logged
    is_trial: BoolArray = _OMITTED
    is_repeat: BoolArray = _OMITTED  # a trial that is not its unit's first
    is_observation: BoolArray = _OMITTED
    cluster: IntArray | None = None  # the unit's hash, where a unit can have many observations
    fold: IntArray | None = None  # None if units have no ids, so that the model assigns the folds
    # These two are fractions of `window` since the trial began, from `round_window_fractions`.
    age: FloatArray | None = None  # for how long conversions have been visible; 1 if mature
    delay: FloatArray | None = None  # until the first one was visible; NaN if none, or unknown
    value_cap: FloatArray | None = None  # None until `cap_amounts` has been applied

    units: FloatArray  # the number of trials or observations
    unique_users: FloatArray = _OMITTED  # less than `units` where those are an export's impressions
    conversions: FloatArray  # units that converted
    impressions: FloatArray = _OMITTED
    spend: FloatArray = _OMITTED
    spend_squared: FloatArray = _OMITTED  # the sum over units, for the variance of profit
    converted_spend: FloatArray = _OMITTED  # the spend on units that converted
    costed_impressions: FloatArray = _OMITTED  # impressions with an observed cost
    observed_cost: FloatArray = _OMITTED  # the total cost of `costed_impressions`
    value: FloatArray = _OMITTED  # the sum over units of their conversions' value
    value_squared: FloatArray = _OMITTED  # NaN where a file gives only totals
    valued_conversions: FloatArray = _OMITTED  # those with an amount; by default, all if `value`
    # The sum over converted trials of the earlier converted trials of the same unit and offer.
    repeat_conversion_pairs: FloatArray = _OMITTED

    def __post_init__(self) -> None:
        for name in [name for name, array in vars(self).items() if array is _OMITTED]:
            object.__setattr__(self, name, self._create_default(name))

    def _create_default(self, field_name: str) -> FloatArray | IntArray | BoolArray:
        row_count = len(self.units)
        match field_name:
            case "batch":
                return np.zeros(row_count, np.int64)
            case "randomized" | "restricted" | "is_repeat":
                return np.zeros(row_count, bool)
            case "shown" | "is_trial":
                return np.ones(row_count, bool)
            case "is_observation":
                return ~self.is_repeat
            case "probability":
                return np.full(row_count, np.nan)
            case "unique_users":
                return self.units
            case "valued_conversions":
                return np.where(self.value != 0, self.conversions, 0.0)
            case "impressions":
                return self.units * self.shown
            case _:
                return np.zeros(row_count)

    def filter_rows(self, selection: BoolArray | IntArray | slice) -> Self:
        """Return the rows that a mask, an index array or a slice selects.

        Fields that share an array also share one in the result. A slice copies no data.
        """
        if not isinstance(selection, slice) and selection.dtype == bool:
            selection = slice(None) if selection.all() else np.flatnonzero(selection)
        fields = {name: array for name, array in vars(self).items() if array is not None}
        selected_by_id: dict[int, Any] = {}
        for array in fields.values():
            if id(array) in selected_by_id:
                continue
            if isinstance(selection, slice):
                selected_by_id[id(array)] = array[selection]
            else:  # transposing keeps the covariate matrix column-major
                selected_by_id[id(array)] = array.T.take(selection, axis=-1).T
        return replace(self, **{name: selected_by_id[id(array)] for name, array in fields.items()})

    def select_trials(self) -> Self:
        """Return the trials, in which each cost and each attributed conversion counts once."""
        return self.filter_rows(self.is_trial)

    @property
    def has_pending(self) -> bool:
        return self.age is not None and bool((self.age < 1).any())

    @property
    def has_known_delays(self) -> bool:
        """Whether any shown trial has a conversion with a known delay."""
        if self.delay is None:
            return False
        return bool((self.shown & (self.conversions > 0) & ~np.isnan(self.delay)).any())

    def select_mature(self) -> Self:
        """Return the rows whose window has closed."""
        return self if self.age is None else self.filter_rows(self.age >= 1)

    def select_observations(self) -> Self:
        """Return the rows on which offers can be compared as assigned."""
        return self.filter_rows(self.is_observation)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all `parts`.

        `fold` and `value_cap` are None unless each non-empty part has them.
        Where only some parts have a `cluster`, the other parts' rows get -1: they are independent.
        """
        non_empty_parts = [part for part in parts if len(part.units)]
        if not non_empty_parts:
            return parts[0]
        if len(non_empty_parts) == 1:
            return non_empty_parts[0]
        columns = {
            name: [getattr(part, name) for part in non_empty_parts]
            for name in vars(non_empty_parts[0])
        }
        for name, arrays in list(columns.items()):
            is_omitted = [array is None for array in arrays]
            if all(is_omitted) or (any(is_omitted) and name not in _OPTIONAL_KEY_DEFAULTS):
                del columns[name]
            elif any(is_omitted):
                columns[name] = [
                    np.full(len(part.units), _OPTIONAL_KEY_DEFAULTS[name])
                    if array is None
                    else array
                    for part, array in zip(non_empty_parts, arrays, strict=True)
                ]
        return cls(**{name: np.concatenate(arrays) for name, arrays in columns.items()})

    def merge_duplicate_rows(self) -> Self:
        """Sum the rows that agree on every key field other than `fold`."""
        import polars as pl

        key_columns = [*self.covariates.T, self.offer, self.batch, self.randomized, self.shown]
        key_columns += [self.restricted, self.probability]
        # `hash_rows` orders the result, so a constant column is omitted to keep seeded results.
        optional_columns = (
            *(self.is_trial, self.is_observation, self.is_repeat, self.cluster),
            *(self.age, self.delay, self.value_cap),
            compute_amount_keys(self.value, self.valued_conversions),
        )
        key_columns += [
            column
            for column in optional_columns
            if column is not None and (column != column[:1]).any()
        ]
        hashes = pl.DataFrame(key_columns, orient="col").hash_rows().to_numpy()
        _, first_rows, group_indices = np.unique(hashes, return_index=True, return_inverse=True)
        sums = {
            name: np.bincount(group_indices, getattr(self, name), len(first_rows))
            for name in ADDITIVE_FIELDS
        }
        return replace(self.filter_rows(first_rows), **sums)

    def deflate_repeat_views(self) -> Self:
        """Scale each row from `units` down to `unique_users`, for hypothesis tests.

        This assumes the worst case: that a user's repeat views are perfectly correlated.
        """
        if np.array_equal(self.unique_users, self.units):
            return self
        unique_fraction = np.divide(
            self.unique_users, self.units, np.ones(len(self.units)), where=self.units > 0
        )
        scaled = {name: getattr(self, name) * unique_fraction for name in ADDITIVE_FIELDS}
        scaled["unique_users"] = scaled["units"]
        return replace(self, **scaled)

    def group_by_batch(self) -> Iterator[tuple[int, Self]]:
        """Iterate over each batch index and its rows, in increasing batch order."""
        is_sorted = np.all(self.batch[:-1] <= self.batch[1:])
        ordered = self if is_sorted else self.filter_rows(np.argsort(self.batch, kind="stable"))
        batches, starts = np.unique(ordered.batch, return_index=True)
        slices = map(slice, starts, [*starts[1:], None], strict=False)
        return zip(batches.tolist(), map(ordered.filter_rows, slices), strict=True)

    def sum_by_offer(self, measure: FloatArray, offer_count: int) -> FloatArray:
        """Sum `measure`, which has a value per row, into at least `offer_count` totals."""
        return np.bincount(self.offer, measure, offer_count).astype(np.float64)


def compute_amount_keys(value: FloatArray, valued_conversions: FloatArray) -> FloatArray:
    """Return each row's mean amount, rounded away from 0 to two significant digits; 0 if none.

    The ledger has the same rule in SQL.

    >>> compute_amount_keys(np.array([0.0, 1200.0, 1201.0, -70.2]), np.ones(4)).tolist()
    [0.0, 1200.0, 1300.0, -71.0]
    """
    keys = np.zeros(len(value))
    rows = np.flatnonzero((value != 0) & (valued_conversions > 0))
    amounts = value[rows] / valued_conversions[rows]
    steps = 10 ** np.maximum(np.floor(np.log10(np.abs(amounts))) - 1, -9)
    keys[rows] = np.copysign(np.ceil(np.abs(amounts) / steps) * steps, amounts)
    return keys


def compute_population_weights(
    units: FloatArray, randomized: BoolArray, pseudo_count: float = 1.0
) -> FloatArray:
    """Return each row's weight in an estimate of the population's covariate distribution.

    Args:
        units: The number of units in each row.
        randomized: Which rows are in the uniform exploration sample. Only that sample is
            representative, so only its units have a weight of 1 each.
        pseudo_count: An additional total weight that is divided equally among all units.
    """
    weights: FloatArray = units * (randomized + pseudo_count / units.sum())
    return weights
