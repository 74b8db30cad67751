"""What a list of runs says of each. It is found by skimming the log, which is far quicker than reading it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tpunb.run_log.doubles import Doubles
from tpunb.run_log.history import loop_bounds
from tpunb.run_log.line_index import LineIndex
from tpunb.run_log.names import is_among
from tpunb.run_log.pace import counted_steps, evaluating_in, is_fenced, pace_of
from tpunb.run_log.series import as_floats

_MOST_TIMED_LINES = 64
_MOST_COUNTED_LINES = 16
_LINES_PER_RANK = 3  # how far back to look for the other ranks' last values
_FIRST_LINES = 48  # among which the record of what the run was is looked for
_BULK = re.compile(rb'{"type":"provenance","size":(\d{1,12}),"parts":')
Span = tuple[float, float]


@dataclass(frozen=True)
class Summary:
    state: str
    has_dead_threads: bool
    done: int | None
    stop: int | None
    step_seconds: float | None
    latest: Mapping[str, Span]  # each metric's last value: the lowest and the highest among the ranks
    command: Mapping[str, Any] = field(default_factory=dict)  # the fields of the log's `command` lines
    is_damaged: bool = False


def span_of(values: Iterable[float]) -> Span:
    """The lowest and the highest. NaN counts as the highest, so that it is never hidden."""
    ordered = sorted(values, key=lambda value: (value != value, value))
    return ordered[0], ordered[-1]


class _Report(NamedTuple):
    line: int
    step: int
    value: Any
    is_printed: bool


def _last_reports(log: LineIndex, name: str, lines: np.ndarray, ranks: int) -> dict[int, _Report]:
    """Each rank's last report of a metric. Some ranks may never have made one, so the search is limited."""
    found: dict[int, _Report] = {}
    patience = _LINES_PER_RANK * ranks
    for line, entry in log.backwards(lines):
        if name not in entry["values"]:  # it is the column of steps or of times
            break
        for step, value in zip(reversed(entry["step"]), reversed(entry["values"][name])):
            if isinstance(value, int | float):
                found.setdefault(entry["rank"], _Report(line, step, value, bool(entry.get("printed"))))
                break
        patience -= bool(found) or any(value is not None for value in entry["values"][name])
        if len(found) == ranks or not patience:
            break
    return found


def _count_points(log: LineIndex, lines: np.ndarray) -> int:
    """For a long run, it is estimated from a sample."""
    sample = lines[:: -(-len(lines) // _MOST_COUNTED_LINES)]
    return sum(len(entry["step"]) for _, entry in log.backwards(sample)) * len(lines) // len(sample)


def _last_of_each(log: LineIndex, ranks: int) -> dict[str, list[tuple[int, _Report]]]:
    """The last reports of the metrics that are shown, each with its rank."""
    columns = [(name, lines, _last_reports(log, name, lines, ranks)) for name, lines in log.by_column("metrics")]
    doubles = Doubles()
    samples = (lines[[0, len(lines) // 2, -1]] for _, lines, _ in columns)
    if any(entry.get("printed") for lines in samples for _, entry in log.backwards(lines)):
        is_printed = log.marked("printed")
        parts = [(name, lines[is_printed[lines] == flag]) for name, lines, _ in columns for flag in (False, True)]
        columns = [(name, lines, _last_reports(log, name, lines, ranks)) for name, lines in parts]
        exact = [name for name, lines, found in columns if found and not is_printed[lines[0]]]
        doubled = [name for name, lines, found in columns if found and is_printed[lines[0]] and is_among(name, exact)]
        for name, lines, found in columns:
            if found and any(is_among(one, [name]) for one in doubled):
                doubles.count([name], _count_points(log, lines) // len(found), bool(is_printed[lines[0]]))
    reports: dict[str, list[tuple[int, _Report]]] = {}
    for name, _, found in columns:
        shown = doubles.shown_as(name) if any(one.is_printed for one in found.values()) else name
        if shown is not None:
            reports.setdefault(shown, []).extend(found.items())
    return reports


def _latest(log: LineIndex, ranks: int) -> dict[str, Span]:
    latest = {}
    for name, found in _last_of_each(log, ranks).items():
        by_rank = dict(sorted(found, key=lambda pair: pair[1].line))
        if numbers := list(by_rank.values()):
            last = max(report.step for report in numbers)  # a rank that lags doesn't differ from the others
            values = as_floats([[report.value for report in numbers if report.step == last]])
            latest[name] = span_of(values[0].tolist())
    return latest


def _pace(log: LineIndex, has_ended: bool) -> tuple[int | None, float | None]:
    """The next step, and the usual step's time. Rank 0 stands for the run, and a sample for a long one."""
    lines = log.of_type("steps", rank=0)
    lines = lines[lines > log.of_type("step program", rank=0).max(initial=-1)]
    # Steps that the host timed are right only in an unbroken stretch, as some hold the wait for the others.
    if has_ended and len(lines) > _MOST_TIMED_LINES and any(is_fenced(entry) for _, entry in log.backwards(lines[-1:])):
        lines = lines[np.linspace(0, len(lines) - 1, _MOST_TIMED_LINES).astype(int)]
    found = [entry for _, entry in log.backwards(lines[-_MOST_TIMED_LINES:])][::-1]
    steps, seconds, compiling = as_floats(
        [[value for entry in found for value in entry[name]] for name in ("step", "seconds", "compiling")]
    )
    fenced = np.array([is_fenced(entry) for entry in found for _ in entry["step"]], bool)
    (evaluating,) = as_floats([[value for entry in found for value in evaluating_in(entry)]])
    counted = counted_steps(seconds, compiling, has_ended)
    pace = pace_of(seconds[counted], fenced[counted], evaluating[counted])
    return int(steps[-1]) + 1 if len(steps) else None, pace.usual


def read_without_bulk(file: BinaryIO) -> bytes:
    """A run's file without its source and its packages, which are not even read."""
    kept = []
    for _ in range(_FIRST_LINES):
        start = file.tell()
        if bulk := _BULK.match(file.readline(64)):
            file.seek(start + bulk.end() + int(bulk[1]))
            if file.readline().startswith(b',"after":' + bulk[1]):
                continue
        file.seek(start)
        kept.append(file.readline())
    return b"".join([*kept, file.read()])


def skim(data: bytes, ranks: int) -> Summary:
    """Sums up a run's file."""
    log = LineIndex(data + b"\n" if data.endswith(b"}") else data)  # an editor may have dropped the last newline

    def last(kind: str) -> dict[str, Any] | None:
        return next((entry for _, entry in log.backwards(log.of_type(kind))), None)

    end, loop = last("end"), last("loop")
    done, seconds = _pace(log, has_ended=end is not None)
    start, stop = loop_bounds(loop) if loop else (None, None)
    state, has_dead_threads = end["state"] if end else "unfinished", bool(last("dead thread"))
    commands = [entry for _, entry in log.backwards(log.of_type("command"))]
    command = {name: value for entry in reversed(commands) for name, value in entry.items()}
    done = start if done is None else done
    return Summary(state, has_dead_threads, done, stop, seconds, _latest(log, ranks), command, log.is_damaged)
