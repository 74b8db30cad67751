"""Slice types and their coordinates."""

import pytest

import tpunb
from tests.support.needs import needs_libtpu
from tests.support.topologies import libtpu_devices, slice_info
from tpunb.model.generations import parse_type


@pytest.mark.parametrize(
    ("text", "topology", "expected"),
    [
        ("v5e-16", None, ("v5e-16", "4x4", 4, 4)),
        ("v5litepod-16", None, ("v5e-16", "4x4", 4, 4)),
        ("V6E-16", None, ("v6e-16", "4x4", 4, 4)),
        ("TPU-V6E", "4x4", ("v6e-16", "4x4", 4, 4)),
        ("v6e-1", None, ("v6e-1", "1x1", 1, 1)),
        ("v6e-8", None, ("v6e-8", "2x4", 1, 8)),
        ("v2-8", None, ("v2-8", "2x2", 1, 8)),
        ("v3-32", None, ("v3-32", "4x4", 4, 8)),
        ("v4-8", None, ("v4-8", "2x2x1", 1, 4)),
        ("v5p-32", None, ("v5p-32", "2x2x4", 4, 4)),
        ("v5p-512", None, ("v5p-512", "4x8x8", 64, 4)),
        ("v5p", "4x4x28", ("v5p-896", "4x4x28", 112, 4)),
        ("v7x-16", None, ("tpu7x-16", "2x2x2", 2, 8)),
    ],
)
def test_types(text, topology, expected):
    kind = parse_type(text, topology)
    assert (kind.name, kind.topology_name, kind.hosts, kind.devices_per_host) == expected


@pytest.mark.parametrize(
    ("text", "topology", "message"),
    [
        ("v6e-12", None, "no v6e-12. The nearest sizes are v6e-4, v6e-8, v6e-16"),
        ("v6e", None, "no size"),
        ("v6e-16", "4x8", "is a v6e-32, not a v6e-16"),
        ("v4", "4x4", "no topology '4x4'"),
    ],
)
def test_impossible_types(text, topology, message):
    with pytest.raises(tpunb.ConnectError, match=message):
        parse_type(text, topology)


@needs_libtpu
def test_simulated_coordinates_are_libtpus():
    megacore = {"chip_config_name": "megacore"}
    types = {
        "v6e-16": ("v6e:4x4", {}),
        "v6e-8": ("v6e:2x4", {"chips_per_host_bounds": (2, 4, 1)}),
        "v5e-128": ("v5e:8x16", {}),
        "v3-32": ("v3:4x4", {}),
        "v4-64": ("v4:2x4x4", megacore),
        "v5p-256": ("v5:4x4x8", megacore),
        "tpu7x-32": ("tpu7x:2x2x4", {}),
    }
    for name, expected in zip(types, libtpu_devices(list(types.values()))):
        assert [[d.host, list(d.coords), d.core] for d in slice_info(name).devices] == expected, name
