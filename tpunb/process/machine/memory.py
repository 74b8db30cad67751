"""How much memory this process can have: the machine's, within the limits of its container."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path("/")
# For versions 2 and 1 of cgroups: the files of the limit and of the use, and the counters of reclaimable memory.
_ACCOUNTS = (
    ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


class Memory(NamedTuple):
    total: int
    available: int


def own_cgroups() -> list[Path]:
    """The directories of this process's cgroup for memory and of those above it, with the innermost first."""
    try:
        lines = (ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    paths = {name: path for _, names, path in (line.split(":", 2) for line in lines) for name in names.split(",")}
    controller = "memory" if "memory" in paths else ""  # which is version 2
    own = Path(paths.get(controller, "").lstrip("/"))
    # A container may have its own cgroup mounted as the root, and then the deeper directories don't exist.
    directories = (ROOT / "sys/fs/cgroup" / controller / path for path in (own, *own.parents))
    return [directory for directory in directories if directory.is_dir()]


def read_counters(path: Path) -> dict[str, int]:
    """Reads a file of the kernel's that has a name and a number on each line. A missing file has no counters."""
    try:
        return {name: int(number) for name, number in map(str.split, path.read_text().splitlines())}
    except (OSError, ValueError):
        return {}


def _limits() -> Iterator[Memory]:
    for cgroup in own_cgroups():
        for limit_file, use_file, reclaimable in _ACCOUNTS:
            with contextlib.suppress(OSError, ValueError):  # it is of the other version, or its limit is "max"
                limit, used = (int((cgroup / name).read_text()) for name in (limit_file, use_file))
                counters = read_counters(cgroup / "memory.stat")
                yield Memory(limit, max(0, limit - used + sum(counters.get(name, 0) for name in reclaimable)))


def measure() -> Memory:
    """The bytes that there are and that are free, by the tightest limit."""
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available), *_limits()]
    return Memory(min(limit.total for limit in limits), min(limit.available for limit in limits))
