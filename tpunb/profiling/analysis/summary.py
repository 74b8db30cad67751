"""Reduces one host's trace to what a profile shows of it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tpunb.profiling.analysis.device import Device, Flights
from tpunb.profiling.analysis.loop_thread import LoopThread
from tpunb.profiling.analysis.losses import lost_time
from tpunb.profiling.analysis.records import (
    CollectiveTime,
    DeviceTime,
    HostSummary,
    Loss,
    OpTime,
    Split,
    Stall,
    StepTime,
)
from tpunb.profiling.analysis.steps import WHOLE, find_steps
from tpunb.profiling.analysis.timeline import step_timeline
from tpunb.profiling.spans import Cover, Spans
from tpunb.profiling.trace import DeviceTrace, Doing, Trace, without_number

_STALLS_KEPT = 12


def summarise(trace: Trace, host: int) -> HostSummary:
    summary = HostSummary(host, f"host {host}", trace.host_name, trace.chip, trace.started_ns, warnings=trace.warnings)
    thread = LoopThread(trace)
    summary.compilations = thread.compilations
    if trace.notes:
        summary.slice_type, summary.knows_causes = trace.notes.slice_type, trace.notes.compilations is not None
        summary.cell_seconds = 0 if trace.notes.steps else (trace.notes.end_ns - trace.notes.start_ns) / 1e9
    if not any(len(device.ops) for device in trace.devices):
        return summary
    lost = lost_time(trace)
    steps = find_steps(trace, thread.during(Doing.COMPILE), lost)
    summary.loss, summary.partial_step = _loss(trace, lost), steps.partial
    summary.step_meaning, summary.compiling_steps = steps.meaning, steps.compiling
    summary.has_steps, summary.covers_only_steps = steps.meaning != WHOLE, steps.are_of_run
    totals = _Totals(trace, thread, len(steps.windows))
    for raw in trace.devices:
        if (windows := steps.windows.get(raw.name)) is None:
            summary.devices.append(DeviceTime(raw.name, host, {}, 0, 0, 0))
            continue
        device = Device(trace, raw)
        summary.devices.append(totals.add(device, host, windows, windows if steps.are_of_run else _whole(raw, lost)))
        if not summary.timelines:  # the host's first device stands for all
            summary.read_back = thread.read_back(device.busy, windows)
            middle = windows[max(0, len(windows) // 2 - 1) :][:3]
            for start, end, number in zip(middle.starts.tolist(), middle.ends.tolist(), middle.labels.tolist()):
                summary.timelines[number] = step_timeline(trace, device, thread, start, end)
    summary.ops, summary.collectives = totals.ops(), totals.collectives
    summary.steps, summary.stalls = totals.steps(next(iter(steps.windows.values())).labels), totals.stalls()
    return summary


def _loss(trace: Trace, lost: Cover) -> Loss | None:
    if not len(lost):
        return None
    runs = next(device.runs for device in trace.devices if len(device.ops))
    (position,) = runs.index_at(lost.starts[:1])
    if position < 0:
        return Loss("", 0)
    return Loss(without_number(trace.programs[runs.labels[position]]), float(runs.lengths[position]))


def _whole(device: DeviceTrace, lost: Cover) -> Spans:
    """The time that xprof counts, from the device's first operation or step to its last, less what was lost."""
    spans = device.ops[:1] + device.steps
    first, last = spans.starts.min(), max(device.ops.ends.max(), spans.ends.max())
    starts, ends = (np.clip(times, first, last) for times in (np.r_[first, lost.ends], np.r_[lost.starts, last]))
    return Spans(starts, ends, np.arange(len(starts)))


def _start_in(spans: Spans, windows: Spans) -> np.ndarray:
    return (windows.index_at(spans.starts) >= 0) | (spans.starts == windows.ends[-1]) & (spans.lengths == 0)


