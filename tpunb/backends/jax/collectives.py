"""Runs one collective on an array's shards, or times it."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding

from tpunb.backends.jax import arrays
from tpunb.model.errors import TpunbError

Step = Callable[[Any], Any]


def _whole_op(op: str, axes: tuple[str, ...], members: int, dim: int, shift: int) -> Step:
    """Returns a function that applies the collective over all of `axes` at once, inside a `shard_map`."""
    if op == "ppermute":
        return lambda x: lax.ppermute(x, axes, [(n, (n + shift) % members) for n in range(members)])
    if op == "reduce_scatter":
        return lambda x: lax.psum_scatter(x, axes, scatter_dimension=dim, tiled=True)
    if op == "all_gather":
        return lambda x: lax.all_gather(x, axes, axis=dim, tiled=True)
    if op == "all_to_all":
        return lambda x: lax.all_to_all(x, axes, dim, dim, tiled=True)
    return lambda x: getattr(lax, op)(x, axes)


def _partition_spec(spec: list[list[str]]) -> Any:
    return jax.P(*(tuple(axes) or None for axes in spec))


def run_collective(op: str, array: Any, axes: tuple[str, ...], dim: int | None, shift: int) -> Any:
    """Runs the collective `op` on `array` over the mesh axes `axes`, and returns the resulting global array.

    `dim` is the dimension to split or join; if it is None, one is chosen. `shift` is the distance for `ppermute`.
    """
    mesh, block = array.sharding.mesh, array.sharding.shard_shape(array.shape)
    members = math.prod(mesh.shape[axis] for axis in axes)
    before = arrays.spec_of(array.sharding, array.ndim)
    # An axis's home is the dimension that it splits now. Major axes come first.
    homes = {axis: d for d, names in enumerate(before) for axis in names if axis in axes}
    after = [[axis for axis in names if op == "ppermute" or axis not in axes] for names in before]
    if op in ("reduce_scatter", "all_to_all"):
        fitting = [d for d, size in enumerate(block) if size % members == 0 and dim in (None, d)]
        if not fitting:
            where = "no dimension" if dim is None else f"dimension {dim}"
            raise TpunbError(
                f"{op} splits each device's {list(block)} block {members} ways, and {where} of it "
                f"{'divides' if dim is None else 'does not divide'} so. Use another array, axis or --dim."
            )
        # An all-to-all moves the axes to another dimension, and a reduce-scatter leaves them where they are.
        if op == "all_to_all":
            preferred = [d for d in fitting if d not in homes.values()]
        else:
            preferred = [d for d in fitting if d in homes.values()]
        dim = (preferred or fitting)[0]
    elif op == "all_gather" and not array.ndim:
        raise TpunbError("all_gather joins blocks along a dimension, and a scalar has none. Use EXPR[None].")
    minor_first = [*reversed(homes), *(axis for axis in axes if axis not in homes)]
    steps: list[Step] = [_whole_op(op, axes, members, dim or 0, shift)]
    if op == "all_gather" and dim is None:
        steps = [functools.partial(lax.all_gather, axis_name=a, axis=homes.get(a, 0), tiled=True) for a in minor_first]
    elif op == "all_to_all":
        assert dim is not None
        staying = [axis for axis, home in homes.items() if home == dim]
        if staying and set(homes.values()) != {dim}:
            minor_first = [axis for axis in minor_first if axis not in staying]  # they split that dimension already
            after[dim] = list(before[dim])
        exchange = functools.partial(lax.all_to_all, split_axis=dim, tiled=True)
        steps = [functools.partial(exchange, axis_name=axis, concat_axis=homes.get(axis, dim)) for axis in minor_first]
        after[dim] += minor_first
    elif op == "reduce_scatter":
        after[dim or 0] += axes

    def body(x: Any) -> Any:
        return functools.reduce(lambda value, step: step(value), steps, x)

    body.__name__ = op
    specs = {"in_specs": array.sharding.spec, "out_specs": _partition_spec(after)}
    with jax.set_mesh(mesh):
        return jax.jit(jax.shard_map(body, mesh=mesh, check_vma=False, **specs))(array)


def collective_timer(op: str, value: Any, axes: tuple[str, ...], elements: int) -> Callable[[int], float]:
    """Returns a function that runs the collective a given number of times, and returns the seconds per run.

    Each device's block has `elements` float32 values. All runs are in one program, so that dispatch is paid only once.
    """
    found = value if isinstance(value, Mesh) else getattr(value, "sharding", value).mesh
    mesh = Mesh(found.devices, found.axis_names)
    step = _whole_op(op, axes, math.prod(mesh.shape[axis] for axis in axes), 0, 1)

    def once(_: Any, x: Any) -> Any:
        result = lax.optimization_barrier(step(lax.optimization_barrier(x)))  # or only one element would be sent
        return x.at[0].set(result[0] * 0)

    def repeat(times: Any) -> Any:
        return lax.fori_loop(0, times, once, jnp.full(elements, lax.axis_index(mesh.axis_names), jnp.float32))[:1]

    everywhere = NamedSharding(mesh, jax.P(mesh.axis_names))
    program = jax.jit(jax.shard_map(repeat, mesh=mesh, in_specs=jax.P(), out_specs=everywhere.spec, check_vma=False))

    def seconds(times: int) -> float:
        start = time.perf_counter()
        with jax.set_mesh(mesh):
            program(times).block_until_ready()
        return (time.perf_counter() - start) / times

    return seconds
