"""A run's log, read as it grows, in the shape that a dashboard needs."""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tpunb.model.errors import TpunbError
from tpunb.model.stacks import DeadThread
from tpunb.model.units import count_of
from tpunb.run_log.doubles import Doubles
from tpunb.run_log.entries import FORMAT, HEADER, VERSION, has_fields, is_well_formed
from tpunb.run_log.media import Media, read_medium
from tpunb.run_log.pace import evaluating_in, is_fenced
from tpunb.run_log.series import Metric, Series, as_floats

_OUTPUT_LINES = 12
_RECENT_TIMINGS = 1000
_CUTS = {"cuts": [str]}
_NUMBERS = {int, float, bool}


def entries(lines: Iterable[bytes], on_damage: Callable[[bytes], object] = bool) -> Iterator[dict[str, Any]]:
    """Reads the lines of a log. One that is damaged goes to `on_damage` instead."""
    for line in lines:
        try:
            entry = json.loads(line)
        except ValueError:
            entry = None
        if isinstance(entry, dict) and is_well_formed(entry):
            yield entry
        elif line.strip():
            on_damage(line)


def describe_damage(lines: int, file: str = "the run's file") -> str:
    return (
        f"{count_of(lines, 'line')} of {file} can't be read, so steps or metrics are missing. "
        "If you have another copy of the file, use that."
    )


def check_header(header: dict[str, Any], where: str) -> None:
    if header.get("format") != FORMAT or not isinstance(header.get("version"), int):
        raise TpunbError(f"{where} is not a tpunb run: its first line is no run's header. Move it elsewhere.")
    if header["version"] > VERSION:
        raise TpunbError(f"{where} has format version {header['version']}, and this tpunb reads {VERSION}. Upgrade it.")
    hosts = header.get("hosts", header.get("ranks"))
    if not (has_fields(header, HEADER) and isinstance(hosts, int) and 0 < hosts <= header["ranks"]):
        raise TpunbError(f"{where} has a damaged first line. Mend it after another run's, or move the file elsewhere.")


class _Reruns:
    """Finds the spans of steps that a retry runs again. A loop may skip its first steps, or all, as a warm-up does."""

    def __init__(self) -> None:
        self._loops: dict[tuple[int, float], float] | None = None  # this retry's loops, each with its first report
        self._tapped: set[tuple[str, bool]] = set()  # the metrics that a script has written or printed in this retry

    def tapped_anew(self, entry: dict[str, Any]) -> list[str]:
        """The metrics that a script writes for the first time in a retry. Each is run again from this entry on."""
        if self._loops is None or not (entry.get("type") == "metrics" and entry.get("tapped") and entry["step"]):
            return []
        is_printed = bool(entry.get("printed"))
        names = [name for name in entry["values"] if (name, is_printed) not in self._tapped]
        self._tapped.update((name, is_printed) for name in names)
        return names

    @property
    def has_tapped(self) -> bool:
        return bool(self._tapped)

    def begun_by(self, entry: dict[str, Any]) -> list[tuple[int, float]]:
        kind, loops = entry.get("type"), self._loops
        if kind == "attempt":
            self._loops, self._tapped = {}, set()
        elif kind == "loop" and loops is not None:
            loops.setdefault(_span(entry), _span(entry)[1])
        elif kind == "metrics" and loops and entry["step"]:
            begun, least = [], min(entry["step"])
            for span, bound in [(span, bound) for span, bound in loops.items() if least < bound]:
                if steps := [step for step in entry["step"] if span[0] <= step < bound]:
                    loops[span] = min(steps)
                    begun.append((min(steps), bound))
            return begun
        return []


def _span(loop: dict[str, Any]) -> tuple[int, float]:
    return loop["start"], math.inf if loop["stop"] is None else loop["stop"]


def loop_bounds(loop: dict[str, Any]) -> tuple[int, int | None]:
    """Where a loop starts, and where the run will stop. Once a loop has come round again, nobody knows that."""
    number = loop.get("round")
    return loop["start"], None if isinstance(number, int) and number > 1 else loop["stop"]


