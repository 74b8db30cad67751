"""How tpunb reads a framework's arrays. Each backend has an `ArrayReader`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tpunb.arrays.layout import Index, Layout, MeshInfo, Spans
from tpunb.arrays.reducing.stacks import Stack
from tpunb.model.hosts import Device


class OnDevice(Protocol):
    """A shard that its device can reduce. This doesn't keep it alive."""

    def stack(self, box: Spans) -> Stack | None:
        """A box of the shard, in the shard's own indices. It is None once the array has been dropped or donated."""


@dataclass(frozen=True)
class LocalShard:
    """The part of an array that one of this rank's devices holds."""

    device: int
    index: Index
    is_first_replica: bool  # of an unreduced array, each term has a first replica
    read: Callable[..., np.ndarray]  # copies it to the host; or, given a NumPy index, only that part
    on_device: OnDevice | None = None
    term: int = 0  # which of an unreduced array's partial sums it is


def is_host_leaf(value: Any) -> bool:
    """Whether a view of a pytree should count this leaf, though it is on no device."""
    return is_numpy_numbers(value) or (type(value) is float and not math.isfinite(value))


def is_numpy_numbers(value: Any) -> bool:
    """Whether `value` is a NumPy array or scalar of numbers, which may be of a type such as bfloat16."""
    is_numpy = issubclass(type(value), np.ndarray | np.generic)
    return is_numpy and (value.dtype.kind in "biufc" or value.dtype.type.__module__ == "ml_dtypes")


class DeviceArray(Protocol):
    """A framework's array. Nothing here launches a program across hosts."""

    shape: tuple[int, ...]
    dtype: np.dtype  # the dtype of the data that `pieces` and `shards` give

    @property
    def is_unreduced(self) -> bool:
        """Whether its shards are partial sums. It then has no `pieces`."""

    @property
    def is_deleted(self) -> bool: ...

    @property
    def is_whole(self) -> bool:
        """Whether this rank holds all of the array."""

    def is_ready(self) -> bool: ...

    def pieces(self) -> Iterator[tuple[Index, np.ndarray]]:
        """The whole array if this rank holds it, and otherwise the shards whose first replica is here."""

    def shards(self) -> list[LocalShard]: ...

    def buffers(self) -> dict[tuple[int, int], int]:
        """Maps each local shard's device id and buffer address to its size in bytes."""


class ArrayReader(Protocol):
    """Finds arrays in users' values, and describes them."""

    def leaves(self, value: Any, *, skim: bool = False) -> list[tuple[str, Any]]:
        """The arrays in `value`, abstract ones too, each with its path. `skim` may pass over a corpus."""

    def host_leaves(self, value: Any) -> list[tuple[str, np.ndarray]]:
        """The arrays of numbers in `value` that belong to no device, such as NumPy's, each with its path."""

    def empty_leaves(self, value: Any) -> list[tuple[str, Layout]]:
        """What looks like an array in `value` and can't have values, such as a tracer. Each layout has a `problem`."""

    def map_leaves(self, function: Callable[[str, Any], Any], value: Any) -> Any:
        """`value` with each of its leaves, array or not, replaced by `function(path, leaf)`."""

    def as_array(self, value: Any) -> DeviceArray | None: ...

    def as_record(self, value: Any, devices: Mapping[int, Device]) -> Any:
        """A plain record for a device, a mesh or a sharding, and None for anything else."""

    def layout(self, leaf: Any) -> Layout: ...

    def mesh(self, value: Any) -> MeshInfo | None:
        """The mesh that `value` is, or lies on."""

    def live_arrays(self) -> list[DeviceArray]: ...

    def to_numpy(self, leaf: Any) -> np.ndarray: ...
