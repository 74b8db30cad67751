"""Protected variables on one rank: copying those that have changed, and bringing them back."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import sys
import time
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import xxhash

from tpunb.backends.training import Peers
from tpunb.guard import marks
from tpunb.guard.marks import Mark, Marker
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import name_ranks
from tpunb.process import frames
from tpunb.protection.assembly import Assembler
from tpunb.protection.catalog import VARIABLES
from tpunb.protection.series import Entry, Series, Settled
from tpunb.protection.snapshots import Snapshot, essence_of, take_apart
from tpunb.protection.workshop import workshop_of
from tpunb.runtime.context import Runtime
from tpunb.runtime.frame_variables import locals_of
from tpunb.transport.vault import Version, VersionId

_ABSENT = object()
_HISTORY = {"In", "Out"}  # IPython's
_MOST_SEARCHED = 1_000_000
_UNDEFINED = "it is not defined"


class Restored(NamedTuple):
    name: str
    seconds_old: float
    step: int | None
    has_nan: bool
    problem: str = ""  # if it could not be restored


class _Look(NamedTuple):
    """A variable as it is now."""

    fingerprint: Hashable  # which stays equal while the value does
    snapshot: Snapshot | None = None
    problem: str = ""
    value: Any = None


@dataclass
class _Seen:
    """A variable as it was at the latest look."""

    fingerprint: Hashable
    version: VersionId | None = None  # that holds it
    is_pending: bool = False  # that version is not yet known to be whole
    failed_at: float = math.inf  # the serial number of the copy that it was left out of

    @property
    def serial(self) -> float:
        """Orders the changes of variables."""
        return self.version.serial if self.version else self.failed_at


def keep_one_to_go_back_to(versions: list[Version]) -> list[Version]:
    """A run makes many versions, which must not push out the one from before it. Nor must NaNs push out numbers."""
    newest, *older = versions
    before = [one for one in older if one.maker != newest.maker][:1]
    clean = [one for one in older if newest.has_nan and not one.has_nan and one.maker == newest.maker][:1]
    return [newest, *(one for one in older if one in before + clean)]


def _held_by(values: Iterable[Any], is_deep: bool) -> set[int]:
    """The ids of the values, and perhaps of all that is in their lists and dicts."""
    held, waiting = set[int](), deque(values)
    while waiting and len(held) < _MOST_SEARCHED:
        if id(value := waiting.popleft()) not in held:
            held.add(id(value))
            if is_deep and isinstance(value, list | tuple | dict):
                waiting.extend(itertools.islice(value.values() if isinstance(value, dict) else value, 1000))
    return held


class Protector:
    """All ranks make each call."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._workshop = runtime, workshop_of(runtime)
        self._series: Series = self._workshop.series(VARIABLES)
        self._seen: dict[str, _Seen] = {}
        self._assignments: Counter[str] = Counter()  # how many cells have assigned a variable during each run
        self._unrestored: set[str] = set()  # those that the user has been told of

    def _settle(self, peers: Peers) -> Settled:
        settled = self._series.settle(peers, keep_one_to_go_back_to)
        for name, seen in self._seen.items():
            if seen.is_pending and seen.version not in settled.accepted:
                seen.fingerprint, seen.version = None, None
            elif seen.is_pending and name in settled.versions:  # which is an older one, if it only repeated that
                seen.version = settled.versions[name][0].id
            seen.is_pending = False
        return settled

    # Copying.

    def copy(
        self,
        names: Sequence[str],
        peers: Peers,
        maker: str,
        *,
        overlaps: bool = False,
        after_assignment: bool = False,
        after_uneven_failure: bool = False,
        is_asked_for: bool = False,
    ) -> dict[str, str]:
        """Copies those that have changed. Returns why any could not be copied, once for each value.

        `maker` is the id of the request that has given the values, unless a run is going.
        """
        settled, recorder = self._settle(peers), self._runtime.recorder
        maker = (recorder.request_id if recorder else maker).partition("/")[0]
        self._assignments[maker] += after_assignment
        problems = {}
        if not is_asked_for:  # what a restart has not brought back yet must not be pushed out by what is there now
            waiting = [name for name in names if name in settled.versions and name not in self._seen]
            problems = {name: f"its copy has not been restored; %tpu_undo {name} does that" for name in waiting}
            problems = {name: text for name, text in problems.items() if name not in self._unrestored}
            names, self._unrestored = [name for name in names if name not in waiting], set(waiting)
        looks = {name: self._look(name) for name in names}
        own = frozenset(name for name in names if self._has_changed(name, looks[name], is_asked_for))
        changes = peers.tally(own)
        looks = {name: look for name, look in looks.items() if any(name in changed for changed in changes)}
        if not looks:
            return problems
        problems |= self._find_problems(looks, peers)
        if after_uneven_failure:
            uneven = (name for name in looks if not all(name in changed for changed in changes))
            problems = dict.fromkeys(uneven, "the cell changed it on only some of the hosts") | problems
        good = {name: look.snapshot for name, look in looks.items() if look.snapshot and name not in problems}
        if shortage := next(filter(None, peers.tally(self._series.shortage(good))), ""):
            problems, good = problems | dict.fromkeys(good, shortage), {}
        for name, snapshot in good.items():
            snapshot.essence = essence_of(looks[name].value, snapshot, self._workshop.around)
        step, maker = recorder.latest_step if recorder else None, f"{maker}#{self._assignments[maker]}"
        entries = {name: Entry(snapshot, maker, step) for name, snapshot in good.items()}
        serial = self._series.begin(entries, overlaps) if good else self._series.take_serial()
        self._seen |= {name: _Seen(look.fingerprint, failed_at=serial) for name, look in looks.items()}
        if good:
            self._seen |= {name: _Seen(looks[name].fingerprint, VersionId(serial, name), True) for name in good}
            if not overlaps:
                failures = self._settle(peers).failures
                problems |= {name: f"reading it failed: {why[:300]}" for name, why in failures.items()}
        return problems

    def _has_changed(self, name: str, look: _Look, is_asked_for: bool) -> bool:
        seen = self._seen.get(name)
        return seen is None or seen.fingerprint != look.fingerprint or (is_asked_for and seen.version is None)

    def _value_of(self, name: str) -> Any:
        """During a run, a function's own variable stands for a global one that it was given or is like."""
        value, donation = self._runtime.namespace.get(name, _ABSENT), self._runtime.backend.donation
        frame: FrameType | None = sys._getframe() if self._runtime.recorder else None
        while frame:
            if frames.is_user_file(frame.f_code.co_filename):
                own = locals_of(frame).get(name, _ABSENT)
                is_alike = donation is not None and donation.signature(own) == donation.signature(value) != ()
                if own is not _ABSENT and (value is _ABSENT or is_alike):
                    return own
            frame = frame.f_back
        return value

    def _look(self, name: str) -> _Look:
        if (value := self._value_of(name)) is _ABSENT:
            return _Look(_UNDEFINED, problem=_UNDEFINED)
        try:
            snapshot = take_apart(value, name, self._workshop.around)
        except TpunbError as error:
            return _Look(str(error), problem=str(error))
        digests = tuple(xxhash.xxh3_128_digest(data) for data in (memoryview(snapshot.body), *snapshot.buffers))
        return _Look((digests, tuple(map(self._workshop.around.backend.mark_of, snapshot.arrays))), snapshot, "", value)

    def _find_problems(self, looks: dict[str, _Look], peers: Peers) -> dict[str, str]:
        marker, own_marks = Marker(trusts_replicas=True), list[Mark]()
        for name, look in looks.items():
            held = self._runtime.origins(look.value, quickly=True)
            own_marks += [marker.mark(name, group, *arrays.values()) for group, arrays in held.items()]
            if not held and not look.problem:
                own_marks.append(marks.own_mark(name))
        reports = peers.all_gather(({name: look.problem for name, look in looks.items() if look.problem}, own_marks))
        problems = {}
        for alike in marks.collate({rank: theirs for rank, (_, theirs) in enumerate(reports)}):
            if marks.differ(alike, peers.count):
                problems[next(iter(alike.values())).label] = "it differs between the hosts"
        for name in looks:
            if ranks := [rank for rank, (theirs, _) in enumerate(reports) if name in theirs]:
                where = f" on {name_ranks(ranks)}" if len(ranks) < peers.count else ""
                problems[name] = reports[ranks[0]][0][name] + where
        return problems

    def forget(self, names: Collection[str], peers: Peers) -> None:
        self._series.settle(peers, lambda versions: [] if versions[0].id.name in names else versions)
        self._seen = {name: seen for name, seen in self._seen.items() if name not in names}

    # Bringing back.

    def restore_all(self, peers: Peers, before_run: str | None) -> list[Restored]:
        """After a restart. A run that is tried again starts from the values that it started from before."""
        chosen = []
        for versions in self._settle(peers).versions.values():
            earlier = (one for one in versions if before_run is None or not one.maker.startswith(f"{before_run}#"))
            chosen.append(next(earlier, versions[0]))
        restored = self._restore(chosen, peers, is_undo=False)
        for version, one in zip(chosen, restored):
            if not one.problem:
                self._seen[one.name] = _Seen(self._look(one.name).fingerprint, version.id)
        return restored

    def undo_targets(self, names: Sequence[str], peers: Peers, request_id: str) -> dict[str, Version]:
        """The version that each variable would go back to. Its present value is copied first, for a second undo."""
        self.copy(names, peers, request_id)
        versions = self._settle(peers).versions
        is_copied = {name for name, seen in self._seen.items() if seen.version is not None}
        earlier = {name: versions.get(name, [])[name in is_copied :] for name in names}
        return {name: found[0] for name, found in earlier.items() if found}

    def with_nans(self, peers: Peers) -> set[str]:
        """The variables whose newest copy has NaNs."""
        return {name for name, versions in self._settle(peers).versions.items() if versions[0].has_nan}

    def undo(self, names: Sequence[str], peers: Peers, request_id: str, are_named: bool) -> list[Restored]:
        """Unless they `are_named`, only those go back that have changed last."""
        targets = self.undo_targets(names, peers, request_id)
        if are_named and (single := [name for name in names if name not in targets]):
            raise TpunbError(
                f"`{single[0]}` has had no other value since it was protected, so there is nothing to undo."
            )
        if not are_named:
            changed_at = {name: self._seen[name].serial if name in self._seen else math.inf for name in targets}
            targets = {name: one for name, one in targets.items() if changed_at[name] == max(changed_at.values())}
        restored = self._restore(list(targets.values()), peers, is_undo=True)
        self._seen |= {one.name: _Seen(None) for one in restored if not one.problem}
        return restored

    def _restore(self, versions: Sequence[Version], peers: Peers, is_undo: bool) -> list[Restored]:
        runtime, names, restored = self._runtime, {version.id.name for version in versions}, []
        # After `model = teacher`, going back must not write into the teacher. What a replay has put into a list has no
        # training to lose, and should see the restored weights.
        others = (value for name, value in runtime.namespace.items() if name not in names | _HISTORY and name[0] != "_")
        spared = _held_by(others, is_deep=is_undo)
        assembler = Assembler(self._workshop.around, spared, defers=runtime.backend.parking is not None)
        gc.collect()  # or a model that nobody has any more would be taken for the one to fill
        state = runtime.own_thread("restore")
        was_interruptible, state.interruptible = state.interruptible, False  # half a restore would be a torn value
        try:
            for version in versions:
                name, problem = version.id.name, self._restore_one(version, assembler, peers)
                if not problem:
                    runtime.adopt(runtime.namespace[name])
                elif not (is_undo and runtime.backend.parking):  # where it still has the value that was seen
                    self._seen.pop(name, None)
                restored.append(
                    Restored(name, time.monotonic() - version.taken, version.step, version.has_nan, problem)
                )
        finally:
            state.interruptible = was_interruptible
        return restored

    def _restore_one(self, version: Version, assembler: Assembler, peers: Peers) -> str:
        """Returns what went wrong on any rank. Where arrays can be parked, all ranks then keep the value they had."""
        namespace, name, parking = self._runtime.namespace, version.id.name, self._runtime.backend.parking
        old: dict[str, Any] = {}
        new, problem = {}, ""
        try:
            with self._series.reading(version, assembler, namespace.get(name)) as make:
                # The devices may have no room for both values. So the old one gives way, or else it goes first.
                if parking and name in namespace:
                    old[name] = namespace[name]
                namespace.pop(name, None)
                with parking.offering([old, *assembler.to_fill]) if parking else contextlib.nullcontext():
                    new[name] = make()
        except Exception as error:
            problem = str(error) if isinstance(error, TpunbError) else f"{type(error).__name__}: {error}"
        try:
            problem = next(filter(None, peers.tally(problem[:300])), "")
        finally:
            assembler.finish(is_wanted=not problem)
            namespace.update(old if problem and parking else new)
            old.clear()
            new.clear()
        if parking and parking.bring_back([namespace], is_pressing=True):
            self._runtime.failures.returns.expect()
        return problem
