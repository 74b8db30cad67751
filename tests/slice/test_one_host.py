"""Code that was written for one host: what is made to work, and the hints under what isn't."""

import re

import numpy as np
import pytest

import tpunb

SETUP = """
import pickle, re
from jax.experimental import mesh_utils
line = Mesh(np.array(jax.devices()), ("i",))
rows, first = NamedSharding(line, P("i")), Mesh(np.array(jax.devices()[:4]), ("i",))
values = np.arange(64, dtype=np.float32).reshape(8, 8)
def texts(array):
    return str(array), repr(array), f"{array}", str({"w": [array]})
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def test_arrays_have_the_text_that_they_have_on_one_host(tpu):
    tpu.run("""
random, pairs = np.random.default_rng(0), []
for shape, dtype, spec in [
    ((8, 8), "float32", ("data", "model")),
    ((16,), "bool", (("model", "data"),)),
    ((4, 12, 40), "bfloat16", (None, "data")),
    ((400, 300), "int32", (None, "data")),
]:
    whole = jnp.asarray(random.normal(size=shape) * 50).astype(dtype)
    pairs.append([texts(put(whole, *spec)), texts(whole)])
""")
    for pairs in tpu.eval("[[[' '.join(text.split()) for text in side] for side in pair] for pair in pairs]"):
        assert all(ours == plain for ours, plain in pairs)
    assert tpu.eval("f'{x:.2f}' == str(values)") == [True] * 4  # which must not begin to raise


def test_a_large_array_is_abbreviated_also_inside_a_trace(tpu):
    tpu.run("""
big = np.arange(2**24, dtype=np.int32).reshape(16, -1)
spread, seen = put(big, "data"), []
jax.jit(lambda: seen.append(str(spread)))();
""")
    assert tpu.eval("seen") == [[str(np.arange(2**24).reshape(16, -1))]] * 4


def test_one_host_can_print_whatever_the_others_do(tpu, tmp_path):
    expected = [str(np.arange(64, dtype=np.float32).reshape(8, 8) + step) for step in (1, 2, 3)]
    tpu.run(f"""
seen, w, ref = [], x + 0, jax.new_ref(x)
add = jax.jit(lambda a: a + 1, donate_argnums=0)
for step in range(3):
    w = add(w)
    ref[...] += 1
    if host == 2:
        seen.append((str(w), str(ref) == str(jax.new_ref(values + step + 1))))
if host == 1:  # while the others are busy
    seen.append(str(w))
    open({str(tmp_path / "printed")!r}, "w").close()
wait_for({str(tmp_path / "printed")!r})
""")
    tpu.run("seen.append(str(x))", hosts=[3])
    assert tpu.eval("seen") == [
        [],
        expected[2:],
        [(text, True) for text in expected],
        [str(np.arange(64, dtype=np.float32).reshape(8, 8))],
    ]


def test_values_are_never_taken_from_another_array(tpu):
    # With trusted replicas, the guard gives these results one name.
    tpu.run(
        """
one, small, seen = put(np.float32(1)), put(np.arange(1, 5, dtype=np.float32), "data"), []
results = [small * (one * factor) for factor in (2.0, 3.0)]
seen += map(str, results)
""",
        trust_replicas=True,
    )
    assert tpu.eval("seen") == [["[2. 4. 6. 8.]", "[ 3.  6.  9. 12.]"]] * 4
    tpu.run("unnamed = [small + 10, small + 20]", guard=False)
    tpu.run("""
dropped = small * 5
if host:
    del dropped
