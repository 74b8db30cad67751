"""Reading the shards that this host holds."""

from __future__ import annotations

import dataclasses
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tpunb.arrays.layout import Index, Layout, LayoutKind, bounds
from tpunb.arrays.partial import as_term
from tpunb.arrays.reader import ArrayReader, DeviceArray, LocalShard
from tpunb.arrays.reducing.stacks import HostStack, Result, Stack, is_worth_reading, side_by_side
from tpunb.arrays.trees import Leaves
from tpunb.arrays.values import Positions, intersect
from tpunb.arrays.windows import size_of, whole
from tpunb.model.errors import TpunbError

READY_SECONDS = 30.0


def array_leaves(reader: ArrayReader, value: Any, expr: str) -> list[tuple[str, Any]]:
    if leaves := reader.leaves(value):
        return leaves
    kind = type(value).__name__
    remedy = "Put it on the devices first." if kind in ("ndarray", "Tensor") else "Name an array, or a pytree of them."
    raise TpunbError(f"`{expr}` is of type {kind}, and holds no device array. {remedy}")


def layouts_in(reader: ArrayReader, value: Any, expr: str) -> Leaves:
    """The layout of each array in `value`. Those that can't be described say why."""
    empty = reader.empty_leaves(value)
    leaves = reader.leaves(value) if empty else array_leaves(reader, value, expr)
    return [*((path, layout_or_problem(reader, leaf)) for path, leaf in leaves), *empty]


def unreadable(error: Exception) -> str:
    """A layout's `problem`, for an array that raised when it was looked at."""
    cause = textwrap.shorten(f"{type(error).__name__}: {error}", 160, placeholder="…")
    return f"unreadable ({cause.rstrip('.')})"


def layout_or_problem(reader: ArrayReader, leaf: Any) -> Layout:
    try:
        return reader.layout(leaf)
    except TpunbError:
        raise
    except Exception as error:  # a framework gains kinds of arrays, and one of them must not spoil a view of many
        return Layout((), "", 0, LayoutKind.UNKNOWN, problem=unreadable(error))


def deleted_message(name: str) -> str:
    return (
        f"{name} has been deleted, probably by being donated to a jitted call. "
        "Use that call's result, or drop the donation."
    )


def concrete(reader: ArrayReader, leaf: Any, name: str) -> DeviceArray:
    """An array whose shards hold its values."""
    if (array := reader.as_array(leaf)) is None:
        raise TpunbError(f"{name} is abstract, and has no values. %tpu_sharding can describe it.")
    if array.is_deleted:
        raise TpunbError(deleted_message(name))
    if array.is_unreduced:
        layout = reader.layout(leaf)
        raise TpunbError(
            f"{name} is unreduced: its devices hold {layout.partial_name} along {', '.join(layout.unreduced)}, and not "
            "its values. Combine them first, with jax.reshard to a spec without `unreduced`."
        )
    return array


def data_layout(reader: ArrayReader, leaf: Any) -> Layout:
    """The layout of the data that is read, which for PRNG keys has a further dimension."""
    layout = layout_or_problem(reader, leaf)
    array = None if layout.problem else reader.as_array(leaf)
    if array is None or len(array.shape) == len(layout.shape):
        return layout
    extra = len(array.shape) - len(layout.shape)
    return dataclasses.replace(
        layout,
        data_of=layout.type_name,
        shape=array.shape,
        dtype=array.dtype.name,
        bits=8 * array.dtype.itemsize,
        spec=layout.spec + ((),) * extra if layout.mesh else (),
        placed=tuple((device, index + (slice(None),) * extra) for device, index in layout.placed),
    )


def host_layout(values: np.ndarray) -> Layout:
    return Layout(values.shape, values.dtype.name, 8 * values.dtype.itemsize, LayoutKind.CPU)


def owner_of(values: np.ndarray) -> np.ndarray:
    """The array whose memory `values` is a view of, or else `values` itself."""
    return owner_of(values.base) if isinstance(values.base, np.ndarray) else values


def is_mapped_file(values: np.ndarray) -> bool:
    return isinstance(owner_of(values), np.memmap)


def wait_until_ready(arrays: Sequence[DeviceArray], name: str, seconds: float) -> None:
    start = time.monotonic()
    for array in arrays:
        while not array.is_ready():
            if (waited := time.monotonic() - start) > seconds:
                raise TpunbError(
                    f"{name} is still being computed after {seconds:g} s. Try again later; if the program "
                    "that makes it is stuck, run %tpu_restart."
                )
            time.sleep(min(0.05, 0.0002 + waited / 10))


def distinct_shards(array: DeviceArray) -> list[LocalShard]:
    """One shard for each part of the array if this rank holds it all, and otherwise the first replicas here."""
    if array.is_unreduced or not array.is_whole:
        return [shard for shard in array.shards() if shard.is_first_replica]
    return list({bounds(shard.index, array.shape): shard for shard in reversed(array.shards())}.values())


def reduce_shards(
    function: Callable[[Stack], Result], array: DeviceArray, shards: Sequence[LocalShard]
) -> list[Result]:
    """Calls `function` on each of these shards. One that is large stays on its device, if that can reduce it."""

    def on_device(shard: LocalShard) -> Stack | None:
        box = whole(tuple(stop - start for start, stop in bounds(shard.index, array.shape)))
        is_small = is_worth_reading(size_of(box) * array.dtype.itemsize)
        return shard.on_device.stack(box) if shard.on_device and not is_small else None

    stacks = [stack for shard in shards if (stack := on_device(shard))]
    if len(stacks) == len(shards):
        return side_by_side(function, stacks)
    return [function(HostStack(shard.read()[None])) for shard in shards]


def select(array: DeviceArray, wanted: Sequence[Positions]) -> Iterator[tuple[Index, np.ndarray]]:
    """This rank's pieces of the selection, each replica once overall, and where they go in it.

    The selection from an unreduced array has a further, first dimension for its terms.
    """
    for shard in array.shards():
        if shard.is_first_replica and (overlap := intersect(wanted, shard.index, array.shape)):
            piece = overlap[0], shard.read(overlap[1])
            yield as_term(shard.term, *piece) if array.is_unreduced else piece
