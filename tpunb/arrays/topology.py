"""Works out how a logical mesh lies on the chips."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tpunb.arrays.layout import MeshInfo
from tpunb.model.generations import Coords, SliceType
from tpunb.model.hosts import SliceInfo


@dataclass(frozen=True)
class Axis:
    """How one mesh axis lies on the chips. A group is a set of devices that differ only along this axis."""

    name: str
    size: int
    hosts: int  # the largest number of hosts in one group
    hops: int  # the largest number of links between two neighbours in a group
    crosses_slices: bool = False

    @property
    def crosses_hosts(self) -> bool:
        return self.hosts > 1


def distance(kind: SliceType, a: Coords, b: Coords) -> int:
    """Returns the number of links on the shortest path between two chips of one slice."""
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
        crosses_slices = any(device.slice != group[0].slice for group in groups for device in group)
        axes.append(Axis(name, size, hosts, hops, crosses_slices))
    return axes
