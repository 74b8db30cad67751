"""Copies the protected variables that have changed, and knows which copy holds which value."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpunb.backends.training import Peers
from tpunb.process.references.statements import Level
from tpunb.protection.catalog import VARIABLES, Protected
from tpunb.protection.series import Entry, Settled
from tpunb.protection.sharing.holds import Holds
from tpunb.protection.snapshots import essence_of
from tpunb.protection.variables.looks import Look, Shapes, find_problems, has_shapes, look_at, shapes_in
from tpunb.protection.variables.table import Found, Table, live_stack
from tpunb.protection.workshop import workshop_of
from tpunb.runtime.context import Runtime
from tpunb.transport.vault import Version, VersionId


class Change(NamedTuple):
    """What has given a variable its value. Of the copies of one change, such as a run, only the newest is kept."""

    maker: str
    source: str = ""  # for the user, as in "cell 3"
    step: int | None = None


@dataclass
class Seen:
    """A variable as it was at the latest look."""

    fingerprint: Hashable
    version: VersionId | None = None  # that holds it
    is_pending: bool = False  # that version is not yet known to be whole
    failed_at: float = math.inf  # the serial number of the copy that it was left out of
    during: Change | None = None  # the run that was going

    def step_in(self, run: Change) -> int:
        return self.during.step or 0 if self.during and self.during.maker == run.maker else 0

    @property
    def serial(self) -> float:
        """Orders the changes of variables."""
        return self.version.serial if self.version else self.failed_at


def keep_one_to_go_back_to(versions: list[Version], also: Collection[VersionId] = ()) -> list[Version]:
    """A run makes many versions, which must not push out the one from before it. Nor must NaNs push out numbers."""
    newest, *older = versions
    before = [one for one in older if one.maker != newest.maker][:1]
    clean = [one for one in older if newest.has_nan and not one.has_nan and one.maker == newest.maker][:1]
    return [newest, *(one for one in older if one in before + clean or one.id in also)]


class Protector:
    """Variables are named by their keys in the table. All ranks make each call that takes `peers`."""

    def __init__(self, runtime: Runtime, publish: Callable[[dict[str, Protected]], None]) -> None:
        self.runtime, self.table = runtime, Table(runtime, publish, self.is_like)
        self._workshop = workshop_of(runtime)
        self.series, self._around = self._workshop.series(VARIABLES), self._workshop.around
        self.seen: dict[str, Seen] = {}
        self.holds = Holds()
        # The copies that earlier workers have made and these have not brought back. Nothing pushes them out.
        self.unrestored: dict[str, VersionId] = {}
        self._shapes: dict[str, Shapes] = {}  # of each one's latest copy

    @property
    def run_change(self) -> Change | None:
        recorder = self.runtime.recorder
        return Change(recorder.run_id, step=recorder.latest_step) if recorder else None

    def settle(self, peers: Peers) -> Settled:
        settled = self.series.settle(peers, lambda found: keep_one_to_go_back_to(found, self.unrestored.values()))
        for key, seen in self.seen.items():
            if seen.is_pending and seen.version not in settled.accepted:
                seen.fingerprint, seen.version = None, None
            elif seen.is_pending and key in settled.versions:  # which is an older one, if it only repeated that
                seen.version = settled.versions[key][0].id
            seen.is_pending = False
        return settled

    # Looking.

    def find(self, stack: Sequence[Level]) -> dict[str, Found]:
        """Leaves out those whose script or function has yet to define them."""
        found = {key: self.table.find(key, stack) for key in self.table.entries}
        return {key: one for key, one in found.items() if one and not one.is_awaited}

    def is_like(self, key: str, value: Any) -> bool:
        return has_shapes(value, self._shapes.get(key, frozenset()), self._around)

    def has_arrays(self, key: str) -> bool:
        return bool(self._shapes.get(key))

    def look(self, instead: Mapping[str, Any] | None = None) -> dict[str, Look]:
        """It takes all of them apart together, as they may share parts."""
        values = {key: found.value for key, found in self.find(live_stack()).items()}
        return look_at({**values, **(instead or {})}, self._around, self.holds)

    def has_changed(self, key: str, look: Look) -> bool:
        return key not in self.seen or self.seen[key].fingerprint != look.fingerprint

    def note_value(self, key: str, look: Look, version: VersionId | None, is_pending: bool = False) -> None:
        self.seen[key] = Seen(look.fingerprint, version, is_pending, during=self.run_change)
        self.note_shapes(key, look)

    def expect_any_shapes(self, key: str) -> None:
        self._shapes.pop(key, None)

    def note_shapes(self, key: str, look: Look) -> None:
        if look.snapshot:
            self._shapes[key] = shapes_in(look.snapshot)

    # Copying.

    def copy(
        self,
        changes: Mapping[str, Change],
        looks: Mapping[str, Look],
        peers: Peers,
        *,
        overlaps: bool = False,
        is_uneven: bool = False,
    ) -> dict[str, str]:
        """Copies those in `changes` that have changed. Returns why any could not be copied, once for each value.

        `is_uneven` says that the request which changed them has failed on only some ranks.
        """
        self.settle(peers)
        own = {key: self.has_changed(key, looks[key]) for key in changes if key in looks}
        votes = [dict(vote) for vote in peers.tally(tuple(own.items()))]
        looks = {
            key: looks[key]
            for key in own
            if all(key in vote for vote in votes) and any(vote[key] for vote in votes)  # fmt: skip
        }
        if not looks:
            return {}
        problems = find_problems(self.runtime, looks, peers)
        if is_uneven:
            uneven = (key for key in looks if not all(vote[key] for vote in votes))
            problems = dict.fromkeys(uneven, "the cell changed it on only some of the hosts") | problems
        good = {key: look.snapshot for key, look in looks.items() if look.snapshot and key not in problems}
        if good and (shortage := self._workshop.make_room(self.series, good, peers)):
            problems, good = problems | dict.fromkeys(good, shortage), {}
        entries = {}
        for key, snapshot in good.items():
            snapshot.essence = essence_of(looks[key].value, snapshot, self._around)
            entries[key] = Entry(snapshot, changes[key].maker, changes[key].step, source=changes[key].source)
        serial = self.series.begin(entries, overlaps) if good else self.series.take_serial()
        self.seen |= {key: Seen(look.fingerprint, failed_at=serial) for key, look in looks.items()}
        for key in good:
            self.note_value(key, looks[key], VersionId(serial, key), is_pending=True)
        if good and not overlaps:
            failures = self.settle(peers).failures
            problems |= {key: f"reading it failed: {why[:300]}" for key, why in failures.items()}
        return problems

    def forget(self, keys: Collection[str], peers: Peers) -> None:
        self.table.update({}, dropped=keys)
        self.holds.give_up(keys)
        self.series.settle(peers, lambda versions: versions if versions[0].id.name in self.table.entries else [])
        for key in keys:
            for known in (self.seen, self.unrestored, self._shapes):
                known.pop(key, None)
