"""Joins the hosts' summaries into one profile."""

from __future__ import annotations

import operator
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tpunb.profiling.analysis.clocks import align, numbered_alike
from tpunb.profiling.analysis.records import CollectiveTime, HostSummary, OpTime, Split, StepTime
from tpunb.profiling.analysis.summary import add_collectives
from tpunb.profiling.notes import Compilation
from tpunb.profiling.trace import CPU
from tpunb.run_log.pace import pace_of

# A host is late if the others wait for it this much of a step. Processes that share CPU cores keep each other waiting
# by chance, so there it takes more.
_LATE_SHARE, _LATE_SHARE_ON_CPU = 0.05, 0.25
_LATE_SECONDS_ON_CPU = 0.02


class Late(NamedTuple):
    host: HostSummary
    seconds: float  # for which the others wait for it in each step


class Profile:
    def __init__(self, hosts: Sequence[HostSummary]) -> None:
        self.hosts = _named_apart(numbered_alike(hosts))
        self.working = [host for host in self.hosts if host.steps]  # those whose devices ran something
        self.chip = (self.working or self.hosts)[0].chip
        self.is_cpu = self.chip == CPU
        self.devices = [device for host in self.hosts for device in host.devices]
        self.ops, self.collectives = self._join_ops(), self._join_collectives()
        self.steps = self._join_steps()
        self.has_steps = any(host.has_steps for host in self.working)
        self.split = Split.mean([host.split for host in self.working])
        self.compiling_steps = sorted({number for host in self.hosts for number in host.compiling_steps})
        self.compilations: list[Compilation] = max((host.compilations for host in self.hosts), key=len)
        self.alignment = align(self.hosts)
        self.late, self.usual_seconds = self._find_late(), self._find_usual()
        is_uneven = self.steps and self.usual_seconds < 0.99 * statistics.fmean(step.seconds for step in self.steps)
        self.outlier = max(self.steps, key=lambda step: step.seconds) if is_uneven else None

    def _join_ops(self) -> list[OpTime]:
        joined: dict[tuple, OpTime] = {}
        for op in (op for host in self.hosts for op in host.ops):
            key = op.program, op.name, op.category, op.place and op.place.in_short
            if earlier := joined.get(key):
                seconds, count = earlier.seconds + op.seconds, earlier.count + op.count
                flops, nbytes = earlier.flops + op.flops, earlier.nbytes + op.nbytes
                op = replace(earlier, seconds=seconds, count=count, flops=flops, nbytes=nbytes)
            joined[key] = op
        return sorted(joined.values(), key=lambda op: -op.seconds)

    def _join_collectives(self) -> list[CollectiveTime]:
        on_hosts = (one for host in self.hosts for one in _merged(host.collectives, operator.add))
        # The longer waits are for a late host, and no fault of the collective.
        return sorted(_merged(on_hosts, min), key=lambda one: -one.seconds)

    def _join_steps(self) -> list[StepTime]:
        by_number: defaultdict[tuple[int, int], list[StepTime]] = defaultdict(list)
        for host in self.working:
            seen: Counter[int] = Counter()  # a program may give several steps one number
            for step in host.steps:
                by_number[step.number, seen[step.number]].append(step)
                seen[step.number] += 1
        return [
            StepTime(
                number,
                Split.mean([one.split for one in same]),
                statistics.fmean(one.held for one in same),
                statistics.fmean(one.copying for one in same),
            )
            for (number, _), same in sorted(by_number.items())
        ]

    def _find_usual(self) -> float:
        """The step time that a dashboard gives for the same steps, which leaves out the long ones."""
        seconds = np.array([step.seconds for step in self.steps])
        return pace_of(seconds, np.ones(len(seconds))).usual or 0

    def _find_late(self) -> Late | None:
        """The late host is the one that, step after step, waits less than the others do."""
        if len(self.working) < 2:
            return None
        # Hosts begin their traces apart, so the very first step says nothing about who waits.
        later = (host.steps[not host.covers_only_steps and host.partial_step is None :] for host in self.working)
        waits = [[step.held for step in steps or host.steps] for steps, host in zip(later, self.working)]
        low, middle, high = np.array([np.percentile(held, [25, 50, 75]) for held in waits]).T
        latest = int(middle.argmin())
        least = self.split.seconds * (_LATE_SHARE_ON_CPU if self.is_cpu else _LATE_SHARE)
        if np.median(np.delete(low, latest)) - high[latest] <= max(least, _LATE_SECONDS_ON_CPU * self.is_cpu):
            return None
        return Late(self.working[latest], float(np.median(np.delete(middle, latest)) - middle[latest]))


def _merged(collectives: Iterable[CollectiveTime], join_waits: Callable[[float, float], float]) -> list[CollectiveTime]:
    """Programs of one name may have collectives of one name, which only their lines and axes tell apart."""
    joined: dict[tuple, CollectiveTime] = {}
    for one in collectives:
        key = one.program, one.name, one.nbytes, one.axes, one.place and one.place.in_short
        if earlier := joined.get(key):
            one = add_collectives(earlier, one, join_waits(earlier.exposed_per_step, one.exposed_per_step))
        joined[key] = one
    return list(joined.values())


def _named_apart(hosts: Sequence[HostSummary]) -> list[HostSummary]:
    """Where a host has several processes, they are numbered in the order given."""
    counts = Counter(host.host for host in hosts)
    return [replace(one, name=f"{one.name}, rank {n}") if counts[one.host] > 1 else one for n, one in enumerate(hosts)]
