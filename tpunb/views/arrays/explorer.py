"""What the views of meshes, shardings and values share: pictures of devices that light each other up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tpunb.arrays.layout import Layout, MeshInfo, format_index
from tpunb.arrays.windows import Plane
from tpunb.model.hosts import Device, SliceInfo, name_devices, name_hosts
from tpunb.model.units import format_bytes, list_some
from tpunb.views.drawing.canvas import Canvas, pictures
from tpunb.views.drawing.chips import Mark, marks_by_host
from tpunb.views.drawing.colours import GROUPS
from tpunb.views.live.page import Record
from tpunb.views.live.view import menu, worth_showing
from tpunb.views.view import Markup, Part, Table, escape, fold, joined, line, muted

NOTHING = ""  # means that nothing is chosen


@dataclass(frozen=True)
class DeviceTable:
    """A folded table, with the devices that each row is about."""

    title: str
    table: Table
    devices: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Explorer(Part):
    """Changing one of the `controls` asks the view to "draw" this anew, with the values of all of them."""

    panels: Sequence[Canvas]
    describe: Callable[[], dict[int, str]]  # what to say of each device
    hint: str  # what to say while nothing is pointed at
    controls: Sequence[Record] = ()
    key: str = ""  # how to read the pictures
    groups: Sequence[Sequence[int]] = ()  # pointing at a device also lights its group
    chosen: Sequence[int] = ()  # the devices that stay lit
    caption: str = ""  # what to say of those
    table: DeviceTable | None = None
    more: Record = field(default_factory=dict)

    def html(self) -> Markup:
        table = fold(self.table.title, self.table.table.html()) if self.table else ""
        return joined(pictures(self.panels), line(self.caption), line(muted(self.key)), table)

    def record(self) -> Record:
        record = {
            "kind": "explorer",
            "controls": worth_showing(self.controls),
            "panels": [panel.record() for panel in self.panels],
            "about": self.describe(),
            "hint": self.hint,
            "key": self.key,
            "groups": self.groups,
            "chosen": {"devices": self.chosen, "label": self.caption},
            "table": None,
        }
        if self.table:
            table = self.table.table
            rows = [(list(map(escape, cells)), devices) for cells, devices in zip(table.rows, self.table.devices)]
            record["table"] = {
                "title": self.table.title,
                "header": table.header,
                "numeric": table.numeric,
                "rows": rows,
            }
        return record | self.more


def describe_devices(info: SliceInfo, mesh: MeshInfo | None, layout: Layout | None = None) -> dict[int, str]:
    """A line for each device of the slice: where it is, and what it holds of an array."""
    positions, indices = mesh.positions() if mesh else {}, layout.indices() if layout else {}
    size = format_bytes(layout.shard_bytes) if layout else ""
    verb = f"holds {layout.partial_name} of" if layout and layout.unreduced else "holds"
    lines = {}
    for device in info.devices:
        words = [f"device {device.id}", f"host {device.host}", f"chip {_chip(info, device)}"]
        if mesh:
            words.append(", ".join(f"{a}={n}" for a, n in positions.get(device.id, {}).items()) or "outside the mesh")
        if device.id in indices:
            words += [f"{verb} {format_index(indices[device.id])}", size]
        elif layout:
            words.append("holds none of it")
        lines[device.id] = " · ".join(words)
    return lines


def _chip(info: SliceInfo, device: Device, has_core: bool = True) -> str:
    core = f", core {device.core}" if has_core and info.type.generation.devices_per_chip > 1 else ""
    return f"{device.coords}{core}" + (f" of slice {device.slice}" if info.slice_count > 1 else "")


def name_with_hosts(info: SliceInfo, devices: Iterable[int]) -> str:
    """Names devices and their hosts, as in `devices 0-3 (host 0)`."""
    ids = set(devices)
    return f"{name_devices(ids)} ({name_hosts(device.host for device in info.devices if device.id in ids)})"


def name_with_chips(info: SliceInfo, devices: Iterable[int]) -> str:
    """Names devices and where they are, as in `devices 0-1 · host 0 · chips (0, 0, 0) and (1, 0, 0)`."""
    ids = set(devices)
    found = [device for device in info.devices if device.id in ids]
    chips = list(dict.fromkeys(_chip(info, device, has_core=len(found) == 1) for device in found))
    hosts = name_hosts(device.host for device in found)
    return f"{name_devices(ids)} · {hosts} · chip{'s' * (len(chips) > 1)} {list_some(chips, 7)}"


def groups_along(mesh: MeshInfo | None, axis: str) -> list[list[int]]:
    return mesh.groups((axis,)) if mesh and axis in mesh.axis_names else []


def marks_of(info: SliceInfo, among: Iterable[int], groups: Sequence[Sequence[int]]) -> dict[int, Mark]:
    """Colours devices by their groups if there are any, and otherwise by their hosts."""
    if groups:
        return {
            device: Mark(GROUPS[n % len(GROUPS)], str(device)) for n, group in enumerate(groups) for device in group
        }
    ids = set(among)
    return marks_by_host(device for device in info.devices if device.id in ids)


def axis_menu(mesh: MeshInfo | None, axis: str) -> Record:
    options = [(f"groups along {name}", name) for name, size in (mesh.shape if mesh else {}).items() if size > 1]
    return menu("axis", "Colour by", [("host", NOTHING), *options], axis)


def plane_menus(layout: Layout, plane: Plane) -> list[Record]:
    options = [(f"dim {dim} ({size:,})", dim) for dim, size in enumerate(layout.shape)]
    return [menu("rows", "Rows", options, plane[0]), menu("columns", "Columns", options, plane[1])]


def chosen_plane(settings: Record, default: Plane) -> Plane:
    """The plane of the two menus. If the user has chosen one dimension twice, the other menu gives way."""
    rows, columns = settings.get("rows", default[0]), settings.get("columns", default[1])
    if rows is None or rows != columns:
        return rows, columns
    other = next(dim for dim in default if dim != rows)
    return (other, columns) if settings.get("changed") == "columns" else (rows, other)


def key_to_groups(axis: str, groups: Sequence[Sequence[int]]) -> str:
    if not groups:
        return ""
    return f"Colours are the {len(groups):,} groups of {len(groups[0]):,} devices that communicate along {axis}."


def note_on_ids(info: SliceInfo) -> str:
    has_gaps = info.simulated and max(device.id for device in info.devices) >= len(info.devices)
    return "JAX numbers simulated devices from a new multiple of 2048 on each host." if has_gaps else ""
