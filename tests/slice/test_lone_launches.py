"""A program that only some hosts ask for runs on their own devices if it can, and is refused otherwise.

The simulated chips fail any cell in which hosts launch different programs, so each test checks that too.
"""

import numpy as np
import pytest

import tpunb
from tests.support.needs import needs_flax

SETUP = """
loss, key = x.sum(), jax.jit(jax.random.key, out_shardings=NamedSharding(mesh, P()))(7)
columns = put(np.arange(8, dtype=np.float32), "model")  # every host has all of it
explicit = jax.make_mesh((4, 4), ("data", "model"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
bump = jax.jit(lambda a: a + 1, donate_argnums=0)
"""


@pytest.fixture(autouse=True)
def the_next_launches_are_right(tpu):
    yield
    assert tpu.eval("float(((loss / 2) * x).sum())") == [1008.0 * 2016] * 4


def refused(call, *args, **options):
    with pytest.raises(tpunb.DivergenceError) as caught:
        call(*args, **options)
    return str(caught.value)


def test_one_host_may_compute_on_what_it_has_whole(tpu):
    import jax

    expected = {
        "loss / 2": 1008,
        "jnp.exp(loss / 2016) + loss * (1 + host)": np.e + 2016,
        "jnp.mean(np.ones(3)) + jnp.zeros(())": 1,
        "bump(loss)": 2017,  # which must leave the others' `loss` as it is
        "jax.grad(lambda a: a * a)(loss)": 4032,
        "jax.random.normal(jax.random.split(key)[1])": jax.random.normal(jax.random.split(jax.random.key(7))[1]),
        "jax.jit(lambda a: jax.lax.with_sharding_constraint(a + 1, loss.sharding))(loss)": 2017,
        "jax.vmap(jnp.abs)(-columns) * 2": [0, 2],  # its first shard
    }
    lone = f"if host == 0: got = [{', '.join(expected)}]"
    tpu.run(f"with jax.set_mesh(mesh):\n    for _ in range(3):\n        {lone}")
    for got, value in zip(tpu.eval("[one.addressable_data(0) for one in got]", "0")[0], expected.values(), strict=True):
        np.testing.assert_allclose(got, value, rtol=1e-6)
    tpu.run(
        f"bump = jax.jit(bump)  # which donates nothing\nwith jax.set_mesh(mesh): together = [{', '.join(expected)}]"
    )
    kinds = "[(one.aval, one.sharding, one.committed) for one in {}]".format
    assert tpu.eval(f"{kinds('got')} == {kinds('together')}", "0") == [True]
    tpu.run(
        "with jax.set_mesh(explicit):\n    one = jnp.ones(3)\n    if host == 2: got = float((one.sum() + 1) * one[0])"
    )
    assert tpu.eval("got", "2") == [4.0]


@pytest.mark.parametrize("loggers", ["[0]", "[3]", "[1, 2, 3]"])
@pytest.mark.parametrize("loop", ["range(5)", "tpunb.steps(5)"])
def test_logging_among_launches_that_all_hosts_make(tpu, loggers, loop):
    tpu.run(f"""
count, logged = loss * 0, []
for _ in {loop}:
    if host in {loggers}: logged.append(float(count / 2))
    count = count + 1
    count = count + 1
    if host in {loggers}: logged.append(float(count * 2 + 1))
""")
    logged = [value for step in range(5) for value in (step, 4 * step + 5)]
    assert tpu.eval("logged") == [logged if host in eval(loggers) else [] for host in range(4)]
    assert tpu.eval("float((count * x).max())") == [630.0] * 4


@needs_flax
def test_one_host_may_compute_metrics_and_schedules(tpu):
    tpu.run("""
import optax
from flax import nnx
metrics, schedule = nnx.MultiMetric(loss=nnx.metrics.Average("loss")), optax.linear_schedule(1.0, 0.0, 10)
with jax.set_mesh(mesh):
    for step in range(4):
        metrics.update(loss=(x * step).sum())
        if host == 0: got = float(metrics.compute()["loss"]), float(schedule(step))
""")
    assert tpu.pull("got") == pytest.approx((2016 * 1.5, 0.7))


