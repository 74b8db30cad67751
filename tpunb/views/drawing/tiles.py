"""Draws an array of any rank as tiles, each with the devices that hold it."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tpunb.arrays.layout import Layout, Spans
from tpunb.arrays.windows import Plane, format_spans
from tpunb.model.hosts import name_devices, name_hosts
from tpunb.model.units import format_bytes
from tpunb.views.drawing.canvas import Canvas, text_width
from tpunb.views.drawing.colours import ACCENT, PAPER
from tpunb.views.drawing.shapes import Rectangle
from tpunb.views.view import INK, NEUTRAL

_TOP = 40
_MOST_PANELS = 16
_TICK_SIZE = 10


def left_margin(layout: Layout, plane: Plane) -> float:
    """The room that the rows' heading and ticks need."""
    return 14 if plane[0] is None else 28 + text_width(f"{layout.shape[plane[0]]:,}", _TICK_SIZE)


def draw_ticks(canvas: Canvas, box: Rectangle, ticks: Mapping[float, int], is_top: bool) -> None:
    """Writes indices along the top of a box or its left side. `ticks` has them by their share of that side."""
    x, y, width, height = box
    room = text_width(f"{max(ticks.values()):,}", _TICK_SIZE) + 10 if is_top else 14
    length, shares = width if is_top else height, list(ticks)
    # Skip ticks evenly, until each label has enough room.
    gap = (shares[1] - shares[0]) * length if len(shares) > 1 else length
    every = 2 ** max(0, math.ceil(math.log2(room / gap)))
    for share in shares[::every]:
        if is_top:
            canvas.text(x + share * width, y - 9, f"{ticks[share]:,}", _TICK_SIZE)
        else:
            canvas.text(x - 5, y + max(3, share * height), f"{ticks[share]:,}", _TICK_SIZE, align="right")


def draw_dimension_labels(canvas: Canvas, layout: Layout, plane: Plane, box: Rectangle) -> None:
    """Writes how the rows and the columns are split, to the left of a box and above it."""
    (rows, columns), (x, y, width, height) = plane, box
    if rows is not None:
        canvas.upright_heading(8, y + height / 2, layout.describe_dimension(rows))
    if columns is not None:
        label = layout.describe_dimension(columns)
        canvas.heading(x + max(0, width - text_width(label, 12, is_bold=True)) / 2, 9, label)


