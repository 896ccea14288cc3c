"""Parsing of time columns: datetimes, dates, text, Unix times and spreadsheet serial numbers."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import numpy as np
import polars as pl

from leafwise.core.arrays import BoolArray, FloatArray
from leafwise.tabular.dates import DATE_PATTERN, SERIAL_DATE_EPOCH, parse_date
from leafwise.tabular.table import Column

SECOND = 1e6
DAY = 86_400 * SECOND
"""Times are in microseconds since 1970 in UTC, which a float holds exactly."""

_UNIX_EPOCH = date(1970, 1, 1)
_SERIAL_DAY_RANGE = (30_000, 70_000)  # the years 1982 to 2091
_UNIX_SECOND_RANGE = (3e8, 1e10)  # the years 1979 to 2286
_TEXT_PATTERN = (
    rf"(?i)^(?:[a-z]{{3,9}},? )?(?<date>{DATE_PATTERN})"
    r"(?:(?:T|,? +)(?<hour>[01]?\d|2[0-3]):(?<minute>[0-5]\d)(?::(?<second>[0-5]\d(?:\.\d+)?))?"
    r"(?:\s?(?<meridiem>[ap])m)?"
    r" ?(?:Z|UTC|GMT)?(?:(?<sign>[-+])(?<zone_hour>[01]?\d):?(?<zone_minute>[0-5]\d)?)?)?$"
)
_ROUNDED_NUMBER_PATTERN = r"(?i)^\d(?:[.,]\d{1,7})?e\+?(?:0?9|1\d)$"
_FORMAT_HINT = "write times as 2027-01-31 14:30:00, with any time zone as +01:00"


@dataclass(frozen=True)
class Timestamps:
    """The interval in which each time lies: an instant, or a day if the cell has only a date."""

    starts: FloatArray  # NaN where blank
    is_date: BoolArray

    @property
    def ends(self) -> FloatArray:
        return self.starts + DAY * self.is_date

    def is_after(self, time: float) -> BoolArray:
        """Return a mask of the intervals that lie after `time`, as a day that starts then does."""
        return np.where(self.is_date, self.starts >= time, self.starts > time)


class TimestampParser:
    """Parses the time columns of one file. A time with no zone is in UTC.

    Whether `01/02/2027` has the day or the month first follows from all columns parsed so far.
    """

    def __init__(self) -> None:
        self._day_first_options = [False, True]

    def parse_columns(self, *columns: Column) -> list[Timestamps]:
        """Return the times in each of `columns`. Raises `BadInput` for an invalid cell."""
        fields = [_extract_fields(column) if column.is_text else None for column in columns]
        for column, frame in zip(columns, fields, strict=True):
            if frame is not None:
                self._narrow_date_order(column, frame["date"])
        return list(map(self._parse_column, columns, fields, strict=True))

    def _narrow_date_order(self, column: Column, dates: pl.Series) -> None:
        for text in dates.drop_nulls().unique(maintain_order=True):
            valid = [first for first in (False, True) if _count_days(text, first) is not None]
            remaining = [first for first in self._day_first_options if first in valid]
            if not remaining:
                cause = "has the day and the month in another order than other dates"
                column.reject_cells(
                    dates.eq_missing(text).to_numpy(),
                    f"{cause if valid else 'is no date of the calendar'}; {_FORMAT_HINT}",
                )
            self._day_first_options = remaining

    def _parse_column(self, column: Column, fields: pl.DataFrame | None) -> Timestamps:
        cells = column.cells
        if cells.dtype == pl.Date or cells.dtype == pl.Datetime:
            starts = cells.dt.epoch("us").cast(pl.Float64).to_numpy()
            return Timestamps(starts, np.full(len(cells), cells.dtype == pl.Date))
        if fields is not None:
            column.reject_cells(
                column.get_match_mask(_ROUNDED_NUMBER_PATTERN),
                "was rounded by a spreadsheet; format the column as a number, and save it again",
            )
            cells = cells.str.replace(",", ".", literal=True)
        starts, is_date = _convert_numbers(cells.cast(pl.Float64, strict=False).to_numpy())
        if fields is not None:
            is_text = fields["date"].is_not_null().to_numpy()
            day_starts = self._parse_dates(column, fields["date"])
            starts = np.where(is_text, day_starts + _compute_day_offsets(fields), starts)
            is_date = np.where(is_text, fields["hour"].is_null().to_numpy(), is_date)
        if (is_missing := np.isnan(starts)).any():
            column.reject_cells(
                is_missing & ~column.get_blank_mask(),
                f"is not a date, a date with a time, or a Unix time; {_FORMAT_HINT}",
            )
        return Timestamps(starts, is_date)

    def _parse_dates(self, column: Column, dates: pl.Series) -> FloatArray:
        days_by_text = {}
        for text in dates.drop_nulls().unique(maintain_order=True):
            days = {_count_days(text, first) for first in self._day_first_options}
            if len(days) > 1:
                column.reject_cells(
                    dates.eq_missing(text).to_numpy(),
                    f"may have the day or the month first; {_FORMAT_HINT}",
                )
            days_by_text[text] = days.pop()
        days_since_epoch = dates.replace_strict(days_by_text, default=None).cast(pl.Float64)
        return (days_since_epoch * DAY).to_numpy()


def _extract_fields(column: Column) -> pl.DataFrame:
    return column.cells.str.extract_groups(_TEXT_PATTERN).struct.unnest()


def _count_days(text: str, is_day_first: bool) -> int | None:
    """Return the days from 1970 to the date `text`, or None if it is invalid."""
    with suppress(ValueError):
        return (parse_date(text, is_day_first) - _UNIX_EPOCH).days
    return None


def _compute_day_offsets(fields: pl.DataFrame) -> FloatArray:
    """Return the time since midnight in UTC of each row's date."""
    hour, minute, second, zone_hour, zone_minute = (
        pl.col(name).cast(pl.Float64).fill_null(0)
        for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    meridiem = pl.col("meridiem").str.to_lowercase()
    hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "p"))
    zone_minutes = (60 * zone_hour + zone_minute) * pl.when(sign="-").then(-1).otherwise(1)
    seconds = 60 * (60 * hour + minute - zone_minutes) + second
    return fields.select((seconds * SECOND).round()).to_series().to_numpy()


def _convert_numbers(numbers: FloatArray) -> tuple[FloatArray, BoolArray]:
    """Return the fields of `Timestamps`. Each number's magnitude identifies its unit."""
    starts = np.full(len(numbers), np.nan)
    low, high = _UNIX_SECOND_RANGE
    for units_per_second in (1, 1e3, 1e6, 1e9):
        is_unix = (numbers >= low * units_per_second) & (numbers < high * units_per_second)
        starts[is_unix] = np.round(numbers[is_unix] * (SECOND / units_per_second))
    is_serial = (numbers >= _SERIAL_DAY_RANGE[0]) & (numbers < _SERIAL_DAY_RANGE[1])
    serial_days = numbers[is_serial] - (_UNIX_EPOCH - SERIAL_DATE_EPOCH).days
    starts[is_serial] = np.round(serial_days * (DAY / SECOND)) * SECOND
    is_integer = numbers == np.floor(numbers)
    is_compact = is_integer & (numbers >= 1970_01_01) & (numbers <= 2999_12_31)
    compact_texts = pl.Series(numbers[is_compact].astype(np.int64)).cast(pl.String)
    compact_dates = compact_texts.str.to_date("%Y%m%d", strict=False)
    starts[is_compact] = compact_dates.dt.epoch("us").to_numpy()
    return starts, is_compact | (is_serial & is_integer)
