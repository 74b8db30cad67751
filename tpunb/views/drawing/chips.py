"""Draws the chips of a slice where they physically are. A 3-D slice is its z layers, side by side."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from matplotlib import colormaps
from matplotlib.colors import to_hex

from tpunb.model.hosts import Device, SliceInfo
from tpunb.views.drawing.canvas import ACCENT, GREY, Canvas, Point, text_width
from tpunb.views.view import INK, host_colour

TITLE_HEIGHT = 22
_MAX_PITCH = 62


def position_colour(position: int, size: int) -> str:
    return to_hex(colormaps["Blues"](0.08 + 0.52 * position / max(1, size - 1)))


class ChipGrid:
    """The geometry of one panel, at most `width` wide."""

    def __init__(self, info: SliceInfo, width: float) -> None:
        self._info = info
        self._size = (*info.type.topology, 1)[:3]
        self._rings = (*(info.type.wraparound or (False,) * 2), False)[:3]
        nx, ny, nz = self._size
        self._per_row = min(nz, max(1, round(math.sqrt(nz * 3 * ny / nx)) if nz > 4 else 4))
        self._per_row = min(self._per_row, 2) if width < 300 else self._per_row
        self._per_row = math.ceil(nz / math.ceil(nz / self._per_row))
        slices = info.slice_count
        self._slices_per_row = 1 if nz > 1 else min(slices, 2 if width < 400 else 4)
        self._layer_rows = math.ceil(nz / self._per_row)
        rows = self._layer_rows * math.ceil(slices / self._slices_per_row)
        across = self._per_row * self._slices_per_row * (nx + 0.9) if nz * slices > 1 else nx + 0.5
        self.pitch = min(_MAX_PITCH if nz == 1 else 46, width / across, 620 / (rows * (ny + 0.5)))
        self._caption = 15 if nz * slices > 1 else 0
        self._layer = (nx + 0.9) * self.pitch, (ny + 0.5) * self.pitch + self._caption
        self._slice = self._per_row * self._layer[0], self._layer_rows * self._layer[1] + 8 + 15 * (nz > 1)
        self.width = across * self.pitch
        self.height = TITLE_HEIGHT + math.ceil(slices / self._slices_per_row) * self._slice[1]
        self.height -= (8 + 15 * (nz > 1)) * (slices == 1)
        self._side = self.pitch * (0.62 if self.pitch > 40 else 0.72)

    def _slice_origin(self, origin: Point, number: int) -> Point:
        row, column = divmod(number, self._slices_per_row)
        heading = 15 if self._info.slice_count > 1 and self._size[2] > 1 else 0
        return origin[0] + column * self._slice[0], origin[1] + row * self._slice[1] + heading

    def _chip(self, origin: Point, device: Device) -> Point:
        return self._centre(self._slice_origin(origin, device.slice), device.coords)

    def _draw_boundary(self, canvas: Canvas, origin: Point, number: int) -> None:
        x, y = self._slice_origin(origin, number)
        top, right = y + TITLE_HEIGHT - 15 * (self._size[2] > 1), x + self._slice[0] - 0.4 * self.pitch
        corners = [(x + 1, top), (right, top), (right, top + self._slice[1] - 8), (x + 1, top + self._slice[1] - 8)]
        canvas.line([*corners, corners[0]], weight=1.4, dashed=True)
        canvas.text(x + 6, top + 9, f"slice {number}", 10, align="left", weight="bold")

    def _centre(self, origin: Point, coords: Sequence[float]) -> Point:
        row, column = divmod(int(coords[2]), self._per_row)
        return (
            origin[0] + column * self._layer[0] + (coords[0] + 0.75) * self.pitch,
            origin[1] + TITLE_HEIGHT + self._caption + row * self._layer[1] + (coords[1] + 0.75) * self.pitch,
        )

    def _device_box(self, origin: Point, device: Device) -> tuple[float, float, float, float]:
        x, y = self._chip(origin, device)
        height = self._side / self._info.type.generation.devices_per_chip
        return x - self._side / 2, y - self._side / 2 + device.core * height, self._side, height

    def draw(
        self,
        canvas: Canvas,
        origin: Point,
        title: str,
        marks: Mapping[int, tuple[str, str]] | None = None,
        highlight: Collection[int] = (),
        path: Sequence[int] = (),
        plain_hosts: bool = False,
    ) -> None:
        """`marks` gives devices a colour and a label, in place of their host's colour and their id."""
        canvas.text(origin[0] + self.pitch / 4, origin[1] + 9, title, 12, align="left", weight="bold")
        for number in range(self._info.slice_count):
            self._draw_links(canvas, self._slice_origin(origin, number))
            if self._info.slice_count > 1:
                self._draw_boundary(canvas, origin, number)
        self._draw_hosts(canvas, origin, tinted=not plain_hosts)
        if marks is None:
            marks = {device.id: (host_colour(device.host), str(device.id)) for device in self._info.devices}
        longest = max((label for _, label in marks.values()), key=len, default="")
        for device in self._info.devices:
            x, y, w, h = self._device_box(origin, device)
            chosen = device.id in highlight
            if device.id not in marks:
                canvas.box(x, y, w, h, GREY, 0.2)
                continue
            colour, label = marks[device.id]
            canvas.box(x, y, w, h, colour, 1, GREY, 0.5)
            if chosen:
                canvas.box(x, y, w, h, None, edge=ACCENT, weight=2.5 if w > 16 else 1.5, layer=4)
            if (size := min(12, h * 0.75, (w - 2) / max(1, text_width(longest, 1)))) >= 6.5:
                canvas.text(x + w / 2, y + h / 2, label, size, INK)
        self._draw_path(canvas, origin, path)

    def _draw_links(self, canvas: Canvas, origin: Point) -> None:
        nx, ny, nz = self._size
        weight = 1.6 if self.pitch > 30 else 0.8
        for z in range(nz):
            runs = [((0, y), (nx - 1, y), (1, 0), self._rings[0]) for y in range(ny)]
            runs += [((x, 0), (x, ny - 1), (0, 1), self._rings[1]) for x in range(nx)]
            for first, last, (dx, dy), ring in runs:
                ends = self._centre(origin, (*first, z)), self._centre(origin, (*last, z))
                canvas.line(ends, weight=weight)
                for (x, y), reach in zip(ends, (-0.72 * self.pitch, 0.72 * self.pitch)) if ring else ():
                    canvas.line([(x, y), (x + dx * reach, y + dy * reach)], weight=weight, dashed=True)
            if nz > 1:
                x, y = self._centre(origin, ((nx - 1) / 2, -0.75, z))
                onward = f" ↔ {(z + 1) % nz}" if z + 1 < nz or self._rings[2] else ""
                canvas.text(x, y - 6, f"z = {z}{onward if nx * self.pitch > 66 else ''}", 10)

    def _draw_hosts(self, canvas: Canvas, origin: Point, tinted: bool) -> None:
        chips: dict[int, list[Point]] = {}
        for device in self._info.devices:
            chips.setdefault(device.host, []).append(self._chip(origin, device))
        margin = self.pitch * 0.47
        for host, centres in chips.items():
            (left, right), (top, bottom) = ((min(values), max(values)) for values in zip(*centres))
            box = left - margin, top - margin, right - left + 2 * margin, bottom - top + 2 * margin
            colour = host_colour(host) if tinted else GREY
            canvas.box(*box, colour, 0.25 if tinted else 0.1, colour, 1 if tinted else 0.5, layer=0.5)
            if self.pitch >= 44:
                label = f"host {host}" if right > left else ""
                canvas.text((left + right) / 2, top + self.pitch / 2, label, 9.5, weight="bold")
            elif self.pitch >= 22 and tinted and right > left:
                canvas.text((left + right) / 2, top + self.pitch / 2, f"h{host}", 7, INK, bbox=_tag(host))

    def _draw_path(self, canvas: Canvas, origin: Point, path: Sequence[int]) -> None:
        devices = {device.id: device for device in self._info.devices}
        for a, b in itertools.pairwise(devices[i] for i in path):
            if math.dist(a.coords, b.coords) == 1 and (a.coords[2], a.slice) == (b.coords[2], b.slice):
                ends = self._chip(origin, a), self._chip(origin, b)
                canvas.line(ends, ACCENT, 3.5 if self.pitch > 30 else 2, layer=1.5)


def _tag(host: int) -> dict[str, object]:
    return {"boxstyle": "round,pad=0.12", "facecolor": host_colour(host), "edgecolor": "none"}
