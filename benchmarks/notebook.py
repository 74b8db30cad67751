"""What a front end sees of a real kernel, beside ipyparallel's `%%px` in the same kernel."""

import json
import subprocess
import sys
import tempfile
import time

from benchmarks.timing import interleaved, report
from tests.support.kernel import Kernel

PEER = """
import ipyparallel
cluster = ipyparallel.Cluster(n=4, profile_dir="profile", log_level=40)
client = cluster.start_and_connect_sync()
client.broadcast_view().activate("broadcast")
"""
MAGICS = {
    "tpunb": "%%tpu",
    "ipyparallel, direct": "%%px --block",
    "ipyparallel, broadcast": "%%pxbroadcast --block",
}
FLOOD = """
import os, time
for n in range(20_000):
    print(f"step {n} of process {os.getpid()}")
    if n % 100 == 0: time.sleep(0.05)
"""
LOADING = """
import sys, time, IPython
shell, start = IPython.InteractiveShell.instance(), time.perf_counter()
shell.run_cell(sys.argv[1]).raise_error()
print(time.perf_counter() - start)
"""


def print_delay(kernel, magic):
    delays = []

    def look(cell):
        for word in cell.text.split():
            if word.startswith("at="):
                return delays.append(time.time() - float(word[3:])) or True

    kernel.run(f"{magic}\nimport time; print(f'at={{time.time()}}'); time.sleep(0.6)", watch=look)
    return delays[0]


def loading(cell):
    return float(subprocess.check_output([sys.executable, "-c", LOADING, cell]))


def main():
    contestants = {"tpunb": lambda: loading("%load_ext tpunb"), "ipyparallel": lambda: loading("import ipyparallel")}
    report("Loading", interleaved(contestants, rounds=5))
    with tempfile.TemporaryDirectory() as directory, Kernel(cwd=directory) as kernel:
        kernel.run("%tpu_connect --simulate v6e-16")
        kernel.run(PEER)
        try:
            cells = {name: lambda magic=magic: kernel.run(f"{magic}\npass") for name, magic in MAGICS.items()}
            report("Empty cell, as the Jupyter client sees it, 4 hosts", interleaved(cells, rounds=10, repeat=20))
            pair = dict(list(MAGICS.items())[:2])
            prints = {name: lambda magic=magic: print_delay(kernel, magic) for name, magic in pair.items()}
            report("An unflushed print, to the front end", interleaved(prints, rounds=9))
            print("\n20,000 lines per host over 10 s, sent to the front end")
            for name, magic in pair.items():
                print(f"  {name:24} {len(json.dumps(kernel.run(magic + FLOOD).messages, default=str)) / 1e6:9.2f} MB")
        finally:
            kernel.run("cluster.stop_cluster_sync()\n%tpu_disconnect")


if __name__ == "__main__":
    main()
