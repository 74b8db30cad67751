"""Records of a machine's place in its cluster, and of what is wrong with the machine."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Placement:
    """A process's place in its cluster.

    A field is None if its value is unknown. `method` names the environment that was detected, and `rejected` gives
    the reason why each other environment was not chosen.
    """

    method: str | None
    coordinator_address: str | None = None
    process_count: int | None = None
    process_id: int | None = None
    local_process_id: int | None = None
    rejected: dict[str, str] = field(default_factory=dict)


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


@dataclass(frozen=True)
class Finding:
    """One problem to show to the user. A finding that is not fatal is a warning."""

    is_fatal: bool
    text: str
