"""Whom the kernel kills when memory runs out. It must be the worker, as the agent has the copies of its weights."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from tpunb.process.machine import memory

# Ray's own monitor chooses among Ray's workers. So it would kill the agent or the controller, and never tpunb's worker.
RAY_MONITOR_VARIABLE = "RAY_memory_monitor_refresh_ms"
_HIGHEST_SCORE = 1000
_LAST_SHARE = 0.03  # of a container's memory


def _score_file(pid: int) -> Path:
    return Path(f"/proc/{pid}/oom_score_adj")


def offer_first(pid: int) -> None:
    """Has the kernel choose this process, or one that it starts, before any other."""
    with contextlib.suppress(OSError):  # only Linux has the file, and the process may have ended
        _score_file(pid).write_text(str(_HIGHEST_SCORE))


def spare_this_actor() -> None:
    """Ray gives its actors the highest score. This goes back to the raylet's, which needs no privilege."""
    with contextlib.suppress(OSError):  # only Linux has the file
        raylet = int(os.environ.get("RAY_RAYLET_PID") or os.getppid())
        _score_file(os.getpid()).write_text(_score_file(raylet).read_text())


def count_kills() -> int:
    """How many processes the kernel has killed for lack of memory: in this cgroup if it keeps count, or else in all."""
    own = [cgroup / name for cgroup in memory.own_cgroups()[:1] for name in ("memory.events", "memory.oom_control")]
    counts = (memory.read_counters(path).get("oom_kill") for path in (*own, memory.ROOT / "proc/vmstat"))
    return next((count for count in counts if count is not None), 0)


def kills_whole_container() -> bool:
    """Whether the kernel kills all processes of this container together, as Kubernetes has it do from version 1.28."""
    switches = (cgroup / "memory.oom.group" for cgroup in memory.own_cgroups())
    return any(switch.exists() and switch.read_text().strip() == "1" for switch in switches)


def is_about_to_kill() -> bool:
    total, available = memory.measure()
    return available < _LAST_SHARE * total
