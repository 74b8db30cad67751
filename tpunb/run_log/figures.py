"""The figures on a run's dashboard."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tpunb.run_log.history import History

RECENT_SECONDS, RECENT_STEPS = 30.0, 50


@dataclass(frozen=True)
class Figures:
    """How far a run has got, and how fast it goes. None means unknown."""

    done: int | None  # the next step
    stop: int | None
    step_seconds: float | None  # the mean of recent steps, without those that compiled
    compile_seconds: float
    total_seconds: float
    waiting: dict[int, float]  # each rank's share of recent steps
    first_nan: tuple[int, str] | None
    timed_steps: int  # those that took `total_seconds`; fewer than `done` if the run began at a checkpoint
    last_compiling_step: int | None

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


def _first_nan(history: History) -> tuple[int, str] | None:
    nans = []
    for name, metric in history.metrics.items():
        for steps, values, _ in metric.distinct().values():
            if not (is_finite := np.isfinite(values)).all():
                first = is_finite.argmin()
                nans.append((int(steps[first]), f"{name} became {'NaN' if np.isnan(values[first]) else 'infinite'}"))
    return min(nans, default=None)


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
    return Figures(done, stop, step_seconds, compiling, total, waiting, _first_nan(history), timed, last_compiling)
