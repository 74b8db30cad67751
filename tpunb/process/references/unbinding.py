"""From Python 3.12, a jump gives None to each of the frame's variables that has no value yet. This takes it back."""

from __future__ import annotations

import contextlib
import ctypes
import dis
import itertools
import sys
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_CHECKED = ("LOAD_FAST_CHECK", "LOAD_FAST_AND_CLEAR", "DELETE_FAST")
_NEVER_GO_ON = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def may_jump(frame: FrameType, line: int) -> bool:
    """Whether all that has no value can stay so. The compiler may count on a `while True` to assign it."""
    if sys.version_info < (3, 12) or not frame.f_code.co_varnames:
        return True
    if (slots := _slots(frame)) is None:
        return False
    offset = next(start for start, _, number in frame.f_code.co_lines() if number == line)
    return not any(_is_taken_for_granted(frame.f_code, offset, name) for name in _unbound(frame, slots))


@contextlib.contextmanager
def unbound_kept(frame: FrameType) -> Iterator[None]:
    """Surrounds a jump that `may_jump` has allowed."""
    slots = _slots(frame) if sys.version_info >= (3, 12) else None
    unbound = _unbound(frame, slots) if slots else {}
    try:
        with warnings.catch_warnings(action="ignore"):  # of those variables
            yield
    finally:
        for name, place in unbound.items():
            if slots and slots[place] == id(None) and not _is_taken_for_granted(frame.f_code, frame.f_lasti, name):
                slots[place] = 0  # None is immortal, so there is no count to lower


def _slots(frame: FrameType) -> Any:
    """The frame's array of variables, or None if this Python lays a frame out in an unknown way."""
    inner = ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + _POINTER).value  # `f_frame`
    *_, globals_at, builtins_at, _, frame_at = (ctypes.c_size_t * 7).from_address(inner)
    expected = id(frame.f_globals), id(frame.f_builtins), id(frame)
    if sys.version_info >= (3, 14) or (globals_at, builtins_at, frame_at) != expected:
        return None
    return (ctypes.c_size_t * len(frame.f_code.co_varnames)).from_address(inner + 9 * _POINTER)


def _unbound(frame: FrameType, slots: Any) -> dict[str, int]:
    return {name: place for place, name in enumerate(frame.f_code.co_varnames) if not slots[place]}


def _is_taken_for_granted(code: CodeType, start: int, name: str) -> bool:
    """Whether some way from `start` reads the variable without a check. With no value, that would crash Python."""
    bytecode: Any = dis.Bytecode(code)
    listed: list[Any] = [*bytecode, None]
    steps = {one.offset: (one, after) for one, after in itertools.pairwise(listed)}
    pending, seen = [start], set()
    while pending:
        if (offset := pending.pop()) in seen:
            continue
        seen.add(offset)
        one, after = steps[offset]
        pending += [entry.target for entry in bytecode.exception_entries if entry.start <= offset < entry.end]
        if uses := _uses(one, name):
            if uses[0] != "STORE" and one.opname not in _CHECKED:
                return True
            continue  # from here on, the compiler is right about it
        if one.opcode in dis.hasjrel:
            pending.append(one.argval)
        if after and not one.opname.startswith(_NEVER_GO_ON):
            pending.append(after.offset)
    return False


def _uses(instruction: dis.Instruction, name: str) -> list[str]:
    """What it does with the variable, in order. From Python 3.13 one may do two, as `STORE_FAST_LOAD_FAST` does."""
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    verbs = [verb.strip("_") for verb in instruction.opname.split("FAST")[:-1]]
    return [verb for verb, one in zip(verbs, names) if one == name]
