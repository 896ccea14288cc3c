"""Parsers for the values of command-line options."""

import re
from math import inf
from pathlib import Path

from leafwise.core.errors import BadInput
from leafwise.experiment import Experiment
from leafwise.experiment.sections import ValueCap

_RATE_PATTERN = re.compile(r"(\d*\.?\d+(?:e-?\d+)?)(%?)")
_AMOUNT_PATTERN = re.compile(r"(?!0\d)\d*\.?\d+(?:e-?\d+)?")
_MULTIPLIER_BY_SUFFIX = {"": 1, "k": 1_000, "m": 1_000_000}
# 20.000 is rejected as ambiguous: it may mean twenty or twenty thousand.
_COUNT_PATTERN = re.compile(r"(?i)(\d{1,3}(?:[,_ ]\d{3})+|\d+(?:\.\d\d?)?(?:e\d\d?)?)([km]?)")


def parse_rates(text: str, experiment: Experiment | None = None) -> list[float]:
    """Parse `text` as conversion rates, one per offer of `experiment` if that is given.

    >>> parse_rates("0.01, 1.5 %")
    [0.01, 0.015]
    """
    rates = []
    for token in re.sub(r"\s+%", "%", text).replace(",", " ").split() or [text]:
        match = _RATE_PATTERN.fullmatch(token)
        rates.append(float(match[1]) / (100 if match[2] else 1) if match else -1)
        # 0,01 with a decimal comma would be read as the two rates 0 and 1.
        if not 0 <= rates[-1] < 1:
            raise BadInput(
                f"--rates: {token!r} is not a rate in [0, 1); write rates as 0.01,0.015 or 1%,1.5%"
            )
    if experiment and len(rates) != len(experiment.offers):
        raise BadInput(
            f"--rates: got {len(rates)} rates; "
            f"give one each for {', '.join(experiment.offer_names)}"
        )
    return rates


def parse_amounts(text: str | None) -> list[float]:
    """Parse `text` as a list of mean amounts. None gives an empty list.

    >>> parse_amounts("60, 54.5")
    [60.0, 54.5]
    """
    if text is None:
        return []
    tokens = text.replace(",", " ").split() or [text]
    for token in tokens:
        # 1,000 with a thousands separator would be read as the two amounts 1 and 0.
        if not _AMOUNT_PATTERN.fullmatch(token):
            raise BadInput(f"--amounts: {token!r} is not an amount; write amounts as 1200,54.5")
    return list(map(float, tokens))


def parse_value_cap(text: str | None) -> ValueCap | None:
    """Parse `text` as the spec's `value_cap`."""
    if text is None:
        return None
    if text.strip().lower() == "none":
        return "none"
    if not (_AMOUNT_PATTERN.fullmatch(text) and 0 < float(text) < inf):
        raise BadInput(f"--value-cap: must be a number above 0, or `none`, not {text!r}")
    return float(text)


def parse_count(option: str, text: str) -> int:
    """Parse `text` as a positive integer. `option` is the option that an error names.

    >>> parse_count("--size", "20,000"), parse_count("--size", "1.5m"), parse_count("--size", "2e4")
    (20000, 1500000, 20000)
    """
    match = _COUNT_PATTERN.fullmatch(text.strip())
    count = 0.0
    if match:
        count = float(re.sub("[,_ ]", "", match[1])) * _MULTIPLIER_BY_SUFFIX[match[2].lower()]
    if not count or count > 10**12 or round(count, 6) % 1:
        raise BadInput(f"{option}: {text!r} is not an integer from 1 to 10^12; write it as 20000")
    return int(round(count, 6))


def parse_population(text: str | None) -> int | Path | None:
    """Return `text` as a count if it is numeric and names no file, and otherwise as a path."""
    if text is None:
        return None
    if Path(text).exists() or not re.fullmatch(r"(?i)[-\d.,_ e]*[km]?", text):
        return Path(text)
    return parse_count("--population", text)


def parse_rates_or_path(
    text: str | None, experiment: Experiment | None
) -> list[float] | Path | None:
    """Return a path if `text` has an alphabetic file extension, and otherwise a list of rates."""
    if text is None:
        return None
    return Path(text) if Path(text).suffix[1:].isalpha() else parse_rates(text, experiment)


def collect_headers(**header_by_role: str | None) -> dict[str, str]:
    """Return the column headers that the user specified, by role."""
    return {role: header for role, header in header_by_role.items() if header}
