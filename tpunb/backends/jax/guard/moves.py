"""The two ways in which `device_put` can harm other hosts without launching a program."""

from __future__ import annotations

from typing import Any

import jax

from tpunb.backends.jax.guard.programs import type_name
from tpunb.guard.guard import Guard
from tpunb.guard.votes import as_group
from tpunb.model.hosts import name_ranks
from tpunb.process.patches import Patches


def install(guard: Guard, patches: Patches) -> None:
    from jax._src import dispatch
    from jax._src.lib import xla_client

    def plan_transfer(create: Any, transfer: Any, array: Any, sharding: Any, *rest: Any) -> None:
        """A copy to other hosts' devices hangs unless both sides make the call."""
        sources, targets = ({device.process_index for device in one.device_set} for one in (array.sharding, sharding))
        if jax.process_index() in sources | targets:
            what = f"the copy of a {type_name(array)} from {name_ranks(sources)} to {name_ranks(targets)}"
            guard.before_wait(what, as_group(tuple(sorted(sources | targets)), jax.process_count()))
        create(transfer, array, sharding, *rest)

    patches.wrap(dispatch._DeferredCrossHostTransferArg, "__init__", plan_transfer)
    patches.wrap(xla_client, "reorder_shards", _reorder)


def _reorder(reorder: Any, array: Any, sharding: Any, *rest: Any) -> Any:
    """JAX's runtime aborts the process of a host that has none of the shards."""
    if sharding.addressable_devices:
        return reorder(array, sharding, *rest)
    return jax.make_array_from_single_device_arrays(array.shape, sharding, [], dtype=array.dtype)
