"""Computes statistics, heat maps and selections of an array, one shard at a time."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tpunb.arrays.layout import Index, Layout, LayoutKind, bounds
from tpunb.arrays.summaries import Block, Patch, Stats

_CHUNK = 2**20
# The positions wanted along one dimension, in increasing order.
Positions = range | np.ndarray


def _real(values: np.ndarray) -> np.ndarray:
    """Converts values to float64. Complex numbers become their magnitudes."""
    return np.abs(values).astype(np.float64) if values.dtype.kind == "c" else values.astype(np.float64)


def statistics(values: np.ndarray) -> Stats:
    """Computes statistics in float64, one chunk at a time to save memory. Complex numbers count by magnitude."""
    total, flat = Stats(), values.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            raw = flat[start : start + _CHUNK]
            chunk = _real(raw)
            is_finite = np.isfinite(chunk)
            finite = chunk if is_finite.all() else chunk[is_finite]
            nan = int(np.isnan(chunk).sum()) if finite is not chunk else 0
            total += Stats(nan=nan, inf=chunk.size - finite.size - nan)
            if finite.size:
                exact = raw if raw.dtype.kind in "iu" else finite  # float64 would round large integers
                mean = float(finite.mean())
                squares = float(np.square(finite - mean).sum())
                total += Stats(finite.size, 0, 0, exact.min().item(), exact.max().item(), mean, squares)
    return total


def digest(values: np.ndarray) -> bytes:
    """Returns a hash of an array's bytes, so that replicas can be compared without sending them."""
    return hashlib.sha1(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data).digest()


def plane(layout: Layout) -> tuple[int | None, int | None]:
    """Chooses the two dimensions that a picture shows as rows and columns.

    It prefers split dimensions, then dimensions longer than 1, and then later dimensions. A vector has None for its
    rows, and a scalar has None for both.
    """
    ranked = sorted(range(len(layout.shape)), key=lambda d: (layout.ways[d] > 1, layout.shape[d] > 1, d))
    rows, columns = [None, None, *sorted(ranked[-2:])][-2:]
    return rows, columns


def heat_shape(layout: Layout, resolution: int) -> tuple[int, int]:
    """Returns the numbers of rows and columns in an array's heat map. Each is at most `resolution`."""
    rows, columns = (1 if dim is None else min(layout.shape[dim], resolution) for dim in plane(layout))
    return rows, columns


def patch(layout: Layout, index: Index, values: np.ndarray, resolution: int) -> Patch | None:
    """Computes one shard's part of the heat map, or None for an empty shard. The shard holds `values` at `index`."""
    if not values.size:
        return None
    dims, spans = plane(layout), bounds(index, layout.shape)
    # For each row and each column of the shard, the row or the column of the heat map that it falls in.
    row_cells, column_cells = (
        np.zeros(1, int) if dim is None else np.arange(*spans[dim]) * count // layout.shape[dim]
        for dim, count in zip(dims, heat_shape(layout, resolution))
    )
    shown = [dim for dim in dims if dim is not None]
    grid = np.moveaxis(values, shown, range(len(shown)))[(None,) * (2 - len(shown))]
    column_starts = np.flatnonzero(np.diff(column_cells, prepend=-1))
    totals = np.zeros((3, row_cells[-1] - row_cells[0] + 1, len(column_starts)))
    step = max(1, _CHUNK // (values.size // len(row_cells)))
    with np.errstate(all="ignore"):
        for start in range(0, len(row_cells), step):
            block = _real(grid[start : start + step])
            block = block.reshape(*block.shape[:2], -1)
            finite = np.isfinite(block)
            counts = finite.sum(2)
            layers = np.stack([np.where(finite, block, 0).sum(2), counts, block.shape[2] - counts])
            rows = row_cells[start : start + step] - row_cells[0]
            by_column = np.add.reduceat(layers, column_starts, axis=2)
            np.add.at(totals.swapaxes(0, 1), rows, by_column.swapaxes(0, 1))
    return Patch(int(row_cells[0]), int(column_cells[0]), totals)


def heat_map(layout: Layout, patches: Iterable[Patch], resolution: int) -> tuple[np.ndarray, np.ndarray]:
    """Joins patches into two grids: the mean of each cell's finite values, and whether the cell holds NaN or Inf."""
    totals = np.zeros((3, *heat_shape(layout, resolution)))
    for part in patches:
        _, rows, columns = part.totals.shape
        totals[:, part.row : part.row + rows, part.column : part.column + columns] += part.totals
    sums, finite_counts, other_counts = totals
    with np.errstate(all="ignore"):
        return sums / finite_counts, other_counts > 0


def thumbnail(values: np.ndarray, side: int = 16) -> Block:
    """Returns a small array as it is, and a large array as a grid of means with at most `side` rows and columns.

    The array's last dimension becomes the columns of the grid.
    """
    if values.size <= side * side:
        return Block(values.shape, values.copy(), True)
    grid = values.reshape(-1, values.shape[-1])
    layout = Layout(grid.shape, "", 0, LayoutKind.SINGLE)
    whole = patch(layout, (slice(None),) * 2, grid, side)
    means, _ = heat_map(layout, [whole] if whole else [], side)
    return Block(values.shape, means, False)


def corner_positions(shape: tuple[int, ...]) -> tuple[list[Positions], int]:
    """Returns the positions that a summary prints along each dimension, and how many come from each end."""
    if math.prod(shape) <= 64:  # small enough to print in full
        edge = max(shape, default=0)
    elif len(shape) <= 2:
        edge = 3
    elif len(shape) == 3:
        edge = 2
    else:
        edge = 1
    return [range(n) if n <= 2 * edge else np.r_[:edge, n - edge : n] for n in shape], edge


def intersect(wanted: Sequence[Positions], index: Index, shape: tuple[int, ...]) -> tuple[Index, tuple] | None:
    """Finds the elements of `wanted` that are in the shard at `index`. Returns None if there are none.

    Otherwise it returns two indices: where those elements go in the result, and where they are in the shard.
    """
    target, source = [], []
    for positions, (start, stop) in zip(wanted, bounds(index, shape)):
        if isinstance(positions, range):
            # Count the wanted positions that come before each end of the shard.
            first = len(range(positions.start, min(start, positions.stop), positions.step))
            last = len(range(positions.start, min(stop, positions.stop), positions.step))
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
    """Splits a NumPy index into the positions to fetch, and an index to apply to the fetched values."""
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
        """Returns whether this part of an index uses up one dimension of the array."""
        return isinstance(part, slice) or (isinstance(part, np.ndarray) and part.dtype != bool)

    wanted: list[Positions] = []
    finish: list[Any] = []
    for part in flat:
        if part is Ellipsis:
            covered = len(shape) - sum(map(consumes, flat))  # how many dimensions the ellipsis stands for
            wanted += map(range, shape[len(wanted) :][:covered])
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
