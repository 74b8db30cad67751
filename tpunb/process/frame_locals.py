"""Reads and assigns a function's variables from outside, and leaves no trace of it.

Before Python 3.13, `f_locals` copies them into the very dict that `locals()` has given to the function. That would
change what the function holds, and keep old weights on the devices.
"""

from __future__ import annotations

import ctypes
import inspect
import sys
from types import FrameType
from typing import Any


def read(frame: FrameType) -> dict[str, Any]:
    """The variables of a frame that no other thread is running. Only a function's frame has any."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    return _exchange(frame, {})


def write(frame: FrameType, name: str, value: Any) -> None:
    """Use `references.assigning.assign`, which knows whether this works."""
    if sys.version_info >= (3, 13):
        frame.f_locals[name] = value
    else:
        _exchange(frame, {name: value})


def _exchange(frame: FrameType, assigned: dict[str, Any]) -> dict[str, Any]:
    """Returns the variables as they were. It writes back no others, as a thread may have changed a shared one since."""
    earlier = _copy_of_locals_dict(frame)
    variables = frame.f_locals
    is_held = sys.getrefcount(variables) > 3  # by more than the frame, this variable and this call
    found, code = dict(variables), frame.f_code
    if not is_held:
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        earlier = {name: value for name, value in found.items() if name not in own}
    try:
        variables.clear()
        variables.update(assigned)
        # This also unmarks the dict, from which a tracer would otherwise write every variable back.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    finally:
        variables.clear()
        variables.update(earlier)
    return found


def _copy_of_locals_dict(frame: FrameType) -> dict[str, Any]:
    """What is in that dict now. Every public way to it would fill it first."""
    pointer = ctypes.sizeof(ctypes.c_void_p)
    inner = ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + pointer).value  # `f_frame`, after `f_back`
    start = inner + pointer * (1 if sys.version_info < (3, 12) else 3)
    globals_at, builtins_at, locals_at = (ctypes.c_size_t * 3).from_address(start)
    if (globals_at, builtins_at) != (id(frame.f_globals), id(frame.f_builtins)) or not locals_at:
        return {}
    return dict(ctypes.cast(locals_at, ctypes.py_object).value)
