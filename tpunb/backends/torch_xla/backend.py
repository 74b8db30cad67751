"""torch_xla as a backend."""

from __future__ import annotations

import os
import types
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from tpunb.backends.base import Backend, Joined
from tpunb.backends.torch_xla import patches, profiler, randomness, scripts, settings, tracing
from tpunb.backends.torch_xla.arrays import TensorReader
from tpunb.backends.torch_xla.checkpoints import copying
from tpunb.backends.torch_xla.training import TorchTraining
from tpunb.backends.torch_xla.world import world
from tpunb.model.errors import ConnectError, TpunbError
from tpunb.model.hosts import Device, ProcessConfig
from tpunb.model.status import DeviceUsage
from tpunb.planning.records import Compiled
from tpunb.process import hooks

_DIRECTORIES = tuple(os.path.dirname(module.__file__) + os.sep for module in (torch, torch_xla))


class _Compiler:
    def compile_call(self, function: Any, args: tuple, kwargs: dict[str, Any], wanted: bool) -> Compiled | None:
        if world.per_chip and world.count > 1 and xr.device_type() == "CPU":
            raise TpunbError(
                "On a simulated slice with --per-chip, collectives go over gloo, and are in no program that could be "
                "listed. Connect without --per-chip, or to a TPU."
            )
        return tracing.compile_call(function, args, kwargs, wanted)

    def is_compiled(self, value: Any) -> bool:
        return False


def forget_places_of_whole_hosts() -> None:
    """Drops what Kaggle and KubeRay set for one process per host. torch_xla would keep it for each of the chips."""
    for name in ("TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT"):
        os.environ.pop(name, None)


class TorchXlaBackend(Backend):
    """It has no `launches`: they happen in C++, out of reach. Steps, their graphs and host collectives have votes."""

    name = "torch_xla"

    def __init__(self) -> None:
        self.arrays = TensorReader()
        self.training = self.lazy = self.gradients = TorchTraining()
        self.compiler = _Compiler()
        self.scripts = scripts
        self.profiler = profiler
        self.copying = copying
        self.settings, self.randomness = settings, randomness

    def join(self, config: ProcessConfig) -> Joined:
        if config.per_chip and config.type.generation.name in ("v2", "v3"):
            raise ConnectError(
                f"On a {config.type.generation.name}, a process must drive both cores of a chip. Drop --per-chip."
            )
        hooks.XLA_TENSORS.require()
        hooks.XLA_JAX_IMPORTS.install(patches.import_jax_only_for_its_users)
        hooks.XLA_LOADER.install(patches.raise_errors_of_device_loaders)
        stand_in, on_cpu = "", xr.device_type() == "CPU"
        if on_cpu:
            from tpunb.backends.torch_xla import gloo

            stand_in = gloo.stand_in(config)
        if config.per_chip:
            forget_places_of_whole_hosts()
            pjrt.initialize_multiprocess(config.local, config.type.devices_per_host)
            hooks.XLA_SHARDED_GRADIENTS.require(patches.spare_sharded_gradients)
            hooks.XLA_BARRIERS.install(patches.keep_indices_out_of_barriers)
        else:
            xr.use_spmd()
        names = torch_xla._XLAC._xla_get_runtime_devices()  # which also starts the runtime, before any backward pass
        world.per_chip, world.count = config.per_chip, config.count
        world.rank = xr.global_ordinal() if config.per_chip else xr.process_index()
        first_id = world.rank * len(names) if on_cpu else 0  # each process counts its CPU devices from 0
        world.local_ids = tuple(first_id + int(name.partition(":")[2]) for name in names)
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
        mode = "one process per chip" if config.per_chip else "SPMD"
        return Joined(world.rank, f"torch_xla {torch_xla.__version__} ({mode})", devices, stand_in)

    def is_framework(self, frame: types.FrameType) -> bool:
        return frame.f_code.co_filename.startswith(_DIRECTORIES)

    def memory(self) -> dict[int, tuple[int, int]]:
        if not world.per_chip or xr.device_type() == "CPU":  # SPMD's one virtual device has no figures
            return {}
        info = xm.get_memory_info(torch_xla.device())
        return {world.local_ids[0]: (info["bytes_used"], info["bytes_limit"])}

    def usage(self) -> DeviceUsage:
        if not (memory := self.memory()):
            return DeviceUsage()  # other threads can't safely look at tensors
        used, capacity = map(sum, zip(*memory.values()))
        return DeviceUsage(used, capacity)
