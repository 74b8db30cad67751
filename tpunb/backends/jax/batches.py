"""Makes global arrays from each host's rows of a batch.

The rows are first put on the host's own devices, which launches no program. Then they move to the wanted sharding.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from tpunb.backends.prefetch import Prefetcher
from tpunb.backends.training import Peers, StagedBatch
from tpunb.model.errors import TpunbError


@functools.lru_cache(maxsize=256)
def _staging(target: Sharding, shape: tuple[int, ...]) -> Sharding:
    """Returns a sharding in which each host holds only its own rows. That is `target` itself, if it qualifies."""
    hosts = jax.process_count()
    rows = shape[0] // hosts
    spans = {d: index[0].indices(shape[0])[:2] for d, index in target.devices_indices_map(shape).items()}
    if all(
        d.process_index * rows <= start and stop <= (d.process_index + 1) * rows for d, (start, stop) in spans.items()
    ):
        return target
    # On hardware a row of the mesh crosses hosts, and those hosts would have to give the same rows.
    devices = np.array(sorted(target.device_set, key=lambda d: (d.process_index, d.id))).reshape(hosts, -1)
    axes = ("host", "local") if rows % devices.shape[1] == 0 else "host"
    return NamedSharding(Mesh(devices, ("host", "local")), PartitionSpec(axes))


def _stage(path: Any, leaf: Any, target: Sharding) -> jax.Array:
    """Puts this host's rows of one leaf on its devices, as its part of a global array."""
    name, local = f"batch{jax.tree_util.keystr(path)}", np.asarray(leaf)
    if not local.ndim or local.dtype.kind in "OSUMm":
        raise TpunbError(f"{name} is {local.dtype}{list(local.shape)}. Every leaf of a batch must be rows of numbers.")
    if isinstance(target, NamedSharding) and len(target.spec) > local.ndim:
        raise TpunbError(
            f"{name} has the shape {list(local.shape)}, too few dimensions for {target.spec}. "
            "Give a pytree of shardings, with one for each leaf."
        )
    rows, hosts = local.shape[0], jax.process_count()
    shape = (rows * hosts, *local.shape[1:])
    try:
        target.shard_shape(shape)
    except (ValueError, AssertionError):
        mesh_shape = dict(target.mesh.shape) if hasattr(target, "mesh") else ""
        raise TpunbError(
            f"{name} has {rows} rows on each of {hosts} hosts, and the global shape {list(shape)} doesn't divide "
            f"as {getattr(target, 'spec', target)} over {mesh_shape}. "
            "Choose another batch size, or drop a short last batch."
        ) from None
    offset = jax.process_index() * rows
    local = local.astype(jax.dtypes.canonicalize_dtype(local.dtype))  # a copy, as loaders reuse their buffers

    def part(index: tuple[slice, ...]) -> np.ndarray:
        start, stop, _ = index[0].indices(shape[0])
        return local[(slice(start - offset, stop - offset), *index[1:])]

    return jax.make_array_from_callback(shape, _staging(target, shape), part)


def stage_batches(batches: Iterable[Any], shardings: Any, prefetch: int, peers: Peers) -> Prefetcher:
    """Checks the shardings, and starts to stage the batches on a thread."""
    for target in jax.tree.leaves(shardings) or [shardings]:
        if not isinstance(target, Sharding):
            raise TpunbError(
                f"shard_batches() takes a sharding, such as NamedSharding(mesh, P('data')), not {target!r}."
            )
        if len({device.process_index for device in target.device_set}) != jax.process_count():
            raise TpunbError("shard_batches() takes rows from every host, so its sharding must cover them all.")

    def stage(batch: Any) -> StagedBatch:
        targets = jax.tree.broadcast(shardings, batch)
        staged = jax.tree_util.tree_map_with_path(_stage, batch, targets)
        leaves = jax.tree_util.tree_leaves_with_path(batch)
        description = ", ".join(f"{jax.tree_util.keystr(path)} {list(np.shape(leaf))}".strip() for path, leaf in leaves)

        def finish() -> Any:
            with jax.set_mesh(None):
                return jax.tree.map(
                    lambda a, target: a if a.sharding == target else jax.device_put(a, target), staged, targets
                )

        return StagedBatch(description, finish)

    return Prefetcher(iter(batches), stage, prefetch)
