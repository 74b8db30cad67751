"""Plans without libtpu, for programs whose memory and work follow from reasoning."""

import pytest

from tests.support import REPOSITORY
from tests.support.programs import KNOWN, PRELUDE, bytes_by_kind
from tpunb.backends.specs import PLAN_TARGET
from tpunb.client.programs.compiling import compiling
from tpunb.model.generations import parse_type
from tpunb.planning.meshes import fit_mesh
from tpunb.planning.records import Indivisible, PlanJob
from tpunb.transport.serialization import pack
from tpunb.views.programs.plan import PlanView

MIB, GIB = 2**20, 2**30
HELPERS = """
import functools
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
x = like((2**15, 4096), "data")  # 128 MiB on a device
both = ("data", "model")
half = jax.ShapeDtypeStruct(x.shape, jnp.bfloat16, sharding=x.sharding)
def sines(x, wrap=lambda f: f):
    return lax.scan(wrap(lambda x, _: (jnp.sin(checkpoint_name(x, "input")), None)), x, length=50)[0].sum()
def kernel(**options):
    def double(given, result): result[...] = 2 * given[...]
    call = lambda x: pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype), name="double", **options)(x)
    return each(lambda x: lax.fori_loop(0, 3, lambda _, x: call(x), x), P("data"), P("data"))
halve = jax.jit(lambda state: jax.tree.map(lambda a: a / 2, state), donate_argnums=0)
offload = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[], names_which_can_be_offloaded=["input"], offload_src="device", offload_dst="pinned_host")
on_host = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding.with_memory_kind("pinned_host"))
def layers(x, weights):
    for w in weights: x = jnp.tanh(x @ w)
    return x.sum()
"""
CALLS = {name: call for name, (call, _) in KNOWN.items()} | {
    "elementwise": "jax.jit(lambda x: jnp.tanh(x * 2 + 1).sum())(x)",
    "stacked": "jax.jit(jax.grad(sines))(x)",
    "stacked bf16": "jax.jit(jax.grad(sines))(half)",
    "offloaded": "jax.jit(jax.grad(lambda x: sines(x, functools.partial(jax.checkpoint, policy=offload))))(x)",
    "from the host": "jax.jit(lambda a, b: jax.device_put(a, x.sharding) + b)(on_host, x)",
    "chain": "jax.jit(layers)(x, [like((4096, 4096))] * 20)",
    "backward": "jax.jit(jax.grad(layers, 1))(x, [like((4096, 4096))] * 20)",
    "branches": "jax.jit(lambda n, x: lax.switch(n, [lambda x: (x @ x.T @ x).sum(), jnp.sum], x))(0, like((8192, 64)))",
    "auto fsdp": "jit(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), both)(like((4096, 256), both), like(x.shape, both))",
    "nearly full": "jax.jit(jax.grad(sines))(like((4 * 2**15, 4096), 'data'))",
    "declared": "kernel(cost_estimate=pl.CostEstimate(10**12, 0, 8))(x)",
    "undeclared": "kernel()(x)",
    "inner donation": "(lambda state, by: (halve(state), by + 1))({'a': x, 'b': half}, by=x)",
    "partial donation": "(lambda state: halve(state['a']))({'a': x, 'b': half})",
    "printing": "jax.jit(lambda x: (jax.debug.print('{}', x.sum()), x + 1)[1])(x)",
    "initialised": "jnp.sum(jax.jit(lambda k: jax.random.normal(k, x.shape), out_shardings=x.sharding)(jax.random.key(0)))",
    "propagated": "jnp.sum(jax.jit(jnp.sin)(x))",
    "filled": "jnp.sum(jnp.zeros((2**12, 2**12), device=x.sharding))",
    "square in place": "jax.jit(lambda a: a @ a, donate_argnums=0)(like((4096, 4096)))",
    "square in a loop": "jax.jit(lambda a: lax.fori_loop(0, 3, lambda _, a: a @ a, a), donate_argnums=0)(like((4096, 4096)))",
    "long sum": "jax.jit(lambda x, ws: sum(x @ w for w in ws))(x, [like((4096, 4096))] * 20)",
    "closed over": "table = np.arange(2.0**21, dtype='float32').reshape(4096, -1)\njax.jit(lambda x: (x @ table).sum())(x)",
    "one row": "jax.jit(lambda a, n: lax.dynamic_update_slice(a, a[:, :1] + 1, (0, n)), donate_argnums=0)(x, 3)",
    "cholesky": "jax.jit(jnp.linalg.cholesky)(like((64, 64)))",
    "by hand": "each(lambda a: jnp.tanh(a @ jnp.ones((4096, 4096))), P(both), P(both))(like(x.shape, both))",
    "partly by hand": """jax.jit(jax.shard_map(
        lambda a: a @ jnp.ones((4096, 4096)), mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}))(x)""",
    "alone": """mesh = jax.sharding.Mesh(mesh.devices.reshape(1, 16), both)
each(lambda a: lax.psum(a, "data"), P("data"), P())(like((8, 8), "data"))""",
    "in place": "(lambda state, how: state.update(w=getattr(jnp, how)(state['w'], state['w'])))({'w': like((512, 512))}, 'dot')",
    "kernel in place": "jax.jit(kernel(input_output_aliases={0: 0}), donate_argnums=0)(x)",
    "update in a branch": """jax.jit(lambda a, go: lax.cond(go, lambda a: a.at[:, 0].set(1), lambda a: 2 * a, a),
        donate_argnums=0)(x, True)""",
    "square in a branch": """jax.jit(lambda a, go: lax.cond(go, lambda a: a @ a, lambda a: a, a),
        donate_argnums=0)(like((4096, 4096)), True)""",
    "transposed": "jax.jit(lambda a: a.T, donate_argnums=0)(like((4096, 4096)))",
    "symmetrised": "jax.jit(lambda a: a + a.T, donate_argnums=0)(like((4096, 4096)))",
    "reversed": "jax.jit(lambda a: 2 * a[::-1], donate_argnums=0)(like((4096, 4096)))",
    "nested branches": """def square(times): return lambda a: functools.reduce(jnp.dot, [a] * (times + 1))
inner = lambda a: lax.cond(a[0, 0] > 0, square(1), square(3), a @ a)
jax.jit(lambda n, a: lax.switch(n, [square(2), inner, square(1)], a) @ a)(0, like((512, 512)))""",
    "unused": "jax.jit(lambda state: state['w'] + 1)({'w': x, 'moments': like((2**17, 4096), 'data')})",
    "flags": "(lambda a, n, train: jax.jit(lambda a, n: a[:, :n], static_argnums=1)(a, n) if train else a)(x, 32, True)",
    "int8": "jax.jit(lambda a: jnp.dot(a, a, preferred_element_type='int32'))(like((64, 64)).update(dtype='int8'))",
    "odd batch": "jax.jit(lambda batch: batch['x'].sum())({'x': like((8, 6), None, 'model')})",
    "odd result": "jit(lambda a: a[:6], 'data')(x)",
    "typo": "jnp.sum(jax.ShapeDtypeStruct((8,), 'float32', sharding=jax.NamedSharding(mesh, P('dat'))))",
    "eager": "jax.set_mesh(mesh)\njnp.sum(jnp.arange(2**30))",
}
NOTEBOOK = f"""
import json, jax, jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec as P
jax.set_mesh(mesh)
cells = json.load(open("{REPOSITORY}/notebooks/05-planning.ipynb"))["cells"]
exec(next("".join(cell["source"][1:]) for cell in cells if "def make_step" in "".join(cell["source"])))
make_step(P("data", None, "model"))(state, batch)
"""


