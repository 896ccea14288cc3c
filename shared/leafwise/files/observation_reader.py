"""Conversion of tables to `Observations`: runs the stages that `leafwise.files` lists."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.data.observations import Observations
from leafwise.experiment import Experiment
from leafwise.files.ad_exports import (
    estimate_view_frequency,
    find_reporting_dates,
    reject_mixed_result_types,
)
from leafwise.files.column_parser import ColumnParser
from leafwise.files.column_roles import (
    find_columns,
    get_expected_headers,
    get_unique_column,
    is_assignment_output,
    is_export,
    resolve_native_headers,
)
from leafwise.files.export_columns import ExportColumns
from leafwise.files.money_columns import find_export_money_columns
from leafwise.files.name_matching import parse_offer_column
from leafwise.files.planned_ad_sets import PlannedAdSets
from leafwise.files.repeat_trials import ConversionPairCounter, RepeatMarker, needs_marking
from leafwise.files.row_selection import narrow_mask, select_data_rows
from leafwise.files.row_validation import (
    cap_conversions,
    reassign_orphan_conversions,
)
from leafwise.files.trial_times import AsOf, Cutoff, TrialTimeReader, find_time_columns
from leafwise.files.unit_index import UnitIndex
from leafwise.tabular.dates import DateRange
from leafwise.tabular.diagnostics import DiagnosticNote, NoteCode, NoteTemplate
from leafwise.tabular.formats import ProgressCallback, read_table_chunks
from leafwise.tabular.frames import Frame
from leafwise.tabular.headers import normalize_header
from leafwise.tabular.table import Column, Table, prefix_errors_with_path

type TableReader = Callable[[], Iterable[Table]]
"""Returns the chunks of one input, from its start on each call."""

_DUPLICATE_UNIT_HINT = ", in the same batch; a unit counts once in a batch, so keep one of the two"
_FRESH_DRAW_HINT = ", or set `assignment_ttl: 0s` if each row's offer was resampled"


def read_history(experiment: Experiment, path: str | Path, *, as_of: AsOf = None) -> Observations:
    """Read the observations of a past experiment from a file.

    Args:
        experiment: The spec that defines the offers, the covariates and any custom headers.
        path: A CSV, TSV, JSON Lines, Parquet or xlsx file, optionally gzipped.
        as_of: The time up to which the file is complete, as for `leafwise.fit`.

    Returns:
        The data rows. Their `notes` say what was read, inferred and skipped.

    Raises:
        BadInput: The file is invalid. The message names it, and any invalid cell's line and column.
    """
    cutoff = Cutoff.from_argument(as_of)
    with prefix_errors_with_path(path):
        return _read_observations(experiment, create_file_reader(experiment, Path(path)), cutoff)


def history_from_frame(experiment: Experiment, frame: Frame, *, as_of: AsOf = None) -> Observations:
    """Read the observations of a past experiment from a data frame.

    Args:
        experiment: The spec that defines the offers, the covariates and any custom headers.
        frame: A polars or pandas data frame, with the columns that `read_history` expects.
        as_of: The time up to which the frame is complete, as for `leafwise.fit`.

    Raises:
        BadInput: The frame is invalid. The message numbers rows from 1.
    """
    cutoff = Cutoff.from_argument(as_of)
    return _read_observations(experiment, create_frame_reader(experiment, frame), cutoff)


def create_file_reader(
    experiment: Experiment, path: Path, progress: ProgressCallback = float
) -> TableReader:
    """Return a reader of `path` that detects the header row by the headers of `experiment`."""
    headers = [*get_expected_headers(experiment).values(), "ad_set_name"]
    read_tables = partial(read_table_chunks, headers, path, progress)
    if path.is_file():
        return read_tables
    return list(read_tables()).copy  # a pipe can be read only once


def create_frame_reader(experiment: Experiment, frame: Frame) -> TableReader:
    """Return a reader of `frame`. If it has no columns, the table gets the expected headers."""
    table = Table.from_frame(frame)
    if not table.headers:
        header_by_role = get_expected_headers(experiment)
        roles = ["offer", *(covariate.name for covariate in experiment.covariates)]
        roles += [*experiment.columns, "converted", "impressions", "conversions"]
        schema = {header_by_role[role]: pl.String for role in roles}
        table = Table.from_frame(pl.DataFrame(schema=schema))
    return [table].copy


def _read_observations(
    experiment: Experiment, read_tables: TableReader, cutoff: Cutoff
) -> Observations:
    units = UnitIndex()
    chunks = list(index_observation_chunks(experiment, read_tables(), units, cutoff))
    if needs_marking(experiment, units, units.repeated_hashes):
        marker = RepeatMarker(experiment, units.repeated_hashes, [(units, 0)])
        chunks.clear()
        chunks += parse_observation_chunks(experiment, read_tables(), marker.mark_rows, cutoff)
    return Observations.concatenate(chunks)


def index_observation_chunks(
    experiment: Experiment, tables: Iterable[Table], units: UnitIndex, cutoff: Cutoff
) -> Iterator[Observations]:
    """Yield the rows of each table, and add their ids to `units`.

    Only an export's repeat trials are marked. After the last table, raise `BadInput` if a unit is
    duplicated within a batch.
    """
    pair_counter = ConversionPairCounter()

    def index_units(rows: Observations, column: Column) -> Observations:
        units.add_rows(experiment, rows, column)
        return pair_counter.add_pairs(rows, column) if units.is_export else rows

    yield from parse_observation_chunks(experiment, tables, index_units, cutoff)
    if units.is_export:
        units.reject_duplicates(_DUPLICATE_UNIT_HINT)
    elif experiment.assignment_ttl_seconds > 0:
        units.reject_duplicates(_DUPLICATE_UNIT_HINT + _FRESH_DRAW_HINT)


def parse_observation_chunks(
    experiment: Experiment,
    tables: Iterable[Table],
    process_units: Callable[[Observations, Column], Observations],
    cutoff: Cutoff,
) -> Iterator[Observations]:
    """Yield the validated rows of each table.

    Args:
        experiment: The spec.
        tables: The chunks of one input.
        process_units: Takes a chunk's parsed rows and their unit ids, if it has any, and returns
            the rows to continue with.
        cutoff: The time up to which the input is complete.
    """
    time_reader = TrialTimeReader(experiment, cutoff)
    for source_table in tables:
        resolved, table = resolve_native_headers(experiment, source_table)
        rows = _select_rows(resolved, table, cutoff)
        parsed = _parse_rows(resolved, table, rows)
        if rows.time_columns:
            parsed, is_decided = time_reader.apply_times(
                parsed, rows.time_columns, is_attributed=is_export(table)
            )
            if not is_decided.all():
                parsed, rows = parsed.filter_rows(is_decided), rows.filter_rows(is_decided)
        export = None
        if parsed.is_per_unit and is_export(table):
            export = ExportColumns(resolved, table, rows.is_data)
            parsed = export.add_trial_fields(parsed)
        if "unit_id" in rows.columns:
            parsed = process_units(parsed, rows.columns["unit_id"])
        secondary = _parse_secondary_goals(resolved, table, rows, parsed)
        observations = _validate_rows(replace(parsed, secondary=secondary), rows.columns["offer"])
        if export:
            observations = export.separate_observations(observations, rows.is_data)
        yield _separate_parts(experiment, _add_summary_note(observations, len(parsed)))


def _parse_secondary_goals(
    experiment: Experiment, table: Table, rows: _SelectedRows, parsed: Observations
) -> dict[str, FloatArray]:
    """Parse and validate each secondary goal's column, in the role of the outcome."""
    keys = list(map(normalize_header, table.headers))
    conversions_by_goal = {}
    for goal in experiment.secondary_goals:
        header = experiment.columns.get(goal, goal)
        if normalize_header(header) not in keys:
            continue
        column = get_unique_column(table, keys, header)
        if parsed.is_per_unit:
            parser = ColumnParser((), table, {"converted": column.filter_rows(rows.is_data)})
            _, conversions = parser.parse_outcomes()
        else:
            reject_mixed_result_types(table, column)
            parser = ColumnParser((), table, {"conversions": column.filter_rows(rows.is_data)})
            conversions = parser.parse_counts("conversions")
        goal_rows = replace(parsed, conversions=conversions, value=None, valued_conversions=None)
        conversions_by_goal[goal] = _validate_rows(goal_rows, rows.columns["offer"]).conversions
    return conversions_by_goal


