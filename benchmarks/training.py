"""A 100 ms step with the guard, reports and a live dashboard in a real kernel, beside bare multi-process JAX."""

import ast
import sys
import tempfile

from benchmarks.bare_jax import bare_jax
from benchmarks.guard import SETUP, STEPS, rounds_for_100_ms
from benchmarks.timing import interleaved, report
from tests.support.kernel import Kernel

TIMES = 100
RUN = """%%tpu_train
start = time.perf_counter()
for _ in tpunb.steps({times}):
    w, loss = step(w, {rounds})
    tpunb.report(loss=loss)
loss.block_until_ready()
seconds = (time.perf_counter() - start) / {times}
"""


def main(kind="v4-16"):
    with tempfile.TemporaryDirectory() as directory, Kernel(cwd=directory, TPUNB_WIDGETS="1") as kernel:
        kernel.run(f"%tpu_connect --simulate {kind}")
        kernel.run(f"%%tpu\n{SETUP}")

        def pull(expr):
            return ast.literal_eval(kernel.run(f"print(repr(__import__('tpunb').current().pull({expr!r})))").text)

        with bare_jax(pull) as bare:
            bare(SETUP)
            sizes = {"rounds": rounds_for_100_ms(bare), "times": TIMES}
            contestants = {
                "tpunb": lambda: kernel.run(RUN.format(**sizes)) and pull("seconds"),
                "bare JAX": lambda: bare(STEPS.format(**sizes)),
            }
            report(f"A training step, {kind}", interleaved(contestants, rounds=5))
        kernel.run("%tpu_disconnect")


if __name__ == "__main__":
    main(*sys.argv[1:])
