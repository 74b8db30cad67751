"""Assigns a variable of a function that is paused, or that is further up the stack."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from tpunb.process import frame_locals, hooks
from tpunb.process.patches import Patches


def assign(frame: FrameType, name: str, value: Any) -> None:
    """Tells the user if this Python doesn't allow it."""
    if hooks.FRAME_LOCALS.install_once(_try_assigning):
        frame_locals.write(frame, name, value)
    else:
        print(f"`{name}` is not changed in {frame.f_code.co_name}(). %tpu_status says why.", file=sys.stderr)


def _try_assigning(_: Patches) -> None:
    is_assigned = False
    frame_locals.write(sys._getframe(), "is_assigned", True)
    if not is_assigned:
        raise RuntimeError("an assignment to a frame's variable has no effect")
