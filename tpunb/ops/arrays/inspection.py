"""Summarising the values in arrays. Each host reports on what it holds, and launches nothing across hosts."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tpunb.arrays import cells, windows
from tpunb.arrays.layout import Index, Layout, LayoutKind, Spans, bounds
from tpunb.arrays.reader import DeviceArray, LocalShard
from tpunb.arrays.reducing.stacks import HostStack, Stack, is_worth_reading, side_by_side
from tpunb.arrays.shards import (
    READY_SECONDS,
    array_leaves,
    concrete,
    data_layout,
    host_layout,
    is_mapped_file,
    unreadable,
    wait_until_ready,
)
from tpunb.arrays.statistics import checksum, places_not_finite
from tpunb.arrays.summaries import LARGEST, ShardValues, Stats
from tpunb.arrays.trees import Leaves
from tpunb.arrays.values import digest
from tpunb.arrays.windows import Window
from tpunb.model.errors import TpunbError
from tpunb.ops.arrays.subjects import Subject, evaluate
from tpunb.ops.base import Look
from tpunb.process.garbage import collector_paused
from tpunb.runtime.zooming.snapshots import Pieces, Snapshot

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext

_WAITING_VALUES = 2**20


@dataclass
class Inspection:
    """One rank's findings."""

    most_cells: tuple[int, int]  # in the picture of one array
    spans: Spans | None  # the part that was inspected, if the expression slices an array
    is_new_array: bool  # the expression indexes an array in a way that has made another
    leaves: Leaves = field(default_factory=list)  # the arrays on devices
    host_leaves: Leaves = field(default_factory=list)  # the others, which may differ from rank to rank
    shards: dict[str, list[ShardValues]] = field(default_factory=dict)  # by path; an array without values has none
    problems: dict[str, str] = field(default_factory=dict)  # by path: why an array's values could not be read

    @contextlib.contextmanager
    def noting_problems(self, *paths: str) -> Iterator[None]:
        """An array whose program failed, or whose kind is new, must not hide the others."""
        try:
            yield
        except TpunbError:
            raise
        except Exception as error:
            self.problems |= dict.fromkeys(paths, unreadable(error))


@dataclass(frozen=True)
class Inspect(Look[Inspection]):
    """Gives statistics of every local shard of each array in an expression's value."""

    expr: str
    snapshot: str | None  # the key under which the values are kept for `ReadWindow`

    def run(self, host: OpContext) -> Inspection:
        value, subject = evaluate(host, self.expr)
        with collector_paused():
            return self._inspect(host, value, subject)

    def _inspect(self, host: OpContext, value: Any, subject: Subject) -> Inspection:
        name, reader = f"`{self.expr}`", host.arrays
        on_host, empty = reader.host_leaves(value), reader.empty_leaves(value)
        leaves = reader.leaves(value) if on_host or empty else array_leaves(reader, value, self.expr)
        layouts = [data_layout(reader, leaf) for _, leaf in leaves]
        if not (on_host or empty) and all(layout.deleted or layout.abstract for layout in layouts):
            concrete(reader, leaves[0][1], name + leaves[0][0])  # which says why it has no values
        # The bits of PRNG keys have a further dimension.
        spans = subject.spans and subject.spans + windows.whole(layouts[0].shape[len(subject.spans) :])
        found = Inspection(_most_cells(len(leaves) + len(on_host)), spans, subject.is_new_array)
        arrays: dict[str, DeviceArray] = {}
        for (path, leaf), layout in zip(leaves, layouts):
            with found.noting_problems(path):
                if not layout.why_no_values and (array := reader.as_array(leaf)):
                    wait_until_ready([array], name + path, READY_SECONDS)
                    arrays[path] = array
        # Also those that this rank can't read, as all ranks must name the same arrays.
        has_values = (leaf for leaf, layout in zip(leaves, layouts) if not layout.why_no_values)
        host.expose([(name + path, leaf) for path, leaf in has_values], compares_replicas=True)

        neighbours = host.runtime.ranks_on_machine
        summaries = _Summaries(
            found, host.runtime.snapshots.begin(self.snapshot, neighbours) if self.snapshot else None
        )
        alike = Counter((layout.shard_shape, layout.dtype) for layout in layouts)
        for (path, leaf), layout in zip(leaves, layouts):
            with found.noting_problems(path):
                if layout.kind == LayoutKind.CPU and path in arrays:
                    on_host.append((path, reader.to_numpy(leaf)))
                    continue
            found.leaves.append((path, layout))
            with found.noting_problems(path):
                if path in arrays:
                    summaries.add(path, layout, arrays[path].shards(), alike[layout.shard_shape, layout.dtype])
        found.leaves += empty
        for path, values in on_host:
            found.host_leaves.append((path, layout := host_layout(values)))
            if path and is_mapped_file(values):  # which may be a whole dataset
                found.problems[path] = "a mapped file"
            else:
                summaries.add(path, layout, [_as_shard(host.rank, values)])
        summaries.finish()
        return found


def _most_cells(leaf_count: int) -> tuple[int, int]:
    """The more leaves there are, the coarser their pictures, so that the reply stays small."""
    if leaf_count <= 8:
        return windows.FINEST
    return (32, 32) if leaf_count <= 256 else (8, 8)


