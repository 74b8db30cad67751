"""Records in which hosts report the values in their shards, and their use of memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from tpunb.arrays.layout import Index, Layout


@dataclass(frozen=True)
class Stats:
    """Statistics of some values. Adding two Stats gives the statistics of both sets of values together.

    `finite`, `nan` and `inf` are counts. `min`, `max`, `mean` and `std` cover only the finite values, and are NaN if
    there are none.
    """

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
    """One shard's part of a heat map. `row` and `column` are the position of its first cell in the whole map.

    `totals` is an array of shape (3, rows, columns). For each cell, it has the sum of the finite values, the count of
    the finite values, and the count of the other values.
    """

    row: int
    column: int
    totals: Any


@dataclass(frozen=True)
class ShardValues:
    """A summary of the values in one device's shard."""

    device: int
    index: Index
    stats: Stats
    digest: bytes  # a hash of the values, for comparing replicas
    patch: Patch | None  # only the first replica of each part has a patch


@dataclass(frozen=True)
class ArrayPreview:
    """One rank's part of the summary that is shown when a cell's last expression is an array."""

    layout: Layout
    corners: list[tuple[Index, Any]]
    stats: Stats | None  # None if the array is too large to read unless the user asks


@dataclass(frozen=True)
class HostMemory:
    """One worker's report of the memory on its devices, in bytes."""

    used: dict[int, int]  # by device
    capacity: dict[int, int] = field(default_factory=dict)  # empty unless the runtime measures memory
    # For each holder of arrays, its bytes by device. Several names for one buffer count as one holder.
    holders: dict[str, dict[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Block:
    """What a device holds: its values, or the means of a coarse grid over them."""

    shape: tuple[int, ...]
    values: Any
    is_exact: bool
