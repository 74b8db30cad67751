"""Gives the program of a call on the connected slice, as near as can be to what a TPU would run."""

from __future__ import annotations

from typing import Any

from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpunb.backends.jax import compiling, private
from tpunb.backends.jax.compiling import is_compiled
from tpunb.model.errors import TpunbError
from tpunb.planning.hlo.traffic import may_be_widened
from tpunb.planning.records import Compiled

__all__ = ["compile_call", "is_compiled"]


def compile_call(function: Any, args: tuple, kwargs: dict[str, Any], wanted: bool) -> Compiled | None:
    """Returns the program of a call. If `wanted` is false, it only lowers the call and returns None.

    A function that is already compiled is described in either case.
    """
    if is_compiled(function):
        program = compiling.describe(function)
        if _is_for_cpu(function) and may_be_widened(program.hlo):
            raise TpunbError(
                "This function was compiled ahead of time for the simulation's CPUs, which send 16-bit floats as "
                "float32, so its sizes may not be a TPU's. Give the jitted function that it was compiled from."
            )
        return program
    lowered = compiling.lower(function, args, kwargs)  # on every host, in case tracing launches something
    if not wanted:
        return None
    if not _is_for_cpu(lowered):
        return compiling.describe(compiling.compile_lowered(lowered), compiling.original_of(lowered))
    from tpunb.backends.jax.planning import virtual_slice  # which needs private names that a TPU can do without

    # The CPU's compiler goes on to widen bf16, so the program is taken where a plan takes it.
    shardings = [NamedSharding(one, PartitionSpec()) if isinstance(one, Mesh) else one for one in _placements(lowered)]
    return virtual_slice.partition(lowered, compiling.mesh_of(shardings, private.devices_of(lowered))).program


def _is_for_cpu(program: Any) -> bool:
    return any(device.client.platform == "cpu" for device in private.devices_of(program))


def _placements(lowered: Any) -> list[Any]:
    """The shardings and the meshes that a lowered program names."""
    known = private.compile_arguments(lowered)
    named = [*known["in_shardings"], *known["out_shardings"], *(known["intermediate_shardings"] or ())]
    return named + ([mesh] if (mesh := known["context_mesh"]) and not mesh.empty else [])
