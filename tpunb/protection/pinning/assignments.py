"""The user's assignments while a run goes: noticing them, and giving them to a retry at the same steps."""

from __future__ import annotations

import contextlib
import enum
import math
import re
from collections.abc import Callable, Hashable, Iterable, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpunb.backends.training import Peers
from tpunb.guard.request_state import RequestState
from tpunb.model.errors import TpunbError
from tpunb.protection.assembly import Assembler
from tpunb.protection.pinning import places, wording
from tpunb.protection.pinning.keeping import Keeper
from tpunb.protection.pinning.pins import DEEP_LOOK_BYTES, Pin, pin_values
from tpunb.protection.pinning.places import ABSENT, Kind, Place
from tpunb.protection.pinning.reading import Reads, words_in
from tpunb.protection.pinning.sketches import SMALL_BYTES, Sketch, sketch
from tpunb.protection.snapshots import take_apart
from tpunb.protocol.requests import Request
from tpunb.runtime.context import Runtime

Loop = tuple[int, ...]  # the lines that lead to a `steps()` loop. A cell's file may have another name in a retry
_DRAWING = frozenset({"next", "__next__", "send", "for", "islice", "list", "zip"})
_RANDOM, _SETTING = re.compile("rand|seed|shuffle"), re.compile("config|^set_")


class Phase(enum.IntEnum):
    """What may come before a step, in this order. Only the second and the last are boundaries."""

    IN_STEP_BEFORE = enum.auto()
    END_OF_LOOP = enum.auto()
    BETWEEN_LOOPS = enum.auto()  # as between two epochs
    START_OF_STEP = enum.auto()


class Moment(NamedTuple):
    loop: Loop
    step: int
    phase: Phase
    loops_so_far: frozenset[Loop]

    @property
    def is_boundary(self) -> bool:
        return self.phase in (Phase.END_OF_LOOP, Phase.START_OF_STEP)

    def is_reached_at(self, now: Moment) -> bool:
        if now.loop == self.loop:
            return (now.step, now.phase) >= (self.step, self.phase)
        return now.loop not in self.loops_so_far


@dataclass
class Assignment:
    """One rank's record of what one request did to one variable."""

    place: Place
    moment: Moment | None  # None outside a `steps()` loop
    pin: Pin | None  # None if the variable was deleted
    is_in_place: bool
    first_digest: int | None  # of its value when the loop began
    is_loop_state: bool | None  # whether the loop had changed it. None if no step had shown that yet
    has_traced_again: bool  # the request has had compiled functions look at their variables anew


class _Look(NamedTuple):
    identity: int
    sketch: Sketch | None  # None if there is no such variable


