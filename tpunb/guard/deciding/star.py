"""The controller's end of the vote channel. All ranks talk to the controller alone, like the points of a star.

Requests on a connection and Ray Train jobs both vote through these classes.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable

from tpunb.guard.channel import Ballot, ThreadBallot, Withdrawal
from tpunb.guard.deciding.decider import Decider
from tpunb.guard.deciding.matcher import ThreadVote
from tpunb.guard.positions import Position
from tpunb.guard.votes import Answer, Answers, Boundary, Divergence, Launch, Offer, Verdict, Vote
from tpunb.transport.messages import FrameKind, encode, handles
from tpunb.transport.peer import Peer


class Poll:
    """The voting of one request: it hands votes to a decider, and sends the ranks its answers."""

    def __init__(self, ranks: Iterable[int], world_size: int, voter_of: Callable[[int], Voter | None]) -> None:
        self.decider = Decider(ranks, world_size)
        self.on_boundary: Callable[[Boundary], None] | None = None  # is told what the ranks were told after a step
        self.on_breakpoint: Callable[[], None] | None = None
        self._voter_of = voter_of

    def vote(self, rank: int, vote: Vote) -> None:
        self._announce(self.decider.vote(rank, vote, time.monotonic()))
        if isinstance(vote, Offer) and vote.is_breakpoint and self.on_breakpoint:
            self.on_breakpoint()
        self.settle_holding()

    def leave(self, rank: int, finished: bool, position: Position) -> None:
        self._announce(self.decider.leave(rank, finished, time.monotonic(), position))
        self.settle_holding()

    def settle_holding(self) -> None:
        self._announce(self.decider.settle_holding(time.monotonic()))

    def end_hopeless_rounds(self) -> None:
        self._announce(self.decider.end_hopeless_rounds(time.monotonic()))

    def let_catch_up(self, statement: int) -> None:
        self._announce(self.decider.let_catch_up(statement))

    def refuse_for_threads(self, divergence: Divergence) -> None:
        self._announce(self.decider.refuse_for_threads(divergence))

    def stop(self) -> None:
        self._announce(self.decider.stop())

    def _announce(self, answers: Answers) -> None:
        for ranks, answer in answers:
            encoded = encode(answer)
            for rank in ranks:
                if voter := self._voter_of(rank):
                    voter.answer(answer, encoded)
            if answer.boundary and self.on_boundary:
                self.on_boundary(answer.boundary)


class Voter:
    """Handles the votes of one rank, for as long as its process lives."""

    def __init__(
        self, rank: int, find_poll: Callable[[str], Poll | None], on_thread_vote: Callable[[ThreadVote], None]
    ) -> None:
        self._rank, self._find_poll, self._on_thread_vote = rank, find_poll, on_thread_vote
        self._peer: Peer | None = None  # the link of the latest vote or withdrawal
        self._sequence = 0  # the number of the latest vote
        self._is_launch = False  # whether that vote is on a launch
        self._answer: bytes | None = None  # the answer to that vote, once it is decided
        self._turns = 0  # how many launches have been agreed, on all threads
        self._has_threads = False

    def connect(self, peer: Peer) -> None:
        """Takes over a link that the rank has opened. It opens more to withdraw a vote, and for other threads."""
        peer.handler = _Line(self, peer)

    def answer(self, answer: Answer, encoded: bytes | None = None) -> None:
        """Answers the latest vote. An answer that goes to many ranks comes `encoded` already."""
        if self._is_launch and answer.verdict is Verdict.GO:
            self._turns += 1
            if self._has_threads:
                encoded = encode(dataclasses.replace(answer, turn=self._turns))
        self._answer = encoded or encode(answer)
        self._send_answer()

    def _send_answer(self) -> None:
        if self._peer and self._answer:
            self._peer.write(FrameKind.RESULT, self._sequence, self._answer)

    def vote(self, peer: Peer, ballot: Ballot) -> None:
        if ballot.sequence <= self._sequence:  # its withdrawal has overtaken it
            return
        self._peer, self._sequence, self._answer = peer, ballot.sequence, None
        self._is_launch = isinstance(ballot.vote, Launch)
        if poll := self._find_poll(ballot.request_id):
            poll.vote(self._rank, ballot.vote)
        else:  # the request was abandoned when a host was lost
            self.answer(Answer(Verdict.STOP))

    def withdraw(self, peer: Peer, withdrawal: Withdrawal) -> None:
        if withdrawal.sequence < self._sequence:
            return
        self._peer = peer
        if withdrawal.sequence == self._sequence and self._answer is not None:
            return self._send_answer()
        self._sequence = withdrawal.sequence
        if poll := self._find_poll(withdrawal.request_id):
            poll.decider.withdraw(self._rank)
        self.answer(Answer(Verdict.WITHDRAWN))

    def vote_for_thread(self, peer: Peer, ballot: ThreadBallot) -> None:
        def send(answer: Answer) -> None:
            if isinstance(ballot.proposal, Launch) and answer.verdict is Verdict.GO:
                self._turns += 1
                answer = dataclasses.replace(answer, turn=self._turns)
            peer.write(FrameKind.RESULT, 0, encode(answer))

        self._has_threads = True
        self._on_thread_vote(ThreadVote(self._rank, ballot.proposal, time.monotonic(), send))


class _Line:
    """Handles what comes in on one of a rank's links."""

    def __init__(self, voter: Voter, peer: Peer) -> None:
        self._voter, self._peer = voter, peer

    @handles(Ballot)
    def vote(self, ballot: Ballot) -> None:
        self._voter.vote(self._peer, ballot)

    @handles(Withdrawal)
    def withdraw(self, withdrawal: Withdrawal) -> None:
        self._voter.withdraw(self._peer, withdrawal)

    @handles(ThreadBallot)
    def vote_for_thread(self, ballot: ThreadBallot) -> None:
        self._voter.vote_for_thread(self._peer, ballot)
