"""Values that can be reduced where they are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import numpy as np

from tpunb.arrays.reducing.kernels import Arithmetic, Kernel
from tpunb.arrays.reducing.tiling import Ruling, Tiling, cut_piece

_SMALL_BYTES = 4 * 2**20  # reading such a shard costs far less than compiling a program for it
TINY_BYTES = 128 * 2**10  # and reading such a shard less than launching one
_ALIKE_BYTES = 64 * 2**20  # of small shards with one shape and type
_VALUES_AT_ONCE = 2**16  # so that NumPy's temporaries stay in the processor's cache

Item = TypeVar("Item")
Result = TypeVar("Result")


class Stack(Protocol):
    """Arrays of one shape, along a first dimension. NumPy is far quicker on many small ones at once than on each."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def real_dtype(self) -> np.dtype:
        """The type as which kernels see the values."""

    def reduce(self, kernel: Kernel, rulings: Sequence[Ruling], *shared: np.ndarray) -> tuple[Tiling, list[np.ndarray]]:
        """Runs `kernel` on each piece. Each of its results is given as entries along the stack's dimensions."""

    @property
    def nbytes(self) -> int: ...

    def read(self) -> HostStack: ...


def is_worth_reading(nbytes: int, alike: int = 1) -> bool:
    """Whether values are so few that the host should reduce them. One program would serve `alike` such arrays."""
    return nbytes <= TINY_BYTES or (nbytes <= _SMALL_BYTES and nbytes * alike <= _ALIKE_BYTES)


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Gives each of a host's shards a thread, so that their devices compile and compute at the same time."""
    with ThreadPoolExecutor(max(1, len(items)), "tpunb-reduce") as pool:
        return list(pool.map(function, items))


def real_dtype(dtype: np.dtype, least_bytes: int) -> np.dtype:
    """The type of at least that width which holds every value of `dtype`, or every magnitude if it is complex."""
    width = min(8, max(least_bytes, dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize))
    if dtype.kind == "c" or "float" in dtype.name:
        return np.dtype(f"f{width}")
    return np.dtype(f"u{width}" if dtype.kind == "u" else f"i{width}")


def each_whole(stack: Stack) -> list[Ruling]:
    """Makes one cell of each array in a stack."""
    return [Ruling(1), *map(Ruling, stack.shape[1:])]


class HostStack:
    """Values in the host's memory."""

    def __init__(self, values: np.ndarray, least_bytes: int = 8) -> None:
        self.values, self.shape, self.real_dtype = values, values.shape, real_dtype(values.dtype, least_bytes)
        self.nbytes = values.nbytes

    def read(self) -> HostStack:
        return self

    def reduce(self, kernel: Kernel, rulings: Sequence[Ruling], *shared: np.ndarray) -> tuple[Tiling, list[np.ndarray]]:
        tiling = _tiling(self.shape, tuple(rulings), _VALUES_AT_ONCE)
        arithmetic = Arithmetic(np, self._real, _reduce_rows, _count_below)
        with np.errstate(all="ignore"):
            results = [kernel(arithmetic, cut_piece(np, self._take, tiling.cuts, row), *shared) for row in tiling.table]
        return tiling, [tiling.arrange(np.stack(by_piece)) for by_piece in zip(*results)]

    def _take(self, starts: np.ndarray, sizes: list[int]) -> np.ndarray:
        return self.values[tuple(slice(start, start + size) for start, size in zip(starts, sizes))]

    def _real(self, values: np.ndarray) -> np.ndarray:
        return (np.abs(values) if values.dtype.kind == "c" else values).astype(self.real_dtype)


_tiling = functools.lru_cache(maxsize=16)(Tiling)  # the arrays of a model have few shapes between them


def _reduce_rows(reductions: list[tuple[str, np.ndarray]]) -> list[np.ndarray]:
    return [getattr(np, name).reduce(values, 1, values.dtype) for name, values in reductions]


def _count_below(keys: np.ndarray, limits: np.ndarray) -> Any:
    return np.searchsorted(np.sort(keys), limits)