@dataclass(frozen=True)
class _SelectedRows:
    """A table's data rows, with the metadata that also depends on the skipped rows."""

    columns: dict[str, Column]  # by role or covariate name
    time_columns: dict[str, Column]  # by role
    is_data: BoolArray  # selects them in the table
    offer: IntArray
    is_planned: bool
    view_frequency: float
    dates: DateRange | None
    notes: list[DiagnosticNote]

    def filter_rows(self, mask: BoolArray) -> _SelectedRows:
        return replace(
            self,
            columns=_filter_columns(self.columns, mask),
            time_columns=_filter_columns(self.time_columns, mask),
            is_data=narrow_mask(self.is_data, mask),
            offer=self.offer[mask],
        )


def _filter_columns(columns: dict[str, Column], mask: BoolArray) -> dict[str, Column]:
    if mask.all():
        return columns
    return {role: column.filter_rows(mask) for role, column in columns.items()}


def _select_rows(experiment: Experiment, table: Table, cutoff: Cutoff) -> _SelectedRows:
    """Find the column of each role, and filter it to the data rows."""
    row_count = len(table.positions)
    ad_sets = PlannedAdSets.from_table(experiment, table)
    time_columns = find_time_columns(experiment, table, cutoff)
    implied_roles = list(ad_sets.columns_by_role) if ad_sets else []
    if (
        "converted_at" in time_columns
        and get_expected_headers(experiment)["converted"] == "converted"
    ):
        implied_roles.append("converted")
    columns, notes = find_columns(experiment, table, implied_roles)
    if "conversions" in columns:
        money_columns, money_notes = find_export_money_columns(experiment, table, columns)
        columns |= money_columns
        notes += money_notes
    is_outcome_implied = not {"converted", "conversions"} & columns.keys()
    if is_outcome_implied:
        has_time = pl.Series(~time_columns["converted_at"].get_blank_mask())
        cells = has_time.zip_with(has_time, has_time.clear(row_count))
        columns["converted"] = replace(time_columns["converted_at"], cells=cells, source_cells=None)
    elif "decided_at" not in time_columns:
        time_columns = {}
    is_unplanned = np.zeros(row_count, bool)
    if ad_sets:
        columns, is_unplanned, ad_set_notes = ad_sets.merge_columns(experiment, columns)
        notes += ad_set_notes
    for name in (covariate.name for covariate in experiment.covariates):
        if name not in columns:
            columns[name] = replace(columns["offer"], cells=columns["offer"].cells.clear(row_count))
            text = f"No ad set's name or column gives {name!r}, so it is missing for everyone."
            notes.append(DiagnosticNote(NoteCode.COLUMN_MISSING, text))

    offer = parse_offer_column(experiment, columns["offer"])
    is_data, row_notes = select_data_rows(experiment, table, columns, offer, is_unplanned)

    is_per_unit = "converted" in columns
    dates = find_reporting_dates(experiment, table, is_per_unit=is_per_unit)
    view_frequency = 1.0
    if not is_per_unit and is_data.any():
        reject_mixed_result_types(table, columns["conversions"])
        view_frequency, frequency_note = estimate_view_frequency(
            experiment, table, columns["impressions"], is_data, is_export=bool(ad_sets or dates)
        )
        notes.append(frequency_note)

    if is_outcome_implied:  # its blanks identified the rows to skip, and need no note
        columns["converted"] = replace(columns["converted"], cells=has_time)
    return _SelectedRows(
        columns=_filter_columns(columns, is_data),
        time_columns=_filter_columns(time_columns, is_data),
        is_data=is_data,
        offer=np.nan_to_num(offer[is_data], nan=experiment.no_offer_index).astype(np.int64),
        is_planned=ad_sets is not None,
        view_frequency=view_frequency,
        dates=dates,
        notes=[*table.notes, *notes, *row_notes],
    )