@dataclass(frozen=True)
class Tiles:
    """`hosts` and `colours` have each device's host and colour. The devices in `highlight` are outlined."""

    layout: Layout
    plane: Plane
    hosts: Mapping[int, int]
    colours: Mapping[int, str]
    highlight: Collection[int]

    @property
    def _panel_dims(self) -> list[int]:
        """The other dimensions that are split. Each of their parts gets a panel, unless those would be too many."""
        dims = [dim for dim, ways in enumerate(self.layout.ways) if ways > 1 and dim not in self.plane]
        return dims if math.prod(self.layout.ways[dim] for dim in dims) <= _MOST_PANELS else []

    def _holders(self, dims: list[int | None]) -> dict[tuple[int, ...], list[int]]:
        """The devices of each tile, by the tile's number along each of `dims`."""
        holders: dict[tuple[int, ...], list[int]] = {}
        steps = [max(1, step) for step in self.layout.shard_shape]
        for device, index in self.layout.indices().items():
            tile = tuple(0 if dim is None else (index[dim].start or 0) // steps[dim] for dim in dims)
            holders.setdefault(tile, []).append(device)
        return holders

    def draw(self, width: float) -> Canvas:
        layout, (rows, columns), others = self.layout, self.plane, self._panel_dims
        canvas, holders = Canvas("Which devices hold each part"), self._holders([*others, rows, columns])
        down, across = (1 if dim is None else layout.ways[dim] for dim in self.plane)
        panels = list(itertools.product(*(range(layout.ways[dim]) for dim in others)))
        per_row = min(len(panels), max(2, math.ceil(math.sqrt(len(panels)))))
        panel_rows = math.ceil(len(panels) / per_row)
        gap, caption = (34, 38) if others else (0, 0)
        left, top = left_margin(layout, self.plane), (_TOP if columns is not None else 4) + (16 if others else 0)
        panel_width = min((width - left + gap) / per_row - gap, max(230, across * 96))
        tallest = (330 if down < 32 else 460) / panel_rows
        panel_height = 64 if rows is None else min(max(150 / panel_rows, down * 58), tallest)
        w, h = panel_width / across, panel_height / down
        for number, panel in enumerate(panels):
            x, y = left + number % per_row * (panel_width + gap), top + number // per_row * (panel_height + caption)
            for dim, is_top in ((rows, False), (columns, True)):
                if dim is not None and (is_top or number % per_row == 0):
                    draw_ticks(canvas, (x, y, panel_width, panel_height), self._ticks(dim), is_top)
            if others:
                parts = zip(others, (self._span(dim, tile) for dim, tile in zip(others, panel)))
                name = ", ".join(f"dim {dim} = {start}:{stop}" for dim, (start, stop) in parts)
                canvas.text(x + panel_width / 2, y - 23, name, min(11, (panel_width + gap - 6) / text_width(name, 1)))
            for row, column in itertools.product(range(down), range(across)):
                tiles = dict(zip((*others, rows, columns), (*panel, row, column)))
                spans = tuple(self._span(dim, tiles.get(dim)) for dim in range(len(layout.shape)))
                box = x + column * w, y + row * h, w, h
                self._draw_tile(canvas, box, holders.get((*panel, row, column), []), spans)
        size = per_row * (panel_width + gap) - gap, panel_rows * (panel_height + caption) - caption
        draw_dimension_labels(canvas, layout, self.plane, (left, top, *size))
        return canvas

    def _span(self, dim: int, tile: int | None) -> tuple[int, int]:
        size, step = self.layout.shape[dim], self.layout.shard_shape[dim]
        return (0, size) if tile is None else (min(tile * step, size), min((tile + 1) * step, size))

    def _ticks(self, dim: int) -> dict[float, int]:
        ways = self.layout.ways[dim]
        return {tile / ways: self._span(dim, tile)[0] for tile in range(ways + 1)}

    def _draw_tile(self, canvas: Canvas, box: Rectangle, devices: list[int], spans: Spans) -> None:
        """Draws one tile in the colour of its devices. If they have several, it is grey, with a dot of each."""
        x, y, w, h = box
        colours = list(dict.fromkeys(self.colours[device] for device in sorted(devices) if device in self.colours))
        is_large = min(w, h) > 12
        canvas.box(box, colours[0] if len(colours) == 1 else NEUTRAL, edge=PAPER, weight=1.5 if is_large else 0.4)
        has_dots = 1 < len(colours) <= (w - 6) / 11 and h > 36
        for position, colour in enumerate(colours if has_dots else ()):
            left = x + w / 2 + 11 * (position - len(colours) / 2) + 1
            canvas.box((left, y + h - 14, 9, 9), colour, edge=INK, weight=0.5, radius=4.5, layer=3)
        if any(device in self.highlight for device in devices):
            canvas.box(box, None, edge=ACCENT, weight=3 if is_large else 1.5, layer=4)
        if not devices:
            return
        where = name_hosts({self.hosts[device] for device in devices if device in self.hosts})
        canvas.target(box, devices, self._label(devices, where, spans) if len(devices) > 1 else "")
        room = h - 12 * has_dots
        if is_large and (label := _fitting(w, room, _names(devices, where, w))):
            canvas.text(x + w / 2, y + room / 2, *label, INK)

    def _label(self, devices: list[int], where: str, spans: Spans) -> str:
        each = format_bytes(self.layout.shard_bytes)
        return f"{format_spans(spans, self.layout.shape)} · {name_devices(devices)} · {where} · {each} each"


def _names(devices: list[int], where: str, width: float) -> list[str]:
    """Ways to label a tile, the most detailed first."""
    named = name_devices(devices)
    ids, count = named.partition(" ")[2], f"{len(devices)} devices"
    wrapped = textwrap.fill(named, max(8, int(width / 7)), break_on_hyphens=False)
    names = [f"{named}\n{where}", f"{wrapped}\n{where}", f"{ids}\n{where}", f"{named}, {where}"]
    return [*names, ids] if len(devices) == 1 else [*names, f"{count}\n{where}", count, f"×{len(devices)}"]


def _fitting(width: float, height: float, choices: list[str]) -> tuple[str, float] | None:
    """Returns the first text in `choices` that is readable in a box of this size, and its font size, or None."""
    for text in choices:
        size = min(11.5, (width - 10) / text_width(text, 1), (height - 2) / (1.3 * (text.count("\n") + 1)))
        if size >= (8 if text is choices[-1] else 9.5):
            return text, size
    return None
