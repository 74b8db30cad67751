"""What the compiler made of a call, and what a plan is asked for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tpunb.arrays.layout import MeshInfo
from tpunb.model.errors import TpunbError
from tpunb.model.generations import SliceType
from tpunb.model.stacks import Place
from tpunb.process.entry_points import EntryPoint
from tpunb.transport.serialization import Parcel

OPS = ("psum", "pmean", "pmax", "pmin", "all_gather", "reduce_scatter", "all_to_all", "ppermute")


@dataclass(frozen=True)
class Collective:
    """One collective in a compiled program."""

    kind: str  # as HLO spells it
    axes: tuple[str, ...]
    shape: str
    nbytes: int  # the size of its result on one device
    count: int | None  # None in a loop whose length isn't fixed
    crosses_hosts: bool
    seconds: float | None  # estimated, for one
    source: Place | None
    origin: str  # the framework's operation that it serves
    fate: str = ""  # whether a gather's result is "sliced" again, "returned", or neither
    conditional: bool = False  # in a branch, so `count` is the most
    crosses_slices: bool = False
    constraint: tuple[tuple[str, int], ...] = ()  # the stack of the sharding constraint that it serves, innermost first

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
    original: str = ""  # the HLO that the compiler was given, if that has sharding constraints
    is_optimised: bool = True  # or else it has only just been split between the devices


@dataclass(frozen=True)
class Partitioned:
    """A program just after it was split between its devices, and its HLO just before."""

    program: Compiled
    whole: str
    arguments_on_host: frozenset[int]  # by their numbers
    results_on_host: frozenset[int]


@dataclass(frozen=True)
class Traffic:
    """What a compiled program sends between devices, and how much it computes."""

    mesh: MeshInfo
    ops: tuple[Collective, ...]
    unread: tuple[str, ...]
    flops: float  # the operations in one device's matrix products, convolutions and custom kernels
    unknown_kernels: tuple[str, ...] = ()  # the custom kernels that declare no cost
    has_open_loops: bool = False
    conditional_flops: float = 0  # the part of `flops` that is in branches


@dataclass(frozen=True)
class Memory:
    """Bytes on one device. None means unknown, as the compiler stops at a program that is too big."""

    capacity: int
    arguments: int
    temporaries: int
    outputs: int | None = None
    donated: int | None = None
    temporaries_range: tuple[int, int] | None = None  # if they are estimated

    @property
    def peak(self) -> int:
        return self.arguments + self.temporaries + (self.outputs or 0) - (self.donated or 0)

    @property
    def peak_range(self) -> tuple[int, int]:
        least, most = self.temporaries_range or (self.temporaries, self.temporaries)
        return self.peak - self.temporaries + least, self.peak - self.temporaries + most


@dataclass(frozen=True)
class Held:
    """An argument, or the temporaries of one line of code, on one device."""

    name: str
    shape: str
    nbytes: int
    source: Place | None = None


class Work(NamedTuple):
    """The seconds that one device would spend at the chip's published speeds, by what limits each part."""

    products: float = 0
    kernels: float = 0
    memory: float = 0
    exposed: float = 0  # in collectives that computing can't hide
    exposed_if_slow: float = 0  # the same, with slower links


@dataclass(frozen=True)
class Estimate:
    """What tpunb works out itself, from the partitioned program."""

    arguments: tuple[Held, ...]  # the largest
    temporaries: tuple[Held, ...] = ()
    work: Work | None = None
    model_flops: int = 0  # of all devices, without what is computed again
    touched_bytes: int | None = None  # all that one device reads from HBM and writes to it
    has_narrow_products: bool = False  # of int8, fp8 or less


@dataclass(frozen=True)
class Compilation:
    """What a framework gives for a call. It has `partitioned`, or what the TPU's compiler said, or both."""

    mesh: MeshInfo
    partitioned: Partitioned | None = None
    memory: Memory | None = None
    compiled: Compiled | None = None  # from the TPU's compiler, if the program fits
    arguments: tuple[Held, ...] = ()  # if they alone were too big, so that nothing was compiled
    notes: tuple[str, ...] = ()
    unused: Held | None = None  # the arguments that the compiler has dropped, and that take room all the same


@dataclass(frozen=True)
class PlanJob:
    """What to compile for one slice and one mesh: a `cell` whose last line is a call, or else a live `call`."""

    id: str
    target: EntryPoint  # the framework's class that compiles for a slice that isn't there
    type: SliceType
    mesh: dict[str, int] | None
    explicit: tuple[str, ...] = ()  # the mesh's axes that are of JAX's explicit type
    cell: str | None = None
    variables: Parcel | None = None  # the notebook's variables that the cell reads
    call: Parcel | None = None
    is_candidate: bool = False  # one of many, so libtpu is too slow for it, and its arguments may rule it out


@dataclass(frozen=True)
class Plan:
    """What the compiler made of a call for one slice."""

    type: SliceType
    mesh: MeshInfo
    memory: Memory
    traffic: Traffic | None  # None if it was too big to compile
    compiler: str  # "tpu" or "cpu"
    made_by: str  # the compiler's name and version
    estimate: Estimate = Estimate(())
    notes: tuple[str, ...] = ()

    @property
    def fits(self) -> bool | None:
        """None means that it is too close to call."""
        least, most = self.memory.peak_range
        if self.traffic is None or least > self.memory.capacity:
            return False
        return True if most <= self.memory.capacity else None


class Indivisible(TpunbError):
    """An array's shape doesn't divide over the target's mesh."""


@dataclass(frozen=True)
class CompilerNews:
    """A job has reached a stage. The last news of a job has its result."""

    job_id: str
    stage: str
    output: str = ""  # what its cell printed
    result: Plan | TpunbError | None = None
