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
        self.has_threads = trace.chip == CPU  # so operations may overlap, and none is inside another
        if not self.has_threads:
            parents = device.ops.parents()
            inner = np.flatnonzero(parents >= 0)
            inside = np.bincount(parents[inner], device.op_seconds[inner], len(parents))
            self.own_seconds = np.maximum(0, device.op_seconds - inside)
            self.is_leaf[parents[inner]] = False
        is_exchange = np.array([operation.exchange is not None for operation in trace.operations], bool)
        is_copy = np.array([operation.waits_for_copy for operation in trace.operations], bool)
        self.exchanges, self.barriers = device.ops[is_exchange[device.ops.labels]], device.barriers
        self.transfers = device.transfers[is_exchange[device.transfers.labels]]
        self.is_computation = self.is_leaf & ~is_exchange[device.ops.labels]
        self.computing = device.ops[self.is_computation].union()
        self.copying = device.ops[self.is_leaf & is_copy[device.ops.labels]].union()
        self._working = self.computing | self.exchanges + self.transfers + self.barriers
        self.busy = self._working | device.ops[~self.is_leaf]
        if self.has_threads:  # each moment counts once, so that the operations add up to the step
            computations = device.ops[self.is_computation]
            self.own_seconds = np.zeros(len(device.ops))
            self.own_seconds[self.is_computation] = computations.shares_of(computations, Spans.of().union())
            self.own_seconds[~self.is_computation] = self.waited_for(self.exchanges)

    def waited_for(self, spans: Spans) -> np.ndarray:
        """For how long each collective kept the device from computing. Those that do so together share the time."""
        if self.has_threads:
            return self.exchanges.shares_of(spans, self.computing)
        return np.maximum(0, spans.lengths - self.computing.within(spans))

    def exposed(self, windows: Spans) -> np.ndarray:
        """For how long in each window the device communicated and computed nothing."""
        return np.maximum(0, self._working.within(windows) - self.computing.within(windows))

    def idle_during(self, spans: Spans, windows: Spans) -> np.ndarray:
        """For how long in each window the device was idle while one of `spans` went on."""
        return np.maximum(0, (self.busy | spans).within(windows) - self.busy.within(windows))

    def flights(self) -> Iterator[Flights]:
        on_device, beside = self._by_collective(self.exchanges), self._by_collective(self.transfers)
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
