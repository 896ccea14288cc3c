"""Streaming aggregation of a file into `Counts`, one chunk at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from leafwise.core.arrays import BoolArray, FloatArray
from leafwise.data.counts import Counts
from leafwise.data.observations import Observations
from leafwise.experiment import Experiment
from leafwise.files.observation_reader import (
    TableReader,
    create_file_reader,
    create_frame_reader,
    index_observation_chunks,
    parse_observation_chunks,
)
from leafwise.files.repeat_trials import RepeatMarker, needs_marking
from leafwise.files.trial_times import AsOf, Cutoff
from leafwise.files.unit_index import UnitHashes, UnitIndex
from leafwise.tabular.dates import DateRange
from leafwise.tabular.diagnostics import DiagnosticNote, NoteCode, merge_notes
from leafwise.tabular.formats import ProgressCallback
from leafwise.tabular.frames import Frame
from leafwise.tabular.table import prefix_errors_with_path

MAX_GROUPS = 1_000_000
_BIN_COUNTS = (256, 64, 16)  # tried in order, until at most MAX_GROUPS / 2 groups remain


@dataclass(frozen=True)
class FileAggregate:
    """The counts of one file, with the metadata that orders and deduplicates a series of files."""

    name: str
    counts: Counts  # mature trials and observations, including those with no offer
    trials: Counts  # the trials of `counts`, without clusters
    timed_trials: Counts | None  # all trials, with `age` and `delay`; None if the rows are final
    unmarked_counts: Counts  # `all_counts` of the first pass, from which fingerprints are computed
    secondary: dict[str, Counts]  # by secondary goal
    notes: tuple[DiagnosticNote, ...]
    has_batches: bool
    has_randomized_column: bool
    is_planned: bool  # True if the ad set names come from a plan
    dates: DateRange | None
    units: UnitIndex
    read_tables: TableReader
    cutoff: Cutoff
    batch_offset: int = 0  # the batch of a file that has no batch numbers

    @classmethod
    def from_file(
        cls,
        experiment: Experiment,
        path: Path,
        progress: ProgressCallback = float,
        as_of: AsOf = None,
    ) -> Self:
        """Aggregate `path` without loading all of its rows into memory. Raises `BadInput`."""
        file = cls.scan_file(experiment, path, progress, Cutoff.from_argument(as_of))
        return mark_repeat_trials(experiment, [file], file.units.repeated_hashes)[0]

    @classmethod
    def from_frame(cls, experiment: Experiment, frame: Frame, as_of: AsOf = None) -> Self:
        """Aggregate a polars or pandas frame. Raises `BadInput`."""
        read_tables = create_frame_reader(experiment, frame)
        file = cls._scan_tables(experiment, "the frame", read_tables, Cutoff.from_argument(as_of))
        return mark_repeat_trials(experiment, [file], file.units.repeated_hashes)[0]

    @classmethod
    def scan_file(
        cls, experiment: Experiment, path: Path, progress: ProgressCallback, cutoff: Cutoff
    ) -> Self:
        """Run the first pass of `from_file`. The result needs `mark_repeat_trials`."""
        with prefix_errors_with_path(path):
            read_tables = create_file_reader(experiment, path, progress)
            return cls._scan_tables(experiment, str(path), read_tables, cutoff)

    @classmethod
    def _scan_tables(
        cls, experiment: Experiment, name: str, read_tables: TableReader, cutoff: Cutoff
    ) -> Self:
        units = UnitIndex()
        chunks = index_observation_chunks(experiment, read_tables(), units, cutoff)
        return cls.from_chunks(experiment, name, chunks, units, read_tables, cutoff)

    @classmethod
    def from_chunks(
        cls,
        experiment: Experiment,
        name: str,
        chunks: Iterable[Observations],
        units: UnitIndex,
        read_tables: TableReader,
        cutoff: Cutoff,
    ) -> Self:
        """Sum `chunks`. The other arguments become the fields of the same names."""
        accumulator = _CountAccumulator(experiment)
        # Clusters multiply the groups, which can force numeric covariates into coarser bins.
        unclustered = _CountAccumulator(experiment)
        timed = _CountAccumulator(experiment)
        notes: list[DiagnosticNote] = []
        dates: DateRange | None = None
        has_batches = has_randomized_column = is_planned = False
        for chunk in chunks:
            if chunk.age is not None:
                parts = (chunk, *filter(None, [chunk.no_offer, chunk.pending]))
                trials = [replace(part, cluster=None).counts(experiment) for part in parts]
                timed.add_counts(experiment.goal, Counts.concatenate(trials))
            for part in chunk.iterate_mature_parts():
                rows = replace(part, age=None, delay=None)
                accumulator.add_counts(experiment.goal, rows.counts(experiment))
                if rows.cluster is not None:
                    unclustered_counts = replace(rows, cluster=None).counts(experiment)
                    unclustered.add_counts(experiment.goal, unclustered_counts)
                for goal in rows.secondary:
                    accumulator.add_counts(goal, rows.select_goal(goal).counts(experiment))
            notes += chunk.diagnostics
            has_batches |= chunk.has_batches
            is_planned |= chunk.is_planned
            has_randomized_column |= chunk.randomized is not None
            if chunk.dates:
                dates = dates + chunk.dates if dates else chunk.dates
        counts_by_goal = accumulator.merge_chunks()
        counts = counts_by_goal.pop(experiment.goal)
        timed_trials = timed.merge_chunks().get(experiment.goal)
        return cls(
            name=name,
            counts=counts,
            trials=unclustered.merge_chunks().get(experiment.goal, counts).select_trials(),
            timed_trials=timed_trials,
            unmarked_counts=_append_pending(counts, timed_trials),
            secondary=counts_by_goal,
            notes=merge_notes([*notes, *accumulator.create_notes(), *timed.create_notes()]),
            has_batches=has_batches,
            has_randomized_column=has_randomized_column,
            is_planned=is_planned,
            dates=dates,
            units=units,
            read_tables=read_tables,
            cutoff=cutoff,
        )

    @property
    def all_counts(self) -> Counts:
        """`counts` and the pending trials."""
        return _append_pending(self.counts, self.timed_trials)

    @property
    def all_trials(self) -> Counts:
        """`trials` and the pending trials."""
        return _append_pending(self.trials, self.timed_trials)

    @property
    def unit_set_signature(self) -> str:
        return self.units.compute_unit_set_signature()

    def assign_batch(self, batch: int) -> Self:
        """Return a copy in which all rows are in `batch`, unless the file has batch numbers."""
        if self.has_batches:
            return self
        file = self._map_counts(
            lambda counts: replace(counts, batch=np.full(len(counts.units), batch))
        )
        return replace(file, batch_offset=batch)

    def infer_randomized_column(self, is_declared_randomized: bool) -> Self:
        """Return a copy with `randomized` filled in, if the file has no such column.

        A batch is randomized if each offer has one probability, below 1, and these sum to 1.
        `is_declared_randomized` waives the sum, and decides alone if there are no probabilities.
        A repeat trial is never randomized, unless it is an observation.
        """
        if self.has_randomized_column:
            return self
        counts = self.all_counts
        if np.isnan(counts.probability).all():
            return self._set_randomized(lambda _: np.bool(is_declared_randomized))

        counts = counts.select_observations()
        frame = pl.DataFrame(
            {"batch": counts.batch, "offer": counts.offer, "probability": counts.probability}
        )
        probability = pl.col("probability")
        is_constant = (probability.n_unique().over("batch", "offer") == 1) & (probability < 1)
        total = (probability / pl.len().over("batch", "offer")).sum().over("batch")
        is_complete = total.is_between(0.99, 1.01) | pl.lit(is_declared_randomized)
        randomized_rows = frame.filter(is_constant.all().over("batch") & is_complete)
        randomized_batches = randomized_rows["batch"].unique().to_numpy()

        file = self._set_randomized(lambda rows: np.isin(rows.batch, randomized_batches))
        counts = file.all_counts.select_observations()
        note = DiagnosticNote(
            NoteCode.RANDOMIZED_INFERRED,
            "Took as randomized only the batches in which everyone had the same probabilities: "
            f"{counts.units @ counts.randomized:,.0f} of {counts.units.sum():,.0f} units.",
        )
        return replace(file, notes=(*self.notes, note))

    def _set_randomized(self, get_mask: Callable[[Counts], BoolArray | np.bool]) -> Self:
        def set_column(counts: Counts) -> Counts:
            is_eligible = counts.is_observation | ~counts.is_repeat
            return replace(counts, randomized=get_mask(counts) & is_eligible)

        return self._map_counts(set_column)

    def _map_counts(self, transform: Callable[[Counts], Counts]) -> Self:
        return replace(
            self,
            counts=transform(self.counts),
            trials=transform(self.trials),
            timed_trials=self.timed_trials and transform(self.timed_trials),
            secondary={goal: transform(counts) for goal, counts in self.secondary.items()},
        )


def mark_repeat_trials[File: FileAggregate](
    experiment: Experiment, files: Sequence[File], repeated_hashes: UnitHashes
) -> list[File]:
    """Return `files`, aggregated again with their repeat trials marked if any need that.

    Args:
        experiment: The spec.
        files: The results of the first pass, in order and after `assign_batch`.
        repeated_hashes: The sorted hashes of the ids that have several rows in `files`.
    """
    if not any(needs_marking(experiment, file.units, repeated_hashes) for file in files):
        return list(files)
    indexes = [(file.units, file.batch_offset) for file in files]
    marker = RepeatMarker(experiment, repeated_hashes, indexes)

    def mark_file(file: File) -> File:
        if not needs_marking(experiment, file.units, repeated_hashes):
            return file
        mark_rows = partial(marker.mark_rows, batch_offset=file.batch_offset)
        with prefix_errors_with_path(file.name):
            chunks = parse_observation_chunks(
                experiment, file.read_tables(), mark_rows, file.cutoff
            )
            marked = file.from_chunks(
                experiment, file.name, chunks, file.units, file.read_tables, file.cutoff
            )
        marked = marked.assign_batch(file.batch_offset)
        return replace(marked, unmarked_counts=file.unmarked_counts)

    return list(map(mark_file, files))


def _append_pending(counts: Counts, timed_trials: Counts | None) -> Counts:
    if timed_trials is None or timed_trials.age is None:
        return counts
    return Counts.concatenate([counts, timed_trials.filter_rows(timed_trials.age < 1)])


class _CountAccumulator:
    """Running counts by goal. Numeric covariates are binned if there are too many groups."""

    def __init__(self, experiment: Experiment) -> None:
        self._numeric_names_by_index = {
            index: covariate.name
            for index, covariate in enumerate(experiment.covariates)
            if covariate.is_number
        }
        self._chunks_by_goal: dict[str, list[Counts]] = {}
        self._bin_edges_by_index: dict[int, FloatArray] = {}
        self._remaining_bin_counts = list(_BIN_COUNTS) if self._numeric_names_by_index else []
        self._merge_threshold = MAX_GROUPS

    def add_counts(self, goal: str, counts: Counts) -> None:
        if self._bin_edges_by_index:
            counts = self._bin_and_merge_rows(counts)
        chunks = self._chunks_by_goal.setdefault(goal, [])
        chunks.append(counts)
        if len(chunks) > 1 and sum(len(chunk.units) for chunk in chunks) > self._merge_threshold:
            chunks[:] = [Counts.concatenate(chunks).merge_duplicate_rows()]
            while len(chunks[0].units) > MAX_GROUPS / 2 and self._remaining_bin_counts:
                self._update_bin_edges(chunks[0], self._remaining_bin_counts.pop(0))
                chunks[0] = self._bin_and_merge_rows(chunks[0])
            self._merge_threshold = max(self._merge_threshold, 2 * len(chunks[0].units))

    def merge_chunks(self) -> dict[str, Counts]:
        """Return the total counts of each goal."""
        counts_by_goal = {}
        for goal, chunks in self._chunks_by_goal.items():
            if len(chunks) == 1:
                counts_by_goal[goal] = chunks[0]
            else:
                counts_by_goal[goal] = self._bin_and_merge_rows(Counts.concatenate(chunks))
        return counts_by_goal

    def create_notes(self) -> list[DiagnosticNote]:
        return [
            DiagnosticNote(
                NoteCode.COVARIATE_ROUNDED,
                f"Rounded {self._numeric_names_by_index[index]!r} down to {len(edges)} values, "
                "to limit memory use.",
            )
            for index, edges in self._bin_edges_by_index.items()
        ]

    def _update_bin_edges(self, counts: Counts, bin_count: int) -> None:
        from leafwise.data.quantiles import compute_rounded_quantiles

        for index in self._numeric_names_by_index:
            values = counts.covariates[:, index]
            distinct_values = np.unique(values[~np.isnan(values)])
            if len(distinct_values) > bin_count:
                quantiles = compute_rounded_quantiles(values, counts.units, bin_count)
                self._bin_edges_by_index[index] = np.append(distinct_values[0], quantiles)

    def _bin_and_merge_rows(self, counts: Counts) -> Counts:
        """Round each binned covariate down to its bin's lower edge, and merge duplicate rows."""
        matrix = counts.covariates.copy()
        for index, edges in self._bin_edges_by_index.items():
            values = matrix[:, index]
            lower_edges = edges[np.maximum(edges.searchsorted(values, side="right") - 1, 0)]
            matrix[:, index] = np.where(np.isnan(values), np.nan, lower_edges)
        return replace(counts, covariates=matrix).merge_duplicate_rows()
