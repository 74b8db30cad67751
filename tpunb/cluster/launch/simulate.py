"""A simulated slice: a real Ray cluster on loopback, labelled as TPU hosts are, with CPU devices."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

from tpunb.cluster.detect.machine import SliceHost
from tpunb.cluster.local.local_cluster import LocalCluster
from tpunb.cluster.slices import SIMULATED
from tpunb.model.errors import ConnectError
from tpunb.model.generations import SliceType, topologies
from tpunb.model.units import format_bytes
from tpunb.process.machine import memory

DEFAULT_TYPE = "v6e-16"
_BASE_BYTES, _BYTES_PER_HOST = 600 * 2**20, 500 * 2**20


def check_memory(types: Sequence[SliceType], available: int) -> None:
    """Raises a ConnectError if simulating these slices needs more than `available` bytes."""

    def need(hosts: int) -> int:
        return _BASE_BYTES + hosts * _BYTES_PER_HOST

    hosts, generation = sum(kind.hosts for kind in types), types[0].generation
    if need(hosts) > available:
        smaller = [SliceType(generation, shape, 4) for shape in topologies(generation)]
        fitting = [kind.name for kind in smaller if need(max(1, kind.hosts)) <= available]
        raise ConnectError(
            f"Simulating {types[0].name} takes {hosts} hosts and about {format_bytes(need(hosts))} of memory, "
            f"and this machine has {format_bytes(available)} free. "
            + (f"The largest that fits is {fitting[-1]}." if fitting else "Free some memory first.")
        )


def simulated_node(place: SliceHost) -> dict[str, Any]:
    """Returns the plan of a Ray node that is labelled as a TPU host, but whose workers use CPU devices."""
    kind = place.type
    worker_env = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(kind.devices_per_host),
        "PJRT_DEVICE": "CPU",
        "PJRT_NPROC": "32",  # with fewer threads, JAX deadlocks on collectives that nobody awaits
        "TPU_SKIP_MDS_QUERY": "1",
        "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
        "XLA_FLAGS": re.sub(r"--xla_force_host_platform_device_count=\S+", "", os.getenv("XLA_FLAGS", "")),
        # On hardware too, the process index need not be the worker id.
        "TPUNB_PROCESS_ID": str((place.worker_id + 1) % kind.hosts),
    }
    node = {"cpus": 1, "resources": {"TPU": kind.chips_per_host}, "labels": {SIMULATED: "true"}}
    return node | {"env": place.ray_environment(), "worker_env": worker_env}


def plan_nodes(types: Sequence[SliceType]) -> list[dict[str, Any]]:
    """Returns the plans of a head without chips, followed by one node per host of each slice."""
    nodes: list[dict[str, Any]] = [{"cpus": 1, "resources": {}, "labels": {}, "env": {}}]
    for number, kind in enumerate(types):
        name = f"sim-{kind.name}" + (f"-{number}" if len(types) > 1 else "")
        nodes += (simulated_node(SliceHost(name, kind, worker_id)) for worker_id in range(kind.hosts))
    return nodes


def start_simulation(
    nodes: list[dict[str, Any]], name: str | None = None, separate_disks: bool = False
) -> LocalCluster:
    return LocalCluster.start(nodes, {}, name, preload=True, separate_disks=separate_disks)


def simulate(types: Sequence[SliceType], name: str | None = None, separate_disks: bool = False) -> LocalCluster:
    """Checks that the slices fit in memory, and begins to start them."""
    check_memory(types, memory.measure().available)
    return start_simulation(plan_nodes(types), name, separate_disks)
