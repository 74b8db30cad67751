"""Lets a script treat torch_xla as its own, although the worker has started it. This is the backend's `Scripts`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch.optim.optimizer import register_optimizer_step_post_hook

from tpunb.backends.capabilities import Launched, OnLaunch
from tpunb.backends.torch_xla import settings
from tpunb.backends.torch_xla.world import world
from tpunb.model.errors import TpunbError
from tpunb.process import hooks
from tpunb.process.patches import Patches

startup_variables = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "PJRT_", "TPU_", "XLA_USE_", "XLA_DOWNCAST_")


def answer_about_preemption(has_reached: Callable[[int], bool]) -> None:
    """Has the answer reach torch_xla's own `CheckpointManager`."""

    def patch(patches: Patches) -> None:
        patches.replace(torch_xla._XLAC, "_sync_point_reached", has_reached)
        for name in ("_activate_preemption_sync_manager", "_deactivate_preemption_sync_manager"):
            patches.replace(torch_xla._XLAC, name, lambda: None)

    hooks.XLA_PREEMPTION.install(patch)


@contextlib.contextmanager
def watching(on_launch: OnLaunch) -> Iterator[None]:
    """Launches happen in C++, out of sight. So an optimizer's step stands for one."""
    programs: dict[int, Launched] = {}

    def on_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if id(optimizer) not in programs:
            size, ids = sum(one.numel() * one.element_size() for one in weights), set(map(id, weights))
            programs[id(optimizer)] = Launched(id(optimizer), (size, size), True, lambda array: id(array) in ids)
        on_launch(programs[id(optimizer)], weights)

    with register_optimizer_step_post_hook(on_step):
        yield


def take_result() -> None:
    """Weights change in place here."""


@contextlib.contextmanager
def hosting() -> Iterator[None]:
    patches, before = Patches(), settings.get_state()
    hooks.XLA_SCRIPTS.require(_keep_to_this_process, within=patches)
    try:
        yield
    finally:
        patches.undo()
        settings.set_state(before)


def _keep_to_this_process(patches: Patches) -> None:
    patches.replace(torch_xla, "launch", _run_here)
    patches.replace(xmp, "spawn", _run_here)
    patches.wrap(dist, "init_process_group", _join_unless_joined)
    patches.replace(dist, "destroy_process_group", lambda group=None: None)


def _run_here(fn: Callable[..., Any], args: tuple = (), *_: Any, **__: Any) -> None:
    """Takes the place of the functions that start a process for each chip, as those processes are the workers."""
    if not world.per_chip:
        raise TpunbError(
            "The script starts one process per chip, and this connection runs SPMD. Connect with --per-chip."
        )
    fn(xr.global_ordinal(), *args)


def _join_unless_joined(join: Callable[..., None], *args: Any, **options: Any) -> None:
    if not dist.is_initialized():
        join(*args, **options)
