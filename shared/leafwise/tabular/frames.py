"""Column access for polars and pandas frames."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from leafwise.core.errors import BadInput

if TYPE_CHECKING:
    import pandas as pd

type Frame = pl.DataFrame | pd.DataFrame


def get_column_names(frame: Frame) -> list[str]:
    """Return the column names as strings, or raise `BadInput` if `frame` is not a data frame."""
    if not hasattr(frame, "columns"):
        raise BadInput(f"expected a polars or pandas DataFrame, not {type(frame).__name__}")
    return [str(name) for name in frame.columns]


def get_unnamed_column(frame: Frame, index: int, *, keep_times: bool = False) -> pl.Series:
    """Return column `index` as an unnamed series. Converting one column needs no pyarrow.

    With `keep_times`, pandas datetimes are converted in bulk, which leaves them naive and in UTC.
    """
    if isinstance(frame, pl.DataFrame):
        return frame.to_series(index).alias("")
    column = frame.iloc[:, index]
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy(), nan_to_null=True)
    if keep_times and column.dtype.kind == "M" and "date32" not in str(column.dtype):
        return pl.Series(column.to_numpy("datetime64[us]", na_value=np.datetime64("NaT", "us")))
    codes, distinct_values = column.factorize()
    values = pl.Series([*distinct_values.tolist(), None], strict=False)
    return values.gather(codes)  # a missing value has the code -1, which selects the None


def get_unnamed_columns(frame: pl.DataFrame) -> list[pl.Series]:
    return [get_unnamed_column(frame, index) for index in range(frame.width)]
