"""Follows the code from the launch of a step to the end of that round of its loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType

from tpunb.process import frames

frames.never_interrupt(__file__)


class Lap:
    """A `LineFollower`. It has each frame read once: when that returns, or else when the round ends."""

    def __init__(
        self, callers: Sequence[FrameType], read: Callable[[FrameType], None], on_end: Callable[[Lap], None]
    ) -> None:
        self.offsets = {frame: frame.f_lasti for frame in callers}  # the innermost first
        self.ends_by_itself = True
        self.has_failed = False  # an exception may have come before the step's results were assigned
        self._read, self._on_end = read, on_end

    def on_event(self, frame: FrameType, event: str) -> None:
        if (offset := self.offsets.get(frame)) is None:
            return
        if event == "return":
            self._read(frame)
            del self.offsets[frame]
            has_ended = not self.offsets
        else:
            self.has_failed = event == "exception"
            has_ended = event == "line" and _is_round_over(frame, offset)
        if has_ended and self.ends_by_itself:
            self.end()

    def end(self) -> None:
        callers, self.offsets = self.offsets, {}
        for frame in callers:
            self._read(frame)
        self._on_end(self)


def _is_round_over(frame: FrameType, offset: int) -> bool:
    """Whether the frame has come to the head of the innermost loop around `offset`, or has left that loop."""
    if (loop := frames.loop_around(frame.f_code, offset)) is None:
        return False
    start = frames.loop_start(frame)
    return frame.f_lasti not in loop or (start is not None and start <= offset)
