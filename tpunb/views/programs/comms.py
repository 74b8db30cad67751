"""The view of the collectives in a compiled call."""

from __future__ import annotations

from collections.abc import Sequence

from tpunb.model.generations import SliceType
from tpunb.model.hosts import SliceInfo
from tpunb.model.units import count_of, format_bytes, format_duration, format_quantity, list_some
from tpunb.planning import costs
from tpunb.planning.records import Collective, Traffic
from tpunb.views.drawing.canvas import PAGE_WIDTH, Canvas, as_png, text_width
from tpunb.views.drawing.colours import GREY, TEXT
from tpunb.views.view import (
    INK,
    MONO,
    NEUTRAL,
    Table,
    View,
    callout,
    code,
    element,
    fold,
    line,
    muted,
    picture,
    unbroken,
)

_KIND_COLOURS = {
    "all-gather": "#7db8e8",
    "all-reduce": "#f5b35c",
    "reduce-scatter": "#7fcf9f",
    "all-to-all": "#e99ac0",
    "collective-permute": "#b8a5e8",
}
_SURPRISES_SHOWN = 5


def name_axes(axes: tuple[str, ...]) -> str:
    return " × ".join(axes) or "none"


def draw_bars(bars: dict[str, list[tuple[str, float]]]) -> bytes:
    """Draws stacked bars as a PNG. `bars` maps the name of each bar to its parts, as (name, seconds) pairs."""
    canvas = Canvas("Estimated time, by mesh axis")
    left = max(text_width(name, 12, is_bold=True) for name in bars)
    totals = {name: sum(seconds for _, seconds in parts) for name, parts in bars.items()}
    scale = max(200, PAGE_WIDTH - 90 - left) / (max(totals.values()) or 1)
    for row, (name, parts) in enumerate(bars.items()):
        x, y = left + 8, 4 + 28 * row
        canvas.text(left, y + 11, name, 12, TEXT, align="right", is_bold=True)
        for part, seconds in parts:
            canvas.box((x, y, max(1, seconds * scale), 22), _KIND_COLOURS.get(part, NEUTRAL), edge=GREY, weight=0.5)
            if text_width(part, 11) + 6 < seconds * scale:
                canvas.text(x + seconds * scale / 2, y + 11, part, 11, INK)
            x += max(1, seconds * scale)
        canvas.text(x + 6, y + 11, format_duration(totals[name]), 11, align="left")
    x, y = left + 8, 28 * len(bars) + 8
    legend = dict.fromkeys(part for parts in bars.values() for part, _ in parts if part)
    for part in legend:
        canvas.box((x, y, 11, 11), _KIND_COLOURS.get(part, NEUTRAL), edge=GREY, weight=0.5)
        canvas.text(x + 16, y + 6, part, 11, align="left")
        x += text_width(part, 11) + 30
    return as_png([canvas])


def _times(op: Collective) -> str:
    """Says how many times a collective runs."""
    if op.count is None:
        return "unknown"
    return f"up to {op.count:,}" if op.conditional else f"{op.count:,}"


def _source(op: Collective) -> object:
    """Returns a table cell with the line of the user's code that caused a collective."""
    if op.source is None:
        return muted(op.origin or "unknown")
    where = f"{op.source.file.strip('<>').rpartition('/')[2]}, line {op.source.line}: "
    text = op.source.source if len(op.source.source) <= 44 else op.source.source[:43] + "…"
    return element("span", "", muted(where), code(text), muted(" (backward)" if "(backward)" in op.origin else ""))


