"""Parsing of each role's cells into an array, with the default for a blank cell."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from leafwise.core import limits
from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.data.counts import CLUSTER_COUNT
from leafwise.experiment import Covariate
from leafwise.files.name_matching import parse_boolean_column, parse_level_column
from leafwise.tabular.diagnostics import DiagnosticNote, NoteCode, quote_in_template
from leafwise.tabular.numbers import NumberKind, parse_number_columns
from leafwise.tabular.table import Column, Table

_NUMBER_KIND_BY_ROLE: dict[str, NumberKind] = {
    "impressions": "count",
    "conversions": "amount",
    "batch": "amount",
    "cluster": "count",
    "probability": "share",
    "spend": "amount",
    "value": "amount",
}
_MAX_COUNT = 10**15
_MAX_BATCH_NUMBER = 10**9


class ColumnParser:
    """Parses the data rows one role at a time, and records each default that it uses in `notes`.

    Each method raises `BadInput` for an invalid cell. Those for optional roles return None if the
    column is absent.

    Args:
        covariates: The covariates to parse.
        table: The source of `columns`, which determines the decimal mark.
        columns: At least one column, by role or covariate name, filtered to the data rows.
    """

    def __init__(
        self, covariates: Sequence[Covariate], table: Table, columns: dict[str, Column]
    ) -> None:
        self._covariates = covariates
        self._columns = columns
        self._row_count = len(next(iter(columns.values())).cells)
        roles = columns.keys() - {covariate.name for covariate in covariates}
        kinds = {role: kind for role, kind in _NUMBER_KIND_BY_ROLE.items() if role in roles}
        kinds |= {
            covariate.name: "measure" for covariate in self._covariates if covariate.is_number
        }
        self._numbers, self.notes = parse_number_columns(table, columns, kinds)

    def parse_outcomes(self) -> tuple[FloatArray, FloatArray]:
        """Return each row's unit count and conversion count."""
        if "converted" in self._columns:
            return np.ones(self._row_count), self.parse_booleans("converted").astype(np.float64)
        return self.parse_impressions(), self.parse_counts("conversions")

    def parse_impressions(self) -> FloatArray:
        impressions = self.parse_counts("impressions")
        self._columns["impressions"].reject_cells(
            impressions % 1 > 0, "is not an integer number of impressions"
        )
        return impressions

    def parse_clusters(self) -> IntArray:
        """Return each row's cluster, as in `Counts`. A blank cell is -1."""
        clusters = self._parse_bounded_numbers("cluster", 0, CLUSTER_COUNT - 1)
        self._columns["cluster"].reject_cells(clusters % 1 > 0, "is not an integer")
        return np.nan_to_num(clusters, nan=-1).astype(np.int64)

    def parse_counts(self, role: str) -> FloatArray:
        """Return the non-negative numbers in the column of `role`. A blank cell is 0."""
        return np.nan_to_num(self._parse_bounded_numbers(role, 0, _MAX_COUNT, default_label="0"))

    def parse_booleans(self, role: str) -> BoolArray:
        """Return the flags in the column of `role`. A blank cell is False."""
        column = self._columns[role]
        flags = parse_boolean_column(column)
        is_missing = np.isnan(flags)
        if is_missing.any():
            problem = "is neither yes nor no; write 1 or 0, yes or no, or true or false"
            column.reject_cells(is_missing & ~column.get_blank_mask(), problem)
            self.notes += _create_default_notes(column, is_missing, "no")
        return np.equal(flags, 1)

    def parse_batches(self, *, allow_blanks: BoolArray) -> IntArray:
        """Return the batch numbers, which are 0 if the column is absent or entirely blank.

        A blank cell in a row that `allow_blanks` selects has the batch of the row above.
        """
        if not self._has_values("batch"):
            return np.zeros(self._row_count, np.int64)
        batch = self._numbers["batch"]
        if allow_blanks.any():
            neighbors = pl.Series(batch, nan_to_null=True).forward_fill().backward_fill()
            is_blank = self._columns["batch"].get_blank_mask()
            batch = np.where(allow_blanks & is_blank, neighbors.to_numpy(), batch)
        is_valid = (batch >= 0) & (batch <= _MAX_BATCH_NUMBER) & (batch % 1 == 0)
        self._columns["batch"].reject_cells(
            ~is_valid, "is not a batch number; number the batches 0, 1, 2 and so on"
        )
        return batch.astype(np.int64)

    def parse_probabilities(self, *, allow_blanks: BoolArray) -> FloatArray | None:
        """Return the probabilities. A blank cell in a row that `allow_blanks` selects is NaN."""
        if not self._has_values("probability"):
            return None
        column, probability = self._columns["probability"], self._numbers["probability"]
        is_valid = (probability > 0) & (probability <= 1)
        if allow_blanks.any():
            is_valid |= allow_blanks & column.get_blank_mask()
        column.reject_cells(
            ~is_valid,
            "is not a probability; give that of the row's offer, above 0 and at most 1",
        )
        return probability

    def parse_spend(self) -> FloatArray | None:
        if "spend" not in self._columns:
            return None
        return self._parse_bounded_numbers(
            "spend", 0, limits.MAX_MONEY_AMOUNT, default_label="the spec's cost"
        )

    def parse_conversion_values(
        self, conversions: FloatArray
    ) -> tuple[FloatArray, FloatArray] | tuple[None, None]:
        """Return each row's total amount, and how many of its `conversions` have an amount."""
        if "value" not in self._columns:
            return None, None
        column = self._columns["value"]
        has_conversion = conversions > 0
        value = self._parse_bounded_numbers(
            "value", -limits.MAX_MONEY_AMOUNT, limits.MAX_MONEY_AMOUNT
        )
        is_blank = np.isnan(value)
        self.notes += _create_default_notes(
            column, is_blank & has_conversion, "a conversion with an unknown amount"
        )
        self.notes += column.create_notes(
            NoteCode.DEFAULT_VALUE_USED,
            ~has_conversion & (np.abs(value) > 0),
            f"In {{}} with no conversion, read {quote_in_template(column.header)} as 0.",
        )
        return np.where(is_blank | ~has_conversion, 0.0, value), conversions * ~is_blank

    def parse_covariates(self) -> FloatArray:
        """Return the covariates, encoded as in `Counts`. An unrecognized value becomes NaN."""
        matrix = np.empty((self._row_count, len(self._covariates)), order="F")
        for index, covariate in enumerate(self._covariates):
            column = self._columns[covariate.name]
            if covariate.is_number:
                matrix[:, index] = self._numbers[covariate.name]
                expected = "number"
            else:
                matrix[:, index] = parse_level_column(covariate, column)
                expected = "level of the spec"
            is_missing = np.isnan(matrix[:, index])
            if is_missing.any():
                is_blank = column.get_blank_mask()
                prefix = f"Routed {{}} as missing {quote_in_template(covariate.name)}: "
                self.notes += column.create_notes(
                    NoteCode.COVARIATE_MISSING, is_missing & is_blank, prefix + "the cell is blank."
                )
                self.notes += column.create_notes(
                    NoteCode.COVARIATE_MISSING,
                    is_missing & ~is_blank,
                    prefix + f"the cell is not a {expected}, as in {{examples}}.",
                )
        return matrix

    def _has_values(self, role: str) -> bool:
        """Return whether `role` has a column that is not entirely blank; add a note if it is."""
        column = self._columns.get(role)
        if column is not None and self._row_count and column.get_blank_mask().all():
            self.notes.append(
                DiagnosticNote(
                    NoteCode.COLUMN_SKIPPED,
                    f"Skipped the column {column.header!r}, which is blank.",
                )
            )
            return False
        return column is not None

    def _parse_bounded_numbers(
        self, role: str, minimum: float, maximum: float, default_label: str = ""
    ) -> FloatArray:
        """Return the numbers of `role`, with NaN for blanks, noted if `default_label` is set."""
        column = self._columns[role]
        numbers = self._numbers[role]
        is_missing = np.isnan(numbers)
        if is_missing.any():
            column.reject_cells(
                is_missing & ~column.get_blank_mask(),
                "is not a number; correct it or leave it blank",
            )
        column.reject_cells(numbers < minimum, f"is below {minimum:,.0f}; correct it")
        column.reject_cells(numbers > maximum, f"is above {maximum:,.0f}; correct it")
        if default_label:
            self.notes += _create_default_notes(column, is_missing, default_label)
        return numbers


def _create_default_notes(column: Column, mask: BoolArray, default: str) -> list[DiagnosticNote]:
    header = quote_in_template(column.header)
    return column.create_notes(
        NoteCode.DEFAULT_VALUE_USED, mask, f"Read {{}} with a blank {header} as {default}."
    )
