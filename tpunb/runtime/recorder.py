"""Collects a run's reports and step times, and sends them on from a thread so that the loop never waits."""

from __future__ import annotations

import functools
import math
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tpunb.backends.base import Backend
from tpunb.model.errors import TpunbError
from tpunb.model.stacks import Backlog
from tpunb.model.status import DeviceUsage
from tpunb.process.background import log_errors, start_thread
from tpunb.protocol.requests import Earlier
from tpunb.protocol.runs import RunEntry
from tpunb.run_log.doubles import Doubles
from tpunb.run_log.entries import MAX_STEP, encode_entry
from tpunb.run_log.names import is_among
from tpunb.runtime.metric_values import (
    RESERVED,
    are_ready,
    as_number,
    as_plain,
    by_step,
    check_name,
    is_not_real,
    metric_name,
)
from tpunb.runtime.timing.device_clock import DeviceClock, Moment
from tpunb.runtime.timing.rounds import Numbering

SEND_SECONDS = 0.25
_MEMORY_SECONDS = 3.0
_TIMING_COLUMNS = ("step", "seconds", "waiting", "compiling", "time", "evaluating")
_ROWS_PER_LINE = 10_000


class Timing(NamedTuple):
    """What is known of a step's time when the host has come to its end."""

    began: Moment
    ended: Moment
    waiting: float
    compiling: float
    evaluations: Sequence[tuple[Moment, Moment]] = ()  # the parts of it that only read the weights


class StepWatcher(Protocol):
    """Something that follows a run's steps for a while, as a profile does. The loop's own thread calls it."""

    def after_step(self, step: int) -> None: ...

    def after_run(self, was_forced: bool) -> None: ...


