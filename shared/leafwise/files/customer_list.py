"""Reading of a customer list's covariates and ids, and writing of the list with added columns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

import numpy as np
import polars as pl

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.core.errors import BadInput, suggest_closest_name
from leafwise.experiment import Experiment
from leafwise.experiment.partial_spec import COLUMN_ROLES
from leafwise.files.column_parser import ColumnParser
from leafwise.files.column_roles import ASSIGNMENT_COLUMNS, get_unique_column
from leafwise.files.unit_index import UnitIndex
from leafwise.tabular.csv_writer import make_unique_header, unescape_formulas, write_csv
from leafwise.tabular.diagnostics import DiagnosticNote, NoteCode, format_count
from leafwise.tabular.formats import ProgressCallback, read_table
from leafwise.tabular.frames import get_unnamed_columns
from leafwise.tabular.headers import normalize_header
from leafwise.tabular.id_columns import normalize_id_column
from leafwise.tabular.table import TOTAL_LABEL_PATTERN, Column, Table, prefix_errors_with_path

_CODE_FENCE_PATTERN = r"^(?:`{3,}|~{3,})$"
_NUMBER_PATTERN = r"^\W*\d[\d.,\s]*\W*$"
_BRACKETED_PATTERN = r"^[(\[].*[)\]]$"
_INTEGRAL_FLOAT_PATTERN = r"^(?:0|-?[1-9][0-9]*)[.,]0$"
_THREE_WORDS_PATTERN = r"\w \w+ \w"
_SAMPLE_ROW_COUNT = 100


@dataclass(frozen=True)
class CustomerList:
    """A list with one row per customer, which keeps all of its source columns."""

    headers: list[str]
    columns: list[pl.Series]  # the source cells, for writing back
    covariates: FloatArray  # encoded as in `Counts`
    unit_ids: pl.Series | None
    notes: list[DiagnosticNote]

    @classmethod
    def from_file(
        cls, experiment: Experiment, path: Path, progress: ProgressCallback = float
    ) -> Self:
        """Read the list in `path`. Raises `BadInput` for a missing column or a duplicate id."""
        covariates = experiment.covariates
        roles = [*(covariate.name for covariate in covariates), "unit_id"]
        header_by_role = {role: experiment.columns.get(role, role) for role in roles}
        with prefix_errors_with_path(path):
            table = read_table(header_by_role.values(), path, progress)
            by_role = _find_role_columns(experiment, table, header_by_role)
            all_columns = [table.get_column(index) for index in range(len(table.headers))]
            is_customer, notes = _select_customer_rows(all_columns, by_role.get("unit_id"))
            id_column = None
            if "unit_id" in by_role:
                id_column, id_notes = _read_unit_ids(table, by_role["unit_id"], is_customer)
                notes += id_notes
            # The parser takes the row count from its columns, so it needs at least one.
            parser_columns = {
                role: column.filter_rows(is_customer)
                for role, column in (by_role or {"any": all_columns[0]}).items()
            }
            parser = ColumnParser(covariates, table, parser_columns)
            matrix = parser.parse_covariates()
            if id_column:
                units = UnitIndex()
                units.add_ids(
                    id_column, np.zeros(len(matrix), np.int64), np.ones(len(matrix), bool)
                )
                units.reject_duplicates("; each person gets one offer, so keep one of the two")
            else:
                text = (
                    "No column is the `unit_id`, so draws depend on the order of the rows. To base "
                    "them on an id, name it in the spec, as `columns: {unit_id: HEADER}`."
                )
                notes.append(DiagnosticNote(NoteCode.COLUMN_MISSING, text))

        source_columns = get_unnamed_columns(cast(pl.DataFrame, table.frame).filter(is_customer))
        numbers_by_header = {
            by_role[covariate.name].header: matrix[:, index]
            for index, covariate in enumerate(covariates)
            if covariate.is_number
        }
        headers, columns = [], []
        for column, source_cells in zip(all_columns, source_columns, strict=True):
            if column.header or column.cells.is_not_null().any():
                numbers = numbers_by_header.get(column.header)
                headers.append(column.header)
                columns.append(_disambiguate_numbers(unescape_formulas(source_cells), numbers))
        summary = DiagnosticNote(
            NoteCode.READ_SUMMARY, f"Read {format_count(len(matrix), 'row')} of {path.name}."
        )
        covariate_headers = {by_role[covariate.name].header for covariate in covariates}
        rename_notes = _rename_reserved_headers(headers, columns, covariate_headers)
        return cls(
            headers=headers,
            columns=columns,
            covariates=matrix,
            unit_ids=unescape_formulas(id_column.cells) if id_column else None,
            notes=[summary, *table.notes, *notes, *parser.notes, *rename_notes],
        )

    def write_with_columns(self, added_columns: Mapping[str, pl.Series], path: Path) -> None:
        """Write the list to `path` as CSV, with `added_columns` after its source columns."""
        columns = [*self.columns, *added_columns.values()]
        frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
        added_headers = [make_unique_header(header, self.headers) for header in added_columns]
        with path.open("wb") as file:
            write_csv(frame, file, [*self.headers, *added_headers])


def _read_unit_ids(
    table: Table, column: Column, is_customer: BoolArray
) -> tuple[Column, list[DiagnosticNote]]:
    """Return the ids in the rows of `column` that `is_customer` selects, and notes for the user."""
    column = column.filter_rows(is_customer)
    notes = []
    cells = column.cells if column.source_cells is None else column.source_cells
    if not table.has_types and _has_only_integral_floats(column):
        # pandas writes an integer column as floats if any of its values is missing.
        cells = cells.str.replace(",", ".").cast(pl.Float64, strict=False)
        text = f"Read the ids in {column.header!r} as integers, since each has the fraction 0."
        notes.append(DiagnosticNote(NoteCode.IDS_READ_AS_INTEGERS, text))
    try:
        return replace(column, cells=normalize_id_column(cells), source_cells=None), notes
    except BadInput as error:
        raise BadInput(f"column {column.header!r}: {error}; export the ids as text") from None


def _has_only_integral_floats(column: Column) -> bool:
    matches = column.get_match_mask(_INTEGRAL_FLOAT_PATTERN)[~column.get_blank_mask()]
    return len(matches) > 0 and bool(matches.all())


def _find_role_columns(
    experiment: Experiment, table: Table, header_by_role: dict[str, str]
) -> dict[str, Column]:
    keys = list(map(normalize_header, table.headers))
    columns = {}
    for role, header in header_by_role.items():
        matches = [name for name in (header, role) if normalize_header(name) in keys]
        if matches:
            columns[role] = get_unique_column(table, keys, matches[0])
        elif role != "unit_id" or role in experiment.columns:
            suggestion = suggest_closest_name(header, filter(None, table.headers))
            raise BadInput(
                f"there is no column {header!r}; {suggestion} "
                f"(give its header in the spec, as `columns: {{{role}: HEADER}}`)"
            )
    return columns


def _select_customer_rows(
    columns: list[Column], id_column: Column | None
) -> tuple[BoolArray, list[DiagnosticNote]]:
    """Return a mask of the rows that are customers, and a note on each kind of skipped row."""
    first_column = columns[0]
    cell_counts = np.sum([column.cells.is_not_null().to_numpy() for column in columns], axis=0)
    is_blank = cell_counts == 0
    is_header = first_column.cells.cast(pl.String).eq_missing(first_column.header).to_numpy()
    is_fence = (cell_counts == 1) & first_column.get_match_mask(_CODE_FENCE_PATTERN)
    is_units_row = _find_measurement_units_row(
        columns, np.flatnonzero(~(is_blank | is_header | is_fence))
    )
    if id_column:  # a row with only an id is a customer, even if the other ids are numbers
        is_units_row &= (
            (cell_counts > 1)
            | id_column.get_blank_mask()
            | id_column.get_match_mask(_BRACKETED_PATTERN)
        )
    candidate_rows = np.flatnonzero(~(is_blank | is_fence | is_units_row))
    is_remark = is_fence | _find_totals_and_footers(
        first_column, id_column, cell_counts, candidate_rows
    )
    notes = []
    for mask, text in (
        (is_blank, "Left out {} with nothing to read."),
        (is_header, "Left out {} repeating the header."),
        (is_units_row, "Left out {} of units of measure, below the header."),
        (is_remark, "Left out {} of totals or remarks, which name nobody."),
    ):
        notes += first_column.create_notes(NoteCode.ROWS_SKIPPED, mask, text)
    return ~(is_blank | is_header | is_units_row | is_remark), notes


def _find_totals_and_footers(
    first_column: Column, id_column: Column | None, cell_counts: IntArray, rows: IntArray
) -> BoolArray:
    """Return a mask of the totals and footers among the first and the last two of `rows`.

    Other rows are not examined, since a customer may be a company named Total.
    """
    last_rows = rows[-2:]
    is_examined = np.zeros(len(cell_counts), bool)
    is_examined[[*rows[:1], *last_rows]] = True
    mask = np.zeros(len(cell_counts), bool)
    for column in (first_column, id_column or first_column):
        mask[is_examined] |= column.filter_rows(is_examined).get_match_mask(TOTAL_LABEL_PATTERN)
    if len(rows) <= 2:
        return mask
    is_sentence = first_column.filter_rows(is_examined).get_match_mask(_THREE_WORDS_PATTERN)[1:]
    mask[last_rows] |= is_sentence & (cell_counts[last_rows] == 1) & (cell_counts[rows[0]] > 1)
    if id_column:
        has_blank_id = id_column.get_blank_mask()
        if not has_blank_id[rows[:-2]].any():
            mask[last_rows] |= has_blank_id[last_rows]
    return mask


def _find_measurement_units_row(columns: list[Column], rows: IntArray) -> BoolArray:
    """Return a mask that selects the first of `rows` if it has only units, such as `years`."""
    mask = np.zeros(len(columns[0].cells), bool)
    if len(rows) < 2:
        return mask
    is_sampled = np.zeros_like(mask)
    is_sampled[rows[:_SAMPLE_ROW_COUNT]] = True
    mask[rows[0]] = all(_has_unit_label(column.filter_rows(is_sampled)) for column in columns)
    return mask


def _has_unit_label(column: Column) -> bool:
    """Return whether the first cell is blank, bracketed, or text above a column of numbers."""
    is_blank = column.get_blank_mask()
    is_number = column.get_match_mask(_NUMBER_PATTERN)
    is_above_numbers = not is_number[0] and is_number.any() and (is_number | is_blank)[1:].all()
    return bool(is_blank[0] or is_above_numbers or column.get_match_mask(_BRACKETED_PATTERN)[0])


def _disambiguate_numbers(cells: pl.Series, numbers: FloatArray | None) -> pl.Series:
    """Replace each ambiguous cell, such as `48.000`, with its parsed value from `numbers`.

    The output's probabilities have decimal points, which would change how that cell is read back.
    """
    if numbers is None or cells.dtype != pl.String:
        return cells
    parsed = pl.Series(numbers, nan_to_null=True)
    is_ambiguous = cells.str.contains(r"^\D*\d{1,3}[.,]\d{3}\D*$") & parsed.is_not_null()
    is_ambiguous &= cells.cast(pl.Float64, strict=False).ne_missing(parsed)
    formatted = parsed.cast(pl.String).str.strip_suffix(".0")
    return formatted.zip_with(is_ambiguous.fill_null(False), cells)


def _rename_reserved_headers(
    headers: list[str], columns: list[pl.Series], covariate_headers: set[str]
) -> list[DiagnosticNote]:
    """Prefix `last_`, in place, to the `headers` of an earlier batch's assignments and outcomes.

    Those columns would otherwise be read as this batch's. A covariate keeps its header unless that
    is exactly a role's, so that it can be read back.
    """
    notes = []
    for index, header in enumerate(headers):
        if header in covariate_headers and header not in COLUMN_ROLES:
            continue
        key = normalize_header(header)
        if key in ASSIGNMENT_COLUMNS or (key == "converted" and columns[index].is_not_null().any()):
            while normalize_header(headers[index]) == key or headers.count(headers[index]) > 1:
                headers[index] = f"last_{headers[index]}"
            text = f"Renamed the list's column {header!r} to {headers[index]!r}."
            notes.append(DiagnosticNote(NoteCode.COLUMN_RENAMED, text))
    return notes
