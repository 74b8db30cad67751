"""JAX's arrays, meshes and shardings, read without launching anything across hosts.

This module is the backend's `ArrayReader`, its `ArrayBuilder` and its `Donation`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from tpunb.arrays.layout import Index, Layout, LayoutKind, MeshInfo, ShardingInfo, Spec
from tpunb.arrays.reader import DeviceArray, LocalShard, is_host_leaf
from tpunb.arrays.reducing.stacks import TINY_BYTES, is_worth_reading
from tpunb.backends.jax import private
from tpunb.backends.jax.finding import OPAQUE, find
from tpunb.backends.jax.reducing.device_stack import ShardOnDevice
from tpunb.backends.jax.reducing.settings import plain_settings
from tpunb.model.hosts import Device

_IS_READY, _IS_DELETED = operator.methodcaller("is_ready"), operator.methodcaller("is_deleted")
_CACHED_BYTES = 128 * 2**10  # below this, a copy that stays costs less than avoiding it
_IN_REF = "_tpunb_is_in_ref"  # the attribute of the only array objects whose values can change


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def contents(value: Any) -> Any:
    """The array that a `jax.Ref` holds at the moment. Any other value is its own contents."""
    if type(value) is not jax.Ref:
        return value
    buffer = private.ref_buffer(value)
    data = private.key_data(buffer) if is_key(buffer) else buffer
    setattr(data, _IN_REF, True)
    private.forget_old_shards(data)
    return buffer


def is_in_ref(data: Any) -> bool:
    """Whether `contents` has given this array, or the keys whose data it is."""
    return hasattr(data, _IN_REF)


def is_key(value: Any) -> bool:
    return not isinstance(value.dtype, np.dtype) and bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


class JaxArray:
    def __init__(self, array: Any) -> None:
        self._array = private.key_data(array) if is_key(array) else array
        self.shape: tuple[int, ...] = self._array.shape
        self.dtype: np.dtype = self._array.dtype
        self._stored = private.stacked_terms(self._array)

    @property
    def is_unreduced(self) -> bool:
        sharding = self._array.sharding
        return isinstance(sharding, NamedSharding) and bool(sharding.spec.unreduced)

    @property
    def is_deleted(self) -> bool:
        return bool(self._array.is_deleted())

    @property
    def is_whole(self) -> bool:
        sharding = self._array.sharding
        has_a_copy = sharding.is_fully_replicated and sharding.addressable_devices and not self.is_unreduced
        return bool(sharding.is_fully_addressable or has_a_copy)

    def is_ready(self) -> bool:
        return not self._array.sharding.addressable_devices or bool(self._stored.is_ready())

    def pieces(self) -> Iterator[tuple[Index, np.ndarray]]:
        if self._array.sharding.is_fully_replicated:
            return ((shard.index, shard.read()) for shard in self.shards()[:1])
        return ((shard.index, shard.read()) for shard in self.shards() if shard.is_first_replica)

    def shards(self) -> list[LocalShard]:
        if self.is_unreduced:
            return self._terms()
        can_reduce, found = math.prod(self.shape) * self.dtype.itemsize > TINY_BYTES and is_on_slice(self._array), []
        for shard in _shards(self._array):
            data, on_device = shard.data, None
            if can_reduce:
                if is_in_ref(data):  # a zoom must not take a ref's later values for those that were inspected
                    data = _twin(data)
                on_device = ShardOnDevice(data, read)
            reader = functools.partial(read, data)
            found.append(LocalShard(shard.device.id, shard.index, shard.replica_id == 0, reader, on_device))
        return found

    def _terms(self) -> list[LocalShard]:
        """The shards of an unreduced array, whose indices and replicas JAX doesn't give."""
        whole, front = layout(self._array), (0,) * (self._stored.ndim - len(self.shape))
        assert whole.mesh
        indices, firsts = whole.indices(), {group[0] for group in whole.mesh.groups(whole.replicated_over)}

        def read_term(data: Any, index: Index | None = None) -> np.ndarray:
            return np.asarray(read(data)[front]) if index is None else read(data, (*front, *index))

        readers = {shard.device.id: functools.partial(read_term, shard.data) for shard in _shards(self._stored)}
        return [LocalShard(d, indices[d], d in firsts, readers[d], term=whole.term_by_device[d]) for d in readers]

    def buffers(self) -> dict[tuple[int, int], int]:
        if self.is_deleted or not is_on_slice(self._array):
            return {}
        ready = self.is_ready()  # asking for the address of a buffer that isn't would wait for it
        return {
            (shard.device.id, shard.data.unsafe_buffer_pointer() if ready else id(shard.data)): size
            for shard in _shards(self._stored)
            if (size := _size_on_device(shard.data))
        }


