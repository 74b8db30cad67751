"""Clusters that a connection starts for itself, and what they leave behind."""

import ipaddress
import re
import sys

import psutil
import pytest

import tpunb
from tests.support.interrupt_trials import SETUP, trial
from tests.support.kernel import Kernel
from tests.support.loaders import start_loaders
from tests.support.processes import free_port, refused, slow_python, survivors, wait_until
from tests.support.slices import PRELUDE
from tpunb.cluster.detect import machine
from tpunb.cluster.launch.simulate import plan_nodes, start_simulation
from tpunb.model.generations import parse_type


@pytest.mark.parametrize("stage", ["Starting Ray", "Starting workers"])
def test_ctrl_c_while_connecting_leaves_nothing(stage, tmp_path):
    stuck = slow_python(tmp_path, "sleep 600")  # or the connect might end before the interrupt arrives
    started = []
    with Kernel() as kernel:

        def interrupt_at_stage(cell):
            if stage in cell.text:
                started.extend(kernel.process.children(recursive=True))
                return kernel.interrupt()

        cell = kernel.run(f"%tpu_connect --simulate v6e-4 --python {stuck}", fails=True, watch=interrupt_at_stage)
        assert cell.error["ename"] == "KeyboardInterrupt"
        assert started and not survivors(started) and not kernel.process.children()


def test_a_default_simulation_is_private_and_ends_with_its_kernel(cluster, tmp_path):
    (home := tmp_path / "home").mkdir()
    with Kernel(cwd=tmp_path, HOME=str(home), RAY_TMPDIR=str(home), RAY_AUTH_MODE="disabled") as kernel:
        kernel.run("import os, sys; before = dict(os.environ)")
        kernel.run("os.environ['SECRET'] = before['SECRET'] = 'set in the notebook'")
        assert "SIMULATED" in (text := kernel.run("%tpu_connect").text) and "v6e-16" in text
        kernel.run(f"%%tpu\n{PRELUDE}\nx.sum().block_until_ready()")
        assert kernel.run("%tpu print(os.getcwd(), os.path.expanduser('~'))").lines == [
            f"[hosts 0-3] {tmp_path} {home}"
        ]
        assert kernel.run("%tpu 'SECRET' in os.environ").lines == ["[hosts 0-3] False"]
        processes = kernel.process.children(recursive=True)
        ends = [end for p in survivors(processes) for c in p.net_connections() for end in (c.laddr, c.raddr) if end]
        assert len(ends) > 50
        assert all(ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback for end in ends)
        assert kernel.run("dict(os.environ) == before, {'ray', 'jax'} & set(sys.modules)").lines == ["(True, set())"]
        assert not list(home.glob("*ray*"))

        kernel.run("%tpu_disconnect")
        assert not survivors(processes)
        kernel.run(f"%tpu_connect {cluster}")
        assert kernel.run("%tpu tpunb.host_count()").lines == ["[hosts 0-3] 4"]
        kernel.run("%tpu_disconnect")

        kernel.run("%tpu_connect --simulate v5litepod-1")
        kernel.run("%tpu import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)")
        processes = kernel.process.children(recursive=True)
        kernel.process.kill()
        wait_until(lambda: not survivors(processes), 10)


def test_a_single_host_needs_no_agreement_and_still_stops_safely(capsys, tmp_path):
    with tpunb.connect(simulate="v5e-8") as tpu:
        tpu.run(SETUP + "print(jax.device_count(), jax.process_count())")
        assert capsys.readouterr().out == "8 1\n"
        assert tpu.eval("hasattr(jax._src.pjit._get_fastpath_data, '__wrapped__')") == [False]
        for seed, shape in enumerate(["late assignment", "inside a function", "eager nnx"]):
            trial(tpu, shape, seed)
        tpu.run(f"""
(checkpoints := tpunb.Checkpoints("{tmp_path}")).save(0, saved := {{"n": jnp.int32(3), "w": state["w"]}})
jax.jit(lambda s: s["n"] * s["w"])(checkpoints.restore(saved)[0])
""")
        with refused("with other settings"):
            tpunb.connect(accelerator="v5e-8")
        (loader,) = start_loaders(tpu, 0)
    assert not loader.remains()


