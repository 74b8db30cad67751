"""Requests, the agreements that hosts reach while they run one, and how one ends."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpunb.records.errors import TpunbError
from tpunb.records.generations import SliceType

Address = tuple[str, int]
# The user's frames, outermost first, as (file name, line number).
Site = tuple[tuple[str, int], ...]
Group = tuple[int, ...] | range | None  # of ranks; None is all
START_SECONDS = 180.0  # how long any part of a start may go without progress


def as_group(ranks: tuple[int, ...], world_size: int) -> Group:
    """Each of these sorted ranks sends it with every vote, so it is a range where it can be."""
    if len(ranks) == world_size:
        return None
    spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if ranks[1:] else 1)
    return spaced if tuple(spaced) == ranks else ranks


class GatewayStep(enum.Enum):
    """What a gateway is doing on its way to a controller."""

    LOADING = "loading Ray"
    JOINING = "joining the cluster"
    STARTING = "starting tpunb on the head node"


@dataclass(frozen=True)
class Wanted:
    """Which slice to reserve, and how to start it."""

    generation: str | None = None
    type: SliceType | None = None
    topology: str | None = None
    slice: str | None = None
    backend: str = "jax"
    name: str | None = None
    idle: float = 3600.0
    env: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    timeout: float | None = None
    pip: tuple[str, ...] = ()
    num_slices: int = 1
    per_chip: bool = False
    chose_backend: bool = False  # otherwise a connection that is already there may have any


@dataclass
class Request:
    id: str
    op: str  # a key of `host.operations.OPERATIONS`
    args: dict[str, Any]
    ranks: tuple[int, ...] | None = None  # None is all
    guard: bool = True
    background: bool = False
    number: int = 0  # given by the controller; names the cell's file on every host

    @property
    def is_run(self) -> bool:
        return self.op == "train"

    @property
    def is_cell(self) -> bool:
        return "code" in self.args

    @property
    def filename(self) -> str:
        return f"<cell {self.number}>" if self.is_cell else "<expression>"


class Safety(enum.IntEnum):
    """Places where an interrupted host can stop, safest first."""

    TOP_LEVEL = 1
    LOOP = 2
    LAUNCH = 3
    ANYWHERE = 4


class Offer(NamedTuple):
    """What a rank is about to do, and waits to have agreed."""

    kind: str  # "launch", "step", "gather", "collect", "tally", or "pause" at a place where it could stop
    group: Group  # the ranks that must agree
    identity: Any
    site: Site
    what: str
    payload: Any = None


class Boundary(NamedTuple):
    """What the ranks do between two steps."""

    preempted: bool = False
    end: bool = False
    serving: tuple[int, ...] | None = None  # the ranks that first run another request; empty is all


class Answer(NamedTuple):
    verdict: str  # "go", "refuse" or "stop"
    interrupting: bool = False
    payload: Any = None


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    function: str
    source: str
    is_user: bool = True

    def __str__(self) -> str:
        where = f"{self.file.strip('<>')}, line {self.line}"
        if self.function not in ("", "<module>"):
            where += f", in {self.function}"
        return f"{where}: {self.source}" if self.source else where


@dataclass(frozen=True)
class Stack:
    """Where a worker's threads are, outermost frame first."""

    main: tuple[Place, ...] = ()
    threads: tuple[tuple[str, tuple[Place, ...]], ...] = ()
    state: str = ""  # why the worker could not answer for itself
    statement: int = 0  # how many of the cell's top-level statements have begun

    def summary(self) -> str:
        ours = [place for place in self.main if place.is_user]
        where = str(ours[-1]) if ours else "outside your code" if self.main else ""
        if ours and not self.main[-1].is_user:
            where += f"  (inside {self.main[-1].function})"
        return "; ".join(filter(None, (where, self.state))) or "idle"


@dataclass(frozen=True)
class Failure:
    """How a request went wrong on one rank."""

    kind: str  # "error", "usage" or "missing" (tpunb's own complaints), "refused" or "interrupted"
    headline: str
    traceback: str = ""
    places: tuple[Place, ...] = ()
    # Variables left holding a donated buffer, each with an expression for its latest value, if any.
    donated: tuple[tuple[str, str | None], ...] = ()


@dataclass(frozen=True)
class DeadThread:
    """A thread of a worker that ended with an exception."""

    name: str
    error: str


@dataclass(frozen=True)
class Reply:
    value: Any = None
    failure: Failure | None = None
    dead_threads: tuple[DeadThread, ...] = ()  # since the last reply that carried them


@dataclass(frozen=True)
class Divergence:
    reason: str  # "left", "absent", "program", "line" or "cycle"
    offers: dict[int, Offer]


@dataclass(frozen=True)
class Outcome:
    replies: dict[int, Reply] = field(default_factory=dict)
    divergence: Divergence | None = None
    error: TpunbError | None = None  # the request could not run to its end
    value: Any = None  # of work that the controller did itself
