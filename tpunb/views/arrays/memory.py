"""Memory on each device, and what holds it."""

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
    device: int
    host: int
    used: int
    capacity: int


class MemoryView(View):
    """`.devices` has each one's `.used` and `.capacity`, and `.variables` maps names to bytes by device."""

    info: SliceInfo

    def __init__(self, info: SliceInfo, reports: dict[int, HostMemory]) -> None:
        self.info = info
        self.measured = all(report.capacity for report in reports.values())
        generation = info.type.generation
        nominal = generation.hbm_bytes // generation.devices_per_chip
        self.devices = [
            DeviceMemory(d.id, d.host, reports[d.rank].used.get(d.id, 0), reports[d.rank].capacity.get(d.id, nominal))
            for d in info.devices
        ]
        variables: dict[str, dict[int, int]] = {}
        for report in reports.values():
            for name, sizes in report.holders.items():
                variables.setdefault(name, {}).update(sizes)
        self.variables = dict(sorted(variables.items(), key=lambda entry: -max(entry[1].values())))

    def title(self) -> str:
        return "Device memory"

    def _source(self) -> str:
        if self.measured:
            return "Use and capacity are the runtime's own figures."
        return f"Use is the size of live arrays. Capacity is the published figure for {self.info.type.generation.name}."

    def _devices(self) -> Table:
        few = len(self.info.hosts) <= 8
        groups: dict[tuple, list[DeviceMemory]] = {}
        for device in self.devices if few else sorted(self.devices, key=lambda device: -device.used):
            groups.setdefault((few and device.host, format_bytes(device.used), device.capacity), []).append(device)
        rows = []
        for first, *others in groups.values():
            hosts, share = {device.host for device in (first, *others)}, first.used / first.capacity
            colour = host_colour(first.host) if len(hosts) == 1 else "#c5cad1"
            ids = [device.device for device in (first, *others)]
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
        tables = [self._devices().text(_GROUPS_SHOWN), *([self._variables().text(20)] if self.variables else [])]
        return "\n\n".join([self._source(), *tables])

    def body_html(self) -> Sequence[object]:
        variables = self._variables().html(20) if self.variables else line("No arrays are on the devices.")
        return [line(muted(self._source())), self._devices().html(_GROUPS_SHOWN), variables]
