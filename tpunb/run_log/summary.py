"""What a list of runs says of each. It is found by skimming the log, which is far quicker than reading it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpunb.run_log.figures import RECENT_STEPS, recent_steps
from tpunb.run_log.history import entries, loop_bounds
from tpunb.run_log.series import as_floats

_COLUMN = re.compile(rb":\[[^]]*")
_UNUSED = (b'{"type":"memory"', b'{"type":"output"', b'{"type":"counters"')
_LOOP = b'{"type":"loop"'
_MOST_TIMED_STEPS = 4 * RECENT_STEPS
Span = tuple[float, float]


@dataclass(frozen=True)
class Summary:
    state: str
    has_dead_threads: bool
    done: int | None
    stop: int | None
    step_seconds: float | None
    latest: Mapping[str, Span]  # each metric's last value: the lowest and the highest among the ranks


def span_of(values: Iterable[float]) -> Span:
    """The lowest and the highest. NaN counts as the highest, so that it is never hidden."""
    ordered = sorted(values, key=lambda value: (value != value, value))
    return ordered[0], ordered[-1]


class _Log:
    """A line's shape is what remains without its columns, such as its type, its rank and its metrics' names.

    A log has many lines and few shapes, and only the last lines of a shape say how the run stands.
    """

    def __init__(self, data: bytes) -> None:
        self._lines = data.split(b"\n")[:-1]  # without what is unfinished
        self._shapes = _COLUMN.sub(b"", data).split(b"\n")[:-1]
        if len(self._shapes) != len(self._lines):  # a bracket that its line doesn't close
            self._shapes = [_COLUMN.sub(b"", line) for line in self._lines]

    def last_of_each_shape(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Entries with their positions, in the order of the log."""
        last = dict(zip(self._shapes, itertools.count()))
        loops = sorted(position for shape, position in last.items() if shape.startswith(_LOOP))
        others = [position for shape, position in last.items() if not shape.startswith((*_UNUSED, _LOOP))]
        for position in sorted(others + loops[-1:]):
            for entry in itertools.islice(self.back_from(position), 1):
                yield position, entry

    def back_from(self, position: int, until: int = -1) -> Iterator[dict[str, Any]]:
        """The entry at this position, and then the earlier ones of its shape."""
        shape = self._shapes[position]
        return entries(self._lines[n] for n in range(position, until, -1) if self._shapes[n] == shape)


def _last_numbers(backwards: Iterable[dict[str, Any]]) -> dict[str, tuple[int, float]]:
    """The step and the value of each metric's last number. Texts and the like end the search too."""
    found: dict[str, tuple[int, float]] = {}
    settled: set[str] = set()
    for entry in backwards:
        for name in entry["values"].keys() - settled:
            for step, value in zip(reversed(entry["step"]), reversed(entry["values"][name])):
                if isinstance(value, int | float):
                    found[name] = step, float(as_floats([[value]])[0, 0])
                if value is not None:
                    settled.add(name)
                    break
        if settled >= entry["values"].keys():
            break
    return {name: found[name] for name in entry["values"] if name in found}


def _pace(backwards: Iterable[dict[str, Any]]) -> tuple[int | None, float | None]:
    """The next step, and the mean time of the last ones."""
    parts, count = [], 0
    for entry in backwards:
        parts.append(as_floats([entry["step"], entry["seconds"], entry["compiling"]]))
        if (count := count + len(entry["step"])) >= _MOST_TIMED_STEPS:
            break
    if not count:
        return None, None
    steps, seconds, compiling = np.concatenate(parts[::-1], axis=1)
    recent = recent_steps(seconds, compiling)
    return int(steps[-1]) + 1, float(seconds[recent].mean()) if len(recent) else None


def _at_last_step(by_rank: Sequence[tuple[int, float]]) -> Span:
    last = max(step for step, _ in by_rank)
    return span_of(value for step, value in by_rank if step == last)


def skim(data: bytes) -> Summary:
    """Sums up the lines that follow a run's header."""
    log, state, has_dead_threads = _Log(data), "unfinished", False
    start, stop = None, None
    numbers: dict[str, dict[int, tuple[int, float]]] = {}  # by name and rank
    timed: dict[int, int] = {}  # by rank, the position of its last timings
    voided: dict[int, int] = {}  # and the position before which they don't count
    for position, entry in log.last_of_each_shape():
        kind, rank = entry.get("type"), entry.get("rank", 0)
        if kind == "metrics":
            for name, number in _last_numbers(log.back_from(position)).items():
                numbers.setdefault(name, {})[rank] = number
        elif kind == "steps":
            timed[rank] = position
        elif kind == "step program":
            voided[rank] = position
            timed.pop(rank, None)
        elif kind == "loop":
            start, stop = loop_bounds(entry)
        elif kind == "dead thread":
            has_dead_threads = True
        elif kind == "end":
            state = entry["state"]
    done, seconds = _pace(log.back_from(timed[min(timed)], voided.get(min(timed), -1)) if timed else ())
    latest = {name: _at_last_step(list(by_rank.values())) for name, by_rank in numbers.items()}
    return Summary(state, has_dead_threads, start if done is None else done, stop, seconds, latest)
