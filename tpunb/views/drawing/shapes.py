"""The shapes of which pictures are made. They are measured in pixels, with y running down."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

Point = tuple[float, float]
Rectangle = tuple[float, float, float, float]  # x and y of the top left corner, the width and the height


class Box(NamedTuple):
    place: Rectangle
    fill: str | None
    alpha: float
    edge: str | None
    weight: float  # the width of the edge
    radius: float


class Line(NamedTuple):
    points: Sequence[Point]
    colour: str
    weight: float
    dashes: tuple[float, ...]  # the lengths of dashes and gaps in turn; none for a solid line


class Text(NamedTuple):
    """One line of text, centred vertically on y. `align` says which part of it is at x."""

    at: Point
    text: str
    size: float
    colour: str
    align: str
    is_bold: bool
    is_upright: bool  # it reads from the bottom to the top


class Image(NamedTuple):
    place: Rectangle
    pixels: Any  # rows, columns, and red, green and blue as bytes


Shape = Box | Line | Text | Image


class Target(NamedTuple):
    """A place that answers the pointer. Pointing at it lights the other targets of its devices."""

    place: Rectangle
    devices: Sequence[int]
    label: str  # what to say of it; if it is empty, what is said of its one device
    is_host: bool
