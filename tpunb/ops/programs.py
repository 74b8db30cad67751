"""Operations on calls and collectives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpunb.arrays.shards import concrete, wait_until_ready
from tpunb.arrays.values import thumbnail
from tpunb.model.errors import TpunbError
from tpunb.ops.expressions import evaluate, send
from tpunb.planning.calls import parse_cell
from tpunb.planning.compiler_process import News, Scratch
from tpunb.planning.hlo.traffic import read_traffic
from tpunb.planning.records import Block, PlanJob
from tpunb.process.frames import is_user_file
from tpunb.protocol.requests import Request
from tpunb.training.collectives import all_gather
from tpunb.transport.serialization import Claim, Parcel, pack, remember_source

if TYPE_CHECKING:
    from tpunb.worker.main import Worker

_TIMED_SECONDS = 0.05
_scratches: dict[str, Scratch] = {}


def _parts(worker: Worker, request: Request, call: str) -> tuple[Any, tuple, dict[str, Any]]:
    remember_source(request.filename, call.splitlines(keepends=True))
    return evaluate(worker, request, parse_cell(call, request.filename)[1])


def _comms(worker: Worker, request: Request, call: str) -> Parcel | Claim | None:
    compiled = worker.backend.compile_call(*_parts(worker, request, call), worker.rank == 0)
    if compiled is None or worker.rank:
        return None
    return send(worker, pack(read_traffic(compiled, worker.info.type, worker.info.devices, is_user_file), call))


def _portable(worker: Worker, request: Request, call: str) -> Parcel | Claim | None:
    parts = _parts(worker, request, call)
    if worker.rank:
        return None
    portable, mesh = worker.backend.make_portable(*parts, f"`{call.partition('(')[0]}`")
    return send(worker, pack((pack(portable, call), mesh), call))  # the notebook must not unpickle the first


def tend_scratch(key: str, job: PlanJob | None, close: bool) -> News | None:
    """Runs beside the inbox, so that a background run goes on while the compiler works."""
    if close:
        if scratch := _scratches.pop(key, None):
            scratch.close()
        return None
    if job and key not in _scratches:
        _scratches[key] = Scratch(job)
    if key not in _scratches:
        raise TpunbError("The slice was restarted while the plan was being compiled. Run it again.")
    return _scratches[key].news()


def _blocks(worker: Worker, value: Any, name: str) -> dict[int, Block]:
    array = concrete(worker, value, name)
    wait_until_ready([array], name, math.inf)
    return {shard.device: thumbnail(shard.read()) for shard in array.shards()}


def _collective(
    worker: Worker,
    request: Request,
    name: str,
    expr: str,
    axes: tuple[str, ...],
    dim: int | None,
    shift: int,
    out: str | None,
) -> Parcel | Claim:
    backend, value = worker.backend, evaluate(worker, request, expr)
    if backend.as_array(value) is None or not (layout := backend.layout(value)).mesh:
        raise TpunbError(f"`{expr}` is not an array on a mesh. Name one that has a NamedSharding.")
    layout.mesh.check_axes(axes)
    if dim is not None and not 0 <= dim < len(layout.shape):
        raise TpunbError(f"`{expr}` is {layout.type_name}, and has no dimension {dim}. Choose another --dim.")
    before = _blocks(worker, value, f"`{expr}`")
    result = backend.run_collective(name, value, axes, dim, shift)
    after = _blocks(worker, result, "The result")
    if out:
        worker.shell.user_ns[out] = result
    return send(worker, pack((layout, backend.layout(result), before, after), expr))


def _time_collective(
    worker: Worker, request: Request, name: str, expr: str, axes: tuple[str, ...], elements: int
) -> float:
    seconds = worker.backend.collective_timer(name, evaluate(worker, request, expr), axes, elements)
    seconds(1)
    times = 1
    for _ in range(2):  # all hosts must repeat it equally often
        times = max(1, min(10_000, round(_TIMED_SECONDS / max(all_gather(seconds(times))))))
    return min(seconds(times) for _ in range(3))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "comms": _comms,
    "portable": _portable,
    "collective": _collective,
    "time_collective": _time_collective,
}
