"""What ranks vote on, and what they are told.

A rank votes when it is about to do something that needs other ranks. It then waits for the answer.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tpunb.guard.origins import Inputs, is_balanced
from tpunb.guard.positions import Position
from tpunb.model.stacks import Site

Group = tuple[int, ...] | range | None  # the ranks that must agree; None means all ranks of the slice


class Strictness(enum.Enum):
    """How much the guard checks during a request."""

    FULL = enum.auto()
    TRUST_REPLICAS = enum.auto()  # replicas that differ between hosts get a warning
    OFF = enum.auto()  # the launches of the request's own thread have no vote

    @classmethod
    def of(cls, guard: bool, trust_replicas: bool) -> Strictness:
        if not guard:
            return cls.OFF
        return cls.TRUST_REPLICAS if trust_replicas else cls.FULL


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
    identity: int
    what: str
    argument_names: tuple[str, ...] = ()  # or their numbers, where the framework has chosen the names
    is_pure: bool = False  # its outputs depend on nothing but its arguments
    may_run_alone: bool = False  # a rank has all that it needs, and can run it on its own devices instead


@dataclass(frozen=True)
class Proposal:
    """A vote that passes once every rank of its group has cast the same one, from the same line."""

    group: Group
    site: Site
    what: str  # how messages describe it
    # With these two, any vote inside a `tpunb.steps` loop can stand in for the vote at the end of the step.
    steps_begun: int = field(default=0, kw_only=True)
    preempted: bool = field(default=False, kw_only=True)  # whether this rank has had a preemption notice

    @property
    def identity(self) -> Hashable:
        """What must be equal on all ranks, beside the proposal's class and its site."""
        raise NotImplementedError


@dataclass(frozen=True)
class Alone:
    """Says that a rank could run a program by itself, and helps to decide whether it should."""

    position: Position
    is_cleaning_up: bool = False  # the rank is handling an exception


@dataclass(frozen=True)
class Launch(Proposal):
    """The rank is about to launch a compiled program."""

    program: int
    inputs: Inputs = Inputs()  # they are not compared for a program that could run alone, as it mixes nothing
    trusts_replicas: bool = False
    alone: Alone | None = None
    is_guarded: bool = True  # otherwise it is another thread's, and only the program must be the same

    @property
    def identity(self) -> Hashable:
        return self.program

    @property
    def arguments(self) -> Hashable:
        """What must be equal on all ranks for them to have the same arguments."""
        return self.inputs.name, 0 if self.trusts_replicas else self.inputs.digest


@dataclass(frozen=True)
class Wait(Proposal):
    """The rank is about to wait for the others in a library's own way, where the guard could no longer stop it.

    Its site is empty, as a library lets hosts meet from different lines.
    """

    @property
    def identity(self) -> Hashable:
        return self.what


@dataclass(frozen=True)
class Step(Proposal):
    """The rank is between two steps of a `tpunb.steps` loop."""

    number: int  # the number of the next step
    readings: int  # how many device values were reported; under torch_xla each changes the step's program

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

    position: Position
    safety: Safety
    steps: int = 0  # of a script, since its latest vote; ranks drift apart if a step doesn't span them

    @property
    def standing(self) -> tuple[int, int]:
        """Of two pauses, the one with the greater standing is in a later statement, or else safer."""
        return self.position.statement, -self.safety


@dataclass(frozen=True)
class Offer:
    """The rank has come to a place where it could stay while other requests run."""

    position: Position
    steps: int = 0  # as for a `Pause`
    is_breakpoint: bool = False  # the user's code wants all ranks to be held, and this one won't go on to meet them
    keeps_pace: bool = False  # its code has a breakpoint, so it waits for the others even if nobody wants to hold it
    is_before_step: bool = False  # it is about to make its next step, and stays here only for a breakpoint
    passed: range = range(0)  # at the head of a loop, the lines of that loop after its step

    @property
    def progress(self) -> tuple[int, int, bool]:
        return self.position.statement, self.steps, self.is_before_step

    def is_behind(self, breakpoint: Offer) -> bool:
        """Whether this rank can come closer to the breakpoint without making a step that the other hasn't."""
        if self.progress[:2] != breakpoint.progress[:2]:
            return self.progress < breakpoint.progress
        *outer, line = self.position.lines or (0,)
        *their_outer, their_line = breakpoint.position.lines[: len(outer) + 1] or (0,)
        return not (self.is_before_step or (outer == their_outer and (their_line == line or their_line in self.passed)))


