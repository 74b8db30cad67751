"""Hears the page also while a cell keeps the kernel busy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tpunb.process import hooks
from tpunb.process.background import log_errors
from tpunb.process.patches import Patches

_POLLIN = 1  # ZeroMQ's flag for incoming messages
_ASKS_FOR_WIDGETS = b"jupyter.widget.control"  # the comm that a page opens when it has loaded


class ShellTap:
    """A busy kernel holds back widgets' messages until the cell ends. So this looks at each message as it arrives.

    It takes one widget's custom messages for `on_message`, and calls `on_page_load` when a page has been loaded.
    """

    def __init__(
        self, kernel: Any, on_message: Callable[[dict[str, Any]], None], on_page_load: Callable[[], object]
    ) -> None:
        self._on_message, self._on_page_load = on_message, on_page_load
        self._comm_id = ""
        self._deliver: Any = None
        # From version 7, ipykernel has a thread that reads the stream.
        self._has_reader = getattr(kernel, "shell_channel_thread", None) is not None
        hooks.SHELL_STREAM.install(functools.partial(self._tap, kernel))

    def _tap(self, kernel: Any, patches: Patches) -> None:
        self._stream = kernel.shell_stream
        self._session = kernel.session.clone()  # the kernel's own refuses to read a message twice
        if not self._stream._recv_callback:
            raise LookupError("nothing reads the kernel's shell stream")
        self._deliver = self._stream._recv_callback
        patches.replace(self._stream, "_recv_callback", self._look)

    def listen_to(self, widget: Any) -> None:
        self._comm_id = widget.model_id
        widget.on_msg(lambda _, content, buffers: self._on_message(content))  # for whatever passes the tap

    def poll(self) -> None:
        """A cell that waits calls this often. It is safe, as other messages are only queued, and not run."""
        if self._deliver and not self._has_reader:
            self._stream.flush(_POLLIN)

    def _look(self, frames: list[Any]) -> Any:
        with log_errors("looking at a message from the page"):
            if self._take([bytes(frame) for frame in frames]):
                return None
        return self._deliver(frames)

    def _take(self, frames: list[bytes]) -> bool:
        if not any(sign in frame for sign in (self._comm_id.encode(), _ASKS_FOR_WIDGETS) for frame in frames):
            return False
        message = self._session.deserialize(self._session.feed_identities(frames)[1])  # which checks its signature
        kind, content = message["msg_type"], message["content"]
        if kind == "comm_open" and content["target_name"] == _ASKS_FOR_WIDGETS.decode():
            self._on_page_load()
        elif kind == "comm_msg" and content["comm_id"] == self._comm_id and content["data"].get("method") == "custom":
            self._on_message(content["data"]["content"])
            return True
        return False
