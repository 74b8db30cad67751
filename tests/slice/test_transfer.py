"""Moving values between the notebook and the hosts."""

import enum
import threading

import numpy as np
import pytest

import tpunb

X = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.mark.parametrize("spec", ["'data', 'model'", "None, ('model',)", "'model', 'data'", ""])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4", "bool"])
def test_an_array_comes_back_whole_and_writable(tpu, spec, dtype):
    pulled = tpu.pull(f"put((np.arange(64).reshape(8, 8) % 7).astype(jnp.{dtype}), {spec})", host=2)
    assert pulled.dtype.name == dtype and pulled.flags.writeable
    np.testing.assert_array_equal(pulled, (X % 7).astype(pulled.dtype))


def test_scalars_empty_arrays_and_keys(tpu):
    scalar, empty, key = tpu.pull("x.sum(), put(np.zeros((0, 4)), None, 'model'), jax.random.key(7)")
    assert scalar.shape == () and scalar == 2016 and empty.shape == (0, 4) and key.tolist() == [0, 7]


def test_arrays_are_matched_by_path_whatever_order_a_host_built_them_in(tpu):
    tpu.run("tree = {'a': {'w': x}, 'b': {'w': y}} if host % 2 else {'b': {'w': y}, 'a': {'w': x}}")
    tree = tpu.pull("tree")
    np.testing.assert_array_equal(tree["a"]["w"], X)
    np.testing.assert_array_equal(tree["b"]["w"], 100 * X)


def test_eval_and_call_give_each_ranks_value(tpu):
    assert tpu.eval("host * 2") == [0, 2, 4, 6]
    assert tpu.eval("host", hosts="1,3") == [1, 3]
    assert tpu.call(lambda n, *, by: tpunb.rank() * n + by, 10, by=1) == [1, 11, 21, 31]
    assert [int(local) for local in tpu.eval("jnp.array(host)")] == [0, 1, 2, 3]
    assert all((whole == X).all() for whole in tpu.eval("x"))


def test_an_expression_is_evaluated_once_on_every_host(tpu):
    tpu.run("calls = []")
    assert tpu.pull("calls.append(1) or host", host=3) == 3
    assert tpu.eval("len(calls)") == [1] * 4


def test_a_variable_of_one_host_can_be_pulled_from_it(tpu):
    tpu.run("mine = 5", hosts=1)
    assert tpu.pull("mine", host=1) == 5
    with pytest.raises(tpunb.RemoteError, match="`mine` is not defined"):
        tpu.pull("mine")


def test_large_values_arrive_intact_and_writable(tpu):
    big = np.random.default_rng(0).normal(size=(1024, 2048)).astype(np.float32)
    tpu.push({"big": big, "alias": big, "text": "é" * 500_000})
    tpu.run("big[0, 0] = host")
    assert tpu.eval("float(alias[0, 0]), len(text)") == [(host, 500_000) for host in range(4)]
    np.testing.assert_array_equal(tpu.pull("put(big, 'model', 'data')")[1:], big[1:])


def test_an_unpicklable_value_is_refused_by_name(tpu):
    with pytest.raises(tpunb.TpunbError, match=r"config\['lock'\], a lock"):
        tpu.push({"fine": 1, "config": {"a": 1, "lock": threading.Lock()}})
    assert tpu.eval("'fine' in globals()") == [False] * 4
    with pytest.raises(tpunb.RemoteError, match=r"\[1\], a generator"):
        tpu.pull("[x, (i for i in [])]")


def test_a_value_that_cant_be_rebuilt_is_refused_by_name(tpu):
    tpu.run("class Odd:\n    def __reduce__(self): return int, ('seven',)\nodd = Odd()")
    with pytest.raises(tpunb.TpunbError, match="Can't receive `odd`.*ValueError.*'seven'.*plain data"):
        tpu.pull("odd")


def test_a_pull_past_the_limit_is_refused_by_name(tpu):
    tpu.run("wide = put(np.ones((1024, 1024), np.float32), 'data')")
    with pytest.raises(tpunb.RemoteError, match=r"`wide` is 4 MiB, over the limit of 1 MiB.*--max-bytes"):
        tpu.pull("wide", max_bytes="1MiB")
    assert tpu.pull("wide", max_bytes="5MiB").sum() == 2**20


