"""Looking at a call without making it, for `%tpu_comms` and `%tpu_plan`. Only rank 0 gives a result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpunb.arrays.layout import MeshInfo
from tpunb.ops.base import Op
from tpunb.planning.calls import parse_cell
from tpunb.planning.hlo.traffic import read_traffic
from tpunb.planning.records import Traffic
from tpunb.process.frames import is_user_file
from tpunb.transport.serialization import Parcel, pack, remember_source

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


def _take_apart(host: OpContext, call: str) -> tuple[Any, tuple, dict[str, Any]]:
    """Evaluates the function, the arguments and the keywords of a call."""
    remember_source(host.request.filename, call.splitlines(keepends=True))
    _, parts = parse_cell(call, host.request.filename)
    return host.evaluate(parts)


@dataclass(frozen=True)
class ListCollectives(Op[Traffic | None]):
    """Compiles a call, and gives the collectives in it."""

    call: str

    def run(self, host: OpContext) -> Traffic | None:
        compiler = host.backend.require(host.backend.compiler, "%tpu_comms", "Run the call in a %%tpu cell.")
        function, args, kwargs = _take_apart(host, self.call)
        compiled = compiler.compile_call(function, args, kwargs, wanted=host.rank == 0)
        if compiled is None or host.rank != 0:
            return None
        return read_traffic(compiled, host.info.type, host.info.devices, is_user_file)


@dataclass(frozen=True)
class AbstractCall:
    call: Parcel  # only a compiler process opens this, as that needs the framework
    mesh: MeshInfo | None  # the mesh that the arguments lie on


@dataclass(frozen=True)
class MakeAbstractCall(Op[AbstractCall | None]):
    """Gives a call without its data and its devices, which can be compiled for another slice."""

    call: str

    def run(self, host: OpContext) -> AbstractCall | None:
        instead = "%tpu_comms and %tpu_memory describe this slice."
        planning = host.backend.require(host.backend.planning, "%tpu_plan", instead)
        function, args, kwargs = _take_apart(host, self.call)  # on every rank, in case that launches something
        if host.rank != 0:
            return None
        function_name = self.call.partition("(")[0]
        portable, mesh = planning.make_portable(function, args, kwargs, f"`{function_name}`")
        return AbstractCall(pack(portable, self.call), mesh)
