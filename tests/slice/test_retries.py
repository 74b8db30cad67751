"""A retry gives the numbers of an undisturbed run. `tests/unit/protection/test_pinning.py` has many more cases."""

import os
import signal

import numpy as np

from tests.support.processes import wait_until

LOOP = """
def main(w):
    boost = 1
    for step in tpunb.steps(None):
        w = advance(w, boost * scale())
        tpunb.report(top=w.max(), own=own)
        time.sleep(0.01)
        if os.path.exists(f"{directory}/{{step}}"): break
    return w
w = main(w)
"""


def test_a_retry_has_the_values_of_the_start_and_each_assignment_at_its_step(tpu, tmp_path):
    def tops():
        return [row["top"] for row in run.metrics if row["rank"] == 0]

    def next_steps():
        seen = len(tops())
        wait_until(lambda: len(tops()) > seen + 1)

    tpu.push({"lr": 100.0})
    tpu.run("lr, w, own = 1.0, x + 1, 10 * host\nimport math\ndef scale(): return math.floor(2.5)")
    tpu.run("advance = jax.jit(lambda w, n: w + n * lr)")
    run = tpu.train(LOOP.format(directory=tmp_path), retries=1, background=True)
    next_steps()
    tpu.protect("w")
    tpu.push({"lr": 3.0})
    next_steps()
    run.pause()
    tpu.run("boost, w = 5, w - 1000")
    run.resume()
    wait_until(lambda: np.diff(tops())[-1] == 30)
    undisturbed = tops()
    next_steps()
    (tmp_path / str(len(undisturbed) - 1)).touch()  # the step at which the retry ends
    os.kill(tpu.info.hosts[1].pid, signal.SIGKILL)
    assert run.wait().state == "finished" and tops() == undisturbed
    assert set(np.diff(undisturbed)) == {2, 6, 30 - 1000, 30} and tpu.eval("own") == [0, 10, 20, 30]
    assert tpu.pull("w").max() == undisturbed[-1] and "`boost` of main()" in run.dashboard().text()
    tpu.protect(off=True)
    wait_until(lambda: not tpu.protect().nbytes)
