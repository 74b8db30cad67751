"""Summarising the values in arrays. Each host reports on what it holds, and none launches a program."""

from __future__ import annotations

import ast
import functools
import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tpunb.arrays import cells, windows
from tpunb.arrays.layout import Index, Layout, LayoutKind, Spans, bounds
from tpunb.arrays.reader import ArrayReader, LocalShard
from tpunb.arrays.shards import (
    READY_SECONDS,
    array_leaves,
    concrete,
    data_layout,
    host_layout,
    is_mapped_file,
    wait_until_ready,
)
from tpunb.arrays.statistics import CHUNK, Bins, find_places, statistics_of_each
from tpunb.arrays.summaries import Patch, ShardValues
from tpunb.arrays.trees import Leaves
from tpunb.arrays.values import digest
from tpunb.arrays.windows import Window
from tpunb.model.errors import TpunbError
from tpunb.ops.base import Op, SideOp
from tpunb.process.garbage import collector_paused
from tpunb.runtime.snapshots import Snapshot

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext, WorkerParts


@dataclass
class Inspection:
    """One rank's findings."""

    most_cells: tuple[int, int]  # in the picture of one array
    spans: Spans | None  # the part that was inspected, if the expression slices an array
    is_new_array: bool  # the expression indexes an array in a way that has made another
    leaves: Leaves = field(default_factory=list)  # the arrays on devices
    host_leaves: Leaves = field(default_factory=list)  # the others, which may differ from rank to rank
    shards: dict[str, list[ShardValues]] = field(default_factory=dict)  # by path; an array without values has none


@dataclass(frozen=True)
class Inspect(Op[Inspection]):
    """Gives statistics of every local shard of each array in an expression's value."""

    expr: str
    snapshot: str | None  # the key under which the values are kept for `ReadWindow`

    def run(self, host: OpContext) -> Inspection:
        evaluated = _evaluate(host, self.expr)
        with collector_paused():
            return self._inspect(host, *evaluated)

    def _inspect(self, host: OpContext, value: Any, spans: Spans | None, is_new_array: bool) -> Inspection:
        name, reader = f"`{self.expr}`", host.arrays
        on_host = reader.host_leaves(value)
        leaves = reader.leaves(value) if on_host else array_leaves(reader, value, self.expr)
        arrays = {path: array for path, leaf in leaves if (array := reader.as_array(leaf)) and not array.is_deleted}
        if not (arrays or on_host):
            concrete(reader, leaves[0][1], name + leaves[0][0])  # which says why it has no values
        wait_until_ready(list(arrays.values()), name, READY_SECONDS)
        host.expose([(name + path, leaf) for path, leaf in leaves if path in arrays], compares_replicas=True)

        found = Inspection(_most_cells(len(leaves) + len(on_host)), spans, is_new_array)
        neighbours = host.runtime.ranks_on_machine
        summaries = _Summaries(
            found, host.runtime.snapshots.begin(self.snapshot, neighbours) if self.snapshot else None
        )
        for path, leaf in leaves:
            layout = data_layout(reader, leaf)
            if layout.kind == LayoutKind.CPU and path in arrays:
                on_host.append((path, reader.to_numpy(leaf)))
                continue
            found.leaves.append((path, layout))
            if path in arrays:
                summaries.add(path, layout, arrays[path].shards())
        for path, values in on_host:
            found.host_leaves.append((path, host_layout(values)))
            if not (path and is_mapped_file(values)):  # which may be a whole dataset
                summaries.add(path, host_layout(values), [_as_shard(host.rank, values)])
        summaries.finish()
        return found


def _evaluate(host: OpContext, expr: str) -> tuple[Any, Spans | None, bool]:
    """The expression's value. A slice of an array is given as that array and a box, so that it stays where it is."""
    tree = host.parse(expr).body
    subscripts: list[ast.expr] = []
    while isinstance(tree, ast.Subscript):
        subscripts.insert(0, tree.slice)
        tree = tree.value
    value, keys = host.evaluate(tree), [host.evaluate(subscript) for subscript in subscripts]
    while keys and (shape := _shape_of(host.arrays, value)) is None:  # a container, as in `params["w"][0]`
        value = value[keys.pop(0)]
    if not keys:
        return value, None, False
    assert shape is not None
    if (spans := windows.spans_of(keys, shape)) is not None:
        return value, spans or None, False
    return functools.reduce(operator.getitem, keys, value), None, True


