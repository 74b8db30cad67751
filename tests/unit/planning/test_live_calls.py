"""What `%tpu_comms` makes of a call on CPU devices: a TPU's sizes, and the line that a resharding is for."""

import os
import pickle
import re
import subprocess
import sys

import pytest

from tests.support.programs import PRELUDE, bytes_by_kind
from tests.support.topologies import slice_info
from tpunb.planning.compilers import OFFLINE
from tpunb.planning.hlo.traffic import collectives_by_name, read_traffic

SLICE = slice_info("v6e-16")
CODE = """
def half(shape, *spec): return like(shape, *spec).update(dtype=jnp.bfloat16)
def at(*spec): return jax.NamedSharding(mesh, P(*spec))
def elementwise(x):
    h = jnp.tanh(x) * 2
    return lax.with_sharding_constraint(h, at())
def library(x):
    h = jax.nn.relu(x)
    return jnp.sin(lax.with_sharding_constraint(h, at(None, "data")))
def product(x, w):
    h = jnp.tanh(x @ w)
    h = lax.with_sharding_constraint(h, at())
    return h.sum(1)
@jax.jit
def inner(x):
    return jnp.cos(x)
def nested(x):
    h = inner(x)
    return lax.with_sharding_constraint(h, at()) + 1
def scanned(xs):
    return lax.scan(lambda total, x: (total + elementwise(x), None), jnp.zeros(xs.shape[1:], xs.dtype), xs)[0]
def direct(x):
    h = lax.with_sharding_constraint(x, at())
    return jnp.sin(h)
explicit = jax.sharding.Mesh(mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Explicit,) * 2)
def resharded(x):
    h = jnp.tanh(x)
    return jax.sharding.reshard(h, jax.NamedSharding(explicit, P())) + 1
def backward(x, w):
    h = lax.with_sharding_constraint(x, at())
    return jnp.sin(lax.with_sharding_constraint(h @ w, at("data"))).sum()
def sharded_weights(x, w):
    h = jnp.tanh(x @ w)
    return lax.with_sharding_constraint(h, at("data"))
def summed(x, w):
    h = x @ w
    return lax.with_sharding_constraint(h, at())
def sorted_first(x):
    h = jnp.sort(x, axis=0)
    return lax.with_sharding_constraint(h, at("data"))
x = half((512, 128), "data")
calls = {
    "elementwise": (elementwise, x), "library": (library, x), "nested": (nested, x), "sorted_first": (sorted_first, x),
    "backward": (jax.grad(backward, (0, 1)), half((512, 128)), half((128, 64))),
    "resharded": (resharded, x.update(sharding=jax.NamedSharding(explicit, P("data")))),
    "direct": (direct, x),
    "product": (product, x, half((128, 128))),
    "scanned": (scanned, half((3, 512, 128), None, "data")),
    "sharded_weights": (sharded_weights, x, half((128, 64), "data")),
    "summed": (summed, half((64, 128), None, "model"), half((128, 32), "model")),
}
"""
COMPILE = """
import pickle, sys
from tpunb.backends.jax import compiling
from tpunb.backends.jax.planning import live_call
exec(compile(sys.stdin.read(), "<cell>", "exec"))
jax.config.update("jax_compilation_cache_dir", sys.argv[1] + "-cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
found = {}
for name, (function, *args) in calls.items():
    lowered = compiling.lower(function, args, {})
    found[name, "optimised"] = compiling.describe(compiling.compile_lowered(lowered), compiling.original_of(lowered))
    found[name, "listed"] = live_call.compile_call(function, args, {}, True)
for dtype in ("bfloat16", "float32"):
    try:
        found[dtype] = live_call.compile_call(jax.jit(elementwise).lower(x.update(dtype=dtype)).compile(), (), {}, True)
    except Exception as error:
        found[dtype] = error
pickle.dump(found, open(sys.argv[1], "wb"))
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    path, env = tmp_path_factory.mktemp("calls") / "found", os.environ | OFFLINE | {"JAX_NUM_CPU_DEVICES": "16"}
    subprocess.run([sys.executable, "-c", COMPILE, path], input=PRELUDE + CODE, text=True, env=env, check=True)
    return pickle.loads(path.read_bytes())


def ops_of(program):
    return read_traffic(program, SLICE.type, SLICE.devices, lambda file: file == "<cell>").ops


def text_of(line):
    return (PRELUDE + CODE).split("\n")[line - 1].strip()


def test_bf16_is_sent_in_two_bytes(programs):
    assert bytes_by_kind(ops_of(programs["elementwise", "listed"])) == {("all-gather", ("data",)): 512 * 128 * 2}
    assert bytes_by_kind(ops_of(programs["summed", "listed"])) == {("all-reduce", ("model",)): 64 * 32 * 2}


def test_a_program_that_the_cpu_has_already_widened_is_refused(programs):
    assert "Give the jitted function" in str(programs["bfloat16"])
    assert bytes_by_kind(ops_of(programs["float32"])) == {("all-gather", ("data",)): 512 * 128 * 4}


@pytest.mark.parametrize("stage", ["listed", "optimised"])
@pytest.mark.parametrize("name", ["elementwise", "library", "product", "nested", "scanned", "direct", "resharded"])
def test_a_resharding_is_blamed_on_its_constraint(programs, name, stage):
    (op,) = ops_of(programs[name, stage])
    assert re.search(r"with_sharding_constraint\(|reshard\(", text_of(op.source.line))
    assert op.source.function == name.replace("scanned", "elementwise")
    named = collectives_by_name(programs[name, stage], SLICE.type, SLICE.devices)
    if name != "direct":  # whose gather has the constraint's own label
        assert {one.constraint[0] for one in named.values()} == {("<cell>", op.source.line)}


def test_a_constraint_is_told_apart_in_the_two_products_of_a_backward_pass(programs):
    (gather,) = (op for op in ops_of(programs["backward", "listed"]) if op.kind == "all-gather")
    assert text_of(gather.source.line) == "h = lax.with_sharding_constraint(x, at())" and "backward" in gather.origin


@pytest.mark.parametrize("stage", ["listed", "optimised"])
@pytest.mark.parametrize("name", ["sharded_weights", "summed", "sorted_first"])
def test_what_an_operation_needs_anyway_stays_on_its_line(programs, name, stage):
    lines = {text_of(op.source.line) for op in ops_of(programs[name, stage])}
    assert lines and all(line.startswith("h = ") for line in lines)
