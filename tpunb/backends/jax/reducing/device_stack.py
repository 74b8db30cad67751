"""Reduces a box of a shard with programs of the shard's device alone, in pieces that fit beside what it holds."""

from __future__ import annotations

import functools
import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpunb.arrays.layout import Spans
from tpunb.arrays.reducing.floats import Format
from tpunb.arrays.reducing.kernels import Arithmetic, Kernel
from tpunb.arrays.reducing.stacks import HostStack, real_dtype
from tpunb.arrays.reducing.tiling import MOST_VALUES, Cut, Ruling, Tiling, cut_piece, even_share
from tpunb.backends.jax.capacity.sizes import free_bytes
from tpunb.backends.jax.reducing.settings import plain_settings
from tpunb.process.log import logger

_FEWEST_VALUES = 2**10
_ROOM_PER_VALUE = 16  # a program's temporaries and results take well under this many times a piece


class ShardOnDevice:
    """`read` copies a part of `data` to the host, given both of them."""

    def __init__(self, data: Any, read: Callable[[Any, Any], np.ndarray]) -> None:
        self._data, self._read = weakref.ref(data), read

    def stack(self, box: Spans) -> DeviceStack | None:
        data = self._data()
        return None if data is None or data.is_deleted() else DeviceStack(data, box, self._read)


class DeviceStack:
    """A stack of one array, which is a box of `data`."""

    def __init__(self, data: Any, box: Spans, read: Callable[[Any, Any], np.ndarray]) -> None:
        self._data, self._box, self._read = data, box, read
        self.shape, self.real_dtype = (1, *(stop - start for start, stop in box)), real_dtype(data.dtype, 4)
        self.nbytes = math.prod(self.shape) * data.dtype.itemsize

    def read(self) -> HostStack:
        return HostStack(self._read(self._data, tuple(slice(*span) for span in self._box))[None])

    def reduce(self, kernel: Kernel, rulings: Sequence[Ruling], *shared: np.ndarray) -> tuple[Tiling, list[np.ndarray]]:
        most_values = self._values_that_fit()
        while most_values >= _FEWEST_VALUES:
            tiling = Tiling(self.shape, rulings, most_values)
            try:
                return tiling, self._launch(kernel, tiling, most_values, shared)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if isinstance(error, ValueError) and "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                logger.warning("A device could not reduce %d values at once: %s", most_values, error)
                most_values = most_values // 8 if "RESOURCE_EXHAUSTED" in str(error) else 0
        # The device is quite full, or can't compute with this type. Reading needs neither its memory nor a program.
        values = self._read(self._data, None)[(None, *(slice(*span) for span in self._box))]
        return HostStack(values, self.real_dtype.itemsize).reduce(kernel, rulings, *shared)

    def _values_that_fit(self) -> int:
        """A power of two, so that a small change in the free memory compiles nothing."""
        (device,) = self._data.devices()
        free = _free_bytes(int(time.monotonic())).get(device, math.inf)
        width = max(self.real_dtype.itemsize, self._data.dtype.itemsize)
        return 1 << int(min(MOST_VALUES, max(1, free / (_ROOM_PER_VALUE * width)))).bit_length() - 1

    def _launch(self, kernel: Kernel, tiling: Tiling, most_values: int, shared: Sequence[np.ndarray]) -> list[Any]:
        data, cells, count = self._data, math.prod(cut.cells for cut in tiling.cuts), len(tiling.table)
        at_once = even_share(count, max(1, most_values // cells // 8))  # whose results are about as large as a piece
        table = np.resize(tiling.table, (math.ceil(count / at_once), at_once, *tiling.table.shape[1:]))
        corner = np.array([start for start, _ in self._box])
        with plain_settings(data):  # under which JAX narrows those two to int32 if that will do
            program = _program(kernel, tiling.cuts)
            # Copies, as on a CPU a view would keep the device's buffer.
            launches = [[np.array(part) for part in program(data, corner, rows, *shared)] for rows in table]
        return [tiling.arrange(np.concatenate(parts)[:count]) for parts in zip(*launches)]


@functools.lru_cache(maxsize=1)
def _free_bytes(second: int) -> dict[Any, int]:
    """It is asked once a second, and not for each leaf of a tree. If it is out of date, `reduce` tries again."""
    return free_bytes()


@functools.lru_cache(maxsize=64)  # on a TPU, a program that is kept takes memory of the device
def _program(kernel: Kernel, cuts: tuple[Cut, ...]) -> Callable[..., Sequence[Any]]:
    def tpunb_reduce(data: Any, corner: Any, rows: Any, *shared: Any) -> Sequence[Any]:
        def take(starts: Any, sizes: list[int]) -> Any:
            # XLA widens a narrow type before it slices. Without the barrier it does that once, to the whole shard.
            shard, starts = jax.lax.optimization_barrier((data, corner + starts[1:]))
            return jax.lax.dynamic_slice(shard, starts, sizes[1:], allow_negative_indices=False)[None]

        def reduce_piece(row: Any) -> Sequence[Any]:
            return kernel(Arithmetic(jnp, _real, _reduce_rows, _count_below), cut_piece(jnp, take, cuts, row), *shared)

        return jax.lax.map(reduce_piece, rows)

    return jax.jit(tpunb_reduce)


def _real(values: Any) -> Any:
    dtype = real_dtype(values.dtype, 4)
    return Format(jnp, dtype.itemsize).magnitudes(values) if values.dtype.kind == "c" else values.astype(dtype)


def _reduce_rows(reductions: list[tuple[str, Any]]) -> list[Any]:
    """Integers are reduced in one operation, which halves the time to compile. Sums of floats would lose digits."""
    names, integers = zip(*((name, values) for name, values in reductions if values.dtype.kind != "f"))
    starts = [values.dtype.type(_neutral(name, values.dtype)) for name, values in zip(names, integers)]

    def combine(ones: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        return [getattr(jnp, name)(one, other) for name, one, other in zip(names, ones, others)]

    results = iter(jax.lax.reduce(list(integers), starts, combine, (1,)))
    return [values.sum(1) if values.dtype.kind == "f" else next(results) for name, values in reductions]


def _neutral(name: str, dtype: np.dtype) -> int:
    return {"add": 0, "minimum": np.iinfo(dtype).max, "maximum": np.iinfo(dtype).min}[name]


def _count_below(keys: Any, limits: Any) -> Any:
    """A TPU compares far faster than it sorts or scatters."""
    return jax.lax.map(lambda limit: (keys < limit).sum(dtype=np.int32), limits)
