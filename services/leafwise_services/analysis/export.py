"""Exporting an experiment's event log as a file with one row per trial."""

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Literal

import polars as pl

from leafwise.experiment import Experiment
from leafwise.files.export_columns import format_goal_value_header, format_unit_header
from leafwise.tabular.csv_writer import make_unique_header, write_csv
from leafwise_services.ledger import LedgerSnapshot
from leafwise_services.ledger.aggregates import parse_context_columns

ExportFormat = Literal["csv", "parquet"]


def export_units(
    snapshot: LedgerSnapshot,
    experiment: Experiment,
    as_of: float,
    file_format: ExportFormat,
    path: Path,
) -> None:
    """Write one row per mature trial, in the format that `leafwise.files.export_columns` reads.

    Args:
        snapshot: The ledger snapshot to query.
        experiment: The experiment to export.
        as_of: The watermark, in Unix seconds, that determines which trials are mature.
        file_format: The format of the output file.
        path: The output file, which is overwritten.
    """
    rows = snapshot.query_mature_units(experiment, as_of)
    rows_by_goal = {
        goal: snapshot.query_mature_units(experiment, as_of, goal)["converted", "value"]
        for goal in experiment.secondary_goals
    }
    table = _build_table(experiment, rows, rows_by_goal)
    with path.open("wb") as file:
        if file_format == "csv":
            write_csv(table, file)
        else:
            # polars reports a failed Parquet write as a ComputeError, and not as an OSError.
            buffer = BytesIO()
            table.write_parquet(buffer)
            file.write(buffer.getbuffer())


def _build_table(
    experiment: Experiment, rows: pl.DataFrame, rows_by_goal: Mapping[str, pl.DataFrame]
) -> pl.DataFrame:
    """Return the export, given the aligned results of `query_mature_units` for each goal."""
    spec_names = {
        "unit_id",
        *rows_by_goal,
        *(covariate.name for covariate in experiment.covariates),
    }

    def name_column(column: pl.Series, header: str) -> pl.Series:
        return column.alias(make_unique_header(header, spec_names))

    contexts = zip(
        experiment.covariates, parse_context_columns(experiment, rows["context"]), strict=True
    )
    outcomes = [
        *rows["converted", "value", "spend"],
        *(goal_rows["converted"].alias(goal) for goal, goal_rows in rows_by_goal.items()),
        rows["shown"].alias("was_shown"),
    ]
    times_shown = name_column(rows["impressions"], "times_shown")
    goal_values = [
        name_column(goal_rows["value"], format_goal_value_header(goal))
        for goal, goal_rows in rows_by_goal.items()
    ]
    decided_at = (rows["decided_at"] * 1e6).cast(pl.Int64).cast(pl.Datetime("us", "UTC"))
    trial_columns = [
        *rows["unit_id", "batch", "offer", "probability", "randomized"],
        *(column.alias(covariate.name) for covariate, column in contexts),
        *outcomes,
        rows["restricted"].alias("was_restricted"),
        times_shown,
        name_column(decided_at, "decided_at"),
        name_column(rows["is_repeat"], "is_repeat"),
        name_column(~rows["is_trial"], "is_pending"),
        *goal_values,
    ]
    if experiment.assignment_ttl_seconds == 0:
        trial_columns.append(name_column(rows["cluster"], "cluster"))
    row_indices, observation_indices = _pair_observations(rows)
    columns = [_gather_rows(column, row_indices) for column in trial_columns]
    columns += [
        name_column(_gather_rows(column, observation_indices), format_unit_header(column.name))
        for column in (*outcomes, times_shown, *goal_values)
    ]
    return pl.DataFrame(columns)


def _gather_rows(column: pl.Series, indices: pl.Series) -> pl.Series:
    # polars would read a name such as `^a.*$` as a regular expression.
    return column.alias("").gather(indices).alias(column.name)


def _pair_observations(rows: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
    """Return the index in `rows` of each row to export, and that of its observation or null.

    An observation that is no trial joins its assignment's first trial. If that is pending,
    and therefore absent, the observation is exported in its place.
    """
    assignment = ["unit_id", "batch", "offer", "randomized"]
    keys = rows.select(*assignment, "is_trial", "is_observation", "is_repeat").with_row_index("row")
    is_observation = pl.col("is_observation")
    observations = keys.filter(~pl.col("is_trial")).select(*assignment, observation="row")
    first_trials = keys.filter(~is_observation, ~pl.col("is_repeat"))
    pairs = first_trials.join(observations, on=assignment, nulls_equal=True).select(
        "row", "observation"
    )
    exported = (
        keys.join(pairs, left_on="row", right_on="observation", how="anti", maintain_order="left")
        .join(pairs, on="row", how="left", maintain_order="left")
        .select("row", observation=pl.when(is_observation).then("row").otherwise("observation"))
    )
    return exported["row"], exported["observation"]
