"""torch_xla behind the backend protocol."""

from __future__ import annotations

import os
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch.utils import _pytree as pytree
from torch_xla._internal import pjrt

from tpunb.arrays.layout import MeshInfo
from tpunb.backends.protocol import CheckpointStore, DeviceArray, Joined, Peers, Program
from tpunb.backends.torch_xla import batches, patches, tensors, tracing
from tpunb.backends.torch_xla.world import world
from tpunb.model.errors import ConnectError, TpunbError
from tpunb.model.hosts import Device, ProcessConfig
from tpunb.planning.records import Compiled

_DIRECTORIES = tuple(os.path.dirname(module.__file__) + os.sep for module in (torch, torch_xla))


def _not_here(what: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise TpunbError(f"{what} is for JAX, and this connection runs torch_xla. {instead}")

    return refuse


class _Reading:
    """A reported number. It is ready once a step has launched it, as reading it earlier would launch it again."""

    def __init__(self, scalar: Any) -> None:
        self._scalar, self._launched = tensors.unwrap(scalar).detach().clone(), False
        xm.add_step_closure(lambda _: setattr(self, "_launched", True), (self._scalar,))

    def is_ready(self) -> bool:
        return self._launched

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return tensors.to_numpy(self._scalar)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Any, gather: Callable[[Any], Any]) -> Any:
        context.gather = gather
        return gather(tensor)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        summed = xm.all_reduce(xm.REDUCE_SUM, gradient) if gradient.is_xla else context.gather(gradient).sum(0)
        return summed[world.rank], None


