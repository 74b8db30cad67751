"""Recognises a function that has been made anew from the same code and the same values.

JAX compares the functions in a pytree's structure by identity, as it does a `TrainState`'s optimizer. So a restored
value must hold the very functions that the replayed setup cells have made, and not copies of the old ones.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import gc
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.dtype, np.generic, enum.Enum, range, type(...))
_MOST_PARTS = 2000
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
    return (type(value) is types.FunctionType or type(value).__name__ == "PjitFunction") and not is_importable(value)


def likeness(function: Any) -> str | None:
    """Something that is equal for callables that do the same. It is None if that can't be told."""
    parts: list[object] = []
    try:
        _describe(function, parts, {})
    except (_TooComplex, ValueError, RecursionError):  # the second is from a closure's empty cell
        return None
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def _describe(value: Any, parts: list[object], around: dict[int, int]) -> None:
    if len(parts) > _MOST_PARTS:
        raise _TooComplex
    if type(value) is float and value.is_integer():  # optax's schedules turn their integers into floats when called
        parts.append(int(value))
    elif isinstance(value, _PLAIN):
        parts.append(value)
    elif isinstance(value, types.ModuleType):
        parts.append(value.__name__)
    elif isinstance(value, type) or (callable(value) and is_importable(value)):
        parts.append((value.__module__, value.__qualname__))
    elif id(value) in around:
        parts.append(("again", around[id(value)]))
    else:
        parts.append(type(value).__qualname__)
        for inner in _contents(value):
            _describe(inner, parts, around | {id(value): len(around)})
        parts.append("end")


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__qualname__, value.__code__, value.__defaults__, value.__kwdefaults__, cells
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if dataclasses.is_dataclass(value):  # as a Flax module is
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if type(value).__name__ == "PjitFunction":
        return [value.__wrapped__]
    if type(value).__name__ in ("Mesh", "NamedSharding", "PartitionSpec", "P"):
        return [repr(value)]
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
