"""Draws the likely time and the memory of the best plans of a search, with a row for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tpunb.model.units import format_duration
from tpunb.views.drawing.canvas import PAGE_WIDTH, Canvas, shortened, text_width
from tpunb.views.drawing.colours import GREY, TEXT
from tpunb.views.drawing.ticks import linear_ticks
from tpunb.views.programs.plan import COLOURS, PlanView

_ROWS, _TOP, _PITCH, _BAR, _GAP = 10, 24, 22, 13, 44
_WIDEST_NAME = 230
_PALE = 0.4
_KEY = {True: "fits", None: "too close to call", False: "too big"}
_Range = tuple[float, float]


def draw_plans(plans: Sequence[PlanView]) -> Canvas:
    """A bar is solid up to the low end of its estimate, and pale from there to the high end."""
    canvas, shown = Canvas("The likely time and the memory of each mesh"), plans[:_ROWS]
    has_types = len({plan.type for plan in plans}) > 1
    names = [shortened(f"{plan.type.name}: " * has_types + str(plan.mesh), _WIDEST_NAME, 11) for plan in shown]
    left = max(text_width(name, 11, is_bold=True) for name in names) + 10
    width, bottom = (PAGE_WIDTH - 40 - left - _GAP) / 2, _TOP + _PITCH * len(shown)
    for row, name in enumerate(names):
        canvas.text(left - 8, _TOP + _PITCH * (row + 0.5), name, 11, TEXT, "right", bool(row == 0 and shown[0].fits))

    def draw_bars(
        x: float, title: str, ranges: Sequence[_Range | None], end: float, spell: Callable[[float], str]
    ) -> None:
        canvas.heading(x, 9, title)
        for tick, _ in linear_ticks(0, end, 4):
            canvas.box((x + width * tick / end, _TOP, 0.5, bottom - _TOP), GREY, 0.35, layer=1)
            canvas.text(x + width * tick / end, bottom + 10, spell(tick), 10)
        for row, (plan, ends) in enumerate(zip(shown, ranges)):
            y = _TOP + _PITCH * row + (_PITCH - _BAR) / 2
            for value, alpha in zip(ends or (), (1, _PALE)):
                canvas.box((x, y, max(1, width * min(1, value / end)), _BAR), COLOURS[plan.fits], alpha)

    times = [None if plan.fits is False else plan.likely_seconds for plan in shown]
    slowest = max((ends[1] for ends in times if ends), default=0)
    draw_bars(left, "Likely time of a step", times, slowest or 1, format_duration)
    shares = [(plan.peak_range[0] / plan.hbm_bytes, plan.peak_range[1] / plan.hbm_bytes) for plan in shown]
    x, fullest = left + width + _GAP, min(2, max([1, *(ends[1] for ends in shares)]))
    draw_bars(x, "Share of a device's memory", shares, fullest, "{:.0%}".format)
    canvas.line([(x + width / fullest, _TOP), (x + width / fullest, bottom)], TEXT, dashes=(4, 3), layer=3)

    verdicts = [fits for fits in _KEY if any(plan.fits is fits for plan in shown)]
    key = [(COLOURS[fits], 1.0, _KEY[fits]) for fits in verdicts]
    key.append((COLOURS[verdicts[0]], _PALE, "the range of the estimate"))
    x = 0
    for colour, alpha, words in key:
        canvas.box((x, bottom + 28, 11, 11), colour, alpha)
        canvas.text(x + 16, bottom + 34, words, align="left")
        x += text_width(words, 11) + 32
    if len(plans) > _ROWS:
        canvas.text(x, bottom + 34, f"(the first {_ROWS} of {len(plans)} meshes)", align="left")
    return canvas
