"""Copies in the hosts' memory: protected variables, checkpoints, and the pause at a NaN."""

import numpy as np
import pytest

import tpunb
from tests.support.processes import ctrl_c, wait_until

SETUP = """
rows = ("data", "model")
bump = jax.jit(lambda tree: jax.tree.map(lambda a: a + 1 + 0 * a.sum(), tree), donate_argnums=0)
fresh = lambda: {"w": put(np.arange(16, dtype=np.float32), rows), "b": put(np.float32(0))}
"""


@pytest.fixture(autouse=True)
def fresh_and_unprotected(tpu):
    tpu.run("state = fresh()")  # an earlier test has donated the arrays
    yield
    tpu.protect(off=True)


def added(tpu, name="state"):
    """How many steps the state has had, which must be as many for each of its parts."""
    value = tpu.pull(name)
    np.testing.assert_array_equal(value["w"], np.arange(16) + value["b"])
    return value["b"]


def test_a_careless_cell_is_undone_and_the_undo_too(tpu, capsys):
    tpu.protect("state", "x")
    with pytest.raises(tpunb.TpunbError, match="no other value"):
        tpu.undo("state")
    tpu.run("for _ in range(3): state = bump(state)")
    tpu.run("unrelated = 1")
    tpu.run("state = fresh()")
    tpu.run("state = fresh()")  # the same numbers again, which are no new version
    tpu.undo()
    assert added(tpu) == 3 and "Restored `state` (" in capsys.readouterr().out
    tpu.undo("state")
    assert added(tpu) == 0
    assert [copy.name for copy in tpu.protect().copies].count("state") == 2
    assert "(copies of " in repr(tpu.memory())
    assert tpu.protect("state", off=True).names == ["x"] and [copy.name for copy in tpu.protect().copies] == ["x"]


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("bump(state);", "deleted or donated"),
        ("new = jax.tree.map(lambda a: a * 2, state)\n1 / (host - 1)\nstate = new", "differs between the hosts"),
        ("del state", "not defined"),
    ],
)
def test_a_torn_or_deleted_value_replaces_no_copy(tpu, capsys, cell, reason):
    tpu.protect("state")
    tpu.run("state = bump(state)")
    try:
        tpu.run(cell)
    except tpunb.RemoteError:
        assert "1 /" in cell
    assert reason in capsys.readouterr().err
    tpu.run("unrelated = 1")
    assert capsys.readouterr().err == ""
    tpu.undo("state")
    tpu.run("state = bump(state)")
    assert added(tpu) == 2


def test_an_undo_without_a_name_takes_the_last_change(tpu):
    tpu.run("gone, counter = 1, jax.new_ref(jnp.zeros(2))")
    tpu.protect("state", "gone", "counter")
    for cell in ("counter[...] += 1", "del gone", "state = bump(state)", "state = fresh()"):
        tpu.run(cell)
    tpu.undo()
    assert added(tpu) == 1 and tpu.pull("float(counter[0]), 'gone' in globals()") == (1, False)


def test_a_ref_is_filled_in_place_by_an_undo_and_by_a_restore(tpu, tmp_path):
    tpu.run("ref = jax.new_ref(state['w']); tick = jax.jit(lambda: ref.__setitem__(..., ref[...] + 1))")
    tpu.protect("ref")
    for cell in ("tick()", "tick()", "ref[...].sum();"):
        tpu.run(cell)
    tpu.undo("ref")
    tpu.run(f"checkpoints = tpunb.Checkpoints('{tmp_path}/run', every=2, memory_every=1)")
    tpu.run("for n in range(5): tick(); checkpoints.save(n, {'ref': ref})")
    for step in (4, 1):  # from memory, and from the disk
        tpu.run(f"tick(); checkpoints.restore({{'ref': ref}}, step={step}); tick()")
        np.testing.assert_array_equal(tpu.pull("ref"), np.arange(16) + step + 3)


def test_an_undo_of_one_takes_a_shared_dict_back_for_both_and_spares_anothers_ref(tpu, capsys):
    tpu.run("params = fresh(); state = {'params': params}; ref = jax.new_ref(x)")
    tpu.protect("params", "state", "ref")
    tpu.run("params.update(bump(params))")
    tpu.undo("params")
    assert "`state` shares a part with `params`" in capsys.readouterr().out and added(tpu, "state['params']") == 0
    tpu.undo()
    tpu.run("params.update(bump(params))")
    assert added(tpu, "state['params']") == 2
    tpu.run("import types; teacher = types.SimpleNamespace(ref=jax.new_ref(x + 1)); ref = teacher.ref")
    tpu.undo("ref")
    np.testing.assert_array_equal(tpu.pull("teacher.ref"), tpu.pull("ref") + 1)


def test_an_undo_keeps_a_chosen_layout(tpu):
    tpu.run("from jax.experimental.layout import Format, Layout\nwanted = Format(Layout((1, 0)), x.sharding)")
    tpu.run("state = jax.device_put(x + 0, wanted)")
    tpu.protect("state")
    tpu.run("state = x + 1")
    tpu.undo("state")
    tpu.run("state = jax.jit(lambda a: 2 * a, in_shardings=wanted)(state)")
    np.testing.assert_array_equal(tpu.pull("state"), 2 * tpu.pull("x"))


