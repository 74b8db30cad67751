"""What surrounds a training loop on one rank, under a connection or under Ray Train."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from tpunb.process.frames import LeaveStatement
from tpunb.protocol.runs import RunEntry
from tpunb.run_log.copies import Copies
from tpunb.run_log.entries import dead_thread_entry
from tpunb.runtime.context import Runtime
from tpunb.runtime.recorder import Recorder
from tpunb.training.copying import open_copies
from tpunb.transport.serialization import Parcel, unpack


@contextlib.contextmanager
def recording(
    runtime: Runtime, send: Callable[[RunEntry], None], copies: Copies, first_step: int = 0
) -> Iterator[Recorder]:
    """Records the reports, the step times and the dead threads of the code inside it."""
    state = runtime.own_thread("train")
    recorder = Recorder(runtime.backend, state.id, runtime.rank, runtime.hosts[runtime.rank], send, first_step)
    runtime.recorder = recorder
    runtime.dead_threads.listen(lambda death: recorder.write(dead_thread_entry(runtime.rank, death)))
    copying = contextlib.ExitStack()
    try:
        if copies:
            if runtime.rank == 0:
                recorder.copy = copying.enter_context(open_copies(copies))
            runtime.guard.meet(None, "the start of the run")  # which must fail on all ranks, if that has failed
        yield recorder
    finally:
        state.suspend_loops()
        runtime.dead_threads.take()  # they are in the run's log
        runtime.dead_threads.listen(None)
        runtime.recorder, runtime.datasets = None, {}
        with copying:
            recorder.close(wait=not state.forced)


def call_loop(function: Parcel) -> Any:
    """Calls a function of no argument or one, as Ray Train does."""
    loop, config = unpack(function, "the training function")
    arguments = [{} if config is None else config] if inspect.signature(loop).parameters else []
    try:
        return loop(*arguments)
    except LeaveStatement:  # Stop has ended the loop that the function ends with
        return None
