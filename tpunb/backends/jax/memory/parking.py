"""Moves arrays that nobody is using to the host's memory when the devices need the room, and back when they are wanted.

A parked array is an ordinary one in `pinned_host` memory, which takes the place of the original in whatever held that.
Nothing is ever deleted, and nothing is launched across hosts. This module is the backend's `Parking`.
"""

from __future__ import annotations

import contextlib
import gc
import re
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Format

from tpunb.backends.jax import arrays, private
from tpunb.backends.jax.capacity import sizes
from tpunb.backends.jax.memory import in_transit
from tpunb.backends.jax.profiling.tracer import wait_for_devices
from tpunb.process.log import logger
from tpunb.process.machine import memory
from tpunb.process.references.graph import Graph
from tpunb.process.references.replacing import replace

_HOME = "_tpunb_home"  # the attribute of a parked array
_LEAST_BYTES = 1024  # a smaller shard, such as a count or a key, is not worth moving
_WRONG_MEMORY = re.compile(r"memory[_ ](space|kind)s? (of|passed)|<host>|pinned_host", re.IGNORECASE)
_ADVICE = (
    "(tpunb has moved arrays to the host's memory, as the devices had no room for them, such as for a state beside the "
    "one restored from it. They go back once there is room, but only between a cell's top-level statements. So free "
    "the room in such a statement, or in a function keep just one state: `state, _ = checkpoints.restore(state)`.)"
)
_news = 0
_last_shortage: tuple[int, dict[Any, int]] = (0, {})  # the news and the free bytes when arrays last could not return
_lock = threading.RLock()
_parked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_idle: list[Any] = []  # the owners of the arrays that may be parked


class Home(NamedTuple):
    """Where a parked array belongs."""

    aval: Any
    sharding: Any
    committed: bool
    format: Any


def home_of(array: Any) -> Any:
    """Something with the `sharding`, `committed` and `format` that an array has when it is not parked."""
    return getattr(array, _HOME, array)


@contextlib.contextmanager
def offering(owners: Sequence[Any]) -> Iterator[None]:
    offer(owners)
    try:
        yield
    finally:
        with _lock:
            _idle[:] = [one for one in _idle if not any(one is owner for owner in owners)]


def offer(owners: Sequence[Any]) -> None:
    with _lock:
        _idle.extend(owners)


def note_new_idle() -> None:
    global _news
    _news += 1


def latest_news() -> int:
    """It changes whenever the idle owners may hold more than before."""
    return _news


def may_have_more_room() -> bool:
    news, free = _last_shortage
    return news != _news or any(size > free.get(device, 0) for device, size in sizes.free_bytes().items())


def advice_on(message: str) -> str:
    return _ADVICE if _parked and _WRONG_MEMORY.search(message) else ""


def find_room(wanted: Mapping[Any, int], may_wait: bool = True) -> bool:
    """Whether the devices have these bytes free. While they don't, it waits for queued work, and then makes room."""
    for remedy in (_wait_for_queued_work, make_room) if may_wait else (make_room,):
        if sizes.short_device(wanted, sizes.free_bytes()) is None:
            return True
        remedy()
    return sizes.short_device(wanted, sizes.free_bytes()) is None


def _wait_for_queued_work() -> None:
    """A program that is still to run holds its arguments and its results, even those that Python has let go of."""
    try:
        with jax.core.eval_context(), jax.transfer_guard("allow"):  # a function that is being traced may make arrays
            wait_for_devices()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):  # which the runtime says only after it has waited itself
            raise


def make_room() -> None:
    """Frees garbage, and parks the arrays that only the idle owners hold."""
    with _lock:
        in_transit.release()
        gc.collect()  # frames and their exception refer to each other
        graph = Graph(_idle, private.array_type())
        _park(graph, graph.held_only_by_owners())


def make_way_for_twin(value: Any, owners: Sequence[Any]) -> int:
    held = [leaf for _, leaf in arrays.leaves(value) if _is_movable(leaf)]
    wanted = sizes.by_device((array, array.sharding) for array in held)
    with _lock:
        if find_room(wanted):
            return 0
        # What JAX holds, such as the constants of a jitted function, must stay as it is.
        return _park(Graph([*owners, *_idle], private.array_type(), barred=("jax", "jaxlib", "tpunb")), held)


def bring_back(owners: Sequence[Any], is_pressing: bool) -> int:
    global _last_shortage
    with _lock:  # another thread may be parking the first arrays
        if not _parked:
            return 0
        kind = private.array_type()
        parked = [array for array in Graph(owners, kind, barred=("tpunb",)).found() if hasattr(array, _HOME)]
        parked = [array for array in parked if not array.is_deleted()]
        if not parked:
            return 0
        if is_pressing:
            find_room(sizes.by_device((array, home_of(array).sharding) for array in parked))
        free, returned, left = sizes.free_bytes(), {}, 0
        for array in parked:
            wanted = sizes.by_device([(array, home_of(array).sharding)])
            if sizes.short_device(wanted, free) is None and (moved := _move(array, home_of(array))) is not None:
                returned[id(array)] = moved
                free = {device: size - wanted[device] for device, size in free.items()}
            else:
                left += wanted.total()
        if returned:
            replace(Graph([*owners, *_idle], kind), returned)
        if left:
            _last_shortage = _news, free
        return left


def _is_movable(array: Any) -> bool:
    if type(array) is not private.array_type() or array.is_deleted() or not arrays.is_on_slice(array):
        return False
    return sizes.shard_bytes(array.shape, array.dtype, array.sharding) >= _LEAST_BYTES


def _park(graph: Graph, candidates: Sequence[Any]) -> int:
    """Returns the bytes that it has moved. It leaves the host at least as much memory as it takes."""
    allowed, moved, parked = memory.measure().available // 2, 0, {}
    for array in filter(_is_movable, candidates):
        size = sizes.by_device([(array, array.sharding)]).total()
        if id(array) not in parked and moved + size <= allowed and (away := _move(array, None)) is not None:
            setattr(away, _HOME, Home(array.aval, array.sharding, array.committed, array.format))
            parked[id(array)], moved = away, moved + size
    if parked:
        _parked.update({id(away): away for away in parked.values()})
        replace(graph, parked)
        logger.info("Moved %d arrays, of %d bytes, to the host's memory.", len(parked), moved)
    return moved


def _move(array: Any, home: Home | None) -> Any:
    """A copy of an array at its home, or without one in the host's memory. It is None if that fails."""
    kind = home.sharding.memory_kind if home else "pinned_host"
    try:
        with jax.set_mesh(None), jax.enable_x64(True), jax.transfer_guard("allow"):
            shards = [shard.data for shard in array.addressable_shards]
            shards = jax.device_put(shards, [shard.sharding.with_memory_kind(kind) for shard in shards])
            if home and shards[0].format.layout != home.format.layout:
                shards = [jax.device_put(shard, Format(home.format.layout, shard.sharding)) for shard in shards]
            jax.block_until_ready(shards)
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # there is no room, or its own program had failed
        logger.warning("Can't move an array to %s memory: %s", kind, error)
        return None
    if home:
        moved = private.assemble(home.aval, home.sharding, shards, home.committed)
    else:
        aval = array.aval.update(memory_space=jax.memory.Space.Host)
        moved = private.assemble(aval, array.sharding.with_memory_kind(kind), shards, True)
    # The guard and the copies must take it for the same array.
    vars(moved).update({name: mark for name, mark in vars(array).items() if name.startswith("_tpunb_")})
    vars(moved).pop(_HOME, None)
    return moved
