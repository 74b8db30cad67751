"""How handles cross the wire: to a host as the values they stand for, and back as new handles."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tpunb.arrays.layout import Layout
from tpunb.model.errors import TpunbError

held: dict[str, Any] = {}  # on a worker: the values, by their handles' keys
receiver: ContextVar[Callable[[str, Layout], Any]] = ContextVar("receiver")


def lookup(key: str) -> Any:
    if key not in held:
        raise TpunbError(
            "A handle has no value here: the call that should have made it failed, or didn't run on this host."
        )
    return held[key]


def _receive(path: str, layout: Layout) -> Any:
    return receiver.get()(path, layout)


@dataclass
class Output:
    """An array that a call returned. It is unpickled as whatever `receiver` makes of it."""

    path: str
    layout: Layout

    def __reduce__(self) -> tuple:
        return _receive, (self.path, self.layout)