class TorchXlaBackend:
    is_lazy = True
    leaves = staticmethod(tensors.leaves)
    layout = staticmethod(tensors.layout)
    to_numpy = staticmethod(tensors.to_numpy)
    stage_batches = staticmethod(batches.stage_batches)
    readings = 0
    flush = staticmethod(torch_xla.sync)
    make_portable = staticmethod(_not_here("%tpu_plan", "%tpu_comms and %tpu_memory describe this slice."))
    run_collective = collective_timer = staticmethod(
        _not_here("%tpu_collective", "%tpu_comms lists a call's collectives.")
    )
    from_shards = abstract = staticmethod(_not_here("Building an array from shards", "Use a %%tpu cell."))
    listen_only_on = staticmethod(_not_here("tpunb.submit", "Use tpu.train."))

    def join(self, seat: ProcessConfig) -> Joined:
        if seat.per_chip and seat.type.generation.name in ("v2", "v3"):
            raise ConnectError(
                f"On a {seat.type.generation.name}, a process must drive both cores of a chip. Drop --per-chip."
            )
        patches.import_jax_only_for_its_users()
        patches.raise_errors_of_device_loaders()
        stand_in, on_cpu = "", xr.device_type() == "CPU"
        if on_cpu:
            from tpunb.backends.torch_xla import gloo

            stand_in = gloo.stand_in(seat)
        if seat.per_chip:
            pjrt.initialize_multiprocess(seat.local, seat.type.devices_per_host)
            patches.spare_sharded_gradients()
            patches.keep_indices_out_of_barriers()
        else:
            xr.use_spmd()
        names = torch_xla._XLAC._xla_get_runtime_devices()  # which also starts the runtime, before any backward pass
        world.per_chip, world.count = seat.per_chip, seat.count
        world.rank = xr.global_ordinal() if seat.per_chip else xr.process_index()
        world.local_ids = tuple(world.rank * len(names) * on_cpu + int(name.partition(":")[2]) for name in names)
        by_name = {found["name"]: found for found in xr.global_runtime_device_attributes()}
        attributes = {device: by_name[name] for device, name in zip(world.local_ids, names)}
        devices = tuple(
            Device(
                device,
                world.rank,
                world.rank,
                xr.device_type(),
                tuple(found.get("coords", ())),
                found.get("core_on_chip", 0),
            )
            for device, found in attributes.items()
        )
        mode = "a process a chip" if seat.per_chip else "SPMD"
        return Joined(world.rank, f"torch_xla {torch_xla.__version__} ({mode})", devices, stand_in)

    def place(self) -> tuple[int, int]:
        return world.rank, world.count

    def guard_launches(self, before_launch: Callable[[Program], None]) -> str | None:
        return None  # they happen in C++, out of reach; steps() and the host collectives are still agreed

    def is_launching(self, frame: types.FrameType) -> bool:
        return False

    def is_framework(self, frame: types.FrameType) -> bool:
        return frame.f_code.co_filename.startswith(_DIRECTORIES)

    def map_leaves(self, function: Callable[[str, Any], Any], value: Any) -> Any:
        return pytree.tree_map_with_path(
            lambda path, leaf: leaf if leaf is None else function(pytree.keystr(path), leaf), value
        )

    def holds_donated(self, value: Any) -> bool:
        return False

    def signature(self, value: Any) -> Hashable:
        return ()

    def forget_compiled(self) -> None:
        pass  # its programs are found by their operations, not by the functions that recorded them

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

    def memory(self) -> dict[int, tuple[int, int]]:
        if not world.per_chip or xr.device_type() == "CPU":  # SPMD's one virtual device has no figures
            return {}
        info = xm.get_memory_info(torch_xla.device())
        return {world.local_ids[0]: (info["bytes_used"], info["bytes_limit"])}

    def usage(self) -> dict[str, Any]:
        if not (memory := self.memory()):
            return {"device_bytes": None}  # other threads can't safely look at tensors
        used, capacity = map(sum, zip(*memory.values()))
        return {"device_bytes": used, "device_capacity": capacity}

    def read_later(self, scalar: Any) -> Any:
        if not tensors.is_on_device(scalar):
            return scalar.item()
        self.readings += not world.per_chip
        return _Reading(scalar)

    def compile_seconds(self) -> float:
        return float(data[1]) / 1e9 if (data := metrics.metric_data("CompileTime")) else 0.0

    def counters(self) -> dict[str, int]:
        fallbacks = {name: metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("aten::")}
        return {"compilations": metrics.counter_value("UncachedCompile") or 0} | fallbacks

    def gather_array(self, value: Any, sync_grads: bool, peers: Peers) -> list[Any] | None:
        if not torch.is_tensor(value) or (value.is_xla and not world.per_chip):
            if sync_grads:
                raise TpunbError(
                    "sync_grads needs a tensor that each rank has for itself. Under SPMD a device tensor is already "
                    "global, and so is its gradient: use it as it is."
                )
            return None
        if not (sync_grads or value.is_xla):
            return None
        if len(kinds := set(peers.all_gather((tuple(value.shape), str(value.dtype))))) > 1:
            if sync_grads:
                raise TpunbError(f"sync_grads needs one shape and type on all ranks, and they have {sorted(kinds)}.")
            return None

        def gather(tensor: Any) -> Any:
            return (
                xm.all_gather(tensor.unsqueeze(0)) if tensor.is_xla else torch.stack(peers.all_gather(tensor.detach()))
            )

        return list((_Gather.apply(value, gather) if sync_grads else gather(value.detach())).unbind())

    def checkpoint_store(self, directory: str) -> CheckpointStore:
        from tpunb.backends.torch_xla.checkpoints import DistributedStore

        return DistributedStore(directory)

    def compile_call(self, function: Any, args: tuple, kwargs: dict[str, Any], wanted: bool) -> Compiled | None:
        if world.per_chip and world.count > 1 and xr.device_type() == "CPU":
            raise TpunbError(
                "On a simulated slice with --per-chip, collectives go over gloo, and are in no program that could be "
                "listed. Connect without --per-chip, or to a TPU."
            )
        return tracing.compile_call(function, args, kwargs, wanted)
