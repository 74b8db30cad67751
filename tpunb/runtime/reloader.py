"""A worker's copy of the project's modules, and their reloading."""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.util
import linecache
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from tpunb.process.frames import is_user_file
from tpunb.runtime.enum_reloading import members_kept


class Reloader:
    """Keeps the project's files in `directory`, and reloads the imported modules whose files change."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._files: dict[str, bytes] = {}
        self._roots: list[str] = []
        self._failed: dict[str, str] = {}  # the message for each module whose last reload raised
        self._earlier: dict[str, dict[Any, Any]] = {}  # per module, weak references to its earlier versions' objects

    def _write(self, name: str, data: bytes | None) -> None:
        """Writes one file of the project, or deletes it if `data` is None."""
        path = self._directory / name
        if name.endswith(".py"):  # bytecode is matched to its source only by size and second
            Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
        if data is None:
            path.unlink(missing_ok=True)
            self._files.pop(name, None)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Other workers may share this disk, and be importing it.
            staged = path.with_name(f".{os.getpid()}.tmp")
            staged.write_bytes(data)
            staged.rename(path)
            self._files[name] = data

    def _loaded(self, names: Any) -> dict[str, str]:
        """Maps the name of each imported module among these files to its file. A library's module is left out."""
        found = {}
        for root in reversed(self._roots):
            prefix = root.rstrip("/") + "/"
            for name in names:
                if name.startswith(prefix) and name.endswith(".py"):
                    module = name[len(prefix) : -3].removesuffix("/__init__").replace("/", ".")
                    if is_user_file(getattr(sys.modules.get(module), "__file__", None) or "<string>"):
                        found[module] = name
        return found

    def update(
        self, files: dict[str, bytes | None], roots: list[str], is_whole: bool, namespace: dict[str, Any]
    ) -> tuple[bool, tuple[str, ...]]:
        """Applies changes to the files, and reloads the modules that they affect.

        In `files`, None deletes a file. With `is_whole`, every file that is not listed is deleted too. Returns whether
        any reload was tried, and a message for each module that failed to reload.
        """
        deletions = dict.fromkeys(self._files) if is_whole else {}
        wanted = deletions | files
        changes = {name: data for name, data in wanted.items() if data != self._files.get(name)}
        for name, data in changes.items():
            self._write(name, data)
        deleted = self._loaded([name for name, data in changes.items() if data is None])
        others = [entry for entry in sys.path if not str(entry).startswith(str(self._directory))]
        sys.path[:], self._roots = [*(str(self._directory / root) for root in roots), *others], roots
        importlib.invalidate_caches()
        linecache.checkcache()
        loaded = self._loaded(self._files)
        for module in deleted.keys() - loaded.keys():
            del sys.modules[module]
            parent, _, child = module.rpartition(".")
            if parent in sys.modules:
                vars(sys.modules[parent]).pop(child, None)
        for module, name in loaded.items():
            if name.endswith("/__init__.py"):  # it may have been imported from elsewhere before the first sync
                sys.modules[module].__path__ = [str((self._directory / name).parent)]
        changed = {module for module, name in loaded.items() if name in changes or module in self._failed}
        stale = self._with_dependants(changed, loaded)
        self._failed = {}
        for module in stale:
            self._reload(sys.modules[module], namespace)
        return bool(stale), tuple(self._failed.values())

    def _with_dependants(self, changed: set[str], loaded: dict[str, str]) -> list[str]:
        """Returns the changed modules and all that depend on them, in the order in which to reload them.

        A module comes after the modules that it imports, because it may have copied their values. The modules of an
        import cycle are listed twice.
        """
        imports: dict[str, set[str]] = {}
        order: list[str] = []

        def visit(module: str) -> None:
            if module not in imports:
                imports[module] = _imports(self._files[loaded[module]], sys.modules[module]) & loaded.keys() - {module}
                for other in sorted(imports[module]):
                    visit(other)
                order.append(module)

        if changed:
            for module in sorted(loaded):
                visit(module)
        stale = set(changed)
        while more := {module for module in order if imports[module] & stale} - stale:
            stale |= more
        first = [module for module in order if module in stale]
        # A module that imports a later one is in a cycle. From the first such module on, all are reloaded again.
        too_early = next((n for n, module in enumerate(first) if imports[module] & set(first[n:])), len(first))
        return first + first[too_early:]

    def _reload(self, module: ModuleType, namespace: dict[str, Any]) -> None:
        """Reloads one module, and updates the variables of `namespace` that hold its old callables.

        If the reload raises, the module gets its old contents back and the failure is recorded.
        """
        from IPython.extensions.autoreload import superreload

        name, before = module.__name__, dict(vars(module))
        try:
            # `superreload` also gives the new code to the functions, classes and instances of the old version.
            with members_kept(module):
                superreload(module, importlib.reload, self._earlier.setdefault(name, {}))
        except Exception as error:
            vars(module).update(before)
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
            where = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
            self._failed[name] = f"Reloading {name} raised {error!r}{where}. Its last good version is still in use."
            return
        for key, old in before.items():
            if isinstance(old, ModuleType) and old.__name__ == f"{name}.{key}":
                vars(module).setdefault(key, old)
            elif callable(old) and key in vars(module):  # such as a jitted function, which can't be changed in place
                for variable in [variable for variable, value in namespace.items() if value is old]:
                    namespace[variable] = vars(module)[key]


def _imports(source: bytes, module: ModuleType) -> set[str]:
    """Returns the absolute names of everything that the source imports, whether or not each is a module."""
    names: set[str] = set()
    with contextlib.suppress(SyntaxError, ImportError):  # broken code is reported when it is reloaded or run
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
                names |= {base, *(f"{base}.{alias.name}" for alias in node.names)}
    return names
