"""A process of a Ray Train job, set up so that the `tpunb.*` host calls work in it."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import ray.train
import ray.train.collective

from tpunb.agent.worker_process import node_environment
from tpunb.backends import load_backend
from tpunb.guard.guard import Guard
from tpunb.guard.request_state import RequestState
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Address
from tpunb.protocol.requests import Reply, Request
from tpunb.run_log.recorder import RESERVED
from tpunb.runtime import context
from tpunb.runtime.dead_threads import DeadThreads
from tpunb.runtime.failures import Failures
from tpunb.training.datasets import Shard
from tpunb.training.loop import listen_for_preemption
from tpunb.training.recording import call_loop, recording
from tpunb.transport.link import Link
from tpunb.transport.serialization import Parcel


def prepare() -> None:
    """Runs before Ray starts the framework: takes the environment that this node asks for in its workers."""
    if "TPUNB_WORKER_ENV" in os.environ:
        os.environ.update(node_environment())
        os.chdir(os.environ.pop("TPUNB_WORKING_DIRECTORY"))
    load_backend("jax").listen_only_on(ray.util.get_node_ip_address())
    if threading.current_thread() is threading.main_thread():  # Ray runs the loop on another, which can't listen
        listen_for_preemption()


class _Tee(io.TextIOBase):
    def __init__(self, original: Any, send: Callable[[dict[str, Any]], None]) -> None:
        self._original, self._send, self._rest = original, send, ""

    def write(self, text: str) -> int:
        *lines, self._rest = (self._rest + text).split("\n")
        if lines:
            self._send({"type": "output", "lines": [line[:2000] for line in lines]})
        return self._original.write(text)


@contextlib.contextmanager
def _rays_reports_too(runtime: context.Runtime) -> Iterator[None]:
    original = ray.train.report
    homes: tuple[Any, ...] = ray.train, sys.modules[original.__module__]

    @functools.wraps(original)
    def report(metrics: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        assert runtime.recorder
        numbers = {name: value for name, value in metrics.items() if _is_number(value) and name not in RESERVED}
        with contextlib.suppress(TpunbError):  # Ray takes reports that a dashboard can't
            runtime.recorder.report(numbers)
        return original(metrics, *args, **kwargs)

    for home in homes:
        home.report = report
    try:
        yield
    finally:
        for home in homes:
            home.report = original


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "size", None) == 1


def run(controller: Address, secret: bytes, function: Parcel, datasets: dict[str, tuple[bool, Any]]) -> Any:
    """`datasets` says of each whether it is split, and gives its counter of rows."""
    runtime = context.runtime = context.Runtime()
    runtime.backend = load_backend("jax")
    runtime.rank, count = runtime.backend.place()
    runtime.hosts = tuple(range(count))
    runtime.failures = Failures(runtime.backend, {})
    runtime.dead_threads = DeadThreads()
    attempt = ray.train.collective.broadcast_from_rank_zero(uuid.uuid4().hex)
    votes, records, sending = Link.dial(controller, secret), Link.dial(controller, secret), threading.Lock()
    for link in (records, votes):
        link.send((0, "job_worker", (attempt, runtime.rank, count, link is votes)))
        first_step = link.receive()[2]

    def tell(*message: Any) -> None:
        with sending:
            records.send((None, message[0], message[1:]))

    def send(entry: dict[str, Any]) -> None:
        tell("record", {"rank": runtime.rank} | entry)

    runtime.guard = Guard(runtime.backend, votes, count)
    runtime.guard.interrupts.activation = activation = RequestState(Request(attempt, "train", {}))
    warning = runtime.backend.guard_launches(runtime.guard.before_launch) if count > 1 else None
    reply = Reply()
    try:
        with (
            recording(runtime, send, first_step),
            _rays_reports_too(runtime),
            contextlib.redirect_stdout(_Tee(sys.stdout, send)),
        ):
            if warning:
                runtime.note(warning)
            runtime.datasets = {
                name: Shard(runtime, name, ray.train.get_dataset_shard(name), split, None if runtime.rank else counter)
                for name, (split, counter) in datasets.items()
            }
            result = call_loop(function)
            activation.finish()
            return result
    except BaseException as error:
        reply = Reply(failure=runtime.failures.describe(error, activation))
        raise
    finally:
        records.send((0, "done", (reply,)))
        records.receive()  # so that everything has arrived before Ray ends this process
        votes.close()
