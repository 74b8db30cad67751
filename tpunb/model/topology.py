"""How a logical mesh lies on the chips."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tpunb.arrays.layout import MeshInfo
from tpunb.model.generations import Coords, SliceType
from tpunb.model.hosts import SliceInfo


@dataclass(frozen=True)
class Axis:
    name: str
    size: int
    hosts: int  # the most that one of its groups touches
    hops: int  # the most links between two neighbours along it
    crosses_slices: bool = False

    @property
    def crosses_hosts(self) -> bool:
        return self.hosts > 1


def distance(kind: SliceType, a: Coords, b: Coords) -> int:
    rings = kind.wraparound or (False,) * len(kind.topology)
    gaps = (abs(p - q) for p, q in zip(a, b))
    return sum(min(gap, size - gap) if ring else gap for gap, size, ring in zip(gaps, kind.topology, rings))


def describe_axes(info: SliceInfo, mesh: MeshInfo) -> list[Axis]:
    devices = {device.id: device for device in info.devices}
    axes = []
    for name, size in mesh.shape.items():
        groups = [[devices[i] for i in group] for group in mesh.groups((name,))]
        hosts = max(len({device.host for device in group}) for group in groups)
        pairs = (pair for group in groups for pair in itertools.pairwise(group))
        hops = max((distance(info.type, a.coords, b.coords) for a, b in pairs if a.slice == b.slice), default=0)
        axes.append(Axis(name, size, hosts, hops, any(d.slice != group[0].slice for group in groups for d in group)))
    return axes
