"""Gathers the ranks of a request at places where they can stay, and keeps them there while other requests run."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from tpunb.guard.votes import Answer, Answers, Boundary, Offer, Verdict

# A rank that is ahead may be in a native call that needs those that wait. So they wait only this long at first.
FIRST_PATIENCE_SECONDS = 1.0
# Ranks that only keep pace give that up after this long, as the others may not be in the loop at all.
PACE_SECONDS = 5.0


class Holding:
    """A part of the decider. Like that, it is pure logic."""

    def __init__(self) -> None:
        self.offers: dict[int, Offer] = {}
        self.held: set[int] = set()
        self.serial = 0  # counts the times that ranks were held
        self.has_breakpoint = False  # one is among the offers
        self._staying: set[int] = set()  # the held ranks that wait for an answer
        self._offered_at = 0.0  # when the first of the offers came
        self._patience, self._least_lag = FIRST_PATIENCE_SECONDS, math.inf
        self._sent_on: dict[int, tuple[int, int, bool]] = {}  # from where each was last sent towards a breakpoint

    def offer(self, rank: int, offer: Offer, now: float) -> None:
        if not self.offers:
            self._offered_at = now
        self.offers[rank] = offer
        self.has_breakpoint |= offer.is_breakpoint

    def stay(self, rank: int) -> None:
        self._staying.add(rank)

    def forget(self, rank: int) -> None:
        """Notes that the rank has gone on by itself, as after an error in a signal handler."""
        if self.offers.pop(rank, None) and self.has_breakpoint:
            self.has_breakpoint = any(offer.is_breakpoint for offer in self.offers.values())
        self.held.discard(rank)
        self._staying.discard(rank)

    def decline(self, verdict: Verdict) -> Answers:
        """Answers all offers, without holding anyone."""
        ranks, self.offers, self.has_breakpoint = list(self.offers), {}, False
        return [(ranks, Answer(verdict))] if ranks else []

    def let_go_on(self, ranks: Collection[int]) -> Answers:
        """Has those of these ranks that have made an offer repeat it later. After a breakpoint, nobody goes on."""
        return [] if self.has_breakpoint else self._answer([one for one in self.offers if one in ranks], Verdict.LATER)

    def _answer(self, ranks: list[int], verdict: Verdict) -> Answers:
        for rank in ranks:
            del self.offers[rank]
        return [(ranks, Answer(verdict))] if ranks else []

    @property
    def keeps_pace(self) -> bool:
        return next(iter(self.offers.values())).keeps_pace

    def keep_pace(self, has_all: bool, now: float) -> Answers:
        """No rank gets ahead, so none is past a breakpoint that only another comes to."""
        if not has_all:
            return self.decline(Verdict.ALONE) if now - self._offered_at > PACE_SECONDS else []
        least, self._offered_at = min(offer.progress for offer in self.offers.values()), now
        return self._answer([rank for rank, offer in self.offers.items() if offer.progress == least], Verdict.GO)

    def let_go_on_if_overdue(self, now: float) -> Answers:
        if self.has_breakpoint or now - self._offered_at < self._patience:
            return []
        self._patience, self._least_lag = 2 * self._patience, math.inf
        return self.decline(Verdict.LATER)

    def let_catch_up(self, now: float) -> Answers:
        """Has the ranks that are behind go on, for as long as that brings them closer."""
        if self.has_breakpoint:
            return self._let_come_to_breakpoint()
        if early := [rank for rank, offer in self.offers.items() if offer.is_before_step]:
            self._offered_at = now
            return self._answer(early, Verdict.LATER)
        behind = lags_of({rank: offer.steps for rank, offer in self.offers.items()})
        if not 0 < sum(behind.values()) < self._least_lag:
            return []
        self._least_lag, self._offered_at = sum(behind.values()), now
        return self.let_go_on(behind)

    def _let_come_to_breakpoint(self) -> Answers:
        goal = max((offer for offer in self.offers.values() if offer.is_breakpoint), key=lambda offer: offer.progress)
        others = {rank: offer for rank, offer in self.offers.items() if not offer.is_breakpoint}
        moving = {rank: offer for rank, offer in others.items() if self._sent_on.get(rank) != offer.progress}
        behind = {rank: offer.progress for rank, offer in moving.items() if offer.is_behind(goal)}
        self._sent_on |= behind
        return self._answer(list(behind), Verdict.LATER)

    def begin(self, others: Collection[int]) -> Answers:
        """Holds the ranks that have made an offer, and these others."""
        self.held, self.offers, self.has_breakpoint = {*self.offers, *others}, {}, False
        self._patience, self._least_lag = FIRST_PATIENCE_SECONDS, math.inf
        self.serial, self._sent_on = self.serial + 1, {}
        return [(sorted(self.held), Answer(Verdict.HOLD, serial=self.serial))]

    def direct(self, boundary: Boundary) -> Answers:
        """Once all held ranks have asked, has them run another request or go on. With `hold` they keep waiting."""
        if len(self._staying) < len(self.held) or boundary.hold:
            return []
        ranks, self._staying = sorted(self._staying), set()
        if boundary.serving is None:
            self.held = set()
        return [(ranks, Answer(Verdict.GO, boundary=boundary))]

    def stop(self) -> Answers:
        """Stops the held ranks that wait for an answer. The others are in another request, and will ask later."""
        ranks, self._staying = sorted(self._staying), set()
        self.held.difference_update(ranks)
        return [(ranks, Answer(Verdict.STOP))] if ranks else []


def lags_of(steps: Mapping[int, int]) -> dict[int, int]:
    """By how many steps ranks are behind the furthest."""
    most = max(steps.values())
    return {rank: most - count for rank, count in steps.items() if count < most}
