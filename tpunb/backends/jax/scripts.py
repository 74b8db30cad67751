"""Lets a script treat JAX as its own, although the worker has started it. This is the backend's `Scripts`."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental import multihost_utils

from tpunb.backends.capabilities import Launched
from tpunb.backends.jax.hooks import launching
from tpunb.backends.jax.hooks.followers import Follower, Stage
from tpunb.process import hooks
from tpunb.process.frames import PACKAGE, is_user_file, never_interrupt
from tpunb.process.patches import Patches

never_interrupt(__file__)
startup_variables = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_", "TPU_", "XLA_PYTHON_CLIENT_")
_DIRECTORY = os.path.dirname(jax.__file__) + os.sep


def answer_about_preemption(has_reached: Callable[[int], bool]) -> None:
    """JAX's own service stays off. It would swallow every SIGTERM, and serves only the first in a process's life."""
    hooks.JAX_PREEMPTION.install(
        lambda own: own.wrap(multihost_utils, "reached_preemption_sync_point", lambda _, step_id: has_reached(step_id))
    )


@contextlib.contextmanager
def hosting(on_launch: Callable[[Launched], None]) -> Iterator[None]:
    watch, settings, patches = _watch(), dict(jax.config.values), Patches()
    hooks.JAX_SCRIPT_START.require(_skip_starting, within=patches)
    watch.on_launch = on_launch
    try:
        with jax.set_mesh(None):  # a script starts without the cells' mesh, and they get it back
            yield
    finally:
        watch.on_launch = None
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


class _Watch:
    """Sees each launch of a jitted function that a script launches first, also on one host. JAX's own are left out."""

    def __init__(self) -> None:
        self.on_launch: Callable[[Launched], None] | None = None

    def follow(self, executable: Any, call: Any) -> Follower | None:
        program = _describe(executable) if self.on_launch else None
        return _Step(self, program) if program else None


class _Step(Follower):
    def __init__(self, watch: _Watch, program: Launched) -> None:
        self._watch, self._program = watch, program

    def after(self, token: None, outputs: Sequence[Any]) -> None:
        if on_launch := self._watch.on_launch:
            on_launch(self._program)


@functools.cache
def _watch() -> _Watch:
    watch = _Watch()
    hooks.JAX_SCRIPT_STEPS.install(lambda _: launching.listen(Stage.OBSERVER, watch.follow, hooks.JAX_SCRIPT_STEPS))
    return watch


def _describe(executable: Any) -> Launched | None:
    debug = executable._all_args_info and executable._all_args_info.debug_info
    if not debug or (debug.func_filename or _DIRECTORY).startswith((_DIRECTORY, PACKAGE)):
        return None
    taken, given = (Counter(map(_type_of, avals)) for avals in (executable.in_avals, executable.out_avals))
    return Launched(debug.func_src_info, (_bytes(taken & given), _bytes(taken)), is_user_file(debug.func_filename))


def _type_of(aval: Any) -> tuple[tuple[int, ...], int]:
    return getattr(aval, "shape", ()), getattr(getattr(aval, "dtype", None), "itemsize", 0)


def _bytes(types: Counter[tuple[tuple[int, ...], int]]) -> int:
    return sum(math.prod(shape) * size * count for (shape, size), count in types.items())
