"""The view of how much memory each device uses, and which variables hold that memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tpunb.arrays.summaries import HostMemory
from tpunb.model.hosts import SliceInfo, name_hosts
from tpunb.model.units import format_bytes
from tpunb.views.view import Table, View, badge, code, host_colour, line, meter, muted

_GROUPS_SHOWN = 16


@dataclass(frozen=True)
class DeviceMemory:
    """One device's memory. `used` and `capacity` are in bytes."""

    device: int
    host: int
    used: int
    capacity: int


class MemoryView(View):
    """How much memory each device uses, and which variables hold that memory.

    Attributes:
        devices: A record per device, with `.device`, `.host`, `.used` and `.capacity`. Sizes are in bytes.
        variables: For each variable's name, a dict from device id to bytes. The largest variable comes first.
        measured: Whether the figures come from the runtime. If not, `used` is the size of the live arrays, and
            `capacity` is the published figure for the TPU generation.
    """

    info: SliceInfo

    def __init__(self, info: SliceInfo, reports: dict[int, HostMemory]) -> None:
        self.info = info
        self.measured = all(report.capacity for report in reports.values())
        generation = info.type.generation
        nominal = generation.hbm_bytes // generation.devices_per_chip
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

    def title(self) -> str:
        return "Device memory"

    def _source(self) -> str:
        """Says where the figures come from."""
        if self.measured:
            return "Use and capacity are the runtime's own figures."
        return f"Use is the size of live arrays. Capacity is the published figure for {self.info.type.generation.name}."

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
            colour = host_colour(first.host) if len(hosts) == 1 else "#c5cad1"
            rows.append(
                (
                    badge(name_hosts(hosts) if len(name_hosts(hosts)) < 40 else f"{len(hosts)} hosts", colour),
                    name_hosts(ids, "device") if len(ids) <= 8 else f"{len(ids):,} devices",
                    format_bytes(first.used),
                    format_bytes(first.capacity),
                    "<0.1%" if 0 < share < 0.001 else f"{share:.1%}",
                    meter(share, colour),
                )
            )
        return Table(("Host", "Devices", "Each uses", "Of", "", ""), rows, numeric=(2, 3, 4))

    def _variables(self) -> Table:
        fullest = max(device.used for device in self.devices) or 1
        rows = (
            (
                muted(name) if name.startswith("(") else code(name),
                format_bytes(max(sizes.values())),
                len(sizes),
                format_bytes(sum(sizes.values())),
                meter(max(sizes.values()) / fullest, "#7b828a"),
            )
            for name, sizes in self.variables.items()
        )
        return Table(("Held by", "A device", "Devices", "In all", ""), rows, numeric=(1, 2, 3))

    def body_text(self) -> str:
        blocks = [self._source(), self._devices().text(_GROUPS_SHOWN)]
        if self.variables:
            blocks.append(self._variables().text(20))
        return "\n\n".join(blocks)

    def body_html(self) -> Sequence[object]:
        variables = self._variables().html(20) if self.variables else line("No arrays are on the devices.")
        return [line(muted(self._source())), self._devices().html(_GROUPS_SHOWN), variables]
