"""The values that a run starts with: pinning them, and giving them to a retry."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from tpunb.backends.training import Peers
from tpunb.model.errors import TpunbError
from tpunb.protection import likeness
from tpunb.protection.assembly import Assembler
from tpunb.protection.pinning import places, wording
from tpunb.protection.pinning.keeping import Keeper, Kept
from tpunb.protection.pinning.places import ABSENT, Kind, Place
from tpunb.protection.pinning.reading import Reads
from tpunb.protection.pinning.replayed import ReplayedVariables
from tpunb.protection.pinning.sketches import sketch
from tpunb.protection.rejoining import rejoin
from tpunb.protection.snapshots import take_apart, take_apart_together
from tpunb.runtime.context import Runtime

_SPARE_COPY_BYTES = 64 << 20  # up to this size, a value is copied even though the replay should give it
DEEP_LOOK_BYTES = 16 << 20


@dataclass
class Pin:
    kept: Kept | None
    problem: str = ""  # why it has not been kept
    is_replayed: bool = False
    is_class: bool = False  # other values find it by its name, so it is made first


@dataclass
class Pins:
    """What one rank has pinned. A variable that the run reads, and that is not here, didn't exist."""

    reads: Reads
    values: dict[Place, Pin]


class _Source(enum.IntEnum):
    """Where a retry gets a value from. The first that all ranks can use is taken."""

    REPLAY = enum.auto()
    COPY = enum.auto()
    BLANK = enum.auto()  # which only serves as a template for restoring a checkpoint
    NOWHERE = enum.auto()


def pin_values(keeper: Keeper, runtime: Runtime, values: Mapping[Place, Any], replayed: Set[Place]) -> dict[Place, Pin]:
    pins = {place: Pin(None, "", place in replayed, isinstance(value, type)) for place, value in values.items()}
    for place, value in values.items():
        if obstacle := sketch(value, runtime.backend).obstacle:
            pins[place].problem = wording.not_picklable(obstacle)
    labels = {place.label: place for place in values if not pins[place].problem}
    snapshots = take_apart_together({label: values[place] for label, place in labels.items()}, keeper.around)
    for label, snapshot in snapshots.items():
        pin = pins[place := labels[label]]
        if isinstance(snapshot, TpunbError):
            pin.problem = str(snapshot)
        else:
            uses_vault = not pin.is_replayed or keeper.size_of(snapshot) <= _SPARE_COPY_BYTES
            pin.kept = keeper.keep(values[place], snapshot, uses_vault)
            pin.problem = pin.kept.shortage and f"a copy has no room: {pin.kept.shortage}"
    return pins


def share_again(
    keeper: Keeper, runtime: Runtime, made: Mapping[Place, Pin], others: Iterable[Place], peers: Peers
) -> None:
    """Has the values that were just made share what they shared, among themselves and with `others`."""
    values = {place.label: place.get(runtime.namespace) for place in (*made, *others)}
    links = {place.label: one.kept.links for place, one in made.items() if one.kept}
    joined = rejoin(values, links, keeper.around, peers).values
    for place in made:
        if joined[place.label] is not values[place.label]:
            place.set(runtime.namespace, joined[place.label])


def pin(keeper: Keeper, runtime: Runtime, reads: Reads, replayed: ReplayedVariables) -> Pins:
    namespace = runtime.namespace
    wanted = {Place(name) for name in reads.names} | places.values_of_widgets(reads.names, namespace)
    wanted |= {one for one in replayed.attributes if one.kind is Kind.MODULE or one.owner in reads.names}
    wanted |= {places.settings_of(runtime.backend), *places.random_states(runtime.backend)}
    values = {place: place.get(namespace) for place in sorted(wanted)}
    values = {place: value for place, value in values.items() if value is not ABSENT}
    given = {Place(name) for name in reads.names if replayed.gives(name)}
    return Pins(reads, pin_values(keeper, runtime, values, given))


def foresee(pins: Pins) -> tuple[tuple[Place, str], ...]:
    """The values for want of which a retry would be refused, each with a problem, or with none if it is only large."""
    found = []
    for place, one in pins.values.items():
        if pins.reads.needs(place.name) and not one.is_replayed:
            is_template = bool(one.kept and one.kept.has_blank and _restores(pins.reads))
            if not is_template and not (one.kept and one.kept.is_small):
                found.append((place, one.problem))
    return tuple(found)


def _restores(reads: Reads) -> bool:
    return "restore" in reads.words


