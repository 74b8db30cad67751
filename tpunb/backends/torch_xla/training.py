"""What a training loop needs from torch_xla."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics

from tpunb.backends.torch_xla import batches, tensors
from tpunb.backends.torch_xla.graphs import GraphCheck
from tpunb.backends.torch_xla.world import world
from tpunb.backends.training import CheckpointStore, Peers
from tpunb.guard.guard import Guard
from tpunb.model.errors import TpunbError
from tpunb.process import hooks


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


class TorchTraining:
    """The backend's `TrainingSupport`, its `LazyTensors` and its `GradientGathering`."""

    stage_batches = staticmethod(batches.stage_batches)
    is_on_device = staticmethod(tensors.is_on_device)

    def __init__(self) -> None:
        self._readings = 0

    def install(self, guard: Guard) -> None:
        if not world.per_chip:  # there each rank has a program of its own, and only their collectives must match
            hooks.XLA_GRAPHS.install(lambda patches: GraphCheck(guard, patches))

    def flush(self) -> None:
        torch_xla.sync()

    def take_readings(self) -> int:
        readings, self._readings = self._readings, 0
        return readings

    def loop_launched_at(self) -> None:
        """Launches happen out of sight."""

    def read_later(self, array: Any) -> Any:
        if not tensors.is_on_device(array):
            return array.item() if array.numel() == 1 else tensors.to_numpy(array.detach().clone())
        if not world.per_chip:  # under SPMD all ranks launch one program, and the reading is a part of it
            self._readings += 1
        return _Reading(array)

    def compile_seconds(self) -> float:
        _, nanoseconds, _ = metrics.metric_data("CompileTime") or (0, 0, ())
        return float(nanoseconds) / 1e9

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
        hooks.XLA_CHECKPOINTS.require()
        from tpunb.backends.torch_xla.checkpoints.store import DistributedStore

        return DistributedStore(directory)
