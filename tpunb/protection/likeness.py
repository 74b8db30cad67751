"""Recognises a function that has been made anew from the same code and the same values.

JAX compares the functions in a pytree's structure by identity, as it does a `TrainState`'s optimizer. So a restored
value must hold the very functions that the replayed setup cells have made, and not copies of the old ones.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import gc
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from tpunb.backends.capabilities import Copying
from tpunb.transport.serialization import has_own_globals, names_in

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.dtype, np.generic, enum.Enum, range, type(...))
_MOST_PARTS = 5000
_MOST_SEARCHED = 100_000


class _TooComplex(Exception):
    pass


def is_importable(function: Any) -> bool:
    found = sys.modules.get(getattr(function, "__module__", None) or "__main__")
    if found is None or found.__name__ == "__main__":
        return False
    for name in getattr(function, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is function


def has_identity(value: Any) -> bool:
    """Whether it is a callable that equals only itself, and that unpickling would make anew."""
    if type(value) in (types.MethodType, functools.partial):
        return True
    if type(value).__name__ == "MultiSteps":  # optax's, which stands where its pairs of functions do
        return True
    if type(value).__name__ == "JitWrapped":  # nnx.jit's, whose inner function works only with this very object
        return True
    return (type(value) is types.FunctionType or type(value).__name__ == "PjitFunction") and not is_importable(value)


def likeness(function: Any, backend: Copying) -> str | None:
    """Something that is equal only for callables that do the same. It is None if that can't be told."""
    parts: list[object] = []

    def describe(value: Any, around: dict[int, int]) -> None:
        if len(parts) > _MOST_PARTS:
            raise _TooComplex
        if isinstance(value, _PLAIN):
            parts.append(value)
        elif isinstance(value, types.ModuleType):
            parts.append(value.__name__)
        elif _is_known_by_name(value):
            parts.append((value.__module__, value.__qualname__))
        elif id(value) in around:
            parts.append(("again", around[id(value)]))
        else:
            inside = around | {id(value): len(around)}
            for inner in (type(value), *(backend.features_of(value) or _features(value))):
                describe(inner, inside)
            parts.append(("end",))

    try:
        describe(function, {})
    except (_TooComplex, ValueError, RecursionError):  # the second is from a closure's empty cell
        return None
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def _is_known_by_name(value: Any) -> bool:
    if isinstance(value, type):  # each call of a function that defines one makes another
        return "<locals>" not in value.__qualname__
    return callable(value) and is_importable(value)


def _public(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.startswith("_")}


def _function_features(function: types.FunctionType) -> Iterable[Any]:
    cells, scope = [cell.cell_contents for cell in function.__closure__ or ()], function.__globals__
    home = str(scope.get("__name__"))
    if home.startswith("optax."):  # whose schedules turn their integers into floats when they are called
        cells = [float(one) if type(one) is int and abs(one) < 2**53 else one for one in cells]
    # A function that a module or a script has is told by that. Any other has its globals for itself.
    own = {name: scope[name] for name in names_in(function.__code__) if name in scope and has_own_globals(function)}
    arguments = function.__defaults__, function.__kwdefaults__
    place = function.__qualname__, home, scope.get("__file__") if home == "__main__" else None
    return *place, function.__code__, *arguments, cells, own, _public(vars(function))


def _features(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        return _function_features(value)
    if isinstance(value, types.CodeType):
        signature = value.co_varnames, value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
        return (
            value.co_code,
            value.co_consts,
            repr((value.co_names, signature, value.co_flags)),
            value.co_exceptiontable,
        )
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords, _public(vars(value))
    if isinstance(value, type):
        own = {name: inspect.unwrap(one) for name, one in vars(value).items() if isinstance(one, types.FunctionType)}
        own = {name: one for name, one in own.items() if one.__globals__.get("__name__") == value.__module__}
        plain = {name: one for name, one in vars(value).items() if isinstance(one, _PLAIN)}
        return value.__qualname__, value.__bases__, own, plain
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if dataclasses.is_dataclass(value):  # as a Flax module is
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return [fields | _public(getattr(value, "__dict__", {}))]
    is_plain = type(value).__reduce__ is object.__reduce__ and type(value).__new__ is object.__new__
    if isinstance(value, types.SimpleNamespace) or (is_plain and hasattr(value, "__dict__")):  # as a config is
        return [vars(value)]
    raise _TooComplex  # it may hold arrays, or something else that can't be compared


def callables_in(roots: Iterable[Any]) -> Iterator[Any]:
    """The callables with an identity that `roots` lead to, with the nearest first."""
    waiting, seen = deque(roots), set[int]()
    while waiting and len(seen) < _MOST_SEARCHED:
        value = waiting.popleft()
        if id(value) in seen or not gc.is_tracked(value) or issubclass(type(value), type | types.ModuleType):
            continue
        seen.add(id(value))
        if has_identity(value):
            yield value
        if type(value) is types.FunctionType:  # whose globals would lead to everything
            waiting.extend(value.__closure__ or ())
        elif not str(type(value).__module__).startswith(("tpunb", "IPython")):
            waiting.extend(gc.get_referents(value)[:1000])
