"""A live call, made abstract so that another process can compile it for another mesh."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from tpunb.arrays.layout import MeshInfo
from tpunb.backends.jax import arrays, private
from tpunb.backends.jax.compiling import unbind
from tpunb.backends.jax.memory.parking import home_of
from tpunb.backends.jax.planning.pickling import Carried, carry
from tpunb.model.errors import TpunbError

_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl", "jax_threefry_partitionable")
_target: list[Mesh] = []


@dataclass(frozen=True)
class PortableCall:
    function: Carried
    arguments: Carried
    settings: dict[str, Any]

    def open(self, mesh: Mesh) -> tuple[Any, tuple, dict[str, Any]]:
        for name, value in self.settings.items():
            jax.config.update(name, value)
        _target[:] = [mesh]
        return self.function.open(), *self.arguments.open()


def _target_mesh() -> Mesh:
    return _target[0]


def _abstract(shape: tuple[int, ...], dtype: Any, weak_type: bool, spec: Any, memory: str | None) -> Any:
    mesh, sharding = _target_mesh(), None
    if spec is not None:
        axes = [axis for entry in spec for axis in (entry if isinstance(entry, tuple) else [entry]) if axis]
        if missing := [axis for axis in axes if axis not in mesh.axis_names]:
            raise TpunbError(
                f"An argument is split over {missing[0]!r}, which --mesh lacks. Add it, if need be of size 1."
            )
        sharding = NamedSharding(mesh, spec, memory_kind=memory)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=weak_type)


def make_portable(
    function: Any, args: tuple, kwargs: dict[str, Any], name: str
) -> tuple[PortableCall, MeshInfo | None]:
    """The call without its data and its devices, and the mesh that the arguments lie on."""
    meshes: list[MeshInfo] = []
    function, args, kwargs = unbind(function, args, kwargs)

    def reduce_argument(value: Any) -> Any:
        if arrays.is_array(value) or isinstance(value, jax.ShapeDtypeStruct):
            spec = memory = None
            if isinstance(sharding := home_of(value).sharding, NamedSharding):
                meshes.append(arrays.mesh_info(sharding.mesh))
                spec, memory = sharding.spec, "pinned_host" if sharding.memory_kind == "pinned_host" else None
            elif sharding is not None and not sharding.is_fully_replicated:
                raise TpunbError(f"An argument of {name} has no partition spec to carry over. Give it a NamedSharding.")
            return _abstract, (value.shape, value.dtype, getattr(value, "weak_type", False), spec, memory)
        if type(value) is np.ndarray and value.ndim and value.dtype.kind != "O":
            return _abstract, (value.shape, jax.dtypes.canonicalize_dtype(value.dtype), False, None, None)
        return (_target_mesh, ()) if isinstance(value, Mesh) else None

    def reduce_function(value: Any) -> Any:
        is_array = arrays.is_array(value)
        if is_array and len(value.sharding.device_set) == 1:
            if arrays.is_key(value):
                return jax.random.wrap_key_data, (np.asarray(private.key_data(value)),)
            return copy.copy, (np.asarray(value),)
        if is_array or isinstance(value, Mesh | AbstractMesh | Sharding | jax.Device):
            what = "an array" if is_array else f"a {type(value).__name__}"
            raise TpunbError(
                f"{name} is tied to the live mesh: it refers to {what} of this slice. Use the cell form, "
                "%%tpu_plan TYPE, which builds the mesh from the target's devices; or write shardings as bare "
                "PartitionSpecs under jax.set_mesh."
            )
        return None

    packed = carry(function, name, reduce_function), carry((args, kwargs), "the arguments", reduce_argument)
    if not (ambient := jax.sharding.get_abstract_mesh()).empty:
        meshes.append(arrays.mesh_info(ambient))
    call = PortableCall(*packed, {name: getattr(jax.config, name) for name in _SETTINGS})
    return call, meshes[0] if meshes else None
