"""Draws a histogram."""

from __future__ import annotations

import math

from tpunb.arrays.statistics import Bins
from tpunb.model.units import count_of
from tpunb.views.drawing.canvas import Canvas, text_width
from tpunb.views.drawing.colours import GREY
from tpunb.views.drawing.ticks import distinct_labels, linear_ticks, log_ticks
from tpunb.views.view import LINE_COLOURS

_TOP, _LONE_BAR = 24, 24


def _ticks_with_room(low: float, high: float, width: float) -> list[tuple[float, str]]:
    ticks = linear_ticks(low, high, max(5, int(width / 70)))
    widest = max((text_width(label, 10) for _, label in ticks), default=0)
    return ticks[:: math.ceil((widest + 8) * len(ticks) / width) or 1]


def draw_histogram(bins: Bins, width: float, height: float) -> Canvas:
    """Counts are on a logarithmic scale, so that a single outlier has a bar."""
    canvas, total = Canvas("A histogram of the finite values"), sum(bins.counts)
    if not total:
        canvas.text(0, 9, "There are no finite values.", 12, align="left")
        return canvas
    edges, tallest = bins.edges.tolist(), max(bins.counts)
    left, bottom = text_width(f"{tallest:,}", 10) + 12, _TOP + height
    canvas.text(left, 8, f"{count_of(total, 'finite value')}, counted on a log scale", 11, align="left")

    def rise(count: float) -> float:
        return height * math.log(2 * count) / math.log(2 * tallest)

    for count, label in log_ticks(1, tallest, 4) if tallest >= 10 else linear_ticks(1, tallest, 4, least_step=1):
        if count == int(count):
            canvas.box((left, bottom - rise(count), width, 0.5), GREY, 0.35, layer=1)
            canvas.text(left - 5, bottom - rise(count), label, 10, align="right")
    canvas.line([(left, bottom), (left + width, bottom)])
    if len(bins.counts) == 1:  # bins are so fine that its values are all equal
        only, middle = f"{edges[0]:,.7g}", left + width / 2
        canvas.box((middle - _LONE_BAR / 2, _TOP, _LONE_BAR, height), LINE_COLOURS[0])
        canvas.target((left, _TOP, width, height), label=f"{count_of(total, 'value')} (100%) of {only}")
        canvas.text(middle, bottom + 12, only, 10)
        return canvas
    bar = width / len(bins.counts)
    for position, count in enumerate(bins.counts):
        if count:
            canvas.box(
                (left + position * bar, bottom - rise(count), bar - 1 if bar > 8 else bar, rise(count)), LINE_COLOURS[0]
            )
        low, high = distinct_labels(edges[position], edges[position + 1])
        label = f"{count_of(count, 'value')} ({count / total:.2%}) from {low} up to {high}"
        canvas.target((left + position * bar, _TOP, bar, height), label=label)
    for value, label in _ticks_with_room(edges[0], edges[-1], width):
        x = left + (value / 2 - edges[0] / 2) / (edges[-1] / 2 - edges[0] / 2) * width
        canvas.line([(x, bottom), (x, bottom + 3)])
        canvas.text(x, bottom + 12, label, 10)
    return canvas
