"""The controller's passing on of printed elements."""

import pytest

from tpunb.controller import printing
from tpunb.controller.topics import TopicHub
from tpunb.protocol.printing import PART_GIVEN, PRINTING, Part, Parts, Printing, Wanted


class Hosts:
    def __init__(self, count):
        self.count, self.topics, self.asked, self.got = count, TopicHub(), [], {}
        self.arrays = printing.PrintedArrays(self.topics, self.tell)

    def tell(self, message, ranks):
        for rank in ranks:
            if isinstance(record := message.publication.record, Parts):
                self.got[rank] = sorted(record.pieces)
            else:
                self.asked.append(rank)

    def print(self, rank, name=(1,)):
        others = frozenset(range(self.count)) - {rank}
        self.topics.publish(PRINTING, Printing(0, Wanted(name, [], "", 0), Part(name, rank, bytes([rank])), others))

    def answer(self, rank, has_it=True, name=(1,)):
        self.topics.publish(PART_GIVEN, Part(name, rank, bytes([rank]) if has_it else None))


def test_each_holder_is_asked_once_however_many_print():
    hosts = Hosts(50)
    for rank in range(50):
        hosts.print(rank)
    assert sorted(hosts.asked) == list(range(1, 50))
    assert hosts.got == {rank: [bytes([other]) for other in range(50) if other != rank] for rank in range(50)}


def test_a_holder_that_lacked_the_array_ends_the_wait_and_is_asked_again():
    hosts = Hosts(3)
    hosts.print(0)
    hosts.answer(1)
    assert not hosts.got
    hosts.answer(2, has_it=False)
    assert hosts.got == {0: [b"\1"]}
    hosts.print(1)
    assert hosts.asked == [1, 2, 2]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_old_elements_are_dropped(monkeypatch, is_restarted):
    monkeypatch.setattr(printing, "_BYTES_KEPT", 10**9 if is_restarted else 10_000)
    hosts = Hosts(2)
    for number in range(100):
        hosts.print(0, (number,))
    if is_restarted:
        hosts.arrays.note_restart()
    hosts.print(1, (0,))
    assert hosts.asked[-1] == 0 and not hosts.got
