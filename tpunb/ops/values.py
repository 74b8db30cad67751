"""Moving values between the notebook and the hosts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.arrays.assembly import Export
from tpunb.ops.base import Look, Op
from tpunb.protocol.requests import Failure, FailureKind
from tpunb.training.stopped_frames import keeping_weights
from tpunb.transport.serialization import Parcel, unpack

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class Push(Op[None]):
    """Assigns variables."""

    values: Parcel  # holds a dict of names and values
    names: tuple[str, ...]

    is_push = True

    @property
    def assigns(self) -> tuple[str, ...]:
        return self.names

    def run(self, host: OpContext) -> None:
        host.namespace.update(unpack(self.values, ", ".join(self.names)))


@dataclass(frozen=True)
class Pull(Look[Export]):
    """Gives each rank's share of an expression's value."""

    expr: str
    owner: int | None  # the rank whose value is wanted; None means that of every rank
    limit: int  # in bytes

    reports_dead_threads = True

    def run(self, host: OpContext) -> Export:
        return host.export(host.evaluate(self.expr), f"`{self.expr}`", self.owner, self.limit)

    def tolerates(self, rank: int, failure: Failure) -> bool:
        # A variable that only the owner has is still there to be pulled.
        return self.owner not in (None, rank) and failure.kind is FailureKind.MISSING


@dataclass(frozen=True)
class CallFunction(Op[Export]):
    """Calls a function from the notebook, and gives each rank's share of the result."""

    call: Parcel  # holds the function, its arguments and its keywords
    name: str
    limit: int

    reports_dead_threads = True

    def run(self, host: OpContext) -> Export:
        function, args, kwargs = unpack(self.call, self.name)
        with keeping_weights(host.runtime):
            result = function(*args, **kwargs)
        return host.export(result, f"the result of {self.name}", None, self.limit)
