"""Replaces functions of other libraries in a way that can be undone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self._originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        """Has `hook` called in the function's place, with the function before its own arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)  # so that jitted functions, which refer to some of these, still pickle
        def patched(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        self.replace(owner, name, patched)

    def undo(self) -> None:
        while self._originals:
            setattr(*self._originals.pop())
