"""The controller's end of the vote channel. All ranks talk to the controller alone, like the points of a star.

Requests on a connection and Ray Train jobs both vote through these classes.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from tpunb.guard.channel import Ballot, Withdrawal
from tpunb.guard.decider import Answers, Decider
from tpunb.guard.votes import Answer, Boundary, Verdict, Vote
from tpunb.transport.messages import FrameKind, encode, handles
from tpunb.transport.peer import Peer


class Poll:
    """The voting of one request: it hands votes to a decider, and sends the ranks its answers."""

    def __init__(self, ranks: Iterable[int], world_size: int, voter_of: Callable[[int], Voter | None]) -> None:
        self.decider = Decider(ranks, world_size)
        self.on_boundary: Callable[[Boundary], None] | None = None  # is told what the ranks were told after a step
        self._voter_of = voter_of

    def vote(self, rank: int, vote: Vote) -> None:
        self._announce(self.decider.vote(rank, vote, time.monotonic()))

    def leave(self, rank: int, finished: bool) -> None:
        self._announce(self.decider.leave(rank, finished, time.monotonic()))

    def break_cycles(self) -> None:
        self._announce(self.decider.break_cycles())

    def let_catch_up(self, statement: int) -> None:
        self._announce(self.decider.let_catch_up(statement))

    def stop(self) -> None:
        self._announce(self.decider.stop())

    def _announce(self, answers: Answers) -> None:
        for ranks, answer in answers:
            encoded = encode(answer)
            for rank in ranks:
                if voter := self._voter_of(rank):
                    voter.answer(encoded)
            if answer.boundary and self.on_boundary:
                self.on_boundary(answer.boundary)


class Voter:
    """Handles the votes of one rank, for as long as its process lives."""

    def __init__(self, rank: int, find_poll: Callable[[str], Poll | None]) -> None:
        self._rank, self._find_poll = rank, find_poll
        self._peer: Peer | None = None
        self._sequence = 0  # the number of the latest vote
        self._answer: bytes | None = None  # the answer to that vote, once it is decided

    def connect(self, peer: Peer) -> None:
        """Takes over a link that the rank has opened. The rank opens a new one whenever it withdraws a vote."""
        self._peer, peer.handler = peer, self

    def answer(self, encoded: bytes) -> None:
        self._answer = encoded
        if self._peer:
            self._peer.write(FrameKind.RESULT, self._sequence, encoded)

    @handles(Ballot)
    def vote(self, ballot: Ballot) -> None:
        if ballot.sequence <= self._sequence:  # its withdrawal has overtaken it
            return
        self._sequence, self._answer = ballot.sequence, None
        if poll := self._find_poll(ballot.request_id):
            poll.vote(self._rank, ballot.vote)
        else:  # the request was abandoned when a host was lost
            self.answer(encode(Answer(Verdict.STOP)))

    @handles(Withdrawal)
    def withdraw(self, withdrawal: Withdrawal) -> None:
        if withdrawal.sequence < self._sequence:
            return
        if withdrawal.sequence == self._sequence and self._answer is not None:
            return self.answer(self._answer)
        self._sequence = withdrawal.sequence
        if poll := self._find_poll(withdrawal.request_id):
            poll.decider.withdraw(self._rank)
        self.answer(encode(Answer(Verdict.WITHDRAWN)))
