"""Takes a value apart into a pickle and its arrays.

Three kinds of object are not simply made anew by `assembly.py`, since other code may depend on their identity:

- A class that a cell has defined is looked up by its name.
- A function is replaced by a live one that is like it (`likeness.py`).
- An object that changes in place, such as a `jax.Ref`, gives its contents to the live object that stands for it.

Each is also pickled whole, for when no such object exists.
"""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tpunb.backends.capabilities import Copying, Mutability
from tpunb.model.errors import TpunbError
from tpunb.protection import likeness
from tpunb.protection.sharing.holds import Holds
from tpunb.protection.sharing.links import Link, find_links
from tpunb.protection.surroundings import Surroundings
from tpunb.transport.serialization import ValuePickler, blame, has_own_globals, reduce_function

_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict, set, frozenset})
_classes: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()  # pickled, or empty if that fails


class Mutable(NamedTuple):
    """An object that changes in place."""

    outline: Hashable  # what it is
    token: str | None  # which one it is, unless it is only a part of another


@dataclass
class Snapshot:
    """A value, taken apart. It shares memory with the value."""

    body: bytes = b""
    buffers: list[memoryview] = field(default_factory=list)  # of NumPy's arrays
    arrays: list[Any] = field(default_factory=list)  # on the devices
    mutables: list[Any] = field(default_factory=list)
    outline: list[Mutable] = field(default_factory=list)  # for each of `mutables`
    host_arrays: list[np.ndarray] = field(default_factory=list)
    essence: bytes = b""  # see `essence_of`
    sources: dict[str, list[str]] = field(default_factory=dict)
    links: tuple[Link, ...] = ()  # what it shares with other variables, which is no part of its essence


