"""The texts, images and histograms that a run reports."""

from __future__ import annotations

import base64
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tpunb.arrays.statistics import Bins

_MOST_ITEMS, _MOST_BYTES = 256, 16 * 2**20  # of one name
_MOST_CHARACTERS, _MOST_BINS = 20_000, 1024
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


class Image(NamedTuple):
    png: bytes
    width: int
    height: int


class Histogram(NamedTuple):
    bins: Bins
    is_part: bool  # it counts only what one rank holds of an array


Medium = str | Image | Histogram


def read_medium(value: object) -> Medium | None:
    """What an item of a metric's column stands for. It is None for a number, and for anything that is damaged."""
    if isinstance(value, str):
        return value if len(value) <= _MOST_CHARACTERS else value[:_MOST_CHARACTERS] + "…"
    if isinstance(value, dict) and isinstance(value.get("image"), str):
        return _read_image(value["image"])
    if isinstance(value, dict) and isinstance(value.get("histogram"), dict):
        return _read_histogram(value["histogram"], value.get("is_part") is True)
    return None


def _read_image(text: str) -> Image | None:
    try:
        png = base64.b64decode(text, validate=True)
        width, height = struct.unpack_from(">II", png, len(_PNG_START))
    except (ValueError, struct.error):
        return None
    return Image(png, width, height) if png.startswith(_PNG_START) and width and height else None


def _read_histogram(fields: dict[str, Any], is_part: bool) -> Histogram | None:
    first, exponent, counts = (fields.get(name) for name in ("first", "exponent", "counts"))
    if not (isinstance(first, int) and abs(first) < 2**52 and isinstance(exponent, int) and -1000 <= exponent <= 1024):
        return None
    if not (isinstance(counts, list) and len(counts) <= _MOST_BINS):
        return None
    is_counts = all(type(count) is int and 0 <= count < 2**63 for count in counts)
    return Histogram(Bins(first, exponent, tuple(counts)), is_part) if is_counts else None


def whole_histogram(media: Iterable[Medium | None]) -> Bins | None:
    """Joins the ranks' parts. If each has counted a whole array, the first stands for all."""
    found = [medium for medium in media if isinstance(medium, Histogram)]
    if found and found[0].is_part:
        return Bins.join(histogram.bins for histogram in found)
    return found[0].bins if found else None


def _size(medium: Medium) -> int:
    if isinstance(medium, Histogram):
        return 32 * len(medium.bins.counts)
    return len(medium.png if isinstance(medium, Image) else medium)


class Item(NamedTuple):
    """One report, as all ranks have made it."""

    step: int
    by_rank: Mapping[int, Medium]
    serial: int


class _Place(NamedTuple):
    """Where a report belongs among the others. It is the same on all ranks."""

    lap: int  # grows when the steps begin again
    step: int
    repeat: int  # counts the reports within one step


class Media:
    """The reports under one name. When they grow too many, evenly spaced ones stay, and always the latest."""

    def __init__(self) -> None:
        self._items: dict[_Place, Item] = {}
        self._places: dict[int, _Place] = {}  # of each rank's latest report in this attempt
        self._newest: _Place | None = None
        self._first_lap = self._seen = self._bytes = 0
        self._stride = 1

    def items(self) -> list[Item]:
        """The oldest first. Later changes leave them as they are."""
        return [self._items[place] for place in sorted(self._items)]

    def add(self, rank: int, step: int, medium: Medium) -> None:
        place = self._places[rank] = self._next_place(rank, step)
        if place not in self._items and not self._begin_item(place):
            return
        item = self._items[place]
        if equal := [known for known in item.by_rank.values() if known == medium]:
            medium = equal[0]  # so that it takes memory once
        else:
            self._bytes += _size(medium)
        self._items[place] = item._replace(by_rank={**item.by_rank, rank: medium})
        while len(self._items) > _MOST_ITEMS or (self._bytes > _MOST_BYTES and len(self._items) > 2):
            self._stride *= 2
            self._drop([place for place in self._items if place != self._newest and self._is_spare(place)])

    def _next_place(self, rank: int, step: int) -> _Place:
        if (last := self._places.get(rank)) is None:
            return _Place(self._first_lap, step, 0)
        return _Place(last.lap + (step < last.step), step, last.repeat + 1 if step == last.step else 0)

    def _begin_item(self, place: _Place) -> bool:
        if self._newest is None or place > self._newest:
            if self._newest in self._items and self._is_spare(self._newest):
                self._drop([self._newest])
            self._newest = place
        elif self._stride > 1:  # a slower rank's share of a report that has been thinned out
            return False
        self._items[place] = Item(place.step, {}, self._seen)
        self._seen += 1
        return True

    def _is_spare(self, place: _Place) -> bool:
        return self._items[place].serial % self._stride != 0

    def _drop(self, places: Iterable[_Place]) -> None:
        for place in places:
            self._bytes -= sum(map(_size, set(self._items.pop(place).by_rank.values())))

    def begin_attempt(self) -> None:
        self._first_lap, self._places = self._newest.lap + 1 if self._newest else 0, {}

    def rewind(self, start: int, stop: float) -> None:
        """Drops the reports of earlier attempts for the steps that a retry runs again."""
        self._drop([place for place in self._items if place.lap < self._first_lap and start <= place.step < stop])
