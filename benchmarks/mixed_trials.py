"""Cells, mistakes and faults in a seeded order, checked against a model of what the hosts should hold."""

import contextlib
import io
import os
import random
import signal
import tempfile
import threading
import time

import numpy as np

import tpunb

SETUP = """
import os, time, jax, jax.numpy as jnp, numpy as np
host = jax.process_index()
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P("all"))
w = jax.jit(lambda: jnp.arange(64), out_shardings=rows)()
bump = jax.jit(lambda w: w + 1 + (w.sum() < 0), donate_argnums=0)  # adds 1, after a collective
slots = [0] * 8
"""
# How often each of the model's actions is taken.
WEIGHTS = {
    "assign": 300, "step": 250, "look": 100, "move": 50, "train": 10, "log_on_one": 50,
    "raise_on_one": 80, "diverge": 80, "interrupt": 40, "flood": 10,
    "kill": 2, "restart": 1,
}  # fmt: skip


@contextlib.contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"no {kind.__name__} was raised")


class Model:
    def __init__(self, tpu, seed):
        self.tpu, self.rng, self.hosts = tpu, random.Random(seed), range(len(tpu.info.hosts))
        tpu.run(SETUP, setup=True)
        self.reset()

    def reset(self):
        self.bumps, self.slots = 0, [[0] * 8 for _ in self.hosts]

    def act(self, name):
        with contextlib.redirect_stdout(io.StringIO()) as self.printed, contextlib.redirect_stderr(io.StringIO()):
            getattr(self, name)()
        found = self.tpu.eval("slots, int(w.sum())")
        assert found == [(slots, 2016 + 64 * self.bumps) for slots in self.slots], f"after {name}: {found}"

    def any_host(self):
        return self.rng.choice(self.hosts)

    def assign(self):
        chosen = self.rng.sample(self.hosts, self.any_host() + 1)
        slot, value = self.rng.randrange(8), self.rng.randrange(1000)
        self.tpu.run(f"slots[{slot}] += {value} + host", chosen)
        for host in chosen:
            self.slots[host][slot] += value + host

    def step(self):
        count = self.rng.randrange(1, 6)
        self.tpu.run(f"for _ in range({count}): w = bump(w)\nprint(w.min())")
        self.bumps += count
        assert self.printed.getvalue() == f"[hosts 0-{self.hosts[-1]}] {self.bumps}\n"

    def log_on_one(self):
        host = self.any_host()
        self.tpu.run(f"for _ in range(2):\n    w = bump(w); least = w.min()\n    if host == {host}: print(least * 2)")
        self.bumps += 2
        assert self.printed.getvalue() == "".join(f"[host {host}] {2 * (self.bumps - n)}\n" for n in (1, 0))

    def train(self):
        run = self.tpu.train("for i in tpunb.steps(3): w = bump(w); tpunb.report(least=w.min())")
        assert [row["least"] for row in run.metrics if row["host"] == 0] == [self.bumps + n for n in (1, 2, 3)]
        self.bumps += 3

    def look(self):
        start = self.rng.randrange(64)
        np.testing.assert_array_equal(self.tpu.ref("w")[start:], np.arange(start, 64) + self.bumps)
        assert self.tpu.inspect("w").stats.max == 63 + self.bumps

    def move(self):
        data = np.random.default_rng(self.rng.randrange(2**32)).random(self.rng.randrange(1, 500_000))
        self.tpu.push({"data": data})
        np.testing.assert_array_equal(self.tpu.pull("data", host=self.any_host()), data)

    def raise_on_one(self):
        with raises(tpunb.RemoteError):
            self.tpu.run(f"w = bump(w)\nif host == {self.any_host()}: raise KeyError(host)\nw = bump(w)")
        self.bumps += 1

    def diverge(self):
        host = self.any_host()
        mistakes = [
            f"if host == {host}: w.sum()",
            f"if host == {host}: w + 1",
            f"w.max() if host == {host} else w.min()",
        ]
        with raises(tpunb.DivergenceError):
            self.tpu.run(f"{self.rng.choice(mistakes)}\nw = bump(w)")

    def flood(self):
        self.tpu.run("for n in range(20_000): print(n, host)")
        assert all(f"19999 {host}\n" in self.printed.getvalue() for host in self.hosts)

    def during_a_loop(self, disturb, error):
        delay = self.rng.uniform(0, 0.1)
        with tempfile.TemporaryDirectory() as directory:

            def wait():
                while len(os.listdir(directory)) < len(self.hosts):
                    time.sleep(0.002)
                time.sleep(delay)
                disturb()

            threading.Thread(target=wait, daemon=True).start()
            with raises(error):
                self.tpu.run(f"n = 0; os.mkdir(f'{directory}/{{host}}')\nwhile True: w = bump(w); n += 1")

    def interrupt(self):
        self.during_a_loop(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT), KeyboardInterrupt)
        (count,) = set(self.tpu.eval("n"))
        self.bumps += count

    def kill(self):
        pid = self.tpu.info.hosts[self.any_host()].pid
        self.during_a_loop(lambda: os.kill(pid, signal.SIGKILL), tpunb.HostLostError)
        self.restart()

    def restart(self):
        self.tpu.restart(replay=True)
        self.reset()
