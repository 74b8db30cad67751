"""The `ArrayReader` of the torch_xla backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from torch.utils import _pytree as pytree

from tpunb.arrays.layout import Layout, MeshInfo
from tpunb.arrays.reader import DeviceArray
from tpunb.backends.torch_xla import tensors, tracing
from tpunb.model.hosts import Device


class TensorReader:
    leaves = staticmethod(tensors.leaves)
    host_leaves = staticmethod(tensors.host_leaves)
    layout = staticmethod(tensors.layout)
    to_numpy = staticmethod(tensors.to_numpy)

    def empty_leaves(self, value: Any) -> list[tuple[str, Layout]]:
        return []

    def map_leaves(self, function: Callable[[str, Any], Any], value: Any) -> Any:
        return pytree.tree_map_with_path(
            lambda path, leaf: leaf if leaf is None else function(pytree.keystr(path), leaf), value
        )

    def as_array(self, value: Any) -> DeviceArray | None:
        return tensors.XlaTensor(value) if tensors.is_on_device(value) else None

    def as_record(self, value: Any, devices: Mapping[int, Device]) -> Any:
        if isinstance(value, xs.Mesh):
            return self.mesh(value)
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            found = tensors.leaves(value)
            # An optimizer has no state of its own before its first step.
            if tensors.leaves(value.param_groups) if isinstance(value, torch.optim.Optimizer) else found:
                return {path.lstrip("."): tensor for path, tensor in found}
        return str(value) if isinstance(value, torch.device) and value.type == "xla" else None

    def mesh(self, value: Any) -> MeshInfo | None:
        if isinstance(mesh := getattr(value, "mesh", value), xs.Mesh):
            return tensors.across_copies(tensors.mesh_info(mesh))
        return next(filter(None, (tensors.layout(leaf).mesh for _, leaf in tensors.leaves(value))), None)

    def live_arrays(self) -> list[DeviceArray]:
        torch_xla.sync(wait=True)
        xm.wait_device_ops()
        live = tracing.live_tensors()
        live += [tensor.grad for tensor in live if tensor.is_leaf and tensor.grad is not None]
        return [tensors.XlaTensor(tensor) for tensor in live if not tensors.is_pending(tensor)]
