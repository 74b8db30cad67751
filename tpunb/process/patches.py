"""Hooks into other libraries, each of which can be undone and fails alone.

Declare a hook in `hooks.py`, and install it beside the feature that needs it:

    def _patch(patches: Patches) -> None:
        patches.wrap(library.Thing, "method", _in_its_place)
        ...  # if its names don't prove that it works, try it out here, and raise if it doesn't

    hooks.THING.install(_patch)  # returns whether it is on
    hooks.THING.install(_patch, within=mine)  # `mine.undo()` takes it off again
    hooks.THING.install_on_import(lambda patches, module: ...)  # for a library that only the user's code imports
    hooks.THING.require(_patch)  # for a feature that is nothing without it; it raises a TpunbError

Where private names are used and nothing is patched:

    if hooks.THING.install_once(_try_it_out): ...  # later calls only give the first one's answer
    @hooks.THING.needed  # on a function that reads attributes which only instances have
"""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, ParamSpec, TypeVar

from tpunb.model.errors import TpunbError
from tpunb.model.status import HookFailure
from tpunb.process.frames import is_library_file
from tpunb.process.imports import after_import
from tpunb.process.log import logger

_ABSENT = object()
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Patches:
    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self._set(owner, name, value, getattr(owner, name))

    def add(self, owner: Any, name: str, value: Any) -> None:
        """Does what `replace` does, also if there is no such attribute yet."""
        self._set(owner, name, value, getattr(owner, name, _ABSENT))

    def _set(self, owner: Any, name: str, value: Any, seen: Any) -> None:
        own = getattr(owner, "__dict__", {})
        stored = own.get(name, _ABSENT)  # unlike `seen`, it is still a `staticmethod`, and is not inherited
        setattr(owner, name, value)
        self._originals.append((owner, name, stored if name in own else seen))

    def wrap(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        """Has `hook` called in the function's place, with the function before its own arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)  # so that jitted functions, which refer to some of these, still pickle
        def patched(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        self.replace(owner, name, patched)

    def undo(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def adopt(self, other: Patches) -> None:
        self._originals += other._originals


def require_variables(code: CodeType, *names: str) -> None:
    """The probe of a hook that reads these variables in a library's frame."""
    if missing := set(names) - {*code.co_varnames, *code.co_cellvars, *code.co_freevars}:
        raise NameError(f"{code.co_name} has no variable {min(missing)}")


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
        except BaseException as error:
            patches.undo()
            if not isinstance(error, Exception):
                raise
            self.fail(error)
            return False
        if within:
            within.adopt(patches)
        self.is_on = True
        _failures.pop(self.name, None)
        return True

    def install_once(self, patch: Callable[[Patches], object] | None = None) -> bool:
        return self.is_on or (self.name not in _failures and self.install(patch))

    def require(self, patch: Callable[[Patches], object] | None = None, within: Patches | None = None) -> None:
        if not self.install(patch, within):
            raise self._error()

    def needed(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """Has a name that the function misses count as this hook's failure."""

        @functools.wraps(function)
        def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError, KeyError) as error:
                self.fail(error)
                raise self._error() from error

        return checked

    def _error(self) -> TpunbError:
        return TpunbError(f"{_failures[self.name].describe()} Upgrade tpunb, or use an older {self.library}.")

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
            logger.warning("%s", failure.describe(), exc_info=error)
        self.is_on, _failures[self.name] = False, failure
