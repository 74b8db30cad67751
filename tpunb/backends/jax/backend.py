"""JAX behind the backend protocol."""

from __future__ import annotations

import contextlib
import os
import socket
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from tpunb.arrays.layout import MeshInfo, ShardingInfo
from tpunb.backends.jax import arrays, batches, checkpoints, collectives, compiling, private, selftest
from tpunb.backends.jax.planning import abstract_call
from tpunb.backends.protocol import Backend, CheckpointStore, DeviceArray, Joined, Peers, Program
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Device, ProcessConfig, join_address

_DIRECTORY = os.path.dirname(jax.__file__) + os.sep


class JaxBackend:
    leaves = staticmethod(arrays.leaves)
    layout = staticmethod(arrays.layout)
    from_shards = staticmethod(arrays.from_shards)
    is_launching = staticmethod(private.is_launching)
    stage_batches = staticmethod(batches.stage_batches)
    to_numpy = staticmethod(np.asarray)
    is_lazy, readings = False, 0
    forget_compiled = staticmethod(jax.clear_caches)
    compile_call = staticmethod(compiling.compile_call)
    make_portable = staticmethod(abstract_call.make_portable)
    run_collective = staticmethod(collectives.run_collective)
    collective_timer = staticmethod(collectives.collective_timer)

    def __init__(self) -> None:
        self._compiled, self._thread = 0.0, threading.get_ident()
        self._spans: deque[tuple[float, float]] = deque(maxlen=10_000)
        jax.monitoring.register_event_time_span_listener(self._on_span)

    def checkpoint_store(self, directory: str) -> CheckpointStore:
        return checkpoints.OrbaxStore(directory)

    def join(self, seat: ProcessConfig) -> Joined:
        # Naming the TPU makes its failure an error, not a silent run on CPU. Colocated Python needs the CPU.
        if not jax.config.jax_platforms:
            jax.config.update("jax_platforms", "tpu,cpu")
        if seat.count > 1:
            self.listen_only_on(seat.ip)
            if seat.process_id:
                _wait_until_listening(seat.coordinator)
            # The controller's deadline is shorter.
            jax.distributed.initialize(
                join_address(*seat.coordinator), seat.count, seat.process_id, initialization_timeout=3600
            )
        rank = jax.process_index()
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

    def listen_only_on(self, ip: str) -> None:
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        with contextlib.suppress(ImportError, AttributeError):
            private.bind_cpu_collectives(ip)
        initialize = jax.distributed.initialize

        def initialize_quietly(address: str, *args: Any, **options: Any) -> None:
            jax.distributed.initialize = initialize
            # JAX would listen on every interface, and ask metadata servers what it has just been told.
            initialize(
                address, *args, coordinator_bind_address=address, cluster_detection_method="deactivate", **options
            )

        jax.distributed.initialize = initialize_quietly

    def place(self) -> tuple[int, int]:
        return jax.process_index(), jax.process_count()

    def read_later(self, scalar: Any) -> Any:
        if not arrays.is_array(scalar) and isinstance(scalar, jax.core.Tracer):
            raise TpunbError("report() was given a tracer. Return the value from the jitted function, and report that.")
        if not arrays.is_array(scalar):  # another library's
            return scalar.item()
        return jax.device_put(scalar.addressable_data(0), may_alias=False)

    def flush(self) -> None:
        pass

    def counters(self) -> dict[str, int]:
        return {}

    def gather_array(self, value: Any, sync_grads: bool, peers: Peers) -> list[Any] | None:
        if sync_grads:
            raise TpunbError("sync_grads is for torch tensors. In JAX, use jax.lax.all_gather inside shard_map.")
        return None

    def compile_seconds(self) -> float:
        return self._compiled

    def _on_span(self, event: str, start: float, end: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/") and threading.get_ident() == self._thread:
            while self._spans and self._spans[-1][0] >= start:  # traces nest, and end before their parents
                self._compiled -= self._spans.pop()[1]
            self._spans.append((start, end - start))
            self._compiled += end - start

    def guard_launches(self, before_launch: Callable[[Program], None]) -> str | None:
        return selftest.install(before_launch)

    def is_framework(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename.startswith(_DIRECTORY)

    def holds_donated(self, value: Any) -> bool:
        return any(arrays.is_array(leaf) and leaf.is_deleted() for _, leaf in arrays.leaves(value, skim=True))

    def signature(self, value: Any) -> Hashable:
        return tuple((path, leaf.shape, str(leaf.dtype)) for path, leaf in arrays.leaves(value, skim=True))

    def as_array(self, value: Any) -> DeviceArray | None:
        return arrays.JaxArray(value) if arrays.is_array(value) else None

    def as_record(self, value: Any, devices: Mapping[int, Device]) -> Any:
        if isinstance(value, jax.Device):
            if value.platform == jax.default_backend():
                return devices[value.id]
            return Device(value.id, value.process_index, value.process_index, value.device_kind)
        if isinstance(value, Mesh | AbstractMesh):
            return arrays.mesh_info(value)
        if isinstance(value, NamedSharding):
            return ShardingInfo(str(value.spec), arrays.mesh_info(value.mesh), arrays.spec_of(value))
        if isinstance(value, jax.ShapeDtypeStruct):
            return arrays.layout(value)
        return ShardingInfo(repr(value)) if isinstance(value, Sharding) else None

    def mesh(self, value: Any) -> MeshInfo | None:
        for candidate in (value, *(leaf.sharding for _, leaf in arrays.leaves(value))):
            mesh = candidate.mesh if isinstance(candidate, NamedSharding) else candidate
            if isinstance(mesh, Mesh):
                return arrays.mesh_info(mesh)
        return None

    def map_leaves(self, function: Callable[[str, Any], Any], value: Any) -> Any:
        return jax.tree_util.tree_map_with_path(lambda path, leaf: function(jax.tree_util.keystr(path), leaf), value)

    def abstract(self, leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)

    def live_arrays(self) -> list[DeviceArray]:
        return [arrays.JaxArray(array) for array in jax.live_arrays()]

    def memory(self) -> dict[int, tuple[int, int]]:
        stats = {device.id: device.memory_stats() or {} for device in jax.local_devices()}
        return {i: (s["bytes_in_use"], s["bytes_limit"]) for i, s in stats.items() if s.get("bytes_limit")}

    def usage(self) -> dict[str, Any]:
        if not (memory := self.memory()):
            return {"device_bytes": private.live_bytes()}
        used, capacity = map(sum, zip(*memory.values()))
        return {"device_bytes": used, "device_capacity": capacity, "duty_cycle": _duty_cycle()}


def _wait_until_listening(coordinator: tuple[str, int]) -> None:
    """JAX would wait too, but it pauses for a second after the first refusal."""
    while True:
        try:
            return socket.create_connection(coordinator).close()
        except ConnectionRefusedError:
            time.sleep(0.02)


def _duty_cycle() -> float | None:
    with contextlib.suppress(Exception):  # the module and its metrics vary with libtpu's version
        from libtpu.sdk import tpumonitoring

        return statistics.fmean(map(float, tpumonitoring.get_metric("duty_cycle_pct").data()))
    return None


def create() -> Backend:
    return JaxBackend()
