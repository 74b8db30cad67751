"""The containers and objects that a value is made of, each with a path that leads to it in a copy too."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Hashable, Iterable, Set
from typing import Any

import numpy as np

from tpunb.process.references.graph import Graph

Path = tuple[Hashable, ...]

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial)
_SEQUENCES = (list, tuple, collections.deque)
_CONTAINERS = (collections.OrderedDict, dict, set, list, bytearray, collections.deque)


def is_ordinary(kind: type) -> bool:
    """Whether an object's attributes are all that there is to it, as its pickle shows."""
    methods = "__reduce__", "__reduce_ex__", "__getstate__"
    is_plain = all(getattr(kind, name) is getattr(object, name) for name in methods) and not issubclass(kind, _CODE)
    return kind is types.SimpleNamespace or (is_plain and bool(kind.__dictoffset__))


def _may_change(kind: type) -> bool:
    """A type that is hashed by its value promises not to."""
    return kind.__hash__ in (None, object.__hash__) and not issubclass(kind, _CODE)


class Parts(Graph):
    """It looks into containers and ordinary objects, and leaves out the objects whose types are in `opaque`."""

    def __init__(self, value: Any, opaque: Set[type] = frozenset()) -> None:
        self.objects, self.parts = [[value]], []  # in a list, so that the value can be replaced like any other part
        self.positions: dict[int, int] = {}  # by id
        self.changeable: set[int] = set()  # the ids of those that can change in place
        self._parents = [0]
        self._steps: dict[int, dict[Hashable, Any]] = {}
        self._is_ordinary: Callable[[Any], bool] = functools.cache(is_ordinary)
        may_change: Callable[[Any], bool] = functools.cache(_may_change)
        skipped = _SCALARS | opaque
        for number, holder in enumerate(self.objects):  # which grows
            self.parts.append(found := [])
            for part in [one for one in self._inside(holder) if type(one) not in skipped]:
                if (position := self.positions.setdefault(id(part), len(self.objects))) == len(self.objects):
                    self.objects.append(part)
                    self._parents.append(number)
                    if may_change(type(part)):
                        self.changeable.add(id(part))
                found.append(position)

    @property
    def value(self) -> Any:
        return self.objects[0][0]

    def _mapping(self, holder: Any) -> dict[Any, Any]:
        if issubclass(type(holder), dict):
            return holder
        return vars(holder) if self._is_ordinary(type(holder)) else {}

    def _inside(self, holder: Any) -> Iterable[Any]:
        return holder if issubclass(type(holder), _SEQUENCES) else dict.values(self._mapping(holder))

    def _by_step(self, holder: Any) -> dict[Hashable, Any]:
        if id(holder) not in self._steps:
            keys = range(len(holder)) if issubclass(type(holder), _SEQUENCES) else dict.keys(self._mapping(holder))
            steps = (key if type(key) in (str, int) else (number,) for number, key in enumerate(keys))
            self._steps[id(holder)] = dict(zip(steps, self._inside(holder)))
        return self._steps[id(holder)]

    def paths(self, wanted: Iterable[int]) -> dict[int, Path]:
        """A shortest path to each of the parts with these ids."""

        @functools.cache
        def steps_from(position: int) -> dict[int, Hashable]:
            return {id(part): step for step, part in self._by_step(self.objects[position]).items()}

        def path_to(position: int) -> Path:
            steps = []
            while position:
                steps.append(steps_from(self._parents[position])[id(self.objects[position])])
                position = self._parents[position]
            return tuple(reversed(steps))

        return {one: path_to(self.positions[one]) for one in wanted}

    def at(self, path: Path) -> Any:
        """It is None if there is no such part."""
        return functools.reduce(lambda holder, step: self._by_step(holder).get(step), path, self.objects[0])

    def ways_into(self, region: Set[int]) -> set[int]:
        """Those of these ids that a part from outside them holds."""
        outside = (found for holder, found in zip(self.objects, self.parts) if id(holder) not in region)
        return {id(self.objects[position]) for found in outside for position in found} & region


def can_refill(target: Any, source: Any) -> bool:
    if isinstance(target, np.ndarray):
        return target.flags.writeable and (target.shape, target.dtype) == (source.shape, source.dtype)
    return isinstance(target, _CONTAINERS) or is_ordinary(type(target))


def refill(target: Any, source: Any) -> None:
    """Gives `target` the contents of `source`, which has the same type."""
    if isinstance(target, np.ndarray):
        target[...] = source
    elif isinstance(target, _CONTAINERS):
        base: Any = next(kind for kind in _CONTAINERS if isinstance(target, kind))  # a subclass may refuse changes
        base.clear(target)
        (base.update if isinstance(target, dict | set) else base.extend)(target, source)
    members = (one for kind in type(target).__mro__ if "__slots__" in vars(kind) for one in vars(kind).values())
    for slot in (one for one in members if type(one) is types.MemberDescriptorType):
        with contextlib.suppress(AttributeError):  # it is not set
            slot.__delete__(target)
        with contextlib.suppress(AttributeError):  # the source's is not set
            slot.__set__(target, slot.__get__(source))
    if hasattr(target, "__dict__") and vars(target) is not target:
        vars(target).clear()
        vars(target).update(vars(source))
