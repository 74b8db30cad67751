"""What is known of a host, and what is wrong with it."""

from __future__ import annotations

from dataclasses import dataclass

from tpunb.model.status import HookFailure


@dataclass(frozen=True)
class Holder:
    """A process that holds the files in `paths`, which libtpu needs. `pid` is 0 for another user's process."""

    pid: int
    command: str
    paths: tuple[str, ...]


@dataclass(frozen=True)
class HostFacts:
    """The facts that `tpunb doctor` collects on one host."""

    hostname: str
    versions: dict[str, str | None]  # None means that the package is not installed
    libtpu_wanted: str | None = None  # the version that the framework asks for, such as 0.0.42.*
    proxies: tuple[str, ...] = ()
    chips: int = 0
    holders: tuple[Holder, ...] = ()
    lock_problem: str | None = None
    unreachable: tuple[str, ...] = ()
    framework: str = "jax"  # the package for which the host is checked
    has_memory_monitor: bool = False  # Ray's, which kills actors when the host is nearly full
    failed_hooks: tuple[HookFailure, ...] = ()


@dataclass(frozen=True)
class Finding:
    """One problem to show to the user. A finding that is not fatal is a warning."""

    is_fatal: bool
    text: str
