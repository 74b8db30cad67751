"""Runs a script without tpunb, for the values that it should give."""

import contextlib
import os
import socket
import subprocess
import sys

# A script's `initialize()` has no arguments, and finds no cluster here. So it is given them.
LAUNCHER = """
import functools, runpy, sys, jax
from jax._src.lib import _jax
address, count, number, *sys.argv = sys.argv[1:]
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
join = functools.partial(jax.distributed.initialize, address, int(count), int(number), cluster_detection_method="deactivate", coordinator_bind_address=address)
jax.distributed.initialize = lambda *args, **options: count == "1" or join()  # gloo adds in another order
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_in_plain_jax(command, processes, directory):
    """Each process has four CPU devices, as a simulated host has."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "PJRT_NPROC": "32"}
    with contextlib.ExitStack() as stack:
        started = []
        for number in range(processes):
            line = [sys.executable, "-c", LAUNCHER, address, str(processes), str(number), *map(str, command)]
            started.append(stack.enter_context(subprocess.Popen(line, env=env, cwd=directory)))
            stack.callback(started[-1].kill)
        assert [process.wait() for process in started] == [0] * processes


def read_scalars(directory, tag):
    """What TensorBoard would show for a tag, by step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {event.step: event.value for event in events.Scalars(tag)}


def curve(run, name, host=0):
    return {row["step"]: row[name] for row in run.metrics if name in row and row["host"] == host}
