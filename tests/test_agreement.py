"""The decider, under every order of arrival."""

from hypothesis import given
from hypothesis import strategies as st

from tpunb.analysis.agreement import Agreement
from tpunb.records.requests import Offer

RANKS = range(4)
launches = st.tuples(st.sets(st.sampled_from(RANKS), min_size=2).map(lambda s: tuple(sorted(s))), st.sampled_from("ab"))


def play(programs, rng, interrupt_after=None):
    """Runs each rank's launches and pauses. Returns what each launched, and the divergence."""
    agreement = Agreement(RANKS, len(RANKS))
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
