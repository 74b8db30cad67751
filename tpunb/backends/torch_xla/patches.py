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


def spare_sharded_gradients() -> None:
    """FSDP has reduced them already, and each rank's belong to other weights."""
    reduce_all = xm.reduce_gradients

    def reduce_gradients(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        listed = [p for group in optimizer.param_groups for p in group["params"]]
        if len(whole := [p for p in listed if not hasattr(p, "_is_sharded")]) == len(listed):
            reduce_all(optimizer, *args, **kwargs)
        elif whole:
            reduce_all(torch.optim.SGD(whole), *args, **kwargs)

    xm.reduce_gradients = reduce_gradients


def keep_indices_out_of_barriers() -> None:
    """FSDP v1 puts a module's inputs through one, and then a lookup by a vector of indices aborts the process."""
    barrier = xm.optimization_barrier_

    def without_indices(given: list[Any]) -> None:
        if kept := [tensor for tensor in given if tensor.ndim != 1 or tensor.is_floating_point()]:
            barrier(kept)

    xm.optimization_barrier_ = without_indices


def import_jax_only_for_its_users() -> None:
    """Sharding a tensor and tracing import JAX and torchax, in case the caller uses them. tpunb installs JAX.

    torchax then registers "jax" as torch's accelerator, which breaks pinned memory and the memory statistics.
    """

    def if_imported(name: str, get: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **options: get(*args, **options) if name in sys.modules else None

    xla_sharding.maybe_get_torchax = if_imported("torchax", xla_sharding.maybe_get_torchax)
    for module in (xla_sharding, profiler):
        module.maybe_get_jax = if_imported("jax", module.maybe_get_jax)


class _ReportingSource:
    """A loader's source of batches, whose error goes to the queue that the loader's reader raises from."""

    def __init__(self, source: Any, errors: queue.Queue[Exception]) -> None:
        self._source, self._errors = source, errors

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._source
        except Exception as error:
            self._errors.put(error)


def raise_errors_of_device_loaders() -> None:
    """An error in the data kills the thread of an `MpDeviceLoader`, and the loop takes that for the end of the data."""
    load = ParallelLoader._loader_worker

    def load_and_report(loader: Any) -> None:
        loader._cpu_loader = _ReportingSource(loader._cpu_loader, loader._exception_queue)
        load(loader)

    ParallelLoader._loader_worker = load_and_report
