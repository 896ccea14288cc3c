"""The columns that `leafwise export` adds, which give a file the ledger's trials and observations.

A row is a trial. A unit's first row also holds its observation: for each outcome column `NAME`, in
the column `unit_NAME`.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray
from leafwise.core.errors import BadInput
from leafwise.data.observations import Observations
from leafwise.experiment import Experiment
from leafwise.files.column_parser import ColumnParser
from leafwise.files.column_roles import is_export
from leafwise.files.row_selection import narrow_mask
from leafwise.tabular.diagnostics import NoteCode, quote_in_template
from leafwise.tabular.headers import normalize_header
from leafwise.tabular.table import Column, Table

_METADATA_HEADERS = ("times_shown", "decided_at", "is_repeat", "is_pending", "cluster")
_PENDING_NOTE = "Used {} only in tests, since the unit's first trial is pending."
_DIFFERENT_NOTE = "In {}, tests use the `unit_` columns, which differ from the trial's outcome."


def format_unit_header(header: str) -> str:
    """Return the header of the observation's outcome, given that of the trial's."""
    return f"unit_{header}"


def format_goal_value_header(goal: str) -> str:
    """Return the header of the conversion value of the secondary `goal`."""
    return f"value_of_{goal}"


def find_export_column(
    table: Table, header: str, spec_names: Collection[str] = ()
) -> Column | None:
    """Return the column that `export` wrote as `header`, or None.

    Where a covariate or a goal has that name, `export` prefixes its own column with `leafwise_`,
    and writes it later. A column whose header is in `spec_names` is never returned.
    """
    for normalize in (str.strip, normalize_header):
        pattern = re.compile(f"(?:leafwise_)*{re.escape(normalize(header))}")
        for index, name in reversed(list(enumerate(table.headers))):
            if name not in spec_names and pattern.fullmatch(normalize(name)):
                return table.get_column(index)
    return None


def has_trial_rows(table: Table, spec_names: Collection[str] = ()) -> bool:
    """Return whether `table` is an export with the columns that separate trials from units."""

    def has_column(header: str) -> bool:
        return find_export_column(table, header, spec_names) is not None

    return (
        is_export(table)
        and has_column("is_repeat")
        and (has_column("is_pending") or has_column("unit_converted"))
    )


def get_export_column(table: Table, header: str, spec_names: Collection[str] = ()) -> Column:
    """Return the result of `find_export_column`, or raise `BadInput` if there is none."""
    if column := find_export_column(table, header, spec_names):
        return column
    raise BadInput(
        f"there is no column {header!r}, which `leafwise export` writes to separate trials "
        "from units; export the experiment again, and keep that column"
    )


def list_export_keys(table: Table) -> list[str]:
    """Return the normalized headers of an export's outcomes and metadata; none for another file."""
    if not is_export(table):
        return []
    columns = [find_export_column(table, header) for header in _METADATA_HEADERS]
    for header in table.headers:
        if unit_column := find_export_column(table, format_unit_header(header)):
            columns += [unit_column, find_export_column(table, header)]
    return [normalize_header(column.header) for column in columns if column]


