"""Mapping of a table's columns to roles, by the spec's `columns` and by common headers."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from leafwise.core.errors import BadInput, suggest_closest_name
from leafwise.experiment import Experiment
from leafwise.experiment.partial_spec import COLUMN_ROLES, TIME_COLUMN_ROLES
from leafwise.tabular.diagnostics import DiagnosticNote, NoteCode
from leafwise.tabular.headers import normalize_header
from leafwise.tabular.table import Column, Table

ASSIGNMENT_COLUMNS = ("offer", "probability", "randomized", "batch", "expected_profit")
"""The columns that `assign` adds to a list."""

_COMMON_HEADERS_BY_ROLE = {  # most likely first
    "experiment": "experiment, experiment id, experiment name, test, test id, test name, campaign",
    "offer": "offer, variant, variation, treatment, arm, arm id, creative, headline, ad name, ad",
    "converted": "converted, conversion, responded, response, purchased, ordered, clicked, click",
    "impressions": "impressions, impr., impr, units, visitors, users, sent, sends, views, n",
    "conversions": "conversions, conv., purchases, website purchases, orders, link clicks, "
    "clicks, successes, leads, results, clicks (all), interactions",
    "spend": "amount spent, cost, spent, total spent",
    "unit_id": "unit id, customer id, user id, client id, customer, customer number, "
    "id, email, e-mail",
    "ad_set_name": "ad set name, ad set, adset name, ad group, ad group name, campaign name, "
    "campaign, ad name",
    "reporting_starts": "reporting starts, day, date, week, date start",
    "reporting_ends": "reporting ends, date stop",
    "reach": "reach, unique users, unique reach",
    "frequency": "frequency, avg. impr. freq. / user",
    "people": "people, size, population, audience size, estimated audience size, count, units",
}
_CURRENCY_SUFFIX_PATTERN = re.compile(r"(?<=_spent)_\(\w{3}\)$")  # as in `Amount spent (EUR)`
_GROUP_OUTCOME_ROLES = ("impressions", "conversions")
_OUTCOME_ROLES = ("converted", *_GROUP_OUTCOME_ROLES)
_MONEY_ROLES = ("spend", "value")
# `planned_ad_sets` and `ad_exports` find the columns of these roles.
_METADATA_ROLES = frozenset({"ad_set_name", "reporting_starts", "reporting_ends", "reach"})


def list_common_headers(roles: Iterable[str]) -> list[str]:
    """Return the headers that ad platforms and users commonly give to `roles`."""
    return [header for role in roles for header in _COMMON_HEADERS_BY_ROLE[role].split(", ")]


def guess_headers(role: str, headers: Sequence[str]) -> list[str]:
    """Return the `headers` that are common for `role`, most likely first."""
    header_by_key = {
        _CURRENCY_SUFFIX_PATTERN.sub("", normalize_header(header)): header.strip()
        for header in reversed(headers)
    }
    common_keys = map(normalize_header, list_common_headers([role]))
    return [header_by_key[key] for key in common_keys if key in header_by_key]


def guess_header(role: str, headers: Sequence[str]) -> str | None:
    """Return the most likely of `headers` for `role`, or None if none is common for it."""
    return next(iter(guess_headers(role, headers)), None)


def get_expected_headers(experiment: Experiment) -> dict[str, str]:
    """Return the header of each role and covariate: its entry in `columns`, or else its name."""
    roles = [*COLUMN_ROLES, *(covariate.name for covariate in experiment.covariates)]
    return {role: role for role in roles} | experiment.columns


def resolve_native_headers(experiment: Experiment, table: Table) -> tuple[Experiment, Table]:
    """Adapt `experiment` and `table` if `export` or `assign` wrote the table.

    Those commands write the standard headers, regardless of the spec's `columns`.
    """
    if is_export(table):
        return experiment.model_copy(update={"columns": {}}), table
    if not is_assignment_output(table):
        return experiment, table

    keys = list(map(normalize_header, table.headers))
    # Columns before `offer` come from the customer list, whose `spend` is not the mailing's cost.
    spec_headers = experiment.columns
    offer_index = table.headers.index("offer") if "offer" in table.headers else keys.index("offer")
    list_roles = [*(covariate.name for covariate in experiment.covariates), "unit_id"]
    list_roles += [role for role in (*_MONEY_ROLES, *TIME_COLUMN_ROLES) if role in spec_headers]
    used_keys = {"converted"} | {
        normalize_header(spec_headers.get(role, role)) for role in list_roles
    }
    headers = [
        f"{header} of the list" if index < offer_index and key not in used_keys else header
        for index, (header, key) in enumerate(zip(table.headers, keys, strict=True))
    ]
    notes = [
        DiagnosticNote(
            NoteCode.COLUMN_SKIPPED,
            f"Skipped the column {role!r}: it comes before `offer`, so it belongs to the list.",
        )
        for role in _MONEY_ROLES
        if role in keys[:offer_index] and role not in used_keys
    ]

    overridden_roles = {*ASSIGNMENT_COLUMNS, *_GROUP_OUTCOME_ROLES, *_METADATA_ROLES}
    overridden_roles |= {
        role for role in _MONEY_ROLES if normalize_header(spec_headers.get(role, role)) not in keys
    }
    columns = {role: name for role, name in spec_headers.items() if role not in overridden_roles}
    if "converted" in keys or "converted" not in columns:
        columns["converted"] = "converted"
    for role in _MONEY_ROLES:
        if role in keys[offer_index:]:
            columns.setdefault(role, role)
    return (
        experiment.model_copy(update={"columns": columns}),
        replace(table, headers=headers, notes=(*table.notes, *notes)),
    )


def find_columns(
    experiment: Experiment, table: Table, implied_roles: Collection[str] = ()
) -> tuple[dict[str, Column], list[DiagnosticNote]]:
    """Return the columns to read, by role or covariate name, and notes on skipped columns.

    Args:
        experiment: Supplies the covariates and any custom headers.
        table: The table to search.
        implied_roles: Roles that need no column, because the ad set names supply them.

    Raises:
        BadInput: A required column is missing, or is duplicated with different cells.
    """
    header_by_role = get_expected_headers(experiment)
    keys = [normalize_header(header) for header in table.headers]
    present_roles = {
        role for role, header in header_by_role.items() if normalize_header(header) in keys
    } - _METADATA_ROLES
    targeted_only = [
        covariate.name for covariate in experiment.covariates if covariate.targeted_only
    ]
    exempt_roles = {*implied_roles, *targeted_only} - present_roles
    configured_roles = experiment.columns.keys() - exempt_roles - _METADATA_ROLES
    outcome_roles = _select_outcome_roles(experiment, present_roles)
    is_per_unit = "converted" in outcome_roles
    roles = ["offer", *outcome_roles, *(covariate.name for covariate in experiment.covariates)]
    roles = [role for role in roles if role not in exempt_roles]
    required_roles = [*roles, *configured_roles]
    required_headers = [header_by_role[role] for role in required_roles]
    for role in required_roles:
        if role not in present_roles:
            used_keys = {
                normalize_header(header_by_role[other_role])
                for other_role in present_roles.intersection(required_roles)
            }
            unused_headers = [
                header.strip()[:80]
                for header in table.headers
                if normalize_header(header) not in {"", *used_keys}
            ]
            raise BadInput(_format_missing_column_error(experiment, role, unused_headers))

    notes = []
    # In a third-party file, `spend` may be what the customer spent, not what the ads cost.
    is_third_party = bool(configured_roles & {"offer", "converted_at", *_OUTCOME_ROLES})
    reserved_keys = {
        normalize_header(header)
        for header in required_headers
        if not _has_distinct_key_column(table, header)
    }
    for role in COLUMN_ROLES:
        if role in roles or role not in present_roles:
            continue
        if role in reserved_keys and role not in configured_roles:
            continue
        if role in _MONEY_ROLES and is_third_party and role not in configured_roles:
            meaning = "what the impressions cost" if role == "spend" else "the conversions' value"
            text = (
                f"Skipped the column {role!r}, which the spec does not name. "
                f"If it holds {meaning}, add `{role}: {role}` to the spec's `columns`."
            )
            notes.append(DiagnosticNote(NoteCode.COLUMN_SKIPPED, text))
        elif role in _OUTCOME_ROLES or (role == "unit_id" and not is_per_unit):
            row_kind = "unit" if is_per_unit else "group"
            text = f"Skipped the column {header_by_role[role]!r}: each row is read as a {row_kind}."
            notes.append(DiagnosticNote(NoteCode.COLUMN_SKIPPED, text))
        else:
            roles.append(role)
    return {role: get_unique_column(table, keys, header_by_role[role]) for role in roles}, notes


def get_unique_column(
    table: Table, keys: list[str], header: str, *, keep_times: bool = False
) -> Column:
    """Return the column that matches `header`. Duplicate columns with equal cells count as one.

    Args:
        table: The table to search.
        keys: The normalized headers of `table`.
        header: The header to match. An exact match takes precedence over a normalized one.
        keep_times: As for `Table.get_column`.

    Raises:
        BadInput: Several columns match, and their cells differ.
    """
    key_indices = [index for index, key in enumerate(keys) if key == normalize_header(header)]
    exact_indices = [index for index in key_indices if table.headers[index].strip() == header]
    indices = exact_indices or key_indices
    column, *duplicates = (table.get_column(index, keep_times=keep_times) for index in indices)
    if any(not duplicate.cells.equals(column.cells) for duplicate in duplicates):
        numbers = " and ".join(str(index + 1) for index in indices)
        raise BadInput(f"columns {numbers} are each headed {header!r} but differ; rename one")
    return column


def is_export(table: Table) -> bool:
    """Return whether `table` has `was_restricted`, a column that only `export` writes."""
    return "was_restricted" in map(normalize_header, table.headers)


def is_assignment_output(table: Table) -> bool:
    """Return whether `table` is no export, and has the columns that `assign` writes.

    The last of `ASSIGNMENT_COLUMNS` may be absent if the others are in their order.
    """
    if is_export(table):
        return False
    keys = list(map(normalize_header, table.headers))
    if set(ASSIGNMENT_COLUMNS) <= set(keys):
        return True
    is_in_order = " ".join(ASSIGNMENT_COLUMNS[:-1]) in " ".join(keys)
    return is_in_order and "offer" in keys and "impressions" not in keys


def _has_distinct_key_column(table: Table, header: str) -> bool:
    """Return whether `table` has both `header` and its key, such as `Batch` and `batch`."""
    key = normalize_header(header)
    return key != header and {header, key} <= set(table.headers)


def _select_outcome_roles(experiment: Experiment, present_roles: set[str]) -> tuple[str, ...]:
    """Choose per-unit or per-group outcomes by the spec's `columns`, or else by `present_roles`."""
    for roles in (experiment.columns.keys(), present_roles):
        if "converted" in roles:
            return ("converted",)
        if any(role in roles for role in _GROUP_OUTCOME_ROLES):
            return _GROUP_OUTCOME_ROLES
    return ("converted",)


def _format_missing_column_error(
    experiment: Experiment, role: str, unused_headers: list[str]
) -> str:
    header = experiment.columns.get(role, role)
    suggestion = "no other column is left."
    if unused_headers:
        suggestion = suggest_closest_name(header, unused_headers)
    if not suggestion.endswith(("?", ".", "…")):
        suggestion += "."
    if role in experiment.columns:
        hint = f"Correct `{role}` under the spec's `columns`"
    else:
        hint = f"Add the column, or give its header in the spec, as `columns: {{{role}: HEADER}}`"
    if role == "offer":
        hint += ". Ad sets that have their names from `leafwise plan` need none"
    if role in _OUTCOME_ROLES:
        hint += ". A row per unit has `converted`; a row per group, `impressions` and `conversions`"
    return f"there is no column {header!r}; {suggestion} {hint}"