def test_a_lost_node_is_reported_and_replaced_also_over_ray_client(monkeypatch, tmp_path, capsys):
    nodes = plan_nodes([parse_type("v4-16")] * 2)
    nodes[0]["client_port"] = port = free_port()
    for node in nodes:  # all are past this threshold, so Ray's memory monitor would kill every actor
        node["env"]["RAY_memory_usage_threshold"] = "0.001"
    cluster = start_simulation(nodes)
    try:
        address = cluster.wait(120)
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(cluster.token_path))
        with tpunb.connect(f"ray://127.0.0.1:{port}", timeout=90) as tpu:
            tpu.run(PRELUDE, setup=True)
            tpu.push({"blob": bytes(range(256)) * 20_000})
            assert tpu.pull("blob[::-1]", host=1) == bytes(range(255, -1, -1)) * 20_000
            assert tpu.info.name == "sim-v4-16-0"
            (host,) = [host.host for host in tpu.info.hosts if host.worker_id == 1]
            opening = f"checkpoints = tpunb.Checkpoints('{tmp_path}', every=2, memory_every=1)"
            tpu.run(f"{opening}\nfor n in range(3): checkpoints.save(n, y + n)")
            tpu.protect("y")
            # A node that vanishes closes no socket.
            frozen = psutil.Process(cluster.node_pids[2]).children(recursive=True)
            for process in frozen:
                process.suspend()
            with pytest.raises(tpunb.HostLostError, match=f"(?s)Lost host {host}: its node.*can't bring back `y`"):
                tpu.run("x.sum()")
            for process in survivors(frozen):
                process.kill()
            tpu.restart(replay=True)
            assert tpu.info.name == "sim-v4-16-1" and tpu.eval("int(x.sum())") == [2016] * 2
            assert tpu.eval("len(blob)") == [256 * 20_000] * 2 and "no copy of `y`" in capsys.readouterr().out
            tpu.run(f"{opening}\nz, start = checkpoints.restore(y)")
            assert tpu.pull("start, int(z.min())") == (2, 1) and "step 1 from the disk" in capsys.readouterr().out
        with refused(r"incomplete: 1 of 2 hosts have joined Ray, and worker 1 has not"):
            tpunb.connect(address, slice="sim-v4-16-0")
    finally:
        cluster.stop()


def test_a_machine_whose_chips_are_a_whole_slice_gets_its_own_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v6e-4")
    monkeypatch.setattr(machine, "chip_paths", lambda: [f"/dev/accel{n}" for n in range(4)])
    with tpunb.connect(env={"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}) as tpu:
        assert (tpu.info.title, len(tpu.info.devices)) == ("v6e-4", 4)


def test_a_start_that_is_slow_but_moving_is_not_timed_out_and_its_clock_runs(tmp_path):
    busy = f"{sys.executable} -c 'import time\nwhile time.process_time() < 12: pass'"
    with Kernel() as kernel:
        cell = kernel.run(f"%tpu_connect --simulate v6e-4 --timeout 6 --python {slow_python(tmp_path, busy)}")
    frames = "\n".join(content["data"]["text/plain"] for kind, content in cell.messages if "display" in kind)
    assert "Connected" in cell.text and re.search(r"… +Starting workers +1\d s", frames)
    assert re.search(r"… +Starting Ray on this machine +[1-9]\d* s", frames)


def test_on_v5e_make_mesh_splits_an_axis_without_a_warning(capsys):
    with tpunb.connect(simulate="v5e-16") as tpu:
        tpu.run("import jax; from jax.experimental import mesh_utils")
        places = "[device.coords for device in {}.flat]".format
        split = tpu.pull(places("mesh_utils.create_device_mesh((8, 2), allow_split_physical_axes=True)"))
        assert tpu.pull(places("jax.make_mesh((8, 2), ('a', 'b')).devices")) == split
        assert split != tpu.pull("[device.coords for device in jax.devices()]")
    assert "Warning" not in capsys.readouterr().err
