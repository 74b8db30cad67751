"""The view of a collective's latency and bandwidth, by size and by mesh axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpunb.arrays.layout import MeshInfo
from tpunb.model.hosts import SliceInfo
from tpunb.model.units import format_bytes, format_duration, format_quantity
from tpunb.planning import costs
from tpunb.views.view import LINE_COLOURS, Table, View, code, fold, line, muted, picture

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
        return Table(("Axis", "A device", "Time", "Bandwidth"), rows, (1, 2, 3))

    def body_text(self) -> str:
        return "\n\n".join([self._note(), self._summary().text(), self._all().text()])

    def png(self) -> bytes:
        """Draws latency and bandwidth against size, with a line per mesh axis, as a PNG."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import LogLocator, NullLocator

        from tpunb.views.drawing.canvas import GREY, render
        from tpunb.views.drawing.curves import style_axes

        figure = Figure((9, 2.6), dpi=200)
        figure.set_layout_engine("none")
        for left, field, title, spell in (
            (0.07, "seconds", "latency", format_duration),
            (0.58, "bandwidth", "bandwidth a device", _speed),
        ):
            axes: Any = figure.add_axes((left, 0.17, 0.4, 0.72), xscale="log", yscale="log")
            for number, (axis, timings) in enumerate(self._by_axis.items()):
                style = {"color": LINE_COLOURS[number % len(LINE_COLOURS)], "lw": 1.1}
                points = [t.nbytes for t in timings], [getattr(t, field) or None for t in timings]
                axes.plot(*points, marker="os^Dv"[number % 5], ms=3, label=f" {axis}", **style)
                if field == "bandwidth" and axis in self.limits:
                    axes.axhline(self.limits[axis], ls="--", label=f" {axis}, limit", **style)
            axes.xaxis.set_major_locator(LogLocator(16))
            axes.xaxis.set_major_formatter(lambda value, _: format_bytes(value))
            axes.yaxis.set_major_formatter(lambda value, _, spell=spell: spell(value))
            for ticks in (axes.xaxis, axes.yaxis):
                ticks.set_minor_locator(NullLocator())
            axes.set_title(title, color=GREY, size=8.5, weight="bold", loc="left")
            axes.set_xlabel("size on one device", color=GREY, size=7)
            for text in axes.legend(fontsize=7, frameon=False, labelcolor=GREY).get_texts():
                text.set_parse_math(False)
            style_axes(axes)
        return render(figure)

    def body_html(self) -> Sequence[object]:
        return [
            picture(self.png(), self.title()),
            self._summary().html(),
            line(muted(self._note())),
            fold("Each size", self._all().html()),
        ]
