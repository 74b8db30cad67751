"""A connection: its progress, its summary and its status."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpunb.model.hosts import SliceInfo
from tpunb.model.units import count_of, format_bytes, format_duration
from tpunb.views.view import Table, View, callout, element, host_badge, line, muted

SIMULATED = "No TPU is in use: these are CPU devices on one machine. Results are real, and timings are not a TPU's."


def _summary(info: SliceInfo) -> str:
    kind = info.type
    return (
        f"{count_of(info.host_count, 'host')}, {count_of(kind.chips * info.slice_count, 'chip')} in "
        f"{f'{info.slice_count} slices of ' * (info.slice_count > 1)}{kind.topology_name}, "
        f"{count_of(len(info.devices), 'device')}, {info.framework}"
    )


class ProgressView(View):
    def __init__(self, title: str, stages: list[tuple[str, str, float, bool]]) -> None:
        self._title = title
        self._table = Table(
            (),
            (
                ("✓" if is_done else "…", name, f"{seconds:.0f} s", muted(detail))
                for name, detail, seconds, is_done in stages
            ),
            numeric=[2],
        )

    def title(self) -> str:
        return self._title

    def body_text(self) -> str:
        return self._table.text()

    def body_html(self) -> Sequence[object]:
        return [self._table.html()]


class ConnectionView(View):
    info: SliceInfo

    def __init__(self, info: SliceInfo, event: str) -> None:
        self.info, self._event = info, event

    def title(self) -> str:
        return self._event

    def _lines(self) -> list[str]:
        lines = [f"{self.info.name}: {_summary(self.info)}"]
        if name := self.info.connection:
            lines.append(f"It outlives this kernel. Come back with %tpu_connect --name {name}")
        return lines + [self.info.stand_in] * bool(self.info.stand_in)

    def body_text(self) -> str:
        banner = [f"SIMULATED. {SIMULATED}"] if self.info.simulated else []
        return "\n".join([*self._lines(), *banner, *self.info.warnings])

    def body_html(self) -> Sequence[object]:
        banner = [callout(element("b", "", "SIMULATED. "), SIMULATED)] if self.info.simulated else []
        return [*map(line, self._lines()), *banner, *map(callout, self.info.warnings)]


@dataclass(frozen=True)
class HostStatus:
    """None is unknown."""

    host: int
    rank: int
    state: str
    cpu_percent: float | None = None
    ram: int | None = None
    ram_total: int | None = None
    device_bytes: int | None = None
    device_capacity: int | None = None
    duty_cycle: float | None = None


def _share(used: int | None, total: int | None) -> str:
    return format_bytes(used) + (f" of {format_bytes(total)}" if used is not None and total else "")


class StatusView(View):
    """`.hosts` has a record for each host, and `.running` the title and age of what is running."""

    info: SliceInfo

    def __init__(self, info: SliceInfo, usages: list[dict[str, Any]], running: list[tuple[str, float]]) -> None:
        self.info, self.running = info, running
        self.hosts = [HostStatus(host.host, host.rank, **usage) for host, usage in zip(info.hosts, usages)]

    def title(self) -> str:
        return f"Status of {self.info.name}"

    def _activity(self) -> str:
        if any(host.state.startswith("lost") for host in self.hosts):
            return "A host is lost. Run %tpu_restart."
        running = [f"{title} for {format_duration(round(seconds))}" for title, seconds in self.running]
        return f"Running {', '.join(running)}." if running else "Nothing is running."

    def _table(self) -> Table:
        memory = "Live arrays" if self.info.simulated else "HBM"
        header = (
            "Host",
            "Worker",
            "Machine",
            "Process",
            "State",
            "Devices",
            "CPU",
            "RAM",
            memory,
            "Duty cycle",
        )
        # On a large slice only the first rows are shown, and trouble must be among them.
        order = sorted(zip(self.info.hosts, self.hosts), key=lambda pair: not pair[1].state.startswith("lost"))
        rows = (
            (
                element(
                    "span",
                    "white-space:nowrap",
                    host_badge(host.host),
                    f" rank {host.rank}" * (self.info.rank_noun == "rank"),
                ),
                host.worker_id,
                host.hostname,
                host.pid,
                status.state,
                len(self.info.devices) // len(self.info.hosts),
                "unknown" if status.cpu_percent is None else f"{status.cpu_percent:.0f}%",
                _share(status.ram, status.ram_total),
                _share(status.device_bytes, status.device_capacity),
                "unknown" if status.duty_cycle is None else f"{status.duty_cycle:.0f}%",
            )
            for host, status in order
        )
        return Table(header, rows, numeric=(1, 3, 5, 6, 7, 8, 9))

    def body_text(self) -> str:
        return f"{_summary(self.info)}. {self._activity()}\n{self._table().text()}"

    def body_html(self) -> Sequence[object]:
        return [line(f"{_summary(self.info)}. {self._activity()}"), self._table().html(64)]
