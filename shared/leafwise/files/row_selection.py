"""Selection of data rows: skips totals, blank rows and repeated headers."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import polars as pl

from leafwise.core.arrays import BoolArray, FloatArray
from leafwise.core.errors import BadInput
from leafwise.core.fields import format_scalar, normalize_name
from leafwise.experiment import Experiment
from leafwise.files.name_matching import (
    parse_boolean_column,
    parse_level_column,
    parse_offer_column,
)
from leafwise.tabular.diagnostics import DiagnosticNote, NoteCode
from leafwise.tabular.numbers import parse_number_columns
from leafwise.tabular.table import ALL_LABEL_PATTERN, TOTAL_LABEL_PATTERN, Column, Table


def select_data_rows(
    experiment: Experiment,
    table: Table,
    columns: dict[str, Column],
    offer: FloatArray,
    is_unplanned: BoolArray,
) -> tuple[BoolArray, list[DiagnosticNote]]:
    """Return a mask of the data rows, and a note on each kind of skipped row.

    A row with a blank offer is a unit that got no offer, if its other cells describe a unit.

    Args:
        experiment: Supplies the names of offers and levels, which are never read as totals.
        table: All rows and columns.
        columns: The columns of `table`, by role.
        offer: Each row's offer index, or NaN if the cell matches no offer.
        is_unplanned: Rows to skip, which already have a note.

    Raises:
        BadInput: A data row has an unknown offer.
    """
    offer_column = columns["offer"]
    is_per_unit = "converted" in columns
    is_unmatched = np.isnan(offer)
    if is_per_unit and is_unmatched.any():
        is_unmatched &= ~_find_no_offer_rows(table, columns)
    is_total = np.zeros(len(offer), bool)
    if not is_per_unit:
        is_total = _find_subtotal_rows(experiment, table, columns, ~is_unmatched)
    mask_by_note: dict[str, BoolArray] = {}
    if is_unmatched.any():
        examined_columns = [*columns.values(), *islice(_iterate_scalar_columns(table), 1)]
        for column in examined_columns:
            is_total |= is_unmatched & column.get_match_mask(TOTAL_LABEL_PATTERN)
        offer_total_labels = [f"{name} total" for name in experiment.offer_names]
        is_total |= is_unmatched & _get_label_mask(offer_column, offer_total_labels)
        mask_by_note = _classify_unmatched_rows(offer_column, examined_columns, is_per_unit)

    is_skipped = is_unplanned.copy()
    notes = []
    for text, mask in {"Left out {} of totals.": is_total, **mask_by_note}.items():
        mask = mask & (is_unmatched | is_total) & ~is_skipped
        notes += offer_column.create_notes(NoteCode.ROWS_SKIPPED, mask, text)
        is_skipped |= mask
    has_unknown_offer = is_unmatched & ~is_skipped
    if has_unknown_offer.any():
        row = int(has_unknown_offer.argmax())
        try:
            experiment.get_offer_index(format_scalar(offer_column.cells[row])[:300])
        except BadInput as error:
            raise offer_column.create_row_error(row, str(error)) from None
    return ~is_skipped, notes


def narrow_mask(mask: BoolArray, submask: BoolArray) -> BoolArray:
    """Return `mask`, without those of its rows that `submask` does not select."""
    narrowed = mask.copy()
    narrowed[mask] = submask
    return narrowed


def _find_no_offer_rows(table: Table, columns: dict[str, Column]) -> BoolArray:
    """Return a mask of the rows with a blank offer that are units, and not totals or remarks."""
    has_blank_offer = columns["offer"].get_blank_mask()
    is_logged = np.zeros_like(has_blank_offer)
    if "probability" in columns:
        is_logged = has_blank_offer & ~columns["probability"].get_blank_mask()
    label_columns = list(islice(_iterate_scalar_columns(table), 1))
    if is_logged[-1]:  # a spreadsheet's last row may sum the probabilities too
        is_logged[-1] = not any(
            column.get_match_mask(TOTAL_LABEL_PATTERN)[-1] for column in label_columns
        )
    is_unlogged = has_blank_offer & ~is_logged
    if not is_unlogged.any():
        return is_logged
    # A remark fills one cell, and a total's outcome is neither yes nor no.
    outcome_column = columns["converted"]
    filled_counts = np.sum([~column.get_blank_mask() for column in columns.values()], axis=0)
    has_outcome = ~np.isnan(parse_boolean_column(outcome_column))
    is_unlogged &= has_outcome | (outcome_column.get_blank_mask() & (filled_counts > 1))
    for column in (*columns.values(), *label_columns):
        is_unlogged &= ~column.get_match_mask(TOTAL_LABEL_PATTERN)
    return is_logged | is_unlogged


def _classify_unmatched_rows(
    offer_column: Column, examined_columns: list[Column], is_per_unit: bool
) -> dict[str, BoolArray]:
    """Return a row mask for each note template, in order of precedence.

    The last of `examined_columns` is the table's first column, where a total has its label.
    """
    has_blank_offer = offer_column.get_blank_mask()
    is_blank_row = np.all([column.get_blank_mask() for column in examined_columns], axis=0)
    masks = {
        "Left out {} with nothing to read.": is_blank_row,
        "Left out {} repeating the header.": _get_label_mask(offer_column, [offer_column.header]),
    }
    if is_per_unit:
        masks["Left out {} with a blank offer and no valid outcome."] = has_blank_offer
        return masks
    first_column = examined_columns[-1]
    is_unlabeled = first_column.get_blank_mask() | (first_column.header == offer_column.header)
    return masks | {
        "Left out {} with a blank offer: that is how platforms write a total.": (
            has_blank_offer & is_unlabeled
        ),
        "Left out {} with a blank offer. Name it, if they are not totals.": has_blank_offer,
    }


def _find_subtotal_rows(
    experiment: Experiment, table: Table, columns: dict[str, Column], has_offer: BoolArray
) -> BoolArray:
    """Return a mask of the rows that have `Total` or `All` in place of a breakdown's value."""
    is_subtotal = np.zeros(len(has_offer), bool)
    all_label_masks = []
    covariate_by_header = {
        columns[covariate.name].header: covariate for covariate in experiment.covariates
    }
    for column in _iterate_scalar_columns(table):
        is_total = column.get_match_mask(TOTAL_LABEL_PATTERN)
        is_all = column.get_match_mask(ALL_LABEL_PATTERN)
        if (is_total | is_all).any():
            is_spec_name = np.zeros(len(has_offer), bool)  # an offer or level may be named `Total`
            if column.header in covariate_by_header:
                covariate = covariate_by_header[column.header]
                is_spec_name = ~np.isnan(parse_level_column(covariate, column))
            elif column.header == columns["offer"].header:
                is_spec_name = ~np.isnan(parse_offer_column(experiment, column))
            is_subtotal |= is_total & ~is_spec_name
            all_label_masks.append(is_all & ~is_spec_name)
    for is_all in filter(np.any, all_label_masks):
        numbers, _ = parse_number_columns(table, columns, {"impressions": "count"})
        impressions = np.where(has_offer & ~is_subtotal, np.nan_to_num(numbers["impressions"]), 0)
        detail_sum = impressions @ ~is_all
        # Each level of a pivot table has the same sum, so subtotals sum to a multiple of the rest.
        ratio = float(impressions @ is_all / detail_sum) if detail_sum else 0.0
        if ratio > 0.5 and abs(ratio - round(ratio)) < 0.002:
            is_subtotal |= is_all
    return is_subtotal


def _iterate_scalar_columns(table: Table) -> Iterator[Column]:
    for index in range(len(table.headers)):
        with suppress(BadInput):  # a column of lists or objects contains no label
            yield table.get_column(index)


def _get_label_mask(column: Column, labels: list[str]) -> BoolArray:
    cells = column.cells.cast(pl.String).str.to_lowercase()
    return cells.is_in([normalize_name(label) for label in labels]).fill_null(False).to_numpy()
