"""These run under `make test-torch`, where this process has plain torch for expected values."""

import importlib.util

import pytest

import tpunb
from tests.torch_xla.models import HOSTS, MODELS
from tpunb.cluster.launch.simulate import plan_nodes, start_simulation
from tpunb.model.generations import parse_type

collect_ignore_glob = [] if importlib.util.find_spec("torch_xla") else ["test_*"]


@pytest.fixture(scope="session")
def two_hosts():
    cluster = start_simulation(plan_nodes([parse_type("v4-16")]))
    yield cluster.wait(120)
    cluster.stop()


@pytest.fixture(scope="module", params=["spmd", "per chip"])
def tpu(request, two_hosts):
    with tpunb.connect(two_hosts, backend="torch_xla", per_chip=request.param == "per chip") as connected:
        connected.run(MODELS + HOSTS, setup=True)
        yield connected


@pytest.fixture
def per_chip(tpu):
    return len(tpu.info.hosts) == 8
