"""What some objects lead to, and which of that only they hold."""

from __future__ import annotations

import gc
import sys
import types
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

_MOST_OBJECTS = 500_000
_MOST_PARTS = 50_000  # a longer container is data, and would use up the search
_SHARED = (type, types.ModuleType, types.CodeType)


class Graph:
    """The ways from `owners` to objects of one type. They pass through no module, and no object of a barred package."""

    def __init__(self, owners: Sequence[Any], kind: type, barred: Collection[str] = ()) -> None:
        self._kind, self._barred = kind, barred
        self.objects = list({id(owner): owner for owner in owners}.values())
        self.parts: list[list[int]] = []  # for each object, the positions of those that it refers to
        self._owners = len(self.objects)
        positions = {id(owner): number for number, owner in enumerate(self.objects)}
        for holder in self.objects:  # which grows
            referents = [] if type(holder) is kind else gc.get_referents(holder)
            self.parts.append([])
            for part in referents if len(referents) <= _MOST_PARTS else ():
                if id(part) not in positions and len(self.objects) < _MOST_OBJECTS and self._is_on_the_way(part):
                    positions[id(part)] = len(self.objects)
                    self.objects.append(part)
                if id(part) in positions:
                    self.parts[-1].append(positions[id(part)])

    def _is_on_the_way(self, value: Any) -> bool:
        kind = type(value)
        if kind is self._kind:
            return True
        if not gc.is_tracked(value) or issubclass(kind, _SHARED) or (kind is dict and "__builtins__" in value):
            return False
        return not self._barred or str(kind.__module__).partition(".")[0] not in self._barred

    def found(self) -> list[Any]:
        return [one for one in self.objects if type(one) is self._kind]

    def held_only_by_owners(self) -> list[Any]:
        """Those of `found` to which every path leads through an owner.

        As in Python's collector of cycles, an object that has more references than the search has met is held from
        outside, and so is all that it leads to. So whatever the search leaves out can only shorten the answer.
        """
        met = Counter(part for numbers in self.parts for part in numbers)
        self.objects.append([])  # which shows the count of an object that only this graph holds
        *counts, own = map(sys.getrefcount, self.objects)  # in one step, during which no other thread runs
        self.objects.pop()
        waiting = [number for number in range(self._owners, len(counts)) if counts[number] - own != met[number]]
        shared = set(waiting)
        while waiting:
            reached = {part for part in self.parts[waiting.pop()] if part >= self._owners} - shared
            shared |= reached
            waiting += reached
        return [one for number, one in enumerate(self.objects) if type(one) is self._kind and number not in shared]
