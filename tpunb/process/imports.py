"""Acts on a library once something else has imported it. Importing it here would be slow, and it may be missing."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from tpunb.process.frames import is_library_file, walk


def after_import(name: str, then: Callable[[ModuleType], bool | None]) -> None:
    """Calls `then` with the module of this name: now if it is imported already, and otherwise as soon as it is.

    If that returns False, it is called for the next module of this name too.
    """
    if (module := sys.modules.get(name)) and then(module) is not False:
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.waiting.setdefault(name, []).append(then)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], bool | None]]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in self.waiting else None
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_tell(module: ModuleType) -> None:
                run(module)
                for then in self.waiting.pop(name, ()):
                    if then(module) is False:
                        self.waiting.setdefault(name, []).append(then)

            spec.loader.exec_module = run_and_tell  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def library_being_imported(frame: FrameType | None) -> str | None:
    """The installed module's file, if the frame runs as a part of its import. That happens only once in a process."""
    module = next((outer for outer in walk(frame) if outer.f_code.co_name == "<module>"), None)
    if module is None or module.f_globals.get("__name__") == "__main__":
        return None
    return module.f_code.co_filename if is_library_file(module.f_code.co_filename) else None
