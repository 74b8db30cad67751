"""How parts of a worker notice what requests do to variables."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from tpunb.guard.request_state import RequestState
from tpunb.model.stacks import Site
from tpunb.protocol.requests import Request


class Watcher(Protocol):
    """Add one to `Runtime.watchers`. Each rank of a request that may change variables calls it around that.

    Both calls see the variables as the request does, also in a pause. Neither can be interrupted.
    """

    def before_request(self, request: Request, state: RequestState) -> None:
        """It may vote if the request runs on all ranks."""

    def after_request(self, request: Request, state: RequestState, error: BaseException | None) -> None:
        """It must not vote, as the other ranks may have failed elsewhere."""


class RunFollower(Protocol):
    """Follows a run that may be tried again. All ranks make each call, and it may raise to refuse a retry."""

    def reach_boundary(self, site: Site, step: int, is_end: bool) -> None:
        """The outermost `steps()` loop is about to meet before this step, or at its end. It may vote."""

    def leave_boundary(self, is_end: bool) -> None: ...

    def note_restore(self, state: Any, is_found: bool) -> None:
        """`Checkpoints.restore` gives this state."""


class VariableTracker(Protocol):
    """Reads a run's variables in each step. `training/tracking/tracker.py` describes the calls."""

    def after_launch(self, key: Hashable, step: int, outputs: Sequence[Any]) -> None: ...

    def before_evaluation(self) -> None: ...

    def choose(self, key: Hashable, counts_anew: bool) -> None: ...

    def join_step(self, key: Hashable, first: int, shift: int) -> None: ...

    def end_step(self, step: int, is_complete: bool) -> None: ...
