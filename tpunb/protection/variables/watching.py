"""Notices what cells and runs do to protected variables, has them copied, and says what the user should know."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from tpunb.backends.training import Peers
from tpunb.guard.request_state import RequestState
from tpunb.process import frames
from tpunb.process.references.statements import Level, stack_in
from tpunb.protection import wording
from tpunb.protection.catalog import Report
from tpunb.protection.variables import namesakes
from tpunb.protection.variables.homes import ABSENT
from tpunb.protection.variables.looks import Look
from tpunb.protection.variables.protector import Change, Protector
from tpunb.protection.variables.table import live_stack, scope_of
from tpunb.protocol.requests import Request
from tpunb.protocol.setup_cells import names_in


class Watch:
    """A `Watcher`. All ranks make the calls that copy, in requests that the controller sends."""

    def __init__(self, protector: Protector, meet: Callable[[], Peers]) -> None:
        self._protector, self._table, self._meet = protector, protector.table, meet
        self._before: dict[str, Any] = {}  # the fingerprints before a request that runs inside another
        self._at_start: dict[str, Any] = {}  # likewise, before one that doesn't
        self._touched: set[str] = set()  # those that a request of the first kind has changed
        # Those of them that it doesn't assign. Each has its fingerprint, or None if the run had changed it already.
        self._used: dict[str, Any] = {}
        self._latest: tuple[str, dict[str, Look]] | None = None  # after a request, for the copy that follows it
        self._unreturned: dict[str, tuple[Any, str]] = {}  # each with the function whose loop was broken off
        self._notes: list[str] = []  # for the run's log
        self._doubt = ""  # what the run's dashboard says of weights without copies
        self._told: set[str] = set()  # those of which the user knows that they are not restored

    # Around each request.

    def before_request(self, request: Request, state: RequestState) -> None:
        protector, self._latest = self._protector, None
        if not state.is_nested:
            self._doubt, self._at_start = "", {key: seen.fingerprint for key, seen in protector.seen.items()}
        if request.is_replay or not self._table.entries:
            return
        unseen = protector.unrestored.keys() - protector.seen.keys()
        if request.ranks is None and (shown := protector.runtime.shown) and shown.is_paused:
            self._notes += namesakes.protect_alike(protector, self._meet())
        looks = protector.look() if state.is_nested or unseen else {}
        for key in unseen & looks.keys():  # what a replay has given it is not worth a copy
            protector.note_value(key, looks[key], None)
        if not state.is_nested:
            return
        self._before = {key: look.fingerprint for key, look in looks.items()}
        if request.ranks is None and (keys := self._at_risk(request)):  # so that an undo gives this very value
            change = protector.run_change or Change(f"before {request.id}", "a breakpoint")
            protector.copy(dict.fromkeys(keys, change), looks, self._meet())

    def _at_risk(self, request: Request) -> list[str]:
        """Between a run's steps, a copy of all of them would hold up the run for each cell."""
        shown, entries = self._protector.runtime.shown, self._table.entries
        if shown and shown.is_paused:
            return list(entries)
        names = {*request.assigns, *names_in(request.source or "", with_parts=True)[0]}
        return [key for key, one in entries.items() if one.name in names]

    def after_request(self, request: Request, state: RequestState, error: BaseException | None) -> None:
        protector = self._protector
        if request.is_replay or not self._table.entries:
            return
        unreturned = self._find_unreturned(stack_in(error.__traceback__)) if error and not state.is_nested else {}
        looks = protector.look()
        if state.is_nested:
            touched = {key for key, look in looks.items() if look.fingerprint != self._before.get(key)}
            self._touched |= touched
            for key in touched.difference(self._at_risk(request)):
                was_copied = key in protector.seen and protector.seen[key].fingerprint == self._before.get(key)
                self._used[key] = looks[key].fingerprint if was_copied else None
            state.wants_copy = bool(touched)
            return
        # One that the request has assigned, as in an earlier epoch, keeps the value from before as its previous one.
        earlier = {key: looks[key] for key in self._at_start.keys() & looks.keys()}
        assigned = {
            key for key, look in earlier.items() if not look.problem and look.fingerprint != self._at_start[key]
        }
        self._unreturned = {
            key: one for key, one in unreturned.items() if key not in assigned or self._table.entries[key].scope
        }
        has_changed = any(protector.has_changed(key, look) for key, look in looks.items())
        is_untold = protector.unrestored.keys() - self._told
        has_news = self._unreturned or is_untold or self._table.ended(live_stack())
        state.wants_copy = bool(request.is_run or has_changed or has_news)
        self._latest = (request.id, looks) if state.wants_copy else None

    def _find_unreturned(self, stack: Sequence[Level]) -> dict[str, tuple[Any, str]]:
        """The values that were being trained for these variables when the request was broken off."""
        return {
            key: (found.value, scope_of(stack[found.place.depth].frame).title)
            for key, found in self._protector.find(stack).items()
            if found.is_followed and frames.loops(stack[found.place.depth].frame.f_code)
        }

    # Copying.

    def copy_after(self, request_id: str, change: Change, is_uneven: bool, overwritten: Collection[str]) -> Report:
        """`overwritten` names the variables that the request has assigned without reading them."""
        protector, table, peers = self._protector, self._table, self._meet()
        latest, self._latest, entries = self._latest, None, table.entries
        is_nested = protector.runtime.own_thread("protect").is_nested
        notes = [] if is_nested else self._close_scopes(peers)
        unreturned = self._copy_unreturned(change, is_uneven, peers)
        looks = latest[1] if latest and latest[0] == request_id and entries == table.entries else protector.look()
        changes = self._changes_beside_run(change, looks, peers) if is_nested else dict.fromkeys(table.entries, change)
        changes |= dict.fromkeys(unreturned, change._replace(maker=f"after {change.maker}"))
        before = {key: seen.version for key, seen in protector.seen.items()}
        problems = protector.copy(changes, looks, peers, is_uneven=is_uneven)
        for key, entry in table.entries.items():
            is_new = key in protector.seen and protector.seen[key].version != before.get(key)
            if key in unreturned and (is_new or key in problems):
                notes.append(wording.not_returned(entry, unreturned[key]))
                problems.pop(key, None)
            elif is_new and before.get(key) and key not in problems and entry.name in overwritten:
                notes.append(f"This cell has replaced {entry.title}. %tpu_undo {entry.name} brings it back.")
        warnings = [wording.not_copied(problems, table.entries)]
        warnings += [
            wording.not_restored_yet(table.entries[key]) for key in protector.unrestored if key not in self._told
        ]
        self._told = set(protector.unrestored)
        return Report("\n".join(notes), "\n".join(filter(None, warnings)))

    def _changes_beside_run(self, change: Change, looks: dict[str, Look], peers: Peers) -> dict[str, Change]:
        """Mere use gives a ref or an NNX object new arrays. If the run is changing one, that stays one change."""
        own = frozenset(key for key, used in self._used.items() if key in looks and looks[key].fingerprint != used)
        votes, self._touched, self._used = peers.tally((frozenset(self._touched), own)), set(), {}
        touched, moved = (set().union(*sets) for sets in zip(*votes))
        run = self._protector.run_change or change
        return {
            key: run if key in moved else change._replace(step=run.step)
            for key in self._table.entries
            if key in touched
        }

    def _copy_unreturned(self, change: Change, is_uneven: bool, peers: Peers) -> dict[str, str]:
        """Such a value becomes the variable's previous one. Returns each one's function."""
        protector, own, self._unreturned = self._protector, self._unreturned, {}
        votes = peers.tally(tuple(own))
        own = {key: one for key, one in own.items() if all(key in vote for vote in votes)}
        if not own:
            return {}
        changes = {key: change._replace(source=f"{where} in {change.source}") for key, (_, where) in own.items()}
        looks = protector.look({key: value for key, (value, _) in own.items()})
        problems = protector.copy(changes, looks, peers, is_uneven=is_uneven)
        return {key: where for key, (_, where) in own.items() if key not in problems}

    def copy_during_run(self, overlaps: bool) -> Report:
        protector, table, peers = self._protector, self._table, self._meet()
        if (change := protector.run_change) is None:  # the run has ended meanwhile, and a copy has followed it
            return Report()
        notes, self._notes = [*self._notes, *namesakes.protect_alike(protector, peers)], []
        looks = protector.look()
        doubts = self._doubts(looks, change)
        problems = protector.copy(dict.fromkeys(table.entries, change), looks, peers, overlaps=overlaps)
        warning = wording.not_copied({key: why for key, why in problems.items() if key not in doubts}, table.entries)
        told, self._doubt = self._doubt, "\n".join(doubts.values())
        return Report("\n".join(notes), warning, None if told == self._doubt else self._doubt)

    def _doubts(self, looks: dict[str, Look], change: Change) -> dict[str, str]:
        """A warning for each variable that the run seems to be training, although it doesn't change."""
        protector, stack, doubts = self._protector, live_stack(), {}
        for key, found in protector.find(stack).items():
            if protector.has_arrays(key) and (looks[key].problem or not protector.has_changed(key, looks[key])):
                if not found.is_followed:
                    where = namesakes.rival(self._table, stack, found)
                else:  # as a `best` may, or a state that the function puts together only at its end
                    is_behind = key in protector.seen and (change.step or 0) > protector.seen[key].step_in(change) + 1
                    where = scope_of(stack[found.place.depth].frame).title if is_behind else ""
                if where:
                    doubts[key] = wording.not_followed(self._table.entries[key], where)
        return doubts

    def _close_scopes(self, peers: Peers) -> list[str]:
        """The variables of functions and scripts that have ended go to the cells, unless they were temporary."""
        table, namespace = self._table, self._protector.runtime.namespace
        ended = table.ended_on_all_ranks(peers)
        if over := [key for key, one in table.entries.items() if one.is_temporary]:
            self._protector.forget(over, peers)
            self._unreturned = {key: one for key, one in self._unreturned.items() if key not in over}
        notes = []
        for key in [key for key in ended if key not in over]:
            value = table.last_value(key)
            if key in self._unreturned and namespace.get(table.entries[key].name, ABSENT) is not value:
                value = self._unreturned.pop(key)[0]
            notes.append(table.adopt(key, value, peers))
        return notes
