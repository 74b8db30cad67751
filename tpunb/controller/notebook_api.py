"""Answers one socket of a notebook. `protocol/notebook.py` and `protocol/runs.py` describe the calls."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from typing import Any

from tpunb.cluster import reserve
from tpunb.cluster.slices import FoundSlice
from tpunb.controller.connection import Connection
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.controller.runs.job_run import JobRun, find_slice
from tpunb.controller.runs.slice_run import SliceRun
from tpunb.controller.scheduling import watchdog
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import SliceInfo, name_ranks
from tpunb.model.options import ConnectOptions
from tpunb.model.stacks import Stack
from tpunb.model.status import HostStatus, HostUsage
from tpunb.process import log
from tpunb.process.patches import failed_hooks
from tpunb.protocol import hosts, notebook, pausing, runs, widgets
from tpunb.protocol.requests import Request, blob_owner
from tpunb.protocol.setup_cells import SetupCell
from tpunb.run_log.entries import Header
from tpunb.transport.blobs import DropBlobs
from tpunb.transport.messages import handles
from tpunb.transport.peer import Peer

_FIRST_PAGE_SECONDS = 0.03  # most cells end within this time, and so need only one call


class NotebookApi:
    """A call that changes anything first checks that this notebook still holds the lease."""

    def __init__(self, connection: Connection, peer: Peer) -> None:
        self._connection, self._peer = connection, peer
        self._fleet, self._scheduler, self._runs = connection.fleet, connection.scheduler, connection.runs

    def _check_lease(self) -> str:
        return self._connection.lease.check(self._peer)

    # The lease.

    @handles(notebook.CheckLease)
    def check_lease(self, _: notebook.CheckLease) -> None:
        self._check_lease()

    @handles(notebook.Leave)
    async def leave(self, message: notebook.Leave) -> None:
        session = self._check_lease()
        self._connection.lease.leave()
        if message.release:
            await self._connection.end()
        else:
            self._connection.end_session(session)

    @handles(notebook.SetIdleLimit)
    def set_idle_limit(self, message: notebook.SetIdleLimit) -> None:
        self._check_lease()
        self._fleet.options = dataclasses.replace(self._fleet.options, idle=message.seconds)

    # Journals and topics.

    @handles(notebook.ReadJournal)
    async def read_journal(self, message: notebook.ReadJournal) -> notebook.Page:
        run = self._runs.find(message.request_id)
        journal = run.journal if run else self._connection.journals[message.request_id]
        return await journal.read(message.cursor, message.wait)

    @handles(notebook.ReadTopics)
    async def read_topics(self, message: notebook.ReadTopics) -> notebook.Page:
        self._check_lease()  # reading drops what it has passed, which the lease's holder needs
        return await self._connection.topics.read(message.cursor, message.wait)

    @handles(notebook.SendToWorkers)
    async def send_to_workers(self, message: notebook.SendToWorkers) -> None:
        self._check_lease()
        await self._connection.check_hosts()
        self._fleet.tell_agents(hosts.Deliver(message.publication), message.ranks)

    @handles(widgets.ReadWidgets)
    def read_widgets(self, message: widgets.ReadWidgets) -> widgets.WidgetNews:
        self._check_lease()
        return self._connection.widgets.read(message.since)

    # The slice.

    @handles(notebook.StartSlice)
    async def start_slice(self, message: notebook.StartSlice) -> notebook.Page:
        self._check_lease()
        if message.request_id not in self._connection.journals:
            await self._connection.start(message.request_id, message.options)
        return await self._connection.journals[message.request_id].read(0, _FIRST_PAGE_SECONDS)

    @handles(notebook.DescribeSlice)
    def describe_slice(self, message: notebook.DescribeSlice) -> SliceInfo | None:
        info = self._fleet.info
        return info if info and info.start_id != message.known_start else None

    @handles(notebook.ReadOptions)
    def read_options(self, _: notebook.ReadOptions) -> ConnectOptions | None:
        return self._fleet.options if self._connection.holds_something else None

    @handles(notebook.CheckHosts)
    async def check_hosts(self, _: notebook.CheckHosts) -> None:
        await self._connection.check_hosts()

    @handles(notebook.ReadStatus)
    async def read_status(self, _: notebook.ReadStatus) -> notebook.Status:
        handles, info = self._fleet.ranks, self._fleet.info
        usages = await asyncio.gather(*(handle.usage() for handle in handles))
        running, now = self._scheduler.running, time.monotonic()
        busy = {rank for task in running for rank in task.unfinished}
        places = info.hosts if info else ()
        statuses = [
            _host_status(place.host, handle, usage, handle.rank in busy)
            for place, handle, usage in zip(places, handles, usages)
        ]
        ages = [(task.title, now - (task.started_at or now)) for task in running]
        return notebook.Status(statuses, ages, failed_hooks())

    @handles(notebook.ReadStacks)
    async def read_stacks(self, _: notebook.ReadStacks) -> list[Stack]:
        return await asyncio.gather(*(handle.stack() for handle in self._fleet.ranks))

    @handles(notebook.ReadControllerLog)
    def read_controller_log(self, _: notebook.ReadControllerLog) -> str:
        return log.recent()

    @handles(notebook.AskAgent)
    async def ask_agent(self, message: notebook.AskAgent[Any]) -> Any:
        try:
            return await asyncio.wait_for(self._fleet.ranks[message.rank].ask(message.call), message.seconds)
        except (TimeoutError, ConnectionError, IndexError):
            who = name_ranks([message.rank]).capitalize()
            raise TpunbError(f"{who} doesn't answer. %tpu_status shows its state.") from None

    # Requests.

    @handles(notebook.Submit)
    async def submit(self, message: notebook.Submit) -> notebook.Page:
        await self._queue(message.request, keep_journal=True)
        return await self._connection.journals[message.request.id].read(0, _FIRST_PAGE_SECONDS)

    @handles(notebook.Post)
    async def post(self, message: notebook.Post) -> None:
        await self._queue(message.request, message.keep_journal)

    async def _queue(self, request: Request, keep_journal: bool) -> None:
        self._check_lease()
        if request.id in self._connection.journals:  # the notebook has missed the answer, and has sent it again
            return
        await self._connection.check_hosts()
        journal = self._connection.submit(request)
        if keep_journal:
            self._connection.journals.keep(request.id, journal)

    @handles(notebook.Interrupt)
    async def interrupt(self, message: notebook.Interrupt) -> str:
        session = self._check_lease()
        await self._connection.interrupt_start(message.request_id)
        task = self._scheduler.find(message.request_id)
        if run := self._runs.find(message.request_id):
            if places := run.interrupt(message.force):
                return places
            task = run.task
        if task is None:
            return ""
        if task.started_at is None:  # what it waits for may be a cell whose kernel has died
            for other in self._scheduler.running:
                if other.request.session != session and not other.request.background and not other.pause_wanted:
                    self._scheduler.interrupt(other, force=False)
        self._scheduler.interrupt(task, message.force)
        if not message.force:
            return ""
        await asyncio.sleep(0.3)
        return "" if task.is_finished else await watchdog.whereabouts(task, self._fleet.ranks)

    @handles(notebook.Abandon)
    def abandon(self, message: notebook.Abandon) -> None:
        self._fleet.tell_agents(DropBlobs(blob_owner(self._check_lease(), message.request_id)))
        self._connection.replays.abandon(message.request_id)

    @handles(notebook.RememberSetupCell)
    def remember_setup_cell(self, message: notebook.RememberSetupCell) -> None:
        self._check_lease()
        self._connection.replays.remember_cell(message.cell)

    @handles(notebook.ReadReplay)
    def read_replay(self, _: notebook.ReadReplay) -> list[SetupCell | Request | str]:
        return self._connection.replays.plan(self._connection.protection.names)

    @handles(notebook.ReadCopies)
    async def read_copies(self, _: notebook.ReadCopies) -> Any:
        return await self._connection.protection.read_catalog()

    @handles(notebook.RememberSync)
    def remember_sync(self, message: notebook.RememberSync) -> None:
        self._check_lease()
        self._connection.sync_settings = message.settings

    @handles(notebook.ReadSync)
    def read_sync(self, _: notebook.ReadSync) -> notebook.SyncSettings | None:
        return self._connection.sync_settings

    @handles(notebook.FindGoingRun)
    def find_going_run(self, _: notebook.FindGoingRun) -> str | None:
        return run.name if (run := self._runs.going) else None

    # The cluster.

    @handles(notebook.ListSlices)
    async def list_slices(self, message: notebook.ListSlices) -> list[FoundSlice]:
        deadline = time.monotonic() + min(message.wait, 100)
        while True:
            slices = await asyncio.to_thread(reserve.visible_slices)
            are_whole = slices and not any(found.missing for found in slices)
            if are_whole or time.monotonic() >= deadline:
                return slices
            await asyncio.sleep(0.3)

    @handles(notebook.ExamineSlices)
    async def examine_slices(self, message: notebook.ExamineSlices) -> list[notebook.ExaminedSlice]:
        slices = await asyncio.to_thread(reserve.visible_slices)
        return [notebook.ExaminedSlice(found, await reserve.examine(found, message.python)) for found in slices]

    # Runs.

    @handles(runs.CheckNewRun)
    def check_new_run(self, _: runs.CheckNewRun) -> frozenset[str]:
        self._check_lease()
        self._runs.check_free()
        return self._connection.replays.unkept

    @handles(runs.StartRun)
    async def start_run(self, message: runs.StartRun) -> None:
        self._check_lease()
        if self._runs.find(message.request.id) is None:
            await self._connection.check_hosts()
            self._runs.start(message)
            await asyncio.sleep(0)  # so that the run is queued before any later request

    @handles(runs.StopRun)
    def stop_run(self, message: runs.StopRun) -> None:
        self._check_lease()
        self._runs[message.run_id].stop()

    @handles(pausing.PauseRun)
    async def pause_run(self, message: pausing.PauseRun) -> str | None:
        self._check_lease()
        run = self._runs[message.run_id]
        if isinstance(run, JobRun):
            raise TpunbError(f"{run.name} is a Ray Train job, which can't be paused. Run it with tpu.train.")
        if (task := run.task) is None:
            return None if run.log.is_closed else "  all hosts: restarting"
        self._scheduler.pause(task)
        for _ in range(50):
            if task.paused_cursor is not None or task.is_finished:
                return None
            await asyncio.sleep(0.02)
        return await watchdog.whereabouts(task, self._fleet.ranks)

    @handles(pausing.FindPaused)
    def find_paused(self, _: pausing.FindPaused) -> pausing.PausedWork | None:
        if (task := self._scheduler.paused) is None:
            return None
        run, request = self._runs.going, task.request
        is_run = run is not None and run.task is task
        work_id = run.header["id"] if run and is_run else request.id
        return pausing.PausedWork(work_id, is_run, request.background, request.ranks, task.paused_cursor or 0)

    @handles(pausing.Resume)
    def resume(self, message: pausing.Resume) -> None:
        self._check_lease()
        run = self._runs.find(message.id)
        if isinstance(run, SliceRun) and message.in_background:
            run.move_to_background()
        if task := run.task if run else self._scheduler.find(message.id):
            self._scheduler.resume(task)

    @handles(runs.ListRuns)
    def list_runs(self, _: runs.ListRuns) -> list[Header]:
        return self._runs.headers

    @handles(runs.ReadRunLog)
    def read_run_log(self, message: runs.ReadRunLog) -> runs.RunLogPart:
        self._check_lease()  # or two notebooks would append to one file
        return self._runs[message.run_id].log.read(message.offset)

    @handles(runs.FindJobSlice)
    async def find_job_slice(self, message: runs.FindJobSlice) -> FoundSlice:
        return await find_slice(message.options, message.own_slice)

    @handles(runs.StartJob)
    def start_job(self, message: runs.StartJob) -> None:
        if self._runs.find(message.header["id"]) is None:
            self._fleet.options = message.job.options  # with a name, it outlives the notebook
            self._runs.start_job(message, self._fleet.address, self._fleet.identity)

    @handles(runs.ReadJobResult)
    def read_job_result(self, _: runs.ReadJobResult) -> bytes | None:
        return self._runs.job.result


def _host_status(host: int, handle: RankHandle, usage: HostUsage, is_busy: bool) -> HostStatus:
    if handle.loss:
        state = f"lost: {handle.loss.cause}"
    elif usage.is_stopped:
        state = "stopped"
    else:
        state = "busy" if is_busy else "idle"
    load = usage.cpu_percent, usage.ram, usage.ram_total
    devices = usage.devices.used_bytes, usage.devices.capacity, usage.devices.duty_cycle
    return HostStatus(host, handle.rank, state, *load, *devices, usage.failed_hooks)
