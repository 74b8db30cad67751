"""What the guard adds to a launch and to a 100 ms step, beside bare multi-process JAX."""

import statistics
import sys

import tpunb
from benchmarks.bare_jax import bare_jax
from benchmarks.timing import interleaved, report

SETUP = """
import time, psutil, jax, jax.numpy as jnp
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P("all"))
ones = jax.jit(lambda *shape: jnp.ones(shape), static_argnums=(0, 1), out_shardings=rows)
states = {count: [ones(16, 2) for _ in range(count)] for count in (1, 300)}
local = jax.jit(lambda state: [state[0] + 1, *state[1:]], donate_argnums=0)
reducing = jax.jit(lambda state: [state[0] - state[0].mean(), *state[1:]], donate_argnums=0)
w = ones(1024, 256)
@jax.jit(donate_argnums=0)
def step(w, rounds):
    w = jax.lax.fori_loop(0, rounds, lambda _, w: jnp.tanh(w @ jnp.full((256, 256), 0.01)), w)
    return w, w.mean()
"""
LAUNCHES = """
start = time.perf_counter()
for _ in range({times}): states[{count}] = {program}(states[{count}])
jax.block_until_ready(states[{count}])
seconds = (time.perf_counter() - start) / {times}
"""
STEPS = """
start = time.perf_counter()
for _ in range({times}): w, loss = step(w, {rounds})
loss.block_until_ready()
seconds = (time.perf_counter() - start) / {times}
"""
# Both kinds of step run in the same processes, one after the other, so that the machine's changes of speed cancel out.
# Each step is waited for, so the guard's work can't overlap the step before it.
PAIRS = """
from unittest import mock
from tpunb.backends.jax.hooks import launching
guarded, plain = (jax.jit(lambda w, rounds: step(w, rounds), donate_argnums=0) for _ in range(2))
ours, theirs = w + 0, w + 0
with mock.patch.object(launching, "_listeners", []):
    theirs, _ = plain(theirs, rounds)  # from now on, JAX calls this one without any of tpunb's hooks
ours, _ = guarded(ours, rounds)
def timed(function, w):
    start = time.perf_counter()
    w, loss = function(w, rounds)
    loss.block_until_ready()
    return w, time.perf_counter() - start
pairs = []
for pair in range(count):
    if pair % 2: ours, with_guard = timed(guarded, ours)
    theirs, without = timed(plain, theirs)
    if not pair % 2: ours, with_guard = timed(guarded, ours)
    pairs.append((with_guard, without))
"""


def measure_pairs(tpu, rounds, count=1000):
    tpu.run(f"rounds, count = {rounds}, {count}\n{PAIRS}")
    pairs = tpu.pull("pairs")
    step = statistics.fmean(without for _, without in pairs)
    added = [with_guard - without for with_guard, without in pairs]
    mean, margin = statistics.fmean(added), 1.96 * statistics.stdev(added) / count**0.5
    print(f"\nA step of {step * 1e3:.0f} ms, {len(tpu.info.hosts)} hosts, {count} pairs, 95% confidence")
    print(f"  added: {mean * 1e3:.2f} ± {margin * 1e3:.2f} ms, or {mean / step:.2%} ± {margin / step:.2%}")


def rounds_for_100_ms(bare):
    rounds = 20
    for _ in range(4):
        rounds = max(1, round(rounds * 0.1 / bare(STEPS.format(rounds=rounds, times=10))))
    return rounds


def measure(kind):
    with tpunb.connect(simulate=kind) as tpu, bare_jax(tpu.pull) as bare:
        tpu.run(SETUP)
        bare(SETUP)
        hosts = len(tpu.info.hosts)

        def compare(title, code, rounds):
            seconds = interleaved(
                {"tpunb": lambda: tpu.run(code) or tpu.pull("seconds"), "bare JAX": lambda: bare(code)}, rounds
            )
            report(f"{title}, {hosts} hosts", seconds)
            print(f"  added: {(seconds['tpunb'] - seconds['bare JAX']) * 1e3:.2f} ms")

        for program, kind in (("reducing", "an all-reduce"), ("local", "no collective")):
            for count, times in ((1, 200), (300, 40)):
                code = LAUNCHES.format(program=program, count=count, times=times)
                compare(f"A launch with {kind} and {count} arrays", code, 11)
        if hosts == 2:
            measure_pairs(tpu, rounds_for_100_ms(bare))
            memory = f"[psutil.Process(pid).memory_info().rss for pid in (None, {tpu._session.controller_pid})]"
            tpu.run(LAUNCHES.format(program="local", count=1, times=5000))
            before = tpu.pull(memory)
            tpu.run(LAUNCHES.format(program="local", count=1, times=100_000))
            worker, controller = ((after - start) / 2**20 for start, after in zip(before, tpu.pull(memory)))
            print(f"\n100,000 launches: a worker grew by {worker:.1f} MiB, and the controller by {controller:.1f} MiB")


def main(*kinds):
    for kind in kinds or ("v4-16", "v6e-16"):
        measure(kind)


if __name__ == "__main__":
    main(*sys.argv[1:])
