"""Draws the likely time of each plan against its memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tpunb.model.units import format_duration
from tpunb.views.drawing.canvas import Canvas
from tpunb.views.drawing.colours import GREY, TEXT
from tpunb.views.drawing.ticks import log_ticks
from tpunb.views.programs.plan import COLOURS, PlanView

_LEFT, _TOP, _WIDTH, _HEIGHT = 84, 18, 520, 200
_GRID = "#e6e8eb"
_NUMBERED = 12
_CORNERS = ((10, -9), (-10, 9), (-10, -9), (10, 9))

_Place = tuple[float, float]


def _log_axis(values: Sequence[float], start: float, length: float) -> tuple[Callable[[float], float], list[float]]:
    """Returns the place of a value on an axis that holds all of `values`, and the axis's ticks."""
    low, high = min(values) / 1.15, max(values) * 1.15

    def place(value: float) -> float:
        return start + length * math.log(max(value, low) / low) / math.log(high / low)

    return place, [value for value, _ in log_ticks(low, high, 5)]


def draw_plans(plans: Sequence[PlanView]) -> Canvas:
    """Each plan is a point with its number in `plans`, and with lines for its two ranges."""
    points = [
        (number, plan, plan.likely_seconds, [max(1e-6, 100 * end / plan.hbm_bytes) for end in plan.peak_range])
        for number, plan in enumerate(plans, 1)
        if plan.likely_seconds
    ]
    shares = [share for *_, ends in points for share in ends] or [100]
    shows_capacity = max(shares) > 20
    x, x_ticks = _log_axis(shares + [100] * shows_capacity, _LEFT, _WIDTH)
    y, y_ticks = _log_axis(
        [max(1e-9, end) for _, _, ends, _ in points for end in ends] or [1], _TOP + _HEIGHT, -_HEIGHT
    )

    canvas, bottom = Canvas("Likely time against memory, for each mesh"), _TOP + _HEIGHT
    for tick in x_ticks:
        canvas.line([(x(tick), _TOP), (x(tick), bottom)], _GRID)
        canvas.text(x(tick), bottom + 11, f"{tick:.5g}%")
    for tick in y_ticks:
        canvas.line([(_LEFT, y(tick)), (_LEFT + _WIDTH, y(tick))], _GRID)
        canvas.text(_LEFT - 6, y(tick), format_duration(tick), align="right")
    canvas.box((_LEFT, _TOP, _WIDTH, _HEIGHT), None, edge=GREY, weight=0.5)
    canvas.heading(_LEFT + _WIDTH / 2, bottom + 30, "Share of a device's HBM", align="center")
    canvas.upright_heading(10, _TOP + _HEIGHT / 2, "Likely time of a step")
    if shows_capacity:
        canvas.line([(x(100), _TOP), (x(100), bottom)], COLOURS[False], dashes=(4, 3))
        canvas.text(x(100), _TOP - 9, "full", colour=COLOURS[False])
    dots: dict[int, _Place] = {}
    for number, plan, (soonest, latest), (least, most) in points:
        at_x, at_y, colour = x(100 * plan.peak_bytes / plan.hbm_bytes), y((soonest + latest) / 2), COLOURS[plan.fits]
        canvas.line([(x(least), at_y), (x(most), at_y)], colour)
        canvas.line([(at_x, y(soonest)), (at_x, y(latest))], colour)
        canvas.box((at_x - 4, at_y - 4, 8, 8), colour, radius=4)
        dots[number] = at_x, at_y
    _number(canvas, dots)
    return canvas


def _number(canvas: Canvas, dots: dict[int, _Place]) -> None:
    """Puts each number at the corner of its dot that is farthest from the other dots and numbers."""
    taken = list(dots.values())
    for number, dot in dots.items():
        if number <= _NUMBERED:
            corners = [(dot[0] + across, dot[1] + down) for across, down in _CORNERS]
            others = [place for place in taken if place is not dot]
            corner = max(corners, key=lambda one: min([30, *(math.dist(one, place) for place in others)]))
            canvas.text(*corner, str(number), colour=TEXT, is_bold=number == 1)
            taken.append(corner)
