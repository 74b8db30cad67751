"""Kills a worker at a seeded moment, and checks that the state that comes back is a whole one from a single step."""

import os
import random
import signal
import threading
import time

import tpunb

# After n steps every number has had n added, and `count` is n. The arrays are large enough for a copy to take a while.
SETUP = """
import tpunb
shape = (16, 1 << 16)
base = np.arange(16, dtype=np.float32)[:, None] + np.zeros(shape, np.float32)
fresh = lambda: {"split": put(base, ("data", "model")), "halves": put(base, "model"), "whole": put(base[0]), "count": 0}
advance = jax.jit(lambda arrays: jax.tree.map(lambda a: a + 1 + 0 * arrays["split"][3, 0], arrays), donate_argnums=0)
def step(state):
    return advance({name: a for name, a in state.items() if name != "count"}) | {"count": state["count"] + 1}
def steps_in(state):
    shards = [(name, s) for name in ("split", "halves", "whole") for s in state[name].addressable_shards]
    return {state["count"]}.union(*(np.unique(s.data - (base[0] if name == "whole" else base)[s.index]).tolist() for name, s in shards))
state, twin = fresh(), 0
"""
# Has one rank kill itself at its nth transfer to or from its agent's vault.
BOMB = """
from tpunb.transport.vault import VaultLink
def arm(name, fuse):
    original, calls = getattr(VaultLink, name), iter(range(10**6))
    def counting(*args):
        if next(calls) == fuse: os.kill(os.getpid(), 9)
        return original(*args)
    setattr(VaultLink, name, counting)
arm({!r}, {})
"""
MOMENTS = ("running cells", "running a loop", "sending a piece", "ending a copy", "dropping old copies", "restoring")


def trial(tpu, directory, seed):
    """Returns the kind of moment. The slice must have run `SETUP` as a setup cell, and be protecting state and twin."""
    chance = random.Random(seed)
    moment, victim = MOMENTS[seed % len(MOMENTS)], chance.randrange(len(tpu.info.hosts))
    uses_checkpoints = moment == "running a loop" or (moment != "running cells" and chance.random() < 0.5)
    opening = f"checkpoints = tpunb.Checkpoints('{directory}/{seed}', every=10**6, memory_every=2)"
    tpu.run("state, twin = fresh(), 0")
    if uses_checkpoints:
        tpu.run(f"{opening}\nown = step(step(fresh())); checkpoints.save(1, own);")
    finished, killer = 0, None
    if moment.startswith("running"):
        killer = threading.Timer(chance.uniform(0, 0.8), os.kill, (tpu.info.hosts[victim].pid, signal.SIGKILL))
        killer.start()
    else:
        method, most = {"sending a piece": ("put_piece", 25), "ending a copy": ("put_versions", 3), "dropping old copies": ("drop", 6), "restoring": ("get_piece", 8)}[moment]  # fmt: skip
    try:
        if not killer:
            tpu.run(BOMB.format(method, chance.randrange(most)), hosts=victim)
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            if uses_checkpoints and moment == "restoring":
                tpu.run("own, _ = checkpoints.restore(fresh())")
            elif uses_checkpoints:
                tpu.train("for n in tpunb.steps(2, 10**6): own = step(own); checkpoints.save(n, own)")
            elif moment == "restoring":
                tpu.run("state, twin = step(state), twin + 1")
                tpu.undo("state", "twin")
            else:
                tpu.run("state, twin = step(state), twin + 1")
                finished += 1
        raise AssertionError("no worker was killed")
    except tpunb.HostLostError:
        pass
    if killer:
        killer.join()
    tpu.restart(replay=True)
    found = set().union(*tpu.eval("steps_in(state) | {twin}"))
    assert found in ({finished}, {finished + 1}), f"seed {seed}: {found} after {finished} finished cells"
    if uses_checkpoints:
        tpu.run(f"{opening}\nown, start = checkpoints.restore(fresh())")
        (count,) = set().union(*tpu.eval("steps_in(own) | {start}"))
        assert count >= 2 and count % 2 == 0, f"seed {seed}: step {count}"
    return moment
