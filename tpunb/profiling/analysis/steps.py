"""Divides a trace into steps.

Python runs ahead of the devices, so a step is measured on the devices: it lasts from the end of the step before to its
own end there, and so includes the wait for its work.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tpunb.profiling.spans import Spans
from tpunb.profiling.trace import DeviceTrace, Doing, Trace, is_program_of, without_number

WHOLE = "The whole trace counts as one step."


@dataclass(frozen=True)
class Steps:
    windows: dict[str, Spans]  # those that count, labelled by number, for each device that ran something
    meaning: str
    compiling: list[int]  # the numbers of those in which something was compiled
    are_of_run: bool  # the profile was asked for by steps, so nothing else in the trace counts


def find_steps(trace: Trace, compiling: Spans) -> Steps:
    """The trace must have a device that ran something."""
    devices = [device for device in trace.devices if len(device.ops)]
    program = main_program(trace)
    found = {device.name: _windows(trace, device, program) for device in devices}
    fullest = max(devices, key=lambda device: len(found[device.name][0]))
    windows, meaning = found[fullest.name]
    noted = trace.notes.steps if trace.notes else []
    if noted:
        has_compiled = np.array([step.has_compiled for step in noted[: len(windows)]])
    else:
        has_compiled = _have_compiled(windows, compiling, fullest)
    is_steady = np.arange(len(windows)) >= (len(noted) > 1)
    kept = next(chosen for chosen in (is_steady & ~has_compiled, ~has_compiled, is_steady) if chosen.any())
    by_device = {name: (own if len(own) == len(windows) else windows)[kept] for name, (own, _) in found.items()}
    return Steps(by_device, meaning, windows.labels[has_compiled].tolist(), bool(noted))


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


def _windows(trace: Trace, device: DeviceTrace, program: str) -> tuple[Spans, str]:
    labels = [label for label, name in enumerate(trace.programs) if without_number(name) == program]
    runs, notes = device.runs[np.isin(device.runs.labels, labels)], trace.notes
    first, last = device.ops.starts[0], device.ops.ends.max()
    if notes and notes.steps:
        start = trace.time_of(notes.start_ns)
        marks = Spans.of((start, trace.time_of(step.end_ns), step.number) for step in notes.steps)
        return _by_launches(marks, launches_of(trace, program), runs) or _by_count(marks, runs, last), ""
    if len(device.steps):
        return _end_to_end(device.steps.starts[0], device.steps.ends, device.steps.labels), ""
    if len(trace.steps):
        return _by_launches(trace.steps, launches_of(trace, program), runs) or _by_count(trace.steps, runs, last), ""
    if len(runs) > 1:
        meaning = f"A step is one run of {program}, the program that takes the most time."
        return _end_to_end(runs.starts[0], runs.ends, np.arange(len(runs))), meaning
    if notes:
        return Spans.of([(trace.time_of(notes.start_ns), max(last, trace.time_of(notes.end_ns)), 0)]), WHOLE
    return Spans.of([(first, last, 0)]), WHOLE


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
    return _end_to_end(runs.starts[edges[0]], runs.ends[edges[1:] - 1], marks.labels[: len(edges) - 1])


def _by_count(marks: Spans, runs: Spans, last: float) -> Spans:
    """Where the launches don't tell, each step is taken to have as many runs, or else to end when Python's does."""
    per_step, rest = divmod(len(runs), len(marks))
    if per_step and not rest:
        return _end_to_end(runs.starts[0], runs.ends[per_step - 1 :: per_step], marks.labels)
    return _end_to_end(marks.starts[0], np.r_[marks.ends[:-1], max(last, marks.ends[-1])], marks.labels)


def _end_to_end(start: float, ends: np.ndarray, numbers: np.ndarray) -> Spans:
    edges = np.maximum.accumulate(np.r_[start, ends])
    return Spans(edges[:-1], edges[1:], numbers)


def _have_compiled(windows: Spans, compiling: Spans, device: DeviceTrace) -> np.ndarray:
    """A compilation belongs to the step in which it ends, or to the first step if that is what runs next."""
    positions = windows.index_at(compiling.ends)
    found = np.isin(np.arange(len(windows)), positions)
    before = compiling.ends[compiling.ends < windows.starts[0]]
    if len(before):
        found[0] |= not ((device.runs.starts > before.max()) & (device.runs.ends <= windows.starts[0])).any()
    return found
