"""The controller's hold on one rank."""

from __future__ import annotations

import asyncio
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from tpunb.model.stacks import Stack
from tpunb.transport.peer import Peer


@dataclass(eq=False)
class RankHandle:
    position: int  # of its node, among the reservation's
    worker_id: int
    slice: int = 0
    local: int = 0  # among its node's processes
    ticket: str = field(default_factory=lambda: uuid.uuid4().hex)
    rank: int = -1
    ip: str = ""
    agent: Any = None  # a Peer, once it has called in
    voter: Peer | None = None
    has_agent: asyncio.Event = field(default_factory=asyncio.Event)
    has_voter: asyncio.Event = field(default_factory=asyncio.Event)
    heard_at: float = field(default_factory=time.monotonic)
    loading_seconds: float = 0.0  # the CPU time so far of an install, or of a worker that is importing its framework
    gone: bool = False  # its agent is, so only a new reservation brings it back
    loss: tuple[str, str] | None = None  # the cause, and the last output
    last_lines: tuple[str, ...] = ()

    async def stack(self) -> Stack:
        try:
            return await asyncio.wait_for(self.agent.call("stack"), 3)
        except (TimeoutError, ConnectionError):
            return Stack(state="its node doesn't answer")
