"""How long a run's steps take."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tpunb.run_log.entries import has_fields

_ALWAYS_COMPILING = 5  # steps
RECENT_SECONDS, RECENT_STEPS = 30.0, 50
# A step is long if it takes twice the median and this much more. A host's own hiccups stay below that.
_LONG_MARGIN_SECONDS = 0.05


class Pace(NamedTuple):
    usual: float | None = None  # the mean without evaluations, and without the long steps, such as those with a save
    mean: float | None = None
    long_steps: int = 0
    has_evaluations: bool = False  # that take enough time to matter


def is_fenced(entry: dict[str, Any]) -> bool:
    """Whether the steps of a line were timed as the devices finished them, and not as the host launched them."""
    return entry.get("fenced") is True


def evaluating_in(entry: dict[str, Any]) -> list[float]:
    """The seconds of each step of a line that were spent on evaluations."""
    is_there = has_fields(entry, {"evaluating": [(int, float)]}) and len(entry["evaluating"]) == len(entry["step"])
    return entry["evaluating"] if is_there else [0] * len(entry["step"])


def counted_steps(seconds: np.ndarray, compiling: np.ndarray, has_ended: bool) -> np.ndarray:
    """The positions of the steps that give the pace. Those that compiled count only if all of several did."""
    counted = np.flatnonzero(compiling == 0) if has_ended else recent_steps(seconds, compiling)
    return counted if len(counted) or len(seconds) < _ALWAYS_COMPILING else np.arange(1, len(seconds))


def pace_of(seconds: np.ndarray, fenced: np.ndarray, evaluating: np.ndarray | float = 0.0) -> Pace:
    """Only a fenced step can be long. Any other may hold the wait for the steps before it, which look too short."""
    if not len(seconds):
        return Pace()
    is_long, mean, seconds = fenced > 0, float(seconds.mean()), seconds - evaluating
    if is_long.any():
        # The usual step is not the median itself, which would be too low wherever steps vary upwards.
        is_long &= seconds > 2 * np.median(seconds[is_long]) + _LONG_MARGIN_SECONDS
    return Pace(float(seconds[~is_long].mean()), mean, int(is_long.sum()), bool(np.mean(evaluating) > mean / 100))


def recent_steps(seconds: np.ndarray, compiling: np.ndarray) -> np.ndarray:
    """The positions of the latest steps that didn't compile."""
    size = 1024  # it looks back only as far as it must, as a run may have millions of steps
    while True:
        first = max(0, len(seconds) - size)
        steady = first + np.flatnonzero(compiling[first:] == 0)
        wanted = max(RECENT_STEPS, int(np.searchsorted(np.cumsum(seconds[steady][::-1]), RECENT_SECONDS)))
        if wanted < len(steady) or not first:
            return steady[-wanted:]
        size *= 8
