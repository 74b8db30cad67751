import os
import re
import signal
import subprocess
import sys

import pytest
from hypothesis import settings

import tpunb
from tests.support import PRELUDE, Kernel

# This process uses JAX only for expected values, and must not look for a TPU.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="12", TPU_SKIP_MDS_QUERY="1")
for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
    os.environ.pop(name, None)
# A suite started in the background inherits an ignored SIGINT, and so would the processes that it interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def run_store(tmp_path_factory):
    os.environ["TPUNB_RUNS"] = str(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The address of a v6e-16 from `tpunb simulate`, which modules take turns to reserve."""
    command = [sys.executable, "-m", "tpunb", "simulate", "v6e-16"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path_factory.mktemp("cwd")) as process:
        try:
            yield next(match[1] for line in process.stdout if (match := re.search(r"%tpu_connect (\S+)", line)))
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def tpu(cluster):
    with tpunb.connect(cluster) as connected:
        connected.run(PRELUDE, setup=True)
        yield connected


@pytest.fixture(scope="module")
def kernel(cluster, tmp_path_factory):
    with Kernel(cwd=tmp_path_factory.mktemp("notebook")) as started:
        started.run(f"%tpu_connect {cluster}")
        started.run(f"%%tpu --setup\n{PRELUDE}")
        yield started
        started.run("%tpu_disconnect")
