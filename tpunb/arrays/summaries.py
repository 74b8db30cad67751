"""What hosts report about the values in their shards, and about memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from tpunb.arrays.layout import Index, Layout


@dataclass(frozen=True)
class Stats:
    """`min`, `max`, `mean` and `std` are of the finite values, and NaN if there are none."""

    finite: int = 0
    nan: int = 0
    inf: int = 0
    min: float = math.nan
    max: float = math.nan
    mean: float = math.nan
    squares: float = 0.0  # the sum of squared distances from the mean

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / self.finite) if self.finite else math.nan

    def __add__(self, other: Stats) -> Stats:
        nan, inf, finite = self.nan + other.nan, self.inf + other.inf, self.finite + other.finite
        if not (self.finite and other.finite):
            some = self if self.finite else other
            return Stats(finite, nan, inf, some.min, some.max, some.mean, some.squares)
        gap = other.mean - self.mean
        squares = self.squares + other.squares + gap * gap * self.finite * other.finite / finite
        mean = self.mean + gap * other.finite / finite
        return Stats(finite, nan, inf, min(self.min, other.min), max(self.max, other.max), mean, squares)


@dataclass(frozen=True)
class Patch:
    """A shard's part of a heat map: sums, finite counts and other counts, as an array (3, rows, columns)."""

    row: int
    column: int
    totals: Any


@dataclass(frozen=True)
class ShardValues:
    device: int
    index: Index
    stats: Stats
    digest: bytes
    patch: Patch | None  # only first replicas have one


@dataclass(frozen=True)
class ArrayPreview:
    """One rank's part of the summary of a cell's last expression."""

    layout: Layout
    corners: list[tuple[Index, Any]]
    stats: Stats | None  # None if the array is too large to read unasked


@dataclass(frozen=True)
class HostMemory:
    used: dict[int, int]  # by device
    capacity: dict[int, int] = field(default_factory=dict)  # empty unless the runtime measures memory
    # For each holder of arrays, its bytes by device. Names of one buffer are one holder.
    holders: dict[str, dict[int, int]] = field(default_factory=dict)
