"""Comparing what simulated hosts have launched."""

from hypothesis import given
from hypothesis import strategies as st

from tpunb.guard.ledger import Entry, Ledger

sequences = st.lists(st.integers(0, 2), max_size=4)


def entries(programs, request_id="cell", group=None):
    return [Entry(group, program, f"f{program}", request_id, True) for program in programs]


@given(st.lists(sequences, min_size=2, max_size=3))
def test_a_difference_is_found_exactly_if_there_is_one_and_only_once(programs):
    ledger = Ledger(len(programs))
    difference = ledger.compare("cell", dict(enumerate(map(entries, programs))))
    assert (difference is None) == all(one == programs[0] for one in programs)
    assert ledger.compare("cell", {rank: entries([7]) for rank in range(len(programs))}) is None


@given(sequences, st.integers(0, 4), st.integers(0, 4))
def test_threads_may_be_anywhere_when_a_cell_ends(programs, first, second):
    ledger, launches = Ledger(2), entries(programs, request_id="")
    assert ledger.compare("cell", {0: launches[:first], 1: launches[:second]}) is None
    assert ledger.compare("next", {0: launches[first:], 1: launches[second:]}) is None


def test_a_cells_difference_does_not_put_the_threads_out_of_step():
    ledger = Ledger(2)
    assert ledger.compare("cell", {0: entries([1]) + entries([2], ""), 1: entries([3])})
    assert ledger.compare("next", {0: entries([4], "next"), 1: entries([2], "") + entries([4], "next")}) is None


def test_threads_that_launch_in_different_orders_are_found():
    difference = Ledger(2).compare("cell", {0: entries([1, 2], ""), 1: entries([2, 1], "")})
    assert "host 0 launched f1\n  host 1 launched f2" in difference.report


def test_a_host_outside_a_programs_mesh_has_no_part_in_it():
    assert Ledger(3).compare("cell", {rank: entries([1], group=(0, 2)) for rank in (0, 2)}) is None
