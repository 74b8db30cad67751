"""Detection, beside JAX's own on the same inputs."""

import os
import subprocess
import sys
import threading

import pytest

import tpunb
from tests.support import metadata
from tpunb.cluster.detect import machine
from tpunb.cluster.launch import up
from tpunb.cluster.slices import IN_MULTISLICE

SLURM = {"SLURM_JOB_ID": "123456", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
OMPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
GKE = {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_ID": "1", "TPU_WORKER_HOSTNAMES": "127.0.0.5,127.0.0.6"}
MEGASCALE = {"MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.9:8080", "MEGASCALE_NUM_SLICES": "3", "MEGASCALE_SLICE_ID": "2"}


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    for name in os.environ:
        if name.startswith(("TPU_", "SLURM_", "OMPI_", "KUBERNETES_", "GCE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(tpunb.ClusterEnv, "_added", {})


@pytest.fixture
def served(monkeypatch):
    attributes = {}
    with metadata.server(("127.0.0.1", 0), lambda ip: attributes) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("GCE_METADATA_IP", f"127.0.0.1:{server.server_port}")
        yield attributes
        server.shutdown()


@pytest.mark.parametrize("port", [None, "1234"])
@pytest.mark.parametrize(
    ("method", "env", "tpu_env"),
    [
        *(
            ("slurm", SLURM | {"SLURM_STEP_NODELIST": nodes}, {})
            for nodes in ("n1", "a,b", "n[007-9],z", "n[3,5]", "a,n[1-2]")
        ),
        ("ompi", OMPI | {"OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://10.96.0.1,10.148.0.1:34911"}, {}),
        ("gcetpu", {}, {}),
        ("gcetpu", {}, MEGASCALE),
        ("gketpu", GKE, {}),
        ("gketpu", GKE | MEGASCALE, {}),
        ("gketpu", GKE | {"TPU_PROCESS_ADDRESSES": "127.0.0.7:8471,127.0.0.8:8471"}, {}),
    ],
)
def test_we_agree_with_jax(method, env, tpu_env, port, served, monkeypatch):
    served |= metadata.attributes(1, ["127.0.0.3", "127.0.0.4"], **tpu_env)
    for name, value in (env | ({"JAX_COORDINATOR_PORT": port} if port else {})).items():
        monkeypatch.setenv(name, value)
    ours = tpunb.detect()
    from jax._src import clusters

    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False) if method == "gcetpu" else None  # importing JAX sets it
    monkeypatch.setattr(clusters.cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    address, count, number, local = clusters.ClusterEnv.auto_detect_unset_distributed_params(
        None, None, None, None, None, 5
    )
    assert (ours.method, ours.coordinator_address, ours.process_count, ours.process_id) == (
        method,
        address,
        count,
        number,
    )
    assert ours.local_process_id == (local and local[0])


def test_a_laptop_opens_no_socket_and_imports_no_framework():
    code = """
import sys
sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.getaddrinfo") and print("NETWORK"))
import tpunb
print(tpunb.detect(), {"jax", "ray", "numpy"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.startswith("Environment: none found") and "NETWORK" not in output and output.endswith("set()\n")
    assert "SLURM_JOB_ID is not set" in output and "use --method mpi4py" in output


def test_added_environments_explicit_values_and_mistakes(monkeypatch):
    class Ours(tpunb.ClusterEnv):
        name, opt_in_only_method = "ours", True
        is_env_present = classmethod(lambda cls: True)
        get_coordinator_address = classmethod(lambda cls: "head:1")
        get_process_count = classmethod(lambda cls: 8)
        get_process_id = classmethod(lambda cls: 5)

    assert tpunb.detect().method is None
    monkeypatch.setenv("JAX_COORDINATOR_PORT", "77")
    assert (found := tpunb.detect("ours")).coordinator_address == "head:77" and found.process_id == 5
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "other:2")
    assert (found := tpunb.detect("ours", process_id=0)).coordinator_address == "other:2" and found.process_id == 0
    assert tpunb.detect("ours", coordinator_address="given:3").coordinator_address == "given:3"
    for options, message in [
        ({"method": "pbs"}, "no detection method 'pbs'. Use one of ours, ray"),
        ({"method": "slurm"}, "not a slurm environment: SLURM_JOB_ID is not set"),
        ({"method": "ours", "process_id": 8}, "process 8 of 8"),
    ]:
        with pytest.raises(tpunb.ConnectError, match=message):
            tpunb.detect(**options)


def test_colab_is_a_single_host(monkeypatch):
    monkeypatch.setattr(machine, "chip_paths", lambda: ["/dev/vfio/0"])
    for name, value in (GKE | {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}).items():
        monkeypatch.setenv(name, value)
    assert tpunb.detect().method == "single-host"


@pytest.mark.parametrize("tpu_env", [{}, MEGASCALE])
def test_a_host_whose_metadata_names_other_slices_is_labelled_so(tpu_env, served):
    served |= metadata.attributes(1, ["127.0.0.3", "127.0.0.4"], **tpu_env)
    assert (IN_MULTISLICE in up.hardware_node(machine.own_place("name", 0))["labels"]) == bool(tpu_env)
