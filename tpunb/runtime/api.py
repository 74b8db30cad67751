"""What user code on a host can ask about its place and its last failure."""

from __future__ import annotations

from typing import Any

from tpunb.runtime.context import require_runtime


def host_index() -> int:
    """Says which host this code runs on.

    Returns:
        The host's number, from 0. With one process per host, it is the framework's process index.

    Raises:
        TpunbError: It was called in the notebook, and not on a host.

    Example:
        if tpunb.host_index() == 0:
            print(loss)
    """
    runtime = require_runtime("host_index()")
    return runtime.hosts[runtime.rank]


def host_count() -> int:
    """Says how many hosts the connection has.

    Returns:
        The number of hosts, over all slices.

    Raises:
        TpunbError: It was called in the notebook, and not on a host.

    Example:
        my_files = files[tpunb.host_index() :: tpunb.host_count()]
    """
    return len(set(require_runtime("host_count()").hosts))


def rank() -> int:
    """Says which process this code runs in.

    Returns:
        The process's number, from 0. It differs from `host_index()` only under `per_chip`.

    Raises:
        TpunbError: It was called in the notebook, and not on a host.

    Example:
        rng = np.random.default_rng(tpunb.rank())
    """
    return require_runtime("rank()").rank


def world_size() -> int:
    """Says how many processes the connection has.

    Returns:
        The number of ranks.

    Raises:
        TpunbError: It was called in the notebook, and not on a host.

    Example:
        my_batch_size = batch_size // tpunb.world_size()
    """
    return len(require_runtime("world_size()").hosts)


def kept() -> dict[str, dict[str, Any]]:
    """Gives the local variables of a run that failed or was stopped, or of a cell that ended in the middle of a loop.

    The message at that end says which of them to take. In a pause, it also has any weights whose name means another
    variable to cells. Arrays that have given way to later cells, and wait in the host's memory, go back to the
    devices.

    Returns:
        For each function that was running, by its name, a dict of its local variables.

    Raises:
        TpunbError: It was called in the notebook, and not on a host.

    Example:
        state = tpunb.kept()["train"]["state"]
    """
    runtime = require_runtime("kept()")
    scopes = runtime.failures.remains.kept
    runtime.failures.bring_back(scopes)
    return scopes | runtime.shown.scopes if runtime.shown and runtime.shown.scopes else scopes


def forget() -> None:
    """Drops the frames that are kept for `kept()` and `%tpu_debug`, and so frees the arrays that only they hold.

    The local variables that a stopped run has left to the cells go too. So do the values that a script has replaced,
    and the copies in the hosts' memory that `%tpu_inspect` keeps for zooming.

    Raises:
        TpunbError: It was called in the notebook, and not on a host.

    Example:
        tpunb.forget()
    """
    runtime = require_runtime("forget()")
    runtime.snapshots.clear()
    runtime.failures.remains.replaced.clear()
    runtime.failures.forget()
