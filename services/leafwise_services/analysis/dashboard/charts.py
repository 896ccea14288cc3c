"""Chart geometry and number formats. Positions are percentages, so a chart fits any width."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10
from typing import NamedTuple, Self

from leafwise.experiment.spec import NO_OFFER_NAME

NO_OFFER_LABEL, OTHER_OFFERS_LABEL = "no offer", "other offers"
_COLOUR_COUNT = 7


def format_number(number: float | None, *, signed: bool = False) -> str:
    """Format `number` with at least three significant digits and no exponent.

    >>> format_number(12345.6), format_number(-0.012345, signed=True)
    ('12,346', '−0.0123')
    >>> format_number(2.5, signed=True), format_number(None)
    ('+2.5', '–')
    """
    if number is None:
        return "–"
    decimal_places = min(max(2 - floor(log10(abs(number))), 0), 8) if number else 0
    sign = "+" if signed else ""
    text = f"{number:{sign},.{decimal_places}f}"
    if decimal_places:
        text = text.rstrip("0").rstrip(".")
    return text.replace("-", "−")


def format_percent(share: float | None) -> str:
    """Format the fraction `share` as a percentage.

    >>> format_percent(0.9999), format_percent(1.0), format_percent(0.256), format_percent(0.0123)
    ('>99%', '100%', '26%', '1.2%')
    """
    if share is None:
        return "–"
    if 0.995 <= share < 1:
        return ">99%"
    if share >= 0.095:
        return f"{share:.0%}"
    return f"{100 * share:.2g}%" if share >= 1e-4 else "0%"


def format_rate(rate: float | None) -> str:
    """Format the fraction `rate` as a percentage with three significant digits.

    >>> format_rate(0.12345), format_rate(None)
    ('12.3%', '–')
    """
    return "–" if rate is None else f"{format_number(100 * rate)}%"


def format_probability(probability: float | None) -> str:
    """Format a posterior `probability`, never as exactly 0% or 100%."""
    if probability is None:
        return "–"
    if probability < 0.01:
        return "<1%"
    return format_percent(min(probability, 0.999))


class Palette:
    """Maps offers to CSS colour classes. Only the highest-weighted offers get distinct ones."""

    def __init__(self, names: Sequence[str], weights: Sequence[float]) -> None:
        top_offers = sorted(range(len(names)), key=lambda offer: -weights[offer])[:_COLOUR_COUNT]
        self.colours = {names[offer]: f"c{index}" for index, offer in enumerate(sorted(top_offers))}

    def __call__(self, name: str | None) -> str:
        return "none" if name is None or name == NO_OFFER_NAME else self.colours.get(name, "other")


@dataclass(frozen=True)
class Axis:
    ticks: list[float]

    @classmethod
    def from_values(cls, values: Iterable[float | None], step_count: int = 4) -> Self:
        """Create an axis with round ticks that covers 0 and all `values`."""
        numbers = [0.0, *(value for value in values if value is not None)]
        min_step = (max(numbers) - min(numbers)) / step_count or 1.0
        magnitude = 10.0 ** floor(log10(min_step))
        step = next(
            magnitude * multiplier
            for multiplier in (1, 2, 5, 10)
            if magnitude * multiplier >= min_step
        )
        first, last = floor(min(numbers) / step), ceil(max(numbers) / step)
        return cls([index * step for index in range(first, max(last, first + 1) + 1)])

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


class IntervalEstimate(NamedTuple):
    """A point estimate with its interval."""

    label: str
    point_estimate: float
    low: float | None
    high: float | None
    colour: str
    annotation: str = ""
    observed: float | None = None  # drawn as a hollow marker


class BarSegment(NamedTuple):
    name: str
    colour: str
    start: float
    share: float


def build_stacked_bar(
    shares: Mapping[str, float], palette: Palette, remainder_label: str
) -> list[BarSegment]:
    """Return the segments of one stacked bar.

    Args:
        shares: Each offer's fraction of the bar.
        palette: Offers without a colour in the palette are merged into one segment.
        remainder_label: The label of the segment that receives `1 - sum(shares)`.
    """
    entries = [(name, colour, shares.get(name, 0.0)) for name, colour in palette.colours.items()]
    other_share = sum(share for name, share in shares.items() if name not in palette.colours)
    remainder = max(1 - sum(shares.values()), 0.0)
    if remainder_label == NO_OFFER_LABEL:
        entries += [(OTHER_OFFERS_LABEL, "other", other_share), (NO_OFFER_LABEL, "none", remainder)]
    else:
        entries.append((OTHER_OFFERS_LABEL, "other", other_share + remainder))
    segments, start = [], 0.0
    for name, colour, share in entries:
        if share > 1e-4:
            segments.append(BarSegment(name, colour, round(100 * start, 2), share))
            start += share
    return segments
