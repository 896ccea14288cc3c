"""Notes on what a reader skipped, inferred or changed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Self

_MAX_EXAMPLES = 3


def format_count(count: float, noun: str) -> str:
    """Return `count` to at most two decimal places, then `noun` in the singular or plural."""
    number = f"{count:,.2f}".rstrip("0").rstrip(".")
    return f"{number} {noun}" if count == 1 else f"{number} {noun}s"


def quote_in_template(name: str) -> str:
    """Return `repr(name)` with its braces escaped, for use in `NoteTemplate.text`."""
    return repr(name).replace("{", "{{").replace("}", "}}")


class NoteCode(StrEnum):
    """The kind of a `DiagnosticNote`. Programs test the code, never the text."""

    READ_SUMMARY = auto()
    SHEETS_SKIPPED = auto()
    TITLE_ROWS_SKIPPED = auto()
    COLUMN_INFERRED = auto()
    COLUMN_MISSING = auto()
    COLUMN_RENAMED = auto()
    COLUMN_SKIPPED = auto()
    ROWS_SKIPPED = auto()
    ROWS_PENDING = auto()
    VIEW_FREQUENCY = auto()
    DECIMAL_MARK_INFERRED = auto()
    IDS_READ_AS_INTEGERS = auto()
    DEFAULT_VALUE_USED = auto()
    COVARIATE_MISSING = auto()
    CONVERSIONS_REASSIGNED = auto()
    CONVERSIONS_CAPPED = auto()
    CONVERSIONS_SKIPPED = auto()
    COVARIATE_ROUNDED = auto()
    RANDOMIZED_INFERRED = auto()
    BATCH_ASSIGNED = auto()


@dataclass(frozen=True)
class NoteTemplate:
    """The parts of a note that accumulate over the chunks of a file.

    In `text`, `{row}` is the entry of `amounts` for that noun, `{}` is the row count with
    `positions`, and `{examples}` is `examples`. Escape user input with `quote_in_template`.

    >>> NoteTemplate("Left out {}.", {"row": 2}, "line", [4, 9]).format_text()
    'Left out 2 rows (lines 4, 9).'
    """

    text: str
    amounts: Mapping[str, float]
    position_unit: str = ""
    positions: Sequence[int] = ()
    examples: Sequence[str] = ()

    def __add__(self, other: Self) -> Self:
        return replace(
            self,
            amounts={noun: amount + other.amounts[noun] for noun, amount in self.amounts.items()},
            positions=[*self.positions, *other.positions],
            examples=[*self.examples, *other.examples],
        )

    def format_text(self) -> str:
        row_count = self.amounts.get("row", 0)
        unit = f"{self.position_unit}s" if row_count > 1 else self.position_unit
        positions = ", ".join(map(str, self.positions[:_MAX_EXAMPLES]))
        if row_count > _MAX_EXAMPLES:
            positions += ", …"
        return self.text.format(
            f"{format_count(row_count, 'row')} ({unit} {positions})",
            examples=", ".join(list(dict.fromkeys(self.examples))[:_MAX_EXAMPLES]),
            **{noun: format_count(amount, noun) for noun, amount in self.amounts.items()},
        )


class DiagnosticNote(str):
    """A message for the user with a `code`. If `content` is a template, notes can be merged."""

    code: NoteCode
    template: NoteTemplate | None

    def __new__(cls, code: NoteCode, content: str | NoteTemplate) -> Self:
        if isinstance(content, str):
            text, template = content, None
        else:
            text, template = content.format_text(), content
        note = super().__new__(cls, text)
        note.code, note.template = code, template
        return note

    def __reduce__(self) -> tuple[type[Self], tuple[NoteCode, str | NoteTemplate]]:
        return type(self), (self.code, self.template or str(self))


def merge_notes(notes: Iterable[DiagnosticNote]) -> tuple[DiagnosticNote, ...]:
    """Sum the notes that share a template and drop duplicates, in order of first occurrence."""
    merged: dict[str, DiagnosticNote] = {}
    for note in notes:
        key = note.template.text if note.template else note
        earlier = merged.get(key)
        if earlier and earlier.template and note.template:
            merged[key] = DiagnosticNote(note.code, earlier.template + note.template)
        else:
            merged[key] = note
    return tuple(merged.values())
