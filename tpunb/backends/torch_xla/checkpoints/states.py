"""Converts a training state to named tensors and other values, and back. The names ignore FSDP's wrappers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from tpunb.backends.casting import loss_in_cast, refuse_loss
from tpunb.backends.torch_xla import tensors
from tpunb.backends.torch_xla.world import world
from tpunb.backends.training import Peers
from tpunb.model.errors import TpunbError

OBJECTS = "(objects)"


class Mismatch(ValueError):
    """The state that was given does not have the structure or the shapes of the state that was saved."""


def _whole_size(shard: Any) -> Any:
    return torch.Size(shard._orig_size if shard.ndim > 1 else [math.prod(shard._orig_size)])


class _Part(torch.Tensor):
    """This rank's rows of a parameter that FSDP v1 has padded and split.

    It subclasses `Tensor` because torch's checkpoint planners accept only tensors.
    """

    def __new__(cls, shard: Any) -> Any:
        return torch.empty(0).as_subclass(cls)

    def __init__(self, shard: Any) -> None:
        self.padded = shard.detach().cpu()
        self._size = _whole_size(shard)
        start = min(world.rank * len(shard), self._size[0])
        self._rows = self.padded[: self._size[0] - start]
        self._chunk = ChunkStorageMetadata(torch.Size([start, *[0] * (shard.ndim - 1)]), self._rows.size())

    def size(self) -> Any:
        return self._size

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        data = TensorWriteData(self._chunk, TensorProperties.create_from_tensor(self._rows), self._size)
        item = WriteItem(MetadataIndex(name, self._chunk.offsets), WriteItemType.SHARD, tensor_data=data)
        return [item] if len(self._rows) else []

    def __create_chunk_list__(self) -> list[Any]:
        return [self._chunk] if len(self._rows) else []

    def __get_tensor_shard__(self, index: Any) -> Any:
        return self._rows


def on_host(tensor: Any) -> Any:
    """Returns a tensor on the CPU. A shard of FSDP v1 becomes a `_Part`, which knows its place in the whole."""
    return _Part(tensor) if hasattr(tensor, "_is_sharded") else tensor.detach().cpu()


def detached(tensor: Any) -> Any:
    """Returns a plain tensor with the same data, which still says whether it is a shard of FSDP v1."""
    plain = tensor.detach()
    if hasattr(tensor, "_is_sharded"):
        plain._is_sharded, plain._orig_size = True, tensor._orig_size
    return plain


def describe(tensor: Any) -> TensorStorageMetadata:
    """Returns what a checkpoint's metadata would say of a tensor."""
    size = _whole_size(tensor) if hasattr(tensor, "_is_sharded") else tensor.size()
    return TensorStorageMetadata(TensorProperties(tensor.dtype), size, [])


