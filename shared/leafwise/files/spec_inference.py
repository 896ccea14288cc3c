"""Inference of a draft spec from an export or a customer list."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import BaseModel

from leafwise.core import limits
from leafwise.core.errors import BadInput, format_parameter, suggest_closest_name
from leafwise.core.fields import normalize_name
from leafwise.experiment import Experiment
from leafwise.experiment.covariates import DIVISION_BY_STATE
from leafwise.experiment.partial_spec import COLUMN_ROLES, TIME_COLUMN_ROLES
from leafwise.files.aggregation import FileAggregate
from leafwise.files.column_roles import (
    guess_header,
    guess_headers,
    is_assignment_output,
    is_export,
    list_common_headers,
)
from leafwise.files.export_columns import list_export_keys
from leafwise.files.money_columns import (
    guess_unit_amount_column,
    guess_value_header,
    has_group_amounts,
)
from leafwise.files.name_matching import parse_boolean_column
from leafwise.files.planned_ad_sets import find_ad_set_name_column
from leafwise.files.spec_draft import SpecDraft, render_draft
from leafwise.planning.ad_set_names import AdSet
from leafwise.tabular.formats import read_table_chunks
from leafwise.tabular.headers import normalize_header
from leafwise.tabular.numbers import compute_numeric_fraction
from leafwise.tabular.table import TOTAL_LABEL_PATTERN, Column, Table, prefix_errors_with_path
from leafwise.tabular.timestamps import DAY, TimestampParser

_GROUPING_KEYS = (
    "campaign_name",
    "campaign",
    "ad_group",
    "ad_set_name",
    "segment",
    "group",
    "item_id",
)
_BREAKDOWN_KEY_PATTERN = re.compile(
    r"(.*_)?(age|gender|sex|region|state|country|device|platform|placement|network|audience|interest)"
    r"(_range|_group|/territory|_\(.*\))?"
)
_OUTCOME_KEY_PATTERN = re.compile(
    r"spend|value|revenue|amount|visit(ed)?|open(ed|s)?|click(ed|s)?|propensity.*"
    r"|unsubscribe[ds]?"
)
_IDENTIFIER_KEY_PATTERN = re.compile(
    r"(.*_)?(id|name|e-?mail|phone|street|address|zip|postcode|date|time(stamp)?)"
)
_UNKNOWN_LEVEL_PATTERN = re.compile(
    r"(?i)^(all|unknown|undetermined|uncategorized|not available|\(not set\))$"
)
_MAX_LEVELS = 60
_WINDOW_DAY_COUNTS = (1, 3, 7, 14, 30, 60, 90)
_WINDOW_COVERAGE = 0.99  # of the conversions


class SpecDraftResult(BaseModel):
    text: str  # commented YAML
    spec: Experiment
    notes: list[str]


def draft_spec(path: Path, header_by_role: Mapping[str, str]) -> SpecDraftResult:
    """Infer a spec from `path`, render it as YAML, and verify that the spec can read `path`.

    Roles that `header_by_role` omits are inferred.
    """
    draft = infer_spec(path, header_by_role)
    text = render_draft(draft)
    try:
        spec = Experiment.parse(text.encode())
    except BadInput as error:
        raise BadInput(f"{path}: no spec fits this file: {error}") from None
    notes = ["The file has no offers or outcomes, so the draft's offers are examples."]
    if draft.offers:
        as_of = date.max if draft.window else None  # every row is checked, whatever its time
        notes = list(FileAggregate.from_file(spec, path, as_of=as_of).notes)
        if (header := draft.duplicated_id_header) and normalize_header(header) != "unit_id":
            notes.append(
                f"The ids in {header!r} repeat within a batch, so the draft ignores them, and "
                "tests take each row as a different unit. Keep one row per unit or, if each offer "
                "was resampled, set `assignment_ttl: 0s` and name the column as `unit_id`."
            )
    return SpecDraftResult(text=text, spec=spec, notes=notes)


def infer_spec(path: Path, explicit_headers: Mapping[str, str]) -> SpecDraft:
    """Infer a spec's contents from `path`. `explicit_headers`, by role, overrides inference."""
    roles = ("offer", "impressions", "conversions", "converted", "unit_id", "ad_set_name")
    expected_headers = [*list_common_headers(roles), *_GROUPING_KEYS, *explicit_headers.values()]
    with prefix_errors_with_path(path):
        tables = read_table_chunks(expected_headers, path)
        table = next(tables)
        columns = _get_columns_by_key(table)
        skipped_keys = {*COLUMN_ROLES, *TIME_COLUMN_ROLES, "expected_profit"}
        skipped_keys.update(list_export_keys(table))
        header_by_role = {}
        for role, header in explicit_headers.items():
            if normalize_header(header) not in columns:
                raise BadInput(
                    f"{format_parameter(role)}: there is no column {header!r}; "
                    f"{suggest_closest_name(header, table.headers)}"
                )
            header_by_role[role] = columns[normalize_header(header)].header
        name = re.sub(r"[\W_]+", "-", path.name.split(".")[0]).strip("-").lower()
        draft = SpecDraft(name or "trial")
        header_by_role = _infer_outcome_headers(draft, columns, header_by_role)
        outcome_header = header_by_role.get("conversions") or header_by_role.get("converted")
        draft.goal = normalize_name(outcome_header or draft.goal)
        if value_header := _infer_value_header(table, columns, header_by_role):
            draft.value_header = header_by_role["value"] = value_header
        if columns.keys() >= set(TIME_COLUMN_ROLES) and not is_export(table):
            draft.window = _infer_window(columns)

        if ad_set_column := find_ad_set_name_column(table, {}):
            _add_planned_ad_sets(draft, columns, ad_set_column)
        else:
            if (outcome_header or "converted_at" in columns) and "offer" not in header_by_role:
                header_by_role["offer"] = _infer_offer_header(columns)
            if "offer" in header_by_role:
                draft.offers = _list_levels(columns[normalize_header(header_by_role["offer"])])
        if "offer" in header_by_role:
            # The spec must list every offer, including one that first occurs in a later chunk.
            offer_key = normalize_header(header_by_role["offer"])
            for later_table in tables:
                draft.offers += _list_levels(_get_columns_by_key(later_table)[offer_key])
        offer_by_key = {normalize_name(offer): offer for offer in reversed(draft.offers)}
        draft.offers = list(reversed(offer_by_key.values()))
        if len(draft.offers) > limits.MAX_OFFERS:
            raise BadInput(
                f"{header_by_role.get('offer')!r} names {len(draft.offers):,} offers, and "
                f"the maximum is {limits.MAX_OFFERS}; choose a coarser column with "
                f"{format_parameter('offer')}"
            )
        candidates = {key: column for key, column in columns.items() if key not in skipped_keys}
        _add_covariates(draft, candidates, header_by_role)
    custom_headers = {
        role: header for role, header in header_by_role.items() if normalize_header(header) != role
    }
    if custom_headers and draft.value_header:  # beside custom headers, it is read only if named
        custom_headers["value"] = draft.value_header
    draft.columns = custom_headers | draft.columns
    return draft


