"""The temporary tables of `trial_queries`, built on demand within one snapshot."""

import re
from collections.abc import Collection, Mapping
from math import ceil
from typing import Any

import duckdb
import polars as pl

from leafwise.core.fields import normalize_name
from leafwise.experiment import Experiment
from leafwise_services.ledger import no_offer_queries, queries, trial_queries

BUCKET_ROW_COUNT = 500_000  # the rows of repeated units that one query holds in memory

_PARAMETER_PATTERN = re.compile(r"\$(\w+)")


class TrialTables:
    """One experiment's tables. A connection holds those of one instance at a time.

    Args:
        db: A connection with an open transaction.
        experiment: The spec, which gives each query its name, goal, window and TTL.
        recent: The parameters of `trial_queries.IS_RECENT`, to cover only units with such a row.

    Attributes:
        is_complete: Whether the tables cover every unit.
        has_repeats: Whether any covered unit has several rows.
        has_no_offer_trials: Whether `create_touches` found a no-offer trial of such a unit.
    """

    def __init__(
        self,
        db: duckdb.DuckDBPyConnection,
        experiment: Experiment,
        recent: Mapping[str, float] | None = None,
    ) -> None:
        self.experiment = experiment
        self.is_complete = recent is None
        self._db = db
        self._has_touches = self.has_no_offer_trials = False
        self._credited_goals: set[str] = set()
        self._variables: dict[str, object] = {}
        self._parameters: dict[str, object] = {
            "experiment": experiment.name,
            "goal": normalize_name(experiment.goal),
            "offers": experiment.offer_names,
            "window": experiment.window_seconds,
            "ttl": experiment.assignment_ttl_seconds,
        }
        has_links = db.execute("FROM members LIMIT 1").fetchall()
        self.query_rows(
            trial_queries.CREATE_LINKED if has_links else trial_queries.CREATE_EMPTY_LINKED
        )
        self.query_rows(
            trial_queries.CREATE_RECENT_REPEATED if recent else trial_queries.CREATE_REPEATED,
            **recent or {},
        )
        [(row_count,)] = self.query_rows(trial_queries.REPEATED_ROW_COUNT)
        self.has_repeats = row_count > 0
        self._bucket_count = ceil(row_count / BUCKET_ROW_COUNT)

    def create_touches(self) -> None:
        """Create `touches` and `no_offer_trials`."""
        if not self._has_touches:
            self.query_rows(trial_queries.CREATE_TOUCHES)
            self.query_buckets(trial_queries.INSERT_TOUCHES)
            self.query_rows(no_offer_queries.CREATE_TRIALS)
            if self.has_repeats and self.query_rows(no_offer_queries.FIRST_DECISION):
                self.query_rows(no_offer_queries.INSERT_TRIALS)
                self.has_no_offer_trials = True
            self._has_touches = True

    def create_credits(self, goals: Collection[str]) -> None:
        """Attribute the conversions of at least `goals`, which are normalized."""
        if not self._credited_goals.issuperset(goals):
            self.create_touches()
            self.query_rows(trial_queries.CREATE_CREDITS, goals=list(goals))
            if self.has_no_offer_trials:
                self.query_rows(no_offer_queries.UPDATE_CREDITS)
            if self.has_repeats and self.query_rows("FROM siblings LIMIT 1"):
                self.query_rows(trial_queries.RESOLVE_SIBLING_CREDITS)
            self._credited_goals = set(goals)

    def query_buckets(self, query: str, **parameters: object) -> list[tuple[Any, ...]]:
        """Run `query` on each bucket of the repeated units, and return all of its rows."""
        rows = []
        if self.has_repeats:
            start_times = [time for (time,) in self.query_rows(queries.BATCH_START_TIMES)]
            parameters |= {"batch_starts": start_times, "bucket_count": self._bucket_count}
        for bucket in range(self._bucket_count):
            rows += self.query_rows(query, **parameters, bucket=bucket)
        return rows

    def query_rows(self, query: str, **parameters: object) -> list[tuple[Any, ...]]:
        return self._db.execute(self._bind_parameters(query, parameters)).fetchall()

    def query_frame(self, query: str, **parameters: object) -> pl.DataFrame:
        return pl.DataFrame(self._db.sql(self._bind_parameters(query, parameters)))

    def _bind_parameters(self, query: str, parameters: dict[str, object]) -> str:
        """Set a variable for each `$name` in `query`, and return the query that reads those.

        DuckDB would plan a prepared statement twice, which doubles the time of a small report.
        """
        values = self._parameters | parameters
        for name in set(_PARAMETER_PATTERN.findall(query)):
            if name not in self._variables or self._variables[name] != values[name]:
                self._db.execute(f'SET VARIABLE "{name}" = ?', [values[name]])
                self._variables[name] = values[name]
        return _PARAMETER_PATTERN.sub(r"getvariable('\1')", query)
