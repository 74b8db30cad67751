"""A short trial each of two slices as one, and of a host from `tpunb up`."""

import os
import subprocess
import sys

import psutil
import pytest

import tpunb
from tests.support.packages import write_wheel
from tests.support.processes import free_port, kill_gateway, survivors
from tpunb.cluster.local.local_cluster import LocalCluster

# The slice is not used, but this process can hold only one connection.
pytestmark = pytest.mark.usefixtures("cluster")


def test_two_simulated_slices_join_as_one_and_end_with_the_connection():
    before = set(psutil.Process().children())
    with tpunb.connect(simulate="v6e-4", num_slices=2) as tpu:
        tpu.run("import os, jax\nrows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ('d',)), jax.P('d'))")
        tpu.run("x = jax.jit(lambda: jax.numpy.arange(8), out_shardings=rows)()")
        assert tpu.eval("int(x.sum()), os.environ['MEGASCALE_SLICE_ID']") == [(28, "0"), (28, "1")]
        children = set(psutil.Process().children()) - before
        started = [process for child in children for process in (child, *child.children(recursive=True))]
    assert started and not survivors(started)


def test_a_host_from_tpunb_up_serves_a_ray_client_and_installs_a_package(tmp_path, monkeypatch):
    if LocalCluster.brought_up().is_running:
        pytest.skip("`tpunb up` already has a node on this machine, which this test must not end")
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())

    def command(line):
        return subprocess.check_output([sys.executable, "-m", "tpunb", *line.split()], text=True)

    address = f"ray://127.0.0.1:{(client_port := free_port())}"
    place = "--simulate v6e-4 --coordinator 127.0.0.1 --process-id 0 --process-count 1"
    try:
        assert f"%tpu_connect {address}" in command(f"up {place} --port {free_port()} --client-port {client_port}")
        assert "All is well." in command("doctor")
        wheel, offline = write_wheel(tmp_path, "tiny", "1.0", "VALUE = 7"), {"PIP_NO_INDEX": "1"}
        with tpunb.connect(address, pip=str(wheel), env=offline) as tpu:
            assert tpu.eval("__import__('tiny').VALUE, __import__('jax').device_count()") == [(7, 4)]
            tpu.run("kept = 3")
            kill_gateway()  # which carries all of this connection's sockets
            assert tpu.eval("kept") == [3]
    finally:
        stopped = command("down")
    assert "Stopped this host's node" in stopped
