"""Reduces the values in a window to a grid of cells. Each shard gives a patch, and the patches are joined."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpunb.arrays.layout import Spans
from tpunb.arrays.statistics import CHUNK, as_real
from tpunb.arrays.summaries import Block, Patch
from tpunb.arrays.windows import Window, whole

# The layers of a patch. The first five are sums and counts, which add up.
_SUM, _FINITE, _NAN, _PLUS_INF, _MINUS_INF, _MIN, _MAX = _LAYERS = range(7)


@dataclass(frozen=True)
class Cells:
    """Grids with a number for each cell. The first three cover the finite values, and are NaN if there are none."""

    mean: np.ndarray
    min: np.ndarray
    max: np.ndarray
    nan: np.ndarray  # this and the next two are counts
    plus_inf: np.ndarray
    minus_inf: np.ndarray

    @property
    def largest(self) -> np.ndarray:
        """The value of the largest magnitude, with its sign."""
        return np.where(-self.min > self.max, self.min, self.max)


class _Region(NamedTuple):
    """A rectangle of cells."""

    row: int
    column: int
    rows: int
    columns: int


def patches(window: Window, spans: Spans, stack: np.ndarray) -> list[Patch]:
    """A patch for each array in `stack`. They all lie at `spans`, which is inside the window."""
    region = _region(window, spans)
    layers = _blank(len(stack), region.rows, region.columns)
    for part, values in _chunks(spans, stack):
        row, column, *_ = _region(window, part)
        _add(layers, row - region.row, column - region.column, _reduce(window, part, values))
    return [Patch(region.row, region.column, layers, position) for position in range(len(stack))]


def merge(parts: list[Patch]) -> Patch:
    """One patch that covers all of `parts`."""
    row, column = min(part.row for part in parts), min(part.column for part in parts)
    rows = max(part.row + part.stack.shape[2] for part in parts) - row
    columns = max(part.column + part.stack.shape[3] for part in parts) - column
    layers = _blank(1, rows, columns)
    for part in parts:
        _add(layers, part.row - row, part.column - column, part.stack[part.position][None])
    return Patch(row, column, layers, 0)


def join(window: Window, parts: Iterable[Patch]) -> Cells:
    (layers,) = merge([Patch(0, 0, _blank(1, *window.grid_shape), 0), *parts]).stack
    is_empty = layers[_FINITE] == 0
    low, high = (np.where(is_empty, np.nan, layers[layer]) for layer in (_MIN, _MAX))
    with np.errstate(all="ignore"):
        return Cells(layers[_SUM] / layers[_FINITE], low, high, *layers[_NAN:_MIN])


def thumbnail(values: np.ndarray, side: int = 16) -> Block:
    """Returns a small array as it is, and a large array as a grid of means with at most `side` rows and columns.

    The array's last dimension becomes the columns of the grid.
    """
    if values.size <= side * side:
        return Block(values.shape, values.copy(), True)
    grid = values.reshape(-1, values.shape[-1])
    window = Window(whole(grid.shape), (0, 1), (side, side))
    return Block(values.shape, join(window, patches(window, window.spans, grid[None])).mean, False)


def _blank(count: int, rows: int, columns: int) -> np.ndarray:
    layers = np.zeros((count, len(_LAYERS), rows, columns))
    layers[:, _MIN], layers[:, _MAX] = np.inf, -np.inf
    return layers


def _add(layers: np.ndarray, row: int, column: int, more: np.ndarray) -> None:
    target = layers[..., row : row + more.shape[2], column : column + more.shape[3]]
    with np.errstate(all="ignore"):
        target[:, :_MIN] += more[:, :_MIN]
    target[:, _MIN] = np.minimum(target[:, _MIN], more[:, _MIN])
    target[:, _MAX] = np.maximum(target[:, _MAX], more[:, _MAX])


def _region(window: Window, spans: Spans) -> _Region:
    """The cells that a box reaches into."""
    firsts, counts = [], []
    for dim, step in zip(window.plane, window.steps):
        start, stop = (0, 1) if dim is None else (end - window.spans[dim][0] for end in spans[dim])
        firsts.append(start // step)
        counts.append((stop - 1) // step - start // step + 1)
    return _Region(*firsts, *counts)


def _chunks(spans: Spans, stack: np.ndarray) -> Iterator[tuple[Spans, np.ndarray]]:
    """Splits large arrays into boxes, so that the copies in float64 stay small."""
    shape = stack.shape[1:]
    if math.prod(shape) <= CHUNK:
        yield spans, stack
        return
    dim = next(dim for dim, size in enumerate(shape) if size > 1)
    step, (first, last) = max(1, CHUNK // math.prod(shape[dim + 1 :])), spans[dim]
    for start in range(first, last, step):
        part = (*spans[:dim], (start, min(start + step, last)), *spans[dim + 1 :])
        yield from _chunks(part, stack[(slice(None),) * (dim + 1) + (slice(start - first, start - first + step),)])


def _reduce(window: Window, spans: Spans, stack: np.ndarray) -> np.ndarray:
    """The layers of each array in `stack`, over the cells that `spans` reaches into."""
    hidden = tuple(1 + dim for dim in range(len(spans)) if dim not in window.plane)
    cell_starts = {}
    for dim, step in zip(window.plane, window.steps):
        if dim is not None and step > 1:
            start, stop = spans[dim]
            cell_starts[1 + dim] = np.maximum(
                0, np.arange(-((start - window.spans[dim][0]) % step), stop - start, step)
            )
    rows, columns = window.plane

    def by_cell(function: np.ufunc, values: np.ndarray) -> np.ndarray:
        values = function.reduce(values, hidden, np.float64, keepdims=True) if hidden else values
        for axis, starts in sorted(cell_starts.items(), reverse=True):
            values = function.reduceat(values, starts, axis, np.float64)
        if rows is not None and columns is not None and rows > columns:
            values = values.swapaxes(1 + rows, 1 + columns)
        return values.reshape(len(values), *layers.shape[2:])

    layers = _blank(len(stack), *_region(window, spans)[2:])
    with np.errstate(all="ignore"):
        real = as_real(stack)
        is_finite = np.isfinite(real)
        if is_finite.all():
            summed = lowest = highest = real
            layers[:, _FINITE] = by_cell(np.add, is_finite[:1])
        else:
            summed, lowest, highest = (np.where(is_finite, real, neutral) for neutral in (0, np.inf, -np.inf))
            kinds = {_FINITE: is_finite, _NAN: np.isnan(real), _PLUS_INF: real == np.inf, _MINUS_INF: real == -np.inf}
            for layer, is_of_kind in kinds.items():
                layers[:, layer] = by_cell(np.add, is_of_kind)
        layers[:, _SUM] = by_cell(np.add, summed)
        layers[:, _MIN], layers[:, _MAX] = by_cell(np.minimum, lowest), by_cell(np.maximum, highest)
    return layers
