"""Pairs up the launches that other threads than a request's own propose.

Threads run in another order on each host, so their votes are not compared in the order of their arrival. Each waits
until every rank of its group has proposed the same program with the same arguments.
Like the decider, this is pure logic.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

from tpunb.guard.votes import (
    Answer,
    Divergence,
    Launch,
    Proposal,
    Reason,
    Verdict,
    alone_of,
    disagreement,
    replicas_differ,
)

ALONE_SECONDS = 1.0  # how long a thread waits for the others before it runs a program alone, if it can
_ALONE = Answer(Verdict.ALONE)


@dataclass(frozen=True)
class ThreadVote:
    rank: int
    proposal: Proposal
    cast_at: float
    answer: Callable[[Answer], None]


class Matcher:
    """The open votes of all threads. They belong to no request, as a thread may outlive its cell."""

    def __init__(self, world_size: int) -> None:
        self._world = range(world_size)
        self._rounds: dict[Hashable, list[dict[int, ThreadVote]]] = {}  # equal proposals are paired in their order
        self._run_alone: set[Hashable] = set()  # the programs, with their lines, for which some rank did not come
        self._agreed_rounds = 0

    def vote(self, vote: ThreadVote) -> Divergence | None:
        """Answers the vote's round if it is now complete. Returns the divergence if that was a refusal."""
        proposal = vote.proposal
        key = proposal.group, proposal.identity
        if (key, proposal.site) in self._run_alone:
            vote.answer(_ALONE)
            return None
        rounds = self._rounds.setdefault(key, [])
        votes = next((votes for votes in rounds if vote.rank not in votes and _may_join(proposal, votes)), None)
        if votes is None:
            rounds.append(votes := {})
        votes[vote.rank] = vote
        if len(votes) < len(self._members(proposal)):
            return None
        rounds.remove(votes)
        if not rounds:
            del self._rounds[key]
        proposals = {rank: one.proposal for rank, one in votes.items()}
        differ = all(map(_is_guarded, proposals.values())) and replicas_differ(proposals.values())
        if differ and isinstance(proposal, Launch) and not proposal.trusts_replicas:
            _answer(votes.values(), Answer(Verdict.REFUSE))
            return Divergence(Reason.ARGUMENTS, proposals)
        self._agreed_rounds += 1
        _answer(votes.values(), Answer(Verdict.GO, serial=self._agreed_rounds, replicas_differ=differ))
        return None

    @property
    def waiting(self) -> dict[int, Proposal]:
        """The ranks that have a waiting thread, each with the proposal that has waited longest."""
        return _oldest(self._open_votes())

    def awaited(self, cast_before: float) -> set[int]:
        """The ranks for which threads have been waiting since that time."""
        awaited: set[int] = set()
        for rounds in self._rounds.values():
            for votes in rounds:
                if next(iter(votes.values())).cast_at < cast_before:
                    awaited |= self._missing(votes)
        return awaited

    def let_run_alone(self, now: float) -> None:
        """Ends the rounds that have waited long enough and whose ranks can do without the others.

        From then on no rank waits at such a line. So a thread that logs on one host waits only once.
        """
        for key, rounds in self._rounds.items():
            firsts = [next(iter(votes.values())) for votes in rounds]
            overdue = [
                vote.proposal for vote in firsts if now - vote.cast_at > ALONE_SECONDS and alone_of(vote.proposal)
            ]
            self._run_alone |= {(key, proposal.site) for proposal in overdue}
        _answer(self._end_rounds(lambda key, votes: (key, _first(votes).site) in self._run_alone), _ALONE)

    def refuse(self, absent: set[int], since: float) -> Divergence | None:
        """Refuses the rounds that wait for one of these ranks. The result describes the votes cast `since` then."""
        refused = self._end_rounds(lambda _, votes: bool(self._missing(votes) & absent) and not alone_of(_first(votes)))
        _answer(refused, Answer(Verdict.REFUSE))
        proposals = _oldest([vote for vote in refused if vote.cast_at >= since])
        if not proposals:
            return None
        first, *others = proposals.values()
        reasons = {disagreement(first, other) for other in others} - {None}
        return Divergence(Reason.ARGUMENTS if reasons == {Reason.ARGUMENTS} else Reason.THREAD, proposals)

    def _end_rounds(self, is_chosen: Callable[[Hashable, dict[int, ThreadVote]], bool]) -> list[ThreadVote]:
        ended: list[ThreadVote] = []
        for key, rounds in list(self._rounds.items()):
            for votes in [votes for votes in rounds if is_chosen(key, votes)]:
                rounds.remove(votes)
                ended += votes.values()
            if not rounds:
                del self._rounds[key]
        return ended

    def _missing(self, votes: dict[int, ThreadVote]) -> set[int]:
        return set(self._members(_first(votes))) - votes.keys()

    def _open_votes(self) -> list[ThreadVote]:
        return [vote for rounds in self._rounds.values() for votes in rounds for vote in votes.values()]

    def _members(self, proposal: Proposal) -> Collection[int]:
        return self._world if proposal.group is None else proposal.group


def _first(votes: dict[int, ThreadVote]) -> Proposal:
    return next(iter(votes.values())).proposal


def _is_guarded(proposal: Proposal) -> bool:
    return not isinstance(proposal, Launch) or proposal.is_guarded


def _may_join(proposal: Proposal, votes: dict[int, ThreadVote]) -> bool:
    """One launch may be guarded on one host and not on another, as a cell begins at another moment on each."""
    first = _first(votes)
    if not (_is_guarded(proposal) and _is_guarded(first)):
        return True
    return disagreement(first, proposal) is None


def _oldest(votes: list[ThreadVote]) -> dict[int, Proposal]:
    return {vote.rank: vote.proposal for vote in sorted(votes, key=lambda vote: vote.cast_at, reverse=True)}


def _answer(votes: Collection[ThreadVote], answer: Answer) -> None:
    for vote in votes:
        vote.answer(answer)
