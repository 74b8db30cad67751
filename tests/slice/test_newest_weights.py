"""Stop, Ctrl-C, a pause and a crash leave the newest weights within reach, also in an installed library's loop."""

import sys

import numpy as np
import pytest

import tpunb
from tests.support.processes import ctrl_c, wait_until
from tests.support.slices import write_files as write

# Each step adds 1 to each weight, and `made` counts the steps.
LIBRARY = """
import time, jax, numpy as np
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P("all"))
start = jax.jit(lambda: {"w": jax.numpy.zeros(1024)}, out_shardings=rows)
step = jax.jit(lambda p: ({"w": p["w"] + 1}, p["w"].sum()), donate_argnums=0)
mapped = jax.pmap(lambda w: jax.lax.pmean(w, "i") + 1, axis_name="i")
made = [0]

def fit(weights=None, after_step=lambda: None):
    initial, made[0] = start(), 0
    weights = weights or start()
    while True:
        weights, loss = step(weights)
        made[0] += 1
        after_step()
        time.sleep(0.005)

def fit_mapped():
    replicas, made[0] = np.zeros((jax.local_device_count(), 256), np.float32), 0
    for _ in range(10**9):
        earlier, replicas = replicas, mapped(replicas)
        made[0] += 1
        time.sleep(0.005)
"""


@pytest.fixture
def library(tpu, tmp_path):
    """Installs the trainer on the hosts, and gives the code that imports it."""
    write(tmp_path, {"site-packages/own_trainer.py": LIBRARY})
    tpu.run(f"import sys\nsys.path.append('{tmp_path}/site-packages')\nimport own_trainer\nsys.path.pop();")
    yield
    tpu.run("tpunb.forget()\ndel sys.modules['own_trainer']")


def notes(run):
    return " ".join(run.dashboard().text().split())


def wait_for_steps(run):
    wait_until(lambda: (run.dashboard().figures.done or 0) > 2)
    return run


def steps_made(tpu):
    (count,) = set(tpu.eval("own_trainer.made[0]"))
    return count


def test_a_librarys_weights_can_be_read_beside_its_loop_assigned_in_a_pause_and_taken_after_stop(tpu, library, capsys):
    tpu.run("own_trainer.step(own_trainer.start());")  # so that the run is not the first to launch it
    run = wait_for_steps(tpu.train("own_trainer.fit()", background=True))
    try:
        count, weights = tpu.pull("own_trainer.made[0], weights['w']")
        assert (weights == count).all()
        run.pause()
        assert "The newest weights are `weights` (4 KiB), in fit() of own_trainer." in capsys.readouterr().out
        assert tpu.pull("{'initial', 'loss', 'after_step'} & set(globals())") == set()
        tpu.run("weights = {'w': weights['w'] + 1000}")
        assert tpu.pull("float(weights['w'].min())") == steps_made(tpu) + 1000
    finally:
        run.stop()
    assert "The newest weights are `weights` (4 KiB), in fit() of own_trainer." in notes(run)
    assert (tpu.pull("weights['w']") == steps_made(tpu) + 1000).all()


def test_a_librarys_variable_hides_none_of_the_users(tpu, library, tmp_path, capsys):
    write(tmp_path, {"uses.py": "import own_trainer\nweights = 'mine'\nown_trainer.fit()"})
    run, theirs = (
        wait_for_steps(tpu.run_script(tmp_path / "uses.py", background=True)),
        "tpunb.kept()['fit']['weights']",
    )
    try:
        run.pause()
        assert f"The newest weights are `{theirs}`" in capsys.readouterr().out
        tpu.run(f"{theirs} = {{'w': {theirs}['w'] + 1000}}")
        paused_at = steps_made(tpu)
        run.resume()
        wait_until(lambda: steps_made(tpu) > paused_at)
    finally:
        run.stop()
        tpu.sync(off=True)
    assert f"The newest weights are `{theirs}`" in notes(run) and tpu.pull("weights") == "mine"
    assert (tpu.pull(f"{theirs}['w']") == steps_made(tpu) + 1000).all()


def test_a_pmap_in_a_function_is_a_step(tpu, library):
    def train():
        sys.modules["own_trainer"].fit_mapped()

    run = wait_for_steps(tpu.train(train, background=True))
    try:
        run.pause()
        assert tpu.eval("float(np.asarray(replicas).min())") == [steps_made(tpu)] * 4
    finally:
        run.stop()
    assert "The newest weights are `replicas` (4 KiB), in fit_mapped() of own_trainer." in notes(run)


NAMED = r"newest weights are `tpunb.kept\(\)\['fit'\]\['weights'\]` \(4 KiB\), in fit\(\) of own_trainer"


def test_an_error_in_a_plain_cell_names_the_weights(tpu, library):
    with pytest.raises(tpunb.RemoteError, match=NAMED):
        tpu.run("own_trainer.fit(after_step=lambda: 1 / (own_trainer.made[0] - 3))")
    assert (tpu.pull("tpunb.kept()['fit']['weights']['w']") == 3).all()


def test_ctrl_c_in_a_plain_cell_stops_a_librarys_loop_between_two_steps(tpu, library, tmp_path):
    ready = tmp_path / "ready"
    with pytest.raises(KeyboardInterrupt, match=NAMED), ctrl_c(ready.exists, 0.05):
        tpu.run(f"own_trainer.fit(after_step=lambda: own_trainer.made[0] < 3 or open('{ready}', 'w').close())")
    assert (tpu.pull("tpunb.kept()['fit']['weights']['w']") == steps_made(tpu)).all()


def test_weights_that_a_crash_has_left_in_no_variable_are_kept(tpu, library):
    code = "p = own_trainer.start()\nfor n in [3, 2, 1, 0]:\n    (p, loss), _ = own_trainer.step(p), 1 / n"
    with pytest.raises(tpunb.RemoteError, match=r"newest weights are in `tpunb.kept\(\)\['<step>'\]\['result'\]`"):
        tpu.run(code)
    weights, loss = tpu.pull("tpunb.kept()['<step>']['result']")
    np.testing.assert_array_equal(weights["w"], np.full(1024, 4))
    assert loss == 3 * 1024
