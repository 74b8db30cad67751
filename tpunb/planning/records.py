"""What the compiler made of a call, and what a plan is asked for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tpunb.arrays.layout import MeshInfo
from tpunb.model.generations import SliceType
from tpunb.model.stacks import Place

OPS = ("psum", "pmean", "pmax", "pmin", "all_gather", "reduce_scatter", "all_to_all", "ppermute")


@dataclass(frozen=True)
class Collective:
    kind: str  # as HLO spells it
    axes: tuple[str, ...]
    shape: str
    nbytes: int  # of its result, on one device
    count: int | None  # None in a loop whose length isn't fixed
    crosses_hosts: bool
    seconds: float | None  # estimated, for one
    source: Place | None
    origin: str  # the framework's operation that it serves
    fate: str = ""  # of a gather's result: "sliced" again, "returned", or neither
    conditional: bool = False  # in a branch, so `count` is the most

    @property
    def total_bytes(self) -> int:
        return self.nbytes * (1 if self.count is None else self.count)

    @property
    def total_seconds(self) -> float | None:
        return self.seconds and self.seconds * (1 if self.count is None else self.count)


@dataclass(frozen=True)
class Compiled:
    """A partitioned program, and the device of each of its partitions."""

    hlo: str
    mesh: MeshInfo


@dataclass(frozen=True)
class Traffic:
    mesh: MeshInfo
    ops: tuple[Collective, ...]
    unread: tuple[str, ...]
    flops: float  # of one device's matrix products and convolutions
    has_kernels: bool = False  # whose FLOPs can't be counted
    has_open_loops: bool = False
    conditional_flops: float = 0  # the part of `flops` that is in branches


@dataclass(frozen=True)
class Memory:
    """Bytes on one device. None is unknown, as the compiler stops at a program that is too big."""

    capacity: int
    arguments: int
    temporaries: int
    outputs: int | None = None
    donated: int | None = None

    @property
    def peak(self) -> int:
        return self.arguments + self.temporaries + (self.outputs or 0) - (self.donated or 0)


@dataclass(frozen=True)
class PlanJob:
    """A `cell` whose last line is the call, or a `call` that a backend has packed."""

    type: SliceType
    mesh: dict[str, int] | None
    cell: str | None = None
    variables: Any = None  # a parcel, for the cell
    call: Any = None  # a parcel
    explicit: tuple[str, ...] = ()  # of the mesh's axes


@dataclass(frozen=True)
class Plan:
    type: SliceType
    mesh: MeshInfo
    memory: Memory
    traffic: Traffic | None  # None if it was too big to compile
    compiler: str


@dataclass(frozen=True)
class Block:
    """What a device holds: its values, or the means of a coarse grid over them."""

    shape: tuple[int, ...]
    values: Any
    is_exact: bool
