"""Running and timing one collective, for `%tpu_collective`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpunb.arrays.cells import thumbnail
from tpunb.arrays.layout import Layout
from tpunb.arrays.shards import concrete, reduce_shards, wait_until_ready
from tpunb.arrays.summaries import Block
from tpunb.backends.capabilities import Collectives
from tpunb.model.errors import TpunbError
from tpunb.ops.base import Op
from tpunb.training.collectives import all_gather

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext

_TIMED_SECONDS = 0.05


def _collectives(host: OpContext) -> Collectives:
    return host.backend.require(host.backend.collectives, "%tpu_collective", "%tpu_comms lists a call's collectives.")


@dataclass(frozen=True)
class ArrayBlocks:
    """An array's layout, and a small picture of what each of one rank's devices holds."""

    layout: Layout
    blocks: dict[int, Block]

    @classmethod
    def of(cls, host: OpContext, value: Any, name: str) -> ArrayBlocks:
        array = concrete(host.arrays, value, name)
        wait_until_ready([array], name, math.inf)
        host.expose([(name, value)])
        shards = array.shards()
        blocks = reduce_shards(thumbnail, array, shards)
        return cls(host.arrays.layout(value), {shard.device: block for shard, block in zip(shards, blocks)})


@dataclass(frozen=True)
class BeforeAndAfter:
    before: ArrayBlocks
    after: ArrayBlocks


@dataclass(frozen=True)
class RunCollective(Op[BeforeAndAfter]):
    """Runs a collective on an array. With `out`, the result becomes a variable of that name."""

    name: str
    expr: str
    axes: tuple[str, ...]
    dim: int | None
    shift: int
    out: str | None

    @property
    def assigns(self) -> tuple[str, ...]:
        return (self.out,) if self.out else ()

    def run(self, host: OpContext) -> BeforeAndAfter:
        collectives, value = _collectives(host), host.evaluate(self.expr)
        layout = host.arrays.layout(value) if host.arrays.as_array(value) else None
        if layout is None or layout.mesh is None:
            raise TpunbError(f"`{self.expr}` is not an array on a mesh. Name one that has a NamedSharding.")
        layout.mesh.check_axes(self.axes)
        if self.dim is not None and not 0 <= self.dim < len(layout.shape):
            raise TpunbError(
                f"`{self.expr}` is {layout.type_name}, and has no dimension {self.dim}. Choose another --dim."
            )
        before = ArrayBlocks.of(host, value, f"`{self.expr}`")
        result = collectives.run_collective(self.name, value, self.axes, self.dim, self.shift)
        after = ArrayBlocks.of(host, result, "The result")
        if self.out:
            host.namespace[self.out] = result
        return BeforeAndAfter(before, after)


@dataclass(frozen=True)
class TimeCollective(Op[float]):
    """Gives the seconds that a collective takes over one axis of an expression's mesh, with `elements` per device."""

    name: str
    expr: str
    axis: str
    elements: int

    def run(self, host: OpContext) -> float:
        time_one = _collectives(host).collective_timer(self.name, host.evaluate(self.expr), (self.axis,), self.elements)
        time_one(1)  # which compiles it
        repeats = 1
        for _ in range(2):  # all hosts must repeat it equally often
            slowest = max(all_gather(time_one(repeats)))
            repeats = max(1, min(10_000, round(_TIMED_SECONDS / slowest)))
        return min(time_one(repeats) for _ in range(3))
