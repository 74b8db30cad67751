"""Keeps a thread that waits for its vote from blocking other threads that call the same jitted function.

While one thread makes the first call of a function, JAX's dispatch cache has all other callers wait for it. That first
call includes a vote, and the other hosts may first need the launch of one of those callers. So each thread gets entries
of its own in that cache. They share what is traced and compiled.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable

from tpunb.process.patches import Patches


def install(patches: Patches) -> None:
    from jax._src.lib import _jax

    slot_of_thread = _jax.config.Config("tpunb_thread", 0, include_in_jit_key=True)
    new_slots, free_slots = itertools.count(1), list[int]()  # a new thread takes over the entries of one that has ended

    def run_thread(run: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        try:
            slot = free_slots.pop()
        except IndexError:
            slot = next(new_slots)
        slot_of_thread.set_local(slot)
        try:
            run(thread)
        finally:
            free_slots.append(slot)

    patches.wrap(threading.Thread, "_bootstrap_inner", run_thread)
