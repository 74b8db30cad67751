"""Combines the layouts that hosts report, folds repeated layers of a pytree, and suggests better shardings."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tpunb.arrays.layout import STAND_IN_AXIS, Layout, LayoutKind
from tpunb.model.errors import TpunbError
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import format_ranges, name_ranks

Leaves = list[tuple[str, Layout]]  # the path and the layout of each array in a pytree
LARGE_BYTES = 2**20
_NUMBER = re.compile(r"\d+")


def combine(by_rank: Mapping[int, Leaves], name: str) -> Leaves:
    """Combines the leaves that each rank reported into one layout per leaf.

    If each host has an array of its own for a leaf, those arrays become one PER_HOST layout. Raises TpunbError if the
    ranks differ in their paths, shapes or types. `name` is what the error calls the value.
    """
    first = by_rank[min(by_rank)]
    if all(leaves is first for leaves in by_rank.values()):
        return first
    kinds = group_by_value({rank: _signature(leaves) for rank, leaves in by_rank.items()})
    if len(kinds) > 1:
        (one, these), (other, those), *_ = kinds.items()
        a, b = _first_difference(one, other), _first_difference(other, one)
        raise TpunbError(
            f"{name} is not one value: it has {a} on {name_ranks(these)}, and {b} on {name_ranks(those)}. "
            "Look at one host's with %tpu_pull --host N."
        )
    combined = []
    for position, (path, layout) in enumerate(first):
        others = [leaves[position][1] for leaves in by_rank.values()]
        if any(other.device_ids != layout.device_ids for other in others):
            placed = {device: index for other in others for device, index in other.indices().items()}
            layout = dataclasses.replace(
                layout, kind=LayoutKind.PER_HOST, mesh=None, spec=(), placed=tuple(placed.items())
            )
        combined.append((path, dataclasses.replace(layout, deleted=any(other.deleted for other in others))))
    return combined


def _signature(leaves: Leaves) -> tuple[tuple[str, str], ...]:
    """Returns the path and the type name of each leaf. All ranks must agree on these."""
    return tuple((path, layout.type_name) for path, layout in leaves)


def _first_difference(signature: Sequence[tuple[str, str]], other: Sequence[tuple[str, str]]) -> str:
    """Names the first leaf in `signature` that is not in `other`."""
    for path, type_name in signature:
        if (path, type_name) not in other:
            return f"{path} {type_name}".strip()
    return "nothing"


def short_path(path: str) -> str:
    """Shortens a pytree path for display. For example, `['layers'][0].kernel.value` becomes `layers[0].kernel`."""
    return re.sub(r"\['([^\W\d]\w*)'\]", r".\1", path).removesuffix(".value").removeprefix(".")


@dataclass(frozen=True)
class Row:
    """A row of a table. It stands for `count` leaves that differ only by the numbers in their paths."""

    path: str
    layout: Layout
    count: int


def fold(leaves: Leaves) -> list[Row]:
    """Puts leaves that differ only by the numbers in their paths into one row, such as `layers[0-11].kernel`."""
    groups: dict[tuple, tuple[Layout, list[list[str]]]] = {}
    for path, layout in leaves:
        short = short_path(path)
        key = tuple(_NUMBER.split(short)), layout.type_name, layout.spec_name, layout.device_ids, layout.deleted
        _, numbers = groups.setdefault(key, (layout, []))
        numbers.append(_NUMBER.findall(short))
    rows = []
    for (pieces, *_), (layout, numbers) in groups.items():
        spans = [_name_numbers(column) for column in zip(*numbers)]
        path = "".join(piece + span for piece, span in zip(pieces, [*spans, ""]))
        rows.append(Row(re.sub(r"\[\{([\d,-]+)\}\]", r"[\1]", path), layout, len(numbers)))
    return rows


def _name_numbers(numbers: Sequence[str]) -> str:
    """Returns the number itself if all the numbers are equal, and otherwise their ranges, such as `{0-11}`."""
    if len(set(numbers)) == 1:
        return numbers[0]
    return "{" + format_ranges(map(int, numbers)) + "}"


def bytes_by_device(rows: Sequence[Row]) -> dict[int, int]:
    """Returns the bytes that the rows' arrays take on each device. Deleted arrays take none."""
    by_devices: Counter[tuple[int, ...]] = Counter()
    for row in rows:
        by_devices[row.layout.device_ids] += 0 if row.layout.deleted else row.count * row.layout.shard_bytes
    totals: Counter[int] = Counter()
    for devices, size in by_devices.items():
        totals.update(dict.fromkeys(devices, size))
    return dict(totals)


@dataclass(frozen=True)
class Advice:
    """A suggestion to shard an array differently, so that it takes less memory."""

    path: str
    problem: str
    suggestion: str
    saved_bytes: int  # per device that holds the array


def advise(rows: Sequence[Row], device_count: int) -> list[Advice]:
    """Returns advice for large arrays that are replicated or on one device, with the largest saving first."""
    found = []
    for row in rows:
        layout = row.layout
        if layout.deleted or row.count * layout.shard_bytes < LARGE_BYTES or not layout.device_count:
            continue
        if layout.mesh and (spare := _spare_axes(layout)):
            better = _spread(layout)
            problem = f"is replicated over {', '.join(spare)} ({layout.replicas} copies)"
            suggestion, after = f"as {better.spec_name}", better.shard_bytes
        elif layout.mesh and layout.device_count > 1:
            continue
        else:
            ways = max((math.gcd(size, device_count) for size in layout.shape), default=1)
            if layout.kind == LayoutKind.PER_HOST:
                problem = "is whole on every host"
            elif layout.kind == LayoutKind.COMPILER:
                problem = f"has {layout.replicas} copies"
            else:
                problem = "sits on one device"
            suggestion, after = f"split {ways} ways", layout.nbytes // ways
        if after < layout.shard_bytes:
            found.append(Advice(row.path, problem, suggestion, row.count * (layout.shard_bytes - after)))
    return sorted(found, key=lambda advice: -advice.saved_bytes)


def _spare_axes(layout: Layout) -> list[str]:
    """Returns the mesh axes that the array is replicated over and could be split over instead."""
    return [axis for axis in layout.replicated_over if axis != STAND_IN_AXIS]


def _spread(layout: Layout) -> Layout:
    """Returns a layout in which each spare mesh axis splits a dimension, if the axis divides one evenly.

    It prefers a dimension that is not split yet, then the longest, and then the first.
    """
    assert layout.mesh
    sizes = layout.mesh.shape
    for axis in _spare_axes(layout):
        fits = [dim for dim, size in enumerate(layout.shard_shape) if size % sizes[axis] == 0]
        if fits:
            preference = {dim: (not layout.spec[dim], layout.shard_shape[dim], -dim) for dim in fits}
            dim = max(fits, key=preference.__getitem__)
            spec = tuple((*axes, axis) if d == dim else axes for d, axes in enumerate(layout.spec))
            layout = dataclasses.replace(layout, spec=spec)
    return layout
