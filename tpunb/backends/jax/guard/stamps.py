"""Keeps the origin of each array that spans hosts on the array itself, and works it out for arrays that hosts build."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from tpunb.backends.jax import arrays
from tpunb.backends.jax.guard.programs import type_name
from tpunb.backends.jax.hooks.fast_path import is_placing_arguments
from tpunb.backends.jax.hooks.launching import plain_array
from tpunb.guard.guard import Guard
from tpunb.guard.origins import MODULUS, Kind, Maker, Origin, number_for, share_of_balance
from tpunb.guard.votes import Group, as_group
from tpunb.process.patches import Patches

ORIGIN = "_tpunb_origin"  # the attribute of an array that spans hosts
_OWN_VALUE = "_tpunb_value"  # the attribute of an array that one host has for itself, once it has been read
_NUMBERS_SHOWN = 4


def stamp(outputs: Iterable[Any], maker: Maker) -> None:
    """Gives a program's outputs their origins. They must be plain arrays."""
    for position, array in enumerate(outputs):
        array._tpunb_origin = maker, position


def holders(value: Any) -> Group:
    """The ranks that hold a part of an array."""
    return _holders(plain_array(value).sharding)


def known_origin(value: Any) -> Origin | None:
    return getattr(plain_array(value), ORIGIN, None)


def spans_hosts(array: Any) -> bool:
    """Whether this host holds a part of the array, and others do too."""
    return arrays.is_array(array) and not array.is_fully_addressable and bool(array.sharding.addressable_devices)


def origin_of(value: Any) -> Origin:
    """The origin of anything that a program can take. It reads the value unless that has a stamp."""
    array = plain_array(value)
    if origin := getattr(array, ORIGIN, None):
        return origin
    if spans_hosts(array):  # it was made in a way that no hook sees, so only its replicas can be compared
        digest, balance = _digest_replicas(array, {})
        maker = Maker(Kind.BUILT, type_name(array), (), 0, digest or 0, balance, is_provisional=digest is None)
        stamp([array], maker)
        return maker, 0
    if not arrays.is_array(array) or type(value) is jax.Ref:  # the others can't change
        return _own_value(array), 0
    if not hasattr(array, _OWN_VALUE):
        setattr(array, _OWN_VALUE, _own_value(array))
    return getattr(array, _OWN_VALUE), 0


def _own_value(value: Any) -> Maker:
    """The maker of a number or an array of which each host gives a program its own copy."""
    is_readable = isinstance(value, np.ndarray | np.generic | int | float | complex) or arrays.is_array(value)
    if not is_readable or getattr(value, "dtype", None) == jax.dtypes.float0:  # it holds no data, as with a token
        return Maker(Kind.VALUE, type(value).__name__)
    data = _on_host(value)
    data = data.astype(jax.dtypes.canonicalize_dtype(data.dtype), copy=False)
    if data.size > _NUMBERS_SHOWN:
        shown = type_name(data)
    else:
        shown = f"[{', '.join(map(str, data.flat))}]" if data.ndim else str(data[()])
    return Maker(Kind.VALUE, shown, digest=_digest(data))


def _on_host(value: Any) -> np.ndarray:
    if not arrays.is_array(value):
        return np.asarray(value)
    with jax.transfer_guard_device_to_host("allow"):  # the user's setting is meant for their own code
        return arrays.read(value) if value.sharding.num_devices == 1 else np.asarray(value)


def _digest(data: np.ndarray, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data, seed)


@functools.lru_cache(maxsize=1024)
def _holders(sharding: Any) -> Group:
    return as_group(tuple(sorted({device.process_index for device in sharding.device_set})), jax.process_count())


class _SharedShard(NamedTuple):
    """A shard that this host holds, and other hosts too."""

    device: Any
    number: int  # stands for its place in the array
    ranks: list[int]


@functools.lru_cache(maxsize=1024)
def _shared_shards(sharding: Any, shape: tuple[int, ...]) -> list[_SharedShard]:
    if getattr(getattr(sharding, "spec", None), "unreduced", None):  # its copies are terms of a sum, and may differ
        return []
    ranks: dict[tuple[Any, ...], set[int]] = {}
    ours: dict[tuple[Any, ...], Any] = {}
    rank = jax.process_index()
    for device, index in sharding.devices_indices_map(shape).items():
        place = tuple(part.indices(size) for part, size in zip(index, shape))
        ranks.setdefault(place, set()).add(device.process_index)
        if device.process_index == rank:
            ours.setdefault(place, device)
    shared = [(place, device) for place, device in ours.items() if len(ranks[place]) > 1]
    return [_SharedShard(device, number_for(place), sorted(ranks[place])) for place, device in shared]


def _digest_replicas(array: Any, given: Mapping[Any, Any]) -> tuple[int | None, int]:
    """An array's digest if every host has all of it, and its balance otherwise.

    `given` has the data from which the array was built, by device. Without that, the shards are read back.
    """
    shared = _shared_shards(array.sharding, array.shape)
    if not shared:
        return None, 0
    data = given or {shard.device: shard.data for shard in array.addressable_shards}

    def digest(device: Any, seed: int) -> int:
        return _digest(_on_host(data[device]).astype(array.dtype, copy=False), seed)

    if array.sharding.is_fully_replicated:
        return digest(shared[0].device, 0), 0
    rank = jax.process_index()
    return None, sum(share_of_balance(digest(device, seed), ranks, rank) for device, seed, ranks in shared) % MODULUS


class Builders:
    """Hooks the functions through which hosts build arrays from their own data."""

    def __init__(self, guard: Guard, patches: Patches) -> None:
        from jax._src import array, dispatch
        from jax._src.interpreters import pxla
        from jax._src.lib import xla_client

        self._guard = guard
        patches.wrap(pxla, "batched_device_put", self._put_shards)
        patches.wrap(array, "make_array_from_single_device_arrays", self._join_shards)
        patches.replace(jax, "make_array_from_single_device_arrays", array.make_array_from_single_device_arrays)
        # `device_put` makes a new array object for the same data in these two.
        patches.wrap(dispatch._DeferredShardArg, "result_handler", lambda make, arg, old: _copy(old, make(arg, old)))
        patches.wrap(xla_client, "reorder_shards", lambda make, old, *rest: _copy(old, make(old, *rest)))

    def _put_shards(self, put: Any, aval: Any, sharding: Any, xs: Any, devices: Any, *rest: Any, **options: Any) -> Any:
        array = put(aval, sharding, xs, devices, *rest, **options)
        if not sharding.is_fully_addressable:
            self._stamp_built(array, dict(zip(devices, xs)))
        return array

    def _join_shards(self, join: Any, *args: Any, **options: Any) -> Any:
        array = join(*args, **options)
        self._stamp_built(plain_array(array), {})
        return array

    def _stamp_built(self, array: Any, given: Mapping[Any, Any]) -> None:
        if is_placing_arguments() or not spans_hosts(array):  # the guard has seen a launch's arguments already
            return
        digest, balance = _digest_replicas(array, given)
        stamp([array], self._guard.name_built(type_name(array), _holders(array.sharding), digest, balance))


def _copy(old: Any, new: Any) -> Any:
    """Gives `new` the origin of `old`, and returns it."""
    if (origin := known_origin(old)) and arrays.is_array(new):
        setattr(plain_array(new), ORIGIN, origin)
    return new
