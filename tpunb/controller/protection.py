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
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import name_ranks
from tpunb.ops.protection import CopyChanges, ExplainNans
from tpunb.protection import catalog, wording
from tpunb.protocol.requests import Outcome
from tpunb.protocol.runs import NotFinite
from tpunb.protocol.setup_cells import names_in
from tpunb.transport.vault import ListVersions

# During a run, copies are at least this far apart, and at least this many times as far as one holds the run up.
_INTERVAL_SECONDS, _INTERVAL_FACTOR = 5.0, 20


class Protection:
    def __init__(self, fleet: Fleet, scheduler: Scheduler, runs: RunManager) -> None:
        self.names: tuple[str, ...] = ()
        self._fleet, self._scheduler, self._runs = fleet, scheduler, runs
        self._during_run: Task | None = None  # the latest copy of that kind
        self._due_at = 0.0
        scheduler.before_finish.append(self._copy_after)

    async def read_catalog(self) -> catalog.Catalog:
        """Asks the agents, so it works while the workers are busy or gone."""
        handles = self._fleet.ranks
        if any(handle.gone for handle in handles):
            return catalog.Catalog(self.names)
        try:
            listings = await asyncio.wait_for(asyncio.gather(*(one.ask(ListVersions()) for one in handles)), 5)
        except (TimeoutError, ConnectionError):
            raise TpunbError("A host doesn't say which copies it has. %tpu_status shows its state.") from None
        return catalog.join(self.names, [(one.position, listing) for one, listing in zip(handles, listings)])

    def _copy_after(self, task: Task, outcome: Outcome) -> None:
        request, is_nested = task.request, bool(self._scheduler.running)
        if not self.names or request.is_replay or not any(reply.wants_copy for reply in outcome.replies.values()):
            return
        if is_nested and not set(self.names) & {*request.assigns, *names_in(request.source or "")[0]}:
            return  # the run's own copies have whatever else it may have changed
        failed = sum(not failure.was_stopped for failure in outcome.failures.values())
        is_uneven = 0 < failed < len(outcome.replies) or outcome.divergence is not None
        op = CopyChanges(self.names, request.id, after_assignment=is_nested, after_uneven_failure=is_uneven)
        copy = task.follower = self._scheduler.submit(own_request(op), is_next=True)
        copy.leader, copy.journal, copy.activity = task, task.journal, "Copying the protected variables."

        def finish(own: Outcome) -> None:
            task.follower = None
            task.journal.notice("")
            warning = "\n".join(filter(None, (outcome.warning, _warning(own))))
            task.finish(dataclasses.replace(outcome, error=outcome.error or own.error, warning=warning))

        copy.on_finish = finish

    def tick(self, now: float) -> None:
        run = self._runs.going
        task = run.task if run else None
        if not (self.names and run and task and task.request.is_run and task.started_at):
            return
        is_due = now > max(self._due_at, task.started_at + _INTERVAL_SECONDS)
        is_free = self._scheduler.running == [task] and not (
            task.pause_wanted or task.stop_wanted or task.interrupted_at
        )
        if not (is_due and is_free) or (self._during_run and not self._during_run.is_finished):
            return
        request = own_request(CopyChanges(self.names, task.request.id, overlaps=True))
        request.between_steps = True
        copy = self._during_run = self._scheduler.submit(request, is_next=True)

        def finish(own: Outcome) -> None:
            ended = time.monotonic()
            self._due_at = ended + max(_INTERVAL_SECONDS, _INTERVAL_FACTOR * (ended - (copy.started_at or ended)))
            if (warning := _warning(own)) and not run.log.is_closed:
                run.log.write({"type": "warning", "about": "copies", "text": warning})

        copy.on_finish = finish

    def pause_at(self, metric: NotFinite) -> None:
        """Pauses the run, and has the hosts look for NaNs before the user is told."""
        task = self._runs.going.task if self._runs.going else None
        if task is None or task.request.id != metric.request_id or task.explain_pause or task.explanation is None:
            return
        value = "NaN" if metric.value != metric.value else f"{metric.value:+}".replace("inf", "Inf")
        headline = f"`{metric.name}` is {value} at step {metric.step:,}, as {name_ranks([metric.rank])} has reported."

        def explain() -> None:
            search = self._scheduler.submit(own_request(ExplainNans(metric.step, self.names)), is_next=True)
            search.journal, search.activity = task.journal, f"{headline} Looking for NaNs."
            search.on_finish = lambda own: self._scheduler.explain_pause(
                task, f"{headline}\n{result_of(own) or ''}".strip()
            )

        if task.paused_cursor is None and not (task.stop_wanted or task.interrupted_at):
            task.explain_pause = explain
            self._scheduler.pause(task)


def _warning(outcome: Outcome) -> str:
    if failures := [failure for failure in outcome.failures.values() if not failure.was_stopped]:
        return f"The protected variables were not copied, and their earlier copies stand: {failures[0].headline}"
    return wording.not_copied(result_of(outcome) or {})
