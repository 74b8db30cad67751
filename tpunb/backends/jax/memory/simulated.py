"""Gives each CPU device a chip's capacity, its `memory_stats()` and its errors."""

from __future__ import annotations

import contextlib
from typing import Any

import jax

from tpunb.backends.jax import compiling, private
from tpunb.backends.jax.capacity import sizes
from tpunb.backends.jax.hooks import compilations
from tpunb.backends.jax.memory import messages, programs
from tpunb.backends.jax.memory.room import room
from tpunb.process.patches import Patches

_capacity = 0
_peaks: dict[Any, int] = {}


def install(patches: Patches, capacity: int) -> None:
    set_capacity(capacity)
    patches.replace(jax.Device, "memory_stats", _memory_stats)
    patches.replace(room, "stands_in", True)
    compilations.listeners.append(_refuse_if_too_big)


def set_capacity(capacity: int) -> None:
    global _capacity
    _capacity = capacity
    room.look_again()


def _memory_stats(device: Any) -> dict[str, int]:
    buffers = _buffers(device)
    used = sum(buffers.values())
    _peaks[device] = max(used, _peaks.get(device, 0))  # of the times at which it has been asked
    return {
        "num_allocs": len(buffers),
        "bytes_in_use": used,
        "peak_bytes_in_use": _peaks[device],
        "largest_alloc_size": max(buffers.values(), default=0),
        "bytes_limit": _capacity,
        "bytes_reserved": 0,
        "peak_bytes_reserved": 0,
        "bytes_reservable_limit": _capacity,
        "largest_free_block_bytes": max(_capacity - used, 0),
    }


def _buffers(device: Any) -> dict[int, int]:
    """The size of each buffer on a device, by its address. Several arrays may share one."""
    buffers = {}
    for array in jax.live_arrays():
        sharding = array.sharding
        if device in sharding.device_set and (size := sizes.shard_bytes(array.shape, array.dtype, sharding)):
            with contextlib.suppress(RuntimeError, TypeError):  # another thread has donated it meanwhile
                buffers[private.buffer_address(array, device)] = size
    return buffers


def _refuse_if_too_big(compilation: compilations.Compilation) -> None:
    """The TPU's compiler refuses a program that would not fit even on an empty device."""
    if compiling.is_only_looking():
        return
    arguments, results, temporary = programs.footprint(compilation.executable)
    if arguments + results + temporary > _capacity:
        raise messages.too_big_to_compile(results + temporary, arguments, _capacity)
