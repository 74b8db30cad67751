"""Puts a snapshot together among the objects that exist by then. `snapshots.py` says which of them it uses."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Hashable, Iterable, Set
from typing import Any

from tpunb.model.errors import TpunbError
from tpunb.protection import likeness
from tpunb.protection.snapshots import Mutable, Snapshot, dump
from tpunb.protection.surroundings import Surroundings


class Assembler:
    """Puts values together. What they shared when they were taken apart, those of one assembler share again.

    `spared` has the ids of objects that belong to other variables, which must keep their contents. If it `defers`, live
    objects keep theirs until `finish`, so that a value which can't be made whole changes nothing.
    """

    def __init__(self, around: Surroundings, spared: Set[int] = frozenset(), defers: bool = False) -> None:
        self._around, self._spared, self._defers = around, spared, defers
        self.to_fill: list[Any] = []  # the live objects that will take the contents of the latest value
        self._writes: list[tuple[Any, Any]] = []
        self._filled: dict[int, str] = {}  # the token that each object now stands for, by its id
        self._made: dict[Hashable, Any] = {}
        self._devices = {place: device for device, place in around.device_places.items()}

    @functools.cached_property
    def _callables(self) -> dict[str | None, Any]:
        return self._by_likeness(list(self._around.namespace.values()))

    def _by_likeness(self, roots: Iterable[Any]) -> dict[str | None, Any]:
        found = reversed(list(likeness.callables_in(roots)))
        return {likeness.likeness(one, self._around.backend): one for one in found}

    def prepare(self, present: Any, outline: list[Mutable]) -> Callable[..., Any]:
        """Learns what it needs from the value that is to be replaced, which may then be freed.

        Returns a function that takes a pickle, its buffers, and a function that builds an array.
        """
        callables, live = self._by_likeness([present]), Snapshot()
        if outline:
            with contextlib.suppress(Exception):  # then it is nothing like the value that was copied
                live = dump(present, self._around)
        is_alike = [one.outline for one in live.outline] == [one.outline for one in outline]
        may_fill = is_alike and all(self._is_free(value, one.token) for value, one in zip(live.mutables, outline))
        spared = self._spared - set(map(id, live.mutables))
        self.to_fill = live.mutables if may_fill else []
        return functools.partial(self._load, callables, self.to_fill, spared)

    def finish(self, is_wanted: bool) -> None:
        """Makes the writes that were deferred, or drops them."""
        writes, self._writes, self.to_fill = self._writes, [], []
        for target, copy in writes if is_wanted else ():
            self._around.backend.overwrite(target, copy)

    def _write(self, target: Any, copy: Any) -> None:
        if self._defers:
            self._writes.append((target, copy))
        else:
            self._around.backend.overwrite(target, copy)

    def _is_free(self, value: Any, token: str | None) -> bool:
        """Whether a live object may take the contents of the one with that token."""
        if token is None or value is self._around.identities.find(token):
            return True
        return id(value) not in self._spared and self._filled.get(id(value), token) == token

    def _load(
        self,
        callables: dict,
        mutables: list[Any],
        spared: Set[int],
        body: Any,
        buffers: list[Any],
        build: Callable[[int, Any], Any],
    ) -> Any:
        arrays: dict[int, Any] = {}
        targets: dict[int, Any] = {}

        class Loader(pickle.Unpickler):
            def persistent_load(_, key: tuple) -> Any:
                match key:
                    case "array", number, description:
                        if number not in arrays:
                            arrays[number] = build(number, description)
                        return arrays[number]
                    case "device", place:
                        return self._around.backend.device(self._devices.get(place, place))
                    case "class", name, pickled:
                        return self._class(name, pickled)
                    case "callable", alike, token, copy:
                        return self._callable(alike, token, copy, callables)
                    case kind, number, token, copy:
                        if number not in targets:
                            targets[number] = self._target(token, copy, mutables[number : number + 1], spared)
                        # An object that leads back to itself is "met" before its copy is whole.
                        if kind == "mutable" and targets[number] is not copy:
                            self._write(targets[number], copy)
                        return targets[number]

        return Loader(io.BytesIO(body), buffers=buffers).load()

    def _class(self, name: str, pickled: bytes) -> type:
        first, *rest = name.split(".")
        found = functools.reduce(
            lambda outer, inner: getattr(outer, inner, None), rest, self._around.namespace.get(first)
        )
        if isinstance(found, type):
            return found
        if not pickled:
            raise TpunbError(f"its class `{name}` is not defined. Run the cell that defines it")
        if pickled not in self._made:
            self._made[pickled] = pickle.loads(pickled)()
        return self._made[pickled]

    def _callable(self, alike: str | None, token: str, copy: Any, nearby: dict) -> Any:
        own = self._around.identities.find(token)
        if own is not None and likeness.likeness(own, self._around.backend) == alike:
            return own
        found = alike and (nearby.get(alike) or self._callables.get(alike))
        return found or self._made.setdefault(token, copy)

    def _target(self, token: str | None, copy: Any, counterpart: list[Any], spared: Set[int]) -> Any:
        """The object itself if it still exists, or else its counterpart in the value that is replaced, or the copy."""
        alive = self._around.identities.find(token) if token else None
        itself = [self._made.get(token), None if id(alive) in spared else alive] if token else []
        target = next(one for one in (*itself, *counterpart, copy) if type(one) is type(copy))
        if token:
            self._made[token], self._filled[id(target)] = target, token
            self._around.identities.assign(token, target)
        return target
