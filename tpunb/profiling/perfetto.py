"""Writes all hosts' traces as one timeline, in the JSON format that Perfetto and Chrome open."""

from __future__ import annotations

import gzip
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tpunb.profiling.analysis.loop_thread import LoopThread
from tpunb.profiling.analysis.records import Tag
from tpunb.profiling.analysis.timeline import PYTHON_LANE, activity_tag, operation_tag
from tpunb.profiling.spans import Spans
from tpunb.profiling.trace import Trace

_Lane = tuple[str, Spans, Callable[[int], Tag]]


def write_timeline(file: Path, hosts: Iterable[tuple[str, Trace, float]]) -> None:
    """`hosts` gives each host's name, its trace, and what to add to its times so that none is negative."""
    with gzip.open(file, "wt", compresslevel=1) as stream:
        stream.write('{"displayTimeUnit":"ms","traceEvents":[')
        for position, event in enumerate(_events(hosts)):
            stream.write(f",\n{event}" if position else event)
        stream.write("]}")


def _events(hosts: Iterable[tuple[str, Trace, float]]) -> Iterator[str]:
    thread_id = 0  # Perfetto takes these to be unique among all processes
    for process_id, (name, trace, offset) in enumerate(hosts, 1):
        yield json.dumps({"ph": "M", "pid": process_id, "name": "process_name", "args": {"name": name}})
        for lane, spans, tag_of in _lanes(trace):
            fields = {label: _fields(tag_of(label)) for label in set(spans.labels.tolist())}
            for row in _rows(spans):
                thread_id += 1
                where = {"pid": process_id, "tid": 100_000 + thread_id}
                yield json.dumps({"ph": "M", **where, "name": "thread_name", "args": {"name": lane}})
                head = json.dumps({"ph": "X", **where})[:-1]
                for start, end, label in row:
                    start_ns, end_ns = round((start + offset) * 1e9), round((end + offset) * 1e9)
                    yield f'{head},"ts":{start_ns / 1000},"dur":{(end_ns - start_ns) / 1000},{fields[label]}}}'


def _fields(tag: Tag) -> str:
    return json.dumps({"name": tag.name, "cat": tag.kind, "args": {"detail": tag.detail}})[1:-1]


def _lanes(trace: Trace) -> Iterator[_Lane]:
    thread = LoopThread(trace)
    yield PYTHON_LANE, thread.spans, lambda label: activity_tag(*thread.table[label])
    for device in trace.devices:
        yield f"{device.name} programs", device.runs, lambda label: Tag(trace.programs[label], "program", "")
        yield device.name, device.ops, lambda label: operation_tag(trace, label)
        yield f"{device.name} in flight", device.transfers.in_order(), lambda label: operation_tag(trace, label)


def _rows(spans: Spans) -> list[list[tuple[float, float, int]]]:
    """Perfetto drops a span that overlaps another without lying inside it, so such a span goes in a further row."""
    rows: list[list[tuple[float, float, int]]] = []
    open_ends: list[list[float]] = []  # of each row's spans that have begun and not ended
    for start, end, label in zip(spans.starts.tolist(), spans.ends.tolist(), spans.labels.tolist()):
        for row, ends in zip(rows, open_ends):
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or end <= ends[-1]:
                row.append((start, end, label))
                ends.append(end)
                break
        else:
            rows.append([(start, end, label)])
            open_ends.append([end])
    return rows
