"""How far a rank has come in its code. That tells whether it has skipped a launch, or has yet to reach it.

A wrong guess changes no result. It only has ranks run a program alone that they could have launched together.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import NamedTuple

from tpunb.process import frames

Lines = tuple[int, ...]  # the line of each frame, the outermost first


class Position(NamedTuple):
    """Of two ranks, the one with the greater position is further on."""

    statement: int = 0  # how many of the cell's top-level statements have begun
    common_votes: int = 0
    steps_begun: int = 0
    has_come_round: bool = False  # it is back at or before the line of the latest common vote, as in a loop
    lines: Lines = ()

    def is_before(self, other: Position) -> bool:
        """A rank inside a call on this very line doesn't count as further on. It may be computing an argument."""
        return self < other._replace(lines=other.lines[: len(self.lines)])


END = Position(sys.maxsize)


def lines_of(stack: Iterable[tuple[FrameType, int]], is_framework: Callable[[FrameType], bool]) -> Lines:
    """`stack` begins with the outermost frame. Libraries count, as a trainer may do its own logging on one host."""
    lines: list[int] = []
    for frame, line in stack:
        file = frame.f_code.co_filename
        if frames.is_user_file(file) or (lines and not (file.startswith(frames.PACKAGE) or is_framework(frame))):
            lines.append(line or 0)
    return tuple(lines)


def stack_of(innermost: FrameType | None) -> list[tuple[FrameType, int]]:
    return [(frame, frame.f_lineno) for frame in frames.walk(innermost)][::-1]
