"""How much of a device's memory arrays take, and how much is free. The sizes leave out a chip's padding."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np


@functools.lru_cache(maxsize=4096)
def shard_bytes(shape: tuple[int, ...], dtype: Any, sharding: Any) -> int:
    """The bytes on each device that holds a part of such an array. One in the host's memory takes none.

    Without a sharding, a device holds all of it.
    """
    if sharding and sharding.memory_kind not in (None, "device"):
        return 0
    may_be_packed = dtype.itemsize == 1 and jax.dtypes.issubdtype(dtype, np.number)
    bits = jax.dtypes.itemsize_bits(dtype) if may_be_packed else 8 * dtype.itemsize
    return -(-math.prod(sharding.shard_shape(shape) if sharding else shape) * bits // 8)


def by_device(arrays: Iterable[tuple[Any, Any]]) -> Counter[Any]:
    """The bytes that arrays take of each local device. Each is given as something with its type, and its sharding."""
    sizes: Counter[Any] = Counter()
    for like, sharding in arrays:
        sizes.update(dict.fromkeys(sharding.addressable_devices, shard_bytes(like.shape, like.dtype, sharding)))
    return sizes


def free_bytes() -> dict[Any, int]:
    """What each local device has left. It is empty where the runtime doesn't measure memory."""
    stats = {device: device.memory_stats() or {} for device in jax.local_devices()}
    return {device: s["bytes_limit"] - s["bytes_in_use"] for device, s in stats.items() if s.get("bytes_limit")}


def short_device(wanted: Mapping[Any, int], free: Mapping[Any, int]) -> Any:
    """A device that has less than is wanted of it, or None."""
    return next((device for device, size in wanted.items() if size and size > free.get(device, size)), None)
