"""Runs whose host is far ahead of its devices."""

import re

import pytest

import tpunb
from tests.support.processes import ctrl_c
from tests.support.slices import write_files
from tpunb.client.display import live

# The work is doubled until a step takes 20 ms, however fast the machine is.
SETUP = """
import time, jax, jax.numpy as jnp, numpy as np, tpunb
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("all",)), jax.P("all"))
a = jax.device_put(np.ones((16, 1024), np.float32), rows)
churn = jax.jit(lambda a, rounds: jax.lax.fori_loop(0, rounds, lambda _, a: jnp.cos(a), a), donate_argnums=0)
rounds, took = 100, 0
a = churn(a, rounds).block_until_ready()
while took < 0.02:
    rounds, began = 2 * rounds, time.perf_counter()
    a = churn(a, rounds).block_until_ready()
    took = min(tpunb.all_gather(time.perf_counter() - began))
"""
LOOP = """
began = time.perf_counter()
for _ in {}(10):
    a = churn(a, rounds)
a.block_until_ready()
seconds = time.perf_counter() - began
"""


def assert_counts_the_queue(tpu, run, steps):
    figures, seconds = run.dashboard().figures, tpu.eval("seconds")[0]
    assert figures.done == steps and 0.6 < 10 * figures.pace.mean / seconds < 1.6  # the host's own time gives 0.1


def test_a_cells_steps_take_as_long_as_the_devices_need(tpu):
    assert_counts_the_queue(tpu, tpu.train("a = (a + 0).block_until_ready()" + LOOP.format("tpunb.steps")), 10)


def test_so_do_a_scripts_on_one_device_of_each_host(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = f"""
import time, jax, jax.numpy as jnp
a, rounds = jax.device_put(jnp.ones((4, 1024)), jax.local_devices()[1]), {tpu.pull("rounds")}
churn = jax.jit(lambda a, rounds: jax.lax.fori_loop(0, rounds, lambda _, a: jnp.cos(a), a), donate_argnums=0)
a = churn(a, rounds).block_until_ready()
"""
    write_files(tmp_path, {"ahead.py": script + LOOP.format("range")})
    try:
        assert_counts_the_queue(tpu, tpu.run_script("ahead.py"), 11)
    finally:
        tpu.sync(off=True)


def test_ctrl_c_says_how_many_steps_it_waits_for_and_they_all_count(tpu, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "TERMINAL_SETTLE_SECONDS", 0)
    code = f"""
a = a + 0
for step in tpunb.steps(8):
    a = churn(a, int(rounds * 0.4 / took))
open({str(tmp_path)!r} + f"/launched-{{tpunb.host_index()}}", "w").close()
"""
    hosts = len(tpu.eval("0"))
    with pytest.raises(KeyboardInterrupt), ctrl_c(lambda: len(list(tmp_path.glob("launched-*"))) == hosts):
        tpu.train(code, name="queued")
    told = "".join(capsys.readouterr())
    # A host that the interrupt reaches on its last line is "ready to stop" instead, and may be listed first.
    assert re.search(r"Stopping once the devices have finished \d queued step.*waiting for the devices", told, re.S)
    assert tpunb.runs()["queued"].dashboard().figures.done == 8 and all(tpu.eval("a.is_ready()"))
