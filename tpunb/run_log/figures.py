"""The figures on a run's dashboard."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpunb.run_log.history import History

RECENT_SECONDS, RECENT_STEPS = 30.0, 50


class Onset(NamedTuple):
    """The step at which a metric first was of a kind, "NaN" or "infinite"."""

    step: int
    metric: str
    kind: str


@dataclass(frozen=True)
class Figures:
    """How far a run has got, and how fast it goes. None means unknown."""

    done: int | None  # the next step
    stop: int | None
    step_seconds: float | None  # the mean of recent steps, without those that compiled
    compile_seconds: float
    total_seconds: float
    waiting: dict[int, float]  # each rank's share of recent steps
    onsets: tuple[Onset, ...]  # the earliest first
    timed_steps: int  # those that took `total_seconds`; fewer than `done` if the run began at a checkpoint
    last_compiling_step: int | None

    @property
    def first_nan(self) -> tuple[int, str] | None:
        """The first step at which a metric was not finite, and what happened to which."""
        return next(((step, f"{metric} became {kind}") for step, metric, kind in self.onsets), None)

    @property
    def seconds_left(self) -> float | None:
        if self.step_seconds is None or self.stop is None or self.done is None:
            return None
        return (self.stop - self.done) * self.step_seconds

    @property
    def stragglers(self) -> list[int]:
        """The ranks that the others wait for."""
        usual = (
            float(np.median(list(self.waiting.values())))
            if len(self.waiting) > 2
            else max(self.waiting.values(), default=0)
        )
        return [rank for rank, share in self.waiting.items() if usual - share > 0.15 and share < usual / 2]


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


def _onsets(history: History) -> tuple[Onset, ...]:
    """A metric that starts at infinity, as a best loss does, may become NaN much later. So it can have two."""
    found: dict[tuple[str, str], int] = {}
    for name, metric in history.metrics.items():
        for steps, values, _ in metric.distinct().values():
            if (is_finite := np.isfinite(values)).all():
                continue
            is_nan = np.isnan(values)
            for position in (is_finite.argmin(), *np.flatnonzero(is_nan)[:1]):
                key, step = (name, "NaN" if is_nan[position] else "infinite"), int(steps[position])
                found[key] = min(step, found.get(key, step))
    return tuple(sorted(Onset(step, name, kind) for (name, kind), step in found.items()))


def figures(history: History) -> Figures:
    done, stop = history.loop or (None, None)
    step_seconds, compiling, total, waiting, timed, last_compiling = None, 0.0, 0.0, {}, 0, None
    for rank, series in sorted(history.timings.items()):
        steps, seconds, waited, compiled = series.columns()
        if not len(steps):
            continue
        recent = recent_steps(seconds, compiled)
        if seconds[recent].sum() > 0:
            waiting[rank] = float(waited[recent].sum() / seconds[recent].sum())
        if rank == min(history.timings):
            done, timed, compiling, total = int(steps[-1]) + 1, len(steps), float(compiled.sum()), float(seconds.sum())
            # The mean, as a loop runs ahead of the devices in some steps and waits for them in others.
            step_seconds = float(seconds[recent].mean()) if len(recent) else None
            last_compiling = next(map(int, steps[compiled > 0][::-1]), None)
    return Figures(done, stop, step_seconds, compiling, total, waiting, _onsets(history), timed, last_compiling)
