"""A request's state on one worker."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tpunb.protocol.requests import Request


@dataclass
class RequestState:
    request: Request
    interruptible: bool = False  # the request's own code is running, not the worker's bookkeeping
    statement: int = 0  # how many top-level statements have begun
    names: tuple[str, ...] = ()  # that the current top-level statement uses
    asked_at: float | None = None  # when an interrupt was asked for, until it is carried out
    was_asked: bool = False
    forced: bool = False
    refused: bool = False
    step_loops: int = 0  # `steps()` loops that are running
    step_seconds: float = 0.0
    loop_was_stopped: bool = False
    warned: bool = False  # that its reports go nowhere
    classes: Counter[str] = field(default_factory=Counter)  # how many it has defined under each name
    checkpoints: list[Any] = field(default_factory=list)

    def finish(self) -> None:
        """A request ends only when its checkpoints are safe."""
        for checkpoints in self.checkpoints if not self.forced else ():
            checkpoints.wait()
