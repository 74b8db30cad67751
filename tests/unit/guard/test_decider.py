"""The decider, under every order of arrival."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpunb.guard.deciding.decider import CATCH_UP_SECONDS, Decider
from tpunb.guard.positions import Position
from tpunb.guard.votes import Answer, Boundary, Exchange, ExchangeKind, Launch, Pause, Reason, Safety, Step, Verdict

RANKS = range(4)
launches = st.tuples(st.sets(st.sampled_from(RANKS), min_size=2).map(lambda s: tuple(sorted(s))), st.sampled_from("ab"))


def play(programs, rng, interrupt_after=None):
    """Runs each rank's launches and pauses. Returns what each launched, and the divergence."""
    decider = Decider(RANKS, len(RANKS))
    todo = {rank: list(program) for rank, program in enumerate(programs)}
    launched, waiting, knows = {rank: [] for rank in RANKS}, {}, set()
    moves = 0
    while todo:
        moves += 1
        if moves == interrupt_after:
            decider.interrupt()
        if moves >= (interrupt_after or math.inf) and rng.random() < 0.3:
            knows.add(rng.choice(RANKS))
        if ready := [rank for rank in todo if rank not in waiting]:
            rank = rng.choice(ready)
            if not todo[rank]:
                del todo[rank]
                answers = decider.leave(rank, True, 0)
            elif (step := todo[rank].pop(0)) == "pause" and rank not in knows:
                continue
            else:
                waiting[rank] = step
                vote = Pause(Position(1), Safety.LOOP) if step == "pause" else Launch(step[0], (), "", step[1])
                answers = decider.vote(rank, vote, 0)
        else:
            answers = decider.end_hopeless_rounds(0)
            assert answers, "every rank waits, and nothing is decided"
        for ranks, answer in answers:
            for rank in ranks:
                step = waiting.pop(rank)
                knows |= {rank} if answer.interrupting else set()
                if answer.verdict is not Verdict.GO:
                    todo[rank] = []
                elif step != "pause":
                    launched[rank].append(step)
    return launched, decider.divergence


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


def cast_all(decider, votes):
    """Each rank's answer, which none gets before the last has voted."""
    *early, last = (decider.vote(rank, vote, 0) for rank, vote in enumerate(votes))
    assert not any(early)
    return {rank: answer for ranks, answer in last for rank in ranks}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (ExchangeKind.GATHER, [["a", "b", "a"]] * 4),
        (ExchangeKind.COLLECT, [["a", "b", "a"], [], [], []]),
        (ExchangeKind.TALLY, [{"a": 0, "b": 1, None: 2}] * 4),
    ],
)
def test_rounds_that_carry_values(kind, expected):
    answers = cast_all(Decider(RANKS, 4), [Exchange(None, (), "", kind, value) for value in ("a", "b", None, "a")])
    assert answers == {rank: Answer(Verdict.GO, values=payload) for rank, payload in enumerate(expected)}


def test_a_step_tells_all_ranks_of_one_ranks_preemption_and_carries_out_an_interrupt_once():
    decider = Decider(RANKS, 4)

    def step(*preempted):
        (answer,) = set(cast_all(decider, [Step(None, (), "", 0, 0, preempted=flag) for flag in preempted]).values())
        return answer

    assert step(False, False, True, False) == Answer(Verdict.GO, boundary=Boundary(preempted=True), preempted=True)
    decider.interrupt()
    assert step(*[False] * 4) == Answer(Verdict.STOP)
    assert step(*[False] * 4) == Answer(Verdict.GO, boundary=Boundary(preempted=False))


def test_a_rank_that_is_behind_may_catch_up_only_for_so_long():
    decider = Decider(range(2), 2)

    def pause(rank, statement, now):
        return decider.vote(rank, Pause(Position(statement), Safety.LOOP), now)

    assert pause(0, statement=5, now=100) == []
    assert pause(1, statement=1, now=100) == [([1], Answer(Verdict.GO, True))]
    assert pause(1, statement=2, now=100 + 0.9 * CATCH_UP_SECONDS) == [([1], Answer(Verdict.GO, True))]
    assert pause(1, statement=3, now=100 + 1.1 * CATCH_UP_SECONDS) == [([0, 1], Answer(Verdict.STOP))]


def test_a_withdrawn_vote_neither_counts_nor_blocks_the_next():
    decider, first, second = Decider(range(2), 2), Launch(None, (), "", b"1"), Launch(None, (), "", b"2")
    assert decider.vote(0, first, 0) == []
    decider.withdraw(0)
    assert decider.vote(1, second, 0) == []
    assert decider.vote(0, second, 0) == [(range(2), Answer(Verdict.GO))]


def test_proposals_of_different_classes_never_match():
    decider = Decider(range(2), 2)
    cast_all(decider, [Launch(None, (), "", b""), Step(None, (), "", 0, 0)])
    assert decider.divergence.reason is Reason.PROGRAM


@pytest.mark.parametrize(
    ("change", "seconds", "may_skip"),
    [
        (lambda decider: None, 0.1, True),
        (lambda decider: None, 2.0, False),
        (Decider.interrupt, 0.1, False),
        (lambda decider: decider.set_next_boundary(Boundary(end=True)), 0.1, False),
    ],
)
def test_a_short_step_needs_one_vote_unless_something_is_to_happen_at_its_end(change, seconds, may_skip):
    decider = Decider([0], 1)
    decider.vote(0, Launch(None, (), "", 1, steps_begun=1), 0)
    change(decider)
    ((_, answer),) = decider.vote(0, Launch(None, (), "", 1, steps_begun=2), seconds)
    assert answer.may_skip_boundary == may_skip


def test_a_rank_that_is_many_steps_behind_gets_the_time_to_catch_up():
    decider, head = Decider(range(2), 2), Position(1)
    decider.vote(0, Pause(head, Safety.TOP_LEVEL, 100), 0)
    for count in range(90, 100):
        ((ranks, answer),) = decider.vote(1, Pause(head, Safety.TOP_LEVEL, count), count * CATCH_UP_SECONDS)
        assert (ranks, answer.verdict) == ([1], Verdict.GO)
    ((ranks, answer),) = decider.vote(1, Pause(head, Safety.TOP_LEVEL, 100), 100 * CATCH_UP_SECONDS)
    assert (sorted(ranks), answer.verdict) == ([0, 1], Verdict.STOP)
