"""Ctrl-C stops all hosts at one place, and loses no weights."""

import os

import pytest

from tests.support import interrupt_trials
from tests.support.interrupt_trials import SHAPES, trial
from tests.support.processes import ctrl_c

SETUP = interrupt_trials.SETUP


@pytest.fixture
def interrupt(tpu, tmp_path):
    """Runs a cell, presses Ctrl-C once every host has called `ready()`, and returns the message."""

    def run(code, *delays, **options):
        tpu.run(f"def ready(): os.makedirs(f'{tmp_path}/{{host}}', exist_ok=True)")
        with (
            pytest.raises(KeyboardInterrupt) as caught,
            ctrl_c(lambda: len(os.listdir(tmp_path)) == 4, *delays),
        ):
            tpu.run(code, **options)
        return str(caught.value)

    yield run
    assert tpu.eval("float(x.sum())") == [2016.0] * 4


@pytest.mark.parametrize("shape", SHAPES)
def test_no_weights_are_lost(tpu, shape):
    trial(tpu, shape, seed=len(shape))


def test_hosts_of_uneven_speed_stop_after_the_same_iteration(tpu, interrupt):
    interrupt(
        "begun = ended = 0\nwhile True:\n    begun += 1; ready(); time.sleep(0.02 * host)\n    x.sum()\n    ended += 1",
        0.2,
    )
    assert len({count for pair in tpu.eval("begun, ended") for count in pair}) == 1


def test_a_loop_under_the_time_magic(tpu, interrupt):
    interrupt(
        "%%time\nreset()\nfor i in range(10**9):\n    new, l = step(state, target(i)); ready()\n    state = new",
        0.1,
    )
    assert tpu.eval("int(state['n']) == i + 1") == [True] * 4


@pytest.mark.parametrize(
    "wait",
    [
        "time.sleep(600)",
        "threading.Event().wait()",
        "import asyncio; await asyncio.sleep(600)",
        "while True: pass",
        "!sleep 600",
        "import itertools, statistics; statistics.mean(itertools.repeat(1.0).__next__() for _ in iter(int, 1))",
    ],
)
def test_a_host_that_launches_nothing_is_stopped(tpu, interrupt, wait):
    interrupt(f"after = False\nready()\n{wait}\nafter = True", 0.2)
    assert tpu.eval("after") == [False] * 4


def test_a_handler_can_still_launch(tpu, interrupt):
    interrupt("try:\n    while True:\n        x.sum(); ready()\nexcept KeyboardInterrupt:\n    saved = float(y.sum())")
    assert tpu.eval("saved") == [201600.0] * 4


def test_a_slip_while_rescuing_does_not_lose_the_kept_value(tpu, interrupt):
    message = interrupt("reset(); ready()\nstate = train(state, 0, 10**9)", 0.3)
    assert "`state` holds a buffer that was donated" in message
    with pytest.raises(Exception, match="deleted"):
        tpu.run("state = train(state, 0, 1)")
    assert tpu.eval("int(tpunb.kept()['train']['state']['n']) > 0") == [True] * 4


def test_a_second_interrupt_does_not_wait(tpu, interrupt, tmp_path_factory):
    os.mkfifo(fifo := tmp_path_factory.mktemp("fifo") / "fifo")
    code = f"import ctypes\nready(), host == 1 and ctypes.PyDLL(None).system(b'cat {fifo}')"
    message = interrupt(code, 0.3, 0.5)
    groups = tpu.stacks().groups
    fifo.write_text("")
    assert "host 1: running" in message and "holds the GIL" in message and "%tpu_restart" in message
    ((place, hosts),) = [(place, hosts) for place, hosts in groups.items() if place != "idle"]
    assert hosts == [1] and "line 2" in place and "PyDLL" in place


def test_hosts_that_a_blocked_one_waits_for_are_let_through(tpu, interrupt, tmp_path_factory):
    os.mkfifo(fifo := tmp_path_factory.mktemp("fifo") / "fifo")
    code = f"""
import ctypes
(ready(), time.sleep(0.15 * (host != 0)))
ctypes.CDLL(None).system({{0: b'cat {fifo}', 1: b'echo > {fifo}'}}.get(host, b':'))
after = True
"""
    tpu.run("after = False")
    interrupt(code, 0.02)
    assert tpu.eval("after") == [False] * 4
