"""The text of an array of which only the printed elements are at hand."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tpunb.arrays.layout import Index
from tpunb.arrays.values import Positions, edge_positions

Piece = tuple[Index, np.ndarray]  # some of the selected elements, and their place among all of those
MOST_PRINTED = 2**16  # whatever NumPy's options say, as the elements pass through the controller
GAP = "?"


def printed_positions(shape: tuple[int, ...]) -> list[Positions]:
    """The positions that NumPy prints along each dimension, with its present options."""
    options = np.get_printoptions()
    is_short = math.prod(shape) <= min(options["threshold"], MOST_PRINTED)
    return edge_positions(shape, max(shape, default=0) if is_short else options["edgeitems"])


def join(pieces: Iterable[Piece], wanted: Sequence[Positions], dtype: Any) -> np.ma.MaskedArray:
    """The selected elements. Those that no piece has are masked."""
    shape = [len(positions) for positions in wanted]
    joined, gaps = np.zeros(shape, dtype), np.ones(shape, bool)
    for place, values in pieces:
        joined[place], gaps[place] = values, False
    return np.ma.MaskedArray(joined, gaps)


def format_selection(selected: np.ma.MaskedArray, shape: tuple[int, ...], **options: Any) -> str:
    """What `np.array2string` gives for the array of this shape whose two ends were selected."""
    values = selected.data
    if selected.mask.any():
        texts = [GAP if is_gap else str(value) for value, is_gap in zip(values.flat, selected.mask.flat)]
        values, options = np.array(texts).reshape(values.shape), options | {"formatter": {"all": str}}
    cut = [dim for dim, size in enumerate(shape) if size > values.shape[dim]]
    if not cut:
        return np.array2string(values, threshold=values.size, **options)
    edge = values.shape[cut[0]] // 2
    for dim in cut:  # NumPy prints "..." only if it leaves something out, so add a filler
        values = np.insert(values, edge, np.zeros((), values.dtype), dim)
    return np.array2string(values, threshold=0, edgeitems=edge, **options)
