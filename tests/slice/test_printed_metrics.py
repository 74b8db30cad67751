"""Curves from what a run prints, on real hosts."""

import math

import pytest

from tests.support.plain import curve

LOOP = """
import os, subprocess, sys, jax, jax.numpy as jnp
print("settings: lr=0.1, batch_size=8, started 2027-01-03 01:39:44")
step, w = jax.jit(lambda w: w / 2), jnp.ones(4)
for n in range(6):
    w = step(w)
    loss = float(w[0])
"""
HALVES = {n: 0.5 ** (n + 1) for n in range(6)}


@pytest.fixture
def run_script(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, **options):
        (tmp_path / "printing.py").write_text(text)
        return tpu.run_script("printing.py", **options)

    yield run
    tpu.sync(off=True)


def test_a_script_gets_curves_however_it_prints(run_script):
    run = run_script(
        LOOP
        + """
    print("loss:", loss)
    print(f"[eval] step {10 * n} loss {2 * loss}", file=sys.stderr)
    os.write(1, f"step {n} raw={loss}\\n".encode())
    if jax.process_index() == 1:
        subprocess.run(["sh", "-c", f"echo step {n} child={loss} >&2"])
"""
    )
    for host in (0, 1):
        assert curve(run, "loss", host) == curve(run, "raw", host) == HALVES
        assert curve(run, "eval/loss", host) == {10 * n: 2 * loss for n, loss in HALVES.items()}
    assert (curve(run, "child", 0), curve(run, "child", 1)) == ({}, HALVES)
    names = {name for row in run.metrics for name in row} - {"step", "host", "rank", "time"}
    assert names == {"loss", "eval/loss", "raw", "child"}
    assert "Read from the output: " in repr(run.dashboard())


def test_a_cell_gets_curves_and_what_it_also_reports_stays_exact(tpu):
    run = tpu.train(
        "for n in tpunb.steps(3, 6):\n"
        "    print(f'Loss {1 / n:.2f}, acc {n}.5%')\n"
        "    if jax.process_index() == 0: tpunb.report(loss=1 / n)"
    )
    assert curve(run, "loss") == {n: 1 / n for n in (3, 4, 5)} and not curve(run, "Loss", host=1)
    assert curve(run, "acc") == {3: 3.5, 4: 4.5, 5: 5.5}


def test_a_nan_that_one_host_prints_pauses_before_the_next_step(tpu, run_script):
    line = "    print(f'step {n}: loss={float(\"nan\") if n >= 3 and jax.process_index() == 1 else loss}, best=inf')"
    run = run_script(LOOP + line, stop_on_nan=True)
    try:
        assert run.state == "paused" and "`loss` is NaN at step 3, as host 1" in repr(run.dashboard())
        assert tpu.eval("n")[1] == 3
        tpu.run("print('step 4: loss=7.0, best=1.0')")
        run.resume()
        assert run.wait().state == "finished"
    finally:
        run.stop()
    assert curve(run, "loss") == HALVES and math.isnan(curve(run, "loss", host=1)[5])
