"""The colours of pictures. Every picture is drawn on the page's own background."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tpunb.arrays.summaries import MINUS_INF, NAN, PLUS_INF

# A live picture replaces these three with the theme's own.
TEXT, SOFT_TEXT, PAPER = "#24292f", "#565e69", "#ffffff"
# A static picture can't know the theme. It has no paper, and writes in a grey that shows on white and on black.
ON_ANY_PAGE = "#757a82"
GREY, ACCENT = "#8b929b", "#e0542e"
WHITE = "#fefefe"  # in any theme

# Paler than the hosts' colours, which a picture never shows beside these.
GROUPS = ("#cdbdf2", "#f6e58d", "#a8e6e0", "#f7c0ad", "#d3e8a3", "#efc9ee", "#c3d5f7", "#ded3bd")
SEQUENTIAL = ("#f3f8fd", "#b5d4ee", "#5b9fd4", "#1f5fa8", "#0a2a5e")
DIVERGING = ("#123f7a", "#4f95cc", "#f6f6f4", "#e5825f", "#7d1020")
# For each kind of value that is not finite: a colour that neither scale has, and a sign.
NOT_FINITE = {NAN: ("#e600d2", "×"), PLUS_INF: ("#12a150", "+"), MINUS_INF: ("#5c5c5c", "−")}


@functools.cache
def rgb(colour: str) -> tuple[int, int, int]:
    red, green, blue = bytes.fromhex(colour[1:])
    return red, green, blue


def shade(scale: Sequence[str], fractions: np.ndarray | float) -> np.ndarray:
    """The colours at these places along a scale, from 0 to 1. A last dimension has red, green and blue."""
    stops = np.linspace(0, 1, len(scale))
    channels = [np.interp(np.nan_to_num(fractions), stops, channel) for channel in zip(*map(rgb, scale))]
    return np.stack(channels, -1).round().astype(np.uint8)


@functools.cache
def position_colour(position: int, size: int) -> str:
    """A shade of blue for a position along a mesh axis. Later positions are darker."""
    return "#" + shade(SEQUENTIAL, 0.08 + 0.45 * position / max(1, size - 1)).tobytes().hex()


def is_light(pixel: np.ndarray) -> bool:
    """Whether dark text is easier to read on this colour than white text is."""
    return bool(pixel @ (0.3, 0.59, 0.11) > 135)
