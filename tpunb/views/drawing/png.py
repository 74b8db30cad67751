"""Draws shapes as a transparent PNG, at twice their size so that they are sharp on dense screens."""

from __future__ import annotations

import functools
import importlib.util
import io
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import PIL.Image
from PIL import ImageDraw, ImageFont

from tpunb.views.drawing.colours import ON_ANY_PAGE, PAPER, SOFT_TEXT, TEXT, rgb
from tpunb.views.drawing.shapes import Box, Image, Line, Point, Shape, Text

SCALE = 2
_ANCHORS = {"left": "lm", "center": "mm", "right": "rm"}
_CLEAR = (*rgb(ON_ANY_PAGE), 0)  # of the ink's colour, so that the soft edges of text have no fringe


@functools.cache
def font(pixels: int, is_bold: bool) -> ImageFont.FreeTypeFont:
    """Matplotlib's own font. Importing Matplotlib to find it would take longer than drawing any view does."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin
    path = Path(spec.origin).parent / f"mpl-data/fonts/ttf/DejaVuSans{'-Bold' if is_bold else ''}.ttf"
    return ImageFont.truetype(str(path), pixels, layout_engine=ImageFont.Layout.BASIC)


def encode(image: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()


def rasterise(shapes: Iterable[Shape], width: int, height: int, margin: int) -> PIL.Image.Image:
    painter = _Painter(width, height, margin)
    for shape in shapes:
        painter.paint(shape)
    return painter.image


def side_by_side(images: Sequence[PIL.Image.Image], per_row: int) -> PIL.Image.Image:
    rows = [images[start : start + per_row] for start in range(0, len(images), per_row)]
    heights = [max(image.height for image in row) for row in rows]
    sheet = PIL.Image.new("RGBA", (max(sum(image.width for image in row) for row in rows), sum(heights)), _CLEAR)
    for row, top in zip(rows, itertools.accumulate([0, *heights])):
        for image, left in zip(row, itertools.accumulate([0, *(image.width for image in row)])):
            sheet.paste(image, (left, top))
    return sheet


class _Painter:
    def __init__(self, width: int, height: int, margin: int) -> None:
        self.image = PIL.Image.new("RGBA", (SCALE * (width + 2 * margin), SCALE * (height + 2 * margin)), _CLEAR)
        self._draw, self._margin = ImageDraw.Draw(self.image), margin

    def _pixel(self, x: float, y: float) -> tuple[int, int]:
        return round(SCALE * (x + self._margin)), round(SCALE * (y + self._margin))

    def paint(self, shape: Shape) -> None:
        match shape:
            case Box((x, y, w, h), fill, alpha, edge, weight, radius):
                if edge == PAPER:  # the page shows there
                    gap, edge = min(_thickness(weight) / SCALE, w / 2, h / 2), None
                    x, y, w, h = x + gap, y + gap, w - 2 * gap, h - 2 * gap
                corners = self._pixel(x, y), self._pixel(x + w, y + h)
                if fill and alpha < 1:
                    self._tint(corners, SCALE * radius, (*_ink(fill)[:3], round(255 * alpha)))
                inside, outline = _ink(fill) if fill and alpha >= 1 else None, _ink(edge) if edge else None
                if inside or outline:
                    self._draw.rounded_rectangle(corners, SCALE * radius, inside, outline, _thickness(weight))
            case Line(points, colour, weight, dashes):
                for stroke in _dashed(points, dashes) if dashes else [points]:
                    self._draw.line([self._pixel(*point) for point in stroke], _ink(colour), _thickness(weight))
            case Image((x, y, w, h), pixels):
                (left, top), (right, bottom) = self._pixel(x, y), self._pixel(x + w, y + h)
                size = max(1, right - left), max(1, bottom - top)
                self.image.paste(PIL.Image.fromarray(pixels).resize(size, PIL.Image.Resampling.NEAREST), (left, top))
            case Text():
                self._write(shape)

    def _tint(self, corners: tuple[tuple[int, int], tuple[int, int]], radius: float, colour: tuple[int, ...]) -> None:
        """Lays a see-through box over what is there. Drawing it would replace that."""
        (left, top), (right, bottom) = corners
        box = PIL.Image.new("RGBA", (right - left + 1, bottom - top + 1))
        ImageDraw.Draw(box).rounded_rectangle((0, 0, right - left, bottom - top), radius, colour)
        self.image.alpha_composite(box, (max(0, left), max(0, top)), (max(0, -left), max(0, -top)))

    def _write(self, text: Text) -> None:
        face, (x, y) = font(max(1, round(SCALE * text.size)), text.is_bold), self._pixel(*text.at)
        if not text.is_upright:
            return self._draw.text((x, y), text.text, _ink(text.colour), face, _ANCHORS[text.align])
        mask = PIL.Image.new("L", (math.ceil(face.getlength(text.text)) + 2, round(1.4 * face.size)))
        ImageDraw.Draw(mask).text((mask.width / 2, mask.height / 2), text.text, 255, face, "mm")
        self.image.paste(_ink(text.colour), (x - mask.height // 2, y - mask.width // 2), mask.rotate(90, expand=True))


def _ink(colour: str) -> tuple[int, ...]:
    return *rgb(ON_ANY_PAGE if colour in (TEXT, SOFT_TEXT) else colour), 255


def _thickness(weight: float) -> int:
    return max(1, round(SCALE * weight))


def _dashed(points: Sequence[Point], dashes: tuple[float, ...]) -> Iterator[tuple[Point, Point]]:
    """The strokes of a dashed line."""
    lengths = itertools.cycle(dashes)
    left, is_drawn = next(lengths), True
    for start, end in itertools.pairwise(points):
        while (distance := math.dist(start, end)) > 0:
            share = min(1, left / distance)
            reached = end if share == 1 else (_between(start[0], end[0], share), _between(start[1], end[1], share))
            if is_drawn:
                yield start, reached
            start, left = reached, left - distance
            if left <= 0:
                left, is_drawn = next(lengths), not is_drawn


def _between(start: float, end: float, share: float) -> float:
    return start + share * (end - start)
