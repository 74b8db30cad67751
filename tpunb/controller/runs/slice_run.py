"""A run on the connection's own workers, which may be tried again after the loss of a host."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tpunb.controller.own_requests import own_request, result_of
from tpunb.controller.runs.pins import RunPins
from tpunb.controller.runs.run import ControlledRun
from tpunb.controller.scheduling.scheduler import Scheduler
from tpunb.model.errors import HostLostError, TpunbError
from tpunb.ops.pins import CheckPins
from tpunb.ops.protection import RestoreVariables
from tpunb.output.records import Output, Text, Unfinished
from tpunb.protection import wording
from tpunb.protocol.requests import Earlier, Outcome, Request
from tpunb.run_log.entries import DELAY, Header, dead_thread_entry
from tpunb.transport.messages import as_sendable

_IGNORED_SECONDS = 10.0  # a script's handler may go on after a Stop. From then on, another one ends it by force


class Recovery(NamedTuple):
    """What fresh workers need before a run is tried again."""

    steps: list[Request | str]  # of the replay, with a note for each that can't be done
    has_protected: bool


# Restarts the slice, and tells its argument of each stage.
Recover = Callable[[Callable[[str], None]], Awaitable[Recovery]]


class SliceRun(ControlledRun):
    def __init__(self, header: Header, scheduler: Scheduler, recover: Recover, pins: RunPins) -> None:
        super().__init__(header)
        self._scheduler, self._recover, self._pins = scheduler, recover, pins
        self._restart: asyncio.Future[Recovery] | None = None
        self._is_moved_to_background = False

    def move_to_background(self) -> None:
        """For a run that has paused, and so has let its cell end."""
        if self.task and self.task.paused_cursor is not None and not self.task.request.background:
            self._is_moved_to_background = True
            self._scheduler.move_to_background(self.task)

    def stop(self) -> None:
        super().stop()
        self._stop_waiting_for_restart()
        if task := self.task:
            if not task.poll.decider.has_seen_steps:  # there may never be a boundary
                is_overdue = time.monotonic() - (task.interrupted_at or math.inf) > _IGNORED_SECONDS
                self._scheduler.interrupt(task, force=is_overdue)
            self._scheduler.end_loop(task)

    def interrupt(self, force: bool) -> str:
        self._stop_waiting_for_restart()
        return super().interrupt(force)

    def _stop_waiting_for_restart(self) -> None:
        if self._restart:
            self._restart.cancel()  # the restart itself goes on

    async def drive(self, request: Request, retries: int) -> None:
        """Sees the run through all its attempts."""
        try:
            with self._pins.held_for(self.header["id"]) if retries else contextlib.nullcontext():
                outcome = await self._attempt(request)
                for number in range(1, retries + 1):
                    if not isinstance(outcome.error, HostLostError) or self._must_end:
                        break
                    self._begin_retry(number, cause=str(outcome.error).partition("\n")[0])
                    request.background |= self._is_moved_to_background
                    earlier = Earlier(landmarks=dict(self.landmarks))
                    outcome = await self._retry(
                        dataclasses.replace(request, id=f"{request.id}/{number}", earlier=earlier)
                    )
        except Exception as error:
            outcome = Outcome(error=as_sendable(error))
        self._end(outcome)

    async def _retry(self, request: Request) -> Outcome:
        self.is_recovering = True
        self._restart = asyncio.ensure_future(self._recover(lambda stage: self.journal.notice(f"Restarting. {stage}")))
        try:
            await asyncio.wait([self._restart])
            self.journal.notice("")
            if not self._restart.cancelled() and (failed := await self._prepare(self._restart.result())):
                return failed
        except TpunbError as error:  # another host may be lost during the restart, which costs a retry too
            return Outcome(error=HostLostError(str(error)))
        finally:
            self.is_recovering = False
        return await self._attempt(request)

    async def _prepare(self, recovery: Recovery) -> Outcome | None:
        """Returns the outcome of the first request that fails, other than a push."""
        for step in recovery.steps:
            if isinstance(step, str):
                self.log.write({"type": "warning", "text": step})
                continue
            outcome = await self._attempt(step)
            if outcome.error or (outcome.failures and not step.is_push):
                return outcome
            if outcome.failures:  # as when it refers to a handle, which the restart has lost
                cause = next(iter(outcome.failures.values())).headline
                self.log.write({"type": "warning", "text": wording.not_pushed_again(step.assigns, cause)})
        if recovery.has_protected:
            # If the retry is refused, its protected variables must have their newest values, as after a restart.
            check = await self._attempt(own_request(CheckPins(self.header["id"])))
            if check.error:
                return check
            restore = RestoreVariables() if check.failures else RestoreVariables(is_retry=True, but=self._pins.names)
            outcome = await self._attempt(own_request(restore))
            if outcome.error or outcome.failures:
                return outcome
            if report := result_of(outcome):
                self.log.write({"type": "note", "text": report.note})
            if check.failures:
                return check
        return None

    async def _attempt(self, request: Request) -> Outcome:
        if self._must_end:
            return Outcome()
        finished: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.task = task = self._scheduler.submit(request)
        task.name, task.journal = f"the run {self.name}", self.journal
        task.on_output, task.on_finish = self._log_output, finished.set_result
        task.on_pause = lambda places: self.log.write({"type": "pause", "places": places})
        task.on_delay = lambda text: self.log.write({"type": "warning", "about": DELAY, "text": text})
        try:
            outcome = await finished
        finally:
            self.task = None
        if outcome.note:
            self.log.write({"type": "note", "text": outcome.note})
        if outcome.warning:
            self.log.write({"type": "warning", "about": "copies", "text": outcome.warning})
        for rank, reply in outcome.replies.items():  # only a setup cell's replies carry dead threads
            for death in reply.dead_threads:
                self.log.write(dead_thread_entry(rank, death))
        return outcome

    def _log_output(self, rank: int, records: list[Output]) -> None:
        for record in records:
            if isinstance(record, Text):
                self.log.write({"type": "output", "rank": rank, "lines": record.lines})
            elif isinstance(record, Unfinished):
                self.log.set_unfinished(rank, tuple(line for _, line in record.lines))
