"""A surface to draw on. One drawing gives both the static picture and the live one."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import PIL.Image

from tpunb.views.drawing import png, svg
from tpunb.views.drawing.colours import GREY, SOFT_TEXT, TEXT
from tpunb.views.drawing.shapes import Box, Image, Line, Point, Rectangle, Shape, Target, Text
from tpunb.views.view import Markup, element, picture

PAGE_WIDTH = 700  # of a cell's output in a window of 900 px; no picture is wider
DOTTED = (1.5, 2.5)
_MARGIN = 6
_LINE_HEIGHT = 1.25


@functools.lru_cache(maxsize=2**14)
def _width_of_line(text: str, is_bold: bool) -> float:
    return png.font(100, is_bold).getlength(text) / 100


def text_width(text: str, size: float, is_bold: bool = False) -> float:
    """The width in pixels of the longest line of `text`, at a font size of `size` pixels."""
    return size * max(_width_of_line(line, is_bold) for line in text.split("\n"))


def shortened(text: str, width: float, size: float, is_bold: bool = False) -> str:
    """Leaves out the middle of a text that is wider than `width`. Names usually differ at one of their ends."""
    shown, kept = text, min(len(text) // 2, 100)
    while kept and text_width(shown, size, is_bold) > width:
        shown, kept = f"{text[:kept]}…{text[-kept:]}", kept - 1
    return shown


class Canvas:
    """Collects shapes, and grows to fit them. `description` says what it shows, to those who can't see it.

    A shape with a higher `layer` covers a shape with a lower one. By default, boxes cover lines. Images are at the
    bottom, and text is at the top.
    """

    def __init__(self, description: str) -> None:
        self.description = description
        self.width = self.height = 1.0
        self._layers: dict[float, list[Shape]] = {}
        self._targets: list[Target] = []

    def _add(self, shape: Shape, layer: float, right: float, bottom: float) -> None:
        self._layers.setdefault(layer, []).append(shape)
        self.width, self.height = max(self.width, right), max(self.height, bottom)

    def box(
        self, place: Rectangle, fill: str | None, alpha: float = 1,
        edge: str | None = None, weight: float = 1, radius: float = 0, layer: float = 2,
    ) -> None:  # fmt: skip
        self._add(Box(place, fill, alpha, edge, weight, radius), layer, place[0] + place[2], place[1] + place[3])

    def line(
        self, points: Sequence[Point], colour: str = GREY, weight: float = 1,
        dashes: tuple[float, ...] = (), layer: float = 1,
    ) -> None:  # fmt: skip
        self._add(Line(points, colour, weight, dashes), layer, *map(max, zip(*points)))

    def text(
        self, x: float, y: float, text: str, size: float = 11, colour: str = SOFT_TEXT,
        align: str = "center", is_bold: bool = False,
    ) -> None:  # fmt: skip
        """Draws text that is centred vertically on y. `align` says which part of the text is at x."""
        lines = text.split("\n")
        right = x + text_width(text, size, is_bold) * {"left": 1, "center": 0.5, "right": 0}[align]
        for number, line in enumerate(lines):
            middle = y + (number - (len(lines) - 1) / 2) * size * _LINE_HEIGHT
            self._add(Text((x, middle), line, size, colour, align, is_bold, False), 9, right, middle + 0.7 * size)

    def heading(self, x: float, y: float, text: str, align: str = "left") -> None:
        self.text(x, y, shortened(text, PAGE_WIDTH - x, 12, is_bold=True), 12, TEXT, align, is_bold=True)

    def upright_heading(self, x: float, y: float, text: str) -> None:
        """Draws a heading that reads upwards. It is centred on y, unless its end would then be cut off."""
        half = text_width(text, 12, is_bold=True) / 2
        self._add(Text((x, max(y, half)), text, 12, TEXT, "center", True, True), 9, x + 8, max(y, half) + half)

    def image(self, place: Rectangle, pixels: Any) -> None:
        self._add(Image(place, pixels), 0, place[0] + place[2], place[1] + place[3])

    def target(self, place: Rectangle, devices: Sequence[int] = (), label: str = "", is_host: bool = False) -> None:
        """Has a place answer the pointer. A later target covers an earlier one."""
        self._targets.append(Target(place, devices, label, is_host))

    def _drawing(self) -> tuple[list[Shape], int, int]:
        shapes = [shape for layer in sorted(self._layers) for shape in self._layers[layer]]
        return shapes, math.ceil(self.width) + 2, math.ceil(self.height) + 2

    def raster(self) -> PIL.Image.Image:
        return png.rasterise(*self._drawing(), _MARGIN)

    def record(self) -> dict[str, Any]:
        """The live picture, as `live/js/board.js` takes it."""
        shapes, width, height = self._drawing()
        targets = [([round(side, 2) for side in place], *rest) for place, *rest in self._targets]
        picture = {"svg": svg.write(shapes, width, height), "width": width, "height": height}
        return picture | {"description": self.description, "targets": targets}


def pictures(panels: Sequence[Canvas]) -> Markup:
    """The panels as static HTML. Each is a picture of its own, so that they stack in a narrow window."""
    return element("div", "margin:6px 0 0", *(picture(png.encode(p.raster()), p.description) for p in panels))


def as_png(panels: Sequence[Canvas], per_row: int = 3) -> bytes:
    return png.encode(png.side_by_side([panel.raster() for panel in panels], per_row))
