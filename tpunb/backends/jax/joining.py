"""Starts JAX's distributed runtime. This module is also the backend's `RayTrainJobs`."""

from __future__ import annotations

import functools
import inspect
import os
import socket
import time
from typing import Any

import jax

from tpunb.backends.base import Joined
from tpunb.backends.jax import private, simulated_chips
from tpunb.backends.jax.hooks import compilations, launching
from tpunb.backends.jax.memory import installing as memory
from tpunb.backends.jax.one_host import allowances
from tpunb.model.generations import SliceType
from tpunb.model.hosts import Device, ProcessConfig, join_address
from tpunb.process import hooks
from tpunb.process.patches import Patches


def join(config: ProcessConfig) -> Joined:
    # Naming the TPU makes its failure an error, not a silent run on CPU. Colocated Python needs the CPU.
    if not jax.config.jax_platforms:
        jax.config.update("jax_platforms", "tpu,cpu")
    if jax.config.jax_num_cpu_devices < 0 and "host_platform_device_count" not in os.getenv("XLA_FLAGS", ""):
        jax.config.update("jax_num_cpu_devices", config.type.devices_per_host)  # it needs one for each of the TPU's
    if config.count > 1:
        listen_only_on(config.ip)
        hooks.JAX_CPU_NUMBERS.install(functools.partial(private.number_cpus_like_chips, config.cpu_rank))
        if config.process_id:
            _wait_until_listening(config.coordinator)
        # The controller's deadline is shorter.
        jax.distributed.initialize(
            join_address(*config.coordinator), config.count, config.process_id, initialization_timeout=3600
        )
    rank, _ = take_place(config.type, config.hbm)
    devices = tuple(
        Device(
            d.id,
            rank,
            rank,
            d.device_kind,
            tuple(getattr(d, "coords", ())),
            getattr(d, "core_on_chip", 0),
        )
        for d in jax.local_devices()
    )
    return Joined(rank, f"JAX {jax.__version__}", devices)


def listen_only_on(ip: str) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    hooks.JAX_GLOO_ADDRESS.install(functools.partial(private.bind_cpu_collectives, ip))
    # JAX would listen on every interface, and ask metadata servers what it has just been told.
    until_called, options = Patches(), {"cluster_detection_method": "deactivate"}

    def initialize_quietly(initialize: Any, address: str, *args: Any, **more: Any) -> None:
        until_called.undo()
        initialize(address, *args, coordinator_bind_address=address, **options, **more)

    def patch(patches: Patches) -> None:
        inspect.signature(jax.distributed.initialize).bind(ip, coordinator_bind_address=ip, **options)
        patches.wrap(jax.distributed, "initialize", initialize_quietly)

    hooks.JAX_COORDINATOR.require(patch, within=until_called)


def take_place(kind: SliceType, hbm: int | None = None) -> tuple[int, int]:
    compilations.install()
    launching.install()
    hooks.JAX_ARRAY_PARTS.install()
    hooks.JAX_PROGRAM_PARTS.install()
    if jax.default_backend() == "cpu":
        simulated_chips.install(kind)
    memory.install(hbm or kind.generation.usable_bytes)
    allowances.install()
    return jax.process_index(), jax.process_count()


def _wait_until_listening(coordinator: tuple[str, int]) -> None:
    """Waits for the coordinator. JAX would wait too, but it pauses for a second after the first refusal."""
    while True:
        try:
            return socket.create_connection(coordinator).close()
        except ConnectionRefusedError:
            time.sleep(0.02)
