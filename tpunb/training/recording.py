"""What surrounds a training loop on one rank, under a connection or under Ray Train."""

from __future__ import annotations

import contextlib
import inspect
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from tpunb.guard.request_state import RequestState
from tpunb.process.frames import LeaveStatement
from tpunb.protocol.requests import Earlier
from tpunb.protocol.runs import RunEntry
from tpunb.provenance.hosts import record_machine
from tpunb.run_log.copies import Copies
from tpunb.run_log.entries import dead_thread_entry
from tpunb.runtime.context import Runtime
from tpunb.runtime.recorder import Recorder
from tpunb.training.copying import open_copies
from tpunb.transport.serialization import Parcel, unpack

_LOOK_SECONDS = 0.005
_SHORT_WAIT_SECONDS = 2.0


@contextlib.contextmanager
def recording(
    runtime: Runtime, send: Callable[[RunEntry], None], copies: Copies, earlier: Earlier | None
) -> Iterator[Recorder]:
    """Records the reports, the step times and the dead threads of the code inside it."""
    state = runtime.own_thread("train")
    recorder = Recorder(
        runtime.backend, state.id, runtime.rank, runtime.hosts[runtime.rank], send, earlier or Earlier()
    )
    runtime.recorder = recorder
    runtime.dead_threads.listen(lambda death: recorder.write(dead_thread_entry(runtime.rank, death)))
    copying = contextlib.ExitStack()
    patience = math.inf
    try:
        if copies:
            if runtime.rank == 0:
                recorder.copy = copying.enter_context(open_copies(copies))
            runtime.guard.meet(None, "the start of the run")  # which must fail on all ranks, if that has failed
        if runtime.rank == 0:
            record_machine(recorder.write)
        yield recorder
    except BaseException as error:
        # An error must be shown soon. And without the guard, the queue may hold a program that no other host launched.
        if not (isinstance(error, KeyboardInterrupt) and state.is_guarded):
            patience = _SHORT_WAIT_SECONDS
        raise
    finally:
        state.suspend_loops()
        _wait_for_queued_steps(runtime, recorder, state, patience)
        runtime.dead_threads.take()  # they are in the run's log
        runtime.dead_threads.listen(None)
        runtime.recorder, runtime.datasets = None, {}
        with copying:
            recorder.close(wait=not state.forced)
        if runtime.rank == 0 and (backlog := recorder.backlog()):
            recorder.write(
                {"type": "note", "text": f"The devices went on with {backlog}, which the run doesn't count."}
            )


def _wait_for_queued_steps(runtime: Runtime, recorder: Recorder, state: RequestState, patience: float) -> None:
    """A run is over when the devices have made its steps. A forced interrupt ends the wait."""
    was_interruptible, state.interruptible = state.interruptible, False
    began, has_told = time.monotonic(), False
    while not state.forced and (backlog := recorder.backlog()) and (waited := time.monotonic() - began) < patience:
        if waited > _SHORT_WAIT_SECONDS and not has_told:
            runtime.note(f"When the code ended, the run had to wait for the devices to finish {backlog}.")
            has_told = True
        time.sleep(_LOOK_SECONDS)
    state.interruptible = was_interruptible


def call_loop(function: Parcel) -> Any:
    """Calls a function of no argument or one, as Ray Train does."""
    loop, config = unpack(function, "the training function")
    arguments = [{} if config is None else config] if inspect.signature(loop).parameters else []
    try:
        return loop(*arguments)
    except LeaveStatement:  # Stop has ended the loop that the function ends with
        return None
