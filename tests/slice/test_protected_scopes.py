"""Protection follows the variable that the user meant, and undo gives the value that it names."""

import re

import numpy as np
import pytest

import tpunb
from tests.support.processes import wait_until

SETUP = """
bump = jax.jit(lambda w: w + 1)
fresh = lambda value=0: put(np.full(16, value, np.float32), ("data", "model"))
def train(first, steps=None):
    weights = first
    for n in tpunb.steps(steps):
        weights = bump(weights)
        time.sleep(0.01)
    return weights
def unrelated(size):
    state = fresh(-5)[:size]
    for n in tpunb.steps(None):
        state = bump(state)
        time.sleep(0.01)
"""

SCRIPT = """
import sys, time, jax, jax.numpy as jnp
step = jax.jit(lambda w: w + 1)
def epoch(state):
    for _ in range(5):
        state = step(state)
        time.sleep(0.01)
    return state
def main():
    state = jnp.zeros(4)
    while True:
        state = epoch(state)
params = jnp.ones(3)
if sys.argv[1:]:
    main()
"""


@pytest.fixture(autouse=True)
def unprotected(tpu):
    yield
    tpu.protect(off=True)
    tpu.run("tpunb.forget()")


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "fit.py").write_text(SCRIPT)
    return str(path)


def value(tpu, name="state"):
    (only,) = np.unique(tpu.pull(name))
    return only


def pause_when(tpu, run, condition):
    def is_met():
        run.pause()
        return tpu.pull(condition) or not run.resume()

    wait_until(is_met)
    return run


def test_a_variable_is_copied_from_the_function_that_trains_it_and_undone_exactly_in_a_pause(tpu, capsys):
    tpu.run("state = fresh()")
    tpu.protect("state")
    run = pause_when(tpu, tpu.train("state = train(state)", background=True), "globals().get('n', 0) > 2")
    try:
        at_pause = value(tpu, "weights")
        wait_until(lambda: tpu.protect().copies[0].step == at_pause - 1)
        assert tpu.protect("weights").names == ["state"]
        tpu.run("weights = weights * 0")
        tpu.undo("weights")
        assert value(tpu, "weights") == at_pause > 0
        assert f"from step {at_pause - 1:.0f})" in capsys.readouterr().out
    finally:
        run.stop()
    assert value(tpu) == at_pause


@pytest.mark.parametrize("first", [["state"], []])
def test_a_loop_without_steps_has_its_variable_copied_and_leaves_it_to_an_undo(tpu, first):
    tpu.run("state = fresh()\ndef fit(w):\n    while True:\n        w = bump(w); time.sleep(0.01)\n    return w")
    tpu.protect(*first)
    run = pause_when(tpu, tpu.train("state = fit(state)", background=True), "'w' in globals()")
    try:
        tpu.protect("w")
        run.resume().pause()
        at_pause = value(tpu, "w")
        wait_until(lambda: len(tpu.protect().copies) == 2)
    finally:
        run.stop()
    assert value(tpu) == 0
    tpu.undo("state")
    assert value(tpu) >= at_pause > 0


def test_reading_a_ref_beside_its_run_keeps_the_value_from_before_the_run(tpu):
    tpu.run("state = jax.new_ref(fresh())")
    tpu.protect("state")
    run = tpu.train("for n in tpunb.steps(None): state[...] += 1; time.sleep(0.01)", background=True)
    try:
        wait_until(lambda: value(tpu, "bump(state[...])") > 4)
    finally:
        run.stop()
    tpu.undo("state")
    assert value(tpu) == 0


def test_a_namesake_gets_no_protection_and_the_run_says_so(tpu):
    tpu.run("state = fresh(7)")
    tpu.protect("state")
    run = pause_when(tpu, tpu.train("unrelated(8)", background=True), "True")
    try:
        wait_until(lambda: "The weights in unrelated() have no copies" in repr(run.dashboard()))
        with pytest.raises(tpunb.TpunbError, match="another variable than the cells' `state`"):
            tpu.undo("state")
        at_pause = value(tpu)
        assert [copy.variable.title for copy in tpu.protect("state").copies] == ["`state` of unrelated()", "`state`"]
        wait_until(lambda: "have no copies" not in repr(run.dashboard()))
    finally:
        run.stop()
    assert (value(tpu), value(tpu, "state_in_unrelated")) == (7, at_pause)
    assert tpu.protect().names == ["state", "state_in_unrelated"]


def test_a_namesake_with_the_same_shapes_is_copied_beside_it_while_the_run_goes(tpu):
    tpu.run("state = fresh(7)")
    tpu.protect("state")
    run = pause_when(tpu, tpu.train("unrelated(16)", background=True), "globals().get('n', 0) > 2")
    try:
        at_pause = value(tpu)
        tpu.run("state = fresh(0.5)")  # which no step gives it, wherever the pause falls
        tpu.undo("state")
        assert value(tpu) == at_pause == tpu.pull("n") - 4
    finally:
        run.stop()
    assert value(tpu) == 7 and [copy.variable.title for copy in tpu.protect().copies] == ["`state`"]


