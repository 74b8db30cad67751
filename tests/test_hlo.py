"""Reading what the CPU's and the TPU's compilers really print."""

import contextlib
import itertools
import math
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.programs import KNOWN, PRELUDE, bytes_by_kind
from tests.topologies import slice_info
from tpunb.analysis import costs
from tpunb.analysis.hlo.groups import parse_groups
from tpunb.analysis.hlo.traffic import read_traffic
from tpunb.analysis.meshes import fit_mesh, parse_mesh
from tpunb.records.arrays import MeshInfo
from tpunb.records.errors import TpunbError
from tpunb.records.programs import Compiled
from tpunb.wire.scratch import OFFLINE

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
from tpunb.analysis.calls import parse_cell
from tpunb.backends.jax import compiling, planning
from tpunb.records.generations import parse_type
platform, prelude, calls = pickle.load(sys.stdin.buffer)
if platform == "tpu":
    planning.Target(parse_type("v6e-16"), None, ())
exec(compile(prelude, "<prelude>", "exec"))
texts = {}
for name, call in calls.items():
    parts = eval(compile(ast.Expression(parse_cell(call, "<call>")[1]), "<call>", "eval"))
    texts[name] = compiling.compile_call(*parts, True).hlo
pickle.dump(texts, open(sys.argv[1], "wb"))
"""


@pytest.fixture(scope="module", params=["cpu", "tpu"])
def texts(request, tmp_path_factory):
    if request.param == "tpu":
        pytest.importorskip("libtpu")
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


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms())
def test_the_three_spellings_of_groups_agree(sizes, rng):
    count, inner = math.prod(sizes), rng.sample(range(len(sizes)), rng.randint(1, len(sizes)))
    outer = [dim for dim in range(len(sizes)) if dim not in inner]

    def places(dims):
        return [dict(zip(dims, at)) for at in itertools.product(*(range(sizes[dim]) for dim in dims))]

    def number(at):
        return int(np.ravel_multi_index([at[dim] for dim in range(len(sizes))], sizes))

    def spell(numbers):
        return ",".join(map(str, numbers))

    expected = tuple(tuple(number(a | b) for b in places(inner)) for a in places(outer))
    axes = spell(f"'axis_{dim}'={size}" for dim, size in enumerate(sizes))
    for text in (
        "{" + spell("{" + spell(group) + "}" for group in expected) + "}",
        f"[{len(expected)},{len(expected[0])}]<=[{spell(sizes)}]T({spell(outer + inner)})",
        f"mesh[{axes}] {{{spell(repr(f'axis_{dim}') for dim in inner)}}}",
    ):
        assert parse_groups(text, count) == expected, text


def test_mesh_groups_with_a_device_order_or_part_of_an_axis():
    assert parse_groups("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'a'}", 4) == ((0, 1), (2, 3))
    assert parse_groups("mesh['a'=4] {'a':(1)2}", 4) == ((0, 2), (1, 3))


def test_the_time_model_on_cases_worked_by_hand():
    def seconds(name, op, group):
        info = slice_info(name)
        return costs.collective_seconds(info.type, op, 90e9, [d for d in info.devices if group(*d.coords)])

    assert seconds("v6e-16", "all-gather", lambda x, y, z: y == 0) == pytest.approx(3 / 4)  # a line: one link
    assert seconds("v6e-256", "all-gather", lambda x, y, z: y == 0) == pytest.approx(15 / 16 / 2)  # a ring: two
    assert seconds("v5p-128", "all-reduce", lambda x, y, z: True) == pytest.approx(2 * 63 / 64 / 6)
    link = slice_info("tpu7x-16").type.generation.link_bytes_per_second  # 8 chips, each with 3 links and 2 devices
    assert seconds("tpu7x-16", "all-reduce", lambda x, y, z: True) == pytest.approx(2 * 7 / 8 * 90e9 / (3 * link))
    assert seconds("v2-8", "all-reduce", lambda x, y, z: True) is None


@given(st.text("ab=,-1240 "))
def test_any_mesh_fits_or_is_refused(text):
    with contextlib.suppress(TpunbError):
        assert math.prod(fit_mesh(parse_mesh(text), SLICE.type).values()) == 16
