"""What user code on a host can ask about its place and its last failure."""

from __future__ import annotations

from typing import Any

from tpunb.host.context import require_worker


def host_index() -> int:
    """This machine's number. With one process a host, it is the framework's process index."""
    worker = require_worker("host_index()")
    return worker.info.hosts[worker.rank].host


def host_count() -> int:
    return len({host.host for host in require_worker("host_count()").info.hosts})


def rank() -> int:
    """This process's number."""
    return require_worker("rank()").rank


def world_size() -> int:
    return len(require_worker("world_size()").info.hosts)


def kept() -> dict[str, dict[str, Any]]:
    """Local variables, by function name, from the last cell that stopped with a donated variable."""
    return require_worker("kept()").failures.kept


def forget() -> None:
    """Drops the frames kept for `kept()` and `%tpu_debug`, and so the arrays that only they hold."""
    require_worker("forget()").failures.forget()
