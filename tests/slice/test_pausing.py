"""Looking inside a run: pauses, cells beside a script, and the variables of stopped frames."""

import numpy as np
import pytest

import tpunb
from tests.support.processes import wait_until
from tests.support.scripts import TRAIN, weights_after
from tests.support.slices import write_files as write

LOOP = """
bump = jax.jit(lambda a: {}, donate_argnums=0)
def train():
    weights, x = put(np.zeros(16), ("data", "model")), "local"
    for count in {}:
        weights = bump(weights)
        time.sleep(0.01 + 0.001 * host)
train()
"""


@pytest.fixture
def script(tpu, tmp_path, monkeypatch):
    """Starts the script in the background, and gives its run once it has made some steps."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"train.py": TRAIN})
    run = tpu.run_script("train.py", ["--steps", -1, "--until", tmp_path / "done"], background=True)
    wait_until(lambda: (run.dashboard().figures.done or 0) > 3)
    yield run
    run.stop()
    tpu.sync(off=True)


def test_a_paused_script_shows_its_locals_takes_assignments_and_goes_on(tpu, script, tmp_path, capsys):
    script.pause()
    assert script.state == "paused" and "Paused at train.py, line 20, in train: for step in" in capsys.readouterr().out
    assert "hosts 0-3:" in tpu.stacks().text()  # though each has the script in another directory
    (step,) = set(tpu.eval("step"))
    np.testing.assert_array_equal(tpu.pull("state"), weights_after(step + 1))
    assert tpu.pull("label, args.steps, [int(s.data.size) for s in state.addressable_shards], host") == (
        "of main",
        -1,
        [1] * 4,
        0,
    )
    assert "all" in tpu.sharding("state").text()
    with pytest.raises(tpunb.TpunbError, match="won't end, as it is paused"):
        script.wait()
    with pytest.raises(tpunb.TpunbError, match="can't start while the run train.* is paused"):
        tpu.train("pass")
    with pytest.raises(tpunb.RemoteError):
        tpu.run("1 / 0", hosts=1)
    tpu.run("state, _ = train_step(state, 1000.0)\nrate, mine = 2.0, step\ndel loss")
    assert "`loss` is not deleted" in capsys.readouterr().err and tpu.pull("step") == step
    script.resume()
    with pytest.raises(tpunb.TpunbError, match="is not paused"):
        script.resume()
    (tmp_path / "done").touch()
    script.wait()
    later = tpu.pull("last_step") - step
    np.testing.assert_array_equal(tpu.pull("final"), weights_after(step + 1 + 1000 + 2 * later))
    assert tpu.pull("mine, 'state' in globals()") == (step, False)
    assert script.dashboard().figures.done == step + later + 1


def test_cells_run_between_the_steps_of_a_script_in_the_background(tpu, script):
    seen = [tpu.pull("step, np.asarray(jax.jit(lambda a: a.min())(state))") for _ in range(5)]
    assert all(least == step + 1 for step, least in seen) and script.state == "running"
    wait_until(lambda: tpu.pull("step") > seen[-1][0])


def test_a_function_from_the_notebook_sees_what_cells_see(tpu, script):
    scope = {"__name__": "__main__"}
    exec("def look(): return host, only_of_cells, args.steps, rate", scope)
    tpu.run("only_of_cells, rate = 3, 5.0")
    assert tpu.call(scope["look"]) == [(host, 3, -1, 5.0) for host in range(4)]
    script.pause()
    assert tpu.call(scope["look"]) == [(host, 3, -1, 1.0) for host in range(4)]


def test_a_cell_beside_a_script_that_is_not_paused_leaves_its_variables_alone(tpu, script, capsys):
    tpu.run("rate = 5.0")
    assert "The run keeps its own `rate`" in capsys.readouterr().err and tpu.pull("rate") == 5
    script.pause()
    step, rate, state = tpu.pull("step, rate, state")
    assert rate == 1 and (state == weights_after(step + 1)).all()


@pytest.mark.parametrize(
    "loop",
    [
        "while (\n    box\n    and True\n):\n    step()",
        "[step() for _ in itertools.count()]",
        "for seed in range(2):\n    fitting.fit(step)",
    ],
)
def test_a_script_pauses_whatever_its_loop_looks_like_and_though_it_is_edited(tpu, tmp_path, loop):
    write(tmp_path, {"site-packages/fitting.py": "def fit(step):\n    for _ in range(10**9):\n        step()"})
    code = f"""{TRAIN.partition("def train(")[0]}
