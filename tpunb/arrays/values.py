"""Selects elements of an array, one shard at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from tpunb.arrays.layout import Index, bounds

# The positions wanted along one dimension, in increasing order.
Positions = range | np.ndarray


def digest(values: np.ndarray) -> bytes:
    """Returns a hash of an array's bytes, so that replicas can be compared without sending them."""
    return xxhash.xxh3_128_digest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def corner_positions(shape: tuple[int, ...]) -> list[Positions]:
    """Returns the positions that a summary prints along each dimension."""
    if math.prod(shape) <= 64:  # small enough to print in full
        edge = max(shape, default=0)
    elif len(shape) <= 2:
        edge = 3
    elif len(shape) == 3:
        edge = 2
    else:
        edge = 1
    return edge_positions(shape, edge)


def edge_positions(shape: tuple[int, ...], edge: int) -> list[Positions]:
    """Returns the positions that are among the first or the last `edge` along each dimension."""
    return [range(n) if n <= 2 * edge else np.r_[:edge, n - edge : n] for n in shape]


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
