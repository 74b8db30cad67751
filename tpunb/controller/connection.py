"""All that a controller holds for one connection, and the connection's life from its start to its release."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable

from tpunb.controller.fleet.fleet import Fleet
from tpunb.controller.fleet.reservation import FIND_SECONDS, REPLACE_SECONDS, RETRY_SECONDS
from tpunb.controller.health import Health
from tpunb.controller.journal import Journal, Journals
from tpunb.controller.lease import Lease
from tpunb.controller.own_requests import own_request
from tpunb.controller.printing import PrintedArrays
from tpunb.controller.protection import Protection
from tpunb.controller.replays import Replays
from tpunb.controller.runs.manager import RunManager
from tpunb.controller.runs.pins import RunPins
from tpunb.controller.runs.slice_run import Recovery
from tpunb.controller.scheduling.scheduler import Scheduler
from tpunb.controller.topics import TopicHub
from tpunb.controller.widgets import Widgets
from tpunb.model.errors import ConnectError, TpunbError
from tpunb.model.hosts import Address
from tpunb.model.options import ConnectOptions
from tpunb.ops.handles import EndSession
from tpunb.ops.pins import FollowReplayed
from tpunb.output.records import Stage
from tpunb.process.background import log_errors, spawn
from tpunb.process.log import logger
from tpunb.protection import wording
from tpunb.protocol.notebook import Attach, SyncSettings
from tpunb.protocol.requests import Outcome, Replay, Request, blob_owner, new_id
from tpunb.protocol.runs import PINNED
from tpunb.protocol.setup_cells import LATEST_VALUES
from tpunb.transport.blobs import DropBlobs
from tpunb.transport.identity import Identity
from tpunb.transport.messages import as_sendable
from tpunb.transport.peer import Peer

TICK_SECONDS = 0.1
# How long a connection without a name, or without a slice, outlives its notebook's sockets. The gateway normally ends
# it at once. This is longer than a notebook tries to reconnect.
ABSENT_SECONDS = 60.0  # a notebook that is away for longer won't answer a question
ORPHAN_SECONDS = 60.0


class Connection:
    """Use it only on the controller's event loop."""

    def __init__(self, address: Address, identity: Identity) -> None:
        self.lease = Lease()
        self.fleet = Fleet(address, identity)
        self.scheduler = Scheduler(self.fleet)
        self.health = Health(self.fleet, self.scheduler)
        self.topics = TopicHub()
        self.replays = Replays(self.fleet)
        self.pins = RunPins(self.fleet, self.replays)
        self.scheduler.before_finish += [self.replays.note_finished, self.pins.note_finished]
        self.topics.subscribe(LATEST_VALUES, self.replays.note_latest)
        self.topics.subscribe(PINNED, self.pins.note)
        self.runs = RunManager(self.scheduler, self.topics, self._recover, self.pins)
        self.widgets = Widgets(self.topics)
        self.printed = PrintedArrays(self.topics, self.fleet.tell_agents)
        self.journals = Journals()
        self.protection = Protection(self.fleet, self.scheduler, self.runs, self.topics)
        self.health.describe_copies = self._describe_copies
        self.sync_settings: SyncSettings | None = None
        self.is_ending = False
        self._replayed: list[Request] = []  # every fresh worker runs these first; they hold synced code
        self._start: asyncio.Task[None] | None = None
        self._start_id = ""
        self._used_at = self._held_at = time.monotonic()  # the second is when a notebook last held the lease

    # Time.

    async def keep_time(self) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(TICK_SECONDS)
            self.tick(time.monotonic(), slept=time.monotonic() - before)

    def tick(self, now: float, slept: float) -> None:
        """Does the regular work. No part may keep the others from it, least of all from releasing an idle slice."""
        if self.lease.is_held:
            self._held_at = now
        with log_errors("watching the requests"):
            self.scheduler.tick(now)
            self.scheduler.note_attendant(self.lease.session if now - self._held_at < ABSENT_SECONDS else None)
        with log_errors("watching the hosts"):
            self.health.tick(now, slept)
        with log_errors("announcing runs"):
            self.runs.tick(now)
        with log_errors("copying protected variables"):
            self.protection.tick(now)
        with log_errors("announcing widgets"):
            self.widgets.announce()
        with log_errors("checking whether the connection is idle"):
            if self.is_idle(now) and not self.is_ending:
                logger.info("Releasing the connection, as nobody uses it.")
                self.is_ending = True
                spawn(self.end())

    def is_idle(self, now: float) -> bool:
        """Whether the connection has gone unused for too long. Call it regularly, as it also notes each use."""
        outlives_notebook = self.fleet.options.name is not None and self.holds_something
        is_working = bool(self.scheduler.running or self.runs.going)  # a run that waits to be retried counts too
        if self.scheduler.running == [self.scheduler.paused]:
            is_working = False
        if self.lease.is_held or (outlives_notebook and is_working):
            self._used_at = now
        return now - self._used_at > (self.fleet.options.idle if outlives_notebook else ORPHAN_SECONDS)

    @property
    def holds_something(self) -> bool:
        return bool(self.fleet.reservation or self.runs.headers)

    async def end(self) -> None:
        """Releases the slice, and ends this process."""
        self.is_ending = True
        try:
            await self._cancel_start()
            self.scheduler.abandon(ConnectError("The connection was released."))
            await self.fleet.release()
        finally:
            asyncio.get_running_loop().call_later(0.2, os._exit, 0)  # once the notebook has had its answer

    # Notebooks.

    def attach(self, peer: Peer, message: Attach) -> None:
        previous = self.lease.session
        self.lease.take(peer, message.session, message.holder, message.takeover)
        if previous != message.session:
            logger.info("Attached to %s.", message.holder)
            if previous:
                self.end_session(previous)

    def end_session(self, session: str) -> None:
        """Frees what the hosts hold for a notebook that won't come back."""
        self.fleet.tell_agents(DropBlobs(blob_owner(session, "")))
        if self.fleet.info and not self.health.broken:
            self.scheduler.submit(own_request(EndSession(session)))

    # Requests.

    async def check_hosts(self) -> None:
        """Raises if the slice can't take a request now."""
        if (run := self.runs.going) and run.is_recovering:
            raise TpunbError(f"The run {run.name} is restarting the slice after a lost host. Try again in a moment.")
        if self.health.broken:
            raise await self.health.error()
        if self._start:
            raise ConnectError("The slice is still restarting. Try again in a moment, or run %tpu_restart.")
        if self.fleet.info is None:
            raise ConnectError("The slice has no workers, as its last restart didn't finish. Run %tpu_restart.")

    def submit(self, request: Request) -> Journal:
        if request.replay is Replay.INSTEAD_OF_EARLIER:
            self._replayed.clear()
        if request.replay is not Replay.NEVER:
            self._replayed.append(request)
        return self.scheduler.submit(request).journal

    # Starting.

    async def start(self, request_id: str, options: ConnectOptions | None) -> None:
        """Begins to start the slice, or to restart it if `options` is None. Its journal is kept under `request_id`."""
        journal = Journal()
        self.journals.keep(request_id, journal)
        if (run := self.runs.going) and run.is_recovering:
            run.stop()
        await self._cancel_start()
        self.fleet.options = options or self.fleet.options
        self._begin_start(request_id, journal, FIND_SECONDS if options else REPLACE_SECONDS)

    async def interrupt_start(self, request_id: str) -> None:
        if self._start_id == request_id:
            await self._cancel_start()

    def _begin_start(self, request_id: str, journal: Journal, find_seconds: float) -> None:
        self.health.reset()
        self.widgets.note_restart()
        self.printed.note_restart()
        self.fleet.info = None  # at once, or an old worker that dies before the start begins would break the new ones
        self.scheduler.abandon(TpunbError("The slice was restarted while this was running."))
        self._start_id, self._start = request_id, spawn(self._run_start(journal, find_seconds))
        # Also when the task is cancelled before it has begun. A journal keeps its first outcome.
        cancelled = Outcome(error=TpunbError("The start was cancelled by another restart."))
        self._start.add_done_callback(lambda _: journal.finish(cancelled))

    async def _run_start(self, journal: Journal, find_seconds: float) -> None:
        try:
            info = await self.fleet.start(lambda name, detail: journal.add(None, [Stage(name, detail)]), find_seconds)
            logger.info("Started %s on %s (%s).", info.framework, info.name, info.title)
            for request in self._replayed:
                self.scheduler.submit(request)
            self.protection.tell_fresh_workers()
            if names := self.replays.names:
                self.scheduler.submit(own_request(FollowReplayed(names)))
            journal.finish(Outcome())
        except Exception as error:
            logger.warning("The start failed: %s", error)
            journal.finish(Outcome(error=as_sendable(error)))
        finally:
            self._start = None

    async def _cancel_start(self) -> None:
        if start := self._start:
            start.cancel()
            await asyncio.wait([start])
            self._start = None

    async def _recover(self, tell: Callable[[str], None]) -> Recovery:
        """Restarts the slice for a run's retry, and tells of each stage."""
        journal = Journal()
        self._begin_start(new_id(), journal, RETRY_SECONDS)
        page = await journal.read(0, 1)
        while page.outcome is None:
            for _, stage in page.events:
                tell(f"{stage.name}: {stage.detail}" if stage.detail else stage.name)
            page = await journal.read(page.cursor, 1)
        if page.outcome.error:
            raise page.outcome.error
        return Recovery(self.pins.steps(self.protection.names), bool(self.protection.table))

    async def _describe_copies(self) -> str:
        return wording.after_loss(await self.protection.read_catalog())
