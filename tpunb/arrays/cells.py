"""Reduces the values in a window to a grid of cells. Each shard gives a patch, and the patches are joined."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpunb.arrays.layout import Spans
from tpunb.arrays.reducing.stacks import Stack
from tpunb.arrays.reducing.tiling import Ruling
from tpunb.arrays.statistics import Measurement
from tpunb.arrays.summaries import Block, Patch
from tpunb.arrays.windows import Window

# The layers of a patch. The first five are sums and counts, which add up. Sums are in units of `_unit`.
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


def measure(window: Window, spans: Spans, stack: Stack) -> Measurement:
    """Reduces each array in `stack` over the window's cells. They all lie at `spans`, which is inside the window."""
    rulings = [Ruling(stop - start) for start, stop in spans]
    for dim, step in zip(window.plane, window.steps):
        if dim is not None:
            rulings[dim] = Ruling(step, (spans[dim][0] - window.spans[dim][0]) % step)
    return Measurement(stack, [Ruling(1), *rulings])


def patches(window: Window, spans: Spans, measured: Measurement) -> list[Patch]:
    """A patch for each array that `measure` has reduced."""
    region, found, (rows, columns) = _region(window, spans), measured.moments, window.plane
    layers = _blank(len(found.finite), region.rows, region.columns)

    def fill(layer: int, function: np.ufunc, entries: np.ndarray) -> None:
        entries = _by_cell(measured, function, entries)
        if rows is not None and columns is not None and rows > columns:
            entries = entries.swapaxes(1 + rows, 1 + columns)
        layers[:, layer] = entries.reshape(len(layers), region.rows, region.columns)

    counts = {_FINITE: found.finite, _NAN: found.nan, _PLUS_INF: found.plus_inf, _MINUS_INF: found.minus_inf}
    with np.errstate(all="ignore"):
        for layer, entries in (counts | {_SUM: measured.means * (found.finite / _unit(window))}).items():
            fill(layer, np.add, entries)
        fill(_MIN, np.minimum, np.where(measured.is_filled, found.min, np.inf))
        fill(_MAX, np.maximum, np.where(measured.is_filled, found.max, -np.inf))
    return [Patch(region.row, region.column, layers, position) for position in range(len(layers))]


def patch(window: Window, spans: Spans, stack: Stack) -> Patch:
    """The patch of a stack's one array."""
    return patches(window, spans, measure(window, spans, stack))[0]


def _by_cell(measured: Measurement, function: np.ufunc, entries: np.ndarray) -> np.ndarray:
    for axis, cells in enumerate(measured.tiling.cells):
        if len(cells) > cells[-1] + 1:
            entries = function.reduceat(entries, np.flatnonzero(np.diff(cells, prepend=-1)), axis, np.float64)
    return entries


def _unit(window: Window) -> int:
    """A power of two that no cell has more values than. In that unit, a sum can't overflow."""
    return 1 << (window.values_per_cell - 1).bit_length()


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
        means = (layers[_SUM] / (layers[_FINITE] / _unit(window))).clip(low, high)
    return Cells(means, low, high, *layers[_NAN:_MIN])


def thumbnail(stack: Stack, side: int = 16) -> Block:
    """Returns a stack's one array as it is if it is small, and otherwise as a grid of means with at most `side` a side.

    The array's last dimension becomes the columns of the grid, and the others share its rows.
    """
    shape, rulings, rows = stack.shape[1:], [], side
    if math.prod(shape) <= side * side:
        return Block(shape, np.array(stack.read().values[0]), True)
    for size in stack.shape[:-1]:
        rulings.append(Ruling(math.ceil(size / rows)))
        rows //= math.ceil(size / rulings[-1].step)
    measured = Measurement(stack, [*rulings, Ruling(math.ceil(shape[-1] / side))])
    shares = measured.moments.finite / (1 << math.prod(shape).bit_length())  # so that no sum overflows
    with np.errstate(all="ignore"):
        means = _by_cell(measured, np.add, measured.means * shares) / _by_cell(measured, np.add, shares)
    return Block(shape, means.reshape(-1, means.shape[-1]), False)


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
