"""Finds the cells' variables that code can read, also through the functions and the classes that it reaches."""

from __future__ import annotations

import ast
import dis
import functools
import gc
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpunb.process import frames

_LOADS = frozenset({"LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_NAME", "DELETE_GLOBAL"})
_STORES = frozenset({"STORE_NAME", "STORE_GLOBAL"})
# Code that uses one of these can read a variable that it only names in a string, or do without one.
_PROBES = frozenset({"globals", "locals", "vars", "dir", "eval", "exec", "get_ipython", "NameError"})
_SURE_TO_ASSIGN = ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef
_WIDEST = 1000  # the most parts of one object that are followed


def words_in(text: str) -> list[str]:
    return re.findall(r"[^\W\d]\w*", text)


class _Uses(NamedTuple):
    """What a piece of code does, with the functions that it defines."""

    loaded: tuple[str, ...]
    stored_first: frozenset[str]
    loaded_first: frozenset[str]  # by the code itself, and not by those functions
    words: frozenset[str]  # all its names, with those of attributes, and "for" if it loops


@functools.lru_cache(maxsize=4096)
def _uses(code: types.CodeType) -> _Uses:
    first: dict[str, bool] = {}
    loaded, words = [], set(code.co_names)
    for instruction in dis.get_instructions(code):
        if (is_load := instruction.opname in _LOADS) or instruction.opname in _STORES:
            first.setdefault(instruction.argval, is_load)
            loaded += [instruction.argval] * is_load
        elif instruction.opname == "FOR_ITER":
            words.add("for")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            loaded += _uses(constant).loaded
            words |= _uses(constant).words
        elif isinstance(constant, str) and not _PROBES.isdisjoint(code.co_names):
            loaded += words_in(constant)
    stored_first = frozenset(name for name, is_load in first.items() if not is_load)
    return _Uses(tuple(dict.fromkeys(loaded)), stored_first, frozenset(first.keys() - stored_first), frozenset(words))


@dataclass
class Reads:
    """The variables whose present values some code may read."""

    names: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)  # those that it is sure to assign before it reads them
    perhaps_assigned: set[str] = field(default_factory=set)  # first, as far as the order of its lines shows
    shared: set[str] = field(default_factory=set)  # those that it only reaches as parts of others, and may change so
    words: set[str] = field(default_factory=set)
    words_by_function: dict[str, frozenset[str]] = field(default_factory=dict)
    functions: list[types.FunctionType] = field(default_factory=list)  # of cells, as are the classes
    classes: list[type] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)  # the user's own
    effort: int = 200_000  # the most objects that one search looks through

    def __getstate__(self) -> dict[str, Any]:
        """A retry needs only the names, and a cell's functions and classes can't be pickled by theirs."""
        return vars(self) | {"functions": [], "classes": []}

    def words_called_from(self, words: Iterable[str]) -> set[str]:
        """Adds the words of the functions that these name, directly or not. Those have been followed."""
        found, fresh = set[str](), {*words, "<lambda>", "__call__"}
        while fresh:
            found |= fresh
            fresh = {word for name in fresh for word in self.words_by_function.get(name, ())} - found
        return found

    def _note_words(self, function: types.FunctionType, words: frozenset[str]) -> None:
        self.words |= words
        self.words_by_function[function.__name__] = words.union(self.words_by_function.get(function.__name__, ()))

    def needs(self, name: str) -> bool:
        """If not, the code is likely to do without the variable, and otherwise raises a NameError."""
        return name not in self.shared and (name not in self.perhaps_assigned or not _PROBES.isdisjoint(self.words))

    def follow(self, names: Iterable[str], namespace: Mapping[str, Any], values: Iterable[Any] = ()) -> Reads:
        """Adds the names, and what the functions read that they and `values` lead to."""
        waiting, seen = deque(values), {id(namespace)}

        def add(found: Iterable[str]) -> None:
            fresh = [name for name in found if name not in self.names and name not in self.assigned]
            self.names.update(fresh)
            waiting.extendleft(namespace[name] for name in fresh if name in namespace)

        add(names := list(names))
        self.shared.difference_update(names)
        sharers = _changeable_by_id(namespace) if waiting else {}
        while waiting and len(seen) < self.effort:
            if id(value := waiting.popleft()) in seen:
                continue
            seen.add(id(value))
            if type(value) is types.FunctionType and value.__globals__.get("__name__") == "__main__":
                uses, brought = _uses(value.__code__), {} if value.__globals__ is namespace else value.__globals__
                self._note_words(value, uses.words)
                self.functions.append(value)
                add(own := [name for name in uses.loaded if name not in brought])
                self.shared.difference_update(own)
                waiting.extend(brought[name] for name in uses.loaded if name in brought)
            elif type(value) is types.FunctionType and frames.is_user_file(value.__code__.co_filename):
                self._note_words(value, _uses(value.__code__).words - _PROBES)
                waiting.append(sys.modules.get(value.__module__))
            elif issubclass(type(value), type) and value.__module__ == "__main__":
                self.classes.append(value)
            elif issubclass(type(value), type):
                self.modules.update([value.__module__] * is_users_module(sys.modules.get(str(value.__module__))))
            elif is_users_module(value):
                self.modules.add(str(vars(value).get("__name__")))
            parts = list(_parts_of(value))
            shared = [name for one in sharers.keys() & map(id, parts) for name in sharers[one]]
            self.shared.update(name for name in shared if name not in self.names)
            add(shared)
            waiting.extend(filter(gc.is_tracked, parts))
        return self


