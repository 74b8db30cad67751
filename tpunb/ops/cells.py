"""What a request can ask of a worker. Each operation takes the worker, the request and its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpunb.arrays.export import export
from tpunb.ops import handles, inspection, programs
from tpunb.ops.expressions import evaluate, receive, send
from tpunb.ops.per_shard import run_per_shard
from tpunb.protocol.requests import Request
from tpunb.runtime.debugger import PostMortem
from tpunb.training.recording import train
from tpunb.transport.serialization import Claim, Parcel, pack

if TYPE_CHECKING:
    from tpunb.worker.main import Worker


def _cell(worker: Worker, request: Request, code: str) -> Parcel | Claim | None:
    """Returns this rank's part of each array that the notebook must put together to show."""
    glimpses = []

    def show_whole(value: Any) -> bool:
        if glimpse := inspection.glimpse(worker, value):
            glimpses.append(glimpse)
        return glimpse is not None

    worker.shell.run(code, request.filename, show_whole)
    return send(worker, pack(glimpses, "the last expression")) if glimpses else None


def _pull(worker: Worker, request: Request, expr: str, owner: int | None, limit: int) -> Parcel | Claim:
    value = evaluate(worker, request, expr)
    owns = owner in (None, worker.rank)
    share = export(worker.backend, worker.devices, worker.rank, value, f"`{expr}`", owns, limit)
    return send(worker, share.to_parcel())


def _call(worker: Worker, request: Request, call: Parcel | Claim, name: str, limit: int) -> Parcel | Claim:
    function, args, kwargs = receive(worker, call, name)
    value = function(*args, **kwargs)
    share = export(worker.backend, worker.devices, worker.rank, value, f"the result of {name}", True, limit)
    return send(worker, share.to_parcel())


def _push(worker: Worker, request: Request, values: Parcel | Claim, name: str) -> None:
    worker.shell.user_ns.update(receive(worker, values, name))


def _sync(worker: Worker, request: Request, **changes: Any) -> tuple[str, ...]:
    reloaded, failures = worker.synced.update(namespace=worker.shell.user_ns, **changes)
    if reloaded:
        worker.backend.forget_compiled()
    return failures


def _debug(worker: Worker, request: Request, command: str | None) -> tuple[str, bool]:
    if command is None or worker.debugger is None:
        worker.debugger = PostMortem(worker.failures.last, worker.info.hosts[worker.rank].host)
    text, finished = worker.debugger.obey(command or "")
    if finished:
        worker.debugger = None
    return text, finished


OPERATIONS: dict[str, Callable[..., Any]] = {
    "cell": _cell,
    "pull": _pull,
    "call": _call,
    "push": _push,
    "sync": _sync,
    "debug": _debug,
    "train": train,
    "per_shard": run_per_shard,
    **inspection.OPERATIONS,
    **handles.OPERATIONS,
    **programs.OPERATIONS,
}
# These also show what threads printed since the last of them.
SHOW_OUTPUT = {"cell", "train"}
# The user waits for these, and so sees a warning that comes with them. A run has such warnings in its log.
REPORT_DEAD_THREADS = {"cell", "call", "pull", "per_shard"}
