"""Builds a `Trace` from a file's lines, by the names that XLA gives to them and to their events."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from tpunb.profiling.notes import Unreadable
from tpunb.profiling.reading.operations import category_by_name, exchange_of, tpu_operation
from tpunb.profiling.spans import Spans
from tpunb.profiling.trace import CPU, DeviceTrace, Doing, Operation, Trace, without_number

Item = TypeVar("Item")
Stats = Mapping[str, Any]

_TPU = re.compile(r"/device:(TPU:[0-9]+)( SparseCore)?")
DEVICE_LINES = ("XLA Ops", "Async XLA Ops", "XLA Modules", "XLA TraceMe", "Steps", "Sparse Core Ops")
_HOST_EVENTS = {  # JAX's, and then torch_xla's
    Doing.LAUNCH: r"PjitFunction\(|ScheduleSyncTensorsGraph$",
    Doing.READ: r"np\.asarray\(jax\.Array\)|\w+ComputationClient::TransferFromDevice",
    Doing.COMPILE: r"backend_compile|lower_sharding_computation|trace_to_jaxpr|XLAGraphExecutor::Compile",
    # Transfers to the devices, tf.data, Python's own tracer, and what people call their annotations.
    Doing.INPUT: r"(Batched)?DevicePut|batched_device_put|Iterator(GetNext|::)|\$.* (__)?next(__)?$"
    r"|(?i:([a-z]+[_ ])*(load(ing|er)?|data(loader)?|input|batch(es)?)([_ ][a-z]+)*$)",
}
_FENCE = "jit_tpunb_fence"  # the program with which tpunb waits for the devices
# On a CPU these only wait for the operations inside them, which may be on other threads.
_CPU_CONTAINERS = ("while", "conditional", "call")
_CPUS_PER_PROCESS = 2048  # XLA numbers the CPU devices of each process from a multiple of this


@dataclass(frozen=True)
class Label:
    """What all events with one label share."""

    name: str
    display_name: str
    stats: Stats


@dataclass(frozen=True)
class EventLine:
    """The events of a host's thread, or those of one kind on a device."""

    name: str
    spans: Spans
    names: Mapping[int, str]  # by label
    describe: Callable[[int], Label]
    stats_of: Callable[[int], Stats]  # the event at that position
    device_seconds: np.ndarray | None = None


class _Table(Generic[Item]):
    """Gives each distinct item a position in a list."""

    def __init__(self, items: list[Item]) -> None:
        self._items = items
        self._positions: dict[Item, int] = {}

    def position(self, item: Item) -> int:
        if item not in self._positions:
            self._positions[item] = len(self._items)
            self._items.append(item)
        return self._positions[item]


def is_tpu(plane: str) -> bool:
    """Raises for a GPU's plane, since a view without it would mislead."""
    if plane.startswith("/device:GPU"):
        raise Unreadable("it is a trace of GPUs, and tpunb reads those of TPUs and CPUs. Open it in xprof.")
    return _TPU.search(plane) is not None


def _relabelled(spans: Spans, new_label: Callable[[int], int]) -> Spans:
    old, positions = np.unique(spans.labels, return_inverse=True)
    return replace(spans, labels=np.array([new_label(label) for label in old.tolist()], np.int32)[positions])


def _step_number(value: object, otherwise: int) -> int:
    found = re.search(r"[0-9]{1,9}$", str(value))
    return int(found[0]) if found else otherwise


