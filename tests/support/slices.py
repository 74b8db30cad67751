"""A simulated cluster, and the variables that most tests start from."""

import contextlib
import re
import subprocess
import sys

PRELUDE = """
import os, sys, time, functools, threading
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
host = jax.process_index()
mesh = Mesh(np.array(jax.devices()).reshape(-1, 4), ("data", "model"))
def put(value, *spec, mesh=mesh):
    value = np.asarray(value)
    sharding = NamedSharding(mesh, P(*spec))
    return jax.make_array_from_callback(value.shape, sharding, lambda i: value[i], dtype=value.dtype)
x = put(np.arange(64, dtype=np.float32).reshape(8, 8), "data", "model")
y = put(100 * np.arange(64, dtype=np.float32).reshape(8, 8), "data", "model")
"""
# As on hardware: each host is a 2x2 block of the mesh, so two hosts share each row.
BLOCKS = """
blocks = Mesh(np.array(jax.devices()).reshape(2, 2, 2, 2).transpose(0, 2, 1, 3).reshape(4, 4), ("data", "model"))
"""


@contextlib.contextmanager
def simulated_cluster(directory):
    """Gives the address of a v6e-16 from `tpunb simulate`. Each host has a working directory of its own."""
    command = [sys.executable, "-m", "tpunb", "simulate", "v6e-16", "--separate-disks"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=directory) as process:
        try:
            yield next(match[1] for line in process.stdout if (match := re.search(r"%tpu_connect (\S+)", line)))
        finally:
            process.terminate()


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
