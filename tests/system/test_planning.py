"""`%%tpu_plan`, which needs no connection."""

import json
import os
import subprocess
import sys

import psutil
import pytest

import tpunb
from tests.support.needs import HAS_LIBTPU, needs_libtpu
from tests.support.processes import ctrl_c
from tests.support.programs import KNOWN, PRELUDE, bytes_by_kind
from tpunb.planning.compilers import OFFLINE

pytestmark = pytest.mark.no_cluster


def test_the_cell_form_covers_every_generation():
    call, known = KNOWN["data parallel"]
    plans = tpunb.plan(
        "v4-32,v5e-16,v5p-32,v6e-16,tpu7x-16", f"{PRELUDE}\nassert jax.device_count() == N\n{call}", variables={"N": 16}
    )
    for plan in plans:
        assert plan.fits and bytes_by_kind(plan.ops) == known and plan.flops == 2 * 2 * 128 * 128 * 256
        published = plan.type.generation.hbm_bytes / plan.type.generation.devices_per_chip
        assert 0.9 < plan.hbm_bytes / published < 1.02
        assert plan.compiler == ("tpu" if HAS_LIBTPU else "cpu") and plan.seconds <= plan.likely_seconds[0]


REFERENCE = """
import json, jax, numpy as np
from jax.experimental.topologies import get_topology_desc
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(get_topology_desc("v6e:2x2", "tpu").devices), ("d",)), jax.P("d"))
x = jax.ShapeDtypeStruct((2**16, 2**12), "float32", sharding=rows)
m = jax.jit(lambda x: (x @ (x.T @ x), x.sum(0)), donate_argnums=0).lower(x).compile().memory_analysis()
print(json.dumps([m.argument_size_in_bytes, m.temp_size_in_bytes, m.output_size_in_bytes, m.alias_size_in_bytes]))
"""
CELL = """
import jax, jax.numpy as jnp
x = jax.jit(lambda: jnp.ones((2**16, 2**12)), out_shardings=jax.NamedSharding(mesh, jax.P("d")))()
"""


@needs_libtpu
def test_memory_is_the_compilers_and_too_big_is_an_answer():
    output = subprocess.check_output([sys.executable, "-c", REFERENCE], env=os.environ | OFFLINE)
    arguments, temporaries, outputs, donated = json.loads(output.splitlines()[-1])
    plan = tpunb.plan("v6e-4", CELL + "jax.jit(lambda x: (x @ (x.T @ x), x.sum(0)), donate_argnums=0)(x)", "d=4")
    assert plan.memory.temporaries == temporaries and plan.peak_bytes == arguments + temporaries + outputs - donated
    stacked = "jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=200)[0].sum()"
    plan = tpunb.plan("v6e-4", CELL + f"jax.jit(jax.grad(lambda x: {stacked}))(x)", "d=4")
    assert not plan.fits and plan.peak_bytes >= 200 * 2**28 and "too big" in repr(plan)


def test_a_cell_that_fails_or_is_interrupted_leaves_nothing(tmp_path):
    with pytest.raises(tpunb.RemoteError, match=r'(?s)"<plan>", line 2.*1 / 0.*ZeroDivisionError'):
        tpunb.plan("v6e-4", "f = print\n1 / 0\nf()")
    pid = tmp_path / "pid"
    with pytest.raises(KeyboardInterrupt), ctrl_c(lambda: pid.exists() and pid.read_text()):
        tpunb.plan("v6e-4", f"import os, time\nopen('{pid}', 'w').write(str(os.getpid()))\ntime.sleep(600)\nprint()")
    assert not psutil.pid_exists(int(pid.read_text()))


LIKE = """
import jax, jax.numpy as jnp
def like(shape, *spec): return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P(*spec)))
"""


def test_too_big_names_what_is_and_the_smallest_slice_that_fits():
    scale = "jax.jit(lambda state: jax.tree.map(jnp.sin, state), donate_argnums=0)"
    split = "{'w': like((2**20, 2**16), 'data'), 'b': like((2**20,))}"  # 128 GiB
    plan = tpunb.plan("v5e-4", f"{LIKE}{scale}({split})", "data=-1")
    assert plan.fits is False and plan.smallest_fit.name == "v5e-16"  # a v5e-8 would need 16 GiB of 15.75
    assert [(one.name, one.nbytes) for one in plan.largest_arguments] == [("state['w']", 2**35), ("state['b']", 2**21)]
    assert "state['w']" in repr(plan) and "would fit is a v5e-16, with mesh data=16" in repr(plan)
    whole = tpunb.plan("v5e-4", f"{LIKE}{scale}(like((2**18, 2**16)))", "data=-1")
    assert whole.smallest_fit is None and "32 GiB per device doesn't shrink" in repr(whole)


MLP = """
print("said once")
with open({pids!r}, "a") as file: print(__import__("os").getpid(), file=file)
{trouble}
def loss(weights, x): return (jnp.tanh(x @ weights[0]) @ weights[1]).astype("float32").var()
def step(weights, x): return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, x))
weights = like((8192, 2**{hidden}), None, "model"), like((2**{hidden}, 8192), "model")
jax.jit(step, donate_argnums=0)(weights, like(({rows}, 8192), "data"))
"""


