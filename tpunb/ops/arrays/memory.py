"""Finding out what holds the memory of the devices and of their hosts."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import time
import traceback
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tpunb.arrays.layout import Layout
from tpunb.arrays.shards import (
    host_layout,
    is_mapped_file,
    layout_or_problem,
    layouts_in,
    owner_of,
    unreadable,
    wait_until_ready,
)
from tpunb.arrays.summaries import HostMemory
from tpunb.arrays.trees import Leaves
from tpunb.model.errors import TpunbError
from tpunb.ops.arrays.subjects import Subject, evaluate
from tpunb.ops.base import Look, Op
from tpunb.runtime import held_values
from tpunb.scripts.leftovers import Leftovers

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext

Buffer = tuple[int, int]  # a device's id, and an address on it
_NO_VARIABLE = "(no variable: closures, caches)"
_FORGET = "%tpu tpunb.forget() frees them"
_READY_SECONDS = 5


@dataclass(frozen=True)
class MeasureMemory(Op[HostMemory]):
    """Gives the memory in use on this rank's devices, and the variables that hold it."""

    runs_user_code = False

    def run(self, host: OpContext) -> HostMemory:
        sizes, holdings = _live_buffers(host), _Holdings(host)
        for name, value in list(host.namespace.items()):
            if name not in host.shell.user_ns_hidden:
                holdings.add(name, value)
        holdings.add("(handles in the notebook)", held_values.table.values())
        holdings.add(f"(frames of a failed cell; {_FORGET})", _variables_of_failed_cells(host))
        replaced = [value for value, _ in host.runtime.failures.remains.replaced.values()]
        holdings.add(f"(values that a script has replaced; {_FORGET})", replaced)
        report = holdings.report(sizes, unnamed=_NO_VARIABLE)
        if set_aside := host.states[Leftovers].shelf.nbytes:
            report.in_host_memory["(set aside from earlier scripts; %tpu_restart frees them)"] = set_aside
        if copied := host.runtime.snapshots.nbytes:
            report.in_host_memory[f"(copies for zooming; {_FORGET})"] = copied
        return report


@dataclass(frozen=True)
class MeasureValue(Look[tuple[Subject, HostMemory]]):
    """Gives the memory in use on this rank's devices, and the part of it that one expression's value holds."""

    expr: str

    def run(self, host: OpContext) -> tuple[Subject, HostMemory]:
        (value, subject), holdings = evaluate(host, self.expr), _Holdings(host, lists_all=True)
        if not host.arrays.host_leaves(value):
            layouts_in(host.arrays, value, self.expr)  # which refuses a value without arrays
        sizes = _live_buffers(host)
        holdings.add(subject.name, value)
        return subject, holdings.report(sizes, unnamed=None)


def _live_buffers(host: OpContext) -> dict[Buffer, int]:
    gc.collect()
    sizes: dict[Buffer, int] = {}
    deadline = time.monotonic() + _READY_SECONDS
    for array in host.arrays.live_arrays():
        with contextlib.suppress(Exception):  # if a variable holds this array, its row says what is wrong
            if not array.is_deleted:
                with contextlib.suppress(TpunbError):  # one that is still not ready is counted without its variable
                    wait_until_ready([array], "", deadline - time.monotonic())
                sizes |= array.buffers()
    return sizes


@dataclass
class _Held:
    """An array, and the variables that hold it. `path` leads to it from the first of them."""

    path: str
    layout: Layout | None  # None if it gets no row of its own
    host_bytes: int
    names: list[str]

    @property
    def holder(self) -> str:
        # A description in brackets stands only for what no variable holds.
        return ", ".join([self.names[0], *(name for name in self.names[1:] if not name.startswith("("))])


class _Holdings:
    """Collects the arrays in variables. One that several variables hold counts once."""

    def __init__(self, host: OpContext, lists_all: bool = False) -> None:
        """With `lists_all`, the arrays that take no memory of a device get rows too."""
        self._host, self._lists_all = host, lists_all
        self._arrays: dict[Hashable, _Held] = {}
        self._buffers: dict[Buffer, _Held] = {}

    def add(self, name: str, value: Any) -> None:
        reader = self._host.arrays
        for path, leaf in reader.leaves(value):
            layout = layout_or_problem(reader, leaf)
            try:
                self._add_array(name, path, leaf, layout)
            except TpunbError:
                raise
            except Exception as error:  # its program has failed, or its kind is new
                self._note(id(leaf), name, path, dataclasses.replace(layout, problem=unreadable(error)), 0)
        for path, layout in reader.empty_leaves(value) if self._lists_all else ():
            self._note(path, name, path, layout, 0)
        for path, values in reader.host_leaves(value):
            if values.ndim and not is_mapped_file(values):
                start, stop = np.lib.array_utils.byte_bounds(owner_of(values))  # so that views count once
                listed = host_layout(values) if self._lists_all else None
                self._note((start, stop), name, path, listed, stop - start)

    def _add_array(self, name: str, path: str, leaf: Any, layout: Layout) -> None:
        array = self._host.arrays.as_array(leaf)
        if array and not array.is_deleted:
            buffers = array.buffers()
            host_bytes = layout.shard_bytes * len(array.shards()) if layout.in_host_memory else 0
            held = self._note(frozenset(buffers) or id(leaf), name, path, layout, host_bytes)
            for buffer in buffers:
                self._buffers.setdefault(buffer, held)
        elif self._lists_all:
            self._note(path, name, path, layout, 0)

    def _note(self, key: Hashable, name: str, path: str, layout: Layout | None, host_bytes: int) -> _Held:
        held = self._arrays.setdefault(key, _Held(path, layout, host_bytes, []))
        if name not in held.names:
            held.names.append(name)
        return held

    def report(self, sizes: dict[Buffer, int], unnamed: str | None) -> HostMemory:
        """`unnamed` is the holder of the buffers that no variable has. With None they are left out."""
        total: Counter[int] = Counter()
        holders: dict[str, Counter[int]] = {}
        for buffer, size in sizes.items():
            device, _ = buffer
            total[device] += size
            if holder := self._buffers[buffer].holder if buffer in self._buffers else unnamed:
                holders.setdefault(holder, Counter())[device] += size
        in_host_memory: Counter[str] = Counter()
        leaves: dict[str, Leaves] = {}
        for held in self._arrays.values():
            in_host_memory[held.holder] += held.host_bytes
            if self._host.rank == 0 and held.layout:
                leaves.setdefault(held.holder, []).append((held.path, held.layout))
        measured = self._host.backend.memory()
        used = {device: used for device, (used, _) in measured.items()} or total
        capacity = {device: capacity for device, (_, capacity) in measured.items()}
        by_holder = {name: dict(by_device) for name, by_device in holders.items()}
        return HostMemory(dict(used), capacity, by_holder, dict(+in_host_memory), leaves)


def _variables_of_failed_cells(host: OpContext) -> list[list[Any]]:
    remains = host.runtime.failures.remains
    stack = traceback.walk_tb(remains.error.__traceback__ if remains.error else None)
    scopes = [frame.f_locals for frame, _ in stack if frame.f_locals is not host.namespace]
    return [list(scope.values()) for scope in (*scopes, *remains.kept.values(), remains.hidden)]
