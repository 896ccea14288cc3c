"""Conversion of the ledger's grouped trials to `Counts`, and negative downsampling."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from math import inf, prod

import msgspec
import numpy as np
import polars as pl

from leafwise.core.arrays import FloatArray
from leafwise.data.counts import Counts
from leafwise.data.covariate_encoding import encode_covariates
from leafwise.data.window_fractions import AGE_BIN_CENTERS
from leafwise.experiment import Experiment
from leafwise.models import get_model
from leafwise.reporting.totals import ExperimentTotals, UnrecognizedValues
from leafwise.tabular.frames import get_unnamed_columns
from leafwise_services.contracts.import_records import ADDED_MEASURES, COLUMN_BY_MEASURE

# With millions of distinct contexts, non-converting units take nearly all of a refit's time and
# memory. Keeping one in k of them retains 1 / (1 + p (k − 1)) of the information on a rate p.
MIN_SAMPLE_SIZE = 1_000_000
PILOT_SAMPLING_INTERVAL = 64  # the pilot sample, which determines k, holds one unit in 64
_MAX_ADDED_VARIANCE = 0.15
_EXAMPLE_COUNT = 5
_CHUNK_ROWS = 20_000


def can_downsample(experiment: Experiment, row_count: int) -> bool:
    """Return whether a refit could gain from it. `row_count` is an upper bound on the units."""
    contexts = prod(len(covariate.levels) or inf for covariate in experiment.covariates)
    is_wide = contexts * len(experiment.offers) > MIN_SAMPLE_SIZE
    return (
        get_model(experiment).supports_downsampling and is_wide and row_count >= 2 * MIN_SAMPLE_SIZE
    )


def choose_downsampling_factor(pilot_sample: FloatArray) -> int:
    """Return k, given the rows of `queries.PILOT_SAMPLE`."""
    units, conversions, singletons, doubletons = pilot_sample.T
    unseen_groups = singletons.sum() ** 2 / (2 * doubletons.sum() + 2)  # Chao's estimate
    if unseen_groups <= MIN_SAMPLE_SIZE:
        return 1
    # Each offer's rate is shrunk toward the overall rate.
    units_per_conversion = (units.sum() + 1) / (conversions.sum() + 1)
    highest_rate = np.max((conversions + 1) / (units + units_per_conversion))
    max_factor = 1 + _MAX_ADDED_VARIANCE / highest_rate
    return max(int(min(max_factor, units.sum() * PILOT_SAMPLING_INTERVAL / MIN_SAMPLE_SIZE)), 1)


class TrialAggregates:
    def __init__(
        self, experiment: Experiment, groups: pl.DataFrame, downsampling_factor: int = 1
    ) -> None:
        """Encode the covariates, and discard the contexts' JSON, which is too large to keep.

        Args:
            experiment: The spec that defines the offers and the covariates.
            groups: The rows of `group_queries.select_groups`. Those of a fit that learns from
                open windows also have the keys of `Visibility.build_keys`.
            downsampling_factor: One in this many non-converting units is marked `kept`.
        """
        self.experiment = experiment
        self.downsampling_factor = downsampling_factor
        self.covariates = _encode_contexts(experiment, groups["context"])
        self.groups = groups.drop("context")
        self._has_ages = "age_bin" in groups.columns

    def to_counts(self) -> Counts:
        """Return the counts that downsampling kept: the mature groups, and those with an age."""
        names, is_kept = self.experiment.offer_names, self._is_usable & self.groups["kept"]
        rows = self.groups.drop("unknown").filter(is_kept)
        offer = rows["offer"].cast(pl.Enum(names)).to_physical().cast(pl.Int64)
        cluster = rows["cluster"].cast(pl.Int64)
        return Counts(
            covariates=self.covariates if is_kept.all() else self.covariates[is_kept.to_numpy()],
            offer=offer.fill_null(self.experiment.no_offer_index).to_numpy(),
            batch=rows["batch"].cast(pl.Int64).to_numpy(),
            fold=None if rows["fold"].has_nulls() else rows["fold"].cast(pl.Int64).to_numpy(),
            randomized=rows["randomized"].to_numpy(),
            restricted=rows["restricted"].to_numpy(),
            shown=rows["shown"].to_numpy(),
            is_trial=rows["is_trial"].to_numpy(),
            is_observation=rows["is_observation"].to_numpy(),
            is_repeat=rows["is_repeat"].to_numpy(),
            cluster=cluster.fill_null(-1).to_numpy() if cluster.is_not_null().any() else None,
            age=get_bin_centers(rows["age_bin"], 1.0) if self._has_ages else None,
            delay=get_bin_centers(rows["delay_bin"], np.nan) if self._has_ages else None,
            **_to_shared_arrays(rows.select("probability", *ADDED_MEASURES, **COLUMN_BY_MEASURE)),
        )

    def count_exposed_units(self) -> tuple[int, int]:
        """Return the numbers of trials and of conversions that a fit uses, before downsampling.

        A pending trial counts as its age, so the result also changes as trials grow older.
        """
        experiment, groups = self.experiment, self.groups
        is_trial, is_no_offer = self._is_usable & groups["is_trial"], groups["offer"].is_null()
        is_exposed = is_trial & (groups["shown"] | (is_no_offer & experiment.has_no_offer_arm))
        conversion_count = groups["conversions"].filter(is_exposed).sum()
        units = groups["units"].filter(is_exposed).to_numpy()
        if self._has_ages:
            ages = get_bin_centers(groups["age_bin"].filter(is_exposed), 1.0)
            # Without any conversion, `fit_model` leaves out the pending trials.
            units = units * (ages if conversion_count else ages == 1)
        if experiment.measure_no_offer is None and experiment.can_measure_no_offer:
            # Such a conversion makes no offer an arm.
            conversion_count = (
                groups["conversions"].filter(is_exposed | is_trial & is_no_offer).sum()
            )
        return int(units.sum()), int(conversion_count)

    def count_pending_before(self, batch: int) -> int:
        """Count the pending trials before `batch` for which the last fit waits."""
        is_sticky = pl.col("offer").is_not_null() | pl.col("randomized")
        pending = self.groups.filter(
            "is_trial", is_sticky, ~pl.col("mature"), pl.col("batch") < batch
        )
        return int(pending["units"].sum())

    def compute_totals(
        self,
        *,
        pending_count: int,
        no_offer_count: int,
        conflicting_assignment_count: int,
        impression_count: int,
        spend: float,
    ) -> ExperimentTotals:
        """Return the totals. `impression_count` and `spend` are those outside any trial."""
        trials = self.groups["units", "impressions", "spend"].filter(self._is_offered_trial)
        return ExperimentTotals(
            unit_count=int(self._unit_counts.sum()),
            trial_count=int(trials["units"].sum()),
            pending_count=pending_count,
            no_offer_count=no_offer_count,
            conflicting_assignment_count=conflicting_assignment_count,
            impression_count=impression_count + int(trials["impressions"].sum()),
            spend=round(spend + float(trials["spend"].sum()), 9),
            unrecognized_values=self._count_unrecognized_values(),
        )

    @cached_property
    def _unit_counts(self) -> pl.Series:
        """Each group's number of first trials with an offer, of which a unit has at most one."""
        return self.groups["units"] * (self._is_offered_trial & ~self.groups["is_repeat"])

    @cached_property
    def _is_offered_trial(self) -> pl.Series:
        return self.groups["is_trial"] & self.groups["offer"].is_not_null()

    @cached_property
    def _is_usable(self) -> pl.Series:
        # Until the first decision is logged, an edit can remove the offer of one in flight.
        is_known = self.groups["offer"].is_in(self.experiment.offer_names).fill_null(True)
        if self._has_ages:
            return (self.groups["mature"] | self.groups["age_bin"].is_not_null()) & is_known
        return self.groups["mature"] & is_known

    def _count_unrecognized_values(self) -> list[UnrecognizedValues]:
        unknown = {covariate.name: Counter[str]() for covariate in self.experiment.covariates}
        groups = pl.DataFrame([self.groups["unknown"], self._unit_counts])
        totals = groups.drop_nulls("unknown").group_by("unknown").agg(pl.col("units").sum())
        for text, units in totals.sort("unknown").iter_rows():
            for name, value in msgspec.json.decode(text).items():
                unknown.get(name, Counter())[value] += units
        sizes = self._unit_counts.to_numpy()
        missing_counts = [int(sizes[np.isnan(column)].sum()) for column in self.covariates.T]
        return [
            UnrecognizedValues(
                covariate=name,
                missing=units - values.total(),
                unknown=values.total(),
                examples=[value for value, _ in (+values).most_common(_EXAMPLE_COUNT)],
            )
            for (name, values), units in zip(unknown.items(), missing_counts, strict=True)
            if units
        ]


