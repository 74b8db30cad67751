"""Which launches run on their ranks' own devices, under every order of arrival."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpunb.guard.deciding.decider import ALONE_SECONDS, Decider
from tpunb.guard.deciding.matcher import Matcher, ThreadVote
from tpunb.guard.positions import Position
from tpunb.guard.request_state import RequestState
from tpunb.guard.votes import Alone, Answer, Launch, Pause, Safety, Verdict

RANKS = range(3)
EVERYONE = frozenset(RANKS)
# A line of a loop's body: the ranks that run it, and whether they could do so alone.
common = st.tuples(st.just(EVERYONE), st.booleans())
lone = st.tuples(st.frozensets(st.sampled_from(RANKS), min_size=1, max_size=2), st.just(True))
bodies = st.tuples(st.lists(lone | common, max_size=4), common, st.lists(lone | common, max_size=4)).map(
    lambda parts: [*parts[0], parts[1], *parts[2]]
)


def play(body, rounds, rng, interrupted=False):
    """Runs a loop on all ranks. Returns each one's lines, with what it was told there."""
    decider, states = Decider(RANKS, len(RANKS)), [RequestState("cell") for _ in RANKS]
    lines = [[n for n, (ranks, _) in enumerate(body, 2) if rank in ranks] for rank in RANKS]
    todo = {rank: lines[rank] + ([1] * interrupted + lines[rank]) * (rounds - 1) for rank in RANKS}
    told, waiting = [[] for _ in RANKS], {}
    while todo:
        rank = rng.choice([rank for rank in todo if rank not in waiting])
        if not todo[rank]:
            del todo[rank]
            answers = decider.leave(rank, True, 0)
        else:
            line = waiting[rank] = todo[rank].pop(0)
            position = states[rank].position_at((line,))
            alone = Alone(position) if line > 1 and body[line - 2][1] else None
            launch = Launch(None, (("cell", line),), "", line, alone=alone)
            answers = decider.vote(rank, launch if line > 1 else Pause(position, Safety.TOP_LEVEL), 0)
        for ranks, answer in answers:
            for rank in ranks:
                told[rank].append((line := waiting.pop(rank), answer.verdict))
                if answer.verdict is Verdict.GO and line > 1:
                    states[rank].voted_at, states[rank].common_votes = (line,), states[rank].common_votes + 1
                elif answer.verdict is Verdict.STOP:
                    todo[rank] = []
    return told


def expected(body, rank):
    return [(n, Verdict.GO if on == EVERYONE else Verdict.ALONE) for n, (on, _) in enumerate(body, 2) if rank in on]


@given(bodies, st.randoms())
def test_exactly_the_lone_launches_of_a_loop_run_alone(body, rng):
    assert play(body, 3, rng) == [expected(body, rank) * 3 for rank in RANKS]


@given(bodies, st.randoms())
def test_an_interrupt_stops_all_at_the_first_head_of_the_loop(body, rng):
    told = play(body, 3, rng, interrupted=True)
    assert told == [[*expected(body, rank), (1, Verdict.STOP)] for rank in RANKS]


def test_a_rank_waits_only_so_long_for_others_that_may_be_waiting_for_it():
    decider = Decider(RANKS, len(RANKS))
    assert decider.vote(0, Launch(None, (), "", 1, alone=Alone(Position())), 100) == []
    assert decider.end_hopeless_rounds(100 + 0.9 * ALONE_SECONDS) == []
    assert decider.end_hopeless_rounds(100 + 1.1 * ALONE_SECONDS) == [([0], Answer(Verdict.ALONE))]
    assert decider.vote(0, Launch(None, (), "", 1, alone=Alone(Position())), 199) == [([0], Answer(Verdict.ALONE))]
    assert decider.vote(0, Launch(None, (), "", 2), 200) == decider.end_hopeless_rounds(900) == []


@pytest.mark.parametrize(("failed_at", "verdict"), [((2,), "REFUSE"), ((3, 9), "REFUSE"), ((4,), "ALONE")])
def test_a_launch_goes_ahead_only_if_a_rank_that_has_failed_had_passed_it(failed_at, verdict):
    decider = Decider(RANKS, len(RANKS))
    decider.leave(1, False, 0, Position(lines=failed_at))
    answers = decider.vote(0, Launch(None, (), "", 1, alone=Alone(Position(lines=(3,)))), 0)
    assert answers[0] == ([0], Answer(Verdict[verdict]))


def test_a_thread_waits_only_once_at_a_line():
    matcher, told = Matcher(2), []
    launch = Launch(None, (), "", 1, alone=Alone(Position()))
    matcher.vote(ThreadVote(0, launch, 10, lambda answer: told.append(answer.verdict)))
    matcher.let_run_alone(10.1)
    assert told == []
    matcher.let_run_alone(20)
    matcher.vote(ThreadVote(0, launch, 20, lambda answer: told.append(answer.verdict)))
    assert told == [Verdict.ALONE] * 2 and not matcher.waiting
