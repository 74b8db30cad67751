"""The guard compares what programs are given: arrays by where they came from, and replicas by what they hold."""

import re

import numpy as np
import pytest

import tpunb
from tests.support.needs import needs_flax
from tests.support.slices import BLOCKS

SETUP = f"""
{BLOCKS}
total = jax.jit(jnp.sum)
scaled = jax.jit(lambda a, lr: (a * lr).sum())
replicated, rows = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
local = jax.make_array_from_process_local_data
"""
X = np.arange(64.0).reshape(8, 8)


@pytest.fixture(autouse=True)
def the_next_collective_is_right(tpu):
    yield
    assert tpu.eval("float(y.sum()), float(x.max())") == [(201600.0, 63.0)] * 4


def refused(call, *args, **options):
    with pytest.raises(tpunb.DivergenceError) as caught:
        call(*args, **options)
    return str(caught.value)


def failure(tpu, code):
    with pytest.raises(tpunb.RemoteError) as caught:
        tpu.run(code)
    return str(caught.value)


def repair_line(message):
    return re.search(r"^    %tpu (.*)$", message, re.MULTILINE)[1]


@pytest.mark.parametrize("warm_up", ["", "total(x), total(x)"])
def test_different_arrays_are_refused_with_the_lines_that_made_them(tpu, warm_up):
    tpu.run(f"a = x + 1\nb = x * 100\n{warm_up};")
    report = refused(tpu.run, "s = float(total(b if host else a))")
    assert report.startswith(
        "Argument 1 of sum(float32[8,8]) is not the same array on all hosts: host 0 has `a`, hosts 1-3 have `b`."
    )
    assert re.search(r"host 0: the result of add.*\n.*line 1: a = x \+ 1", report)
    assert re.search(r"hosts 1-3: the result of multiply.*\n.*line 2: b = x \* 100", report)


@pytest.mark.parametrize(
    "pair",
    [
        "x, y",
        "x * 2, x * 3",
        "[jax.jit(lambda a: a + jax.lax.rng_uniform(0.0, 1.0, a.shape))(x) for _ in range(2)]",
        "[put(np.full((8, 8), n, np.float32), 'data') for n in (1, 2)]",
        "[jax.device_put(np.full((8, 8), n, np.float32), rows) for n in (1, 2)]",
        "[put(np.full(8, n, np.float32)) for n in (1, 2)]",
        "jax.jit(lambda a: (a + 1, a + 2))(x)",
        "jax.jit(lambda a: (a + a.sum(), a - a.sum()))(x)",
        "[v + v.sum() for v in (x, y)]",
        "[jax.device_put(v, NamedSharding(blocks, P('model'))) for v in (x, y)]",
        "[jax.new_ref(v)[...] for v in (x, y)]",
    ],
)
def test_no_two_arrays_pass_for_each_other(tpu, pair):
    tpu.run(f"a, b = {pair}")
    code = "(a if host == 2 else b).sum()" if "np.full(8," not in pair else "(x * (a if host == 2 else b)).sum()"
    report = refused(tpu.run, code)
    assert report.startswith("Argument ") and ("hosts 0-1,3 have `b`, host 2 has `a`" in report or "replicas" in report)


@pytest.mark.parametrize("calls_before", [0, 3])
def test_a_number_that_differs_is_refused_with_its_values(tpu, calls_before):
    report = refused(
        tpu.run, f"for i in range({calls_before} + 1): scaled(x, 1.0 + (host > 0) * (i == {calls_before}))"
    )
    assert "`lr`" in report and "is 1.0 on host 0 and 2.0 on hosts 1-3." in report
    assert "--trust-replicas" in report and "tpunb.broadcast" in report


@pytest.mark.parametrize(
    "value",
    [
        "np.arange(8.0) + (host == 3)",
        "jnp.arange(8.0) + (host == 3)",
        "np.float32(host)",
        "host == 1",
        "jnp.int32(host)",
    ],
)
def test_any_value_of_a_hosts_own_is_a_replica(tpu, value):
    assert "`lr`" in refused(tpu.run, f"scaled(x, {value})")


