"""Operations that describe values. Each host reports on what it holds, and none launches a program."""

from __future__ import annotations

import contextlib
import gc
import traceback
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpunb.arrays import values
from tpunb.arrays.layout import Layout, LayoutKind
from tpunb.arrays.shards import (
    READY_SECONDS,
    array_leaves,
    concrete,
    data_layout,
    deleted_message,
    select,
    wait_until_ready,
)
from tpunb.arrays.summaries import ArrayPreview, HostMemory, ShardValues, Stats
from tpunb.backends.protocol import LocalShard
from tpunb.model.errors import TpunbError
from tpunb.ops.expressions import evaluate, send
from tpunb.protocol.requests import Request
from tpunb.runtime.handles import held as held_by_handles
from tpunb.transport.serialization import Claim, Parcel, pack

if TYPE_CHECKING:
    from tpunb.worker.main import Worker


_GLIMPSE_BYTES = 32 * 2**20  # a shard


def _mesh(worker: Worker, request: Request, expr: str) -> Parcel | Claim:
    value = evaluate(worker, request, expr)
    if (mesh := worker.backend.mesh(value)) is None:
        raise TpunbError(
            f"`{expr}` is of type {type(value).__name__}, and has no mesh of devices. "
            "Name a Mesh, a NamedSharding or an array that has one."
        )
    return send(worker, pack(mesh, expr))


def _layouts(worker: Worker, request: Request, expr: str) -> Parcel | Claim:
    leaves = array_leaves(worker, evaluate(worker, request, expr), expr)
    layouts = [(path, worker.backend.layout(leaf)) for path, leaf in leaves]
    if all(layout.deleted for _, layout in layouts):
        raise TpunbError(deleted_message(f"`{expr}`"))
    return send(worker, pack(layouts, expr))


def _inspect(worker: Worker, request: Request, expr: str) -> Parcel | Claim:
    leaves = array_leaves(worker, evaluate(worker, request, expr), expr)
    resolution = 96 if len(leaves) <= 8 else 32 if len(leaves) <= 256 else 12
    arrays = [concrete(worker, leaf, f"`{expr}`{path}") for path, leaf in leaves]
    wait_until_ready(arrays, f"`{expr}`", READY_SECONDS)
    layouts, shards = [], []
    for (path, leaf), array in zip(leaves, arrays):
        layouts.append((path, layout := data_layout(worker, leaf, array)))
        if layout.kind == LayoutKind.CPU:
            raise TpunbError(f"`{expr}`{path} is on the CPU, not on the chips. Fetch it with %tpu_pull.")
        shards.append([_shard_values(layout, shard, resolution) for shard in array.shards()])
    return send(worker, pack((layouts, shards, resolution), expr))


def _shard_values(layout: Layout, shard: LocalShard, resolution: int) -> ShardValues:
    data = shard.read()
    patch = values.patch(layout, shard.index, data, resolution) if shard.is_first_replica else None
    return ShardValues(shard.device, shard.index, values.statistics(data), values.digest(data), patch)


def glimpse(worker: Worker, value: Any) -> ArrayPreview | None:
    """This rank's part of a summary, if `value` is an array whose own repr can't show its values."""
    array = worker.backend.as_array(value)
    if array is None or array.is_deleted or array.is_whole:
        return None
    layout = data_layout(worker, value, array)
    try:
        wait_until_ready([array], "", READY_SECONDS)
    except TpunbError:
        return ArrayPreview(layout, [], None)
    corners = [(index, part.copy()) for index, part in select(array, values.corner_positions(layout.shape)[0])]
    if layout.shard_bytes > _GLIMPSE_BYTES:
        return ArrayPreview(layout, corners, None)
    stats = (values.statistics(shard.read()) for shard in array.shards() if shard.is_first_replica)
    return ArrayPreview(layout, corners, sum(stats, Stats()))


def _memory(worker: Worker, request: Request) -> HostMemory:
    gc.collect()
    backend, namespace = worker.backend, worker.shell.user_ns
    live = [array for array in backend.live_arrays() if not array.is_deleted]
    with contextlib.suppress(TpunbError):  # until it is ready, a buffer has no address to be known by
        wait_until_ready(live, "", 5)
    sizes = {buffer: size for array in live for buffer, size in array.buffers().items()}
    names: dict[tuple[int, int], list[str]] = {buffer: [] for buffer in sizes}
    error = worker.failures.last
    frames = [
        frame
        for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)
        if frame.f_locals is not namespace
    ]
    holders = {name: value for name, value in namespace.items() if name not in worker.shell.user_ns_hidden} | {
        "(handles in the notebook)": list(held_by_handles.values()),
        "(frames of a failed cell; tpunb.forget() frees them)": [
            *(list(frame.f_locals.values()) for frame in frames),
            *(list(scope.values()) for scope in worker.failures.kept.values()),
        ],
    }
    for name, value in holders.items():
        arrays = filter(None, (backend.as_array(leaf) for _, leaf in backend.leaves(value)))
        for buffer in {buffer for array in arrays for buffer in array.buffers()} & names.keys():
            if not (names[buffer] and name.startswith("(")):
                names[buffer].append(name)
    held: dict[str, Counter[int]] = {}
    for buffer, size in sizes.items():
        held.setdefault(", ".join(names[buffer]) or "(no variable: closures, caches)", Counter())[buffer[0]] += size
    measured = backend.memory()
    used = {device: used for device, (used, _) in measured.items()} or sum(held.values(), Counter())
    capacity = {device: capacity for device, (_, capacity) in measured.items()}
    return HostMemory(dict(used), capacity, {name: dict(by_device) for name, by_device in held.items()})


OPERATIONS: dict[str, Callable[..., Any]] = {"mesh": _mesh, "layouts": _layouts, "inspect": _inspect, "memory": _memory}
