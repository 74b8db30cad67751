"""The figures on a run's dashboard."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tpunb.run_log.history import History

_RECENT_SECONDS, _RECENT_STEPS = 30.0, 50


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


def figures(history: History) -> Figures:
    done = history.loop[0] if history.loop else None
    step_seconds, compiling, total, waiting = None, 0.0, 0.0, {}
    for rank, series in sorted(history.timings.items()):
        steps, seconds, waited, compiled = series.columns()
        if not len(steps):
            continue
        steady = np.flatnonzero(compiled == 0)
        within = np.searchsorted(np.cumsum(seconds[steady][::-1]), _RECENT_SECONDS)
        recent = steady[-max(_RECENT_STEPS, int(within)) :]
        if seconds[recent].sum() > 0:
            waiting[rank] = float(waited[recent].sum() / seconds[recent].sum())
        if rank == min(history.timings):
            done, compiling, total = int(steps[-1]) + 1, float(compiled.sum()), float(seconds.sum())
            # The mean, as a loop runs ahead of the devices in some steps and waits for them in others.
            step_seconds = float(seconds[recent].mean()) if len(recent) else None
    nans = []
    for name, metric in history.metrics.items():
        for steps, values in metric.distinct().values():
            bad = ~np.isfinite(values)
            if bad.any():
                first = bad.argmax()
                nans.append((int(steps[first]), f"{name} became {'NaN' if np.isnan(values[first]) else 'infinite'}"))
    stop = history.loop[1] if history.loop else None
    return Figures(done, stop, step_seconds, compiling, total, waiting, min(nans, default=None))
