"""What user code on a host can ask about its place and its last failure."""

from __future__ import annotations

from typing import Any

from tpunb.runtime.context import require_runtime


def host_index() -> int:
    """This machine's number. With one process a host, it is the framework's process index."""
    runtime = require_runtime("host_index()")
    return runtime.hosts[runtime.rank]


def host_count() -> int:
    return len(set(require_runtime("host_count()").hosts))


def rank() -> int:
    """This process's number."""
    return require_runtime("rank()").rank


def world_size() -> int:
    return len(require_runtime("world_size()").hosts)


def kept() -> dict[str, dict[str, Any]]:
    """Local variables, by function name, from the last cell that stopped with a donated variable."""
    return require_runtime("kept()").failures.kept


def forget() -> None:
    """Drops the frames kept for `kept()` and `%tpu_debug`, and so the arrays that only they hold."""
    require_runtime("forget()").failures.forget()
