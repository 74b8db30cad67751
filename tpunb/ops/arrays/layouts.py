"""Describing where arrays lie. It reads no data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.arrays.layout import MeshInfo
from tpunb.arrays.shards import deleted_message, layouts_in
from tpunb.arrays.trees import Leaves
from tpunb.model.errors import TpunbError
from tpunb.ops.arrays.subjects import Subject, evaluate
from tpunb.ops.base import Look

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class DescribeMesh(Look[MeshInfo]):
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
class Described:
    subject: Subject
    leaves: Leaves
    without_devices: list[str]  # the paths of the arrays that have no sharding, such as NumPy's


@dataclass(frozen=True)
class DescribeLayouts(Look[Described]):
    """Gives the layout of each array in an expression's value."""

    expr: str

    def run(self, host: OpContext) -> Described:
        value, subject = evaluate(host, self.expr)
        layouts = layouts_in(host.arrays, value, self.expr)
        if all(layout.deleted for _, layout in layouts):
            raise TpunbError(deleted_message(f"`{subject.name}`"))
        return Described(subject, layouts, [path for path, _ in host.arrays.host_leaves(value)])
