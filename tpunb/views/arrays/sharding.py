"""The view of which device holds which part of an array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from tpunb.arrays import trees, windows
from tpunb.arrays.advice import Advice, advise
from tpunb.arrays.layout import Layout, LayoutKind, Shard, Spans, bounds, format_index
from tpunb.arrays.windows import Plane
from tpunb.model.hosts import SliceInfo, name_devices, name_hosts
from tpunb.model.units import format_bytes
from tpunb.views.arrays import explorer
from tpunb.views.arrays.explorer import NOTHING, DeviceTable, Explorer
from tpunb.views.arrays.wording import describe_terms
from tpunb.views.drawing.canvas import as_png
from tpunb.views.drawing.chips import ChipGrid
from tpunb.views.drawing.tiles import Tiles
from tpunb.views.live.page import Record
from tpunb.views.live.view import LiveView, text_box
from tpunb.views.view import Table, callout, code, element, line


def describe_advice(advice: Advice, name: str) -> str:
    saving = format_bytes(advice.saved_bytes)
    return f"{advice.path or name} {advice.problem}. Sharded {advice.suggestion}, it would save {saving} per device."


def chip_grid(info: SliceInfo) -> ChipGrid:
    """The panel of chips that goes beside the picture of an array."""
    return ChipGrid(info, 400 if len(info.devices) > 32 else 324 if (*info.type.topology, 1)[2] > 1 else 280)


class ShardingView(LiveView):
    """Which device holds which part of one array.

    Attributes:
        shards: A record per device, with `.device`, `.host`, `.index` and `.nbytes`. For a slice of an array, only
            the devices that hold some of it are listed, and everything else describes the array that was sliced.
        shape: The shape of the whole array.
        dtype: The name of the array's element type.
        advice: A list of suggestions for sharding the array so that it takes less memory per device.
        name: The expression or path that names the array.
        layout: The array's shape, type and sharding.
        axis: The mesh axis whose groups are coloured, or "" for none. You can set it before you show the view.
        device: The id of the device that is outlined, or "" for none. You can set that too.
    """

    info: SliceInfo

    def __init__(
        self, info: SliceInfo, name: str, layout: Layout, spans: Spans | None = None, is_new_array: bool = False
    ) -> None:
        self.info, self.name, self.layout = info, name, layout
        self._spans, self._is_new_array = spans, is_new_array
        self.shape, self.dtype = layout.shape, layout.dtype
        self.advice = [] if is_new_array else advise([trees.Row("", layout, 1)], len(info.devices))
        self.axis: str = NOTHING
        self.device: int | str = NOTHING
        self._hosts = {device.id: device.host for device in info.devices}

    @cached_property
    def shards(self) -> list[Shard]:
        """The part of the array that each device holds, in order of device id."""
        return self._all_shards if self._spans is None else self._holding(self._spans)

    def _holding(self, spans: Spans) -> list[Shard]:
        return [s for s in self._all_shards if windows.overlap(spans, bounds(s.index, self.shape)) is not None]

    @cached_property
    def _all_shards(self) -> list[Shard]:
        def size(index: tuple[slice, ...]) -> int:
            elements = math.prod(stop - start for start, stop in bounds(index, self.shape))
            return -(-elements * self.layout.bits // 8)  # rounded up to whole bytes

        indices = self.layout.indices()
        return [Shard(i, self._hosts[i], indices[i], size(indices[i])) for i in sorted(indices) if i in self._hosts]

    def title(self) -> str:
        return f"{self.name}: {self.layout.type_name}, {self.layout.spec_name}"

    def _lead(self) -> list[str]:
        """The answer, if the expression has an index."""
        if self._is_new_array:
            return [
                "That index made a new array, and this shows where the new one is. To see who holds a part of the "
                "original, use whole numbers and ranges without a step, such as [3, 10:20]."
            ]
        if self._spans is not None and not windows.size_of(self._spans):
            return ["That index selects nothing."]
        return [f"{self._whereabouts(self._spans)}."] if self._spans and self.shards else []

    def _whereabouts(self, spans: Spans) -> str:
        found = [shard.device for shard in self._holding(spans)]
        about = explorer.name_with_chips(self.info, found)
        as_terms = f", as {self.layout.partial_name}," if self.layout.unreduced else ""
        return f"{self.name}{windows.format_spans(spans, self.shape)} is{as_terms} on {about}"

    def _facts(self, arrow: str) -> list[str]:
        """Returns lines about the array's size, its copies, and how each dimension is split."""
        layout = self.layout
        if layout.problem:
            return [f"It is {layout.problem}."]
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
        if layout.unreduced:
            facts.append(describe_terms(layout))
        if layout.reduced:
            facts.append(
                f"It is marked as reduced along {', '.join(layout.reduced)}: its gradient will be partial sums."
            )
        if kind := layout.host_memory_kind:
            facts.append(f"It is in host memory ({kind}): each shard lies with its device's host, and takes no HBM.")
        if any(size % ways for size, ways in zip(layout.shape, layout.ways)):
            facts.append("It doesn't divide evenly, so the last shards are padded to that shape.")
        dimensions = [layout.describe_dimension(dim, arrow) for dim in range(len(layout.shape))]
        if mesh := layout.mesh:
            kinds = {"explicit": mesh.explicit, "manual": mesh.manual}
            marks = "".join(f" ({kind}: {', '.join(axes)})" for kind, axes in kinds.items() if axes)
            dimensions.append(f"mesh {mesh}{marks}")
        if dimensions:
            facts.append("; ".join(dimensions))
        return facts

    def _table(self) -> DeviceTable:
        holders: dict[str, list[Shard]] = {}
        for shard in sorted(self.shards, key=lambda shard: bounds(shard.index, self.shape)):
            holders.setdefault(format_index(shard.index), []).append(shard)
        devices = [[shard.device for shard in held] for held in holders.values()]
        rows = (
            (code(index), name_devices(ids), name_hosts(shard.host for shard in held), format_bytes(held[0].nbytes))
            for (index, held), ids in zip(holders.items(), devices)
        )
        return DeviceTable("Slices by device", Table(("Slice", "Devices", "Hosts", "Each"), rows, [3]), devices)

    def body_text(self) -> str:
        table = [self._table().table.text(32)] if self.shards else []
        advice = (describe_advice(each, self.name) for each in self.advice)
        return "\n".join([*self._lead(), *self._facts("->"), *advice, *table])

    def _find(self, index: str) -> tuple[list[int], str]:
        """The devices that hold an index, and a sentence that says so. Without an index, it is the chosen device."""
        if index.strip():
            spans = windows.parse_spans(index, self.shape)
            return [shard.device for shard in self._holding(spans)], self._whereabouts(spans)
        return ([self.device], self._describe().get(self.device, "")) if isinstance(self.device, int) else ([], "")

    def _describe(self) -> dict[int, str]:
        return explorer.describe_devices(self.info, self.layout.mesh, self.layout) if self._all_shards else {}

    def _first_explorer(self) -> Explorer:
        index = windows.format_spans(self._spans, self.shape) if self._spans and self.shards else ""
        return self._explorer(self.axis, windows.default_plane(self.layout), index, is_first=True)

    def _explorer(self, axis: str, plane: Plane, index: str, is_first: bool = False) -> Explorer:
        mesh = self.layout.mesh if self._all_shards else None
        groups, (chosen, caption) = explorer.groups_along(mesh, axis), self._find(index)
        marks = explorer.marks_of(self.info, (shard.device for shard in self._all_shards), groups)
        colours = {device: mark.colour for device, mark in marks.items()}
        # The page itself lights what the user looks for, but a saved picture needs its outlines drawn in.
        outlined = chosen if is_first or not index.strip() else ()
        panels = [Tiles(self.layout, plane, self._hosts, colours, outlined).draw(520 if len(self.shape) > 2 else 440)]
        controls = [explorer.axis_menu(mesh, axis), *explorer.plane_menus(self.layout, plane)]
        if self._all_shards:
            panels.append(chip_grid(self.info).draw("On the chips", marks, outlined, groups, bool(groups)))
        if self._all_shards and self.shape and all(self.shape):
            example = ", ".join(str(size // 2) for size in self.shape)
            controls.append(text_box("index", "Who holds", example, index))
        return Explorer(
            panels,
            self._describe,
            hint="Point at a shard, a chip or a host.",
            controls=controls,
            key=explorer.key_to_groups(axis, groups) or explorer.note_on_ids(self.info),
            groups=groups,
            chosen=chosen,
            caption="" if is_first and index else caption,  # the view begins with that sentence
            table=self._table() if self.shards else None,
        )

    def answer(self, question: str, arguments: Record) -> Record:
        if question != "draw":
            return super().answer(question, arguments)
        plane = explorer.chosen_plane(arguments, windows.default_plane(self.layout))
        return self._explorer(arguments.get("axis", NOTHING), plane, arguments.get("index", "")).record()

    def png(self) -> bytes:
        """Draws the array as tiles, next to the chips that hold them, as a PNG."""
        return as_png(self._first_explorer().panels)

    def body_html(self) -> Sequence[object]:
        parts: list[object] = [
            *(line(element("b", "", text)) for text in self._lead()),
            *map(line, self._facts("→")),
            *(callout(describe_advice(a, self.name)) for a in self.advice),
        ]
        if self.layout.device_count and not self.layout.deleted:
            parts.append(self._first_explorer())
        return parts
