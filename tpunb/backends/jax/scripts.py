"""Lets a script treat JAX as its own, although the worker has started it. This is the backend's `Scripts`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils

from tpunb.backends.jax import settings, steps
from tpunb.backends.jax.memory import in_transit
from tpunb.process import hooks
from tpunb.process.frames import is_plumbing, never_interrupt
from tpunb.process.imports import library_being_imported
from tpunb.process.patches import Patches

never_interrupt(__file__)
_LISTENERS = {
    "register_event_listener": "_event_listeners",
    "register_event_duration_secs_listener": "_event_duration_secs_listeners",
    "register_event_time_span_listener": "_event_time_span_listeners",
    "register_scalar_listener": "_scalar_listeners",
}
startup_variables = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_", "TPU_", "XLA_PYTHON_CLIENT_")
watching, take_result = steps.watching, in_transit.take


def answer_about_preemption(has_reached: Callable[[int], bool]) -> None:
    """JAX's own service stays off. It would swallow every SIGTERM, and serves only the first in a process's life."""
    hooks.JAX_PREEMPTION.install(
        lambda own: own.wrap(multihost_utils, "reached_preemption_sync_point", lambda _, step_id: has_reached(step_id))
    )


@contextlib.contextmanager
def hosting() -> Iterator[None]:
    before = settings.get_state()
    with contextlib.ExitStack() as stack:
        patches = stack.enter_context(Patches())
        hooks.JAX_SCRIPT_START.require(_skip_starting, within=patches)
        hooks.JAX_SCRIPT_STATE.install(functools.partial(_as_in_new_process, stack), within=patches)
        stack.callback(settings.set_state, before)
        with jax.set_mesh(None):  # a script starts without the cells' mesh, and they get it back
            yield


def _as_in_new_process(stack: contextlib.ExitStack, patches: Patches) -> None:
    from jax._src import config, monitoring

    patches.replace(config, "already_configured_with_absl", False)
    own: list[Any] = []  # the script's listeners

    def register(original: Callable[[Any], None], callback: Any) -> None:
        original(callback)
        caller = sys._getframe(2)
        if not (is_plumbing(caller) or library_being_imported(caller)):  # which would not register it again
            own.append(callback)

    def remove_own() -> None:
        for name in _LISTENERS.values():
            getattr(monitoring, name)[:] = [one for one in getattr(monitoring, name) if one not in own]

    for function in _LISTENERS:
        patches.wrap(jax.monitoring, function, register)
    patches.replace(jax.monitoring, "clear_event_listeners", remove_own)  # tpunb's time the compilations
    stack.callback(remove_own)


def _skip_starting(patches: Patches) -> None:
    for name in ("initialize", "shutdown"):
        patches.replace(jax.distributed, name, lambda *args, **options: None)
    patches.wrap(jax.config, "config_with_absl", _define_flags_again)


def _define_flags_again(define: Callable[[], None]) -> None:
    if flags := getattr(sys.modules.get("absl.flags"), "FLAGS", None):
        for name in jax.config.values.keys() & set(flags):
            delattr(flags, name)
    define()
