"""What one host's trace holds, whichever kind of file it came from. Times count from the trace's start."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass, field

import numpy as np

from tpunb.model.stacks import Place
from tpunb.process.frames import is_library_file
from tpunb.profiling.notes import Notes
from tpunb.profiling.spans import Spans

Line = tuple[str, int]  # a file, and a line in it


@dataclass(frozen=True)
class Exchange:
    """What an operation has to do with a collective."""

    kind: str  # as HLO spells it
    name: str  # of the operation that starts the collective
    phase: str = ""  # "start" or "done", for the two ends of an asynchronous collective
    nbytes: int | None = None  # of its result on one device
    members: int | None = None  # of each group


@dataclass(frozen=True)
class Operation:
    """An instruction of a compiled program."""

    program: str  # a name and a number, as in `jit_step(7)`
    name: str
    category: str
    stack: tuple[Line, ...] = ()  # where it was traced, with the innermost line first
    flops: float = 0
    nbytes: float = 0  # that it reads and writes
    exchange: Exchange | None = None

    @property
    def key(self) -> str:
        return f"{self.program}/{self.name}"

    @property
    def waits_for_copy(self) -> bool:
        """Other waits, such as for a callback or a SparseCore, end in `-done` too."""
        return self.exchange is None and self.name.partition(".")[0].endswith(("copy-done", "slice-done"))


def is_program_of(program: str, function: str) -> bool:
    """JAX calls the program of `<lambda>` `jit__lambda`."""
    return re.sub(r"[\W_]", "", program) == re.sub(r"[\W_]", "", f"jit{function}")


def without_number(program: str) -> str:
    """The name that all compilations of a function share."""
    return program.rpartition("(")[0] or program


@dataclass
class DeviceTrace:
    name: str
    ops: Spans = field(default_factory=Spans.of)  # labelled by position in `Trace.operations`, and so are `transfers`
    # How long each of `ops` took by the device's own clock, which drifts against the trace's.
    op_seconds: np.ndarray = field(default_factory=lambda: np.zeros(0))
    transfers: Spans = field(default_factory=Spans.of)  # what goes on beside `ops`
    runs: Spans = field(default_factory=Spans.of)  # labelled by position in `Trace.programs`
    steps: Spans = field(default_factory=Spans.of)  # labelled by number
    barriers: Spans = field(default_factory=Spans.of)  # in which a program waits for its other devices to begin
    dropped: Spans = field(default_factory=Spans.of)  # in which the profiler had no room for events


class Doing(enum.StrEnum):
    """What the thread that launches programs can be doing. Where two of these overlap, the later one here counts."""

    PYTHON = "running Python"
    TPUNB = "running tpunb's own code"
    DEVICES = "waiting for the devices"  # to finish, at the end of a profile
    INPUT = "getting input"
    LAUNCH = "launching a program"
    READ = "reading a value back"
    COMPILE = "compiling"
    HOSTS = "waiting for other hosts"


@dataclass(frozen=True)
class Chip:
    """A device's kind, with its peak speeds."""

    name: str
    flops_per_second: float | None = None
    bytes_per_second: float | None = None


CPU = Chip("CPU")


@dataclass
class Trace:
    host_name: str = ""
    started_ns: int | None = None  # by the host's wall clock
    chip: Chip = Chip("TPU")
    devices: list[DeviceTrace] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)
    # Of the thread that launches programs:
    doing: dict[Doing, Spans] = field(default_factory=dict)  # labelled by position in `event_names`
    event_names: list[str] = field(default_factory=list)
    steps: Spans = field(default_factory=Spans.of)  # those that the program has annotated, labelled by number
    notes: Notes | None = None
    warnings: list[str] = field(default_factory=list)

    def time_of(self, wall_ns: int) -> float:
        """Turns a reading of the host's wall clock into a time in this trace."""
        return (wall_ns - (self.started_ns or 0)) / 1e9

    def source_of(self, operation: Operation) -> Place | None:
        """The innermost line of the user's code that the operation comes from, or else of a library's."""
        if self.notes:
            return self.notes.sources.get(operation.key)
        lines = [line for line in operation.stack if not is_library_file(line[0])] or operation.stack
        return Place(*lines[0], "", "") if lines else None
