"""Claims room for the arrays that `device_put` and `make_array_from_*` make. They all end in two functions."""

from __future__ import annotations

import functools
from typing import Any

from tpunb.backends.jax import private
from tpunb.backends.jax.capacity import sizes
from tpunb.backends.jax.memory.room import Need, room
from tpunb.process.patches import Patches


def install(patches: Patches) -> None:
    from jax._src.lib import xla_client

    for name, hook in (("batched_device_put", _put), ("batched_copy_array_to_devices_with_sharding", _copy)):
        patches.replace(xla_client, name, functools.partial(hook, getattr(xla_client, name)))


def _is_there(value: Any, device: Any) -> bool:
    if type(value) is not private.array_type():
        return False
    return value.sharding.memory_kind == "device" and device in value.sharding.device_set


def _put(put: Any, aval: Any, sharding: Any, shards: Any, devices: Any, *rest: Any, **options: Any) -> Any:
    size = sizes.shard_bytes(aval.shape, aval.dtype, sharding)
    room.claim(Need.of({device: size for shard, device in zip(shards, devices) if not _is_there(shard, device)}))
    return put(aval, sharding, shards, devices, *rest, **options)


def _copy(copy: Any, arrays: Any, device_lists: Any, shardings: Any, semantics: Any) -> Any:
    kept: dict[Any, int] = {}
    for array, sharding, meaning in zip(arrays, shardings, semantics):
        if size := sizes.shard_bytes(array.shape, array.dtype, sharding):
            for device in sharding.addressable_devices:
                if meaning.name == "ALWAYS_COPY" or not _is_there(array, device):
                    kept[device] = kept.get(device, 0) + size
    room.claim(Need.of(kept))
    return copy(arrays, device_lists, shardings, semantics)
