"""Records in which hosts report the values in their shards, and their use of memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpunb.arrays.layout import Index, Layout

NAN, PLUS_INF, MINUS_INF, LARGEST = "NaN", "+Inf", "-Inf", "largest"
Places = dict[str, list[tuple[int, ...]]]  # for each of those kinds of value, its first indices
PLACES_KEPT = 3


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
    std: float = math.nan
    minus_inf: int = 0  # how many of `inf` are negative

    @property
    def not_finite(self) -> dict[str, int]:
        """How many values there are of each kind that is not finite."""
        return {NAN: self.nan, PLUS_INF: self.inf - self.minus_inf, MINUS_INF: self.minus_inf}

    @property
    def largest(self) -> float:
        """The value of the largest magnitude, with its sign."""
        return self.min if -self.min > self.max else self.max

    def __reduce__(self) -> tuple:
        return Stats, tuple(vars(self).values())  # far quicker than the default, and a reply may have thousands

    def __add__(self, other: Stats) -> Stats:
        return Stats.total([self, other])

    @classmethod
    def total(cls, parts: Iterable[Stats]) -> Stats:
        """The statistics of all the parts' values together."""
        finite = nan = inf = minus_inf = 0
        low = high = mean = std = math.nan
        for part in parts:
            nan, inf, minus_inf = nan + part.nan, inf + part.inf, minus_inf + part.minus_inf
            if part.finite and not finite:
                low, high, mean, std = part.min, part.max, part.mean, part.std
            elif part.finite:
                # Nothing here is larger than the values, so nothing overflows.
                half_gap, share = part.mean / 2 - mean / 2, part.finite / (finite + part.finite)
                old, new = math.sqrt(finite / (finite + part.finite)), math.sqrt(share)
                std = math.hypot(old * std, new * part.std, 2 * old * new * half_gap)
                low, high, mean = min(low, part.min), max(high, part.max), mean + half_gap * share + half_gap * share
            finite += part.finite
        return cls(finite, nan, inf, low, high, mean, std, minus_inf)


class Patch(NamedTuple):
    """One shard's part of a grid of cells. `row` and `column` are the position of its first cell in the whole grid.

    Its numbers are `stack[position]`. Patches that were computed together share one array, which is quick to send.
    """

    row: int
    column: int
    stack: Any
    position: int


@dataclass(frozen=True)
class Gone:
    """Stands for a part of a picture whose values can never be read again."""

    why: str  # with what the user can run to get them


class ShardValues(NamedTuple):
    """A summary of the values in one shard."""

    holder: int  # a device's id; or a rank, if the array is on no device
    index_in_array: Index
    stats: Stats
    digest: bytes  # a hash of the values, for comparing replicas; it may be empty if there are none
    patch: Patch | None  # only the first replica of each part has one
    places: Places | None


@dataclass(frozen=True)
class ArrayPreview:
    """One rank's part of the summary that is shown when a cell's last expression is an array."""

    layout: Layout
    corners: list[tuple[Index, Any]]
    stats: Stats | None  # None if the array is too large to read unless the user asks, or is unreduced
    is_ready: bool = True


@dataclass(frozen=True)
class HostMemory:
    """One worker's report of the memory on its devices, in bytes."""

    used: dict[int, int]  # by device
    capacity: dict[int, int] = field(default_factory=dict)  # empty unless the runtime measures memory
    # For each holder of arrays, its bytes by device. Several names for one buffer count as one holder.
    holders: dict[str, dict[int, int]] = field(default_factory=dict)
    in_host_memory: dict[str, int] = field(default_factory=dict)  # for each holder, its bytes outside the devices
    # The path and the layout of each holder's arrays. To keep the replies small, only rank 0 lists them.
    leaves: dict[str, list[tuple[str, Layout]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Block:
    """What a device holds: its values, or the means of a coarse grid over them."""

    shape: tuple[int, ...]
    values: Any
    is_exact: bool
