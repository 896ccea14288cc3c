"""The formats of a time column."""

from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pytest

from leafwise.core.errors import BadInput
from leafwise.tabular.table import Table
from leafwise.tabular.timestamps import SECOND, TimestampParser

TIME = datetime(2027, 1, 25, 15, 30, tzinfo=UTC)
MIDNIGHT = datetime(2027, 1, 25, tzinfo=UTC)


def get_time_column(cells, library=pl):
    frame = library.DataFrame({"at": cells})
    return Table.from_frame(frame).get_column(0, keep_times=True)


@pytest.mark.parametrize("library", [pl, pd])
@pytest.mark.parametrize(
    "cell",
    [
        TIME,
        TIME.replace(tzinfo=None),
        TIME.astimezone(timezone(timedelta(hours=-5))),
        "2027-01-25T15:30:00Z",
        "2027-01-25T15:30:00.000000+0000",
        "2027-01-25 21:00+05:30",
        "2027-01-25 10:30:00 -0500",
        "2027-01-25 15:30:00 UTC",
        "1/25/2027 3:30 PM",
        "25/01/27 15:30",
        "25.01.2027 15:30:00",
        "Mon, 25 Jan 2027 15:30:00 GMT",
        "Jan 25, 2027, 3:30:00\u202fPM",
        1_800_891_000,
        1_800_891_000_000,
        "1800891000.0",
        "46412,6458333333",
    ],
    ids=str,
)
def test_each_format_gives_same_instant(cell, library):
    (times,) = TimestampParser().parse_columns(get_time_column([cell, None], library))
    np.testing.assert_array_equal(times.starts, [TIME.timestamp() * SECOND, np.nan])
    assert not times.is_date[0]


@pytest.mark.parametrize("library", [pl, pd])
@pytest.mark.parametrize("cell", [date(2027, 1, 25), "2027-01-25", "25-Jan-27", 46412, 20270125])
def test_date_is_a_whole_day(cell, library):
    (times,) = TimestampParser().parse_columns(get_time_column([cell], library))
    assert times.starts[0] == MIDNIGHT.timestamp() * SECOND
    assert times.ends[0] == (MIDNIGHT + timedelta(1)).timestamp() * SECOND


def test_date_order_follows_other_columns_and_earlier_chunks():
    parser, ambiguous = TimestampParser(), get_time_column(["01/02/2027"])
    first, _ = parser.parse_columns(ambiguous, get_time_column(["13/02/2027"]))
    (later,) = parser.parse_columns(ambiguous)
    expected = datetime(2027, 2, 1, tzinfo=UTC).timestamp() * SECOND
    assert first.starts[0] == later.starts[0] == expected


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/01/2027", "01/02/2027 10:00"], "may have the day or the month first"),
        (["13/01/2027", "01/13/2027"], "in another order"),
        (["2027-01-31", "2027-02-30"], "is no date of the calendar"),
        (["1800891000", "1.80089E+09"], "was rounded by a spreadsheet"),
        (["2027-01-25", "2027-01-25 10:00 EST"], "is not a date"),
        ([46412, 3], "is not a date"),
    ],
)
def test_invalid_cell_names_row_and_cause(cells, cause):
    with pytest.raises(BadInput, match=f"row 2, column 'at': .*{cause}"):
        TimestampParser().parse_columns(get_time_column(cells))
