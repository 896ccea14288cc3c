"""Typed queries on one transaction of the ledger."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Any

import duckdb
import polars as pl

from leafwise.core.fields import normalize_name
from leafwise.experiment import Experiment
from leafwise.reporting.totals import EventGroup, ExperimentTotals
from leafwise_services.contracts.alias_sets import AliasSet
from leafwise_services.contracts.event_records import IMPORTS_TOPIC, Assignment
from leafwise_services.contracts.import_records import ImportSource
from leafwise_services.contracts.policy_records import PolicyVersion
from leafwise_services.contracts.ports import Partition
from leafwise_services.ledger import (
    accounting,
    aliases,
    outcome_queries,
    progress_queries,
    queries,
    sticky_assignments,
    trial_groups,
)
from leafwise_services.ledger.aggregates import TrialAggregates
from leafwise_services.ledger.batch_progress import (
    BatchCounts,
    BatchProgress,
    estimate_delay_curves,
)
from leafwise_services.ledger.trial_tables import TrialTables

_MAX_EXACT_STATUS_ROWS = 100_000


def read_offsets(db: duckdb.DuckDBPyConnection) -> dict[Partition, int]:
    rows = db.execute("SELECT topic, number, next FROM offsets ORDER BY ALL").fetchall()
    return {Partition(topic, number): end for topic, number, end in rows}


class LedgerSnapshot:
    def __init__(self, db: duckdb.DuckDBPyConnection) -> None:
        self._db = db
        self._tables: TrialTables | None = None
        self.offsets = read_offsets(db)
        self._has_imports = any(partition.topic == IMPORTS_TOPIC for partition in self.offsets)

    def query_trials(
        self, experiment: Experiment, as_of: float, goal: str | None = None
    ) -> TrialAggregates:
        """Return all trials and observations, with outcomes for `goal` or the primary goal."""
        goal = goal or experiment.goal
        imported = self._query_imports(experiment, goal)
        return trial_groups.query_report_groups(self._get_tables(experiment), as_of, goal, imported)

    def query_training_trials(
        self, experiment: Experiment, as_of: float, *, is_last_fit: bool = False
    ) -> TrialAggregates:
        """Return the trials of a fit. They have delays if it `learns_from_open_windows`.

        Their counts then include the pending trials too, unless `is_last_fit`.
        """
        imported = self._query_imports(experiment, experiment.goal)
        return trial_groups.query_training_groups(
            self._get_tables(experiment), as_of, imported, is_last_fit=is_last_fit
        )

    def query_trial_ages(self, experiment: Experiment, as_of: float) -> TrialAggregates:
        """Return the ages and delays that were known at `as_of`, without covariates."""
        imported = self._query_imports(experiment, experiment.goal)
        return trial_groups.query_age_groups(self._get_tables(experiment), as_of, imported)

    def list_imported_sources(self, experiment: str) -> list[tuple[ImportSource, int]]:
        """Return each completely imported batch, as its file and its number in that file."""
        rows = self._db.execute(queries.IMPORTED_SOURCES, {"experiment": experiment}).fetchall()
        return [(ImportSource.model_validate_json(source), piece) for source, piece in rows]

    def query_mature_units(
        self, experiment: Experiment, as_of: float, goal: str | None = None
    ) -> pl.DataFrame:
        """Return a row for each mature trial and observation."""
        tables = self._get_tables(experiment)
        tables.create_credits(experiment.normalized_goals)
        query = outcome_queries.select_mature_outcomes(has_repeats=tables.has_repeats)
        return tables.query_frame(query, as_of=as_of, goal=normalize_name(goal or experiment.goal))

    def get_next_maturity_time(self, experiment: Experiment, as_of: float) -> float:
        """Return a time before which no trial matures, or infinity if none is pending."""
        [maturity_time] = self._query_row(
            queries.NEXT_MATURITY,
            experiment=experiment.name,
            window=experiment.window_seconds,
            as_of=as_of,
        )
        return float(maturity_time or inf)

    def compute_totals(self, trials: TrialAggregates, as_of: float) -> ExperimentTotals:
        experiment = trials.experiment
        tables = self._get_tables(experiment)
        tables.create_touches()
        [(pending_count, no_offer_count, impression_count, spend)] = tables.query_rows(
            outcome_queries.TOTALS, as_of=as_of
        )
        conflict_count = 0
        if tables.has_repeats:
            [(conflict_count,)] = tables.query_rows(outcome_queries.CONFLICT_COUNT)
        if (imported := self._query_imports(experiment, experiment.goal)) is not None:
            first_trials = imported.filter("is_trial", ~pl.col("is_repeat"))
            no_offer_count += first_trials.filter(pl.col("offer").is_null())["units"].sum()
        return trials.compute_totals(
            pending_count=pending_count,
            no_offer_count=no_offer_count,
            conflicting_assignment_count=conflict_count,
            impression_count=impression_count,
            spend=spend,
        )

    def get_batch_progress(
        self, current: PolicyVersion, as_of: float, *, upper_bound: bool = False
    ) -> BatchProgress:
        """Count the open batch. With `upper_bound`, each row counts as a trial, which is faster."""
        experiment, record = current.experiment, current.record
        recent = {"batch": record.batch, "fitted_as_of": record.training_cutoff.as_of}
        parameters = {"experiment": experiment.name, **recent}
        if upper_bound:
            row = self._query_row(
                progress_queries.PROGRESS_UPPER_BOUND,
                **parameters,
                window=experiment.window_seconds,
                as_of=as_of,
            )
        else:
            tables = self._get_tables(experiment, recent)
            query = progress_queries.PROGRESS
            if tables.has_repeats:
                tables.create_touches()
                query = progress_queries.PROGRESS_WITH_REPEATS
            [row] = tables.query_rows(query, **recent, as_of=as_of)
        if not self._has_imports:
            return BatchProgress(*row)
        goal = normalize_name(experiment.goal)
        imported_counts = self._query_row(queries.IMPORTED_PROGRESS, **parameters, goal=goal)
        return BatchProgress(*row).add_imports(*imported_counts)

    def estimate_batch_progress(self, current: PolicyVersion, as_of: float) -> BatchProgress:
        """Count the open batch for display. A large one's aliases and overrides are ignored.

        The `delays` are those of the policy or, in a small experiment without any, the latest.
        """
        experiment, delays = current.experiment, current.policy.fit.delays
        progress = self.get_batch_progress(current, as_of, upper_bound=True)
        if (
            progress.unit_count
            and experiment.learns_from_open_windows
            and not (delays or current.policy.finished)
            and self.count_rows(experiment.name) <= _MAX_EXACT_STATUS_ROWS
        ):
            trials = self.query_trial_ages(experiment, as_of).to_counts()
            delays = estimate_delay_curves(experiment, trials)
        if progress.unit_count <= _MAX_EXACT_STATUS_ROWS:
            return replace(self.get_batch_progress(current, as_of), delays=delays)
        [counts] = self.count_open_batches([current], as_of).values()
        return replace(progress, **counts._asdict(), delays=delays)

    def count_open_batches(
        self, versions: Sequence[PolicyVersion], as_of: float
    ) -> dict[tuple[str, int], BatchCounts]:
        """Count each version's open batch in one query. Keys are (experiment, batch)."""
        keys = [(version.record.experiment, version.record.batch) for version in versions]
        parameters = {
            "names": [name for name, _ in keys],
            "batches": [batch for _, batch in keys],
            "goals": [normalize_name(version.experiment.goal) for version in versions],
            "windows": [version.experiment.window_seconds for version in versions],
            "start_times": [version.record.opened_at for version in versions],
            "as_of": as_of,
        }
        rows = self._db.execute(queries.OPEN_BATCHES, parameters).fetchall()
        return {key: BatchCounts(*row) for key, row in zip(keys, rows, strict=True)}

    def count_rows(self, experiment: str) -> int:
        """Count its decisions, impressions and imported groups, including duplicates."""
        return int(self._query_row(queries.EXPERIMENT_ROW_COUNT, experiment=experiment)[0])

    def get_outcome_version(self, experiment: Experiment) -> tuple[int, ...]:
        """Return a value that changes with each conversion, refund or link of its units."""
        parameters = {"experiment": experiment.name, "goals": experiment.normalized_goals}
        return self._query_row(queries.OUTCOME_VERSION, **parameters)

    def get_policy_record(self, experiment: str, sequence: int | None = None) -> bytes:
        """Return the valid record with `sequence`, or the latest if `sequence` is None."""
        return bytes(
            self._query_row(queries.POLICY_RECORD, experiment=experiment, sequence=sequence)[0]
        )

    def get_batch_start_record(self, experiment: str, batch: int) -> bytes:
        return bytes(
            self._query_row(queries.BATCH_START_RECORD, experiment=experiment, batch=batch)[0]
        )

    def iter_policy_versions(
        self, experiment: str, batch: int | None = None
    ) -> Iterator[PolicyVersion]:
        self._db.execute(queries.POLICY_HISTORY, {"experiment": experiment, "batch": batch})
        return (PolicyVersion.from_bytes(text) for (text,) in iter(self._db.fetchone, None))

    def sum_spend(self, experiment: Experiment, day_start: float) -> tuple[float, float]:
        """Return the total spend, and the spend since `day_start`."""
        tables = self._get_tables(experiment)
        sums = tables.query_rows(outcome_queries.SINGLE_SPEND, day=day_start)
        sums += tables.query_buckets(outcome_queries.BUCKET_SPEND, day=day_start)
        total, today = map(sum, zip(*sums, strict=True))
        return float(total), float(today)

    def list_latest_rejections(self) -> list[tuple[float, str, str]]:
        return self._db.execute(queries.LATEST_REJECTIONS).fetchall()

    def has_assignments(self, experiment: str) -> bool:
        return bool(self._query_row(queries.HAS_ASSIGNMENTS, experiment=experiment)[0])

    def has_decisions_between(self, experiment: str, start: float, end: float) -> bool:
        parameters = {"experiment": experiment, "start": start, "end": end}
        return bool(self._query_row(queries.HAS_DECISIONS_BETWEEN, **parameters)[0])

    def count_decision_rows(self) -> int:
        return int(self._query_row(queries.DECISION_ROW_COUNT)[0])

    def count_rows_by_experiment(self, since_row: int) -> dict[str, int]:
        return dict(self._db.execute(queries.NEW_ROW_COUNTS, {"since_row": since_row}).fetchall())

    def iter_sticky_assignments(
        self, since_row: int, only_provisional: bool
    ) -> Iterator[list[tuple[str, str, Assignment]]]:
        """Yield the pages of `sticky_assignments.iter_pages`."""
        return sticky_assignments.iter_pages(self._db, since_row, only_provisional)

    def get_alias_revision(self) -> int:
        """Return a number that grows whenever an alias set changes."""
        return aliases.get_revision(self._db)

    def iter_alias_sets(self, since_revision: int) -> Iterator[dict[str, AliasSet]]:
        """Yield pages of the ids whose sets may have changed after `since_revision`."""
        return aliases.iter_sets(self._db, since_revision)

    def count_events(
        self, current: PolicyVersion, experiments: Collection[Experiment]
    ) -> list[EventGroup]:
        """Count the events of `current`'s experiment. `experiments` are all that share the log."""
        return accounting.count_events(self._get_tables(current.experiment), current, experiments)

    def _get_tables(
        self, experiment: Experiment, recent: Mapping[str, float] | None = None
    ) -> TrialTables:
        """Return the tables of `experiment`, which are reused if they cover all of its units."""
        tables = self._tables
        if not (tables and tables.experiment is experiment and tables.is_complete):
            tables = self._tables = TrialTables(self._db, experiment, recent)
        return tables

    def _query_imports(self, experiment: Experiment, goal: str) -> pl.DataFrame | None:
        """Return the imported groups with the outcomes for `goal`, or None if there are none."""
        if not self._has_imports:
            return None
        parameters = {"experiment": experiment.name, "goal": normalize_name(goal)}
        groups = pl.DataFrame(self._db.sql(queries.IMPORTED_COUNTS, params=parameters))
        return None if groups.is_empty() else groups

    def _query_row(self, query: str, **parameters: object) -> tuple[Any, ...]:
        return self._db.execute(query, parameters).fetchall()[0]
