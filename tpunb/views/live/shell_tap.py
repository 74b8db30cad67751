"""Hears the page also while a cell keeps the kernel busy."""

from __future__ import annotations

import functools
import queue
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from tpunb.process import hooks
from tpunb.process.background import log_errors, start_thread
from tpunb.process.patches import Patches

_POLLIN = 1  # ZeroMQ's flag for incoming messages
_ASKS_FOR_WIDGETS = b"jupyter.widget.control"  # the comm that a page opens when it has loaded


class Control(Protocol):
    def take(self, data: dict[str, Any]) -> None:
        """Handles a message from the page, on a thread beside the running cell."""


CONTROLS: weakref.WeakValueDictionary[str, Control] = weakref.WeakValueDictionary()  # by their comms' ids


class ShellTap:
    """A busy kernel holds back widgets' messages until the cell ends. So this looks at each message as it arrives.

    It takes one widget's custom messages for `on_message`, and calls `on_page_load` when a page has been loaded.
    While a cell is running, it also takes the messages for `CONTROLS`.
    """

    def __init__(
        self, kernel: Any, on_message: Callable[[dict[str, Any]], None], on_page_load: Callable[[], object]
    ) -> None:
        self._on_message, self._on_page_load = on_message, on_page_load
        self._kernel, self._comm_id = kernel, ""
        self._for_controls: queue.Queue[dict[str, Any]] = queue.Queue()
        start_thread("controls", self._serve_controls)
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
        if not any(sign in frame for sign in (b'"comm_msg"', _ASKS_FOR_WIDGETS) for frame in frames):
            return False
        message = self._session.deserialize(self._session.feed_identities(frames)[1])  # which checks its signature
        kind, content = message["msg_type"], message["content"]
        if kind == "comm_open" and content["target_name"] == _ASKS_FOR_WIDGETS.decode():
            self._on_page_load()
        elif kind == "comm_msg" and content["comm_id"] == self._comm_id and content["data"].get("method") == "custom":
            self._on_message(content["data"]["content"])
            return True
        elif kind == "comm_msg" and self._is_held_back(message):
            self._for_controls.put(message)
            return True
        return False

    def _is_held_back(self, message: dict[str, Any]) -> bool:
        content = message["content"]
        if content["comm_id"] not in CONTROLS or content["data"].get("method") not in ("update", "custom"):
            return False
        if message["buffers"] or message["header"].get("subshell_id"):  # a subshell is a thread of its own
            return False
        return bool(self._for_controls.unfinished_tasks) or _is_in_cell()

    def _serve_controls(self) -> None:
        while message := self._for_controls.get():
            with log_errors("passing on a change of a widget"):
                CONTROLS[message["content"]["comm_id"]].take(message["content"]["data"])
            self._for_controls.task_done()
            self._announce("idle", message["header"])  # a widget holds back its next change until then
            if _is_in_cell():
                self._announce("busy", {})

    def _announce(self, state: str, parent: dict[str, Any]) -> None:
        self._kernel.session.send(self._kernel.iopub_socket, "status", {"execution_state": state}, parent)


def _is_in_cell() -> bool:
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return any(frame.f_code.co_name == "run_cell_async" for frame, _ in stack)
