"""A rank's end of the channel that carries its votes. `deciding/star.py` has the controller's end."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass

from tpunb.guard.votes import Answer, Proposal, Vote
from tpunb.transport.link import Link

_WITHDRAWAL_ATTEMPTS = 5


@dataclass(frozen=True)
class Ballot:
    """A vote on its way. The frame of its answer has `sequence` as its token."""

    request_id: str
    sequence: int  # counts this rank's votes, over all requests
    vote: Vote


@dataclass(frozen=True)
class Withdrawal:
    """Takes a vote back. If the vote has been decided already, the answer is that decision."""

    request_id: str
    sequence: int


@dataclass(frozen=True)
class ThreadBallot:
    """The vote of another thread than the request's own. It has a link to itself until it is answered."""

    proposal: Proposal


class VoteChannel:
    """Carries the request's own votes one at a time, and other threads' votes beside them.

    `dial` opens a link on which the controller knows which rank is calling.
    """

    def __init__(self, dial: Callable[[], Link]) -> None:
        self._dial = dial
        self._link = dial()
        self._sequence = 0
        self._spare_links: list[Link] = []

    def new_ballot(self, request_id: str, vote: Vote) -> Ballot:
        """Numbers a vote. This is a step of its own, so that even a vote that was never sent can be withdrawn."""
        self._sequence += 1
        return Ballot(request_id, self._sequence, vote)

    def exchange(self, ballot: Ballot) -> Answer:
        """Casts a vote and waits for its answer. If this raises, call `withdraw` before the next vote."""
        self._link.send(ballot)
        return self._await_answer(ballot)

    def exchange_from_thread(self, proposal: Proposal) -> Answer:
        """Casts a vote and waits for its answer. Any number of threads may be in here at once."""
        try:
            link = self._spare_links.pop()
        except IndexError:
            link = self._dial()
        link.send(ThreadBallot(proposal))
        answer: Answer = link.receive()
        self._spare_links.append(link)
        return answer

    def withdraw(self, ballot: Ballot) -> Answer | None:
        """Takes a vote back, and returns what became of it. None means that the controller is out of reach."""
        for _ in range(_WITHDRAWAL_ATTEMPTS):
            try:
                self._link.close()  # the error may have left half a message in it
                self._link = self._dial()
                self._link.send(Withdrawal(ballot.request_id, ballot.sequence))
                return self._await_answer(ballot)
            except BaseException:  # a signal handler of the user's may raise again
                continue
        return None

    def _await_answer(self, ballot: Ballot) -> Answer:
        while True:
            frame = self._link.receive_frame()
            if frame.token == ballot.sequence:  # a frame with another token belongs to an earlier vote
                return pickle.loads(frame.body)

    def close(self) -> None:
        for link in (self._link, *self._spare_links):
            link.close()
