"""A whole script under `%tpu_run` on one host, beside `python script.py`."""

import contextlib
import functools
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tpunb
from benchmarks.timing import interleaved, report

SCRIPT = """
import sys, jax, jax.numpy as jnp

@jax.jit
def step(weights):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((w - 1) ** 2))(weights)
    return weights - 0.1 * gradient, loss

weights = jnp.zeros(1000)
for number in range(int(sys.argv[1])):
    weights, loss = step(weights)
    print(f"step {number}: loss={float(loss):.6f}")
"""


def in_python(steps):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "train.py", str(steps)], env=env, capture_output=True, check=True)


def in_tpunb(tpu, steps, fresh):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if not fresh:
            tpu.run("keeps_the_workers = True")
        tpu.run_script("train.py", [steps], fresh=fresh)


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), tpunb.connect(simulate="v4-8") as tpu:
        Path("train.py").write_text(SCRIPT)
        for steps in (10, 20_000):
            ways = {
                "tpunb": functools.partial(in_tpunb, tpu, steps, fresh=True),
                "in the same workers": functools.partial(in_tpunb, tpu, steps, fresh=False),
                "python": functools.partial(in_python, steps),
            }
            report(f"A script that prints its loss at each of {steps:,} tiny steps", interleaved(ways, rounds=5))


if __name__ == "__main__":
    main()
