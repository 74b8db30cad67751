"""Runs requests in one order on all hosts, and carries their output and their interrupts."""

from __future__ import annotations

import asyncio
import time
from collections import deque

from tpunb.controller.fleet.fleet import Fleet
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.controller.scheduling import watchdog
from tpunb.controller.scheduling.task import Task
from tpunb.guard.interrupts import Urgency
from tpunb.guard.star import Poll, Voter
from tpunb.guard.votes import Boundary
from tpunb.model.errors import TpunbError
from tpunb.output.records import Output, Text
from tpunb.process.background import spawn
from tpunb.process.log import logger
from tpunb.protocol.hosts import InterruptRequest, RequestDone, RunRequest
from tpunb.protocol.requests import Outcome, Request
from tpunb.transport.peer import Peer

# After a refusal, hosts that are still busy get this long to arrive before they are interrupted.
STRAGGLER_SECONDS = 0.7
# A host that hasn't paused this long after an interrupt may be in a native call that needs those that have.
BLOCKED_SECONDS = 12.0
_NOTICE_SECONDS = 2.0  # before a queued request says what it waits for, and between two such notices
_LAST_LINES = 5


class Scheduler:
    """One request runs at a time. Only a background run lets another run inside it, between two of its steps."""

    def __init__(self, fleet: Fleet) -> None:
        self.running: list[Task] = []  # the outermost first
        self.queued: deque[Task] = deque()
        self._fleet = fleet
        self._cells = 0

    def submit(self, request: Request) -> Task:
        if request.source is not None:
            self._cells += 1
            request.number = self._cells
        world_size = len(self._fleet.ranks)
        task = Task(request, Poll(request.ranks or range(world_size), world_size, self._voter_of))
        task.poll.on_boundary = self._on_boundary
        self.queued.append(task)
        self._move_on()
        return task

    def find(self, request_id: str) -> Task | None:
        """The running or queued task of a request."""
        return self._find_running(request_id) or next((t for t in self.queued if t.request.id == request_id), None)

    def _find_running(self, request_id: str) -> Task | None:
        for task in self.running:
            if task.request.id == request_id:
                return task
        return None

    # The order of work.

    def _move_on(self) -> None:
        """Starts the next request if none is running, and tells each running one what to do at its next step."""
        if self.queued and not self.running:
            self._start_next()
        for task in self.running:
            if task.request.background and self.queued:
                task.poll.decider.set_next_boundary(Boundary(serving=self.queued[0].request.ranks or ()))
            else:
                task.poll.decider.set_next_boundary(Boundary(end=task.stop_wanted))

    def _on_boundary(self, boundary: Boundary) -> None:
        if boundary.serving is not None:  # the ranks now wait for the request at the head of the queue
            self._start_next()
            self._move_on()

    def _start_next(self) -> None:
        task = self.queued.popleft()
        self.running.append(task)
        task.started_at = task.moved_at = time.monotonic()
        task.journal.notice("")
        self._fleet.tell_agents(RunRequest(task.request), task.request.ranks)

    def end_loop(self, task: Task) -> None:
        """Has the task's `steps()` loop end at its next boundary."""
        task.stop_wanted = True
        self._move_on()

    # What the hosts send.

    def admit_voter(self, rank: int, peer: Peer) -> None:
        handle = self._fleet.ranks[rank]
        handle.voter = handle.voter or Voter(rank, self._poll_of)
        handle.voter.connect(peer)
        handle.has_voter.set()

    def _voter_of(self, rank: int) -> Voter | None:
        return self._fleet.ranks[rank].voter

    def _poll_of(self, request_id: str) -> Poll | None:
        task = self._find_running(request_id)
        return task.poll if task else None

    def output(self, handle: RankHandle, request_id: str, records: list[Output], wake: bool = True) -> None:
        task = self._find_running(request_id)
        if not records or task is None:
            return
        if not task.request.background:  # nobody reads that journal; the run's log has its output
            task.journal.add(handle.rank, records, wake)
        if task.on_output:
            task.on_output(handle.rank, records)
        task.moved_at = time.monotonic()
        lines = [line for record in records if isinstance(record, Text) for line in record.lines[-_LAST_LINES:]]
        handle.last_lines = (*handle.last_lines, *lines)[-_LAST_LINES:]

    def done(self, handle: RankHandle, message: RequestDone) -> None:
        if (task := self._find_running(message.request_id)) is None:
            return
        self.output(handle, message.request_id, message.records, wake=False)  # the other hosts are usually right behind
        task.replies[handle.rank] = message.reply
        task.poll.leave(handle.rank, finished=message.reply.failure is None)
        if len(task.replies) == len(task.poll.decider.ranks):
            self.running.remove(task)
            task.finish(Outcome(task.replies, task.poll.decider.divergence))
            self._move_on()

    # Stopping.

    def interrupt(self, task: Task, force: bool) -> None:
        if task in self.queued:
            self.queued.remove(task)
            task.finish(Outcome())
            self._move_on()
        elif task in self.running and (force or task.interrupted_at is None):
            logger.info("Interrupting %s%s.", task.title, " by force" if force else "")
            task.interrupted_at = task.interrupted_at or time.monotonic()
            task.poll.decider.interrupt()
            self._hurry(task, Urgency.NOW if force else Urgency.SAFE)
            if force:
                task.poll.stop()

    def _hurry(self, task: Task, urgency: Urgency) -> None:
        self._fleet.tell_agents(InterruptRequest(task.request.id, urgency), task.unfinished)

    def halt(self) -> None:
        """Stops all work, as it must not go on with only some of the hosts."""
        for task in self.running:
            self.interrupt(task, force=True)

    def abandon(self, error: TpunbError) -> None:
        """Ends every request with `error`, without waiting for the hosts."""
        for task in (*self.running, *self.queued):
            task.finish(Outcome(error=error))
        self.running, self.queued = [], deque()

    # Watching.

    def tick(self, now: float) -> None:
        if not self.running:
            return
        task = self.running[-1]
        task.poll.break_cycles()
        if not task.hurried and (divergence := task.poll.decider.divergence):
            task.diverged_at = task.diverged_at or now
            if now - task.diverged_at > STRAGGLER_SECONDS:
                logger.info("Interrupting %s, as its ranks have diverged (%s).", task.title, divergence.reason.name)
                task.hurried = True
                self._hurry(task, Urgency.SOON)
        is_stalled = watchdog.is_stalled(task, now)
        if not is_stalled:
            task.journal.notice("")
        blocked = [waiting for waiting in self.queued if now - waiting.moved_at > _NOTICE_SECONDS]
        if (is_stalled or blocked) and now - task.explained_at > _NOTICE_SECONDS:
            task.explained_at = now
            spawn(self._explain(task, is_stalled, blocked))

    async def _explain(self, task: Task, is_stalled: bool, blocked: list[Task]) -> None:
        if is_stalled:
            task.journal.notice(await watchdog.explain(task, self._fleet.ranks))
        if task.interrupted_at and time.monotonic() - task.interrupted_at > BLOCKED_SECONDS:
            await self._unblock(task)
        if blocked:
            places = await watchdog.whereabouts(task, self._fleet.ranks)
            until = "reach its next step" if task.request.background else "end"
            text = f"Waiting for {task.title} to {until}. If it never will, interrupt, then %tpu_restart.\n{places}"
            for waiting in blocked:
                if waiting.started_at is None:
                    waiting.journal.notice(text)

    async def _unblock(self, task: Task) -> None:
        """Resumes the paused ranks that a rank in a native call may be waiting for."""
        paused = task.poll.decider.paused
        busy = [self._fleet.ranks[rank] for rank in task.unfinished if rank not in paused]
        if paused and busy:
            stacks = await asyncio.gather(*(handle.stack() for handle in busy))
            task.poll.let_catch_up(max(stack.statement for stack in stacks))
