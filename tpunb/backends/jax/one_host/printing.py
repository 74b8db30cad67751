"""Gives an array that spans hosts the text that it would have on one. This module is the backend's `ArrayPrinting`."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tpunb.arrays.layout import bounds
from tpunb.arrays.printing import GAP, MOST_PRINTED, Piece, format_selection, join, printed_positions
from tpunb.arrays.shards import READY_SECONDS
from tpunb.arrays.values import Positions, intersect
from tpunb.backends.capabilities import AskForPieces
from tpunb.backends.jax import arrays, private
from tpunb.backends.jax.guard import stamps
from tpunb.backends.jax.hooks.launching import plain_array
from tpunb.guard.origins import number_for
from tpunb.model.hosts import name_ranks
from tpunb.process import hooks
from tpunb.process.background import start_thread
from tpunb.process.patches import Patches, require_variables

_PREFIX = "Array("


def install(ask: AskForPieces) -> None:
    texts = _Texts(ask)
    hooks.JAX_PRINTING.install(texts.patch_arrays)
    hooks.JAX_BLOCK_PRINTING.install(texts.patch_blocks)


def find_pieces(name: tuple[int, ...], wanted: Sequence[Positions]) -> list[Piece] | None:
    for array in jax.live_arrays():
        origin = getattr(array, stamps.ORIGIN, None)
        if origin and (origin[0].name, origin[1]) == name[:2] and _name_of(array, wanted) == name:
            return _own_pieces(array, wanted)
    return None


def _name_of(array: Any, wanted: Sequence[Positions]) -> tuple[int, ...] | None:
    """None if other arrays may have the same origin, so that another host could give the wrong one's elements."""
    origin = stamps.known_origin(array)
    if origin is None or origin[0].is_provisional:
        return None
    return origin[0].name, origin[1], origin[0].vote, number_for(arrays.layout(array)), *map(len, wanted)


def _own_pieces(array: Any, wanted: Sequence[Positions]) -> list[Piece]:
    shards = {bounds(shard.index, array.shape): shard for shard in arrays.JaxArray(array).shards()}
    overlaps = [(shard, intersect(wanted, shard.index, array.shape)) for shard in shards.values()]
    return [(overlap[0], shard.read(overlap[1]).copy()) for shard, overlap in overlaps if overlap]


def _read_aside(array: Any, wanted: Sequence[Positions], seconds: float | None) -> list[Piece] | None:
    """Cutting a large shard launches a program. On another thread, that is no part of the caller's trace or step."""
    results: list[list[Piece]] = []
    start_thread("printing", lambda: results.append(_own_pieces(array, wanted))).join(seconds)
    return results[0] if results else None


def _holders_of_gaps(array: Any, wanted: Sequence[Positions], selected: np.ma.MaskedArray) -> frozenset[int]:
    """One rank for each shard that has a missing element."""
    places, gaps = array.sharding.devices_indices_map(array.shape).items(), np.ma.getmaskarray(selected)
    shards = {bounds(index, array.shape): (index, device.process_index) for device, index in reversed(places)}
    overlaps = [(rank, intersect(wanted, index, array.shape)) for index, rank in shards.values()]
    return frozenset(rank for rank, overlap in overlaps if overlap and gaps[overlap[0]].any())


def _lacks_text(array: Any) -> bool:
    """Whether JAX would give only the array's shape, although it has values."""
    sharding = array.sharding
    if sharding.is_fully_addressable or (sharding.is_fully_replicated and sharding.addressable_devices):
        return False
    is_unreduced = getattr(getattr(sharding, "spec", None), "unreduced", None)  # its shards are terms of a sum
    return bool(array.size) and not is_unreduced and not array.is_deleted()


class _Texts:
    def __init__(self, ask: AskForPieces) -> None:
        self._ask, self._pid = ask, os.getpid()

    def patch_arrays(self, patches: Patches) -> None:
        patches.wrap(private.array_type(), "__repr__", lambda own, array: self._text(array, True) or own(array))
        patches.wrap(private.array_type(), "__str__", lambda own, array: self._text(array, False) or own(array))
        patches.wrap(
            private.array_type(), "__format__", lambda own, array, spec: self._text(array, False) or own(array, spec)
        )

    def patch_blocks(self, patches: Patches) -> None:
        from jax._src.shard_map import ShardMapTracer

        require_variables(ShardMapTracer.__init__.__code__, "val")
        for name in ("__str__", "__repr__"):
            patches.wrap(ShardMapTracer, name, self._text_of_blocks)

    def _text(self, array: Any, is_repr: bool) -> str | None:
        if not _lacks_text(array):
            return None
        ending = f"dtype={array.dtype.name}{', weak_type=True' * array.weak_type})"
        selected, elsewhere = self._select(array, printed_positions(array.shape))
        if selected is None or selected.mask.all():
            return f"{_PREFIX}<on {elsewhere}>, shape={array.shape}, {ending}"
        note = f" ({GAP} is on {elsewhere})" if elsewhere else ""
        if not is_repr:
            return format_selection(selected, array.shape) + note
        text = format_selection(selected, array.shape, prefix=_PREFIX, suffix=",", separator=", ")
        return f"{_PREFIX}{text}, {ending}{note}"

    def _text_of_blocks(self, original: Any, tracer: Any) -> str:
        """For a value inside an eager `shard_map`. Its array has one row for each block that differs."""
        array = plain_array(tracer.val)
        if not arrays.is_array(array) or array.is_fully_addressable:
            return str(original(tracer))
        mesh, shape, lines = tracer._trace.mesh, array.shape[1:], []
        selected, elsewhere = self._select(array, [range(len(array)), *printed_positions(shape)])
        places = array.sharding.devices_indices_map(array.shape)
        for position, device in np.ndenumerate(mesh.devices):
            row = places[device][0].start or 0
            if selected is None or (selected.size and np.ma.getmaskarray(selected)[row].all()):
                block = f"<on {name_ranks([device.process_index])}>"
            else:
                block = format_selection(selected[row, ...], shape) if shape else str(selected.data[row])
            lines.append(f"On {device} at mesh coordinates ({', '.join(map(str, mesh.axis_names))},) = {position}:")
            lines.append(f"{block}\n")
        return "\n".join(lines)

    def _select(self, array: Any, wanted: Sequence[Positions]) -> tuple[np.ma.MaskedArray | None, str]:
        """The wanted elements as far as they can be had, and the hosts that have the others."""
        everyone = name_ranks({device.process_index for device in array.sharding.device_set})
        is_in_reach = array.sharding.addressable_devices and os.getpid() == self._pid and not sys.is_finalizing()
        if not is_in_reach or math.prod(map(len, wanted)) > MOST_PRINTED:
            return None, everyone
        name = _name_of(array, wanted)
        # An array without a name may come from a launch that other hosts have skipped, and so never be ready.
        if (pieces := _read_aside(array, wanted, None if name else READY_SECONDS)) is None:
            return None, everyone
        selected = join(pieces, wanted, array.dtype)
        if name and (holders := _holders_of_gaps(array, wanted, selected)):
            selected = join(self._ask(name, wanted, pieces, holders) + pieces, wanted, array.dtype)
        return selected, name_ranks(_holders_of_gaps(array, wanted, selected)) if selected.mask.any() else ""
