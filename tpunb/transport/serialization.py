"""Turns values into parcels and back, with their large buffers kept apart so that nothing copies them.

`pack` and `unpack` are for users' values, which may hold functions and classes from cells. `wrap` and `unwrap` are for
tpunb's own records, which may hold such parcels.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import linecache
import pickle
import sys
import types
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import cloudpickle

from tpunb.model.errors import TpunbError
from tpunb.process import hooks
from tpunb.process.patches import Patches

_ANONYMOUS = "<dynamic-code>"
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")
_outer_buffers: ContextVar[list[Any]] = ContextVar("outer_buffers")
_own_classes: weakref.WeakSet[type] = weakref.WeakSet()  # classes that were defined here and sent away
_received_classes: weakref.WeakSet[type] = weakref.WeakSet()
_cells: dict[str, Any] | None = None


@dataclass
class Parcel:
    """A pickled value. A process can pass it on without being able to unpickle it."""

    body: Any  # the pickle, as bytes or another buffer
    buffers: list[Any]
    sources: dict[str, list[str]]  # the lines of the cells that define its functions, for tracebacks

    @property
    def nbytes(self) -> int:
        return len(self.body) + sum(memoryview(buffer).nbytes for buffer in self.buffers)

    def copy(self) -> Parcel:
        """A parcel that no longer shares memory with its value, and so can be put into a message."""
        return Parcel(bytes(self.body), [bytearray(buffer) for buffer in self.buffers], self.sources)


class _MainGlobals(dict[str, Any]):
    """A shipped function's globals: those it brought along, then the receiver's own variables."""

    def __missing__(self, name: str) -> Any:
        return (vars(sys.modules["__main__"]) if _cells is None else _cells)[name]


def receive_among(namespace: dict[str, Any]) -> None:
    """Names the variables of this process's cells. Those of `__main__` won't do, as a script takes its place."""
    global _cells
    _cells = namespace


def _named(code: types.CodeType, filename: str) -> types.CodeType:
    """Gives code its file back. cloudpickle drops the file's name, which tracebacks and the guard need."""
    return code.replace(co_filename=filename)


def _fill_class(fill: Callable[[type, Any], Any], cls: type, state: Any) -> None:
    """Fills a class that has arrived, unless it was defined here: copies of its methods would have other globals."""
    if cls not in _own_classes:
        _received_classes.add(cls)
        fill(cls, state)


def share_classes(namespace: Mapping[str, Any], request_id: str, seen: Counter[str]) -> None:
    """Gives the classes that a request has defined the ids that their twins get on the other hosts.

    cloudpickle's own ids are random, so an instance from another host would arrive as one of a copy of its class.
    """
    if not hooks.CLASS_IDS.install_once(_try_class_ids):
        return
    for cls in [value for value in list(namespace.values()) if issubclass(type(value), type)]:
        is_a_cells = getattr(cls, "__module__", None) == "__main__" and isinstance(cls, Hashable)
        if is_a_cells and cls not in _own_classes and cls not in _received_classes:
            name = cls.__qualname__
            seen[name] += 1
            _own_classes.add(cls)
            cloudpickle.cloudpickle._lookup_class_or_track(f"{request_id}/{name}/{seen[name]}", cls)
            share_classes(vars(cls), request_id, seen)


def _try_class_ids(_: Patches) -> None:
    trial = type("Trial", (), {})
    cloudpickle.cloudpickle._lookup_class_or_track("tpunb's trial", trial)
    if b"tpunb's trial" not in cloudpickle.dumps(trial):
        raise LookupError("a class is not pickled under the id that it was given")


class ValuePickler(cloudpickle.Pickler):
    """Pickles a user's value. It adds large buffers to `buffers`, and the lines of cells to its `sources`."""

    def __init__(self, file: io.BytesIO, buffers: list[Any], reduce: Callable[[Any], Any] | None) -> None:
        super().__init__(file, protocol=5, buffer_callback=lambda buffer: buffers.append(buffer.raw()))
        self.sources: dict[str, list[str]] = {}
        self._reduce = reduce

    def note_source(self, function: types.FunctionType) -> None:
        filename = function.__code__.co_filename
        entry: Any = linecache.cache.get(filename, ())
        is_old_cell = filename in getattr(linecache, "_ipython_cache", ())  # IPython 7's
        if len(entry) == 4 and (entry[1] is None or is_old_cell):
            self.sources[filename] = entry[2]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            if value.__globals__.get("__name__") == "__main__":
                self.globals_ref.setdefault(id(value.__globals__), _MainGlobals())
            self.note_source(value)
        elif isinstance(value, types.CodeType) and value.co_filename != _ANONYMOUS:
            return _named, (value.replace(co_filename=_ANONYMOUS), value.co_filename)
        if self._reduce and (reduced := self._reduce(value)) is not None:
            return reduced
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            if value not in _received_classes:
                _own_classes.add(value)
            return *reduced[:5], functools.partial(_fill_class, reduced[5])
        return reduced