def test_replicas_that_differ_are_refused_wherever_they_go(tpu, tmp_path):
    tpu.run("\nr = local(replicated, np.full(8, 1.0 + host))")
    report = refused(tpu.run, "(x * r).sum()")
    assert "has replicas that differ" in report and "line 2: r = local(replicated" in report
    for leave in (lambda: tpu.pull("{'r': r}"), lambda: np.asarray(tpu.ref("r"))):
        report = refused(leave)
        assert "has replicas that differ" in report and "line 2: r = local(replicated" in report
    assert [value[0] for value in tpu.eval("r")] == [1, 2, 3, 4]  # which mixes nothing
    assert "Replicas of r[:] disagree" in repr(tpu.inspect("r"))


def test_hosts_that_share_a_shard_must_give_it_the_same_data(tpu):
    tpu.run("shared = NamedSharding(blocks, P('data'))\ngood = local(shared, np.full(4, host // 2, np.float32))")
    assert tpu.eval("float((good * 2).sum())") == [8.0] * 4
    tpu.run("bad = local(shared, np.full(4, host, np.float32))")
    assert "has replicas that differ" in refused(tpu.run, "bad.sum()")
    assert "has replicas that differ" in refused(tpu.run, "(bad * 2 + good).sum()")
    assert "has replicas that differ" in refused(tpu.pull, "bad")


def test_a_difference_in_a_long_loop_is_refused_when_it_comes(tpu):
    code = "w = x + 1\nfor i in range(20):\n    w = w + (0.5 if host == 1 and i == 7 else 0.0)"
    assert re.search(r"is 0.0 on hosts 0,2-3 and 0.5 on host 1.*\n.*\n.*line 3: w = w \+", refused(tpu.run, code))
    np.testing.assert_array_equal(tpu.pull("w"), X + 1)


TEAR = "new = w * 2\nif host == 1: raise ValueError('bad batch')\nw = new"


def test_a_torn_variable_is_named_refused_and_repaired(tpu):
    tpu.run("w = x + 1")
    message = failure(tpu, TEAR)
    assert message.startswith("ValueError: bad batch") and "`w` now differs between hosts" in message
    assert message.count("now differs") == 1
    handle = tpu.ref("w")
    uses = [
        lambda: tpu.run("w.sum()"),
        lambda: tpu.pull("w"),
        lambda: tpu.eval("[w]"),
        lambda: tpu.run("w"),
        lambda: tpu.inspect("w"),
        lambda: handle[2:6],
        lambda: tpu.per_shard("out = w + 1", inputs=["w"], outputs=["out"]),
    ]
    for use in uses:
        assert repair_line(refused(use)) == "w = new"
    tpu.run(repair_line(message))
    np.testing.assert_array_equal(tpu.pull("w"), (X + 1) * 2)


@needs_flax
def test_a_torn_model_is_not_saved(tpu, tmp_path):
    tpu.run(f"""
from flax import nnx
class Model(nnx.Module):
    def __init__(self): self.w = nnx.Param(x + 0)
model = Model()
new = model.w[...] * 2
checkpoints = tpunb.Checkpoints("{tmp_path}")
""")
    assert "`model` now differs" in failure(tpu, "if host == 3: raise OSError\nmodel.w.set_value(new)")
    assert "`state['w']" in refused(tpu.run, "checkpoints.save(0, nnx.state(model))")
    assert not list(tmp_path.iterdir())
    tpu.run(f"import orbax.checkpoint as ocp\nmanager = ocp.CheckpointManager('{tmp_path}')")
    for save in (
        f"ocp.PyTreeCheckpointer().save('{tmp_path}/own', nnx.state(model))",
        "manager.save(0, args=ocp.args.StandardSave(nnx.state(model)))",
    ):
        assert re.match(r"`model.* of Orbax's save, is not the same array", refused(tpu.run, save))
    assert not list(tmp_path.iterdir())


def test_an_error_on_all_hosts_tears_nothing(tpu):
    assert "differs" not in failure(tpu, "w = x + 1\nw = w * 2\nraise ValueError")


@pytest.mark.parametrize("step", ["jnp.log(w - 3)", "jnp.log(w - 3 + 0 * w.sum())"])
@pytest.mark.parametrize("options", ["", ", donate_argnums=0"])
def test_a_nan_on_one_host_is_the_headline(tpu, step, options):
    tpu.run(f"step = jax.jit(lambda w: {step}{options})\nw = x + 1")
    message = failure(tpu, "with jax.debug_nans(True):\n    w = step(w)")
    assert message.startswith("FloatingPointError: invalid value (nan)") and "[host 0]" in message
    if not options:
        assert repair_line(refused(tpu.run, "w.sum()")) == repair_line(message) == "w = x + 1"


