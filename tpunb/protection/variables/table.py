"""Which variables are protected, and where each one's value is now.

A protected variable is a scope and a name. One of a function or a script becomes a variable of the cells once that has
ended. All ranks keep the same table, and the controller keeps it for the workers that come after them.
"""

from __future__ import annotations

import itertools
import os
import sys
import traceback
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, cast

from tpunb.backends.training import Peers
from tpunb.process import frames
from tpunb.process.references.statements import Level
from tpunb.protection.catalog import Protected, Scope
from tpunb.protection.variables import following
from tpunb.protection.variables.following import StandIn
from tpunb.protection.variables.homes import ABSENT, Homes, Variable
from tpunb.runtime.context import Runtime
from tpunb.runtime.frame_variables import Home


class Found(NamedTuple):
    value: Any
    place: StandIn
    is_followed: bool = False  # `place` is not the protected variable itself
    is_awaited: bool = False  # a script that is running has yet to define it


def live_stack() -> list[Level]:
    """It includes the frames of the requests that this one runs inside."""
    return [Level(frame, frame.f_lasti, line) for frame, line in traceback.walk_stack(sys._getframe())][::-1]


def scope_of(frame: FrameType, run_id: str = "") -> Scope:
    return Scope(run_id, os.path.basename(frame.f_code.co_filename), frame.f_code.co_qualname)


def _scopes_in(stack: Sequence[Level], run_id: str) -> Iterator[tuple[Scope, Home]]:
    for depth, (frame, _, _) in enumerate(stack):
        scope = scope_of(frame, run_id)
        yield scope._replace(function="<module>"), frame.f_globals
        if scope.function != "<module>":
            yield scope._replace(caller_line=stack[depth - 1].line if depth else 0), frame


class Table:
    """An entry's key names its copies, and never changes."""

    def __init__(
        self, runtime: Runtime, publish: Callable[[dict[str, Protected]], None], is_like: Callable[[str, Any], bool]
    ) -> None:
        """`is_like` says whether a value has the shapes of an entry's latest copy."""
        self._is_like = is_like
        self._accepted: dict[str, Hashable] = {}  # the stand-in that has last passed that test, which takes time
        self.entries: dict[str, Protected] = {}
        self.homes = Homes(runtime)
        self._runtime, self._publish = runtime, publish
        self._scopes: dict[str, Home] = runtime.failures.remains.scopes  # an ended frame still has its last values

    @property
    def _run_id(self) -> str:
        return self._runtime.recorder.run_id if self._runtime.recorder else ""

    def update(self, changed: dict[str, Protected], dropped: Collection[str] = ()) -> None:
        self.entries = {key: one for key, one in (self.entries | changed).items() if key not in dropped}
        self._accepted.clear()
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
            found = self.find(key, stack)
            if found and (self._variable(key, stack) in same or found.place.variable == seen):
                return key
        return None

    def key_among_cells(self, name: str) -> str | None:
        """The cells' own variable of this name, if it is protected."""
        return next((key for key, one in self.entries.items() if one.scope is None and one.name == name), None)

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
            scopes = (one for one, home in _scopes_in(stack, self._run_id) if home is variable.home)
            scope = next(scopes, None) or scope_of(cast(FrameType, variable.home))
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
            is_freed = name in self._runtime.freed_by_script and self.homes.read(own) is ABSENT
            script = _script_globals(stack, self._runtime.namespace) if is_freed else None
            return own if script is None else Variable(script, name)
        home = self._scopes.get(key)
        if home is None and not (scope.run_id and scope.run_id == self._run_id):
            return None
        if home is None or not any(_lives_in(frame, home) for frame, _, _ in stack):
            # The function may be running again, as in the next epoch or in a retry.
            again = next((own for other, own in _scopes_in(stack, "") if scope.is_same(other)), None)
            if again is not None:
                self._scopes[key] = again
            elif isinstance(home, FrameType):  # whose other variables must not stay on the devices
                self._scopes[key] = {name: self.homes.read(Variable(home, name))}
        return Variable(self._scopes[key], name) if key in self._scopes else None

    def _stand_ins(self, variable: Variable, stack: Sequence[Level]) -> Iterable[StandIn]:
        if not any(frames.is_user_file(frame.f_code.co_filename) for frame, _, _ in stack):
            return ()
        is_used_up = self._runtime.backend.holds_donated(self.homes.read(variable))
        return following.stand_ins(stack, StandIn(variable, 0), is_used_up)

    def find(self, key: str, stack: Sequence[Level]) -> Found | None:
        """It is None for a variable of a function or a script that these workers haven't run."""
        if (variable := self._variable(key, stack)) is None:
            return None
        for stand_in in self._stand_ins(variable, stack):
            value, which = stand_in.value(self.homes.read), (stack[stand_in.depth].frame.f_code, stand_in.variable.name)
            if (
                value is not ABSENT
                and value is not None
                and (self._accepted.get(key) == which or self._is_like(key, value))
            ):
                self._accepted[key] = which
                return Found(value, stand_in, is_followed=True)
        value = self.homes.read(variable)
        return Found(
            value, StandIn(variable, 0), False, value is ABSENT and variable.home is not self._runtime.namespace
        )

    # When a scope has ended.

    def ended(self, stack: Sequence[Level]) -> list[str]:
        return [key for key, home in self._scopes.items() if not any(_lives_in(frame, home) for frame, _, _ in stack)]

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
        return f"The last copy of {old.title} is now the cells' variable `{name}`, which stays protected."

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
    mains = (frame for frame, _, _ in stack if frame.f_globals.get("__name__") == "__main__")
    scripts = (one for one in mains if one.f_globals is not namespace and frames.is_user_file(one.f_code.co_filename))
    return next((frame.f_globals for frame in scripts if frame.f_code.co_name == "<module>"), None)
