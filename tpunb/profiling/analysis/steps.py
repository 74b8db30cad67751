"""Divides a trace into steps.

Python runs ahead of the devices, so a step is measured on the devices: it lasts from the end of the step before to its
own end there, and so includes the wait for its work.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpunb.profiling.spans import Cover, Spans
from tpunb.profiling.trace import CPU, DeviceTrace, Doing, Trace, is_program_of, without_number

WHOLE = "The whole trace counts as one step."
_SMALL_SHARE = 0.02  # of a step
_WAKING_SECONDS_ON_CPU = 0.002  # from the end of a program until a thread that waited for it goes on


@dataclass(frozen=True)
class Steps:
    windows: dict[str, Spans]  # those that count, labelled by number, for each device that ran something
    meaning: str
    compiling: list[int]  # the numbers of those in which something was compiled
    are_of_run: bool  # the profile was asked for by steps, so nothing else in the trace counts
    partial: int | None = None  # the number of the first, if it is left out as its beginning is unknown


class _Division(NamedTuple):
    """One device's steps, each from its first sign in the trace. Others may have waited before theirs."""

    steps: Spans
    meaning: str = ""
    slack: float = 0  # a wait that says nothing about the loop

    @property
    def windows(self) -> Spans:
        edges = np.maximum.accumulate(np.r_[self.steps.starts[0], self.steps.ends])
        return Spans(edges[:-1], edges[1:], self.steps.labels)

    @property
    def first_is_partial(self) -> bool:
        """The first step has no step before it. So it lacks whatever the others have before their first sign."""
        later = self.windows[1:]
        waits = np.maximum(0, self.steps.starts[1:] - later.starts)
        return bool(len(later) and waits.mean() > max(_SMALL_SHARE * later.lengths.mean(), self.slack))


def find_steps(trace: Trace, compiling: Spans, lost: Cover) -> Steps:
    """The trace must have a device that ran something."""
    devices = [device for device in trace.devices if len(device.ops)]
    program = main_program(trace)
    found = {device.name: _divide(trace, device, program, bool(len(lost))) for device in devices}
    fullest = max(devices, key=lambda device: len(found[device.name].steps))
    division, noted = found[fullest.name], trace.notes.steps if trace.notes else []
    windows = division.windows
    by_device = {name: own.windows if len(own.steps) == len(windows) else windows for name, own in found.items()}
    if noted:
        has_compiled = np.array([step.has_compiled for step in noted[: len(windows)]])
    else:
        has_compiled = _have_compiled(windows, compiling, fullest)
    compiled = windows.labels[has_compiled].tolist()

    # Devices end a step a little apart, so each may seem to lose the very end of another's.
    is_whole = lost.within(windows) <= _SMALL_SHARE * windows.lengths
    is_partial = len(noted) > 1 if noted else _without_compiled(division, has_compiled).first_is_partial
    is_whole[0] &= not is_partial
    if not is_whole.any():
        return Steps({device.name: _before(lost, device) for device in devices}, WHOLE, [], False)
    kept = is_whole & ~has_compiled if (is_whole & ~has_compiled).any() else is_whole
    partial = int(windows.labels[0]) if is_partial and not noted and not has_compiled[0] else None
    return Steps({name: own[kept] for name, own in by_device.items()}, division.meaning, compiled, bool(noted), partial)


def _without_compiled(division: _Division, has_compiled: np.ndarray) -> _Division:
    """The wait for a compilation is none that the first step lacks."""
    starts = np.where(has_compiled, division.windows.starts, division.steps.starts)
    return division._replace(steps=Spans(starts, division.steps.ends, division.steps.labels))


def _before(lost: Cover, device: DeviceTrace) -> Spans:
    first = device.ops.starts[0]
    return Spans.of([(first, lost.starts[lost.starts > first].min(initial=device.ops.ends.max()), 0)])


def main_program(trace: Trace) -> str:
    """The one that takes the most time."""
    seconds: Counter[str] = Counter()
    for device in trace.devices:
        totals = np.bincount(device.runs.labels, device.runs.lengths, len(trace.programs))
        for program, total in zip(trace.programs, totals.tolist()):
            seconds[without_number(program)] += total
    return max(seconds, key=seconds.__getitem__, default="")


