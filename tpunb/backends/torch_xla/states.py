"""A training state as named tensors and other values, whatever wraps its modules."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from tpunb.backends.torch_xla import tensors
from tpunb.backends.torch_xla.world import world
from tpunb.model.errors import TpunbError

OBJECTS = "(objects)"


class Mismatch(Exception):
    pass


class _Part(torch.Tensor):
    """This rank's rows of a parameter that FSDP v1 has padded and split. torch's planners take only tensors."""

    def __new__(cls, shard: Any) -> Any:
        return torch.empty(0).as_subclass(cls)

    def __init__(self, shard: Any) -> None:
        self.padded = shard.detach().cpu()
        self._size = torch.Size(shard._orig_size if shard.ndim > 1 else [math.prod(shard._orig_size)])
        start = min(world.rank * len(shard), self._size[0])
        self._rows = self.padded[: self._size[0] - start]
        self._chunk = ChunkStorageMetadata(torch.Size([start, *[0] * (shard.ndim - 1)]), self._rows.size())

    def size(self) -> Any:
        return self._size

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        data = TensorWriteData(self._chunk, TensorProperties.create_from_tensor(self._rows), self._size)
        item = WriteItem(MetadataIndex(name, self._chunk.offsets), WriteItemType.SHARD, tensor_data=data)
        return [item] * bool(len(self._rows))

    def __create_chunk_list__(self) -> list[Any]:
        return [self._chunk] * bool(len(self._rows))

    def __get_tensor_shard__(self, index: Any) -> Any:
        return self._rows


def on_host(tensor: Any) -> Any:
    return _Part(tensor) if hasattr(tensor, "_is_sharded") else tensor.detach().cpu()


def _items(state: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(state, Mapping | list | tuple):
        for key, child in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _items(child, f"{path}[{key!r}]")
    else:
        yield path, state


def flatten(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its tensors, and everything else. A tied weight appears once."""
    found: dict[str, Any] = {}
    objects: dict[str, Any] = {}
    for path, item in _items(state):
        if isinstance(item, torch.nn.Module):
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
                if torch.is_tensor(value):
                    found[f"{path}.state{owner}.{key}"] = value
                    value = (
                        ("like parameter" if value.shape == parameter.shape else "device") if value.is_xla else "cpu"
                    )
                entries["state"].append((owner, key, f"{path}.state{owner}.{key}" in found, value))
        elif "_fsdp_shard" in path:
            raise TpunbError(f"state{path} is one rank's part of a weight. Give the module, not its state_dict().")
        elif torch.is_tensor(item):
            found[path or "value"] = tensors.unwrap(item)
        else:
            objects[path] = item.state_dict() if hasattr(item, "load_state_dict") else item
    return found, objects


def saved_once(state: Any) -> dict[str, Any]:
    """What each rank has for itself, outside modules and optimizers."""
    found: dict[str, Any] = {}
    for path, item in _items(state):
        if torch.is_tensor(item) and not hasattr(item, "_is_sharded") and (world.per_chip or not item.is_xla):
            found[path] = tensors.to_numpy(item)
        elif isinstance(item, int | float | str | np.ndarray | np.generic):
            found[path] = item
    return found


def _parameter_names(state: Any) -> dict[int, str]:
    """So that an optimizer's state finds its parameters also when the model is wrapped in another way."""
    modules = ((path, item) for path, item in _items(state) if isinstance(item, torch.nn.Module))
    return {
        id(p): f"{path}.{tensors.plain_name(name)}" for path, module in modules for name, p in module.named_parameters()
    }


def _zeros_like(parameter: Any, dtype: Any) -> Any:
    zeros = torch.zeros_like(parameter, dtype=dtype, requires_grad=False)
    if hasattr(parameter, "_is_sharded"):
        zeros._is_sharded, zeros._orig_size = True, parameter._orig_size
    elif not world.per_chip:
        tensors.copy_sharding(parameter, zeros)
    return zeros


def _fresh_state(
    optimizer: Any, path: str, saved: dict[str, Any], names: dict[int, str], stored: dict[str, Any]
) -> dict:
    """Room for what was saved. An optimizer has no state before its first step."""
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


def restore(like: Any, stored: dict[str, Any], objects: dict[str, Any], load: Callable[[dict], Any]) -> Any:
    """Fills modules, optimizers and tensors in place, once everything is known to fit."""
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
    load(dict(targets))
    with torch.no_grad():
        for name, target in targets.items():
            if world.per_chip and found[name].is_xla:
                found[name].copy_(getattr(target, "padded", target))
    torch_xla.sync(wait=True)
    return _rebuild(like, "", objects, fresh)


def _rebuild(like: Any, path: str, objects: dict[str, Any], fresh: dict[str, dict]) -> Any:
    if isinstance(like, Mapping):
        return {key: _rebuild(child, f"{path}[{key!r}]", objects, fresh) for key, child in like.items()}
    if isinstance(like, list | tuple):
        children = [_rebuild(child, f"{path}[{n}]", objects, fresh) for n, child in enumerate(like)]
        return getattr(like, "_make", type(like))(children)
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
