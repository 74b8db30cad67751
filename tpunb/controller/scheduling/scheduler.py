"""Runs requests in one order on all hosts, and carries their output, offers and interrupts."""

from __future__ import annotations

import asyncio
import functools
import math
import time
import weakref
from collections import deque
from typing import Any

from tpunb.controller.fleet.fleet import Fleet
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.controller.scheduling import watchdog
from tpunb.controller.scheduling.task import Task
from tpunb.guard.decider import Answers, Decider
from tpunb.guard.votes import Boundary, Offer
from tpunb.model.errors import TpunbError
from tpunb.output.records import Text
from tpunb.protocol.requests import Outcome, Reply, Request
from tpunb.transport.link import encode
from tpunb.transport.peer import spawn

# After a refusal, hosts that are still busy get this long to arrive before they are interrupted.
STRAGGLER_SECONDS = 0.7
# A host that hasn't paused this long after an interrupt may be in a native call that needs those that have.
BLOCKED_SECONDS = 12.0


class Scheduler:
    def __init__(self, fleet: Fleet) -> None:
        self.running: list[Task] = []  # the last runs between two steps of the one before
        self.queued: deque[Task] = deque()
        self.worked_at = time.monotonic()
        self._fleet = fleet
        self._cells = 0

    def submit(self, request: Request, session: str) -> Task:
        world_size = len(self._fleet.members)
        self._cells += request.is_cell
        request.number = self._cells
        task = Task(request, session, Decider(request.ranks or range(world_size), world_size))
        task.agreement.at_boundary = functools.partial(self._at_boundary, weakref.proxy(task))
        self.queued.append(task)
        if not self.running:
            self._start_next()
        return task

    def _at_boundary(self, task: Task, preempted: bool) -> Boundary:
        task.has_steps = True
        if task.request.background and self.queued:
            return Boundary(preempted, serving=self._start_next().request.ranks or ())
        return Boundary(preempted, end=task.stop_wanted)

    def _start_next(self) -> Task:
        task = self.queued.popleft()
        self.running.append(task)
        task.started_at = task.moved_at = time.monotonic()
        task.journal.notice("")
        self._tell(task, "request", task.request)
        return task

    def _tell(self, task: Task, method: str, *args: Any) -> None:
        message = encode((None, method, args))
        for rank in task.unfinished:
            self._fleet.members[rank].agent.write(message)

    def find(self, request_id: str) -> Task | None:
        for task in self.running:
            if task.request.id == request_id:
                return task
        return None

    def output(self, member: RankHandle, request_id: str, records: list[Any], wake: bool = True) -> None:
        if records and (task := self.find(request_id)):
            task.journal.add(member.rank, records, wake)
            if task.on_record:
                for record in records:
                    task.on_record(member.rank, record)
            task.moved_at = time.monotonic()
            lines = [line for record in records if isinstance(record, Text) for line in record.lines[-5:]]
            member.last_lines = (*member.last_lines, *lines)[-5:]

    def record(self, member: RankHandle, request_id: str, entry: dict[str, Any]) -> None:
        if (task := self.find(request_id)) and task.on_record:
            task.on_record(member.rank, entry)

    def done(self, member: RankHandle, request_id: str, records: list[Any], reply: Reply) -> None:
        if (task := self.find(request_id)) is None:
            return
        self.output(member, request_id, records, wake=False)  # the other hosts are usually right behind
        task.replies[member.rank] = reply
        self._answer(task.agreement.leave(member.rank, reply.failure is None, time.monotonic()))
        if len(task.replies) == len(task.agreement.ranks):
            self.running.remove(task)
            self.worked_at = time.monotonic()
            task.finish(Outcome(task.replies, task.agreement.divergence))
            if self.queued and not self.running:
                self._start_next()

    def offer(self, member: RankHandle, request_id: str, offer: Offer) -> None:
        if task := self.find(request_id):
            self._answer(task.agreement.offer(member.rank, offer, time.monotonic()))
        elif member.voter:  # the request was abandoned when a host was lost
            member.voter.write(encode(("stop",)))

    def _answer(self, answers: Answers) -> None:
        members = self._fleet.members
        for ranks, answer in answers:
            message = encode(tuple(answer))
            for rank in ranks:
                if voter := members[rank].voter:
                    voter.write(message)

    def interrupt(self, task: Task, force: bool) -> None:
        if task in self.queued:
            self.queued.remove(task)
            task.finish(Outcome())
        elif task in self.running and (force or task.interrupted_at is None):
            task.interrupted_at = task.interrupted_at or time.monotonic()
            task.agreement.interrupting = True
            self._tell(task, "tell", "interrupt", task.request.id, "now" if force else "safe")
            if force:
                self._answer(task.agreement.stop())

    def halt(self) -> None:
        """Stops all work, as it must not go on with a subset of the hosts."""
        for task in self.running:
            self.interrupt(task, force=True)

    def abandon(self, error: TpunbError) -> None:
        for task in (*self.running, *self.queued):
            task.finish(Outcome(error=error))
        self.running, self.queued = [], deque()

    def tick(self, now: float) -> None:
        if not self.running:
            return
        self.worked_at = now
        task = self.running[-1]
        if len(task.agreement.rounds) > 1:
            self._answer(task.agreement.break_cycles())
        if task.agreement.divergence and not task.hurried:
            task.diverged_at = task.diverged_at or now
            if now - task.diverged_at > STRAGGLER_SECONDS:
                task.hurried = True
                self._tell(task, "tell", "interrupt", task.request.id, "soon")
        due = watchdog.is_due(task, now)
        if not due:
            task.journal.notice("")
        blocked = [waiting for waiting in self.queued if now - waiting.moved_at > 2]
        if (due or blocked) and now - task.explained_at > 2:
            task.explained_at = now
            spawn(self._explain(task, due, blocked))

    async def _explain(self, task: Task, due: bool, blocked: list[Task]) -> None:
        members = self._fleet.members
        if due:
            task.journal.notice(await watchdog.explain(task, members))
        if task.agreement.paused and time.monotonic() - (task.interrupted_at or math.inf) > BLOCKED_SECONDS:
            busy = [members[rank].stack() for rank in task.unfinished if rank not in task.agreement.paused]
            if stacks := await asyncio.gather(*busy):
                self._answer(task.agreement.let_catch_up(max(stack.statement for stack in stacks)))
        if blocked:
            places = await watchdog.whereabouts(task, members)
            until = "reach its next step" if task.request.background else "end"
            for waiting in blocked:
                if waiting.started_at is None:
                    waiting.journal.notice(
                        f"Waiting for {task.title} to {until}. If it never will, interrupt, then %tpu_restart."
                        f"\n{places}"
                    )
