"""The messages about training runs: the notebook's calls, and what the hosts report."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from tpunb.cluster.slices import FoundSlice
from tpunb.files.synced import SyncedCode
from tpunb.model.options import ConnectOptions
from tpunb.protocol.requests import Earlier, Reply, Request
from tpunb.protocol.topics import Topic
from tpunb.run_log.copies import Copies
from tpunb.run_log.entries import Header
from tpunb.transport.messages import Call
from tpunb.transport.serialization import Parcel


class SourceKind(enum.Enum):
    """What a dataset is made from."""

    VARIABLE = enum.auto()  # the name of a variable on host 0
    FUNCTION = enum.auto()  # a parcel of a function that makes it
    LINEAGE = enum.auto()  # Ray's own recipe for it
    BLOCKS = enum.auto()  # a parcel of its rows, as Arrow tables


@dataclass(frozen=True)
class DatasetSource:
    kind: SourceKind
    value: Any
    split: bool = True  # whether it is split among the ranks; otherwise each gets all of it


@dataclass(frozen=True)
class Job:
    """A run that Ray Train schedules, on a slice of its own."""

    function: Parcel  # holds the function and its config
    sources: dict[str, DatasetSource]
    run_config: Parcel
    options: ConnectOptions
    copies: Copies
    code: SyncedCode | None


# From the notebook.


class CheckNewRun(Call[frozenset[str]]):
    """Raises if no run could start now. It gives the variables of the pushes that a replay can't send again."""


@dataclass(frozen=True)
class StartRun(Call[None]):
    request: Request
    header: Header
    retries: int
    first_lines: bytes = b""  # of its log, which say what the run is


@dataclass(frozen=True)
class FindJobSlice(Call[FoundSlice]):
    options: ConnectOptions
    own_slice: str | None  # the name of the slice that the submitting notebook holds


@dataclass(frozen=True)
class StartJob(Call[None]):
    job: Job
    found: FoundSlice
    header: Header
    first_lines: bytes = b""


@dataclass(frozen=True)
class ReadJobResult(Call[bytes | None]):
    """Gives Ray's `Result`, pickled, or None if the job has none."""

    run_id: str


@dataclass(frozen=True)
class StopRun(Call[None]):
    run_id: str


class ListRuns(Call[list[Header]]):
    pass


@dataclass(frozen=True)
class RunLogPart:
    data: bytes
    has_more: bool  # more can be read at once
    is_last: bool  # the run has ended, and this is the end of its log
    # By rank, the latest output that is not in the log: a progress bar, or the end of a flood of lines.
    unfinished: dict[int, tuple[str, ...]]


@dataclass(frozen=True)
class ReadRunLog(Call[RunLogPart]):
    run_id: str
    offset: int  # counted from the end of the header


# To the notebook: the id of a run whose log has news.
RUN_NEWS = Topic[str]("run news")


# From the hosts.


@dataclass(frozen=True)
class RunEntry:
    """A line for a run's log. The rank encodes it, so the controller has no work with it and can't fail on it."""

    request_id: str
    line: bytes = b""
    last_step: int | None = None  # if the line holds reports
    landmark: tuple[Hashable, Any] | None = None  # in place of a line, a key and a value for `Earlier`


RUN_ENTRIES = Topic[RunEntry]("run entries")


@dataclass(frozen=True)
class JobWorkerHello(Call[Earlier]):
    """The first message on each socket of a job's worker."""

    attempt: str
    rank: int
    count: int
    is_for_votes: bool


@dataclass(frozen=True)
class JobWorkerDone(Call[None]):
    reply: Reply


@dataclass(frozen=True)
class NotFinite:
    """A metric of a run that is to pause at such a one."""

    request_id: str
    rank: int
    step: int
    name: str
    value: float


NOT_FINITE = Topic[NotFinite]("not finite")


@dataclass(frozen=True)
class Pinned:
    """One rank's record of values that a run's retry will need."""

    run_id: str
    rank: int
    data: bytes  # which only a worker opens
    request_id: str | None  # that has assigned them while the run went. None for those that it started with
    names: frozenset[str] = frozenset()  # in that case, the variables that it reads


PINNED = Topic[Pinned]("pinned values")


def series_of_pins(run_id: str) -> str:
    """The part of the vaults that has the large ones."""
    return f"pins of {run_id}"
