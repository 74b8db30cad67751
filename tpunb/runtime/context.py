"""This process's place in a slice, if it has one."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FrameType
from typing import Any

from tpunb.backends.base import Backend
from tpunb.guard.channel import VoteChannel
from tpunb.guard.guard import Guard, Held
from tpunb.guard.request_state import RequestState
from tpunb.model.errors import TpunbError
from tpunb.model.stacks import Backlog, Stack
from tpunb.process import frames
from tpunb.runtime.assigning.assignments import Assignments
from tpunb.runtime.dead_threads import DeadThreads
from tpunb.runtime.failures import Failures
from tpunb.runtime.frame_variables import Shown
from tpunb.runtime.recorder import Recorder
from tpunb.runtime.watchers import RunFollower, VariableTracker, Watcher
from tpunb.runtime.weights.finding import LatestStep
from tpunb.runtime.zooming.idleness import Idleness
from tpunb.runtime.zooming.snapshots import Snapshots
from tpunb.transport.blobs import LocalBlobs
from tpunb.transport.serialization import share_classes

_current: Runtime | None = None


class Runtime:
    """What the `tpunb.*` calls on a host need. A worker has one, and so has each process of a Ray Train job."""

    def __init__(
        self,
        backend: Backend,
        rank: int,
        hosts: tuple[int, ...],
        votes: VoteChannel,
        blobs: LocalBlobs,
        dead_threads: DeadThreads,
        namespace: dict[str, Any],
    ) -> None:
        self.backend, self.rank, self.blobs, self.dead_threads = backend, rank, blobs, dead_threads
        self.hosts = hosts  # the host of each rank
        self.namespace = namespace  # the variables of cells
        self.guard = Guard(backend, votes, len(hosts))
        self.failures = Failures(backend, namespace)
        self.snapshots = Snapshots()
        self.idleness = Idleness(backend.queue)
        self.watchers: list[Watcher] = []
        self.shown: Shown | None = None  # while a request runs among the variables of another
        self.assignments: Assignments | None = None  # of that request
        self.latest_step = LatestStep()  # of the running request
        self.freed_by_script: set[str] = set()  # the variables that the latest script had left, and so makes again
        self.ranks_on_machine = 1  # which share its memory
        self.device_places: dict[int, Hashable] = {}  # by id; a place stays the same if the hosts are renumbered
        self.serve_next_request: Callable[[], None] | None = None  # only a worker has requests
        self.held_seconds = self.compiled_while_held = 0.0  # which are no part of any step
        # While a run is going:
        self.recorder: Recorder | None = None
        self.follower: RunFollower | None = None
        self.tracker: VariableTracker | None = None
        self.datasets: dict[str, Any] = {}

    def install(self) -> str | None:
        """Makes this the process's runtime, and has the guard see launches. Returns a warning if that falls short."""
        global _current
        _current = self
        if len(self.hosts) == 1:
            return None
        if self.backend.lazy:
            self.backend.lazy.install(self.guard)
        return self.backend.launches.install(self.guard) if self.backend.launches else None

    def origins(self, value: Any, quickly: bool = False) -> Held:
        """The origin of each array in `value` that spans hosts."""
        return self.backend.launches.origins(value, quickly) if self.backend.launches else {}

    def check_same(self, what: str, name: str, value: Any) -> None:
        """Raises on all ranks unless they hold the same arrays in `value`. `what` is the call that needs them to."""
        self.guard.check(what, name, self.origins(value))

    def adopt(self, value: Any) -> None:
        """Names the arrays that all ranks have built for their latest exchange, on whichever threads that was."""
        self.guard.adopt([origin for arrays in self.origins(value).values() for origin in arrays.values()])

    def share_classes(self, state: RequestState) -> None:
        """Has the classes that a request has defined so far count as the same on all hosts."""
        share_classes(self.namespace, state.id, state.classes)

    @property
    def own_recorder(self) -> Recorder | None:
        """The run's recorder. It is None in a cell that runs between two steps, which is no part of the run."""
        state = self.guard.state
        return self.recorder if state is None or state.is_run else None

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Surrounds what happens in the middle of a step, and is no part of it."""
        began, compiled = time.perf_counter(), self.backend.training.compile_seconds()
        try:
            with self.recorder.clock.stopped() if self.recorder else contextlib.nullcontext():
                yield
        finally:
            self.held_seconds += time.perf_counter() - began
            self.compiled_while_held += self.backend.training.compile_seconds() - compiled

    def backlog(self, stack: Stack) -> Backlog | None:
        """What keeps the request waiting for this rank's devices, if anything. Any thread may call this."""
        if (recorder := self.recorder) and (steps := recorder.backlog()):
            return steps
        queue = self.backend.queue
        places = [*stack.main[-1:], *(place for place in stack.main if not place.is_user)]  # it may be in a callback
        return Backlog() if queue and any(map(queue.is_awaited_at, places)) else None

    def is_in_framework(self, frame: FrameType) -> bool:
        """Whether the framework has called this code, as it does a running program's callback."""
        return any(map(self.backend.is_framework, frames.walk(frame)))

    def before_statement(self, code: CodeType) -> None:
        """The shell calls this before each top-level statement of a cell."""
        self.backend.scripts.take_result()  # which has reached its variable
        self.guard.interrupts.before_statement(code.co_names)
        self.failures.note_statement(code)
        if self.assignments:
            self.assignments.before_statement(code)

    def own_thread(self, call: str) -> RequestState:
        """The running request's state. Raises, naming `call`, on any other thread than the request's."""
        if (state := self.guard.state) is None:
            raise TpunbError(f"tpunb.{call} waits for the other hosts, so call it on the cell's own thread.")
        return state

    def note(self, text: str, is_about_variables: bool = False) -> None:
        """Tells the user something that all hosts know. A note about variables ends with the workers."""
        if (recorder := self.own_recorder) is None:
            sys.stdout.write(f"{text}\n")
        elif self.rank == 0:
            recorder.write({"type": "note", "text": text} | ({"about": "variables"} if is_about_variables else {}))


def require_runtime(call: str) -> Runtime:
    """This process's runtime. Raises, naming `call`, in a process that is not on a host."""
    if _current is None:
        raise TpunbError(f"tpunb.{call} works on the hosts. Use it in a %%tpu cell, or under tpu.call or tpu.train.")
    return _current
