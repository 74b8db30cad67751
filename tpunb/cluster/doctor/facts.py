"""Where a machine stands in its cluster, and what is wrong with it."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Placement:
    """None is unknown. `rejected` says of every other environment why it wasn't chosen."""

    method: str | None
    coordinator_address: str | None = None
    process_count: int | None = None
    process_id: int | None = None
    local_process_id: int | None = None
    rejected: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Holder:
    pid: int
    command: str
    paths: tuple[str, ...]


@dataclass(frozen=True)
class HostFacts:
    hostname: str
    versions: dict[str, str | None]  # None is not installed
    libtpu_wanted: str | None = None  # by the framework, such as 0.0.42.*
    proxies: tuple[str, ...] = ()
    chips: int = 0
    holders: tuple[Holder, ...] = ()
    lock_problem: str | None = None
    unreachable: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finding:
    is_fatal: bool
    text: str