def test_each_host_may_fold_its_own_number_into_a_common_key(tpu):
    import jax

    tpu.run("own = jax.random.fold_in(key, host)\ndrawn = float(jax.random.uniform(own))")
    assert tpu.eval("drawn") == [jax.random.uniform(jax.random.fold_in(jax.random.key(7), n)) for n in range(4)]
    for use in (lambda: tpu.run("x * jax.random.uniform(own)"), lambda: tpu.pull("jax.random.uniform(own)")):
        assert "was computed from values that differ" in refused(use)


def test_an_array_that_each_host_has_computed_alone_is_the_same_array(tpu):
    tpu.run("for turn in range(4):\n    if host == turn: half = loss / 2\n    tpunb.barrier()")
    assert tpu.eval("float((half * x).max())") == [1008.0 * 63] * 4
    tpu.run("if host == 0: half = half / 2")
    assert "not the same array" in refused(tpu.pull, "half")


@pytest.mark.parametrize(
    "launch",
    [
        "x * 2",
        "jax.jit(lambda: jnp.zeros((8, 8)), out_shardings=x.sharding)()",
        "jax.jit(lambda a: (jax.debug.print('{}', a), a + 1))(loss)",
        "ref[...] += 1",
    ],
)
def test_any_other_lone_launch_is_refused_with_its_line(tpu, launch):
    tpu.run("ref = jax.new_ref(loss)")
    report = refused(tpu.run, f"pass\nif host == 0: {launch}")
    assert f"line 2: if host == 0: {launch}" in report and "compute on all hosts" in report


def test_a_hosts_own_value_is_not_joined_with_the_others_shards(tpu, capsys):
    tpu.run("w = x + 0")
    tpu.protect("w")
    try:
        tpu.run("if host: w = jnp.ones((8, 8))")
        assert "it differs between the hosts" in capsys.readouterr().err
        assert "hosts 1-3: a value that spans no other host" in refused(tpu.inspect, "w")
        assert "is not the same array" in refused(lambda: tpu.ref("w")[1:7])
        tpu.undo("w")
    finally:
        tpu.protect(off=True)
    np.testing.assert_array_equal(tpu.pull("w"), np.arange(64).reshape(8, 8))


def test_one_call_is_not_lone_on_some_hosts_and_common_on_others(tpu):
    assert "different programs" in refused(tpu.run, "(put(np.ones((8, 8), np.float32)) if host else x).sum()")


def test_a_cell_for_some_hosts(tpu):
    tpu.run("half = float(loss / 2)", "1-2")
    assert tpu.eval("half", "1-2") == [1008.0] * 2
    assert "not running this cell" in refused(tpu.run, "x * 2", "1-2")


def test_hosts_go_no_further_than_one_that_has_failed(tpu, capsys):
    with pytest.raises(tpunb.RemoteError, match="bad batch") as caught:
        tpu.run("""
count = loss * 0
try:
    if host == 0: print(float(loss / 2))
    if host == 1: raise ValueError("bad batch")
    count = count + 1
finally:
    if host == 0: print(float(loss / 4))
""")
    assert "differs" not in str(caught.value) and tpu.eval("float(count)") == [0.0] * 4
    assert "1008.0" in capsys.readouterr().out


def test_a_thread_may_log_on_one_host(tpu):
    tpu.run("""
logged = []
thread = threading.Thread(target=lambda: logged.extend(float(loss / n) for n in range(1, 30) if host == 0))
thread.start(), thread.join();
""")
    assert tpu.pull("logged") == pytest.approx([2016 / n for n in range(1, 30)])


def test_without_the_guard_a_difference_is_a_warning(tpu, capsys):
    tpu.run("x * 2\nif host == 0: x * 3", guard=False)
    warning = capsys.readouterr().err
    assert "would halt a real slice" in warning and "hosts 1-3 did not" in warning
    assert "host 0 launched multiply" in warning and "line 2: if host == 0: x * 3" in warning
    tpu.run("for f in (jnp.sin, jnp.cos)[:: 1 if host else -1]: f(x)", guard=False)
    assert "host 0 launched cos" in capsys.readouterr().err
    tpu.run("x * 2, x * 3;", guard=False)
    assert not capsys.readouterr().err


def test_a_launch_that_gets_past_the_guard_fails_the_cell(tpu):
    with pytest.raises(tpunb.TpunbError, match="(?s)would halt a real slice.*guard should have"):
        tpu.run("""
from unittest import mock
guard = tpunb.runtime.context.require_runtime("").guard
with mock.patch.object(guard, "_vote_on_launch", return_value=1):
    if host == 3: x * 2
""")
