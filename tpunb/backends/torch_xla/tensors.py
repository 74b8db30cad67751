"""Describes XLA tensors, and the modules and optimizers that hold them, as plain records."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

from tpunb.arrays.layout import STAND_IN_AXIS, Index, Layout, LayoutKind, MeshInfo, Spec, bounds
from tpunb.arrays.reader import LocalShard, is_host_leaf
from tpunb.backends.torch_xla.world import world
from tpunb.planning.hlo.groups import device_order

_SKIMMED_LENGTH = 10_000  # no model has as many tensors
_WRAPPERS = re.compile(r"(?:_orig_module|_fsdp_wrapped_module|_fpw_module|_fsdp_shard)\.")


def plain_name(name: str) -> str:
    """Returns the name that a parameter or module had before FSDP wrapped it."""
    return _WRAPPERS.sub("", name.replace("_FSDP_SHARD_SEPARATOR_", "."))


def copy_sharding(source: Any, target: Any) -> None:
    """Under SPMD, shards `target` as `source` is sharded."""
    if sharding := torch_xla._XLAC._get_xla_op_sharding(source):
        torch_xla._XLAC._xla_mark_sharding(target, sharding)


def is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "xla"


def unwrap(tensor: Any) -> Any:
    """Returns the tensor inside an `XLAShardedTensor`. Any other value is returned as it is."""
    return tensor.global_tensor if isinstance(tensor, xs.XLAShardedTensor) else tensor


def numpy_dtype(tensor: Any) -> np.dtype:
    name = str(tensor.dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def to_numpy(value: Any) -> np.ndarray:
    """Converts a value to a NumPy array. A tensor goes through its bytes, as `numpy()` refuses types like bfloat16."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = unwrap(value).detach().cpu().contiguous()
    return tensor.reshape(-1).view(torch.uint8).numpy().view(numpy_dtype(tensor)).reshape(tensor.shape)


def is_pending(tensor: Any) -> bool:
    """Returns whether the tensor's computation has been recorded but has not run yet."""
    return bool(torch_xla._XLAC._check_tensor_need_materialization([tensor])[0])


def settle(tensor: Any) -> Any:
    """Runs the tensor's pending computation, and returns it unwrapped. Until then it has no sharding or shards."""
    tensor = unwrap(tensor)
    if is_pending(tensor):
        torch_xla.sync(wait=True)
    return tensor


def named_state(optimizer: Any) -> Iterator[tuple[int, Any, str, Any]]:
    """Yields each entry of an optimizer's state, as the parameter's position, the parameter, a name and a value.

    State that has the shape of an FSDP v1 shard is marked as sharded too.
    """
    for position, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        for name, value in optimizer.state.get(parameter, {}).items():
            if hasattr(parameter, "_is_sharded") and is_on_device(value) and value.shape == parameter.shape:
                value._is_sharded, value._orig_size = True, parameter._orig_size  # as FSDP marks its parameters
            yield position, parameter, name, value


def host_leaves(value: Any) -> list[tuple[str, np.ndarray]]:
    """The CPU tensors and NumPy arrays inside `value`, without copying them."""
    return [(path, _as_view(leaf)) for path, leaf in leaves(value, is_wanted=_is_on_host)]


def _is_on_host(leaf: Any) -> bool:
    if type(leaf) not in (torch.Tensor, torch.nn.Parameter):  # a subclass may have no data, as a lazy parameter
        return is_host_leaf(leaf)
    name = str(leaf.dtype).removeprefix("torch.")
    is_dense = leaf.layout == torch.strided and not leaf.is_nested
    return leaf.device.type == "cpu" and is_dense and (hasattr(np, name) or hasattr(ml_dtypes, name))


def _as_view(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, torch.Tensor):
        return np.asarray(leaf)
    tensor = leaf.detach().resolve_conj().resolve_neg()
    if numpy_dtype(tensor).type.__module__ != "ml_dtypes":
        return tensor.numpy()
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]  # `numpy()` refuses bfloat16
    return tensor.view(bits).numpy().view(numpy_dtype(tensor))


