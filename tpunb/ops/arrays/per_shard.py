"""A cell that runs once for each local shard, on NumPy arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tpunb.arrays.layout import Layout
from tpunb.arrays.reader import LocalShard
from tpunb.arrays.shards import concrete, wait_until_ready
from tpunb.model.errors import TpunbError
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_hosts
from tpunb.ops.base import Op
from tpunb.training.exchanges import Peers
from tpunb.transport.serialization import remember_source

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class RunPerShard(Op[None]):
    """Runs `code` for each local shard of `inputs`, and joins the shards of each of `outputs` into a global array."""

    code: str
    inputs: list[str]
    outputs: list[str]
    cell_number: int | None = None

    reports_dead_threads = True

    @property
    def source(self) -> str:
        return self.code

    @property
    def assigns(self) -> tuple[str, ...]:
        return tuple(self.outputs)

    def run(self, host: OpContext) -> None:
        values = {name: host.evaluate(name) for name in self.inputs}
        shards = {name: _local_shards(host, value, name) for name, value in values.items()}
        first = self.inputs[0]
        devices = sorted(host.arrays.layout(values[first]).device_ids)
        for name, value in values.items():
            if sorted(host.arrays.layout(value).device_ids) != devices:
                raise TpunbError(f"`{name}` and `{first}` are on different devices. Put all inputs on the same ones.")
            host.runtime.check_same("%%tpu_colocated", name, value)
        results = self._run_on_each(host, shards)
        # Nothing is assigned anywhere unless every shard has a result, of one shape.
        kinds = {name: {d: (part.shape, part.dtype) for d, part in parts.items()} for name, parts in results.items()}
        all_kinds = Peers("per_shard()").all_gather(kinds)
        arrays = {}
        for name in self.outputs:
            kind_by_device = {device: kind for theirs in all_kinds for device, kind in theirs[name].items()}
            arrays[name] = _join(host, name, results[name], kind_by_device, like=values[first])
        host.namespace.update(arrays)

    def _run_on_each(
        self, host: OpContext, shards: dict[str, dict[int, LocalShard]]
    ) -> dict[str, dict[int, np.ndarray]]:
        """The value of each output on each local device."""
        remember_source(host.request.filename, self.code.splitlines(keepends=True))
        compiled = compile(host.shell.transform_cell(self.code), host.request.filename, "exec")
        results: dict[str, dict[int, np.ndarray]] = {name: {} for name in self.outputs}
        for device in shards[self.inputs[0]]:
            scope = {name: value for name, value in host.namespace.items() if name not in self.outputs}
            scope |= {name: shards[name][device].read().copy() for name in self.inputs}
            exec(compiled, scope)
            for name in self.outputs:
                if name not in scope:
                    raise TpunbError(f"The cell didn't assign `{name}`, which --outputs names.")
                results[name][device] = np.asarray(scope[name])
        return results


def _local_shards(host: OpContext, value: Any, name: str) -> dict[int, LocalShard]:
    if [path for path, _ in host.arrays.leaves(value)] != [""]:
        raise TpunbError(f"`{name}` is of type {type(value).__name__}. Each of --inputs must be one device array.")
    array = concrete(host.arrays, value, f"`{name}`")
    wait_until_ready([array], name, math.inf)
    return {shard.device: shard for shard in array.shards()}


def _join(
    host: OpContext,
    name: str,
    parts: dict[int, np.ndarray],
    kinds: dict[int, tuple[tuple[int, ...], np.dtype]],
    like: Any,
) -> Any:
    """Makes a global array of this rank's `parts`. `kinds` has the shape and the dtype of every device's part."""
    builder = host.backend.require(host.backend.builder, "Building an array from shards", "Use a %%tpu cell.")
    groups = list(group_by_value(kinds).items())
    if len(groups) > 1:
        found = "; ".join(f"{dtype}{list(shape)} on {name_hosts(ids, 'device')}" for (shape, dtype), ids in groups[:3])
        raise TpunbError(f"The shards of `{name}` differ: {found}. Give them all one shape and type.")
    (shape, dtype), _ = groups[0]
    if dtype.kind in "OSUMm":
        raise TpunbError(f"`{name}` is of type {dtype}, which a device can't hold. Make it an array of numbers.")
    layout = host.arrays.layout(like)
    shard_shape, dims = _place(name, shape, layout)
    whole = tuple(size if dim is None else size * layout.ways[dim] for size, dim in zip(shard_shape, dims))
    return builder.from_shards(like, whole, dtype, dims, {d: part.reshape(shard_shape) for d, part in parts.items()})


def _place(name: str, shape: tuple[int, ...], like: Layout) -> tuple[tuple[int, ...], list[int | None]]:
    """A result's shard shape, and for each of its dimensions the dimension of the input that it is split like."""
    split: list[int | None] = [dim for dim, ways in enumerate(like.ways) if ways > 1]
    if not shape:  # one number per shard
        return (1,) * len(split), split
    if any(like.ways[dim] > 1 for dim in range(len(shape), len(like.shape))):
        raise TpunbError(
            f"A shard of `{name}` has shape {list(shape)}, without the input's split dimension {split[-1]}. "
            "Keep that dimension, for example with keepdims=True."
        )
    return shape, [dim if dim < len(like.shape) else None for dim in range(len(shape))]