class TrafficReport:
    """The report on a program's collectives. CommsView and PlanView both include it."""

    def __init__(self, kind: SliceType, traffic: Traffic) -> None:
        self._kind, self._traffic = kind, traffic
        self.totals = costs.totals(traffic.ops)
        self.surprises = costs.surprises(kind, traffic)
        self.seconds = costs.total_seconds(traffic.ops)
        self.compute_seconds = costs.compute_seconds(kind, traffic.flops)

    def _summary(self) -> list[str]:
        traffic, count = self._traffic, sum(total.count for total in self.totals.values())
        moved = format_bytes(sum(total.nbytes for total in self.totals.values()))
        found = f"{count_of(count, 'collective')}, with {moved} of results per device" if count else "No collectives"
        lines = [
            f"{found}; mesh {traffic.mesh}.",
            f"Estimated for a {self._kind.name}: {format_duration(self.seconds)} of collectives if none overlap, and "
            f"{format_duration(self.compute_seconds)} for {format_quantity(traffic.flops, ' ')}FLOP per device.",
        ]
        if traffic.has_open_loops:
            lines.append("A loop of unknown length is counted once.")
        if traffic.unknown_kernels:
            lines.append(
                f"The FLOPs of {list_some(traffic.unknown_kernels)} are unknown, and left out. "
                "A Pallas kernel can declare them with its cost_estimate."
            )
        return lines

    def _notes(self) -> list[str]:
        notes = self.surprises[:_SURPRISES_SHOWN]
        more = len(self.surprises) - _SURPRISES_SHOWN
        if more > 0:
            notes.append(f"… and {more} more, in .surprises.")
        return notes

    def _axes(self) -> Table:
        rows = (
            (code(name_axes(axes)), f"{total.count:,}", format_bytes(total.nbytes), format_duration(total.seconds))
            for axes, total in self.totals.items()
        )
        return Table(("Axes", "Collectives", "Per device", "Estimated"), rows, numeric=(1, 2, 3))

    def _ops(self) -> Table:
        rows = (
            (
                unbroken(op.kind),
                code(name_axes(op.axes)),
                code(op.shape if len(op.shape) <= 60 else op.shape[:59] + "…"),
                unbroken(format_bytes(op.nbytes)),
                _times(op),
                "cross" if op.crosses_hosts else "within",
                unbroken(format_duration(op.total_seconds)),
                _source(op),
            )
            for op in self._traffic.ops
        )
        return Table(("Kind", "Axes", "Result", "Per device", "Times", "Hosts", "Estimated", "From"), rows, (3, 4, 6))

    def _unread_heading(self) -> str:
        return f"Unread: {count_of(len(self._traffic.unread), 'instruction')}, left out of the figures."

    def text(self) -> str:
        blocks = ["\n".join([*self._summary(), *self._notes()])]
        if self._traffic.ops:
            blocks += [self._axes().text(), self._ops().text(40)]
        if self._traffic.unread:
            blocks.append("\n  ".join([self._unread_heading(), *self._traffic.unread]))
        return "\n\n".join(blocks)

    def png(self) -> bytes:
        """Draws the estimated time of computing, and of the collectives over each set of mesh axes, as a PNG."""
        bars = {"compute": [("", self.compute_seconds)]}
        for axes, ops in costs.by_axes(self._traffic.ops).items():
            parts = []
            for kind in dict.fromkeys(op.kind for op in ops):
                seconds = costs.total_seconds(op for op in ops if op.kind == kind)
                parts.append((kind, seconds or 0))
            bars[name_axes(axes)] = parts
        return draw_bars(bars)

    def html(self, is_open: bool) -> list[object]:
        """Returns the report as pieces of HTML. `is_open` says whether the table of collectives starts unfolded."""
        parts: list[object] = [*map(line, self._summary()), *map(callout, self._notes())]
        if self._traffic.ops:
            if self.seconds is not None:
                parts.append(picture(self.png(), "Estimated time, by mesh axis"))
            parts += [self._axes().html(), fold("Each collective", self._ops().html(200), is_open=is_open)]
        if self._traffic.unread:
            lines = (element("div", MONO, text) for text in self._traffic.unread)
            parts.append(callout(fold(self._unread_heading(), *lines)))
        return parts


class CommsView(View):
    """The collectives that the compiler put in a call, and their estimated cost.

    Attributes:
        ops: The collectives, with the most bytes first. Each has `.kind`, `.axes`, `.shape`, `.nbytes`, `.count`,
            `.crosses_hosts`, `.seconds` and `.source`.
        totals: A dict from a tuple of mesh axes to the `.count`, `.nbytes` and `.seconds` of the collectives over those
            axes.
        unread: The instructions that could not be read. They are left out of all the figures.
        surprises: Messages about communication that is probably not intended.
        flops: The FLOPs per device of the matrix products and convolutions.
        seconds: The estimated time of all the collectives if none overlap, or None if it is unknown.
        compute_seconds: The estimated time of `flops` at the chip's peak speed.
        png: A function that draws the estimated times as a PNG.
    """

    info: SliceInfo

    def __init__(self, info: SliceInfo, call: str, traffic: Traffic) -> None:
        self.info, self._call = info, call
        self._report = report = TrafficReport(info.type, traffic)
        self.ops, self.unread, self.flops = list(traffic.ops), list(traffic.unread), traffic.flops
        self.totals, self.surprises, self.png = report.totals, report.surprises, report.png
        self.seconds, self.compute_seconds = report.seconds, report.compute_seconds

    def title(self) -> str:
        return f"Collectives in {self._call}"

    def _caveat(self) -> str:
        if not self.info.simulated:
            return ""
        return "A TPU's compiler may go on to merge some of these collectives, or to split them."

    def body_text(self) -> str:
        return f"{self._report.text()}\n{self._caveat()}"

    def body_html(self) -> Sequence[object]:
        return [*self._report.html(is_open=len(self.ops) <= 24), line(muted(self._caveat()))]
