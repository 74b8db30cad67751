"""`collective`, `comms` and `plan` on a live slice."""

import functools
import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest

import tpunb
from tests.programs import KNOWN, PRELUDE, bytes_by_kind
from tests.support import ctrl_c
from tpunb.client import planning
from tpunb.wire.scratch import OFFLINE

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu exists only for x86-64 Linux")
VALUES = np.random.default_rng(0).integers(0, 99, (64, 4)).astype(np.float32)


def expected(op, blocks):
    count = len(blocks)
    if op == "all_gather":
        return [np.concatenate(blocks)] * count
    if op == "reduce_scatter":
        return np.split(sum(blocks), count)
    if op == "all_to_all":
        return np.split(np.concatenate(blocks), count, axis=1)
    if op == "ppermute":
        return blocks[-1:] + blocks[:-1]
    return [getattr(np, op[1:])(blocks, axis=0)] * count


@pytest.mark.parametrize(
    "op", ["psum", "pmean", "pmax", "pmin", "all_gather", "reduce_scatter", "all_to_all", "ppermute"]
)
@pytest.mark.parametrize("axis", ["data", "model"])
def test_each_collective_equals_numpy(tpu, op, axis):
    tpu.push({"values": VALUES})
    view = tpu.collective(op, "put(values, ('data', 'model'))", axis, out="result")
    ids = np.array(tpu.pull("[d.id for d in mesh.devices.flat]")).reshape(4, 4)
    blocks = dict(zip(ids.flat, np.split(VALUES, 16)))
    assert view.groups == (ids.T if axis == "data" else ids).tolist()
    held = {
        d: a for part in tpu.eval("{s.device.id: s.data for s in result.addressable_shards}") for d, a in part.items()
    }
    for group in view.groups:
        for device, block in zip(group, expected(op, [blocks[device] for device in group])):
            np.testing.assert_array_equal(view.before[device], blocks[device])
            np.testing.assert_array_equal(view.after[device], block)
            np.testing.assert_array_equal(held[device], block)
    assert "<img" in view.html()


@pytest.mark.parametrize("spec", ["('data', 'model')", "'model', 'data'"])
def test_over_two_axes(tpu, spec):
    whole = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    tpu.push({"whole": whole})
    for op in ("all_gather", "all_to_all"):  # these move values, and leave the global array as it was
        tpu.collective(op, f"put(whole, {spec})", "data,model", out="result")
        np.testing.assert_array_equal(tpu.pull("result"), whole)
    for op in ("psum", "reduce_scatter"):
        tpu.collective(op, f"put(whole, {spec})", ["data", "model"], out="result")
        total = sum(whole[shard.index] for shard in tpu.sharding(f"put(whole, {spec})").shards)
        np.testing.assert_array_equal(tpu.pull("result"), total)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("psun", "x", "data"), "no collective 'psun'"),
        (("psum", "x", "batch"), "Can't use 'batch' as axes.*data, model"),
        (("psum", "x"), "No axis was named"),
        (("psum", "host", "data"), "not an array on a mesh"),
        (("all_to_all", "x", "data"), r"\[2, 2\] block 4 ways"),
    ],
)
def test_bad_collectives(tpu, args, message):
    with pytest.raises(tpunb.TpunbError, match=message):
        tpu.collective(*args)


def test_bench_sweeps_sizes_and_claims_no_limit_in_a_simulation(tpu, monkeypatch):
    monkeypatch.setattr("tpunb.client.collectives._BENCH_BYTES", [1024, 4096])
    monkeypatch.setattr("tpunb.client.collectives._SLOWEST_SECONDS", 60)
    view = tpu.collective("psum", "mesh", bench=True)
    assert [(t.axis, t.nbytes) for t in view.timings] == [(a, n) for a in ("data", "model") for n in (1024, 4096)]
    assert all(t.bandwidth * t.seconds == pytest.approx(1.5 * t.nbytes) for t in view.timings)
    assert not view.limits and "CPU devices" in view.html()


