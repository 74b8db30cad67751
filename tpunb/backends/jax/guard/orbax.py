"""Has the guard check the arrays that users save with Orbax themselves. Each host writes its own shards of them."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tpunb.backends.jax.guard.patches import Patches

_PACKAGE = "orbax.checkpoint"


def install(check: Callable[[Any], None], patches: Patches) -> None:
    """Has `check` called with what is about to be saved. It doesn't import Orbax, which is slow and may be missing."""

    def save(original: Any, checkpointer: Any, directory: Any, *args: Any, **kwargs: Any) -> Any:
        check(args[0] if args else kwargs)
        return original(checkpointer, directory, *args, **kwargs)

    def patch(orbax: ModuleType) -> None:
        for checkpointer in (orbax.Checkpointer, orbax.AsyncCheckpointer):  # a CheckpointManager uses one of them
            patches.wrap(checkpointer, "save", save)

    if _PACKAGE in sys.modules:
        patch(sys.modules[_PACKAGE])
    else:
        sys.meta_path.insert(0, _AfterImport(patch))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, then: Callable[[ModuleType], None]) -> None:
        self._then = then

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _PACKAGE else None
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_patch(module: ModuleType) -> None:
                run(module)
                self._then(module)

            spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
        return spec