def has_own_globals(function: types.FunctionType) -> bool:
    """Whether it has come from another process, and has brought along the globals that it reads."""
    scope = function.__globals__
    return isinstance(scope, _MainGlobals) or ("__spec__" not in scope and scope.get("__name__") != "__main__")


def reduce_function(function: types.FunctionType) -> tuple:
    """Pickles a function without its globals, for which it gets those of its module where it is unpickled.

    Only the modules that it uses go with it, in case nobody has imported them there.
    """
    contents = {}
    for position, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the cell is empty
            contents[position] = cell.cell_contents
    used = ((name, function.__globals__.get(name)) for name in names_in(function.__code__))
    modules = {name: module for name, module in used if isinstance(module, types.ModuleType)}
    state = {name: getattr(function, name) for name in _FUNCTION_FIELDS}, contents, modules
    home = function.__globals__.get("__name__", "__main__")
    return _empty_function, (home, function.__code__), state, None, None, _fill_function


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _empty_function(module: str, code: types.CodeType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(function: Any, state: tuple[dict[str, Any], dict[int, Any], dict[str, Any]]) -> None:
    fields, contents, modules = state
    for name, value in fields.items():
        setattr(function, name, value)
    for position, value in contents.items():
        function.__closure__[position].cell_contents = value
    for name, module in modules.items():
        function.__globals__.setdefault(name, module)


def remember_source(filename: str, lines: list[str]) -> None:
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def pack(value: Any, name: str, reduce: Callable[[Any], Any] | None = None) -> Parcel:
    """Pickles `value`, which errors call `name`. `reduce` may give any object's `__reduce__` value."""
    try:
        return _pack(value, reduce)
    except TpunbError:
        raise
    except Exception as error:
        path, culprit = blame(value, lambda part: _pack(part, reduce))
        raise TpunbError(
            f"Can't send {name}{path}, a {type(culprit).__name__}: {error}. "
            "Leave it out, or create it where it is needed."
        ) from None


def _pack(value: Any, reduce: Callable[[Any], Any] | None) -> Parcel:
    file = io.BytesIO()
    buffers: list[Any] = []
    pickler = ValuePickler(file, buffers, reduce)
    pickler.dump(value)
    return Parcel(file.getvalue(), buffers, pickler.sources)


def blame(value: Any, dump: Callable[[Any], object]) -> tuple[str, Any]:
    """The innermost part of `value` for which `dump` raises, and the path to it."""
    path, seen = "", {id(value)}
    while len(seen) < 20:
        for step, child in children(value):
            try:
                if id(child) not in seen:
                    dump(child)
            except Exception:
                path, value = path + step, child
                seen.add(id(child))
                break
        else:
            break
    return path, value


def children(value: Any) -> Iterator[tuple[str, Any]]:
    """The values directly inside `value`, each with the code that selects it."""
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", child) for key, child in list(value.items()))
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", child) for index, child in enumerate(value))
    elif not isinstance(value, type | types.ModuleType) and hasattr(type(value), "__dict__"):
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict):
            yield from ((f".{key}", child) for key, child in list(attributes.items()))


def unpack(parcel: Parcel, name: str) -> Any:
    """Rebuilds the value that `pack` made `parcel` of. Errors call the value `name`."""
    for filename, lines in parcel.sources.items():
        if filename not in linecache.cache:
            remember_source(filename, lines)
    try:
        return pickle.loads(parcel.body, buffers=parcel.buffers)
    except ModuleNotFoundError as error:
        raise TpunbError(
            f"Can't receive {name}: it needs the module {error.name!r}, which the receiving side lacks. "
            "Install it there, or send plain data."
        ) from None
    except TpunbError:
        raise
    except Exception as error:
        raise TpunbError(
            f"Can't receive {name}: rebuilding it raised {type(error).__name__}: {error}. "
            "Send plain data, such as the arrays that it holds."
        ) from error


def _inner_parcel(start: int, stop: int, sources: dict[str, list[str]]) -> Parcel:
    body, *buffers = _outer_buffers.get()[start:stop]
    return Parcel(body, buffers, sources)


def wrap(record: object) -> Parcel:
    """Pickles one of tpunb's own records. The parcels inside it become the new parcel's buffers, uncopied."""
    file = io.BytesIO()
    buffers: list[Any] = []

    def set_aside(inner: Parcel) -> tuple[Any, ...]:
        start = len(buffers)
        buffers.extend([inner.body, *inner.buffers])
        return _inner_parcel, (start, len(buffers), inner.sources)

    pickler = pickle.Pickler(file, protocol=5)
    pickler.dispatch_table = {Parcel: set_aside}
    pickler.dump(record)
    return Parcel(file.getvalue(), buffers, {})


def unwrap(parcel: Parcel) -> Any:
    """Rebuilds the record that `wrap` made `parcel` of. The parcels inside it stay packed."""
    token = _outer_buffers.set(parcel.buffers)
    try:
        return pickle.loads(parcel.body)
    finally:
        _outer_buffers.reset(token)
