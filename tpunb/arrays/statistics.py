"""Statistics and histograms of values, in a form that can be added up over shards."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tpunb.arrays.reducing import kernels
from tpunb.arrays.reducing.floats import Format
from tpunb.arrays.reducing.stacks import Stack, each_whole
from tpunb.arrays.reducing.tiling import Ruling
from tpunb.arrays.summaries import MINUS_INF, NAN, PLACES_KEPT, PLUS_INF, Places, Stats

_MOST_BINS = 96


class Measurement:
    """The moments of the arrays in a stack, which are not empty. A cell may have several entries in each of them."""

    def __init__(self, stack: Stack, rulings: Sequence[Ruling]) -> None:
        self.tiling, results = stack.reduce(kernels.moments, rulings)
        self.moments = found = kernels.Moments(*results)
        weights, counts = kernels.sum_weights(found.min.dtype), np.maximum(found.finite, 1)
        total = sum(part * np.float64(weight) for part, weight in zip(results[-3:], weights))
        self.is_filled = found.finite > 0
        with np.errstate(all="ignore"):
            self.means = np.where(self.is_filled, np.ldexp(total / counts, found.exponent), 0)
            spreads = np.sqrt(np.maximum(found.squares, 0, dtype=np.float64) / counts)
            self._stds = np.where(self.is_filled, np.ldexp(spreads, found.exponent), 0)

    @functools.cached_property
    def stats(self) -> list[Stats]:
        """Those of each array."""
        found, axes = self.moments, tuple(range(1, self.means.ndim))
        nan, plus, minus, finite = (counts.sum(axes, np.int64, keepdims=True) for counts in found[:4])
        limits = np.finfo(found.min.dtype) if found.min.dtype.kind == "f" else np.iinfo(found.min.dtype)
        low = found.min.min(axes, keepdims=True, where=self.is_filled, initial=limits.max)
        high = found.max.max(axes, keepdims=True, where=self.is_filled, initial=limits.min)
        with np.errstate(all="ignore"):
            _, exponent = np.frexp(np.maximum(-low.astype(np.float64), high))  # the unit in which nothing overflows
            means, stds = np.ldexp(self.means, -exponent), np.ldexp(self._stds, -exponent)
            mean = (found.finite * means).sum(axes, keepdims=True) / finite
            mean = mean.clip(*(np.ldexp(end.astype(np.float64), -exponent) for end in (low, high)))
            variance = (found.finite * (stds**2 + (means - mean) ** 2)).sum(axes, keepdims=True) / finite
            mean, std = np.ldexp(mean, exponent), np.ldexp(np.sqrt(variance), exponent)
        if not finite.all():
            low, high = np.where(finite, low, np.nan), np.where(finite, high, np.nan)
        columns = finite, nan, plus + minus, low, high, mean, std, minus
        return [Stats(*row) for row in zip(*(column.ravel().tolist() for column in columns))]

    def place_of_largest(self, position: int) -> tuple[int, ...]:
        """The first index of the largest magnitude in one of the arrays, which has finite values."""
        found, largest = self.moments, self.stats[position].largest
        has_it = self.is_filled[position] & ((found.min if largest < 0 else found.max)[position] == largest)
        entries = np.full(has_it.sum(), position), *np.argwhere(has_it).T
        return min(self.tiling.indices(entries, found.largest_at[entries]))[1:]


def statistics(stack: Stack) -> Stats:
    """The statistics of all values in a stack. Complex numbers count by magnitude."""
    return Stats.total(Measurement(stack, each_whole(stack)).stats) if all(stack.shape) else Stats()


def places_not_finite(stack: Stack) -> list[Places]:
    """For each array in a stack, the first indices of each kind of value that is not finite."""
    tiling, results = stack.reduce(kernels.first_not_finite, each_whole(stack))
    found: list[Places] = [{} for _ in range(stack.shape[0])]
    for kind, positions in zip((NAN, PLUS_INF, MINUS_INF), results):
        hits = np.nonzero(positions < math.prod(tiling.cell_shape))
        for position, *index in sorted(tiling.indices(hits[:-1], positions[hits])):
            if len(indices := found[position].setdefault(kind, [])) < PLACES_KEPT:
                indices.append(tuple(index))
    return found


def holds_nan(stack: Stack) -> bool:
    if stack.real_dtype.kind != "f" or not all(stack.shape):
        return False
    return bool(stack.reduce(kernels.any_nan, each_whole(stack))[1][0].any())


def checksum(stack: Stack) -> bytes:
    """A hash of the bits of a stack's one array, so that replicas can be compared without reading them."""
    strides = np.array([math.prod(stack.shape[dim + 1 :]) % 2**32 for dim in range(len(stack.shape))], np.uint32)
    _, sums = stack.reduce(kernels.checksums, each_whole(stack), strides)
    return b"".join(part.sum(dtype=np.uint32).tobytes() for part in sums)


@dataclass(frozen=True)
class Bins:
    """A histogram of finite values. Bins are `2 ** exponent` wide, and the first begins at `first` times that.

    So each bin lies within one bin of any coarser histogram, and hosts can count without agreeing on a range.
    """

    first: int = 0
    exponent: int = 0
    counts: tuple[int, ...] = ()

    @classmethod
    def of(cls, stack: Stack) -> Bins:
        """The histogram of a stack's one array."""
        if not (stats := statistics(stack)).finite:
            return cls()
        low, high = stats.min, stats.max
        # Bins narrower than the second term could not be told apart, and zeros have no scale of their own.
        _, exponent = math.frexp(max(high / _MOST_BINS - low / _MOST_BINS, max(-low, high) * 2**-40, 2**-1000))
        first, last = (math.floor(Fraction(end) / Fraction(2) ** exponent) for end in (low, high))
        if first == last:
            return cls(first, exponent, (stats.finite,))
        edges = np.ldexp(np.arange(first + 1.0, last + 1), exponent)
        # Always as many limits, so that other values need no other program.
        limits = np.pad(_keys_from(edges, stack.real_dtype), (0, _MOST_BINS + 1 - len(edges)), "edge")
        _, (counts,) = stack.reduce(kernels.count_below, each_whole(stack), limits)
        below = counts.reshape(-1, len(limits)).sum(0, np.int64)[: len(edges)]
        return cls(first, exponent, tuple(np.diff([0, *below, stats.finite]).tolist()))

    @classmethod
    def join(cls, parts: Iterable[Bins]) -> Bins:
        filled = [part for part in parts if part.counts]
        if not filled:
            return cls()
        exponent = max(part.exponent for part in filled)
        while True:
            first = min(part.first >> (exponent - part.exponent) for part in filled)
            last = max((part.first + len(part.counts) - 1) >> (exponent - part.exponent) for part in filled)
            if last - first <= _MOST_BINS:
                break
            exponent += 1
        counts = [0] * (last - first + 1)
        for part in filled:
            for number, count in enumerate(part.counts, part.first):
                counts[(number >> (exponent - part.exponent)) - first] += count
        return cls(first, exponent, tuple(counts))

    @property
    def edges(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.nan_to_num(np.ldexp(self.first + np.arange(len(self.counts) + 1.0), self.exponent))


def _keys_from(edges: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """For each edge, the key of the least value of `dtype` that is not below it."""
    if dtype.kind != "f":
        return np.ceil(edges).astype(dtype)
    with np.errstate(under="ignore"):
        nearest = edges.astype(dtype)
    return Format(np, dtype.itemsize).keys(nearest) + (nearest < edges)
