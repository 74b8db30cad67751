"""The view of how much memory each device uses, and which variables hold that memory."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tpunb.arrays import trees
from tpunb.arrays.advice import advise
from tpunb.arrays.layout import LayoutKind
from tpunb.arrays.summaries import HostMemory
from tpunb.model.hosts import SliceInfo, name_devices, name_hosts
from tpunb.model.units import count_of, format_bytes, list_some
from tpunb.protection.catalog import Catalog
from tpunb.views.arrays import leaf_rows
from tpunb.views.arrays.wording import first_few
from tpunb.views.live.tree import Node, Tree
from tpunb.views.live.view import LiveView
from tpunb.views.view import NEUTRAL, Table, badge, code, element, host_colour, line, meter, muted

_GROUPS_SHOWN = 16
_OPEN_SHARE = 0.2  # a variable that holds this much of the fullest device's arrays is listed with its largest leaves


@dataclass(frozen=True)
class DeviceMemory:
    """One device's memory. `used` and `capacity` are in bytes."""

    device: int
    host: int
    used: int
    capacity: int


class MemoryView(LiveView):
    """How much memory each device uses, and which variables hold that memory.

    Attributes:
        devices: A record per device, with `.device`, `.host`, `.used` and `.capacity`. Sizes are in bytes.
        variables: For each variable's name, a dict from device id to bytes. The largest variable comes first.
        in_host_memory: For each variable with arrays in host memory, their bytes on the host that has most.
        leaves: For each variable's name, a dict from the path of each of its arrays to that array's layout.
        measured: Whether the figures come from the runtime. If not, `used` is the size of the live arrays, and
            `capacity` is what programs may use of a device of the TPU generation.
    """

    info: SliceInfo

    def __init__(
        self, info: SliceInfo, reports: dict[int, HostMemory], expr: str | None = None, copies: Catalog | None = None,
        is_sliced: bool = False,
    ) -> None:  # fmt: skip
        self.info, self._expr, self._is_sliced = info, expr, is_sliced
        self.measured = all(report.capacity for report in reports.values())
        nominal = info.type.generation.usable_bytes
        self.devices: list[DeviceMemory] = []
        for device in info.devices:
            report = reports[device.rank]
            used, capacity = report.used.get(device.id, 0), report.capacity.get(device.id, nominal)
            self.devices.append(DeviceMemory(device.id, device.host, used, capacity))
        variables: dict[str, dict[int, int]] = {}
        for report in reports.values():
            for name, sizes in report.holders.items():
                variables.setdefault(name, {}).update(sizes)
        self.variables = dict(sorted(variables.items(), key=lambda entry: -max(entry[1].values())))
        on_hosts: dict[str, Counter[int]] = {}
        for rank, report in reports.items():
            for name, size in report.in_host_memory.items():
                on_hosts.setdefault(name, Counter())[info.hosts[rank].host] += size
        most = {name: max(sizes.values()) for name, sizes in on_hosts.items()}
        if copies and copies.nbytes:
            names = list_some(
                list(dict.fromkeys("checkpoints" if one.is_checkpoint else one.name for one in copies.copies))
            )
            most[f"(copies of {names}; %tpu_protect lists them)"] = copies.nbytes
        self.in_host_memory = dict(sorted(most.items(), key=lambda entry: -entry[1]))
        self.leaves = {name: dict(leaves) for name, leaves in reports[0].leaves.items()}
        self._type_width = leaf_rows.width_of_types(a for layouts in self.leaves.values() for a in layouts.values())

    def title(self) -> str:
        return f"Memory of {self._expr}" if self._expr else "Device memory (HBM)"

    def _source(self) -> str:
        """Says where the figures come from."""
        generation = self.info.type.generation
        if self.measured and not self.info.simulated:
            text = "Use is the runtime's own figure."
        else:
            text = "Use is the size of the live arrays, without the padding that a chip adds."
        capacity, built_in = self.devices[0].capacity, generation.device_bytes
        if self.info.simulated and capacity != generation.usable_bytes:
            return f"{text} The capacity was set with --hbm."
        if capacity < built_in:
            text += (
                f" Programs may use {format_bytes(capacity)} of a {generation.name} device's {format_bytes(built_in)}."
            )
        return text

    def _devices(self) -> Table:
        """Returns a table in which devices with the same use and capacity share a row."""
        by_host = len(self.info.hosts) <= 8  # with few hosts, there is room to give each host its own rows
        ordered = self.devices if by_host else sorted(self.devices, key=lambda device: -device.used)
        groups: dict[tuple, list[DeviceMemory]] = {}
        for device in ordered:
            key = (device.host if by_host else None, format_bytes(device.used), device.capacity)
            groups.setdefault(key, []).append(device)
        rows = []
        for group in groups.values():
            first = group[0]
            hosts = {device.host for device in group}
            ids = [device.device for device in group]
            share = first.used / first.capacity
            colour = host_colour(first.host) if len(hosts) == 1 else NEUTRAL
            rows.append(
                (
                    badge(name_hosts(hosts) if len(name_hosts(hosts)) < 40 else f"{len(hosts)} hosts", colour),
                    name_devices(ids) if len(ids) <= 8 else f"{len(ids):,} devices",
                    format_bytes(first.used),
                    format_bytes(first.capacity),
                    "<0.1%" if 0 < share < 0.001 else f"{share:.1%}",
                    meter(share, colour),
                )
            )
        return Table(("Host", "Devices", "Each uses", "Of", "", ""), rows, numeric=(2, 3, 4))

    def _leaf_nodes(self, name: str, longest_bar: int) -> list[Node]:
        """The rows of a variable's arrays, with the largest first."""
        rows = trees.fold(list(self.leaves.get(name, {}).items()))
        rows.sort(key=lambda r: (not r.layout.problem, -r.count * r.layout.device_bytes, -r.count * r.layout.nbytes))
        named = (row if row.path else dataclasses.replace(row, path=name) for row in rows)
        return [
            leaf_rows.size_node(row, longest_bar, self._type_width, self._note(row), can_open=False) for row in named
        ]

    def _note(self, row: trees.Row) -> str:
        """Copies along some axes are usual. A large array that is whole on every device is worth a word."""
        is_whole = row.layout.replicas == row.layout.device_count > 1
        return leaf_rows.describe_copies(row.layout) if is_whole and advise([row], len(self.devices)) else ""

    def _problems(self) -> list[tuple[str, str]]:
        """A sentence for each array that can't be measured, with its variable."""
        return [
            (name, f"{trees.full_name(name, path)} is {layout.problem}.")
            for name, layouts in self.leaves.items()
            for path, layout in layouts.items()
            if layout.problem
        ]

    def _variable_node(self, name: str, longest_bar: int, has_problem: bool) -> Node:
        layouts = self.leaves.get(name, {})
        if list(layouts) == [""] and not name.startswith("("):
            return self._leaf_nodes(name, longest_bar)[0]
        per_device = max(self.variables.get(name, {0: 0}).values())
        is_known = layouts and all(layout.kind != LayoutKind.UNKNOWN for layout in layouts.values())
        in_all = sum(layout.nbytes for layout in layouts.values()) if is_known else None
        label = muted(name) if name.startswith("(") else leaf_rows.name_with_count(name, 1)
        arrays = muted(count_of(len(layouts), "array")) if layouts else ""
        cells = label, arrays, leaf_rows.size_cell(per_device), leaf_rows.size_cell(in_all)
        share = per_device / longest_bar
        is_open = has_problem or share >= _OPEN_SHARE
        return Node(cells, share, children=lambda: self._leaf_nodes(name, longest_bar), is_open=is_open)

    def _tree(self) -> Tree:
        longest_bar = max([1, *(max(sizes.values()) for sizes in self.variables.values())])
        if self._expr:
            nodes = self._leaf_nodes(self._expr, longest_bar)
        else:
            troubled = dict(self._problems())
            nodes = [
                self._variable_node(name, longest_bar, name in troubled) for name in {**self.variables, **troubled}
            ]
        header = "Path" if self._expr else "Held by", *leaf_rows.HEADER
        return Tree(header, nodes, leaf_rows.NUMERIC, leaf_rows.BAR_AFTER)

    def _host_memory(self) -> Table:
        rows = (
            (muted(n) if n.startswith("(") else code(n), format_bytes(size)) for n, size in self.in_host_memory.items()
        )
        return Table(("In host memory, not HBM", "Per host"), rows, numeric=[1])

    def _summary(self) -> str:
        """For one expression, what it takes of a device and of a host."""
        name = self._expr or ""
        held, capacity = max(self.variables.get(name, {0: 0}).values()), min(d.capacity for d in self.devices)
        text = f"Up to {format_bytes(held)} of HBM per device, of {format_bytes(capacity)}"
        if name in self.in_host_memory:
            text += f"; and {format_bytes(self.in_host_memory[name])} of host memory per host"
        return f"{text}." + f" This is all of {name}: a slice has no memory of its own." * self._is_sliced

    def body_text(self) -> str:
        problems = first_few([sentence for _, sentence in self._problems()])
        if self._expr:
            return "\n".join([self._summary(), *problems, self._tree().text()])
        blocks = [self._source(), self._devices().text(_GROUPS_SHOWN)]
        blocks += [self._tree().text(40), *problems] if self.variables or problems else []
        return "\n\n".join([*blocks, self._host_memory().text(8) if self.in_host_memory else ""])

    def body_html(self) -> Sequence[object]:
        if self._expr:
            return [line(self._summary()), self._tree() if self.leaves else ""]
        return [
            self._devices().html(_GROUPS_SHOWN),
            line(muted(self._source())),
            self._tree() if self.variables or self._problems() else line("No arrays are on the devices."),
            element("div", "margin-top:10px", self._host_memory().html(8)) if self.in_host_memory else "",
        ]