class AssignmentWatcher:
    """A `Watcher`, for as long as an attempt lasts."""

    def __init__(
        self, keeper: Keeper, runtime: Runtime, reads: Reads, send: Callable[[str, list[Assignment]], None]
    ) -> None:
        self._keeper, self._runtime, self._send = keeper, runtime, send
        self.reads = Reads(reads.names | reads.assigned)
        self.moment: Moment | None = None
        self._first: dict[Place, Sketch | None] = {}
        self._settled: dict[Place, tuple[Sketch | None, int]] = {}  # as the loop found it, or a request left it
        self._loop_state: set[Place] = set()
        self._before: dict[Place, _Look] = {}
        self._contents: dict[Place, tuple | None] = {}
        self._reached: set[str] | None = None  # by the present request. None means all
        self._named, self._words = set[str](), set[str]()  # the variables, and all words, in the code that it reaches

    def begin_loop(self) -> None:
        """Notes the values at a loop's first boundary."""
        assert self.moment
        for place in self._places():
            self._first[place] = self.settle(place)

    def settle(self, place: Place, value: Any = None) -> Sketch | None:
        """Notes a value that the loop has not made."""
        found = self.sketch(place.get(self._runtime.namespace) if value is None else value)
        self._settled[place] = found, self.moment.step if self.moment else 0
        return found

    def sketch(self, value: Any, limit: float = SMALL_BYTES) -> Sketch | None:
        return None if value is ABSENT else sketch(value, self._runtime.backend, limit)

    def _places(self) -> set[Place]:
        names, namespace = self.reads.names, self._runtime.namespace
        return set(map(Place, names)) | places.values_of_widgets(names, namespace) | places.of_running_code(namespace)

    def _value(self, place: Place) -> Any:
        """While a frame's variables are shown, they stand among those of the cells."""
        namespace, shown = self._runtime.namespace, self._runtime.shown
        if shown and place.name in shown.homes and place == Place.in_home(place.name, shown.homes[place.name]):
            own = shown.values[place.name]
            return namespace.get(place.name, own) if shown.is_paused else own
        if shown and place.name in shown.homes and place.kind is Kind.CELLS:
            return shown.hidden.get(place.name, ABSENT)
        return place.get(namespace)

    def _is_reached(self, place: Place) -> bool:
        return self._reached is None or place.name in self._reached

    def _look(self, place: Place) -> _Look:
        value = self._value(place)
        return _Look(id(value), self.sketch(value, math.inf if self._is_reached(place) else SMALL_BYTES))

    def _contents_of(self, place: Place) -> tuple | None:
        """Reads a value that gets new arrays by mere use, as a model does from `nnx.jit`. It is None for any other."""
        value, look = self._value(place), self._before[place]
        if look.sketch and look.sketch.arrays and not self._runtime.backend.lazy:
            with contextlib.suppress(Exception):  # the request must run even so
                if (snapshot := take_apart(value, place.name, self._keeper.around)).mutables:
                    kept = Keeper(self._runtime).keep(value, snapshot)
                    return kept.numbers, kept.essence
        return None

    def before_request(self, request: Request, state: RequestState) -> None:
        namespace, homes = self._runtime.namespace, self._runtime.shown.homes if self._runtime.shown else {}
        named = [*words_in(request.source or request.expression), *request.assigns]
        reads, backend = Reads().follow(named, namespace), self._runtime.backend
        self._reached = reads.names if named else None
        self._named, self._words = reads.names - reads.shared, reads.words_called_from(named)
        watched = self._places() | {Place.in_home(name, home) for name, home in homes.items()}
        if self.moment or any(map(_SETTING.search, self._words)):  # a mere import, which adds some, must cost no retry
            watched.add(places.settings_of(backend))
        if any(map(_RANDOM.search, self._words)):  # otherwise a change comes from a thread, as one that loads batches
            watched |= places.random_states(backend)
        watched |= places.assigned_attributes(request.source or "", namespace)
        self._before = {place: self._look(place) for place in watched}
        self._contents = {place: self._contents_of(place) for place in watched if place.name in reads.names}
        for place in watched & self._settled.keys() - self._loop_state:
            if self.sketch(self._value(place)) != self._settled[place][0]:
                self._loop_state.add(place)

    def after_request(self, request: Request, state: RequestState, error: BaseException | None) -> None:
        namespace, before = self._runtime.namespace, self._before
        changed = {place: self._value(place) for place, old in before.items() if self._has_changed(place, old)}
        drawn = {place for place, old in before.items() if self._may_have_drawn(place, old, place in changed)}
        known = set(self.reads.names)
        fresh = self.reads.follow((), namespace, changed.values()).names - known  # which a new function reads
        changed |= {Place(name): namespace[name] for name in fresh if name in namespace}
        present = {place: value for place, value in changed.items() if value is not ABSENT and place not in drawn}
        with places.sparing_randomness(self._runtime.backend):
            pins, made = pin_values(self._keeper, self._runtime, present, set()), []
        pins |= {place: Pin(None, wording.DRAWN_FROM) for place in drawn}
        changed |= {place: self._value(place) for place in drawn}
        has_traced = bool(self._runtime.assignments and self._runtime.assignments.has_traced_again)
        for place, value in changed.items():
            is_in_place = place in before and before[place].identity == id(value)
            digest = first.digest if (first := self._first.get(place)) else None
            has_run = self.moment and place in self._settled and self.moment.step > self._settled[place][1]
            is_state = True if place in self._loop_state else False if has_run else None
            made.append(Assignment(place, self.moment, pins.get(place), is_in_place, digest, is_state, has_traced))
            self.settle(place, value)
        if made:
            self._send(request.id, made)

    def _may_have_drawn(self, place: Place, old: _Look, has_changed: bool) -> bool:
        """Whether the request may have moved an iterator on, which a retry can't put in the same position."""
        value = self._value(place)
        if not (old.sketch and old.sketch.has_iterator and self._reached and place.name in self._reached):
            return False
        if id(value) != old.identity:
            return False
        is_handled = place.name in self._named and hasattr(type(value), "__next__")
        return (is_handled or not _DRAWING.isdisjoint(self._words)) and (has_changed or bool(old.sketch.obstacle))

    def _has_changed(self, place: Place, old: _Look) -> bool:
        new = self._look(place)
        if new.sketch == old.sketch:
            return False
        if new.identity != old.identity:
            return True
        if (contents := self._contents.get(place)) and contents == self._contents_of(place):
            if place in self._settled:
                self._settled[place] = self.sketch(self._value(place)), self._settled[place][1]
            return False
        # Threads may change what the request has nothing to do with, such as a queue of batches, or their source.
        is_whole = new.sketch is None or not new.sketch.obstacle
        if self._reached is None:
            return is_whole
        return place.name in self._reached or (is_whole and place not in self._loop_state)


