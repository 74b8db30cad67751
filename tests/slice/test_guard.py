"""Divergence is refused, and correct programs are not."""

import re

import numpy as np
import pytest

import tpunb
from tests.support.needs import HAS_FLAX, needs_flax

SETUP = """
from jax.experimental import multihost_utils
total = jax.jit(lambda a: a.sum())
compiled = jax.jit(lambda a: a.sum() + 1).lower(x).compile()
mapped = jax.jit(jax.shard_map(lambda a: jax.lax.psum(a.sum(), ("data", "model")), mesh=mesh,
                               in_specs=P("data", "model"), out_specs=P()))
create = jax.jit(lambda: jax.lax.with_sharding_constraint(jax.random.bits(jax.random.key(0), (8, 8)), x.sharding).sum())
def submesh(*hosts):
    return Mesh(np.array([d for d in jax.devices() if d.process_index in hosts]), ("data",))
"""
if HAS_FLAX:
    SETUP += """
from flax import nnx
import optax
class Model(nnx.Module):
    def __init__(self): self.w = nnx.Param(x + 0)
model = Model()
module_sum = nnx.jit(lambda m: m.w[...].sum())
"""
LAUNCHES = [
    "total(x)",
    "x.sum()",
    "x + 1",
    "mapped(x)",
    "compiled(x)",
    "create()",
    pytest.param("module_sum(model)", marks=needs_flax),
    "multihost_utils.process_allgather(np.ones(2))",
]


@pytest.fixture(autouse=True)
def the_next_collective_is_right(tpu):
    yield
    assert tpu.eval("float(y.sum()), float(x.max()), float(x.sum())") == [(201600.0, 63.0, 2016.0)] * 4


def refused(tpu, code, **options):
    with pytest.raises(tpunb.DivergenceError) as caught:
        tpu.run(code, **options)
    return str(caught.value)


def test_the_quick_hook_works_on_this_jax(tpu):
    assert tpu.info.warnings == ()


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize("before", [0, 30])
def test_a_launch_on_one_host_is_refused(tpu, launch, before):
    report = refused(tpu, f"for i in range({before} + (host == 0)):\n    {launch}")
    assert "host 0: about to run" in report and f"line 2: {launch}" in report
    assert "hosts 1-3: finished the cell" in report


def test_a_launch_while_outputs_are_put_together_does_not_cost_a_step_its_vote(tpu):
    tpu.run("""
@jax.tree_util.register_pytree_node_class
class Noisy:
    def __init__(self, a): self.a, self.local = a, jnp.ones(2) + 1
    def tree_flatten(self): return (self.a,), None
    @classmethod
    def tree_unflatten(cls, _, children): return cls(*children)
noisy = jax.jit(lambda a: Noisy(a + 1))
""")
    assert "host 0: about to run" in refused(tpu, "for _ in range(3 + (host == 0)): noisy(x)")


def test_the_thousandth_call(tpu):
    refused(tpu, "done = 0\nfor i in range(1000 - (host == 2)):\n    r = total(x); done += 1")
    assert tpu.eval("done, float(r)") == [(999, 2016.0)] * 4


@pytest.mark.parametrize("stray", ["s = x.sum()", "print(x.sum())", "s = via(x)"])
def test_a_stray_sum_never_pairs_with_the_next(tpu, stray):
    tpu.run("s = t = None\ndef via(a): return a.sum()")
    report = refused(tpu, f"if jax.process_index() == 0: {stray}\nt = {'via(y)' if 'via' in stray else 'y.sum()'}")
    assert "different lines" in report and "line 1: if jax" in report and "line 2: t =" in report
    assert tpu.eval("s, t") == [(None, None)] * 4


def test_hosts_0_alone(tpu):
    assert "hosts 1-3: not running this cell" in refused(tpu, "s = x.sum()", hosts="0")


@pytest.mark.parametrize(
    "code",
    [
        "jax.jit((lambda a: a.sum()) if host else (lambda a: a.max()))(x)",
        "total(put(np.ones((8, 8 if host else 16), np.float32), 'data'))",
        "jax.jit(lambda a: a.sum() * (1.0 + (host == 0)))(x)",
        "c = np.ones((64, 64), np.float32); c[40, 40] += host == 0; jax.jit(lambda a: (a.sum() * c).max())(x)",
        "m = Mesh(mesh.devices[::1 if host else -1], mesh.axis_names); total(put(np.ones(8), 'data', mesh=m))",
    ],
)
def test_different_programs(tpu, code):
    report = refused(tpu, code)
    assert "different programs" in report
    assert re.search(r"(?s)host 0: about.*hosts 1-3: about|\n`host` is 0 on host 0|\n`c` holds different", report)


