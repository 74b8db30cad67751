"""Lets libraries that expect one program per process serve another script."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from tpunb.process import hooks
from tpunb.process.patches import Patches
from tpunb.runtime.reloading import absl_flags

_hooked_gins: list[ModuleType] = []  # `sys.modules` may have a user's own module of that name


def start_afresh() -> None:
    """Forgets the last script's settings. They stay until the next begins, so that cells can call its functions."""
    _reset_absl()
    if hydra := sys.modules.get("hydra.core.global_hydra"):
        hydra.GlobalHydra.instance().clear()
    _allow_registering_again()
    for gin in _hooked_gins:
        gin.clear_config()


@contextlib.contextmanager
def finishing() -> Iterator[None]:
    """Ends what libraries would end at an exit."""
    earlier_bars = set(map(id, _open_bars()))
    try:
        with _finishing_wandb():
            yield
    finally:
        for bar in _open_bars():  # or it would be drawn once more, in whichever cell frees it
            if id(bar) not in earlier_bars:
                bar.close()


def _open_bars() -> list[Any]:
    module = sys.modules.get("tqdm.std")
    return list(module.tqdm._instances) if module and hooks.TQDM_BARS.install_once() else []


@contextlib.contextmanager
def _finishing_wandb() -> Iterator[None]:
    """Finishes the W&B run that a script has left open. W&B's own `atexit` function would leave the library broken."""
    earlier_run, had_service = getattr(sys.modules.get("wandb"), "run", None), "WANDB_SERVICE" in os.environ
    status = 1
    try:
        yield
        status = 0
    finally:
        if (wandb := sys.modules.get("wandb")) and hasattr(wandb, "teardown"):
            if "WANDB_SERVICE" in os.environ and not had_service:
                wandb.teardown(status)
            elif wandb.run is not earlier_run:
                wandb.finish(status)


def _reset_absl() -> None:
    if (flags := absl_flags.registry()) is None:
        return
    # absl files the flags of a main module under `sys.argv[0]`.
    gone = absl_flags.forget([module for module in flags.flags_by_module_dict() if module not in sys.modules])
    # ml_collections adds a flag such as `config.rate` for each field that a command line has set.
    for name in [name for name in flags if name.startswith(tuple(f"{flag.name}." for flag in gone))]:
        delattr(flags, name)
    flags.unparse_flags()
    if app := sys.modules.get("absl.app"):
        hooks.ABSL.install(functools.partial(_mark_as_not_started, app))


def _mark_as_not_started(app: ModuleType, patches: Patches) -> None:
    for function in (app._run_init, app._register_and_parse_flags_with_usage):
        patches.replace(function, "done", False)


@functools.cache
def _allow_registering_again() -> None:
    def register_resolver(original: Any, *args: Any, **options: Any) -> Any:
        return original(*args, **options | {"replace": True})

    def mend_omegaconf(patches: Patches, module: ModuleType) -> None:
        patches.wrap(module.OmegaConf, "register_new_resolver", register_resolver)

    def mend_gin(_: Patches, gin: ModuleType) -> None:
        gin.enter_interactive_mode()
        _hooked_gins.append(gin)

    hooks.OMEGACONF.install_on_import(mend_omegaconf)
    hooks.GIN.install_on_import(mend_gin)
