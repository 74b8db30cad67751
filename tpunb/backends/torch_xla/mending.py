"""Changes to `xla_model` that FSDP v1 needs."""

from __future__ import annotations

from typing import Any

import torch
import torch_xla.core.xla_model as xm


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