@dataclass(frozen=True)
class Stay:
    """The rank is held, and asks what to do next."""


Vote = Proposal | Pause | Offer | Stay


class Verdict(enum.Enum):
    GO = enum.auto()
    ALONE = enum.auto()  # the other ranks won't launch this program, so the rank runs it on its own devices
    REFUSE = enum.auto()  # the ranks have diverged
    STOP = enum.auto()  # for an interrupt
    HOLD = enum.auto()  # the rank stays where it is, and then casts its proposal again if it had one
    LATER = enum.auto()  # the rank goes on, and repeats its offer at the next such place
    WITHDRAWN = enum.auto()  # the rank took its vote back before the others had agreed


@dataclass(frozen=True)
class Boundary:
    """What the ranks do between two steps."""

    preempted: bool = False
    end: bool = False
    serving: tuple[int, ...] | None = None  # the ranks that first run another request; an empty tuple means all
    hold: bool = False  # the ranks stay here until they are told something else
    is_paused: bool = False  # the user has paused the request, so the one that is served may change its variables


@dataclass(frozen=True)
class Answer:
    verdict: Verdict
    interrupting: bool = False  # the rank should look for a place to stop
    boundary: Boundary | None = None  # for a Step or a Stay
    preempted: bool = False  # some rank has had a preemption notice
    values: Any = None  # for an Exchange
    serial: int = field(default=0, compare=False)  # counts the agreed votes, so that each can name its outputs
    may_skip_boundary: bool = False  # nothing is to be done at the end of this step, so it needs no vote
    replicas_differ: bool = False  # for a Launch that trusts replicas
    turn: int = 0  # a Launch's place among the rank's launches; it is 0 until another thread has launched


Answers = list[tuple[Collection[int], Answer]]  # each answer, with the ranks that get it


class Reason(enum.Enum):
    """Why the guard refused."""

    LEFT = enum.auto()  # a rank that was needed had left the request
    ABSENT = enum.auto()  # a rank that was needed doesn't run the request
    PROGRAM = enum.auto()  # the ranks proposed different things
    LINE = enum.auto()  # they proposed the same thing from different lines
    CYCLE = enum.auto()  # groups were waiting for each other
    STEP = enum.auto()  # they proposed the same thing in different steps of a loop
    ARGUMENTS = enum.auto()  # they proposed the same program with different arguments
    THREAD = enum.auto()  # no thread of some rank proposed what a thread of another did


def disagreement(one: Proposal, other: Proposal) -> Reason | None:
    """Why two ranks' proposals can't pass together, if they can't."""
    if type(one) is not type(other) or one.identity != other.identity:
        return Reason.PROGRAM
    if one.site != other.site:
        return Reason.LINE
    if one.steps_begun != other.steps_begun:
        return Reason.STEP
    if isinstance(one, Launch) and isinstance(other, Launch) and one.arguments != other.arguments:
        return Reason.ARGUMENTS
    return None


def replicas_differ(proposals: Iterable[Proposal]) -> bool:
    """Whether the arguments of a launch have replicas that differ. It needs the proposals of all ranks."""
    inputs = [proposal.inputs for proposal in proposals if isinstance(proposal, Launch)]
    return len({one.digest for one in inputs}) > 1 or not is_balanced(one.balance for one in inputs)


def alone_of(proposal: Proposal) -> Alone | None:
    return proposal.alone if isinstance(proposal, Launch) else None


@dataclass(frozen=True)
class Divergence:
    reason: Reason
    proposals: dict[int, Proposal]  # the refused proposal of each rank
