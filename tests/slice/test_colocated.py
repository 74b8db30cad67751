"""Python that runs beside the shards."""

import os

import jax
import numpy as np
import pytest

import tpunb

X = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.fixture(scope="module")
def each_shard():
    def each_shard(function, array):
        parts = [jax.device_put(function(np.asarray(s.data)), s.device) for s in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)

    return each_shard


def test_pytrees_and_keywords_in_and_handles_out(tpu, each_shard):
    @tpunb.colocated
    def scale(tree, *, other, by):
        return {"scaled": each_shard(lambda a: a * by + tpunb.host_index(), tree["w"][0]), "rest": (other, None)}

    for by in (2, 3):
        result = scale({"w": [tpu.ref("x")]}, other=tpu.ref("y"), by=by)
        np.testing.assert_array_equal(result["scaled"], X * by + np.arange(8)[:, None] // 2)
        assert result["rest"][0][0, 1] == 100 and result["rest"][1] is None


def test_later_calls_return_at_once_in_order_and_the_function_ships_once(tpu, each_shard, tmp_path):
    seen = []

    @tpunb.colocated
    def step(a, n):
        while n and not os.path.exists(tmp_path / "go"):
            pass
        seen.append(n)
        return each_shard(lambda part: part * 2 + sum(seen), a)

    result, expected = tpu.ref("x"), X
    for n in range(5):
        result, expected = step(result, n), expected * 2 + sum(range(n + 1))
    assert result.shape == (8, 8)
    (tmp_path / "go").touch()  # so the calls above did not wait
    np.testing.assert_array_equal(result, expected)


def test_with_out_specs_even_the_first_call_returns_at_once_and_errors_surface_on_use(tpu):
    @tpunb.colocated
    def fragile(a, fail):
        assert not (fail and tpunb.host_index() == 1), "shard is corrupt"
        return a

    special = fragile.specialize(out_specs_fn=lambda a, fail: a)
    downstream = special(special(tpu.ref("x"), True), False)
    assert tpu.eval("1") == [1] * 4
    with pytest.raises(tpunb.RemoteError, match="shard is corrupt"):
        np.asarray(downstream)


def test_it_runs_only_where_the_arguments_are(tpu, capsys):
    tpu.run("pair = put(np.ones(8), 'd', mesh=Mesh(np.array(jax.devices()[4:12]), ('d',)))")
    greet = tpunb.colocated(lambda *a: print("here"))
    assert greet(tpu.ref("pair")) is None
    greet.specialize(devices=tpu.info.devices[:1])()
    assert capsys.readouterr().out == "[hosts 1-2] here\n[host 0] here\n"
    with pytest.raises(tpunb.TpunbError, match="needs one list of devices"):
        greet(tpu.ref("pair"), tpu.ref("x"))
    with pytest.raises(tpunb.TpunbError, match="has no devices"):
        greet(1)


def test_broken_specs(tpu):
    x, same = tpu.ref("x"), tpunb.colocated(lambda a: a)
    with pytest.raises(tpunb.TpunbError, match="already has its devices"):
        same.specialize(devices=[0]).specialize(devices=[0])
    assert same.specialize(in_specs=((x.spec,), {}))(x)[0, 1] == 1
    with pytest.raises(tpunb.TpunbError, match=r"specialised for float32\[4\] as args\[0\], and got float32\[8, 8\]"):
        same.specialize(in_specs=((jax.ShapeDtypeStruct((4,), np.float32),), {}))(x)
    wrong = same.specialize(out_specs_fn=lambda a: jax.ShapeDtypeStruct(a.shape, np.int32, sharding=a.sharding))
    with pytest.raises(tpunb.TpunbError, match=r"breaks its spec: expected int32\[8, 8\]"):
        wrong(x).wait()
    with pytest.raises(tpunb.TpunbError, match="is of type int"):
        tpunb.colocated(lambda a: 1)(x)
    with pytest.raises(tpunb.TpunbError, match="not on the call's"):
        tpunb.colocated(lambda a: jax.numpy.ones(1))(x)


def test_a_class_keeps_one_instance_on_each_host(tpu, each_shard):
    @tpunb.colocated
    class Counter:
        def __init__(self, start):
            self.count = start + tpunb.host_index()

        def add(self, a):
            self.count += 1
            return each_shard(lambda part: part * 0 + self.count, a)

    x, first, second = tpu.ref("x"), Counter(10), Counter(100)
    first.add(x)
    assert first.add(x)[::2, 0].tolist() == [12, 13, 14, 15]
    assert second.add(x)[::2, 0].tolist() == [101, 102, 103, 104]


def test_a_cell_for_each_shard(tpu):
    tpu.per_shard("assert type(x) is np.ndarray\nz = np.sort(-x, 1) + y\nn = x.sum()", ["x", "y"], ["z", "n"])
    blocks = X.reshape(4, 2, 4, 2)
    np.testing.assert_array_equal(tpu.pull("z"), np.sort(-blocks, 3).reshape(8, 8) + 100 * X)
    np.testing.assert_array_equal(tpu.pull("n"), blocks.sum((1, 3)))
    assert tpu.eval("z.sharding == x.sharding, float(n.sum())") == [(True, 2016.0)] * 4


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("fresh = x[: 1 + (host == 2)]", "shards of `fresh` differ"),
        ("fresh = x.sum(1)", "keepdims"),
        ("other = x", "didn't assign `fresh`"),
        ("fresh = x * (1 // (host - 1))", "ZeroDivisionError"),
    ],
)
def test_a_failed_cell_for_each_shard_assigns_nothing(tpu, code, message):
    with pytest.raises(tpunb.RemoteError, match=message):
        tpu.per_shard(code, ["x"], ["fresh"])
    assert tpu.eval("'fresh' in globals()") == [False] * 4


def test_jaxs_own_decorator_works_on_the_hosts(tpu):
    tpu.run("""
from jax.experimental import colocated_python
cpus = np.array(colocated_python.colocated_cpu_devices(jax.devices())).reshape(4, 4)
on_cpu = jax.device_put(x, NamedSharding(Mesh(cpus, mesh.axis_names), P("data", "model")))
doubled = colocated_python.colocated_python(lambda a: a * 2)(on_cpu)
""")
    np.testing.assert_array_equal(tpu.pull("doubled"), 2 * X)
