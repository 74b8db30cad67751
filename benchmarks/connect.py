"""Connecting to a simulated v6e-16, beside the floor: four processes that import JAX and join each other."""

import subprocess
import sys
import time

import tpunb
from benchmarks.bare_jax import bare_processes
from benchmarks.timing import interleaved, report

# In a new process, so that tpunb's own imports count, as they do in a new kernel.
CONNECT = """
import time
start = time.perf_counter()
import tpunb
with tpunb.connect(simulate="v6e-16"):
    print(time.perf_counter() - start)
"""


def connect():
    return float(subprocess.run([sys.executable, "-c", CONNECT], capture_output=True, check=True).stdout)


def main():
    with tpunb.connect(simulate="v6e-16") as tpu:
        env = tpu.pull("dict(__import__('os').environ)")

        def floor():
            start = time.perf_counter()
            with bare_processes(env, 4) as run:
                run("jax.devices()")
                return time.perf_counter() - start

        def restart():
            tpu.restart()

        restarting = interleaved({"tpunb": restart, "the floor": floor}, rounds=3)
    report("Restarting a simulated v6e-16", restarting)
    report("Connecting to a simulated v6e-16", interleaved({"tpunb": connect, "the floor": floor}, rounds=5))


if __name__ == "__main__":
    main()
