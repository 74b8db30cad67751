"""What ranks vote on, and what they are told.

A rank votes when it is about to do something that needs other ranks. It then waits for the answer.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from tpunb.model.stacks import Site

Group = tuple[int, ...] | range | None  # the ranks that must agree; None means all ranks of the slice


def as_group(ranks: tuple[int, ...], world_size: int) -> Group:
    """The shortest form of these sorted ranks. Every vote carries its group, so a range is used where one fits."""
    if len(ranks) == world_size:
        return None
    stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    spaced = range(ranks[0], ranks[-1] + 1, stride)
    return spaced if tuple(spaced) == ranks else ranks


@dataclass(frozen=True)
class Program:
    """A compiled program that spans hosts, as a backend describes it before a launch."""

    ranks: Group  # the ranks that own the program's devices
    identity: bytes
    what: str


@dataclass(frozen=True)
class Proposal:
    """A vote that passes once every rank of its group has cast the same one, from the same line."""

    group: Group
    site: Site
    what: str  # how messages describe it

    @property
    def identity(self) -> Hashable:
        """What must be equal on all ranks, beside the proposal's class and its site."""
        raise NotImplementedError


@dataclass(frozen=True)
class Launch(Proposal):
    """The rank is about to launch a compiled program."""

    digest: bytes

    @property
    def identity(self) -> Hashable:
        return self.digest


@dataclass(frozen=True)
class Step(Proposal):
    """The rank is between two steps of a `tpunb.steps` loop."""

    number: int  # the number of the next step
    readings: int  # how many device values were reported; under torch_xla each changes the step's program
    preempted: bool  # whether this rank has had a preemption notice

    @property
    def identity(self) -> Hashable:
        return self.number, self.readings


class ExchangeKind(enum.Enum):
    GATHER = enum.auto()  # every rank gets the values, in the order of the ranks
    COLLECT = enum.auto()  # only the first rank gets them
    TALLY = enum.auto()  # every rank gets the distinct values, each with the first rank that gave it


@dataclass(frozen=True)
class Exchange(Proposal):
    """The rank is in a host collective, such as `tpunb.barrier`. Large values travel as blobs, and not in here."""

    kind: ExchangeKind
    value: Any

    @property
    def identity(self) -> Hashable:
        return self.kind, self.what


class Safety(enum.IntEnum):
    """The kinds of place where an interrupted rank can stop, safest first."""

    TOP_LEVEL = 1
    LOOP = 2
    LAUNCH = 3
    ANYWHERE = 4


@dataclass(frozen=True)
class Pause:
    """The rank has been interrupted, and has come to a place where it could stop."""

    statement: int  # how many of the cell's top-level statements have begun
    safety: Safety

    @property
    def position(self) -> tuple[int, int]:
        """Of two pauses, the one with the greater position is further on, or else safer."""
        return self.statement, -self.safety


Vote = Proposal | Pause


class Verdict(enum.Enum):
    GO = enum.auto()
    REFUSE = enum.auto()  # the ranks have diverged
    STOP = enum.auto()  # for an interrupt
    WITHDRAWN = enum.auto()  # the rank took its vote back before the others had agreed


@dataclass(frozen=True)
class Boundary:
    """What the ranks do between two steps."""

    preempted: bool = False
    end: bool = False
    serving: tuple[int, ...] | None = None  # the ranks that first run another request; an empty tuple means all


@dataclass(frozen=True)
class Answer:
    verdict: Verdict
    interrupting: bool = False  # the rank should look for a place to stop
    boundary: Boundary | None = None  # for a Step
    values: Any = None  # for an Exchange


class Reason(enum.Enum):
    """Why the guard refused."""

    LEFT = enum.auto()  # a rank that was needed had left the request
    ABSENT = enum.auto()  # a rank that was needed doesn't run the request
    PROGRAM = enum.auto()  # the ranks proposed different things
    LINE = enum.auto()  # they proposed the same thing from different lines
    CYCLE = enum.auto()  # groups were waiting for each other


@dataclass(frozen=True)
class Divergence:
    reason: Reason
    proposals: dict[int, Proposal]  # the refused proposal of each rank
