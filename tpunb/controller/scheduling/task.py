"""A request, as the controller sees it through."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tpunb.controller.journal import Journal
from tpunb.guard.decider import Decider
from tpunb.protocol.requests import Outcome, Reply, Request


@dataclass(eq=False)
class Task:
    request: Request
    session: str
    agreement: Decider
    journal: Journal = field(default_factory=Journal)
    replies: dict[int, Reply] = field(default_factory=dict)
    started_at: float | None = None
    # When it last printed or agreed anything, and the count of agreements then.
    moved_at: float = field(default_factory=time.monotonic)
    progress: int = 0
    uneven_since: float | None = None  # some ranks wait, or have finished, while others run
    diverged_at: float | None = None
    hurried: bool = False
    interrupted_at: float | None = None
    explained_at: float = 0.0
    has_steps: bool = False
    stop_wanted: bool = False
    # A run outlives each of its attempts, and takes their outcomes and records itself.
    name: str | None = None
    on_finish: Callable[[Outcome], None] | None = None
    on_record: Callable[[int, Any], None] | None = None
    is_finished: bool = False

    def finish(self, outcome: Outcome) -> None:
        self.is_finished = True
        (self.on_finish or self.journal.finish)(outcome)

    @property
    def unfinished(self) -> list[int]:
        return sorted(self.agreement.ranks - self.replies.keys())

    @property
    def title(self) -> str:
        if self.name:
            return self.name
        return f"cell {self.request.number}" if self.request.is_cell else f"a {self.request.op} request"