def test_per_host_keys_pass_with_one_warning_if_replicas_are_trusted(tpu, capsys):
    tpu.run("drop = jax.jit(lambda a, key: a * jax.random.bernoulli(key, 0.5, a.shape))\nkey = jax.random.key(host)")
    code = "for _ in range(3):\n    kept = drop(x, key)\n    s = kept.sum()"
    assert "--trust-replicas" in refused(tpu.run, code)
    tpu.run(code, trust_replicas=True)
    assert capsys.readouterr().err.count("Warning: the hosts gave different values") == 1
    assert tpu.pull("kept").sum() == tpu.pull("s") == tpu.pull("kept.sum()")
    assert "not the same array" in refused(tpu.run, "total(y if host else x)", trust_replicas=True)


def test_what_an_unguarded_cell_made_is_not_held_against_it(tpu):
    tpu.run(
        "if host: b = local(rows, np.ones((2, 8)))\nelse: b = local(rows, np.zeros((2, 8)))\nc = x * host", guard=False
    )
    assert tpu.eval("float(b.sum()), float(c.sum())") == [(48.0, (X * np.repeat(range(4), 2)[:, None]).sum())] * 4


def test_prefetch_threads_of_different_depths_raise_no_alarm(tpu):
    tpu.run("""
import queue
ready, mean = queue.Queue(1 + 2 * host), put(np.float32(1))
def fill():
    for n in range(12): ready.put(local(rows, np.full((2, 8), n + host, np.float32)) - mean)
threading.Thread(target=fill).start()
sums = []
""")
    for guard in (True, False, True):
        tpu.run("for _ in range(4):\n    last = ready.get()\n    sums.append(float(total(last)))", guard=guard)
    assert tpu.eval("sums") == [[16.0 * (4 * n + 6 - 4) for n in range(12)]] * 4


def test_arrays_on_some_hosts_are_told_apart_in_a_cell_for_those_hosts(tpu):
    tpu.run(
        "pair = Mesh(mesh.devices[:2], mesh.axis_names)\na, b = (put(np.full(8, n), 'data', mesh=pair) for n in (1, 2))",
        "0-1",
    )
    assert "not the same array" in refused(tpu.run, "total(a if host else b)", "0-1")


def test_batches_have_their_own_names_from_the_start(tpu):
    tpu.run("a, b = tpunb.shard_batches([np.ones((2, 8)), np.zeros((2, 8))], rows)")
    assert "not the same array" in refused(tpu.run, "total(a if host else b)")


def test_weights_from_a_file_and_python_numbers_raise_no_alarm(tpu, tmp_path):
    np.savez(tmp_path / "weights.npz", w=X, b=np.arange(8.0))
    tpu.run(f"""
stored = np.load("{tmp_path}/weights.npz")
params = {{"w": jax.device_put(stored["w"], rows), "b": local(replicated, stored["b"])}}
step = jax.jit(lambda p, n, lr: {{"w": p["w"] - lr * n * p["w"].mean(), "b": p["b"] + lr}}, donate_argnums=0)
for n in range(5): params = step(params, n, 0.1 / (n + 1))
""")
    w = X
    for n in range(5):
        w = w - 0.1 / (n + 1) * n * w.mean()
    np.testing.assert_allclose(tpu.pull("params")["w"], w, rtol=1e-4, atol=1e-4)


def test_a_ref_changes_on_all_hosts_or_on_none(tpu):
    tpu.run("ref = jax.new_ref(x)")
    assert "differs" not in failure(tpu, "ref[...] += 1\nif host == 2: raise KeyError\nref[...] += 1")
    np.testing.assert_array_equal(tpu.pull("ref[...]"), X + 1)


def test_gradients_pmap_and_multihost_utils_raise_no_alarm(tpu):
    tpu.run("""
from jax.experimental import multihost_utils
gradient = jax.grad(lambda a, key: (a * a).sum() + jax.random.normal(key))(x, jax.random.key(0))
summed = jax.pmap(lambda part: jax.lax.psum(part, "i"), "i")(np.full(4, host, np.float32))
first = multihost_utils.broadcast_one_to_all(np.float32(host + 5))
joined = multihost_utils.host_local_array_to_global_array(np.full(2, host, np.float32), mesh, P("data"))
""")
    np.testing.assert_array_equal(tpu.pull("gradient"), 2 * X)
    assert tpu.eval("float(np.asarray(summed)[0]), float(first), float(joined.sum())") == [(24.0, 5.0, 12.0)] * 4
