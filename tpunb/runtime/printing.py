"""A worker's part in printing arrays that span hosts. `protocol/printing.py` has the messages."""

from __future__ import annotations

import itertools
import pickle
import queue
import time
from collections.abc import Callable, Sequence

from tpunb.arrays.printing import Piece
from tpunb.arrays.shards import READY_SECONDS
from tpunb.arrays.values import Positions
from tpunb.backends.capabilities import ArrayPrinting
from tpunb.guard.request_state import RequestState
from tpunb.process.background import start_thread
from tpunb.protocol.printing import PART_GIVEN, PART_WANTED, PARTS_GATHERED, PRINTING, Part, Parts, Printing, Wanted
from tpunb.protocol.topics import WorkerTopics
from tpunb.runtime.context import Runtime

_CATCH_UP_SECONDS = 5.0  # how long a busy rank looks out for an array that it may be about to make


class Printer:
    def __init__(
        self,
        printing: ArrayPrinting,
        runtime: Runtime,
        topics: WorkerTopics,
        find_request: Callable[[str], RequestState | None],
    ) -> None:
        self._printing, self._runtime, self._topics, self._find_request = printing, runtime, topics, find_request
        self._tickets = itertools.count(time.time_ns())  # an answer to the worker before this one must match none
        self._answers: dict[int, queue.SimpleQueue[Parts]] = {}
        topics.subscribe(PART_WANTED, self._hear_wish)
        topics.subscribe(PARTS_GATHERED, self._hear_answer)

    def ask(
        self, name: tuple[int, ...], positions: Sequence[Positions], own: list[Piece], holders: frozenset[int]
    ) -> list[Piece]:
        """The pieces that the holders can give. Any thread may call this."""
        state, ticket = self._runtime.guard.interrupts.state or RequestState(""), next(self._tickets)
        wanted = Wanted(name, positions, state.id, state.common_votes)
        answers = self._answers[ticket] = queue.SimpleQueue()
        try:
            part = Part(name, self._runtime.rank, pickle.dumps(own))
            self._topics.publish(PRINTING, Printing(ticket, wanted, part, holders))
            return [piece for given in answers.get(timeout=READY_SECONDS).pieces for piece in pickle.loads(given)]
        except queue.Empty:
            return []
        finally:
            del self._answers[ticket]

    def _hear_answer(self, parts: Parts) -> None:
        if answers := self._answers.get(parts.ticket):
            answers.put(parts)

    def _hear_wish(self, wanted: Wanted) -> None:
        start_thread("printing", self._give, wanted)

    def _give(self, wanted: Wanted) -> None:
        start, pieces, is_last_look = time.monotonic(), None, False
        try:
            while pieces is None and not is_last_look:
                waited = time.monotonic() - start
                is_last_look = waited > _CATCH_UP_SECONDS or self._has_caught_up(wanted)
                pieces = self._printing.find_pieces(wanted.name, wanted.positions)
                if pieces is None and not is_last_look:
                    time.sleep(0.002 + waited / 10)
        finally:
            given = None if pieces is None else pickle.dumps(pieces)
            self._topics.publish(PART_GIVEN, Part(wanted.name, self._runtime.rank, given))

    def _has_caught_up(self, wanted: Wanted) -> bool:
        """Whether this rank has ended the request, or waits for the one that prints. It makes no more arrays then."""
        state = self._find_request(wanted.request_id)
        return state is None or state.voting_after == wanted.common_votes