def _get_columns_by_key(table: Table) -> dict[str, Column]:
    """Return the first column with each normalized header, without the rows of totals."""
    keys = list(map(normalize_header, table.headers))
    columns = {keys[index]: table.get_column(index) for index in reversed(range(len(keys)))}
    is_data = ~table.get_column(0).get_match_mask(TOTAL_LABEL_PATTERN)
    return {key: columns[key].filter_rows(is_data) for key in keys if key}


def _infer_outcome_headers(
    draft: SpecDraft, columns: dict[str, Column], header_by_role: dict[str, str]
) -> dict[str, str]:
    """Return `header_by_role` with the roles of per-group or per-unit outcomes added.

    For per-group outcomes, also set the spend header and the alternative goals of `draft`.
    """
    headers = [column.header for column in columns.values()]
    impressions_header = header_by_role.get("impressions") or guess_header("impressions", headers)
    if impressions_header and "converted" not in header_by_role:
        goal_headers = [
            header
            for header in guess_headers("conversions", headers)
            if not columns[normalize_header(header)].get_blank_mask().all()
        ]
        if goal_headers or "conversions" in header_by_role:
            goal_header = header_by_role.get("conversions") or goal_headers[0]
            draft.spend_header = guess_header("spend", headers)
            if not draft.spend_header and "spend" in columns:
                draft.spend_header = columns["spend"].header
            draft.alternative_goal_headers = [name for name in goal_headers if name != goal_header]
            return {"impressions": impressions_header, "conversions": goal_header} | header_by_role
        if normalize_header(impressions_header).startswith("impr"):
            raise BadInput(
                "no column is known to hold the conversions; "
                f"name it with {format_parameter('conversions')}"
            )
    boolean_headers = [
        header
        for header in guess_headers("converted", headers)
        if _is_boolean_column(columns[normalize_header(header)])
    ]
    guesses = {
        "converted": next(iter(boolean_headers), None),
        "unit_id": guess_header("unit_id", headers),
    }
    header_by_role = {role: header for role, header in guesses.items() if header} | header_by_role
    if "unit_id" in header_by_role:
        keys = pl.DataFrame({"id": columns[normalize_header(header_by_role["unit_id"])].cells})
        if "batch" in columns:
            keys = keys.with_columns(batch=columns["batch"].cells)
        if keys.drop_nulls("id").is_duplicated().any():
            draft.duplicated_id_header = header_by_role.pop("unit_id")
    return header_by_role


