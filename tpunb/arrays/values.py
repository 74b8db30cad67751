"""Statistics, heat maps and selections, worked out shard by shard."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tpunb.arrays.layout import Index, Layout, LayoutKind, bounds
from tpunb.arrays.summaries import Patch, Stats
from tpunb.planning.records import Block

_CHUNK = 2**20
# The positions wanted along one dimension, rising.
Positions = range | np.ndarray


def _real(values: np.ndarray) -> np.ndarray:
    return np.abs(values).astype(np.float64) if values.dtype.kind == "c" else values.astype(np.float64)


def statistics(values: np.ndarray) -> Stats:
    """In float64, a chunk at a time. Complex numbers count by their magnitude."""
    total, flat = Stats(), values.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            raw = flat[start : start + _CHUNK]
            chunk = _real(raw)
            finite = chunk if (is_finite := np.isfinite(chunk)).all() else chunk[is_finite]
            nan = int(np.isnan(chunk).sum()) if finite is not chunk else 0
            total += Stats(0, nan, chunk.size - finite.size - nan)
            if finite.size:
                exact = raw if raw.dtype.kind in "iu" else finite  # float64 would round large integers
                mean = float(finite.mean())
                squares = float(np.square(finite - mean).sum())
                total += Stats(finite.size, 0, 0, exact.min().item(), exact.max().item(), mean, squares)
    return total


def digest(values: np.ndarray) -> bytes:
    return hashlib.sha1(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data).digest()


def plane(layout: Layout) -> tuple[int | None, int | None]:
    """The dimensions that a picture shows as rows and columns: split ones first, then long ones."""
    ranked = sorted(range(len(layout.shape)), key=lambda d: (layout.ways[d] > 1, layout.shape[d] > 1, d))
    rows, columns = [None, None, *sorted(ranked[-2:])][-2:]
    return rows, columns


def heat_shape(layout: Layout, resolution: int) -> tuple[int, int]:
    rows, columns = (1 if dim is None else min(layout.shape[dim], resolution) for dim in plane(layout))
    return rows, columns


def patch(layout: Layout, index: Index, values: np.ndarray, resolution: int) -> Patch | None:
    if not values.size:
        return None
    dims, spans = plane(layout), bounds(index, layout.shape)
    cells = [
        np.zeros(1, int) if dim is None else np.arange(*spans[dim]) * count // layout.shape[dim]
        for dim, count in zip(dims, heat_shape(layout, resolution))
    ]
    shown = [dim for dim in dims if dim is not None]
    grid = np.moveaxis(values, shown, range(len(shown)))[(None,) * (2 - len(shown))]
    column_starts = np.flatnonzero(np.diff(cells[1], prepend=-1))
    totals = np.zeros((3, cells[0][-1] - cells[0][0] + 1, len(column_starts)))
    step = max(1, _CHUNK // (values.size // len(cells[0])))
    with np.errstate(all="ignore"):
        for start in range(0, len(cells[0]), step):
            block = _real(grid[start : start + step])
            block = block.reshape(*block.shape[:2], -1)
            finite = np.isfinite(block)
            counts = finite.sum(2)
            layers = np.stack([np.where(finite, block, 0).sum(2), counts, block.shape[2] - counts])
            rows = cells[0][start : start + step] - cells[0][0]
            np.add.at(totals.swapaxes(0, 1), rows, np.add.reduceat(layers, column_starts, axis=2).swapaxes(0, 1))
    return Patch(int(cells[0][0]), int(cells[1][0]), totals)


def heat_map(layout: Layout, patches: Iterable[Patch], resolution: int) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's mean of finite values, and whether it holds any others."""
    totals = np.zeros((3, *heat_shape(layout, resolution)))
    for part in patches:
        _, rows, columns = part.totals.shape
        totals[:, part.row : part.row + rows, part.column : part.column + columns] += part.totals
    with np.errstate(all="ignore"):
        return totals[0] / totals[1], totals[2] > 0


def thumbnail(values: np.ndarray, side: int = 16) -> Block:
    """Its last dimension is the columns."""
    if values.size <= side * side:
        return Block(values.shape, values.copy(), True)
    grid = values.reshape(-1, values.shape[-1])
    layout = Layout(grid.shape, "", 0, LayoutKind.SINGLE)
    whole = patch(layout, (slice(None),) * 2, grid, side)
    return Block(values.shape, heat_map(layout, filter(None, [whole]), side)[0], False)


def corner_positions(shape: tuple[int, ...]) -> tuple[list[Positions], int]:
    """The elements that a summary prints, and how many of them come from each end of a long dimension."""
    edge = 3 if len(shape) <= 2 else 2 if len(shape) == 3 else 1
    edge = max(shape, default=0) if math.prod(shape) <= 64 else edge
    return [range(n) if n <= 2 * edge else np.r_[:edge, n - edge : n] for n in shape], edge


def intersect(wanted: Sequence[Positions], index: Index, shape: tuple[int, ...]) -> tuple[Index, tuple] | None:
    """Where a shard's share of `wanted` goes in the result, and the index that takes it from the shard."""
    target, source = [], []
    for positions, (start, stop) in zip(wanted, bounds(index, shape)):
        if isinstance(positions, range):
            first, last = (
                len(range(positions.start, min(end, positions.stop), positions.step)) for end in (start, stop)
            )
        else:
            first, last = map(int, np.searchsorted(positions, (start, stop)))
        if first >= last:
            return None
        part = positions[first:last]
        target.append(slice(first, last))
        source.append(
            range(part[0] - start, part[-1] - start + 1, part.step) if isinstance(part, range) else part - start
        )
    if all(isinstance(part, range) for part in source):
        return tuple(target), tuple(slice(part.start, part.stop, part.step) for part in source)  # type: ignore[union-attr]
    return tuple(target), np.ix_(*source)


def plan_selection(key: Any, shape: tuple[int, ...]) -> tuple[list[Positions], tuple]:
    """Splits a NumPy index into the positions to fetch and the index that finishes the job on them."""
    key = key if isinstance(key, tuple) else (key,)
    parts: list[Any] = []
    for part in key:
        if not (part is None or part is Ellipsis or isinstance(part, slice)):
            part = np.asarray(part) if np.size(part) else np.asarray(part, int)
        parts.append(part)
    # NumPy itself checks the index, on an array that takes no memory. Fancy indices are checked as they come.
    np.broadcast_to(np.empty((), "V0"), shape)[tuple(parts)]
    flat: list[Any] = []
    for part in parts:
        is_mask = isinstance(part, np.ndarray) and part.dtype == bool and part.ndim
        flat += part.nonzero() if is_mask else [part]

    def consumes(part: Any) -> bool:
        return isinstance(part, slice) or (isinstance(part, np.ndarray) and part.dtype != bool)

    wanted: list[Positions] = []
    finish: list[Any] = []
    for part in flat:
        if part is Ellipsis:
            wanted += map(range, shape[len(wanted) :][: len(shape) - sum(map(consumes, flat))])
        elif isinstance(part, slice):
            span = range(shape[len(wanted)])[part]
            wanted.append(span if span.step > 0 else span[::-1])
            part = slice(None, None, 1 if span.step > 0 else -1)
        elif consumes(part):
            unique, inverse = np.unique(part.astype(np.int64) % max(1, shape[len(wanted)]), return_inverse=True)
            wanted.append(range(unique[0], unique[0] + 1) if unique.size == 1 else unique)
            part = inverse.reshape(part.shape) if part.ndim else 0
        finish.append(part)
    return [*wanted, *map(range, shape[len(wanted) :])], tuple(finish)
