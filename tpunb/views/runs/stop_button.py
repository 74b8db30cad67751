"""A Stop button that works while its own cell keeps the kernel busy."""

from __future__ import annotations

import threading
from typing import Any

_POLLIN = 1


class StopButton:
    """A busy kernel holds widgets' messages back until the cell ends, so this looks at them as they arrive."""

    def __init__(self) -> None:
        import ipywidgets
        from IPython import get_ipython

        self.widget = ipywidgets.Button(description="Stop", icon="stop", tooltip="End the loop after this step")
        self._clicked = threading.Event()
        self.widget.on_click(lambda _: self._clicked.set())  # from front ends that send it to another thread
        kernel, key = getattr(get_ipython(), "kernel", None), self.widget.model_id.encode()
        stream: Any = getattr(kernel, "shell_stream", None)
        self._stream = stream
        self._deliver: Any = getattr(self._stream, "_recv_callback", None)
        self._has_reader = getattr(kernel, "shell_channel_thread", None) is not None  # from ipykernel 7

        def look(frames: list[Any]) -> Any:
            if any(key in (data := bytes(frame)) and b'"click"' in data for frame in frames):
                self._clicked.set()
            return self._deliver(frames)

        if self._deliver:
            stream._recv_callback = look

    def take_click(self) -> bool:
        """True once, after it was clicked."""
        if self._deliver and not self._has_reader:
            self._stream.flush(_POLLIN)  # which only queues what it reads
        if self.widget.disabled or not self._clicked.is_set():
            return False
        self.widget.description, self.widget.disabled = "Stopping…", True
        return True

    def close(self) -> None:
        if self._deliver:
            self._stream._recv_callback = self._deliver
        self.widget.close()
