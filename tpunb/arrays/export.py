"""A host's share of a value that the notebook asked for."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from tpunb.arrays.assembly import Export, assembled
from tpunb.arrays.reader import ArrayReader, DeviceArray
from tpunb.arrays.shards import deleted_message, select, wait_until_ready
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Device
from tpunb.model.units import format_bytes
from tpunb.transport.serialization import children, pack


def export(
    reader: ArrayReader,
    devices: Mapping[int, Device],
    rank: int,
    value: Any,
    name: str,
    owner: bool,
    limit: int,
    must_match: Callable[[Any, DeviceArray], bool],
) -> tuple[Export, list[tuple[str, Any]]]:
    """This rank's share of `value`. An `owner` gives the structure. All give their shards, one replica of each.

    It also returns the arrays that `must_match` between the ranks, each with a name that all ranks use for it.
    """
    found: list[tuple[Any, DeviceArray]] = []

    def reduce(part: Any) -> Any:
        if (array := reader.as_array(part)) is not None:
            found.append((part, array))
            return assembled, (len(found) - 1, reader.layout(part).reduction if array.is_unreduced else None)
        record = reader.as_record(part, devices)
        return None if record is None else (copy.copy, (record,))

    def sent_shape(part: Any, array: DeviceArray) -> tuple[int, ...]:
        return (reader.layout(part).terms, *array.shape) if array.is_unreduced else array.shape

    result = Export()
    if owner:
        result.structure = pack(value, name, reduce)
    else:
        with contextlib.suppress(TpunbError):  # only its arrays matter here
            pack(value, name, reduce)
    size = sum(math.prod(sent_shape(part, array)) * array.dtype.itemsize for part, array in found)
    size += result.structure.nbytes if result.structure else 0
    if size > limit:
        if not owner:
            return result, []
        raise TpunbError(
            f"{name} is {format_bytes(size)}, over the limit of {format_bytes(limit)} for one pull. "
            f"Pull a part of it, or raise the limit: --max-bytes {math.ceil(size / 2**20)}MiB."
        )
    matching = {id(part) for part, array in found if must_match(part, array)}
    paths = _paths(value, matching | {id(part) for part, array in found if not array.is_whole})
    named, unnamed = [], 0
    for position, (part, array) in enumerate(found):
        if array.is_deleted:
            if not owner:
                continue
            path = _paths(value, {id(part)}).get(id(part), "")
            raise TpunbError(deleted_message(name + path))
        key: Hashable
        if array.is_whole:
            key = rank, position
        else:
            # By path where there is one, as two hosts may have filled a dict in different orders.
            unnamed += id(part) not in paths
            key = paths.get(id(part), unnamed), array.shape, array.dtype.name
        if id(part) in matching and id(part) in paths:
            named.append((name + paths[id(part)], part))
        elif id(part) in matching and not array.is_whole:
            named.append((f"array {unnamed} of {name}", part))
        result.arrays.append((key, sent_shape(part, array), array.dtype))
        if owner or not array.is_whole:
            wait_until_ready([array], name, math.inf)  # unlike a native wait, this one can be interrupted
            pieces = select(array, list(map(range, array.shape))) if array.is_unreduced else array.pieces()
            result.pieces += [(key, index, piece) for index, piece in pieces]
    return result, named


def _paths(value: Any, wanted: set[int]) -> dict[int, str]:
    """The shortest path within `value` to each object whose id is in `wanted`."""
    paths: dict[int, str] = {}
    level, seen = [("", value)], set()
    while level and len(paths) < len(wanted):
        below = []
        for path, part in sorted(level, key=lambda entry: entry[0]):
            if id(part) in wanted:
                paths.setdefault(id(part), path)
            elif id(part) not in seen:
                seen.add(id(part))
                # A default repr holds an address, which differs from host to host.
                below += [(path + step, child) for step, child in children(part) if " at 0x" not in step]
        level = below
    return paths
