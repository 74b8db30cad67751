"""An empty cell, a push and a pull, beside ipyparallel and bare Ray actors."""

import contextlib
import gc
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ipyparallel
import numpy as np

import tpunb
from benchmarks.timing import interleaved, report

BARE_RAY = """
import sys, time, ray
ray.init(sys.argv[1], logging_level="ERROR")
@ray.remote(num_cpus=1)
class Empty:
    def run(self): pass
actors = [Empty.remote() for _ in range(int(sys.argv[2]))]
for _ in sys.stdin:
    start = time.perf_counter()
    ray.get([actor.run.remote() for actor in actors])
    print(time.perf_counter() - start, flush=True)
"""


@contextlib.contextmanager
def bare_ray(tpu):
    cluster = tpu._session.cluster
    command = [sys.executable, "-c", BARE_RAY, cluster.address, str(len(tpu.info.hosts))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=cluster.driver_environment(), **pipes) as driver:

        def call():
            print(file=driver.stdin, flush=True)
            return json.loads(driver.stdout.readline())

        yield call


def extra_memory(work):
    def read(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read("VmRSS")
    work()
    return read("VmHWM") - before, read("VmRSS") - before


def main(kind="v6e-16"):
    with contextlib.ExitStack() as stack:
        tpu = stack.enter_context(tpunb.connect(simulate=kind))
        hosts, profile = len(tpu.info.hosts), stack.enter_context(tempfile.TemporaryDirectory())
        client = stack.enter_context(ipyparallel.Cluster(n=hosts, profile_dir=profile, log_level=40))
        direct, broadcast = client[:], client.broadcast_view()
        contestants = {
            "tpunb": lambda: tpu.run("pass"),
            "ipyparallel, direct": lambda: direct.execute("pass", block=True),
            "ipyparallel, broadcast": lambda: broadcast.execute("pass", block=True),
            "bare Ray actors": stack.enter_context(bare_ray(tpu)),
        }
        report(f"Empty cell, {hosts} hosts", interleaved(contestants, rounds=10, repeat=30))
        if hosts > 4:
            return
        data = {"a": np.ones(256 * 10**6, np.uint8)}
        contestants = {
            "tpunb": lambda: tpu.push(data),
            "ipyparallel, direct": lambda: direct.push(data, block=True),
            "ipyparallel, broadcast": lambda: broadcast.push(data, block=True),
        }
        report(f"Push 256 MB to {hosts} hosts", interleaved(contestants, rounds=5))
        contestants = {"tpunb": lambda: tpu.pull("a"), "ipyparallel": lambda: client[0].pull("a", block=True)}
        report("Pull 256 MB", interleaved(contestants, rounds=5))
        print("\nThe notebook's extra memory, in copies of the 256 MB: at its peak, and afterwards")
        for name, move in {
            "tpunb, push": lambda: tpu.push(data),
            "tpunb, pull": contestants["tpunb"],
            "ipyparallel, push": lambda: direct.push(data, block=True),
            "ipyparallel, pull": contestants["ipyparallel"],
        }.items():
            print(f"  {name:24}", *(f"{size / data['a'].nbytes:6.2f}" for size in extra_memory(move)))


if __name__ == "__main__":
    main(*sys.argv[1:])
