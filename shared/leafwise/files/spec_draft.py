"""A draft spec, and its rendering as commented YAML."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_PLAIN_SCALAR_PATTERN = re.compile(
    r"(?i)(?!(true|false|null)$)[a-z][\w .()/+-]*(?<! )|\d+(-\d+|\+)", re.ASCII
)


@dataclass
class SpecDraft:
    """The inferred fields of a spec, and the headers that its YAML comments mention."""

    name: str
    goal: str = "conversion"
    offers: list[str] = field(default_factory=list)
    covariates: list[dict[str, object]] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    alternative_goal_headers: list[str] = field(default_factory=list)
    spend_header: str | None = None
    value_header: str | None = None
    window: str | None = None  # None if the file has no conversion times
    duplicated_id_header: str | None = None  # an id column that repeats within a batch
    skipped_headers: list[str] = field(default_factory=list)


def render_draft(draft: SpecDraft) -> str:
    """Return `draft` as the text of a spec file."""
    return "".join(f"{line}\n" for line in _render_lines(draft))


def _render_lines(draft: SpecDraft) -> Iterator[str]:
    yield "# A draft. Check each part before you rely on it."
    yield f"name: {_format_yaml(draft.name)}"
    yield f"goal: {_format_yaml(draft.goal)}  # what counts as a success"
    if draft.window:
        yield f"window: {draft.window}  # a later conversion does not count"
    yield ""
    if draft.value_header:
        yield f"outcome: value  # a conversion is worth its {_format_yaml(draft.value_header)}"
        yield "# Give each offer the share that is profit, as in {name: plain, margin: 0.4}."
    else:
        yield "# Give each offer what one conversion is worth, as in {name: plain, value: 40}."
    if draft.spend_header:
        spend_header = _format_yaml(draft.spend_header)
        yield f"# Audiences are then ranked on their observed cost, by {spend_header}."
    yield "# If one of the offers is to do nothing, give it `control: true`."
    yield "offers:"
    yield from (
        f"  - {_format_yaml({'name': name})}" for name in draft.offers or ["letter", "catalogue"]
    )
    yield "cost: 0  # of one impression or letter, where no spend is given"
    yield ""
    yield "# Keep only what is known of a person before the offer. If a platform lets you target"
    yield "# something and does not report it, add {name: x, levels: [a, b], targeted_only: true}."
    if draft.skipped_headers:
        skipped_headers = _format_yaml(draft.skipped_headers)
        yield f"# Left out, as ids, outcomes or of no use to split on: {skipped_headers}"
    yield "covariates:" if draft.covariates else "covariates: []"
    yield from (f"  - {_format_yaml(covariate)}" for covariate in draft.covariates)
    yield ""
    yield "gamma: 0.2  # the share of each later batch that is given at random, for valid tests"
    yield "# batches: {size: 20000, count: 4}  # a planned end allows sharper tests"
    if draft.columns:
        yield ""
        yield "columns:  # the file's header for each role and covariate"
        for role, header in draft.columns.items():
            hint = ""
            if role == "conversions" and draft.alternative_goal_headers:
                hint = f"  # or one of {_format_yaml(draft.alternative_goal_headers)}"
            yield f"  {_format_yaml(role)}: {_format_yaml(header)}{hint}"


def _format_yaml(value: object) -> str:
    """Format `value` on one line, so that user text cannot escape from a YAML comment."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_yaml, value))}]"
    if isinstance(value, str) and _PLAIN_SCALAR_PATTERN.fullmatch(value):
        return value
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
