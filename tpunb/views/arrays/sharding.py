"""Views of which device holds which part of an array, or of every array in a pytree."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cached_property

from tpunb.arrays import trees
from tpunb.arrays.layout import Layout, LayoutKind, Shard, bounds, format_index
from tpunb.model.hosts import SliceInfo, name_hosts
from tpunb.model.units import count_of, format_bytes
from tpunb.views.arrays.mesh import NOTHING, PAGE_WIDTH, axis_options, describe_choice, device_options, group_along
from tpunb.views.controls import ExplorableView, Options
from tpunb.views.view import Table, callout, code, element, fold, host_colour, line, muted, picture

_ADVICE_SHOWN = 5


def _advice_lines(advice: list[trees.Advice], name: str) -> list[str]:
    """Returns a line for each of the first few pieces of advice, and one line that sums up the rest."""
    lines = [
        f"{item.path or name} {item.problem}. Sharded {item.suggestion}, it would save "
        f"{format_bytes(item.saved_bytes)} a device."
        for item in advice[:_ADVICE_SHOWN]
    ]
    if rest := advice[_ADVICE_SHOWN:]:
        lines.append(f"{len(rest)} more would save {format_bytes(sum(item.saved_bytes for item in rest))} a device.")
    return lines


class ShardingView(ExplorableView):
    """Which device holds which part of one array.

    Attributes:
        shards: A record per device, with `.device`, `.host`, `.index` and `.nbytes`.
        shape: The shape of the whole array.
        dtype: The name of the array's element type.
        advice: A list of suggestions for sharding the array so that it takes less memory per device.
        name: The expression or path that names the array.
        layout: The array's shape, type and sharding.
        axis: The mesh axis chosen in the dropdown, or "" for none.
        device: The id of the device chosen in the dropdown, or "" for none.
    """

    info: SliceInfo

    def __init__(self, info: SliceInfo, name: str, layout: Layout) -> None:
        self.info, self.name, self.layout = info, name, layout
        self.shape, self.dtype = layout.shape, layout.dtype
        self.advice = trees.advise([trees.Row("", layout, 1)], len(info.devices))
        self.axis: str = NOTHING
        self.device: int | str = NOTHING
        self._hosts = {device.id: device.host for device in info.devices}

    @cached_property
    def shards(self) -> list[Shard]:
        """The part of the array that each device holds, in order of device id."""

        def size(index: tuple[slice, ...]) -> int:
            elements = math.prod(stop - start for start, stop in bounds(index, self.shape))
            return -(-elements * self.layout.bits // 8)  # rounded up to whole bytes

        indices = self.layout.indices()
        return [Shard(i, self._hosts[i], indices[i], size(indices[i])) for i in sorted(indices) if i in self._hosts]

    def choices(self) -> dict[str, Options]:
        axes = axis_options(self.layout.mesh if self.shards else None)
        return {"axis": axes, "device": device_options(self.info, self.layout.device_ids)}

    def title(self) -> str:
        return f"{self.name}: {self.layout.type_name}, {self.layout.spec_name}"

    def _facts(self, arrow: str) -> list[str]:
        """Returns lines about the array's size, its copies, and how each dimension is split."""
        layout = self.layout
        if layout.deleted:
            return ["It has been deleted, probably by donation, and holds no memory."]
        if layout.kind == LayoutKind.CPU:
            return [f"{format_bytes(layout.nbytes)} in all, in the hosts' memory and not on the chips."]
        if layout.kind == LayoutKind.UNPLACED:
            return [f"{format_bytes(layout.nbytes)} in all. It is abstract, and has no sharding yet."]
        copies = "no copies" if layout.replicas == 1 else f"{layout.replicas} copies"
        if layout.replicated_over:
            copies = f"replicated over {', '.join(layout.replicated_over)} ({copies})"
        elif layout.kind == LayoutKind.PER_HOST:
            copies = "each process has an array of its own"
        devices = f"each of {layout.device_count:,} devices" if layout.device_count > 1 else "one device"
        sizes = (
            f"{format_bytes(layout.nbytes)} in all; {format_bytes(layout.shard_bytes)} on {devices}, "
            f"as {list(layout.shard_shape)}; {copies}."
        )
        if layout.abstract:
            sizes += " Abstract: nothing is allocated."
        facts = [sizes]
        if any(size % ways for size, ways in zip(layout.shape, layout.ways)):
            facts.append("It doesn't divide evenly, so the last shards are padded to that shape.")
        dimensions = [layout.describe_dimension(dim, arrow) for dim in range(len(layout.shape))]
        if mesh := layout.mesh:
            dimensions.append(f"mesh {mesh}" + (f" (explicit: {', '.join(mesh.explicit)})" if mesh.explicit else ""))
        if dimensions:
            facts.append("; ".join(dimensions))
        return facts

    def _table(self) -> Table:
        holders: dict[str, list[Shard]] = {}
        for shard in sorted(self.shards, key=lambda shard: bounds(shard.index, self.shape)):
            holders.setdefault(format_index(shard.index), []).append(shard)
        rows = (
            (
                code(index),
                name_hosts((s.device for s in held), "device"),
                name_hosts(s.host for s in held),
                format_bytes(held[0].nbytes),
            )
            for index, held in holders.items()
        )
        return Table(("Slice", "Devices", "Hosts", "Each"), rows, numeric=[3])

    def body_text(self) -> str:
        table = [self._table().text(32)] if self.shards else []
        return "\n".join([*self._facts("->"), *_advice_lines(self.advice, self.name), *table])

    def png(self) -> bytes:
        """Draws the array as tiles, next to the chips that hold them, as a PNG."""
        from tpunb.views.drawing.canvas import Canvas
        from tpunb.views.drawing.chips import ChipGrid
        from tpunb.views.drawing.tiles import draw_tiles

        canvas, chosen = Canvas(), group_along(self.layout.mesh, self.axis, self.device)
        grid = ChipGrid(self.info, 270 if len(self.info.devices) <= 32 else 360)
        draw_tiles(canvas, self.layout, self._hosts, chosen, PAGE_WIDTH - grid.width - 40)
        if self.shards:
            marks = {shard.device: (host_colour(shard.host), str(shard.device)) for shard in self.shards}
            grid.draw(canvas, (canvas.width + 24, 0), "On the chips", marks, chosen, chosen)
        return canvas.png()

    def body_html(self) -> Sequence[object]:
        parts: list[object] = [line(fact) for fact in self._facts("→")]
        if not self.layout.device_count or self.layout.deleted:
            return parts
        parts.append(picture(self.png(), self.title()))
        if chosen := group_along(self.layout.mesh, self.axis, self.device):
            held = [format_index(shard.index) for shard in self.shards if [shard.device] == chosen]
            parts.append(line(describe_choice(self.info, chosen), *(f", holding {index}" for index in held)))
        parts += map(callout, _advice_lines(self.advice, self.name))
        return [*parts, fold("Slices by device", self._table().html()) if self.shards else ""]


