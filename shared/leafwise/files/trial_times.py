"""The columns `decided_at` and `converted_at`, which say what was known of each trial `as_of`."""

import time
from dataclasses import dataclass, replace
from datetime import date
from typing import Self

import numpy as np
import polars as pl

from leafwise.core.arrays import BoolArray, FloatArray
from leafwise.core.errors import BadInput, format_parameter
from leafwise.data.observations import Observations
from leafwise.data.window_fractions import round_window_fractions
from leafwise.experiment import Experiment
from leafwise.experiment.partial_spec import TIME_COLUMN_ROLES
from leafwise.files.column_roles import get_unique_column, is_export
from leafwise.tabular.diagnostics import DiagnosticNote, NoteCode, quote_in_template
from leafwise.tabular.headers import normalize_header
from leafwise.tabular.table import Column, Table
from leafwise.tabular.timestamps import SECOND, TimestampParser, Timestamps

type AsOf = date | str | float | None
"""A datetime, a date, `now`, or a cell of a time column. None leaves the choice to the reader."""

_MAX_CLOCK_SKEW = 60 * SECOND  # as in the ledger
_MAX_EARLY_CONVERSIONS = 10  # more are an error, if they are also the majority


@dataclass(frozen=True)
class Cutoff:
    """The time up to which the inputs of one command are complete."""

    time: float  # as in `Timestamps`
    is_explicit: bool  # if False, `time` is the current time

    @classmethod
    def from_argument(cls, as_of: AsOf) -> Self:
        """Parse `as_of`. A date means its start, in UTC. Raises `BadInput`."""
        if as_of is None or as_of == "now":
            return cls(time.time() * SECOND, as_of is not None)
        column = Column("as_of", pl.Series([str(as_of).strip()]), np.ones(1, np.int64), "row")
        try:
            column.reject_cells(column.get_blank_mask(), "is not a date or a time")
            (times,) = TimestampParser().parse_columns(column)
        except BadInput as error:
            problem = str(error).partition(": ")[2]
            raise BadInput(f"{format_parameter('as_of')}: {problem}") from None
        return cls(float(times.starts[0]), is_explicit=True)


def find_time_columns(experiment: Experiment, table: Table, cutoff: Cutoff) -> dict[str, Column]:
    """Return the time columns by role, or none if the rows are final whatever their times.

    Raises:
        BadInput: `cutoff` is explicit, and no column has the decisions' times.
    """
    names = [*(covariate.name for covariate in experiment.covariates), *experiment.secondary_goals]
    used_keys = {normalize_header(experiment.columns.get(name, name)) for name in names}
    keys = list(map(normalize_header, table.headers))
    headers = {}
    for role in TIME_COLUMN_ROLES:
        header = role if role in names else experiment.columns.get(role, role)
        if role in names and is_export(table):
            header = f"leafwise_{role}"
        elif role in names or (role in used_keys and role not in experiment.columns):
            continue
        if normalize_header(header) in keys:
            headers[role] = header
    if not cutoff.is_explicit and (is_export(table) or "converted_at" not in headers):
        return {}
    is_reported_later = "decided_at" in experiment.columns and "decided_at" not in names
    if (
        cutoff.is_explicit
        and not ("decided_at" in headers or is_reported_later)
        and len(table.frame)
    ):
        raise BadInput(
            f"{format_parameter('as_of')} needs the time of each row's decision, but there is no "
            "column for `decided_at`; add one, or give its header in the spec, as "
            "`columns: {decided_at: HEADER}`"
        )
    return {
        role: get_unique_column(table, keys, header, keep_times=True)
        for role, header in headers.items()
    }


