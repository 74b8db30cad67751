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
from types import ModuleType
from typing import Any

import ray.train
import ray.train.collective

from tpunb.backends.specs import JAX
from tpunb.cluster import synced_code
from tpunb.files.synced import SyncedCode
from tpunb.guard.channel import VoteChannel
from tpunb.guard.guard import Guard
from tpunb.guard.request_state import RequestState
from tpunb.model.errors import TpunbError
from tpunb.model.generations import SliceType
from tpunb.model.hosts import Address
from tpunb.process import hooks
from tpunb.process.environment import node_environment
from tpunb.process.patches import Patches
from tpunb.protocol.requests import Reply
from tpunb.protocol.runs import JobWorkerDone, JobWorkerHello, RunEntry
from tpunb.run_log.copies import Copies
from tpunb.runtime.context import Runtime
from tpunb.runtime.dead_threads import DeadThreads
from tpunb.runtime.metric_values import RESERVED
from tpunb.runtime.recorder import Recorder
from tpunb.training import preemption
from tpunb.training.datasets import DatasetPart
from tpunb.training.recording import call_loop, recording
from tpunb.transport.blob_store import BlobStore
from tpunb.transport.blobs import LocalBlobs
from tpunb.transport.door import Door
from tpunb.transport.identity import Identity
from tpunb.transport.link import Link
from tpunb.transport.serialization import Parcel


def prepare() -> None:
    """Runs before Ray starts the framework: takes the environment that this node asks for in its workers."""
    if "TPUNB_WORKER_ENV" in os.environ:
        os.environ.update(node_environment())
        os.chdir(os.environ.pop("TPUNB_WORKING_DIRECTORY"))
    jobs = JAX.load().jobs
    assert jobs
    jobs.listen_only_on(ray.util.get_node_ip_address())
    preemption.listen()  # here, as Ray runs the loop on a thread that can't


class _Tee(io.TextIOBase):
    """Standard output, copied into the run's log."""

    def __init__(self, original: Any, send: Callable[[dict[str, Any]], None]) -> None:
        self._original, self._send, self._rest = original, send, ""

    def write(self, text: str) -> int:
        *lines, self._rest = (self._rest + text).split("\n")
        if lines:
            self._send({"type": "output", "lines": [line[:2000] for line in lines]})
        return self._original.write(text)


@contextlib.contextmanager
def _rays_reports_too(recorder: Recorder) -> Iterator[None]:
    """Has `ray.train.report` also report to tpunb's dashboard."""

    def record(metrics: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        numbers = {name: value for name, value in metrics.items() if _is_number(value) and name not in RESERVED}
        with contextlib.suppress(TpunbError):  # Ray takes reports that a dashboard can't
            recorder.report(numbers)

    with Patches() as patches:
        hooks.RAY_TRAIN_REPORTS.install(functools.partial(_precede, ray.train, "report", record), within=patches)
        yield


@contextlib.contextmanager
def _guarding_rays_waits(guard: Guard) -> Iterator[None]:
    """Puts a vote before each of Ray Train's calls that wait for all workers, so that none waits alone for ever."""

    def vote_before(module: ModuleType, name: str, patches: Patches) -> None:
        _precede(module, name, lambda *args, **kwargs: guard.before_wait(f"{module.__name__}.{name}()"), patches)

    def patch(patches: Patches) -> None:
        vote_before(ray.train, "report", patches)
        vote_before(ray.train.collective, "barrier", patches)
        vote_before(ray.train.collective, "broadcast_from_rank_zero", patches)

    with Patches() as patches:
        hooks.RAY_TRAIN_WAITS.install(patch, within=patches)
        yield


def _precede(module: ModuleType, name: str, first: Callable[..., None], patches: Patches) -> None:
    """Has `first` called before each call of one of Ray's functions, with the same arguments."""
    original = getattr(module, name)
    homes = module, sys.modules[original.__module__]  # a function that was imported by name is pickled by the second

    @functools.wraps(original)
    def both(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return original(*args, **kwargs)

    for home in homes:
        patches.replace(home, name, both)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "size", None) == 1


def run(
    controller: Address,
    identity: Identity,
    kind: SliceType,
    function: Parcel,
    code: SyncedCode | None,
    copies: Copies,
    datasets: dict[str, tuple[bool, Any]],
) -> Any:
    """Runs the training function.

    `datasets` says of each dataset whether it is split, and gives its counter of rows.
    """
    if code:
        synced_code.install(code)
    backend = JAX.load()
    assert backend.jobs
    rank, count = backend.jobs.take_place(kind)
    attempt = ray.train.collective.broadcast_from_rank_zero(uuid.uuid4().hex)
    reports, sending = Link.dial(controller, identity, is_crowded=True), threading.Lock()
    earlier = reports.call(JobWorkerHello(attempt, rank, count, is_for_votes=False))

    def dial_for_votes() -> Link:
        link = Link.dial(controller, identity, is_crowded=True)
        link.call(JobWorkerHello(attempt, rank, count, is_for_votes=True))
        return link

    def send(entry: RunEntry) -> None:
        with sending:
            reports.send(entry)

    store = BlobStore(ray.util.get_node_ip_address(), identity)  # a job has no agents to keep one
    votes, blobs = VoteChannel(dial_for_votes), LocalBlobs(Door(store.open_door()), store.address)
    runtime = Runtime(backend, rank, tuple(range(count)), votes, blobs, DeadThreads(), {})
    state = RequestState(attempt, is_run=True)
    runtime.guard.interrupts.switch(state)
    backend.scripts.answer_about_preemption(preemption.SyncPoints(runtime).has_reached)
    warning, reply = runtime.install(), Reply()
    try:
        with (
            recording(runtime, send, copies, earlier) as recorder,
            _rays_reports_too(recorder),
            _guarding_rays_waits(runtime.guard),
            contextlib.redirect_stdout(_Tee(sys.stdout, recorder.write)),
        ):
            if warning:
                runtime.note(warning)
            runtime.datasets = {
                name: DatasetPart(runtime, name, ray.train.get_dataset_shard(name), split, None if rank else counter)
                for name, (split, counter) in datasets.items()
            }
            return state.run(lambda: call_loop(function))
    except BaseException as error:
        position, failure = runtime.guard.position_of(state, error), runtime.failures.describe(error, state)
        reply = Reply(failure=failure, refused_arguments=state.refused_arguments, position=position)
        raise
    finally:
        with sending:
            reports.call(JobWorkerDone(reply))  # its answer shows that all has arrived, before Ray ends this process
        votes.close()
