"""`%tpu_plan` beside a live slice."""

import functools

import pytest

import tpunb
from tests.support import REPOSITORY
from tests.support.plan_target import job
from tpunb.client.programs.compiling import compile_plans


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
    assert "The smallest that fits is v5p-32" in repr(plans) and "too big" in plans.html()
    assert "the time of its memory traffic alone" in plans.html()


TRAINER = """
import flax.struct, jax, jax.numpy as jnp
class State(flax.struct.PyTreeNode):
    w: jax.Array
    @functools.partial(jax.jit, donate_argnums=0)
    def step(self, branch):
        return State(jax.lax.switch(branch, [square, jnp.sin], self.w))
square = jax.checkpoint(lambda w: w @ w)
"""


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
        (
            ("v6e-64", "(lambda batch: batch.sum())(x)"),
            r"(?s)argument `batch` .* 8 is not a multiple of 16.*grew data from 4 to 16.*--mesh data=-1,model=-1",
        ),
        (("v6e-17", "jnp.sum(x)"), "There is no v6e-17"),
    ],
)
def test_bad_plans(tpu, args, message):
    with pytest.raises(tpunb.TpunbError, match=message):
        tpu.plan(*args)


def test_plans_compile_on_a_host_beside_a_busy_worker(tpu):
    """The compiler is a stand-in, so this needs no libtpu. Orders go down one topic, and news comes up another."""
    tpu.run(f"sys.path.append({str(REPOSITORY)!r})")
    run = tpu.train("time.sleep(600)", background=True)
    plans = compile_plans([job("int(7)"), job("import os\nos.getppid()")], tpu._session)
    assert [plan.memory.arguments for plan in plans] == [7, tpu.info.hosts[0].pid]
    with pytest.raises(tpunb.RemoteError, match="invalid literal"):
        compile_plans([job("int('x')")], tpu._session)
    assert run.state == "running" and run.stop().state == "stopped"
    tpu.run("sys.path.pop();")


def test_a_live_call_is_searched_with_its_specs(tpu):
    tpu.run("wide = jax.ShapeDtypeStruct((4, 2**20), 'float32', sharding=x.sharding)")
    found = tpu.plan("v6e-8", "jnp.sum(wide)", mesh="data=-1,model=-1")
    assert sorted(plan.mesh.shape["data"] for plan in found) == [1, 2, 4] and len(found.ruled_out) == 1
    assert {plan.memory.arguments for plan in found} == {4 * 4 * 2**20 // 8}