class ExportColumns:
    """Parses the added columns of an export's chunk. Methods raise `BadInput` for invalid input.

    Args:
        experiment: Supplies the names of the covariates and goals.
        table: All rows and columns.
        is_data: Selects the data rows of `table`.
    """

    def __init__(self, experiment: Experiment, table: Table, is_data: BoolArray) -> None:
        self._table = table
        self._is_data = is_data
        self._spec_names = {"unit_id", *experiment.secondary_goals}
        self._spec_names |= {covariate.name for covariate in experiment.covariates}
        self._times_shown = self._find_column("times_shown")

    def add_trial_fields(self, rows: Observations) -> Observations:
        """Return the parsed data `rows` with their impression counts, flags and clusters."""
        if self._times_shown:
            parser = self._create_parser({"impressions": self._times_shown}, self._is_data)
            impressions = parser.parse_impressions()
            rows = replace(rows, impressions=impressions).add_notes(parser.notes)
        if not has_trial_rows(self._table, self._spec_names):
            return rows
        columns = {header: self._get_column(header) for header in ("is_repeat", "is_pending")}
        if cluster_column := self._find_column("cluster"):
            columns["cluster"] = cluster_column
        parser = self._create_parser(columns, self._is_data)
        is_repeat = parser.parse_booleans("is_repeat")
        converted = self._get_column("unit_converted").filter_rows(self._is_data)
        is_blank = converted.get_blank_mask()
        text = f"Left {{}} with a blank {quote_in_template(converted.header)} out of the tests."
        notes = converted.create_notes(NoteCode.ROWS_SKIPPED, is_blank & ~is_repeat, text)
        return replace(
            rows,
            is_trial=~parser.parse_booleans("is_pending"),
            is_observation=~is_blank,
            is_repeat=is_repeat,
            cluster=parser.parse_clusters() if cluster_column else None,
            has_fresh_draws=False,
        ).add_notes([*parser.notes, *notes])

    def separate_observations(self, rows: Observations, row_mask: BoolArray) -> Observations:
        """Return the trials among `rows`, with the other observations as their `unit_outcomes`.

        Args:
            rows: Some of the data rows, with the fields of `add_trial_fields`.
            row_mask: Selects `rows` in the table.
        """
        is_trial, is_observation = rows.is_trial, rows.is_observation
        if is_trial is None or is_observation is None:
            return rows
        rows = replace(rows, secondary_values=self._parse_goal_values(rows, row_mask))
        first_rows = replace(rows.filter_rows(is_observation), diagnostics=())
        unit_mask = narrow_mask(row_mask, is_observation)
        units = self._parse_unit_outcomes(first_rows, unit_mask)

        is_pending = ~is_trial[is_observation]
        is_different = ~_have_equal_outcomes(first_rows, units) & ~is_pending
        column = self._get_column("unit_converted").filter_rows(unit_mask)
        notes = [
            *units.diagnostics,
            *column.create_notes(NoteCode.READ_SUMMARY, is_pending, _PENDING_NOTE),
            *column.create_notes(NoteCode.READ_SUMMARY, is_different, _DIFFERENT_NOTE),
        ]
        is_separate = is_pending | is_different
        units = replace(
            units, is_trial=np.zeros(len(units), bool), repeat_conversion_pairs=None, diagnostics=()
        )
        return (
            replace(
                rows,
                is_observation=narrow_mask(is_observation, ~is_separate),
                unit_outcomes=units.filter_rows(is_separate),
            )
            .filter_rows(is_trial)
            .add_notes(notes)
        )

    def _parse_unit_outcomes(self, rows: Observations, mask: BoolArray) -> Observations:
        """Return `rows`, which `mask` selects in the table, with their units' outcomes."""
        fields_by_role = {"value": rows.value, "spend": rows.spend, "was_shown": rows.shown}
        headers = {role: role for role, field in fields_by_role.items() if field is not None}
        headers["converted"] = "converted"
        if self._times_shown:
            headers["impressions"] = self._times_shown.header
        columns = {role: self._get_column(format_unit_header(headers[role])) for role in headers}
        parser = self._create_parser(columns, mask)
        _, conversions = parser.parse_outcomes()
        value, valued_conversions = parser.parse_conversion_values(conversions)
        units = replace(
            rows,
            conversions=conversions,
            value=value,
            valued_conversions=valued_conversions,
            spend=parser.parse_spend(),
            shown=parser.parse_booleans("was_shown") if "was_shown" in columns else None,
            impressions=parser.parse_impressions() if "impressions" in columns else None,
            secondary=dict(rows.secondary),
        )
        for goal in rows.secondary:  # a goal that the user has added has no unit's column
            if column := self._find_column(format_unit_header(goal)):
                goal_parser = self._create_parser({"converted": column}, mask)
                _, units.secondary[goal] = goal_parser.parse_outcomes()
        goal_values = self._parse_goal_values(units, mask, is_unit=True)
        units = replace(units, secondary_values=rows.secondary_values | goal_values)
        return units.add_notes(parser.notes)

    def _parse_goal_values(
        self, rows: Observations, mask: BoolArray, *, is_unit: bool = False
    ) -> dict[str, FloatArray]:
        """Return the conversion values of each secondary goal that has a column for them."""
        values_by_goal = {}
        for goal, conversions in rows.secondary.items():
            column = self._find_column(format_goal_value_header(goal))
            if column and is_unit:
                column = self._get_column(format_unit_header(column.header))
            if column:
                parser = self._create_parser({"value": column}, mask)
                values, _ = parser.parse_conversion_values(conversions)
                values_by_goal[goal] = cast(FloatArray, values)
        return values_by_goal

    def _create_parser(self, columns: Mapping[str, Column], mask: BoolArray) -> ColumnParser:
        filtered_columns = {role: column.filter_rows(mask) for role, column in columns.items()}
        return ColumnParser((), self._table, filtered_columns)

    def _find_column(self, header: str) -> Column | None:
        return find_export_column(self._table, header, self._spec_names)

    def _get_column(self, header: str) -> Column:
        return get_export_column(self._table, header, self._spec_names)


def _have_equal_outcomes(first: Observations, second: Observations) -> BoolArray:
    is_equal = np.ones(len(first), bool)
    for left, right in zip(_list_outcomes(first), _list_outcomes(second), strict=True):
        is_equal &= (left == right) | (np.isnan(left) & np.isnan(right))
    return is_equal


def _list_outcomes(rows: Observations) -> list[FloatArray | BoolArray]:
    outcomes: list[FloatArray | BoolArray | None] = [rows.conversions, rows.valued_conversions]
    outcomes += [rows.value, rows.spend, rows.shown, rows.impressions]
    outcomes += [*rows.secondary.values(), *rows.secondary_values.values()]
    return [outcome for outcome in outcomes if outcome is not None]
