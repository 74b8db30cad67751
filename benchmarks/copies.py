"""A copy in memory beside Orbax's asynchronous save and a plain memory copy; and the time from a crash to a step."""

import contextlib
import io
import os
import signal
import sys
import tempfile
import time

import tpunb
from benchmarks.timing import interleaved, report
from tests.support.processes import wait_until
from tests.support.slices import PRELUDE

LEAVES = 16
SETUP = """
import itertools, orbax.checkpoint as ocp
rows = NamedSharding(mesh, P(("data", "model")))
shape = (16, {megabytes} * 10**6 * jax.process_count() // (16 * 4 * {leaves}))
ramp = jax.jit(lambda n: n + jnp.arange(np.prod(shape), dtype=jnp.float32).reshape(shape) / 7, out_shardings=rows)
state = [ramp(n / {leaves}) for n in range({leaves})]
step = jax.jit(lambda state: [a + 1.37 for a in state], donate_argnums=0)
numbers = itertools.count()
def held_up(save, wait):
    "The seconds in `save`, and those by which it delays the end of the next step, which donates the state."
    global state
    def timed(save):
        global state
        state = jax.block_until_ready(step(state)); tpunb.barrier()
        start = time.perf_counter(); save(next(numbers), state); saved = time.perf_counter()
        state = jax.block_until_ready(step(state))
        return saved - start, time.perf_counter() - start
    (_, alone), (in_save, both) = timed(lambda *_: None), timed(save)
    wait()
    return in_save, both - alone
"""
OPENING = """
checkpoints = tpunb.Checkpoints("{0}/memory", every=10**9, memory_every=1)
manager = ocp.CheckpointManager("{0}/orbax", options=ocp.CheckpointManagerOptions(max_to_keep=1))
"""
CONTESTANTS = {
    "tpunb": "checkpoints.save, checkpoints.wait",
    "Orbax": "lambda n, state: manager.save(n, args=ocp.args.StandardSave(state)), manager.wait_until_finished",
    "a memory copy": "lambda n, state: [np.array(s.data) for a in state for s in a.addressable_shards], list",
}
RUN = """
checkpoints = tpunb.Checkpoints("{}/run", every=10**9, memory_every=2)
state, start = checkpoints.restore(state)
for n in tpunb.steps(start, start + 1 if start else None):
    state = jax.block_until_ready(step(state))
    stepped_at = time.time()
    checkpoints.save(n, state) if n < 2 else time.sleep(0.2)
"""


def time_copies(tpu, directory, title):
    tpu.run(OPENING.format(directory))
    in_save = {name: [] for name in CONTESTANTS}

    def contestant(name):
        seconds = tpu.eval(f"held_up({CONTESTANTS[name]})")
        in_save[name].append(max(first for first, _ in seconds))
        return max(second for _, second in seconds)

    delays = interleaved({name: lambda name=name: contestant(name) for name in CONTESTANTS}, rounds=5)
    report(f"Seconds in the call, {title}", {name: sorted(times[1:])[2] for name, times in in_save.items()})
    report(f"The delay of the next step's end, {title}", delays)
    tpu.protect(off=True)


def time_recovery(tpu, directory):
    run = tpu.train(RUN.format(directory), retries=1, background=True)
    wait_until(lambda: tpu.protect().copies, 120)
    killed_at = time.time()
    os.kill(tpu.info.hosts[1].pid, signal.SIGKILL)
    run.wait()
    assert tpu.pull("start") == 2
    return max(tpu.eval("stepped_at")) - killed_at


def main(*sizes):
    for megabytes in sizes or (100, 1000):
        # With two hosts, as four would not have room for all contestants in the memory of a small machine.
        for kind in ("v4-16", "v6e-16"):
            with tempfile.TemporaryDirectory() as directory, tpunb.connect(simulate=kind) as tpu:
                os.environ["TPUNB_RUNS"], title = directory, f"{megabytes:,} MB per host of a {kind}"
                tpu.run(PRELUDE + SETUP.format(megabytes=megabytes, leaves=LEAVES), setup=True)
                if kind == "v4-16":
                    time_copies(tpu, directory, title)
                else:
                    with contextlib.redirect_stdout(io.StringIO()):
                        seconds = time_recovery(tpu, directory)
                    print(f"\nFrom a crash to the end of the next step, {title}: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
