"""The reductions of one piece. Each gives arrays with a row for each of the piece's cells.

They need no type wider than that of `Arithmetic.real`, as a TPU has no fast float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpunb.arrays.reducing.floats import Format
from tpunb.arrays.reducing.tiling import Piece
from tpunb.arrays.summaries import PLACES_KEPT

Kernel = Callable[..., Sequence[Any]]  # takes an `Arithmetic`, a `Piece`, and any arrays that all pieces share


class Arithmetic(NamedTuple):
    """What kernels compute with."""

    xp: Any  # NumPy, or a module like it
    real: Callable[[Any], Any]  # gives floats or integers of 32 or 64 bits; for complex numbers, their magnitudes
    reduce_rows: Callable[[list[tuple[str, Any]]], Sequence[Any]]  # each array by "add", "minimum" or "maximum"
    count_below: Callable[[Any, Any], Any]  # how many of a row's values are below each of some rising limits


class Moments(NamedTuple):
    """`nan` to `finite` are counts, and the rest covers the finite values."""

    nan: Any
    plus_inf: Any
    minus_inf: Any
    finite: Any
    min: Any
    max: Any
    largest_at: Any  # the position of the first value of the largest magnitude
    exponent: Any  # the rest is of the values divided by 2 to this power, so that nothing overflows
    squares: Any  # the sum of squared distances from the mean
    high_sum: Any  # the sum is that of these three, each times its `sum_weights`
    middle_sum: Any
    low_sum: Any


class _Keys:
    """A piece's values as integers in the same order."""

    def __init__(self, arithmetic: Arithmetic, piece: Piece) -> None:
        real = arithmetic.real(piece.values)
        self.is_float, self.format = real.dtype.kind == "f", Format(arithmetic.xp, real.dtype.itemsize)
        self.keys, self._is_inside = self.format.keys(real), piece.is_inside
        self.is_finite = piece.is_inside & (abs(self.keys) < self.format.infinity) if self.is_float else piece.is_inside

    def not_finite(self) -> list[Any]:
        """Where the values are NaN, +Inf and -Inf."""
        if not self.is_float:
            return [self._is_inside & False] * 3
        keys, infinity = self.keys, self.format.infinity
        return [self._is_inside & is_it for is_it in (abs(keys) > infinity, keys == infinity, keys == -infinity)]


def moments(arithmetic: Arithmetic, piece: Piece) -> Moments:
    xp, of = arithmetic.xp, _Keys(arithmetic, piece)
    keys, is_finite, form = of.keys, of.is_finite, of.format
    least, most = (keys.dtype.type(end) for end in (np.iinfo(keys.dtype).min, np.iinfo(keys.dtype).max))
    ends = [("minimum", xp.where(is_finite, keys, most)), ("maximum", xp.where(is_finite, keys, least))]
    *counts, low, high = arithmetic.reduce_rows(
        [*(("add", is_it.astype(np.int32)) for is_it in (*of.not_finite(), is_finite)), *ends]
    )
    low, high = low[:, None], high[:, None]
    largest = xp.where(~low >= high, low, high) if least else high  # `-low` could overflow
    places = _positions(xp, is_finite & (keys == largest))
    keys, bits = xp.where(is_finite, keys, 0), _bits_per_part(keys.dtype)
    if of.is_float:
        exponent = form.exponent(largest)
        values = form.scaled(keys, exponent)
        parts, gaps = _parts_of_fractions(xp, values, form, bits), values - form.scaled(low, exponent)
        low, high = form.values(low), form.values(high)
    else:
        exponent, mask = xp.zeros(low.shape, np.int32), (1 << bits) - 1
        parts = [keys >> 2 * bits, keys >> bits & mask, keys & mask]
        gaps = (keys - low).view(f"u{keys.dtype.itemsize}").astype(form.float)
    largest_at, *sums = arithmetic.reduce_rows([("minimum", places), *(("add", part) for part in parts)])
    squares = _squares(xp, gaps, is_finite, counts[-1])
    return Moments._make([*counts, low[:, 0], high[:, 0], largest_at, exponent[:, 0], squares, *sums])


def _bits_per_part(dtype: np.dtype) -> int:
    """Values are summed in three parts, whose sums are exact. A sum in float32 would lose a mean that is near zero."""
    return 8 * dtype.itemsize // 3 + 1


