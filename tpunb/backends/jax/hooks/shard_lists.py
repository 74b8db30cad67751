"""Lets only one thread at a time list an array's shards.

JAX makes that list at the first use and keeps it. Another thread that gets its turn meanwhile, as during a garbage
collection, sees half of the list or fills it a second time, and the array then has too few or too many shards for good.
tpunb's own threads look at the user's arrays, so this would happen to code that has no threads.
"""

from __future__ import annotations

import threading
from typing import Any

from tpunb.backends.jax import private
from tpunb.process import hooks
from tpunb.process.patches import Patches


def install() -> None:
    hooks.JAX_SHARD_LISTS.install_once(_take_turns)


def _take_turns(patches: Patches) -> None:
    unlocked = vars(private.array_type())["_arrays"]
    list_shards = unlocked.fget

    def locked(array: Any) -> Any:
        with vars(array).setdefault("_tpunb_listing", threading.RLock()):
            return list_shards(array)

    patches.replace(private.array_type(), "_arrays", unlocked.getter(locked))
