"""How busy a host is, and how full."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceUsage:
    """The memory and the load of one rank's devices together. None means unknown."""

    used_bytes: int | None = None
    capacity: int | None = None
    duty_cycle: float | None = None


@dataclass(frozen=True)
class HookFailure:
    """A patch of another library, or a use of its private names, that a process does without."""

    name: str
    cause: str
    loss: str

    def describe(self, where: str = "") -> str:
        return f"The hook on {self.name} failed{where and f' in {where}'} ({self.cause}). {self.loss}"


@dataclass(frozen=True)
class HostUsage:
    """What an agent finds out about its machine and its worker. None means unknown."""

    ram_total: int | None = None
    ram: int | None = None
    cpu_percent: float | None = None
    is_stopped: bool = False  # by SIGSTOP or a debugger
    devices: DeviceUsage = DeviceUsage()
    failed_hooks: tuple[HookFailure, ...] = ()


@dataclass(frozen=True)
class HostStatus:
    """One row of `%tpu_status`. None means unknown."""

    host: int
    rank: int
    state: str  # "idle", "busy", "stopped", or "lost: " and the cause
    cpu_percent: float | None = None
    ram: int | None = None
    ram_total: int | None = None
    device_bytes: int | None = None
    device_capacity: int | None = None
    duty_cycle: float | None = None
    failed_hooks: tuple[HookFailure, ...] = ()
