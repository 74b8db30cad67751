"""Gives a script the user's modules as a fresh process would import them. Installed libraries stay imported."""

from __future__ import annotations

import contextlib
import importlib
import linecache
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from tpunb.process.frames import is_library_file
from tpunb.runtime.reloading import absl_flags
from tpunb.runtime.reloading.reloader import Reloader


class OwnModules:
    def __init__(self) -> None:
        self._of_scripts: set[str] = set()  # the user's modules that earlier scripts have imported

    @contextlib.contextmanager
    def imported_anew(self, reloader: Reloader) -> Iterator[None]:
        """Afterwards the cells have the modules that the script has imported, and still those that it has not."""
        names = {*self._of_scripts, *reloader.loaded()}
        names |= {name.rpartition(".")[0] for name in names if _is_users_namespace(name.rpartition(".")[0])}
        earlier = {name: sys.modules.pop(name) for name in names if name in sys.modules}
        absl_flags.forget(earlier)
        linecache.checkcache()
        known = set(sys.modules)
        try:
            yield
        finally:
            imported = {name for name, module in list(sys.modules.items()) if name not in known and _is_users(module)}
            for name in earlier.keys() & imported:
                reloader.rebind(vars(earlier[name]), sys.modules[name])
                reloader.rebind_module(earlier[name], sys.modules[name])
            reloader.take_as_current(imported)
            # Those that only scripts have used are dropped, as they may hold weights.
            self._put_back({name: earlier[name] for name in earlier.keys() - imported - self._of_scripts})
            self._of_scripts = imported - (earlier.keys() - self._of_scripts)

    def _put_back(self, modules: dict[str, ModuleType]) -> None:
        sys.modules.update(modules)
        for name, module in modules.items():
            parent, _, child = name.rpartition(".")
            if parent in sys.modules:
                vars(sys.modules[parent]).setdefault(child, module)


class Imports(NamedTuple):
    """What a script has added to the settings that imports depend on, as Keras's does on `KERAS_BACKEND`."""

    path: list[str]
    environment: dict[str, str]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        path, environment = list(sys.path), {name: os.environ.get(name) for name in self.environment}
        sys.path[:0] = self.path
        os.environ.update(self.environment)
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.path[:] = path
            for name, value in environment.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    @contextlib.contextmanager
    def growing(self) -> Iterator[None]:
        """Surrounds the script."""
        path, environment = list(sys.path), dict(os.environ)
        with self.applied():
            try:
                yield
            finally:
                self.path[:] = [str(folder) for folder in sys.path if folder not in path]
                self.environment.update(os.environ.items() - environment.items())


def _is_users(module: object) -> bool:
    variables = getattr(module, "__dict__", {}) if type(module) is ModuleType else {}
    if isinstance(file := variables.get("__file__"), str):
        return file.endswith(".py") and file.startswith("/") and not is_library_file(file)
    return _is_users_namespace(variables.get("__name__", ""))


def _is_users_namespace(name: str) -> bool:
    """Whether it is a package without an `__init__.py`, all of which is the user's."""
    variables = getattr(sys.modules.get(name), "__dict__", {})
    if variables.get("__file__") or "__path__" not in variables:
        return False
    try:
        directories = [f"{directory}/" for directory in variables["__path__"]]
    except (KeyError, TypeError):  # its parent is gone, or it is a library's imitation of a package
        return False
    return bool(directories) and not any(map(is_library_file, directories))
