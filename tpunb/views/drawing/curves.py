"""Draws static line charts. The page draws the live ones itself, in `live/js/chart.js`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpunb.run_log.history import downsample
from tpunb.views.drawing.canvas import Canvas, shortened, text_width
from tpunb.views.drawing.colours import GREY
from tpunb.views.drawing.ticks import linear_ticks, log_ticks
from tpunb.views.view import ALARM

WIDTH, _HEIGHT, _TOP = 328, 170, 24
DASHES = ((), (6, 3), (1.5, 2.5), (7, 2.5, 1.5, 2.5))
_FEW_POINTS = 20  # up to this many, each is marked
_LABELLED_MARKS = 3
Ticks = list[tuple[float, str]]


class Pen(NamedTuple):
    """How the curves of one run or one host look in all charts. A pen without a name is not in the legend."""

    name: str
    colour: str
    dashes: tuple[float, ...] = ()


@dataclass(frozen=True)
class Curve:
    pen: Pen
    xs: np.ndarray
    ys: np.ndarray
    parts_at: int | None = None  # the step at which it parts from the first curve


@dataclass(frozen=True)
class Axis:
    """`spell` writes the ticks, if they are more than plain numbers."""

    is_log: bool = False
    least_step: float = 0
    spell: Callable[[float], str] | None = None


class _Scale:
    """Places the numbers of an axis, from 0 at its start to 1 at its end."""

    def __init__(self, axis: Axis, columns: Sequence[np.ndarray]) -> None:
        self._axis = axis
        shown = np.concatenate([column[self.can_show(column)] for column in columns])
        self._low, self._high = (float(shown.min()), float(shown.max())) if shown.size else (1.0, 1.0)
        if self._low == self._high:
            room = max(axis.least_step, abs(self._low) * 1e-12) if axis.least_step else abs(self._low) / 10 or 1
            self._low = max(self._low - (0 if axis.least_step else room), -sys.float_info.max)
            self._high = min(self._high + room, sys.float_info.max)

    def can_show(self, values: np.ndarray) -> np.ndarray:
        return np.isfinite(values) & (values > 0 if self._axis.is_log else True)

    def share(self, values: np.ndarray | float) -> np.ndarray:
        warp = np.log if self._axis.is_log else lambda value: np.divide(value, 2)  # halves can't overflow below
        return (warp(values) - warp(self._low)) / (warp(self._high) - warp(self._low))

    def ticks(self, most: int) -> Ticks:
        axis, ends = self._axis, (self._low, self._high)
        ticks = log_ticks(*ends, most) if axis.is_log else linear_ticks(*ends, most, axis.least_step)
        return [(value, axis.spell(value)) for value, _ in ticks] if axis.spell else ticks


def _stretches(is_shown: np.ndarray) -> list[np.ndarray]:
    """The positions of the points that are shown, split where others lie between them."""
    shown = np.flatnonzero(is_shown)
    return np.split(shown, np.flatnonzero(np.diff(shown) > 1) + 1)


def draw_chart(title: str, curves: Sequence[Curve], x_axis: Axis, y_axis: Axis) -> Canvas:
    canvas = Canvas(f"A chart of {title}")
    canvas.heading(0, 8, shortened(title + " (log scale)" * y_axis.is_log, WIDTH, 12, is_bold=True))
    thinned = [Curve(curve.pen, *downsample(curve.xs, curve.ys, WIDTH)) for curve in curves]
    across, up = _Scale(x_axis, [c.xs for c in thinned]), _Scale(y_axis, [c.ys for c in thinned])
    y_ticks = up.ticks(6)
    left = max([30, *(text_width(label, 10) + 8 for _, label in y_ticks)])
    width, bottom = WIDTH - left - 20, _HEIGHT - 20
    canvas.width = WIDTH

    def place(xs: np.ndarray | float, ys: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        return left + width * across.share(xs), bottom - 4 - (bottom - _TOP - 4) * up.share(ys)

    for value, label in y_ticks:
        y = float(place(1, value)[1])
        canvas.box((left, y, width, 0.5), GREY, 0.3, layer=0.5)
        canvas.text(left - 5, y, label, 10, align="right")
    canvas.line([(left, bottom), (left + width, bottom)])
    for value, label in across.ticks(4):
        x = float(place(value, 1)[0])
        canvas.line([(x, bottom), (x, bottom + 3)])
        canvas.text(x, bottom + 12, label, 10)
    for curve, thin in zip(curves, thinned):
        stretches = _stretches(up.can_show(thin.ys))
        has_few_points = sum(map(len, stretches)) <= _FEW_POINTS
        for stretch in stretches:
            points = list(zip(*(side.tolist() for side in place(thin.xs[stretch], thin.ys[stretch]))))
            if len(points) > 1:
                canvas.line(points, curve.pen.colour, 1.4, curve.pen.dashes)
            radius = 2 if has_few_points else 1
            for x, y in points if has_few_points or len(points) == 1 else ():
                canvas.box((x - radius, y - radius, 2 * radius, 2 * radius), curve.pen.colour, radius=radius)
        bad = place(curve.xs[~np.isfinite(curve.ys)], 1)[0]
        for x in np.unique(bad.round()).tolist():
            canvas.box((x - 0.75, bottom - 4, 1.5, 4), ALARM)
        if bad.size:
            canvas.line([(float(bad[0]), _TOP), (float(bad[0]), bottom)], ALARM, 1.2, (4, 3))
    marks = [(curve.parts_at, curve.pen.colour) for curve in curves if curve.parts_at is not None]
    for row, (step, colour) in enumerate(marks):
        x = float(place(step, 1)[0])
        canvas.line([(x, _TOP), (x, bottom)], colour, 1)
        side, align = (-4, "right") if x > left + width / 2 else (4, "left")
        if row < _LABELLED_MARKS:
            canvas.text(x + side, _TOP + 6 + 12 * row, f"parts at {step:,}", 10, align=align)
    return canvas


def draw_legend(pens: Sequence[Pen], width: float) -> Canvas:
    canvas, x, y = Canvas("The legend: " + ", ".join(pen.name for pen in pens)), 0.0, 8.0
    for pen in pens:
        name = shortened(pen.name, width - 34, 12)
        if x and x + 32 + text_width(name, 12) > width:
            x, y = 0, y + 18
        canvas.line([(x, y), (x + 26, y)], pen.colour, 2, pen.dashes)
        canvas.text(x + 32, y, name, 12, align="left")
        x += 32 + text_width(name, 12) + 18
    return canvas