def test_a_constant_that_differs_is_named(tpu):
    report = refused(tpu, "rate = 0.2 if host else 0.1\njax.jit(lambda a: rate * a.sum())(x)")
    assert "\n`rate` is 0.1 on host 0 and 0.2 on hosts 1-3.\n" in report


PARTITIONED = """
from jax.experimental.custom_partitioning import custom_partitioning
def partitioned(factor):
    twice = custom_partitioning(lambda a: a * 2)
    split = lambda mesh, given, result: (mesh, lambda a: a * factor, result.sharding, (given[0].sharding,))
    twice.def_partition(split, sharding_rule="i j -> i j")
    return twice
"""
PRIVATE = {
    "a partitioner's address": f"{PARTITIONED}r = jax.jit(partitioned(2))(x); r = r.sum()",
    "an inspector's address": "r = jax.jit(lambda a: (jax.debug.inspect_array_sharding(a, callback=id), 2 * a.sum())[1])(x)",
    "a callback's address": "r = 2 * jax.jit(lambda a: (jax.debug.callback(id, a.max()), a.sum())[1])(x)",
    "a directory for dumps": "r = jax.jit(lambda a: 2 * a.sum(), compiler_options={'xla_dump_hlo_module_re': f'{host}'})(x)",
    "an address in a key": "k = type('Key', (), {})(); r = jax.jit(lambda d: {k: 2 * d[k].sum()})({k: x})[k]",
    "a function's name": "f = lambda a: 2 * a.sum(); f.__name__ = f'on_{host}'; r = jax.jit(lambda a: jax.jit(f)(a))(x)",
    "a scope's name": "r = jax.jit(jax.named_scope(f'on_{host}')(lambda a: 2 * a.sum()))(x)",
}


@pytest.mark.parametrize("case", PRIVATE)
def test_what_is_private_to_a_process_is_no_difference(tpu, case):
    are_names_in_fingerprints = tpu.pull("jax.config.jax_traceback_in_locations_limit == 0")
    if are_names_in_fingerprints and case in ("an address in a key", "a function's name", "a scope's name"):
        assert "different programs" in refused(tpu, PRIVATE[case])  # this JAX would hang
    else:
        tpu.run(PRIVATE[case])
        assert tpu.pull("r") == 4032


def test_hosts_must_partition_an_operation_alike(tpu):
    assert "different programs" in refused(tpu, f"{PARTITIONED}jax.jit(partitioned(2 + host))(x)")


def test_fingerprints_are_compared_where_a_chip_would(tpu):
    tpu.run("""
from unittest import mock
from tpunb.backends.jax.guard import locations, programs
from tpunb.process.patches import Patches
def fresh(): return jax.jit(lambda a: (a * 5).sum())
def compile_from_other_lines():
    function = fresh()
    if host: function.lower(x).compile()
    return float(function(x))
chip = mock.patch.object(programs, "fingerprints_must_match", lambda: True)
differ = locations.are_in_fingerprints()
""")
    if tpu.pull("differ"):
        assert "different programs" in refused(tpu, "with chip: compile_from_other_lines()")
    tpu.run("""
patches, limit = Patches(), jax.config.jax_traceback_in_locations_limit
if differ: locations.make_alike(patches, in_programs=True)
try:
    with chip: r = compile_from_other_lines()
finally:
    patches.undo(), jax.config.update("jax_traceback_in_locations_limit", limit)
""")
    assert tpu.eval("r") == [10080.0] * 4


def test_an_array_moves_between_two_meshes_of_one_host(tpu):
    tpu.run("""
a = put(np.arange(8.0), "data", mesh=submesh(0))
b = jax.device_put(a, NamedSharding(Mesh(submesh(0).devices[::-1], ("back",)), P("back")))
""")
    assert tpu.eval("np.asarray(b).tolist()", "0") == [list(range(8))]


