"""Lets cells use the variables of frames that are paused, or that have stopped."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from tpunb.backends.base import Backend
from tpunb.model.units import list_some
from tpunb.process import frame_locals, frames
from tpunb.process.references.assigning import assign
from tpunb.process.references.statements import Level

_ABSENT = object()
Home = FrameType | dict[str, Any]  # where a variable lives: in a function's frame, or among some globals
ScopeNames = dict[FrameType, str]  # the key of each in `tpunb.kept()`


class Weights(NamedTuple):
    """A function's variable that has the newest weights."""

    frame: FrameType
    scope: str  # the frame's key in `tpunb.kept()`
    name: str


class Shown(NamedTuple):
    """The variables of live frames that stand among those of the cells for a while."""

    homes: dict[str, Home]
    values: dict[str, Any]  # as the frames have them
    hidden: dict[str, Any]  # the cells' own values of those names, where they have any
    is_paused: bool  # so that assignments will reach the frames
    scopes: dict[str, dict[str, Any]]  # weights whose names are taken, for `tpunb.kept()`


def is_plain_name(name: object) -> bool:
    """Whether it is the name of a variable that a user has made, unlike `__file__` or a compiler's `.0`."""
    return isinstance(name, str) and name.isidentifier() and not (name.startswith("__") and name.endswith("__"))


def locals_of(frame: FrameType) -> dict[str, Any]:
    """The local variables of a function's frame. Other frames have none."""
    return {name: value for name, value in frame_locals.read(frame).items() if is_plain_name(name)}


def without_plumbing(stack: Sequence[Level], backend: Backend) -> list[Level]:
    """The frames of the user's code and of the libraries that it calls, but not the framework's."""
    own = [level for level in stack if not (frames.is_plumbing(level.frame) or backend.is_framework(level.frame))]
    return [level for level in own if "/asyncio/" not in level.frame.f_code.co_filename]


def name_scopes(stack: Sequence[FrameType]) -> ScopeNames:
    """A function's name is for the innermost of the user's that has it. Others have their module's before it."""
    names: ScopeNames = {}
    for frame in sorted(stack, key=lambda frame: frames.is_user_file(frame.f_code.co_filename))[::-1]:
        name = frame.f_code.co_name
        while name in names.values():
            name = f"{frame.f_globals.get('__name__')}.{name}"
        names[frame] = name
    return {frame: names[frame] for frame in stack}


def _variables_of(stack: Sequence[FrameType], namespace: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Home]]:
    """The value of each name, and the frame or the globals that it is in. `stack` has the innermost frame first.

    As in Python, a local variable hides a global one.
    """
    homes: dict[str, Home] = {}
    values: dict[str, Any] = {}
    for frame in reversed(stack):
        if frame.f_globals is not namespace:
            values |= (found := {name: value for name, value in frame.f_globals.items() if is_plain_name(name)})
            homes |= dict.fromkeys(found, frame.f_globals)
    for frame in reversed(stack):
        values |= (found := locals_of(frame))
        homes |= dict.fromkeys(found, frame)
    return values, homes


def look_at(
    namespace: dict[str, Any], stack: Sequence[FrameType], weights: Sequence[Weights], is_paused: bool
) -> Shown:
    """Only in a pause does `stack` hide the cells' variables. `weights` never do, as they may be a library's."""
    values, homes = _variables_of(stack, namespace)
    homes = {name: home for name, home in homes.items() if is_paused or name not in namespace}
    scopes: dict[str, dict[str, Any]] = {}
    for frame, scope, name in weights:
        value = locals_of(frame).get(name)
        if name not in homes and name not in namespace:
            homes[name], values[name] = frame, value
        elif homes.get(name) is not frame:
            scopes.setdefault(scope, {})[name] = value
    hidden = {name: namespace[name] for name in homes if name in namespace}
    return Shown(homes, {name: values[name] for name in homes}, hidden, is_paused, scopes)


@contextlib.contextmanager
def shown_behind(
    namespace: dict[str, Any], stack: Sequence[FrameType], weights: Sequence[Weights] = ()
) -> Iterator[Shown]:
    """Adds the frames' variables that `namespace` lacks, for a while. An assignment never reaches the frames."""
    shown = look_at(namespace, stack, weights, is_paused=False)
    namespace.update(shown.values)
    try:
        yield shown
    finally:
        assigned = [name for name, value in shown.values.items() if namespace.get(name, value) is not value]
        for name in shown.values.keys() - assigned:
            namespace.pop(name, None)
        if assigned:
            names = list_some([f"`{name}`" for name in assigned])
            advice = "To change a variable of the run, %tpu_pause first."
            print(f"The run keeps its own {names}. {advice}", file=sys.stderr)


@contextlib.contextmanager
def shown_in(namespace: dict[str, Any], stack: Sequence[FrameType], weights: Sequence[Weights] = ()) -> Iterator[Shown]:
    """Puts the frames' variables into `namespace` for a while, and then gives the frames what was assigned."""
    shown = look_at(namespace, stack, weights, is_paused=True)
    namespace.update(shown.values)
    try:
        yield shown
    finally:
        for frame, scope, name in weights:
            if name in shown.scopes.get(scope, {}):
                write(frame, name, shown.scopes[scope][name])
        for name, home in shown.homes.items():
            now = namespace.pop(name, _ABSENT)
            if name in shown.hidden:
                namespace[name] = shown.hidden[name]
            if now is _ABSENT:
                print(f"`{name}` is not deleted, as the paused code needs it. Assign None to it.", file=sys.stderr)
            elif now is not shown.values[name]:
                write(home, name, now)


def write(home: Home, name: str, value: Any) -> None:
    """Every assignment that reaches held code goes through here."""
    if isinstance(home, dict):
        home[name] = value
    elif locals_of(home).get(name, _ABSENT) is not value:
        assign(home, name, value)
