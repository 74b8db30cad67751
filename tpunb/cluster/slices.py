"""Finds slices among a cluster's labelled nodes, and chooses one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tpunb.model.errors import ConnectError
from tpunb.model.generations import SliceType, parse_type
from tpunb.model.hosts import format_ranges
from tpunb.model.options import ConnectOptions

SLICE_NAME = "ray.io/tpu-slice-name"
WORKER_ID = "ray.io/tpu-worker-id"
POD_TYPE = "ray.io/tpu-pod-type"
TOPOLOGY = "ray.io/tpu-topology"
SIMULATED = "tpunb/simulated"
IN_MULTISLICE = "tpunb/in-multislice"  # the host's metadata names other slices that it is to work with


class NoSlices(ConnectError):
    """The cluster has no TPU at all."""


@dataclass(frozen=True)
class Node:
    """A Ray node, with its labels, its total resources and the number of its TPU chips that are not reserved."""

    labels: dict[str, str]
    resources: dict[str, float]
    free_tpus: float
    id: str = ""

    @property
    def worker_id(self) -> int:
        return int(self.labels.get(WORKER_ID, 0))


@dataclass(frozen=True)
class FoundSlice:
    """A slice in the Ray cluster, with those of its nodes that have joined."""

    name: str
    type: SliceType
    nodes: tuple[Node, ...]  # by worker id

    @property
    def simulated(self) -> bool:
        return SIMULATED in self.nodes[0].labels

    @property
    def is_part_of_multislice(self) -> bool:
        return IN_MULTISLICE in self.nodes[0].labels

    @property
    def missing(self) -> list[int]:
        """The worker ids of the hosts that have not joined Ray."""
        return sorted(set(range(self.type.hosts)) - {node.worker_id for node in self.nodes})

    @property
    def busy(self) -> bool:
        return any(node.free_tpus < node.resources["TPU"] for node in self.nodes)

    @property
    def state(self) -> str:
        if self.missing:
            return "incomplete"
        return "taken" if self.busy else "free"

    @property
    def incompleteness(self) -> str:
        """A sentence that tells the user which hosts are missing."""
        return (
            f"Slice {self.name} ({self.type.name}) is incomplete: {len(self.nodes)} of {self.type.hosts} hosts have "
            f"joined Ray, and worker {format_ranges(self.missing)} has not."
        )

    def __str__(self) -> str:
        return f"{self.name} ({self.type.name}, {self.type.topology_name}, {self.state})"


def find_slices(nodes: Iterable[Node]) -> list[FoundSlice]:
    """Groups the TPU nodes into slices by their labels. The slices are sorted by name."""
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


def describe_unknown_types(nodes: Iterable[Node]) -> list[str]:
    """A sentence for each type of TPU node that `find_slices` leaves out."""
    sentences = set()
    for node in nodes:
        try:
            if POD_TYPE in node.labels:
                parse_type(node.labels[POD_TYPE], node.labels.get(TOPOLOGY))
        except ConnectError as error:
            sentences.add(f"This tpunb can't use the cluster's {node.labels[POD_TYPE]} nodes. {error}")
    return sorted(sentences)


def choose_slices(slices: list[FoundSlice], wanted: ConnectOptions) -> list[FoundSlice]:
    """Returns the first free, complete slices that match `wanted` and have the same shape.

    If there are not enough, it raises a ConnectError that says why.
    """
    if not slices:
        raise NoSlices(
            f"This Ray cluster has no TPU slice that tpunb knows: no node has a TPU resource and the labels "
            f"{SLICE_NAME} and {POD_TYPE}. Run `tpunb up` on every TPU host; or, if the cluster autoscales, "
            "ask for one with --accelerator TYPE."
        )
    matching = [found for found in slices if _matches(found, wanted)]
    if not matching:
        asked = (wanted.slice, wanted.type.name if wanted.type else wanted.generation, wanted.topology)
        raise ConnectError(
            f"This cluster has no slice that matches {' '.join(filter(None, asked))}. "
            f"It has {', '.join(map(str, slices))}. Choose one with --slice NAME."
        )
    free = [found for found in matching if found.state == "free"]
    for first in free:
        alike = [found for found in free if found.type == first.type]
        if len(alike) >= wanted.num_slices:
            return alike[: wanted.num_slices]
    if free:
        raise ConnectError(
            f"There are not {wanted.num_slices} free slices of one shape. This cluster has "
            f"{', '.join(map(str, slices))}. Lower --num-slices, or wait longer with --timeout SECONDS."
        )
    if busy := [found for found in matching if not found.missing]:
        raise ConnectError(
            f"Slice {busy[0].name} ({busy[0].type.name}) is busy: another notebook or Ray job holds its chips. "
            "Free it there (%tpu_disconnect --release), or wait longer with --timeout SECONDS."
        )
    raise ConnectError(f"{matching[0].incompleteness} Run `tpunb up` there, or wait longer with --timeout SECONDS.")


def _matches(found: FoundSlice, wanted: ConnectOptions) -> bool:
    return (
        (wanted.slice is None or found.name in wanted.slice.split(","))
        and wanted.generation in (None, found.type.generation.name)
        and (wanted.type is None or wanted.type.name == found.type.name)
        and wanted.topology in (None, found.type.topology_name)
    )
