"""Draws the chips of a slice where they physically are. A 3-D slice is drawn as its z layers, side by side."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tpunb.model.hosts import Device, SliceInfo, name_devices
from tpunb.model.units import count_of
from tpunb.views.drawing.canvas import DOTTED, Canvas, text_width
from tpunb.views.drawing.colours import ACCENT, GREY, TEXT, WHITE
from tpunb.views.drawing.shapes import Point, Rectangle
from tpunb.views.view import INK, host_colour

_LEFT, _TOP = 22, 36  # room for the title and the coordinates
_MAX_PITCH = 62
_LEAST_FONT = 8


class Mark(NamedTuple):
    """How a device is drawn. `flag` is the colour and the sign of a warning at its corner."""

    colour: str
    label: str
    flag: tuple[str, str] | None = None


class _Size(NamedTuple):
    width: float
    height: float


def marks_by_host(devices: Iterable[Device]) -> dict[int, Mark]:
    return {device.id: Mark(host_colour(device.host), str(device.id)) for device in devices}


class ChipGrid:
    """Lays out a panel of chips that is at most `width` pixels wide, and draws it.

    Attributes:
        pitch: The distance between the centres of neighbouring chips, in pixels.
        width: The width of the panel, in pixels.
    """

    def __init__(self, info: SliceInfo, width: float) -> None:
        self._info = info
        self._size = (*info.type.topology, 1)[:3]
        self._rings = (*(info.type.wraparound or (False,) * 2), False)[:3]
        nx, ny, nz = self._size
        slices = info.slice_count

        # Choose how many z layers go in a row, and then spread them evenly over the rows.
        most_per_row = min(nz, max(1, round(math.sqrt(nz * 3 * ny / nx)) if nz > 4 else 4))
        if width < 300:
            most_per_row = min(most_per_row, 2)
        self._layers_per_row = math.ceil(nz / math.ceil(nz / most_per_row))
        self._slices_per_row = 1 if nz > 1 else min(slices, 2 if width < 400 else 4)
        layer_rows = math.ceil(nz / self._layers_per_row)
        slice_rows = math.ceil(slices / self._slices_per_row)

        # `across` and `down` are the size of the panel in chips, including the gaps between layers.
        has_several_grids = nz * slices > 1
        across = self._layers_per_row * self._slices_per_row * (nx + 0.9) if has_several_grids else nx + 0.5
        down = layer_rows * slice_rows * (ny + 0.5)
        self.pitch = min(_MAX_PITCH if nz == 1 else 52, (width - _LEFT) / across, 620 / down)

        self._caption = 15 if nz > 1 else 0
        self._slice_heading = 17 if slices > 1 else 0
        self._layer = _Size((nx + 0.9) * self.pitch, (ny + 0.5) * self.pitch + self._caption)
        self._slice = _Size(
            self._layers_per_row * self._layer.width, layer_rows * self._layer.height + 8 + self._slice_heading
        )
        self.width = _LEFT + across * self.pitch
        self._side = self.pitch * (0.66 if self.pitch > 40 else 0.74)
        self._chips = {device.id: self._centre(device.slice, device.coords) for device in info.devices}

    def _slice_origin(self, number: int) -> Point:
        row, column = divmod(number, self._slices_per_row)
        return _LEFT + column * self._slice.width, _TOP + row * self._slice.height + self._slice_heading

    def _centre(self, slice_number: int, coords: Sequence[float]) -> Point:
        """Returns the centre of the chip at `coords`."""
        (left, top), (x, y, z) = self._slice_origin(slice_number), coords
        row, column = divmod(int(z), self._layers_per_row)
        return (
            left + column * self._layer.width + (x + 0.75) * self.pitch,
            top + row * self._layer.height + (y + 0.75) * self.pitch,
        )

    def _device_box(self, device: Device) -> Rectangle:
        """Devices on one chip are stacked in the chip's square."""
        x, y = self._chips[device.id]
        height = self._side / self._info.type.generation.devices_per_chip
        return x - self._side / 2, y - self._side / 2 + device.core * height, self._side, height

    def draw(
        self,
        title: str,
        marks: Mapping[int, Mark],
        highlight: Collection[int] = (),
        groups: Iterable[Sequence[int]] = (),
        plain_hosts: bool = False,
    ) -> Canvas:
        """Draws the panel.

        Args:
            marks: How to draw each device that matters. The others are grey.
            highlight: The devices to outline.
            groups: Lists of devices in order. The link between two that follow each other is emphasised.
            plain_hosts: Whether to draw the hosts in grey instead of in their colours.
        """
        canvas = Canvas(title)
        canvas.heading(_LEFT + self.pitch / 4, 9, title)
        self._draw_coordinates(canvas)
        for number in range(self._info.slice_count):
            self._draw_links(canvas, number)
            if self._info.slice_count > 1:
                self._draw_boundary(canvas, number)
        self._draw_hosts(canvas, tinted=not plain_hosts)
        self._draw_devices(canvas, marks, set(highlight))
        self._draw_groups(canvas, groups)
        return canvas

    def _draw_devices(self, canvas: Canvas, marks: Mapping[int, Mark], highlight: set[int]) -> None:
        longest = max((mark.label for mark in marks.values()), key=len, default="")
        _, _, width, height = self._device_box(self._info.devices[0])
        roomy, tight = ((width - margin) / max(0.6, text_width(longest, 1)) for margin in (8, 2))
        size = min(12, height * 0.75, max(roomy, min(tight, _LEAST_FONT)))
        radius, has_edge = (3 if height > 16 else 0), height > 6
        for device in self._info.devices:
            box = x, y, _, _ = self._device_box(device)
            canvas.target(box, [device.id])
            if (mark := marks.get(device.id)) is None:
                canvas.box(box, GREY, 0.2, radius=radius)
                continue
            canvas.box(box, mark.colour, 1, GREY if has_edge else None, 0.5, radius)
            if size >= _LEAST_FONT:
                canvas.text(x + width / 2, y + height / 2, mark.label, size, INK)
            if device.id in highlight:
                canvas.box(box, None, edge=ACCENT, weight=2.5 if width > 16 else 1.5, radius=radius, layer=4)
            if mark.flag and width > 20:
                canvas.box(box, None, edge=mark.flag[0], weight=2.5, radius=radius, layer=4)
                canvas.box((x + width - 8, y - 6, 14, 14), mark.flag[0], edge=WHITE, radius=7, layer=5)
                canvas.text(x + width - 1, y + 1, mark.flag[1], 11, WHITE, is_bold=True)
            elif mark.flag:
                canvas.box(box, mark.flag[0], edge=TEXT, layer=4)

    def _draw_coordinates(self, canvas: Canvas) -> None:
        """Writes x along the top of the first grid, and y along its left side."""
        nx, ny, _ = self._size
        every = math.ceil(20 / self.pitch)
        for x in range(0, nx, every):
            self._draw_coordinate(canvas, (self._centre(0, (x, 0, 0))[0], _TOP - 7), "x", x, "center")
        for y in range(0, ny, every):
            self._draw_coordinate(canvas, (_LEFT - 1, self._centre(0, (0, y, 0))[1]), "y", y, "right")

    def _draw_coordinate(self, canvas: Canvas, at: Point, axis: str, number: int, align: str) -> None:
        """The first along each axis names it."""
        canvas.text(*at, str(number) if number else f"{axis}=0", 10, align=align)

    def _draw_boundary(self, canvas: Canvas, number: int) -> None:
        """Draws a dotted frame around one slice of several, with the slice's number."""
        x, y = self._slice_origin(number)
        top = y - self._slice_heading
        bottom = top + self._slice.height - 6
        left, right = x + 1, x + self._slice.width - 0.4 * self.pitch
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        canvas.line([*corners, corners[0]], weight=1.4, dashes=DOTTED)
        canvas.text(x + 6, top + 10, f"slice {number}", 10, align="left", is_bold=True)

    def _draw_links(self, canvas: Canvas, number: int) -> None:
        """Draws the links of one slice, and the caption of each z layer. Links that wrap around are dotted."""
        nx, ny, nz = self._size
        weight = 1.4 if self.pitch > 30 else 0.7
        for z in range(nz):
            runs = [((0, y), (nx - 1, y), (1, 0), self._rings[0]) for y in range(ny)]
            runs += [((x, 0), (x, ny - 1), (0, 1), self._rings[1]) for x in range(nx)]
            for first, last, (dx, dy), ring in runs:
                ends = self._centre(number, (*first, z)), self._centre(number, (*last, z))
                canvas.line(ends, weight=weight)
                if ring:
                    for (x, y), reach in zip(ends, (-0.72 * self.pitch, 0.72 * self.pitch)):
                        canvas.line([(x, y), (x + dx * reach, y + dy * reach)], weight=weight, dashes=DOTTED)
            if nz > 1:
                x, y = self._centre(number, ((nx - 1) / 2, ny - 0.3, z))
                canvas.text(x, y + 6, f"z = {z}", 10)

    def _draw_hosts(self, canvas: Canvas, tinted: bool) -> None:
        """Draws a block behind the chips of each host, with a label if there is room."""
        by_host: dict[int, list[int]] = {}
        for device in self._info.devices:
            by_host.setdefault(device.host, []).append(device.id)
        margin = self.pitch * 0.47
        for host, ids in by_host.items():
            xs, ys = zip(*(self._chips[device] for device in ids))
            left, right, top, bottom = min(xs), max(xs), min(ys), max(ys)
            box = left - margin, top - margin, right - left + 2 * margin, bottom - top + 2 * margin
            colour = host_colour(host) if tinted else GREY
            radius = 5 if self.pitch > 24 else 0
            canvas.box(box, colour, 0.22 if tinted else 0.1, colour, 1 if tinted else 0.5, radius, layer=0.5)
            label = f"host {host} · {count_of(len(ids), 'device')}: {name_devices(ids).partition(' ')[2]}"
            canvas.target(box, ids, label, is_host=True)
            if self.pitch >= 36 and right > left:
                canvas.text((left + right) / 2, top + self.pitch / 2, f"host {host}", 9.5, is_bold=True)

    def _draw_groups(self, canvas: Canvas, groups: Iterable[Sequence[int]]) -> None:
        devices = {device.id: device for device in self._info.devices}
        for group in groups:
            for a, b in itertools.pairwise(devices[i] for i in group):
                if math.dist(a.coords, b.coords) == 1 and (a.coords[2], a.slice) == (b.coords[2], b.slice):
                    canvas.line(
                        (self._chips[a.id], self._chips[b.id]), TEXT, 3.5 if self.pitch > 30 else 1.6, layer=1.5
                    )
