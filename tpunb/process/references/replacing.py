"""Puts objects in the place of others, in containers, attributes and frames."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tpunb.process import frame_locals
from tpunb.process.references.assigning import assign
from tpunb.process.references.graph import Graph

_Slot = tuple[Any, Callable[[Any], Any]]  # a value, and a function that puts another in its place


def replace(graph: Graph, replacements: Mapping[int, Any]) -> None:
    """Replaces objects, given by their ids, throughout the graph. A holder that can't be changed keeps the old one."""
    holders = collections.defaultdict(list)
    for number, parts in enumerate(graph.parts):
        for part in parts:
            holders[part].append(number)
    waiting = [number for number, one in enumerate(graph.objects) if id(one) in replacements]
    affected: set[int] = set()
    while waiting:
        reached = set(holders[waiting.pop()]) - affected
        affected |= reached
        waiting += [number for number in reached if issubclass(type(graph.objects[number]), tuple)]
    tuples = {id(graph.objects[number]) for number in affected if issubclass(type(graph.objects[number]), tuple)}
    made = dict(replacements)
    for number in affected:
        for value, put in list(_slots(graph.objects[number])):
            if (new := _renewed(value, made, tuples)) is not value:
                with contextlib.suppress(AttributeError, TypeError):  # it is read-only
                    put(new)


def _renewed(value: Any, made: dict[int, Any], tuples: set[int]) -> Any:
    if id(value) in tuples and id(value) not in made:
        items = [_renewed(item, made, tuples) for item in tuple.__iter__(value)]
        with contextlib.suppress(TypeError):  # its type is written in C
            made[id(value)] = new = tuple.__new__(type(value), items)
            getattr(new, "__dict__", {}).update(getattr(value, "__dict__", {}))
    return made.get(id(value), value)


def _slots(holder: Any) -> Iterator[_Slot]:
    """The places in which an object holds others. It runs none of the object's own code."""
    kind = type(holder)
    if kind is types.GeneratorType and holder.gi_frame and not holder.gi_running:
        yield from _slots(holder.gi_frame)
    elif kind is types.FrameType:
        for name, value in frame_locals.read(holder).items():
            yield value, functools.partial(assign, holder, name)
    elif kind is types.CellType:
        yield holder.cell_contents, functools.partial(setattr, holder, "cell_contents")
    elif issubclass(kind, dict):
        for key, value in list(dict.items(holder)):
            yield value, functools.partial(dict.__setitem__, holder, key)
    for sequence in (list, collections.deque):
        if issubclass(kind, sequence):
            for index, value in enumerate(list(sequence.__iter__(holder))):
                yield value, functools.partial(sequence.__setitem__, holder, index)
    if kind.__dictoffset__:
        yield from _slots(object.__getattribute__(holder, "__dict__"))
    for base in kind.__mro__:
        for member in vars(base).values() if "__slots__" in vars(base) else ():
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # it is not set
                    yield member.__get__(holder), functools.partial(member.__set__, holder)
