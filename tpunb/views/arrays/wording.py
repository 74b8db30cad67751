"""Statistics as words and as table cells."""

from __future__ import annotations

import math

from tpunb.arrays.layout import Layout
from tpunb.arrays.summaries import Stats
from tpunb.views.live.tree import Number
from tpunb.views.view import ALARM, callout, element

COLUMNS = ("Min", "Max", "Mean", "Std", "NaN", "Inf")
_PROBLEMS_SHOWN = 8


def number(value: float, digits: int = 5) -> str:
    """Formats a statistic. NaN means that there were no finite values, so it is written as "none"."""
    if isinstance(value, int):
        return str(value)
    return "none" if math.isnan(value) else f"{value:.{digits}g}"


def _digits(stats: Stats, least: int) -> int:
    """Enough digits to tell the minimum from the maximum."""
    return next((n for n in range(least, 17) if number(stats.min, n) != number(stats.max, n)), least)


def stats_cells(stats: Stats) -> list[Number]:
    """The statistics in the order of `COLUMNS`."""
    digits = _digits(stats, 4)
    cells = [Number(number(value, digits), value) for value in (stats.min, stats.max, stats.mean)]
    counts = [Number(element("b", f"color:{ALARM}", f"{n:,}") if n else 0, n) for n in (stats.nan, stats.inf)]
    return [*cells, Number(number(stats.std, 4), stats.std), *counts]


def describe_stats(stats: Stats) -> str:
    digits = _digits(stats, 5)
    named = [f"{name} {number(getattr(stats, name), digits)}" for name in ("min", "max", "mean")]
    finite = ", ".join([*named, f"std {number(stats.std)}"]) if stats.finite else "no finite values"
    others = ", ".join(f"{count:,} {kind}" for kind, count in stats.not_finite.items() if count)
    return f"{finite}; {others or 'no NaN or Inf'}"


def describe_terms(layout: Layout) -> str:
    """What it means that an array is unreduced."""
    total = {"sum": "sum", "max": "largest", "min": "smallest"}[layout.reduction]
    return (
        f"The devices hold {layout.partial_name}: each value of the array is the {total} of {layout.terms:,} numbers, "
        f"one from each device along {', '.join(layout.unreduced)}."
    )


def first_few(problems: list[str]) -> list[str]:
    """If there are more than a few problems, a last line says how many were left out."""
    more = len(problems) - _PROBLEMS_SHOWN
    return problems if more <= 0 else [*problems[:_PROBLEMS_SHOWN], f"… and {more:,} more."]


def alarm(problems: list[str]) -> str:
    """One box with the first few problems, as HTML. It is empty if there are none."""
    return callout(*(element("div", "", problem) for problem in first_few(problems)), colour=ALARM) if problems else ""
