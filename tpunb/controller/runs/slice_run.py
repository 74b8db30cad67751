"""Runs as the controller keeps them: their logs, and their attempts."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from typing import Any

from tpunb.controller.journal import Journal
from tpunb.controller.scheduling.scheduler import Scheduler
from tpunb.controller.scheduling.task import Task
from tpunb.model.errors import HostLostError, TpunbError
from tpunb.output.records import Text
from tpunb.protocol.outcomes import error_for
from tpunb.protocol.requests import Outcome, Request
from tpunb.run_log.entries import dead_thread_entry, encode_entry
from tpunb.transport.peer import portable

_READ_BYTES = 4 * 2**20
# Restarts the slice, tells of its stages, and returns the setup cells.
Recover = Callable[[Callable[[str], None]], Awaitable[list[Request]]]


class Spool:
    """One file for a controller's runs, each of which ends before the next begins."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._unwritten = bytearray()  # while the disk is full

    def write(self, data: bytes) -> None:
        self.size += len(data)
        self._unwritten += data
        with contextlib.suppress(OSError):
            del self._unwritten[: self._file.write(self._unwritten)]

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._file.fileno(), size, offset)
        if len(data) < size:
            data += self._unwritten[offset + len(data) - self._file.tell() :][: size - len(data)]
        return data


class RunLog:
    """All that follows the header, byte for byte as a notebook stores it, so a copy resumes from its size."""

    def __init__(self, header: dict[str, Any], spool: Spool) -> None:
        self.header, self.name = header, header["name"]
        self.journal = Journal()
        self.ended = False
        self.stop_wanted = self.interrupted = False
        self._spool = spool
        self._start = self._end = spool.size

    def write(self, entry: dict[str, Any]) -> None:
        if not self.ended:
            self._spool.write(encode_entry(entry))
            self._end = self._spool.size

    def read(self, offset: int) -> tuple[bytes, bool]:
        """What follows `offset`, and whether that is the last of it."""
        left = max(0, self._end - self._start - offset)
        return self._spool.read(self._start + offset, min(left, _READ_BYTES)), self.ended and left <= _READ_BYTES

    def stop(self, force: bool | None = None) -> None:
        """Ends the loop at its next step. With `force` given, it is an interrupt."""
        self.stop_wanted |= force is None
        self.interrupted |= force is not None

    def end(self, outcome: Outcome, world_size: int) -> None:
        kinds = {reply.failure.kind for reply in outcome.replies.values() if reply.failure}
        clean = not outcome.error and kinds <= {"interrupted", "refused"}
        if clean and self.stop_wanted:
            outcome = Outcome(value=outcome.value)
        error = error_for(outcome, self.interrupted, world_size)
        state = "stopped" if self.stop_wanted else "finished"
        entry: dict[str, Any] = {"type": "end", "time": time.time(), "state": state}
        if error:
            entry["state"] = "interrupted" if self.interrupted else "failed"
            entry |= {"error": type(error).__name__, "message": str(error)}
        self.write(entry)
        self.ended = True
        self.journal.finish(outcome)


class SliceRun(RunLog):
    """A run on the connection's own workers."""

    def __init__(self, header: dict[str, Any], spool: Spool, scheduler: Scheduler) -> None:
        super().__init__(header, spool)
        self.is_recovering = False
        self._scheduler, self._world_size = scheduler, header["ranks"]
        self.task: Task | None = None
        self._restart: asyncio.Future[list[Request]] | None = None

    def stop(self, force: bool | None = None) -> None:
        super().stop(force)
        if self._restart:
            self._restart.cancel()  # only the waiting for it
        if task := self.task:
            task.stop_wanted = self.stop_wanted
            if force is not None or not task.has_steps:
                self._scheduler.interrupt(task, bool(force))

    async def drive(self, request: Request, session: str, retries: int, recover: Recover) -> None:
        try:
            outcome = await self._attempt(request, session)
            for attempt in range(1, retries + 1):
                if not isinstance(outcome.error, HostLostError) or self.stop_wanted or self.interrupted:
                    break
                cause = str(outcome.error).partition("\n")[0]
                self.write({"type": "attempt", "number": attempt, "time": time.time(), "cause": cause})
                outcome = await self._retry(
                    dataclasses.replace(request, id=f"{request.id}/{attempt}"), session, recover
                )
        except Exception as error:
            outcome = Outcome(error=portable(error))
        self.end(outcome, self._world_size)

    async def _retry(self, request: Request, session: str, recover: Recover) -> Outcome:
        self.is_recovering = True
        self._restart = asyncio.ensure_future(recover(lambda stage: self.journal.notice(f"Restarting. {stage}")))
        try:
            await asyncio.wait([self._restart])
            self.journal.notice("")
            for cell in () if self._restart.cancelled() else self._restart.result():
                if (outcome := await self._attempt(cell, session)).error or any(
                    r.failure for r in outcome.replies.values()
                ):
                    return outcome
        except TpunbError as error:  # another host may be lost during the restart, which costs a retry too
            return Outcome(error=HostLostError(str(error)))
        finally:
            self.is_recovering = False
        return await self._attempt(request, session)

    async def _attempt(self, request: Request, session: str) -> Outcome:
        if self.stop_wanted or self.interrupted:
            return Outcome()
        finished: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.task = task = self._scheduler.submit(request, session)
        task.journal, task.on_finish, task.on_record = self.journal, finished.set_result, self._record
        task.name = f"the run {self.name}"
        try:
            outcome = await finished
        finally:
            self.task = None
        for rank, reply in outcome.replies.items():  # of a setup cell that a retry ran again
            for death in reply.dead_threads:
                self.write(dead_thread_entry(rank, death))
        return outcome

    def _record(self, rank: int, record: Any) -> None:
        if isinstance(record, dict):
            self.write(record)
        elif isinstance(record, Text):
            self.write({"type": "output", "rank": rank, "lines": record.lines})