class TraceBuilder:
    """Give it all of a host's TPU planes first, and then the host's threads."""

    def __init__(self, host_name: str) -> None:
        self.trace = Trace(host_name)
        self._operations, self._programs = _Table(self.trace.operations), _Table(self.trace.programs)
        self._event_names = _Table(self.trace.event_names)
        self._devices: dict[str, DeviceTrace] = {}
        self._program_names: dict[str, str] = {}  # by their numbers
        self._described: dict[tuple[str, str], int] = {}  # so that all devices share the work

    def add_tpu_plane(self, plane: str, lines: Sequence[EventLine]) -> None:
        found = _TPU.search(plane)
        assert found
        device = self._devices.setdefault(found[1], DeviceTrace(found[1]))
        for line in sorted(lines, key=lambda line: line.name != "XLA Modules"):  # which has the programs' names
            if line.name in ("Async XLA Ops", "Sparse Core Ops"):
                device.transfers += self._as_operations(line, device.runs)
            elif not found[2]:
                self._add_core_line(device, line)

    def _add_core_line(self, device: DeviceTrace, line: EventLine) -> None:
        spans, names = line.spans, line.names
        if line.name == "XLA Modules":
            device.runs += _relabelled(spans, lambda label: self._add_program(names[label]))
        elif line.name == "XLA Ops":
            device.ops += self._as_operations(line, device.runs)
            seconds = spans.lengths if line.device_seconds is None else line.device_seconds
            device.op_seconds = np.r_[device.op_seconds, seconds]
        elif line.name == "XLA TraceMe":
            device.barriers += _named(line, "barrier-cores")
            device.dropped += _named(line, "Trace Buffers Dropped")
        elif line.name == "Steps":
            numbers = [_step_number(names[label], n) for n, label in enumerate(spans.labels.tolist())]
            device.steps = Spans.of(zip(spans.starts, spans.ends, numbers)).in_order()

    def _add_program(self, name: str) -> int:
        self._program_names[name.rpartition("(")[2].rstrip(")")] = name
        return self._programs.position(name)

    def _as_operations(self, line: EventLine, runs: Spans) -> Spans:
        labels, firsts = np.unique(line.spans.labels, return_index=True)
        runs = runs.in_order()
        run_of = dict(zip(labels.tolist(), runs.index_at(line.spans.starts[firsts]).tolist()))

        def position(label: int) -> int:
            one = line.describe(label)
            program = self._program_names.get(str(one.stats.get("program_id")))
            if program is None:  # JSON doesn't say, so it is the program that was running
                program = self.trace.programs[runs.labels[run_of[label]]] if run_of[label] >= 0 else "program"
            if (program, one.name) not in self._described:
                operation = tpu_operation(program, one.display_name, one.name, one.stats)
                self._described[program, one.name] = self._operations.position(operation)
            return self._described[program, one.name]

        return _relabelled(line.spans, position)

    def add_threads(self, threads: Iterable[EventLine], programs: Callable[[str], Mapping[str, Operation]]) -> None:
        """`programs` gives what the file says of a program's operations, by name. It is asked only for a CPU's."""
        is_cpu, most_launches = not self._devices, 0
        cpu_events: list[tuple[float, float, Stats]] = []
        cpu_ends: dict[Any, list[float]] = {}
        for thread in threads:
            labels, firsts = np.unique(thread.spans.labels, return_index=True)
            examples = {label: thread.stats_of(first) for label, first in zip(labels.tolist(), firsts.tolist())}
            if is_cpu:
                cpu_events += _having(thread, [label for label, stats in examples.items() if "hlo_op" in stats])
                endings = [label for label in examples if thread.names[label].startswith("end: ")]
                labelled = thread.spans.labels[np.isin(thread.spans.labels, endings)].tolist()
                for label, (_, end, stats) in zip(labelled, _having(thread, endings)):
                    cpu_ends.setdefault(stats.get("_c", thread.names[label].removeprefix("end: ")), []).append(end)
            doing = {kind: self._matching(thread, examples, pattern) for kind, pattern in _HOST_EVENTS.items()}
            steps = _having(thread, [label for label, stats in examples.items() if "step_num" in stats])
            if (launches := len(doing[Doing.LAUNCH]) + len(steps)) > most_launches:
                most_launches, self.trace.doing = launches, doing
                numbered = Spans.of((start, end, _step_number(s.get("step_num"), 0)) for start, end, s in steps)
                self.trace.steps = (numbered := numbered.in_order())[numbered.parents() < 0]
        if is_cpu:
            self._add_cpus(cpu_events, cpu_ends, programs)

    def _matching(self, thread: EventLine, labels: Iterable[int], pattern: str) -> Spans:
        matches = re.compile(pattern).match
        chosen = [label for label in labels if matches(thread.names[label][:200])]
        spans = thread.spans[np.isin(thread.spans.labels, chosen)]
        return _relabelled(spans, lambda label: self._event_names.position(thread.names[label])).in_order()

    def _add_cpus(
        self,
        events: list[tuple[float, float, Stats]],
        ends: Mapping[Any, list[float]],
        programs: Callable[[str], Mapping[str, Operation]],
    ) -> None:
        """A CPU's operations are events on its threads. One that goes on elsewhere has a second event at its end.

        The `ends` are listed by an id. JSON has none, so there they go by name and are paired in order.
        """
        self.trace.chip, unpaired = CPU, {key: iter(sorted(times)) for key, times in ends.items()}
        rows: dict[str, list[tuple[float, float, int]]] = {}
        runs: dict[str, dict[Any, tuple[float, float, int]]] = {}
        for start, end, stats in sorted(events, key=lambda event: event[0]):
            device, name = f"CPU:{int(stats.get('device_ordinal', 0)) % _CPUS_PER_PROCESS}", str(stats.get("hlo_op"))
            program = f"{stats.get('hlo_module', 'program')}({stats.get('program_id', 0)})"
            if (program, name) not in self._described:
                category = category_by_name(name)
                guess = Operation(program, name, category, exchange=exchange_of(name, category))
                self._described[program, name] = self._operations.position(programs(program).get(name, guess))
            position = self._described[program, name]
            if self.trace.operations[position].category in _CPU_CONTAINERS:
                continue
            end = max(end, next((time for time in unpaired.get(stats.get("_p", name), ()) if time >= start), end))
            rows.setdefault(device, []).append((start, end, position))
            run, of_device = (without_number(program), stats.get("run_id")), runs.setdefault(device, {})
            first, last, _ = of_device.get(run, (start, end, 0))
            of_device[run] = min(first, start), max(last, end), self._programs.position(program)
        for device, of_ops in rows.items():
            ops = Spans.of(of_ops)
            self._devices[device] = DeviceTrace(device, ops, ops.lengths, runs=Spans.of(runs[device].values()))

    def finish(self) -> Trace:
        fences = [n for n, one in enumerate(self.trace.operations) if without_number(one.program) == _FENCE]
        fence_runs = [n for n, program in enumerate(self.trace.programs) if without_number(program) == _FENCE]
        for device in sorted(self._devices.values(), key=lambda device: (len(device.name), device.name)):
            order = device.ops.order()
            order = order[~np.isin(device.ops.labels[order], fences)]
            device.ops, device.op_seconds = device.ops[order], device.op_seconds[order]
            runs = device.runs.in_order()
            is_fence = np.isin(runs.labels, fence_runs)
            device.runs = runs[~is_fence]
            device.barriers = device.barriers[runs[is_fence].index_at(device.barriers.ends) < 0]
            self.trace.devices.append(device)
        return self.trace


def _named(line: EventLine, name: str) -> Spans:
    labels = [label for label in np.unique(line.spans.labels).tolist() if line.names[label] == name]
    return line.spans[np.isin(line.spans.labels, labels)]


def _having(line: EventLine, labels: list[int]) -> list[tuple[float, float, Stats]]:
    """The start, the end and the stats of each event with one of these labels."""
    positions = np.flatnonzero(np.isin(line.spans.labels, labels))
    chosen = line.spans[positions]
    return list(zip(chosen.starts.tolist(), chosen.ends.tolist(), map(line.stats_of, positions.tolist())))
