"""Compiles a call without running it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from tpunb.arrays.layout import MeshInfo
from tpunb.backends.jax import arrays, private
from tpunb.model.errors import TpunbError
from tpunb.planning.records import Compiled

# This is part of every cache key. A real call must not get an executable that only one host compiled for inspection.
_only_looking = jax.make_user_context(False)
_WITH_SOURCES = {"jax_traceback_in_locations_limit": 30, "jax_compilation_cache_include_metadata_in_key": True}


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Makes JAX record source lines, and keeps what is compiled meanwhile apart from the caches of real calls."""
    before = {name: getattr(jax.config, name) for name in _WITH_SOURCES}
    try:
        for name, value in _WITH_SOURCES.items():
            jax.config.update(name, value)
        with _only_looking(True):
            yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def is_compiled(value: Any) -> bool:
    return isinstance(value, jax.stages.Compiled)


def is_only_looking() -> bool:
    """Whether what is being compiled is only to be looked at, and will never run."""
    return _only_looking.value


def _as_partial(function: Any) -> Any:
    """Takes apart what `nnx.cached_partial` made. It hides its modules in a closure, where no trace may change them."""
    if type(function) is not types.FunctionType or function.__code__.co_name != "cache_args_wrapper":
        return function
    match inspect.getclosurevars(function).nonlocals:
        case {"f": inner, "cached_args": bound}:
            return functools.partial(inner, *bound)
    return function


def unbind(function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, tuple, dict[str, Any]]:
    """Rewrites a call of a partial or a method as a call of the jitted function inside it.

    Jitting the outer callable instead would lose the inner function's buffer donation.
    """
    while isinstance(function := _as_partial(function), functools.partial) and not hasattr(function, "lower"):
        function, args, kwargs = function.func, (*function.args, *args), function.keywords | kwargs
    if isinstance(function, types.MethodType) and hasattr(function.__func__, "lower"):
        return function.__func__, (function.__self__, *args), kwargs
    return function, args, kwargs


@jax.tree_util.register_static
class _Fixed:
    """An argument of a plain function that is no array, such as a string or a flag."""

    def __init__(self, value: Any) -> None:
        self.value = value


def as_traceable(function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, tuple, dict[str, Any]]:
    """Rewrites a call of a plain function so that it can be jitted, and still does all of its work then."""

    @functools.wraps(function, updated=())
    def whole(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(
            lambda leaf: leaf.value if isinstance(leaf, _Fixed) else leaf,
            (args, kwargs),
            is_leaf=lambda leaf: isinstance(leaf, _Fixed),
        )
        before = {id(leaf): leaf for leaf in jax.tree.leaves((args, kwargs))}
        result = function(*args, **kwargs)
        # What changes in place, as NNX's modules do, must be returned, or the compiler drops the work behind it.
        known = before | {id(leaf): leaf for leaf in jax.tree.leaves(result)}
        changed = [leaf for leaf in jax.tree.leaves((args, kwargs)) if id(leaf) not in known]
        return result, [leaf for leaf in changed if isinstance(leaf, jax.Array)]

    def fix(leaf: Any) -> Any:
        return leaf if hasattr(leaf, "dtype") else _Fixed(leaf)

    return whole, jax.tree.map(fix, args), jax.tree.map(fix, kwargs)


def lower(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Lowers a call, and jits the function first if it is not jitted."""
    function, args, kwargs = unbind(function, args, kwargs)
    if not callable(function):
        raise TpunbError(f"What is called is a {type(function).__name__}. Call a function, as in step(state, batch).")
    if not hasattr(function, "lower"):
        function, args, kwargs = as_traceable(function, args, kwargs)
        function = jax.jit(function)
    with apart():
        lowered = function.lower(*args, **kwargs)
    return getattr(lowered, "lowered", lowered)  # Flax wraps it


def compile_lowered(lowered: Any, options: dict[str, Any] | None = None) -> Any:
    with apart():
        return lowered.compile(options)


def mesh_of(shardings: Any, devices: list[Any]) -> MeshInfo:
    """Returns the first mesh of `shardings` that has exactly `devices`, in order, or else a mesh with one axis."""
    for sharding in jax.tree.leaves(shardings):
        mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
        if isinstance(mesh, Mesh) and list(mesh.devices.flat) == devices:
            return arrays.mesh_info(mesh)
    return MeshInfo(("devices",), (len(devices),), tuple(device.id for device in devices))


def describe(compiled: Any, original: str = "") -> Compiled:
    shardings = compiled.input_shardings, compiled.output_shardings
    return Compiled(compiled.as_text(), mesh_of(shardings, private.devices_of(compiled)), original)


def original_of(lowered: Any) -> str:
    """The `Compiled.original` of a `Lowered`, or of the computation inside one."""
    if not re.search(r"sdy\.(?:sharding_constraint|reshard)", lowered.as_text()):
        return ""
    return lowered.as_text("hlo", debug_info=True)
