"""A request, as the controller sees it through."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tpunb.controller.journal import Journal
from tpunb.guard.deciding.star import Poll
from tpunb.guard.votes import Boundary
from tpunb.output.records import Output
from tpunb.protocol.requests import Outcome, Reply, Request


@dataclass(eq=False)
class Task:
    request: Request
    poll: Poll
    journal: Journal = field(default_factory=Journal)
    replies: dict[int, Reply] = field(default_factory=dict)
    is_finished: bool = False
    stop_wanted: bool = False  # its `steps()` loop is to end at the next boundary

    # Holding it in its place.
    pause_wanted: bool = False
    asked_for: Boundary = Boundary()  # the boundary that its ranks have been told to look for
    places: dict[int, str] = field(default_factory=dict)  # where each rank is held
    places_serial: int = 0  # the hold that those belong to
    weights_note: str = ""  # which variables have the newest weights there
    paused_cursor: int | None = None  # while it is paused, where its journal will go on

    # When things happened, by `time.monotonic`.
    started_at: float | None = None
    moved_at: float = field(default_factory=time.monotonic)  # it last printed or agreed anything
    uneven_since: float | None = None  # some ranks wait, or have finished, while others run
    diverged_at: float | None = None
    interrupted_at: float | None = None
    explained_at: float = 0.0
    asked_at: float | None = None  # the user has asked it to pause or to stop, and waits for that
    delay: str = ""  # why that takes a while
    agreed_rounds: int = 0  # the decider's count at `moved_at`
    hurried: bool = False  # the ranks that were still busy after a refusal have been interrupted
    waits_in_library: bool = False  # a rank was last seen waiting for the others in a library's own way
    looked_at: float = 0.0  # when that was last looked for

    # A run outlives each of its attempts, so it takes their output and their outcomes itself.
    name: str | None = None
    on_output: Callable[[int, list[Output]], None] | None = None
    on_pause: Callable[[str | None], None] | None = None  # is told where it is paused, and None when it goes on
    on_delay: Callable[[str], None] | None = None  # is told when `delay` changes
    on_finish: Callable[[Outcome], None] | None = None

    # A task of the controller's own, such as a copy, may follow another, whose outcome then waits for it.
    follower: Task | None = None
    leader: Task | None = None
    activity: str = ""  # what such a task tells a user who waits for it
    # This is called once all ranks are held, and the pause is announced only when it has set `explanation`.
    explain_pause: Callable[[], None] | None = None
    explanation: str | None = ""

    def set_delay(self, delay: str) -> None:
        if delay != self.delay and self.on_delay:
            self.on_delay(delay)
        self.delay = delay

    def finish(self, outcome: Outcome) -> None:
        self.set_delay("")
        self.is_finished = True
        self.poll.on_boundary = self.poll.on_breakpoint = None  # which refer to this task, and would keep it alive
        (self.on_finish or self.journal.finish)(outcome)

    @property
    def unfinished(self) -> list[int]:
        return sorted(self.poll.decider.ranks - self.replies.keys())

    @property
    def title(self) -> str:
        if self.name:
            return self.name
        return f"the request {self.request.name}" if self.request.source is None else f"cell {self.request.label}"
