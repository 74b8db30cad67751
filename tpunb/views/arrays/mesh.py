"""The chips, and a logical mesh laid over them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tpunb.arrays.layout import MeshInfo
from tpunb.model.hosts import SliceInfo, name_hosts
from tpunb.model.topology import Axis, describe_axes
from tpunb.model.units import count_of
from tpunb.views.controls import ExplorableView, Options
from tpunb.views.view import Table, code, line, muted, picture, text_table

PAGE_WIDTH = 900
NOTHING = ""  # a dropdown can't hold None


def device_options(info: SliceInfo, among: Iterable[int]) -> Options:
    chosen = set(among)
    return [("none", NOTHING), *((f"{d.id} (host {d.host})", d.id) for d in info.devices if d.id in chosen)]


def axis_options(mesh: MeshInfo | None) -> Options:
    return [("none", NOTHING), *((name, name) for name in (mesh.axis_names if mesh else ()))]


def group_along(mesh: MeshInfo | None, axis: str, device: int | str) -> list[int]:
    """The devices that a choice of axis and device picks out."""
    if mesh and axis in mesh.axis_names and (groups := mesh.groups((axis,))):
        return next((group for group in groups if device in group), groups[0])
    return [device] if isinstance(device, int) else []


def _neighbours(axis: Axis) -> str:
    if axis.crosses_slices:
        return "across slices"
    return "none" if axis.size == 1 else f"up to {axis.hops} links apart" if axis.hops > 1 else "adjacent"


class MeshView(ExplorableView):
    """`.devices` has each device's `.coords`, `.core` and `.host`; `.axes` says how each mesh axis lies."""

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
        kind = self.info.type
        rings = [name for name, ring in zip("xyz", kind.wraparound or ()) if ring]
        wrap = f"wraps around in {', '.join(rings)}" if rings else "no wraparound"
        two = ", two devices a chip" if kind.generation.devices_per_chip == 2 else ""
        each = f"{self.info.slice_count} slices, joined by the data-centre network, each of " * (
            self.info.slice_count > 1
        )
        return (
            f"{each}{count_of(kind.chips, 'chip')} in {kind.topology_name} on {count_of(kind.hosts, 'host')}{two}; "
            f"{'wraparound unknown' if kind.wraparound is None else wrap}."
        )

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

    def body_text(self) -> str:
        blocks = [self._hardware(), *([self._axes().text()] if self.axes else [])]
        if len(self.devices) <= 64:
            layers: dict[tuple[int, int], dict[int, dict[int, str]]] = {}
            for device in self.devices:
                x, y, z = device.coords
                row = layers.setdefault((device.slice, z), {}).setdefault(y, {})
                row[x] = f"{row[x]},{device.id}" if x in row else f"h{device.host}:{device.id}"
            for (number, z), rows in sorted(layers.items()):
                where = f", slice {number}" * (self.info.slice_count > 1) + f", z = {z}" * (
                    self.info.type.topology[2:] > (1,)
                )
                grid = text_table((), ([row[x] for x in sorted(row)] for _, row in sorted(rows.items())))
                blocks.append(f"host:device by x (across) and y (down){where}\n{grid}")
        return "\n\n".join(blocks)

    def png(self) -> bytes:
        from tpunb.views.drawing.canvas import Canvas
        from tpunb.views.drawing.chips import ChipGrid, position_colour

        axes = [axis for axis in self.axes if axis.size > 1]
        # Side by side if chips stay large enough to read, and otherwise in rows.
        grids = ((n, ChipGrid(self.info, PAGE_WIDTH / n - 10)) for n in range(min(4, 1 + len(axes)), 0, -1))
        roomy = min(44, ChipGrid(self.info, PAGE_WIDTH).pitch * 0.48)
        per_row, grid = next(pair for pair in grids if pair[1].pitch >= roomy)
        origins = [(n % per_row * (grid.width + 10), n // per_row * (grid.height + 8)) for n in range(1 + len(axes))]
        canvas = Canvas()
        grid.draw(canvas, origins[0], "Devices", highlight=group_along(self.mesh, self.axis, self.device))
        positions = self.mesh.positions() if self.mesh else {}
        for axis, origin in zip(axes, origins[1:]):
            marks = {i: (position_colour(at[axis.name], axis.size), str(at[axis.name])) for i, at in positions.items()}
            group = group_along(self.mesh, axis.name, self.device)
            grid.draw(canvas, origin, f"Position along {axis.name}", marks, group, group, plain_hosts=True)
        return canvas.png()

    def body_html(self) -> Sequence[object]:
        kind = self.info.type
        key = ["Tinted blocks are hosts, and lines are links."]
        key += ["Dotted links wrap around."] if any(kind.wraparound or ()) else []
        key += ["Each chip also links to the same place in the next z layer."] if kind.topology[2:] > (1,) else []
        key += (
            ["Outlined: one group of devices that communicate along the axis."]
            if any(a.size > 1 for a in self.axes)
            else []
        )
        chosen = group_along(self.mesh, self.axis, self.device)
        return [
            line(self._hardware()),
            picture(self.png(), self.title()),
            line(muted(" ".join(key))),
            line(describe_choice(self.info, chosen)) if chosen else "",
            self._axes().html() if self.axes else "",
        ]


def describe_choice(info: SliceInfo, chosen: list[int]) -> str:
    devices = [device for device in info.devices if device.id in set(chosen)]
    where = f", chip {devices[0].coords}" if len(devices) == 1 else ""
    return f"Highlighted: {name_hosts(chosen, 'device')} on {name_hosts(d.host for d in devices)}{where}"
