"""A connection: its progress, its summary and its status."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tpunb.model.hosts import SliceInfo, name_ranks
from tpunb.model.status import HookFailure, HostStatus
from tpunb.model.units import count_of, format_bytes, format_duration
from tpunb.views.view import Markup, Table, View, callout, element, host_badge, line, muted, unbroken

SIMULATED = "No TPU is in use: these are CPU devices on one machine. Results are real, and timings are not a TPU's."
_NUMBERING = (
    "Hosts are numbered as the framework numbers its processes. VM is the machine's own number, which gcloud's "
    "--worker takes."
)


def _summary(info: SliceInfo) -> str:
    kind = info.type
    shape = f"{info.slice_count} slices of {kind.topology_name}" if info.slice_count > 1 else kind.topology_name
    return (
        f"{count_of(info.host_count, 'host')}, {count_of(kind.chips * info.slice_count, 'chip')} in "
        f"{shape}, "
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
        if self.info.stand_in:
            lines.append(self.info.stand_in)
        return lines

    def body_text(self) -> str:
        banner = [f"SIMULATED. {SIMULATED}"] if self.info.simulated else []
        return "\n".join([*self._lines(), *banner, *self.info.warnings])

    def body_html(self) -> Sequence[object]:
        banner = [callout(element("b", "", "SIMULATED. "), SIMULATED)] if self.info.simulated else []
        return [*map(line, self._lines()), *banner, *map(callout, self.info.warnings)]


def _share(used: int | None, total: int | None) -> Markup:
    """It takes two lines in a narrow window."""
    whole = [" ", unbroken(f"of {format_bytes(total)}")] if used is not None and total else []
    return element("span", "white-space:normal", unbroken(format_bytes(used)), *whole)


class StatusView(View):
    """The state and the load of each host.

    Attributes:
        hosts: A record for each rank, with its `state`, `cpu_percent`, `ram`, `device_bytes` and `duty_cycle`.
        running: The title of each request that is running, with its age in seconds.
        failed_hooks: Where each [hook](hooks.md) has failed, by a record with its `name`, `cause` and `loss`.
    """

    info: SliceInfo

    def __init__(
        self,
        info: SliceInfo,
        hosts: list[HostStatus],
        running: list[tuple[str, float]],
        failed_elsewhere: Mapping[str, Sequence[HookFailure]] | None = None,
    ) -> None:
        self.info, self.hosts, self.running = info, hosts, running
        self.failed_hooks: dict[HookFailure, list[str]] = {
            failure: [name_ranks([host.rank for host in hosts if failure in host.failed_hooks])]
            for failure in dict.fromkeys(failure for host in hosts for failure in host.failed_hooks)
        }
        for place, failures in (failed_elsewhere or {}).items():
            for failure in failures:
                self.failed_hooks.setdefault(failure, []).append(place)

    def title(self) -> str:
        return f"Status of {self.info.name}"

    def _activity(self) -> str:
        if any(host.state.startswith("lost") for host in self.hosts):
            return "A host is lost. Run %tpu_restart."
        if stopped := [host.rank for host in self.hosts if host.state == "stopped"]:
            return f"SIGSTOP or a debugger has stopped {name_ranks(stopped)}. Send SIGCONT, or run %tpu_restart."
        running = [f"{title} for {format_duration(round(seconds))}" for title, seconds in self.running]
        return f"Running {', '.join(running)}." if running else "Nothing is running."

    def _table(self) -> Table:
        memory = "Live arrays" if self.info.simulated else "HBM"
        header = (
            "Host",
            "VM",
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
        order = sorted(zip(self.info.hosts, self.hosts), key=lambda pair: pair[1].state in ("idle", "busy"))
        rows = (
            (
                element(
                    "span",
                    "white-space:nowrap",
                    host_badge(host.host),
                    f" rank {host.rank}" if self.info.rank_noun == "rank" else "",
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

    def _warnings(self) -> list[str]:
        return [failure.describe(" and ".join(places)) for failure, places in self.failed_hooks.items()]

    def _notes(self) -> list[str]:
        return [_NUMBERING] if any(host.host != host.worker_id for host in self.info.hosts) else []

    def body_text(self) -> str:
        summary = f"{_summary(self.info)}. {self._activity()}"
        return "\n".join([summary, self._table().text(), *self._notes(), *self._warnings()])

    def body_html(self) -> Sequence[object]:
        summary = line(f"{_summary(self.info)}. {self._activity()}")
        return [summary, self._table().html(64), *map(line, map(muted, self._notes())), *map(callout, self._warnings())]
