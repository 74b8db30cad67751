"""A cell that runs once for each local shard, on NumPy arrays."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tpunb.arrays.layout import Layout
from tpunb.arrays.shards import concrete, wait_until_ready
from tpunb.guard.votes import Offer
from tpunb.model.errors import TpunbError
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_hosts
from tpunb.ops.expressions import evaluate
from tpunb.protocol.requests import Request
from tpunb.transport.serialization import remember_source

if TYPE_CHECKING:
    from tpunb.worker.main import Worker


def run_per_shard(worker: Worker, request: Request, code: str, inputs: list[str], outputs: list[str]) -> None:
    remember_source(request.filename, code.splitlines(keepends=True))
    compiled = compile(worker.shell.transform_cell(code), request.filename, "exec")
    values = {name: evaluate(worker, Request("", "pull", {}), name) for name in inputs}
    shards = {name: _numpy_shards(worker, value, name) for name, value in values.items()}
    like, layout = values[inputs[0]], worker.backend.layout(values[inputs[0]])
    for name, value in values.items():
        if sorted(worker.backend.layout(value).device_ids) != sorted(layout.device_ids):
            raise TpunbError(f"`{name}` and `{inputs[0]}` are on different devices. Put all inputs on the same ones.")
    results: dict[str, dict[int, np.ndarray]] = {name: {} for name in outputs}
    for device in shards[inputs[0]]:
        scope = {name: value for name, value in worker.shell.user_ns.items() if name not in outputs}
        exec(compiled, scope := scope | {name: shards[name][device].read().copy() for name in inputs})
        for name in outputs:
            if name not in scope:
                raise TpunbError(f"The cell didn't assign `{name}`, which --outputs names.")
            results[name][device] = np.asarray(scope[name])
    kinds = {name: {d: (part.shape, part.dtype) for d, part in parts.items()} for name, parts in results.items()}
    # Nothing is assigned anywhere unless every shard has a result, of one shape.
    assert worker.guard.activation
    everyone = worker.guard.agree(worker.guard.activation, Offer("gather", None, "shards", (), "the cell's end", kinds))
    arrays = {}
    for name in outputs:
        groups = group_by_value({device: kind for theirs in everyone for device, kind in theirs[name].items()})
        if len(groups) > 1:
            found = "; ".join(f"{t}{list(s)} on {name_hosts(ds, 'device')}" for (s, t), ds in list(groups.items())[:3])
            raise TpunbError(f"The shards of `{name}` differ: {found}. Give them all one shape and type.")
        ((shape, dtype),) = groups
        if dtype.kind in "OSUMm":
            raise TpunbError(f"`{name}` is of type {dtype}, which a device can't hold. Make it an array of numbers.")
        shard_shape, dims = _place(name, shape, layout)
        whole = tuple(size * (1 if dim is None else layout.ways[dim]) for size, dim in zip(shard_shape, dims))
        parts = {device: part.reshape(shard_shape) for device, part in results[name].items()}
        arrays[name] = worker.backend.from_shards(like, whole, dtype, dims, parts)
    worker.shell.user_ns.update(arrays)


def _numpy_shards(worker: Worker, value: Any, name: str) -> dict[int, Any]:
    if [path for path, _ in worker.backend.leaves(value)] != [""]:
        raise TpunbError(f"`{name}` is of type {type(value).__name__}. Each of --inputs must be one device array.")
    array = concrete(worker, value, f"`{name}`")
    wait_until_ready([array], name, math.inf)
    return {shard.device: shard for shard in array.shards()}


def _place(name: str, shape: tuple[int, ...], like: Layout) -> tuple[tuple[int, ...], list[int | None]]:
    """A result's shard shape, and for each of its dimensions the input's that it is split like."""
    split: list[int | None] = [dim for dim, ways in enumerate(like.ways) if ways > 1]
    if not shape:  # one number a shard
        return (1,) * len(split), split
    if any(like.ways[dim] > 1 for dim in range(len(shape), len(like.shape))):
        raise TpunbError(
            f"A shard of `{name}` has shape {list(shape)}, without the input's split dimension {split[-1]}. "
            "Keep that dimension, for example with keepdims=True."
        )
    return shape, [dim if dim < len(like.shape) else None for dim in range(len(shape))]