def _partitions(spec: Any) -> tuple[Any, ...]:
    """After JAX 0.10.0, a spec that is unreduced or reduced refuses to be iterated."""
    return tuple(getattr(spec, "partitions", spec))


def _shards(array: Any) -> list[Any]:
    if array.sharding.num_devices > 1 or not array.is_fully_addressable:
        private.forget_old_shards(array)  # `live_arrays` has those of refs too
        return array.addressable_shards
    # JAX 0.10.0 would keep this list on the array, in a cycle that holds its memory until the next collection.
    return [jax.Shard(*array.devices(), array.sharding, array.shape, array)]


def _size_on_device(data: Any) -> int:
    if jax.default_backend() == "cpu":  # it gives int4 a whole byte, unlike the TPU that it stands for
        return -(-data.size * jax.dtypes.itemsize_bits(data.dtype) // 8)
    return int(data.on_device_size_in_bytes())


def is_on_slice(array: Any) -> bool:
    """Whether the array is in the accelerators' memory, and not in the host's."""
    devices = array.sharding.addressable_devices
    if not devices or (device := next(iter(devices))).platform != jax.default_backend():
        return False
    return array.sharding.memory_kind in (None, device.default_memory().kind)


def readiness(array: Any) -> bool | None:
    """`is_ready` for an array that another thread may delete, after which that would crash. It is then None."""
    # The two calls are chained in C, so that no other thread runs between them.
    return next(map(_IS_READY, itertools.filterfalse(_IS_DELETED, (array,))), None)


def _twin(data: Any) -> Any:
    """Another array object for the same buffer."""
    return jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])


def read(data: Any, index: Any = None) -> np.ndarray:
    """Copies an array that this host holds, or a part of it, to the host's memory."""
    size = math.prod(data.shape) * data.dtype.itemsize
    if index is not None and not is_worth_reading(size):
        try:
            with plain_settings(data):
                return np.asarray(data[index])
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):  # otherwise the host cuts the part out
                raise
    if size > _CACHED_BYTES:  # JAX keeps the copy for as long as the array object lives, so use a second one
        data = _twin(data)
    if jax.transfer_guard_device_to_host.value in (None, "allow"):  # lifting it takes as long as a small read
        whole = np.asarray(data)
    else:
        with jax.transfer_guard_device_to_host("allow"):
            whole = np.asarray(data)
    return whole if index is None else np.asarray(whole[index])


def from_shards(like: Any, shape: tuple[int, ...], dtype: Any, dims: list[int | None], shards: dict[int, Any]) -> Any:
    sharding = like.sharding
    if isinstance(sharding, NamedSharding):
        spec = (*_partitions(sharding.spec), *[None] * like.ndim)
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*(None if dim is None else spec[dim] for dim in dims)))
    devices = {device.id: device for device in sharding.addressable_devices}
    placed = [jax.device_put(values, devices[device]) for device, values in shards.items()]
    return jax.make_array_from_single_device_arrays(shape, sharding, placed, dtype=jax.dtypes.canonicalize_dtype(dtype))


def leaves(value: Any, depth: int = 3, skim: bool = False) -> list[tuple[str, Any]]:
    """The arrays in `value`, with their paths.

    `skim` passes over long containers with no array at either end, such as a corpus.
    """
    return [(path, contents(leaf)) for path, leaf in find(value, _is_jax_leaf, depth, skim)]


def host_leaves(value: Any) -> list[tuple[str, np.ndarray]]:
    return [(path, np.asarray(leaf)) for path, leaf in find(value, is_host_leaf, depth=3, skim=True)]


def empty_leaves(value: Any) -> list[tuple[str, Layout]]:
    return [(path, _empty_layout(leaf)) for path, leaf in find(value, _is_empty, depth=3, skim=True)]


def _is_empty(leaf: Any) -> bool:
    kind = type(leaf)
    is_numpy = issubclass(kind, np.ndarray) or kind.__name__ == "TypedNdArray"  # JAX's, and not always a subclass
    return issubclass(kind, jax.core.Tracer) or (is_numpy and leaf.dtype == jax.dtypes.float0)


def _empty_layout(leaf: Any) -> Layout:
    describe = functools.partial(Layout, tuple(leaf.shape), _dtype_name(leaf.dtype), 0)
    if isinstance(leaf, jax.core.Tracer):
        return describe(LayoutKind.UNKNOWN, problem="a tracer, which stands for an array inside a transformation")
    return describe(LayoutKind.CPU, problem="the gradient of integers, which has no values")


def _dtype_name(dtype: Any) -> str:
    return "float0" if dtype == jax.dtypes.float0 else str(dtype)


