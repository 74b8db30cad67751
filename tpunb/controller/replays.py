"""What a replay does: it runs the setup cells again, and sends again what was pushed, in the order that they had.

A small value that one of their variables has got since counts as a push of it.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tpunb.controller.fleet.fleet import Fleet
from tpunb.controller.own_requests import own_request
from tpunb.controller.scheduling.task import Task
from tpunb.model.units import format_bytes, list_some
from tpunb.ops.pins import GiveLatest
from tpunb.process.background import log_errors, spawn
from tpunb.protection.pinning import wording
from tpunb.protocol.requests import Outcome, Request, new_id
from tpunb.protocol.setup_cells import LatestValue, LatestValues, SetupCell, names_in, remember
from tpunb.transport import blobs
from tpunb.transport.blobs import BlobId, DropBlobs
from tpunb.transport.link import Link
from tpunb.transport.serialization import Parcel

_OWN_BYTES = 64 << 20  # of pushes are kept here, and so outlive a node
_AGENTS_BYTES = 2 << 30  # beyond that, they stay with the agents, up to this much

Step = SetupCell | Request | str  # the last is a note on a push that can't be sent again


@dataclass(eq=False)
class _Push:
    turn: int  # its place among all pushes and setup cells
    request: Request
    agents: object  # the reservation whose agents have its blob; None for a value that was remembered
    is_kept: bool = True
    is_coming: bool = False  # the controller is fetching its blob

    @property
    def nbytes(self) -> int:
        return self.request.body.nbytes if self.is_kept else 0

    @property
    def is_with_agents(self) -> bool:
        return isinstance(self.request.body, BlobId)


class Replays:
    def __init__(self, fleet: Fleet) -> None:
        self.setup_cells: list[SetupCell] = []
        self._fleet, self._turns = fleet, itertools.count()
        self._cell_turns: dict[SetupCell, int] = {}  # when each last ran
        self._pushes: list[_Push] = []
        self._outdated: set[str] = set()  # the variables whose latest values a replay can't give
        self._unfinished: defaultdict[str, dict[int, LatestValues]] = defaultdict(dict)  # by request, and then by rank
        self._pinned: list[SetupCell | _Push] = []
        self._pinned_pushes: set[_Push] = set()

    def remember_cell(self, cell: SetupCell) -> None:
        self.setup_cells = remember(self.setup_cells, cell)
        turns = self._cell_turns | {cell: next(self._turns)}
        self._cell_turns = {one: turns[one] for one in self.setup_cells}
        self._drop_superseded()

    @property
    def names(self) -> frozenset[str]:
        """The variables that a replay assigns."""
        pushed = (push.request.assigns for push in self._pushes)
        return frozenset().union(*pushed, *(names_in(cell.code)[0] for cell in self.setup_cells))

    @property
    def unkept(self) -> frozenset[str]:
        """Those of them whose pushes it can't send again."""
        lost = (push for push in self._pushes if isinstance(self._again(push, push.is_kept), str))
        return frozenset(name for push in lost for name in push.request.assigns)

    def note_latest(self, latest: LatestValues) -> None:
        """A value is remembered only once its request has ended on all ranks."""
        self._outdated |= latest.changed.keys()
        self._unfinished[latest.request_id][latest.rank] = latest

    def note_finished(self, task: Task, outcome: Outcome) -> None:
        if task.request.is_push and not task.request.is_replay:
            push = _Push(next(self._turns), task.request, self._fleet.reservation)
            (self._free if outcome.failures else self._add)(push)
        self._remember_values(self._unfinished.pop(task.request.id, {}))

    def _remember_values(self, by_rank: dict[int, LatestValues]) -> None:
        holders: defaultdict[tuple[str, LatestValue | None], list[int]] = defaultdict(list)
        for rank, latest in sorted(by_rank.items()):
            self._outdated -= {*latest.as_replayed, *latest.changed}
            for change in latest.changed.items():
                holders[change].append(rank)
        for (name, value), ranks in holders.items():
            if value is None:
                self._outdated.add(name)
            else:
                request = own_request(
                    GiveLatest(name, value), tuple(ranks) if len(ranks) < len(self._fleet.ranks) else None
                )
                self._add(_Push(next(self._turns), request, None))

    def _add(self, push: _Push) -> None:
        self._pushes.append(push)
        self._drop_superseded()
        own = [one for one in self._pushes if one.is_kept and not one.is_with_agents]
        room = _OWN_BYTES - sum(one.nbytes for one in own) - sum(one.nbytes for one in self._pushes if one.is_coming)
        if not isinstance(push.request.body, BlobId):
            while room < 0 and own:  # the largest make way, so that a setting is never lost for a table
                own.remove(largest := max(reversed(own), key=lambda one: one.nbytes))
                room += largest.nbytes
                self._free(largest)
        elif push.nbytes <= room:
            push.is_coming = True
            spawn(self._take_over(push, push.request.body))
        elif sum(one.nbytes for one in self._pushes) > _AGENTS_BYTES:
            self._free(push)

    def abandon(self, request_id: str) -> None:
        """Frees what has arrived of a push that was broken off."""
        if all(push.request.id != request_id for push in self._pushes):
            self._fleet.tell_agents(DropBlobs(blobs.PUSHED + request_id))

    async def _take_over(self, push: _Push, blob: BlobId) -> None:
        ranks = push.request.ranks or (0,)
        address = self._fleet.ranks[ranks[0]].blob_store
        with log_errors("keeping a push for replays"):
            parcel = await asyncio.to_thread(
                blobs.fetch, lambda to: Link.dial(to, self._fleet.identity), blob, False, address
            )
            if push.is_with_agents:  # or else it has been freed meanwhile
                push.request = dataclasses.replace(push.request, body=parcel.copy())
            self._fleet.tell_agents(DropBlobs(blob.owner))
        push.is_coming = False

    def _free(self, push: _Push) -> None:
        push.is_kept = False
        if push in self._pinned_pushes:
            return
        if push.is_with_agents:
            self._fleet.tell_agents(DropBlobs(blobs.PUSHED + push.request.id))
        push.request = dataclasses.replace(push.request, body=Parcel(b"", [], {}))

    def _drop_superseded(self) -> None:
        """A push is of no use once later ones have assigned all its names, unless a setup cell came between them."""
        cell_turns, kept = sorted(self._cell_turns.values()), list[_Push]()
        later: defaultdict[tuple[int, ...] | None, set[str]] = defaultdict(set)  # the names, by the ranks that got them
        for push in reversed(self._pushes):
            while cell_turns and cell_turns[-1] > push.turn:
                cell_turns.pop()
                later.clear()
            ranks = push.request.ranks
            if all(name in later[None] or name in later[ranks] for name in push.request.assigns):
                self._free(push)
            else:
                kept.append(push)
                later[ranks].update(push.request.assigns)
        self._pushes = kept[::-1]

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Keeps the present plan for the retries of a run, with the pushes that later ones supersede."""
        self._pinned = self._order()
        self._pinned_pushes = {step for step in self._pinned if isinstance(step, _Push) and step.is_kept}
        try:
            yield
        finally:
            pushes, self._pinned, self._pinned_pushes = self._pinned_pushes, [], set()
            for push in pushes:
                if not push.is_kept:
                    self._free(push)

    def pinned_plan(self, read: Collection[str], protected: Collection[str]) -> list[Step]:
        """The variables that the run doesn't `read` get their latest values, as in any replay."""
        steps = [self._again(step, step in self._pinned_pushes) for step in self._pinned]
        later = [push for push in self._pushes if push not in self._pinned]
        unread = [push for push in later if set(push.request.assigns).isdisjoint(read)]
        left_out = {name for push in later if push not in unread for name in push.request.assigns}
        steps += [self._again(push, push.is_kept) for push in unread]
        steps += [] if all(cell in self._pinned for cell in self.setup_cells) else [wording.LATER_SETUP]
        return _with_note(steps, (self._outdated | left_out).difference(read, protected))

    def plan(self, protected: Collection[str] = ()) -> list[Step]:
        """It ends with a note on the variables that it leaves at earlier values, unless they are `protected`."""
        steps = [self._again(step, isinstance(step, _Push) and step.is_kept) for step in self._order()]
        return _with_note(steps, self._outdated.difference(protected))

    def _order(self) -> list[SetupCell | _Push]:
        """Each cell comes after the pushes that it last ran after. A push that a cell would undo comes again."""
        steps: list[SetupCell | _Push] = []
        sent: set[_Push] = set()
        for cell in self.setup_cells:
            turn, assigned = self._cell_turns[cell], names_in(cell.code)[0]
            due = [push for push in self._pushes if push.turn < turn and push not in sent]
            steps += [*due, cell]
            sent = {push for push in (*sent, *due) if push.turn < turn or assigned.isdisjoint(push.request.assigns)}
        return steps + [push for push in self._pushes if push not in sent]

    def _again(self, push: SetupCell | _Push, is_kept: bool) -> Step:
        if isinstance(push, SetupCell):
            return push
        names = list_some([f"`{name}`" for name in push.request.assigns])
        if not is_kept and push.agents is None:
            return wording.back_at_earlier_values(push.request.assigns)
        if not is_kept:
            limits = f"{format_bytes(_OWN_BYTES)} of small pushes and {format_bytes(_AGENTS_BYTES)} in all"
            return f"Push {names} again: only {limits} are kept for replays."
        if push.is_with_agents and push.agents is not self._fleet.reservation:
            return f"Push {names} again: beyond {format_bytes(_OWN_BYTES)}, pushes are lost with the hosts' machines."
        return dataclasses.replace(push.request, id=new_id(), is_replay=True)


def _with_note(steps: list[Step], outdated: set[str]) -> list[Step]:
    return [*steps, wording.back_at_earlier_values(sorted(outdated))] if outdated else steps