class Recorder:
    """One rank's part of one attempt at a run."""

    def __init__(
        self,
        backend: Backend,
        request_id: str,
        rank: int,
        host: int,
        send: Callable[[RunEntry], None],
        earlier: Earlier,
    ) -> None:
        self.step: int | None = None  # the latest of `steps()`
        self._reported_step: int | None = None
        self._stretch: tuple[range, Timing, float, float] | None = None  # the latest, with the two totals at its end
        self._timed_step: int | None = None
        self.numbering = Numbering(rank, earlier.landmarks, lambda *pair: send(RunEntry(request_id, landmark=pair)))
        self.has_reported_in_step = False
        self.urgent = False  # a checkpoint of this step is on its way, and must not get ahead of its reports
        self.copy: Callable[[int, float, dict[str, Any]], None] | None = None  # gets a report's step, time and values
        self.watcher: StepWatcher | None = None
        # It gets a metric's step, name and value, and whether that was printed.
        self.on_not_finite: Callable[[int, str, float, bool], None] | None = None
        self.pause_for_nan: Callable[[], None] | None = None  # asks for the pause that is due at this step's end
        self._unchecked: list[tuple[int | range, dict[str, Any]]] = []  # the reports that may hold such a metric
        self._not_finite: set[str] = set()  # the metrics that it has been told of, until they are finite again
        self._backend, self.request_id, self._send = backend, request_id, send
        self._who = {"host": host, "rank": rank}
        self._count = earlier.next_step  # the step of the next report outside `steps()`
        self._counted_before: dict[str, int] = {}
        if backend.lazy:
            backend.lazy.take_readings()  # those of an earlier run that failed
            self._counted_before = backend.lazy.counters()
        self._reports: deque[tuple[int | range, float, dict[str, Any]]] = deque()
        self._tapped: deque[tuple[int, float, str, Any]] = deque()
        self._printed: deque[tuple[int, float, dict[str, float]]] = deque()
        self._exact_names: set[str] = set()  # of the metrics that have come in any other way
        self._printed_names: set[str] = set()
        self._doubles = Doubles()
        self._step_programs = 0
        self.clock = DeviceClock(backend.queue)
        self._timings: deque[tuple[range, Timing, float]] = deque()  # each with the time at which the host ended it
        self._began = self.clock.read(counts_queue=False)
        self._compiled_before = backend.training.compile_seconds()
        self._latest_seconds: deque[float] = deque(maxlen=5)
        # Where the runtime doesn't measure memory, the live arrays are added up. In mid-step the donated ones are
        # missing from those, so it is done between steps, once there are any.
        self._counts_arrays = backend.adds_up_arrays()
        self._has_steps = False
        self.usage_between_steps: DeviceUsage | None = None
        self._measured_between_steps = -math.inf
        self._flushing = threading.Lock()
        self._closed = threading.Event()
        start_thread("reports", self._send_regularly)

    @property
    def run_id(self) -> str:
        """It is the same in all attempts."""
        return self.request_id.partition("/")[0]

    @property
    def is_retry(self) -> bool:
        return "/" in self.request_id

    @property
    def latest_step(self) -> int | None:
        """How far the run has got, even in a loop without `steps()`."""
        return next((step for step in (self.step, self._reported_step, self._timed_step) if step is not None), None)

    @property
    def steps_made(self) -> tuple[int, int] | None:
        """The step that the loop is at, and a number that changes when the count begins anew."""
        step = self._timed_step if self.step is None or self._stretch else self.step
        return None if step is None else (step, self._step_programs)

    @property
    def last_of_stretch(self) -> int | None:
        """The latest step of `report_steps`. Once there is one, no other kind of step counts."""
        return self._stretch[0][-1] if self._stretch else None

    @property
    def has_metrics(self) -> bool:
        return bool(self._exact_names)

    def write(self, entry: dict[str, Any]) -> None:
        """Sends a line for the run's log at once."""
        last_step = entry["step"][-1] if entry["type"] == "metrics" else None
        self._send(RunEntry(self.request_id, encode_entry(entry | self._who), last_step))

    def begin_step(self, step: int) -> None:
        self.step, self.urgent, self.has_reported_in_step = step, False, False
        self._has_steps = True

    def report(self, metrics: dict[str, Any]) -> None:
        step = metrics.pop(
            "step", next(one for one in (self.last_of_stretch, self.step, self._count) if one is not None)
        )
        if not hasattr(step, "__index__") or abs(step) > MAX_STEP:
            raise TpunbError(
                f"A report's step must be a whole number up to {MAX_STEP:,}, not {step!r}. Leave it out inside steps()."
            )
        values = {name: self.take(name, value) for name, value in metrics.items()}
        self._count, self._reported_step = self._count + 1, int(step)
        self.has_reported_in_step = True
        self.record(int(step), values)

    def record_stretch(
        self, steps: range, vectors: dict[str, Any], waited: float, compiled: float, is_queued: bool
    ) -> None:
        """Records steps that one program has made. `waited` and `compiled` are this process's totals of seconds."""
        earlier, self._reported_step, self.has_reported_in_step = self._stretch, steps[-1], True
        if earlier and steps[0] >= earlier[0][0] and steps[-1] in earlier[0]:  # more metrics, or another device's
            return self.record(steps, vectors)
        now = self.clock.read(counts_queue=is_queued)
        if earlier:
            timing = Timing(earlier[1].ended, now, waited - earlier[2], compiled - earlier[3])
        else:
            self.begin_steps_anew()
            self.write({"type": "loop", "start": steps[0], "stop": None})
            timing = self._first_timing(now, compiled - self._compiled_before)
        self._stretch = steps, timing, waited, compiled
        self._reports.append((steps, time.time(), vectors))
        self._time(steps, timing)
        self._after_report(steps, vectors)

    def _first_timing(self, now: Moment, compiling: float) -> Timing:
        """The first steps began with their program's launch. The compilation before it goes to the very first."""
        launched = self._backend.training.loop_launched_at() or 0.0
        at = max(launched - compiling, self._began.at)
        return Timing(Moment(at, (), ends_hold=False, is_fenced=True, has_passed=True), now, 0.0, compiling)

    def record(self, step: int | range, values: dict[str, Any]) -> None:
        """The values are from `take`, or for a range from `take_vector`."""
        self._reports.append((step, time.time(), values))
        self._after_report(step, values)

    def forget(self, names: list[str]) -> None:
        """Takes back all that these metrics have so far."""
        self.flush()
        self._doubles.forget(names)
        self.write({"type": "forget", "names": names})

    def _after_report(self, step: int | range, values: dict[str, Any]) -> None:
        self._exact_names.update(values)
        self._count_for_copies(values, 1 if isinstance(step, int) else len(step))
        if self.urgent:
            self.flush()
        if self.on_not_finite:
            self._unchecked.append((step, values))
            self.check_reports(wait=not self._backend.lazy)  # under which a value is there only after a launch

    def _count_for_copies(self, names: Iterable[str], points: int = 1, is_printed: bool = False) -> None:
        if self.copy:
            self._doubles.count(names, points, is_printed)

    def check_reports(self, wait: bool = True) -> None:
        """Tells of a reported value that is not finite. Without `wait`, it looks only at those that are there."""
        while self._unchecked and (wait or are_ready(self._unchecked[0][1])):
            for step, values in by_step(*self._unchecked.pop(0)):
                self._check(step, values)

    def _check(self, step: int, values: dict[str, Any], is_printed: bool = False) -> None:
        bad = {name: value for name, value in values.items() if isinstance(value, float) and not math.isfinite(value)}
        known = self._not_finite  # perhaps under another spelling, if one of the two was printed
        news = [
            name
            for name in bad
            if not (is_among(name, known) if is_printed else name in known or self._is_told_as_printed(name))
        ]
        self._not_finite = self._not_finite - values.keys() | bad.keys()
        if news and self.on_not_finite:
            start_thread("reports", self.flush, wait=False)  # so that the dashboard has this value in the pause
            self.on_not_finite(step, news[0], bad[news[0]], is_printed)

    def _is_told_as_printed(self, name: str) -> bool:
        return any(is_among(printed, [name]) for printed in self._not_finite & self._printed_names)

    def tap(self, name: str, value: Any, step: int) -> None:
        """Records a float, or a device's scalar, that a script has given to another library. Any thread may call it."""
        if not isinstance(value, float):
            if self._backend.lazy and self._backend.lazy.is_on_device(value):  # reading it would change the program
                return
            value = self.take("value", value)
        if abs(step) <= MAX_STEP:
            self._reported_step = step
            self._count_for_copies([metric_name(name)])
            self._tapped.append((step, round(time.time(), 4), metric_name(name), value))
            if self.on_not_finite:
                self._check(step, {name: as_plain(value)})

    def tap_printed(self, step: int, values: dict[str, float]) -> None:
        """Records the numbers of a line of output. Any thread may call this."""
        if abs(step) <= MAX_STEP:
            self._printed.append((step, time.time(), values))
            if self.on_not_finite:
                self._printed_names.update(values)
                self._check(step, values, is_printed=True)

    def begin_steps_anew(self) -> None:
        if self._stretch:
            return
        self._step_programs += 1
        with self._flushing:
            self._timings.clear()
            self.write({"type": "step program"})

    def take_vector(self, name: str, vector: Any) -> Any:
        """A copy that stays as it is, perhaps on a device."""
        check_name(name, (*RESERVED, "step"))
        if is_not_real(vector.dtype) or getattr(vector.dtype, "kind", "") == "U":
            raise TpunbError(f"The metric {name!r} has the type {vector.dtype}. Give a vector of real numbers.")
        if isinstance(vector, np.generic | np.ndarray):
            return np.array(vector)
        try:
            return self._backend.training.read_later(vector)
        except TpunbError as error:
            raise TpunbError(f"Can't report the metric {name!r}. {error}") from None

    def take(self, name: str, value: Any) -> Any:
        """A metric as a value that JSON can hold, or as a device's scalar that will give one."""
        check_name(name, RESERVED)
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise TpunbError(
                f"The metric {name!r} is too large for a float. Report its logarithm, or report it as text."
            )
        if value is None or type(value) in (float, int, bool, str, dict):  # a dict is an image or a histogram
            return value
        shape = getattr(value, "shape", None)
        if shape is None or math.prod(shape) != 1 or is_not_real(getattr(value, "dtype", None)):
            what = f"has shape {list(shape)}" if shape and math.prod(shape) != 1 else f"is a {type(value).__name__}"
            raise TpunbError(
                f"The metric {name!r} {what}. Report one real number, such as its mean, or wrap an array in "
                "tpunb.Histogram() or tpunb.Image()."
            )
        return (
            as_number(value) if isinstance(value, np.generic | np.ndarray) else self._backend.training.read_later(value)
        )

    def time_step(self, step: int, timing: Timing, is_held: bool = False) -> None:
        """Records a step that the host has just ended. The loop's own thread calls this.

        If the run `is_held` there, `after_step` must follow once it goes on.
        """
        if not self._stretch:
            self._time(range(step, step + 1), timing)
        if not is_held:
            self.after_step(step)

    def after_step(self, step: int) -> None:
        if self._counts_arrays and time.monotonic() - self._measured_between_steps > _MEMORY_SECONDS:
            self.clock.wait()  # or counting would wait with the GIL, and the queued steps would seem to end at once
            self.usage_between_steps = self._measure_memory()
            self._measured_between_steps = time.monotonic()
        if self.watcher:
            self.watcher.after_step(step)

    def _time(self, steps: range, timing: Timing) -> None:
        self._timings.append((steps, timing, time.time()))
        self._has_steps, self._timed_step = True, steps[-1]

    def flush(self, wait: bool = True) -> None:
        """Sends what was reported; without `wait`, only as far as the devices have got."""
        with self._flushing:
            batches: dict[tuple[str, ...], list[tuple]] = {}
            for _ in range(len(self._reports)):
                steps, when, taken = self._reports[0]
                if not (wait or are_ready(taken)):
                    break
                for step, values in by_step(steps, taken):
                    batches.setdefault(tuple(values), []).append((step, round(when, 4), *values.values()))
                    self._copy(step, when, values)
                self._reports.popleft()
            self._write_batches(batches)
            self._flush_tapped(wait)
            self._flush_printed()
            # A step counts only with its reports, as Python runs ahead of the devices.
            self._flush_timings(before=self._reports[0][1] if self._reports and not wait else math.inf)

    def _flush_timings(self, before: float) -> None:
        self.clock.catch_up()
        rows: list[tuple] = []
        is_fenced, epoch = True, time.time() - time.perf_counter()
        while self._timings and self._timings[0][2] < before and self._timings[0][1].ended.has_passed:
            steps, timing, _ = self._timings.popleft()
            rows += _timing_rows(steps, timing, epoch)
            is_fenced = is_fenced and timing.began.is_fenced and timing.ended.is_fenced
            if not rows[-1][3]:
                self._latest_seconds.append(rows[-1][1])
        for first in range(0, len(rows), _ROWS_PER_LINE):
            columns = dict(zip(_TIMING_COLUMNS, zip(*rows[first : first + _ROWS_PER_LINE])))
            if not any(columns["evaluating"]):
                del columns["evaluating"]
            self.write({"type": "steps", **columns, "fenced": is_fenced})

    def backlog(self) -> Backlog | None:
        """What the host has launched and the devices have not finished. Any thread may call this."""
        steps = sum(len(steps) for steps, timing, _ in self._timings.copy() if not timing.ended.has_passed)
        if not steps:
            return Backlog() if self.clock.is_behind else None
        latest = self._latest_seconds.copy()
        return Backlog(steps, steps * statistics.median(latest) if latest else None)

    def _flush_tapped(self, wait: bool) -> None:
        batches: dict[tuple[str, ...], list[tuple]] = {}
        for _ in range(len(self._tapped)):
            step, when, name, value = self._tapped[0]
            if not wait and hasattr(value, "is_ready") and not value.is_ready():
                break
            value = as_plain(self._tapped.popleft()[-1])
            batches.setdefault((name,), []).append((step, when, value))
            self._exact_names.add(name)
            self._copy(step, when, {name: value})
        self._write_batches(batches, tapped=True)

    def _flush_printed(self) -> None:
        batches: dict[tuple[str, ...], list[tuple]] = {}
        lines = [self._printed.popleft() for _ in range(len(self._printed))]
        for step, when, values in lines:
            batches.setdefault(tuple(values), []).append((step, round(when, 4), *values.values()))
            self._count_for_copies(values, is_printed=True)
        shown_as = functools.cache(self._doubles.shown_as)
        for step, when, values in lines if self.copy else ():
            if shown := {new: value for name, value in values.items() if (new := shown_as(name))}:
                self._copy(step, when, shown)
        self._write_batches(batches, tapped=True, printed=True)

    def _write_batches(self, batches: dict[tuple[str, ...], list[tuple]], **marks: bool) -> None:
        """Each row has a step, a time, and the values with the batch's names."""
        for names, rows in batches.items():
            for first in range(0, len(rows), _ROWS_PER_LINE):
                steps, times, *columns = zip(*rows[first : first + _ROWS_PER_LINE])
                values = dict(zip(names, columns))
                self.write({"type": "metrics", "step": steps, "time": times, "values": values, **marks})

    def _copy(self, step: int, when: float, values: dict[str, Any]) -> None:
        try:
            if self.copy:
                self.copy(step, when, values)
        except Exception as error:  # the run's own log must not suffer from it
            self.copy = None
            self.write({"type": "warning", "text": f"Metrics are not copied from step {step} on: {error!r}"})

    def _send_regularly(self) -> None:
        measured = 0.0
        while not self._closed.wait(SEND_SECONDS):
            with log_errors("sending a run's reports"):
                self.flush(wait=False)
            if time.monotonic() - measured > _MEMORY_SECONDS:
                measured = time.monotonic()
                if not (self._counts_arrays and self._has_steps):
                    self._measure_memory()
                self._read_counters()

    def _measure_memory(self) -> DeviceUsage | None:
        with log_errors("measuring the devices' memory"):
            usage = self._backend.usage()
            self.write({"type": "memory", "bytes": usage.used_bytes, "capacity": usage.capacity})
            return usage
        return None

    def _read_counters(self) -> None:
        with log_errors("reading the framework's counters"):
            if self._backend.lazy:
                now = self._backend.lazy.counters()
                counts = {name: count - self._counted_before.get(name, 0) for name, count in now.items()}
                self.write({"type": "counters", "counts": {name: count for name, count in counts.items() if count}})

    def close(self, wait: bool = True) -> None:
        self._closed.set()
        if self.watcher:
            self.watcher.after_run(was_forced=not wait)
        self.flush(wait)
        self.clock.close()
        self._measure_memory()
        self._read_counters()


def _timing_rows(steps: range, timing: Timing, epoch: float) -> Iterator[tuple]:
    """Steps that were timed together share the time evenly, but the first has all of the compilation."""
    seconds, evaluating = timing.ended.since(timing.began), sum(end.since(start) for start, end in timing.evaluations)
    each, waiting = max(0.0, seconds - timing.compiling) / len(steps), round(timing.waiting / len(steps), 6)
    for later, step in zip(reversed(range(len(steps))), steps):
        own, compiling = (seconds - later * each, timing.compiling) if step == steps[0] else (each, 0)
        ended = round(epoch + timing.ended.at - later * each, 4)
        yield step, round(own, 6), waiting, round(compiling, 6), ended, round(evaluating, 6)