def _items(state: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the path and the value of each leaf in nested mappings, lists and tuples."""
    if isinstance(state, Mapping | list | tuple):
        children = state.items() if isinstance(state, Mapping) else enumerate(state)
        for key, child in children:
            yield from _items(child, f"{path}[{key!r}]")
    else:
        yield path, state


def flatten(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a state into its tensors and its other values, both by name. A module's tied weight appears once."""
    found: dict[str, Any] = {}
    objects: dict[str, Any] = {}
    for path, item in _items(state):
        if isinstance(item, torch.nn.Module):
            # The order is reversed so that a tied weight keeps its first name.
            own = {
                id(t): (f"{path}.{tensors.plain_name(name)}", t)
                for name, t in reversed(item.state_dict(keep_vars=True).items())
            }
            found |= {name: value for name, value in own.values() if torch.is_tensor(value)}
        elif isinstance(item, torch.optim.Optimizer):
            names = _parameter_names(state)
            groups = [{key: value for key, value in group.items() if key != "params"} for group in item.param_groups]
            entries = objects[path] = {"groups": groups, "state": []}
            for position, parameter, key, value in tensors.named_state(item):
                owner = names.get(id(parameter), str(position))
                full_name = f"{path}.state{owner}.{key}"
                if torch.is_tensor(value):
                    found[full_name] = value
                    # In place of the tensor, the entry says how `_fresh_state` should allocate it.
                    if not value.is_xla:
                        value = "cpu"
                    elif value.shape == parameter.shape:
                        value = "like parameter"
                    else:
                        value = "device"
                entries["state"].append((owner, key, full_name in found, value))
        elif "_fsdp_shard" in path:
            raise TpunbError(f"state{path} is one rank's part of a weight. Give the module, not its state_dict().")
        elif torch.is_tensor(item):
            found[path or "value"] = tensors.unwrap(item)
        else:
            objects[path] = item.state_dict() if hasattr(item, "load_state_dict") else item
    return found, objects


def saved_once(state: Any) -> dict[str, Any]:
    """Returns the values outside modules and optimizers that each rank has its own copy of, by path."""
    found: dict[str, Any] = {}
    for path, item in _items(state):
        if torch.is_tensor(item) and not hasattr(item, "_is_sharded") and (world.per_chip or not item.is_xla):
            found[path] = tensors.to_numpy(item)
        elif isinstance(item, int | float | str | np.ndarray | np.generic):
            found[path] = item
    return found


def _parameter_names(state: Any) -> dict[int, str]:
    """Maps the `id` of each parameter in the state's modules to its name without wrappers.

    With these names, an optimizer's state finds its parameters even if the model is wrapped in another way.
    """
    modules = ((path, item) for path, item in _items(state) if isinstance(item, torch.nn.Module))
    return {
        id(p): f"{path}.{tensors.plain_name(name)}" for path, module in modules for name, p in module.named_parameters()
    }


def _zeros_like(parameter: Any, dtype: Any) -> Any:
    """Returns zeros with the shape and the sharding of `parameter`."""
    zeros = torch.zeros_like(parameter, dtype=dtype, requires_grad=False)
    if hasattr(parameter, "_is_sharded"):
        zeros._is_sharded, zeros._orig_size = True, parameter._orig_size
    elif not world.per_chip:
        tensors.copy_sharding(parameter, zeros)
    return zeros


def _fresh_state(
    optimizer: Any, path: str, saved: dict[str, Any], names: dict[int, str], stored: dict[str, Any]
) -> dict:
    """Allocates the optimizer state that a checkpoint is loaded into. An optimizer has none before its first step."""
    listed = (p for group in optimizer.param_groups for p in group["params"])
    parameters = {names.get(id(p), str(position)): p for position, p in enumerate(listed)}
    state: dict[Any, dict[str, Any]] = {}
    for owner, key, is_tensor, value in saved["state"]:
        if owner not in parameters:
            raise Mismatch(f"the optimizer state{path} has no parameter {owner}")
        if is_tensor:
            kind = stored[f"{path}.state{owner}.{key}"]
            if value == "like parameter":
                value = _zeros_like(parameters[owner], kind.properties.dtype)
            else:
                value = torch.zeros(kind.size, dtype=kind.properties.dtype).to("cpu" if value == "cpu" else "xla")
        state.setdefault(parameters[owner], {})[key] = value
    return state


def restore(
    like: Any,
    stored: dict[str, Any],
    objects: dict[str, Any],
    load: Callable[[dict], Any],
    peek: Callable[[str], Any],
    peers: Peers,
) -> Any:
    """Fills the modules, optimizers and tensors of `like` in place, and returns the restored state.

    If the checkpoint doesn't fit, it raises before it changes anything. `peek` gives a saved tensor by its name.
    """
    found, own_objects = flatten(like)
    if odd := own_objects.keys() ^ objects.keys():
        raise Mismatch(f"only one of them has state{min(odd)}")
    names, fresh = _parameter_names(like), {}
    for path, item in _items(like):
        if isinstance(item, torch.optim.Optimizer):
            fresh[path] = _fresh_state(item, path, objects[path], names, stored)
            found = {name: tensor for name, tensor in found.items() if not name.startswith(f"{path}.state")}
            listed = [p for group in item.param_groups for p in group["params"]]
            for position, parameter in enumerate(listed):
                prefix = f"{path}.state{names.get(id(parameter), str(position))}"
                found |= {f"{prefix}.{k}": v for k, v in fresh[path].get(parameter, {}).items() if torch.is_tensor(v)}
    if odd := found.keys() ^ stored.keys():
        raise Mismatch(f"only one of them has state{min(odd)}")
    torch_xla.sync(wait=True)
    xm.wait_device_ops()
    targets = {name: on_host(t) if world.per_chip and t.is_xla else t.detach() for name, t in found.items()}
    for name, target in targets.items():
        if target.size() != stored[name].size:
            raise Mismatch(f"state{name} is {list(target.size())}, and was saved as {list(stored[name].size)}")
    cast = [name for name in targets if found[name].dtype != stored[name].properties.dtype]
    losses = [loss_in_cast(f"state{n}", tensors.to_numpy(peek(n)), tensors.numpy_dtype(found[n])) for n in cast]
    refuse_loss(peers, next(filter(None, losses), ""))
    load(dict(targets))
    with torch.no_grad():
        for name, target in targets.items():
            if world.per_chip and found[name].is_xla:
                found[name].copy_(getattr(target, "padded", target))
    torch_xla.sync(wait=True)
    return _rebuild(like, "", objects, fresh)


def _rebuild(like: Any, path: str, objects: dict[str, Any], fresh: dict[str, dict]) -> Any:
    """Returns a state with the structure of `like`, into which the saved values other than tensors are put."""
    if isinstance(like, Mapping):
        return {key: _rebuild(child, f"{path}[{key!r}]", objects, fresh) for key, child in like.items()}
    if isinstance(like, list | tuple):
        children = [_rebuild(child, f"{path}[{n}]", objects, fresh) for n, child in enumerate(like)]
        make = getattr(like, "_make", type(like))  # a named tuple is made from a list with `_make`
        return make(children)
    if path in fresh:
        like.state.clear()
        like.state.update(fresh[path])
        for group, saved in zip(like.param_groups, objects[path]["groups"]):
            group.update(saved)
    elif path in objects and hasattr(like, "load_state_dict"):
        like.load_state_dict(objects[path])
    elif path in objects:
        return objects[path]
    return like
