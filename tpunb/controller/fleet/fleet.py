"""The reservation, its agents and their workers: starting, restarting and releasing them."""

from __future__ import annotations

import asyncio
import dataclasses
import uuid
from collections.abc import Iterable

from tpunb.cluster.reserve import Reservation
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.controller.fleet.reservation import find_and_reserve
from tpunb.controller.fleet.stages import Progress, Stages
from tpunb.controller.fleet.startup import Startup
from tpunb.model.errors import ConnectError
from tpunb.model.hosts import Address, Naming, SliceInfo
from tpunb.model.options import START_SECONDS, ConnectOptions
from tpunb.process.entry_points import AGENTS
from tpunb.protocol.hosts import StopWorker
from tpunb.transport.identity import Identity
from tpunb.transport.messages import FrameKind, encode

INSTALL_SECONDS = 900.0


class Fleet:
    def __init__(self, address: Address, identity: Identity) -> None:
        self.address, self.identity = address, identity  # how hosts reach the controller
        self.options = ConnectOptions()
        self.reservation: Reservation | None = None
        self.ranks: list[RankHandle] = []  # in the order of their ranks, once the workers have joined
        self.by_ticket: dict[str, RankHandle] = {}
        self.info: SliceInfo | None = None  # while there are workers
        self._stages: Stages | None = None
        self._key = uuid.uuid4().hex[:8]  # names the connection's directories on the hosts

    @property
    def is_starting(self) -> bool:
        return self._stages is not None

    def fail_start(self, error: ConnectError) -> None:
        if self._stages:
            self._stages.fail(error)

    def tell_agents(self, message: object, ranks: Iterable[int] | None = None) -> None:
        """Sends a one-way message to the agents of these ranks, or of all."""
        encoded = encode(message)
        for handle in self.ranks if ranks is None else (self.ranks[rank] for rank in ranks):
            if handle.agent:
                handle.agent.write(FrameKind.ONE_WAY, 0, encoded)

    async def start(self, progress: Progress, find_seconds: float) -> SliceInfo:
        """Starts fresh workers: on the reserved slice if it is still whole, and otherwise on a new one."""
        self.info = None
        if self.reservation is None or self.reservation.is_leaving or not await self._stop_workers():
            await self._reserve(progress, find_seconds)
        assert self.reservation
        patience = self.options.timeout or (INSTALL_SECONDS if self.options.pip else START_SECONDS)
        self._stages = stages = Stages(self.ranks, progress, patience)
        try:
            if any(handle.agent is None for handle in self.ranks):
                await stages.on_all("Starting agents", self._start_agent)
            startup = Startup(self.ranks, self.reservation.slices, self.options, stages)
            self.info = await startup.start_workers(self.address, self.identity)
            Naming.rank = self.info.rank_noun
            return self.info
        except BaseException:
            await self._stop_workers()
            raise
        finally:
            self._stages = None

    async def _stop_workers(self) -> bool:
        """Ends all workers, and returns whether every agent is still there."""
        alive = [handle for handle in self.ranks if handle.agent and not handle.gone]
        calls = (asyncio.wait_for(handle.ask(StopWorker()), 10) for handle in alive)
        errors = await asyncio.gather(*calls, return_exceptions=True)
        return 0 < len(alive) == len(self.ranks) and not any(errors)

    async def release(self) -> None:
        await self._stop_workers()
        handles, self.ranks, self.by_ticket = self.ranks, [], {}
        for handle in handles:
            if handle.agent:
                handle.agent.close()
        if reservation := self.reservation:
            self.reservation = None
            await asyncio.to_thread(reservation.release)

    async def _reserve(self, progress: Progress, seconds: float) -> None:
        if self.reservation:  # a replacement must be of the same type, but may have another name
            kind = self.reservation.slices[0].type
            self.options = dataclasses.replace(self.options, type=kind, topology=kind.topology_name)
        await self.release()
        stage = "Finding a slice"
        progress(stage, "")
        self.reservation = await find_and_reserve(self.options, seconds, lambda news: progress(stage, news))
        slices = self.reservation.slices
        progress(stage, f"reserved {', '.join(found.name for found in slices)}")
        self.ranks = [
            RankHandle(number * len(found.nodes) + node.worker_id, node.worker_id, number, local)
            for number, found in enumerate(slices)
            for node in found.nodes
            for local in range(found.type.devices_per_host if self.options.per_chip else 1)
        ]
        self.by_ticket = {handle.ticket: handle for handle in self.ranks}

    async def _start_agent(self, handle: RankHandle) -> None:
        assert self.reservation
        if handle.local == 0:  # one actor holds all the agents of a node
            per_node = len(self.ranks) // len(self.reservation.nodes)
            on_node = self.ranks[handle.position * per_node : (handle.position + 1) * per_node]
            tickets = [other.ticket for other in on_node]
            await self.reservation.start_actor(handle.position, AGENTS, self.address, self.identity, tickets, self._key)
        await handle.has_agent.wait()