def launches_of(trace: Trace, program: str) -> Spans:
    launches = trace.doing.get(Doing.LAUNCH, Spans.of())
    functions = (name.removeprefix("PjitFunction(") for name in trace.event_names)
    labels = [label for label, function in enumerate(functions) if is_program_of(program, function)]
    return launches[(launches.parents() < 0) & np.isin(launches.labels, labels)]


def _divide(trace: Trace, device: DeviceTrace, program: str, has_lost: bool) -> _Division:
    labels = [label for label, name in enumerate(trace.programs) if without_number(name) == program]
    runs, notes = device.runs[np.isin(device.runs.labels, labels)], trace.notes
    first, last = device.ops.starts[0], device.ops.ends.max()
    marks = trace.steps
    if notes and notes.steps:
        start = trace.time_of(notes.start_ns)
        marks = Spans.of((start, trace.time_of(step.end_ns), step.number) for step in notes.steps)
    elif len(device.steps):
        return _Division(device.steps)
    if len(marks):
        steps = _by_launches(marks, launches_of(trace, program), runs) or _by_count(marks, runs, has_lost)
        steps = steps or Spans(marks.starts, np.r_[marks.ends[:-1], max(last, marks.ends[-1])], marks.labels)
        return _Division(steps, slack=_WAKING_SECONDS_ON_CPU * (trace.chip == CPU))
    if len(runs) > 1:
        sites = notes.sites.get(program, []) if notes else []
        steps, count = _by_rounds(runs, sites if len(sites) == len(runs) else runs.labels.tolist())
        what = "one run" if count == 1 else f"{count} runs"
        return _Division(steps, f"A step is {what} of {program}, the program that takes the most time.")
    if notes:
        first, last = trace.time_of(notes.start_ns), max(last, trace.time_of(notes.end_ns))
    return _Division(Spans.of([(first, last, 0)]), WHOLE)


def _by_rounds(runs: Spans, sources: list[int]) -> tuple[Spans, int]:
    """Runs that come from several places in turn are one step. Also gives the number of runs in a step."""
    counts = Counter(sources)
    repeated = [position for position, source in enumerate(sources) if counts[source] > 1]
    order = [sources[position] for position in repeated]
    size = len(set(order))
    if size > 1 and order[size:] == order[:-size]:
        runs = runs[np.array(repeated[: len(repeated) // size * size])]
    else:
        size = 1
    return Spans(runs.starts[::size], runs.ends[size - 1 :: size], np.arange(len(runs) // size)), size


def _by_launches(marks: Spans, launches: Spans, runs: Spans) -> Spans | None:
    """Finds the steps that Python has marked among the main program's runs, which keep their launches' order."""
    launched = np.searchsorted(launches.starts, np.concatenate([marks.starts[:1], marks.ends]))
    if not np.diff(launched).all():
        return None
    # The first runs may have been launched before the trace began, and the last launches may have run after it.
    ended_before = np.searchsorted(runs.ends, launches.starts) - np.arange(len(launches))
    edges = launched + max(len(runs) - len(launches), int(ended_before.max()))
    edges = edges[edges <= len(runs)]
    if len(edges) < 2:
        return None
    marks = marks[: len(edges) - 1]
    # A step begins with its mark, unless the devices were still at work then.
    free = np.r_[-np.inf, runs.ends][edges[:-1]]
    starts = np.minimum(np.maximum(marks.starts, free), runs.starts[edges[:-1]])
    return Spans(starts, runs.ends[edges[1:] - 1], marks.labels)


def _by_count(marks: Spans, runs: Spans, has_lost: bool) -> Spans | None:
    """Where the launches don't tell, each step is taken to have as many runs."""
    per_step, rest = divmod(len(runs), len(marks))
    if has_lost or rest or not per_step:
        return None
    return Spans(runs.starts[::per_step], runs.ends[per_step - 1 :: per_step], marks.labels)


def _have_compiled(windows: Spans, compiling: Spans, device: DeviceTrace) -> np.ndarray:
    """A compilation belongs to the step in which it ends, or to the first step if that is what runs next."""
    positions = windows.index_at(compiling.ends)
    found = np.isin(np.arange(len(windows)), positions)
    before = compiling.ends[compiling.ends < windows.starts[0]]
    if len(before):
        found[0] |= not ((device.runs.starts > before.max()) & (device.runs.ends <= windows.starts[0])).any()
    return found