def test_comms_runs_and_donates_nothing_and_names_the_line(tpu):
    tpu.run(
        "@functools.partial(jax.jit, donate_argnums=0)\ndef centre(a):\n    mean = a.mean(0)\n    return a - mean\nw = x + 0"
    )
    (op,) = (view := tpu.comms("centre(w)")).ops
    assert (op.kind, op.axes, op.nbytes, op.count, op.crosses_hosts) == ("all-reduce", ("data",), 8, 1, True)
    assert op.source.source == "mean = a.mean(0)" and "Estimated for a v6e-16" in repr(view) and "<img" in view.html()
    assert tpu.eval("float(centre(w).sum())") == [0.0] * 4
    assert tpu.comms("(lambda a, *, k: a.sum() * k)(x, k=2)").ops
    with pytest.raises(tpunb.TpunbError, match="`x` is not a call"):
        tpu.comms("x")


def test_comms_of_a_flax_step(tpu):
    tpu.run("from flax import nnx\nclass Net(nnx.Module):\n    def __init__(self): self.w = nnx.Param(x)\nnet = Net()")
    tpu.run("@nnx.jit\ndef total(net): return net.w[...].sum(1)")
    assert bytes_by_kind(tpu.comms("total(net)").ops) == {("all-reduce", ("model",)): 8}


@needs_libtpu
def test_a_plan_carries_specs_over_and_leaves_a_background_run_going(tpu):
    tpu.run("""
from flax import nnx
class Big(nnx.Module):
    def __init__(self): self.w, self.rngs = nnx.Param(jax.ShapeDtypeStruct((2**21, 2**16), jnp.float32, sharding=x.sharding)), nnx.Rngs(0)
@nnx.jit(donate_argnums=0)
def shrink(net, by):
    net.w.set_value(net.w.get_value() * by.sum() * jax.random.uniform(net.rngs()))
big = Big()
""")
    run = tpu.train("for step in tpunb.steps(None): time.sleep(0.05)", background=True)
    plans = tpu.plan("v6e-16,v6e-64,v5p-32", "shrink(big, x[:, :4].repeat(2, 0))", mesh="data=-1,model=4")
    assert run.state == "running" and run.stop().state == "stopped"
    assert [plan.fits for plan in plans] == [False, True, True] and plans.smallest.type.name == "v5p-32"
    assert [plan.memory.arguments // 2**30 for plan in plans] == [32, 8, 32]
    assert plans[1].mesh.shape == {"data": 16, "model": 4} and plans[1].bound == "HBM traffic"
    assert "yes, smallest" in repr(plans) and "too big" in plans.html()


TRAINER = """
import flax.struct, jax, jax.numpy as jnp
class State(flax.struct.PyTreeNode):
    w: jax.Array
    @functools.partial(jax.jit, donate_argnums=0)
    def step(self, branch):
        return State(jax.lax.switch(branch, [square, jnp.sin], self.w))
square = jax.checkpoint(lambda w: w @ w)
"""


@needs_libtpu
def test_a_plan_takes_a_cells_classes_methods_and_wrapped_functions(tpu):
    tpu.run(f"{TRAINER}\nstate = State(jax.ShapeDtypeStruct((512, 512), 'float32'))")
    assert tpu.comms("state.step(0)").flops == 2 * 512**3
    exec(TRAINER, notebook := {"__name__": "__main__", "functools": functools})
    cell = "size = size * 2\nState(jax.ShapeDtypeStruct((size, size), 'float32')).step(0)"
    for plan in tpu.plan("v6e-4", "state.step(0)"), tpunb.plan("v6e-4", cell, variables=notebook | {"size": 256}):
        assert (plan.memory.donated, plan.flops, plan.bounds["compute"]) == (4 * 512**2, 2 * 512**3, 0)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (
            ("v6e-64", "(lambda a: jax.lax.with_sharding_constraint(a, NamedSharding(mesh, P())))(x)"),
            "tied to the live mesh.*%%tpu_plan",
        ),
        (
            ("v6e-64", "jnp.sum(x)", {"data": 2, "model": 4}),
            "needs 8 devices, and a v6e-64 has 64. Try --mesh data=16,model=4",
        ),
        (("v6e-17", "jnp.sum(x)"), "There is no v6e-17"),
    ],
)
def test_bad_plans(tpu, args, message):
    with pytest.raises(tpunb.TpunbError, match=message):
        tpu.plan(*args)


