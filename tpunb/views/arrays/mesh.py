"""The view of a slice's chips, and of how a logical mesh lies on them."""

from __future__ import annotations

from collections.abc import Sequence

from tpunb.arrays.layout import MeshInfo
from tpunb.arrays.topology import Axis, describe_axes
from tpunb.model.hosts import SliceInfo
from tpunb.model.units import count_of
from tpunb.views.arrays import explorer
from tpunb.views.arrays.explorer import NOTHING, Explorer
from tpunb.views.drawing.canvas import PAGE_WIDTH, as_png
from tpunb.views.drawing.chips import ChipGrid, Mark
from tpunb.views.drawing.colours import position_colour
from tpunb.views.live.page import Record
from tpunb.views.live.view import LiveView
from tpunb.views.view import Table, code, line, text_table


def _neighbours(axis: Axis) -> str:
    """Says how far apart on the chips the neighbours along a mesh axis are."""
    if axis.crosses_slices:
        return "in different slices"
    if axis.size == 1:
        return ""
    return f"up to {axis.hops} links apart" if axis.hops > 1 else "adjacent"


class MeshView(LiveView):
    """The chips, hosts and links of a slice, and how a mesh lies on them.

    Attributes:
        devices: The slice's devices. Each has `.id`, `.host`, `.coords` (of its chip) and `.core`.
        axes: How each axis of the mesh lies on the chips. Each has `.name`, `.size`, `.hosts`, `.hops`,
            `.crosses_hosts` and `.crosses_slices`. The list is empty if there is no mesh.
        mesh: The mesh, or None if only the chips are shown.
        axis: The mesh axis whose groups are coloured, or "" for none. You can set it before you show the view.
        device: The id of the device that is outlined, or "" for none. You can set that too.
    """

    info: SliceInfo

    def __init__(self, info: SliceInfo, mesh: MeshInfo | None = None) -> None:
        self.info, self.mesh, self.devices = info, mesh, info.devices
        self.axes = describe_axes(info, mesh) if mesh else []
        self.axis: str = NOTHING
        self.device: int | str = NOTHING

    def title(self) -> str:
        return f"Mesh({self.mesh})" if self.mesh else f"Chips of {self.info.name}"

    def _hardware(self) -> str:
        """Describes the slice's chips, hosts and links in one sentence."""
        kind = self.info.type
        rings = [name for name, ring in zip("xyz", kind.wraparound or ()) if ring]
        wrap = f"wraps around in {', '.join(rings)}" if rings else "no wraparound"
        if kind.wraparound is None:
            wrap = "wraparound unknown"
        text = f"{count_of(kind.chips, 'chip')} in {kind.topology_name} on {count_of(kind.hosts, 'host')}"
        if kind.generation.devices_per_chip == 2:
            text += ", two devices a chip"
        if self.info.slice_count > 1:
            text = f"{self.info.slice_count} slices, joined by the data-centre network, each of {text}"
        return f"{text}; {wrap}."

    def _axes(self) -> Table:
        rows = (
            (
                code(axis.name),
                axis.size,
                f"spread over {axis.hosts} hosts" if axis.crosses_hosts else "on one host",
                _neighbours(axis),
            )
            for axis in self.axes
        )
        return Table(("Axis", "Size", "The devices along it are", "Neighbours along it are"), rows, numeric=[1])

    def _text_grids(self) -> list[str]:
        """Returns a grid of devices, as text, for each z layer of each slice."""
        layers: dict[tuple[int, int], dict[int, dict[int, str]]] = {}  # labels by (slice, z), then by y, then by x
        for device in self.devices:
            x, y, z = device.coords
            row = layers.setdefault((device.slice, z), {}).setdefault(y, {})
            row[x] = f"{row[x]}/{device.id}" if x in row else f"h{device.host}:{device.id}"
        grids = []
        for (number, z), rows in sorted(layers.items()):
            heading = "host:device by x (across) and y (down)"
            if self.info.slice_count > 1:
                heading += f", slice {number}"
            if self._has_z_layers():
                heading += f", z = {z}"
            cells = [[row[x] for x in sorted(row)] for _, row in sorted(rows.items())]
            grids.append(f"{heading}\n{text_table((), cells)}")
        return grids

    def _has_z_layers(self) -> bool:
        topology = self.info.type.topology
        return len(topology) > 2 and topology[2] > 1

    def body_text(self) -> str:
        blocks = [self._hardware()]
        if self.axes:
            blocks.append(self._axes().text())
        if len(self.devices) <= 64:
            blocks += self._text_grids()
        return "\n\n".join(blocks)

    def _key(self, groups_key: str) -> str:
        key = ["Blocks are hosts, and lines are links."]
        if any(self.info.type.wraparound or ()):
            key.append("Dotted links wrap around.")
        if self._has_z_layers():
            wraps = (self.info.type.wraparound or (False,))[-1]
            key.append(
                "Each chip also links to the same place in the next z layer"
                + ", and the last to the first" * wraps
                + "."
            )
        if any(axis.size > 1 for axis in self.axes):
            key.append("Bold links join neighbours along an axis.")
        return " ".join(filter(None, [*key, groups_key, explorer.note_on_ids(self.info)]))

    def _explorer(self, axis: str) -> Explorer:
        info, mesh = self.info, self.mesh
        long_axes = [each for each in self.axes if each.size > 1]
        # Make the panels as narrow as leaves the chips large enough to read.
        least_pitch = min(52, ChipGrid(info, PAGE_WIDTH).pitch * 0.6)
        grids = (ChipGrid(info, width) for width in (290, 340, 460, PAGE_WIDTH))
        grid = next(candidate for candidate in grids if candidate.pitch >= least_pitch)
        groups, chosen = explorer.groups_along(mesh, axis), [self.device] if isinstance(self.device, int) else []
        marks = explorer.marks_of(info, mesh.device_ids if mesh else (device.id for device in self.devices), groups)
        panels = [grid.draw(f"Groups along {axis}" if groups else "Devices", marks, chosen, groups, bool(groups))]
        positions = mesh.positions() if mesh else {}
        for each in long_axes:
            places = {device: at[each.name] for device, at in positions.items()}
            marks = {device: Mark(position_colour(at, each.size), str(at)) for device, at in places.items()}
            links = explorer.groups_along(mesh, each.name)
            panels.append(grid.draw(f"Position along {each.name}", marks, chosen, links, plain_hosts=True))
        return Explorer(
            panels,
            describe=lambda: explorer.describe_devices(info, mesh),
            hint="Point at a chip or a host.",
            controls=[explorer.axis_menu(mesh, axis)],
            key=self._key(explorer.key_to_groups(axis, groups)),
            groups=groups,
            chosen=chosen,
            caption=explorer.describe_devices(info, mesh).get(chosen[0], "") if chosen else "",
        )

    def answer(self, question: str, arguments: Record) -> Record:
        return self._explorer(arguments["axis"]).record() if question == "draw" else super().answer(question, arguments)

    def png(self) -> bytes:
        """Draws the devices, and each device's position along each mesh axis, as a PNG."""
        return as_png(self._explorer(self.axis).panels)

    def body_html(self) -> Sequence[object]:
        return [line(self._hardware()), self._explorer(self.axis), self._axes().html() if self.axes else ""]
