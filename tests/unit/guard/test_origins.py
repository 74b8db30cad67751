"""Origins and the pairing of threads' votes, without any host."""

from hypothesis import given
from hypothesis import strategies as st

from tpunb.guard.deciding.matcher import Matcher, ThreadVote
from tpunb.guard.origins import Kind, Maker, combine, is_balanced, number_for, share_of_balance
from tpunb.guard.votes import Launch, Verdict

HOLDERS = [[0, 1], [2, 3, 4]]  # of the two shards of each array


def built(array, rank, data):
    (shard,) = [n for n, holders in enumerate(HOLDERS) if rank in holders]
    balance = share_of_balance(number_for((shard, data)), HOLDERS[shard], rank)
    return Maker(Kind.BUILT, "", name=array + 1, balance=balance), 0


@given(st.lists(st.lists(st.integers(0, 1), min_size=5, max_size=5), min_size=1, max_size=4))
def test_balances_add_up_to_zero_exactly_if_all_replicas_are_equal(data_of_arrays):
    balances = []
    for rank in range(5):
        origins = [built(array, rank, data[rank]) for array, data in enumerate(data_of_arrays)]
        balances.append(combine(origins).balance)
    are_equal = all(len({data[rank] for rank in holders}) == 1 for data in data_of_arrays for holders in HOLDERS)
    assert is_balanced(balances) == are_equal


@given(st.lists(st.integers(0, 3), max_size=8), st.randoms())
def test_threads_votes_are_answered_in_one_order_whatever_their_own(programs, rng):
    matcher, answered = Matcher(3), {rank: [] for rank in range(3)}
    votes = [(rank, program) for rank in range(3) for program in programs]
    rng.shuffle(votes)
    for rank, program in votes:

        def note(answer, rank=rank, program=program):
            answered[rank].append((program, answer.verdict, answer.serial))

        assert matcher.vote(ThreadVote(rank, Launch(None, (), "", program), 0, note)) is None
    assert answered[0] == answered[1] == answered[2] and not matcher.waiting
    assert sorted(program for program, verdict, _ in answered[0] if verdict is Verdict.GO) == sorted(programs)
