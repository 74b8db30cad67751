"""The rule of a real chip, for simulated ones: all hosts of a program launch the same programs, in the same order.

CPU devices forgive a difference, and a TPU halts. So each simulated host notes what it really launches, whatever the
votes were, and the controller compares the notes when a request ends.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tpunb.guard.votes import Group
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks
from tpunb.model.stacks import Site
from tpunb.process import frames


class Entry(NamedTuple):
    group: Group
    program: int
    description: str
    request_id: str  # it is empty for the launch of another thread than a request's own
    is_guarded: bool


@functools.lru_cache(maxsize=4096)  # so a long loop's entries are a few objects, which pickle in little space
def entry_for(group: Group, program: int, what: str, site: Site, request_id: str, is_guarded: bool) -> Entry:
    description = f"{what}\n      {frames.describe_line(*site[-1])}" if site else what
    return Entry(group, program, description, request_id, is_guarded)


class Difference(NamedTuple):
    report: str
    is_guarded: bool  # the guard was on for all of these launches, and should have prevented it


class Ledger:
    """The launches that not all of their ranks have reported yet. It serves one set of workers."""

    def __init__(self, world_size: int) -> None:
        self._world = range(world_size)
        self._open: dict[Group, dict[int, deque[Entry]]] = {}

    def compare(self, request_id: str, launches: Mapping[int, Sequence[Entry]]) -> Difference | None:
        """Call it once all ranks of a request have ended it, with what each has launched since its last report."""
        for rank, entries in launches.items():
            for entry in entries:
                if entry.group not in self._open:
                    self._open[entry.group] = {member: deque() for member in entry.group or self._world}
                self._open[entry.group][rank].append(entry)
        differences = [self._settle(group, request_id) for group in list(self._open)]
        return next(filter(None, differences), None)

    def _settle(self, group: Group, request_id: str) -> Difference | None:
        queues = self._open[group]
        _drop_common_start(queues)
        left = [entry for queue in queues.values() for entry in queue]
        if not left:
            del self._open[group]
            return None
        # Other threads and outer requests go on, so the ranks that lack their launches may yet report them.
        if not all(queues.values()) and all(entry.request_id != request_id for entry in left):
            return None
        nexts = {rank: f"launched {queue[0].description}" if queue else "did not" for rank, queue in queues.items()}
        rows = [f"  {name_ranks(ranks)} {did}" for did, ranks in group_by_value(nexts).items()]
        headline = "The hosts did not launch the same programs in the same order, which would halt a real slice."
        # A difference is reported once. Only the lead of one rank's threads over another's must be remembered.
        threads = {rank: deque(entry for entry in queue if not entry.request_id) for rank, queue in queues.items()}
        _drop_common_start(threads)
        self._open[group] = {rank: deque() for rank in threads} if all(threads.values()) else threads
        return Difference("\n".join([headline, *rows]), all(entry.is_guarded for entry in left))


def _drop_common_start(queues: dict[int, deque[Entry]]) -> None:
    while all(queues.values()) and len({queue[0].program for queue in queues.values()}) == 1:
        for queue in queues.values():
            queue.popleft()
