"""Values that the notebook holds by handle: making handles, reading through them and dropping them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpunb.arrays.assembly import Export
from tpunb.arrays.shards import array_leaves, concrete, data_layout, select, wait_until_ready
from tpunb.arrays.trees import Leaves
from tpunb.arrays.values import Positions
from tpunb.model.errors import TpunbError
from tpunb.ops.base import Look, Op
from tpunb.runtime import held_values
from tpunb.transport.serialization import Parcel, unpack

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


def _hold(host: OpContext, key: str, value: Any, name: str) -> Leaves:
    layouts = [(path, data_layout(host.arrays, leaf)) for path, leaf in array_leaves(host.arrays, value, name)]
    host.hold(key, value)
    return layouts


@dataclass(frozen=True)
class HoldValue(Look[Leaves]):
    """Holds an expression's value under `key`, and gives the layouts of its arrays."""

    key: str
    expr: str

    def run(self, host: OpContext) -> Leaves:
        return _hold(host, self.key, host.evaluate(self.expr), self.expr)


@dataclass(frozen=True)
class HoldChild(Op[Leaves]):
    """Holds an attribute or an item of a held value under `key`, and gives the layouts of its arrays."""

    key: str
    parent: str
    step: Parcel  # holds the attribute's name or the item's key
    is_attribute: bool
    name: str

    def run(self, host: OpContext) -> Leaves:
        parent, step = held_values.lookup(self.parent), unpack(self.step, f"the key of {self.name}")
        try:
            value = getattr(parent, step) if self.is_attribute else parent[step]
        except (AttributeError, LookupError, TypeError) as error:
            raise TpunbError(f"There is no {self.name}: {type(error).__name__}: {error}.") from None
        return _hold(host, self.key, value, self.name)


@dataclass(frozen=True)
class FetchHeld(Op[Export]):
    """Gives each rank's share of a held value."""

    key: str
    name: str
    owner: int  # the rank whose value is wanted
    limit: int

    runs_user_code = False

    def run(self, host: OpContext) -> Export:
        return host.export(held_values.lookup(self.key), self.name, self.owner, self.limit)


@dataclass(frozen=True)
class SelectHeld(Op[Export]):
    """Gives each rank's pieces of a selection from a held array."""

    key: str
    name: str
    wanted: list[Positions]  # along each dimension

    runs_user_code = False

    def run(self, host: OpContext) -> Export:
        value = held_values.lookup(self.key)
        array = concrete(host.arrays, value, self.name)
        host.expose([(self.name, value)])
        wait_until_ready([array], self.name, math.inf)
        return Export(pieces=[(None, index, part) for index, part in select(array, self.wanted)])


@dataclass(frozen=True)
class DropHandles(Op[None]):
    keys: list[str]

    runs_user_code = False

    def run(self, host: OpContext) -> None:
        held_values.table.drop(self.keys)


@dataclass(frozen=True)
class EndSession(Op[None]):
    """Drops all handles of a notebook that has left, or has been replaced by another. The controller sends it."""

    session: str

    runs_user_code = False

    def run(self, host: OpContext) -> None:
        held_values.table.end_session(self.session)
        host.runtime.snapshots.clear()
