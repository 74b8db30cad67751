"""Cuts an array into pieces of one shape, so that one compiled program can reduce them all.

The array is ruled into cells, and a piece is either several whole cells or a part of one. So the results have about one
entry for each cell, however large the array is.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

MOST_VALUES = 2**20  # in a piece. The kernels rely on it, for their counts and sums of integers to fit into int32.


class Ruling(NamedTuple):
    """Along one dimension, a cell is `step` long. The first cell begins `lead` before the array does."""

    step: int
    lead: int = 0


class Piece(NamedTuple):
    """What a kernel reduces. The two arrays have a row for each cell, whose values are in the array's order."""

    values: Any
    is_inside: Any  # the other values only fill the piece up
    origin: Any  # the index in the array at which the piece begins
    cell_shape: tuple[int, ...]


class Cut(NamedTuple):
    """How pieces are cut along one dimension. It is all that a program must know when it is compiled."""

    cells: int
    step: int
    taken: int  # how much is read from the array
    overhangs: bool  # whether some piece reaches past an end of the array


class _Stretch(NamedTuple):
    """Where a piece lies along one dimension."""

    start: int  # of what is read
    origin: int
    low: int  # this and `high` bound the values that count, from `origin`
    high: int


class Tiling:
    """`table` has a row for each piece, which holds the four fields of `_Stretch` for each dimension."""

    def __init__(self, shape: tuple[int, ...], rulings: Sequence[Ruling], most_values: int) -> None:
        room, steps, counts = most_values, [1] * len(shape), [1] * len(shape)
        for dim, ruling in reversed(list(enumerate(rulings))):
            steps[dim] = even_share(min(ruling.step, shape[dim]), room)
            room //= steps[dim]
        for dim, ruling in reversed(list(enumerate(rulings))):
            if steps[dim] == ruling.step:
                counts[dim] = even_share(math.ceil((ruling.lead + shape[dim]) / ruling.step), room)
                room //= counts[dim]
        along = [_stretches(*each) for each in zip(shape, rulings, counts, steps)]
        self.cuts = tuple(
            Cut(count, step, min(count * step, length), any(one.start != one.origin for one in stretches))
            for length, count, step, stretches in zip(shape, counts, steps, along)
        )
        self.cell_shape = tuple(steps)
        self.table = np.array(list(itertools.product(*along)), np.int64).swapaxes(1, 2)
        self._pieces_along = [len(stretches) for stretches in along]
        # Along each dimension: where each entry of the results begins in the array, and the cell that it belongs to.
        self.origins: list[np.ndarray] = []
        self.cells: list[np.ndarray] = []
        for stretches, cut, ruling in zip(along, self.cuts, rulings):
            entries = [
                (one.origin + at, (one.origin + max(at, one.low) + ruling.lead) // ruling.step)
                for one in stretches
                for at in range(0, one.high, cut.step)
            ]
            origins, cells = np.array(entries).T
            self.origins.append(origins)
            self.cells.append(cells)

    def arrange(self, results: np.ndarray) -> np.ndarray:
        """Turns results by piece and by cell into entries along each of the array's dimensions."""
        rank, rest = len(self.cuts), results.shape[2:]
        counts = [cut.cells for cut in self.cuts]
        paired = [axis for dim in range(rank) for axis in (dim, rank + dim)]
        ordered = results.reshape(*self._pieces_along, *counts, -1).transpose(*paired, 2 * rank)
        entries = ordered.reshape(*(pieces * count for pieces, count in zip(self._pieces_along, counts)), *rest)
        return entries[tuple(slice(len(origins)) for origins in self.origins)]

    def indices(self, entries: Sequence[np.ndarray], positions: np.ndarray) -> list[tuple[int, ...]]:
        """The indices in the array of the values that have these positions in these entries' rows."""
        offsets = np.unravel_index(positions, self.cell_shape)
        columns = (origins[entry] + offset for origins, entry, offset in zip(self.origins, entries, offsets))
        return list(zip(*(column.tolist() for column in columns)))


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts that cover `total` and are at most `most` each."""
    return math.ceil(total / math.ceil(total / most))


def _stretches(length: int, ruling: Ruling, cells: int, step: int) -> list[_Stretch]:
    size, found = cells * step, []
    last_start = max(0, length - size)
    for corner in range(-ruling.lead, length, cells * ruling.step):
        low, high = max(corner, 0), min(corner + cells * ruling.step, length)
        if cells > 1:
            found.append(_Stretch(min(low, last_start), corner, low - corner, high - corner))
            continue
        for first in range(low, high, step):  # within one cell, a piece can move back rather than overhang
            start = min(first, last_start)
            found.append(_Stretch(start, start, first - start, min(first + step, high) - start))
    return found


def cut_piece(xp: Any, take: Callable[[Any, list[int]], Any], cuts: tuple[Cut, ...], row: Any) -> Piece:
    """The piece for a row of a tiling's table. `take` reads a box of the array, given its start and its shape."""
    start, origin, low, high = row
    values, masks = take(start, [cut.taken for cut in cuts]), []
    for dim, cut in enumerate(cuts):
        size, others = cut.cells * cut.step, [other for other in range(len(cuts)) if other != dim]
        if size > cut.taken:
            values = xp.pad(values, [(0, (size - cut.taken) * (other == dim)) for other in range(len(cuts))])
        if cut.overhangs:
            values = xp.roll(values, start[dim] - origin[dim], dim)
        positions = xp.arange(size, dtype=row.dtype)
        masks.append(xp.expand_dims((low[dim] <= positions) & (positions < high[dim]), others))

    def by_cell(box: Any) -> Any:
        split = box.reshape([size for cut in cuts for size in (cut.cells, cut.step)])
        ordered = split.transpose([*range(0, split.ndim, 2), *range(1, split.ndim, 2)])
        return ordered.reshape(math.prod(cut.cells for cut in cuts), -1)

    is_inside = functools.reduce(xp.logical_and, masks)
    return Piece(by_cell(values), by_cell(is_inside), origin, tuple(cut.step for cut in cuts))
