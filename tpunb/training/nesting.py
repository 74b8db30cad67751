"""Reads from the stack which of the user's loops a `steps()` iterator is in."""

from __future__ import annotations

import dis
import inspect
import numbers
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from types import FrameType

from tpunb.process import frames, jumps


def _user_frames() -> list[FrameType]:
    return frames.user_frames(sys._getframe())


def innermost_user_frame() -> FrameType | None:
    return next(
        (frame for frame in frames.walk(sys._getframe()) if frames.is_user_file(frame.f_code.co_filename)), None
    )


def place() -> Hashable:
    """The user's lines that have led here. It leaves out their files, as a cell has another label in a retry."""
    return tuple((frame.f_code.co_qualname, frame.f_lineno) for frame in _user_frames())


def epoch() -> tuple[int | str, ...] | None:
    """The whole numbers and texts among the variables of the loops around here. It is None if there is no such loop."""
    loops = [(frame, names) for frame in _user_frames() if (names := jumps.loop_variables(frame)) is not None]
    values = (value for frame, names in loops for value in frames.values_of(frame, names))
    plain = (
        str(one) if isinstance(one, str) else int(one) for one in values if isinstance(one, str | numbers.Integral)
    )
    return tuple(plain) if loops else None


def is_users_for_statement(frame: FrameType) -> bool:
    """Whether the frame is the user's, and is asking for an iterator to loop over directly."""
    code = frame.f_code
    return frames.is_user_file(code.co_filename) and dis.opname[code.co_code[frame.f_lasti]] == "GET_ITER"


def _scope_of(frame: FrameType) -> int:
    """Each of a cell's statements has a frame of its own, and all have the same variables."""
    return id(frame if frame.f_code.co_flags & inspect.CO_OPTIMIZED else frame.f_globals)


@dataclass(frozen=True)
class Handover:
    """A step's number on its way to a `for` loop. It keeps nothing alive."""

    step: int
    is_first: bool  # of that loop, whose variables may then be left from an earlier one
    scope: int
    offset: int
    names: tuple[str, ...]
    ids: list[int]  # of the values that the loop's variables had

    @classmethod
    def begin(cls, frame: FrameType | None, step: int, is_first: bool) -> Handover | None:
        if frame is None or not (names := frames.targets_of_waiting_loop(frame)):
            return None
        return cls(step, is_first, _scope_of(frame), frame.f_lasti, names, [*map(id, frames.values_of(frame, names))])

    def has_failed(self) -> bool:
        """Whether the loop's variables surely never got it."""
        frame = next((frame for frame in _user_frames() if _scope_of(frame) == self.scope), None)
        if frame is None or [*map(id, values := frames.values_of(frame, self.names))] != self.ids:
            return False
        return not self.is_first or (frame.f_lasti == self.offset and not _contains(tuple(values), self.step))


def _contains(value: object, step: int) -> bool:
    if isinstance(value, tuple):
        return any(_contains(part, step) for part in value)
    return type(value) is int and value == step
