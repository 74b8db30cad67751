"""Puts the hosts' traces on one clock."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tpunb.profiling.analysis.records import HostSummary
from tpunb.profiling.trace import CPU

_FEWEST_MATCHES = 3


class Alignment(NamedTuple):
    offsets: list[float]  # what to add to the times in each host's trace
    correction: float  # the most by which a host's wall clock was found to be off


def numbered_alike(hosts: Sequence[HostSummary]) -> list[HostSummary]:
    """Steps that no trace has numbered are counted from each trace's start, and hosts may start in different steps."""
    if not all(host.step_meaning and host.has_steps and host.started_ns is not None for host in hosts):
        return list(hosts)
    if any(host.cell_seconds for host in hosts):  # all of whose runs are in the trace
        return list(hosts)
    step_seconds = statistics.median(step.seconds for step in hosts[0].steps) or 1
    places = []  # of each host's step 0, in steps
    for host in hosts:
        number, timeline = min(host.timelines.items())
        began = ((host.started_ns or 0) - (hosts[0].started_ns or 0)) / 1e9
        places.append((began + timeline.end) / step_seconds - number)
    return [_counting_from(round(place - min(places)), host) for place, host in zip(places, hosts)]


def _counting_from(first: int, host: HostSummary) -> HostSummary:
    return replace(
        host,
        steps=[replace(step, number=first + step.number) for step in host.steps],
        compiling_steps=[first + number for number in host.compiling_steps],
        partial_step=None if host.partial_step is None else first + host.partial_step,
        timelines={first + number: timeline for number, timeline in host.timelines.items()},
    )


def align(hosts: Sequence[HostSummary]) -> Alignment:
    """Starts from the wall clocks, and corrects them by the collectives, which end on all their members at once.

    A correction is made only where the collectives agree on it. CPUs end a collective too unevenly for that.
    """
    first = next((host for host in hosts if host.timelines), hosts[0])
    offsets, largest = [], 0.0
    for host in hosts:
        has_clock = host.started_ns is not None and first.started_ns is not None
        offset = ((host.started_ns or 0) - (first.started_ns or 0)) / 1e9 if has_clock else 0.0
        errors = [theirs - ours - offset for theirs, ours in _matching_ends(first, host)]
        if len(errors) >= (_FEWEST_MATCHES if has_clock else 1) and not (has_clock and host.chip == CPU):
            low, middle, high = np.percentile(errors, [25, 50, 75]).tolist()
            if not has_clock or abs(middle) > 2 * (high - low):
                offset += middle
                largest = max(largest, abs(middle) * has_clock)
        offsets.append(offset)
    return Alignment(offsets, largest)


def _matching_ends(first: HostSummary, second: HostSummary) -> list[tuple[float, float]]:
    pairs = []
    for number in first.timelines.keys() & second.timelines.keys():
        theirs, ours = first.timelines[number].collective_ends, second.timelines[number].collective_ends
        pairs += [(theirs[key], ours[key]) for key in theirs.keys() & ours.keys()]
    return pairs
