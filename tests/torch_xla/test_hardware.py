"""What only real slices and their buckets bring out."""

import os
import site
import subprocess

import pytest
import torch

import tpunb
from tests.support import REPOSITORY, gcs
from tests.torch_xla.models import HOSTS, MODELS, reference
from tests.torch_xla.test_training import ADAM, RESUME, assert_weights


def test_checkpoints_and_an_export_in_a_new_folder_of_a_bucket(two_hosts, tmp_path):
    _, weights, scope = reference(optimizer=ADAM)
    with gcs.emulator() as bucket, tpunb.connect(two_hosts, backend="torch_xla", env=bucket.env) as tpu:
        tpu.run(MODELS + HOSTS)
        for seed, stop in ((0, 2), (1, 4)):
            tpu.run(RESUME.format(seed=seed, directory="gs://bucket/new", stop=stop))
        assert tpu.eval("start") == [2] * 2 and bucket.names("new") == ["2", "3", "out"]
        bucket.copy_out("new/out", tmp_path)
        assert_weights(tmp_path, weights, scope, atol=2e-4, rtol=1e-3)
        for code in ("tpunb.Checkpoints('gs://missing/a')", "tpunb.torch.export(model, 'gs://missing/a')"):
            with pytest.raises(tpunb.RemoteError, match="Can't write to gs://missing/a. .*the bucket exists"):
                tpu.run(code)


@pytest.mark.parametrize("inherited", ["local", "host-0:8471,host-1:8471"], ids=["Kaggle", "KubeRay"])
def test_each_chips_process_gets_its_own_port_whatever_the_host_has_set(inherited, monkeypatch):
    env = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-16", "TPU_WORKER_ID": "1", "PJRT_DEVICE": "CPU"}
    env |= {"TPU_HOST_BOUNDS": "1,1,2", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1", "TPU_WORKER_HOSTNAMES": "host-0,host-1"}
    env |= {"TPU_PROCESS_ADDRESSES": inherited, "TPU_PROCESS_PORT": "8471"}
    monkeypatch.setattr(os, "environ", os.environ | env)
    from torch_xla._internal import tpu

    from tpunb.backends.torch_xla.backend import forget_places_of_whole_hosts

    forget_places_of_whole_hosts()
    tpu.configure_topology(local_rank=2, local_world_size=4)
    addresses = os.environ["TPU_PROCESS_ADDRESSES"].split(",")
    assert len(set(addresses)) == 8 and addresses[4 + 2] == f"host-1:{os.environ['TPU_PROCESS_PORT']}"


@pytest.mark.skipif("STATIC_PYTHON" not in os.environ, reason="STATIC_PYTHON names no Python from conda or uv")
def test_torch_xla_loads_in_a_python_whose_library_no_loader_finds():
    code = """
import sys
from tpunb.backends.torch_xla import loading
loading.create()
libraries = {line.split()[-1] for line in open("/proc/self/maps") if "libpython" in line}
assert libraries and all(path.startswith(sys.base_prefix) for path in libraries), libraries  # not the system's
import torch, torch_xla
print(torch.__version__, (torch.arange(4, device="xla") * 2).sum().item())
"""
    env = os.environ | {"PYTHONPATH": f"{REPOSITORY}:{site.getsitepackages()[0]}", "PJRT_DEVICE": "CPU"}
    done = subprocess.run([os.environ["STATIC_PYTHON"], "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout.split() == [torch.__version__, "12"], done.stderr
