"""What taking a value apart, and putting it together, need to know of their process."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tpunb.backends.capabilities import Copying


class Identities:
    """Gives objects tokens, by which they are known in all copies that this process makes or restores."""

    def __init__(self) -> None:
        self._objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._tokens: dict[int, str] = {}
        self._fresh = (f"{prefix}-{number}" for prefix in [os.urandom(4).hex()] for number in itertools.count())

    def token(self, value: Any) -> str:
        if self._objects.get(self._tokens.get(id(value), "")) is not value:
            self.assign(next(self._fresh), value)
        return self._tokens[id(value)]

    def assign(self, token: str, value: Any) -> None:
        self._objects[token], self._tokens[id(value)] = value, token

    def find(self, token: str) -> Any:
        return self._objects.get(token)


@dataclass(frozen=True)
class Surroundings:
    backend: Copying
    namespace: dict[str, Any]
    device_places: Mapping[int, Hashable]  # by id. A place stays the same if hosts are renumbered
    identities: Identities = field(default_factory=Identities)
