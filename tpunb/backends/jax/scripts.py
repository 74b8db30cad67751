"""Lets a script treat JAX as its own, although the worker has started it. This is the backend's `Scripts`."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental import multihost_utils

from tpunb.backends.capabilities import Launched
from tpunb.process.frames import is_user_file, never_interrupt
from tpunb.process.log import logger
from tpunb.process.patches import Patches

never_interrupt(__file__)
startup_variables = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_", "TPU_", "XLA_PYTHON_CLIENT_")
_DIRECTORY = os.path.dirname(jax.__file__) + os.sep


def answer_about_preemption(has_reached: Callable[[int], bool]) -> None:
    """JAX's own service stays off. It would swallow every SIGTERM, and serves only the first in a process's life."""
    multihost_utils.reached_preemption_sync_point = functools.wraps(multihost_utils.reached_preemption_sync_point)(
        lambda step_id: has_reached(step_id)
    )


@contextlib.contextmanager
def hosting(on_launch: Callable[[Launched], None]) -> Iterator[None]:
    watch, settings, patches = _watch(), dict(jax.config.values), Patches()
    for name in ("initialize", "shutdown"):
        patches.replace(jax.distributed, name, lambda *args, **options: None)
    patches.wrap(jax.config, "config_with_absl", _define_flags_again)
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


def _define_flags_again(define: Callable[[], None]) -> None:
    if flags := getattr(sys.modules.get("absl.flags"), "FLAGS", None):
        for name in jax.config.values.keys() & set(flags):
            delattr(flags, name)
    define()


class _Watch:
    """Sees each launch of a jitted function that is compiled from now on, also on one host. JAX's own are left out."""

    def __init__(self) -> None:
        self.on_launch: Callable[[Launched], None] | None = None
        self._programs: weakref.WeakKeyDictionary[Any, Launched] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        from jax._src import pjit
        from jax._src.interpreters import pxla

        patches.wrap(pxla.MeshComputation, "compile", self._compile)
        patches.wrap(pxla.ExecuteReplicated, "__call__", self._execute)
        patches.wrap(pxla.MeshExecutable, "create_cpp_call", self._create_cpp_call)
        patches.wrap(pjit, "_get_fastpath_data", self._fastpath_data)

    def tell(self, program: Launched | None) -> None:
        if program and (on_launch := self.on_launch):
            on_launch(program)

    def _compile(self, original: Any, computation: Any, *args: Any, **kwargs: Any) -> Any:
        is_new = computation._executable is None
        executable = original(computation, *args, **kwargs)
        if is_new and self.on_launch and (program := _describe(executable)):
            self._programs[executable.unsafe_call] = program
        return executable

    def _execute(self, original: Any, call: Any, *args: Any) -> Any:
        outputs = original(call, *args)
        self.tell(self._programs.get(call))
        return outputs

    def _create_cpp_call(self, original: Any, executable: Any, *args: Any, **kwargs: Any) -> Any:
        """Keeps programs that were compiled ahead of time on the Python path."""
        return None if executable.unsafe_call in self._programs else original(executable, *args, **kwargs)

    def _fastpath_data(self, original: Any, executable: Any, *args: Any) -> Any:
        from jax._src import tree_util

        data = original(executable, *args)
        if data is None or (program := self._programs.get(executable.unsafe_call)) is None:
            return data

        def finish(outputs: Sequence[Any]) -> Any:
            result = data.out_pytree_def.unflatten(outputs)
            self.tell(program)
            return result

        _, tree = tree_util.dispatch_registry.flatten(_Outputs(finish, [0] * len(data.out_avals)))
        return data._replace(out_pytree_def=tree)


class _Outputs:
    """Takes the place of a program's tree of outputs. JAX's fast path calls `finish` when it rebuilds this node."""

    def __init__(self, finish: Callable[[Sequence[Any]], Any], leaves: list[Any]) -> None:
        self.finish, self.leaves = finish, leaves


jax.tree_util.register_pytree_node(
    _Outputs, lambda node: (node.leaves, node.finish), lambda finish, leaves: finish(leaves)
)


@functools.cache
def _watch() -> _Watch:
    watch, patches = _Watch(), Patches()
    try:
        watch.install(patches)
    except (ImportError, AttributeError):
        logger.exception("Can't watch launches, so a script's steps won't be recognised.")
        patches.undo()
    return watch


def _describe(executable: Any) -> Launched | None:
    debug = executable._all_args_info and executable._all_args_info.debug_info
    if not debug or (debug.func_filename or _DIRECTORY).startswith(_DIRECTORY):
        return None
    taken, given = (Counter(map(_type_of, avals)) for avals in (executable.in_avals, executable.out_avals))
    return Launched(debug.func_src_info, (_bytes(taken & given), _bytes(taken)), is_user_file(debug.func_filename))


def _type_of(aval: Any) -> tuple[tuple[int, ...], int]:
    return getattr(aval, "shape", ()), getattr(getattr(aval, "dtype", None), "itemsize", 0)


def _bytes(types: Counter[tuple[tuple[int, ...], int]]) -> int:
    return sum(math.prod(shape) * size * count for (shape, size), count in types.items())
