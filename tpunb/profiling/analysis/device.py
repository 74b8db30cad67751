"""Works out when one device computed, communicated and stood idle."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tpunb.profiling.spans import Spans
from tpunb.profiling.trace import CPU, DeviceTrace, Operation, Trace


class Flights(NamedTuple):
    """All runs of one collective on one device."""

    operation: Operation  # the one that starts it
    whole: Spans  # from each start to its end
    waits: Spans  # the parts during which it was the device's operation


class Device:
    def __init__(self, trace: Trace, device: DeviceTrace) -> None:
        self.name, self.ops, self._operations = device.name, device.ops, trace.operations
        self.own_seconds, self.is_leaf = device.op_seconds, np.ones(len(device.ops), bool)
        if trace.chip != CPU:  # where operations that overlap are on different threads, and none is inside another
            parents = device.ops.parents()
            inner = np.flatnonzero(parents >= 0)
            inside = np.bincount(parents[inner], device.op_seconds[inner], len(parents))
            self.own_seconds = np.maximum(0, device.op_seconds - inside)
            self.is_leaf[parents[inner]] = False
        is_exchange = np.array([operation.exchange is not None for operation in trace.operations], bool)
        self._exchanges = device.ops[is_exchange[device.ops.labels]]
        self.transfers = device.transfers[is_exchange[device.transfers.labels]]
        self.computing = device.ops[self.is_leaf & ~is_exchange[device.ops.labels]].union()
        self._working = self.computing | self._exchanges + self.transfers
        self.busy = self._working | device.ops[~self.is_leaf]

    def exposed(self, windows: Spans) -> np.ndarray:
        """For how long in each window the device communicated and computed nothing."""
        return np.maximum(0, self._working.within(windows) - self.computing.within(windows))

    def idle_during(self, spans: Spans, windows: Spans) -> np.ndarray:
        """For how long in each window the device was idle while one of `spans` went on."""
        return np.maximum(0, (self.busy | spans).within(windows) - self.busy.within(windows))

    def flights(self) -> Iterator[Flights]:
        on_device, beside = self._by_collective(self._exchanges), self._by_collective(self.transfers)
        for key in on_device | beside:
            parts, transfers = on_device.get(key, {}), beside.get(key, {})
            waits = sum(parts.values(), Spans.of())
            if transfers:  # which is united since each SparseCore has its own copy
                whole: Spans = sum(transfers.values(), Spans.of()).union()
            else:
                whole = parts.get("", Spans.of()) + _pairs(
                    parts.get("start", Spans.of()), parts.get("done", Spans.of())
                )
            first = parts.get("") or parts.get("start") or next(iter((transfers or parts).values()))
            yield Flights(self._operations[first.labels[0]], whole, waits)

    def _by_collective(self, spans: Spans) -> dict[tuple[str, str], dict[str, Spans]]:
        """Groups spans by their program and collective, and then by their phase."""
        order = np.argsort(spans.labels, kind="stable")
        labels, firsts = np.unique(spans.labels[order], return_index=True)
        found: dict[tuple[str, str], dict[str, Spans]] = {}
        for label, positions in zip(labels.tolist(), np.split(order, firsts[1:])):
            operation = self._operations[label]
            assert operation.exchange
            phases = found.setdefault((operation.program, operation.exchange.name), {})
            phases[operation.exchange.phase] = phases.get(operation.exchange.phase, Spans.of()) + spans[positions]
        return found


def _pairs(starts: Spans, dones: Spans) -> Spans:
    """Joins each `done` to the latest start before it. One whose start the trace lacks stays as it is."""
    if not len(dones):
        return starts
    latest = np.searchsorted(starts.starts, dones.starts, "right") - 1
    return Spans(np.where(latest < 0, dones.starts, np.r_[starts.starts, 0][latest]), dones.ends, dones.labels)
