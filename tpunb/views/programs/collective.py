"""The view of what each device held before and after one collective."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tpunb.arrays.layout import Layout
from tpunb.arrays.summaries import MINUS_INF, NAN, PLUS_INF, Block
from tpunb.model.hosts import SliceInfo
from tpunb.model.units import count_of
from tpunb.views.drawing.canvas import PAGE_WIDTH, Canvas, as_png, pictures, text_width
from tpunb.views.drawing.colours import GREY, NOT_FINITE, SEQUENTIAL, WHITE, is_light, rgb, shade
from tpunb.views.drawing.shapes import Rectangle
from tpunb.views.view import INK, Table, View, code, host_colour, line, muted

_GROUPS_DRAWN, _MEMBERS_DRAWN, _MOST_ROWS = 4, 16, 16
_NUMBER_SIZE = 10
_GROUP_WIDTH = PAGE_WIDTH - 12  # a group whose numbers need more takes two lines
_MEANINGS = {
    "psum": "Each device gets the sum of its group's blocks.",
    "pmean": "Each device gets the mean of its group's blocks.",
    "pmax": "Each device gets the elementwise maximum of its group's blocks.",
    "pmin": "Each device gets the elementwise minimum of its group's blocks.",
    "all_gather": "Each device gets all of its group's blocks, joined.",
    "reduce_scatter": "A group's blocks are summed, and each device gets one part of the sum.",
    "all_to_all": "Each device splits its block, and sends one part to each member of its group.",
    "ppermute": "Each device sends its block along its group, which wraps round.",
}


def _grid(block: Block) -> np.ndarray:
    """Returns a block's values as a 2-D array of floats. An empty block gives a single NaN."""
    values = np.abs(block.values) if block.values.dtype.kind == "c" else block.values
    if not values.size:
        return np.full((1, 1), np.nan)
    columns = values.shape[-1] if values.ndim else 1
    return values.astype(float).reshape(-1, columns)


def _brief(block: Block) -> str:
    """Describes a block on one line: a small block by its values, and a large block by its shape and mean."""
    if block.is_exact and block.values.size <= 16:
        return " ".join(np.array2string(_grid(block).squeeze(), formatter={"all": lambda v: f"{v:.4g}"}).split())
    return f"{list(block.shape)}, mean about {_grid(block).mean():.4g}"


