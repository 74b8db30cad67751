"""Thousands of mixed actions, and what they leave behind: `python -m benchmarks.stress_mixed [COUNT] [SEED]`."""

import collections
import faulthandler
import os
import subprocess
import sys
import tempfile

import psutil

import tpunb
from benchmarks.mixed_trials import WEIGHTS, Model
from tests.support.processes import survivors, wait_until
from tpunb.cluster.launch.simulate import simulate
from tpunb.model.generations import parse_type

HANG_SECONDS = 90
ALLOWED_GROWTH = {"MiB": 20, "descriptors": 4, "threads": 4}
RAY_RESOURCES = """
import sys, ray
ray.init(sys.argv[1], logging_level="ERROR")
total, free = ray.cluster_resources(), ray.available_resources()
print(*(int(total[name] - free.get(name, 0)) for name in ("TPU", "object_store_memory")))
"""


def processes(tpu):
    workers = [psutil.Process(host.pid) for host in tpu.info.hosts]
    found = {"notebook": psutil.Process(), "controller": psutil.Process(tpu._session.controller_pid)}
    return (
        found
        | {f"agent {n}": w.parent() for n, w in enumerate(workers)}
        | {f"worker {n}": w for n, w in enumerate(workers)}
    )


def usage(tpu, cluster):
    found = {("Ray's directory", "MiB"): sum(f.lstat().st_size for f in cluster.directory.rglob("*")) / 2**20}
    for name, process in processes(tpu).items():
        memory = process.memory_info()  # pages of files come and go with the machine's cache
        values = (memory.rss - memory.shared) / 2**20, process.num_fds(), process.num_threads()
        found |= {(name, unit): value for unit, value in zip(ALLOWED_GROWTH, values)}
    return found


def held_in_ray(cluster):
    """Chips, and bytes of objects."""
    command = [sys.executable, "-c", RAY_RESOURCES, cluster.address]
    return tuple(map(int, subprocess.check_output(command, env=cluster.driver_environment()).split()))


def stress(tpu, cluster, count, seed):
    model, taken = Model(tpu, seed), collections.Counter()

    def take(actions, weights):
        for name in model.rng.choices(list(weights), list(weights.values()), k=actions):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            taken[name] += 1
            model.act(name)
        faulthandler.cancel_dump_traceback_later()

    # Workers are compared over the last third, which replaces none of them; the other processes over two thirds.
    harmless = {name: weight for name, weight in WEIGHTS.items() if name not in ("kill", "restart")}
    take(count // 3, WEIGHTS)
    before = usage(tpu, cluster)
    take(count // 4, WEIGHTS)
    take(count // 12, harmless)
    before |= {key: value for key, value in usage(tpu, cluster).items() if key[0].startswith("worker")}
    take(count // 3, harmless)
    print(f"{taken.total()} actions, each followed by a check: {dict(taken.most_common())}")
    growth = {key: value - before[key] for key, value in usage(tpu, cluster).items()}
    print("Growth:", ", ".join(f"{name} {value:+.3g} {unit}" for (name, unit), value in growth.items() if value))
    assert all(value <= ALLOWED_GROWTH[unit] for (_, unit), value in growth.items())


def main(count="3000", seed="0"):
    cluster = simulate([parse_type("v6e-16")])
    try:
        with tempfile.TemporaryDirectory() as os.environ["TPUNB_RUNS"], tpunb.connect(cluster.wait(120)) as tpu:
            stress(tpu, cluster, int(count), int(seed))
            assert (held := held_in_ray(cluster)) == (16, 0), held
            ours, everything = list(processes(tpu).values())[1:], psutil.Process().children(recursive=True)
        wait_until(lambda: not survivors(ours) and held_in_ray(cluster) == (0, 0))
    finally:
        cluster.stop()
    wait_until(lambda: not survivors(everything) and not cluster.directory.exists())
    print("No object, reservation, process or directory was left.")


if __name__ == "__main__":
    main(*sys.argv[1:])
