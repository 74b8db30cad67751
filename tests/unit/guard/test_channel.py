"""Votes over real sockets, when a signal handler raises in the middle of one."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.processes import wait_until
from tests.support.sockets import serving
from tpunb.guard.channel import Ballot, VoteChannel
from tpunb.guard.deciding.star import Poll, Voter
from tpunb.guard.guard import Guard
from tpunb.guard.request_state import RequestState
from tpunb.guard.votes import Launch, Verdict
from tpunb.transport.identity import Identity
from tpunb.transport.link import Link
from tpunb.transport.messages import Call, handles

IDENTITY = Identity.create()


@dataclass
class Hello(Call):
    rank: int


class Reception:
    def __init__(self, voters, peer):
        self.voters, self.peer = voters, peer

    @handles(Hello)
    def admit(self, hello):
        self.voters[hello.rank].connect(self.peer)


def launch(name):
    return Launch(None, (), name, name.encode())


@pytest.fixture
def ranks():
    """Rank 0 is a guard on this thread, and rank 1 a bare channel."""
    voters = [Voter(rank, lambda request_id: poll if request_id == "cell" else None, print) for rank in range(2)]
    poll = Poll(range(2), 2, voters.__getitem__)
    with serving(IDENTITY, lambda peer: Reception(voters, peer)) as (address, on_loop), ThreadPoolExecutor() as pool:

        def dial(rank):
            link = Link.dial(address, IDENTITY)
            link.call(Hello(rank))
            return link

        ours, other = VoteChannel(lambda: dial(0)), VoteChannel(lambda: dial(1))
        guard, state = Guard(mock.Mock(), ours, 2), RequestState("cell")
        guard.interrupts.switch(state)
        with contextlib.closing(ours), contextlib.closing(other):
            yield SimpleNamespace(
                agree=lambda name: guard.agree(state, launch(name)),
                other=lambda name, request="cell": pool.submit(other.exchange, other.new_ballot(request, launch(name))),
                waiting=lambda: on_loop(lambda: set(poll.decider.waiting)),
                late_ballot=lambda ballot: on_loop(lambda: voters[0].vote(None, ballot)),
            )
        guard.interrupts.switch(None)


@contextlib.contextmanager
def signal_while_waiting(ranks, handler):
    def send():
        wait_until(lambda: ranks.waiting() == {0})
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous, sender = signal.signal(signal.SIGUSR1, handler), threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


def check_that_votes_still_pair_up(ranks):
    for name in ("second", "third"):
        theirs = ranks.other(name)
        assert ranks.agree(name).verdict is theirs.result(30).verdict is Verdict.GO


def test_a_vote_that_is_still_open_is_withdrawn(ranks):
    def time_out(*_):
        raise TimeoutError("the user's")

    with signal_while_waiting(ranks, time_out), pytest.raises(TimeoutError, match="the user's"):
        ranks.agree("first")
    ranks.late_ballot(Ballot("cell", 1, launch("first")))  # as if its withdrawal had overtaken it
    assert ranks.waiting() == set()
    check_that_votes_still_pair_up(ranks)


def test_once_the_others_have_been_told_to_launch_this_rank_launches_and_then_raises(ranks):
    def time_out_too_late(*_):
        assert ranks.other("first").result(30).verdict is Verdict.GO
        raise TimeoutError("the user's")

    done = []
    with signal_while_waiting(ranks, time_out_too_late), pytest.raises(TimeoutError, match="the user's"):
        done.append(ranks.agree("first").verdict)
        done.append("the next line")
    assert done == [Verdict.GO]
    check_that_votes_still_pair_up(ranks)


def test_a_vote_in_a_request_that_was_abandoned_is_told_to_stop(ranks):
    assert ranks.other("first", request="gone").result(30).verdict is Verdict.STOP


def test_a_vote_that_was_never_sent_does_not_get_the_answer_of_the_one_before(ranks):
    check_that_votes_still_pair_up(ranks)
    with mock.patch.object(VoteChannel, "exchange", side_effect=TimeoutError), pytest.raises(TimeoutError):
        ranks.agree("first")
    check_that_votes_still_pair_up(ranks)
