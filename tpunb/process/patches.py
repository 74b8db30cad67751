"""Hooks into other libraries, each of which can be undone and fails alone.

Declare a hook in `hooks.py`, and install it beside the feature that needs it:

    def _patch(patches: Patches) -> None:
        patches.wrap(library.Thing, "method", _in_its_place)
        ...  # if its names don't prove that it works, try it out here, and raise if it doesn't

    hooks.THING.install(_patch)  # returns whether it is on
    hooks.THING.install(_patch, within=mine)  # `mine.undo()` takes it off again
    hooks.THING.install_on_import(lambda patches, module: ...)  # for a library that only the user's code imports
    hooks.THING.install()  # for private names that are used, and not patched
"""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tpunb.process.frames import is_library_file
from tpunb.process.imports import after_import
from tpunb.process.log import logger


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

    def adopt(self, other: Patches) -> None:
        self._originals += other._originals


@dataclasses.dataclass(frozen=True)
class HookFailure:
    name: str
    cause: str
    loss: str


_failures: dict[str, HookFailure] = {}


def failed_hooks() -> tuple[HookFailure, ...]:
    """The hooks that this process has tried, and does without."""
    return tuple(_failures.values())


@dataclasses.dataclass(eq=False)
class Hook:
    """A patch of another library, or a use of its private names."""

    name: str
    library: str
    names: tuple[str, ...]  # the probe: each `module:attribute` that it needs in every supported version
    loss: str  # a sentence on what is lost without it
    guard_needs: bool = False
    is_on: bool = dataclasses.field(default=False, init=False)

    @property
    def module(self) -> str:
        return self.names[0].partition(":")[0]

    def install(self, patch: Callable[[Patches], object] | None = None, within: Patches | None = None) -> bool:
        """Looks up the names, and calls `patch`. If either raises, the patches are undone and the cause is recorded."""
        patches = Patches()
        try:
            for name in self.names:
                pkgutil.resolve_name(name)
            if patch:
                patch(patches)
        except Exception as error:
            patches.undo()
            self.fail(error)
            return False
        if within:
            within.adopt(patches)
        self.is_on = True
        _failures.pop(self.name, None)
        return True

    def install_on_import(self, patch: Callable[[Patches, ModuleType], object], within: Patches | None = None) -> None:
        """Installs it once the module of its first name is imported, which may be now or never."""

        def is_settled_by(module: ModuleType) -> bool:
            if self.install(lambda patches: patch(patches, module), within):
                return True
            if is_library_file(getattr(module, "__file__", None) or "<a folder>"):
                return True
            del _failures[self.name]  # the user's own module only shares the name, and the library may yet come
            return False

        after_import(self.module, is_settled_by)

    def fail(self, error: Exception) -> None:
        """Records that it doesn't work. Call this where that shows only in use."""
        failure = HookFailure(self.name, f"{type(error).__name__}: {error}", self.loss)
        if _failures.get(self.name) != failure:
            logger.warning("The hook on %s failed. %s", self.name, self.loss, exc_info=error)
        self.is_on, _failures[self.name] = False, failure
