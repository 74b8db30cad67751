"""Finds the arrays of a pytree that are sharded unlike the others, and suggests shardings that take less memory."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from tpunb.arrays.layout import STAND_IN_AXIS, Layout, LayoutKind
from tpunb.arrays.trees import Row, pattern

LARGE_BYTES = 2**20


@dataclass(frozen=True)
class Unlike:
    words: str  # on what the siblings are like
    is_among_layers: bool = False  # otherwise it has more copies than its siblings


def find_unlike(rows: Sequence[Row]) -> dict[str, Unlike]:
    """The rows that are unlike their siblings, by path.

    Siblings are the same array of other layers, or else arrays of the same type, or else all the large arrays. Arrays
    of different roles are often split along different dimensions on purpose, so among those only copies count.
    """
    placed = [row for row in rows if row.layout.device_count and not row.layout.deleted]
    large = [row for row in placed if row.layout.nbytes >= LARGE_BYTES]
    unlike = {}
    for among, family in ((large, lambda row: None), (placed, lambda row: row.layout.type_name)):
        for row, usual, count in _minorities(among, family, _copies):
            if _copies(row) > _copies(usual):
                unlike[row.path] = Unlike(
                    f"unlike {count:,} others, such as {usual.path} with {usual.layout.spec_name}"
                )
    for row, usual, count in _minorities(placed, lambda row: pattern(row.members[0]), _split):
        unlike[row.path] = Unlike(f"unlike its {count:,} siblings, which are {_split(usual)}", is_among_layers=True)
    return unlike


def _copies(row: Row) -> float:
    """The share of the array that a device holds. Partial sums are no copies."""
    return 1 / (math.prod(row.layout.ways) * row.layout.terms)


def _split(row: Row) -> str:
    return row.layout.spec_name + (" in host memory" if row.layout.is_offloaded else "")


def _minorities(
    rows: Sequence[Row], family: Callable[[Row], Hashable], trait: Callable[[Row], Hashable]
) -> list[tuple[Row, Row, int]]:
    """Each row whose trait differs from that of two thirds of its family; with one of those, and their number."""
    families: dict[Hashable, list[Row]] = {}
    for row in rows:
        families.setdefault(family(row), []).append(row)
    found = []
    for members in families.values():
        counts: Counter[Hashable] = Counter()
        for row in members:
            counts[trait(row)] += row.count
        ((common, count),) = counts.most_common(1)
        if 3 * count >= 2 * counts.total():
            usual = next(row for row in members if trait(row) == common)
            found += [(row, usual, count) for row in members if trait(row) != common]
    return found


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
        if row.count * layout.device_bytes < LARGE_BYTES or not layout.device_count:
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
    return [axis for axis in layout.replicated_over if axis != STAND_IN_AXIS and axis not in layout.reduced]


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
