"""The view of the collectives in a compiled call."""

from __future__ import annotations

from collections.abc import Sequence

from tpunb.model.generations import SliceType
from tpunb.model.hosts import SliceInfo
from tpunb.model.stacks import Place
from tpunb.model.units import count_of, format_bytes, format_duration, format_quantity, list_some
from tpunb.planning import costs
from tpunb.planning.records import Collective, Traffic
from tpunb.views.drawing.canvas import PAGE_WIDTH, Canvas, as_png, text_width
from tpunb.views.drawing.colours import GREY, TEXT
from tpunb.views.view import (
    INK,
    MONO,
    NEUTRAL,
    Markup,
    Table,
    View,
    bold,
    callout,
    code,
    element,
    fold,
    joined,
    line,
    muted,
    picture,
    plain,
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
_FIGURES = ("Size of one result", "Runs", "Time of all runs")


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


def _runs(op: Collective) -> str:
    if op.count is None:
        return "unknown"
    return f"up to {op.count:,}" if op.conditional else f"{op.count:,}"


def _reach(op: Collective) -> str:
    return "between slices" if op.crosses_slices else "between hosts" if op.crosses_hosts else "inside a host"


def _shape(op: Collective) -> str:
    return op.shape if len(op.shape) <= 60 else op.shape[:59] + "…"


def source_line(place: Place) -> Markup:
    """A line of the user's code. It wraps anywhere, so that it never widens a table."""
    text = place.source if len(place.source) <= 120 else f"{place.source[:119]}…"
    where = muted(place.file_and_line, ": " * bool(text))
    return element("span", "word-break:break-word", where, code(text))


def _source(op: Collective) -> Markup:
    if op.source is None:
        return muted(f"no line of yours; for {op.origin}" if op.origin else "its line is unknown")
    return joined(source_line(op.source), muted(" (backward pass)" if "(backward)" in op.origin else ""))


class TrafficReport:
    """The report on a program's collectives. CommsView and PlanView both include it."""

    def __init__(self, kind: SliceType, traffic: Traffic) -> None:
        self._kind, self._traffic = kind, traffic
        self.totals = costs.totals(traffic.ops)
        self.surprises = costs.surprises(kind, traffic)
        self.seconds = costs.total_seconds(traffic.ops)
        self.compute_seconds = costs.compute_seconds(kind, traffic.flops)

    def verdict(self) -> Markup:
        computing, ops = format_duration(self.compute_seconds), self._traffic.ops
        if not ops:
            answer = "No collectives could be read" if self._traffic.unread else "There are no collectives"
            answer += f", and computing takes {computing}."
        elif self.seconds is None:
            answer = f"The time of the collectives is unknown, and computing takes {computing}."
        else:
            answer = f"Collectives take {format_duration(self.seconds)}, and computing takes {computing}."
        return joined(bold(answer), f" Estimated for a {self._kind.name} with the mesh {self._traffic.mesh}.")

    def costliest(self) -> list[Markup]:
        """Lines that name the first of the collectives, which are ordered by cost."""
        if not self._traffic.ops:
            return []
        op, is_only = self._traffic.ops[0], len(self._traffic.ops) == 1
        if op.total_seconds is None:
            rank = "largest collective between slices" if op.crosses_slices else "largest collective"
            why = "the network between slices" if op.crosses_slices else "this chip's links"
            cost = joined(f"It gives each device {format_bytes(op.total_bytes)}. The speed of {why} is unknown.")
        else:
            rank = "costliest collective"
            runs = f"Its {_runs(op)} runs take" if op.count not in (None, 1) else "One run takes"
            share = f", or {op.total_seconds / self.seconds:.0%} of the collectives' time" if self.seconds else ""
            cost = joined(f"{runs} ", unbroken(format_duration(op.total_seconds)), f"{share * (not is_only)}.")
        axis = "axis" if len(op.axes) == 1 else "axes"
        what = joined(bold(op.kind), " of ", code(_shape(op)), f" over the {axis} ", code(name_axes(op.axes)))
        lines = [joined(f"The {'only collective' if is_only else rank} is the ", what, ". ", cost)]
        return lines + ([joined("It comes from ", _source(op))] if op.source else [])

    def notes(self) -> list[str]:
        """What is probably not intended, and what the figures leave out."""
        traffic, notes = self._traffic, self.surprises[:_SURPRISES_SHOWN]
        if (more := len(self.surprises) - _SURPRISES_SHOWN) > 0:
            notes.append(f"… and {more} more, in .surprises.")
        if traffic.unknown_kernels:
            notes.append(
                f"The FLOPs of {list_some(traffic.unknown_kernels)} are unknown, and left out. "
                "A Pallas kernel can declare them with its cost_estimate."
            )
        return notes

    def _footnote(self) -> str:
        flops = f"{format_quantity(self._traffic.flops, ' ')}FLOP"
        added = " The collectives' times are added up, though some can run beside computing." * bool(self._traffic.ops)
        loops = " A loop of unknown length is counted once." * self._traffic.has_open_loops
        return f"Computing is {flops} on each device, at the chip's peak speed.{added}{loops}"

    def _axes(self) -> Table:
        rows = (
            (code(name_axes(axes)), f"{total.count:,}", format_bytes(total.nbytes), format_duration(total.seconds))
            for axes, total in self.totals.items()
        )
        return Table(("Mesh axes", "Runs of collectives", "All their results, per device", "Time"), rows, (1, 2, 3))

    def _ops_text(self) -> Table:
        rows = (
            (op.kind, name_axes(op.axes), _reach(op), _shape(op), *self._figures(op), _source(op))
            for op in self._traffic.ops
        )
        return Table(("Kind", "Axes", "Where", "Result", *_FIGURES, "From"), rows, (4, 5, 6))

    def _ops_html(self) -> Table:
        """The line of code lies under what it causes, as a narrow window has no room for it in a column."""

        def describe(op: Collective) -> Markup:
            over = unbroken("over ", code(name_axes(op.axes)))
            what = joined(unbroken(bold(op.kind)), " of ", code(_shape(op)), " ", over, ", ", unbroken(_reach(op)))
            return joined(element("div", "", what), element("div", "font-size:12px", _source(op)))

        header = [element("span", "white-space:normal", name) for name in ("Collective, and its line", *_FIGURES)]
        return Table(header, ((describe(op), *self._figures(op)) for op in self._traffic.ops), (1, 2, 3))

    @staticmethod
    def _figures(op: Collective) -> tuple[str, str, str]:
        return format_bytes(op.nbytes), _runs(op), format_duration(op.total_seconds)

    def _unread_heading(self) -> str:
        count = count_of(len(self._traffic.unread), "instruction")
        return f"The figures leave out {count} that tpunb couldn't read."

    def details_text(self) -> str:
        blocks = [self._axes().text(), self._ops_text().text(40)] if self._traffic.ops else []
        if self._traffic.unread:
            blocks.append("\n  ".join([self._unread_heading(), *self._traffic.unread]))
        return "\n\n".join([*blocks, self._footnote()])

    def png(self) -> bytes:
        """Draws the estimated time of computing, and of the collectives over each set of mesh axes, as a PNG."""
        bars = {"computing": [("", self.compute_seconds)]}
        for axes, ops in costs.by_axes(self._traffic.ops).items():
            parts = []
            for kind in dict.fromkeys(op.kind for op in ops):
                seconds = costs.total_seconds(op for op in ops if op.kind == kind)
                parts.append((kind, seconds or 0))
            bars[f"over {name_axes(axes)}"] = parts
        return draw_bars(bars)

    def warnings_html(self) -> list[Markup]:
        lines = [element("div", f"{MONO};word-break:break-word", text) for text in self._traffic.unread]
        return [*map(callout, self.notes()), *([callout(fold(self._unread_heading(), *lines))] if lines else [])]

    def details_html(self, is_open: bool) -> list[Markup]:
        """`is_open` says whether the table of collectives starts unfolded."""
        parts = []
        if self._traffic.ops:
            if self.seconds is not None:
                parts.append(picture(self.png(), "Estimated time, by mesh axis"))
            each = fold("Each collective, the costliest first", self._ops_html().html(200), is_open=is_open)
            parts += [self._axes().html(), each]
        return [*parts, line(muted(self._footnote()))]


class CommsView(View):
    """The collectives that the compiler put in a call, and their estimated cost.

    Attributes:
        ops: The collectives, with the costliest first. Each has `.kind`, `.axes`, `.shape`, `.count`, `.crosses_hosts`,
            `.crosses_slices` and `.source`, and the `.nbytes` and `.seconds` of one run.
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

    def _caveats(self) -> list[str]:
        return ["A TPU's compiler may go on to merge some of the collectives, or to split them."] * (
            self.info.simulated and bool(self.ops)
        )

    def body_text(self) -> str:
        report = self._report
        lead = "\n".join(map(plain, [report.verdict(), *report.costliest(), *report.notes()]))
        return " ".join([f"{lead}\n\n{report.details_text()}", *self._caveats()])

    def body_html(self) -> Sequence[object]:
        report = self._report
        return [
            *map(line, [report.verdict(), *report.costliest()]),
            *report.warnings_html(),
            *report.details_html(is_open=len(self.ops) <= 12),
            *(line(muted(text)) for text in self._caveats()),
        ]
