"""What one rank knows about a request while it runs it."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Protocol, TypeVar

from tpunb.guard.marks import Mark
from tpunb.guard.origins import Origin, number_for
from tpunb.guard.positions import Lines, Position
from tpunb.guard.votes import Group, Strictness
from tpunb.model.errors import DivergenceError
from tpunb.model.stacks import Site

Result = TypeVar("Result")


class StepObserver(Protocol):
    """Something that acts between the steps of a request's loops, as `tpunb.Checkpoints` does.

    Add it to `RequestState.observers` on all ranks alike. All of them then call it at the same places, on the thread
    that runs user code, so it may vote and launch programs.
    """

    def at_boundary(self, preempted: bool) -> None:
        """Is called once all ranks have met between two steps."""

    def at_request_end(self) -> None:
        """Is called before the request ends, also after an error. An interrupt that was forced skips it."""


class LineFollower(Protocol):
    """Something that hears the trace events of some frames. `Interrupts.follow` adds it."""

    def on_event(self, frame: FrameType, event: str) -> None: ...


class StepLoop(Protocol):
    def suspend(self) -> None:
        """Ends the loop's part in the request. A later request may take the loop up again."""

    def note_hold(self) -> None:
        """If the request is being held between two of the loop's steps, the earlier one counts from now on."""


@dataclass(eq=False)
class RequestState:
    id: str
    ranks: tuple[int, ...] | None = None  # the ranks that run the request; None means all
    strictness: Strictness = Strictness.FULL
    is_run: bool = False
    is_attended: bool = False  # a user is there, who can answer `input()` or look at a breakpoint
    is_background: bool = False
    is_nested: bool = False  # it runs while another request is held, or is between two steps

    # Where the request is.
    interruptible: bool = False  # its own code is running, and not the worker's bookkeeping
    statement: int = 0  # how many top-level statements have begun
    names: tuple[str, ...] = ()  # the variables that the current top-level statement uses
    voted_at: Lines = ()  # where the statement's latest vote of all ranks was
    voting_after: int | None = None  # while it waits for the answer to a vote, its `common_votes`

    # The arrays that it handles.
    latest_vote: int = 0  # the name that its latest agreed vote gives to arrays
    built: Counter[int] = field(default_factory=Counter)  # how many it has built, by their line and type
    refused_arguments: tuple[Mark, ...] = ()  # of the first launch that was refused
    refused_origins: tuple[Origin, ...] = ()  # of the same arguments
    exposed: list[Mark] = field(default_factory=list)  # those whose values it sends to the notebook
    warned_of_replicas: bool = False

    # How it is to end.
    asked_at: float | None = None  # when an interrupt was asked for, until it is carried out
    was_asked: bool = False
    forced: bool = False
    takes_sigint: bool = False  # it is a script, whose own handler gets the first Ctrl-C
    refused: bool = False
    weights_note: str = ""  # where the newest weights are, after an error or an interrupt
    deferred_error: BaseException | None = None  # raised when a launch could no longer be called off
    at_next_line: Callable[[], None] | None = None  # is called when the user's code goes on, unless it is held first

    # Its `tpunb.steps` loops.
    loops: weakref.WeakSet[StepLoop] = field(default_factory=weakref.WeakSet)  # those that are running
    observers: list[StepObserver] = field(default_factory=list)
    step_seconds: float = 0.0
    steps_begun: int = 0
    may_skip_boundary: bool = False  # the latest vote said that the end of this step needs none
    preemption_notice: threading.Event | None = None  # once a loop listens for one
    stopped_loops: set[Site] = field(default_factory=set)  # where those that Stop has ended were made

    # The steps of other loops, which tpunb recognises by itself.
    stepped_at: float | None = None  # when the latest was launched
    steps_since_vote: int = 0
    # The frames that led to the latest step, with their offsets then. The rank offers to stay, or to stop, when one of
    # them loops back past its offset.
    step_callers: dict[FrameType, int] = field(default_factory=dict)
    is_looping_in_library: bool = False  # no loop of the user's has come round between two steps
    step_line: tuple[FrameType, int] | None = None  # where the next step will begin, if the rank offers to stay there
    keeps_pace: bool = False  # its code has a breakpoint, and the step has no vote that would keep the ranks together
    goes_alone: bool = False  # but the others didn't come
    followers: dict[LineFollower, None] = field(default_factory=dict)  # in the order of their coming
    bars_launches: bool = False  # tpunb is reading the user's variables

    # What the controller has asked for.
    boundary_wanted: bool = False  # the rank should offer to stay after its next step
    is_only_serving: bool = False  # and that is for other requests, not for a pause
    pause_asked_at: float | None = None  # if no step comes, the head of any loop will do

    # For libraries that ask about preemption by themselves.
    was_told_of_preemption: bool = False  # by the latest vote of all ranks
    preemptions: int = 0  # how many notices all ranks have learnt of
    common_votes: int = 0  # how many votes of all ranks have passed

    wants_copy: bool = False  # it has changed a protected variable
    warned_of_reports: bool = False  # the user has been told that reports need a run
    classes: Counter[str] = field(default_factory=Counter)  # how many it has defined under each name

    @functools.cached_property
    def number(self) -> int:
        """Stands for the request in the names of its arrays."""
        return number_for(self.id)

    @property
    def is_guarded(self) -> bool:
        return self.strictness is not Strictness.OFF

    @property
    def trusts_replicas(self) -> bool:
        return self.strictness is Strictness.TRUST_REPLICAS

    @property
    def is_preempted(self) -> bool:
        return self.preemption_notice is not None and self.preemption_notice.is_set()

    def position_at(self, lines: Lines) -> Position:
        return Position(self.statement, self.common_votes, self.steps_begun, () < lines <= self.voted_at, lines)

    def runs_on(self, group: Group) -> bool:
        return self.ranks is None or (group is not None and set(group) <= set(self.ranks))

    def raise_deferred_error(self) -> None:
        if (error := self.deferred_error) is not None:
            self.deferred_error = None
            raise error

    def suspend_loops(self) -> None:
        for loop in list(self.loops):
            loop.suspend()

    def run(self, work: Callable[[], Result]) -> Result:
        """Does the request's own work, and then what must follow it, such as waiting for its checkpoints."""
        try:
            result = work()
        except BaseException as first:
            try:
                self._finish()
            except Exception as later:
                if isinstance(first, DivergenceError | KeyboardInterrupt):
                    raise
                # It must not take the place of the error that the user needs to see.
                if later is not first:
                    print(f"Ending the cell then failed too: {type(later).__name__}: {later}", file=sys.stderr)
            raise
        self._finish()
        return result

    def _finish(self) -> None:
        self.suspend_loops()
        if not self.forced:
            for observer in self.observers:
                observer.at_request_end()
        self.raise_deferred_error()
