"""Reporting date ranges of exports, which are used to order files and to detect overlaps."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise
from typing import Self

import polars as pl

from leafwise.core.errors import BadInput
from leafwise.tabular.table import Column

DateBounds = tuple[date, date]

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_PATTERN = rf"(?:{'|'.join(_MONTHS)})[a-z]*\.?"
DATE_PATTERN = (
    r"(?i)\b(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)"
    rf"|{_MONTH_PATTERN}[ -]\d\d?,?[ -]\d{{4}}|\d\d?\.?[ -]{_MONTH_PATTERN},?[ -](?:\d{{4}}|\d\d))"
)
_SERIAL_DATE_PATTERN = r"^[3-6]\d{4}$"  # spreadsheet serial dates for the years 1982 to 2091
SERIAL_DATE_EPOCH = date(1899, 12, 30)


@dataclass(frozen=True)
class DateRange:
    """The first and last date of an export, under both interpretations of `01/02/2027`.

    An interpretation is None if any date is invalid under it.
    """

    month_first: DateBounds | None
    day_first: DateBounds | None
    example: str  # the location and text of one date, for error messages

    @classmethod
    def from_strings(cls, texts: Iterable[str], location: str) -> Self | None:
        """Parse `texts`, which were read at `location`. Return None if `texts` is empty."""
        distinct_texts = sorted(set(texts))
        if not distinct_texts:
            return None
        return cls(
            month_first=_parse_bounds(distinct_texts, is_day_first=False),
            day_first=_parse_bounds(distinct_texts, is_day_first=True),
            example=f"{location}: {distinct_texts[0]!r}",
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(
            month_first=_merge_bounds(self.month_first, other.month_first),
            day_first=_merge_bounds(self.day_first, other.day_first),
            example=self.example,
        )


def parse_column_dates(column: Column) -> DateRange | None:
    """Return the range of the dates in `column`, or None if it contains no date."""
    cells = column.cells.cast(pl.String)
    pattern = f"{DATE_PATTERN}|{_SERIAL_DATE_PATTERN}"
    texts = cells.unique().drop_nulls().str.extract_all(pattern).explode().drop_nulls()
    if texts.is_empty():
        return None
    example_row = int(cells.str.contains(min(texts), literal=True).arg_max() or 0)
    location = f"{column.format_position(example_row)}, column {column.header!r}"
    return DateRange.from_strings(texts, location)


def parse_title_dates(titles: Sequence[str]) -> DateRange | None:
    """Return the first date range in `titles`. Ignore a single date, often the download's."""
    if any(title.strip('" \t,;').lower() == "all time" for title in titles):
        return DateRange.from_strings(["1970-01-01", "2999-12-31"], "the title")
    for title in titles:
        texts = re.findall(DATE_PATTERN, title)
        if len(texts) == 2:
            return DateRange.from_strings(texts, "the title")
    return None


def order_by_dates(names: Sequence[str], dates: Sequence[DateRange]) -> list[int]:
    """Return the indices that sort `dates`. `names` are the files' names, for error messages.

    Raises:
        BadInput: Two ranges overlap, or the month-first and day-first interpretations disagree
            on the order or on whether there is an overlap.
    """
    interpretations = (
        [date_range.month_first for date_range in dates],
        [date_range.day_first for date_range in dates],
    )
    results = [
        _sort_bounds(names, list(filter(None, bounds))) for bounds in interpretations if all(bounds)
    ]
    if not results or (len(results) == 2 and not _is_same_result(*results)):
        name, example = next(
            (name, date_range.example)
            for name, date_range in zip(names, dates, strict=True)
            if not date_range.day_first or date_range.month_first != date_range.day_first
        )
        if results:
            cause = "may have the day or the month first"
        else:
            cause = "is not a date in the same format as the others"
        raise BadInput(f"{name}: {example} {cause}; write the dates as 2027-01-31")
    if isinstance(results[0], str):
        raise BadInput(results[0])
    return results[0]


def _merge_bounds(first: DateBounds | None, second: DateBounds | None) -> DateBounds | None:
    if not first or not second:
        return None
    return min(*first, *second), max(*first, *second)


def _parse_bounds(texts: Iterable[str], is_day_first: bool) -> DateBounds | None:
    try:
        dates = [parse_date(text, is_day_first) for text in texts]
    except ValueError:
        return None
    return min(dates), max(dates)


def parse_date(text: str, is_day_first: bool) -> date:
    """Parse `text`, or raise `ValueError`. A date with dots always has the day before the month.

    >>> parse_date("July 8, 2025", True) == parse_date("8.7.25", False) == date(2025, 7, 8)
    True
    >>> parse_date("7/8/2025", False)
    datetime.date(2025, 7, 8)
    """
    words = re.findall("[a-z]+", text.lower())
    numbers = list(map(int, re.findall(r"\d+", text)))
    if len(numbers) == 1:
        return SERIAL_DATE_EPOCH + timedelta(days=numbers[0])
    if words:
        day, year = numbers
        month = _MONTHS.index(words[0][:3]) + 1
    elif numbers[0] > 999:
        year, month, day = numbers
    elif is_day_first or "." in text:
        day, month, year = numbers
    else:
        month, day, year = numbers
    if year < 100:
        year += 2000
    return date(year, month, day)


def _sort_bounds(names: Sequence[str], bounds: Sequence[DateBounds]) -> list[int] | str:
    """Return the indices that sort `bounds`, or an error message if two of them overlap."""
    order = sorted(range(len(bounds)), key=bounds.__getitem__)
    for earlier, later in pairwise(order):
        if bounds[later][0] <= bounds[earlier][1]:
            first, second = (
                f"{names[index]} ({bounds[index][0]} to {bounds[index][1]})"
                for index in (earlier, later)
            )
            return (
                f"{first} and {second} overlap, so those days would count twice; "
                "export each day once, or give only the file that covers both"
            )
    return order


def _is_same_result(first: list[int] | str, second: list[int] | str) -> bool:
    """Return whether two results of `_sort_bounds` are the same order, or are both errors."""
    return first == second or (isinstance(first, str) and isinstance(second, str))
