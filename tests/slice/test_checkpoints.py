"""Checkpoints and preemption notices."""

import os
import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import tpunb

X = np.arange(64, dtype=np.float32).reshape(8, 8)


def test_the_last_few_are_kept_and_restore_anywhere(tpu, tmp_path):
    tpu.run(f"""
checkpoints = tpunb.Checkpoints("{tmp_path}", every=2, keep=2)
state, start = checkpoints.restore({{"w": x, "n": jnp.int32(0), "key": jax.random.key(3), "rate": 0.5}})
assert start == 0
for step in tpunb.steps(start, 7):
    state = state | {{"w": state["w"] + 1, "n": state["n"] + 1}}
    checkpoints.save(step, state)
""")
    assert sorted(os.listdir(tmp_path)) == ["3", "5"]
    tpu.run(f"""
other = Mesh(np.array(jax.devices())[::-1].reshape(2, 8), ("a", "b"))
like = {{"w": put(np.zeros((8, 8), np.float32), "b", mesh=other), "n": jnp.int32(0), "key": jax.random.key(0), "rate": 0.0}}
state, start = tpunb.Checkpoints("{tmp_path}").restore(like)
assert state["w"].sharding == like["w"].sharding and state["key"] == jax.random.key(3)
""")
    state, start = tpu.pull("state, start")
    assert (start, state["n"], state["rate"]) == (6, 6, 0.5) and (state["w"] == X + 6).all()

    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])  # plain Orbax, in one process
    like = {
        "w": jax.ShapeDtypeStruct((8, 8), np.float32, sharding=here),
        "n": np.zeros((), np.int32),
        "key": np.zeros(2, np.uint32),
        "rate": 0.0,
    }
    assert (ocp.CheckpointManager(tmp_path).restore(5, args=ocp.args.StandardRestore(like))["w"] == X + 6).all()

    with pytest.raises(tpunb.RemoteError, match="already has step 5"):
        tpu.run("checkpoints.save(1, state)")
    with pytest.raises(tpunb.RemoteError, match="doesn't match the state"):
        tpu.run("checkpoints.restore(state | {'w': put(np.zeros((4, 4), np.float32))})")


def test_nnx_modules_and_bare_arrays(tpu, tmp_path):
    tpu.run(f"""
from flax import nnx
import optax
class Net(nnx.Module):
    def __init__(self, w): self.w, self.drop = nnx.Param(w), nnx.Dropout(0.5, rngs=nnx.Rngs(1))
def build(w):
    return (net := Net(w)), nnx.Optimizer(net, optax.adam(1.0), wrt=nnx.Param)
modules, bare = tpunb.Checkpoints("{tmp_path}/modules"), tpunb.Checkpoints("{tmp_path}/bare")
modules.save(0, build(x)); bare.save(0, x)
(net, optimizer), _ = modules.restore(build(y))
array, _ = bare.restore(y)
""")
    assert (tpu.pull("net.w[...]") == X).all() and (tpu.pull("array") == X).all()


def test_a_second_manager_spares_a_save_in_flight_and_values_that_differ_are_refused(tpu, tmp_path):
    tpu.run(f"""
writer = tpunb.Checkpoints("{tmp_path}")
writer.save(0, {{"w": x}})
reader = tpunb.Checkpoints("{tmp_path}")
writer.save(1, {{"w": y}})
state, start = reader.restore({{"w": x}})
""")
    assert sorted(os.listdir(tmp_path)) == ["0", "1"] and (tpu.pull("state['w']") == 100 * X).all()
    with pytest.raises(tpunb.RemoteError, match=r"state\['seen'\] differs between rank 0 and rank 2"):
        tpu.run("writer.save(2, {'w': x, 'seen': np.array([host // 2])})")


def test_a_directory_that_the_hosts_do_not_share_is_caught(tpu, tmp_path):
    with pytest.raises(tpunb.RemoteError, match="don't share their checkpoint directory: host 3"):
        tpu.run(f"tpunb.Checkpoints('{tmp_path}/' + str(host == 3))")


