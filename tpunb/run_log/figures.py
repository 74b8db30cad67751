"""The figures on a run's dashboard."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpunb.run_log.history import History
from tpunb.run_log.pace import Pace, counted_steps, pace_of, recent_steps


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
    pace: Pace  # of the steps that didn't compile: the recent ones, or all once the run has ended
    compile_seconds: float
    total_seconds: float
    waiting: dict[int, float]  # each rank's share of recent steps
    onsets: tuple[Onset, ...]  # the earliest first
    timed_steps: int  # those that took `total_seconds`; fewer than `done` if the run began at a checkpoint
    last_compiling_step: int | None

    @property
    def step_seconds(self) -> float | None:
        """The usual step."""
        return self.pace.usual

    @property
    def first_nan(self) -> tuple[int, str] | None:
        """The first step at which a metric was not finite, and what happened to which."""
        return next(((step, f"{metric} became {kind}") for step, metric, kind in self.onsets), None)

    @property
    def seconds_left(self) -> float | None:
        if self.pace.mean is None or self.stop is None or self.done is None:
            return None
        return (self.stop - self.done) * self.pace.mean

    @property
    def stragglers(self) -> list[int]:
        """The ranks that the others wait for."""
        usual = (
            float(np.median(list(self.waiting.values())))
            if len(self.waiting) > 2
            else max(self.waiting.values(), default=0)
        )
        return [rank for rank, share in self.waiting.items() if usual - share > 0.15 and share < usual / 2]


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
    pace, compiling, total, waiting, timed, last_compiling = Pace(), 0.0, 0.0, {}, 0, None
    for rank, series in sorted(history.timings.items()):
        steps, seconds, waited, compiled, fenced, evaluating = series.columns()
        if not len(steps):
            continue
        recent = recent_steps(seconds, compiled)
        if seconds[recent].sum() > 0:
            waiting[rank] = min(1.0, float(waited[recent].sum() / seconds[recent].sum()))
        if rank == min(history.timings):
            done, timed, compiling, total = int(steps[-1]) + 1, len(steps), float(compiled.sum()), float(seconds.sum())
            counted = counted_steps(seconds, compiled, has_ended=bool(history.end))
            pace = pace_of(seconds[counted], fenced[counted], evaluating[counted])
            last_compiling = next(map(int, steps[compiled > 0][::-1]), None)
    return Figures(done, stop, pace, compiling, total, waiting, _onsets(history), timed, last_compiling)