def _is_jax_leaf(leaf: Any) -> bool:
    return not issubclass(type(leaf), OPAQUE) and (is_array(contents(leaf)) or isinstance(leaf, jax.ShapeDtypeStruct))


@functools.lru_cache(maxsize=64)
def mesh_info(mesh: Mesh | AbstractMesh) -> MeshInfo:
    names = tuple(map(str, mesh.axis_names))
    ids = tuple(device.id for device in mesh.devices.flat) if isinstance(mesh, Mesh) else ()
    explicit, manual = (
        tuple(name for name, kind in zip(names, mesh.axis_types) if kind == wanted)
        for wanted in (AxisType.Explicit, AxisType.Manual)
    )
    return MeshInfo(names, tuple(mesh.axis_sizes), ids, explicit, manual)


def spec_of(sharding: NamedSharding, rank: int = 0) -> Spec:
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in _partitions(sharding.spec)]
    spec = [tuple(str(axis) for axis in entry if axis in sharding.mesh.axis_names) for entry in entries]
    return (*spec, *[()] * (rank - len(spec)))


def layout(leaf: Any) -> Layout:
    leaf = contents(leaf)
    abstract = not is_array(leaf)
    return _layout(tuple(leaf.shape), leaf.dtype, leaf.sharding, abstract, not abstract and leaf.is_deleted())


@functools.lru_cache(maxsize=1024)  # the arrays of a model have few layouts between them
def _layout(shape: tuple[int, ...], dtype: Any, sharding: Any, abstract: bool, deleted: bool) -> Layout:
    is_number = isinstance(dtype, np.dtype) and dtype != jax.dtypes.float0
    bits = jax.dtypes.itemsize_bits(dtype) if is_number else dtype.itemsize * 8
    describe = functools.partial(Layout, shape, _dtype_name(dtype), bits, abstract=abstract, deleted=deleted)
    if sharding is None:
        return describe(LayoutKind.UNPLACED)
    if not abstract and next(iter(sharding.device_set)).platform != jax.default_backend():
        return describe(LayoutKind.CPU)  # its devices' ids are not those of chips
    if sharding.memory_kind not in (None, "device"):
        describe = functools.partial(describe, host_memory_kind=sharding.memory_kind)
    if isinstance(sharding, NamedSharding):
        spec, names = sharding.spec, sharding.mesh.axis_names
        return describe(
            LayoutKind.NAMED,
            mesh_info(sharding.mesh),
            spec_of(sharding, len(shape))[: len(shape)],
            unreduced=tuple(str(name) for name in names if name in spec.unreduced),
            reduced=tuple(str(name) for name in names if name in spec.reduced),
            reduction=getattr(getattr(spec, "unreduced_kind", None), "name", "sum"),  # older JAX has only sums
        )
    placed = tuple((device.id, index) for device, index in sharding.devices_indices_map(shape).items())
    return describe(LayoutKind.SINGLE if len(placed) == 1 else LayoutKind.COMPILER, placed=placed)


def as_array(value: Any) -> DeviceArray | None:
    value = contents(value)
    return JaxArray(value) if is_array(value) else None


def as_record(value: Any, devices: Mapping[int, Device]) -> Any:
    if isinstance(value, jax.Device):
        if value.platform == jax.default_backend():
            return devices[value.id]
        return Device(value.id, value.process_index, value.process_index, value.device_kind)
    if isinstance(value, Mesh | AbstractMesh):
        return mesh_info(value)
    if isinstance(value, NamedSharding):
        return ShardingInfo(str(value.spec), mesh_info(value.mesh), spec_of(value))
    if isinstance(value, jax.ShapeDtypeStruct):
        return layout(value)
    return ShardingInfo(repr(value)) if isinstance(value, Sharding) else None


def mesh(value: Any) -> MeshInfo | None:
    for candidate in (value, *(leaf.sharding for _, leaf in leaves(value))):
        mesh = candidate.mesh if isinstance(candidate, NamedSharding) else candidate
        if isinstance(mesh, Mesh):
            return mesh_info(mesh)
    return None


def map_leaves(function: Callable[[str, Any], Any], value: Any) -> Any:
    return jax.tree_util.tree_map_with_path(lambda path, leaf: function(jax.tree_util.keystr(path), leaf), value)


def abstract(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)


def live_arrays() -> list[DeviceArray]:
    return [JaxArray(array) for array in jax.live_arrays()]


def holds_donated(value: Any) -> bool:
    return any(is_array(leaf) and leaf.is_deleted() for _, leaf in leaves(value, skim=True))


def signature(value: Any) -> Hashable:
    return tuple((path, leaf.shape, str(leaf.dtype)) for path, leaf in leaves(value, skim=True))


def to_numpy(leaf: Any) -> np.ndarray:
    return np.asarray(leaf)
