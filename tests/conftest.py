"""Settings for all tests. `unit` needs no cluster, `slice` shares one, and `system` starts its own."""

import os
import signal

import pytest
from hypothesis import settings

# This process uses JAX only for expected values, and must not look for a TPU.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="12", TPU_SKIP_MDS_QUERY="1")
for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
    os.environ.pop(name, None)
# A suite started in the background inherits an ignored SIGINT, and so would the processes that it interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def run_store(tmp_path_factory):
    os.environ["TPUNB_RUNS"] = str(tmp_path_factory.mktemp("runs"))


def pytest_itemcollected(item):
    if item.nodeid.startswith("tests/unit/"):
        item.add_marker("no_cluster")
