"""Reads and assigns a variable where it lives, whichever namesake the cells are seeing in its place."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from tpunb.process import frame_locals
from tpunb.runtime.context import Runtime
from tpunb.runtime.frame_variables import Home, write

ABSENT: Any = object()


@dataclass(frozen=True, eq=False)
class Variable:
    home: Home
    name: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variable) and other.home is self.home and other.name == self.name

    @classmethod
    def seen_from(cls, frame: FrameType, name: str) -> Variable:
        """The variable that this name means in a frame's code."""
        code = frame.f_code
        is_local = code.co_flags & inspect.CO_OPTIMIZED and name in code.co_varnames + code.co_cellvars
        if is_local or name not in code.co_freevars:
            return cls(frame if is_local else frame.f_globals, name)
        outer = frame.f_back
        while outer and not (name in outer.f_code.co_cellvars and code in outer.f_code.co_consts):
            outer = outer.f_back
        return cls(outer or frame, name)


class Homes:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._namespace, self._remains = runtime, runtime.namespace, runtime.failures.remains

    def of_cells(self, name: str) -> Variable:
        return Variable(self._namespace, name)

    def visible(self, name: str) -> Variable:
        """The variable that a cell means by this name now."""
        shown = self._runtime.shown
        home = shown.homes.get(name, self._namespace) if shown else self._namespace
        return Variable.seen_from(home, name) if isinstance(home, FrameType) else Variable(home, name)

    def _holder(self, variable: Variable) -> dict[str, Any] | None:
        """The dict that has the variable's present value, unless only a frame has it."""
        shown, name, namespace = self._runtime.shown, variable.name, self._namespace
        is_shown = shown is not None and name in shown.homes
        if variable.home is not namespace:
            if shown and is_shown and shown.is_paused and variable == self.visible(name):
                return namespace  # until the cell ends
            return variable.home if isinstance(variable.home, dict) else None
        if shown and is_shown and (shown.is_paused or namespace.get(name, ABSENT) is shown.values[name]):
            return shown.hidden
        return self._remains.hidden if self.is_lent(name) else namespace

    def is_lent(self, name: str) -> bool:
        """Whether the cells see a stopped run's variable under this name."""
        return name in self._namespace and self._namespace[name] is self._remains.lent.get(name, ABSENT)

    def keep_lent(self, name: str, cause: str) -> None:
        """Makes such a variable the cells' own. %tpu_undo brings back the one that it has hidden."""
        if self.is_lent(name):
            del self._remains.lent[name]
            if (hidden := self._remains.hidden.pop(name, ABSENT)) is not ABSENT:
                self._remains.replaced[name] = hidden, cause

    def read(self, variable: Variable) -> Any:
        holder = self._holder(variable)
        if holder is None:
            assert isinstance(variable.home, FrameType)
            holder = frame_locals.read(variable.home)
        return holder.get(variable.name, ABSENT)

    @contextlib.contextmanager
    def assigning(self, variable: Variable) -> Iterator[dict[str, Any]]:
        """Gives a dict that has the variable under its name. What is put there becomes its value."""
        name = variable.name
        if variable.home is self._namespace and self.is_lent(name):  # which stays in tpunb.kept()
            del self._remains.lent[name], self._namespace[name]
            if name in self._remains.hidden:
                self._namespace[name] = self._remains.hidden.pop(name)
        if (holder := self._holder(variable)) is not None:
            yield holder
            return
        assert isinstance(variable.home, FrameType)
        box = {} if (value := self.read(variable)) is ABSENT else {name: value}
        yield box
        if box.get(name, value) is not value:
            write(variable.home, name, box[name])
