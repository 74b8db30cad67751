"""Inspecting one large array, beside pulling it and asking NumPy: the time, the bytes moved, and the memory taken."""

import inspect
import re
import time
from pathlib import Path
from unittest import mock

import numpy as np

import tpunb
from benchmarks.timing import interleaved, report
from tests.support.reading import bytes_read
from tests.support.slices import PRELUDE
from tpunb.views.live import page

ARRAY = """
w = None
w = jax.jit(
    lambda: jnp.sin(jnp.arange({rows}.0)[:, None] / 100 + jnp.arange(8192.0) / 300),
    out_shardings=NamedSharding(mesh, P("data", "model")),
)().block_until_ready()
"""


def peak_memory():
    """The most that this process has held since the previous call, and what it holds now."""
    status = Path("/proc/self/status").read_text()
    Path("/proc/self/clear_refs").write_text("5")
    return [1024 * int(re.search(rf"{name}:\s+(\d+)", status)[1]) for name in ("VmHWM", "VmRSS")]


def inspect_for_a_page(tpu):
    with mock.patch.object(page, "is_watching", return_value=True):  # so that the hosts get ready for zooming
        view = tpu.inspect("w")
    view.bundle()
    return view.stats.min, view.stats.max, view.stats.mean, view.stats.std, view.stats.nan


def pull_and_summarise(tpu):
    w = tpu.pull("w")
    return w.min(), w.max(), w.mean(dtype=np.float64), w.std(dtype=np.float64), np.isnan(w).sum()


def costs(tpu, work):
    """Gives the answers of `work`, and a line on the bytes read and on how far each process's memory has risen."""
    before = [*tpu.eval("peak_memory()"), peak_memory()]
    answers, moved = bytes_read(tpu, work)
    *hosts, notebook = (
        peak - held for (peak, _), (_, held) in zip([*tpu.eval("peak_memory()"), peak_memory()], before)
    )
    return (
        answers,
        f"{moved / 1e6:.2f} MB read; a host +{max(hosts) / 1e6:.0f} MB, the notebook +{notebook / 1e6:.0f} MB",
    )


def main():
    with tpunb.connect(simulate="v6e-16") as tpu:
        tpu.run(f"{PRELUDE}\nimport re\nfrom pathlib import Path\n{inspect.getsource(peak_memory)}")
        for rows in (3072, 30_720):
            tpu.run(ARRAY.format(rows=rows))
            contestants = {
                "tpunb": lambda: inspect_for_a_page(tpu),
                "pull, then NumPy": lambda: pull_and_summarise(tpu),
            }
            start = time.perf_counter()
            _, first_costs = costs(tpu, contestants["tpunb"])
            first = time.perf_counter() - start
            report(f"Inspecting {rows * 8192 * 4 / 1e9:.1f} GB of float32", interleaved(contestants, rounds=3))
            print(f"  tpunb's first time, which compiles: {first:.1f} s, {first_costs}")
            found = {name: costs(tpu, work) for name, work in contestants.items()}
            for name, (answers, text) in found.items():
                print(f"  {name}: {text}", flush=True)
                np.testing.assert_allclose(answers, found["pull, then NumPy"][0], rtol=1e-6)


if __name__ == "__main__":
    main()
