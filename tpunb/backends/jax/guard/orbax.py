"""Has the guard check the arrays that users save with Orbax themselves. Each host writes its own shards of them."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from tpunb.process import hooks
from tpunb.process.patches import Patches


def install(check: Callable[[Any], None]) -> None:
    """Has `check` called with what is about to be saved. It doesn't import Orbax, which is slow and may be missing."""

    def save(original: Any, checkpointer: Any, directory: Any, *args: Any, **kwargs: Any) -> Any:
        check(args[0] if args else kwargs)
        return original(checkpointer, directory, *args, **kwargs)

    def patch(patches: Patches, orbax: ModuleType) -> None:
        for checkpointer in (orbax.Checkpointer, orbax.AsyncCheckpointer):  # a CheckpointManager uses one of them
            patches.wrap(checkpointer, "save", save)

    hooks.ORBAX_SAVE.install_on_import(patch)
