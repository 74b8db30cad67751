"""Listens to agents and workers, and notices when one is lost."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from tpunb.controller.fleet.fleet import Fleet
from tpunb.controller.fleet.losses import last_output, report_loss
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.controller.scheduling.scheduler import Scheduler
from tpunb.guard.votes import Offer
from tpunb.model.errors import ConnectError, HostLostError
from tpunb.protocol.requests import Reply
from tpunb.transport.peer import Peer, spawn

SILENT_NODE_SECONDS = 20.0
# Peers of a dead process may die too, and be reported first.
_COLLECT_SECONDS = 0.3


class HostListener:
    """Handles the messages of one member's agent and worker."""

    def __init__(self, member: RankHandle, health: Health, scheduler: Scheduler) -> None:
        self._member, self._health, self._scheduler = member, health, scheduler

    def on_beat(self, _: Peer, loading_seconds: float) -> None:
        self._member.heard_at, self._member.loading_seconds = time.monotonic(), loading_seconds

    def on_output(self, _: Peer, request_id: str, records: list[Any]) -> None:
        self._scheduler.output(self._member, request_id, records)

    def on_done(self, _: Peer, request_id: str, records: list[Any], reply: Reply) -> None:
        if not self._health.broken:
            self._scheduler.done(self._member, request_id, records, reply)

    def on_record(self, _: Peer, request_id: str, entry: dict[str, Any]) -> None:
        self._scheduler.record(self._member, request_id, entry)

    def on_offer(self, _: Peer, request_id: str, offer: tuple) -> None:
        self._scheduler.offer(self._member, request_id, Offer(*offer))

    def on_exited(self, _: Peer, cause: str, output: str) -> None:
        self._health.lose(self._member, cause, output)


class Health:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self.broken = False
        self._fleet, self._scheduler = fleet, scheduler
        self._report: asyncio.Task[HostLostError] | None = None

    def reset(self) -> None:
        if self._report:
            self._report.cancel()
        self.broken, self._report = False, None

    async def error(self) -> HostLostError:
        assert self._report
        return await asyncio.shield(self._report)

    def lose(self, member: RankHandle, cause: str, output: str) -> None:
        if member not in self._fleet.members or member.loss:
            return
        member.loss = cause, output
        if (trouble := self._fleet.trouble) and not trouble.done():
            trouble.set_result(
                ConnectError(
                    f"Worker {member.worker_id} failed while starting: {cause}.{last_output(output)}\n"
                    "Check that host's Python environment, and that no other process holds its chips."
                )
            )
        elif self._fleet.info and not self.broken:
            self.broken = True
            self._report = spawn(self._report_loss(between_cells=not self._scheduler.running))
            self._scheduler.halt()

    def lose_node(self, member: RankHandle, cause: str) -> None:
        member.gone = True
        self.lose(member, cause, "\n".join(member.last_lines))

    async def _report_loss(self, between_cells: bool) -> HostLostError:
        await asyncio.sleep(_COLLECT_SECONDS)
        members, reservation = self._fleet.members, self._fleet.reservation
        for member in [member for member in members if member.gone][:2]:
            cause = await asyncio.to_thread(reservation.cause_of_death, member.position) if reservation else None
            if cause and member.loss:
                member.loss = cause, member.loss[1]
        error = report_loss(members, between_cells)
        self._scheduler.abandon(error)
        return error

    def tick(self, now: float, slept: float) -> None:
        for member in self._fleet.members:
            if slept > 2:  # this process was the one that stood still, as on a laptop that slept
                member.heard_at = now
            if member.agent and not member.gone and now - member.heard_at > SILENT_NODE_SECONDS:
                self.lose_node(member, f"its node has not answered for {SILENT_NODE_SECONDS:.0f} s")
