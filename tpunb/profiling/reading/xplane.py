"""Reads an `.xplane.pb` file, which is the profiler's own record of one host."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tpunb.profiling.notes import Notes
from tpunb.profiling.reading import hlo_proto
from tpunb.profiling.reading.building import DEVICE_LINES, EventLine, Label, TraceBuilder, is_tpu
from tpunb.profiling.reading.columns import read_columns
from tpunb.profiling.reading.schema import MESSAGES, text
from tpunb.profiling.spans import Spans
from tpunb.profiling.trace import Chip, Operation, Trace

_NOTES_PLANE = "tpunb"  # which other tools pass over
_WALL_CLOCK_NS = 10**17  # a timestamp above this counts from 1970, and not from the trace's start


def notes_as_plane(notes: Notes) -> bytes:
    """What to append to a trace's file, so that it holds the notes too."""
    plane = MESSAGES["Plane"](
        name=_NOTES_PLANE.encode(),
        stat_metadata=[{"key": 1, "value": {"id": 1, "name": b"notes"}}],
        stats=[{"metadata_id": 1, "bytes": notes.encode()}],
    )
    return MESSAGES["Space"](planes=[plane.SerializeToString()]).SerializeToString()


class _Plane:
    def __init__(self, data: bytes) -> None:
        self.message = MESSAGES["Plane"].FromString(data)
        self.name = text(self.message.name)
        self.metadata = {entry.key: entry.value for entry in self.message.event_metadata}
        self.stat_names = {entry.key: text(entry.value.name) for entry in self.message.stat_metadata}

    def read_stats(self, stats: Iterable[Any]) -> dict[str, Any]:
        found = {}
        for stat in stats:
            for field, value in stat.ListFields()[-1:]:
                if field.name == "reference":
                    value = self.stat_names.get(value, "")
                found[self.stat_names.get(stat.metadata_id, "")] = text(value) if field.name == "text" else value
        return found


class _Reader:
    def __init__(self, host_name: str) -> None:
        self.builder = TraceBuilder(host_name)
        self._origin_ns: int | None = None  # where timestamps count from 1970
        self._hosts: list[_Plane] = []
        self._programs: dict[str, bytes] = {}

    def add(self, plane: _Plane) -> None:
        trace, stats = self.builder.trace, plane.read_stats(plane.message.stats)
        if is_tpu(plane.name):
            self.builder.add_tpu_plane(plane.name, list(self._lines(plane, DEVICE_LINES)))
            if "SparseCore" not in plane.name:
                flops, speed = stats.get("peak_teraflops_per_second"), stats.get("peak_hbm_bw_gigabytes_per_second")
                trace.chip = Chip(stats.get("device_type_string", "TPU"), flops and flops * 1e12, speed and speed * 1e9)
        elif plane.name == "/host:metadata":
            for one in plane.metadata.values():
                self._programs[text(one.name)] = plane.read_stats(one.stats).get("Hlo Proto", b"")
        elif plane.name.startswith("/host:"):
            self._hosts.append(plane)
        elif plane.name == "Task Environment":
            trace.started_ns = stats.get("profile_start_time")
        elif plane.name == _NOTES_PLANE:
            trace.notes = Notes.decode(stats["notes"])

    def finish(self) -> Trace:
        @functools.cache
        def operations_of(program: str) -> Mapping[str, Operation]:
            return hlo_proto.read_operations(program, self._programs.get(program, b""))

        self.builder.add_threads((line for plane in self._hosts for line in self._lines(plane)), operations_of)
        trace = self.builder.finish()
        trace.started_ns = self._origin_ns or trace.started_ns
        return trace

    def _lines(self, plane: _Plane, wanted: tuple[str, ...] | None = None) -> Iterator[EventLine]:
        ids = np.array(sorted(plane.metadata), np.int64)
        metadata = [plane.metadata[number] for number in ids.tolist()]
        names = {label: text(one.name) for label, one in enumerate(metadata)}

        def describe(label: int) -> Label:
            return Label(names[label], text(metadata[label].display_name), plane.read_stats(metadata[label].stats))

        for data in plane.message.lines:
            line = MESSAGES["Line"].FromString(data)
            if wanted is None or text(line.name) in wanted:
                spans, device_seconds = self._spans(plane, line, ids)
                stats_of = functools.partial(_stats_of, plane, line.events)
                yield EventLine(text(line.name), spans, names, describe, stats_of, device_seconds)

    def _spans(self, plane: _Plane, line: Any, ids: np.ndarray) -> tuple[Spans, np.ndarray]:
        stat = next((number for number, name in plane.stat_names.items() if name == "device_duration_ps"), None)
        used, offsets, durations, by_device = read_columns(line.events, stat if line.name == b"XLA Ops" else None)
        if not np.isin(used, ids).all():
            raise ValueError("an event has no name")
        start_ns = line.timestamp_ns
        if start_ns > _WALL_CLOCK_NS:
            self._origin_ns = self._origin_ns or start_ns
            start_ns -= self._origin_ns
        offsets += start_ns * 1000
        spans = Spans(offsets / 1e12, (offsets + durations) / 1e12, np.searchsorted(ids, used).astype(np.int32))
        return spans, np.where(by_device < 0, durations, by_device) / 1e12


def _stats_of(plane: _Plane, events: Any, position: int) -> dict[str, Any]:
    return plane.read_stats(MESSAGES["Event"].FromString(events[position]).stats)


def read_xplane(data: bytes, host_name: str = "") -> Trace:
    space = MESSAGES["Space"].FromString(data)
    del data  # which may be a gigabyte
    if not space.planes:
        raise ValueError("it has no planes")
    reader = _Reader(host_name)
    for plane in space.planes:
        reader.add(_Plane(plane))
    trace = reader.finish()
    trace.warnings = [text(message) for message in (*space.errors, *space.warnings)]
    return trace
