"""The decider: whether the ranks of one request may launch, must not, or stop for an interrupt."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

from tpunb.guard.votes import Answer, Boundary, Divergence, Group, Offer

Answers = list[tuple[Collection[int], Answer]]
# How long hosts that could stop wait for the others to reach the same place.
CATCH_UP_SECONDS = 1.5


class Decider:
    """Every method returns the answers that are now due. A rank has one offer open at a time."""

    def __init__(self, ranks: Iterable[int], world_size: int) -> None:
        self.ranks = frozenset(ranks)
        self.interrupting = False
        self.at_boundary: Callable[[bool], Boundary] = Boundary  # is told whether a rank was preempted
        self.rounds: dict[Group, dict[int, Offer]] = {}
        self.paused: dict[int, Offer] = {}
        self.left: set[int] = set()
        self.progress = 0  # how many rounds were agreed
        self._world = range(world_size)
        self._finished = False  # some rank ran to the request's end
        self._reason: str | None = None
        self._refused: dict[int, Offer] = {}
        self._stopping = False
        self._first_pause: float | None = None

    @property
    def divergence(self) -> Divergence | None:
        return Divergence(self._reason, dict(self._refused)) if self._reason else None

    def members(self, group: Group) -> Collection[int]:
        return self._world if group is None else group

    def offer(self, rank: int, offer: Offer, now: float) -> Answers:
        if self._stopping or (self._reason and offer.kind == "pause"):
            return [((rank,), Answer("stop"))]
        if self._reason:
            # Nothing launches after a refusal, or code that caught it could pair up wrongly.
            self._refused.setdefault(rank, offer)
            return [((rank,), Answer("refuse"))]
        if offer.kind == "pause":
            if any(rank in self.members(group) for group in self.rounds):
                return [((rank,), Answer("go", True))]  # another rank is already past this place
            self.paused[rank] = offer
            return self._settle_pauses(now)
        return self._join_round(rank, offer)

    def _join_round(self, rank: int, offer: Offer) -> Answers:
        answers: Answers = []
        members = self.members(offer.group)
        offers = self.rounds.setdefault(offer.group, {})
        offers[rank] = offer
        if len(offers) == 1:
            if not self.ranks.issuperset(members):
                return self._refuse("absent")
            if any(other in members for other in self.left):
                return self._refuse("left")
            if self.paused:
                answers = self._resume([other for other in self.paused if other in members])
        first = next(iter(offers.values()))
        if (offer.kind, offer.identity) != (first.kind, first.identity):
            return self._refuse("program")
        if offer.site != first.site:
            return self._refuse("line")
        if len(offers) == len(members):
            del self.rounds[offer.group]
            self.progress += 1
            answer = self._conclude(offer.kind, members, offers)
            if offer.kind == "collect":  # only the first gets the payloads
                head, *rest = members
                return [*answers, ((head,), answer), (rest, answer._replace(payload=[]))]
            answers.append((members, answer))
        return answers

    def _conclude(self, kind: str, members: Collection[int], offers: dict[int, Offer]) -> Answer:
        payload: Any = None
        if kind == "step":
            if self.interrupting:
                self.interrupting = False
                return Answer("stop")
            payload = tuple(self.at_boundary(any(offer.payload for offer in offers.values())))
        elif kind in ("gather", "collect"):
            payload = [given for member in members if (given := offers[member].payload) is not None]
        elif kind == "tally":
            payload = {}
            for member in members:
                payload.setdefault(offers[member].payload, member)
        return Answer("go", self.interrupting, payload)

    def leave(self, rank: int, finished: bool, now: float) -> Answers:
        self.left.add(rank)
        self._finished |= finished
        if any(rank in self.members(group) for group in self.rounds):
            return self._refuse("left")
        return self._settle_pauses(now)

    def break_cycles(self) -> Answers:
        """Refuses rounds that wait for each other. It reads every open round, so call it now and then."""
        waits_in = {rank: group for group, offers in self.rounds.items() for rank in offers}
        needs = {
            group: {waits_in[rank] for rank in self.members(group) if rank in waits_in} - {group}
            for group in self.rounds
        }
        while free := {group for group, needed in needs.items() if not needed}:
            needs = {group: needed - free for group, needed in needs.items() if group not in free}
        return self._refuse("cycle") if needs else []

    def let_catch_up(self, statement: int) -> Answers:
        """Resumes paused ranks that aren't past a rank that is blocked in `statement`, perhaps waiting for them."""
        return self._resume([rank for rank, offer in self.paused.items() if offer.identity[0] <= statement])

    def stop(self) -> Answers:
        """Stops every rank at its next offer, wherever that is."""
        self._stopping = True
        waiting = [*self.paused, *(rank for offers in self.rounds.values() for rank in offers)]
        self.paused, self.rounds = {}, {}
        return [(waiting, Answer("stop"))]

    def _refuse(self, reason: str) -> Answers:
        self._reason = reason
        self._refused = {rank: offer for offers in self.rounds.values() for rank, offer in offers.items()}
        answers: Answers = [(list(self._refused), Answer("refuse")), (list(self.paused), Answer("stop"))]
        self.paused, self.rounds = {}, {}
        return answers

    def _resume(self, ranks: list[int]) -> Answers:
        for rank in ranks:
            del self.paused[rank]
        return [(ranks, Answer("go", True))]

    def _settle_pauses(self, now: float) -> Answers:
        if not self.paused or len(self.paused) + len(self.left) < len(self.ranks):
            return []
        if self._first_pause is None:
            self._first_pause = now
        if now - self._first_pause < CATCH_UP_SECONDS:
            # A pause's identity is (statement, -safety), so the greatest is the furthest and safest.
            ahead = max(offer.identity for offer in self.paused.values())
            behind = [rank for rank, offer in self.paused.items() if self._finished or offer.identity < ahead]
            if behind:
                return self._resume(behind)
        ranks, self.paused = list(self.paused), {}
        self.interrupting = False  # what the user's handlers launch from here on is agreed as usual
        return [(ranks, Answer("stop"))]
