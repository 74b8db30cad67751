"""Lets a script treat JAX as its own, although the worker has started it. This is the backend's `Scripts`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

from tpunb.backends.jax import steps
from tpunb.backends.jax.memory import in_transit
from tpunb.process import hooks
from tpunb.process.frames import never_interrupt
from tpunb.process.patches import Patches

never_interrupt(__file__)
startup_variables = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_", "TPU_", "XLA_PYTHON_CLIENT_")
watching, take_result = steps.watching, in_transit.take


def answer_about_preemption(has_reached: Callable[[int], bool]) -> None:
    """JAX's own service stays off. It would swallow every SIGTERM, and serves only the first in a process's life."""
    hooks.JAX_PREEMPTION.install(
        lambda own: own.wrap(multihost_utils, "reached_preemption_sync_point", lambda _, step_id: has_reached(step_id))
    )


@contextlib.contextmanager
def hosting() -> Iterator[None]:
    settings, patches = dict(jax.config.values), Patches()
    hooks.JAX_SCRIPT_START.require(_skip_starting, within=patches)
    try:
        with jax.set_mesh(None):  # a script starts without the cells' mesh, and they get it back
            yield
    finally:
        patches.undo()
        for name, value in settings.items():
            if jax.config.values[name] != value:
                jax.config.update(name, value)


def _skip_starting(patches: Patches) -> None:
    for name in ("initialize", "shutdown"):
        patches.replace(jax.distributed, name, lambda *args, **options: None)
    patches.wrap(jax.config, "config_with_absl", _define_flags_again)


def _define_flags_again(define: Callable[[], None]) -> None:
    if flags := getattr(sys.modules.get("absl.flags"), "FLAGS", None):
        for name in jax.config.values.keys() & set(flags):
            delattr(flags, name)
    define()
