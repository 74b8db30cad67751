"""Follows the variables that setup cells and pushes have assigned, and tells the controller when they change."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Set
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from tpunb.guard.request_state import RequestState
from tpunb.model.errors import TpunbError
from tpunb.protection.assembly import Assembler
from tpunb.protection.pinning import places
from tpunb.protection.pinning.keeping import Keeper
from tpunb.protection.pinning.places import ABSENT, Place
from tpunb.protection.pinning.reading import Reads, words_in
from tpunb.protection.pinning.sketches import Sketch, is_definition, sketch
from tpunb.protection.snapshots import take_apart
from tpunb.protocol.requests import Request
from tpunb.protocol.setup_cells import LatestValue, LatestValues, names_in
from tpunb.runtime.context import Runtime
from tpunb.runtime.frame_variables import is_plain_name

_UNCHANGING = frozenset({type(None), bool, int, float, complex, str, bytes})
_EFFORT = 500  # objects, in the search for what a cell reaches


@dataclass
class _Followed:
    identity: int
    sketch: Sketch
    held: Any  # the value, if it can't change in place. It keeps its id from going to another
    is_replayed: bool  # a replay would give this value

    @property
    def is_fixed(self) -> bool:
        return self.held is not ABSENT


class ReplayedVariables:
    """A `Watcher`. A large value is looked at only after code that can reach it, and only until it has changed."""

    def __init__(self, runtime: Runtime, publish: Callable[[LatestValues], None]) -> None:
        self._runtime, self._publish = runtime, publish
        self._followed: dict[str, _Followed] = {}
        self._before_setup: dict[str, int] = {}
        self._in_doubt: set[str] = set()  # the controller takes these to have changed, in case the run is lost
        self.attributes: set[Place] = set()  # those of modules and classes that cells have assigned

    def gives(self, name: str) -> bool:
        """Whether a replay gives this variable its present value, as far as a quick look can tell."""
        followed = self._followed.get(name)
        return bool(followed and followed.is_replayed and followed.identity == id(self._runtime.namespace.get(name)))

    def follow_absent(self, names: Set[str]) -> None:
        for name in names - self._runtime.namespace.keys():
            self._follow(name, ABSENT, is_replayed=False)

    def before_request(self, request: Request, state: RequestState) -> None:
        if request.is_setup:
            self._before_setup = {name: id(value) for name, value in self._runtime.namespace.items()}
        elif request.is_run and request.source:
            assigned = filter(self.gives, names_in(request.source)[0])
            self._in_doubt = {name for name in assigned if not isinstance(self._runtime.namespace[name], ModuleType)}
            self._tell(request, dict.fromkeys(self._in_doubt), ())

    def after_request(self, request: Request, state: RequestState, error: BaseException | None) -> None:
        namespace, shown, source = self._runtime.namespace, self._runtime.shown, request.source or ""
        self.attributes |= places.assigned_attributes(source, namespace)
        is_source = (request.is_setup or request.is_push) and error is None
        assigned = self._assigned_by(request) if is_source else set()
        for name in assigned:
            self._follow(name, namespace[name], is_replayed=True)
        others = self._followed.keys() - assigned - (shown.homes.keys() if shown else set())
        changed = self._find_changed(others, request)
        latest = {}
        for name in changed:
            old, value = self._followed[name], namespace.get(name, ABSENT)
            if request.is_setup and is_source and old.is_replayed and old.identity == id(value):
                self._follow(name, value, is_replayed=True)  # the replay will change it likewise
                continue
            if isinstance(value, ModuleType) and value.__name__ == getattr(old.held, "__name__", value.__name__):
                self._follow(name, value, old.is_replayed)  # it has only been imported again
                continue
            is_plain = self._follow(name, value, is_replayed=False).is_plain
            latest[name] = self._pack(name, value, old.identity == id(value)) if is_plain else None
            self._followed[name].is_replayed = latest[name] is not None
        if request.is_run:
            assigned, self._in_doubt = {name for name in self._in_doubt - changed if self.gives(name)}, set()
        self._tell(request, latest, tuple(assigned))

    def _tell(self, request: Request, changed: dict[str, LatestValue | None], as_replayed: tuple[str, ...]) -> None:
        if changed or as_replayed:
            self._publish(LatestValues(request.id, self._runtime.rank, changed, as_replayed))

    def _assigned_by(self, request: Request) -> set[str]:
        namespace, names = self._runtime.namespace, set(request.assigns)
        if request.is_setup:
            names |= {name for name, value in namespace.items() if self._before_setup.get(name) != id(value)}
            names |= names_in(request.source or "")[0] & self._before_setup.keys()
        return {name for name in names if name in namespace and is_plain_name(name)}

    def _follow(self, name: str, value: Any, is_replayed: bool) -> Sketch:
        found = Sketch(obstacle="nothing") if value is ABSENT else sketch(value, self._runtime.backend)
        is_fixed = type(value) in _UNCHANGING and found.is_quick or is_definition(value)
        self._followed[name] = _Followed(id(value), found, value if is_fixed else ABSENT, is_replayed)
        return found

    def _find_changed(self, names: set[str], request: Request) -> set[str]:
        namespace, source, changed, unsure = self._runtime.namespace, request.source or "", set(), []
        for name in names:
            followed, value = self._followed[name], namespace.get(name, ABSENT)
            if id(value) != followed.identity:
                changed.add(name)
            elif not followed.is_fixed and value is not ABSENT:
                unsure.append(name)
        reached = Reads(effort=_EFFORT).follow([*words_in(source), *request.assigns], namespace).names if unsure else ()
        for name in unsure:
            followed = self._followed[name]
            old, is_reached = followed.sketch, name in reached or (request.is_run and not source)
            if not (old.is_plain and old.is_quick) and not (is_reached and (followed.is_replayed or old.is_plain)):
                continue
            is_unseen = (old.has_iterator and name in reached) or (old.is_partial and _writes_into(source, name))
            if is_unseen or sketch(namespace[name], self._runtime.backend) != old:
                changed.add(name)
        return changed

    def _pack(self, name: str, value: Any, is_in_place: bool) -> LatestValue | None:
        keeper = Keeper(self._runtime)
        try:
            if is_definition(value) or (snapshot := take_apart(value, name, keeper.around)).arrays:
                return None
        except TpunbError:
            return None
        kept = keeper.keep(value, snapshot)
        return LatestValue(pickle.dumps(kept), is_in_place) if kept.is_small else None


def _writes_into(source: str, name: str) -> bool:
    return re.search(rf"(?<![\w.]){name}\s*(\[.*\]\s*[-+*/]?|[-+*/])=(?!=)", source) is not None


def give_latest(runtime: Runtime, name: str, latest: LatestValue) -> None:
    keeper, present = Keeper(runtime), runtime.namespace.get(name) if latest.is_in_place else None
    make = keeper.maker(pickle.loads(latest.data), Assembler(keeper.around), present)
    runtime.namespace[name] = places.refilled(present, make())
