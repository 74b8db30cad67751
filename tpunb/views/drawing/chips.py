"""Draws the chips of a slice where they physically are. A 3-D slice is drawn as its z layers, side by side."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from matplotlib import colormaps
from matplotlib.colors import to_hex

from tpunb.model.hosts import Device, SliceInfo
from tpunb.views.drawing.canvas import ACCENT, GREY, Canvas, Point, text_width
from tpunb.views.view import INK, host_colour

TITLE_HEIGHT = 22
_MAX_PITCH = 62


class _Size(NamedTuple):
    width: float
    height: float


def position_colour(position: int, size: int) -> str:
    """Returns a shade of blue for a position along a mesh axis. Later positions are darker."""
    return to_hex(colormaps["Blues"](0.08 + 0.52 * position / max(1, size - 1)))


class ChipGrid:
    """Lays out a panel of chips that is at most `width` pixels wide, and draws it.

    Attributes:
        pitch: The distance between the centres of neighbouring chips, in pixels.
        width: The width of the panel, in pixels.
        height: The height of the panel, in pixels.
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
        self.pitch = min(_MAX_PITCH if nz == 1 else 46, width / across, 620 / down)

        self._caption = 15 if has_several_grids else 0
        self._slice_heading = 15 if nz > 1 else 0
        self._layer = _Size((nx + 0.9) * self.pitch, (ny + 0.5) * self.pitch + self._caption)
        self._slice = _Size(
            self._layers_per_row * self._layer.width, layer_rows * self._layer.height + 8 + self._slice_heading
        )
        self.width = across * self.pitch
        self.height = TITLE_HEIGHT + slice_rows * self._slice.height
        if slices == 1:  # a single slice has no boundary and no heading
            self.height -= 8 + self._slice_heading
        self._side = self.pitch * (0.62 if self.pitch > 40 else 0.72)

    def _slice_origin(self, origin: Point, number: int) -> Point:
        row, column = divmod(number, self._slices_per_row)
        heading = self._slice_heading if self._info.slice_count > 1 else 0
        return origin[0] + column * self._slice.width, origin[1] + row * self._slice.height + heading

    def _chip(self, origin: Point, device: Device) -> Point:
        """Returns the centre of a device's chip. `origin` is the top left corner of the panel."""
        return self._centre(self._slice_origin(origin, device.slice), device.coords)

    def _draw_boundary(self, canvas: Canvas, origin: Point, number: int) -> None:
        """Draws a dotted frame around one slice of several, with the slice's number."""
        x, y = self._slice_origin(origin, number)
        top = y + TITLE_HEIGHT - self._slice_heading
        bottom = top + self._slice.height - 8
        left, right = x + 1, x + self._slice.width - 0.4 * self.pitch
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        canvas.line([*corners, corners[0]], weight=1.4, dashed=True)
        canvas.text(x + 6, top + 9, f"slice {number}", 10, align="left", weight="bold")

    def _centre(self, origin: Point, coords: Sequence[float]) -> Point:
        """Returns the centre of the chip at `coords`. `origin` is the top left corner of the chip's slice."""
        x, y, z = coords
        row, column = divmod(int(z), self._layers_per_row)
        return (
            origin[0] + column * self._layer.width + (x + 0.75) * self.pitch,
            origin[1] + TITLE_HEIGHT + self._caption + row * self._layer.height + (y + 0.75) * self.pitch,
        )

    def _device_box(self, origin: Point, device: Device) -> tuple[float, float, float, float]:
        """Returns a device's box as (x, y, width, height). Devices on one chip are stacked in the chip's square."""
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
        """Draws the panel, with its top left corner at `origin`.

        Args:
            marks: A (colour, label) pair for each device to show. Other devices are grey. By default, every device has
                its host's colour and its own id.
            highlight: The devices to outline.
            path: Devices in order. The link between two of them is highlighted if they are neighbours.
            plain_hosts: Whether to draw the hosts in grey instead of in their colours.
        """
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
            size = min(12, h * 0.75, (w - 2) / max(1, text_width(longest, 1)))
            if size >= 6.5:
                canvas.text(x + w / 2, y + h / 2, label, size, INK)
        self._draw_path(canvas, origin, path)

    def _draw_links(self, canvas: Canvas, origin: Point) -> None:
        """Draws the links of one slice, and the caption of each z layer. Links that wrap around are dotted."""
        nx, ny, nz = self._size
        weight = 1.6 if self.pitch > 30 else 0.8
        for z in range(nz):
            runs = [((0, y), (nx - 1, y), (1, 0), self._rings[0]) for y in range(ny)]
            runs += [((x, 0), (x, ny - 1), (0, 1), self._rings[1]) for x in range(nx)]
            for first, last, (dx, dy), ring in runs:
                ends = self._centre(origin, (*first, z)), self._centre(origin, (*last, z))
                canvas.line(ends, weight=weight)
                if ring:
                    for (x, y), reach in zip(ends, (-0.72 * self.pitch, 0.72 * self.pitch)):
                        canvas.line([(x, y), (x + dx * reach, y + dy * reach)], weight=weight, dashed=True)
            if nz > 1:
                x, y = self._centre(origin, ((nx - 1) / 2, -0.75, z))
                onward = f" ↔ {(z + 1) % nz}" if z + 1 < nz or self._rings[2] else ""
                canvas.text(x, y - 6, f"z = {z}{onward if nx * self.pitch > 66 else ''}", 10)

    def _draw_hosts(self, canvas: Canvas, origin: Point, tinted: bool) -> None:
        """Draws a block behind the chips of each host, with a label if there is room."""
        chips: dict[int, list[Point]] = {}
        for device in self._info.devices:
            chips.setdefault(device.host, []).append(self._chip(origin, device))
        margin = self.pitch * 0.47
        for host, centres in chips.items():
            xs, ys = zip(*centres)
            left, right, top, bottom = min(xs), max(xs), min(ys), max(ys)
            box = left - margin, top - margin, right - left + 2 * margin, bottom - top + 2 * margin
            colour = host_colour(host) if tinted else GREY
            canvas.box(*box, colour, 0.25 if tinted else 0.1, colour, 1 if tinted else 0.5, layer=0.5)
            if self.pitch >= 44:
                label = f"host {host}" if right > left else ""
                canvas.text((left + right) / 2, top + self.pitch / 2, label, 9.5, weight="bold")
            elif self.pitch >= 22 and tinted and right > left:
                canvas.text((left + right) / 2, top + self.pitch / 2, f"h{host}", 7, INK, bbox=_tag(host))

    def _draw_path(self, canvas: Canvas, origin: Point, path: Sequence[int]) -> None:
        """Highlights the link between each two devices in `path` that are neighbours in one z layer."""
        devices = {device.id: device for device in self._info.devices}
        for a, b in itertools.pairwise(devices[i] for i in path):
            if math.dist(a.coords, b.coords) == 1 and (a.coords[2], a.slice) == (b.coords[2], b.slice):
                ends = self._chip(origin, a), self._chip(origin, b)
                canvas.line(ends, ACCENT, 3.5 if self.pitch > 30 else 2, layer=1.5)


def _tag(host: int) -> dict[str, object]:
    """Returns Matplotlib's style for the background of a host's label."""
    return {"boxstyle": "round,pad=0.12", "facecolor": host_colour(host), "edgecolor": "none"}