def test_a_copy_to_other_hosts_needs_both_sides(tpu):
    tpu.run("from unittest import mock\na = put(np.arange(8.0), 'data', mesh=submesh(0))")
    as_on_a_tpu = "with mock.patch('jax._src.dispatch._is_supported_cross_host_transfer', return_value=True):"
    report = refused(tpu, f"{as_on_a_tpu}\n    if host == 0: jax.device_put(a, NamedSharding(submesh(1), P('data')))")
    assert "the copy of a float32[8] from host 0 to host 1" in report


def test_an_error_is_the_headline_and_the_waiting_a_footnote(tpu):
    with pytest.raises(tpunb.RemoteError) as caught:
        tpu.run("if host == 2: raise OSError('bad shard')\nx.sum()")
    lines = str(caught.value).splitlines()
    assert lines[0] == "OSError: bad shard" and lines[-1].startswith("(Hosts 0-1,3 stopped before")
    assert caught.value.hosts == (2,)


@pytest.mark.parametrize("launch", ["total", "compiled"])
def test_an_argument_deleted_on_one_host_fails_before_the_others_launch(tpu, launch):
    with pytest.raises(tpunb.RemoteError, match="deleted"):
        tpu.run(f"z = x + 0\nfor i in range(3):\n    if i == 2 and host == 1: z.delete()\n    {launch}(z)")


@pytest.mark.parametrize("use", ["bump(old, x)", "bump(new, old)"])
def test_reusing_a_donated_array_is_an_error_and_not_a_crash(tpu, use):
    tpu.run("bump = jax.jit(lambda a, b: a + b.sum(), donate_argnums=0); new = x + 0")
    with pytest.raises(tpunb.RemoteError, match="(?s)deleted.*`old` holds a buffer that was donated"):
        tpu.run(f"for _ in range(3): old, new = new, bump(new, x)\n{use}")


def test_a_refused_donation_leaves_the_weights(tpu):
    tpu.run("w = x + 0; step = jax.jit(lambda w: w + w.sum() * 0 + 1, donate_argnums=0)")
    refused(tpu, "for i in range(5 + (host == 1)):\n    w = step(w)")
    np.testing.assert_array_equal(tpu.pull("w"), np.arange(64).reshape(8, 8) + 5)


def test_catching_the_refusal_does_not_let_a_later_launch_pair_up(tpu):
    refused(
        tpu,
        "r = None\nfor a in [x, y][host > 0:]:\n    try:\n        if a is x: a.max()\n        else: r = a.sum()\n    except Exception: pass",
    )
    assert tpu.eval("r") == [None] * 4


def test_a_busy_host_does_not_hold_up_the_report(tpu):
    report = refused(tpu, "if host == 3: time.sleep(600)\nif host == 0: x.sum()")
    assert "host 3: still busy, and was stopped" in report


def test_a_cycle_is_refused(tpu):
    tpu.run("pairs = {p: put(np.ones(8), 'data', mesh=submesh(*p)) for p in [(0, 1), (1, 2), (0, 2)]}")
    assert "cycle" in refused(tpu, "if host < 3: total(pairs[[(0, 1), (1, 2), (0, 2)][host]])")


def test_no_guard_allows_one_call_in_two_branches_without_recompiling(tpu):
    code = "if host:\n    r = total(x)\nelse:\n    r = total(x)"
    refused(tpu, code)
    tpu.run(
        "compiles = []\njax.monitoring.register_event_duration_secs_listener(lambda name, *a, seen=compiles, **k: seen.append(name))"
    )
    tpu.run(code, guard=False)
    assert tpu.eval("float(r), compiles") == [(2016.0, [])] * 4


def test_a_program_first_traced_in_a_refused_cell_works_afterwards(tpu):
    refused(tpu, "if host == 0: jnp.cumsum(x, 0).min()")
    tpu.run("\n\nr = jnp.cumsum(x, 0).min()")
    assert tpu.eval("float(r)") == [0.0] * 4


@needs_flax
def test_an_nnx_and_optax_loop_matches_numpy(tpu):
    tpu.run("""
model = Model()
optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
@nnx.jit(donate_argnums=(0, 1))
def train(model, optimizer):
    optimizer.update(model, nnx.grad(lambda m: (m.w[...] ** 2).sum())(model))
for _ in range(40): train(model, optimizer)
optimizer.update(model, nnx.grad(lambda m: (m.w[...] ** 2).sum())(model))
""")
    np.testing.assert_allclose(tpu.pull("model.w[...]"), np.arange(64).reshape(8, 8) * 0.8**41, rtol=1e-4)


