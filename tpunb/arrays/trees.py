"""Layouts across hosts and across a pytree: combining, folding, and what sharding would save."""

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

Leaves = list[tuple[str, Layout]]
LARGE_BYTES = 2**20
_NUMBER = re.compile(r"\d+")


def combine(by_rank: Mapping[int, Leaves], name: str) -> Leaves:
    """One layout for each leaf. Where each host has an array of its own, those become one "per-host" layout."""
    first = by_rank[min(by_rank)]
    if all(leaves is first for leaves in by_rank.values()):
        return first
    kinds = group_by_value({rank: tuple((p, a.type_name) for p, a in leaves) for rank, leaves in by_rank.items()})
    if len(kinds) > 1:
        (one, these), (other, those), *_ = kinds.items()
        a, b = (next((f"{path} {kind}".strip() for path, kind in x if (path, kind) not in y), "nothing")
                for x, y in ((one, other), (other, one)))  # fmt: skip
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


def short_path(path: str) -> str:
    """`['layers'][0].kernel.value` gives `layers[0].kernel`."""
    return re.sub(r"\['([^\W\d]\w*)'\]", r".\1", path).removesuffix(".value").removeprefix(".")


@dataclass(frozen=True)
class Row:
    """Leaves that differ only by the numbers in their paths."""

    path: str
    layout: Layout
    count: int


def fold(leaves: Leaves) -> list[Row]:
    groups: dict[tuple, tuple[Layout, list[list[str]]]] = {}
    for path, layout in leaves:
        short = short_path(path)
        key = tuple(_NUMBER.split(short)), layout.type_name, layout.spec_name, layout.device_ids, layout.deleted
        groups.setdefault(key, (layout, []))[1].append(_NUMBER.findall(short))
    rows = []
    for (pieces, *_), (layout, numbers) in groups.items():
        spans = [c[0] if len(set(c)) == 1 else f"{{{format_ranges(map(int, c))}}}" for c in zip(*numbers)]
        path = "".join(piece + span for piece, span in zip(pieces, [*spans, ""]))
        rows.append(Row(re.sub(r"\[\{([\d,-]+)\}\]", r"[\1]", path), layout, len(numbers)))
    return rows


def bytes_by_device(rows: Sequence[Row]) -> dict[int, int]:
    by_devices: Counter[tuple[int, ...]] = Counter()
    for row in rows:
        by_devices[row.layout.device_ids] += 0 if row.layout.deleted else row.count * row.layout.shard_bytes
    totals: Counter[int] = Counter()
    for devices, size in by_devices.items():
        totals.update(dict.fromkeys(devices, size))
    return dict(totals)


@dataclass(frozen=True)
class Advice:
    path: str
    problem: str
    suggestion: str
    saved_bytes: int  # on each device that holds it


def advise(rows: Sequence[Row], device_count: int) -> list[Advice]:
    """Large arrays that are replicated or on one device, by what sharding them would save."""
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
            problem = {"per-host": "is whole on every host", "compiler": f"has {layout.replicas} copies"}.get(
                layout.kind, "sits on one device"
            )
            suggestion, after = f"split {ways} ways", layout.nbytes // ways
        if after < layout.shard_bytes:
            found.append(Advice(row.path, problem, suggestion, row.count * (layout.shard_bytes - after)))
    return sorted(found, key=lambda advice: -advice.saved_bytes)


def _spare_axes(layout: Layout) -> list[str]:
    return [axis for axis in layout.replicated_over if axis != STAND_IN_AXIS]


def _spread(layout: Layout) -> Layout:
    """Gives each unused mesh axis to a dimension that it divides: an unsplit one if it can, and a long one."""
    assert layout.mesh
    sizes = layout.mesh.shape
    for axis in _spare_axes(layout):
        fits = [dim for dim, size in enumerate(layout.shard_shape) if size % sizes[axis] == 0]
        if fits:
            dim = max((not layout.spec[dim], layout.shard_shape[dim], -dim) for dim in fits)[2] * -1
            spec = tuple((*axes, axis) if d == dim else axes for d, axes in enumerate(layout.spec))
            layout = dataclasses.replace(layout, spec=spec)
    return layout
