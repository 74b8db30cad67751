"""Keeps a worker's imported modules in step with the synced files."""

from __future__ import annotations

import importlib
import linecache
import os
import sys
import traceback
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from tpunb.files.mirror import Mirror
from tpunb.files.synced import SyncedPath
from tpunb.process.frames import is_library_file, is_user_file
from tpunb.runtime.reloading import absl_flags
from tpunb.runtime.reloading.enum_reloading import members_kept
from tpunb.runtime.reloading.import_graph import Source, reload_order


class Reloader:
    """`update` takes in edits, and `reload` then gives them to the modules that are imported."""

    def __init__(self, mirror: Mirror, namespace: dict[str, Any]) -> None:
        self.mirror = mirror
        self.outdated: set[str] = set()  # the modules that `reload` has still to try
        self.failures: dict[str, str] = {}  # the message for each module whose last reload raised
        self._namespace = namespace
        self._earlier: dict[str, dict[Any, Any]] = {}  # per module, weak references to its earlier versions' objects

    def loaded(self, names: Iterable[str] | None = None) -> dict[str, str]:
        """Maps each imported module among these files, or among all, to its file. A library's module is left out."""
        found, names = {}, list(self.mirror.files if names is None else names)
        for root in reversed(self.mirror.import_roots):
            prefix = root.rstrip("/") + "/"
            for name in names:
                if name.startswith(prefix) and name.endswith(".py"):
                    module = name[len(prefix) : -3].removesuffix("/__init__").replace("/", ".")
                    file = getattr(sys.modules.get(module), "__file__", None)
                    if module != "__main__" and not is_library_file(file or "<string>"):
                        found[module] = name
        return found

    def update(self, files: Mapping[str, bytes | None], paths: Sequence[SyncedPath], is_whole: bool) -> str | None:
        """Writes the files, as `Mirror.changes_in` describes them. Returns the mirror's warning, if it has one."""
        changes = self.mirror.changes_in(files, is_whole)
        before = self.loaded(self.mirror.files.keys() | changes.keys())
        # They are noted first, in case an interrupt comes while the files are written.
        self.outdated |= {module for module, name in before.items() if name in changes} | self.failures.keys()
        warning = self.mirror.update(changes, paths)
        self._set_import_path()
        now = self.loaded()
        self.outdated |= {module for module, name in now.items() if before.get(module) != name}
        for module in (before.keys() | self.outdated) - now.keys():
            self._unload(module)
        for module, name in now.items():
            if name.endswith("/__init__.py"):  # it may have been imported from elsewhere
                sys.modules[module].__path__ = [str((self.mirror.directory / name).parent)]
        return warning

    def _set_import_path(self) -> None:
        directory = self.mirror.directory
        others = [entry for entry in sys.path if not str(entry).startswith(str(directory))]
        sys.path[:] = [*(str(directory / root) for root in self.mirror.import_roots), *others]
        importlib.invalidate_caches()
        linecache.checkcache()

    def _unload(self, module: str) -> None:
        self.take_as_current([module])
        absl_flags.forget([module])
        sys.modules.pop(module, None)
        parent, _, child = module.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)

    def take_as_current(self, modules: Collection[str]) -> None:
        """Notes that these modules need no reload, as they are gone or have been imported anew."""
        self.outdated.difference_update(modules)
        self.failures = {module: text for module, text in self.failures.items() if module not in modules}

    def reload(self) -> None:
        """Reloads the outdated modules and those that import them. After an interrupt, the rest stay outdated."""
        files = self.mirror.files
        sources = {
            module: Source(files[name], sys.modules[module].__package__) for module, name in self.loaded().items()
        }
        order = reload_order(self.outdated & sources.keys(), sources)
        self.outdated, self.failures = set(order), {}
        last_turns = {module: turn for turn, module in enumerate(order)}
        for turn, module in enumerate(order):
            self._reload(sys.modules[module])
            if turn == last_turns[module]:
                self.outdated.remove(module)

    def _reload(self, module: ModuleType) -> None:
        """If the reload raises, the module gets its old contents back and the failure is recorded."""
        from IPython.extensions.autoreload import superreload

        name, before = module.__name__, dict(vars(module))
        try:
            # `superreload` also gives the new code to the functions, classes and instances of the old version.
            with members_kept(module), absl_flags.redefining(name):
                superreload(module, importlib.reload, self._earlier.setdefault(name, {}))
        except BaseException as error:
            vars(module).update(before)
            if isinstance(error, KeyboardInterrupt):
                raise
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
            where = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
            self.failures[name] = f"Reloading {name} raised {error!r}{where}. Its last good version is still in use."
            return
        for key, old in before.items():
            if isinstance(old, ModuleType) and old.__name__ == f"{name}.{key}":
                vars(module).setdefault(key, old)
        self.rebind(before, module)

    def rebind(self, before: Mapping[str, Any], module: ModuleType) -> None:
        """Gives the module's new callables to the variables that hold its old ones.

        Some, such as a jitted function, can't be changed in place.
        """
        now = vars(module)
        successors = {id(old): now[key] for key, old in before.items() if callable(old) and key in now}
        for variable, value in list(self._namespace.items()):
            if id(value) in successors:
                self._namespace[variable] = successors[id(value)]

    def rebind_module(self, old: ModuleType, new: ModuleType) -> None:
        for variable, value in list(self._namespace.items()):
            if value is old:
                self._namespace[variable] = new
