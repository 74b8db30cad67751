"""Finds the time of which a trace has lost the operations. That time is unknown, and must not pass for idle."""

from __future__ import annotations

import numpy as np

from tpunb.profiling.spans import Cover, Spans
from tpunb.profiling.trace import CPU, DeviceTrace, Trace

_LONGEST_ENDING = 1e-4  # a program ends within microseconds of its last operation


def lost_time(trace: Trace) -> Cover:
    """What any device has lost. A loss that lasts to the end of the trace ends at infinity."""
    devices = [device for device in trace.devices if len(device.ops) and trace.chip != CPU]
    return Spans.of((start, end, 0) for device in devices for start, end in _lost_on(device)).union()


def _lost_on(device: DeviceTrace) -> list[tuple[float, float]]:
    """A full profiler says what it has dropped. A file that was cut says nothing, but its programs outlast it."""
    ops = device.ops
    last = float(ops.ends[ops.starts == ops.starts[-1]].max())  # not that of a loop, which may be around the loss
    lost = [(start, end) for start, end in zip(device.dropped.starts, device.dropped.ends) if end <= ops.starts[-1]]
    after = Spans.of([(last, device.runs.ends.max(initial=last), 0)])
    unexplained = device.runs.union().within(after) - device.barriers.union().within(after)
    if len(lost) < len(device.dropped) or unexplained[0] > _LONGEST_ENDING:
        lost.append((last, np.inf))
    return lost
