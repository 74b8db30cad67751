"""Runs requests in one order on all hosts, and carries their output and their interrupts."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable

from tpunb.controller.fleet.fleet import Fleet
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.controller.scheduling import audit, pauses, watchdog
from tpunb.controller.scheduling.cell_labels import CellLabels
from tpunb.controller.scheduling.task import Task
from tpunb.controller.scheduling.threads import ThreadWatch
from tpunb.guard.deciding.star import Poll, Voter
from tpunb.guard.interrupts import Urgency
from tpunb.guard.ledger import Ledger
from tpunb.guard.votes import Boundary
from tpunb.model.errors import TpunbError
from tpunb.output.records import Held, Output, Text
from tpunb.process.background import log_errors, spawn
from tpunb.process.log import logger
from tpunb.protocol.hosts import InterruptRequest, RequestDone, RunRequest
from tpunb.protocol.pausing import InBackground, Unattended, WantBoundary
from tpunb.protocol.requests import Outcome, Request
from tpunb.transport.peer import Peer

# After a refusal, hosts that are still busy get this long to arrive before they are interrupted.
STRAGGLER_SECONDS = 0.7
# A host that hasn't paused this long after an interrupt may be in a native call that needs those that have.
BLOCKED_SECONDS = 12.0
_NOTICE_SECONDS = 2.0  # before a queued request says what it waits for, and between two such notices
_LAST_LINES = 5


class Scheduler:
    """One request runs at a time. Others run inside it only if it is paused, or between a background run's steps."""

    def __init__(self, fleet: Fleet) -> None:
        self.running: list[Task] = []  # the outermost first
        self.queued: deque[Task] = deque()
        self.before_finish: list[Callable[[Task, Outcome], None]] = []  # each may give the task a follower
        self._fleet = fleet
        self._cells = CellLabels()
        self._threads: ThreadWatch | None = None  # of the present workers
        self._ledger: Ledger | None = None  # likewise

    def submit(self, request: Request, is_next: bool = False) -> Task:
        if request.source is not None:
            self._cells.assign(request)
        world_size = len(self._fleet.ranks)
        task = Task(request, Poll(request.ranks or range(world_size), world_size, self._voter_of))
        task.poll.on_boundary, task.poll.on_breakpoint = self._on_boundary, lambda: self.pause(task)
        self.queued.insert(0 if is_next else len(self.queued), task)
        self._move_on()
        return task

    def find(self, request_id: str) -> Task | None:
        """The running or queued task of a request."""
        tasks = (task.leader or task for task in (*self.running, *self.queued))
        return next((task for task in tasks if task.request.id == request_id), None)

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
        for task in list(self.running):
            boundary = self._next_boundary(task)
            task.poll.decider.set_next_boundary(boundary)
            self._have_ranks_look_for(task, boundary)
            pauses.announce_if_paused(task)
            task.poll.settle_holding()

    def _next_boundary(self, task: Task) -> Boundary:
        is_held = bool(task.poll.decider.holding.held)
        if is_held and task is not self.running[-1]:
            return Boundary(hold=True)
        may_enter = self.queued and (
            task.request.background or (task.request.is_run and self.queued[0].request.between_steps)
        )
        if self.queued and (is_held or (may_enter and not task.pause_wanted)):
            return Boundary(serving=self.queued[0].request.ranks or (), is_paused=task.pause_wanted)
        return Boundary(end=task.stop_wanted, hold=task.pause_wanted)

    def _have_ranks_look_for(self, task: Task, boundary: Boundary) -> None:
        """Ranks meet by themselves only in a `steps()` loop. Elsewhere they must be asked to."""
        asked_before, task.asked_for = task.asked_for, boundary
        is_wanted = boundary.hold or boundary.serving is not None
        if is_wanted and boundary != asked_before and not task.poll.decider.holding.held:
            self._fleet.tell_agents(WantBoundary(task.request.id, boundary.hold), task.unfinished)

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
        self.resume(task)

    def pause(self, task: Task) -> None:
        if not (task.pause_wanted or task.stop_wanted or task.interrupted_at):
            task.pause_wanted = True
            self._move_on()

    def explain_pause(self, task: Task, explanation: str) -> None:
        """Announces a pause that has waited for this."""
        task.explanation = explanation if task.pause_wanted else ""
        self._move_on()

    def resume(self, task: Task) -> None:
        pauses.lift(task)
        task.moved_at, task.uneven_since = time.monotonic(), None
        self._move_on()

    def move_to_background(self, task: Task) -> None:
        task.request.background = True
        self._fleet.tell_agents(InBackground(task.request.id), task.unfinished)

    def note_attendant(self, session: str | None) -> None:
        """Keeps the requests of all other sessions from waiting for a user."""
        for task in self.running:
            if task.request.is_attended and task.request.session != session:
                task.request.is_attended = False
                self._fleet.tell_agents(Unattended(task.request.id), task.unfinished)

    @property
    def paused(self) -> Task | None:
        return next((task for task in self.running if task.paused_cursor is not None), None)

    # What the hosts send.

    def admit_voter(self, rank: int, peer: Peer) -> None:
        handle = self._fleet.ranks[rank]
        self._threads = self._threads or ThreadWatch(self._fleet.ranks, self._innermost)
        handle.voter = handle.voter or Voter(rank, self._poll_of, self._threads.vote)
        handle.voter.connect(peer)
        handle.has_voter.set()

    def _innermost(self) -> Task | None:
        return self.running[-1] if self.running else None

    def _voter_of(self, rank: int) -> Voter | None:
        return self._fleet.ranks[rank].voter

    def _poll_of(self, request_id: str) -> Poll | None:
        task = self._find_running(request_id)
        return task.poll if task else None

    def output(self, handle: RankHandle, request_id: str, records: list[Output], wake: bool = True) -> None:
        task = self._find_running(request_id)
        if not records or task is None:
            return
        if isinstance(held := records[-1], Held):
            self.output(handle, request_id, records[:-1], wake)
            return pauses.note_place(task, handle.rank, held)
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
        task.replies[handle.rank], handle.last_lines = message.reply, ()
        task.poll.leave(handle.rank, message.reply.failure is None, message.reply.position)
        if len(task.replies) < len(task.poll.decider.ranks):
            return
        self._ledger = self._ledger or Ledger(len(self._fleet.ranks))
        outcome = audit.compare_launches(task, audit.outcome_of(task, len(self._fleet.ranks)), self._ledger)
        # Beside a run, the variables change as soon as the request has ended, and can't be compared.
        if audit.may_have_torn(outcome) and len(task.replies) > 1 and self.running == [task]:
            spawn(self._audit(task, outcome))
        else:
            self._finish(task, outcome)

    async def _audit(self, task: Task, outcome: Outcome) -> None:
        with log_errors("comparing the hosts' variables"):
            outcome = await audit.note_torn_variables(task, outcome, self._fleet.ranks, self._cells.recent_files)
        if task in self.running:
            self._finish(task, outcome)

    def _finish(self, task: Task, outcome: Outcome) -> None:
        self.running.remove(task)
        for listener in self.before_finish:
            with log_errors("ending a request"):
                listener(task, outcome)
        if task.follower is None:
            task.finish(outcome)
        self._move_on()

    # Stopping.

    def interrupt(self, task: Task, force: bool) -> None:
        task = task.follower or task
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
            self.resume(task)

    def _hurry(self, task: Task, urgency: Urgency) -> None:
        self._fleet.tell_agents(InterruptRequest(task.request.id, urgency), task.unfinished)

    def halt(self) -> None:
        """Stops all work, as it must not go on with only some of the hosts."""
        for task in self.running:
            self.interrupt(task, force=True)

    def abandon(self, error: TpunbError) -> None:
        """Ends every request with `error`, without waiting for the hosts."""
        for task in (*self.running, *self.queued):
            task.finish(Outcome({rank: reply for rank, reply in task.replies.items() if reply.failure}, error=error))
        self.running, self.queued, self._threads, self._ledger = [], deque(), None, None

    # Watching.

    def tick(self, now: float) -> None:
        if self._threads:
            self._threads.tick(now)
        task = self._innermost()
        if task is None or not task.unfinished:
            return
        task.poll.end_hopeless_rounds()
        task.poll.settle_holding()
        if task.on_delay and watchdog.should_look_for_delay(task, now):
            spawn(watchdog.look_for_delay(task, self._fleet.ranks))
        if task.poll.decider.holding.held:
            return
        if watchdog.should_look_for_library_waits(task, now):
            task.looked_at = now
            spawn(watchdog.look_for_library_waits(task, self._fleet.ranks))
        if not task.hurried and (divergence := task.poll.decider.divergence):
            task.diverged_at = task.diverged_at or now
            if now - task.diverged_at > STRAGGLER_SECONDS:
                logger.info("Interrupting %s, as its ranks have diverged (%s).", task.title, divergence.reason.name)
                task.hurried = True
                self._hurry(task, Urgency.SOON)
        is_stalled = watchdog.is_stalled(task, now) and not task.activity
        if not is_stalled:
            task.journal.notice(task.activity if now - (task.started_at or now) > _NOTICE_SECONDS else "")
        blocked = [one for one in self.queued if now - one.moved_at > _NOTICE_SECONDS and not one.request.between_steps]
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
