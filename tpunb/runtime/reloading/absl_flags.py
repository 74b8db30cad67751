"""absl lets a process define each flag only once. These functions let a module that defines flags run again."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any


def registry() -> Any:
    """absl's `FLAGS`, or None if nothing has imported it."""
    return getattr(sys.modules.get("absl.flags"), "FLAGS", None)


def forget(modules: Iterable[str]) -> list[Any]:
    """Removes the flags that these modules have defined, and returns them."""
    if (flags := registry()) is None:
        return []
    by_module = flags.flags_by_module_dict()
    removed = [flag for module in modules for flag in by_module.get(module, ())]
    for flag in removed:
        for name in (flag.name, flag.short_name):
            if name in flags and flags[name] is flag:
                delattr(flags, name)
    return removed


@contextlib.contextmanager
def redefining(module: str) -> Iterator[None]:
    """Lets a module define its flags anew. Those that a command line has set keep their values."""
    old, flags = forget([module]), registry()
    try:
        yield
    except BaseException:
        forget([module])
        for flag in old:
            flags[flag.name] = flag
            flags.register_flag_by_module(module, flag)
        raise
    for flag in old:
        if flag.present and flag.name in flags:
            delattr(flags, flag.name)
            flags[flag.name] = flag
            flags.register_flag_by_module(module, flag)
