"""The figures of a profile. Times are in seconds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tpunb.model.stacks import Place
from tpunb.profiling.notes import Compilation
from tpunb.profiling.trace import Chip, Doing


def _file_and_line(place: Place | None) -> str | None:
    return f"{place.file}:{place.line}" if place else None


@dataclass(frozen=True)
class DeviceTime:
    """What one device did in the whole profile."""

    name: str
    host: int
    categories: dict[str, float]  # without the time of operations inside others, which counts for theirs
    compute_seconds: float
    collective_seconds: float  # during which it computed nothing
    idle_seconds: float


@dataclass(frozen=True)
class OpTime:
    """An operation, with all its runs on all devices added up."""

    program: str
    name: str
    category: str
    place: Place | None
    seconds: float
    count: int
    flops: float
    nbytes: float

    @property
    def key(self) -> str:
        return f"{self.program}/{self.name}"

    @property
    def source(self) -> str | None:
        return _file_and_line(self.place)


@dataclass(frozen=True)
class CollectiveTime:
    """A collective, with all its runs on all devices added up."""

    program: str
    name: str
    kind: str
    place: Place | None
    axes: tuple[str, ...] | None  # only a trace that tpunb took has them
    members: int | None
    nbytes: int | None  # of one result on one device
    estimate: float | None  # for one run
    count: int
    seconds: float  # from each start to its end
    hidden_seconds: float  # the part of that during which the device computed
    exposed_seconds: float  # for which the device waited for it
    exposed_per_step: float  # on one device; where hosts differ, on the host that waited least

    @property
    def source(self) -> str | None:
        return _file_and_line(self.place)


class Split(NamedTuple):
    """Where a step's time went, as a mean over devices."""

    compute: float
    communication: float
    input: float
    idle: float

    @property
    def seconds(self) -> float:
        return sum(self)

    @classmethod
    def mean(cls, splits: list[Split]) -> Split:
        return cls(*(sum(split[part] for split in splits) / (len(splits) or 1) for part in range(4)))


@dataclass(frozen=True)
class StepTime:
    number: int
    split: Split
    held: float  # how long devices waited for other hosts: in a collective, or because a launch had to be agreed on
    copying: float  # the part of `split.compute` in which they only waited for a copy

    @property
    def seconds(self) -> float:
        return self.split.seconds


class Stall(NamedTuple):
    """For how long in each step the devices were idle while the loop's thread did one thing."""

    doing: Doing
    place: Place | None
    seconds: float
    is_prefetched: bool = False  # it waited for `shard_batches`


class Tag(NamedTuple):
    """What a block of a timeline stands for."""

    name: str
    kind: str  # "compute", "copies", "communication", "input" or "host"
    detail: str
    operation: str = ""  # as `OpTime.key` has it


class Block(NamedTuple):
    start: float
    end: float
    tag: Tag


@dataclass(frozen=True)
class Loss:
    """What a trace lacks, since its profiler was full or its file was cut."""

    program: str  # that was running when the loss began, if any
    program_seconds: float  # which that run took


@dataclass(frozen=True)
class StepTimeline:
    start: float
    end: float
    lanes: dict[str, list[Block]]
    # When each run of a collective ended, by its name and its position among the runs of that name.
    collective_ends: dict[tuple[str, int], float]


@dataclass
class HostSummary:
    """All that a profile needs of one host's trace."""

    host: int
    name: str  # such as "host 2"
    machine: str
    chip: Chip
    started_ns: int | None
    slice_type: str = ""
    has_steps: bool = False  # otherwise the whole trace counts as one
    step_meaning: str = ""
    cell_seconds: float = 0  # if the profile is of a cell
    covers_only_steps: bool = False  # the totals leave out what the steps leave out
    devices: list[DeviceTime] = field(default_factory=list)
    ops: list[OpTime] = field(default_factory=list)
    collectives: list[CollectiveTime] = field(default_factory=list)
    steps: list[StepTime] = field(default_factory=list)
    compiling_steps: list[int] = field(default_factory=list)
    partial_step: int | None = None  # the first, if it is left out as its beginning is unknown
    loss: Loss | None = None
    stalls: list[Stall] = field(default_factory=list)  # the longest first
    read_back: Stall | None = None  # if the loop reads a value in every step
    compilations: list[Compilation] = field(default_factory=list)
    knows_causes: bool = False  # of the compilations
    timelines: dict[int, StepTimeline] = field(default_factory=dict)  # of a few steps, by number
    warnings: list[str] = field(default_factory=list)

    @property
    def split(self) -> Split:
        return Split.mean([step.split for step in self.steps])
