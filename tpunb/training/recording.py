"""One attempt at a run, on one rank."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tpunb.protocol.requests import Request
from tpunb.run_log.entries import DatasetSource, dead_thread_entry
from tpunb.run_log.recorder import Recorder
from tpunb.runtime.context import Runtime
from tpunb.runtime.handles import held
from tpunb.training import datasets
from tpunb.transport.serialization import Parcel, unpack

if TYPE_CHECKING:
    from tpunb.worker.main import Worker


@contextlib.contextmanager
def recording(runtime: Runtime, send: Callable[[dict[str, Any]], None], first_step: int = 0) -> Iterator[None]:
    activation = runtime.own_thread("train")
    runtime.recorder = Recorder(runtime.backend, runtime.rank, runtime.hosts[runtime.rank], send, first_step)
    runtime.dead_threads.listen(lambda death: send(dead_thread_entry(runtime.rank, death)))
    try:
        yield
    finally:
        runtime.dead_threads.take()  # they are in the run's log
        runtime.dead_threads.listen(None)
        recorder, runtime.recorder, runtime.datasets = runtime.recorder, None, {}
        recorder.close(wait=not activation.forced)


def call_loop(function: Parcel) -> Any:
    """Calls a function of no argument or one, as Ray Train does."""
    loop, config = unpack(function, "the training function")
    return loop({} if config is None else config) if inspect.signature(loop).parameters else loop()


def train(
    worker: Worker, request: Request, run: str, sources: dict[str, DatasetSource],
    code: str | None = None, function: Parcel | None = None,
) -> None:  # fmt: skip
    with recording(worker, lambda entry: worker.pipe.send("forward", "record", request.id, entry)):
        worker.datasets = datasets.attach(worker, sources, worker.shell.user_ns)
        if function:
            held[run] = call_loop(function)
        else:
            worker.shell.run(code or "", request.filename)
