"""Lets another thread use the devices while the worker has no request."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from tpunb.backends.capabilities import DeviceQueue
from tpunb.process.background import start_thread
from tpunb.process.frames import never_interrupt

never_interrupt(__file__)


class Idleness:
    """A program beside the user's own could take the memory that a step needs, or read an array as it is donated."""

    def __init__(self, queue: DeviceQueue | None) -> None:
        self._turn = threading.Semaphore(0)
        self._queue = queue
        self._waiter: threading.Thread | None = None

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """The main thread waits for a request inside this. It then waits for a borrower to finish."""
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()

    @contextlib.contextmanager
    def borrowed(self, seconds: float) -> Iterator[bool]:
        """Gives whether the worker, and then its devices, became idle in that time. If so, they stay idle inside."""
        has_turn = self._turn.acquire(timeout=seconds)
        try:
            yield has_turn and self._are_devices_done(seconds)
        finally:
            if has_turn:
                self._turn.release()

    def _are_devices_done(self, seconds: float) -> bool:
        """A cell may leave minutes of work queued. Even a launch can then block, so another thread does the waiting."""
        if self._queue is None:
            return True
        if self._waiter and self._waiter.is_alive():
            return False
        self._queue.prepare()
        self._waiter = start_thread("idleness", self._queue.wait_for_each_device)
        self._waiter.join(seconds)
        return not self._waiter.is_alive()
