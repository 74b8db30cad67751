"""A run's time per step, beside the same loop's own time up to `block_until_ready`."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import tpunb

ROUNDS = 5
SETUP = """
import time, jax, jax.numpy as jnp, numpy as np, tpunb
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("all",)), jax.P("all"))

@jax.jit(donate_argnums=0)
def step(a):
    for _ in range(4):
        a = jnp.tanh(a @ jnp.eye(512))
    return a, a.mean()

a = jax.jit(lambda: jnp.ones((4096, 512)), out_shardings=rows)()
a, loss = jax.block_until_ready(step(a))
"""
LOOP = """
began = time.perf_counter()
for _ in {steps}({count}):
    a, loss = step(a)
    {report}
a.block_until_ready()
seconds = (time.perf_counter() - began) / {count}
"""


def ratio(tpu, script, form, count):
    report = "tpunb.report(loss=loss)" if form == "a cell with report" else ""
    if form == "a script":
        script.write_text(SETUP + LOOP.format(steps="range", count=count, report=report))
        run = tpu.run_script(str(script))
    else:
        run = tpu.train(LOOP.format(steps="tpunb.steps", count=count, report=report))
    return run.dashboard().figures.step_seconds / tpu.eval("seconds")[0]


def main(kind="v4-16"):
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TPUNB_RUNS"] = directory
        script = Path(directory, "code", "train.py")
        script.parent.mkdir()
        with tpunb.connect(simulate=kind) as tpu:
            tpu.run(SETUP)
            lines = [f"\nThe time per step, divided by the loop's own, {kind}"]
            for form in ("a cell", "a cell with report", "a script"):
                for count in (10, 60):
                    ratios = [ratio(tpu, script, form, count) for _ in range(ROUNDS)]
                    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
                    lines.append(f"  {form:20} {count:3} steps  {statistics.median(ratios):.3f}  ({spread})")
    print("\n".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