def sum_weights(dtype: np.dtype) -> list[float]:
    """What each of the three sums in `Moments` counts for, if `Moments.min` is of this type."""
    bits = _bits_per_part(dtype)
    powers = (1 - bits, 2 - 2 * bits, 2 - 2 * bits) if dtype.kind == "f" else (2 * bits, bits, 0)
    return [2.0**power for power in powers]


def _parts_of_fractions(xp: Any, rest: Any, form: Format, bits: int) -> list[Any]:
    parts = []
    for _ in range(2):
        rest = rest * 2.0 ** (bits - 1)
        whole = xp.round(rest)
        parts.append(whole.astype(form.int))
        rest = rest - whole
    return [*parts, rest]


def _squares(xp: Any, values: Any, is_counted: Any, counts: Any) -> Any:
    counts = xp.maximum(counts, 1).astype(values.dtype)
    means = xp.where(is_counted, values, 0).sum(1) / counts
    gaps = xp.where(is_counted, values - means[:, None], 0)
    return (gaps * gaps).sum(1) - gaps.sum(1) ** 2 / counts  # the second term makes up for the means' rounding


def _positions(xp: Any, is_wanted: Any) -> Any:
    """Each wanted value's position in its row. The others get the row's length."""
    return xp.where(is_wanted, xp.arange(is_wanted.shape[1], dtype=np.int32)[None], is_wanted.shape[1])


def first_not_finite(arithmetic: Arithmetic, piece: Piece) -> list[Any]:
    """For each of NaN, +Inf and -Inf, its first few positions. The row's length stands for none."""
    xp, length, rounds = arithmetic.xp, piece.values.shape[1], []
    by_kind = [_positions(xp, is_of_kind) for is_of_kind in _Keys(arithmetic, piece).not_finite()]
    for _ in range(PLACES_KEPT):
        rounds.append(arithmetic.reduce_rows([("minimum", positions) for positions in by_kind]))
        by_kind = [xp.where(left > first[:, None], left, length) for left, first in zip(by_kind, rounds[-1])]
    return [xp.stack(firsts, 1) for firsts in zip(*rounds)]


def any_nan(arithmetic: Arithmetic, piece: Piece) -> list[Any]:
    return [_Keys(arithmetic, piece).not_finite()[0].any(1)]


def count_below(arithmetic: Arithmetic, piece: Piece, limits: Any) -> list[Any]:
    """How many finite values are below each of these keys. The piece is one cell."""
    of = _Keys(arithmetic, piece)
    most = of.keys.dtype.type(np.iinfo(of.keys.dtype).max)
    return [arithmetic.count_below(arithmetic.xp.where(of.is_finite, of.keys, most)[0], limits)[None]]


def checksums(arithmetic: Arithmetic, piece: Piece, strides: Any) -> list[Any]:
    """Two sums of hashes of each value's bits and index. The piece is one cell.

    Added up over the pieces modulo 2 ** 32, they don't depend on how the array was cut.
    """
    xp, values = arithmetic.xp, piece.values
    places = xp.zeros((), np.uint32)
    for dim, length in enumerate(piece.cell_shape):
        along = (xp.arange(length, dtype=np.uint32) + piece.origin[dim].astype(np.uint32)) * strides[dim]
        places = places[..., None] + along.reshape(*[1] * dim, length)
    parts = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    words, sums = [word for part in parts for word in _words(xp, part)], []
    for seed in (0x9E3779B9, 0x7F4A7C15):
        hashes = _mix(places.reshape(1, math.prod(piece.cell_shape)) + np.uint32(seed))
        for word in words:
            hashes = _mix(hashes ^ word)
        sums.append(xp.where(piece.is_inside, hashes, 0).sum(1, dtype=np.uint32))
    return sums


def _words(xp: Any, values: Any) -> list[Any]:
    """The values' bits, in one or two arrays of uint32."""
    if values.dtype.itemsize == 8:
        return [(values.view(np.uint64) >> shift).astype(np.uint32) for shift in (0, 32)]
    if "float" not in values.dtype.name:
        return [values.astype(np.int32).view(np.uint32)]
    if values.dtype.itemsize < 4:  # a device may widen these as it cuts a piece, which loses a NaN's payload
        values = values.astype(np.float32)
        values = xp.where(xp.isnan(values), np.float32(np.nan), values)
    return [values.view(np.uint32)]


def _mix(words: Any) -> Any:
    """MurmurHash3's last step. No two words give the same, so one changed value always changes the sum."""
    words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
    return words ^ words >> 16