def _shape_of(reader: ArrayReader, value: Any) -> tuple[int, ...] | None:
    """The shape of an array of numbers on devices. It is None for anything else, such as PRNG keys."""
    array = reader.as_array(value)
    return array.shape if array and array.shape == reader.layout(value).shape else None


def _most_cells(leaf_count: int) -> tuple[int, int]:
    """The more leaves there are, the coarser their pictures, so that the reply stays small."""
    if leaf_count <= 8:
        return windows.FINEST
    return (32, 32) if leaf_count <= 256 else (8, 8)


def _as_shard(rank: int, values: np.ndarray) -> LocalShard:
    return LocalShard(rank, (slice(None),) * values.ndim, True, lambda index=...: values[index])


class _Piece(NamedTuple):
    path: str
    holder: int
    index_in_array: Index
    values: np.ndarray


class _Summaries:
    """Summarises shards. Small ones that are alike wait for each other, as NumPy is far quicker on many at once."""

    def __init__(self, found: Inspection, snapshot: Snapshot | None) -> None:
        self._found, self._snapshot = found, snapshot
        self._waiting: dict[tuple[Window, Spans, np.dtype, bool], list[_Piece]] = {}
        self._waiting_size = 0

    def add(self, path: str, layout: Layout, shards: list[LocalShard]) -> None:
        found = self._found
        window = Window(
            found.spans or windows.whole(layout.shape), windows.default_plane(layout, found.spans), found.most_cells
        )
        found.shards[path], kept = [], []
        own_bytes = layout.shard_bytes * sum(shard.is_first_replica for shard in shards)
        snapshot = self._snapshot if self._snapshot and (found.spans or self._snapshot.has_room(own_bytes)) else None
        for shard in shards:
            spans = held = bounds(shard.index, layout.shape)
            if found.spans is None:
                values = shard.read()
            elif common := windows.overlap(held, found.spans):
                spans, values = common, shard.read(windows.within(common, held))
            else:
                continue
            if shard.is_first_replica and snapshot:
                kept.append((spans, values))
            if self._waiting_size + values.size > CHUNK:
                self.finish()
            key = window, spans, values.dtype, shard.is_first_replica
            self._waiting.setdefault(key, []).append(_Piece(path, shard.device, shard.index, values))
            self._waiting_size += values.size
        if snapshot:
            snapshot.keep(path, kept)

    def finish(self) -> None:
        for (window, spans, _, is_first_replica), pieces in self._waiting.items():
            stack = pieces[0].values[None] if len(pieces) == 1 else np.array([piece.values for piece in pieces])
            is_drawn = is_first_replica and stack.size > 0
            patches = cells.patches(window, spans, stack) if is_drawn else [None] * len(pieces)
            for (path, holder, index, values), stats, patch in zip(pieces, statistics_of_each(stack), patches):
                is_alone = is_drawn and window.most_cells == windows.FINEST
                has_places = is_alone or stats.nan or stats.inf
                places = find_places(values, spans, stats, with_largest=is_alone) if has_places else None
                self._found.shards[path].append(ShardValues(holder, index, stats, digest(values), patch, places))
        self._waiting, self._waiting_size = {}, 0


@dataclass(frozen=True)
class ReadWindow(SideOp[Patch | Bins | None]):
    """Gives this rank's part of a window on an inspected array: a patch, or with `as_histogram` its bins."""

    snapshot: str
    path: str
    window: Window
    as_histogram: bool

    def run(self, host: WorkerParts) -> Patch | Bins | None:
        if (pieces := host.runtime.snapshots.find(self.snapshot, self.path)) is None:
            raise TpunbError(
                "The hosts have no copy of these values: they were too large, or have been freed since. "
                "To zoom, run %tpu_inspect again, on one array or on a slice of it."
            )
        parts = [
            (common, np.asarray(values[windows.within(common, spans)]))
            for spans, values in pieces
            if (common := windows.overlap(spans, self.window.spans)) is not None
        ]
        if self.as_histogram:
            return Bins.of(values for _, values in parts)
        patches = [cells.patches(self.window, spans, values[None])[0] for spans, values in parts]
        return cells.merge(patches) if patches else None