class CollectiveView(View):
    """What each device held before and after one collective.

    Attributes:
        groups: The groups of devices that communicate with each other, as lists of device ids.
        before: A dict from device id to the block that the device held before the collective. A block of more than 256
            values is reduced to a coarse grid of means.
        after: A dict like `before`, with the blocks that the devices held after the collective.
    """

    info: SliceInfo

    def __init__(
        self, info: SliceInfo, op: str, name: str, axes: tuple[str, ...], layouts: tuple[Layout, Layout],
        before: dict[int, Block], after: dict[int, Block],
    ) -> None:  # fmt: skip
        assert layouts[0].mesh
        self.info, self._op, self._name, self._axes, self._layouts = info, op, name, axes, layouts
        self._mesh, self._blocks = layouts[0].mesh, (before, after)
        self.groups = self._mesh.groups(axes)
        self.before = {device: block.values for device, block in before.items()}
        self.after = {device: block.values for device, block in after.items()}
        self._hosts = {device.id: device.host for device in info.devices}

    def title(self) -> str:
        return f"{self._op} of {self._name} over {' × '.join(self._axes)}"

    def _facts(self) -> list[str]:
        before, after = (f"{a.type_name}, {a.spec_name}, in blocks of {list(a.shard_shape)}" for a in self._layouts)
        groups = f"{count_of(len(self.groups), 'group')} of {count_of(len(self.groups[0]), 'device')}"
        return [f"{groups}. {_MEANINGS[self._op]}", f"Before: {before}. After: {after}."]

    def body_text(self) -> str:
        rows = (
            (number, device, self._hosts[device], *(code(_brief(side[device])) for side in self._blocks))
            for number, group in enumerate(self.groups)
            for device in group
        )
        table = Table(("Group", "Device", "Host", "Before", "After"), rows, numeric=range(3))
        return "\n".join([*self._facts(), table.text(32)])

    def _group_name(self, group: list[int]) -> str:
        """Names a group by its position along the mesh axes that the collective doesn't use."""
        at = self._mesh.positions()[group[0]]
        return ", ".join(f"{axis}={place}" for axis, place in at.items() if axis not in self._axes) or "all devices"

    def _panels(self) -> list[Canvas]:
        groups = [group[:_MEMBERS_DRAWN] for group in self.groups[:_GROUPS_DRAWN]]
        sides = [{device: _grid(side[device]) for group in groups for device in group} for side in self._blocks]
        members, rows = len(groups[0]), max(len(grid) for side in sides for grid in side.values())
        # Numbers are written on both sides or on neither, as one side alone can't show what has happened.
        pitches = [_pitch_for_numbers(side) for side in sides]
        is_exact = all(block.is_exact for side in self._blocks for block in side.values())
        has_numbers = is_exact and rows <= _MOST_ROWS and max(pitches) <= _GROUP_WIDTH / math.ceil(members / 2)
        height = max(24, 15 * rows if has_numbers else min(70, 15 * rows))
        # Both sides share a colour scale, except for sums, which are much larger than their inputs.
        is_shared = self._op not in ("psum", "reduce_scatter")
        panels = []
        for title, side, pitch in zip(("Before", "After"), sides, pitches):
            pitch = max(min(82, _GROUP_WIDTH / members), pitch if has_numbers else 0)
            per_line = members if pitch <= _GROUP_WIDTH / members else math.ceil(members / 2)
            frame_height = 20 + math.ceil(members / per_line) * (height + 21)
            span = _span_of(sides if is_shared else [side])
            canvas = Canvas(f"What each device holds {title.lower()} the collective")
            canvas.heading(0, 9, title)
            for position, group in enumerate(groups):
                top = 22 + position * (frame_height + 7)
                canvas.box((1, top, per_line * pitch + 6, frame_height), None, edge=GREY, radius=4, layer=3)
                canvas.text(7, top + 10, f"group: {self._group_name(group)}", 10, align="left")
                for place, device in enumerate(group):
                    line_number, column = divmod(place, per_line)
                    box = 7 + column * pitch, top + 20 + line_number * (height + 21), pitch - 6, height
                    self._draw_block(canvas, box, device, side[device], span, has_numbers)
            panels.append(canvas)
        return panels

    def png(self) -> bytes:
        """Draws the blocks of the first few groups, before and after the collective, as a PNG."""
        return as_png(self._panels())

    def _draw_block(
        self, canvas: Canvas, box: Rectangle, device: int, grid: np.ndarray, span: tuple, has_numbers: bool
    ) -> None:
        """Draws one device's block as coloured cells, under a label. `span` has the ends of the colour scale."""
        (x, y, width, height), host = box, self._hosts[device]
        canvas.box((x, y, width, 15), host_colour(host))
        labels = (f"{device} · host {host}", f"{device}·h{host}", str(device))
        label = next((text for text in labels if text_width(text, 9.5) < width), "")
        canvas.text(x + width / 2, y + 8, label, 9.5, INK)
        low, high = span
        pixels = shade(SEQUENTIAL, (grid - low) / (high - low) if high > low else np.full(grid.shape, 0.3))
        for kind, is_of_kind in ((NAN, np.isnan(grid)), (PLUS_INF, grid == np.inf), (MINUS_INF, grid == -np.inf)):
            pixels[is_of_kind] = rgb(NOT_FINITE[kind][0])
        canvas.image((x, y + 15, width, height), pixels)
        w, h = width / grid.shape[1], height / grid.shape[0]
        for (row, column), value in np.ndenumerate(grid) if has_numbers else ():
            colour = INK if is_light(pixels[row, column]) else WHITE
            canvas.text(x + (column + 0.5) * w, y + 15 + (row + 0.5) * h, f"{value:.4g}", _NUMBER_SIZE, colour)

    def body_html(self) -> Sequence[object]:
        notes = ["Each frame is a group. Values run from light (least) to dark (greatest)."]
        if len(self.groups) > _GROUPS_DRAWN:
            notes.append(f"The first {_GROUPS_DRAWN} groups are drawn.")
        if len(self.groups[0]) > _MEMBERS_DRAWN:
            notes.append(f"The first {_MEMBERS_DRAWN} devices of each are drawn.")
        return [*map(line, self._facts()), pictures(self._panels()), line(muted(" ".join(notes)))]


def _span_of(sides: list[dict[int, np.ndarray]]) -> tuple[float, float]:
    values = np.concatenate([grid.ravel() for side in sides for grid in side.values()])
    finite = values[np.isfinite(values)]
    return (finite.min(), finite.max()) if finite.size else (0, 0)


def _pitch_for_numbers(grids: dict[int, np.ndarray]) -> float:
    """How wide a block must be, with the gap after it, for its numbers to fit."""
    longest = max((f"{value:.4g}" for grid in grids.values() for value in grid.flat), key=len)
    return 6 + max(grid.shape[1] for grid in grids.values()) * (text_width(longest, _NUMBER_SIZE) + 6)
