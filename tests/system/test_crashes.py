"""What comes back from the hosts' memory after a crash: protected variables, pushes and frequent checkpoints."""

import os
import signal

import numpy as np
import pytest

import tpunb
from tests.slice.test_connection import agent_of
from tests.slice.test_protection import SETUP, added
from tests.support.loaders import start_loaders
from tests.support.processes import ctrl_c, wait_until
from tests.support.slices import PRELUDE

MODEL = """
import optax
from flax import linen, nnx
from flax.training import train_state
class State(train_state.TrainState):
    key: jax.Array
class Net(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(put(np.ones(16, np.float32), ("data", "model")))
dense, tx = linen.Dense(16), optax.adam(0.1)
init = lambda: State.create(apply_fn=dense.apply, params=dense.init(jax.random.key(0), jnp.ones(4)), tx=tx, key=jax.random.key(seed))
shardings = jax.tree.map(lambda a: NamedSharding(mesh, P(*[None, "model"][: 2 * (a.ndim == 2)])), jax.eval_shape(init))
flax_state = jax.jit(init, out_shardings=shardings)()
@jax.jit(in_shardings=(shardings,), out_shardings=shardings, donate_argnums=0)
def flax_step(state):
    return state.apply_gradients(grads=state.params).replace(key=jax.random.fold_in(state.key, 1))
net = Net()
optimizer = nnx.Optimizer(net, optax.adam(0.1), wrt=nnx.Param)
nnx_step = functools.partial(nnx.jit(lambda net, optimizer: optimizer.update(net, nnx.state(net))), net, optimizer)
def numbers():
    leaves = jax.tree.leaves((flax_state.replace(key=jax.random.key_data(flax_state.key)), nnx.state((net, optimizer))))
    return [(str(a.sharding), [np.asarray(s.data).tobytes() for s in a.addressable_shards]) for a in leaves]
"""


@pytest.fixture
def tpu(cluster):
    with tpunb.connect(cluster) as tpu:
        tpu.run(f"{PRELUDE}{SETUP}state = fresh()", setup=True)
        yield tpu


def test_after_a_crash_a_replay_has_the_pushes_and_the_weights(tpu, capsys):
    tpu.push({"seed": 3, "table": np.arange(1 << 17)})
    tpu.push({"handled": tpunb.colocated(lambda a: a)(tpu.ref("x"))})
    tpu.run(MODEL, setup=True)
    tpu.push({"seed": 4})
    tpu.run("mine = {'host': host}; seed += host; y = y + 1")
    tpu.protect("flax_state", "net", "optimizer", "mine")
    tpu.run("for _ in range(2): flax_state = flax_step(flax_state); nnx_step()")
    before = tpu.eval("numbers()")
    with pytest.raises(tpunb.HostLostError, match=r"will bring back `flax_state` \(\d+ s old\), `net`"):
        tpu.run("if host == 2: os.kill(os.getpid(), 11)\ntime.sleep(30)")
    tpu.restart(replay=True)
    printed = capsys.readouterr()
    assert "Restored `" in printed.out and "Push `handled` again" in printed.err
    assert tpu.eval("numbers()") == before and tpu.eval("mine['host']") == [0, 1, 2, 3]
    assert tpu.eval("seed") == [4, 5, 6, 7] and tpu.pull("int(table.sum())") == sum(range(1 << 17))
    assert "can't give the latest value of `y`, only" in printed.err
    tpu.run("flax_state = flax_step(flax_state); nnx_step()")
    assert tpu.pull("int(flax_state.step), int(optimizer.step[...])") == (3, 3)
    tpu.undo("flax_state", "net", "optimizer")
    assert tpu.eval("numbers()") == before


WEIGHT = """
from flax import nnx
class Net(nnx.Module):
    def __init__(self, number):
        self.w, self.b = nnx.Param(put(np.float32(number))), nnx.Param(put(np.float32(0)))
student = frozen = Net(1)
def weights(*models): return [float(model.w[...]) for model in models]
"""


def test_models_that_change_in_place_are_not_mixed_up(tpu):
    tpu.run(WEIGHT, setup=True)
    tpu.run("frozen = nnx.clone(student); student.w[...] += 100")
    tpu.protect("student", "frozen")
    tpu.restart(replay=True)
    assert tpu.pull("weights(student, frozen)") == [101, 1]
    for cells, other, expected in [
        (["zoo = {'teacher': Net(7)}; student = zoo['teacher']"], "zoo['teacher']", 7),
        (["best, student = student, Net(2); best.w[...] += 1"], "best", 102),
        (["student = Net(3)", "nnx.jit(lambda model: model.w[...])(student);", "student = Net(3)"], "frozen", 1),
    ]:
        for cell in cells:
            tpu.run(cell)
        tpu.undo("student")
        assert tpu.pull(f"weights(student, {other})") == [101, expected]


