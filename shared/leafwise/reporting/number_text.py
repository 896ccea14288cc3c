"""Formatting of numbers for text that people read."""

from decimal import Decimal

_MAX_DECIMAL_PLACES = 9  # smaller differences are rounding error


def format_significant(value: float, digit_count: int = 3) -> str:
    """Round `value` to `digit_count` significant digits, and format it without an exponent."""
    rounded = Decimal(f"{round(value, _MAX_DECIMAL_PLACES):.{digit_count}g}")
    return f"{rounded:z,f}"


def format_signed(value: float | None, scale: float = 1) -> str:
    """Format `scale` × `value` with its sign, or a missing value as a dash."""
    if value is None:
        return "-"
    return ("+" if value >= 0 else "") + format_significant(scale * value)
