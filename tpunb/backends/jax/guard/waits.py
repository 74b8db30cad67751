"""Shows the guard when a host waits for the others at JAX's coordination service, as checkpoint libraries do."""

from __future__ import annotations

import functools
import time
from typing import Any

import jax

from tpunb.guard.guard import Guard
from tpunb.process.patches import Patches

_SLICE_MILLISECONDS = 1000


def install(guard: Guard, patches: Patches) -> None:
    from jax._src.lib import _jax

    client = _jax.DistributedRuntimeClient
    patches.wrap(client, "wait_at_barrier", functools.partial(_wait_at_barrier, guard))
    for name in ("blocking_key_value_get", "blocking_key_value_get_bytes"):
        patches.wrap(client, name, functools.partial(_wait_for_key, guard))


def _wait_at_barrier(
    guard: Guard, wait: Any, client: Any, barrier_id: str, timeout_in_ms: int, process_ids: Any = None
) -> None:
    # The service may number processes differently from JAX, so a barrier for only some of them has no vote.
    if not process_ids or len(process_ids) == jax.process_count():
        guard.before_wait(f"the barrier {barrier_id!r}")
    wait_for_other_hosts(wait, client, barrier_id, timeout_in_ms, process_ids)


def _wait_for_key(guard: Guard, get: Any, client: Any, key: str, timeout_in_ms: int) -> Any:
    """Nobody can know whether a key will come. On the cell's thread this waits in slices, so that Ctrl-C can end it."""
    deadline = time.monotonic() + timeout_in_ms / 1000
    while guard.state and timeout_in_ms > _SLICE_MILLISECONDS:
        try:
            return wait_for_other_hosts(get, client, key, _SLICE_MILLISECONDS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        timeout_in_ms = max(1, round((deadline - time.monotonic()) * 1000))
    return wait_for_other_hosts(get, client, key, timeout_in_ms)


def wait_for_other_hosts(wait: Any, *args: Any) -> Any:
    """The controller looks for this function's name in the hosts' stacks, to say at once who waits where."""
    return wait(*args)