def search(tmp_path, types="v6e-16", trouble="", hidden=14, rows=2**18, **options):
    cell = LIKE + MLP.format(pids=str(tmp_path / "pids"), trouble=trouble, hidden=hidden, rows=rows)
    return tpunb.plan(types, cell, {"data": -1, "model": -1}, **options)


def test_a_search_ranks_every_mesh_in_one_process(tmp_path, capsys):
    found = search(tmp_path, "v6e-16,v6e-4", tokens_per_step=2**18)
    assert len(found) == 5 + 3 and len(set((tmp_path / "pids").read_text().split())) == 1
    assert capsys.readouterr().out == "said once\n"
    # The batch is far larger than the weights, so it is best to split the batch.
    assert (found.best.type.name, found.best.mesh.shape) == ("v6e-16", {"data": 16, "model": 1})
    assert (found.cheapest.type.name, found.cheapest.mesh.shape) == ("v6e-4", {"data": 4, "model": 1})
    times = [sum(plan.likely_seconds) for plan in found if plan.fits]
    assert times == sorted(times) and found[0] is found.best
    low, high = found.best.likely_seconds
    assert found.best.tokens_per_second == (2**18 / high, 2**18 / low)
    flops = 5 * 2 * 2**18 * 8192 * 2**14  # two products forward and three backward
    assert found.best.mfu == pytest.approx([flops / (16 * 918e12 * seconds) for seconds in (high, low)])
    assert "tokens per second" in repr(found.best) and "Chip-seconds" in repr(found) and "<img" in found.html()
    built = tpunb.plan("v6e-16", f"{LIKE}{found.mesh_code}\njnp.sum(like((16,), 'data'))")
    assert built.mesh == found.best.mesh


def test_a_search_prunes_and_outlives_failures(tmp_path):
    trouble = "if mesh.shape['model'] == 4: __import__('os')._exit(3)\nassert mesh.shape['model'] != 8, 'planted'"
    found = search(tmp_path, trouble=trouble, hidden=21, rows=8)  # 64 GiB of weights
    assert [one.mesh for one in found.ruled_out] == [{"data": 16, "model": 1}]
    assert [one.mesh["model"] for one in found.failures] == [4, 8]
    assert [(plan.mesh.shape["model"], plan.fits, plan.flops is None) for plan in found] == [(16, True, False), (2, False, True)]  # fmt: skip
    assert "failed: The compiler ended with status 3" in repr(found) and "failed: AssertionError: planted" in repr(
        found
    )


def test_a_search_that_finds_no_room_tries_every_mesh_of_the_larger_slices():
    weight = "like((2**17, 2**19), None, 'model')"  # 128 GiB, of which an eighth is too much for a v5e
    found = tpunb.plan("v5e-8", f"{LIKE}jax.jit(jnp.dot)(like((16, 2**17), 'data'), {weight})", "data=-1,model=-1")
    assert found.best is None and "would fit is a v5e-16, with mesh data=1, model=16" in repr(found)


def test_a_search_passes_on_warnings_and_the_types_of_the_axes():
    cell = """mesh = jax.sharding.Mesh(mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Explicit,) * 2)
def square(a): return jax.lax.while_loop(lambda a: a.sum() > 0, lambda a: a @ a, a)
jax.jit(square)(like((64, 64)))"""
    found = tpunb.plan("v5e-4", LIKE + cell, "data=-1,model=-1")
    assert repr(found).count("one turn of a loop") == 1 and found.mesh_code.count("AxisType.Explicit") == 2


def test_an_interrupted_search_keeps_its_rows(tmp_path):
    trouble = f"if mesh.shape['model'] == 4: open('{tmp_path}/stuck', 'w'); __import__('time').sleep(600)"
    with ctrl_c((tmp_path / "stuck").exists, 0.2):
        found = search(tmp_path, trouble=trouble)
    assert (len(found), found.untried) == (2, 3) and "so far" in found.title()
    assert not psutil.pid_exists(int((tmp_path / "pids").read_text().split()[0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mesh": "a=-1,b=-1"}, "doesn't read it"),
        ({"mesh": "a=-1,b=-1,c=3", "code": "f(mesh)"}, "needs a multiple of 3 devices"),
        ({"mesh": dict.fromkeys("abcdefghijkl", -1), "code": "f(mesh)"}, "more than 500 ways"),
        ({"tokens_per_step": 0}, "above 0, not 0"),
        ({"mesh": (4, 2)}, r"Can't read '\(4, 2\)' as a mesh"),
        ({"type": 16}, "Can't read 16 as slice types"),
    ],
)
def test_mistakes_are_refused_before_anything_is_compiled(arguments, message):
    with pytest.raises(tpunb.TpunbError, match=message):
        tpunb.plan(**{"type": "v6e-16", "code": "f()"} | arguments)
