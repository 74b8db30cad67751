"""Draws an array's values, with the borders of its shards."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba

from tpunb.arrays.layout import Layout, bounds
from tpunb.arrays.values import plane
from tpunb.views.drawing.canvas import ACCENT, GREY, Canvas
from tpunb.views.drawing.tiles import draw_dimension_labels, draw_ticks
from tpunb.views.view import INK

NOT_FINITE = "#ff00d4"


def draw_heat_map(
    canvas: Canvas, layout: Layout, means: np.ndarray, bad: np.ndarray, highlight: Collection[int]
) -> None:
    """Draws the grid `means` in colour, with the borders of the shards and a colour bar.

    `bad` says which cells hold NaN or Inf. The shards of the devices in `highlight` are outlined.
    """
    rows, columns = plane(layout)
    x, y, width, height = (14, 40, 440, 50) if rows is None else (62, 40, 400, 250)
    finite = means[np.isfinite(means)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    signed = low < 0 < high
    if signed:  # put zero in the middle of the colour scale
        low, high = -max(-low, high), max(-low, high)
    colours = colormaps["RdBu_r" if signed else "viridis"]
    pixels = colours(np.nan_to_num((means - low) / (high - low)) if high > low else np.full(means.shape, 0.5))
    pixels[bad] = to_rgba(NOT_FINITE)
    canvas.image(x, y, width, height, pixels)
    # A lone cell is easy to miss, and colour alone is not enough.
    if bad.sum() <= 40:
        for row, column in np.argwhere(bad):
            cx, cy = x + (column + 0.5) * width / bad.shape[1], y + (row + 0.5) * height / bad.shape[0]
            canvas.box(cx - 6, cy - 6, 12, 12, NOT_FINITE, layer=5)
            canvas.text(cx, cy, "×", 12, "white", weight="bold")

    def span(index: tuple[slice, ...], dim: int | None, length: float) -> tuple[float, float]:
        """Returns the offset and the length, in pixels, of a shard along a side that is `length` pixels long."""
        start, stop = (0, 1) if dim is None else np.divide(bounds(index, layout.shape)[dim], layout.shape[dim])
        return start * length, (stop - start) * length

    boxes: dict[tuple[float, ...], bool] = {}
    for device, index in layout.indices().items():
        (top, h), (left, w) = span(index, rows, height), span(index, columns, width)
        box = (x + left, y + top, w, h)
        boxes[box] = boxes.get(box, False) or device in highlight
    for (left, top, w, h), chosen in boxes.items():
        thin = min(w, h) < 14
        canvas.box(left, top, w, h, None, edge=INK if signed else "white", weight=0.3 if thin else 1.2)
        if chosen:
            canvas.box(left, top, w, h, None, edge=ACCENT, weight=1.5 if thin else 3, layer=4)
    canvas.box(x, y, width, height, None, edge=GREY, layer=3)
    draw_ticks(canvas, layout, (x, y), width, height)
    draw_dimension_labels(canvas, layout, (x, y), width, height)
    bar_top, bar_width = y + height + 12, 160
    shades = np.linspace(0, 1, 64) if high > low else np.full(1, 0.5)
    canvas.image(x, bar_top, bar_width, 9, colours(shades)[None])
    canvas.text(x, bar_top + 19, f"{low:.3g}", 10, align="left")
    canvas.text(x + bar_width, bar_top + 19, f"{high:.3g}", 10, align="right")
    if bad.any():
        canvas.box(x + 200, bar_top - 1, 12, 12, NOT_FINITE)
        canvas.text(x + 206, bar_top + 5, "×", 12, "white", weight="bold")
        canvas.text(x + 218, bar_top + 5, "NaN or Inf", 10, align="left")
