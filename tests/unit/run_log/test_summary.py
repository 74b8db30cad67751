"""Skimming a log gives what reading it gives."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.run_logs import END, encode, header, loop, metrics, timings
from tpunb.run_log.history import History
from tpunb.run_log.snapshot import Snapshot
from tpunb.run_log.summary import skim

NAMES = st.lists(
    st.sampled_from(["top1", "top5", "loss", "loss2", 'a":[b', "x]", "layer/1/grad_norm", "layer/2/grad_norm", "é,"]),
    min_size=1,
    max_size=3,
    unique=True,
)
OTHERS = [
    {"type": "output", "rank": 0, "lines": ['{"type":"dead thread"} a:[b', "]"]},
    {"type": "note", "text": "open:["},
    {"type": "dead thread", "rank": 1, "name": "loader", "error": "KeyError"},
    metrics([0], sample=['{"loss":[1]}']),
    loop(0, 50),
    loop(7, 9, round=2),
]


@given(st.data())
def test_skimming_agrees_with_reading(data):
    log = []
    for step in range(data.draw(st.integers(0, 8))):
        values = {name: data.draw(st.sampled_from([1e-7, 2.5, -3, math.inf, None])) for name in data.draw(NAMES)}
        for rank in range(2):
            columns = {name: [value and value + rank * (name == "top1")] for name, value in values.items()}
            log += [metrics([step], rank, **columns), timings([step], step + 1, rank)]
        log += data.draw(st.lists(st.sampled_from(OTHERS), max_size=1))
    history = History(header(ranks=2))
    for entry in log:
        history.add(entry)
    assert skim(encode([history.header, *log, END]), 2) == Snapshot.of(history, "finished").summary()


def test_a_damaged_or_unfinished_line_costs_only_itself():
    whole, last = encode([metrics([0], loss=[3.0])]), encode([metrics([1], loss=[2.0]), END])
    found = skim(encode([header()]) + whole + last[:-2].replace(b"\n", b"\n" + whole[:40] + b"\n"), 1)
    assert (found.state, found.latest) == ("unfinished", {"loss": (2, 2)})


def test_a_host_that_lags_makes_no_range():
    log = [metrics([0, 1], 0, loss=[3.0, 2.0]), metrics([0], 1, loss=[3.0])]
    assert skim(encode([header(), *log]), 2).latest == {"loss": (2, 2)}


def test_timings_before_another_step_program_are_void():
    log = [header(), timings([0, 1], 9), {"type": "step program", "rank": 0}, timings([0], 2), timings([5], rank=10)]
    found = skim(encode(log), 11)
    assert (found.done, found.step_seconds) == (1, 2)


def test_the_step_time_of_a_long_run_that_has_ended_is_sampled_from_all_of_it():
    log = [header(), *(timings([step], 1.0 if step < 500 else 1.5, fenced=True) for step in range(1000))]
    assert (skim(encode(log), 1).step_seconds, skim(encode([*log, END]), 1).step_seconds) == (1.5, 1.25)


@pytest.mark.parametrize(("mark", "usual"), [({}, 0.1), ({"fenced": False}, 0.1), ({"fenced": True}, 0.001)])
def test_steps_that_hold_the_wait_for_others_are_not_left_out_as_long(mark, usual):
    """A loop with steps of 100 ms reads its loss at every tenth. A sample of every second line would miss the waits."""
    log = [timings([0], 0.991, **mark)]
    for first in range(1, 631, 10):
        log += [timings(range(first, first + 9), 0.001, **mark), timings([first + 9], 0.991, **mark)]
    history = History(header())
    for entry in (*log, END):
        history.add(entry)
    assert Snapshot.of(history, "finished").figures.step_seconds == pytest.approx(usual, rel=0.02)
    lines = log[-64:] if mark.get("fenced") else log
    assert skim(encode([header(), *lines, END]), 1).step_seconds == pytest.approx(usual)


def test_a_file_that_another_program_has_spelled_gives_the_same():
    log = [header(), loop(0, 4), metrics([0], loss=[3.0]), timings([0]), END]
    assert skim("".join(json.dumps(entry, sort_keys=True) + "\n" for entry in log).encode(), 1) == skim(encode(log), 1)