def test_an_interrupted_cell_and_a_run_are_copied_and_the_value_before_the_run_is_kept(tpu):
    tpu.protect("state")
    loop = "def train(state):\n    for n in tpunb.steps(None): state = bump(state); time.sleep(0.01)\n    return state"
    run = tpu.train(f"{loop}\nstate = train(state)", background=True)
    wait_until(lambda: tpu.protect().copies[0].step)
    run.stop()
    assert added(tpu) > 50 and len(tpu.protect().copies) == 2
    tpu.undo("state")
    assert added(tpu) == 0
    with pytest.raises(KeyboardInterrupt), ctrl_c(lambda: True, 0.5):
        tpu.run("while True: state = bump(state)")
    steps = added(tpu)
    tpu.run("state = None")
    tpu.undo("state")
    assert added(tpu) == steps > 0


def test_mistakes_and_a_lack_of_room_are_refused(tpu, capsys):
    tpu.run("locked = {'log': threading.Lock()}; vast = np.zeros(1 << 20)")
    cases = {"nothing": "not defined", "state['w']": "Give state", "locked": r"locked\['log'\]` is a lock"}
    for name, message in cases.items():
        with pytest.raises(tpunb.TpunbError, match=message):
            tpu.protect(name)
    with pytest.raises(tpunb.TpunbError, match="not protected"):
        tpu.undo("state")
    tpu.protect("state")
    tpu.run("os.environ['TPUNB_COPIES_SHARE'] = '1e-4'", hosts=2)
    try:
        with pytest.raises(tpunb.TpunbError, match="needs 8 MiB .* 0.01% of its free memory"):
            tpu.protect("vast")
        tpu.run("state = vast")
        assert "No new copy was made of `state`" in capsys.readouterr().err
    finally:
        tpu.run("del os.environ['TPUNB_COPIES_SHARE']", hosts=2)
    tpu.undo("state")
    assert added(tpu) == 0 and tpu.protect().names == ["state"]


def test_checkpoints_take_the_newest_copy_or_a_given_step(tpu, tmp_path, capsys):
    opening = f"checkpoints = tpunb.Checkpoints('{tmp_path}/run', every=5, memory_every=2)"
    tpu.run(f"{opening}\nfor n in range(9): state = bump(state); checkpoints.save(n, state)")
    for step, expected, source in ((None, 8, "memory"), (5, 6, "memory"), (4, 5, "run")):
        tpu.run(f"back, start = checkpoints.restore(fresh(), step={step})")
        assert added(tpu, "back") == tpu.pull("start") == expected and source in capsys.readouterr().out
    tpu.run("like = {'w': put(np.zeros(16, jnp.bfloat16), 'model'), 'b': put(np.float32(0))}")
    tpu.run("back, _ = checkpoints.restore(like)")
    assert added(tpu, "back") == 8 and tpu.pull("(back['w'].sharding, back['w'].dtype) == (like['w'].sharding, jnp.bfloat16)")  # fmt: skip
    with pytest.raises(tpunb.RemoteError, match="no step 3 to restore. The hosts' memory has 7 and 5, and .* has 4"):
        tpu.run("checkpoints.restore(state, step=3)")
    with pytest.raises(tpunb.RemoteError, match=r"only one of them has state\['b'\]"):
        tpu.run("checkpoints.restore({'w': x})")
    with pytest.raises(tpunb.RemoteError, match="memory already has step 7"):
        tpu.run("checkpoints.save(1, fresh())")
    tpu.run(f"import shutil; shutil.rmtree('{tmp_path}/run/4')", hosts=0)
    tpu.run(opening)
    assert tpu.pull("checkpoints.restore(state)[1]") == 0


DIVERGING = """
checkpoints = tpunb.Checkpoints("{}", every=1000, memory_every=2)
poison = jax.jit(lambda state: state | {{"w": state["w"].at[13].set(jnp.nan)}})
for n in tpunb.steps(12):
    state = bump(state)
    tpunb.report(loss=state["w"].sum() if host == 1 or {} else [state["w"].sum(), 0][1])
    state = poison(state) if n == 5 else state
    checkpoints.save(n, state)
"""


@pytest.mark.parametrize("on_all_hosts", [True, False])
def test_a_run_pauses_at_its_first_nan_and_goes_back(tpu, tmp_path, on_all_hosts):
    run = tpu.train(DIVERGING.format(tmp_path, on_all_hosts), stop_on_nan=True)
    try:
        text = repr(run.dashboard())
        assert run.state == "paused" and "`loss` is NaN at step 6" in text and "NaNs are in state['w']." in text
        assert "without NaNs is step 3" in text
        line = text.partition("%tpu ")[2].partition("\n")[0]
        assert line == "state, _ = checkpoints.restore(state, step=3)"
        tpu.run(line)
        assert added(tpu) == 4
        run.resume()
        assert run.state == "finished" and np.isfinite(tpu.pull("state['w']")).all()
    finally:
        run.stop()


@pytest.mark.parametrize("saved", ["state", "(state, twin)", "{'a': state, 'b': twin}"])
def test_the_line_to_go_back_restores_what_was_saved_and_nothing_else(tpu, tmp_path, saved):
    tpu.run("del state; lookalike, twin, state = fresh(), fresh(), fresh()")
    tpu.protect("lookalike")
    tpu.run("lookalike = bump(lookalike)")
    tpu.run(f"garbage = [tpunb.Checkpoints('{tmp_path}-earlier', every=9, memory_every=1)]; garbage[0].save(4, twin);")
    run = tpu.train(DIVERGING.format(tmp_path, True).replace("save(n, state)", f"save(n, {saved})"), stop_on_nan=True)
    try:
        text = repr(run.dashboard())
        tpu.run(text.partition("%tpu ")[2].partition("\n")[0])
        assert (added(tpu), added(tpu, "lookalike")) == (4, 1) and text.count("To go back") == 1
    finally:
        run.stop()