@needs_libtpu
def test_the_cell_form_covers_every_generation():
    call, known = KNOWN["data parallel"]
    plans = tpunb.plan(
        "v4-32,v5e-16,v5p-32,v6e-16,tpu7x-16", f"{PRELUDE}\nassert jax.device_count() == N\n{call}", variables={"N": 16}
    )
    for plan in plans:
        assert plan.fits and bytes_by_kind(plan.ops) == known and plan.flops == 2 * 2 * 128 * 128 * 256
        published = plan.type.generation.hbm_bytes / plan.type.generation.devices_per_chip
        assert 0.9 < plan.hbm_bytes / published < 1.02


REFERENCE = """
import json, jax, numpy as np
from jax.experimental.topologies import get_topology_desc
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(get_topology_desc("v6e:2x2", "tpu").devices), ("d",)), jax.P("d"))
x = jax.ShapeDtypeStruct((2**16, 2**12), "float32", sharding=rows)
m = jax.jit(lambda x: (x @ (x.T @ x), x.sum(0)), donate_argnums=0).lower(x).compile().memory_analysis()
print(json.dumps([m.argument_size_in_bytes, m.temp_size_in_bytes, m.output_size_in_bytes, m.alias_size_in_bytes]))
"""
CELL = """
import jax, jax.numpy as jnp
x = jax.jit(lambda: jnp.ones((2**16, 2**12)), out_shardings=jax.NamedSharding(mesh, jax.P("d")))()
"""


@needs_libtpu
def test_memory_is_the_compilers_and_too_big_is_an_answer():
    output = subprocess.check_output([sys.executable, "-c", REFERENCE], env=os.environ | OFFLINE)
    arguments, temporaries, outputs, donated = json.loads(output.splitlines()[-1])
    plan = tpunb.plan("v6e-4", CELL + "jax.jit(lambda x: (x @ (x.T @ x), x.sum(0)), donate_argnums=0)(x)", "d=4")
    assert plan.memory.temporaries == temporaries and plan.peak_bytes == arguments + temporaries + outputs - donated
    stacked = "jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=200)[0].sum()"
    plan = tpunb.plan("v6e-4", CELL + f"jax.jit(jax.grad(lambda x: {stacked}))(x)", "d=4")
    assert not plan.fits and plan.peak_bytes >= 200 * 2**28 and "too big" in repr(plan)


@needs_libtpu
def test_a_cell_that_fails_or_is_interrupted_leaves_nothing(tmp_path):
    with pytest.raises(tpunb.RemoteError, match=r'(?s)"<plan>", line 2.*1 / 0.*ZeroDivisionError'):
        tpunb.plan("v6e-4", "f = print\n1 / 0\nf()")
    pid = tmp_path / "pid"
    with pytest.raises(KeyboardInterrupt), ctrl_c(lambda: pid.exists() and pid.read_text()):
        tpunb.plan("v6e-4", f"import os, time\nopen('{pid}', 'w').write(str(os.getpid()))\ntime.sleep(600)\nprint()")
    assert not psutil.pid_exists(int(pid.read_text()))


def test_without_libtpu_it_says_what_to_do(monkeypatch):
    monkeypatch.setattr(planning, "has_libtpu", lambda: False)
    with pytest.raises(tpunb.TpunbError, match="needs the TPU compiler.*on the cluster"):
        planning.plan_cell("v6e-4", "f()", None, {}, None)