def _infer_value_header(
    table: Table, columns: dict[str, Column], header_by_role: Mapping[str, str]
) -> str | None:
    """Return the header of the conversions' amounts, if most conversions have one."""
    by_role = {role: columns[normalize_header(header)] for role, header in header_by_role.items()}
    if conversions := by_role.get("conversions"):
        headers = [column.header for column in columns.values()]
        value_header = guess_value_header(conversions.header, headers) or "value"
        value = columns.get(normalize_header(value_header))
        return value.header if value and has_group_amounts(table, conversions, value) else None
    converted = by_role.get("converted")
    if converted is None and (times := columns.get("converted_at")):
        converted = replace(times, cells=pl.Series(~times.get_blank_mask()))
    if converted is None:
        return None
    is_native = is_export(table) or is_assignment_output(table)
    candidates = [
        column
        for key, column in columns.items()
        if column.header not in header_by_role.values() and (key == "value" or not is_export(table))
        if not (is_native and key == "spend")
    ]
    value = guess_unit_amount_column(table, converted, candidates)
    return value.header if value else None


def _infer_window(columns: dict[str, Column]) -> str:
    """Return the shortest usual window that holds nearly all conversions."""
    has_times = ~np.any([columns[role].get_blank_mask() for role in TIME_COLUMN_ROLES], axis=0)
    decided, converted = TimestampParser().parse_columns(
        *(columns[role].filter_rows(has_times) for role in TIME_COLUMN_ROLES)
    )
    delays = (converted.starts - decided.starts) / DAY
    delay = np.quantile(delays, _WINDOW_COVERAGE) if len(delays) else 7
    return (
        f"{next((days for days in _WINDOW_DAY_COUNTS if days >= delay), _WINDOW_DAY_COUNTS[-1])}d"
    )


def _add_planned_ad_sets(draft: SpecDraft, columns: dict[str, Column], name_column: Column) -> None:
    """Add the offers in the ad set names, and the targeted covariates that have no column."""
    names = name_column.cells.drop_nulls().unique().sort()
    ad_sets = list(filter(None, map(AdSet.from_name, names)))
    if not ad_sets:
        return
    draft.offers = [ad_set.offer for ad_set in ad_sets]
    for name in ad_sets[0].levels:
        is_always_targeted = all(name in ad_set.levels for ad_set in ad_sets)
        if is_always_targeted and normalize_header(name) not in columns:
            levels = sorted({level for ad_set in ad_sets for level in ad_set.levels[name]})
            draft.covariates.append({"name": name, "levels": levels, "targeted_only": True})


