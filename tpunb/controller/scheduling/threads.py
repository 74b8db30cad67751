"""Watches over the votes of other threads than a request's own, and refuses those that can never pass.

Such a vote waits for a thread on each of the other ranks, which may not even have started yet. So it is refused only
when the stacks of one of those ranks show that none of its threads is going to launch anything.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.controller.scheduling.task import Task
from tpunb.guard.deciding.matcher import Matcher, ThreadVote
from tpunb.guard.votes import Divergence
from tpunb.model.stacks import Place, Stack
from tpunb.process.background import spawn

LOOK_SECONDS = 0.75  # a rank must look stuck twice, this far apart
DATA_SECONDS = 30.0  # how long a rank with an unmatched vote of its own may wait for data for the awaited launch
_RANKS_ASKED = 8
# Files whose functions are the innermost frame of a thread that waits.
_WAITING_FILES = ("/threading.py", "/queue.py", "/selectors.py", "/concurrent/futures/thread.py", "/connection.py")
_WAITS_FOR_THREADS = ("join", "result", "as_completed", "shutdown")


class ThreadWatch:
    """Serves one set of workers. `innermost` gives the task that is running, which a refusal also fails."""

    def __init__(self, ranks: list[RankHandle], innermost: Callable[[], Task | None]) -> None:
        self.matcher = Matcher(len(ranks))
        self._ranks, self._innermost = ranks, innermost
        self._looked_at = 0.0
        self._look: asyncio.Task[None] | None = None
        self._were_stuck: set[int] = set()

    def vote(self, vote: ThreadVote) -> None:
        self._were_stuck.discard(vote.rank)
        if task := self._innermost():
            task.moved_at = time.monotonic()
        if divergence := self.matcher.vote(vote):
            self._fail_task(divergence)

    def tick(self, now: float) -> None:
        self.matcher.let_run_alone(now)
        if now - self._looked_at < LOOK_SECONDS or (self._look and not self._look.done()):
            return
        self._looked_at = now
        if suspects := self._suspects(now):
            self._look = spawn(self._look_at(self._choose(suspects)))
        else:
            self._were_stuck = set()

    def _suspects(self, now: float) -> set[int]:
        """The ranks that a thread has long waited for, and that have left the cell or are waiting themselves."""
        awaited, task = self.matcher.awaited(now - LOOK_SECONDS), self._innermost()
        if task is None:
            return awaited
        waiting = self.matcher.waiting.keys() | task.poll.decider.blocked
        return awaited - (set(task.unfinished) - waiting)

    def _choose(self, suspects: set[int]) -> list[int]:
        """A few of them. One that waits itself comes too, so that both sides of a mismatch are refused together."""
        one_of_each = {proposal: rank for rank, proposal in self.matcher.waiting.items() if rank in suspects}
        return list(dict.fromkeys([*one_of_each.values(), *sorted(suspects)]))[:_RANKS_ASKED]

    async def _look_at(self, ranks: list[int]) -> None:
        stacks = await asyncio.gather(*(self._ranks[rank].stack() for rank in ranks))
        now = time.monotonic()
        overdue = self.matcher.awaited(now - DATA_SECONDS) & self.matcher.waiting.keys()
        stuck = {rank for rank, stack in zip(ranks, stacks) if is_stuck(stack, rank in overdue)} & self._suspects(now)
        if stuck & self._were_stuck:
            task = self._innermost()
            # A vote that an earlier cell has left behind is not the fault of the cell that runs now.
            if divergence := self.matcher.refuse(stuck, since=(task and task.started_at) or now):
                self._fail_task(divergence)
            stuck = set()
        self._were_stuck = stuck

    def _fail_task(self, divergence: Divergence) -> None:
        if task := self._innermost():
            task.poll.refuse_for_threads(divergence)


def is_stuck(stack: Stack, is_overdue: bool) -> bool:
    """Whether no thread of a worker can launch a program before some vote is answered."""
    threads = [stack.main, *(places for _, places in stack.threads)]
    return not stack.state and all(_is_parked(places, is_overdue) for places in threads)


def _is_parked(places: tuple[Place, ...], is_overdue: bool) -> bool:
    if not places or any(place.file.endswith("/tpunb/guard/channel.py") for place in places):
        return True
    if not places[-1].file.endswith(_WAITING_FILES):
        return False
    users = [position for position, place in enumerate(places) if place.is_user]
    # The user's code may be waiting for data, and then launch. Unless it waits for other threads, it gets the time.
    return (
        is_overdue
        or not users
        or any(
            place.function in _WAITS_FOR_THREADS or place.file.endswith("/concurrent/futures/_base.py")
            for place in places[users[-1] + 1 :]
        )
    )