class Giving:
    """Gives fresh workers the pinned values. All ranks make each call."""

    def __init__(self, keeper: Keeper, runtime: Runtime, pins: Pins) -> None:
        self._keeper, self._runtime, self._pins = keeper, runtime, pins
        self.missing: dict[str, str] = {}  # why each of these variables can't be given
        self._blanks: dict[Hashable, Place] = {}  # by each of their arrays

    def choose(self, peers: Peers) -> dict[Place, _Source]:
        """Raises if the run needs a value that can't be given."""
        pins = self._pins
        own = frozenset((tuple(place), self._sources(place, one), one.problem) for place, one in pins.values.items())
        possible: dict[Place, frozenset[_Source]] = {}
        problems: dict[Place, str] = {}
        for key, sources, problem in (entry for answer in peers.tally(own) for entry in answer):
            place = Place(*key)
            possible[place] = possible.get(place, sources) & sources
            problems[place] = problems.get(place) or problem
        chosen = {place: min(sources) for place, sources in possible.items()}
        lacking = {place: problems[place] or wording.LOST for place in chosen if chosen[place] is _Source.NOWHERE}
        if needed := {place: why for place, why in lacking.items() if pins.reads.needs(place.name)}:
            raise TpunbError(wording.refusal(needed))
        self.missing = {place.name: why for place, why in lacking.items()}
        return chosen

    def give(self, peers: Peers) -> None:
        pins, chosen = self._pins, self.choose(peers)
        for name in pins.reads.names:
            if Place(name) not in pins.values or name in self.missing:
                self._runtime.namespace.pop(name, None)
        made = {place: chosen[place] for place in pins.values if chosen[place] in (_Source.COPY, _Source.BLANK)}
        self._make(made, peers)

    def _sources(self, place: Place, pin: Pin) -> frozenset[_Source]:
        has_copy = bool(pin.kept and self._keeper.has(pin.kept))
        may_be_template = _restores(self._pins.reads) and self._pins.reads.needs(place.name)
        works = {
            _Source.REPLAY: pin.is_replayed and self._is_as_pinned(place, pin, has_copy),
            _Source.COPY: has_copy,
            _Source.BLANK: pin.kept and pin.kept.has_blank and may_be_template,
            _Source.NOWHERE: True,
        }
        if pin.is_replayed and not works[_Source.REPLAY]:
            pin.problem = wording.NOT_REPEATED
        return frozenset(source for source, does in works.items() if does)

    def _is_as_pinned(self, place: Place, pin: Pin, has_copy: bool) -> bool:
        """Equal objects may pickle differently, so only their numbers are compared where the run depends on it."""
        value, backend = place.get(self._runtime.namespace), self._keeper.around.backend
        if value is ABSENT or pin.kept is None:
            return value is not ABSENT
        try:
            present = Keeper(self._runtime).keep(value, take_apart(value, place.name, self._keeper.around))
        except TpunbError:
            return False
        # A function that is too complex to compare must go on sharing its closure with the replay's other values.
        is_comparable = has_copy and not (likeness.has_identity(value) and not likeness.likeness(value, backend))
        return present.numbers == pin.kept.numbers and (present.essence == pin.kept.essence or not is_comparable)

    def _make(self, chosen: dict[Place, _Source], peers: Peers) -> None:
        namespace, pins = self._runtime.namespace, self._pins.values
        assembler = Assembler(self._keeper.around, {id(place.get(namespace)) for place in pins.keys() - chosen})
        order = sorted(chosen, key=lambda place: (place.kind, not pins[place].is_class, place.name))
        for place in order:
            if pins[place].is_class:  # or the replay's would be taken for it
                place.set(namespace, ABSENT)
        failures = {}
        for place in order:
            kept, is_blank = pins[place].kept, chosen[place] is _Source.BLANK
            assert kept
            try:
                make = self._keeper.maker(kept, assembler, place.get(namespace), is_blank)
                place.set(namespace, ABSENT)  # the devices may have no room for both
                place.set(namespace, make())
            except Exception as error:
                failures[tuple(place)] = wording.not_rebuilt(error)
        if failed := {Place(*key): why for answer in peers.tally(tuple(failures.items())) for key, why in answer}:
            raise TpunbError(wording.refusal(failed))
        self._runtime.adopt([place.get(namespace) for place in order if place.kind is Kind.CELLS])
        made = {place: pins[place] for place in order if place.kind is not Kind.GLOBAL_STATE}
        with places.sparing_randomness(self._runtime.backend):
            share_again(self._keeper, self._runtime, made, pins.keys() - chosen, peers)
        for place in (place for place in order if chosen[place] is _Source.BLANK):
            self._blanks |= dict.fromkeys(self.arrays_in(place.get(namespace)), place)

    def arrays_in(self, value: Any) -> list[Hashable]:
        return sketch(value, self._runtime.backend, DEEP_LOOK_BYTES).arrays

    @property
    def blanks(self) -> set[Place]:
        return set(self._blanks.values())

    def blanks_in(self, value: Any) -> set[Place]:
        return {self._blanks[array] for array in self.arrays_in(value) if array in self._blanks}

    def count_as_filled(self, arrays: Iterable[Hashable]) -> None:
        """A restore has written into these."""
        for array in arrays:
            self._blanks.pop(array, None)

    def refusal(self, blanks: Iterable[Place] = ()) -> TpunbError:
        """For a run that has found no checkpoint to put in the place of these blanks, or of any."""
        reasons = {place: self._pins.values[place].problem or wording.LOST for place in blanks or self.blanks}
        return TpunbError(wording.refusal({place: wording.no_checkpoint(why) for place, why in reasons.items()}))

    def drop_blanks(self) -> None:
        """Deletes the variables that still hold one, so that the run can't read them unnoticed."""
        namespace = self._runtime.namespace
        for name in (self._pins.reads.names | self._pins.reads.assigned) & namespace.keys() if self._blanks else ():
            if blanks := self.blanks_in(namespace[name]):
                self.missing[name] = self._pins.values[min(blanks)].problem or wording.LOST
                del namespace[name]
        self._blanks = {}
