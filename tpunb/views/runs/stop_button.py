"""A Stop button that works while its own cell keeps the kernel busy."""

from __future__ import annotations

import threading
from typing import Any

_POLLIN = 1  # ZeroMQ's flag for incoming messages


class StopButton:
    """A button that notices a click while a cell is running.

    A busy kernel doesn't handle messages from widgets until the cell ends. So this class looks at each message as it
    arrives, before the kernel queues it.
    """

    def __init__(self) -> None:
        import ipywidgets
        from IPython import get_ipython

        self.widget = ipywidgets.Button(description="Stop", icon="stop", tooltip="End the loop after this step")
        self._clicked = threading.Event()
        self.widget.on_click(lambda _: self._clicked.set())  # some front ends send clicks to another thread
        kernel = getattr(get_ipython(), "kernel", None)
        model_id = self.widget.model_id.encode()
        stream: Any = getattr(kernel, "shell_stream", None)
        self._stream = stream
        self._deliver: Any = getattr(self._stream, "_recv_callback", None)
        # From version 7, ipykernel has a thread that reads the stream.
        self._has_reader = getattr(kernel, "shell_channel_thread", None) is not None

        def look(frames: list[Any]) -> Any:
            if any(model_id in data and b'"click"' in data for data in map(bytes, frames)):
                self._clicked.set()
            return self._deliver(frames)

        if self._deliver:
            stream._recv_callback = look

    def take_click(self) -> bool:
        """Returns True on the first call after a click, and disables the button. Other calls return False."""
        if self._deliver and not self._has_reader:
            self._stream.flush(_POLLIN)  # safe during a cell: the messages are only queued, not run
        if self.widget.disabled or not self._clicked.is_set():
            return False
        self.widget.description, self.widget.disabled = "Stopping…", True
        return True

    def close(self) -> None:
        """Removes the button, and gives the kernel its own message handler back."""
        if self._deliver:
            self._stream._recv_callback = self._deliver
        self.widget.close()
