"""The actor that owns a connection. A notebook only sends it requests and reads their journals."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import resource
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tpunb.cluster import reserve
from tpunb.cluster.doctor.facts import HostFacts
from tpunb.cluster.slices import FoundSlice
from tpunb.controller.fleet.fleet import Fleet
from tpunb.controller.fleet.reservation import FIND_SECONDS, REPLACE_SECONDS, RETRY_SECONDS
from tpunb.controller.host_api import Health, HostListener
from tpunb.controller.journal import Journal
from tpunb.controller.lease import Lease
from tpunb.controller.runs.job_run import JobRun, find_slice
from tpunb.controller.runs.slice_run import RunLog, SliceRun, Spool
from tpunb.controller.scheduling import watchdog
from tpunb.controller.scheduling.scheduler import Scheduler
from tpunb.controller.scheduling.task import Task
from tpunb.controller.tunnel import Tunnels
from tpunb.model.errors import ConnectError, TpunbError
from tpunb.model.hosts import Address, SliceInfo
from tpunb.model.options import ConnectOptions
from tpunb.model.stacks import Stack
from tpunb.output.records import Stage
from tpunb.protocol.requests import Outcome, Request
from tpunb.protocol.setup_cells import SetupCell, remember
from tpunb.run_log.entries import Job
from tpunb.transport.peer import Peer, portable, spawn

TICK_SECONDS = 0.1
_UNREAD_JOURNALS = 1024
_KEPT_JOURNALS = 16  # a notebook whose network dropped asks again for an outcome that it missed


class Controller:
    def __init__(self, ip: str) -> None:
        with contextlib.suppress(ValueError, OSError):  # each rank has two sockets here
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._secret = os.urandom(32)
        self._lease = Lease()
        self._journals: OrderedDict[str, Journal] = OrderedDict()
        self._starting: tuple[str, asyncio.Task[None]] | None = None
        self._setup_cells: list[SetupCell] = []
        self._runs: dict[str, RunLog] = {}
        self._spool = Spool()
        self._code: dict[str, Any] = {}  # all that was synced, as the arguments of one request
        self._tunnels = Tunnels()
        self._ending = False
        listening: Future[Address] = Future()
        threading.Thread(target=asyncio.run, args=(self._serve(ip, listening),), daemon=True).start()
        self._address = listening.result(30)

    # Called through Ray, by a notebook's gateway.

    def contact(self) -> tuple[Address, bytes, int] | None:
        return None if self._ending else (self._address, self._secret, os.getpid())

    def tunnel(self, action: str, *args: Any) -> Any:
        return getattr(self._tunnels, action)(*args)

    async def _serve(self, ip: str, listening: Future[Address]) -> None:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: Peer(self, self._secret), ip, 0, backlog=4096)
        address = ip, server.sockets[0].getsockname()[1]
        self._fleet = Fleet(address, self._secret)
        self._scheduler = Scheduler(self._fleet)
        self._health = Health(self._fleet, self._scheduler)
        listening.set_result(address)
        while True:
            before = time.monotonic()
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            self._scheduler.tick(now)
            self._health.tick(now, now - before)
            idle = now - max(self._lease.held_at, self._scheduler.worked_at)
            # One that never started has nothing worth keeping.
            limit = self._fleet.wanted.idle if self._fleet.reservation or self._runs else 60
            if idle > limit and not self._lease.is_held and not self._ending:
                await self._end()

    async def _end(self) -> None:
        self._ending = True
        await self._cancel_start()
        self._scheduler.abandon(ConnectError("The connection was released."))
        await self._fleet.release()
        asyncio.get_running_loop().call_later(0.2, os._exit, 0)

    # From hosts, once each: their further messages go to a listener.

    def on_agent(self, peer: Peer, ticket: str, ip: str) -> None:
        if (member := self._fleet.by_ticket.get(ticket)) is None:
            return peer.close()
        member.agent, member.ip, member.heard_at = peer, ip, time.monotonic()
        peer.handler = HostListener(member, self._health, self._scheduler)
        peer.on_close = lambda: self._health.lose_node(member, "its node or its agent has gone")
        member.has_agent.set()

    def on_voter(self, peer: Peer, rank: int) -> None:
        member = self._fleet.members[rank]
        member.voter, peer.handler = peer, member.agent.handler
        member.has_voter.set()

    # From the notebook.

    def on_attach(self, peer: Peer, session: str, holder: str, takeover: bool) -> None:
        self._lease.take(peer, session, holder, takeover)

    def on_check(self, peer: Peer) -> None:
        self._lease.check(peer)

    async def on_check_hosts(self, _: Peer) -> None:
        if (run := self._going()) and run.is_recovering:
            raise TpunbError(f"The run {run.name} is restarting the slice after a lost host. Try again in a moment.")
        if self._health.broken:
            raise await self._health.error()
        if self._starting:
            raise ConnectError("The slice is still restarting. Try again in a moment, or run %tpu_restart.")
        if self._fleet.info is None:
            raise ConnectError("The slice has no workers, as its last restart didn't finish. Run %tpu_restart.")

    def on_info(self, _: Peer) -> tuple[SliceInfo | None, list[SetupCell]]:
        return self._fleet.info, self._setup_cells

    def on_wanted(self, _: Peer) -> ConnectOptions | None:
        """None if it holds nothing, as when the notebook that made it died before it could start."""
        return self._fleet.wanted if self._fleet.reservation or self._runs else None

    def on_set_idle(self, _: Peer, seconds: float) -> None:
        self._fleet.wanted = dataclasses.replace(self._fleet.wanted, idle=seconds)

    def on_remember(self, _: Peer, cell: SetupCell) -> None:
        self._setup_cells = remember(self._setup_cells, cell)

    async def on_leave(self, peer: Peer, release: bool) -> None:
        self._lease.check(peer)
        self._lease.let_go()
        if release:
            await self._end()

    def _keep(self, request_id: str, journal: Journal) -> None:
        self._journals[request_id] = journal
        read = [key for key, old in self._journals.items() if old.is_read]
        if len(read) > _KEPT_JOURNALS or len(self._journals) > _UNREAD_JOURNALS:
            del self._journals[read[0] if read else next(iter(self._journals))]

    async def on_start(self, peer: Peer, request_id: str, wanted: ConnectOptions | None, wait: float) -> Any:
        """Starts the slice, or restarts it if `wanted` is None."""
        self._lease.check(peer)
        if request_id not in self._journals:
            self._keep(request_id, journal := Journal())
            if run := self._going():
                run.stop_wanted = run.is_recovering
            await self._cancel_start()
            self._fleet.wanted = wanted or self._fleet.wanted
            self._begin_start(request_id, journal, FIND_SECONDS if wanted else REPLACE_SECONDS)
        return await self.on_read(peer, request_id, 0, wait)

    def _begin_start(self, request_id: str, journal: Journal, find_seconds: float) -> asyncio.Task[None]:
        self._health.reset()
        self._scheduler.abandon(TpunbError("The slice was restarted while this was running."))
        self._starting = request_id, spawn(self._start(journal, find_seconds))
        return self._starting[1]

    async def _start(self, journal: Journal, find_seconds: float) -> None:
        try:
            info = await self._fleet.start(lambda *stage: journal.add(None, [Stage(*stage)]), find_seconds)
            if self._code:
                self._scheduler.submit(Request(os.urandom(8).hex(), "sync", self._code), "")
            journal.finish(Outcome(value=info))
        except Exception as error:
            journal.finish(Outcome(error=portable(error)))
        finally:
            journal.finish(Outcome())
            self._starting = None

    async def _cancel_start(self) -> None:
        if self._starting:
            self._starting[1].cancel()
            await asyncio.wait([self._starting[1]])
            self._starting = None

    async def on_submit(self, peer: Peer, request: Request, wait: float) -> Any:
        """Sending a request twice runs it once."""
        await self.on_post(peer, request, keep_journal=True)
        return await self.on_read(peer, request.id, 0, wait)

    async def on_post(self, peer: Peer, request: Request, keep_journal: bool) -> None:
        """Queues a request without waiting for it."""
        session = self._lease.check(peer)
        if request.id not in self._journals:
            await self.on_check_hosts(peer)
            if request.op == "sync":
                kept = {} if request.args["is_whole"] else self._code["files"]
                files = {name: data for name, data in (kept | request.args["files"]).items() if data is not None}
                self._code = request.args | {"files": files, "is_whole": True}
            journal = self._scheduler.submit(request, session).journal
            if keep_journal:
                self._keep(request.id, journal)

    async def on_read(self, _: Peer, request_id: str, cursor: int, wait: float) -> Any:
        run = self._runs.get(request_id)
        return await (run.journal if run else self._journals[request_id]).read(cursor, wait)

    def _task(self, request_id: str) -> Task | None:
        tasks = (*self._scheduler.running, *self._scheduler.queued)
        return next((task for task in tasks if task.request.id == request_id), None)

    async def on_interrupt(self, peer: Peer, request_id: str, force: bool) -> str:
        """When forced, returns where the hosts are that have still not stopped."""
        session = self._lease.check(peer)
        if self._starting and self._starting[0] == request_id:
            await self._cancel_start()
        if run := self._runs.get(request_id):
            run.stop(force)
            if force and isinstance(run, JobRun):
                return "  all hosts: Ray Train's workers are being ended"
        if (task := run.task if isinstance(run, SliceRun) else self._task(request_id)) is None:
            return ""
        if task.started_at is None:  # what it waits for may be a cell whose kernel has died
            for other in self._scheduler.running:
                if other.session != session and not other.request.background:
                    self._scheduler.interrupt(other, force=False)
        self._scheduler.interrupt(task, force)
        if force:
            await asyncio.sleep(0.3)
        return await watchdog.whereabouts(task, self._fleet.members) if force and not task.is_finished else ""

    async def on_stacks(self, _: Peer) -> list[Stack]:
        return await asyncio.gather(*(member.stack() for member in self._fleet.members))

    async def on_ask(self, _: Peer, rank: int, seconds: float, method: str, *args: Any) -> Any:
        """Puts a question to an agent. It doesn't wait for running work."""
        try:
            return await asyncio.wait_for(self._fleet.members[rank].agent.call(method, *args), seconds)
        except (TimeoutError, ConnectionError, IndexError):
            raise TpunbError(f"Host {rank} doesn't answer. %tpu_status shows its state.") from None

    async def on_status(self, peer: Peer) -> tuple[list[dict[str, Any]], list[tuple[str, float]]]:
        members, now = self._fleet.members, time.monotonic()
        answers = await asyncio.gather(
            *(self.on_ask(peer, rank, 2, "usage") for rank in range(len(members))), return_exceptions=True
        )
        running = self._scheduler.running
        busy, usages = {rank for task in running for rank in task.unfinished}, []
        for member, answer in zip(members, answers):
            state = f"lost: {member.loss[0]}" if member.loss else "busy" if member.rank in busy else "idle"
            usages.append((answer if isinstance(answer, dict) else {}) | {"state": state})
        return usages, [(task.title, now - (task.started_at or now)) for task in running]

    async def on_slices(self, _: Peer, wait: float = 0) -> list[FoundSlice]:
        """Waits so long for every slice to be whole."""
        deadline = time.monotonic() + min(wait, 100)
        while True:
            slices = await asyncio.to_thread(reserve.visible_slices)
            if time.monotonic() >= deadline or (slices and not any(found.missing for found in slices)):
                return slices
            await asyncio.sleep(0.3)

    async def on_examine(self, peer: Peer) -> list[tuple[FoundSlice, dict[int, HostFacts]]]:
        return [(found, await reserve.examine(found)) for found in await self.on_slices(peer)]

    # Runs.

    def _going(self) -> SliceRun | None:
        latest = next(reversed(self._runs.values()), None)
        return latest if isinstance(latest, SliceRun) and not latest.ended else None

    async def on_train(self, peer: Peer, request: Request, header: dict[str, Any], retries: int) -> None:
        session = self._lease.check(peer)
        if request.id not in self._runs:
            await self.on_check_hosts(peer)
            if going := self._going():
                raise TpunbError(
                    f"The run {going.name} is still going. End it with %tpu_stop, or wait with %tpu_watch."
                )
            self._runs[request.id] = run = SliceRun(header, self._spool, self._scheduler)
            spawn(run.drive(request, session, retries, self._recover))
            await asyncio.sleep(0)  # so that it is queued before any later request

    async def _recover(self, tell: Callable[[str], None]) -> list[Request]:
        starting, cursor = self._begin_start("", journal := Journal(), RETRY_SECONDS), 0
        while not starting.done():
            cursor, events, _ = await journal.read(cursor, 1)
            for _, stage in events:
                tell(": ".join(filter(None, (stage.name, stage.detail))))
        if journal.outcome is None or journal.outcome.value is None:
            raise (journal.outcome and journal.outcome.error) or TpunbError("The restart was cancelled.")
        return [Request(os.urandom(8).hex(), "cell", {"code": c.code}, c.ranks, c.guard) for c in self._setup_cells]

    def on_stop_run(self, peer: Peer, run_id: str) -> None:
        self._lease.check(peer)
        self._runs[run_id].stop()

    def on_run_log(self, peer: Peer, run_id: str, offset: int) -> tuple[bytes, bool]:
        self._lease.check(peer)  # or two notebooks would append to one file
        return self._runs[run_id].read(offset)

    def on_run_headers(self, _: Peer) -> list[dict[str, Any]]:
        return [run.header for run in self._runs.values()]

    async def on_job_slice(self, _: Peer, job: Job) -> FoundSlice:
        return await find_slice(job)

    def on_job(self, _: Peer, job: Job, found: FoundSlice, header: dict[str, Any]) -> None:
        if header["id"] not in self._runs:
            self._runs[header["id"]] = run = JobRun(header)
            spawn(run.drive(job, found, self._address, self._secret))

    def on_job_worker(self, peer: Peer, *place: Any) -> int:
        (run,) = self._runs.values()  # each job has a controller of its own
        assert isinstance(run, JobRun)
        return run.admit(peer, *place)
