"""The view of what each device held before and after one collective."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tpunb.arrays.layout import Layout
from tpunb.arrays.summaries import Block
from tpunb.model.hosts import SliceInfo
from tpunb.model.units import count_of
from tpunb.views.arrays.mesh import PAGE_WIDTH
from tpunb.views.view import INK, Table, View, code, host_colour, line, muted, picture

if TYPE_CHECKING:
    from tpunb.views.drawing.canvas import Canvas

_GROUPS_DRAWN, _MEMBERS_DRAWN = 4, 16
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

    def png(self) -> bytes:
        """Draws the blocks of the first few groups, before and after the collective, as a PNG."""
        from tpunb.views.drawing.canvas import GREY, Canvas

        canvas, groups = Canvas(), [group[:_MEMBERS_DRAWN] for group in self.groups[:_GROUPS_DRAWN]]
        members = len(groups[0])
        beside = members <= 4  # whether "After" fits to the right of "Before"; if not, it goes below
        pitch = min(150, (PAGE_WIDTH - 70) / (2 * members) if beside else (PAGE_WIDTH - 20) / members)
        grids = [{device: _grid(side[device]) for group in groups for device in group} for side in self._blocks]
        heights = [min(120 if pitch > 60 else 70, max(24, 15 * len(side[groups[0][0]]))) for side in grids]
        # Both sides share a colour scale, except for sums, which are much larger than their inputs.
        shared = self._op not in ("psum", "reduce_scatter")
        for number, (title, side) in enumerate(zip(("Before", "After"), grids)):
            row = (max(heights) if beside else heights[number]) + 46
            if beside:
                x, y = 2 + number * (members * pitch + 52), 22
            else:
                x, y = 2, 22 + number * (len(groups) * (heights[0] + 46) + 26)
            canvas.text(x, y - 12, title, 12, align="left", weight="bold")
            on_scale = grids if shared else [side]
            values = np.concatenate([grid.ravel() for by_device in on_scale for grid in by_device.values()])
            finite = values[np.isfinite(values)]
            span = (finite.min(), finite.max()) if finite.size else (0, 0)
            digits = max(len(f"{value:.4g}") for grid in side.values() for value in grid.flat)
            for position, group in enumerate(groups):
                top = y + position * row
                canvas.box(x, top, members * pitch + 6, row - 6, None, edge=GREY, layer=3)
                canvas.text(x + 6, top + 9, f"group: {self._group_name(group)}", 9.5, align="left")
                for place, device in enumerate(group):
                    box = x + 6 + place * pitch, top + 18, pitch - 6, heights[number]
                    is_exact = self._blocks[number][device].is_exact
                    self._draw_block(canvas, box, device, side[device], span, digits if is_exact else 0)
                if beside and not number:
                    canvas.text(x + members * pitch + 29, top + row / 2, "→", 20)
        return canvas.png()

    def _draw_block(
        self, canvas: Canvas, box: tuple[float, ...], device: int, grid: np.ndarray, span: tuple, digits: int
    ) -> None:
        """Draws one device's block as coloured cells, under a label.

        `span` has the values at the two ends of the colour scale. `digits` is the length of the longest number to write
        in a cell, or 0 to write no numbers.
        """
        from matplotlib import colormaps

        from tpunb.views.drawing.canvas import text_width
        from tpunb.views.drawing.heat import NOT_FINITE

        (x, y, width, height), host = box, self._hosts[device]
        canvas.box(x, y, width, 15, host_colour(host))
        labels = (f"{device} · host {host}", f"{device}·h{host}", str(device))
        label = next((text for text in labels if text_width(text, 9) < width), "")
        canvas.text(x + width / 2, y + 8, label, 9, INK)
        low, high = span
        shade = np.nan_to_num((grid - low) / (high - low)) if high > low else np.full(grid.shape, 0.5)
        canvas.image(x, y + 15, width, height, colormaps["viridis"](shade))
        w, h = width / grid.shape[1], height / grid.shape[0]
        texts = [f"{value:.4g}" for value in grid.flat]
        size = min(11, h * 0.8, (w - 5) / text_width("0" * max(1, digits), 1))
        for (row, column), text in zip(np.ndindex(grid.shape), texts):
            if not np.isfinite(grid[row, column]):
                canvas.box(x + column * w, y + 15 + row * h, w, h, NOT_FINITE)
            if digits and size >= 7:
                colour = INK if shade[row, column] > 0.55 else "white"
                canvas.text(x + (column + 0.5) * w, y + 15.5 + (row + 0.5) * h, text, size, colour)

    def body_html(self) -> Sequence[object]:
        notes = ["Each frame is a group. Values run from dark (least) to yellow (greatest)."]
        if len(self.groups) > _GROUPS_DRAWN:
            notes.append(f"The first {_GROUPS_DRAWN} groups are drawn.")
        if len(self.groups[0]) > _MEMBERS_DRAWN:
            notes.append(f"The first {_MEMBERS_DRAWN} devices of each are drawn.")
        return [*map(line, self._facts()), picture(self.png(), self.title()), line(muted(" ".join(notes)))]
