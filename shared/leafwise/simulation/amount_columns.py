"""The columns of a rates file that hold each audience's mean amounts."""

from pathlib import Path

import numpy as np

from leafwise.core import limits
from leafwise.core.arrays import FloatArray
from leafwise.core.errors import BadInput
from leafwise.experiment import Experiment
from leafwise.files.column_roles import get_unique_column
from leafwise.tabular.formats import read_table
from leafwise.tabular.headers import normalize_header
from leafwise.tabular.numbers import NumberKind, parse_number_columns
from leafwise.tabular.table import prefix_errors_with_path


def read_audience_amounts(experiment: Experiment, path: Path) -> FloatArray | None:
    """Read the columns `OFFER amount` of a file that `read_audience_rates` accepts.

    Returns:
        The mean amounts by (audience, offer), or None if the file has no such column.
    """
    names = experiment.offer_names
    headers = [f"{name} amount" for name in names]
    with prefix_errors_with_path(path):
        table = read_table([*names, *headers], path)
        keys = list(map(normalize_header, table.headers))
        other_names = [*names, *(covariate.name for covariate in experiment.covariates)]
        unused_keys = set(keys) - set(map(normalize_header, other_names))
        missing = [header for header in headers if normalize_header(header) not in unused_keys]
        if len(missing) == len(headers):
            return None
        if missing:
            raise BadInput(f"there is no column {missing[0]!r}; give every offer's amount, or none")
        is_audience = ~get_unique_column(table, keys, names[0]).get_blank_mask()
        columns = {
            header: get_unique_column(table, keys, header).filter_rows(is_audience)
            for header in headers
        }
        kinds: dict[str, NumberKind] = dict.fromkeys(headers, "amount")
        amounts, _ = parse_number_columns(table, columns, kinds)
        for header, column in columns.items():
            is_valid = (amounts[header] > 0) & (amounts[header] <= limits.MAX_MONEY_AMOUNT)
            column.reject_cells(~is_valid, "is not a mean amount; give a number above 0")
    return np.column_stack([amounts[header] for header in headers])
