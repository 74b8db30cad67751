"""The collectives in a compiled call."""

from __future__ import annotations

from collections.abc import Sequence

from tpunb.model.generations import SliceType
from tpunb.model.hosts import SliceInfo
from tpunb.model.units import count_of, format_bytes, format_duration, format_quantity
from tpunb.planning import costs
from tpunb.planning.records import Collective, Traffic
from tpunb.views.view import INK, MONO, Table, View, callout, code, element, fold, line, muted, picture

_KIND_COLOURS = {
    "all-gather": "#7db8e8",
    "all-reduce": "#f5b35c",
    "reduce-scatter": "#7fcf9f",
    "all-to-all": "#e99ac0",
    "collective-permute": "#b8a5e8",
}
_OTHER = "#c5cad1"
_SURPRISES_SHOWN = 5


def name_axes(axes: tuple[str, ...]) -> str:
    return " × ".join(axes) or "none"


def draw_bars(bars: dict[str, list[tuple[str, float]]]) -> bytes:
    """Each bar is made of named parts, in seconds."""
    from tpunb.views.drawing.canvas import GREY, Canvas, text_width

    canvas, left = Canvas(), max(text_width(name, 12) for name in bars) + 4
    scale = (760 - left) / (max(sum(seconds for _, seconds in parts) for parts in bars.values()) or 1)
    for row, (name, parts) in enumerate(bars.items()):
        x, y = left + 8, 4 + 28 * row
        canvas.text(left, y + 11, name, 12, align="right", weight="bold")
        for part, seconds in parts:
            canvas.box(x, y, max(1, seconds * scale), 22, _KIND_COLOURS.get(part, _OTHER), edge=GREY, weight=0.5)
            if text_width(part, 10) < seconds * scale:
                canvas.text(x + seconds * scale / 2, y + 11, part, 10, INK)
            x += max(1, seconds * scale)
        canvas.text(x + 6, y + 11, format_duration(sum(seconds for _, seconds in parts)), 11, align="left")
    x, y = left + 8, 28 * len(bars) + 8
    for part in dict.fromkeys(part for parts in bars.values() for part, _ in parts if part):
        canvas.box(x, y, 11, 11, _KIND_COLOURS.get(part, _OTHER), edge=GREY, weight=0.5)
        canvas.text(x + 16, y + 6, part, 10, align="left")
        x += text_width(part, 10) + 30
    return canvas.png()


def _times(op: Collective) -> str:
    return "unknown" if op.count is None else f"{'up to ' * op.conditional}{op.count:,}"


def _source(op: Collective) -> object:
    if op.source is None:
        return muted(op.origin or "unknown")
    where = f"{op.source.file.strip('<>').rpartition('/')[2]}, line {op.source.line}: "
    text = op.source.source if len(op.source.source) <= 44 else op.source.source[:43] + "…"
    return element("span", "", muted(where), code(text), muted(" (backward)" if "(backward)" in op.origin else ""))


class TrafficReport:
    """The part that a live call and a plan share."""

    def __init__(self, kind: SliceType, traffic: Traffic) -> None:
        self._kind, self._traffic = kind, traffic
        self.totals = costs.totals(traffic.ops)
        self.surprises = costs.surprises(kind, traffic)
        self.seconds = costs.total_seconds(traffic.ops)
        self.compute_seconds = costs.compute_seconds(kind, traffic.flops)

    def _summary(self) -> list[str]:
        traffic, count = self._traffic, sum(total.count for total in self.totals.values())
        moved = format_bytes(sum(total.nbytes for total in self.totals.values()))
        found = f"{count_of(count, 'collective')}, with {moved} of results a device" if count else "No collectives"
        lines = [
            f"{found}; mesh {traffic.mesh}.",
            f"Estimated for a {self._kind.name}: {format_duration(self.seconds)} of collectives if none overlap, and "
            f"{format_duration(self.compute_seconds)} for {format_quantity(traffic.flops, ' ')}FLOP a device.",
        ]
        lines += ["A loop of unknown length is counted once."] * traffic.has_open_loops
        return lines + ["The FLOPs of custom kernels are unknown, and left out."] * traffic.has_kernels

    def _notes(self) -> list[str]:
        more = len(self.surprises) - _SURPRISES_SHOWN
        return self.surprises[:_SURPRISES_SHOWN] + [f"… and {more} more, in .surprises."] * (more > 0)

    def _axes(self) -> Table:
        rows = (
            (code(name_axes(axes)), f"{total.count:,}", format_bytes(total.nbytes), format_duration(total.seconds))
            for axes, total in self.totals.items()
        )
        return Table(("Axes", "Collectives", "A device", "Estimated"), rows, numeric=(1, 2, 3))

    def _ops(self) -> Table:
        def whole(text: object) -> object:
            return element("span", "white-space:nowrap", text)

        rows = (
            (
                whole(op.kind),
                code(name_axes(op.axes)),
                code(op.shape if len(op.shape) <= 60 else op.shape[:59] + "…"),
                whole(format_bytes(op.nbytes)),
                _times(op),
                "cross" if op.crosses_hosts else "within",
                whole(format_duration(op.total_seconds)),
                _source(op),
            )
            for op in self._traffic.ops
        )
        return Table(("Kind", "Axes", "Result", "A device", "Times", "Hosts", "Estimated", "From"), rows, (3, 4, 6))

    def _unread_heading(self) -> str:
        return f"Unread: {count_of(len(self._traffic.unread), 'instruction')}, left out of the figures."

    def text(self) -> str:
        tables = [self._axes().text(), self._ops().text(40)] if self._traffic.ops else []
        unread = ["\n  ".join([self._unread_heading(), *self._traffic.unread])] if self._traffic.unread else []
        return "\n\n".join(["\n".join([*self._summary(), *self._notes()]), *tables, *unread])

    def png(self) -> bytes:
        bars = {"compute": [("", self.compute_seconds)]}
        for axes, ops in costs.by_axes(self._traffic.ops).items():
            kinds = dict.fromkeys(op.kind for op in ops)
            bars[name_axes(axes)] = [(k, costs.total_seconds(op for op in ops if op.kind == k) or 0) for k in kinds]
        return draw_bars(bars)

    def html(self, is_open: bool) -> list[object]:
        parts: list[object] = [*map(line, self._summary()), *map(callout, self._notes())]
        if self._traffic.ops:
            parts += [picture(self.png(), "Estimated time, by mesh axis")] if self.seconds is not None else []
            parts += [self._axes().html(), fold("Each collective", self._ops().html(200), is_open=is_open)]
        if self._traffic.unread:
            lines = (element("div", MONO, text) for text in self._traffic.unread)
            parts.append(callout(fold(self._unread_heading(), *lines)))
        return parts


class CommsView(View):
    """`.ops` has each collective's `.kind`, `.axes`, `.nbytes` and `.count`; `.totals` sums them by axes."""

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
        return (
            "The CPU's compiler made this: it widens bf16, and fuses differently. %tpu_plan asks the TPU's."
            * self.info.simulated
        )

    def body_text(self) -> str:
        return f"{self._report.text()}\n{self._caveat()}"

    def body_html(self) -> Sequence[object]:
        return [*self._report.html(is_open=len(self.ops) <= 24), line(muted(self._caveat()))]