tpunb.barrier()
seen = [str(dropped), str(unnamed[1])] if host == 0 else []
""")
    assert tpu.eval("seen")[0] == ["[5.0 ? ? ?] (? is on hosts 1-3)", "[21.0 ? ? ?] (? is on hosts 1-3)"]


def test_an_array_says_which_hosts_have_it(tpu, capsys):
    tpu.run("pair = jax.device_put(np.arange(2), NamedSharding(Mesh(jax.devices()[:2], 'i'), P('i')))\npair")
    assert "(its values are on host 0)" in capsys.readouterr().out
    assert tpu.eval("str(pair)") == ["[0 1]", *["Array(<on host 0>, shape=(2,), dtype=int32)"] * 3]
    tpu.run("put(np.arange(4), 'data')", hosts=[1, 2])
    assert "[?, 1, 2, ?]\n(? is on hosts 0,3)" in capsys.readouterr().out


def test_printing_inside_an_eager_shard_map_is_as_on_one_host(tpu):
    tpu.run("""
def blocks_on(devices):
    square, seen = Mesh(np.array(devices).reshape(2, 2), ("a", "b")), []
    def show(block):
        seen.extend(map(str, (block, jax.lax.psum(block, "a"), jax.lax.psum(block.sum(), ("a", "b")))))
        return block
    data = put(np.arange(8).reshape(4, 2), "a", "b", mesh=square)
    jax.shard_map(show, mesh=square, in_specs=P("a", "b"), out_specs=P("a", "b"))(data)
    return [re.sub(r"On \\S+", "On", text) for text in seen]
pair = blocks_on(jax.devices()[::4]), blocks_on(jax.local_devices())
""")
    for ours, plain in tpu.eval("pair"):
        assert ours == plain and "[[ 6]\n [10]]" in plain[1]


def test_device_put_takes_equal_values_of_any_type(tpu):
    tpu.run("""