def test_part_of_an_array_is_never_passed_off_as_the_whole(tpu):
    with pytest.raises(tpunb.TpunbError, match="didn't give them"):
        tpu.eval("x", hosts=[0, 1])


def test_a_deleted_array_is_named(tpu):
    tpu.run("gone = {'w': x + 1}; gone['w'].delete()")
    with pytest.raises(tpunb.RemoteError, match=r"`gone`\['w'\] has been deleted"):
        tpu.pull("gone")


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda tpu: tpu.run("1", hosts="4"), "no host 4: this slice has hosts 0-3"),
        (lambda tpu: tpu.pull("1", host=-1), "no host -1"),
        (lambda tpu: tpu.pull("a = 1"), "not a Python expression"),
        (lambda tpu: tpu.pull(X), "as text"),
        (lambda tpu: tpu.push({"not a name": 1}), "can't be a variable's name"),
        (lambda tpu: tpu.call("f"), "takes a function"),
    ],
)
def test_bad_input(tpu, act, message):
    with pytest.raises(tpunb.TpunbError, match=message):
        act(tpu)


def test_a_class_that_every_host_defined_is_one_class(tpu):
    for members in ("A B", "B A C"):  # a new definition is another class
        tpu.run(f"""
import collections, enum
Mode, Pair = enum.Enum("Mode", {members!r}), collections.namedtuple("Pair", "a b")
class Outer:
    class Inner:
        def where(self): return host
same = tpunb.broadcast(Mode.B) is Mode.B
total = jax.tree.map(lambda *parts: sum(parts), *tpunb.all_gather(Pair(1, host)))
""")
        assert tpu.eval("same, tuple(total)") == [(True, (4, 6))] * 4
        mode, inner = tpu.pull("Mode.B, Outer.Inner()")
        assert mode.value == members.split().index("B") + 1
        tpu.push({"mode": mode, "inner": inner})
        assert tpu.eval("mode is Mode.B, type(inner) is Outer.Inner, inner.where()") == [
            (True, True, n) for n in range(4)
        ]


def test_a_class_that_comes_home_keeps_its_methods(tpu):
    class Local:
        def method(self):
            return 1

    original = Local.method
    tpu.push({"thing": Local()})
    assert type(tpu.pull("thing")) is Local and Local.method is original


def test_a_jax_ref_is_pulled_and_inspected_as_its_contents(tpu, capsys):
    tpu.run("counter = jax.new_ref(x * 1)")
    handle = tpu.ref("counter")
    for count in (1, 2):
        tpu.run("counter[...] += 1")
        expected = np.arange(64).reshape(8, 8) + count
        np.testing.assert_array_equal(tpu.pull("{'counter': counter}")["counter"], expected)
        assert tpu.inspect("counter").stats.max == expected.max() and handle[2, 3] == expected[2, 3]
        assert (
            tpu.sharding("counter").shards == tpu.sharding("x").shards and "counter" in tpu.memory("counter").variables
        )
        tpu.run("counter")
        assert f"max {expected.max()}," in capsys.readouterr().out


def test_a_key_of_a_class_from_the_notebook_reaches_into_a_handle(tpu):
    Part = enum.IntEnum("Part", ["FIRST", "SECOND"], start=0, module="__main__")
    assert tpu.ref("[x, y]")[Part.SECOND][0, 1] == 100


def test_a_pull_costs_the_controller_no_call_per_host(tpu, monkeypatch):
    tpu.run("wide = put(np.ones((8, 2**16), np.float32), 'data')")
    calls, call = [], tpu._session.remote.call
    monkeypatch.setattr(
        tpu._session.remote, "call", lambda message, **options: calls.append(message) or call(message, **options)
    )
    assert tpu.pull("wide").sum() == 8 * 2**16
    assert {type(message).__name__ for message in calls} <= {"Submit", "ReadJournal", "ReadTopics", "Post"}
