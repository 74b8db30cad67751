"""A surface to draw on, measured in pixels, with y running down. Its pictures suit both light and dark pages."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

GREY = "#7d848d"  # about as far from white as from a dark theme's background
ACCENT = "#e0542e"
Point = tuple[float, float]
_POINTS_PER_PIXEL = 0.72


def render(figure: Figure) -> bytes:
    """Returns a figure as a PNG with a transparent background."""
    figure.patch.set_alpha(0)
    file = io.BytesIO()
    FigureCanvasAgg(figure).print_png(file, metadata={"Software": None})
    return file.getvalue()


def text_width(text: str, size: float) -> float:
    """Estimates the width in pixels of the longest line of `text`, at a font size of `size` pixels."""
    return max(map(len, text.split("\n"))) * size * 0.62


class Canvas:
    """Collects boxes, lines, text and images, and renders them as a PNG. It grows to fit what is drawn.

    A shape with a higher `layer` covers a shape with a lower one. By default, boxes cover lines. Images are at the
    bottom, and text is at the top.
    """

    def __init__(self) -> None:
        self._boxes: dict[float, list[tuple[list[Point], Any, Any, float]]] = {}
        self._lines: dict[float, list[tuple[Sequence[Point], Any, float, str]]] = {}
        self._texts: list[tuple[float, float, str, dict[str, Any]]] = []
        self._images: list[tuple[Any, tuple[float, float, float, float]]] = []
        self.width = self.height = 1.0

    def _include(self, x: float, y: float) -> None:
        """Grows the canvas so that it contains the point (x, y)."""
        self.width, self.height = max(self.width, x), max(self.height, y)

    def box(
        self, x: float, y: float, w: float, h: float, fill: str | None, alpha: float = 1,
        edge: str | None = None, weight: float = 1, layer: float = 2,
    ) -> None:  # fmt: skip
        """Draws a rectangle whose top left corner is (x, y). `weight` is the width of its edge."""
        corners = [(x, y), (x + w, y), (x + w, y + h), (x, y + h)]
        box = corners, to_rgba(fill or "none", alpha), to_rgba(edge or "none"), weight * _POINTS_PER_PIXEL
        self._boxes.setdefault(layer, []).append(box)
        self._include(x + w, y + h)

    def line(
        self, points: Sequence[Point], colour: str = GREY, weight: float = 1, dashed: bool = False, layer: float = 1
    ) -> None:
        self._lines.setdefault(layer, []).append((points, colour, weight * _POINTS_PER_PIXEL, ":" if dashed else "-"))
        for point in points:
            self._include(*point)

    def text(
        self, x: float, y: float, text: str, size: float = 11, colour: str = GREY, align: str = "center", **style: Any
    ) -> None:
        """Draws text that is centred vertically on y. `align` says which part of the text is at x."""
        style |= {"fontsize": size * _POINTS_PER_PIXEL, "color": colour, "ha": align}
        self._texts.append((x, y, text, style))
        reach = text_width(text, size) * {"left": 1, "center": 0.5, "right": 0}[align]
        if style.get("rotation"):
            self._include(x + size, y + reach)
        else:
            self._include(x + reach, y + size * 0.7)

    def image(self, x: float, y: float, w: float, h: float, pixels: Any) -> None:
        self._images.append((pixels, (x, x + w, y + h, y)))
        self._include(x + w, y + h)

    def png(self) -> bytes:
        width, height = round(self.width) + 4, round(self.height) + 4
        figure = Figure((width / 100, height / 100), dpi=200)
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        for pixels, extent in self._images:
            axes.imshow(pixels, extent=extent, origin="upper", aspect="auto", interpolation="nearest", zorder=0)
        for layer, boxes in self._boxes.items():
            corners, fills, edges, weights = zip(*boxes)
            axes.add_collection(
                PolyCollection(corners, facecolors=fills, edgecolors=edges, linewidths=weights, zorder=layer)
            )
        for layer, lines in self._lines.items():
            paths, colours, weights, styles = zip(*lines)
            axes.add_collection(
                LineCollection(paths, colors=colours, linewidths=weights, linestyles=list(styles), zorder=layer)
            )
        for x, y, text, style in self._texts:
            axes.text(x, y, text, va="center", family="DejaVu Sans", parse_math=False, usetex=False, zorder=9, **style)
        axes.set(xlim=(0, width), ylim=(height, 0))
        return render(figure)