def _as_shard(rank: int, values: np.ndarray) -> LocalShard:
    return LocalShard(rank, (slice(None),) * values.ndim, True, lambda index=...: values[index])


class _Place(NamedTuple):
    """Where some values lie in their array and in its picture."""

    window: Window
    spans: Spans
    held: Spans  # all of their shard
    is_drawn: bool  # they are the first replica


class _Source(NamedTuple):
    path: str
    holder: int
    index_in_array: Index
    digest: bytes


class _Summaries:
    """Summarises shards. Small ones that are alike wait for each other, as NumPy is far quicker on many at once."""

    def __init__(self, found: Inspection, snapshot: Snapshot | None) -> None:
        self._found, self._snapshot = found, snapshot
        self._waiting: dict[tuple[_Place, np.dtype], list[tuple[_Source, np.ndarray]]] = {}
        self._waiting_size = 0
        self._places: dict[tuple[int, int], _Place | None] = {}  # by a layout's id, which `found` keeps, and device

    def add(self, path: str, layout: Layout, shards: list[LocalShard], alike: int = 1) -> None:
        """`alike` is how many of the inspected arrays have shards of this shape and type."""
        found, is_compared = self._found, layout.replicas > 1 or layout.kind == LayoutKind.CPU
        found.shards[path] = []
        kept: Pieces = []
        staying: list[tuple[LocalShard, _Place, Stack]] = []
        room = self._snapshot.room - self._snapshot.nbytes if self._snapshot else -1
        for shard in shards:
            if (place := self._place(layout, shard)) is None:
                continue
            spans, held = place.spans, place.held
            on_device = shard.on_device
            is_large = on_device and not is_worth_reading(windows.size_of(spans) * -(-layout.bits // 8), alike)
            if on_device and is_large and (stack := on_device.stack(windows.relative(spans, held))):
                staying.append((shard, place, stack))
                kept += [(held, on_device)] * place.is_drawn
                continue
            values = shard.read() if found.spans is None else shard.read(windows.within(spans, held))
            self._wait(place, _Source(path, shard.device, shard.index, digest(values) if is_compared else b""), values)
            if place.is_drawn and (room := room - values.nbytes) >= 0:
                kept.append((spans, values))

        def summarise_there(job: tuple[LocalShard, _Place, Stack]) -> list[ShardValues]:
            shard, place, stack = job
            source = _Source(path, shard.device, shard.index, checksum(stack) if is_compared else b"")
            return _summarise(place, [source], stack)

        if staying:
            found.shards[path] += [summary for (summary,) in side_by_side(summarise_there, staying)]
        if self._snapshot and room >= 0:
            self._snapshot.keep(path, kept)

    def _place(self, layout: Layout, shard: LocalShard) -> _Place | None:
        """None if the shard is outside the inspected slice. Many leaves share each layout."""
        if (key := (id(layout), shard.device)) not in self._places:
            box, held = self._found.spans, bounds(shard.index, layout.shape)
            window = Window(
                box or windows.whole(layout.shape), windows.default_plane(layout, box), self._found.most_cells
            )
            spans = held if box is None else windows.overlap(held, box)
            self._places[key] = None if spans is None else _Place(window, spans, held, shard.is_first_replica)
        return self._places[key]

    def _wait(self, place: _Place, source: _Source, values: np.ndarray) -> None:
        if self._waiting_size + values.size > _WAITING_VALUES:
            self.finish()
        self._waiting.setdefault((place, values.dtype), []).append((source, values))
        self._waiting_size += values.size

    def finish(self) -> None:
        for (place, _), waiting in self._waiting.items():
            sources, values = zip(*waiting)
            with self._found.noting_problems(*(source.path for source in sources)):
                stack = HostStack(values[0][None] if len(values) == 1 else np.array(values))
                for source, summary in zip(sources, _summarise(place, sources, stack)):
                    self._found.shards[source.path].append(summary)
        self._waiting, self._waiting_size = {}, 0


def _summarise(place: _Place, sources: Sequence[_Source], stack: Stack) -> list[ShardValues]:
    window, spans, _, is_drawn = place
    if not stack.nbytes:
        return [ShardValues(one.holder, one.index_in_array, Stats(), one.digest, None, None) for one in sources]
    measured, summaries = cells.measure(window, spans, stack), []
    patches = cells.patches(window, spans, measured) if is_drawn else [None] * len(sources)
    is_finite = not any(stats.nan or stats.inf for stats in measured.stats)
    not_finite = [{}] * len(sources) if is_finite else places_not_finite(stack)
    for position, (source, stats, patch, local) in enumerate(zip(sources, measured.stats, patches, not_finite)):
        if is_drawn and window.most_cells == windows.FINEST and stats.finite:
            local = local | {LARGEST: [measured.place_of_largest(position)]}
        places = {kind: [_in_array(index, spans) for index in local[kind]] for kind in local} if local else None
        summaries.append(ShardValues(source.holder, source.index_in_array, stats, source.digest, patch, places))
    return summaries


def _in_array(index: tuple[int, ...], spans: Spans) -> tuple[int, ...]:
    return tuple(at + start for at, (start, _) in zip(index, spans))
