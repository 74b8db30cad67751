"""Makes Stop act as a `break` in each of the user's loops around a `steps()` loop, such as one over epochs."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any

from tpunb.process import frames, hooks, jumps
from tpunb.process.patches import Patches
from tpunb.process.references import unbinding

frames.never_interrupt(__file__)


class Breaker:
    """Traces the frames that have led here, and leaves each of their loops when it next comes to its head.

    An interrupt takes the tracing over, and the loops then go on. As a `StepObserver` it ends with its request.
    """

    def __init__(self) -> None:
        self._exits: dict[FrameType, list[jumps.Exit]] = {}
        self._earlier_trace = sys.gettrace()
        hooks.FRAME_JUMPS.install(self._find_exits)
        if self._exits:
            sys.settrace(self._on_call)
        for frame in self._exits:
            frame.f_trace = self._on_line

    def _find_exits(self, _: Patches) -> None:
        self._exits = {frame: found for frame in frames.user_frames(sys._getframe()) if (found := jumps.exits(frame))}

    @property
    def is_waiting(self) -> bool:
        """Whether some loop has yet to come round to its head."""
        return sys.gettrace() == self._on_call

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        return self._on_line if frame in self._exits else None  # only a generator's frame is called again

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        exits = self._exits.pop(frame, [])
        if event == "line":
            if taken := next((way for way in exits if way.is_at_head(frame)), None):
                self._leave(frame, taken)
            exits = [way for way in exits if way is not taken and not way.is_behind(frame)]
        if exits and (event != "return" or frame.f_code.co_flags & inspect.CO_GENERATOR):
            self._exits[frame] = exits
        if not self._exits:
            self.at_request_end()
        return self._on_line

    def _leave(self, frame: FrameType, way: jumps.Exit) -> None:
        if not way.jumps:
            self.at_request_end()
            raise frames.LeaveStatement
        if not unbinding.may_jump(frame, way.jumps[-1]):
            return
        try:
            with unbinding.unbound_kept(frame):
                for line in way.jumps:
                    frame.f_lineno = line  # type: ignore[misc]
        except ValueError as error:
            hooks.FRAME_JUMPS.fail(error)

    def at_boundary(self, preempted: bool) -> None:
        pass

    def at_request_end(self) -> None:
        self._exits = {}
        if self.is_waiting:
            sys.settrace(self._earlier_trace)


def describe_skipped_loop() -> str:
    """The warning for a `steps()` loop that begins after Stop, and so has no steps."""
    return f"Stop skipped the steps() loop at {_here()}"


def describe_skipped_code() -> str:
    """The warning for a run that ends here, as it has come to another `steps()` loop after Stop."""
    lines = [f"Stop ended the run when it came to another steps() loop, at {_here()}"]
    for frame in frames.user_frames(sys._getframe()):
        if line := jumps.next_statement_line(frame):
            lines.append(f"It skipped that loop and the code after it, from {_describe(frame, line)}")
            lines.append("If you need that code, such as a final save, run it in a cell.")
            break
    return "\n".join(lines)


def _here() -> str:
    callers = frames.user_frames(sys._getframe())
    return _describe(callers[0], callers[0].f_lineno) if callers else "a library's code"


def _describe(frame: FrameType, line: int) -> str:
    return str(frames.place(frame.f_code.co_filename, line, "").in_short)
