"""JAX's arrays and refs, and Flax's NNX objects, for copies in memory. This module is the backend's `Copying`."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format

from tpunb.arrays.layout import bounds
from tpunb.backends.capabilities import Mutability, Shards
from tpunb.backends.jax import arrays, private
from tpunb.backends.jax.guard import stamps
from tpunb.backends.jax.hooks.launching import plain_array
from tpunb.backends.jax.memory.parking import home_of
from tpunb.backends.jax.planning import pickling
from tpunb.model.errors import TpunbError
from tpunb.process.log import logger
from tpunb.process.machine.growth import GrowthWatch

_MARK = "_tpunb_mark"
_marks = itertools.count()
_keras_layers: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()  # as last saved
_pinned_growth = GrowthWatch()  # a TPU's runtime has been reported to keep pinned memory for good
_TOLD_BY_REPR = {"AbstractMesh", "PartitionSpec", "P", "Device", "PyTreeDef", "Layout", "UnspecifiedValue"}
_LEAK_NOTE = (
    "The worker keeps growing with each copy through pinned memory. From now on, copies go through ordinary memory, "
    "and each waits for the devices."
)


class _Description(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    sharding: Any
    is_weak: bool
    is_committed: bool
    key_impl: Any  # if the array is the data of PRNG keys
    layout: Any  # unless it is the default


def describe_array(value: Any) -> _Description | None:
    if not (issubclass(type(value), jax.Array) or type(value).__name__ in ("ArrayImpl", "PRNGKeyArray")):
        return None
    data = plain_array(value)
    if not arrays.is_array(data):
        raise TpunbError("it holds a tracer that has leaked from a jitted function")
    if data.is_deleted():
        raise TpunbError("it holds an array that has been deleted or donated")
    if getattr(getattr(value.sharding, "spec", None), "unreduced", None):
        raise TpunbError("it holds an array that is unreduced")
    impl = jax.random.key_impl(value) if arrays.is_key(value) else None
    home = home_of(data)
    layout = private.chosen_layout(home)
    # A mere use of a ref changes both in its array, and neither counts there.
    is_weak, is_committed = (False, True) if arrays.is_in_ref(data) else (data.weak_type, home.committed)
    return _Description(data.shape, data.dtype, home.sharding, is_weak, is_committed, impl, layout)


def mark_of(array: Any) -> Hashable:
    data = plain_array(array)
    if arrays.is_in_ref(data) and data.sharding.addressable_devices:
        data = data.addressable_data(0)  # JAX keeps this object until a program uses the ref
    if not hasattr(data, _MARK):
        setattr(data, _MARK, next(_marks))
    return getattr(data, _MARK)


@functools.lru_cache(maxsize=1024)
def _distinct_shards(sharding: Any, shape: tuple[int, ...]) -> dict[Hashable, Any]:
    """For each part of an array that this host holds, one device that has it."""
    return {bounds(index, shape): device for device, index in sharding.addressable_devices_indices_map(shape).items()}


def local_bytes(array: Any) -> int:
    data = plain_array(array)
    count = len(_distinct_shards(data.sharding, data.shape))
    return count * math.prod(data.sharding.shard_shape(data.shape)) * data.dtype.itemsize


def shards_of(values: Sequence[Any], overlaps: bool) -> list[Shards]:
    found = []
    for data in map(plain_array, values):
        by_device = {shard.device: shard.data for shard in data.addressable_shards}
        found.append({place: by_device[one] for place, one in _distinct_shards(data.sharding, data.shape).items()})
    if overlaps and found:
        if not _may_pin(sum(map(local_bytes, values))):
            return [{place: _read_now(shard) for place, shard in shards.items()} for shards in found]
        found = in_pinned_memory(found)
    return [{place: functools.partial(_read, shard) for place, shard in shards.items()} for shards in found]


def _may_pin(nbytes: int) -> bool:
    if not _pinned_growth.has_found_leak:
        _pinned_growth.note_use(nbytes)
        if _pinned_growth.has_found_leak:
            logger.warning("%s It has kept %d bytes.", _LEAK_NOTE, _pinned_growth.kept_bytes)
            print(_LEAK_NOTE, file=sys.stderr)
    return not _pinned_growth.has_found_leak


def in_pinned_memory(found: list[dict[Hashable, Any]]) -> list[dict[Hashable, Any]]:
    """The runtime makes these copies in the order of the device's work, so a later donation waits for them."""
    targets = [{place: _in_host_memory(shard.device) for place, shard in shards.items()} for shards in found]
    with jax.set_mesh(None):
        return jax.device_put(found, targets, may_alias=False)


