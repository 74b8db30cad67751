"""Decides whether the ranks of one request may go on, must not, or stop for an interrupt.

It is pure logic: it has no socket and no clock, and calls nothing. `star.py` connects it to the ranks.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable

from tpunb.guard.deciding.holding import Holding, lags_of
from tpunb.guard.positions import END, Position
from tpunb.guard.votes import (
    Alone,
    Answer,
    Answers,
    Boundary,
    Divergence,
    Exchange,
    ExchangeKind,
    Group,
    Launch,
    Offer,
    Pause,
    Proposal,
    Reason,
    Stay,
    Step,
    Verdict,
    Vote,
    alone_of,
    disagreement,
    replicas_differ,
)

# How long ranks that could stop wait for the others to reach the same place.
CATCH_UP_SECONDS = 1.5
# How long a rank waits for the others before it runs a program alone, if it can. They may be waiting for its result.
ALONE_SECONDS = 5.0
# Skipping the vote at the end of a step can delay an interrupt by one step. That is worth it only for short steps.
SHORT_STEP_SECONDS = 0.5
_STOP, _REFUSE = Answer(Verdict.STOP), Answer(Verdict.REFUSE)
_GO_AND_TRY_AGAIN = Answer(Verdict.GO, interrupting=True)


class Decider:
    """The state of one request's votes. A rank has one vote open at a time.

    The votes of one group make up a round, which ends when all of its ranks have voted. Methods that can end a wait
    return the answers that are now due.
    """

    def __init__(self, ranks: Iterable[int], world_size: int) -> None:
        self.ranks = frozenset(ranks)
        self.holding = Holding()
        self._world = range(world_size)
        self._rounds: dict[Group, dict[int, Proposal]] = {}
        self._paused: dict[int, Pause] = {}
        self._left: dict[int, Position] = {}  # where each left the request
        self._opened_at: dict[Group, float] = {}  # when each group's latest round began
        self._silent: set[int] = set()  # those for which others have stopped waiting, until they vote again
        self._agreed_rounds = 0
        self._has_seen_steps = False
        self._next_boundary = Boundary()
        self._interrupting = self._stopping = False
        self._one_has_finished = False
        self._step, self._step_began_at, self._last_step_seconds = 0, -math.inf, math.inf
        self._catching_up_since: float | None = None
        self._least_lag = math.inf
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
    def blocked(self) -> set[int]:
        """The waiting ranks that can't go on without the others."""
        return {rank for rank, proposal in self.waiting.items() if not alone_of(proposal)}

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
        self._silent.discard(rank)
        if self._stopping:
            self.holding.forget(rank)
            return [((rank,), _STOP)]
        if isinstance(vote, Stay):
            self.holding.stay(rank)
            return []
        if isinstance(vote, Offer):
            self.holding.offer(rank, vote, now)
            answers = self._note_position(rank, vote.position)
            return answers + self.holding.let_go_on([rank]) if self._is_awaited(rank) else answers
        if isinstance(vote, Pause):
            return self._pause(rank, vote, now)
        if self._reason:
            alone = alone_of(vote)
            if alone and _goes_on_without(alone, min(self._left.values(), default=Position())):
                return [((rank,), Answer(Verdict.ALONE))]
            # Nothing launches after a refusal, or code that caught it could pair up wrongly.
            self._refused.setdefault(rank, vote)
            return [((rank,), _REFUSE)]
        return self._join_round(rank, vote, now)

    def settle_holding(self, now: float) -> Answers:
        """Holds the ranks, or lets them go on, if it is time for that. Call it after any change, and now and then."""
        holding, boundary = self.holding, self._next_boundary
        if holding.held and self._interrupting:
            answers = holding.stop()
            self._interrupting = bool(holding.held)
            return answers
        if holding.held:
            return holding.direct(boundary)
        if not holding.offers:
            return []
        is_wanted = boundary.hold or boundary.serving is not None or holding.has_breakpoint
        if not (is_wanted or holding.keeps_pace) or boundary.end or self._interrupting or self._reason:
            return holding.decline(Verdict.GO)
        # Ranks that wait for one at a breakpoint will get no further, and so are held where they wait.
        waiting = sum(map(len, self._rounds.values())) if holding.has_breakpoint or not is_wanted else 0
        has_all = len(holding.offers) + len(self._left) + waiting >= len(self.ranks)
        if not is_wanted:
            return holding.keep_pace(has_all, now)
        if not has_all:
            return holding.let_go_on_if_overdue(now)
        if answers := holding.let_catch_up(now):
            return answers
        others, self._rounds = self.waiting, {}
        return holding.begin(others)

    def withdraw(self, rank: int) -> None:
        """Forgets the rank's open vote."""
        self.holding.forget(rank)
        self._paused.pop(rank, None)
        for group, votes in list(self._rounds.items()):
            votes.pop(rank, None)
            if not votes:
                del self._rounds[group]

    def leave(self, rank: int, finished: bool, now: float, position: Position = END) -> Answers:
        """Notes that a rank has left the request: by running to its end if `finished`, and otherwise at `position`."""
        self._left[rank] = position
        self.holding.forget(rank)
        self._one_has_finished |= finished
        answers = self._release(rank, lambda alone: _goes_on_without(alone, position))
        return answers + (self._refuse(Reason.LEFT) if self._is_awaited(rank) else self._settle_pauses(now))

    def end_hopeless_rounds(self, now: float) -> Answers:
        """Ends rounds that wait in vain, or for each other. It reads every open round, so call it only now and then."""
        for group, votes in self._rounds.items():
            if now - self._opened_at[group] > ALONE_SECONDS and alone_of(_first(votes)):
                self._silent.update(rank for rank in self._members(group) if rank not in votes)
                return [self._send_alone(group)]
        if len(self._rounds) < 2:
            return []
        round_of = {rank: group for group, votes in self._rounds.items() for rank in votes}
        needs = {
            group: {round_of[rank] for rank in self._members(group) if rank in round_of} - {group}
            for group in self._rounds
        }
        while free := {group for group, needed in needs.items() if not needed}:
            needs = {group: needed - free for group, needed in needs.items() if group not in free}
        answers = [self._send_alone(group) for group in needs if alone_of(_first(self._rounds[group]))]
        return answers or (self._refuse(Reason.CYCLE) if needs else [])

    def let_catch_up(self, statement: int) -> Answers:
        """Resumes the paused ranks that have not got past `statement`.

        Another rank is blocked in that statement, and may be waiting for them in native code.
        """
        return self._resume([rank for rank, pause in self._paused.items() if pause.position.statement <= statement])

    def refuse_for_threads(self, divergence: Divergence) -> Answers:
        """Fails the request, as the guard has refused a launch of other threads than the request's own."""
        if self._reason:
            return []
        answers = self._refuse(divergence.reason)
        self._refused |= divergence.proposals
        return answers

    def stop(self) -> Answers:
        """Stops every rank at its next vote, wherever that is."""
        self._stopping = True
        ranks = [*self._paused, *self.waiting]
        self._paused, self._rounds = {}, {}
        return [(ranks, _STOP), *self.holding.decline(Verdict.STOP), *self.holding.stop()]

    def _members(self, group: Group) -> Collection[int]:
        return self._world if group is None else group

    def _is_awaited(self, rank: int) -> bool:
        return any(rank in self._members(group) for group in self._rounds)

    def _note_position(self, rank: int, position: Position) -> Answers:
        return self._release(rank, lambda alone: alone.position.is_before(position))

    def _release(self, rank: int, is_passed: Callable[[Alone], bool]) -> Answers:
        """Ends those rounds that wait for the rank in vain, and whose ranks can do without it."""
        waiting = {group: alone_of(_first(votes)) for group, votes in self._rounds.items() if rank not in votes}
        return [
            self._send_alone(group)
            for group, alone in waiting.items()
            if alone and rank in self._members(group) and is_passed(alone)
        ]

    def _send_alone(self, group: Group) -> tuple[Collection[int], Answer]:
        return list(self._rounds.pop(group)), Answer(Verdict.ALONE, self._interrupting)

    def _join_round(self, rank: int, proposal: Proposal, now: float) -> Answers:
        votes = self._rounds.get(proposal.group)
        if votes is None:
            return self._open_round(rank, proposal, now)
        reason = disagreement(first := _first(votes), proposal)
        if reason is None:
            votes[rank] = proposal
            return self._close_round(proposal, now)
        is_skipped = _is_skipped(proposal, by=first)
        answers = [self._send_alone(proposal.group)] if _is_skipped(first, by=proposal) else []
        if is_skipped:
            return [*answers, ((rank,), Answer(Verdict.ALONE, self._interrupting))]
        if answers:
            return answers + self._open_round(rank, proposal, now)
        votes[rank] = proposal
        return self._refuse(reason)

    def _open_round(self, rank: int, proposal: Proposal, now: float) -> Answers:
        members, alone = self._members(proposal.group), alone_of(proposal)
        self._rounds[proposal.group], self._opened_at[proposal.group] = {rank: proposal}, now
        if not self.ranks.issuperset(members):
            return self._refuse(Reason.ABSENT)
        if left := [position for other, position in self._left.items() if other in members]:
            goes_on = alone and _goes_on_without(alone, min(left))
            return [self._send_alone(proposal.group)] if goes_on else self._refuse(Reason.LEFT)
        if alone and any(other in members for other in self._passers(alone)):
            return [self._send_alone(proposal.group)]
        answers = self._resume([other for other in self._paused if other in members]) if self._paused else []
        return answers + self.holding.let_go_on(members) + self._close_round(proposal, now)

    def _passers(self, alone: Alone) -> list[int]:
        """The ranks that are not expected at a launch, although they have proposed nothing else."""
        staying: dict[int, Pause | Offer] = {**self._paused, **self.holding.offers}
        return [*self._silent, *(rank for rank, vote in staying.items() if alone.position.is_before(vote.position))]

    def _close_round(self, proposal: Proposal, now: float) -> Answers:
        """Decides the proposal's round if all of its ranks have voted."""
        members, votes = self._members(proposal.group), self._rounds[proposal.group]
        if len(votes) < len(members):
            return []
        differ = isinstance(proposal, Launch) and replicas_differ(votes.values())
        if isinstance(proposal, Launch) and differ and not proposal.trusts_replicas:
            return self._refuse(Reason.ARGUMENTS)
        del self._rounds[proposal.group]
        self._agreed_rounds += 1
        self._time_steps(proposal.steps_begun, now)
        go = Answer(
            Verdict.GO,
            self._interrupting,
            serial=self._agreed_rounds,
            may_skip_boundary=self._may_skip_boundary(votes, now),
            replicas_differ=differ,
            preempted=len(votes) == len(self.ranks) and any(vote.preempted for vote in votes.values()),
        )
        return self._conclude(members, votes, go)

    def _time_steps(self, step: int, now: float) -> None:
        if step != self._step:
            self._step, self._step_began_at, self._last_step_seconds = step, now, now - self._step_began_at

    def _may_skip_boundary(self, votes: dict[int, Proposal], now: float) -> bool:
        """Whether the ranks, which have just agreed on something, need not meet again at the end of their step."""
        return (
            max(self._last_step_seconds, now - self._step_began_at) < SHORT_STEP_SECONDS
            and len(votes) == len(self.ranks)
            and not self._interrupting
            and self._next_boundary == Boundary()
            and not any(vote.preempted for vote in votes.values())
        )

    def _conclude(self, members: Collection[int], votes: dict[int, Proposal], go: Answer) -> Answers:
        match _first(votes):
            case Step() if self._interrupting:
                self._interrupting = False
                return [(members, _STOP)]
            case Step():
                self._has_seen_steps = True
                if self._next_boundary.hold:
                    return self.holding.begin(members)
                boundary = dataclasses.replace(self._next_boundary, preempted=go.preempted)
                return [(members, Answer(Verdict.GO, boundary=boundary, preempted=go.preempted, serial=go.serial))]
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
        answers = self._note_position(rank, pause.position)
        if self._is_awaited(rank):  # another rank is already past this place
            return [*answers, ((rank,), _GO_AND_TRY_AGAIN)]
        self._paused[rank] = pause
        return answers + self._settle_pauses(now)

    def _resume(self, ranks: list[int]) -> Answers:
        for rank in ranks:
            del self._paused[rank]
        return [(ranks, _GO_AND_TRY_AGAIN)]

    def _settle_pauses(self, now: float) -> Answers:
        """Once every rank has paused or left, lets those that are behind catch up, or else stops them all."""
        if not self._paused or len(self._paused) + len(self._left) < len(self.ranks):
            return []
        lags = _lags(self._paused)
        if self._catching_up_since is None:
            self._catching_up_since = now
        if 0 < sum(lags.values()) < self._least_lag:  # ranks that are getting closer get all the time they need
            self._catching_up_since, self._least_lag = now, sum(lags.values())
        if now - self._catching_up_since < CATCH_UP_SECONDS and (behind := self._find_behind(lags)):
            return self._resume(behind)
        ranks, self._paused = list(self._paused), {}
        self._interrupting = False  # what the user's handlers launch from here on is agreed as usual
        return [(ranks, _STOP)]

    def _find_behind(self, lags: dict[int, int]) -> list[int]:
        """The paused ranks that should go on, so that all stop at one place."""
        if self._one_has_finished:
            return list(self._paused)
        if lags:
            return list(lags)
        furthest = max(pause.standing for pause in self._paused.values())
        return [rank for rank, pause in self._paused.items() if pause.standing < furthest]


def _first(votes: dict[int, Proposal]) -> Proposal:
    return next(iter(votes.values()))


def _is_skipped(proposal: Proposal, by: Proposal) -> bool:
    """Whether a rank should run its program alone, as another has proposed something else."""
    ours, theirs = alone_of(proposal), alone_of(by)
    if ours is None or theirs is None:  # one call can't be lone on one rank and need all on another
        return ours is not None and (proposal.site, proposal.what) != (by.site, by.what)
    return ours.position <= theirs.position


def _goes_on_without(alone: Alone, left_at: Position) -> bool:
    """A rank that failed before this launch would have made it too. Running it alone would only tear a variable."""
    return alone.position.is_before(left_at) or alone.is_cleaning_up


def _lags(pauses: dict[int, Pause]) -> dict[int, int]:
    """By how many steps ranks are behind the others, if all are in the same statement."""
    if len({pause.position.statement for pause in pauses.values()}) > 1:
        return {}
    return lags_of({rank: pause.steps for rank, pause in pauses.items()})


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
