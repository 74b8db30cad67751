"""Chooses the numbers along an axis, and writes them with as many digits as tell them apart.

`live/js/ticks.js` follows the same rules, for charts that the page zooms by itself.
"""

from __future__ import annotations

import math


def round_step(at_least: float) -> float:
    """The smallest of 1, 2 and 5 times a power of ten that is at least so large."""
    power = 10.0 ** math.floor(math.log10(at_least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= at_least * 0.999)


def linear_ticks(low: float, high: float, most: int, least_step: float = 0) -> list[tuple[float, str]]:
    """Up to about `most` round numbers from `low` to `high`, each with its label."""
    size = max(abs(low), abs(high))
    step = round_step(max(high / most - low / most, least_step, size * 1e-14, 1e-300))
    values = [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    power = math.floor(math.log10(step) + 1e-9)
    if 1e-3 <= size < 1e7 or not size:
        return [(value, f"{value:,.{max(0, -power) if size else 0}f}") for value in values]
    digits = max(0, math.floor(math.log10(size)) - power)
    return [(value, f"{value:.{digits}e}" if value else "0") for value in values]


def log_ticks(low: float, high: float, most: int) -> list[tuple[float, str]]:
    """Ticks for a logarithmic axis between two positive numbers."""
    first, last = math.floor(math.log10(low)), min(307, math.ceil(math.log10(high)))
    if high / low < 10:
        return linear_ticks(low, high, most)
    factors = (1, 3) if last - first <= 3 else (1,)
    every = max(1, math.ceil((last - first - 1) / most))
    values = [factor * 10.0**power for power in range(first, last + 1) if power % every == 0 for factor in factors]
    return [
        (value, f"{value:,.7g}" if 1e-3 <= value < 1e7 else f"{value:.0e}") for value in values if low <= value <= high
    ]


def distinct_labels(low: float, high: float) -> tuple[str, str]:
    """Writes the two ends of a range."""
    digits = next((n for n in range(3, 17) if f"{low:.{n}g}" != f"{high:.{n}g}"), 3)
    whole_digits = len(f"{max(abs(low), abs(high)):.0f}")
    digits = max(digits, whole_digits) if whole_digits <= 7 else digits
    return f"{low:,.{digits}g}", f"{high:,.{digits}g}"
