"""Holds the result of a call that has donated its arguments, while it is on its way to a variable.

An error in between would otherwise leave the weights nowhere. The result is let go before anything needs its room.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_held: list[Callable[[], Any]] = []  # at most one function, which gives the result
hold, release = _held.append, _held.clear


def take() -> Any:
    """The result, if no other program has been launched since. Otherwise None."""
    held = _held[-1:]
    release()
    return held[0]() if held else None
