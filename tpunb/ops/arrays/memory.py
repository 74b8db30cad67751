"""Finding out what holds the devices' memory."""

from __future__ import annotations

import contextlib
import gc
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpunb.arrays.shards import wait_until_ready
from tpunb.arrays.summaries import HostMemory
from tpunb.model.errors import TpunbError
from tpunb.ops.base import Op
from tpunb.runtime import held_values

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext

Buffer = tuple[int, int]  # a device's id, and an address on it


@dataclass(frozen=True)
class MeasureMemory(Op[HostMemory]):
    """Gives the memory in use on this rank's devices, and the variables that hold it."""

    runs_user_code = False

    def run(self, host: OpContext) -> HostMemory:
        gc.collect()
        live = [array for array in host.arrays.live_arrays() if not array.is_deleted]
        with contextlib.suppress(TpunbError):  # a buffer that is still not ready is counted without its variable
            wait_until_ready(live, "", 5)
        sizes = {buffer: size for array in live for buffer, size in array.buffers().items()}
        names = _names_of_buffers(host)
        held: dict[str, Counter[int]] = {}
        for buffer, size in sizes.items():
            holder = ", ".join(names.get(buffer, ())) or "(no variable: closures, caches)"
            device, _ = buffer
            held.setdefault(holder, Counter())[device] += size
        measured = host.backend.memory()
        used = {device: used for device, (used, _) in measured.items()} or sum(held.values(), Counter())
        capacity = {device: capacity for device, (_, capacity) in measured.items()}
        return HostMemory(dict(used), capacity, {name: dict(by_device) for name, by_device in held.items()})


def _names_of_buffers(host: OpContext) -> dict[Buffer, list[str]]:
    """For each buffer, the variables that hold it. A buffer that only tpunb holds gets a description instead."""

    def buffers_in(value: Any) -> set[Buffer]:
        arrays = (host.arrays.as_array(leaf) for _, leaf in host.arrays.leaves(value))
        return {buffer for array in arrays if array for buffer in array.buffers()}

    names: dict[Buffer, list[str]] = {}
    for name, value in list(host.namespace.items()):
        if name not in host.shell.user_ns_hidden:
            for buffer in buffers_in(value):
                names.setdefault(buffer, []).append(name)
    for buffer in buffers_in(held_values.table.values()):
        names.setdefault(buffer, ["(handles in the notebook)"])
    for buffer in buffers_in(_variables_of_failed_cells(host)):
        names.setdefault(buffer, ["(frames of a failed cell; tpunb.forget() frees them)"])
    return names


def _variables_of_failed_cells(host: OpContext) -> list[list[Any]]:
    failures = host.runtime.failures
    stack = traceback.walk_tb(failures.last.__traceback__ if failures.last else None)
    scopes = [frame.f_locals for frame, _ in stack if frame.f_locals is not host.namespace]
    return [list(scope.values()) for scope in (*scopes, *failures.kept.values())]
