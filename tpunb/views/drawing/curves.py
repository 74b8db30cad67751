"""Draws small line charts, side by side."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from tpunb.run_log.history import downsample
from tpunb.views.drawing.canvas import GREY, render

_WIDTH, _ROW_HEIGHT = 900, 190
_LEGEND_ENTRIES = 8


@dataclass(frozen=True)
class Curve:
    """One line of a chart. `style` is a Matplotlib line style."""

    steps: np.ndarray
    values: np.ndarray
    colour: str
    label: str = ""
    style: str = "-"


def draw_curves(panels: dict[str, list[Curve]], end: int | None = None, always_legend: bool = False) -> bytes:
    """Draws a chart for each title in `panels`, and returns them as one PNG.

    `end` fixes the last step shown, so that the axes don't move while a run goes on.
    """
    columns = min(3, max(2, len(panels))) if len(panels) != 4 else 2
    height, width = math.ceil(len(panels) / columns) * _ROW_HEIGHT, _WIDTH / columns
    figure = Figure((_WIDTH / 100, height / 100), dpi=200)
    figure.set_layout_engine("none")  # a fixed layout draws several times as fast
    for position, (title, curves) in enumerate(panels.items()):
        row, column = divmod(position, columns)
        left, bottom = column * width + 52, height - (row + 1) * _ROW_HEIGHT + 26
        axes = figure.add_axes((left / _WIDTH, bottom / height, (width - 72) / _WIDTH, (_ROW_HEIGHT - 52) / height))
        for curve in curves:
            steps, values = downsample(curve.steps, curve.values, 400)
            marker = "o" if len(steps) <= 20 else None
            axes.plot(steps, values, curve.style, color=curve.colour, lw=1.1, marker=marker, ms=2.2)
            bad = ~np.isfinite(curve.values)
            if bad.any():  # mark the first NaN or Inf
                axes.axvline(curve.steps[bad.argmax()], color="#d62f5b", lw=1, ls="--")
        if (always_legend or len(curves) > 1) and len(curves) <= _LEGEND_ENTRIES:
            lines = [line for line in axes.lines if line.get_color() != "#d62f5b"]
            legend = axes.legend(
                lines,
                [c.label[:24] for c in curves],
                fontsize=6.5,
                frameon=False,
                labelcolor=GREY,
                loc="upper right",
                ncols=1 + len(curves) // 5,
            )
            for text in legend.get_texts():
                text.set_parse_math(False)
        figure.text(
            left / _WIDTH,
            (bottom + _ROW_HEIGHT - 44) / height,
            title[: int(width / 9)],
            color=GREY,
            size=8.5,
            weight="bold",
            parse_math=False,
        )
        first_step, last_step = axes.get_xlim()
        if last_step - first_step < 1:  # with a single step, the ticks would be fractions of a step
            axes.set_xlim(round(last_step) - 0.1, round(last_step) + 1)
        if end:
            axes.set_xlim(right=max(end, axes.get_xlim()[0] + 1))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_formatter("{x:.4g}")
        style_axes(axes)
    return render(figure)


def style_axes(axes: Any) -> None:
    """Makes a chart transparent, with grey ticks and lines, so that it suits both light and dark pages."""
    axes.patch.set_alpha(0)
    axes.tick_params(colors=GREY, labelsize=7, length=2)
    axes.grid(True, "major", "y", color=GREY, alpha=0.22, lw=0.5)
    for side, spine in axes.spines.items():
        spine.set(visible=side == "bottom", color=GREY)
