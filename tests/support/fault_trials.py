"""A run with retries, whose hosts are killed at seeded moments: one during a save, and one at any time."""

import os
import random
import signal
import time

import numpy as np

from tests.support import interrupt_trials

SETUP = interrupt_trials.SETUP
STEPS = 60
LOOP = """
reset()
checkpoints = tpunb.Checkpoints("{directory}", every=10)
state, start = checkpoints.restore(state)
for i in tpunb.steps(start, {steps}):
    state, value = step(state, target(i))
    time.sleep(0.05)
    checkpoints.save(i, state)
    tpunb.report(loss=value, pid=os.getpid())
"""


def trial(tpu, directory, seed):
    """Raises AssertionError unless the weights and the metrics are those of an undisturbed run."""
    rng, killed = random.Random(seed), set()
    run = tpu.train(LOOP.format(directory=directory, steps=STEPS), retries=2, background=True)

    def kill_when(condition, delay):
        while True:
            assert run.state == "running", repr(run.dashboard())
            pids = {row["pid"] for row in run.metrics} - killed
            if len(pids) == len(tpu.info.hosts) and condition():
                break
            time.sleep(0.005)
        time.sleep(delay)
        killed.update(pids)
        os.kill(rng.choice(sorted(pids)), signal.SIGKILL)

    def saving_a_later_step():
        names = os.listdir(directory)
        return "9" in names and any("tmp" in name for name in names)

    kill_when(saving_a_later_step, rng.uniform(0, 0.05))
    kill_when(lambda: True, rng.uniform(0, 0.5))
    assert run.wait().state == "finished" and "Retry 2" in repr(run.dashboard())
    np.testing.assert_allclose(tpu.pull("state['w']"), interrupt_trials.expected_weights(STEPS), rtol=1e-5)
    expected = [0.5 * ((interrupt_trials.expected_weights(n) - n % 7) ** 2).sum() for n in range(STEPS)]
    for host in tpu.info.hosts:
        rows = [row for row in run.metrics if row["rank"] == host.rank]
        assert [row["step"] for row in rows] == list(range(STEPS))
        np.testing.assert_allclose([row["loss"] for row in rows], expected, rtol=1e-4)
