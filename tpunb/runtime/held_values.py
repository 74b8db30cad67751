"""The values that notebooks hold by handle, and how handles cross between a notebook and the workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tpunb.arrays.layout import Layout
from tpunb.model.errors import TpunbError


class HandleTable:
    """A worker's values by their handles' keys. A value stays until its handle is dropped, or its session ends."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._sessions: dict[str, str] = {}  # the session that owns each key
        self._ended_sessions: set[str] = set()

    def hold(self, session: str, key: str, value: Any) -> None:
        if session not in self._ended_sessions:  # a background run may end after the notebook that started it
            self._values[key], self._sessions[key] = value, session

    def get(self, key: str) -> Any:
        if key not in self._values:
            raise TpunbError(
                "A handle has no value here: the call that should have made it failed, or didn't run on this host."
            )
        return self._values[key]

    def values(self) -> list[Any]:
        return list(self._values.values())

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._values.pop(key, None)
            self._sessions.pop(key, None)

    def end_session(self, session: str) -> None:
        self._ended_sessions.add(session)
        self.drop([key for key, owner in self._sessions.items() if owner == session])


# There is one table per process because unpickling must find it: a handle is pickled as a call of `lookup`.
table = HandleTable()


def lookup(key: str) -> Any:
    return table.get(key)


# In the notebook: what makes a handle from the path and the layout of a `ReturnedArray`.
receiver: ContextVar[Callable[[str, Layout], Any]] = ContextVar("receiver")


def _receive(path: str, layout: Layout) -> Any:
    return receiver.get()(path, layout)


@dataclass
class ReturnedArray:
    """Stands for an array that a colocated call returned. It is unpickled as whatever `receiver` makes of it."""

    path: str
    layout: Layout

    def __reduce__(self) -> tuple:
        return _receive, (self.path, self.layout)
