"""Tells the hosts of handles that the notebook has dropped, so that they free the values."""

from __future__ import annotations

import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable

from tpunb.model.errors import TpunbError
from tpunb.process.background import start_thread

_GATHER_SECONDS = 0.5  # usually another request comes sooner, and takes the keys along


class DroppedHandles:
    """Collects keys, and gives them to `send` before the next request or else from a thread of its own."""

    def __init__(self, send: Callable[[list[str]], None]) -> None:
        self._send = send
        self._keys: deque[str] = deque()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the thread
        start_thread("handles", self._flush_when_idle)

    def add(self, key: str) -> None:
        """Takes no lock, as the garbage collector calls it."""
        self._keys.append(key)
        self._wake.put(True)

    def flush(self) -> None:
        keys = []
        with contextlib.suppress(IndexError):  # it is empty; another thread may be taking keys too
            while True:
                keys.append(self._keys.popleft())
        try:
            if keys:
                self._send(keys)
        except BaseException:
            self._keys.extend(keys)
            raise

    def close(self) -> None:
        self._wake.put(False)

    def _flush_when_idle(self) -> None:
        while self._wake.get():
            if self._keys:
                time.sleep(_GATHER_SECONDS)
                with contextlib.suppress(TpunbError):  # the keys are kept, and the next request reports the cause
                    self.flush()
