"""What the controller knows of one rank, and how it reaches the rank's agent."""

from __future__ import annotations

import asyncio
import time
import uuid
from dataclasses import dataclass, field
from typing import TypeVar

from tpunb.guard.deciding.star import Voter
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Address
from tpunb.model.stacks import Stack
from tpunb.model.status import HostUsage
from tpunb.protocol.hosts import ReadStack, ReadUsage
from tpunb.transport.messages import Call
from tpunb.transport.peer import Peer

Result = TypeVar("Result")


@dataclass(frozen=True)
class Loss:
    cause: str
    output: str  # the last that the worker printed
    has_followed_a_peer: bool = False


@dataclass(eq=False)
class RankHandle:
    position: int  # the position of its node among the reservation's nodes
    worker_id: int  # the number of its node within its slice
    slice: int = 0
    local: int = 0  # its number among its node's processes
    ticket: str = field(default_factory=lambda: uuid.uuid4().hex)
    rank: int = -1  # known once the framework has started

    agent: Peer | None = None
    blob_store: Address = ("", 0)
    has_agent: asyncio.Event = field(default_factory=asyncio.Event)
    heard_at: float = field(default_factory=time.monotonic)
    loading_seconds: float = 0.0  # from its latest heartbeat
    gone: bool = False  # its agent has gone, so only a new reservation brings it back

    # Of its present worker.
    voter: Voter | None = None
    has_voter: asyncio.Event = field(default_factory=asyncio.Event)
    loss: Loss | None = None
    last_lines: tuple[str, ...] = ()

    @property
    def ip(self) -> str:
        return self.blob_store[0]

    def admit_agent(self, peer: Peer, blob_store: Address) -> None:
        self.agent, self.blob_store, self.heard_at = peer, blob_store, time.monotonic()
        self.has_agent.set()

    def forget_worker(self) -> None:
        self.loss, self.voter, self.last_lines = None, None, ()
        self.has_voter.clear()

    async def ask(self, call: Call[Result]) -> Result:
        if self.agent is None:
            raise ConnectionError("its agent has not started")
        return await self.agent.call(call)

    async def stack(self) -> Stack:
        try:
            return await asyncio.wait_for(self.ask(ReadStack()), 3)
        except (TimeoutError, ConnectionError, TpunbError):
            return Stack(state="its node doesn't answer")

    async def usage(self) -> HostUsage:
        try:
            return await asyncio.wait_for(self.ask(ReadUsage()), 2)
        except (TimeoutError, ConnectionError, TpunbError):
            return HostUsage()
