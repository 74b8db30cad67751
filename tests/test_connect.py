"""Connecting: what it leaves behind, and what it says when it can't."""

import contextlib
import ipaddress
import socket
import subprocess
import sys

import psutil
import pytest

import tpunb
from benchmarks.interrupt_trials import SETUP, trial
from tests.support import PRELUDE, Kernel, survivors, wait_until
from tpunb.cluster import machine
from tpunb.cluster.local import LocalCluster
from tpunb.cluster.simulate import plan_nodes, start_simulation
from tpunb.records.generations import parse_type


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def tpunb_children():
    return {child.pid for child in psutil.Process().children() if "tpunb" in " ".join(child.cmdline())}


@contextlib.contextmanager
def refused(message):
    before = tpunb_children()
    with pytest.raises(tpunb.ConnectError, match=message):
        yield
    assert tpunb_children() <= before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"simulate": "v9z-16"}, "Unknown TPU type 'v9z-16'"),
        ({"simulate": "v6e-16", "topology": "3x5"}, "no topology '3x5'"),
        ({"simulate": "v5p-8192"}, "1024 hosts and about .* The largest that fits"),
        ({"accelerator": "v6e-16"}, "Found no v6e-16"),
        ({"slice": "mine"}, "Found no mine"),
        ({"address": "not an address"}, "Can't read 'not an address'"),
        ({"backend": "mlx"}, "no backend 'mlx'"),
        ({"env": ["NOVALUE"]}, "NAME=VALUE"),
        ({"idle": "1h"}, "Add --name"),
    ],
)
def test_bad_options(options, message, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with refused(message):
        tpunb.connect(**options)


def test_a_dead_address_is_never_replaced_by_a_simulation(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{free_port()}")
    with refused(f"Nothing answers at {address}"):
        tpunb.connect()


def test_a_port_that_is_not_ray(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    with socket.create_server(("127.0.0.1", 0)) as silent, refused("did not attach to it within 3 s"):
        tpunb.connect(f"127.0.0.1:{silent.getsockname()[1]}", timeout=3)


def test_a_wrong_token(cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    with refused("needs a token that this notebook lacks"):
        tpunb.connect(cluster)


def test_failed_attempts_leave_the_slice_free(cluster, tmp_path):
    with refused(r"no slice that matches v5p-32. It has sim-v6e-16 \(v6e-16, 4x4, free\)"):
        tpunb.connect(cluster, accelerator="v5p-32", timeout=5)
    with refused("No such file.*Check --python"):
        tpunb.connect(cluster, python="/no/such/python")
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\n[ $TPU_WORKER_ID = 2 ] && sleep 600\nexec {sys.executable} "$@"'
    )
    python.chmod(0o755)
    with refused("worker .*2.* did not finish within 12 s"):
        tpunb.connect(cluster, python=str(python), timeout=12)
    with (
        tpunb.connect(cluster, accelerator="TPU-V6E", topology="4x4", env={"GIVEN": "a b"}) as tpu,
        Kernel() as other,
    ):
        assert tpu.eval("__import__('os').environ['GIVEN']") == ["a b"] * 4
        assert (
            "sim-v6e-16 (v6e-16) is busy"
            in other.run(f"%tpu_connect --timeout 6 {cluster}", fails=True).error["evalue"]
        )


@pytest.mark.parametrize("stage", ["Starting Ray", "Starting workers"])
def test_ctrl_c_while_connecting_leaves_nothing(stage):
    started = []
    with Kernel() as kernel:

        def interrupt_at_stage(cell):
            if stage in cell.text:
                started.extend(kernel.process.children(recursive=True))
                return kernel.interrupt()

        cell = kernel.run("%tpu_connect --simulate v6e-4", fails=True, watch=interrupt_at_stage)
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


def test_a_lost_node_is_reported_and_replaced_also_over_ray_client(monkeypatch):
    nodes = plan_nodes([parse_type("v4-16")] * 2)
    nodes[0]["client_port"] = port = free_port()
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
            # A node that vanishes closes no socket.
            frozen = psutil.Process(cluster.node_pids[2]).children(recursive=True)
            for process in frozen:
                process.suspend()
            with pytest.raises(tpunb.HostLostError, match=f"Lost host {host}: its node"):
                tpu.run("x.sum()")
            for process in survivors(frozen):
                process.kill()
            tpu.restart(replay=True)
            assert tpu.info.name == "sim-v4-16-1" and tpu.eval("int(x.sum())") == [2016] * 2
        with refused(r"incomplete: 1 of 2 hosts have joined Ray, and worker 1 has not"):
            tpunb.connect(address, slice="sim-v4-16-0")
    finally:
        cluster.stop()


def test_chips_are_counted_as_ray_counts_them(tmp_path):
    for group, vendor in enumerate(["0x1ae0", "0x1ae0", "0x10de"]):
        (device := tmp_path / f"sys/kernel/iommu_groups/{group}/devices/0").mkdir(parents=True)
        (device / "vendor").write_text(vendor + "\n")
        (tmp_path / "dev/vfio").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"dev/vfio/{group}").touch()
    assert len(machine.chip_paths(str(tmp_path))) == 2


def test_a_machine_whose_chips_are_a_whole_slice_gets_its_own_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v6e-4")
    monkeypatch.setattr(machine, "chip_paths", lambda: [f"/dev/accel{n}" for n in range(4)])
    with tpunb.connect(env={"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}) as tpu:
        assert (tpu.info.title, len(tpu.info.devices)) == ("v6e-4", 4)


def test_loading_the_extension_imports_no_framework():
    code = """
import sys
from IPython.core.interactiveshell import InteractiveShell
InteractiveShell.instance().run_cell("%load_ext tpunb\\n%tpu 1")
print(sorted({"jax", "torch", "ray", "matplotlib"} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "Run %tpu_connect" in output and output.endswith("[]\n")


def test_datasets_made_in_the_notebook_or_on_a_host(cluster):
    (simulation,) = [running for running in LocalCluster.running() if running.address == cluster]
    with Kernel(**simulation.driver_environment(), RAY_ADDRESS=cluster) as kernel:
        kernel.run(
            "%tpu_connect\nimport ray.data\nlazy, items = ray.data.range(8), ray.data.from_items([{'id': 5}] * 4)"
        )
        kernel.run("%%tpu --hosts 0\nimport ray.data\nremote = ray.data.range(4)")
        cell = kernel.run("""%%tpu_train --dataset a=lazy --dataset b=items --dataset c=remote --whole b
print([tpunb.reduce(sum(row["id"] for row in tpunb.dataset(name).iter_rows())) for name in "abc"])
""")
        assert cell.lines[-1] == "[hosts 0-3] [28, 80, 6]" and "finished" in cell.data("text/html")[0]
        kernel.run("%tpu_disconnect")
