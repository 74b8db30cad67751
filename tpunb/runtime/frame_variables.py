"""Lets cells use the variables of frames that are paused, or that have stopped."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from tpunb.model.units import list_some
from tpunb.process import frame_locals
from tpunb.process.references.assigning import assign

_ABSENT = object()
Home = FrameType | dict[str, Any]  # where a variable lives: in a function's frame, or among some globals


class Shown(NamedTuple):
    """The variables of live frames that stand among those of the cells for a while."""

    homes: dict[str, Home]
    values: dict[str, Any]  # as the frames have them
    hidden: dict[str, Any]  # the cells' own values of those names, where they have any
    is_paused: bool  # so that assignments will reach the frames


def is_plain_name(name: object) -> bool:
    """Whether it is the name of a variable that a user has made, unlike `__file__` or a compiler's `.0`."""
    return isinstance(name, str) and name.isidentifier() and not (name.startswith("__") and name.endswith("__"))


def locals_of(frame: FrameType) -> dict[str, Any]:
    """The local variables of a function's frame. Other frames have none."""
    return {name: value for name, value in frame_locals.read(frame).items() if is_plain_name(name)}


def variables_of(stack: Sequence[FrameType], namespace: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Home]]:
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


@contextlib.contextmanager
def shown_behind(namespace: dict[str, Any], stack: Sequence[FrameType]) -> Iterator[Shown]:
    """Adds the frames' variables that `namespace` lacks, for a while. An assignment never reaches the frames."""
    values, homes = variables_of(stack, namespace)
    added = {name: value for name, value in values.items() if name not in namespace}
    namespace.update(added)
    try:
        yield Shown({name: homes[name] for name in added}, added, {}, is_paused=False)
    finally:
        assigned = [name for name, value in added.items() if namespace.get(name, value) is not value]
        for name in added.keys() - assigned:
            namespace.pop(name, None)
        if assigned:
            names = list_some([f"`{name}`" for name in assigned])
            print(f"The run keeps its own {names}. To change a variable of the run, %tpu_pause first.", file=sys.stderr)


@contextlib.contextmanager
def shown_in(namespace: dict[str, Any], stack: Sequence[FrameType]) -> Iterator[Shown]:
    """Puts the variables of live frames into `namespace` for a while, and then gives the frames what was assigned."""
    values, homes = variables_of(stack, namespace)
    hidden = {name: namespace[name] for name in values if name in namespace}
    namespace.update(values)
    try:
        yield Shown(homes, values, hidden, is_paused=True)
    finally:
        for name, home in homes.items():
            now = namespace.pop(name, _ABSENT)
            if name in hidden:
                namespace[name] = hidden[name]
            if now is _ABSENT:
                print(f"`{name}` is not deleted, as the paused code needs it. Assign None to it.", file=sys.stderr)
            elif now is not values[name] and isinstance(home, dict):
                home[name] = now
            elif now is not values[name] and isinstance(home, FrameType):
                assign(home, name, now)
