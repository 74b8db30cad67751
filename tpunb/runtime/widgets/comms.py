"""What a widget on a host has in place of a kernel's comm."""

from __future__ import annotations

import datetime
import functools
import json
import operator
from collections.abc import Callable, Iterable
from typing import Any

from tpunb.process.frames import never_interrupt
from tpunb.protocol.widgets import Kind, State

never_interrupt(__file__)


class HostComm:
    """It has the methods of the `comm` package's class that widgets use."""

    target_name = "jupyter.widget"
    kernel = True  # a widget sends nothing through a comm without one

    def __init__(self, comm_id: str, publish: Callable[[Kind, State], None]) -> None:
        self.comm_id, self._publish = comm_id, publish
        self._callback: Callable[[State], None] | None = None

    def open(self, data: State, metadata: object = None, buffers: list[Any] | None = None) -> None:
        self._publish(Kind.OPEN, _state_of(data, buffers))

    def send(self, data: State, metadata: object = None, buffers: list[Any] | None = None) -> None:
        if data.get("method") == "custom":
            self._publish(Kind.CUSTOM, {"content": _plain(data["content"]), "buffers": list(map(bytes, buffers or ()))})
        elif data.get("method") in ("update", "echo_update"):
            self._publish(Kind.UPDATE, _state_of(data, buffers))

    def close(self, *args: Any, **kwargs: Any) -> None:
        self._publish(Kind.CLOSE, {})

    def on_msg(self, callback: Callable[[State], None] | None) -> None:
        self._callback = callback

    def on_close(self, callback: object) -> None:
        """The page never closes a host's widget."""

    def receive(self, data: State, buffers: list[bytes]) -> None:
        if self._callback:
            views = [memoryview(buffer) for buffer in buffers]
            self._callback({"content": {"comm_id": self.comm_id, "data": data}, "buffers": views})


def _state_of(data: State, buffers: list[Any] | None) -> State:
    """The state in a message, with each buffer back in its place."""
    state = _plain(data.get("state", {}))
    for (*path, last), buffer in zip(data.get("buffer_paths", ()), buffers or ()):
        functools.reduce(operator.getitem, path, state)[last] = bytes(buffer)
    return state


def _plain(value: Any) -> Any:
    """A copy without the user's classes, which the controller couldn't unpickle."""
    return json.loads(json.dumps(value, default=_to_json))


def _to_json(value: Any) -> Any:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) else str(value)
