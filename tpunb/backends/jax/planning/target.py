"""Compiles a call for a slice that isn't there. It runs in a compiler process."""

from __future__ import annotations

import importlib.metadata
import math
import re
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import mesh_utils, topologies
from jax.sharding import AxisType, Mesh, NamedSharding

from tpunb.backends.jax import arrays, compiling, private
from tpunb.backends.jax.planning import abstract_devices
from tpunb.backends.jax.planning.abstract_call import PortableCall
from tpunb.model.errors import TpunbError
from tpunb.model.generations import SliceType
from tpunb.model.hosts import Device
from tpunb.model.units import parse_bytes
from tpunb.planning.libtpu import has_libtpu
from tpunb.planning.records import Compiled, Memory

_SIZE = r"([0-9.]+[KMGT]?)"
# How versions of libtpu say that a program is too big, and whether the need includes the arguments.
_TOO_BIG = (
    (rf"required for HLO temporaries \({_SIZE}\) exceeds available HBM", False),
    (rf"Used {_SIZE} of [0-9.]+[KMGT]? hbm", True),
    (r"Allocation \(size=([0-9]+)\) would exceed memory .*?hbm", False),
)


def target_devices(kind: SliceType) -> list[Any]:
    generation = kind.generation.name
    per_host = (2, 2, 1) if kind.hosts > 1 else (*kind.topology, 1)[:3]
    options = {
        "chip_config_name": "megacore" if generation in ("v4", "v5p") else "default",
        "chips_per_host_bounds": per_host,
        "wrap": (*(kind.wraparound or (False, False)), False)[:3],
    }
    name = f"{'v5' if generation == 'v5p' else generation}:{kind.topology_name}"
    try:
        return list(topologies.get_topology_desc(name, "tpu", **options).devices)
    except (RuntimeError, ValueError) as error:
        raise TpunbError(
            f"This libtpu can't describe a {kind.name}: {error}. Upgrade it, or choose another type."
        ) from None


class Target:
    def __init__(self, kind: SliceType, sizes: dict[str, int] | None, explicit: tuple[str, ...]) -> None:
        if not has_libtpu():
            raise TpunbError(
                f"Planning needs the TPU compiler, and {sys.executable} on the host has no libtpu. "
                "Run `tpunb install-libtpu` there. It exists for Linux on x86-64 only."
            )
        self._devices = target_devices(kind)
        self.compiler = f"libtpu {importlib.metadata.version('libtpu')}"
        self.devices = tuple(
            Device(d.id, d.process_index, d.process_index, d.device_kind, tuple(d.coords), d.core_on_chip)
            for d in self._devices
        )
        abstract_devices.pretend(self._devices)
        sizes = sizes or {"devices": len(self._devices)}
        grid = mesh_utils.create_device_mesh(tuple(sizes.values()), self._devices, allow_split_physical_axes=True)
        self.mesh = Mesh(
            grid, tuple(sizes), tuple(AxisType.Explicit if a in explicit else AxisType.Auto for a in sizes)
        )

    def open(self, call: PortableCall) -> tuple[Any, tuple, dict[str, Any]]:
        opened = call.open(self.mesh)
        jax.set_mesh(self.mesh)
        return opened

    def _lower(self, function: Any, args: tuple, kwargs: dict[str, Any], meshes: list[Any]) -> Any:
        lowered = compiling.lower(function, args, kwargs)
        if any(device.platform == "tpu" for device in private.devices_of(lowered)):
            return lowered
        # Nothing says where it runs, so every device gets all of it.
        mesh = next((mesh for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty), self.mesh)

        def place(leaf: Any) -> Any:
            if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
                return leaf
            return abstract_devices.placed(
                leaf, NamedSharding(mesh, getattr(getattr(leaf, "sharding", None), "spec", jax.P()))
            )

        with jax.set_mesh(mesh):
            return compiling.lower(function, *jax.tree.map(place, (args, kwargs)))

    def compile(
        self, function: Any, args: tuple, kwargs: dict[str, Any], variables: list[Any], stage: Callable[[str], None]
    ) -> tuple[Compiled, Memory]:
        """Compiles the call. The text of a program that is too big for the devices is empty."""
        stage("tracing")
        lowered = self._lower(function, args, kwargs, variables)
        capacity = self._devices[0].device_memory_bytes_limit
        stage("compiling")
        try:
            compiled = compiling.compile_lowered(lowered)
        except RuntimeError as error:
            given = [leaf for _, leaf in arrays.leaves((args, kwargs))]
            held = sum(map(_shard_bytes, given))
            mesh = compiling.mesh_of([leaf.sharding for leaf in given], private.devices_of(lowered))
            return Compiled("", mesh), Memory(capacity, held, _temporaries(error, held))
        stats = compiled.memory_analysis()
        sizes = (getattr(stats, f"{part}_size_in_bytes") for part in ("argument", "temp", "output", "alias"))
        return compiling.describe(compiled), Memory(capacity, *sizes)


def _shard_bytes(leaf: Any) -> int:
    return int(math.prod(leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape) * leaf.dtype.itemsize)


def _temporaries(error: RuntimeError, arguments: int) -> int:
    for pattern, has_arguments in _TOO_BIG:
        if match := re.search(pattern, str(error), re.DOTALL):
            return max(0, parse_bytes(match[1]) - arguments * has_arguments)
    raise TpunbError(f"The TPU compiler refused the call: {str(error)[:3000]}")
