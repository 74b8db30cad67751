"""The magics. Each parses its line and makes one Python call."""

from __future__ import annotations

from typing import Any

# These define the magics.
from tpunb.magics import connecting, inspection, planning, profiling, protecting, running, training  # noqa: F401
from tpunb.magics.hooks import Hooks
from tpunb.magics.parsing import MAGICS


def load(shell: Any) -> None:
    unload(shell)
    for magic in MAGICS:
        shell.register_magic_function(magic.bind(shell), magic.kind, magic.name)
    shell.meta["tpunb"] = Hooks(shell)


def unload(shell: Any) -> None:
    if hooks := shell.meta.pop("tpunb", None):
        hooks.remove()
    for magic in MAGICS:
        for table in shell.magics_manager.magics.values():
            table.pop(magic.name, None)