def _changeable_by_id(namespace: Mapping[str, Any]) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for name, value in list(namespace.items()):
        kind: type = type(value)
        if name[0] != "_" and _may_change(kind):
            found.setdefault(id(value), []).append(name)
    return found


@functools.lru_cache(maxsize=1024)
def _may_change(kind: type) -> bool:
    is_fixed_array = hasattr(kind, "block_until_ready")
    is_code = issubclass(kind, type | types.ModuleType | types.FunctionType | types.NoneType)
    is_open = kind.__hash__ in (None, object.__hash__) or hasattr(kind, "__setitem__")
    return is_open and not (is_code or is_fixed_array)


def is_users_module(value: Any) -> bool:
    file = vars(value).get("__file__") if issubclass(type(value), types.ModuleType) else None
    return isinstance(file, str) and frames.is_user_file(file)


def _parts_of(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        yield from (value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__)
    elif issubclass(kind, type):
        if value.__module__ == "__main__" or is_users_module(sys.modules.get(str(value.__module__))):
            yield from (*vars(value).values(), *value.__bases__)
    elif issubclass(kind, types.ModuleType):
        yield from list(vars(value).values()) if is_users_module(value) else ()
    elif not str(kind.__module__).startswith(("tpunb.", "IPython")):
        yield kind
        yield from value[:_WIDEST] if kind in (list, tuple) else gc.get_referents(value)[:_WIDEST]


def reads_of_cell(python: str, namespace: Mapping[str, Any], into: Reads | None = None) -> Reads:
    reads, met = into or Reads(), set[str]()
    try:
        statements = ast.parse(python).body
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        codes = [compile(ast.Module([one], []), "<cell>", "exec", flags, dont_inherit=True) for one in statements]
    except SyntaxError:  # which running it will report
        return reads
    for statement, uses in zip(statements, map(_uses, codes)):
        reads.words |= uses.words
        reads.follow(uses.loaded, namespace)
        reads.perhaps_assigned |= uses.stored_first - met
        met |= uses.loaded_first
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef):  # whose bodies run later
            met |= reads.names
        if isinstance(statement, _SURE_TO_ASSIGN):
            reads.assigned |= uses.stored_first - reads.names
    return reads
