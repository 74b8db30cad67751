"""Where a value belongs, said in a way that fresh workers understand too."""

from __future__ import annotations

import contextlib
import enum
import importlib
import random
import re
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tpunb.backends.base import Backend
from tpunb.process import frames
from tpunb.process.references.assigning import assign
from tpunb.protection.pinning.reading import is_users_module
from tpunb.protection.sharing.parts import can_refill, refill
from tpunb.runtime.frame_variables import Home, is_plain_name, locals_of
from tpunb.runtime.widgets.comms import HostComm

ABSENT = object()
_ATTRIBUTE_ASSIGNMENT = re.compile(r"""(?m)(?:^|[;:])\s*(\w+)\.(\w+)[\w.\[\]'" ]*[-+*/]?=(?!=)""")


class Kind(enum.IntEnum):
    """Values are given in this order."""

    CELLS = enum.auto()
    MODULE = enum.auto()
    FUNCTION = enum.auto()
    ATTRIBUTE = enum.auto()  # of a class or a widget, which a variable of the cells holds
    GLOBAL_STATE = enum.auto()  # of a library, such as that of its random numbers


class Place(NamedTuple):
    name: str
    kind: Kind = Kind.CELLS
    owner: str = ""

    @classmethod
    def in_home(cls, name: str, home: Home) -> Place:
        if isinstance(home, dict):
            return cls(name, Kind.MODULE, home.get("__name__", ""))
        return cls(name, Kind.FUNCTION, home.f_code.co_qualname)

    def __str__(self) -> str:
        if self.kind is Kind.GLOBAL_STATE:
            return self.name
        if self.kind is Kind.FUNCTION:
            return f"`{self.name}` of {self.owner}()"
        return f"`{self.name}`" if self.owner in ("", "__main__") else f"`{self.owner}.{self.name}`"

    @property
    def label(self) -> str:
        return str(self).replace("`", "")

    def _frame(self) -> types.FrameType | None:
        return next((frame for frame in _stack() if frame.f_code.co_qualname == self.owner), None)

    def get(self, namespace: dict[str, Any]) -> Any:
        match self.kind:
            case Kind.CELLS:
                return namespace.get(self.name, ABSENT)
            case Kind.FUNCTION:
                return locals_of(frame).get(self.name, ABSENT) if (frame := self._frame()) else ABSENT
            case Kind.GLOBAL_STATE:
                return random.getstate() if self.owner == "random" else importlib.import_module(self.owner).get_state()
        return getattr((sys.modules if self.kind is Kind.MODULE else namespace).get(self.owner), self.name, ABSENT)

    def set(self, namespace: dict[str, Any], value: Any) -> None:
        """`ABSENT` deletes a variable of the cells."""
        match self.kind:
            case Kind.CELLS if value is ABSENT:
                namespace.pop(self.name, None)
            case Kind.CELLS:
                namespace[self.name] = value
            case _ if value is ABSENT:
                pass
            case Kind.FUNCTION if frame := self._frame():
                assign(frame, self.name, value)
            case Kind.MODULE:
                setattr(importlib.import_module(self.owner), self.name, value)
            case Kind.ATTRIBUTE if self.owner in namespace:
                setattr(namespace[self.owner], self.name, value)
            case Kind.GLOBAL_STATE:
                (random.setstate if self.owner == "random" else importlib.import_module(self.owner).set_state)(value)


def _stack() -> list[types.FrameType]:
    """Unlike a request's own, it includes the frames of the run that the request interrupts."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())]


def of_running_code(namespace: dict[str, Any]) -> set[Place]:
    """The variables of the user's functions that are running, and of their scripts and modules."""
    found = set[Place]()
    for frame in (frame for frame in _stack() if frames.is_user_file(frame.f_code.co_filename)):
        found.update(Place.in_home(name, frame) for name in locals_of(frame))
        module = sys.modules.get(frame.f_globals.get("__name__", ""))
        if module and vars(module) is frame.f_globals is not namespace:
            found.update(Place.in_home(name, frame.f_globals) for name in filter(is_plain_name, frame.f_globals))
    return found


def settings_of(backend: Backend) -> Place:
    return Place(f"{backend.name}'s settings", Kind.GLOBAL_STATE, backend.settings.__name__)


def random_states(backend: Backend) -> set[Place]:
    modules = {"Python": random, "NumPy": np.random, backend.name: backend.randomness}
    return {Place(f"{name}'s random state", Kind.GLOBAL_STATE, one.__name__) for name, one in modules.items() if one}


@contextlib.contextmanager
def sparing_randomness(backend: Backend) -> Iterator[None]:
    """Surrounds what only some attempts do. torch_xla moves to another seed with each launch."""
    state = backend.randomness.get_state() if backend.randomness else None
    yield
    if backend.randomness:
        backend.randomness.set_state(state)


def assigned_attributes(source: str, namespace: dict[str, Any]) -> set[Place]:
    """Those of the user's modules and classes that the code assigns. Other objects are copied with their attributes."""
    found = set()
    for owner, name in _ATTRIBUTE_ASSIGNMENT.findall(source):
        value = namespace.get(owner, sys.modules.get(owner))
        if isinstance(value, type) and value.__module__ == "__main__":
            found.add(Place(name, Kind.ATTRIBUTE, owner))
        elif is_users_module(value):
            found.add(Place(name, Kind.MODULE, vars(value)["__name__"]))
    return found


def values_of_widgets(names: set[str], namespace: dict[str, Any]) -> set[Place]:
    widgets = (name for name in names if hasattr(type(namespace.get(name)), "comm"))
    own = (name for name in widgets if isinstance(namespace[name].comm, HostComm))
    return {Place("value", Kind.ATTRIBUTE, name) for name in own if hasattr(namespace[name], "value")}


def refilled(old: Any, new: Any) -> Any:
    """Gives `old` with the contents of `new`, for all who share it to see. If that can't be done, it gives `new`."""
    if old is new or type(old) is not type(new):
        return new
    if type(old) is np.random.Generator:
        old.bit_generator.state = new.bit_generator.state
    elif type(old) in (np.random.RandomState, random.Random):
        old.__setstate__(new.__getstate__())
    elif can_refill(old, new):
        refill(old, new)
    else:
        return new
    return old
