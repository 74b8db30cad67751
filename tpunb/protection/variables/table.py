"""Which variables are protected, and where each one's value is now.

A protected variable is a scope and a name. One of a function or a script becomes a variable of the cells once that has
ended. All ranks keep the same table, and the controller keeps it for the workers that come after them.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from tpunb.backends.training import Peers
from tpunb.process import frames
from tpunb.protection.catalog import Protected, Scope
from tpunb.protection.variables import following
from tpunb.protection.variables.following import Level, StandIn
from tpunb.protection.variables.homes import ABSENT, Homes, Variable
from tpunb.runtime.context import Runtime
from tpunb.runtime.frame_variables import Home


class Found(NamedTuple):
    value: Any
    place: StandIn
    is_followed: bool = False  # `place` is not the protected variable itself
    is_awaited: bool = False  # a script that is running has yet to define it


def live_stack() -> list[Level]:
    return following.stack_below(sys._getframe())


def scope_of(frame: FrameType, run_id: str = "") -> Scope:
    return Scope(run_id, os.path.basename(frame.f_code.co_filename), frame.f_code.co_qualname)


class Table:
    """An entry's key names its copies, and never changes."""

    def __init__(self, runtime: Runtime, publish: Callable[[dict[str, Protected]], None]) -> None:
        self.entries: dict[str, Protected] = {}
        self.homes = Homes(runtime)
        self._runtime, self._publish = runtime, publish
        self._scopes: dict[str, Home] = runtime.failures.remains.scopes  # an ended frame still has its last values

    @property
    def _run_id(self) -> str:
        return self._runtime.recorder.request_id.partition("/")[0] if self._runtime.recorder else ""

    def update(self, changed: dict[str, Protected], dropped: Collection[str] = ()) -> None:
        self.entries = {key: one for key, one in (self.entries | changed).items() if key not in dropped}
        for key in list(self._scopes):
            if key not in self.entries or self.entries[key].scope is None:
                del self._scopes[key]
        if self._runtime.rank == 0:
            self._publish(self.entries)

    # From a name to a variable.

    def key_seen_as(self, name: str) -> str | None:
        """The protected variable that a cell means by this name now, if it is one."""
        return self.key_of(self.homes.visible(name))

    def key_of(self, seen: Variable) -> str | None:
        stack = live_stack()
        same = seen, following.outermost(stack, seen, self.homes.read)
        for key in self.entries:
            variable = self._variable(key, stack)
            if variable and (variable in same or any(one.variable == seen for one in self._stand_ins(variable, stack))):
                return key
        return None

    def keys_called(self, name: str) -> list[str]:
        """The one that a cell means comes first, and then those that it can't see."""
        others = [key for key, one in self.entries.items() if one.name == name]
        return list(dict.fromkeys(filter(None, [self.key_seen_as(name), *others])))

    def propose(self, seen: Variable) -> tuple[str, Protected, Home]:
        """A new key and entry for this variable, or for the one that it stands in for."""
        stack = live_stack()
        variable = following.outermost(stack, seen, self.homes.read)
        scope = None
        if variable.home is not self._runtime.namespace:
            frame = next((level.frame for level in stack if _lives_in(level.frame, variable.home)), variable.home)
            assert isinstance(frame, FrameType)
            scope = scope_of(frame, self._run_id)
            scope = scope if frame is variable.home else scope._replace(function="<module>")
        keys = (variable.name + "'" * count for count in itertools.count())
        return next(key for key in keys if key not in self.entries), Protected(variable.name, scope), variable.home

    def add(self, key: str, entry: Protected, home: Home) -> None:
        if entry.scope:
            self._scopes[key] = home
        self.entries = self.entries | {key: entry}

    # From a variable to its value.

    def _variable(self, key: str, stack: Sequence[Level]) -> Variable | None:
        name, scope, _ = self.entries[key]
        if scope is None:
            own = self.homes.of_cells(name)
            script = _script_globals(stack, self._runtime.namespace)
            # A script frees the variables that it has left, when it runs again.
            return Variable(script, name) if script is not None and self.homes.read(own) is ABSENT else own
        if key not in self._scopes and scope.run_id and scope.run_id == self._run_id:  # this is a retry
            for frame, _ in stack:
                if scope_of(frame, scope.run_id) == scope:
                    self._scopes.setdefault(key, frame.f_globals if scope.function == "<module>" else frame)
        return Variable(self._scopes[key], name) if key in self._scopes else None

    def _stand_ins(self, variable: Variable, stack: Sequence[Level]) -> Iterable[StandIn]:
        if not any(frames.is_user_file(frame.f_code.co_filename) for frame, _ in stack):
            return ()
        is_used_up = self._runtime.backend.holds_donated(self.homes.read(variable))
        return following.stand_ins(stack, StandIn(variable, 0), is_used_up)

    def find(self, key: str, stack: Sequence[Level], may_stand_in: Callable[[Any], bool]) -> Found | None:
        """It is None for a variable of a function or a script that these workers haven't run."""
        if (variable := self._variable(key, stack)) is None:
            return None
        for stand_in in self._stand_ins(variable, stack):
            if (value := stand_in.value(self.homes.read)) is not ABSENT and may_stand_in(value):
                return Found(value, stand_in, is_followed=True)
        value = self.homes.read(variable)
        return Found(
            value, StandIn(variable, 0), False, value is ABSENT and variable.home is not self._runtime.namespace
        )

    # When a scope has ended.

    def ended(self, stack: Sequence[Level]) -> list[str]:
        return [key for key, home in self._scopes.items() if not any(_lives_in(frame, home) for frame, _ in stack)]

    def ended_on_all_ranks(self, peers: Peers) -> list[str]:
        if not any(one.scope for one in self.entries.values()):
            return []
        votes = peers.tally(tuple(self.ended(live_stack())))
        return [key for key in self.entries if all(key in vote for vote in votes)]

    def last_value(self, key: str) -> Any:
        return self.homes.read(Variable(self._scopes[key], self.entries[key].name))

    def adopt(self, key: str, value: Any, peers: Peers) -> str:
        """Gives the cells a variable whose function or script has ended. Returns what to tell the user."""
        old, name = self.entries[key], self.name_among_cells(key, peers, value)
        self.homes.keep_lent(name, f"before {old.title} took its name")
        if value is not ABSENT:
            self._runtime.namespace[name] = value
        self.update({key: Protected(name)})
        return f"{old.title} is now the cells' variable `{name}`, and stays protected."

    def name_among_cells(self, key: str, peers: Peers, value: Any = ABSENT, taken: Iterable[str] = ()) -> str:
        """Its own name, unless that would cost the cells another variable."""
        name, scope, _ = self.entries[key]
        if scope is None:
            return name
        protected = {one.name for one in self.entries.values() if one.scope is None}.union(taken)
        other = f"{name}_in_{scope.word}"
        for candidate in itertools.chain([name, other], (f"{other}_{number}" for number in itertools.count(2))):
            is_free = candidate not in protected and self._runtime.namespace.get(candidate, value) is value
            if False not in peers.tally(is_free):
                break
        return candidate


def _lives_in(frame: FrameType, home: Home) -> bool:
    return frame is home or frame.f_globals is home


def _script_globals(stack: Sequence[Level], namespace: dict[str, Any]) -> dict[str, Any] | None:
    mains = (frame for frame, _ in stack if frame.f_globals.get("__name__") == "__main__")
    scripts = (one for one in mains if one.f_globals is not namespace and frames.is_user_file(one.f_code.co_filename))
    return next((frame.f_globals for frame in scripts if frame.f_code.co_name == "<module>"), None)