def _parse_rows(experiment: Experiment, table: Table, rows: _SelectedRows) -> Observations:
    """Parse each role's cells into an array. Raises `BadInput` for an invalid cell."""
    columns = rows.columns
    parser = ColumnParser(experiment.covariates, table, columns)
    units, conversions = parser.parse_outcomes()
    value, valued_conversions = parser.parse_conversion_values(conversions)
    has_no_offer = rows.offer == experiment.no_offer_index
    # The order of the arguments is the order of the errors and of `parser.notes`.
    return Observations(
        batch=parser.parse_batches(allow_blanks=has_no_offer),
        covariates=parser.parse_covariates(),
        offer=rows.offer,
        randomized=parser.parse_booleans("randomized") if "randomized" in columns else None,
        probability=parser.parse_probabilities(allow_blanks=has_no_offer | is_export(table)),
        units=units,
        conversions=conversions,
        spend=parser.parse_spend(),
        value=value,
        valued_conversions=valued_conversions,
        diagnostics=(*rows.notes, *parser.notes),
        shown=parser.parse_booleans("was_shown") if "was_shown" in columns else None,
        restricted=parser.parse_booleans("was_restricted") if "was_restricted" in columns else None,
        has_fresh_draws=experiment.assignment_ttl_seconds == 0 or is_assignment_output(table),
        has_batches="batch" in columns and not columns["batch"].get_blank_mask().all(),
        is_per_unit="converted" in columns,
        is_planned=rows.is_planned,
        view_frequency=rows.view_frequency,
        dates=rows.dates,
    )


def _validate_rows(parsed: Observations, offer_column: Column) -> Observations:
    """Correct excess conversions."""
    return cap_conversions(reassign_orphan_conversions(parsed, offer_column), offer_column)


def _separate_parts(experiment: Experiment, rows: Observations) -> Observations:
    """Move the pending rows to `pending`, and the mature ones with no offer to `no_offer`."""
    pending = None
    if rows.age is not None and (rows.age < 1).any():
        rows, pending = rows.partition_rows(lambda part: np.asarray(part.age == 1))
    if any((part.offer == experiment.no_offer_index).any() for part in rows.iterate_mature_parts()):
        rows, no_offer = rows.partition_rows(lambda part: part.offer != experiment.no_offer_index)
        rows = replace(rows, no_offer=no_offer)
    return replace(rows, pending=pending)


def _add_summary_note(observations: Observations, row_count: int) -> Observations:
    noun = "unit" if observations.is_repeat is None else "trial"
    template = NoteTemplate(
        f"Read {{row}}, one per {noun if observations.is_per_unit else 'group'}: "
        f"{{{noun}}} and {{conversion}}.",
        {
            "row": row_count,
            noun: observations.units.sum(),
            "conversion": observations.conversions.sum(),
        },
    )
    summary = DiagnosticNote(NoteCode.READ_SUMMARY, template)
    return replace(observations, diagnostics=(summary, *observations.diagnostics))
