"""A worker's queue of requests, and the running of each."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import queue
from collections import deque
from collections.abc import Callable

from tpunb.guard.interrupts import Urgency
from tpunb.guard.request_state import RequestState
from tpunb.ops.base import Op
from tpunb.ops.context import OpContext, WorkerParts
from tpunb.ops.protection import Undo
from tpunb.process import frames
from tpunb.process.background import log_errors
from tpunb.protection.pinning.replayed import ReplayedVariables
from tpunb.protection.variables.protector import Protector
from tpunb.protocol import pipe
from tpunb.protocol.requests import OWN_SESSION, Reply, Request
from tpunb.runtime.watchers import Watcher
from tpunb.runtime.widgets.relay import HostWidgets
from tpunb.scripts.cell_changes import CellChanges
from tpunb.scripts.leftovers import Leftovers
from tpunb.scripts.running import Scripts
from tpunb.transport.serialization import unwrap, wrap

frames.never_interrupt(__file__)


class Inbox:
    """The listener thread puts requests in and interrupts them. The main thread serves them."""

    def __init__(self, parts: WorkerParts, to_agent: pipe.PipeWriter) -> None:
        self.parts = parts
        self._runtime, self._to_agent = parts.runtime, to_agent
        self._queue: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._states: dict[str, RequestState] = {}  # for each request that is queued or running
        self._pid = os.getpid()
        self._launched = self._runtime.guard.launched = deque()
        self._leftovers = Leftovers(self._runtime, parts.states[ReplayedVariables], self._is_protected)
        parts.states[Leftovers] = self._leftovers
        changes = CellChanges(self._runtime, parts.states[HostWidgets])
        parts.states[Scripts] = Scripts(self._leftovers, changes)
        self._runtime.watchers += [changes, self._leftovers]

    def _is_protected(self, name: str) -> bool:
        protector = self.parts.states.get(Protector)
        return protector is not None and protector.table.key_among_cells(name) is not None

    def put(self, request: Request) -> None:
        self._states[request.id] = RequestState(
            request.id, request.ranks, request.strictness, request.is_run, request.is_attended, request.background
        )
        self._queue.put(request)

    def find(self, request_id: str) -> RequestState | None:
        return self._states.get(request_id)

    def interrupt(self, request_id: str, urgency: Urgency) -> None:
        if state := self._states.get(request_id):
            self._runtime.guard.interrupts.ask(state, urgency)

    @frames.starts_requests
    def serve_next(self, around: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext) -> None:
        """Waits for the next request and runs it, inside `around()`. Another request may be waiting for that."""
        with self._runtime.idleness.lent():
            request = self._queue.get()
        state, interrupts = self._states[request.id], self._runtime.guard.interrupts
        if outer := interrupts.state:
            self._runtime.share_classes(outer)
            state.is_nested = True
        interrupts.switch(state)
        op: Op[object] | None = None
        try:
            op = unwrap(self._runtime.blobs.open(request.body, take=not request.is_push))
            assert op is not None
            self._to_agent.send(pipe.Began(request.id, op.shows_earlier_output))
            with around(), self.parts.states[HostWidgets].serving(request):
                reply = self._run(op, request, state)
        except BaseException as error:
            position = self._runtime.guard.position_of(state, error)
            reply = Reply(failure=self._runtime.failures.describe(error, state), position=position)
        del self._states[request.id]
        if os.getpid() != self._pid:
            os._exit(0)  # a child that user code forked has come to the end of the cell
        if op is None:
            self._to_agent.send(pipe.Began(request.id, shows_earlier_output=False))
        elif op.reports_dead_threads and (deaths := self._runtime.dead_threads.take()):
            reply = dataclasses.replace(reply, dead_threads=deaths)
        if state.refused_arguments or state.wants_copy:
            reply = dataclasses.replace(reply, refused_arguments=state.refused_arguments, wants_copy=state.wants_copy)
        if count := len(self._launched):  # other threads may be adding to it
            reply = dataclasses.replace(reply, launched=tuple(self._launched.popleft() for _ in range(count)))
        self._to_agent.send(pipe.Ended(reply))
        interrupts.switch(outer)

    def _run(self, op: Op[object], request: Request, state: RequestState) -> Reply:
        if self._leftovers.are_any_away and not (request.is_replay or request.session == OWN_SESSION):
            pushed, undone = (op.assigns if op.is_push else ()), (op.names if isinstance(op, Undo) else ())
            self._leftovers.bring_back(op.text, pushed, undone)
        watchers = self._runtime.watchers if op.changes_variables else []  # to which a pause may add one
        for watcher in watchers:
            watcher.before_request(request, state)
        try:
            try:
                state.interruptible = True
                result = state.run(lambda: op.run(OpContext(**vars(self.parts), request=request)))
            finally:
                state.interruptible = False
                self._runtime.share_classes(state)
        except BaseException as error:
            _tell_of_end(watchers, request, state, error)
            raise
        _tell_of_end(watchers, request, state, None)
        if result is None:
            return Reply()
        return Reply(self._runtime.blobs.share(wrap(result), request.blob_owner), exposed=tuple(state.exposed))


def _tell_of_end(watchers: list[Watcher], request: Request, state: RequestState, error: BaseException | None) -> None:
    for watcher in watchers:
        with log_errors("looking for changed variables"):
            watcher.after_request(request, state, error)
