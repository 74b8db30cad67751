"""The view of a collective's latency and bandwidth, by size and by mesh axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tpunb.arrays.layout import MeshInfo
from tpunb.model.hosts import SliceInfo
from tpunb.model.units import format_bytes, format_duration, format_quantity
from tpunb.planning import costs
from tpunb.views.drawing.canvas import PAGE_WIDTH, Canvas, as_png, pictures
from tpunb.views.drawing.curves import DASHES, Axis, Curve, Pen, draw_chart, draw_legend
from tpunb.views.view import LINE_COLOURS, Table, View, code, fold, line, muted

# HLO's name for each operation. The operations that are not listed are all-reduces.
_KINDS = {
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "ppermute": "collective-permute",
}


def _speed(rate: float) -> str:
    return f"{format_quantity(rate, ' ')}B/s"


@dataclass(frozen=True)
class Timing:
    """One measurement of a collective, at one size and along one mesh axis."""

    axis: str
    nbytes: int  # the larger of a device's block and its result
    seconds: float
    bandwidth: float  # the bytes that each device must send, divided by `seconds`

    @classmethod
    def of(cls, op: str, axis: str, members: int, block: int, seconds: float) -> Timing:
        """Makes the Timing for a group of `members` devices, each of which started with `block` bytes."""
        result = {"all_gather": block * members, "reduce_scatter": block // members}.get(op, block)
        sent = costs.bytes_sent(_KINDS.get(op, "all-reduce"), result, members)
        return cls(axis, max(block, result), seconds, sent / seconds)


class BenchView(View):
    """The measured latency and bandwidth of a collective, by size and by mesh axis.

    Attributes:
        timings: The measurements. Each has `.axis`, `.nbytes`, `.seconds` and `.bandwidth` (in bytes per second).
        limits: A dict from mesh axis to the estimated highest bandwidth. An axis is missing if its limit is unknown.
            The dict is empty on a simulated slice.
    """

    info: SliceInfo

    def __init__(self, info: SliceInfo, op: str, mesh: MeshInfo, timings: list[Timing]) -> None:
        self.info, self._op, self.timings = info, op, timings
        self._by_axis: dict[str, list[Timing]] = {}
        for timing in timings:
            self._by_axis.setdefault(timing.axis, []).append(timing)
        devices = {device.id: device for device in info.devices}
        self.limits: dict[str, float] = {}
        for axis in self._by_axis:
            first_group = [devices[number] for number in mesh.groups((axis,))[0]]
            limit = costs.bandwidth(info.type, _KINDS.get(op, "all-reduce"), first_group)
            if limit and not info.simulated:
                self.limits[axis] = limit

    def title(self) -> str:
        return f"Timings of {self._op}"

    def _note(self) -> str:
        if self.info.simulated:
            return "Measured on CPU devices: these say nothing about a TPU's links."
        return "The limit is estimated from the published speed of the links that each axis uses."

    def _summary(self) -> Table:
        rows = (
            (
                code(axis),
                format_duration(min(timing.seconds for timing in timings)),
                _speed(max(timing.bandwidth for timing in timings)),
                _speed(self.limits[axis]) if axis in self.limits else "unknown",
            )
            for axis, timings in self._by_axis.items()
        )
        return Table(("Axis", "Least latency", "Best bandwidth", "Limit"), rows, (1, 2, 3))

    def _all(self) -> Table:
        rows = (
            (code(t.axis), format_bytes(t.nbytes), format_duration(t.seconds), _speed(t.bandwidth))
            for t in self.timings
        )
        return Table(("Axis", "Per device", "Time", "Bandwidth"), rows, (1, 2, 3))

    def body_text(self) -> str:
        return "\n\n".join([self._note(), self._summary().text(), self._all().text()])

    def _panels(self) -> list[Canvas]:
        pens = [Pen(axis, LINE_COLOURS[n % len(LINE_COLOURS)]) for n, axis in enumerate(self._by_axis)]
        latency, bandwidth = [], []
        for pen, timings in zip(pens, self._by_axis.values()):
            sizes, seconds, speeds = np.array([(t.nbytes, t.seconds, t.bandwidth) for t in timings]).T
            latency.append(Curve(pen, sizes, seconds))
            bandwidth.append(Curve(pen, sizes, speeds))
            if limit := self.limits.get(pen.name):
                limit_pen = Pen(f"{pen.name}, limit", pen.colour, DASHES[1])
                bandwidth.append(Curve(limit_pen, sizes[[0, -1]], np.full(2, limit)))
        size = Axis(is_log=True, spell=lambda count: f"{format_quantity(count, ' ')}B")
        return [
            draw_chart("Latency by size", latency, size, Axis(is_log=True, spell=format_duration)),
            draw_chart("Bandwidth per device", bandwidth, size, Axis(is_log=True, spell=_speed)),
            draw_legend([curve.pen for curve in bandwidth], PAGE_WIDTH),
        ]

    def png(self) -> bytes:
        """Draws latency and bandwidth against the size on one device, with a line per mesh axis, as a PNG."""
        return as_png(self._panels(), per_row=2)

    def body_html(self) -> Sequence[object]:
        return [
            pictures(self._panels()),
            self._summary().html(),
            line(muted(self._note())),
            fold("Each size", self._all().html()),
        ]
