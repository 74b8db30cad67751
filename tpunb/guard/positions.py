"""Reads a rank's position from its frames. That tells whether a rank has skipped a launch, or has yet to reach it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FrameType

from tpunb.model.stacks import Lines
from tpunb.process import frames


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
