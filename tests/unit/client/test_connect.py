"""Connections that are refused before any cluster is reached."""

import socket

import pytest

import tpunb
from tests.support.processes import free_port, refused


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
        ({"simulate": "v6e-16", "hbm": "plenty"}, "Can't read 'plenty' as a size"),
        ({"simulate": "v6e-16", "hbm": 16}, "--hbm 16 is 16 B, .* such as 64MiB"),
        ({"simulate": "v6e-16", "hbm": "1GiB", "backend": "torch_xla"}, "--hbm needs JAX"),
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
