"""Describing arrays. Each host reports on what it holds, and none launches a program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpunb.arrays import values
from tpunb.arrays.layout import Layout, LayoutKind, MeshInfo
from tpunb.arrays.reader import ArrayReader, LocalShard
from tpunb.arrays.shards import (
    READY_SECONDS,
    array_leaves,
    concrete,
    data_layout,
    deleted_message,
    select,
    wait_until_ready,
)
from tpunb.arrays.summaries import ArrayPreview, ShardValues, Stats
from tpunb.arrays.trees import Leaves
from tpunb.model.errors import TpunbError
from tpunb.ops.base import Op

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext

_PREVIEW_BYTES = 32 * 2**20  # per shard


@dataclass(frozen=True)
class DescribeMesh(Op[MeshInfo]):
    """Gives the mesh that an expression is, or lies on."""

    expr: str

    def run(self, host: OpContext) -> MeshInfo:
        value = host.evaluate(self.expr)
        if (mesh := host.arrays.mesh(value)) is None:
            raise TpunbError(
                f"`{self.expr}` is of type {type(value).__name__}, and has no mesh of devices. "
                "Name a Mesh, a NamedSharding or an array that has one."
            )
        return mesh


@dataclass(frozen=True)
class DescribeLayouts(Op[Leaves]):
    """Gives the layout of each array in an expression's value. It reads no data."""

    expr: str

    def run(self, host: OpContext) -> Leaves:
        leaves = array_leaves(host.arrays, host.evaluate(self.expr), self.expr)
        layouts = [(path, host.arrays.layout(leaf)) for path, leaf in leaves]
        if all(layout.deleted for _, layout in layouts):
            raise TpunbError(deleted_message(f"`{self.expr}`"))
        return layouts


@dataclass(frozen=True)
class Inspection:
    """One rank's findings."""

    leaves: Leaves
    shards: list[list[ShardValues]]  # for each leaf, the findings on each local device
    resolution: int  # the most rows and columns that a heat map has


@dataclass(frozen=True)
class Inspect(Op[Inspection]):
    """Gives statistics of every local shard of each array in an expression's value."""

    expr: str

    def run(self, host: OpContext) -> Inspection:
        name = f"`{self.expr}`"
        leaves = array_leaves(host.arrays, host.evaluate(self.expr), self.expr)
        arrays = [concrete(host.arrays, leaf, name + path) for path, leaf in leaves]
        wait_until_ready(arrays, name, READY_SECONDS)
        host.expose([(name + path, leaf) for path, leaf in leaves], compares_replicas=True)
        found = Inspection([], [], _resolution(len(leaves)))
        for (path, leaf), array in zip(leaves, arrays):
            layout = data_layout(host.arrays, leaf)
            if layout.kind == LayoutKind.CPU:
                raise TpunbError(f"{name}{path} is on the CPU, not on the chips. Fetch it with %tpu_pull.")
            found.leaves.append((path, layout))
            found.shards.append([_shard_values(layout, shard, found.resolution) for shard in array.shards()])
        return found


def _resolution(leaf_count: int) -> int:
    """The more leaves there are, the coarser their heat maps, so that the reply stays small."""
    if leaf_count <= 8:
        return 96
    return 32 if leaf_count <= 256 else 12


def _shard_values(layout: Layout, shard: LocalShard, resolution: int) -> ShardValues:
    data = shard.read()
    patch = values.patch(layout, shard.index, data, resolution) if shard.is_first_replica else None
    return ShardValues(shard.device, shard.index, values.statistics(data), values.digest(data), patch)


def preview(reader: ArrayReader, value: Any) -> ArrayPreview | None:
    """This rank's part of a summary, if `value` is an array whose own repr can't show its values."""
    array = reader.as_array(value)
    if array is None or array.is_deleted or array.is_whole:
        return None
    layout = data_layout(reader, value)
    try:
        wait_until_ready([array], "", READY_SECONDS)
    except TpunbError:
        return ArrayPreview(layout, [], None)
    corners = [(index, part.copy()) for index, part in select(array, values.corner_positions(layout.shape)[0])]
    if layout.shard_bytes > _PREVIEW_BYTES:
        return ArrayPreview(layout, corners, None)
    stats = (values.statistics(shard.read()) for shard in array.shards() if shard.is_first_replica)
    return ArrayPreview(layout, corners, sum(stats, Stats()))