def test_a_retry_goes_on_from_memory_and_ends_as_an_undisturbed_run(tpu, tmp_path):
    tpu.push({"count": 40})
    tpu.push({"handled": tpunb.colocated(lambda a: a)(tpu.ref("x"))})
    loop = f"""
checkpoints = tpunb.Checkpoints('{tmp_path}', every=1000, memory_every=3)
state, start = checkpoints.restore(state)
for n in tpunb.steps(start, count):
    state = bump(state)
    checkpoints.save(n, state)
    tpunb.report(n=n)
    time.sleep(30 if (n, start) == (22, 0) else 0)
"""
    run = tpu.train(loop, retries=1, background=True)
    wait_until(lambda: any(row["n"] == 22 for row in run.metrics))
    os.kill(tpu.info.hosts[1].pid, signal.SIGKILL)
    run.wait()
    assert added(tpu) == 40 and tpu.pull("start") == 21
    text = repr(run.dashboard())
    assert "Restored step 20 from the hosts' memory." in text and "Push `handled` again" in text


def test_after_the_loss_of_an_agent_the_disk_is_used_and_no_memory_is_left_taken(tpu, tmp_path, capsys):
    shared_memory = set(os.listdir("/dev/shm"))
    opening = f"checkpoints = tpunb.Checkpoints('{tmp_path}', every=5, memory_every=2)"
    tpu.protect("state")
    tpu.run(f"{opening}\nfor n in range(9): state = bump(state); checkpoints.save(n, state)\ncheckpoints.wait()")
    (loader,) = start_loaders(tpu, 1)
    agent_of(tpu, 1).kill()
    with pytest.raises(tpunb.HostLostError, match="can't bring back `state`"):
        tpu.run("time.sleep(30)")
    wait_until(lambda: not loader.remains())
    assert set(os.listdir("/dev/shm")) <= shared_memory
    tpu.restart(replay=True)
    tpu.run(f"{opening}\nback, _ = checkpoints.restore(state)")
    assert (added(tpu), added(tpu, "back")) == (0, 5) and "Restored step 4 from the disk" in capsys.readouterr().out


DIVERGING = """
import time, jax, jax.numpy as jnp, tpunb
whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P())
@jax.jit(donate_argnums=0)
def train_step(state, n):
    return {"w": jnp.where(n == 300, jnp.nan, state["w"] + 1), "b": state["b"] + 1}
def main():
    state = jax.jit(lambda: {"w": jnp.arange(16.0), "b": jnp.float32(0)}, out_shardings=whole)()
    for n in range(1000):
        state = train_step(state, n)
        tpunb.report(loss=state["w"].sum())
        time.sleep(0.04)
main()
"""


def test_a_script_pauses_at_a_nan_and_names_the_step_of_its_last_good_copy(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "diverging.py").write_text(DIVERGING)
    tpu.protect("state")
    run = tpu.run_script("diverging.py", stop_on_nan=True)
    try:
        text = repr(run.dashboard())
        assert run.state == "paused" and "`loss` is NaN at step 300" in text
        step = int(text.partition("without NaNs is from step ")[2].partition(".")[0])
        tpu.undo("state")
        assert added(tpu) - step in (1, 2)  # a copy may fall between a step and its report
    finally:
        run.stop()


OWN_STATE = """
import time, jax, jax.numpy as jnp
def main():
    state, step = jnp.zeros(4), jax.jit(lambda w: w + 1)
    while True:
        state = step(state)
        time.sleep(0.01)
main()
"""


def test_a_scripts_weights_come_back_beside_a_namesake_even_after_ctrl_c_in_the_replay(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN_STATE)
    tpu.run(f"if os.path.exists('{tmp_path}/slow'): open('{tmp_path}/slept', 'w'); time.sleep(30)", setup=True)
    tpu.run("state = bump(state)")
    tpu.protect("state")
    run = tpu.run_script("own.py", background=True).pause()
    tpu.protect("state")
    tpu.run("state = state + 100")
    trained = tpu.pull("state")
    os.kill(tpu.info.hosts[1].pid, signal.SIGKILL)
    wait_until(lambda: run.state == "failed")
    (tmp_path / "slow").touch()
    with pytest.raises(KeyboardInterrupt), ctrl_c((tmp_path / "slept").exists):
        tpu.restart(replay=True)
    assert added(tpu) == 1 and tpu.protect().names == ["state", "state_in_main"]
    np.testing.assert_array_equal(tpu.pull("state_in_main"), trained)
    tpu.undo("state_in_main")
    np.testing.assert_array_equal(tpu.pull("state_in_main"), trained - 100)


def test_the_first_protection_in_mid_run_gets_the_runs_last_value(tpu):
    run = tpu.train("for n in tpunb.steps(None): state = bump(state)", background=True).pause()
    tpu.protect("state")
    run.resume()
    first = added(tpu)
    wait_until(lambda: added(tpu) > first)
    run.stop()
    last = added(tpu)
    tpu.restart(replay=True)
    assert added(tpu) == last and tpu.protect().copies[0].source.startswith("the run")


def test_a_replay_has_the_value_that_a_pushed_variable_got_after_a_restart_without_one(tpu, capsys):
    tpu.push({"lr": 1.0})
    tpu.restart()
    tpu.run("import os\nlr = 0.01")
    tpu.restart(replay=True)
    assert tpu.pull("lr") == 0.01 and "latest value" not in capsys.readouterr().err