def leaves(
    value: Any, depth: int = 8, is_wanted: Callable[[Any], bool] = is_on_device, skim: bool = False
) -> list[tuple[str, Any]]:
    """Returns the path and the tensor for each XLA tensor inside `value`, down to `depth` levels of nesting."""
    children: Any = ()
    if is_wanted(value):
        return [("", value)]
    if isinstance(value, torch.nn.Module):
        named = itertools.chain(value.named_parameters(), value.named_buffers())
        children = ((f".{plain_name(name)}", tensor) for name, tensor in named)
    elif isinstance(value, torch.optim.Optimizer):
        children = ((f".state[{position}].{name}", state) for position, _, name, state in named_state(value))
    elif isinstance(value, Mapping):
        for key, child in value.items():
            if is_on_device(child) and "_fsdp_shard" in str(key):
                child._is_sharded = True  # state_dict() drops FSDP's mark
        children = ((f"[{plain_name(key) if isinstance(key, str) else key!r}]", child) for key, child in value.items())
    elif isinstance(value, list | tuple) and not (skim and len(value) > _SKIMMED_LENGTH):
        children = ((f"[{position}]", child) for position, child in enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = ((f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value))
    if not depth:
        return []
    return [(step + path, leaf) for step, child in children for path, leaf in leaves(child, depth - 1, is_wanted, skim)]


def across_copies(mesh: MeshInfo) -> MeshInfo:
    """Adds an axis for the hosts in a simulation, where each host has its own copy of the mesh."""
    if world.copies == 1:
        return mesh
    ids = tuple(copy * len(world.local_ids) + device for copy in range(world.copies) for device in mesh.device_ids)
    return MeshInfo((STAND_IN_AXIS, *mesh.axis_names), (world.copies, *mesh.axis_sizes), ids)


def mesh_info(mesh: Any) -> MeshInfo:
    names = mesh.axis_names or [f"axis{n}" for n in range(len(mesh.mesh_shape))]
    return MeshInfo(tuple(names), tuple(mesh.mesh_shape), tuple(map(int, mesh.device_ids)))


def default_mesh() -> MeshInfo:
    """Returns the global mesh under SPMD if one is set, and otherwise a mesh with all devices along one axis."""
    if not world.per_chip and (mesh := xs.get_global_mesh()) is not None:
        return mesh_info(mesh)
    count = world.count if world.per_chip else xr.global_runtime_device_count()
    return MeshInfo(("fsdp" if world.per_chip else "devices",), (count,), tuple(range(count)))


def _axes_giving(mesh: MeshInfo, tile_of: dict[int, int]) -> tuple[str, ...] | None:
    """Returns the mesh axes, major first, that give each device the tile that `tile_of` says. None if no axes do."""
    positions, sizes = mesh.positions(), mesh.shape
    long_axes = [axis for axis in mesh.axis_names if sizes[axis] > 1]

    def tile_at(position: Mapping[str, int], axes: tuple[str, ...]) -> int:
        tile = 0
        for axis in axes:
            tile = tile * sizes[axis] + position[axis]
        return tile

    for count in range(len(long_axes) + 1):
        for axes in itertools.permutations(long_axes, count):
            if {device: tile_at(position, axes) for device, position in positions.items()} == tile_of:
                return axes
    return None


@functools.lru_cache(maxsize=256)
def read_sharding(text: str, rank: int, mesh: MeshInfo) -> tuple[MeshInfo, Spec]:
    """Converts the XLA sharding text of a tensor with `rank` dimensions to a mesh and a partition spec.

    XLA records only the tiles, without axis names. If the tiles lie along the axes of `mesh`, those axes are used.
    Otherwise a mesh is made up from the tiles.
    """
    match = re.search(r"devices=\[([\d,]+)\](\S+?)[ }]", text)
    if not match:
        return mesh, ((),) * rank
    tiles = tuple(map(int, match[1].split(",")))
    ids = device_order(match[2], math.prod(tiles)).reshape(-1).tolist()
    places = np.unravel_index(range(len(ids)), tiles)
    spec = [_axes_giving(mesh, dict(zip(ids, places[dim].tolist()))) for dim in range(rank)]
    if None not in spec:
        return mesh, tuple(axes or () for axes in spec)
    names = [f"tiles{dim}" if dim < rank else "copies" for dim in range(len(tiles))]
    kept = {name: size for name, size in zip(names, tiles) if size > 1}
    tile_mesh = MeshInfo(tuple(kept), tuple(kept.values()), tuple(ids))
    return tile_mesh, tuple((name,) if name in kept else () for name in names[:rank])


def layout(leaf: Any) -> Layout:
    """Returns how a tensor is laid out over the devices. Any pending computation of it is run first."""
    tensor = settle(leaf)
    shape, dtype, bits = tuple(tensor.shape), numpy_dtype(tensor).name, 8 * tensor.element_size()
    if not world.per_chip:
        mesh, spec = read_sharding(torch_xla._XLAC._get_xla_sharding_spec(tensor), len(shape), default_mesh())
        return Layout(shape, dtype, bits, LayoutKind.NAMED, across_copies(mesh), spec)
    if hasattr(tensor, "_is_sharded"):
        spec = (("fsdp",), *[()] * (len(shape) - 1))
        return Layout((shape[0] * world.count, *shape[1:]), dtype, bits, LayoutKind.NAMED, default_mesh(), spec)
    return Layout(shape, dtype, bits, LayoutKind.SINGLE, placed=((world.local_ids[0], (slice(None),) * len(shape)),))


class XlaTensor:
    """An XLA tensor, behind the interface through which tpunb reads the arrays of any backend."""

    is_deleted = is_unreduced = False

    def __init__(self, tensor: Any) -> None:
        self._tensor, self._layout = unwrap(tensor), layout(tensor)
        self.shape, self.dtype = self._layout.shape, numpy_dtype(tensor)
        self._indices = self._layout.indices()

    def _firsts(self, devices: Any) -> set[int]:
        """Returns, for each distinct part of the tensor, the lowest of `devices` that holds that part."""
        descending = sorted(devices)[::-1]  # so that the lowest device is the last to be stored
        holders = {bounds(self._indices[device], self.shape): device for device in descending}
        return set(holders.values())

    @property
    def is_whole(self) -> bool:
        """Whether this process's devices hold every part of the tensor."""
        return len(self._firsts(world.local_ids)) == len(self._firsts(self._indices))

    def is_ready(self) -> bool:
        return True

    def pieces(self) -> Iterator[tuple[Index, np.ndarray]]:
        wanted = self._firsts(world.local_ids if self.is_whole else self._indices)
        return ((shard.index, shard.read()) for shard in self.shards() if shard.device in wanted)

    def shards(self) -> list[LocalShard]:
        @functools.cache
        def copies() -> dict[int, Any]:
            if world.per_chip or math.prod(self._layout.ways) == 1:
                return dict.fromkeys(world.local_ids, self._tensor.detach().cpu())
            offset = world.local_ids[0] if world.copies > 1 else 0
            shards = xs.wrap_if_sharded(self._tensor.detach()).local_shards
            return {offset + int(shard.shard_device.partition(":")[2]): shard.data for shard in shards}

        def read(device: int, index: Any = ...) -> np.ndarray:
            unpadded = tuple(slice(stop - start) for start, stop in bounds(self._indices[device], self.shape))
            return np.asarray(to_numpy(copies()[device])[unpadded][index])

        firsts = self._firsts(self._indices)
        return [LocalShard(d, self._indices[d], d in firsts, functools.partial(read, d)) for d in world.local_ids]

    def buffers(self) -> dict[tuple[int, int], int]:
        (handle,) = torch_xla._XLAC._get_tensors_handle([self._tensor])
        return {(device, handle): self._layout.shard_bytes for device in world.local_ids if self._layout.shard_bytes}