@pytest.fixture(scope="module")
def plans():
    def job(name, type, cell):
        kind = parse_type(type)
        mesh = fit_mesh({"data": -1, "model": min(4, kind.devices)}, kind)
        return PlanJob(name, PLAN_TARGET, kind, mesh, cell=cell, variables=pack({}, ""), is_candidate=True)

    jobs = [job(name, "v6e-16", f"{PRELUDE}{HELPERS}{call}") for name, call in CALLS.items()]
    jobs += [job(type, type, NOTEBOOK) for type in ("v5e-8", "v6e-16", "v5p-32")]
    jobs += [job("half idle", "v6e-32", f"{PRELUDE}{HELPERS}{CALLS['elementwise']}")]
    one = "import jax\njax.jit(lambda a: jax.nn.relu(a @ a) @ a)(jax.ShapeDtypeStruct((4096, 4096), 'float32'))"
    with compiling([[*jobs, job("one chip", "v6e-1", one)]], None, "") as results:
        return {job.id: result if isinstance(result, Exception) else PlanView(result) for job, result in results}


@pytest.mark.parametrize("name", KNOWN)
def test_collectives_are_exact(plans, name):
    assert bytes_by_kind(plans[name].ops) == KNOWN[name][1] and not plans[name].unread


def test_an_array_that_does_not_divide_is_named(plans):
    assert isinstance(plans["odd batch"], Indivisible) and isinstance(plans["odd result"], Indivisible)
    assert "`batch['x']` has the shape [8, 6], and its dimension 1 is split over model" in str(plans["odd batch"])


