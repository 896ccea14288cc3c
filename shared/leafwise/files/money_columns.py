"""Recognition of the columns that hold costs and amounts, where the spec does not name them."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.auto_settings import resolve_auto_settings
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.files.column_roles import get_unique_column, guess_header
from leafwise.files.name_matching import parse_boolean_column
from leafwise.tabular.diagnostics import DiagnosticNote, NoteCode
from leafwise.tabular.headers import normalize_header
from leafwise.tabular.numbers import parse_number_columns
from leafwise.tabular.table import Column, Table

# A qualifier, as in `Conv. value (by conv. time)`, must be on both headers. A currency need not.
_QUALIFIED_KEY_PATTERN = re.compile(r"(?P<event>.*?)(?P<qualifier>_[(\[].*[)\]])?")
_CURRENCY_PATTERN = r"(?:_\([a-z]{3}\))?"
_CONVERSION_PATTERN = r"conv(?:\.|ersions?)"
_SALES_KEYS = ("conversions", "conv.", "purchases", "orders")
_ANY_VALUE_KEY_PATTERN = re.compile(rf".*{_CONVERSION_PATTERN}_value{_CURRENCY_PATTERN}")
_UNIT_AMOUNT_KEY_PATTERN = re.compile(r"value|revenue|amount|total|sales|spen[dt]|basket|price")


def guess_value_header(conversions_header: str, headers: Sequence[str]) -> str | None:
    """Return the header of the total value of an ad export's `conversions_header`, or None.

    >>> headers = ["Conv. value / cost", "All conv. value", "Conv. value"]
    >>> [guess_value_header(name, headers) for name in ("Conversions", "All conv.", "Clicks")]
    ['Conv. value', 'All conv. value', None]
    """
    match = _QUALIFIED_KEY_PATTERN.fullmatch(normalize_header(conversions_header))
    if match is None:
        return None
    event, qualifier = match["event"], re.escape(match["qualifier"] or "")
    event_pattern = f"{re.escape(event.removesuffix('s'))}s?"
    event_pattern = re.sub(r"conv(?:\\\.|ersions\?)$", lambda _: _CONVERSION_PATTERN, event_pattern)
    patterns = [f"(?:total_)?{event_pattern}(?:_conversion)?_value{qualifier}"]
    if event in _SALES_KEYS and not qualifier:
        patterns += ["conversion_value", "revenue"]
    matches = (
        header.strip()
        for pattern in patterns
        for header in headers
        if re.fullmatch(pattern + _CURRENCY_PATTERN, normalize_header(header))
    )
    return next(matches, None)


def guess_unit_amount_column(
    table: Table, converted: Column, candidates: Sequence[Column]
) -> Column | None:
    """Return the first of `candidates` that has an amount in most conversions, and nowhere else."""
    conversions = np.nan_to_num(parse_boolean_column(converted))
    for column in candidates:
        if _UNIT_AMOUNT_KEY_PATTERN.search(normalize_header(column.header)):
            amounts = _parse_amounts(table, column)
            if amounts.any() and not amounts[conversions == 0].any():
                return column if _are_amounts(amounts, conversions) else None
    return None


def has_group_amounts(table: Table, conversions: Column, value: Column) -> bool:
    """Return whether most `conversions`, if there are any, have an amount in `value`."""
    return _are_amounts(_parse_amounts(table, value), _parse_amounts(table, conversions))


def find_export_money_columns(
    experiment: Experiment, table: Table, columns: dict[str, Column]
) -> tuple[dict[str, Column], list[DiagnosticNote]]:
    """Return the `value` and `spend` that an ad export has under its platform's headers, and notes.

    A cost is used only if a conversion's worth is in money too. `columns` are those found so far.
    """
    keys = list(map(normalize_header, table.headers))
    conversions = columns["conversions"]
    used_headers = {column.header for column in columns.values()}
    headers = [header.strip() for header in table.headers if header.strip() not in used_headers]
    found, notes = {}, []

    def use_column(role: str, header: str, meaning: str) -> None:
        found[role] = get_unique_column(table, keys, header)
        notes.append(DiagnosticNote(NoteCode.COLUMN_INFERRED, f"Took {meaning} from {header!r}."))

    def skip_column(header: str, explanation: str) -> None:
        text = f"Skipped the column {header!r}. {explanation}"
        notes.append(DiagnosticNote(NoteCode.COLUMN_SKIPPED, text))

    def are_amounts_used(value: Column) -> bool:
        return experiment.uses_amounts or (
            _can_select_amounts(experiment) and has_group_amounts(table, conversions, value)
        )

    if "value" not in columns:
        header = guess_value_header(conversions.header, headers)
        if header and are_amounts_used(get_unique_column(table, keys, header)):
            use_column("value", header, "the conversions' value")
        elif header and _can_select_amounts(experiment):
            skip_column(header, "Most conversions have no value in it, or the default of 1.")
        elif header:
            skip_column(header, "To rank offers on these amounts, set `outcome: value`.")
        elif header := next(filter(_is_value_header, headers), None):
            skip_column(
                header,
                f"If it holds the value of {conversions.header!r}, name it as `value` in the "
                "spec's `columns`.",
            )

    header = guess_header("spend", headers)
    if header and "spend" not in columns and "spend" not in keys:
        value = (columns | found).get("value")
        if all(offer.has_value for offer in experiment.offers) or (
            value and are_amounts_used(value)
        ):
            use_column("spend", header, "what the impressions cost")
        else:
            skip_column(
                header,
                "To rank audiences on their observed cost, give each offer the `value` of one "
                "conversion, or export the conversion value too.",
            )
    return found, notes


def _is_value_header(header: str) -> bool:
    return _ANY_VALUE_KEY_PATTERN.fullmatch(normalize_header(header)) is not None


def _can_select_amounts(experiment: Experiment) -> bool:
    """Return whether `resolve_auto_settings` would select `outcome: value`, given amounts."""
    one = np.ones(1)
    sale = Counts(
        covariates=np.empty((1, 0)),
        offer=np.zeros(1, np.int64),
        units=one,
        conversions=one,
        value=one,
    )
    return resolve_auto_settings(experiment, sale).uses_amounts


def _parse_amounts(table: Table, column: Column) -> FloatArray:
    table = replace(table, decimal_marks=set(table.decimal_marks))  # `column` may be skipped
    numbers, _ = parse_number_columns(table, {"value": column}, {"value": "amount"})
    # An invalid cell counts as an amount, so that the reader rejects it instead of the column.
    return np.where(column.get_blank_mask(), 0.0, np.nan_to_num(numbers["value"], nan=-1.0))


def _are_amounts(totals: FloatArray, conversions: FloatArray) -> bool:
    # Google Ads gives a conversion with no amount the value 1.
    has_amount = (totals != 0) & (totals != conversions)
    return bool(conversions @ has_amount > conversions.sum() / 2 or not conversions.any())
