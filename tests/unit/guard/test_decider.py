"""The decider, under every order of arrival."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpunb.guard.decider import CATCH_UP_SECONDS, Decider
from tpunb.guard.votes import Answer, Boundary, Offer

RANKS = range(4)
launches = st.tuples(st.sets(st.sampled_from(RANKS), min_size=2).map(lambda s: tuple(sorted(s))), st.sampled_from("ab"))


def play(programs, rng, interrupt_after=None):
    """Runs each rank's launches and pauses. Returns what each launched, and the divergence."""
    agreement = Decider(RANKS, len(RANKS))
    todo = {rank: list(program) for rank, program in enumerate(programs)}
    launched, waiting, knows = {rank: [] for rank in RANKS}, {}, set()
    moves = 0
    while todo:
        moves += 1
        if moves == interrupt_after:
            agreement.interrupting = True
        if agreement.interrupting and rng.random() < 0.3:
            knows.add(rng.choice(RANKS))
        if ready := [rank for rank in todo if rank not in waiting]:
            rank = rng.choice(ready)
            if not todo[rank]:
                del todo[rank]
                answers = agreement.leave(rank, True, 0)
            elif (step := todo[rank].pop(0)) == "pause" and rank not in knows:
                continue
            else:
                waiting[rank] = step
                offer = Offer("pause", None, (1, 0), (), "") if step == "pause" else Offer("launch", *step, (), "")
                answers = agreement.offer(rank, offer, 0)
        else:
            answers = agreement.break_cycles()
            assert answers, "every rank waits, and nothing is decided"
        for ranks, answer in answers:
            for rank in ranks:
                step = waiting.pop(rank)
                knows |= {rank} if answer.interrupting else set()
                if answer.verdict != "go":
                    todo[rank] = []
                elif step != "pause":
                    launched[rank].append(step)
    return launched, agreement.divergence


@given(st.lists(launches, max_size=12), st.randoms())
def test_a_correct_program_is_never_refused(program, rng):
    programs = [[launch for launch in program if rank in launch[0]] for rank in RANKS]
    assert play(programs, rng) == (dict(enumerate(programs)), None)


@given(st.lists(st.lists(launches, max_size=5), min_size=4, max_size=4), st.randoms())
def test_any_programs_end_and_each_launch_is_all_or_none(programs, rng):
    programs = [[launch for launch in program if rank in launch[0]] for rank, program in enumerate(programs)]
    launched, divergence = play(programs, rng)
    for group in {group for done in launched.values() for group, _ in done}:
        assert len({tuple(step for step in launched[rank] if step[0] == group) for rank in group}) == 1
    assert (divergence is None) == (launched == dict(enumerate(programs)))


@given(st.integers(1, 100), st.randoms(use_true_random=True))
def test_an_interrupted_loop_stops_after_a_whole_iteration(moment, rng):
    iteration = ["pause", (tuple(RANKS), "a"), (tuple(RANKS), "b")]
    launched, divergence = play([iteration * 30] * 4, rng, interrupt_after=moment)
    (count,) = {len(done) for done in launched.values()}
    assert divergence is None and count % 2 == 0 and count < 60


def offer_all(agreement, kind, payloads):
    """Each rank's answer, which none gets before the last has offered."""
    *early, last = (
        agreement.offer(rank, Offer(kind, None, "same", (), "", payload), 0) for rank, payload in enumerate(payloads)
    )
    assert not any(early)
    return {rank: answer for ranks, answer in last for rank in ranks}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("gather", [["a", "b", "a"]] * 4),
        ("collect", [["a", "b", "a"], [], [], []]),
        ("tally", [{"a": 0, "b": 1, None: 2}] * 4),
    ],
)
def test_rounds_that_carry_values(kind, expected):
    answers = offer_all(Decider(RANKS, 4), kind, ["a", "b", None, "a"])
    assert answers == {rank: Answer("go", False, payload) for rank, payload in enumerate(expected)}


def test_a_step_tells_all_ranks_of_one_ranks_preemption_and_carries_out_an_interrupt_once():
    agreement = Decider(RANKS, 4)

    def step(*preempted):
        (answer,) = set(offer_all(agreement, "step", preempted).values())
        return answer

    assert step(False, False, True, False) == Answer("go", False, Boundary(preempted=True))
    agreement.interrupting = True
    assert step(*[False] * 4) == Answer("stop")
    assert step(*[False] * 4) == Answer("go", False, Boundary(preempted=False))


def test_a_rank_that_is_behind_may_catch_up_only_for_so_long():
    agreement = Decider(range(2), 2)

    def pause(rank, statement, now):
        return agreement.offer(rank, Offer("pause", None, (statement, 0), (), ""), now)

    assert pause(0, statement=5, now=100) == []
    assert pause(1, statement=1, now=100) == [([1], Answer("go", True))]
    assert pause(1, statement=2, now=100 + 0.9 * CATCH_UP_SECONDS) == [([1], Answer("go", True))]
    assert pause(1, statement=3, now=100 + 1.1 * CATCH_UP_SECONDS) == [([0, 1], Answer("stop"))]
