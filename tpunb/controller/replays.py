"""What a replay does: it runs the setup cells again, and sends again what was pushed, in the order that they had."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
from dataclasses import dataclass

from tpunb.controller.fleet.fleet import Fleet
from tpunb.controller.scheduling.task import Task
from tpunb.model.units import format_bytes, list_some
from tpunb.process.background import log_errors, spawn
from tpunb.protocol.requests import Outcome, Request, new_id
from tpunb.protocol.setup_cells import SetupCell, names_in, remember
from tpunb.transport import blobs
from tpunb.transport.blobs import BlobId, DropBlobs
from tpunb.transport.link import Link

_OWN_BYTES = 64 << 20  # of pushes are kept here, and so outlive a node
_AGENTS_BYTES = 2 << 30  # beyond that, they stay with the agents, up to this much

Step = SetupCell | Request | str  # the last is a note on a push that can't be sent again


@dataclass(eq=False)
class _Push:
    turn: int  # its place among all pushes and setup cells
    request: Request
    agents: object  # the reservation whose agents have its blob
    is_kept: bool = True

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

    def remember_cell(self, cell: SetupCell) -> None:
        self.setup_cells = remember(self.setup_cells, cell)
        turns = self._cell_turns | {cell: next(self._turns)}
        self._cell_turns = {one: turns[one] for one in self.setup_cells}
        self._drop_superseded()

    def note_finished(self, task: Task, outcome: Outcome) -> None:
        if not task.request.is_push or task.request.is_replay:
            return
        push = _Push(next(self._turns), task.request, self._fleet.reservation)
        if outcome.failures:
            return self._free(push)
        self._pushes.append(push)
        self._drop_superseded()
        if (
            push.is_with_agents
            and sum(one.nbytes for one in self._pushes if not one.is_with_agents) + push.nbytes <= _OWN_BYTES
        ):
            spawn(self._take_over(push))
        elif push.is_with_agents and sum(one.nbytes for one in self._pushes) > _AGENTS_BYTES:
            self._free(push)

    def abandon(self, request_id: str) -> None:
        """Frees what has arrived of a push that was broken off."""
        if all(push.request.id != request_id for push in self._pushes):
            self._fleet.tell_agents(DropBlobs(blobs.PUSHED + request_id))

    async def _take_over(self, push: _Push) -> None:
        blob, ranks = push.request.body, push.request.ranks or (0,)
        assert isinstance(blob, BlobId)
        address = self._fleet.ranks[ranks[0]].blob_store
        with log_errors("keeping a push for replays"):
            parcel = await asyncio.to_thread(
                blobs.fetch, lambda to: Link.dial(to, self._fleet.identity), blob, False, address
            )
            push.request = dataclasses.replace(push.request, body=parcel.copy())
            self._fleet.tell_agents(DropBlobs(blob.owner))

    def _free(self, push: _Push) -> None:
        push.is_kept = False
        self._fleet.tell_agents(DropBlobs(blobs.PUSHED + push.request.id))

    def _drop_superseded(self) -> None:
        """A push is of no use once later ones have assigned all its names, unless a setup cell came between them."""
        cell_turns, kept = sorted(self._cell_turns.values()), list[_Push]()
        for push in reversed(self._pushes):
            until = next((turn for turn in cell_turns if turn > push.turn), float("inf"))
            later = (
                one.request for one in kept if one.turn < until and one.request.ranks in (None, push.request.ranks)
            )
            if set(push.request.assigns) <= {name for request in later for name in request.assigns}:
                self._free(push)
            else:
                kept.append(push)
        self._pushes = kept[::-1]

    def plan(self) -> list[Step]:
        """Each cell comes after the pushes that it last ran after. A push that a cell would undo comes again."""
        steps: list[SetupCell | _Push] = []
        sent: set[_Push] = set()
        for cell in self.setup_cells:
            turn, assigned = self._cell_turns[cell], names_in(cell.code)[0]
            due = [push for push in self._pushes if push.turn < turn and push not in sent]
            steps += [*due, cell]
            sent = {push for push in (*sent, *due) if push.turn < turn or assigned.isdisjoint(push.request.assigns)}
        steps += [push for push in self._pushes if push not in sent]
        return [step if isinstance(step, SetupCell) else self._again(step) for step in steps]

    def _again(self, push: _Push) -> Request | str:
        names = list_some([f"`{name}`" for name in push.request.assigns])
        if not push.is_kept:
            return f"Push {names} again: only {format_bytes(_AGENTS_BYTES)} of pushes are kept for replays."
        if push.is_with_agents and push.agents is not self._fleet.reservation:
            return f"Push {names} again: beyond {format_bytes(_OWN_BYTES)}, pushes are lost with the hosts' machines."
        return dataclasses.replace(push.request, id=new_id(), is_replay=True)
