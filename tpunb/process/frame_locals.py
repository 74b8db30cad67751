"""Reads and assigns a function's variables from outside, and leaves no trace of it.

Before Python 3.13, `f_locals` copies them into the very dict that `locals()` has given to the function. That would
change what the function holds, and keep old weights on the devices.
"""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import sys
from collections.abc import Iterator, MutableMapping
from types import FrameType
from typing import Any


def read(frame: FrameType) -> dict[str, Any]:
    """The variables of a frame that no other thread is running. Only a function's frame has any."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    with _opened(frame) as variables:
        return dict(variables)


def assign(frame: FrameType, name: str, value: Any) -> None:
    with _opened(frame) as variables:
        variables[name] = value


@contextlib.contextmanager
def _opened(frame: FrameType) -> Iterator[MutableMapping[str, Any]]:
    if sys.version_info >= (3, 13):
        yield frame.f_locals
        return
    earlier = _copy_of_locals_dict(frame)
    variables = frame.f_locals
    is_held = sys.getrefcount(variables) > 3  # by more than the frame, this variable and this call
    try:
        yield variables
    finally:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        if is_held:
            variables.clear()
            variables.update(earlier)
        else:
            for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
                variables.pop(name, None)


def _copy_of_locals_dict(frame: FrameType) -> dict[str, Any]:
    """What is in that dict now. Every public way to it would fill it first."""
    pointer = ctypes.sizeof(ctypes.c_void_p)
    inner = ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + pointer).value  # `f_frame`, after `f_back`
    start = inner + pointer * (1 if sys.version_info < (3, 12) else 3)
    globals_at, builtins_at, locals_at = (ctypes.c_size_t * 3).from_address(start)
    if (globals_at, builtins_at) != (id(frame.f_globals), id(frame.f_builtins)) or not locals_at:
        return {}
    return dict(ctypes.cast(locals_at, ctypes.py_object).value)