def _without_doubles(log: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Leaves out what was printed of a metric that has also come exactly, perhaps from another host."""
    doubles = Doubles()
    for entry in log:
        doubles.add(entry)
    shown_as = functools.cache(doubles.shown_as)
    for entry in log:
        if not (entry.get("type") == "metrics" and entry.get("printed")):
            yield entry
        elif values := {shown: column for name, column in entry["values"].items() if (shown := shown_as(name))}:
            yield entry | {"values": values}


def rows(log: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for every report in a log. A retry replaces those of the steps that it runs again."""
    earlier: list[dict[str, Any]] = []
    current: list[dict[str, Any]] = []
    tapped: dict[tuple[int, int], dict[str, Any]] = {}  # the rows of a script, by step and rank
    reruns = _Reruns()
    for entry in _without_doubles(list(log)):
        kind = entry.get("type")
        for start, stop in reruns.begun_by(entry):
            earlier = [row for row in earlier if not start <= row["step"] < stop]
        for name in reruns.tapped_anew(entry):
            for row in earlier:
                if row["step"] >= entry["step"][0]:
                    row.pop(name, None)
        if kind == "attempt":
            earlier, current, tapped = earlier + current, [], {}
        elif kind == "forget":
            written = set(map(id, tapped.values()))
            current = [row for row in current if id(row) in written or row.keys().isdisjoint(entry["names"])]
        elif kind == "metrics" and entry.get("tapped"):  # a script writes one number at a time
            for step, when, *values in zip(entry["step"], entry["time"], *entry["values"].values()):
                if (step, entry["rank"]) not in tapped:
                    current.append({"step": step, "host": entry["host"], "rank": entry["rank"], "time": when})
                    tapped[step, entry["rank"]] = current[-1]
                tapped[step, entry["rank"]].update(zip(entry["values"], values))
        elif kind == "metrics":
            names, who = list(entry["values"]), {"host": entry["host"], "rank": entry["rank"]}
            current += (
                {**dict(zip(names, values)), "step": step, **who, "time": when}
                for step, when, *values in zip(entry["step"], entry["time"], *entry["values"].values())
            )
    earlier = [row for row in earlier if row.keys() - {"step", "host", "rank", "time"} or not reruns.has_tapped]
    return sorted(earlier + current, key=lambda row: (row["step"], row["rank"], row["time"]))


class History:
    """What a dashboard needs of a run, built up one entry at a time."""

    def __init__(self, header: dict[str, Any]) -> None:
        self.header = header
        self._metrics: dict[tuple[str, bool], Metric] = {}  # by name, and whether it was printed
        self.media: dict[str, Media] = {}
        self.step_times = Series(3)  # of rank 0's steps that didn't compile: step, milliseconds and time
        self.timings: dict[int, Series] = {}  # by rank: step, seconds, waiting, compiling, fenced and evaluating
        self.unfinished_output: dict[int, tuple[str, ...]] = {}  # by rank, of a live run; it follows `output`
        self.memory: dict[int, tuple[int | None, int | None]] = {}
        self.most_memory: dict[int, tuple[int | None, int | None]] = {}
        self.command: dict[str, Any] = {}  # the fields of the `command` lines
        self.provenance: dict[str, Any] = {}  # those, and the parts of the `provenance` lines
        self.output: dict[int, deque[str]] = {}
        self.counters: dict[int, dict[str, int]] = {}
        self.notes: list[str] = []
        self._about_variables: set[str] = set()  # the notes that stop being true when a host is lost
        self.warnings: dict[str, str] = {}  # a later one about the same thing replaces an earlier
        self.paused: str | None = None  # where the hosts are paused, if they are
        self.dead_threads: dict[int, list[DeadThread]] = {}  # by rank
        self.loop: tuple[int, int | None] | None = None
        # Once a run has gone without metrics for some steps: what could be tracked, and whether it stops on NaN.
        self.trackable: tuple[list[str], bool] | None = None
        self.end: dict[str, Any] | None = None
        self.damaged_lines = 0
        self._clock = 0.0  # when rank 0's latest step ended; all times are in seconds since the run's start
        self._reruns = _Reruns()
        self._doubles = Doubles()

    @property
    def metrics(self) -> dict[str, Metric]:
        """Those that are shown."""
        return {
            shown: metric
            for (name, is_printed), metric in list(self._metrics.items())
            if (shown := self._doubles.shown_as(name) if is_printed else name) is not None
        }

    def last_output(self) -> dict[int, list[str]]:
        """The latest lines of each rank."""
        ranks = sorted(self.output.keys() | self.unfinished_output.keys())
        return {
            rank: [*self.output.get(rank, ()), *self.unfinished_output.get(rank, ())][-_OUTPUT_LINES:] for rank in ranks
        }

    def add_line(self, line: bytes) -> None:
        if (entry := next(entries([line]), None)) is not None:
            self.add(entry)
        else:
            self.damaged_lines += bool(line.strip())

    def add(self, entry: dict[str, Any]) -> None:
        kind, rank = entry.get("type"), entry.get("rank", 0)
        self._doubles.add(entry)
        for span in self._reruns.begun_by(entry):
            for reported in self._reported():
                reported.rewind(*span)
        for name in self._reruns.tapped_anew(entry):
            if metric := self._metrics.get((name, bool(entry.get("printed")))):
                metric.rewind(entry["step"][0], math.inf)
        if kind == "metrics":
            self._add_metrics(rank, entry)
        elif kind == "steps":
            self._add_steps(rank, entry)
        elif kind == "step program":
            self.timings.pop(rank, None)
            self.step_times = self.step_times if rank else Series(3)
        elif kind == "forget":
            for name in entry["names"]:
                self._metrics.pop((name, False), None)
        elif kind == "trackable":
            self.trackable = entry["names"], entry["stops_on_nan"]
        elif kind == "loop":
            self.loop = loop_bounds(entry)
            if rank in self.timings:
                self.timings[rank].rewind(*_span(entry))
            if rank == 0:
                self.step_times.rewind(*_span(entry))
        elif kind == "attempt":
            self.paused = None
            self._forget_variables()
            self.notes.append(f"Retry {entry['number']}. {entry['cause']}")
            for series in (*self.timings.values(), self.step_times):
                series.begin_attempt()
            for reported in self._reported():
                reported.begin_attempt()
        elif kind == "memory":
            self.memory[rank] = entry["bytes"], entry["capacity"]
            if (entry["bytes"] or 0) > (self.most_memory.get(rank, (0,))[0] or 0):
                self.most_memory[rank] = self.memory[rank]
        elif kind == "command":
            self.command, self.provenance = self.command | entry, self.provenance | entry
        elif kind == "provenance":
            cuts = [cut for old in (self.provenance, entry["parts"]) if has_fields(old, _CUTS) for cut in old["cuts"]]
            self.provenance = self.provenance | entry["parts"] | {"cuts": cuts}
        elif kind == "counters":
            self.counters[rank] = entry["counts"]
        elif kind == "output":
            self.output.setdefault(rank, deque(maxlen=_OUTPUT_LINES)).extend(entry["lines"])
        elif kind == "note":
            self.notes.append(entry["text"])
            if entry.get("about") == "variables":
                self._about_variables.add(entry["text"])
        elif kind == "warning":
            self.warnings[str(entry.get("about", entry["text"]))] = entry["text"]
        elif kind == "pause":
            self.paused = entry["places"]
        elif kind == "dead thread":
            self.dead_threads.setdefault(rank, []).append(DeadThread(entry["name"], entry["error"]))
        elif kind == "end":
            self.end = entry
            if entry.get("error") == "HostLostError":
                self._forget_variables()

    def _forget_variables(self) -> None:
        self.notes = [note for note in self.notes if note not in self._about_variables]

    def _reported(self) -> list[Metric | Media]:
        return [*self._metrics.values(), *self.media.values()]

    def _since_start(self, times: list[float]) -> np.ndarray:
        return as_floats([times])[0] - self.header["time"]

    def _metric(self, name: str, is_printed: bool) -> Metric:
        if (name, is_printed) not in self._metrics:
            self._metrics[name, is_printed] = Metric(is_printed)
        return self._metrics[name, is_printed]

    def _add_metrics(self, rank: int, entry: dict[str, Any]) -> None:
        steps, times = np.array(entry["step"], float), self._since_start(entry["time"])
        for name, values in entry["values"].items():
            columns: list[Any] = [steps, values, times]
            if not _NUMBERS.issuperset(map(type, values)):
                for step, medium in zip(entry["step"], map(read_medium, values)):
                    if medium is not None:
                        self.media.setdefault(name, Media()).add(rank, step, medium)
                is_number = [type(value) in _NUMBERS for value in values]
                columns = [list(itertools.compress(column, is_number)) for column in columns]
            if len(columns[0]):
                self._metric(name, bool(entry.get("printed"))).extend(rank, *columns)

    def _add_steps(self, rank: int, entry: dict[str, Any]) -> None:
        # Rank 0 stands for the run. The others' steps only show who waits for whom at present.
        if rank not in self.timings:
            self.timings[rank] = Series(6, keep=_RECENT_TIMINGS if rank else None)
        count, columns = len(entry["step"]), [entry[name] for name in ("step", "seconds", "waiting", "compiling")]
        self.timings[rank].extend(*columns, [is_fenced(entry)] * count, evaluating_in(entry))
        if rank or not count:
            return
        steps, seconds, _, compiling, _, evaluating = self.timings[0].columns()[:, -count:]
        has_times = has_fields(entry, {"time": [(int, float)]}) and len(entry["time"]) == count
        times = self._since_start(entry["time"]) if has_times else self._clock + np.cumsum(seconds)
        self._clock = times[-1]
        self.step_times.append(np.array([steps, 1e3 * (seconds - evaluating), times])[:, compiling == 0])


def downsample(steps: np.ndarray, values: np.ndarray, buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest finite point of each bucket, in order, so that no spike is lost."""
    if len(values) <= 2 * buckets:
        return steps, values
    width = -(-len(values) // buckets)
    padded = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    finite = np.isfinite(padded)
    low, high = np.where(finite, padded, np.inf).argmin(1), np.where(finite, padded, -np.inf).argmax(1)
    starts = np.arange(len(padded)) * width
    chosen = np.unique(np.minimum(np.r_[0, starts + low, starts + high, len(values) - 1], len(values) - 1))
    return steps[chosen], values[chosen]
