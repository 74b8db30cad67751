"""Reads a `.trace.json` file, which is the profiler's export for Chrome's trace viewer."""

from __future__ import annotations

import json
import re
from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from tpunb.profiling.notes import Unreadable
from tpunb.profiling.reading.building import DEVICE_LINES, EventLine, Label, Stats, TraceBuilder, is_tpu
from tpunb.profiling.spans import Spans
from tpunb.profiling.trace import Trace

_CUT_OFF_EVENTS = 1_000_000
_OWN_STATS = ("hlo_op", "hlo_module", "program_id", "run_id", "device_ordinal", "step_num")


class _Thread:
    def __init__(self) -> None:
        self.name = ""
        self.numbers = array("d")  # for each event, its start, its length, its length on the device, and its label
        self.stats: dict[int, Stats] = {}  # by position, for the few events whose own stats matter


class _Collector:
    """Takes each event as the parser makes it, so that they are never all in memory as dicts."""

    def __init__(self) -> None:
        self.processes: dict[Any, str] = {}
        self.threads: defaultdict[Any, defaultdict[Any, _Thread]] = defaultdict(lambda: defaultdict(_Thread))
        self.labels: list[Label] = []
        self._positions: dict[tuple, int] = {}
        self.count = 0

    def take(self, event: dict[str, Any]) -> dict[str, Any] | None:
        if "ph" not in event or "pid" not in event:
            return event
        args = event.get("args") or {}
        if event["ph"] == "X":
            self._add(self.threads[event["pid"]][event.get("tid")], event, args)
        elif event.get("name") == "process_name":
            self.processes[event["pid"]] = args["name"]
        elif event.get("name") == "thread_name":
            self.threads[event["pid"]][event.get("tid")].name = args["name"]
        return None

    def _add(self, thread: _Thread, event: dict[str, Any], args: dict[str, Any]) -> None:
        name = str(event["name"])
        key = name, args.get("long_name"), args.get("program_id")
        if (label := self._positions.get(key)) is None:
            label = self._positions[key] = len(self.labels)
            self.labels.append(Label(args.get("long_name", name), name, args))
        if "step_num" in args or "device_ordinal" in args:
            thread.stats[len(thread.numbers) // 4] = {stat: args[stat] for stat in _OWN_STATS if stat in args}
        length = float(event.get("dur", 0)) * 1e6
        thread.numbers.extend((float(event["ts"]) * 1e6, length, float(args.get("device_duration_ps", length)), label))
        self.count += 1

    def lines(self, pid: Any) -> list[EventLine]:
        names = {position: label.display_name for position, label in enumerate(self.labels)}
        return [self._line(thread, names) for thread in self.threads[pid].values()]

    def _line(self, thread: _Thread, names: dict[int, str]) -> EventLine:
        starts, lengths, by_device, labels = np.array(thread.numbers).reshape(-1, 4).round().T
        spans = Spans(starts / 1e12, (starts + lengths) / 1e12, labels.astype(np.int32))
        if not np.isfinite(spans.ends).all():
            raise ValueError("a time is not a number")
        describe = self.labels.__getitem__
        return EventLine(thread.name, spans, names, describe, lambda at: thread.stats.get(at, {}), by_device / 1e12)


def read_trace_json(data: bytes, host_name: str) -> list[Trace]:
    """A file that xprof has exported may have several hosts, whose names then begin those of the processes."""
    collector = _Collector()
    json.loads(data, object_hook=collector.take)
    hosts: defaultdict[str, dict[Any, str]] = defaultdict(dict)
    for pid, name in collector.processes.items():
        if found := re.fullmatch(r"(.*?) ?(/(?:device|host):.*)", name):
            hosts[found[1] or host_name][pid] = found[2]
    if not hosts:
        raise Unreadable("it is JSON, but not a trace by JAX or xprof. Give the path of a profiler's log directory.")
    traces = []
    for name, planes in hosts.items():
        builder = TraceBuilder(name)
        for pid, plane in planes.items():
            if is_tpu(plane):
                builder.add_tpu_plane(plane, [line for line in collector.lines(pid) if line.name in DEVICE_LINES])
        threads = [line for pid, plane in planes.items() if plane.startswith("/host:") for line in collector.lines(pid)]
        builder.add_threads(threads, lambda program: {})
        traces.append(builder.finish())
    if collector.count >= _CUT_OFF_EVENTS:
        traces[0].warnings.append("The export to JSON stops at a million events. The .xplane.pb file has them all.")
    return traces
