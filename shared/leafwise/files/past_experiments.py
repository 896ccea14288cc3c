"""Fitting of a prior to a file of past experiments, with one row per arm or per unit."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import BaseModel

from leafwise.core.arrays import IntArray
from leafwise.core.errors import BadInput, format_parameter, suggest_closest_name
from leafwise.data.moments import Moments
from leafwise.design.priors import cap_past_amounts, fit_prior
from leafwise.experiment.sections import Prior, ValueCap
from leafwise.files.column_parser import ColumnParser
from leafwise.files.column_roles import get_unique_column, guess_header, list_common_headers
from leafwise.files.export_columns import (
    find_export_column,
    format_unit_header,
    get_export_column,
    has_trial_rows,
)
from leafwise.tabular.diagnostics import DiagnosticNote, NoteCode, format_count
from leafwise.tabular.formats import read_table
from leafwise.tabular.headers import normalize_header
from leafwise.tabular.table import TOTAL_LABEL_PATTERN, Column, Table, prefix_errors_with_path

_ROLES = ("experiment", "offer", "impressions", "conversions", "converted")


@dataclass(frozen=True)
class PastExperiments:
    experiment_indices: IntArray  # one per arm, which is an offer within an experiment
    moments: Moments  # of each arm's outcome
    notes: list[str]


class FittedPrior(BaseModel):
    prior: Prior
    outcome: str
    experiments: int  # the number of past experiments in the fit
    notes: list[str]


def fit_prior_from_file(
    path: Path, header_by_role: Mapping[str, str], value_cap: ValueCap | None = None
) -> FittedPrior:
    """Fit a prior to the experiments in `path`.

    Roles that `header_by_role` omits are inferred. The role `value` selects `outcome: value`.
    """
    past = read_past_experiments(path, header_by_role, value_cap)
    is_value_outcome = "value" in header_by_role
    prior, used_count = fit_prior(
        past.experiment_indices, past.moments, is_value_outcome=is_value_outcome
    )
    if skipped_count := len(set(past.experiment_indices.tolist())) - used_count:
        skipped = format_count(skipped_count, "experiment")
        past.notes.append(f"Left out {skipped} with one offer or almost no conversions.")
    outcome = "value" if is_value_outcome else "conversion"
    return FittedPrior(prior=prior, outcome=outcome, experiments=used_count, notes=past.notes)


def read_past_experiments(
    path: Path, header_by_role: Mapping[str, str], value_cap: ValueCap | None = None
) -> PastExperiments:
    """Read the outcome moments of each arm in `path`. `header_by_role` overrides inference."""
    with prefix_errors_with_path(path):
        table = read_table([*list_common_headers(_ROLES), *header_by_role.values()], path)
        columns = _find_role_columns(table, header_by_role)
        if has_trial_rows(table):
            columns = _select_export_observations(table, columns)
        mapping = ", ".join(f"{column.header!r} for {role}" for role, column in columns.items())
        notes = [*table.notes, DiagnosticNote(NoteCode.COLUMN_INFERRED, f"Took {mapping}.")]
        name_columns = [columns[role] for role in ("experiment", "offer") if role in columns]
        is_skipped = np.zeros(len(name_columns[0].cells), bool)
        for column in name_columns:
            is_skipped |= column.get_blank_mask() | column.get_match_mask(TOTAL_LABEL_PATTERN)
        notes += name_columns[0].create_notes(
            NoteCode.ROWS_SKIPPED, is_skipped, "Left out {} with a blank name, or of totals."
        )
        columns = {role: column.filter_rows(~is_skipped) for role, column in columns.items()}
        parser = ColumnParser((), table, columns)
        units, conversions = parser.parse_outcomes()
        row_count = len(units)
        if "conversions" in columns:
            problem = "is more than the row's impressions; correct it"
            columns["conversions"].reject_cells(conversions > units, problem)
        values, valued_conversions = parser.parse_conversion_values(conversions)

    experiment_indices = np.zeros(row_count, np.int64)
    if "experiment" in columns:
        experiment_indices = _encode_names(columns["experiment"])
    offer_indices = _encode_names(columns["offer"]) if "offer" in columns else np.arange(row_count)
    _, first_rows, arm_indices = np.unique(
        experiment_indices * row_count + offer_indices, return_index=True, return_inverse=True
    )
    arm_count = len(first_rows)
    outcomes = squares = conversions
    if values is not None and valued_conversions is not None:
        values = cap_past_amounts(experiment_indices, offer_indices, values, value_cap)
        # A conversion with no amount gets the mean and the mean square of its arm.
        sizes = np.maximum(np.bincount(arm_indices, valued_conversions), 1)
        outcomes, squares = (
            terms
            + (conversions - valued_conversions)
            * (np.bincount(arm_indices, terms) / sizes)[arm_indices]
            for terms in (values, values**2)
        )
    row_moments = Moments(units, conversions, outcomes, squares)
    arm_moments = row_moments.group_by((arm_indices, max(arm_count, 1)))
    summary = DiagnosticNote(
        NoteCode.READ_SUMMARY,
        f"Read {format_count(row_count, 'row')}: {format_count(arm_count, 'offer')}.",
    )
    return PastExperiments(
        experiment_indices=experiment_indices[first_rows],
        moments=arm_moments[:arm_count],
        notes=[summary, *notes, *parser.notes],
    )


def _find_role_columns(table: Table, explicit_headers: Mapping[str, str]) -> dict[str, Column]:
    keys = [normalize_header(header) for header in table.headers]
    for role, header in explicit_headers.items():
        if normalize_header(header) not in keys:
            raise BadInput(
                f"{format_parameter(role)}: there is no column {header!r}; "
                f"{suggest_closest_name(header, table.headers)}"
            )
    used_keys = set(map(normalize_header, explicit_headers.values()))
    unused_headers = [name for name in table.headers if normalize_header(name) not in used_keys]
    guesses = {role: guess_header(role, unused_headers) for role in _ROLES}
    header_by_role = {role: header for role, header in guesses.items() if header}
    header_by_role.update(explicit_headers)
    is_per_unit = "impressions" not in header_by_role or "converted" in explicit_headers
    outcome_roles = ["converted"] if is_per_unit else ["impressions", "conversions"]
    if "value" in explicit_headers and not is_per_unit:
        raise BadInput(
            f"{format_parameter('value')}: needs a row per unit, "
            "since totals do not show how amounts vary"
        )
    name_role = "offer" if is_per_unit or "offer" in header_by_role else "experiment"
    for role in (*outcome_roles, name_role):
        if role not in header_by_role:
            raise BadInput(
                f"no column is known to hold `{role}`; name it with {format_parameter(role)}. "
                "The file has: "
                + ", ".join(header.strip() for header in table.headers[:20] if header.strip())
            )
    return {
        role: get_unique_column(table, keys, header_by_role[role])
        for role in ("experiment", "offer", *outcome_roles, "value")
        if role in header_by_role
    }


def _select_export_observations(table: Table, columns: dict[str, Column]) -> dict[str, Column]:
    """Return the rows of `columns` that are observations, with each unit's outcome."""
    is_observation = ~get_export_column(table, "unit_converted").get_blank_mask()
    selected_columns = {}
    for role, column in columns.items():
        unit_column = None
        if role in ("converted", "value"):
            unit_column = find_export_column(table, format_unit_header(column.header))
        selected_columns[role] = (unit_column or column).filter_rows(is_observation)
    return selected_columns


def _encode_names(column: Column) -> IntArray:
    """Return each cell's dense rank among the names in `column`, ignoring case."""
    names = column.cells.cast(pl.String).str.to_lowercase()
    return names.rank("dense").cast(pl.Int64).to_numpy()
