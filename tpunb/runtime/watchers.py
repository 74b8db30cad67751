"""How parts of a worker notice what requests do to variables."""

from __future__ import annotations

from typing import Protocol

from tpunb.guard.request_state import RequestState
from tpunb.protocol.requests import Request


class Watcher(Protocol):
    """Add one to `Runtime.watchers`. Each rank of a request that may change variables calls it around that.

    Both calls see the variables as the request does, also in a pause. Neither can be interrupted.
    """

    def before_request(self, request: Request, state: RequestState) -> None:
        """It may vote if the request runs on all ranks."""

    def after_request(self, request: Request, state: RequestState, error: BaseException | None) -> None:
        """It must not vote, as the other ranks may have failed elsewhere."""