@needs_flax  # Orbax comes with it
def test_orbax_saves(tpu, tmp_path):
    tpu.run(f"""
import orbax.checkpoint as ocp
with ocp.CheckpointManager("{tmp_path}/managed") as manager:
    for step in range(2):
        manager.save(step, args=ocp.args.StandardSave({{"x": x * step}}))
        x.sum()
    manager.wait_until_finished()
    back = manager.restore(1, args=ocp.args.StandardRestore({{"x": y}}))
ocp.Checkpointer(ocp.StandardCheckpointHandler()).save("{tmp_path}/plain", {{"x": x}})
""")
    assert tpu.pull("back['x']").sum() == 2016


def test_callbacks_threads_submeshes_and_local_work(tpu, capsys):
    tpu.run("""
from concurrent.futures import ThreadPoolExecutor
@jax.jit
def noisy(a):
    jax.debug.print("total {}", a.sum())
    double = lambda part: jax.pure_callback(lambda v: 2 * v, jax.ShapeDtypeStruct(part.shape, part.dtype), part)
    return jax.shard_map(double, mesh=mesh, in_specs=x.sharding.spec, out_specs=x.sharding.spec, check_vma=False)(a).sum()
results = [float(noisy(x)) for _ in range(3)]
jax.effects_barrier()
rows = NamedSharding(mesh, P("data"))
with ThreadPoolExecutor(1) as pool:
    batch = pool.submit(jax.make_array_from_process_local_data, rows, np.full((2, 3), host, np.float32))
    results.append(float(total(batch.result())))
for pair in [(0, 1), (1, 2), (2, 3)]:
    if host in pair: part = float(total(put(np.ones(8), "data", mesh=submesh(*pair))))
results.append(part)
for _ in range(host): jnp.ones(3).sum(), total(put(np.ones(4), "data", mesh=submesh(host)))
""")
    assert tpu.eval("results") == [[4032.0, 4032.0, 4032.0, 36.0, 8.0]] * 4
    assert "total 2016" in capsys.readouterr().out


def test_a_compilation_cache_warm_on_one_host_only(tpu, tmp_path):
    tpu.run(f"""
from jax.experimental.compilation_cache import compilation_cache
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
compilation_cache.reset_cache(); compilation_cache.set_cache_dir(f"{tmp_path}/{{host}}")
def fresh(): return jax.jit(lambda a: (a * 3).sum())
fresh()(x)
""")
    assert len({entry.parent for entry in tmp_path.glob("*/*")}) == 1  # only the coordinator's process writes
    tpu.run("\nr = fresh()(x)\ncompilation_cache.set_cache_dir(None); compilation_cache.reset_cache()")
    assert tpu.eval("float(r)") == [6048.0] * 4


def test_a_signal_handler_that_raises_during_a_vote_spoils_no_later_cell(tpu):
    with pytest.raises(tpunb.RemoteError, match="TimeoutError: too slow") as caught:
        tpu.run("""
import signal
def give_up(*_): raise TimeoutError("too slow")
x.sum(), y.sum()
signal.signal(signal.SIGALRM, give_up)
if host == 0: signal.setitimer(signal.ITIMER_REAL, 0.2)
else: time.sleep(0.6)
x.sum()
""")
    assert caught.value.hosts == (0,)
    for _ in range(3):
        assert tpu.eval("float(y.sum()), float(x.sum())") == [(201600.0, 2016.0)] * 4


def test_a_launch_takes_one_vote_and_so_does_a_step(tpu):
    tpu.run("""
guard = tpunb.runtime.context.require_runtime("").guard
def votes(body):
    before = guard._channel._sequence
    body()
    return guard._channel._sequence - before
total(x), x + 1;
""")
    assert tpu.eval("votes(lambda: [x + 1 for _ in range(50)])") == [50] * 4
    # The first steps and the last have a vote of their own, and so does a step that a busy machine has made slow.
    assert all(50 < count < 65 for count in tpu.eval("votes(lambda: [total(x) for _ in tpunb.steps(50)])"))


def test_an_extra_launch_in_a_step_never_pairs_with_the_next_steps(tpu):
    code = "for step in tpunb.steps(20):\n    for _ in range(1 + (step == 10 and host == 1)): total(x)"
    assert "host 1: about to run" in refused(tpu, code)
