"""Draws the values in a window on an array, with the borders of its shards."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tpunb.arrays.cells import Cells
from tpunb.arrays.layout import Layout, Spans, bounds
from tpunb.arrays.summaries import MINUS_INF, NAN, PLUS_INF
from tpunb.arrays.windows import Window, overlap
from tpunb.model.hosts import name_devices, name_hosts
from tpunb.views.drawing import colours
from tpunb.views.drawing.canvas import Canvas, text_width
from tpunb.views.drawing.colours import ACCENT, GREY, NOT_FINITE, WHITE
from tpunb.views.drawing.shapes import Rectangle
from tpunb.views.drawing.ticks import distinct_labels, linear_ticks
from tpunb.views.drawing.tiles import draw_dimension_labels, draw_ticks, left_margin
from tpunb.views.view import INK

WIDTH = 448
_MOST_SIGNS = 40  # more cells of one kind are plain to see by their colour


@dataclass(frozen=True)
class HeatMap:
    """With `shows_means`, a cell has the colour of its values' mean, and otherwise that of the largest in magnitude."""

    layout: Layout
    window: Window
    cells: Cells
    shows_means: bool
    hosts: Mapping[int, int]  # by device

    @property
    def box(self) -> Rectangle:
        """Where the cells are drawn."""
        return left_margin(self.layout, self.window.plane), 40, WIDTH, 56 if self.window.plane[0] is None else 280

    @property
    def _values_per_cell(self) -> int:
        return self.window.values_per_cell * self.layout.terms

    def draw(self, highlight: Collection[int], marked: Spans | None) -> Canvas:
        """The shards of the devices in `highlight` are outlined, and so are the elements in `marked`."""
        canvas = Canvas("A heat map of the values")
        values = self.cells.mean if self.shows_means else self.cells.largest
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        scale = colours.DIVERGING if low < 0 < high else colours.SEQUENTIAL
        if low < 0 < high:  # put zero in the middle of the scale
            low, high = -max(-low, high), max(-low, high)
        pixels = colours.shade(scale, (values / 2 - low / 2) / (high / 2 - low / 2) if high > low else values * 0 + 0.3)
        for kind, is_of_kind in self._not_finite():
            pixels[is_of_kind] = colours.rgb(NOT_FINITE[kind][0])
        canvas.image(self.box, pixels)
        if not self._draw_numbers(canvas, values, pixels):
            self._draw_signs(canvas)
        self._draw_shards(canvas, highlight)
        if marked:
            canvas.box(self._place(marked), None, edge=ACCENT, weight=3, layer=6)
        self._draw_axes(canvas)
        self._draw_key(canvas, scale, (low, high) if finite.size else None)
        return canvas

    def _not_finite(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each kind of value that is not finite, with its cells. Among several, NaN wins, and then +Inf."""
        nan, plus, minus = self.cells.nan > 0, self.cells.plus_inf > 0, self.cells.minus_inf > 0
        kinds = {NAN: nan, PLUS_INF: plus & ~nan, MINUS_INF: minus & ~plus & ~nan}
        return ((kind, is_of_kind) for kind, is_of_kind in kinds.items() if is_of_kind.any())

    def _centre(self, row: int, column: int) -> tuple[float, float]:
        (x, y, width, height), (rows, columns) = self.box, self.window.grid_shape
        return x + (column + 0.5) * width / columns, y + (row + 0.5) * height / rows

    def _draw_numbers(self, canvas: Canvas, values: np.ndarray, pixels: np.ndarray) -> bool:
        """Writes each cell's value in it, if each has only one and there is room. Returns whether it did."""
        (*_, width, height), (rows, columns) = self.box, values.shape
        if self._values_per_cell > 1 or height / rows < 13 or width / columns < 14:
            return False
        for form in _number_forms(values[np.isfinite(values)]):
            texts = np.array([[f"{value:{form}}" for value in row] for row in values], object)
            for kind, is_of_kind in self._not_finite():
                texts[is_of_kind] = kind
            size = min(12, 0.8 * height / rows, (width / columns - 5) / max(text_width(t, 1) for t in texts.flat))
            if size >= 9:
                for (row, column), text in np.ndenumerate(texts):
                    canvas.text(
                        *self._centre(row, column), text, size, INK if colours.is_light(pixels[row, column]) else WHITE
                    )
                return True
        return False

    def _draw_signs(self, canvas: Canvas) -> None:
        """A lone cell is easy to miss, and colour alone is not enough."""
        for kind, is_of_kind in self._not_finite():
            for row, column in np.argwhere(is_of_kind) if is_of_kind.sum() <= _MOST_SIGNS else ():
                _draw_sign(canvas, *self._centre(row, column), kind)

    def _share(self, side: int, index: float) -> float:
        """How far along the rows (side 0) or the columns (side 1) an index lies."""
        dim = self.window.plane[side]
        assert dim is not None
        return (index - self.window.spans[dim][0]) / (self.window.steps[side] * self.window.grid_shape[side])

    def _place(self, spans: Spans) -> Rectangle:
        (top, bottom), (left, right) = (
            (0.0, 1.0) if dim is None else (self._share(side, spans[dim][0]), self._share(side, spans[dim][1]))
            for side, dim in enumerate(self.window.plane)
        )
        x, y, width, height = self.box
        return x + left * width, y + top * height, (right - left) * width, (bottom - top) * height

    def _draw_shards(self, canvas: Canvas, highlight: Collection[int]) -> None:
        holders: dict[Rectangle, list[int]] = {}
        for device, index in self.layout.indices().items():
            if common := overlap(bounds(index, self.layout.shape), self.window.spans):
                holders.setdefault(self._place(common), []).append(device)
        for place, devices in holders.items():
            is_thin = min(place[2:]) < 14
            if min(place[2:]) > 4:  # or the borders would hide the values
                canvas.box(place, None, edge=INK, weight=0.3 if is_thin else 0.9)
            if any(device in highlight for device in devices):
                canvas.box(place, None, edge=ACCENT, weight=1.5 if is_thin else 3, layer=4)
            named = name_devices(devices) if len(devices) <= 4 else f"{len(devices):,} devices"
            canvas.target(place, devices, f"{named} · {name_hosts(self.hosts[device] for device in devices)}")
        canvas.box(self.box, None, edge=GREY, layer=3)

    def _draw_axes(self, canvas: Canvas) -> None:
        for side, dim in enumerate(self.window.plane):
            if dim is None:
                continue
            (start, stop), step = self.window.spans[dim], self.layout.shard_shape[dim]
            borders = range(math.ceil(start / step) * step, stop + 1, step)
            if stop - start <= 32:  # few enough to name each by its middle
                ticks = {self._share(side, index + 0.5): index for index in range(start, stop)}
            elif len(borders) > 2:
                ticks = {self._share(side, index): index for index in borders}
            else:
                ticks = {self._share(side, index): int(index) for index, _ in linear_ticks(start, stop, 6, 1)}
            draw_ticks(canvas, self.box, ticks, is_top=side == 1)
        draw_dimension_labels(canvas, self.layout, self.window.plane, self.box)

    def _draw_key(self, canvas: Canvas, scale: tuple[str, ...], ends: tuple[float, float] | None) -> None:
        x, y, _, height = self.box
        top, bar_width = y + height + 12, 170
        if ends:
            shades = np.linspace(0, 1, 64) if ends[1] > ends[0] else np.full(1, 0.3)
            canvas.image((x, top, bar_width, 9), colours.shade(scale, shades)[None])
            low, high = distinct_labels(*ends)
            canvas.text(x, top + 19, low, 10, align="left")
            canvas.text(x + bar_width, top + 19, high, 10, align="right")
        if (count := self._values_per_cell) > 1:
            what = "the mean" if self.shows_means else "the largest in magnitude"
            of = self.layout.partial_name if self.layout.unreduced else "values"
            canvas.text(x + bar_width + 14, top + 4, f"Each cell is {what} of {count:,} {of}.", 10, align="left")
        left = x + bar_width + 21
        for kind, _ in self._not_finite():
            _draw_sign(canvas, left, top + 21, kind)
            canvas.text(left + 11, top + 21, kind, 10, align="left")
            left += 56


def _number_forms(values: np.ndarray) -> list[str]:
    """The formats that are worth trying, the longest first. None writes the least and the greatest value alike."""
    if (values % 1 == 0).all() and (abs(values) < 1e15).all():
        return [".0f"]
    low, high = values.min(), values.max()
    least = next((digits for digits in range(2, 17) if f"{low:.{digits}g}" != f"{high:.{digits}g}"), 2)
    return [f".{digits}g" for digits in range(max(5, least + 2), least - 1, -1)]


def _draw_sign(canvas: Canvas, x: float, y: float, kind: str) -> None:
    colour, sign = NOT_FINITE[kind]
    canvas.box((x - 7, y - 7, 14, 14), colour, edge=WHITE, radius=7, layer=5)
    canvas.text(x, y, sign, 11, WHITE, is_bold=True)
