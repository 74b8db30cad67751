"""Writes shapes as SVG, for live pictures. Their text and their background follow the page's theme."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable

import PIL.Image

from tpunb.views.drawing.colours import PAPER, SOFT_TEXT, TEXT
from tpunb.views.drawing.png import encode
from tpunb.views.drawing.shapes import Box, Image, Line, Rectangle, Shape, Text

_THEMED = {TEXT: "var(--text)", SOFT_TEXT: "var(--soft-text)", PAPER: "var(--paper)", None: "none"}
_ANCHORS = {"left": "start", "center": "middle", "right": "end"}


def write(shapes: Iterable[Shape], width: int, height: int) -> str:
    return f'<svg viewBox="0 0 {width} {height}" aria-hidden="true">{"".join(map(_element, shapes))}</svg>'


def _colour(colour: str | None) -> str:
    return _THEMED.get(colour) or str(colour)


def _place(place: Rectangle) -> str:
    return 'x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}"'.format(*place)


def _element(shape: Shape) -> str:
    match shape:
        case Box(place, fill, alpha, edge, weight, radius):
            more = f' fill-opacity="{alpha}"' * (alpha < 1) + f' rx="{radius:.1f}"' * (radius > 0)
            stroke = f' stroke="{_colour(edge)}" stroke-width="{weight}"' if edge else ""
            return f'<rect {_place(place)} fill="{_colour(fill)}"{stroke}{more}/>'
        case Line(points, colour, weight, dashes):
            path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
            dashed = f' stroke-dasharray="{" ".join(map(str, dashes))}"' if dashes else ""
            return f'<polyline points="{path}" fill="none" stroke="{_colour(colour)}" stroke-width="{weight}"{dashed}/>'
        case Text((x, y), text, size, colour, align, is_bold, is_upright):
            more = ' font-weight="bold"' * is_bold + f' transform="rotate(-90 {x:.1f} {y:.1f})"' * is_upright
            style = f'font-size="{size:.1f}" fill="{_colour(colour)}" text-anchor="{_ANCHORS[align]}"{more}'
            return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{html.escape(text)}</text>'
        case Image(place, pixels):
            source = base64.b64encode(encode(PIL.Image.fromarray(pixels))).decode()
            return f'<image {_place(place)} preserveAspectRatio="none" href="data:image/png;base64,{source}"/>'
