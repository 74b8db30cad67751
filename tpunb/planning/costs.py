"""Estimated times, from a generation's published figures. docs/planning.md gives the model and its limits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tpunb.arrays.trees import LARGE_BYTES
from tpunb.model.generations import SliceType
from tpunb.model.hosts import Device
from tpunb.model.units import format_bytes
from tpunb.planning.records import Collective, Memory, Traffic

HOP_SECONDS = 1e-6


def _extents(kind: SliceType, group: Sequence[Device]) -> list[tuple[int, int, bool]]:
    """For each physical axis that a group lies along: its chips there, the links it spans, and whether it is a ring."""
    extents = []
    for dim, (size, wraps) in enumerate(zip(kind.topology, kind.wraparound or (False,) * 3)):
        if len(at := {device.coords[dim] for device in group}) > 1:
            span = max(at) - min(at)
            extents.append(
                (
                    len(at),
                    min(span, size // 2, size - span if len(at) == 2 else size) if wraps else span,
                    wraps and len(at) == size,
                )
            )
    return extents


def hops(kind: SliceType, group: Sequence[Device]) -> int:
    return sum(span for _, span, _ in _extents(kind, group))


def bytes_sent(op: str, result_bytes: float, members: int) -> float:
    """By each member, under the best algorithm."""
    share = (members - 1) / members
    return result_bytes * {"all-reduce": 2 * share, "reduce-scatter": members - 1, "collective-permute": 1}.get(
        op, share
    )


def bandwidth(kind: SliceType, op: str, group: Sequence[Device]) -> float | None:
    """The most bytes a second that each member can send."""
    if (link := kind.generation.link_bytes_per_second) is None or any(d.slice != group[0].slice for d in group):
        return None
    cores, chips = kind.generation.devices_per_chip, len({device.coords for device in group})
    if chips == 1 and len(group) > 1:  # no link is used, and nothing is faster than its memory
        return kind.generation.hbm_bytes_per_second / cores
    link /= cores
    if op == "collective-permute" or not (extents := _extents(kind, group)):
        return link
    links = float(sum(1 + is_ring for _, _, is_ring in extents))
    if op.endswith("all-to-all"):  # half of all data crosses the middle of the longest axis
        share = (len(group) - 1) / len(group)
        links = min(links, *(4 * (1 + is_ring) * share / along for along, _, is_ring in extents))
    else:  # members on one chip combine their data, so that it leaves the chip once
        links *= (len(group) - 1) / (chips - 1)
    return link * links


def collective_seconds(kind: SliceType, op: str, result_bytes: int, group: Sequence[Device]) -> float | None:
    if (speed := bandwidth(kind, op, group)) is None:
        return None
    latency = HOP_SECONDS * hops(kind, group) * (2 if op == "all-reduce" else 1)
    return max(latency, bytes_sent(op, result_bytes, len(group)) / speed)


def compute_seconds(kind: SliceType, flops: float) -> float:
    return flops * kind.generation.devices_per_chip / kind.generation.bf16_flops


def total_seconds(ops: Iterable[Collective]) -> float | None:
    times = [op.total_seconds for op in ops]
    return None if None in times else sum(filter(None, times))


@dataclass(frozen=True)
class AxisTotal:
    count: int
    nbytes: int
    seconds: float | None


def by_axes(ops: Iterable[Collective]) -> dict[tuple[str, ...], list[Collective]]:
    groups: dict[tuple[str, ...], list[Collective]] = {}
    for op in ops:
        groups.setdefault(op.axes, []).append(op)
    return groups


def totals(ops: Iterable[Collective]) -> dict[tuple[str, ...], AxisTotal]:
    return {
        axes: AxisTotal(sum(op.count or 1 for op in on), sum(op.total_bytes for op in on), total_seconds(on))
        for axes, on in by_axes(ops).items()
    }


def bounds(kind: SliceType, traffic: Traffic, memory: Memory) -> dict[str, float]:
    """Times that a step can't beat, however well they overlap, by what sets each."""
    generation = kind.generation
    touched = (memory.arguments + (memory.outputs or 0)) * generation.devices_per_chip
    found = {"compute": compute_seconds(kind, traffic.flops - traffic.conditional_flops)}
    found["HBM traffic"] = touched / generation.hbm_bytes_per_second
    for axes, ops in by_axes(op for op in traffic.ops if not op.conditional).items():
        if axes and total_seconds(ops) is not None:
            # Permutations in opposite directions don't share a link.
            shares = ((op.total_seconds or 0) / (2 if op.kind == "collective-permute" else 1) for op in ops)
            found[f"collectives over {' × '.join(axes)}"] = sum(shares)
    return found


def surprises(kind: SliceType, traffic: Traffic) -> list[str]:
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
    if talking and talking > max(computing, 1e-3) and computing and not traffic.has_kernels:
        worst = max(traffic.ops, key=lambda op: op.total_seconds or 0)
        found.append(
            f"Collectives would take {talking / computing:.2g} times as long as computing. The costliest is the "
            f"{worst.kind} of {worst.shape} over {' × '.join(worst.axes)}, "
            f"at {(worst.total_seconds or 0) / talking:.0%}." + (f" See {worst.source}" if worst.source else "")
        )
    return found
