"""`%%tpu_plan`, which needs no connection."""

import json
import os
import subprocess
import sys

import psutil
import pytest

import tpunb
from tests.support.needs import needs_libtpu
from tests.support.processes import ctrl_c
from tests.support.programs import KNOWN, PRELUDE, bytes_by_kind
from tpunb.client.programs import plans
from tpunb.planning.compilers import OFFLINE


@needs_libtpu
def test_the_cell_form_covers_every_generation():
    call, known = KNOWN["data parallel"]
    plans = tpunb.plan(
        "v4-32,v5e-16,v5p-32,v6e-16,tpu7x-16", f"{PRELUDE}\nassert jax.device_count() == N\n{call}", variables={"N": 16}
    )
    for plan in plans:
        assert plan.fits and bytes_by_kind(plan.ops) == known and plan.flops == 2 * 2 * 128 * 128 * 256
        published = plan.type.generation.hbm_bytes / plan.type.generation.devices_per_chip
        assert 0.9 < plan.hbm_bytes / published < 1.02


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


@needs_libtpu
def test_a_cell_that_fails_or_is_interrupted_leaves_nothing(tmp_path):
    with pytest.raises(tpunb.RemoteError, match=r'(?s)"<plan>", line 2.*1 / 0.*ZeroDivisionError'):
        tpunb.plan("v6e-4", "f = print\n1 / 0\nf()")
    pid = tmp_path / "pid"
    with pytest.raises(KeyboardInterrupt), ctrl_c(lambda: pid.exists() and pid.read_text()):
        tpunb.plan("v6e-4", f"import os, time\nopen('{pid}', 'w').write(str(os.getpid()))\ntime.sleep(600)\nprint()")
    assert not psutil.pid_exists(int(pid.read_text()))


def test_without_libtpu_it_says_what_to_do(monkeypatch):
    monkeypatch.setattr(plans, "has_libtpu", lambda: False)
    with pytest.raises(tpunb.TpunbError, match="needs the TPU compiler.*on the cluster"):
        plans.plan_cell("v6e-4", "f()", None, {}, None)
