"""Lets another thread use the devices while the worker has no request."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from tpunb.process.frames import never_interrupt

never_interrupt(__file__)


class Idleness:
    """A program beside the user's own could take the memory that a step needs, or read an array as it is donated."""

    def __init__(self) -> None:
        self._turn = threading.Semaphore(0)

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
        """Gives whether the worker has become idle within that time. If so, it stays idle until the block ends."""
        is_idle = self._turn.acquire(timeout=seconds)
        try:
            yield is_idle
        finally:
            if is_idle:
                self._turn.release()