import sys; sys.path.append('{tmp_path}/site-packages'); import fitting
box = [jax.jit(lambda: jnp.arange(16.0), out_shardings=rows)(), 0]
def step():
    box[:] = train_step(box[0], 1.0)[0], box[1] + 1
    time.sleep(0.005)
{loop}"""
    write(tmp_path, {"on_hosts.py": code})
    tpu.run(f"os.symlink('{tmp_path}/on_hosts.py', 'linked.py')")
    run = tpu.run_script("linked.py", background=True)
    try:
        wait_until(lambda: (run.dashboard().figures.done or 0) > 3)
        write(tmp_path, {"on_hosts.py": f"\n\n\n{code}"})
        run.pause()
        (count,) = set(tpu.eval("box[1]"))
        np.testing.assert_array_equal(tpu.pull("box[0]"), weights_after(count))
    finally:
        run.stop()
        tpu.run("os.remove('linked.py')")


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_stopped_script_keeps_its_locals(tpu, script, is_paused):
    assert (script.pause() if is_paused else script).stop().state == "stopped"
    (step,) = set(tpu.eval("step"))
    np.testing.assert_array_equal(tpu.pull("state"), weights_after(step + 1))


@pytest.mark.parametrize(
    ("step", "loop"),
    [
        ("a + 1 + (a.sum() < 0)", "tpunb.steps(None)"),
        ("a + 1 + (a.sum() < 0)", "range(10**9)"),
        ("a + 1", "range(10**9)"),
    ],
)
def test_any_loop_of_a_run_can_be_paused_at_one_place(tpu, step, loop):
    run = tpu.train(LOOP.format(step, loop), background=True)
    try:
        if "steps" in loop:
            wait_until(lambda: run.dashboard().figures.done)
        run.pause()
        (count,) = set(tpu.eval("count"))
        assert tpu.pull("x, float(weights.max())") == ("local", count + 1)
        run.resume()
    finally:
        run.stop()
    assert run.state == "stopped" and tpu.pull("x.shape") == (8, 8)


def test_a_failed_run_lends_its_locals_but_never_in_place_of_a_cells_variable(tpu):
    with pytest.raises(tpunb.RemoteError):
        tpu.train(LOOP.format("a + 1", "map(lambda n: 1 // n, [1, 0])"))
    assert tpu.pull("float(weights.max()), x.shape, tpunb.kept()['train']['x']") == (1, (8, 8), "local")
    tpu.train("seen = 'bump' in globals(), 'weig' + 'hts' in globals(), count")
    assert tpu.pull("seen, tpunb.kept()") == ((True, False, 1), {})  # the next run frees what it doesn't name


def test_a_stopped_function_does_not_lend_what_it_threw_away(tpu):
    tpu.run("_ = 'of the cells'")
    code = "def train(_):\n    rate = 3\n    print('begun')\n    while True:\n        time.sleep(0.01)\ntrain('unused')"
    run = tpu.train(code, background=True)
    wait_until(lambda: "[hosts 0-3] begun" in run.dashboard().text())
    run.stop()
    assert tpu.pull("_, rate") == ("of the cells", 3) and "the earlier" not in run.dashboard().text()


RATED = """
import optax
learning_rate, lr, made = 1.0, 1.0, 0
tx = optax.sgd(learning_rate)
if host == 1:
    notes = [lr]
descend = jax.jit(lambda w: w + lr * tx.update(-jnp.ones_like(w), tx.init(w))[0], donate_argnums=0)
weights = put(np.zeros(16), ("data", "model"))
for _ in {}:
    weights, made = descend(weights), made + 1
    latest = notes[0] if host == 1 else None
    time.sleep(0.005)
"""


@pytest.mark.parametrize("loop", ["tpunb.steps(None)", "range(10**9)"])
def test_a_rate_that_the_step_has_captured_takes_effect_or_is_refused(tpu, loop):
    pytest.importorskip("optax")

    def rate_after(cell):
        tpu.run(f"{cell}\nbefore = made, float(weights.max())")
        if run.state == "paused":
            run.resume()
        wait_until(lambda: tpu.pull("made > before[0]"))
        return tpu.pull("(float(weights.max()) - before[1]) / (made - before[0])")

    run = tpu.train(RATED.format(loop), background=True)
    try:
        wait_until(lambda: run.dashboard().figures.done)
        assert rate_after("lr = 2.0") == 2
        run.pause()
        with pytest.raises(tpunb.TpunbError, match=r"%tpu learning_rate = 4.0; tx = optax.sgd\(learning_rate\)"):
            tpu.run("learning_rate = 4.0")
        assert tpu.pull("learning_rate") == 1
        with pytest.raises(tpunb.TpunbError, match="`notes` was built from it"):  # which only one host has
            tpu.run("lr = 3.0")
        assert tpu.pull("tpunb.all_gather(lr)") == [2] * tpu.pull("tpunb.host_count()")
        assert rate_after("learning_rate = 4.0; tx = optax.sgd(learning_rate)") == 8
    finally:
        run.stop()
