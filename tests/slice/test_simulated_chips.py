"""What the simulation has in common with hardware."""

import json
import subprocess
import sys

import pytest

import tpunb
from tests.support.processes import free_port

SETUP = "from jax.experimental import mesh_utils"
HOSTS = "np.vectorize(lambda device: device.process_index)({}).tolist()"


@pytest.mark.parametrize("grid", ["mesh_utils.create_device_mesh((4, 4))", "jax.make_mesh((4, 4), ('a', 'b')).devices"])
def test_each_host_is_a_block_of_the_mesh(tpu, grid, capsys):
    assert tpu.pull(HOSTS.format(grid)) == [[0, 0, 1, 1], [0, 0, 1, 1], [2, 2, 3, 3], [2, 2, 3, 3]]
    assert "Warning" not in capsys.readouterr().err


def test_a_mesh_of_one_axis_is_a_ring_of_neighbours(tpu):
    ring = tpu.pull("[device.coords for device in jax.make_mesh((16,), ('a',)).devices]")
    assert [sum(abs(a - b) for a, b in zip(one, other)) for one, other in zip(ring, ring[1:] + ring)] == [1] * 16


def test_a_mesh_that_a_tpu_refuses_is_built_with_a_warning_and_a_wrong_one_is_an_error(tpu, capsys):
    tpu.run("other = jax.make_mesh((2, 8), ('a', 'b'))")
    warning = capsys.readouterr().err
    assert warning.count("On a real v6e-16, JAX raises NotImplementedError") == 1
    assert tpu.pull(HOSTS.format("other.devices")) == [[0] * 4 + [1] * 4, [2] * 4 + [3] * 4]
    tpu.run("mesh_utils.create_device_mesh((2, 8), allow_split_physical_axes=True);")
    with pytest.raises(tpunb.RemoteError, match="must equal the product"):
        tpu.run("mesh_utils.create_device_mesh((3, 4))")
    assert "Warning" not in capsys.readouterr().err


def test_a_hosts_rank_is_not_its_number_at_the_coordinator(tpu):
    numbers = tpu.eval("jax._src.distributed.global_state.process_id")
    assert numbers == [host.worker_id for host in tpu.info.hosts] != tpu.eval("jax.process_index()")


def test_a_start_that_fails_gives_the_warnings_that_may_explain_it(cluster):
    with pytest.raises(tpunb.ConnectError, match="(?s)Starting jax.*This may be the cause: .*https_proxy is set"):
        tpunb.connect(cluster, env={"JAX_PLATFORMS": "none", "https_proxy": "http://127.0.0.1:1"})


BESIDE_CHIPS = """
import json, sys, types, jax
from jax._src import xla_bridge
from jax.experimental.colocated_python import colocated_cpu_devices
from tpunb.backends.jax import joining
from tpunb.model.generations import parse_type
from tpunb.model.hosts import ProcessConfig

class Chip:
    device_kind, platform, client = "TPU v4", "tpu", types.SimpleNamespace(_get_all_devices=list)
    def __init__(self, id): self.id, self.process_index = id, id // 4

port, number = map(int, sys.argv[1:])
chips, rank = [Chip(id) for id in range(8)], 1 - number
own = chips[4 * rank : 4 * rank + 4]
client = types.SimpleNamespace(platform="tpu", devices=lambda: chips, local_devices=lambda: own, device_count=lambda: 8, process_index=lambda: rank)
xla_bridge.register_backend_factory("tpu", lambda: client)
joined = joining.join(ProcessConfig("127.0.0.1", ("127.0.0.1", port), number, number, 2, 0, False, parse_type("v4-16"), ""))
print(json.dumps([joined.rank, len(own), set(colocated_cpu_devices(own)) == set(jax.local_devices(backend="cpu"))]))
"""


def test_beside_chips_colocated_python_finds_the_cpus_of_their_own_host():
    """The TPU's backend is a stand-in, which numbers the hosts in the other order than the coordinator."""
    command, env = [sys.executable, "-c", BESIDE_CHIPS, str(free_port())], {"TPU_SKIP_MDS_QUERY": "1"}
    processes = [subprocess.Popen([*command, number], env=env, stdout=subprocess.PIPE) for number in "01"]
    outputs = [json.loads(process.communicate()[0].splitlines()[-1]) for process in processes]
    assert outputs == [[1, 4, True], [0, 4, True]]


def test_hbm_sets_each_devices_capacity(cluster):
    with tpunb.connect(cluster, hbm="3MiB") as tpu:
        assert [device.capacity for device in tpu.memory().devices] == [3 * 2**20] * 16
        with pytest.raises(tpunb.ConnectError, match="other settings"):
            tpunb.connect(cluster, hbm="4MiB")