class _Whole:
    """Stands for an object inside its own persistent id, where it is pickled in the ordinary way."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _new(cls: type, *args: Any) -> Any:
    return cls.__new__(cls, *args)


class _Dumper(ValuePickler):
    def __init__(self, file: io.BytesIO, snapshot: Snapshot, around: Surroundings) -> None:
        super().__init__(file, snapshot.buffers, around.backend.reduce)
        self._snapshot, self._around, self._backend = snapshot, around, around.backend
        self._ids: dict[int, tuple | None] = {}
        self._met: list[Any] = []  # or another object might get one's address
        self._has_holder = False

    def persistent_id(self, value: Any) -> tuple | None:
        if type(value) in _PLAIN_TYPES or type(value) is _Whole:
            return None
        if id(value) in self._ids:
            return self._ids[id(value)]
        if isinstance(value, functools.partial):
            vars(value)  # a first look makes its dict, which would otherwise change the pickle later
        found = self._first_id(value)
        self._ids[id(value)] = ("met", *found[1:]) if found and found[0] == "mutable" else found
        self._met.append(value)
        return found

    def _first_id(self, value: Any) -> tuple | None:
        snapshot, around = self._snapshot, self._around
        if (description := self._backend.describe_array(value)) is not None:
            snapshot.arrays.append(value)
            return "array", len(snapshot.arrays) - 1, description
        if type(value) is np.ndarray:
            snapshot.host_arrays.append(value)
        if (device := self._backend.device_id(value)) is not None:
            return "device", around.device_places.get(device, device) if isinstance(device, int) else device
        if isinstance(value, type):
            is_cells = value.__module__ == "__main__"
            return ("class", value.__qualname__, _pickled_class(value, self._backend)) if is_cells else None
        if likeness.has_identity(value):
            return "callable", likeness.likeness(value, self._backend), around.identities.token(value), _Whole(value)
        mutability, outline = self._backend.mutability(value)
        self._has_holder |= mutability is Mutability.HOLDER
        if mutability is not Mutability.NONE and (mutability is not Mutability.PART or self._has_holder):
            snapshot.mutables.append(value)
            token = None if mutability is Mutability.PART else around.identities.token(value)
            snapshot.outline.append(Mutable((type(value).__qualname__, outline), token))
            return "mutable", len(snapshot.mutables) - 1, token, _Whole(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not _Whole:
            return super().reducer_override(value)
        value = value.value
        if isinstance(value, types.FunctionType):
            self.note_source(value)
            return super().reducer_override(value) if has_own_globals(value) else reduce_function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType, (value.__func__, value.__self__)
        make, arguments, *rest = self._backend.reduce(value) or value.__reduce_ex__(5)
        if rest and type(rest[0]) is dict:  # in one order, so that the parts of two objects can be paired
            rest[0] = dict(sorted(rest[0].items()))
        return (_new if make is copyreg.__newobj__ else make), arguments, *rest  # type: ignore[attr-defined]


class _EssenceDumper(_Dumper):
    """Leaves out which objects a value is made of, and which of its equal parts are shared."""

    def persistent_id(self, value: Any) -> tuple | None:
        match found := super().persistent_id(value):
            case "array", number, description:
                return number, repr(description)
            case "callable", alike, token, _:
                return (alike or token,)
            case "mutable", number, _, whole:
                return number, whole
            case "met", number, *_:
                return (number,)
        return found


class _LimitedFile(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() > self._limit:
            raise ValueError("too long")
        return super().write(data)


def essence_of(value: Any, snapshot: Snapshot, around: Surroundings) -> bytes:
    """Stands for the snapshot's body when two values are compared.

    A mere use of a value can change its pickle, as a call through `nnx.jit` does. That must not count as a new version.
    """
    file = _LimitedFile(10 * len(snapshot.body) + (1 << 20))
    dumper = _EssenceDumper(file, Snapshot(), around)
    dumper.fast = True  # which writes a shared part out each time
    try:
        dumper.dump(value)
    except (ValueError, RecursionError, pickle.PicklingError):  # it leads back to itself, or shares very much
        return snapshot.body
    return file.getvalue()


def _pickled_class(cls: type, backend: Copying) -> bytes:
    def reduce(part: Any) -> Any:
        has_module = type(part) is types.FunctionType and part.__globals__.get("__name__") in sys.modules
        return reduce_function(part) if has_module and not likeness.is_importable(part) else None

    if cls not in _classes:
        try:
            _classes[cls] = pickle.dumps(backend.carry(cls, cls.__qualname__, reduce))
        except TpunbError:  # it is enough that a setup cell defines it again
            _classes[cls] = b""
    return _classes[cls]


def dump(value: Any, around: Surroundings) -> Snapshot:
    snapshot, file = Snapshot(), io.BytesIO()
    dumper = _Dumper(file, snapshot, around)
    dumper.dump(value)
    snapshot.body, snapshot.sources = file.getvalue(), dumper.sources
    return snapshot


def take_apart(value: Any, name: str, around: Surroundings) -> Snapshot:
    """Reads no device. The message of its error is a clause that says what is wrong with the value."""
    try:
        return dump(value, around)
    except TpunbError:
        raise
    except Exception as error:
        path, culprit = blame(value, lambda part: dump(part, around))
        raise TpunbError(f"`{name}{path}` is a {type(culprit).__name__}, which can't be pickled ({error})") from None


def take_apart_together(
    values: Mapping[str, Any], around: Surroundings, holds: Holds | None = None
) -> dict[str, Snapshot | TpunbError]:
    """Gives each value's snapshot with its links, or the error that `take_apart` would raise for it."""
    found: dict[str, Snapshot | TpunbError] = {}
    for name, value in values.items():
        try:
            found[name] = take_apart(value, name, around)
        except TpunbError as error:
            found[name] = error.with_traceback(None)
    snapshots = {name: one for name, one in found.items() if isinstance(one, Snapshot)}
    array_types = {kind for one in snapshots.values() for kind in map(type, one.arrays)}
    for name, links in find_links({name: values[name] for name in snapshots}, array_types, holds).items():
        snapshots[name].links = links
    return found
