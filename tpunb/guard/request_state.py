"""What one rank knows about a request while it runs it."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol


class StepObserver(Protocol):
    """Something that acts between the steps of a request's loops, as `tpunb.Checkpoints` does.

    Add it to `RequestState.observers` on all ranks alike. All of them then call it at the same places, on the thread
    that runs user code, so it may vote and launch programs.
    """

    def at_boundary(self, preempted: bool) -> None:
        """Is called once all ranks have met between two steps."""

    def at_request_end(self) -> None:
        """Is called before the request ends, also after an error. An interrupt that was forced skips it."""


class StepLoop(Protocol):
    def suspend(self) -> None:
        """Ends the loop's part in the request. A later request may take the loop up again."""


@dataclass(eq=False)
class RequestState:
    id: str
    ranks: tuple[int, ...] | None = None  # the ranks that run the request; None means all
    is_guarded: bool = True
    is_run: bool = False

    # Where the request is.
    interruptible: bool = False  # its own code is running, and not the worker's bookkeeping
    statement: int = 0  # how many top-level statements have begun
    names: tuple[str, ...] = ()  # the variables that the current top-level statement uses

    # How it is to end.
    asked_at: float | None = None  # when an interrupt was asked for, until it is carried out
    was_asked: bool = False
    forced: bool = False
    refused: bool = False
    deferred_error: BaseException | None = None  # raised when a launch could no longer be called off

    # Its `tpunb.steps` loops.
    loops: weakref.WeakSet[StepLoop] = field(default_factory=weakref.WeakSet)  # those that are running
    observers: list[StepObserver] = field(default_factory=list)
    step_seconds: float = 0.0
    loop_was_stopped: bool = False

    warned_of_reports: bool = False  # the user has been told that reports need a run
    classes: Counter[str] = field(default_factory=Counter)  # how many it has defined under each name

    def raise_deferred_error(self) -> None:
        if (error := self.deferred_error) is not None:
            self.deferred_error = None
            raise error

    def suspend_loops(self) -> None:
        for loop in list(self.loops):
            loop.suspend()

    def finish(self) -> None:
        """Does what must be done before the request may end, such as waiting for its checkpoints."""
        self.suspend_loops()
        if not self.forced:
            for observer in self.observers:
                observer.at_request_end()
        self.raise_deferred_error()
