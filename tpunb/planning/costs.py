"""Estimates times from a generation's published figures. docs/estimates.md gives the model and its limits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tpunb.arrays.advice import LARGE_BYTES
from tpunb.model.generations import SliceType
from tpunb.model.hosts import Device
from tpunb.model.units import format_bytes
from tpunb.planning.records import Collective, Memory, Traffic

HOP_SECONDS = 1e-6


@dataclass(frozen=True)
class _Extent:
    """How a group of devices lies along one physical axis of the slice."""

    chips: int  # how many positions along the axis the group occupies
    hops: int  # how many links lie between its farthest members
    is_ring: bool  # whether the group fills an axis that wraps around

    @property
    def links(self) -> int:
        """The number of links that a chip can send on along this axis. A ring is used in both directions."""
        return 2 if self.is_ring else 1


def _extents(kind: SliceType, group: Sequence[Device]) -> list[_Extent]:
    """Returns an extent for each physical axis along which the group has more than one position."""
    extents = []
    for dim, (size, wraps) in enumerate(zip(kind.topology, kind.wraparound or (False,) * 3)):
        positions = {device.coords[dim] for device in group}
        if len(positions) > 1:
            span = max(positions) - min(positions)
            if wraps:  # the other way round the ring may be shorter
                other_way = size - span if len(positions) == 2 else size
                span = min(span, size // 2, other_way)
            extents.append(_Extent(len(positions), span, is_ring=wraps and len(positions) == size))
    return extents


def hops(kind: SliceType, group: Sequence[Device]) -> int:
    """Returns the number of links that data crosses to get from one end of a group to the other."""
    return sum(extent.hops for extent in _extents(kind, group))


def bytes_sent(op: str, result_bytes: float, members: int) -> float:
    """Returns the bytes that each member of a group sends in a collective, with the best algorithm."""
    share = (members - 1) / members
    factors = {"all-reduce": 2 * share, "reduce-scatter": members - 1, "collective-permute": 1}
    return result_bytes * factors.get(op, share)


def bandwidth(kind: SliceType, op: str, group: Sequence[Device]) -> float | None:
    """Returns the most bytes per second that each member of a group can send in the collective `op`.

    The result is None if the speed of a link isn't published, or if the group spans several slices.
    """
    link = kind.generation.link_bytes_per_second
    if link is None or any(device.slice != group[0].slice for device in group):
        return None
    cores, chips = kind.generation.devices_per_chip, len({device.coords for device in group})
    if chips == 1 and len(group) > 1:  # no link is used, so the speed of the chip's memory is the limit
        return kind.generation.hbm_bytes_per_second / cores
    link /= cores
    if op == "collective-permute":
        return link
    extents = _extents(kind, group)
    if not extents:
        return link
    links = float(sum(extent.links for extent in extents))
    if op.endswith("all-to-all"):  # half of all data crosses the middle of the longest axis
        share = (len(group) - 1) / len(group)
        links = min(links, *(4 * extent.links * share / extent.chips for extent in extents))
    else:  # members on one chip combine their data, so that it leaves the chip once
        links *= (len(group) - 1) / (chips - 1)
    return link * links


def collective_seconds(kind: SliceType, op: str, result_bytes: int, group: Sequence[Device]) -> float | None:
    """Estimates the time of one collective, or returns None if the bandwidth is unknown."""
    if (speed := bandwidth(kind, op, group)) is None:
        return None
    latency = HOP_SECONDS * hops(kind, group) * (2 if op == "all-reduce" else 1)
    return max(latency, bytes_sent(op, result_bytes, len(group)) / speed)


def compute_seconds(kind: SliceType, flops: float) -> float:
    """Estimates the time that one device needs for `flops`, at its peak bf16 speed."""
    return flops * kind.generation.devices_per_chip / kind.generation.bf16_flops


def memory_seconds(kind: SliceType, nbytes: float) -> float:
    """Estimates the time that one device needs to read or write `nbytes` of its memory."""
    return nbytes * kind.generation.devices_per_chip / kind.generation.hbm_bytes_per_second


def total_seconds(ops: Iterable[Collective]) -> float | None:
    """Adds up the estimated times of collectives. Returns None if any of the times is unknown."""
    times = [op.total_seconds for op in ops]
    return None if None in times else sum(filter(None, times))


@dataclass(frozen=True)
class AxisTotal:
    """The totals for all the collectives over one set of mesh axes."""

    count: int
    nbytes: int
    seconds: float | None


def by_axes(ops: Iterable[Collective]) -> dict[tuple[str, ...], list[Collective]]:
    """Groups collectives by the mesh axes that they run over."""
    groups: dict[tuple[str, ...], list[Collective]] = {}
    for op in ops:
        groups.setdefault(op.axes, []).append(op)
    return groups


def totals(ops: Iterable[Collective]) -> dict[tuple[str, ...], AxisTotal]:
    """Adds up the collectives over each set of mesh axes."""
    found = {}
    for axes, group in by_axes(ops).items():
        count = sum(1 if op.count is None else op.count for op in group)
        nbytes = sum(op.total_bytes for op in group)
        found[axes] = AxisTotal(count, nbytes, total_seconds(group))
    return found


def bounds(kind: SliceType, traffic: Traffic, memory: Memory, touched_bytes: int | None = None) -> dict[str, float]:
    """Returns lower bounds on the time of a step, in seconds, by the name of the resource that sets each bound.

    A step takes at least as long as the largest bound, even if all its work overlaps.
    """
    found = {"compute": compute_seconds(kind, traffic.flops - traffic.conditional_flops)}
    moved = memory.arguments + (memory.outputs or 0)
    if touched_bytes is not None:  # a lookup or an update in place leaves most of its array alone
        moved = min(moved, max(touched_bytes, (memory.outputs or 0) - (memory.donated or 0)))
    found["HBM traffic"] = memory_seconds(kind, moved)
    for axes, ops in by_axes(op for op in traffic.ops if not op.conditional).items():
        if axes and total_seconds(ops) is not None:
            # Permutations in opposite directions don't share a link.
            shares = ((op.total_seconds or 0) / (2 if op.kind == "collective-permute" else 1) for op in ops)
            found[f"collectives over {' × '.join(axes)}"] = sum(shares)
    return found


def surprises(kind: SliceType, traffic: Traffic) -> list[str]:
    """Returns messages about large gathers that could be avoided, and about collectives that outlast computing."""
    found = []
    for op in traffic.ops:
        what = f"{op.shape} ({format_bytes(op.nbytes)}) is gathered over {' × '.join(op.axes)}"
        where = f" See {op.source}" if op.source else ""
        if op.nbytes >= LARGE_BYTES and op.fate == "sliced":
            found.append(
                f"{what} only to be split again another way. Give it one sharding throughout, or change one axis "
                f"at a time.{where}"
            )
        elif op.nbytes >= LARGE_BYTES and op.fate == "returned":
            found.append(f"{what} only to be returned. Leave it sharded, with out_shardings.{where}")
    talking, computing = total_seconds(traffic.ops), compute_seconds(kind, traffic.flops)
    if talking and talking > max(computing, 1e-3) and computing and not traffic.unknown_kernels:
        found.append(f"Collectives would take {round(talking / computing, 1):,g} times as long as computing.")
    return found