def _infer_offer_header(columns: dict[str, Column]) -> str:
    """Prefer a column with the fewest blanks, and then one with at least two levels."""
    headers = [column.header for column in columns.values()]
    keys = list(map(normalize_header, guess_headers("offer", headers)))
    keys += [key for key in _GROUPING_KEYS if key in columns]
    if not keys:
        raise BadInput(
            f"no column is known to hold the offer; name it with {format_parameter('offer')}"
        )
    level_counts = {key: len(_list_levels(columns[key])) for key in keys}
    candidates = [key for key in keys if level_counts[key] <= limits.MAX_OFFERS] or keys
    best_key = min(
        candidates, key=lambda key: (columns[key].get_blank_mask().sum(), level_counts[key] < 2)
    )
    return columns[best_key].header


def _add_covariates(
    draft: SpecDraft, columns: dict[str, Column], header_by_role: Mapping[str, str]
) -> None:
    """Add a covariate to `draft` for each suitable column that has no role."""
    for key, column in columns.items():
        if column.header in header_by_role.values():
            continue
        # In a per-group file most other columns are metrics, so only known breakdowns are used.
        if "impressions" in header_by_role and not _BREAKDOWN_KEY_PATTERN.fullmatch(key):
            continue
        fields = _infer_covariate_fields(key, column)
        if fields is None:
            draft.skipped_headers.append(column.header)
        elif len(draft.covariates) < limits.MAX_COVARIATES:
            name = re.sub(r"\W+", "_", key).strip("_") or key
            draft.covariates.append({"name": name, **fields})
            if name != key:
                draft.columns[name] = column.header


def _infer_covariate_fields(key: str, column: Column) -> dict[str, object] | None:
    """Return the spec fields for `column` other than the name, or None if it is unsuitable."""
    if _OUTCOME_KEY_PATTERN.fullmatch(key) or _IDENTIFIER_KEY_PATTERN.fullmatch(key):
        return None
    levels = [level for level in _list_levels(column) if not _UNKNOWN_LEVEL_PATTERN.match(level)]
    if len(levels) < 2:
        return None
    if len(levels) > 2 and compute_numeric_fraction(column) > 0.95:
        return {"type": "number"}
    state_names = set(map(normalize_name, DIVISION_BY_STATE))
    if len(levels) > 12 and state_names.issuperset(map(normalize_name, levels)):
        return {"groups": "us_census_division"}
    if len(levels) > min(_MAX_LEVELS, max(len(column.cells) / 2, 8)):
        return None
    leading_numbers = {
        level: int(match[1]) for level in levels if (match := re.match(r"\W{0,2}(\d+)\b", level))
    }
    levels.sort(key=lambda level: (leading_numbers.get(level, 0), normalize_name(level)))
    if len(levels) > 2 and len(leading_numbers) == len(levels):
        return {"levels": levels, "ordered": True}
    return {"levels": levels}


def _list_levels(column: Column) -> list[str]:
    """Return the sorted distinct values, without blanks, totals and repeats of the header."""
    is_level = ~(column.get_blank_mask() | column.get_match_mask(TOTAL_LABEL_PATTERN))
    cells = column.cells.filter(is_level).cast(pl.String).unique(maintain_order=True).head(2_000)
    level_by_key = {normalize_name(cell): cell for cell in reversed(cells.to_list())}
    level_by_key.pop(normalize_name(column.header), None)
    return sorted(level_by_key.values(), key=normalize_name)


def _is_boolean_column(column: Column) -> bool:
    if column.cells.is_empty():
        return True
    is_valid = column.get_blank_mask() | ~np.isnan(parse_boolean_column(column))
    return bool(is_valid.mean() > 0.95)