class Schedule:
    """The assignments that a retry has yet to be given. All ranks make each call."""

    def __init__(
        self, keeper: Keeper, runtime: Runtime, watcher: AssignmentWatcher, made: Iterable[tuple[int, Assignment]]
    ) -> None:
        """`made` has each of this rank's assignments, with the number of its request."""
        self._keeper, self._runtime, self._watcher = keeper, runtime, watcher
        self._own = {(number, one.place): one for number, one in made}
        self._waiting: dict[tuple[int, Place], Moment] = {}
        self._begun: set[Loop] = set()  # before its first step a loop may leap, as it does to a checkpoint

    def agree(self, peers: Peers) -> None:
        """Learns of the other ranks' assignments too. Raises if one belongs to no step."""
        own = frozenset((n, tuple(place), one.moment and tuple(one.moment)) for (n, place), one in self._own.items())
        everyones = {(n, Place(*place)): moment for answer in peers.tally(own) for n, place, moment in answer}
        if unmatched := [place for (_, place), moment in everyones.items() if moment is None]:
            raise TpunbError(wording.refusal(dict.fromkeys(unmatched, wording.OUTSIDE_STEPS), wording.PUT_IN_CODE))
        self._waiting = {key: Moment(*moment) for key, moment in everyones.items()}

    @property
    def waiting(self) -> list[Place]:
        return list(dict.fromkeys(place for _, place in self._waiting))

    def give_due(self, now: Moment, restored: Set[Hashable] | None, make_peers: Callable[[], Peers]) -> None:
        """`restored` has the arrays that checkpoints have given, if any has been restored."""
        has_leapt = now.loop not in self._begun
        self._begun |= {now.loop} if now.phase is Phase.START_OF_STEP else set()
        due = {key: moment for key, moment in self._waiting.items() if moment.is_reached_at(now)}
        if not due:
            return
        peers, self._waiting = make_peers(), {key: one for key, one in self._waiting.items() if key not in due}
        latest = {key[1]: key for key in sorted(due, key=lambda key: (due[key].step, key[0]))}
        passed = {key for key in latest.values() if has_leapt and due[key][:3] != now[:3]}
        own = frozenset(
            tuple(key[1]) for key in passed & self._own.keys() if self._is_replaced(self._own[key], restored)
        )
        skipped = {Place(*place) for answer in peers.tally(own) for place in answer}
        keys = [key for place, key in sorted(latest.items()) if place not in skipped]
        self._give([self._own[key] for key in keys if key in self._own], peers)
        if skipped:
            self._runtime.note(wording.superseded(sorted(skipped), now.step))
        if keys:
            early = [key[1] for key in keys if not due[key].is_boundary and key not in passed]
            self._runtime.note(wording.given([key[1] for key in keys], now.step, early))

    def _is_replaced(self, assignment: Assignment, restored: Set[Hashable] | None) -> bool:
        """Whether the run, which has resumed at a later step, has itself brought back what became of the variable."""
        value = assignment.place.get(self._runtime.namespace)
        if (found := self._watcher.sketch(value)) is None or assignment.first_digest is None:
            return False
        if found.digest != assignment.first_digest:
            return True
        if not (arrays := sketch(value, self._runtime.backend, DEEP_LOOK_BYTES).arrays):
            return False
        if restored is None:  # another library has restored them, or nothing has
            return assignment.is_loop_state is not False
        return bool(assignment.is_loop_state) or not restored.isdisjoint(arrays)

    def _give(self, assignments: list[Assignment], peers: Peers) -> None:
        namespace, assembler, failures, made = self._runtime.namespace, Assembler(self._keeper.around), {}, []
        for one in sorted(assignments, key=lambda one: (not (one.pin and one.pin.is_class), one.place.kind)):
            place, pin = one.place, one.pin
            if pin is None or pin.is_class:
                place.set(namespace, ABSENT)
            if pin and not (pin.kept and self._keeper.has(pin.kept)):
                failures[tuple(place)] = pin.problem or wording.LOST
            elif pin and pin.kept:
                try:
                    present = place.get(namespace) if one.is_in_place else None
                    made.append(places.refilled(present, self._keeper.maker(pin.kept, assembler, present)()))
                    place.set(namespace, made[-1])
                except Exception as error:
                    failures[tuple(place)] = wording.not_rebuilt(error)
            self._watcher.settle(place)
        if failed := {Place(*key): why for answer in peers.tally(tuple(failures.items())) for key, why in answer}:
            raise TpunbError(wording.refusal(failed, wording.PUT_IN_CODE, "was assigned during the run"))
        self._runtime.adopt(made)
        if self._runtime.backend.trace_cache and any(one.has_traced_again for one in assignments):
            self._runtime.backend.trace_cache.clear_caches()
        self._watcher.reads.follow((), namespace, made)