def test_a_preemption_notice_saves_at_the_next_boundary(tpu, tmp_path):
    run = tpu.train(f"""
checkpoints, w = tpunb.Checkpoints("{tmp_path}", every=1000), x
for step in tpunb.steps(6):
    if step == 3 and host == 2: os.kill(os.getpid(), {signal.SIGTERM.value})
    w = w + 1
    checkpoints.save(step, {{"w": w}})
""")
    assert os.listdir(tmp_path) == ["3"] and "Saved step 3 after the preemption notice" in repr(run.dashboard())
    assert (tpu.pull("checkpoints.restore({'w': x})[0]['w']") == X + 4).all()


def test_text_and_empty_arrays_are_kept_and_other_objects_are_refused_by_name(tpu, tmp_path):
    tpu.run(f"""
checkpoints = tpunb.Checkpoints("{tmp_path}")
empty = {{"device": jnp.zeros((0, 3)), "numpy": np.zeros((2, 0), np.int8), "sharded": put(np.zeros((8, 0), np.float32), "data")}}
checkpoints.save(0, {{"w": x, "name": "größer", "none": "", "raw": b"\\0\\xff", **empty}})
state, _ = checkpoints.restore({{"w": y, "name": "", "none": "longer", "raw": b"", **empty}})
assert state["sharded"].sharding == empty["sharded"].sharding
""")
    state = tpu.pull("state")
    assert (state["name"], state["none"], state["raw"]) == ("größer", "", b"\0\xff") and (state["w"] == X).all()
    assert [state[name].shape for name in ("device", "numpy", "sharded")] == [(0, 3), (2, 0), (8, 0)]
    for leaf, kind in (
        ("len", "of type builtin_function"),
        ("object()", "of type object"),
        ("np.array(['a'])", "an array of <U1"),
    ):
        with pytest.raises(tpunb.RemoteError, match=rf"Can't save state\['odd'\], which is {kind}"):
            tpu.run(f"checkpoints.save(1, {{'w': x, 'odd': {leaf}}})")


@pytest.mark.parametrize("other", ["{'w': x * 3, 'n': 1}", "{'w': x * 2, 'n': 2}", "{'w': y, 'n': 1}"])
def test_another_state_for_a_saved_step_is_an_error_and_the_same_state_is_none(tpu, tmp_path, other):
    tpu.run(f"checkpoints = tpunb.Checkpoints('{tmp_path}'); checkpoints.save(3, {{'w': x * 2, 'n': 1}});")
    assert tpu.eval("checkpoints.save(3, {'w': x * 2, 'n': 1}, force=True)") == [False] * 4
    with pytest.raises(tpunb.RemoteError, match="Can't save step 3 again"):
        tpu.run(f"checkpoints.save(3, {other}, force=True)")
    np.testing.assert_array_equal(tpu.pull("checkpoints.restore({'w': y, 'n': 0})[0]['w']"), 2 * tpu.pull("x"))


def test_restored_arrays_are_told_apart(tpu, tmp_path):
    tpu.run(f"c = tpunb.Checkpoints('{tmp_path}'); c.save(0, [x, y]); (a, b), _ = c.restore([x, x])")
    with pytest.raises(tpunb.DivergenceError, match="not the same array"):
        tpu.run("(a if host else b).sum()")
    assert tpu.eval("float(a.sum()), float(b.sum())") == [(2016.0, 201600.0)] * 4


@pytest.mark.parametrize("options", ["every=1", "every=9, memory_every=1"])
def test_a_value_that_one_shard_would_lose_is_refused_on_all_hosts(tpu, tmp_path, options):
    tpu.run(f"""
checkpoints = tpunb.Checkpoints("{tmp_path}", {options})
checkpoints.save(0, {{"w": x.at[7, 7].set(0.5), "whole": x, "step": x.sum().astype(int)}})
like = {{"w": x.astype(jnp.bfloat16), "whole": np.zeros((8, 8), np.int8), "step": 0}}
state, _ = checkpoints.restore(like)
assert (state["w"].dtype, state["w"].sharding) == (like["w"].dtype, like["w"].sharding)
""")
    total, whole, step = tpu.pull("state['w'].astype(float).sum(), state['whole'], state['step']")
    assert (total, whole.dtype, repr(step)) == (2016 - 62.5, np.int8, "2016") and (whole == X).all()
    with pytest.raises(tpunb.RemoteError, match=r"state\['w'\] was saved with the value 0.5, which would become 0 as") as caught:  # fmt: skip
        tpu.run("checkpoints.restore(like | {'w': x.astype(int)})")
    assert len(caught.value.ranks) == 4
