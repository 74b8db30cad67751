"""Finds slices among a cluster's labelled nodes, and chooses one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tpunb.records.errors import ConnectError
from tpunb.records.generations import SliceType, parse_type
from tpunb.records.hosts import format_ranges
from tpunb.records.requests import Wanted

SLICE_NAME = "ray.io/tpu-slice-name"
WORKER_ID = "ray.io/tpu-worker-id"
POD_TYPE = "ray.io/tpu-pod-type"
TOPOLOGY = "ray.io/tpu-topology"
SIMULATED = "tpunb/simulated"


class NoSlices(ConnectError):
    """The cluster has no TPU at all."""


@dataclass(frozen=True)
class Node:
    labels: dict[str, str]
    resources: dict[str, float]
    free_tpus: float

    @property
    def worker_id(self) -> int:
        return int(self.labels.get(WORKER_ID, 0))


@dataclass(frozen=True)
class FoundSlice:
    name: str
    type: SliceType
    nodes: tuple[Node, ...]  # by worker id

    @property
    def simulated(self) -> bool:
        return SIMULATED in self.nodes[0].labels

    @property
    def missing(self) -> list[int]:
        return sorted(set(range(self.type.hosts)) - {node.worker_id for node in self.nodes})

    @property
    def busy(self) -> bool:
        return any(node.free_tpus < node.resources["TPU"] for node in self.nodes)

    def __str__(self) -> str:
        state = "incomplete" if self.missing else "taken" if self.busy else "free"
        return f"{self.name} ({self.type.name}, {self.type.topology_name}, {state})"


def find_slices(nodes: Iterable[Node]) -> list[FoundSlice]:
    by_name: dict[str, dict[int, Node]] = {}
    for node in nodes:
        if node.resources.get("TPU") and SLICE_NAME in node.labels and POD_TYPE in node.labels:
            by_name.setdefault(node.labels[SLICE_NAME], {})[node.worker_id] = node
    slices = []
    for name, members in sorted(by_name.items()):
        first = members[min(members)]
        try:
            kind = parse_type(first.labels[POD_TYPE], first.labels.get(TOPOLOGY))
        except ConnectError:
            continue  # a generation newer than this release must not hide the others
        if kind.chips_per_host == 8 and first.resources["TPU"] == 4:  # 2x4 comes as one VM or as two
            kind = SliceType(kind.generation, kind.topology, 4)
        slices.append(FoundSlice(name, kind, tuple(members[i] for i in sorted(members))))
    return slices


def choose_slice(slices: list[FoundSlice], wanted: Wanted) -> FoundSlice:
    """The first free, whole slice that matches. Raises a ConnectError that says why there is none."""
    if not slices:
        raise NoSlices(
            f"This Ray cluster has no TPU slice that tpunb knows: no node has a TPU resource and the labels "
            f"{SLICE_NAME} and {POD_TYPE}. Start Ray on every TPU host, or try tpunb with --simulate v6e-16."
        )
    matching = [found for found in slices if _matches(found, wanted)]
    if not matching:
        asked = (wanted.slice, wanted.type.name if wanted.type else wanted.generation, wanted.topology)
        raise ConnectError(
            f"This cluster has no slice that matches {' '.join(filter(None, asked))}. "
            f"It has {', '.join(map(str, slices))}. Choose one with --slice NAME."
        )
    for found in matching:
        if not found.missing and not found.busy:
            return found
    if busy := [found for found in matching if not found.missing]:
        raise ConnectError(
            f"Slice {busy[0].name} ({busy[0].type.name}) is busy: another notebook or Ray job holds its chips. "
            "Free it there (%tpu_disconnect --release), or wait longer with --timeout SECONDS."
        )
    found = matching[0]
    raise ConnectError(
        f"Slice {found.name} ({found.type.name}) is incomplete: {found.type.hosts - len(found.missing)} of "
        f"{found.type.hosts} hosts have joined Ray, and worker {format_ranges(found.missing)} has not. "
        "Start Ray there, or wait longer with --timeout SECONDS."
    )


def _matches(found: FoundSlice, wanted: Wanted) -> bool:
    return (
        wanted.slice in (None, found.name)
        and wanted.generation in (None, found.type.generation.name)
        and (wanted.type is None or wanted.type.name == found.type.name)
        and wanted.topology in (None, found.type.topology_name)
    )
