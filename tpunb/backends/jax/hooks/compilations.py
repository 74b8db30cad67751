"""Tells listeners of each executable that JAX compiles."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tpunb.process import hooks
from tpunb.process.patches import Patches


class Compilation(NamedTuple):
    computation: Any  # JAX's `MeshComputation`, which has the StableHLO
    executable: Any  # JAX's `MeshExecutable`
    options: dict[str, Any]  # the compiler's


# Each is called inside the call that compiles. If one raises, so does that call, and the executable is not kept.
listeners: list[Callable[[Compilation], None]] = []


@functools.cache
def install() -> bool:
    return hooks.JAX_COMPILATION.install(_patch)


def _patch(patches: Patches) -> None:
    from jax._src.interpreters import pxla

    patches.wrap(pxla.MeshComputation, "compile", _compile)


def _compile(original: Any, computation: Any, compiler_options: Any = None, **kwargs: Any) -> Any:
    earlier = computation._executable
    executable = original(computation, compiler_options, **kwargs)
    if executable is not earlier:
        options = dict(computation._compiler_options_kvs) | (compiler_options or {})
        try:
            for listener in tuple(listeners):
                listener(Compilation(computation, executable, options))
        except BaseException:
            computation._executable = earlier
            raise
    return executable