def test_a_loop_that_is_broken_off_leaves_its_weights_as_the_previous_value(tpu, capsys):
    tpu.run("state = fresh()\ndef failing(w):\n    for n in range(9):\n        w = bump(w); 1 / (n - 2)\n    return w")
    tpu.protect("state")
    with pytest.raises(tpunb.RemoteError, match="ZeroDivisionError"):
        tpu.run("state = failing(state)")
    assert value(tpu) == 0 and "%tpu_undo state gives it the newest value" in capsys.readouterr().out
    tpu.undo("state")
    assert value(tpu) == 3


def test_a_broken_off_loop_over_epochs_counts_as_one_change(tpu):
    tpu.run("state = fresh()\ndef epoch(w, e):\n    for n in range(4):\n        w = bump(w); 1 / (e - 2)\n    return w")
    tpu.protect("state")
    with pytest.raises(tpunb.RemoteError, match="ZeroDivisionError"):
        tpu.run("for e in range(9): state = epoch(state, e)")
    assert value(tpu) == 8
    tpu.undo("state")
    assert value(tpu) == 0


def test_a_local_is_protected_in_each_call_from_its_line_and_spares_the_cells_namesake(tpu):
    tpu.run("weights, box = fresh(-7), {'w': fresh()}")
    run = tpu.train("for e in range(10**6): box['w'] = train(box['w'], 3)\ndone = True", background=True)
    try:
        pause_when(tpu, run, "'n' in globals() and 'first' in globals()")
        tpu.protect("weights")
        pause_when(tpu, run, f"'first' in globals() and e > {tpu.pull('e') + 1}")
        at_pause = value(tpu, "weights")
        tpu.run("weights = fresh()")
        tpu.undo("weights")
        assert value(tpu, "weights") == at_pause
    finally:
        run.stop()
    assert (value(tpu, "weights"), value(tpu, "weights_in_train")) == (-7, at_pause)


def test_a_stand_in_that_stands_still_is_warned_of(tpu):
    loop = "def wrapping(state):\n    w = state\n    for n in tpunb.steps(None): w = bump(w)\n    state = w\n    return state"
    tpu.run(f"state = fresh()\n{loop}")
    tpu.protect("state")
    tpu.protect("state")
    run = tpu.train("state = wrapping(state)", background=True)
    try:
        pause_when(tpu, run, "'w' in globals() and globals().get('n', 0) > 3")
        wait_until(lambda: "The weights in wrapping() have no copies" in repr(run.dashboard()))
    finally:
        run.stop()


def test_a_deleted_variable_is_not_taken_from_another_script(tpu, script):
    tpu.run("params = fresh(8)")
    tpu.protect("params")
    tpu.run("del params")
    run = pause_when(tpu, tpu.run_script(script, ["--go"], background=True), "'state' in globals()")
    try:
        assert value(tpu, "params") == 1 and [copy.source for copy in tpu.protect().copies] == [
            "the start of protection"
        ]
    finally:
        run.stop()


def test_a_scripts_local_stays_protected_across_epochs_and_outlives_the_script(tpu, script):
    tpu.run("state = fresh(-1)")
    run = pause_when(tpu, tpu.run_script(script, ["--go"], background=True), "state.shape == (4,)")
    try:
        assert "state of main()" in repr(tpu.protect("state"))
        first = value(tpu)
        run.resume()
        pause_when(tpu, run, f"bool(state[0] > {first + 10})")
        tpu.run("state = state + 100")
    finally:
        run.stop()
    trained = value(tpu)
    assert trained > first + 110 and tpu.protect().names == ["state"]
    tpu.run("tpunb.forget(); state = None")
    tpu.undo("state")
    assert value(tpu) == trained


def test_a_variable_that_a_script_replaces_is_named_and_comes_back(tpu, script, capsys):
    tpu.run("params = mine = threading.Lock()")
    run = tpu.run_script(script)
    assert "replaced the cells' `params`. %tpu_undo params" in repr(run.dashboard()) and value(tpu, "params") == 1
    tpu.run_script(script)
    tpu.undo("params")
    assert tpu.pull("params is mine") and "from before fit.py" in capsys.readouterr().out
    tpu.undo("params")
    assert value(tpu, "params") == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda tpu: tpu.per_shard("state = state + 1", inputs=["state"], outputs=["state"]),
        lambda tpu: tpu.collective("psum", "fresh(0.25)", axis=("data",), out="state"),
        lambda tpu: tpu.inspect("(state := bump(state))"),
        lambda tpu: tpu.eval("globals().update(state=bump(state))"),
    ],
)
def test_every_kind_of_change_is_copied(tpu, change):
    tpu.run("state = fresh()")
    tpu.protect("state")
    change(tpu)
    assert value(tpu) == 1 and len(tpu.protect().copies) == 2


def test_messages_name_the_cell_and_what_to_type(tpu, capsys):
    tpu.run("weights = fresh()")
    assert "weights is protected. After a change, %tpu_undo weights" in repr(tpu.protect("weights"))
    tpu.run("weights = bump(weights); print(sys._getframe().f_code.co_filename)")
    good = int(re.fullmatch(r".*<cell (\d+)>\n", capsys.readouterr().out)[1])
    tpu.run("weights = fresh(5)")
    assert "%tpu_undo weights brings it back" in capsys.readouterr().out
    tpu.undo("weights")
    text = capsys.readouterr().out
    assert f"is from cell {good}.\nAnother %tpu_undo weights goes to the value from cell {good + 1}." in text
