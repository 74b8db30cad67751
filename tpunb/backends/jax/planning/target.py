"""Compiles a call for a slice that isn't there. It runs in a compiler process."""

from __future__ import annotations

import importlib.metadata
import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import mesh_utils, topologies
from jax.sharding import AxisType, Mesh, NamedSharding

from tpunb.arrays.layout import MeshInfo
from tpunb.backends.jax import arrays, compiling, private
from tpunb.backends.jax.capacity.sizes import shard_bytes
from tpunb.backends.jax.planning import abstract_devices, donation, virtual_slice
from tpunb.backends.jax.planning.abstract_call import PortableCall
from tpunb.model.errors import TpunbError
from tpunb.model.generations import SliceType
from tpunb.model.hosts import Device
from tpunb.model.units import count_of, parse_bytes
from tpunb.planning.libtpu import has_libtpu
from tpunb.planning.records import Compilation, Held, Indivisible, Memory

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
    def __init__(
        self, kind: SliceType, sizes: dict[str, int] | None, explicit: tuple[str, ...], is_candidate: bool
    ) -> None:
        self._is_candidate = is_candidate
        if has_libtpu() and not is_candidate:
            self._devices = target_devices(kind)
            self.compiler, self.made_by = "tpu", f"libtpu {importlib.metadata.version('libtpu')}"
        else:
            self._devices = virtual_slice.make_devices(kind)
            self.compiler, self.made_by = "cpu", f"JAX {jax.__version__}"
        jax.set_mesh(None)  # an earlier candidate may have set its own
        jax.clear_caches()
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
        try:
            lowered = compiling.lower(function, args, kwargs)
            if any(device.platform == "tpu" for device in private.devices_of(lowered)):
                return lowered
        except ValueError as error:
            if "CPU backend" not in str(error):  # which can't lower a TPU's kernel
                raise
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
    ) -> Compilation:
        function, args, kwargs = compiling.unbind(function, args, kwargs)
        capacity, given = self._devices[0].device_memory_bytes_limit, _arguments(function, args, kwargs)
        held = sum(one.nbytes for one in given)
        if self._is_candidate and held > capacity:
            return Compilation(arrays.mesh_info(self.mesh), memory=Memory(capacity, held, 0), arguments=given)
        stage("tracing")
        notes: list[str] = []
        if callable(function) and not hasattr(function, "lower"):
            function, args, kwargs = compiling.as_traceable(function, args, kwargs)
            function, notes = donation.jit_with_inner_donation(function, args, kwargs)
        lowered = self._lower(function, args, kwargs, variables)
        mesh, unused = self._mesh_of(lowered, args, kwargs, variables), _unused(lowered, args, kwargs)
        stage("partitioning")
        try:
            partitioned = virtual_slice.partition(lowered, mesh)
        except Exception as error:
            if self.compiler == "cpu":
                raise
            partitioned = None  # libtpu's own figures stand without it
            notes.append(f"There is no likely time, as the CPU could not partition the call: {str(error)[:300]}")
        if self.compiler == "cpu":
            return Compilation(mesh, partitioned, notes=tuple(notes), unused=unused)
        stage("compiling")
        try:
            compiled = compiling.compile_lowered(lowered)
        except RuntimeError as error:
            held = sum(_shard_bytes(leaf) for _, leaf in arrays.leaves((args, kwargs)))
            return Compilation(mesh, partitioned, Memory(capacity, held, _temporaries(error, held)), notes=tuple(notes))
        stats, described = compiled.memory_analysis(), compiling.describe(compiled, compiling.original_of(lowered))
        sizes = (getattr(stats, f"{part}_size_in_bytes") for part in ("argument", "temp", "output", "alias"))
        memory = Memory(capacity, *sizes)
        return Compilation(described.mesh, partitioned, memory, described, notes=tuple(notes), unused=unused)

    def _mesh_of(self, lowered: Any, args: tuple, kwargs: dict[str, Any], variables: list[Any]) -> MeshInfo:
        meshes = [mesh for mesh in (jax.sharding.get_mesh(), *variables, self.mesh) if isinstance(mesh, Mesh)]
        shardings = [leaf.sharding for _, leaf in arrays.leaves((args, kwargs, lowered.out_info))]
        shardings += [NamedSharding(mesh, jax.P()) for mesh in meshes if not mesh.empty]
        return compiling.mesh_of(shardings, private.devices_of(lowered))


def _arguments(function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Held, ...]:
    """The arguments whose place in the devices' memory is known before anything is compiled."""
    try:
        named = inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # tracing will explain it
        return ()
    leaves = [(name + path, leaf) for name, value in named.items() for path, leaf in arrays.leaves(value)]
    for name, leaf in leaves:
        _check_divides(name, leaf)
    return tuple(
        Held(name, f"{leaf.dtype}{list(leaf.sharding.shard_shape(leaf.shape))}", _shard_bytes(leaf))
        for name, leaf in leaves
        if leaf.sharding and leaf.sharding.memory_kind != "pinned_host"
    )


def _check_divides(name: str, leaf: Any) -> None:
    if not isinstance(sharding := leaf.sharding, NamedSharding):
        return
    for dim, (size, axes) in enumerate(zip(leaf.shape, arrays.spec_of(sharding))):
        if size % (ways := math.prod(sharding.mesh.shape[axis] for axis in axes)):
            raise Indivisible(
                f"The argument `{name}` has the shape {list(leaf.shape)}, and its dimension {dim} is split over "
                f"{' × '.join(axes)}, which has {ways} devices. {size} is not a multiple of {ways}."
            )


def _unused(lowered: Any, args: tuple, kwargs: dict[str, Any]) -> Held | None:
    """JAX tells only their shapes. Where arguments of one shape are split in several ways, the smallest part counts."""
    least: dict[tuple, int] = {}
    for _, leaf in arrays.leaves((args, kwargs)):
        nbytes = _shard_bytes(leaf)
        least[leaf.shape, leaf.dtype] = min(nbytes, least.get((leaf.shape, leaf.dtype), nbytes))
    sizes = [least.get((aval.shape, aval.dtype), 0) for aval in private.dropped_arguments(lowered)]
    return Held("those that the call doesn't read", count_of(len(sizes), "array"), sum(sizes)) if any(sizes) else None


def _shard_bytes(leaf: Any) -> int:
    return shard_bytes(leaf.shape, leaf.dtype, leaf.sharding)


def _temporaries(error: RuntimeError, arguments: int) -> int:
    for pattern, has_arguments in _TOO_BIG:
        if match := re.search(pattern, str(error), re.DOTALL):
            return max(0, parse_bytes(match[1]) - arguments * has_arguments)
    raise TpunbError(f"The TPU compiler refused the call: {str(error)[:3000]}")