class _Totals:
    """Adds up a host's devices one at a time, so that only one device's arrays are in memory."""

    def __init__(self, trace: Trace, thread: LoopThread, device_count: int) -> None:
        self._trace, self._thread, self._device_count = trace, thread, device_count
        self._seconds, self._counts, self._leaf_counts = np.zeros((3, len(trace.operations)))
        self._splits: list[np.ndarray] = []
        self._stalls = np.zeros(len(thread.table))
        self._collectives: dict[str, CollectiveTime] = {}

    def add(self, device: Device, host: int, steps: Spans, counted: Spans) -> DeviceTime:
        """`counted` is the time that the totals cover."""
        self._add_steps(device, steps)
        for flights in device.flights():
            self._add_collective(device, flights, steps, counted)
        size, is_counted = len(self._seconds), _start_in(device.ops, counted)
        counts = np.bincount(device.ops.labels, is_counted, size)
        seconds = np.bincount(device.ops.labels, device.own_seconds * is_counted, size)
        self._seconds += seconds
        self._counts += counts
        self._leaf_counts += np.bincount(device.ops.labels, is_counted & device.is_leaf, size)
        categories: defaultdict[str, float] = defaultdict(float)
        for label in np.flatnonzero(counts).tolist():
            categories[self._trace.operations[label].category] += float(seconds[label])
        ranked = dict(sorted(categories.items(), key=lambda pair: -pair[1]))
        busy, exposed = float(device.busy.within(counted).sum()), float(device.exposed(counted).sum())
        return DeviceTime(
            device.name, host, ranked, busy - exposed, exposed, max(0, float(counted.lengths.sum()) - busy)
        )

    def _add_steps(self, device: Device, steps: Spans) -> None:
        thread, busy, exposed = self._thread, device.busy.within(steps), device.exposed(steps)
        starved, compiling, voting = (
            device.idle_during(thread.during(doing), steps) for doing in (Doing.INPUT, Doing.COMPILE, Doing.HOSTS)
        )
        copying = device.copying.within(steps)
        idle = np.maximum(0, steps.lengths - busy - starved - compiling)
        self._splits.append(np.array([busy - exposed, exposed, starved, idle, exposed + voting, copying]))
        idle_in_steps = (device.busy | steps).within(thread.spans) - device.busy.within(thread.spans)
        self._stalls += np.bincount(thread.spans.labels, idle_in_steps, len(self._stalls)) / len(steps)

    def _add_collective(self, device: Device, flights: Flights, steps: Spans, counted: Spans) -> None:
        operation, whole = flights.operation, flights.whole[_start_in(flights.whole, counted)]
        if not len(whole):
            return
        waits = flights.waits if len(flights.waits) else flights.whole
        exposed = device.waited_for(waits)
        exchange, notes = operation.exchange, self._trace.notes
        assert exchange
        estimate = notes.estimates.get(operation.key) if notes else None
        own = CollectiveTime(
            without_number(operation.program),
            exchange.name,
            exchange.kind,
            self._trace.source_of(operation),
            estimate.axes if estimate else None,
            exchange.members,
            estimate.nbytes if estimate else exchange.nbytes,
            estimate.seconds if estimate else None,
            count=len(whole),
            seconds=float(whole.lengths.sum()),
            hidden_seconds=float(device.computing.within(whole).sum()),
            exposed_seconds=float(exposed[_start_in(waits, counted)].sum()),
            exposed_per_step=float(exposed[_start_in(waits, steps)].sum()) / len(steps) / self._device_count,
        )
        if earlier := self._collectives.get(operation.key):
            own = add_collectives(earlier, own, earlier.exposed_per_step + own.exposed_per_step)
        self._collectives[operation.key] = own

    @property
    def collectives(self) -> list[CollectiveTime]:
        return list(self._collectives.values())

    def ops(self) -> list[OpTime]:
        found = []
        for label in np.flatnonzero(self._counts).tolist():
            one = self._trace.operations[label]
            runs = float(self._leaf_counts[label])  # a loop's own FLOPs and bytes are those of the operations in it
            figures = float(self._seconds[label]), int(self._counts[label]), one.flops * runs, one.nbytes * runs
            found.append(
                OpTime(without_number(one.program), one.name, one.category, self._trace.source_of(one), *figures)
            )
        return found

    def steps(self, numbers: np.ndarray) -> list[StepTime]:
        rows = np.mean(self._splits, axis=0).T.tolist()
        return [StepTime(number, Split(*row[:4]), *row[4:]) for number, row in zip(numbers.tolist(), rows)]

    def stalls(self) -> list[Stall]:
        seconds = (self._stalls / self._device_count).tolist()
        prefetching = self._trace.notes.prefetching if self._trace.notes else []
        stalls = [
            Stall(doing, place, time, place in prefetching)
            for (doing, place), time in zip(self._thread.table, seconds)
            if doing not in (Doing.COMPILE, Doing.DEVICES)
        ]
        return sorted(stalls, key=lambda stall: -stall.seconds)[:_STALLS_KEPT]


def add_collectives(first: CollectiveTime, second: CollectiveTime, exposed_per_step: float) -> CollectiveTime:
    return replace(
        first,
        count=first.count + second.count,
        seconds=first.seconds + second.seconds,
        hidden_seconds=first.hidden_seconds + second.hidden_seconds,
        exposed_seconds=first.exposed_seconds + second.exposed_seconds,
        exposed_per_step=exposed_per_step,
    )
