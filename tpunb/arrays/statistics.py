"""Statistics and histograms of values, in a form that can be added up over shards."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tpunb.arrays.layout import Spans
from tpunb.arrays.summaries import LARGEST, MINUS_INF, NAN, PLACES_KEPT, PLUS_INF, Places, Stats

CHUNK = 2**20  # how many values are converted to float64 at a time
_MOST_BINS = 96


def as_real(values: np.ndarray) -> np.ndarray:
    """Converts values to float64. Complex numbers become their magnitudes."""
    return np.abs(values).astype(np.float64) if values.dtype.kind == "c" else values.astype(np.float64)


def _chunks(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    flat = values.reshape(-1)
    return ((start, flat[start : start + CHUNK]) for start in range(0, flat.size, CHUNK))


def statistics(values: np.ndarray) -> Stats:
    """Computes statistics in float64. Complex numbers count by magnitude."""
    return statistics_of_each(np.asarray(values)[None])[0]


def statistics_of_each(stack: np.ndarray) -> list[Stats]:
    """The statistics of each array in `stack`. For small arrays, that is far quicker than one call for each."""
    flat = stack.reshape(len(stack), math.prod(stack.shape[1:]))
    chunks = [_statistics_of_rows(flat[:, start : start + CHUNK]) for start in range(0, flat.shape[1], CHUNK)]
    return [sum(rest, first) for first, *rest in zip(*chunks)] if chunks else [Stats()] * len(stack)


def _statistics_of_rows(raw: np.ndarray) -> list[Stats]:
    with np.errstate(all="ignore"):
        real = as_real(raw)
        is_finite = np.isfinite(real)
        if is_finite.all():
            exact = raw if raw.dtype.kind in "iu" else real  # float64 would round large integers
            nan = minus = np.zeros(len(raw), int)
            finite, low, high, mean = nan + raw.shape[1], exact.min(1), exact.max(1), real.mean(1)
            gaps = real - mean[:, None]
        else:
            finite, nan, minus = is_finite.sum(1), np.isnan(real).sum(1), (real == -np.inf).sum(1)
            real[~is_finite] = np.nan
            low, high, mean = np.fmin.reduce(real, 1), np.fmax.reduce(real, 1), np.nansum(real, 1) / finite
            gaps = np.where(is_finite, real - mean[:, None], 0)
        columns = finite, nan, raw.shape[1] - finite - nan, low, high, mean, np.einsum("ij,ij->i", gaps, gaps), minus
    return [Stats(*row) for row in zip(*(column.tolist() for column in columns))]


def find_places(values: np.ndarray, spans: Spans, stats: Stats, with_largest: bool) -> Places:
    """The first indices of each kind of value that is not finite. `values` is the part of an array at `spans`."""
    targets = {NAN: math.nan, PLUS_INF: math.inf, MINUS_INF: -math.inf, LARGEST: stats.largest}
    counts = stats.not_finite | {LARGEST: int(with_largest and stats.finite > 0)}
    missing = {kind: min(count, PLACES_KEPT) for kind, count in counts.items() if count}
    found: Places = {kind: [] for kind in missing}
    for start, chunk in _chunks(values) if missing else ():
        chunk = chunk if chunk.dtype.kind in "iu" else as_real(chunk)  # float64 would round large integers
        for kind, count in list(missing.items()):
            hits = np.flatnonzero(np.isnan(chunk) if kind == NAN else chunk == targets[kind])[:count]
            for hit in hits:
                local = np.unravel_index(start + hit, values.shape)
                found[kind].append(tuple(int(at) + first for at, (first, _) in zip(local, spans)))
            missing[kind] -= len(hits)
        if not (missing := {kind: count for kind, count in missing.items() if count}):
            break
    return found


@dataclass(frozen=True)
class Bins:
    """A histogram of finite values. Bins are `2 ** exponent` wide, and the first begins at `first` times that.

    So each bin lies within one bin of any coarser histogram, and hosts can count without agreeing on a range.
    """

    first: int = 0
    exponent: int = 0
    counts: tuple[int, ...] = ()

    @classmethod
    def of(cls, arrays: Iterable[np.ndarray]) -> Bins:
        return cls.join(cls._of_chunk(as_real(chunk)) for values in arrays for _, chunk in _chunks(values))

    @classmethod
    def _of_chunk(cls, chunk: np.ndarray) -> Bins:
        finite = chunk[np.isfinite(chunk)]
        if not finite.size:
            return cls()
        low, high = float(finite.min()), float(finite.max())
        # Bins narrower than the second term could not be told apart, and zeros have no scale of their own.
        _, exponent = math.frexp(max(high / _MOST_BINS - low / _MOST_BINS, max(-low, high) * 2**-40, 2**-1000))
        numbers = np.floor(np.ldexp(finite, -exponent)).astype(np.int64)
        numbers[(numbers == 0) & (finite < 0)] = -1  # a tiny value has been rounded to zero
        first = int(numbers.min())
        return cls(first, exponent, tuple(np.bincount(numbers - first).tolist()))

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
