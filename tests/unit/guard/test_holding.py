"""Gathering the ranks for a pause, under every order of arrival."""

from hypothesis import given
from hypothesis import strategies as st

from tpunb.guard.deciding.decider import Decider
from tpunb.guard.deciding.holding import FIRST_PATIENCE_SECONDS, PACE_SECONDS
from tpunb.guard.positions import Position
from tpunb.guard.votes import Boundary, Launch, Offer, Stay, Verdict

RANKS = range(3)
LAUNCH = Launch(None, (), "", "step")
HERE = Position()


def vote(decider, rank, what, now=0):
    """The verdicts that are due after this vote, by rank."""
    answers = decider.vote(rank, what, now) + decider.settle_holding(now)
    return {rank: answer.verdict for ranks, answer in answers for rank in ranks}


def pausing():
    decider = Decider(RANKS, len(RANKS))
    decider.set_next_boundary(Boundary(hold=True))
    return decider


@given(st.lists(st.integers(1, 30), min_size=3, max_size=3), st.randoms())
def test_ranks_that_have_run_apart_are_held_after_the_same_step(steps, rng):
    decider, ready, furthest = pausing(), set(RANKS), max(steps)
    while ready:
        ready.remove(rank := rng.choice(sorted(ready)))
        for other, verdict in vote(decider, rank, Offer(HERE, steps[rank])).items():
            if verdict is Verdict.LATER:
                steps[other] += 1
                ready.add(other)
    assert decider.holding.held == set(RANKS) and steps == [furthest] * 3


def test_a_rank_is_not_held_while_another_needs_it_for_a_launch():
    decider = pausing()
    assert vote(decider, 0, Offer(HERE)) == {}
    assert vote(decider, 1, LAUNCH) == {0: Verdict.LATER}
    assert vote(decider, 2, Offer(HERE)) == {2: Verdict.LATER}


def test_ranks_wait_ever_longer_for_one_that_may_need_them_unseen():
    decider, second = pausing(), FIRST_PATIENCE_SECONDS
    assert vote(decider, 0, Offer(HERE)) == {}
    assert vote(decider, 1, Offer(HERE), second) == {0: Verdict.LATER, 1: Verdict.LATER}
    assert vote(decider, 0, Offer(HERE), second) == vote(decider, 1, Offer(HERE), 2.5 * second) == {}
    assert vote(decider, 2, Offer(HERE), 2.6 * second) == dict.fromkeys(RANKS, Verdict.HOLD)


@given(st.permutations([(0, Offer(HERE, is_breakpoint=True)), (1, LAUNCH), (2, LAUNCH)]))
def test_a_breakpoint_holds_those_that_wait_for_its_rank(votes):
    decider = Decider(RANKS, len(RANKS))
    assert [vote(decider, *one) for one in votes] == [{}, {}, dict.fromkeys(RANKS, Verdict.HOLD)]


def test_held_ranks_go_on_together_and_only_when_told():
    decider = pausing()
    for what in Offer(HERE), Stay():
        verdicts = [vote(decider, rank, what) for rank in RANKS]
    assert verdicts == [{}, {}, {}]
    decider.set_next_boundary(Boundary())
    ((ranks, answer),) = decider.settle_holding(0)
    assert (ranks, answer.verdict, decider.holding.held) == ([0, 1, 2], Verdict.GO, set())


@given(st.integers(1, 6), st.booleans(), st.randoms())
def test_ranks_that_keep_pace_are_held_at_the_step_of_one_ranks_breakpoint(steps, is_before_step, rng):
    def offers(rank):
        """The loop's head is line 1, and its step is line 3."""
        for made in range(1, 99):
            if (rank, made, is_before_step) == (0, steps, False):
                yield Offer(Position(lines=(4,)), made, is_breakpoint=True)
            yield Offer(Position(lines=(1,)), made, keeps_pace=True, passed=range(4, 5))
            if (rank, made, is_before_step) == (0, steps, True):
                yield Offer(Position(lines=(2,)), made, is_breakpoint=True)
            yield Offer(Position(lines=(3,)), made, keeps_pace=True, is_before_step=True)

    decider, ready, coming, latest = Decider(RANKS, len(RANKS)), set(RANKS), [offers(rank) for rank in RANKS], {}
    while ready:
        ready.remove(rank := rng.choice(sorted(ready)))
        latest[rank] = next(coming[rank])
        ready |= {other for other, verdict in vote(decider, rank, latest[rank]).items() if verdict is not Verdict.HOLD}
    assert decider.holding.held == set(RANKS)
    assert {(latest[rank].steps, latest[rank].is_before_step) for rank in (1, 2)} == {(steps, is_before_step)}


def test_a_rank_gives_up_keeping_pace_with_those_that_never_come():
    decider = Decider(RANKS, len(RANKS))
    assert vote(decider, 0, Offer(HERE, keeps_pace=True)) == {}
    assert [answer.verdict for _, answer in decider.settle_holding(2 * PACE_SECONDS)] == [Verdict.ALONE]
