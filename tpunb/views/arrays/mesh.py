"""The view of a slice's chips, and of how a logical mesh lies on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tpunb.arrays.layout import MeshInfo
from tpunb.arrays.topology import Axis, describe_axes
from tpunb.model.hosts import SliceInfo, name_hosts
from tpunb.model.units import count_of
from tpunb.views.controls import ExplorableView, Options
from tpunb.views.view import Table, code, line, muted, picture, text_table

PAGE_WIDTH = 900
NOTHING = ""  # means that nothing is chosen, because a dropdown can't hold None


def device_options(info: SliceInfo, among: Iterable[int]) -> Options:
    """Returns the options of a dropdown that chooses one of the devices in `among`."""
    chosen = set(among)
    return [("none", NOTHING), *((f"{d.id} (host {d.host})", d.id) for d in info.devices if d.id in chosen)]


def axis_options(mesh: MeshInfo | None) -> Options:
    """Returns the options of a dropdown that chooses an axis of `mesh`."""
    return [("none", NOTHING), *((name, name) for name in (mesh.axis_names if mesh else ()))]


def group_along(mesh: MeshInfo | None, axis: str, device: int | str) -> list[int]:
    """Returns the devices to highlight for the chosen axis and device.

    With an axis, this is the group along that axis that contains `device`, or else the first group. Without an axis, it
    is only the chosen device, if there is one.
    """
    if mesh and axis in mesh.axis_names and (groups := mesh.groups((axis,))):
        return next((group for group in groups if device in group), groups[0])
    return [device] if isinstance(device, int) else []


def _neighbours(axis: Axis) -> str:
    """Says how far apart on the chips the neighbours along a mesh axis are."""
    if axis.crosses_slices:
        return "across slices"
    if axis.size == 1:
        return "none"
    return f"up to {axis.hops} links apart" if axis.hops > 1 else "adjacent"


class MeshView(ExplorableView):
    """The chips, hosts and links of a slice, and how a mesh lies on them.

    Attributes:
        devices: The slice's devices. Each has `.id`, `.host`, `.coords` (of its chip) and `.core`.
        axes: How each axis of the mesh lies on the chips. Each has `.name`, `.size`, `.hosts`, `.hops`,
            `.crosses_hosts` and `.crosses_slices`. The list is empty if there is no mesh.
        mesh: The mesh, or None if only the chips are shown.
        axis: The axis chosen in the dropdown, or "" for none.
        device: The id of the device chosen in the dropdown, or "" for none.
    """

    info: SliceInfo

    def __init__(self, info: SliceInfo, mesh: MeshInfo | None = None) -> None:
        self.info, self.mesh, self.devices = info, mesh, info.devices
        self.axes = describe_axes(info, mesh) if mesh else []
        self.axis: str = NOTHING
        self.device: int | str = NOTHING

    def choices(self) -> dict[str, Options]:
        return {"axis": axis_options(self.mesh), "device": device_options(self.info, (d.id for d in self.devices))}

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
                f"crosses hosts ({axis.hosts} in a group)" if axis.crosses_hosts else "stays within a host",
                _neighbours(axis),
            )
            for axis in self.axes
        )
        return Table(("Axis", "Size", "Hosts", "Neighbours"), rows, numeric=[1])

    def _text_grids(self) -> list[str]:
        """Returns a grid of devices, as text, for each z layer of each slice."""
        layers: dict[tuple[int, int], dict[int, dict[int, str]]] = {}  # labels by (slice, z), then by y, then by x
        for device in self.devices:
            x, y, z = device.coords
            row = layers.setdefault((device.slice, z), {}).setdefault(y, {})
            row[x] = f"{row[x]},{device.id}" if x in row else f"h{device.host}:{device.id}"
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

    def png(self) -> bytes:
        """Draws the devices, and each device's position along each mesh axis, as a PNG."""
        from tpunb.views.drawing.canvas import Canvas
        from tpunb.views.drawing.chips import ChipGrid, position_colour

        axes = [axis for axis in self.axes if axis.size > 1]
        panels = 1 + len(axes)
        # Put as many panels in a row as leave the chips large enough to read.
        grids = ((n, ChipGrid(self.info, PAGE_WIDTH / n - 10)) for n in range(min(4, panels), 0, -1))
        least_pitch = min(44, ChipGrid(self.info, PAGE_WIDTH).pitch * 0.48)
        per_row, grid = next((n, candidate) for n, candidate in grids if candidate.pitch >= least_pitch)
        origins = [(n % per_row * (grid.width + 10), n // per_row * (grid.height + 8)) for n in range(panels)]
        canvas = Canvas()
        grid.draw(canvas, origins[0], "Devices", highlight=group_along(self.mesh, self.axis, self.device))
        positions = self.mesh.positions() if self.mesh else {}
        for axis, origin in zip(axes, origins[1:]):
            marks = {i: (position_colour(at[axis.name], axis.size), str(at[axis.name])) for i, at in positions.items()}
            group = group_along(self.mesh, axis.name, self.device)
            grid.draw(canvas, origin, f"Position along {axis.name}", marks, group, group, plain_hosts=True)
        return canvas.png()

    def body_html(self) -> Sequence[object]:
        key = ["Tinted blocks are hosts, and lines are links."]
        if any(self.info.type.wraparound or ()):
            key.append("Dotted links wrap around.")
        if self._has_z_layers():
            key.append("Each chip also links to the same place in the next z layer.")
        if any(axis.size > 1 for axis in self.axes):
            key.append("Outlined: one group of devices that communicate along the axis.")
        chosen = group_along(self.mesh, self.axis, self.device)
        return [
            line(self._hardware()),
            picture(self.png(), self.title()),
            line(muted(" ".join(key))),
            line(describe_choice(self.info, chosen)) if chosen else "",
            self._axes().html() if self.axes else "",
        ]


def describe_choice(info: SliceInfo, chosen: list[int]) -> str:
    """Returns a caption that names the highlighted devices and their hosts."""
    devices = [device for device in info.devices if device.id in set(chosen)]
    where = f", chip {devices[0].coords}" if len(devices) == 1 else ""
    return f"Highlighted: {name_hosts(chosen, 'device')} on {name_hosts(d.host for d in devices)}{where}"