def get_bin_centers(bins: pl.Series, default: float) -> FloatArray:
    """Return the center of each of the age `bins`, and `default` for a null."""
    return np.asarray(np.append(AGE_BIN_CENTERS, default)[bins.fill_null(-1).to_numpy()])


def _encode_contexts(experiment: Experiment, contexts: pl.Series) -> FloatArray:
    """Return the covariate matrix. Parse in chunks, since parsed JSON takes 20 times the memory."""
    matrix = np.empty((len(contexts), len(experiment.covariates)), order="F")

    def encode_chunk(start: int) -> None:
        chunk = contexts.slice(start, _CHUNK_ROWS)
        columns = parse_context_columns(experiment, chunk)
        matrix[start : start + _CHUNK_ROWS] = encode_covariates(
            experiment.covariates, columns, len(chunk)
        )

    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        list(pool.map(encode_chunk, range(0, len(contexts), _CHUNK_ROWS)))
    return matrix


def _to_shared_arrays(measures: pl.DataFrame) -> dict[str, FloatArray]:
    """Return each column as an array. Equal columns, which are common, share one array."""
    arrays: dict[str, FloatArray] = {}
    for column in measures:
        array = column.cast(pl.Float64).to_numpy()
        arrays[column.name] = next((a for a in arrays.values() if np.array_equal(a, array)), array)
    return arrays


def parse_context_columns(experiment: Experiment, contexts: pl.Series) -> list[pl.Series]:
    """Parse the logged JSON in `contexts` into one unnamed series for each covariate."""
    dtypes = {c.name: pl.Float64 if c.is_number else pl.String for c in experiment.covariates}
    if not dtypes or contexts.is_empty():
        return [pl.Series(dtype=dtype) for dtype in dtypes.values()]
    return get_unnamed_columns(contexts.str.json_decode(pl.Struct(dtypes)).struct.unnest())