given = np.full(16, 0.1), np.arange(16) + 2**40, np.full(16, np.nan), np.full(16, 0.0 if host else -0.0)
spread = [jax.device_put(one, rows) for one in given] + [jax.device_put(0.1, NamedSharding(line, P()))]
""")
    expected = np.full(16, 0.1, np.float32), np.arange(16), np.full(16, np.nan), np.zeros(16), np.float32(0.1)
    for ours, plain in zip(tpu.pull("spread"), expected, strict=True):
        np.testing.assert_array_equal(ours, plain)
    with pytest.raises(tpunb.RemoteError, match=r"Host 0 has nan at \[0\], and host 3 has 1.0\.\n"):
        tpu.run("jax.device_put(np.full(16, 1.0 if host == 3 else np.nan), rows)")
    with pytest.raises(tpunb.RemoteError, match="Expected"):  # the user's own comparisons stay JAX's
        tpu.run("jax.experimental.multihost_utils.assert_equal(np.full(2, np.nan))")


GATHER = "jax.experimental.multihost_utils.process_allgather(x, tiled=True)"
ELSEWHERE = "belong to host 0: jax.devices() lists those of all hosts"
# Code that fails, a part of its hint, and the code after taking that advice.
MISTAKES = [
    *(
        (use.format("x"), GATHER, use.format(GATHER))
        for use in ("np.asarray({})", "{}.tolist()", "jax.device_get({})", "pickle.dumps({})", "list({})")
    ),
    ("jax.device_put(x, jax.devices()[0])", GATHER, f"jax.device_put({GATHER}, jax.devices()[0])"),
    (
        "jax.device_put(np.random.default_rng().random(16), rows)",
        "np.random.seed(0)",
        "np.random.seed(0); jax.device_put(np.random.rand(16), rows).sum()",
    ),
    (
        "jax.device_put(np.full(16, host), rows)",
        "jax.make_array_from_process_local_data(sharding, part)",
        "jax.make_array_from_process_local_data(rows, np.full(4, host)).sum()",
    ),
    (
        "float(jax.device_put(np.ones(4), jax.devices()[0])[0])",
        ELSEWHERE,
        "float(jax.device_put(np.ones(4), jax.local_devices()[0])[0])",
    ),
    (
        "list(jax.device_put(np.ones(16), NamedSharding(first, P('i'))))",
        ELSEWHERE,
        "list(jax.device_put(np.ones(16), NamedSharding(Mesh(jax.local_devices(), 'i'), P('i'))))",
    ),
    (
        "jax.device_put(jax.device_put(np.ones(16), NamedSharding(first, P('i'))), rows)",
        ELSEWHERE,
        "jax.device_put(jax.device_put(np.ones(16), NamedSharding(line, P('i'))), rows)",
    ),
    (
        "jax.pmap(jnp.sin, devices=jax.devices()[:4])(np.ones(4))",
        ELSEWHERE,
        "jax.pmap(jnp.sin, devices=jax.local_devices())(np.ones(4))",
    ),
    ("jax.pmap(jnp.sin)(np.ones(16))", "local_device_count()", "jax.pmap(jnp.sin)(np.ones(jax.local_device_count()))"),
    (
        "mesh_utils.create_device_mesh((4,))",
        "product is jax.device_count()",
        "mesh_utils.create_device_mesh((jax.device_count(),))",
    ),
    (
        "np.array(jax.devices()).reshape(2, 2)",
        "product is jax.device_count()",
        "np.array(jax.devices()).reshape(2, jax.device_count() // 2)",
    ),
    (
        "jax.device_put(jax.device_put(np.ones(16), jax.local_devices()[0]), rows)",
        "jax.device_put(np.asarray(x), sharding)",
        "jax.device_put(np.asarray(jax.device_put(np.ones(16), jax.local_devices()[0])), rows)",
    ),
    (
        "jax.device_put(jax.random.split(jax.random.key(0), 16), rows)",
        "jax.jit(lambda key: key, out_shardings=sharding)(key)",
        "jax.jit(lambda key: key, out_shardings=rows)(jax.random.split(jax.random.key(0), 16))",
    ),
    (
        "jax.jit(jnp.sin, in_shardings=rows)(np.ones(16))",
        "jax.device_put(x, sharding)",
        "jax.jit(jnp.sin, in_shardings=rows)(jax.device_put(np.ones(16), rows))",
    ),
    ("jax.jit(lambda: x + 1)()", "Pass the array as an argument", "jax.jit(lambda x: x + 1)(x)"),
    (
        "back = Mesh(line.devices[::-1], 'i')\nwith jax.set_mesh(mesh): jax.device_put(x, NamedSharding(back, P()))",
        "with jax.set_mesh(sharding.mesh)",
        "with jax.set_mesh(back): jax.device_put(x, NamedSharding(back, P()))",
    ),
]


@pytest.mark.parametrize(("mistake", "hint", "mended"), MISTAKES, ids=[mistake[0] for mistake in MISTAKES])
def test_a_usual_error_has_a_hint_whose_remedy_works(tpu, mistake, hint, mended):
    with pytest.raises(tpunb.RemoteError, match=f"\n *Hint: .*{re.escape(hint)}"):
        tpu.run(mistake)
    tpu.run(mended + ";")


@pytest.mark.parametrize(
    "mistake",
    ["assert x is None", "np.ones(16).reshape(3, 3)", "x @ np.ones(3)", "jax.pmap(lambda a: a.reshape(3))(np.ones(4))"],
)
def test_other_errors_have_none(tpu, mistake):
    with pytest.raises(tpunb.RemoteError) as raised:
        tpu.run(mistake)
    assert "Hint" not in str(raised.value)


def test_a_script_may_ask_for_cpu_devices_and_gets_hints_through_a_librarys_error(tpu, tmp_path, capsys):
    (tmp_path / "alone.py").write_text("""
import os
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 8)
spread = jax.device_put(np.full(16, 0.1), jax.NamedSharding(jax.make_mesh((16,), ("i",)), jax.P("i")))
try:
    spread.tolist()
except RuntimeError as error:
    raise TypeError("can't plot that") from error
""")
    with pytest.raises(tpunb.RemoteError, match="can't plot that\n(.*--fresh.*\n)? *Hint: The array spans hosts"):
        tpu.run_script(tmp_path / "alone.py")
    printed = "".join(capsys.readouterr())
    assert "jax_num_cpu_devices has no effect here. The program runs on the slice's 16 devices on 4 hosts." in printed
    assert "asks for a number of CPU devices" in printed and "%tpu_connect" not in printed