def test_the_costliest_collective_is_named_where_computing_takes_longer(plans):
    plan = plans["v5p-32"]
    times = [op.seconds * op.count for op in plan.ops]
    assert plan.bound == "compute" and times == sorted(times, reverse=True)
    lead = repr(plan).partition("\n\n")[0]
    assert f"costliest collective is the {plan.ops[0].kind} of {plan.ops[0].shape}" in lead
    assert f"or {times[0] / sum(times):.0%} of the collectives' time" in lead
    assert "On a v5p device, programs may use 95.7 GiB of memory." in repr(plan)


def test_a_sum_over_an_axis_of_one_device_sends_nothing(plans):
    assert plans["alone"].mesh.shape["data"] == 1 and not plans["alone"].ops


def test_a_sum_that_is_then_split_is_a_reduce_scatter(plans):
    whole, axes = 4096 * 256 * 4, ("data", "model")
    assert bytes_by_kind(plans["auto fsdp"].ops) == {("all-gather", axes): whole, ("reduce-scatter", axes): whole // 16}


@pytest.mark.parametrize(
    ("name", "needed"),
    [
        ("stacked", 50 * 128 * MIB),  # a cosine for each turn of the loop
        ("stacked bf16", 50 * 64 * MIB),  # which the CPU's compiler would widen
        ("chain", 2 * 128 * MIB),  # a layer's input and its output
        ("backward", 20 * 128 * MIB),  # each layer's output
        ("branches", 8192 * 8192 * 4),
        ("one chip", 64 * MIB),
        ("square in place", 64 * MIB),  # a product can't overwrite what it reads
        ("square in a loop", 64 * MIB),
        ("square in a branch", 64 * MIB),
        ("transposed", 64 * MIB),  # nor can what reads its elements in another order
        ("symmetrised", 64 * MIB),
        ("reversed", 64 * MIB),
    ],
)
def test_the_range_of_temporaries_holds_what_must_be_stored(plans, name, needed):
    low, high = plans[name].memory.temporaries_range
    assert needed * 0.4 < low <= needed <= high < needed * 2.2


def test_what_is_fused_or_on_the_host_takes_no_room(plans):
    assert plans["elementwise"].memory.temporaries < MIB and plans["elementwise"].memory.arguments == 128 * MIB
    assert plans["offloaded"].memory.temporaries < 5 * 128 * MIB
    assert plans["from the host"].memory.arguments == 128 * MIB


@pytest.mark.parametrize("name", ["kernel in place", "update in a branch"])
def test_what_overwrites_a_donated_array_needs_no_second_one(plans, name):
    assert plans[name].peak_range[1] - 128 * MIB < MIB


def test_only_the_costliest_branch_counts(plans):
    plan, products = plans["nested branches"], (1 + 3) + 1
    assert plan.flops == products * 2 * 512**3
    assert plan.mfu[1] * plan.likely_seconds[0] == pytest.approx(plan.flops / (16 * 918e12))


def test_an_argument_that_is_not_read_takes_its_room(plans):
    assert plans["unused"].memory.arguments == (128 + 512) * MIB and "doesn't read 512 MiB" in repr(plans["unused"])


def test_narrow_products_are_said_to_be_timed_as_bf16(plans):
    assert "timed as bf16" in repr(plans["int8"]) and "timed as bf16" not in repr(plans["chain"])


def test_an_array_that_is_closed_over_counts(plans):
    """Newer releases of JAX pass it as an argument."""
    assert plans["closed over"].memory.peak - 128 * MIB == pytest.approx(8 * MIB, rel=0.2)


def test_a_long_sum_frees_its_terms(plans):
    assert plans["long sum"].memory.temporaries < 4 * 128 * MIB  # of 20 terms


def test_an_update_in_place_moves_only_its_part(plans):
    assert plans["one row"].seconds == pytest.approx(2 * 8192 * 4 / 1640e9, rel=1)


@pytest.mark.parametrize("name", ["by hand", "partly by hand"])
def test_the_mfu_counts_every_part_of_a_shard_map(plans, name):
    plan = plans[name]
    assert plan.mfu[1] * plan.likely_seconds[0] == pytest.approx(2 * 2**15 * 4096**2 / (16 * 918e12))


def test_a_plain_function_may_take_text_and_change_its_arguments(plans):
    assert plans["in place"].flops == 2 * 512**3 and plans["in place"].memory.outputs == MIB
    assert plans["flags"].memory.outputs == 8192 * 32 * 4


def test_a_mesh_that_leaves_devices_idle_is_mentioned(plans):
    assert "uses only 16 of the 32 devices" in repr(plans["half idle"]) and "uses only" not in repr(plans["chain"])


def test_the_largest_temporary_has_its_line(plans):
    largest = plans["stacked"].largest_temporaries[0]
    assert "lax.scan(" in largest.source.source and largest.shape.startswith("f32[50,8192,4096]")


def test_a_capacity_inside_the_range_is_too_close_to_call(plans):
    plan = plans["nearly full"]  # 25 GiB must be stored, of 31.2
    assert plan.fits is None and "too close to call" in plan.title() and "on the way (estimated)" in repr(plan)


def test_notebook_05_agrees_with_libtpu(plans):
    """The figures are those of libtpu 0.0.42.1."""
    for type, milliseconds, bound in (("v6e-16", 434, "collectives over model"), ("v5p-32", 531, "compute")):
        plan = plans[type]
        assert plan.fits and plan.peak_range[0] < 19 * GIB < plan.peak_range[1]
        assert (round(1000 * plan.seconds), plan.bound) == (milliseconds, bound)
    assert plans["v5e-8"].fits is False and plans["v5e-8"].peak_range[0] < 37.6 * GIB < plans["v5e-8"].peak_range[1]


def test_a_tpu_kernel_counts_as_it_declares_or_is_listed(plans):
    declared, undeclared = plans["declared"], plans["undeclared"]
    assert declared.flops == 3 * 10**12 and declared.likely_seconds[0] > 3e12 / 918e12 and not declared.unknown_kernels
    assert undeclared.flops == 0 and undeclared.unknown_kernels[0].startswith("double (plan, line ")
    assert "leaves out double" in repr(undeclared) and "leaves out cholesky" in repr(plans["cholesky"])


def test_donation_inside_a_plain_function_is_counted_or_mentioned(plans):
    assert plans["inner donation"].memory.donated == (128 + 64) * MIB
    assert plans["partial donation"].memory.donated == 0 and "only a part of argument 1" in repr(
        plans["partial donation"]
    )


def test_a_cell_may_print_and_make_its_arguments_but_runs_nothing_on_the_target(plans):
    for name in ("printing", "initialised", "propagated"):
        assert isinstance(plans[name], PlanView), plans[name]
        assert plans[name].memory.arguments == 128 * MIB
    assert all("Nothing can run on the target's devices" in str(plans[name]) for name in ("eager", "filled"))
    assert "dat" in str(plans["typo"]) and "Nothing can run" not in str(plans["typo"])
