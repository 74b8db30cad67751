"""Slices without a cluster: records from tpunb's own table, and from libtpu's compiler."""

import json
import os
import subprocess
import sys

from tpunb.model.generations import parse_type
from tpunb.model.hosts import Device, Host, SliceInfo
from tpunb.planning.compilers import OFFLINE


def slice_info(name):
    kind = parse_type(name)
    hosts = tuple(Host(n, n, n, f"host-{n}", "127.0.0.1", 0, 0) for n in range(kind.hosts))
    devices = tuple(
        Device(host * kind.devices_per_host + local, host, host, "cpu", *kind.locate(host, local))
        for host in range(kind.hosts)
        for local in range(kind.devices_per_host)
    )
    return SliceInfo(f"sim-{kind.name}", kind, True, "JAX", hosts, devices)


def libtpu_devices(topologies):
    """For each (name, options): every device's [process index, coords, core]."""
    code = f"""
import json
from jax.experimental.topologies import get_topology_desc
found = [get_topology_desc(name, "tpu", **options).devices for name, options in {topologies!r}]
print(json.dumps([[[d.process_index, d.coords, d.core_on_chip] for d in devices] for devices in found]))
"""
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=os.environ | OFFLINE).splitlines()[-1])
