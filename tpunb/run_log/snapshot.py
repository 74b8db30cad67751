"""A run at one moment. A view is made from that, as other threads go on adding to the run's history."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpunb.model.stacks import DeadThread
from tpunb.run_log.entries import Header
from tpunb.run_log.figures import Figures, figures
from tpunb.run_log.history import History
from tpunb.run_log.media import Item
from tpunb.run_log.summary import Span, Summary, span_of

OUT_OF_REACH = "out of reach"


class Trace(NamedTuple):
    """The points of a curve. While `revision` stays the same, points are only added at the end."""

    rank: int | None  # None if all ranks agree
    points: np.ndarray  # three rows: steps, values, and seconds since the run's start
    revision: int


@dataclass(frozen=True)
class Snapshot:
    header: Header
    state: str
    taken_at: float
    figures: Figures
    metrics: Mapping[str, Sequence[Trace]]
    printed: frozenset[str]  # those of the metrics that were read from the output
    step_times: Trace
    media: Mapping[str, Sequence[Item]]
    memory: Mapping[int, tuple[int | None, int | None]]  # once the run has ended, the most that was seen
    counters: Sequence[Mapping[str, int]]
    output: Mapping[int, list[str]]
    notes: Sequence[str]
    warnings: Sequence[str]
    trackable: tuple[list[str], bool] | None  # only if it has no metric
    paused: str | None
    dead_threads: dict[int, list[DeadThread]]
    end: Mapping[str, Any] | None
    command: Mapping[str, Any]
    provenance: Mapping[str, Any]
    damaged_lines: int
    can_pause: bool

    @classmethod
    def of(cls, history: History, state: str, can_pause: bool = True) -> Snapshot:
        """Call it under the run's lock. It copies no curve."""
        metrics = {
            name: [
                Trace(None if metric.is_shared else rank, points, metric.revision)
                for rank, points in metric.distinct().items()
            ]
            for name, metric in history.metrics.items()
        }
        return cls(
            header=history.header,
            state=state,
            taken_at=time.time(),
            figures=figures(history),
            metrics={name: traces for name, traces in metrics.items() if traces},
            printed=frozenset(name for name, metric in history.metrics.items() if metric.is_printed),
            step_times=Trace(None, history.step_times.columns(), history.step_times.revision),
            media={name: items for name, media in history.media.items() if (items := media.items())},
            memory=dict(history.most_memory if history.end else history.memory),
            counters=list(history.counters.values()),
            output=history.last_output(),
            notes=list(history.notes),
            warnings=list(filter(None, history.warnings.values())),
            trackable=None if history.metrics else history.trackable,
            paused=history.paused if state == "paused" else None,
            dead_threads={rank: list(deaths) for rank, deaths in history.dead_threads.items()},
            end=history.end,
            command=history.command,
            provenance=history.provenance,
            damaged_lines=history.damaged_lines,
            can_pause=can_pause,
        )

    @property
    def is_going(self) -> bool:
        """Whether more news may come."""
        return self.state in ("running", "paused", OUT_OF_REACH)

    def latest(self) -> dict[str, Span]:
        """Each metric's last value. A rank that lags doesn't differ from the others, so it is left out."""
        latest = {}
        for name, traces in self.metrics.items():
            lasts = [trace.points[:2, -1].tolist() for trace in traces]
            last_step = max(step for step, _ in lasts)
            latest[name] = span_of(value for step, value in lasts if step == last_step)
        return latest

    def summary(self) -> Summary:
        shown = self.figures
        progress = shown.done, shown.stop, shown.step_seconds
        return Summary(
            self.state, bool(self.dead_threads), *progress, self.latest(), self.command, bool(self.damaged_lines)
        )
