"""What each device held before and after one collective."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tpunb.arrays.layout import Layout
from tpunb.model.hosts import SliceInfo
from tpunb.model.units import count_of
from tpunb.planning.records import Block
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
    values = np.abs(block.values) if block.values.dtype.kind == "c" else block.values
    return (
        values.astype(float).reshape(-1, values.shape[-1] if values.ndim else 1)
        if values.size
        else np.full((1, 1), np.nan)
    )


def _brief(block: Block) -> str:
    if block.is_exact and block.values.size <= 16:
        return " ".join(np.array2string(_grid(block).squeeze(), formatter={"all": lambda v: f"{v:.4g}"}).split())
    return f"{list(block.shape)}, mean about {_grid(block).mean():.4g}"


class CollectiveView(View):
    """`.before` and `.after` map devices to their blocks (coarse means, over 256 values). `.groups` has devices."""

    info: SliceInfo

    def __init__(
        self, info: SliceInfo, op: str, name: str, axes: tuple[str, ...], layouts: tuple[Layout, Layout],
        before: dict[int, Block], after: dict[int, Block],
    ) -> None:  # fmt: skip
        assert layouts[0].mesh
        self.info, self._op, self._name, self._axes, self._layouts = info, op, name, axes, layouts
        self._mesh, self._blocks = layouts[0].mesh, (before, after)
        self.groups = self._mesh.groups(axes)
        self.before, self.after = ({device: block.values for device, block in side.items()} for side in self._blocks)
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
        return "\n".join(
            [*self._facts(), Table(("Group", "Device", "Host", "Before", "After"), rows, range(3)).text(32)]
        )

    def _group_name(self, group: list[int]) -> str:
        at = self._mesh.positions()[group[0]]
        return ", ".join(f"{axis}={place}" for axis, place in at.items() if axis not in self._axes) or "all devices"

    def png(self) -> bytes:
        from tpunb.views.drawing.canvas import GREY, Canvas

        canvas, groups = Canvas(), [group[:_MEMBERS_DRAWN] for group in self.groups[:_GROUPS_DRAWN]]
        members = len(groups[0])
        beside = members <= 4
        pitch = min(150, (PAGE_WIDTH - 70) / (2 * members) if beside else (PAGE_WIDTH - 20) / members)
        grids = [{device: _grid(side[device]) for group in groups for device in group} for side in self._blocks]
        heights = [min(120 if pitch > 60 else 70, max(24, 15 * len(side[groups[0][0]]))) for side in grids]
        # Sums outgrow what they add up, and the others only move values.
        shared = self._op not in ("psum", "reduce_scatter")
        for number, (title, side) in enumerate(zip(("Before", "After"), grids)):
            row = (max(heights) if beside else heights[number]) + 46
            x = 2 + number * (members * pitch + 52) * beside
            y = 22 + number * (len(groups) * (heights[0] + 46) + 26) * (not beside)
            canvas.text(x, y - 12, title, 12, align="left", weight="bold")
            values = np.concatenate([grid.ravel() for s in (grids if shared else [side]) for grid in s.values()])
            finite = values[np.isfinite(values)]
            span = (finite.min(), finite.max()) if finite.size else (0, 0)
            digits = max(len(f"{value:.4g}") for grid in side.values() for value in grid.flat)
            for position, group in enumerate(groups):
                top = y + position * row
                canvas.box(x, top, members * pitch + 6, row - 6, None, edge=GREY, layer=3)
                canvas.text(x + 6, top + 9, f"group: {self._group_name(group)}", 9.5, align="left")
                for place, device in enumerate(group):
                    box = x + 6 + place * pitch, top + 18, pitch - 6, heights[number]
                    self._draw_block(
                        canvas, box, device, side[device], span, digits * self._blocks[number][device].is_exact
                    )
                if beside and not number:
                    canvas.text(x + members * pitch + 29, top + row / 2, "→", 20)
        return canvas.png()

    def _draw_block(
        self, canvas: Canvas, box: tuple[float, ...], device: int, grid: np.ndarray, span: tuple, digits: int
    ) -> None:
        """`digits` is the length of the longest number to write, or 0 for none."""
        from matplotlib import colormaps

        from tpunb.views.drawing.canvas import text_width
        from tpunb.views.drawing.heat import NOT_FINITE

        (x, y, width, height), host = box, self._hosts[device]
        canvas.box(x, y, width, 15, host_colour(host))
        labels = (f"{device} · host {host}", f"{device}·h{host}", str(device))
        canvas.text(x + width / 2, y + 8, next((t for t in labels if text_width(t, 9) < width), ""), 9, INK)
        shade = np.nan_to_num((grid - span[0]) / (span[1] - span[0])) if span[1] > span[0] else np.full(grid.shape, 0.5)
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
        notes += [f"The first {_GROUPS_DRAWN} groups are drawn."] * (len(self.groups) > _GROUPS_DRAWN)
        notes += [f"The first {_MEMBERS_DRAWN} devices of each are drawn."] * (len(self.groups[0]) > _MEMBERS_DRAWN)
        return [*map(line, self._facts()), picture(self.png(), self.title()), line(muted(" ".join(notes)))]
