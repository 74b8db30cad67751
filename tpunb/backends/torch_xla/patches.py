"""Changes to torch_xla, where it would fail or silently do the wrong thing."""

from __future__ import annotations

import queue
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch_xla.debug import profiler
from torch_xla.distributed.parallel_loader import ParallelLoader
from torch_xla.distributed.spmd import xla_sharding

from tpunb.process.patches import Patches


def spare_sharded_gradients(patches: Patches) -> None:
    """Makes `xm.reduce_gradients` skip the parameters that FSDP v1 has sharded.

    FSDP has already reduced their gradients, and each rank's gradients belong to a different part of the weights.
    """

    def reduce_gradients(reduce_all: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        listed = [p for group in optimizer.param_groups for p in group["params"]]
        whole = [p for p in listed if not hasattr(p, "_is_sharded")]
        if len(whole) == len(listed):
            reduce_all(optimizer, *args, **kwargs)
        elif whole:
            reduce_all(torch.optim.SGD(whole), *args, **kwargs)  # this optimizer only lists the parameters

    patches.wrap(xm, "reduce_gradients", reduce_gradients)


def keep_indices_out_of_barriers(patches: Patches) -> None:
    """Makes `xm.optimization_barrier_` skip one-dimensional tensors that are not floating-point.

    FSDP v1 puts a module's inputs through a barrier. After that, a lookup by a vector of indices aborts the process.
    """

    def without_indices(barrier: Any, given: list[Any]) -> None:
        if kept := [tensor for tensor in given if tensor.ndim != 1 or tensor.is_floating_point()]:
            barrier(kept)

    patches.wrap(xm, "optimization_barrier_", without_indices)


def import_jax_only_for_its_users(patches: Patches) -> None:
    """Makes torch_xla use JAX and torchax only if something else has already imported them.

    torch_xla imports both when it shards a tensor or traces, in case the caller uses them, and tpunb installs JAX.
    torchax then registers "jax" as torch's accelerator, which breaks pinned memory and the memory statistics.
    """

    def if_imported(name: str) -> Callable[..., Any]:
        return lambda get, *args, **options: get(*args, **options) if name in sys.modules else None

    patches.wrap(xla_sharding, "maybe_get_torchax", if_imported("torchax"))
    for module in (xla_sharding, profiler):
        patches.wrap(module, "maybe_get_jax", if_imported("jax"))


class _ReportingSource:
    """Wraps a loader's source of batches, and puts its error in the queue from which the loader's reader raises."""

    def __init__(self, source: Any, errors: queue.Queue[Exception]) -> None:
        self._source, self._errors = source, errors

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._source
        except Exception as error:
            self._errors.put(error)


def raise_errors_of_device_loaders(patches: Patches) -> None:
    """Makes an `MpDeviceLoader` raise an error in its data in the loop that reads it.

    Otherwise the error kills the loader's thread, and the loop takes that for the end of the data.
    """

    def load_and_report(load: Any, loader: Any) -> None:
        loader._cpu_loader = _ReportingSource(loader._cpu_loader, loader._exception_queue)
        load(loader)

    patches.wrap(ParallelLoader, "_loader_worker", load_and_report)
