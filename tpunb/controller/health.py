"""Notices when a host is lost, and stops all work then."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable

from tpunb.controller.fleet.fleet import Fleet
from tpunb.controller.fleet.losses import last_output, report_loss
from tpunb.controller.fleet.rank_handle import Loss, RankHandle
from tpunb.controller.scheduling.scheduler import Scheduler
from tpunb.model.errors import ConnectError, HostLostError
from tpunb.process.background import log_errors, spawn
from tpunb.process.log import logger

SILENT_NODE_SECONDS = 20.0
# Peers of a dead process may die too, and be reported first.
_COLLECT_SECONDS = 0.3


class Health:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self.broken = False  # True from a loss until the next start
        self._fleet, self._scheduler = fleet, scheduler
        self.describe_copies: Callable[[], Awaitable[str]] | None = None  # says what a restart would bring back
        self._report: asyncio.Task[HostLostError] | None = None

    def reset(self) -> None:
        if self._report:
            self._report.cancel()
        self.broken, self._report = False, None

    async def error(self) -> HostLostError:
        """The report of what broke the slice."""
        assert self._report
        return await asyncio.shield(self._report)

    def lose(self, handle: RankHandle, loss: Loss) -> None:
        if handle not in self._fleet.ranks or handle.loss:
            return
        logger.warning("Lost worker %d: %s.", handle.worker_id, loss.cause)
        handle.loss = loss
        if self._fleet.is_starting:
            self._fleet.fail_start(
                ConnectError(
                    f"Worker {handle.worker_id} failed while starting: {loss.cause}.{last_output(loss.output)}\n"
                    "Check that host's Python environment, and that no other process holds its chips."
                )
            )
        elif self._fleet.info and not self.broken:
            self.broken = True
            self._report = spawn(self._report_loss(between_cells=not self._scheduler.running))
            self._scheduler.halt()

    def lose_node(self, handle: RankHandle, cause: str) -> None:
        handle.gone = True
        self.lose(handle, Loss(cause, "\n".join(handle.last_lines)))

    async def _report_loss(self, between_cells: bool) -> HostLostError:
        await asyncio.sleep(_COLLECT_SECONDS)
        with log_errors("asking Ray why an agent has gone"):
            await self._ask_ray_for_causes()
        copies = ""
        with log_errors("asking the agents for their copies"):
            copies = await self.describe_copies() if self.describe_copies else ""
        error = report_loss(self._fleet.ranks, between_cells, copies)
        self._scheduler.abandon(error)
        return error

    async def _ask_ray_for_causes(self) -> None:
        reservation = self._fleet.reservation
        for handle in [handle for handle in self._fleet.ranks if handle.gone][:2]:
            cause = await asyncio.to_thread(reservation.cause_of_death, handle.position) if reservation else None
            if cause and handle.loss:
                handle.loss = dataclasses.replace(handle.loss, cause=cause)

    def tick(self, now: float, slept: float) -> None:
        for handle in self._fleet.ranks:
            if slept > 2:  # this process was the one that stood still, as on a laptop that slept
                handle.heard_at = now
            if handle.agent and not handle.gone and now - handle.heard_at > SILENT_NODE_SECONDS:
                self.lose_node(handle, f"its node has not answered for {SILENT_NODE_SECONDS:.0f} s")
