"""The reservation, its agents and their workers: starting, restarting and releasing them."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable
from typing import Any

from tpunb.analysis.slices import FoundSlice, choose_slice
from tpunb.cluster.reserve import Reservation, visible_slices
from tpunb.control.member import Member
from tpunb.records.errors import ConnectError, TpunbError
from tpunb.records.hosts import Host, SliceInfo, format_ranges
from tpunb.records.requests import Address, Wanted

FIND_SECONDS = 10.0
REPLACE_SECONDS = 60.0
RETRY_SECONDS = 1800.0  # a preempted slice takes minutes to come back, and nobody may be watching
START_SECONDS = 180.0
OUTPUT_LINES = 4000  # shown from the start of a cell's output, over all hosts
Progress = Callable[[str, str], None]


class Fleet:
    def __init__(self, address: Address, secret: bytes) -> None:
        self.members: list[Member] = []  # by rank, once the workers have joined
        self.info: SliceInfo | None = None
        self.wanted = Wanted()
        self.trouble: asyncio.Future[ConnectError] | None = None  # set while starting
        self.reservation: Reservation | None = None
        self._address, self._secret = address, secret
        self._deadline = 0.0

    async def start(self, progress: Progress, find_seconds: float) -> SliceInfo:
        """Starts fresh workers, on the reserved slice if it is still whole."""
        self.info = None
        timeout = self.wanted.timeout
        self._deadline = time.monotonic() + (timeout or START_SECONDS)
        if self.reservation is None or not await self._stop_workers():
            await self._reserve(progress, timeout or find_seconds)
        self.trouble = asyncio.get_running_loop().create_future()
        try:
            if any(member.agent is None for member in self.members):
                await self._on_all("Starting agents", progress, self._start_agent)
            self.info = await self._start_workers(progress)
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
        members, self.members = self.members, []
        for member in members:
            if member.agent:
                member.agent.close()
        if reservation := self.reservation:
            self.reservation = None
            await asyncio.to_thread(reservation.release)

    async def _reserve(self, progress: Progress, seconds: float) -> None:
        if self.reservation:  # a replacement must be of the same type, but may have another name
            kind = self.reservation.slice.type
            self.wanted = dataclasses.replace(self.wanted, type=kind, topology=kind.topology_name)
        await self.release()
        progress("Finding a slice", "")
        deadline = time.monotonic() + seconds
        while True:
            try:
                found = choose_slice(await asyncio.to_thread(visible_slices), self.wanted)
                self.reservation = Reservation(found)
                if await asyncio.to_thread(self.reservation.wait, 3):
                    break
                await self.release()
                raise ConnectError(
                    f"Slice {found.name} was taken or lost a host while it was being reserved. Try again."
                )
            except ConnectError as error:
                if time.monotonic() > deadline:
                    raise type(error)(f"{error} (Waited {seconds:g} s.)") from None
                progress("Finding a slice", f"{str(error).partition('. ')[0]}; waiting up to {seconds:g} s")
                await asyncio.sleep(0.3)
        progress("Finding a slice", f"reserved {found.name}")
        self._deadline = time.monotonic() + (self.wanted.timeout or START_SECONDS)
        self.members = [Member(position, node.worker_id) for position, node in enumerate(found.nodes)]

    async def _start_agent(self, member: Member) -> None:
        assert self.reservation
        await self.reservation.start_actor(
            member.position, "tpunb.host.agent", "Agent", self._address, self._secret, member.ticket
        )
        while member.agent is None:
            await asyncio.sleep(0.01)

    async def _start_workers(self, progress: Progress) -> SliceInfo:
        assert self.reservation
        wanted, count = self.wanted, len(self.members)
        settings = {"backend": wanted.backend, "head_lines": max(20, min(1000, OUTPUT_LINES // count))}
        # Tracing may iterate over a set of strings, which must then have one order on all hosts.
        env = {"PYTHONHASHSEED": "0"} | wanted.env
        for member in self.members:
            member.loss, member.voter, member.last_lines = None, None, ()
        greetings = await self._on_all(
            "Starting workers", progress, lambda m: m.agent.call("spawn", wanted.python, env, settings)
        )
        ids = {m: int(greetings[m]["process_id"] or m.position) for m in self.members}
        first = min(ids, key=ids.__getitem__)
        coordinator = first.ip, greetings[first]["port"]
        joined = await self._on_all(
            f"Starting {wanted.backend} on all hosts",
            progress,
            lambda m: m.agent.call("ask", "join", coordinator, count, ids[m], self._secret),
        )
        if sorted(answer.rank for answer, _ in joined.values()) != list(range(count)):
            raise ConnectError(
                f"The {count} hosts did not form one slice: their process indices are "
                f"{[answer.rank for answer, _ in joined.values()]}. Check their TPU_* environment variables."
            )
        for member in self.members:
            member.rank = joined[member][0].rank
        self.members.sort(key=lambda member: member.rank)
        info = self._describe(self.reservation.slice, greetings, joined)
        warnings = await self._on_all("Setting up the guard", progress, lambda m: self._adopt(m, info))
        return dataclasses.replace(info, warnings=tuple(set(filter(None, warnings.values()))))

    async def _adopt(self, member: Member, info: SliceInfo) -> str | None:
        warning = await member.agent.call("ask", "adopt", info, self._address, self._secret)
        while member.voter is None:
            await asyncio.sleep(0.01)
        return warning

    def _describe(self, found: FoundSlice, greetings: dict[Member, Any], joined: dict[Member, Any]) -> SliceInfo:
        hosts, devices = [], []
        for member in self.members:
            greeting, (answer, bulk_port), rank = greetings[member], joined[member], member.rank
            hosts.append(
                Host(rank, rank, member.worker_id, greeting["hostname"], member.ip, greeting["pid"], bulk_port)
            )
            for position, device in enumerate(answer.devices):
                coords, core = (device.coords, device.core) if device.coords else found.type.locate(rank, position)
                devices.append(dataclasses.replace(device, coords=coords, core=core))
        return SliceInfo(
            found.name,
            found.type,
            found.simulated,
            answer.framework,
            tuple(hosts),
            tuple(devices),
            self.wanted.name,
        )

    async def _on_all(
        self, stage: str, progress: Progress, act: Callable[[Member], Awaitable[Any]]
    ) -> dict[Member, Any]:
        """Acts on every host at once, since a runtime starts only when all of them do."""
        assert self.trouble
        tasks: dict[asyncio.Future[Any], Member] = {
            asyncio.ensure_future(act(member)): member for member in self.members
        }
        pending: set[asyncio.Future[Any]] = set(tasks)
        try:
            while pending:
                late = format_ranges(tasks[task].worker_id for task in tasks if task in pending)
                progress(stage, f"waiting for worker {late}")
                done, _ = await asyncio.wait(
                    {*pending, self.trouble},
                    timeout=self._deadline - time.monotonic(),
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if self.trouble.done():
                    raise self.trouble.result()
                if not done:
                    raise ConnectError(await self._explain_lateness(stage, [tasks[task] for task in pending]))
                for task in done:
                    if error := task.exception():
                        detail = error if isinstance(error, TpunbError) else f"{type(error).__name__}: {error}"
                        raise ConnectError(f"{stage} failed on worker {tasks[task].worker_id}. {detail}")
                pending -= done
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # marks it as seen
        progress(stage, "")
        return {member: task.result() for task, member in tasks.items()}

    async def _explain_lateness(self, stage: str, late: list[Member]) -> str:
        shown = sorted((member for member in late if member.agent), key=lambda member: member.worker_id)[:8]
        stacks = await asyncio.gather(*(member.stack() for member in shown))
        lines = [
            f"  worker {member.worker_id}: {stack.state or (stack.main[-1] if stack.main else 'starting')}"
            for member, stack in zip(shown, stacks)
        ]
        return "\n".join(
            [
                f"{stage}: worker {format_ranges(member.worker_id for member in late)} did not finish within "
                f"{self.wanted.timeout or START_SECONDS:g} s.",
                *lines,
                "Check that those hosts are up and can reach each other, or allow longer with --timeout SECONDS.",
            ]
        )
