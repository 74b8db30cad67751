"""Which launches run on their ranks' own devices, under every order of arrival."""

from hypothesis import given
from hypothesis import strategies as st

from tpunb.guard.deciding.decider import Decider
from tpunb.guard.deciding.matcher import Matcher, ThreadVote
from tpunb.guard.origins import Inputs
from tpunb.guard.request_state import RequestState
from tpunb.guard.votes import Alone, Launch, Pause, Safety, Verdict
from tpunb.model.stacks import Position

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


def test_own_values_may_differ_and_arrays_that_span_hosts_may_not():
    def verdicts(spanning):
        decider = Decider(RANKS, len(RANKS))
        for rank in RANKS:
            alone = Alone(Position(), Inputs(1, spanning(rank)))
            answers = decider.vote(rank, Launch(None, (), "", 1, Inputs(1, rank), alone=alone), 0)
        return {rank: answer.verdict for ranks, answer in answers for rank in ranks}

    assert verdicts(lambda rank: 0) == dict.fromkeys(RANKS, Verdict.ALONE)
    assert verdicts(lambda rank: rank) == dict.fromkeys(RANKS, Verdict.REFUSE)


def test_a_thread_that_is_late_gets_the_same_kind_of_result():
    matcher, told = Matcher(2), []
    launch = Launch(None, (), "", 1, alone=Alone(Position()))
    matcher.vote(ThreadVote(0, launch, 10, lambda answer: told.append(answer.verdict)))
    matcher.let_run_alone(cast_before=9)
    assert told == []
    matcher.let_run_alone(cast_before=11)
    matcher.vote(ThreadVote(1, launch, 12, lambda answer: told.append(answer.verdict)))
    assert told == [Verdict.ALONE] * 2 and not matcher.waiting
