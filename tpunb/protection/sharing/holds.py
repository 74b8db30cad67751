"""Knows a shared part again at the next look, so that a change in place can be told from a new object."""

from __future__ import annotations

import gc
import itertools
import os
import sys
import weakref
from collections.abc import Collection
from typing import Any

_PREFIX = os.urandom(4).hex()
_numbers = itertools.count()


class Holds:
    """The parts that are shared now, by their tokens.

    A dict or a list has no weak references, and its address is soon another's. So it is held, until a collection of
    garbage finds that nothing else has it. There is such a collection whenever a device runs short of room.
    """

    def __init__(self) -> None:
        self._weak: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._strong: dict[str, Any] = {}
        self._tokens: dict[int, str] = {}  # by id
        self.sharers: dict[str, set[str]] = {}  # the variables that have each part

    def find(self, token: str) -> Any:
        return self._strong.get(token, self._weak.get(token))

    def token(self, part: Any) -> str:
        if self.find(self._tokens.get(id(part), "")) is not part:
            self.assign(f"{_PREFIX}-{next(_numbers)}", part)
        return self._tokens[id(part)]

    def assign(self, token: str, part: Any) -> None:
        self._tokens[id(part)] = token
        try:
            self._weak[token] = part
        except TypeError:
            self._strong[token] = part
            if self._let_go not in gc.callbacks:
                gc.callbacks.append(self._let_go)

    def keep_only(self, sharers: dict[str, set[str]]) -> None:
        self.sharers = sharers
        self._tokens = {address: token for address, token in self._tokens.items() if token in sharers}
        self._strong = {token: part for token, part in list(self._strong.items()) if token in sharers}
        if not self._strong and self._let_go in gc.callbacks:
            gc.callbacks.remove(self._let_go)

    def give_up(self, names: Collection[str]) -> None:
        """Lets go of what only these variables have, as they are about to be replaced."""
        self.keep_only({token: sharers for token, sharers in self.sharers.items() if sharers.difference(names)})

    def _let_go(self, phase: str, _: object) -> None:
        while phase == "start" and (held := self._strong):
            own, *counts = map(sys.getrefcount, itertools.chain([[]], held.values()))  # the first has just one holder
            if own not in counts:
                break
            for token in itertools.compress(list(held), (count == own for count in counts)):
                held.pop(token, None)
