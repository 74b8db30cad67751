"""torch's tensors, modules and optimizers, for copies in memory. This module is the backend's `Copying`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from torch_xla.debug import metrics

from tpunb.backends.capabilities import Mutability, Shards
from tpunb.backends.torch_xla import tensors
from tpunb.backends.torch_xla.world import world
from tpunb.transport.serialization import pack, unpack

_WORK = ("ExecuteTime", "ExecuteReplicatedTime", "TransferToDeviceTime")  # torch_xla's counts of it


class _Data:
    """The numbers of a tensor on the devices, apart from the tensor's type and attributes."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.shape = tensor, tensor.shape


class _Description(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    sharding: str  # as XLA writes it


def _is_split(sharding: str) -> bool:
    return "devices=" in sharding


def describe_array(value: Any) -> _Description | None:
    if type(value) is not _Data:
        return None
    tensor = tensors.settle(value.tensor)
    xm.wait_device_ops()  # a look at a result while its program's thread is filling it in can crash the process
    sharding = "" if world.per_chip else torch_xla._XLAC._get_xla_sharding_spec(tensor)
    return _Description(tuple(tensor.shape), tensor.dtype, sharding)


def mark_of(array: _Data) -> Hashable:
    """A change through `.data` leaves no trace on a tensor. So a mark holds only until the devices next do anything."""
    work = tuple((metrics.metric_data(name) or (0,))[0] for name in _WORK)
    return work, array.tensor._version, *torch_xla._XLAC._get_tensors_handle([array.tensor])


def local_bytes(array: _Data) -> int:
    if world.per_chip:
        return array.tensor.numel() * array.tensor.element_size()
    layout = tensors.layout(array.tensor)
    return layout.shard_bytes * min(len(world.local_ids), math.prod(layout.ways))


def shards_of(values: Sequence[_Data], overlaps: bool) -> list[Shards]:
    """torch_xla has no copy to the host that doesn't wait, so with `overlaps` all tensors are read at once."""
    found: list[Shards] = []
    for value in values:
        tensor = value.tensor.detach()
        if world.per_chip or not _is_split(torch_xla._XLAC._get_xla_sharding_spec(tensor)):
            found.append({"": functools.partial(tensors.to_numpy, tensor.cpu() if overlaps else tensor)})
        else:
            shards = xs.wrap_if_sharded(tensor).local_shards
            found.append({str(shard.indices): functools.partial(tensors.to_numpy, shard.data) for shard in shards})
    return found


def _from_bytes(data: np.ndarray, dtype: Any, shape: Sequence[int]) -> Any:
    return torch.from_numpy(data).view(dtype).reshape(shape) if data.size else torch.empty(shape, dtype=dtype)


def build(description: _Description, read: Callable[[Hashable], np.ndarray]) -> _Data:
    shape, dtype, sharding = description
    if not _is_split(sharding):
        return _Data(_from_bytes(read(""), dtype, shape).to("xla"))
    mesh, spec = tensors.read_sharding(sharding, len(shape), tensors.default_mesh())
    is_even = all(size % math.prod(mesh.shape[axis] for axis in axes) == 0 for size, axes in zip(shape, spec))
    # A program's result can't be split unevenly, so such a tensor starts on the host.
    tensor = torch.zeros(shape, dtype=dtype, device="xla") if is_even else torch.zeros(shape, dtype=dtype).to("xla")
    grid = xs.Mesh(np.array(mesh.device_ids), mesh.axis_sizes, mesh.axis_names)
    sharded = xs.mark_sharding(tensor, grid, tuple(axes or None for axes in spec))
    torch_xla.sync(wait=True)
    shards = sharded.local_shards
    for shard in shards:
        shard.data = _from_bytes(read(str(shard.indices)), dtype, shard.data.shape)
    sharded.load_local_shards_(shards)
    return _Data(sharded.global_tensor)


def device_id(value: Any) -> None:
    """A process names its devices in the same way after a restart."""


def device(key: Any) -> Any:
    raise LookupError(key)


def mutability(value: Any) -> tuple[Mutability, Hashable]:
    if issubclass(type(value), torch.Tensor):
        is_weight = value.requires_grad and value.is_leaf or isinstance(value, torch.nn.Parameter)
        return Mutability.HOLDER if is_weight else Mutability.NONE, (tuple(value.shape), value.dtype, value.device.type)
    holders = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
    return Mutability.HOLDER if issubclass(type(value), holders) else Mutability.NONE, None


def overwrite(target: Any, source: Any) -> None:
    if isinstance(target, torch.Tensor):
        target.data = source.data
        target.requires_grad_(source.requires_grad)
    vars(target).update(vars(source))


def _tensor(data: Any, is_parameter: bool, requires_grad: bool, attributes: dict[str, Any]) -> Any:
    tensor = data.tensor if isinstance(data, _Data) else _from_bytes(*data)
    tensor = torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _optimizer(kind: Any, groups: list[dict], rest: dict[str, Any]) -> Any:
    optimizer = kind.__new__(kind)
    optimizer.__setstate__({"param_groups": groups, **rest})
    return optimizer


def reduce(value: Any) -> Any:
    if issubclass(type(value), torch.optim.Optimizer):  # with its parameters first, since a new one has no state
        rest = value.__getstate__()
        return _optimizer, (type(value), rest.pop("param_groups"), rest)
    if not issubclass(type(value), torch.Tensor) or value.layout != torch.strided:
        return None
    if isinstance(value, xs.XLAShardedTensor):
        return xs.wrap_if_sharded, (value.global_tensor,)
    if value.is_xla:
        data: Any = _Data(value)
    else:
        data = tensors.to_numpy(value).reshape(-1).view(np.uint8), value.dtype, tuple(value.shape)
    return _tensor, (data, isinstance(value, torch.nn.Parameter), value.requires_grad, dict(vars(value)))


def features_of(value: Any) -> None:
    """torch has nothing that a function's likeness needs help with."""


def carry(value: Any, what: str, reduce: Callable[[Any], Any]) -> Callable[[], Any]:
    return functools.partial(unpack, pack(value, what, reduce).copy(), what)
