"""What an operation may use on the worker that runs it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from tpunb.arrays.assembly import Export
from tpunb.arrays.export import export
from tpunb.arrays.reader import ArrayReader, DeviceArray
from tpunb.backends.base import Backend
from tpunb.guard.marks import Marker, own_mark
from tpunb.guard.origins import Kind
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Device, SliceInfo
from tpunb.protocol.requests import Request
from tpunb.protocol.topics import WorkerTopics
from tpunb.runtime import held_values
from tpunb.runtime.context import Runtime
from tpunb.runtime.failures import MissingName
from tpunb.runtime.reloading.reloader import Reloader
from tpunb.runtime.shell import HostShell
from tpunb.transport.serialization import remember_source

State = TypeVar("State")


@dataclass(frozen=True)
class WorkerParts:
    """The parts of a worker that last as long as it does."""

    runtime: Runtime
    info: SliceInfo
    devices: dict[int, Device]  # all of the slice's, by id
    shell: HostShell
    reloader: Reloader
    topics: WorkerTopics
    states: dict[type, Any]

    @property
    def rank(self) -> int:
        return self.runtime.rank

    @property
    def backend(self) -> Backend:
        return self.runtime.backend

    @property
    def arrays(self) -> ArrayReader:
        return self.runtime.backend.arrays

    @property
    def namespace(self) -> dict[str, Any]:
        """The variables of cells."""
        return self.runtime.namespace

    def state(self, kind: type[State]) -> State:
        """This worker's one instance of `kind`, for an operation that must remember something until its next turn."""
        if kind not in self.states:
            self.states.setdefault(kind, kind())
        return self.states[kind]


@dataclass(frozen=True)
class OpContext(WorkerParts):
    """A worker, during one request."""

    request: Request

    def hold(self, key: str, value: Any) -> None:
        """Keeps `value` for a handle of the notebook that sent the request."""
        held_values.table.hold(self.request.session, key, value)

    def export(self, value: Any, name: str, owner: int | None, limit: int) -> Export:
        """This rank's share of a value for the notebook, which wants that of the rank `owner`, or of every rank."""
        launches = self.backend.launches

        def must_match(part: Any, array: DeviceArray) -> bool:
            # Where every rank's value is wanted, each gives its own copy of a replicated array, which mixes nothing.
            return launches is not None and not (array.is_whole and owner is None) and bool(launches.origin(part))

        is_owner = owner in (None, self.rank)
        share, named = export(self.arrays, self.devices, self.rank, value, name, is_owner, limit, must_match)
        self.expose(named)
        return share

    def expose(self, arrays: Iterable[tuple[str, Any]], compares_replicas: bool = False) -> None:
        """Says that the result holds values of these arrays, each given with its name for messages.

        The request then fails unless all ranks mean the same arrays. An operation that `compares_replicas` itself
        may show an array that was built with replicas that differ.
        """
        launches, state = self.backend.launches, self.runtime.own_thread("expose")
        if launches is None or not state.is_guarded:
            return
        strict, trusting = Marker(state.trusts_replicas), Marker(trusts_replicas=True)
        for name, array in arrays:
            if known := launches.origin(array):
                group, origin = known
                marker = trusting if compares_replicas and origin[0].kind is Kind.BUILT else strict
                state.exposed.append(marker.mark(name, group, origin))
            elif len(self.runtime.hosts) > 1:
                state.exposed.append(own_mark(name))

    def evaluate(self, expr: str | ast.expr) -> Any:
        """The value of a user's expression among the variables of cells."""
        tree = self.parse(expr) if isinstance(expr, str) else ast.Expression(expr)
        code = compile(tree, "<expression>", "eval")
        try:
            return eval(code, self.namespace)
        except NameError as error:
            if error.name not in code.co_names:
                raise
            name = error.name
        raise MissingName(f"`{name}` is not defined there. Define it in a %%tpu cell, or send it with %tpu_push.")

    def parse(self, expr: str) -> ast.Expression:
        remember_source("<expression>", expr.strip().splitlines(keepends=True))
        try:
            return ast.parse(expr.strip(), "<expression>", "eval")
        except SyntaxError as error:
            hint = " Flags go before it." if re.search(r"\s--[a-z]", expr) else ""
            raise TpunbError(f"`{expr}` is not a Python expression: {error.msg}.{hint}") from None
