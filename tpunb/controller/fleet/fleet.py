"""The reservation, its agents and their workers: starting, restarting and releasing them."""

from __future__ import annotations

import asyncio
import dataclasses
import statistics
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from tpunb.cluster.reserve import Reservation
from tpunb.controller.fleet import reservation, startup
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.model.errors import ConnectError, TpunbError
from tpunb.model.hosts import Address, Naming, SliceInfo, format_ranges
from tpunb.model.options import START_SECONDS, ConnectOptions
from tpunb.model.patience import Patience

INSTALL_SECONDS = 900.0
Progress = Callable[[str, str], None]


def _measure_progress(late: list[RankHandle]) -> tuple[int, int]:
    """Changes when a host finishes a stage, or when the others have spent another 0.25 s of CPU time on loading."""
    return len(late), int(4 * statistics.fmean([member.loading_seconds for member in late] or [0]))


class Fleet:
    def __init__(self, address: Address, secret: bytes) -> None:
        self.members: list[RankHandle] = []  # by rank, once the workers have joined
        self.by_ticket: dict[str, RankHandle] = {}
        self.info: SliceInfo | None = None
        self.wanted = ConnectOptions()
        self.trouble: asyncio.Future[ConnectError] | None = None  # set while starting
        self.reservation: Reservation | None = None
        self.address, self.secret = address, secret
        self.key = uuid.uuid4().hex[:8]

    @property
    def _patience(self) -> float:
        return self.wanted.timeout or (INSTALL_SECONDS if self.wanted.pip else START_SECONDS)

    async def start(self, progress: Progress, find_seconds: float) -> SliceInfo:
        """Starts fresh workers, on the reserved slice if it is still whole."""
        self.info = None
        if self.reservation is None or not await self._stop_workers():
            await self._reserve(progress, find_seconds)
        self.trouble = asyncio.get_running_loop().create_future()
        try:
            if any(member.agent is None for member in self.members):
                await self._on_all("Starting agents", progress, self._start_agent)
            self.info = await startup.start_workers(self, lambda stage, act: self._on_all(stage, progress, act))
            Naming.rank = self.info.rank_noun
            return self.info
        except BaseException:
            await self._stop_workers()
            raise
        finally:
            self.trouble = None

    async def _stop_workers(self) -> bool:
        """Whether every agent is still there."""
        alive = [member for member in self.members if member.agent and not member.gone]
        calls = (asyncio.wait_for(member.agent.call("kill"), 10) for member in alive)
        results = await asyncio.gather(*calls, return_exceptions=True)
        return 0 < len(alive) == len(self.members) and not any(results)

    async def release(self) -> None:
        await self._stop_workers()
        members, self.members, self.by_ticket = self.members, [], {}
        for member in members:
            if member.agent:
                member.agent.close()
        if reservation := self.reservation:
            self.reservation = None
            await asyncio.to_thread(reservation.release)

    async def _reserve(self, progress: Progress, seconds: float) -> None:
        if self.reservation:  # a replacement must be of the same type, but may have another name
            kind = self.reservation.slices[0].type
            self.wanted = dataclasses.replace(self.wanted, type=kind, topology=kind.topology_name)
        await self.release()
        progress(stage := "Finding a slice", "")
        self.reservation = await reservation.find(self.wanted, seconds, lambda news: progress(stage, news))
        slices = self.reservation.slices
        progress(stage, f"reserved {', '.join(found.name for found in slices)}")
        self.members = [
            RankHandle(number * len(found.nodes) + node.worker_id, node.worker_id, number, local)
            for number, found in enumerate(slices)
            for node in found.nodes
            for local in range(found.type.devices_per_host if self.wanted.per_chip else 1)
        ]
        self.by_ticket = {member.ticket: member for member in self.members}

    async def _start_agent(self, member: RankHandle) -> None:
        assert self.reservation
        if member.local == 0:
            count = len(self.members) // len(self.reservation.nodes)
            tickets = [other.ticket for other in self.members[member.position * count : (member.position + 1) * count]]
            args = self.address, self.secret, tickets, self.key
            await self.reservation.start_actor(member.position, "tpunb.agent.agent", "Agents", *args)
        await member.has_agent.wait()

    async def _on_all(
        self, stage: str, progress: Progress, act: Callable[[RankHandle], Awaitable[Any]]
    ) -> dict[RankHandle, Any]:
        """Acts on every host at once, since a runtime starts only when all of them do."""
        assert self.trouble
        tasks: dict[asyncio.Future[Any], RankHandle] = {
            asyncio.ensure_future(act(member)): member for member in self.members
        }
        everyone: asyncio.Future[Any] = asyncio.gather(*tasks)  # ends at the first error
        everyone.add_done_callback(lambda _: everyone.cancelled() or everyone.exception())  # marks it as seen
        patience = Patience(self._patience)
        try:
            while not everyone.done():
                late = [member for task, member in tasks.items() if not task.done()]
                if patience.has_run_out(_measure_progress(late)):
                    raise ConnectError(await self._explain_lateness(stage, late))
                progress(stage, f"waiting for worker {format_ranges(member.worker_id for member in late)}")
                await asyncio.wait({everyone, self.trouble}, timeout=0.25, return_when=asyncio.FIRST_COMPLETED)
                if self.trouble.done():
                    raise self.trouble.result()
            for task, member in tasks.items():
                if task.done() and (error := task.exception()):
                    detail = error if isinstance(error, TpunbError) else f"{type(error).__name__}: {str(error)[-700:]}"
                    raise ConnectError(f"{stage} failed on worker {member.worker_id}. {detail}")
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # marks it as seen
        progress(stage, "")
        return {member: task.result() for task, member in tasks.items()}

    async def _explain_lateness(self, stage: str, late: list[RankHandle]) -> str:
        shown = sorted((member for member in late if member.agent), key=lambda member: member.worker_id)[:8]
        stacks = await asyncio.gather(*(member.stack() for member in shown))
        lines = [
            f"  worker {member.worker_id}: {stack.state or (stack.main[-1] if stack.main else 'starting')}"
            for member, stack in zip(shown, stacks)
        ]
        return "\n".join(
            [
                f"{stage}: worker {format_ranges(member.worker_id for member in late)} did not finish within "
                f"{self._patience:g} s of the last sign of progress.",
                *lines,
                "Check that those hosts are up and can reach each other, or allow longer with --timeout SECONDS.",
            ]
        )
