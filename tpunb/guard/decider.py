"""Decides whether the ranks of one request may go on, must not, or stop for an interrupt.

It is pure logic: it has no socket and no clock, and calls nothing. `star.py` connects it to the ranks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable

from tpunb.guard.votes import (
    Answer,
    Boundary,
    Divergence,
    Exchange,
    ExchangeKind,
    Group,
    Pause,
    Proposal,
    Reason,
    Step,
    Verdict,
    Vote,
)

Answers = list[tuple[Collection[int], Answer]]  # each answer, with the ranks that get it
# How long ranks that could stop wait for the others to reach the same place.
CATCH_UP_SECONDS = 1.5
_STOP, _REFUSE = Answer(Verdict.STOP), Answer(Verdict.REFUSE)
_GO_AND_TRY_AGAIN = Answer(Verdict.GO, interrupting=True)


class Decider:
    """The state of one request's votes. A rank has one vote open at a time.

    The votes of one group make up a round, which ends when all of its ranks have voted. Methods that can end a wait
    return the answers that are now due.
    """

    def __init__(self, ranks: Iterable[int], world_size: int) -> None:
        self.ranks = frozenset(ranks)
        self._world = range(world_size)
        self._rounds: dict[Group, dict[int, Proposal]] = {}
        self._paused: dict[int, Pause] = {}
        self._left: set[int] = set()
        self._agreed_rounds = 0
        self._has_seen_steps = False
        self._next_boundary = Boundary()
        self._interrupting = self._stopping = False
        self._one_has_finished = False
        self._first_pause_at: float | None = None
        self._reason: Reason | None = None
        self._refused: dict[int, Proposal] = {}

    @property
    def agreed_rounds(self) -> int:
        return self._agreed_rounds

    @property
    def has_seen_steps(self) -> bool:
        return self._has_seen_steps

    @property
    def divergence(self) -> Divergence | None:
        return Divergence(self._reason, dict(self._refused)) if self._reason else None

    @property
    def waiting(self) -> dict[int, Proposal]:
        """The ranks that wait for others to agree, with what they proposed."""
        return {rank: proposal for votes in self._rounds.values() for rank, proposal in votes.items()}

    @property
    def paused(self) -> set[int]:
        """The ranks that are ready to stop."""
        return set(self._paused)

    def set_next_boundary(self, boundary: Boundary) -> None:
        """Says what the ranks are to do whenever they next agree on a step."""
        self._next_boundary = boundary

    def interrupt(self) -> None:
        """Has the ranks stop at their next step, and look for another place meanwhile."""
        self._interrupting = True

    def vote(self, rank: int, vote: Vote, now: float) -> Answers:
        if self._stopping:
            return [((rank,), _STOP)]
        if isinstance(vote, Pause):
            return self._pause(rank, vote, now)
        if self._reason:
            # Nothing launches after a refusal, or code that caught it could pair up wrongly.
            self._refused.setdefault(rank, vote)
            return [((rank,), _REFUSE)]
        return self._join_round(rank, vote)

    def withdraw(self, rank: int) -> None:
        """Forgets the rank's open vote."""
        self._paused.pop(rank, None)
        for group, votes in list(self._rounds.items()):
            votes.pop(rank, None)
            if not votes:
                del self._rounds[group]

    def leave(self, rank: int, finished: bool, now: float) -> Answers:
        """Notes that a rank has left the request: by running to its end if `finished`, and otherwise by an error."""
        self._left.add(rank)
        self._one_has_finished |= finished
        if self._is_awaited(rank):
            return self._refuse(Reason.LEFT)
        return self._settle_pauses(now)

    def break_cycles(self) -> Answers:
        """Refuses rounds that wait for each other. It reads every open round, so call it only now and then."""
        if len(self._rounds) < 2:
            return []
        round_of = {rank: group for group, votes in self._rounds.items() for rank in votes}
        needs = {
            group: {round_of[rank] for rank in self._members(group) if rank in round_of} - {group}
            for group in self._rounds
        }
        while free := {group for group, needed in needs.items() if not needed}:
            needs = {group: needed - free for group, needed in needs.items() if group not in free}
        return self._refuse(Reason.CYCLE) if needs else []

    def let_catch_up(self, statement: int) -> Answers:
        """Resumes the paused ranks that have not got past `statement`.

        Another rank is blocked in that statement, and may be waiting for them in native code.
        """
        return self._resume([rank for rank, pause in self._paused.items() if pause.statement <= statement])

    def stop(self) -> Answers:
        """Stops every rank at its next vote, wherever that is."""
        self._stopping = True
        ranks = [*self._paused, *self.waiting]
        self._paused, self._rounds = {}, {}
        return [(ranks, _STOP)]

    def _members(self, group: Group) -> Collection[int]:
        return self._world if group is None else group

    def _is_awaited(self, rank: int) -> bool:
        return any(rank in self._members(group) for group in self._rounds)

    def _join_round(self, rank: int, proposal: Proposal) -> Answers:
        answers: Answers = []
        members = self._members(proposal.group)
        votes = self._rounds.setdefault(proposal.group, {})
        votes[rank] = proposal
        if len(votes) == 1:
            if not self.ranks.issuperset(members):
                return self._refuse(Reason.ABSENT)
            if any(other in members for other in self._left):
                return self._refuse(Reason.LEFT)
            if self._paused:
                answers = self._resume([other for other in self._paused if other in members])
        first = next(iter(votes.values()))
        if type(proposal) is not type(first) or proposal.identity != first.identity:
            return self._refuse(Reason.PROGRAM)
        if proposal.site != first.site:
            return self._refuse(Reason.LINE)
        if len(votes) == len(members):
            del self._rounds[proposal.group]
            self._agreed_rounds += 1
            answers += self._conclude(members, votes)
        return answers

    def _conclude(self, members: Collection[int], votes: dict[int, Proposal]) -> Answers:
        go = Answer(Verdict.GO, self._interrupting)
        match next(iter(votes.values())):
            case Step() if self._interrupting:
                self._interrupting = False
                return [(members, _STOP)]
            case Step():
                self._has_seen_steps = True
                preempted = any(isinstance(vote, Step) and vote.preempted for vote in votes.values())
                boundary = dataclasses.replace(self._next_boundary, preempted=preempted)
                return [(members, Answer(Verdict.GO, boundary=boundary))]
            case Exchange(kind=kind):
                given = {rank: vote.value for rank, vote in sorted(votes.items()) if isinstance(vote, Exchange)}
                return _distribute(kind, given, go)
        return [(members, go)]

    def _refuse(self, reason: Reason) -> Answers:
        self._reason, self._refused = reason, self.waiting
        answers: Answers = [(list(self._refused), _REFUSE), (list(self._paused), _STOP)]
        self._paused, self._rounds = {}, {}
        return answers

    def _pause(self, rank: int, pause: Pause, now: float) -> Answers:
        if self._reason:
            return [((rank,), _STOP)]
        if self._is_awaited(rank):  # another rank is already past this place
            return [((rank,), _GO_AND_TRY_AGAIN)]
        self._paused[rank] = pause
        return self._settle_pauses(now)

    def _resume(self, ranks: list[int]) -> Answers:
        for rank in ranks:
            del self._paused[rank]
        return [(ranks, _GO_AND_TRY_AGAIN)]

    def _settle_pauses(self, now: float) -> Answers:
        """Once every rank has paused or left, lets those that are behind catch up, or else stops them all."""
        if not self._paused or len(self._paused) + len(self._left) < len(self.ranks):
            return []
        if self._first_pause_at is None:
            self._first_pause_at = now
        if now - self._first_pause_at < CATCH_UP_SECONDS:
            furthest = max(pause.position for pause in self._paused.values())
            behind = [
                rank for rank, pause in self._paused.items() if self._one_has_finished or pause.position < furthest
            ]
            if behind:
                return self._resume(behind)
        ranks, self._paused = list(self._paused), {}
        self._interrupting = False  # what the user's handlers launch from here on is agreed as usual
        return [(ranks, _STOP)]


def _distribute(kind: ExchangeKind, given: dict[int, object], go: Answer) -> Answers:
    """The answers to an exchange. `given` has each rank's value, in the order of the ranks."""
    ranks = list(given)
    if kind is ExchangeKind.TALLY:
        first_givers: dict[object, int] = {}
        for rank, value in given.items():
            first_givers.setdefault(value, rank)
        return [(ranks, dataclasses.replace(go, values=first_givers))]
    with_values = dataclasses.replace(go, values=[value for value in given.values() if value is not None])
    if kind is ExchangeKind.COLLECT:
        return [(ranks[:1], with_values), (ranks[1:], dataclasses.replace(go, values=[]))]
    return [(ranks, with_values)]