@functools.cache
def _in_host_memory(device: Any) -> Any:
    has_pinned = any(memory.kind == "pinned_host" for memory in device.addressable_memories())
    make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
    return make(device, memory_kind="pinned_host" if has_pinned else None)


def _read(shard: Any) -> np.ndarray:
    with jax.transfer_guard_device_to_host("allow"):  # the user's setting is meant for their own code
        return arrays.read(shard)


def _read_now(shard: Any) -> Callable[[], np.ndarray]:
    values = _read(shard)  # on a CPU this is a view, whose buffer the runtime then refuses to overwrite
    return lambda: values


def build(description: _Description, read: Callable[[Hashable], np.ndarray]) -> Any:
    shape, dtype, sharding = description[:3]

    @functools.cache
    def shard(place: Any) -> np.ndarray:
        return read(place).view(dtype).reshape([stop - start for start, stop in place])

    with jax.set_mesh(None), jax.enable_x64(True), jax.transfer_guard_host_to_device("allow"):
        target = Format(description.layout, sharding) if description.layout else sharding
        array = jax.make_array_from_callback(shape, target, lambda index: shard(bounds(index, shape)), dtype=dtype)
        if description.is_weak or not description.is_committed:
            origin, array = (
                stamps.known_origin(array),
                private.retyped(array, description.is_weak, description.is_committed),
            )
            if origin:
                setattr(array, stamps.ORIGIN, origin)
        if description.key_impl is not None:
            array = jax.random.wrap_key_data(array, impl=description.key_impl)
    return array


def device_id(value: Any) -> Hashable | None:
    if type(value) is not jax.Device:
        return None
    return value.id if value.platform == jax.default_backend() else f"{value.platform}:{value.id}"


def device(key: Any) -> Any:
    platform, _, number = str(key).rpartition(":")
    return _devices(platform or None)[int(number)]


@functools.cache
def _devices(platform: str | None) -> dict[int, Any]:
    return {one.id: one for one in jax.devices(platform)}


def mutability(value: Any) -> tuple[Mutability, Hashable]:
    if type(value) is jax.Ref:
        return Mutability.ARRAY, (value.shape, str(value.dtype))
    if nnx := sys.modules.get("flax.nnx"):
        if issubclass(type(value), nnx.Variable):  # outside a module, as in a `State`, it is used like an array
            return Mutability.PART, getattr(value.get_raw_value(), "shape", None)
        if issubclass(type(value), nnx.Pytree):
            return Mutability.HOLDER, None
    return Mutability.NONE, None


def overwrite(target: Any, source: Any) -> None:
    if mutability(target)[0] is Mutability.PART:
        target.__setstate__(source.__getstate__())
    else:
        vars(target).clear()
        vars(target).update(vars(source))


def reduce(value: Any) -> Any:
    if type(value) is jax.Ref:
        aval: Any = value.aval
        return private.ref_around, (arrays.contents(value), aval.inner_aval.weak_type, aval.memory_space, aval.kind)
    if (keras := sys.modules.get("keras")) and isinstance(value, getattr(keras, "Layer", ())):
        return _reduce_keras(value)
    return private.reduce_jitted(value)


def _reduce_keras(layer: Any) -> Any:
    """Keras pickles a model by saving it, with the time of day. An unchanged one must not count as a new value."""
    optimizer = getattr(layer, "optimizer", None)
    variables = [*layer.variables, *getattr(optimizer, "variables", ())]
    state = id(optimizer), [(mark_of(one.value), one.trainable) for one in variables]
    if layer not in _keras_layers or _keras_layers[layer][0] != state:
        _keras_layers[layer] = state, layer.__reduce__()
    return _keras_layers[layer][1]


def features_of(value: Any) -> Sequence[Any] | None:
    if type(value).__name__ == "PjitFunction":
        return value.__wrapped__, private.jit_options(value)
    if isinstance(value, jax.sharding.Mesh):
        return repr(value), value.device_ids.tobytes()
    if isinstance(value, jax.NamedSharding):
        return repr(value), value.mesh
    return [repr(value)] if type(value).__name__ in _TOLD_BY_REPR or isinstance(value, jax.sharding.Sharding) else None


def carry(value: Any, what: str, reduce: Callable[[Any], Any]) -> Callable[[], Any]:
    return pickling.carry(value, what, reduce).open
