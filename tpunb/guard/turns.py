"""Has a rank's threads launch programs in the order in which the controller agreed to them.

That order is the same on all ranks, so the programs' collectives pair up as they should.
"""

from __future__ import annotations

import sys
import threading
import time
from types import FrameType

from tpunb.process import frames

_LOOK_SECONDS = 0.05
# A thread that has been given a turn takes it at once, unless an error came between.
_UNCLAIMED_SECONDS = 10.0

frames.never_interrupt(__file__)


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._latest = 0  # the latest turn that was taken
        self._thread: int | None = None  # the thread whose turn it is
        self._call: tuple[int, int] | None = None  # where that thread called its program

    def take(self, turn: int, caller: FrameType | None) -> None:
        """Waits until the launches before this one have been made. `caller` is the frame that calls the program."""
        self.end()
        with self._changed:
            turn = turn or self._latest + 1
            idle_since = time.monotonic()
            while self._thread is not None or self._latest < turn - 1:
                if self._changed.wait(_LOOK_SECONDS) or self._is_launching():
                    idle_since = time.monotonic()
                    continue
                self._thread = None  # if it had a turn, its launch has raised
                if time.monotonic() - idle_since > _UNCLAIMED_SECONDS:
                    break
            self._latest, self._thread, self._call = turn, threading.get_ident(), _position(caller)

    def end(self) -> None:
        """Ends this thread's turn, if it has one. JAX's fast path can't call this when a launch raises."""
        if self._thread == threading.get_ident():
            with self._changed:
                self._thread = None
                self._changed.notify_all()

    def _is_launching(self) -> bool:
        """Whether the thread whose turn it is is still in its call of the program."""
        if self._thread is None:
            return False
        innermost = frames.of_all_threads(sys._current_frames).get(self._thread)
        return self._call in map(_position, frames.walk(innermost))


def _position(frame: FrameType | None) -> tuple[int, int] | None:
    return (id(frame), frame.f_lasti) if frame else None
