"""Decides when protected variables are copied. It is the controller's job, so that it goes on without a notebook."""

from __future__ import annotations

import asyncio
import dataclasses
import time

from tpunb.controller.fleet.fleet import Fleet
from tpunb.controller.own_requests import own_request, result_of
from tpunb.controller.runs.manager import RunManager
from tpunb.controller.scheduling.scheduler import Scheduler
from tpunb.controller.scheduling.task import Task
from tpunb.controller.topics import TopicHub
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import name_ranks
from tpunb.ops.protection import CopyChanges, CopyDuringRun, ExplainNans, TakeOverProtection
from tpunb.protection import catalog
from tpunb.protection.catalog import PROTECTED, Protected, Report
from tpunb.protocol.requests import Outcome
from tpunb.protocol.runs import NOT_FINITE, NotFinite
from tpunb.protocol.setup_cells import names_in
from tpunb.transport.vault import ListVersions

# During a run, copies are at least this far apart, and at least this many times as far as one holds the run up.
_INTERVAL_SECONDS, _INTERVAL_FACTOR = 5.0, 20


class Protection:
    def __init__(self, fleet: Fleet, scheduler: Scheduler, runs: RunManager, topics: TopicHub) -> None:
        self.table: dict[str, Protected] = {}  # as the workers have last told it
        self._fleet, self._scheduler, self._runs = fleet, scheduler, runs
        self._during_run: Task | None = None  # the latest copy of that kind
        self._due_at = 0.0
        self._copied_pause: tuple[str, int] | None = None  # its request, and its number there
        scheduler.before_finish.append(self._copy_after)
        topics.subscribe(PROTECTED, self._take_table)
        topics.subscribe(NOT_FINITE, self.pause_at)

    def _take_table(self, table: dict[str, Protected]) -> None:
        if table != self.table:
            self.table, self._copied_pause = table, None  # so that the run's warnings are brought up to date

    @property
    def names(self) -> list[str]:
        """Those of the cells' variables that are protected."""
        return [one.name for one in self.table.values() if one.scope is None and not one.is_temporary]

    def tell_fresh_workers(self) -> None:
        if self.table:
            self._scheduler.submit(own_request(TakeOverProtection(self.table)))

    async def read_catalog(self) -> catalog.Catalog:
        """Asks the agents, so it works while the workers are busy or gone."""
        handles = self._fleet.ranks
        if any(handle.gone for handle in handles):
            return catalog.Catalog(tuple(self.table.values()))
        try:
            listings = await asyncio.wait_for(asyncio.gather(*(one.ask(ListVersions()) for one in handles)), 5)
        except (TimeoutError, ConnectionError):
            raise TpunbError("A host doesn't say which copies it has. %tpu_status shows its state.") from None
        return catalog.join(self.table, [(one.position, listing) for one, listing in zip(handles, listings)])

    def _copy_after(self, task: Task, outcome: Outcome) -> None:
        request = task.request
        if not any(reply.wants_copy for reply in outcome.replies.values()):
            return
        failed = sum(not failure.was_stopped for failure in outcome.failures.values())
        is_uneven = 0 < failed < len(outcome.replies) or outcome.divergence is not None
        bound, read = (set[str](), set[str]()) if request.is_run else names_in(request.source or "")
        op = CopyChanges(request.id, _source(task), is_uneven, frozenset(bound - read))
        copying = dataclasses.replace(own_request(op), between_steps=request.between_steps)
        copy = task.follower = self._scheduler.submit(copying, is_next=True)
        copy.leader, copy.journal, copy.activity = task, task.journal, "Copying the protected variables."

        def finish(own: Outcome) -> None:
            task.follower, report = None, _report(own)
            task.journal.notice("")
            warning = "\n".join(filter(None, (outcome.warning, report.warning)))
            task.finish(
                dataclasses.replace(outcome, error=outcome.error or own.error, warning=warning, note=report.note)
            )

        copy.on_finish = finish

    def tick(self, now: float) -> None:
        run = self._runs.going
        task = run.task if run else None
        if not (self.table and run and task and task.request.is_run and task.started_at):
            return
        is_free = self._scheduler.running == [task] and not (task.stop_wanted or task.interrupted_at)
        if not is_free or (self._during_run and not self._during_run.is_finished):
            return
        if task.pause_wanted:  # which may be long, and changes nothing by itself
            pause = task.request.id, task.poll.decider.holding.serial
            if task.paused_cursor is None or pause == self._copied_pause:
                return
            self._copied_pause = pause
        elif now <= max(self._due_at, task.started_at + _INTERVAL_SECONDS):
            return
        request = own_request(CopyDuringRun(overlaps=not task.pause_wanted))
        request.between_steps = True
        copy = self._during_run = self._scheduler.submit(request, is_next=True)

        def finish(own: Outcome) -> None:
            ended, report = time.monotonic(), _report(own)
            self._due_at = ended + max(_INTERVAL_SECONDS, _INTERVAL_FACTOR * (ended - (copy.started_at or ended)))
            if report.note and not run.log.is_closed:
                run.log.write({"type": "note", "text": report.note})
            if report.warning and not run.log.is_closed:
                run.log.write({"type": "warning", "about": "copies", "text": report.warning})
            if report.doubt is not None and not run.log.is_closed:
                run.log.write({"type": "warning", "about": "weights without copies", "text": report.doubt})

        copy.on_finish = finish

    def pause_at(self, metric: NotFinite) -> None:
        """Pauses the run, and has the hosts look for NaNs before the user is told."""
        task = self._runs.going.task if self._runs.going else None
        if task is None or task.request.id != metric.request_id or task.explain_pause or task.explanation is None:
            return
        value = "NaN" if metric.value != metric.value else f"{metric.value:+}".replace("inf", "Inf")
        headline = f"`{metric.name}` is {value} at step {metric.step:,}, as {name_ranks([metric.rank])} has reported."

        def explain() -> None:
            search = self._scheduler.submit(own_request(ExplainNans(metric.step)), is_next=True)
            search.journal, search.activity = task.journal, f"{headline} Looking for NaNs."
            search.on_finish = lambda own: self._scheduler.explain_pause(
                task, f"{headline}\n{result_of(own) or ''}".strip()
            )

        if task.paused_cursor is None and not (task.stop_wanted or task.interrupted_at):
            task.explain_pause = explain
            self._scheduler.pause(task)


def _source(task: Task) -> str:
    request = task.request
    if request.is_run or request.source is not None:
        return task.title
    return "a push" if request.is_push else "a call from the notebook"


def _report(outcome: Outcome) -> Report:
    if failures := [failure for failure in outcome.failures.values() if not failure.was_stopped]:
        cause = failures[0].headline
        return Report(warning=f"The protected variables were not copied, and their earlier copies stand: {cause}")
    return result_of(outcome) or Report()