class TrialTimeReader:
    """Applies the time columns to the chunks of one input."""

    def __init__(self, experiment: Experiment, cutoff: Cutoff) -> None:
        self._experiment = experiment
        self._cutoff = cutoff
        self._window = experiment.window_seconds * SECOND
        self._parser = TimestampParser()

    def apply_times(
        self, rows: Observations, columns: dict[str, Column], *, is_attributed: bool
    ) -> tuple[Observations, BoolArray]:
        """Return `rows` as they were known at the cutoff, and a mask of those decided by then.

        Args:
            rows: The parsed data rows, with and without an offer.
            columns: The result of `find_time_columns`, filtered to `rows`.
            is_attributed: Whether every conversion is known to belong to its row, however late.

        Raises:
            BadInput: A time is invalid, missing, or in the future without an explicit cutoff.
        """
        decided_column, converted_column = columns.get("decided_at"), columns.get("converted_at")
        notes: list[DiagnosticNote] = []
        if converted_column:
            converted_column, notes = _clear_unconverted_cells(converted_column, rows)
        if decided_column is None:
            self._parser.parse_columns(*filter(None, [converted_column]))  # rejects invalid cells
            return rows, np.ones(len(rows), bool)
        decided, *converted = self._parser.parse_columns(
            *filter(None, [decided_column, converted_column])
        )
        decided = self._fill_decision_times(decided, decided_column, rows)
        is_future = self._find_future_rows(decided, decided_column)
        notes += decided_column.create_notes(
            NoteCode.ROWS_SKIPPED,
            is_future,
            f"Left out {{}} decided after `{format_parameter('as_of')}`.",
        )
        ages = np.maximum(self._cutoff.time - self._compute_midpoints(decided), 0) / self._window
        is_pending = ages < 1
        rows = replace(rows, age=np.where(is_pending, round_window_fractions(ages), 1.0))
        notes += decided_column.create_notes(
            NoteCode.ROWS_PENDING, is_pending & ~is_future, self._describe_pending(bool(converted))
        )
        rows = rows.add_notes(notes)
        if converted_column:
            is_future_conversion = self._find_future_rows(converted[0], converted_column)
            reasons = {f"after `{format_parameter('as_of')}`": is_future_conversion}
            if not is_attributed:
                reasons |= self._find_unattributed(decided, converted[0], converted_column)
            for reason, mask in reasons.items():
                rows = _remove_conversions(rows, converted_column, mask & ~is_future, reason)
            delays = np.minimum(self._compute_delays(decided, converted[0]) / self._window, ages)
            delays = np.where(rows.conversions > 0, round_window_fractions(delays), np.nan)
            rows = replace(rows, delay=delays)
        return rows, ~is_future

    def _describe_pending(self, has_conversion_times: bool) -> str:
        text = f"The window of {self._experiment.window} is still open in {{}}. "
        if not self._experiment.learns_from_open_windows:
            return text + "The model, the totals and the tests leave them out."
        if has_conversion_times:
            return text + "The model learns from them; the totals and the tests leave them out."
        return text + "They are left out; with a column `converted_at`, the model learns from them."

    def _fill_decision_times(
        self, times: Timestamps, column: Column, rows: Observations
    ) -> Timestamps:
        """Give a unit with no offer and no time the median time of its batch."""
        is_blank = np.isnan(times.starts)
        if not is_blank.any():
            return times
        frame = pl.DataFrame({"start": times.starts, "is_date": times.is_date, "batch": rows.batch})
        start = pl.col("start").fill_nan(None)
        filled = frame.select(
            start.fill_null(start.quantile(0.5, "lower").over("batch")),
            pl.col("is_date") | (start.is_null() & pl.col("is_date").any().over("batch")),
        )
        starts = filled["start"].to_numpy()
        column.reject_cells(
            (is_blank & (rows.offer != self._experiment.no_offer_index)) | np.isnan(starts),
            "is not a time; give the time at which the row's offer was decided",
        )
        return Timestamps(starts, filled["is_date"].to_numpy())

    def _find_future_rows(self, times: Timestamps, column: Column) -> BoolArray:
        if self._cutoff.is_explicit:
            return times.is_after(self._cutoff.time)
        column.reject_cells(
            times.is_after(self._cutoff.time + _MAX_CLOCK_SKEW),
            "is in the future, where a time with no zone is in UTC; pass "
            f"`{format_parameter('as_of')}` with the time up to which the data is complete",
        )
        return np.zeros(len(times.starts), bool)

    def _find_unattributed(
        self, decided: Timestamps, converted: Timestamps, column: Column
    ) -> dict[str, BoolArray]:
        """Return, by reason, the conversions that cannot be within their row's window."""
        is_early = converted.ends + _MAX_CLOCK_SKEW * ~converted.is_date < decided.starts
        is_early |= converted.is_date & (converted.ends == decided.starts)
        if is_early.sum() > max(np.sum(~np.isnan(converted.starts)) / 2, _MAX_EARLY_CONVERSIONS):
            column.reject_cells(
                is_early,
                "is before the row's decision, as most conversions are; check that the two time "
                "columns are not swapped, and have the same time zone",
            )
        min_delays = converted.starts - decided.ends
        is_late = min_delays > self._window
        is_late |= (decided.is_date | converted.is_date) & (min_delays == self._window)
        return {
            "before the decision": is_early,
            f"over {self._experiment.window}, the `window`, after the decision": is_late,
        }

    def _compute_midpoints(self, times: Timestamps) -> FloatArray:
        return (times.starts + np.minimum(times.ends, self._cutoff.time)) / 2

    def _compute_delays(self, decided: Timestamps, converted: Timestamps) -> FloatArray:
        """Return each mean delay, if the times are uniform in their intervals and in order."""
        converted_ends = np.minimum(converted.ends, self._cutoff.time)
        decided_ends = np.minimum(decided.ends, converted_ends)
        converted_starts = np.maximum(converted.starts, decided.starts)
        delays = (converted_starts + converted_ends - decided.starts - decided_ends) / 2
        is_same_day = decided.is_date & converted.is_date & (decided.starts == converted.starts)
        return np.where(is_same_day, (converted_ends - decided.starts) / 3, delays)


def _clear_unconverted_cells(
    column: Column, rows: Observations
) -> tuple[Column, list[DiagnosticNote]]:
    """Return `column` with a blank in each row that has no conversion, and notes on conflicts."""
    is_blank, is_converted = column.get_blank_mask(), rows.conversions > 0
    header = quote_in_template(column.header)
    notes = [
        *column.create_notes(
            NoteCode.DEFAULT_VALUE_USED,
            ~is_blank & ~is_converted,
            f"In {{}} with no conversion, ignored {header}.",
        ),
        *column.create_notes(
            NoteCode.DEFAULT_VALUE_USED,
            is_blank & is_converted,
            f"Counted the conversion in {{}} with a blank {header}, with an unknown delay.",
        ),
    ]
    cells = column.cells.zip_with(pl.Series(is_converted), column.cells.clear(len(rows)))
    return replace(column, cells=cells), notes


def _remove_conversions(
    rows: Observations, column: Column, mask: BoolArray, reason: str
) -> Observations:
    mask = mask & (rows.conversions > 0)
    text = f"Did not count the conversion in {{}}, since it came {reason}."
    notes = column.create_notes(NoteCode.CONVERSIONS_SKIPPED, mask, text)
    return rows.scale_conversions(np.where(mask, 0.0, 1.0)).add_notes(notes) if notes else rows
