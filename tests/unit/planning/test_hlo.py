"""Reading what the CPU's and the TPU's compilers really print."""

import os
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.needs import needs_libtpu
from tests.support.programs import KNOWN, PRELUDE, bytes_by_kind
from tests.support.topologies import slice_info
from tpunb.arrays.layout import MeshInfo
from tpunb.planning import costs
from tpunb.planning.compilers import OFFLINE
from tpunb.planning.hlo.traffic import read_traffic
from tpunb.planning.records import Compiled

SLICE = slice_info("v6e-16")
MESH = MeshInfo(("data", "model"), (4, 4), tuple(range(16)))
OTHERS = {
    "open loop": "each(lambda x: lax.while_loop(lambda x: x.sum() < 9, turn, x), P('model'), P('model'))(like((32, 128), 'model'))",
    "layers": "jit(lambda x, w: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0], 'data')(like((512, 128), 'data'), like((6, 128, 128)))",
    "batched": "jit(lambda a, b: jnp.einsum('bhqd,bhkd->bhqk', a, b), 'data')(like((8, 4, 256, 128), 'data'), like((8, 4, 256, 128), 'data'))",
    "resharded": "jit(lambda x: lax.with_sharding_constraint(jnp.sin(x), jax.NamedSharding(mesh, P())) * 2, None, 'model')(like((1024, 1024), 'data'))",
    "returned": "jit(jnp.sin)(like((1024, 1024), 'data'))",
}
COMPILE = """
import ast, pickle, sys
from tpunb.planning.calls import parse_cell
from tpunb.backends.jax import compiling, planning
from tpunb.model.generations import parse_type
platform, prelude, calls = pickle.load(sys.stdin.buffer)
if platform == "tpu":
    planning.Target(parse_type("v6e-16"), None, ())
exec(compile(prelude, "<prelude>", "exec"))
texts = {}
for name, call in calls.items():
    parts = eval(compile(ast.Expression(parse_cell(call, "<call>")[1]), "<call>", "eval"))
    texts[name] = compiling.compile_lowered(compiling.lower(*parts)).as_text()
pickle.dump(texts, open(sys.argv[1], "wb"))
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("tpu", marks=needs_libtpu)])
def texts(request, tmp_path_factory):
    calls, path = {name: call for name, (call, _) in KNOWN.items()} | OTHERS, tmp_path_factory.mktemp("hlo") / "texts"
    env = os.environ | OFFLINE | {"JAX_NUM_CPU_DEVICES": "16"}
    subprocess.run(
        [sys.executable, "-c", COMPILE, path], input=pickle.dumps((request.param, PRELUDE, calls)), env=env, check=True
    )
    return pickle.loads(path.read_bytes())


def read(text):
    return read_traffic(Compiled(text, MESH), SLICE.type, SLICE.devices, lambda file: file in ("<prelude>", "<call>"))


@pytest.mark.parametrize("name", KNOWN)
def test_known_programs(texts, name):
    traffic = read(texts[name])
    assert bytes_by_kind(traffic.ops) == KNOWN[name][1] and not traffic.unread


def test_loops_source_lines_and_hosts(texts):
    (op,) = read(texts["a ring in nested loops"]).ops
    assert (op.count, op.crosses_hosts, op.source.file, op.source.function) == (15, False, "<prelude>", "turn")
    assert op.source.line == 1 + [line.startswith("def turn") for line in PRELUDE.split("\n")].index(True)
    assert [op.count for op in read(texts["open loop"]).ops] == [None]
    assert read(texts["data parallel"]).ops[0].crosses_hosts


def test_flops_count_loops_and_not_padding(texts):
    assert read(texts["layers"]).flops == 6 * 2 * 128**3
    assert read(texts["batched"]).flops == 2 * 2 * 4 * 256 * 256 * 128


def test_needless_gathers_are_pointed_out(texts):
    for name, words in (("resharded", "only to be split again"), ("returned", "only to be returned")):
        assert words in costs.surprises(SLICE.type, read(texts[name]))[0]
    assert not any(costs.surprises(SLICE.type, read(texts[name])) for name in KNOWN)


def test_what_cannot_be_read_is_listed(texts):
    text = texts["data parallel"]
    for old, new in (("replica_groups=", "replica_groups=ring"), (" all-reduce(", " all-shuffle("), (" = ", " := ")):
        traffic = read(text.replace(old, new))
        assert not traffic.ops and len(traffic.unread) == 1


@given(st.data())
def test_damaged_text_never_raises_and_no_collective_is_dropped(texts, data):
    lines = texts[data.draw(st.sampled_from(["fsdp", "a ring in nested loops"]))].split("\n")
    number = data.draw(st.integers(0, len(lines) - 1))
    cut = data.draw(st.integers(0, min(200, len(lines[number]))))
    lines[number] = lines[number][:cut] + data.draw(st.text("{}()[],=09 %", max_size=3)) + lines[number][cut + 1 :]
    traffic = read("\n".join(lines))
    assert traffic.ops or traffic.unread
