"""`Table` and `Column`: cells with their headers and their line or row numbers in the source."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import polars as pl

from leafwise.core.arrays import BoolArray, IntArray
from leafwise.core.errors import BadInput
from leafwise.tabular.diagnostics import DiagnosticNote, NoteCode, NoteTemplate
from leafwise.tabular.frames import Frame, get_column_names, get_unnamed_column

PositionUnit = Literal["line", "row"]

POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)

_MISSING_VALUE_PATTERN = r"(?i)^(?:[-–—]+|#?n/a|na|nan|null)$"
TOTAL_LABEL_PATTERN = (
    r"(?i)^(?:(?:grand |sub-?)?totals?|sum|summe|gesamt(?:ergebnis)?|totale|totaal)\s*(?::|$|[-–] )"
    r"|\|\s*total$"
)
ALL_LABEL_PATTERN = r"(?i)^all$"  # in a pivot table, this label may mark a subtotal
_MAX_QUOTED_LENGTH = 60


@dataclass(frozen=True)
class Column:
    """One column's cells. Text is stripped of outer whitespace, and an empty cell is null."""

    header: str
    cells: pl.Series
    positions: IntArray  # each row's line or row number in the source, from 1
    position_unit: PositionUnit
    source_cells: pl.Series | None = None  # floats or decimals, before their cast to Float64

    @property
    def is_text(self) -> bool:
        return self.cells.dtype == pl.String

    def filter_rows(self, mask: BoolArray) -> Self:
        return replace(
            self,
            cells=self.cells.filter(mask),
            positions=self.positions[mask],
            source_cells=None if self.source_cells is None else self.source_cells.filter(mask),
        )

    def get_match_mask(self, pattern: str) -> BoolArray:
        """Return a mask of the text cells that contain the regular expression `pattern`."""
        if not self.is_text:
            return np.zeros(len(self.cells), bool)
        return self.cells.str.contains(pattern).fill_null(False).to_numpy()

    def get_blank_mask(self) -> BoolArray:
        """Return a mask of the cells that are empty or contain a placeholder such as `n/a`.

        Match the cells against the spec's names first, since `NA` may be a level.
        """
        is_null: BoolArray = self.cells.is_null().to_numpy()
        return is_null | self.get_match_mask(_MISSING_VALUE_PATTERN)

    def format_position(self, row: int) -> str:
        return f"{self.position_unit} {self.positions[row]}"

    def create_row_error(self, row: int, problem: str) -> BadInput:
        return self.create_position_error(self.positions[row], problem)

    def create_position_error(self, position: int, problem: str) -> BadInput:
        return BadInput(f"{self.position_unit} {position}, column {self.header!r}: {problem}")

    def reject_cells(self, is_invalid: BoolArray, problem: str) -> None:
        """Raise `BadInput` for the first cell that `is_invalid` selects, if there is one.

        `problem` follows the cell's value in the message, as in "is not a number".
        """
        if is_invalid.any():
            row = int(is_invalid.argmax())
            cell = self.cells[row]
            value = "a blank" if cell is None else quote_cell(cell)
            raise self.create_row_error(row, f"{value} {problem}")

    def create_notes(
        self, code: NoteCode, mask: BoolArray, text: str, **amounts: float
    ) -> list[DiagnosticNote]:
        """Return one note on the selected rows, or no note if no row is selected.

        Args:
            code: The note's code.
            mask: Selects the rows.
            text: The note's text, with the placeholders of `NoteTemplate`.
            **amounts: The value of each named placeholder. The amount `row` is added.
        """
        if not mask.any():
            return []
        examples = []
        if "{examples}" in text:
            distinct_cells = self.cells.filter(mask).unique(maintain_order=True)
            examples = [quote_cell(cell) for cell in distinct_cells.head()]
        positions = self.positions[mask]
        amounts = {"row": len(positions), **amounts}
        template = NoteTemplate(
            text, amounts, self.position_unit, positions[:10].tolist(), examples
        )
        return [DiagnosticNote(code, template)]


@dataclass(frozen=True)
class Table:
    """The common representation of all formats. Headers may be blank or duplicated."""

    frame: Frame
    headers: list[str]
    positions: IntArray  # each row's line or row number in the source, from 1
    position_unit: PositionUnit
    defaults_to_decimal_point: bool = True  # True if the format implies that 1.234 is a fraction
    notes: tuple[DiagnosticNote, ...] = ()
    titles: Sequence[str] = ()  # the rows above the header row
    decimal_marks: set[str] = field(default_factory=set)  # shared by all chunks of a file
    has_types: bool = True  # False if the format does not distinguish numbers from text

    @classmethod
    def from_frame(cls, frame: Frame) -> Self:
        if isinstance(frame, pl.LazyFrame):
            raise BadInput("expected a DataFrame, not a LazyFrame; call .collect() on it")
        return cls(frame, get_column_names(frame), np.arange(1, len(frame) + 1), "row")

    def get_column(self, index: int, *, keep_times: bool = False) -> Column:
        """Return column `index` as numbers or booleans if it has such a type, or else as text.

        With `keep_times`, dates and datetimes keep their type too.
        """
        header = self.headers[index].strip()
        source_cells = None
        try:
            cells = get_unnamed_column(self.frame, index, keep_times=keep_times)
            is_time = keep_times and cells.dtype in (pl.Date, pl.Datetime)
            if cells.dtype.is_float() or cells.dtype.is_decimal():
                source_cells = cells
                cells = cells.cast(pl.Float64).fill_nan(None)
            elif not (is_time or cells.dtype.is_integer() or cells.dtype == pl.Boolean):
                cells = cells.cast(pl.String).str.strip_chars().replace("", None)
        except pl.exceptions.PolarsError, TypeError, ValueError, OverflowError:
            raise BadInput(
                f"column {header!r} holds lists or other objects; give it plain text or numbers"
            ) from None
        return Column(header, cells, self.positions, self.position_unit, source_cells)


def quote_cell(cell: object) -> str:
    """Return `repr(cell)` for a message, with long text truncated."""
    if isinstance(cell, str) and len(cell) > _MAX_QUOTED_LENGTH:
        return repr(cell[:_MAX_QUOTED_LENGTH] + "…")
    return repr(cell)


@contextmanager
def prefix_errors_with_path(path: str | Path) -> Iterator[None]:
    """Prefix `path` to the message of any `BadInput` that the block raises."""
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{path}: {error}") from None