class TreeShardingView(ExplorableView):
    """How every array in a pytree is sharded, and how much memory the arrays take per device.

    Attributes:
        leaves: A dict from each array's path to its ShardingView.
        rows: The rows of the table, each with `.path`, `.layout` and `.count`. Repeated layers share one row.
        nbytes: The total size of the arrays, without their replicas.
        bytes_by_device: A dict from device id to the bytes that the pytree takes on that device.
        advice: A list of suggestions for sharding arrays, with the largest saving first.
        name: The expression that names the pytree.
        leaf: The path of the array chosen in the dropdown, or "" for none.
        axis: The mesh axis chosen in the dropdown, or "" for none.
        device: The id of the device chosen in the dropdown, or "" for none.
    """

    info: SliceInfo

    def __init__(self, info: SliceInfo, name: str, leaves: trees.Leaves) -> None:
        self.info, self.name, self._layouts = info, name, dict(leaves)
        self.rows = trees.fold(leaves)
        self.nbytes = sum(layout.nbytes for _, layout in leaves)
        self.bytes_by_device = trees.bytes_by_device(self.rows)
        self.advice = trees.advise(self.rows, len(info.devices))
        self.leaf: str = NOTHING
        self.axis: str = NOTHING
        self.device: int | str = NOTHING

    @cached_property
    def leaves(self) -> dict[str, ShardingView]:
        """The view of each array, by its path."""
        return {path: ShardingView(self.info, trees.short_path(path), a) for path, a in self._layouts.items()}

    def choices(self) -> dict[str, Options]:
        mesh = next((row.layout.mesh for row in self.rows if row.layout.mesh), None)
        return {
            "leaf": [("none", NOTHING), *((trees.short_path(path), path) for path in self._layouts)],
            "axis": axis_options(mesh),
            "device": device_options(self.info, self.bytes_by_device),
        }

    def title(self) -> str:
        return f"{self.name}: {count_of(len(self._layouts), 'array')}"

    def _totals(self) -> str:
        elements = sum(math.prod(layout.shape) for layout in self._layouts.values())
        total = f"{elements:,} elements, {format_bytes(self.nbytes)} in all"
        sizes = set(self.bytes_by_device.values())
        if not sizes:
            return f"{total}."
        up_to = "up to " if len(sizes) > 1 else ""
        return f"{total}; {up_to}{format_bytes(max(sizes))} a device."

    def _table(self, rows: list[trees.Row]) -> Table:
        cells = (
            (
                code(row.path),
                f"×{row.count}" if row.count > 1 else "",
                code(list(row.layout.shape)),
                row.layout.dtype,
                code("deleted" if row.layout.deleted else row.layout.spec_name),
                format_bytes(row.count * row.layout.nbytes),
                format_bytes(row.count * row.layout.shard_bytes) if row.layout.device_count else "unknown",
            )
            for row in rows
        )
        return Table(("Path", "", "Shape", "Type", "Spec", "In all", "A device"), cells, numeric=(1, 5, 6))

    def body_text(self) -> str:
        return "\n".join([self._totals(), self._table(self.rows).text(), *_advice_lines(self.advice, self.name)])

    def _sections(self) -> dict[str, list[trees.Row]]:
        """Groups the rows by the first part of their paths, if that makes a long table easier to read."""
        sections: dict[str, list[trees.Row]] = {}
        for row in self.rows:
            match = re.match(r"\[[^\]]*\]|[^.\[]*", row.path)
            top = match[0] if match and len(self.rows) > 12 else ""
            sections.setdefault(top, []).append(row)
        if len(sections) > 16 or len(sections) == 1:
            return {self.name: self.rows}
        return sections

    def body_html(self) -> Sequence[object]:
        parts: list[object] = [line(self._totals()), *map(callout, _advice_lines(self.advice, self.name))]
        for top, rows in self._sections().items():
            size = format_bytes(max(trees.bytes_by_device(rows).values(), default=None))
            arrays = count_of(sum(row.count for row in rows), "array")
            summary = element("span", "", code(top), muted(f" · {arrays}, {size} a device"))
            parts.append(fold(summary, self._table(rows).html(1000), is_open=len(self.rows) <= 40))
        if self.leaf or self.axis or self.device != NOTHING:
            path = self.leaf or max(self._layouts, key=lambda path: self._layouts[path].nbytes)
            leaf = self.leaves[path]
            leaf.axis, leaf.device = self.axis, self.device
            parts += [element("div", "margin-top:10px;font-weight:bold", leaf.title()), *leaf.body_html()]
        return parts
