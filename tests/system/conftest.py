"""Slow tests, which start clusters, kernels, machines or a browser of their own."""

import pytest

from tests.support import network
from tests.support.slices import simulated_cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The address of a free v6e-16."""
    with simulated_cluster(tmp_path_factory.mktemp("cwd")) as address:
        yield address


@pytest.fixture
def machines():
    """Two hosts of a v4-16, and a laptop."""
    network.require()
    with network.network() as made:
        yield made
