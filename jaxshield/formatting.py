"""Numbers in messages and reports."""

import math

import numpy as np


def format_number(value: float | None, digits: int = 3) -> str:
    """Round to `digits` significant digits, or to an integer if that has more. No exponent."""
    if value is None or not math.isfinite(value):
        return "n/a"
    if abs(value) >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    return np.format_float_positional(float(value), digits, fractional=False, trim="-")
