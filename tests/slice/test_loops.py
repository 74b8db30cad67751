"""Each kind of loop across hosts. `tests/unit/training/test_loops.py` has more cases, on one."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tpunb
from tests.support.loops import COMMON, KINDS, loop_of, losses
from tests.support.plain import curve
from tests.support.processes import wait_until

ON_HOST_0 = "if host == 0: local(np.ones((4, 4), np.float32))"


@pytest.mark.parametrize("kind", ["pmap", "shard_map outside jit", "ahead of time", "ref", "two programs"])
def test_a_loop_is_counted_tracked_paused_and_stopped(tpu, kind):
    before = f"local = jax.jit(lambda a: a.sum())\nfor _ in range(5):\n    {ON_HOST_0}"
    after = f"{ON_HOST_0}\n{KINDS[kind][2]}\ntime.sleep(0.01 + 0.002 * host)"
    run = tpu.train(loop_of(kind, "itertools.count()", before, after), background=True, track=["loss", "i"])
    try:
        wait_until(lambda: (run.dashboard().figures.done or 0) > 1)
        run.pause()
        assert len(set(tpu.eval("i"))) == 1
        run.resume()
    finally:
        run.stop()
    (last,) = set(tpu.eval("i"))
    assert run.state == "stopped" and run.dashboard().figures.done == last + 1
    for host in 0, 3:
        assert curve(run, "i", host) == {step: step for step in range(last + 1)}
        assert curve(run, "loss", host) == pytest.approx(losses(last + 1), abs=1e-35)


def test_tracking_launches_nothing_across_hosts(tpu):
    before = "class Look:\n    total = property(lambda _: w.sum())\nlook = Look()"
    text = tpu.train(loop_of("jit", "range(4)", before, "look"), track=["look.total", "w[0]"]).dashboard().text()
    assert "Reading it would launch a program across hosts" in text and "It is sharded across hosts" in text


def test_a_tracked_nan_on_one_host_pauses_all_at_its_step(tpu):
    code = loop_of("pmap", "range(99)", after="own = np.nan if (host, i) == (2, 5) else 1.0")
    code = code.replace("jax.pmap(descend)", "jax.jit(jax.vmap(descend))")  # so that no launch spans hosts
    run = tpu.train(code, track=["own"], stop_on_nan=True)
    try:
        assert "`own` is NaN at step 5, as host 2 has reported" in run.dashboard().text() and tpu.eval("i") == [5] * 4
    finally:
        run.stop()


SCAN = """
def body(w, i):
    jax.debug.callback(tell, i, jnp.sqrt(3.5 - i))
    return w / 2, None
def tell(i, loss):
    tpunb.report_steps(i, loss=loss)
    while i == 5 and not os.path.exists({!r}):
        time.sleep(0.01)
w, _ = jax.jit(lambda w: jax.lax.scan(body, w, jnp.arange(8)))(np.ones(4))
w.block_until_ready()
went_on = True
"""


def test_a_nan_inside_a_scan_pauses_after_it(tpu):
    run = tpu.train(COMMON + SCAN.format("/"), stop_on_nan=True)
    try:
        assert "`loss` is NaN at step 4" in run.dashboard().text() and not tpu.pull("'went_on' in globals()")
    finally:
        run.stop()


def test_pause_and_stop_say_that_they_wait_for_a_scan(tpu, tmp_path, capsys):
    run, printed = tpu.train(COMMON + SCAN.format(str(tmp_path / "go")), background=True), []
    pool = ThreadPoolExecutor()
    try:
        wait_until(lambda: run.dashboard().figures.done == 6)
        for call, word in (run.pause, "Pausing"), (run.stop, "Stopping"):
            told = f"{word} must wait for the end of the running program"
            pool.submit(call)
            wait_until(lambda told=told: printed.append(capsys.readouterr().err) or told in "".join(printed))
            assert told in run.dashboard().text()
    finally:
        (tmp_path / "go").touch()
        pool.shutdown()
        run.wait()
    assert "must wait" not in run.dashboard().text() and tpunb.runs()[run.name].dashboard().figures.done == 8


BREAKING = """
import time, jax, jax.numpy as jnp
step, p = jax.jit(lambda p: p + 1), jnp.zeros(4)
for i in range(10):
    if i == 7 and jax.process_index() == 2: breakpoint()
    p = step(p)
    time.sleep(0.02 * (jax.process_index() == 2))
    if i == 2: breakpoint()
    if i == 4 and jax.process_index() == 2: breakpoint()
breakpoint()
"""


@pytest.mark.parametrize("cell", ["%tpu_run breaking.py", f"%%tpu{BREAKING}"], ids=["script", "cell"])
def test_breakpoints_hold_all_hosts_at_one_step_without_a_collective(kernel, cell):
    Path(kernel.process.cwd(), "breaking.py").write_text(BREAKING)
    for state in "2 3.0", "4 5.0", "7 7.0", "9 10.0":
        paused = kernel.run(cell).text
        assert kernel.run("%tpu print(i, p[0])").lines == [f"[hosts 0-3] {state}"], paused
        cell = "%tpu_resume"
    assert "Paused at " in paused
    kernel.run("%tpu_resume\n%tpu_sync --off")
