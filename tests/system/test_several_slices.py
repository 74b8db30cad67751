"""A cluster with several slices."""

import threading

import pytest

import tpunb
from tests.support.kernel import Kernel
from tests.support.packages import write_wheel
from tests.support.processes import wait_until
from tpunb.cluster.launch.simulate import plan_nodes, start_simulation
from tpunb.cluster.slices import IN_MULTISLICE
from tpunb.model.generations import parse_type


@pytest.fixture(scope="module")
def address():
    nodes = plan_nodes([parse_type(name) for name in ("v6e-4", "v6e-4", "v4-8")])
    nodes[0]["env"]["RAY_CLUSTER_NAME"] = "as under KubeRay"
    for node in nodes[1:]:
        node["env"]["MEGASCALE_NUM_SLICES"] = "9"
    nodes[3]["labels"][IN_MULTISLICE] = "true"
    cluster = start_simulation(nodes)
    yield cluster.wait(120)
    cluster.stop()


def test_several_slices_join_as_one(address):
    with tpunb.connect(address, num_slices=2) as tpu:
        tpu.run(
            "import os, jax, numpy as np\nmesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ('outer', 'inner'))"
        )
        names = ("COORDINATOR_ADDRESS", "PORT", "NUM_SLICES", "SLICE_ID")
        assert tpu.eval(f"[os.environ['MEGASCALE_' + name] for name in {names}]") == [
            ["127.0.0.1", "8081", "2", n] for n in "01"
        ]
        tpu.run("x = jax.jit(lambda: jax.numpy.arange(8), out_shardings=jax.NamedSharding(mesh, jax.P('outer')))()")
        assert tpu.eval("int(x.sum())") == [28] * 2 and tpu.info.title == "simulated 2 × v6e-4"
        view = tpu.mesh("mesh")
        assert [axis.crosses_slices for axis in view.axes] == [True, False] and "slice 1" in repr(view) and view.png()
        assert tpu.comms("jax.numpy.sum(x)").seconds is None
        tpu.run("from jax.experimental.mesh_utils import create_hybrid_device_mesh as hybrid")
        assert tpu.pull("[[d.slice_index for d in row] for row in hybrid((1, 4), (2, 1))]") == [[0] * 4, [1] * 4]
        assert tpu.pull("jax.make_mesh((8,), ('all',)).size") == 8
        assert [found.state for found in tpunb.detect().slices] == ["free", "taken", "taken"]


def test_notebooks_get_a_slice_each_and_an_autoscaler_is_asked_for_more(address):
    with Kernel() as first, Kernel() as second:
        connects = [
            threading.Thread(target=k.run, args=(f"%tpu_connect --accelerator v6e --timeout 90 {address}",))
            for k in (first, second)
        ]
        for step in ("start", "join"):
            for thread in connects:
                getattr(thread, step)()
        assert len({k.run("%tpu import os; print(os.environ['TPU_NAME'])").text for k in (first, second)}) == 2
        assert first.run("%tpu print(os.getenv('MEGASCALE_NUM_SLICES'))").text == "None\n"
        first.run("%tpu import ray; ray.init(logging_level='ERROR');")
        pending = "[b for g in ray.util.placement_group_table().values() if g['state'] == 'PENDING' for b in g['bundles'].values()]"

        def play_the_autoscaler(cell):
            if "waiting up to 900 s for the autoscaler" in cell.text:
                wait_until(lambda: "TPU-v6e-4-head" in first.run(f"%tpu {pending}").text)
                return first.run("%tpu_disconnect")

        with Kernel() as third:
            assert (
                "Connected" in third.run(f"%tpu_connect --accelerator v6e-4 {address}", watch=play_the_autoscaler).text
            )


def test_pip_installs_beside_the_hosts_environment(address, tmp_path):
    wheel = write_wheel(tmp_path, "tiny", "1.0", "VALUE = 7", requires=["jax"])
    offline = {"slice": "sim-v4-8-2", "env": {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": "/dev/null"}}
    with pytest.raises(
        tpunb.ConnectError, match="(?s)Installing absent-package failed on worker 0.*No matching distribution"
    ):
        tpunb.connect(address, pip="absent-package", **offline)
    with tpunb.connect(address, pip=[str(wheel)], **offline) as tpu:
        assert tpu.eval("__import__('tiny').VALUE") == [7]
        # Its metadata names other slices, which only a variable can override.
        assert tpu.eval("__import__('os').environ['MEGASCALE_NUM_SLICES']") == ["1"]
    with pytest.raises(ImportError):
        __import__("tiny")
