"""Summarises the traces of one session. Names and dates can't tell sessions apart, so the traces' own clocks do."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tpunb.profiling.analysis.records import HostSummary
from tpunb.profiling.analysis.summary import summarise
from tpunb.profiling.reading.files import find_session, read_file
from tpunb.profiling.trace import Trace


class Opened(NamedTuple):
    summaries: list[HostSummary]  # in the order of the hosts
    files: list[Path]
    has_older: bool  # sessions, which are left out
    copies: list[Path]  # which are left out too


class _Found(NamedTuple):
    file: Path
    process: int | str  # its rank, or else the name of its machine
    start: float  # by the wall clock. A trace that has none may be of any time
    end: float
    summary: HostSummary


def open_session(path: Path) -> Opened:
    """Reads the file at `path`, or the newest session under it."""
    session, found, copies = find_session(path), list[_Found](), list[Path]()
    for file in session.files:
        traces = read_file(file)
        while traces:  # so that only one host's trace is in memory at a time
            one = _describe(file, traces.pop(0))
            if any(_is_copy(one, other) for other in found):
                copies.append(file)
            else:
                found.append(one)
    # A process takes one trace at a time. So if it began another after one had ended, a session ended there.
    ends = (one.end for one in found for other in found if one.process == other.process and one.end < other.start)
    ended = max(ends, default=-math.inf)
    newest = [one for one in found if math.isinf(one.end) or (one.start + one.end) / 2 > ended]
    summaries = [
        one.summary if isinstance(one.process, int) else _numbered(one.summary, position)
        for position, one in enumerate(newest)
    ]
    summaries.sort(key=lambda summary: summary.host)
    files = list(dict.fromkeys(one.file for one in newest))
    return Opened(summaries, files, bool(session.others) or len(newest) < len(found), copies)


def _describe(file: Path, trace: Trace) -> _Found:
    if notes := trace.notes:
        return _Found(file, notes.rank, notes.start_ns / 1e9, notes.end_ns / 1e9, summarise(trace, notes.host))
    start, end = -math.inf, math.inf
    if trace.started_ns:
        start = trace.started_ns / 1e9
        end = start + max((device.ops.ends.max(initial=0) for device in trace.devices), default=0)
    return _Found(file, trace.host_name, start, end, summarise(trace, 0))


def _is_copy(one: _Found, other: _Found) -> bool:
    return (one.process, one.start) == (other.process, other.start) and one.summary.ops == other.summary.ops


def _numbered(summary: HostSummary, host: int) -> HostSummary:
    """A trace that tpunb took knows its host. Other hosts are numbered in the order of their names."""
    devices = [replace(device, host=host) for device in summary.devices]
    return replace(summary, host=host, name=f"host {host}", devices=devices)
